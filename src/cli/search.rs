//! Finding a save that is of use, among those that a key stands for.

use std::collections::HashSet;

use super::access::Access;
use crate::cache::{Response, SaveRequest};
use crate::digest::Digest;
use crate::error::{Error, ErrorKind, err};
use crate::namespace::SaveKey;
use crate::transfer::save::read_manifest;
use crate::tree::save::Manifest;

/// Goes through saves until one is of use. Once the remote has failed, it is not asked again.
pub(super) struct Search<'a> {
    access: &'a Access,
    pub tried: HashSet<Digest>,
    pub outage: Option<Error>,
    pub too_large: Option<Error>,
}

impl<'a> Search<'a> {
    pub fn new(access: &'a Access) -> Self {
        Self { access, tried: HashSet::new(), outage: None, too_large: None }
    }

    pub fn whole(&mut self, key: &SaveKey, is_prefix: bool) -> crate::Result<Option<Manifest>> {
        let access = self.access;
        self.first(key, is_prefix, |save, _, local| {
            match access.about_saves(SaveRequest::IsWhole(save), local)? {
                Response::Found(true) => Ok(()),
                _ => Err(err!(Mismatch, "it has lost a part")),
            }
        })
    }

    /// The first save that `take` does not find damaged. That is told whether to ask no remote.
    pub fn first(
        &mut self,
        key: &SaveKey,
        is_prefix: bool,
        take: impl Fn(Digest, &Manifest, bool) -> crate::Result<()>,
    ) -> crate::Result<Option<Manifest>> {
        let find = SaveRequest::Find { key: key.clone(), is_prefix };
        let (found, outage) = match self.access.about_saves(find, self.outage.is_some())? {
            Response::Saves { found, outage } => (found, outage),
            other => return Err(other.unexpected()),
        };
        self.outage =
            self.outage.take().or(outage.map(|cause| Error::new(ErrorKind::Unavailable, cause)));
        for save in found.into_iter().filter(|&save| self.tried.insert(save)) {
            let local = self.outage.is_some();
            let attempt = || {
                if !matches!(
                    self.access.about_saves(SaveRequest::Use(save), local)?,
                    Response::Found(true)
                ) {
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
                    log::warn!("skipping {error}");
                }
                taken => return taken,
            }
        }
        Ok(None)
    }
}
