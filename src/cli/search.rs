//! Finding a save that is of use, among those that a key stands for.

use std::collections::HashSet;

use super::access::Access;
use crate::cache::requests::{FindSaves, UseSave};
use crate::cache::{JobContext, Lookup};
use crate::digest::Digest;
use crate::error::{Error, ErrorKind};
use crate::files::save::read_manifest;
use crate::names::SaveKey;
use crate::pack::Manifest;

/// Goes through saves until one is of use. Once the remote has failed, it is not asked again.
pub(super) struct Search<'a> {
    pub access: &'a Access,
    pub job: &'a JobContext,
    pub tried: HashSet<Digest>,
    pub outage: Option<Error>,
    pub too_large: Option<Error>,
    /// Why the job's own key was of no use, if that is known.
    pub reason: Option<String>,
}

impl<'a> Search<'a> {
    pub fn new(access: &'a Access, job: &'a JobContext) -> Self {
        Self { access, job, tried: HashSet::new(), outage: None, too_large: None, reason: None }
    }

    /// The saves that a key or a prefix stands for, the best first.
    pub fn find(&self, key: &SaveKey, is_prefix: bool, local: bool) -> crate::Result<Vec<Digest>> {
        self.ask(key, is_prefix, local).map(|(found, _)| found)
    }

    fn ask(
        &self,
        key: &SaveKey,
        is_prefix: bool,
        local: bool,
    ) -> crate::Result<(Vec<Digest>, Option<String>)> {
        self.access.ask(FindSaves {
            job: self.job.clone(),
            key: key.clone(),
            lookup: if is_prefix { Lookup::Prefix } else { Lookup::Exact },
            local,
        })
    }

    /// The first save that `take` does not find damaged. That is told whether to ask no remote.
    pub fn first(
        &mut self,
        key: &SaveKey,
        is_prefix: bool,
        take: impl Fn(Digest, &Manifest, bool) -> crate::Result<()>,
    ) -> crate::Result<Option<Manifest>> {
        let (found, outage) = self.ask(key, is_prefix, self.outage.is_some())?;
        self.outage =
            self.outage.take().or(outage.map(|cause| Error::new(ErrorKind::Unavailable, cause)));
        for save in found.into_iter().filter(|&save| self.tried.insert(save)) {
            let local = self.outage.is_some();
            let attempt = || {
                if !self.access.ask(UseSave {
                    job: self.job.clone(),
                    save,
                    is_listed: is_prefix,
                    local,
                })? {
                    return Ok(None);
                }
                let manifest = read_manifest(self.access.source(), save)?;
                let about = |error: Error| {
                    error.about(format_args!("the save {:?}", manifest.key.as_str()))
                };
                take(save, &manifest, local).map_err(about).map(|()| Some(manifest))
            };
            match attempt() {
                Ok(None) => {}
                Err(error) if error.kind() == ErrorKind::Unavailable => self.outage = Some(error),
                Err(error) if error.kind() == ErrorKind::Full => self.too_large = Some(error),
                Err(error) if matches!(error.kind(), ErrorKind::Mismatch | ErrorKind::Missing) => {
                    // What is not here may well be on the remote.
                    log::log!(
                        if local { log::Level::Debug } else { log::Level::Warn },
                        "skipping {error}"
                    );
                    self.reason = self.reason.take().or((!local).then(|| error.to_string()));
                }
                taken => return taken,
            }
        }
        Ok(None)
    }
}
