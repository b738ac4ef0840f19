//! Getting at a save's manifest and its parts, here or on the remote.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use derive_new::new;
use parking_lot::Mutex;

use crate::cache::Hold;
use crate::cache::checks::{Checks, Rigour};
use crate::cache::fetch::Fetcher;
use crate::cache::upstream::Upstream;
use crate::digest::{Blob, Digest};
use crate::error::{ErrorKind, Result};
use crate::namespace::action_result::{self, MAX_REF};
use crate::parallel::Crew;
use crate::remote::Key;
use crate::store::{Locks, RemoteItem, RemoteState, StoredFile};
use crate::tree::save::{MAX_MANIFEST, Manifest, lost};
use crate::turnstile::{Pass, Turnstile};
use crate::wait::Wait;

/// Only this many manifests beyond this size are in memory at once.
const LARGE: (usize, u64) = (4, 256 << 10);
/// For the parts of all saves together.
const MOST_THREADS: usize = 128;

/// A manifest that is here, and held.
pub(in crate::cache) struct Save {
    pub blob: Blob,
    pub manifest: Manifest,
    pub hold: Hold,
    _memory: Option<Pass>,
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
    #[new(value = "Turnstile::new(LARGE.0)")]
    large: Arc<Turnstile>,
    #[new(value = "Crew::of(MOST_THREADS)")]
    crew: Crew,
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

    pub fn read_part(&self, wait: Wait, part: Blob) -> Result<Vec<u8>> {
        let obtained = self.obtain(wait, part.digest, Some(part.size))?;
        let (file, _hold) =
            obtained.filter(|(file, _)| file.blob() == part).ok_or_else(|| lost(part))?;
        file.read(0, usize::MAX)
    }

    /// `None` if it is lost, or no manifest.
    pub fn get(&self, wait: Wait, digest: Digest) -> Result<Option<Save>> {
        let obtained = self.obtain(wait, digest, Some(MAX_MANIFEST))?;
        let Some((file, hold)) = obtained.filter(|(file, _)| file.meta.size <= MAX_MANIFEST) else {
            return Ok(None);
        };
        let _memory = (file.meta.size > LARGE.1).then(|| self.large.enter(false));
        let manifest = Manifest::decode(&file.read(0, usize::MAX)?);
        Ok(manifest.map(|manifest| Save { blob: file.blob(), manifest, hold, _memory }))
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
    pub fn is_whole(&self, wait: Wait, save: &Save) -> Result<bool> {
        let is_whole = AtomicBool::new(true);
        self.crew.for_each(save.manifest.parts(), |part| {
            let is_found = self.checks.sound_file(*wait, part.digest, Rigour::Always)?.is_some()
                || !self.remote_state.is_copy_bad(part.digest)
                    && self.fetcher.size(*wait, part.digest)? == Some(part.size);
            is_whole.fetch_and(is_found, Ordering::Relaxed);
            Ok(())
        })?;
        Ok(is_whole.into_inner())
    }

    /// Brings every part here, and holds it.
    pub fn hold_parts(&self, wait: Wait, save: &Save) -> Result<Vec<Hold>> {
        let holds = Mutex::new(Vec::new());
        self.crew.for_each(save.manifest.parts(), |part| {
            let hold = self.hold_part(wait, part)?.ok_or_else(|| lost(part))?;
            holds.lock().push(hold);
            Ok(())
        })?;
        Ok(holds.into_inner())
    }
}
