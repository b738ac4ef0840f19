//! Sending one object or tree.

use std::cell::Cell;
use std::io;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::{Duration, Instant};

use super::renew::may_soon_expire;
use super::{Delivery, Round, is_final, nowhere};
use crate::cache::Size;
use crate::digest::{Blob, Digest};
use crate::error::{ErrorKind, Result, err};
use crate::id::Id;
use crate::names::NameKey;
use crate::names::action_result::Link;
use crate::policy::Policy;
use crate::remote::{Key, Source, Stat};
use crate::route::Route;
use crate::store::{EventKind, Upload, Verify};
use crate::{failpoint, tree};

/// How long an object that was seen on the remote is assumed to be there.
pub(super) const DELIVERY_LASTS: Duration = Duration::from_secs(60);
/// After this many objects in a row that the remote lacked, small ones are sent without asking.
const FRESH_AFTER: u32 = 32;
const SMALL: u64 = 64 << 10;

/// Objects.
impl Round<'_> {
    /// What is here can be sent to a server that lacks it, so that need not ask its own remote.
    fn asking(&self, is_here: bool) -> Policy {
        if is_here { self.policy.along(Route::END) } else { self.policy }
    }

    /// The size of what was lately seen on the remote, unless it has been queued again.
    fn delivered(&self, upload: Upload) -> Result<Option<u64>> {
        let recent = self.cache.uploader.delivered.get(upload.digest()).filter(|seen| {
            self.began.saturating_duration_since(seen.at) < DELIVERY_LASTS
                && seen.remote.as_ptr() == Arc::as_ptr(&self.remote)
                && (seen.upload == upload || matches!(upload, Upload::Object(_)))
        });
        match recent {
            _ if upload.digest() == Digest::EMPTY => Ok(Some(0)),
            Some(seen) if !self.cache.store.is_queued(upload)? => Ok(Some(seen.size)),
            _ => Ok(None),
        }
    }

    fn note_delivery(&self, upload: Upload, size: u64) {
        let (remote, at) = (Arc::downgrade(&self.remote), Instant::now());
        self.cache.uploader.delivered.put(
            upload.digest(),
            Delivery { remote, upload, at, size },
            1,
        );
    }

    /// Sees to it that the remote has an object or a tree. Returns its size.
    pub(super) fn ensure(&self, upload: Upload) -> Result<u64> {
        let size = Cell::new(0);
        let is_done = || Ok(self.delivered(upload)?.map(|seen| size.set(seen)).is_some());
        if !is_done()? {
            self.alone(upload, is_done, || self.send_blob(upload).map(|sent| size.set(sent)))?;
        }
        Ok(size.get())
    }

    pub(super) fn ensure_objects(
        &self,
        digests: impl IntoIterator<Item = Digest, IntoIter: Send>,
    ) -> Result<()> {
        self.pool.for_each(digests, |digest| self.ensure(Upload::Object(digest)).map(drop))
    }

    /// Sends an object or a tree, and takes it off the queue. Returns its size.
    pub(super) fn send_blob(&self, upload: Upload) -> Result<u64> {
        let (store, digest) = (&self.cache.store, upload.digest());
        let is_here = || Ok(store.stat_object(digest)?.is_some());
        let forms = store.forms_of_tree(digest)?;
        let sent = match upload {
            Upload::Tree(root) => self.send_tree(root, forms),
            _ => self.send_object(upload),
        };
        match &sent {
            // `put --loose` has come meanwhile, so the entry stays for the next round.
            Ok(_)
                if store.forms_of_tree(digest)? != forms
                    && store.is_queued(upload)?
                    && upload == Upload::Tree(digest) => {}
            &Ok(size) => {
                self.note_delivery(upload, size);
                store.dequeue(upload)?;
            }
            // Whoever removed it has reported that; or its writer failed, or is not done yet.
            Err(error) if error.kind() == ErrorKind::Missing && !is_here()? => {
                store.dequeue_orphan(upload, is_here)?
            }
            Err(error) if is_final(error.kind()) => {
                store.abandon_upload(upload, true, &error.to_string())?
            }
            Err(_) => {}
        }
        sent
    }

    pub(super) fn send_object(&self, upload: Upload) -> Result<u64> {
        let (store, digest) = (&self.cache.store, upload.digest());
        let here = store.object_size(digest)?;
        // One in sixteen is asked for all the same, to notice when the remote has them again.
        let is_surely_new = here.is_some_and(|size| size <= SMALL)
            && self.misses_in_a_row.load(Ordering::Relaxed) >= FRESH_AFTER
            && fastrand::u8(..16) > 0;
        if !is_surely_new {
            match self.remote.stat(self.asking(here.is_some()), Key::Object(digest))? {
                Some(found @ Stat { size, .. })
                    if here.is_none_or(|here| here == size && !store.is_copy_bad(digest))
                        && self.will_last(digest, found, here.is_some()) =>
                {
                    self.misses_in_a_row.store(0, Ordering::Relaxed);
                    return Ok(size);
                }
                _ => self.misses_in_a_row.fetch_add(1, Ordering::Relaxed),
            };
        }
        self.put_copy(digest).inspect(|_| self.report(upload))
    }

    /// Renews an object that may soon expire on the remote. False if that takes an upload, and the caller `can_send` it.
    fn will_last(&self, digest: Digest, found: Stat, can_send: bool) -> bool {
        let send_back = || {
            let _hold = self.cache.protect(digest.into())?;
            self.cache
                .fetch(self.policy, digest, Size::AtMost(found.size))
                .and_then(|_| self.put_copy(digest))
        };
        let needs_upload = may_soon_expire(found) && !self.remote.renew(Key::Object(digest));
        if needs_upload
            && !can_send
            && let Err(error) = send_back()
        {
            log::warn!("cannot renew {digest} on the remote: {error}");
        }
        !(needs_upload && can_send)
    }

    /// Sends the local copy, which may be removed or replaced meanwhile. Returns its size.
    fn put_copy(&self, digest: Digest) -> Result<u64> {
        let store = &self.cache.store;
        for _ in 0..3 {
            // Hashed first, so that damage on this host stays on this host.
            let checked =
                store.open_valid(digest, Verify::Always)?.ok_or_else(|| nowhere(digest))?.meta;
            failpoint::reach("upload-checked");
            let open = || {
                let copy = store.open_copy(digest).map_err(io::Error::other)?;
                let copy = copy.filter(|copy| copy.meta.id == checked.id);
                copy.map(|copy| copy.file).ok_or(io::ErrorKind::NotFound.into())
            };
            let sent = self.remote.put(
                self.policy,
                Key::Object(digest),
                Source::File(&open, checked.size),
            );
            if sent.is_ok() || store.stat_object(digest)?.is_some_and(|now| now.id == checked.id) {
                return sent.map(|()| checked.size);
            }
        }
        Err(err!(Unavailable, "{digest} keeps being replaced while it is sent; try again"))
    }

    pub(super) fn report(&self, upload: Upload) {
        let (digest, kind) = (upload.digest(), upload.kind().to_owned());
        self.cache.store.note_copy_mended(digest);
        self.cache.store.log_event(EventKind::Uploaded { digest, kind });
    }
}

/// Trees, and the packs of trees and saves.
impl Round<'_> {
    /// The root goes last, under its own key, so whoever finds that finds the rest.
    pub(super) fn send_tree(
        &self,
        root: Digest,
        (is_packed, is_loose): (bool, bool),
    ) -> Result<u64> {
        let _hold = self.cache.protect(Id::Tree(root))?;
        let has_packs = match is_packed.then(|| self.send_packs(root)).transpose() {
            // As from a server that takes no entries under `ac/`.
            Err(error)
                if matches!(error.kind(), ErrorKind::Refused | ErrorKind::Unavailable)
                    && self.remote.outage().is_none() =>
            {
                log::warn!("trees/{root} goes up without packs: {error}");
                false
            }
            sent => sent? == Some(true),
        };
        if is_loose || !has_packs {
            self.send_members(root)?;
        }
        let size = self.send_object(Upload::Tree(root))?;
        self.cache.store.note_tree_sent(self.remote.address(), root);
        Ok(size)
    }

    /// False if the tree has none, and can get none.
    fn send_packs(&self, root: Digest) -> Result<bool> {
        let (cache, key) = (self.cache, NameKey::index_of(root).hash);
        let link = |index| {
            let value = Link::Manifest(index).encode();
            self.remote.put(self.policy, Key::Hint(key), Source::Bytes(&value))
        };
        let is_local = |part: &Blob| matches!(cache.store.has_object(part.digest), Ok(true));
        let is_whole_here = cache.check_presence(root)?.first_gap().is_none();
        // A reader gives up at the first wrong pack, so any other may be wrong too.
        let is_doubted = cache.store.is_copy_bad(key);
        if !is_doubted
            && let Some((index, parts)) = cache.index_and_parts(self.policy, root, false)?
        {
            let has = |part: Blob| {
                self.has_part(part, is_whole_here)?
                    .then_some(())
                    .ok_or_else(|| nowhere(part.digest))
            };
            match self.pool.for_each(parts.into_iter().chain([index]), has) {
                Err(error) if error.kind() == ErrorKind::Missing => {}
                Ok(())
                    if self
                        .remote
                        .stat(self.policy, Key::Hint(key))?
                        .is_some_and(may_soon_expire) =>
                {
                    return link(index).map(|()| true);
                }
                found => return found.map(|()| true),
            }
        }
        let index = match cache.index_and_parts(Policy::LOCAL, root, true)? {
            Some((index, parts)) if !is_whole_here || parts.iter().all(is_local) => {
                self.send_parts(parts, index).map(|()| index)?
            }
            _ if !is_whole_here => return Ok(false),
            _ => match cache.pack_tree(root, |pack| self.send_bytes(pack, is_doubted))? {
                Some(index) => self.send_bytes(&index, is_doubted)?,
                None => return Ok(false),
            },
        };
        link(index)?;
        cache.store.note_copy_mended(key);
        Ok(true)
    }

    /// Whether the remote has a pack or an index, and will go on having it.
    fn has_part(&self, Blob { digest, size }: Blob, can_send: bool) -> Result<bool> {
        let found = self
            .remote
            .stat(self.asking(can_send), Key::Object(digest))?
            .filter(|it| it.size == size);
        Ok(!self.cache.store.is_copy_bad(digest)
            && found.is_some_and(|it| self.will_last(digest, it, can_send)))
    }

    fn send_bytes(&self, bytes: &[u8], is_doubted: bool) -> Result<Blob> {
        let part = Blob::of(bytes);
        if is_doubted || !self.has_part(part, true)? {
            self.remote.put(self.policy, Key::Object(part.digest), Source::Bytes(bytes))?;
            self.cache.store.note_copy_mended(part.digest);
        }
        Ok(part)
    }

    /// It asks for each that was not sent ahead for this, since a part that was lost a moment ago must go again too.
    pub(super) fn send_parts(&self, parts: Vec<Blob>, index: Blob) -> Result<()> {
        self.pool.for_each(parts.into_iter().chain([index]), |part| {
            let sent = self.send_part(part);
            self.cache.uploader.delivered.forget(part.digest);
            sent
        })
    }

    pub(super) fn send_part(&self, part: Blob) -> Result<()> {
        let upload = Upload::Object(part.digest);
        let send = || {
            if !self.has_part(part, self.cache.store.has_object(part.digest)?)? {
                self.put_copy(part.digest)?;
                self.report(upload);
            }
            self.note_delivery(upload, part.size);
            Ok(())
        };
        let is_done =
            || Ok(self.delivered(upload)?.is_some() && !self.cache.store.is_copy_bad(part.digest));
        if is_done()? { Ok(()) } else { self.alone(upload, is_done, send) }
    }

    /// Sends all that lies below `root` under its own key, from the bottom up. The walk enforces the limits on trees.
    fn send_members(&self, root: Digest) -> Result<()> {
        let members = tree::walk(root, |digest| tree::load(&self.cache.store, digest))?;
        let files = members.files.iter().map(|blob| blob.digest);
        self.ensure_objects(files.chain(members.unread).filter(|&digest| digest != root))?;
        let mut levels = Vec::from_iter(members.heights.into_iter().zip(members.directories));
        levels.retain(|&(_, digest)| digest != root);
        levels.sort_unstable();
        levels
            .chunk_by(|one, other| one.0 == other.0)
            .try_for_each(|level| self.ensure_objects(level.iter().map(|it| it.1)))
    }
}
