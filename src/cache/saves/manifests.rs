//! Getting at a save's manifest and its parts, here or on the remote.

use std::sync::Arc;

use derive_new::new;

use crate::cache::Hold;
use crate::cache::checks::{Checks, Rigour};
use crate::cache::fetch::Fetcher;
use crate::cache::upstream::Upstream;
use crate::digest::{Blob, Digest};
use crate::error::{ErrorKind, Result};
use crate::namespace::action_result::{self, MAX_REF};
use crate::parallel;
use crate::remote::Key;
use crate::store::{Locks, RemoteItem, RemoteState, StoredFile};
use crate::tree::save::{MAX_MANIFEST, Manifest};
use crate::wait::Wait;

/// A manifest that is here, and held.
pub(in crate::cache) struct Save {
    pub blob: Blob,
    pub manifest: Manifest,
    pub hold: Hold,
}

/// The remote's entry for a save that has the tree at `root`.
pub(in crate::cache) fn tree_hint(root: Digest) -> Key {
    Key::Hint(Digest::of(format!("digestfs saved tree\0{root}")))
}

#[derive(new)]
pub(in crate::cache) struct Manifests {
    locks: Arc<Locks>,
    remote_state: Arc<RemoteState>,
    upstream: Arc<Upstream>,
    checks: Arc<Checks>,
    fetcher: Arc<Fetcher>,
}

impl Manifests {
    /// A sound copy, fetched if need be and allowed. What the remote has wrong bytes for is lost.
    fn obtain(
        &self,
        wait: Wait,
        digest: Digest,
        size: Option<u64>,
    ) -> Result<Option<(StoredFile, Hold)>> {
        let hold = Hold { id: digest.into(), _lock: self.locks.hold_object(*wait, digest)? };
        let sound = || self.checks.sound_file(*wait, digest, Rigour::Always);
        if let Some(file) = sound()? {
            return Ok(Some((file, hold)));
        }
        match self.fetcher.fetch(wait, digest, size) {
            Err(error)
                if error.kind() == ErrorKind::Unavailable
                    && self.remote_state.is_copy_bad(digest)
                    && self.upstream.outage().is_none() =>
            {
                log::warn!(
                    "the remote has wrong bytes for {digest}; the next save here sends it again"
                );
                Ok(None)
            }
            fetched => fetched.and_then(|_| Ok(sound()?.map(|file| (file, hold)))),
        }
    }

    pub fn hold_part(&self, wait: Wait, part: Blob) -> Result<Option<Hold>> {
        let obtained = self.obtain(wait, part.digest, Some(part.size))?;
        Ok(obtained.filter(|(file, _)| file.blob() == part).map(|(_, hold)| hold))
    }

    pub fn read_part(&self, wait: Wait, part: Blob) -> Result<Option<Vec<u8>>> {
        let obtained = self.obtain(wait, part.digest, Some(part.size))?;
        let file = obtained.filter(|(file, _)| file.blob() == part);
        file.map(|(file, _hold)| file.read(0, usize::MAX)).transpose()
    }

    /// `None` if it is lost, or no manifest.
    pub fn get(&self, wait: Wait, digest: Digest) -> Result<Option<Save>> {
        let obtained = self.obtain(wait, digest, Some(MAX_MANIFEST))?;
        let Some((file, hold)) = obtained.filter(|(file, _)| file.meta.size <= MAX_MANIFEST) else {
            return Ok(None);
        };
        let manifest = Manifest::decode(&file.read(0, usize::MAX)?);
        Ok(manifest.map(|manifest| Save { blob: file.blob(), manifest, hold }))
    }

    /// The save that the remote's entry `key` leads to, if there is one and it is what `is_due`.
    pub fn ask(
        &self,
        wait: Wait,
        key: Key,
        is_due: impl Fn(&Manifest) -> bool,
    ) -> Result<Option<Save>> {
        let item = RemoteItem::Name(key.digest());
        if !self.upstream.would_ask(*wait, item) {
            return Ok(None);
        }
        let entry =
            self.upstream.ask(wait, item, |it| it.get(wait, key, |body| body.read_all(MAX_REF)));
        let Some(entry) = entry? else { return Ok(None) };
        let link = action_result::decode_save(&entry).filter(|link| link.size <= MAX_MANIFEST);
        let save = link.map(|link| self.get(wait, link.digest)).transpose()?.flatten();
        let save = save.filter(|save| is_due(&save.manifest));
        if save.is_none() {
            log::warn!("the remote's entry {key} leads to no save, or to another than it should");
        }
        Ok(save)
    }

    /// Whether every part is sound here, or on the remote.
    pub fn is_whole(&self, wait: Wait, digest: Digest) -> Result<bool> {
        let Some(save) = self.get(wait, digest)? else { return Ok(false) };
        let found = parallel::map(self.upstream.width(), save.manifest.parts(), |part| {
            Ok(self.checks.sound_file(*wait, part.digest, Rigour::Always)?.is_some()
                || !self.remote_state.is_copy_bad(part.digest)
                    && self.fetcher.size(*wait, part.digest)? == Some(part.size))
        })?;
        Ok(found.into_iter().all(|is_found| is_found))
    }
}
