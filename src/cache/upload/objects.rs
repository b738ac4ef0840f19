//! Sending objects, and trees from the bottom up.

use std::cell::Cell;
use std::collections::BTreeSet;
use std::io;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Instant;

use super::{DELIVERY_LASTS, Delivery, Members, Round, Uploader, is_final};
use crate::cache::checks::Rigour;
use crate::digest::Digest;
use crate::error::{Error, ErrorKind, Result, err};
use crate::remote::{Key, Source};
use crate::route::Route;
use crate::store::{EventKind, Upload};
use crate::wait::Wait;
use crate::{seam, tree};

/// After this many objects in a row that the remote lacked, small ones are sent without asking.
const FRESH_AFTER: u32 = 32;
const SMALL: u64 = 64 << 10;

impl Round<'_> {
    /// The size of what was lately seen on the remote, unless it has been queued again.
    fn delivered(&self, upload: Upload) -> Result<Option<u64>> {
        let recent = self.uploader.delivered.get(upload.digest()).filter(|seen| {
            self.began.saturating_duration_since(seen.at) < DELIVERY_LASTS
                && seen.remote.as_ptr() == Arc::as_ptr(&self.remote)
                && (seen.upload == upload || matches!(upload, Upload::Object(_)))
        });
        match recent {
            _ if upload.digest() == Digest::EMPTY => Ok(Some(0)),
            Some(seen) if !self.uploader.uploads.is_queued(upload)? => Ok(Some(seen.size)),
            _ => Ok(None),
        }
    }

    /// Sees to it that the remote has something that is pointed to. Returns its size.
    pub(super) fn ensure(&self, upload: Upload, members: Members) -> Result<u64> {
        let size = Cell::new(0);
        let is_done = || Ok(self.delivered(upload)?.map(|seen| size.set(seen)).is_some());
        if !is_done()? {
            self.alone(upload, is_done, || {
                self.send_blob(upload, members).map(|sent| size.set(sent))
            })?;
        }
        Ok(size.get())
    }

    fn ensure_all(&self, uploads: impl Iterator<Item = Upload> + Send) -> Result<()> {
        self.crew.for_each(uploads, |upload| self.ensure(upload, Members::Sent).map(drop))
    }

    pub(super) fn ensure_objects(&self, digests: BTreeSet<Digest>) -> Result<()> {
        self.ensure_all(digests.into_iter().map(Upload::Object))
    }

    /// Sends all that lies below `root`, from the bottom up. The walk enforces the limits on trees,
    /// and nothing is kept open for the levels in between.
    fn send_members(&self, root: Digest) -> Result<()> {
        let mut absent = Vec::new();
        let members = tree::walk(root, |digest| {
            if self.delivered(Upload::Directory(digest))?.is_some() {
                return Ok(None);
            }
            let loaded = tree::load(self.wait, &self.uploader.objects, digest)?;
            absent.extend((loaded.is_none() && digest != root).then_some(digest));
            Ok(loaded)
        })?;
        self.crew.for_each(absent, |digest| {
            self.remote
                .size(self.wait, Key::Object(digest))?
                .map(drop)
                .ok_or_else(|| nowhere(digest))
        })?;
        self.ensure_all(members.files.iter().map(|blob| Upload::Object(blob.digest)))?;
        let mut levels = Vec::from_iter(members.heights.into_iter().zip(members.directories));
        levels.retain(|&(_, digest)| digest != root);
        levels.sort_unstable();
        levels.chunk_by(|one, other| one.0 == other.0).try_for_each(|level| {
            self.ensure_all(level.iter().map(|&(_, digest)| Upload::Directory(digest)))
        })
    }

    /// Sends an object, or a directory after its members, and takes it off the queue. Returns its
    /// size.
    pub(super) fn send_blob(&self, upload: Upload, members: Members) -> Result<u64> {
        let digest = upload.digest();
        let is_here = || Ok(self.uploader.objects.stat(digest)?.is_some());
        let sent = self.transmit_blob(upload, members);
        match &sent {
            &Ok(size) => {
                let (remote, at) = (Arc::downgrade(&self.remote), Instant::now());
                self.uploader.delivered.put(digest, Delivery { remote, upload, at, size }, 1);
                self.uploader.uploads.dequeue(self.wait, upload)?;
            }
            // Whoever removed it has reported that; or its writer failed, or is not done yet.
            Err(error) if error.kind() == ErrorKind::Missing && !is_here()? => {
                self.uploader.uploads.dequeue_orphan(self.wait, upload, is_here)?;
            }
            Err(error) if is_final(error.kind()) => {
                self.uploader.uploads.abandon(self.wait, upload, true, &error.to_string())?;
            }
            Err(_) => {}
        }
        sent
    }

    fn transmit_blob(&self, upload: Upload, members: Members) -> Result<u64> {
        let (Upload::Directory(root), Uploader { packer, .. }) = (upload, self.uploader) else {
            return self.transmit_alone(upload);
        };
        let is_root = members == Members::OfTarget || self.uploader.uploads.is_root(upload);
        // Packs only make a tree faster to fetch, so it goes up without them if it must.
        let warn = |error| log::warn!("trees/{root} goes up without packs: {error}");
        let index = is_root.then(|| packer.send_packs(self.wait, &self.remote, root));
        if members != Members::Sent {
            self.send_members(root)?;
        }
        let size = self.transmit_alone(upload)?;
        let announce = |index| packer.announce(self.wait, &self.remote, root, index);
        if let Some(index) = index {
            index.and_then(|index| index.map_or(Ok(()), announce)).unwrap_or_else(warn);
            self.uploader.remote_state.note_tree_sent(self.remote.address(), root);
        }
        Ok(size)
    }

    fn transmit_alone(&self, upload: Upload) -> Result<u64> {
        let digest = upload.digest();
        let here = self.uploader.objects.size(*self.wait, digest)?;
        // One in sixteen is asked for all the same, to notice when the remote has them again.
        let is_surely_new = here.is_some_and(|size| size <= SMALL)
            && self.misses_in_a_row.load(Ordering::Relaxed) >= FRESH_AFTER
            && fastrand::u8(..16) > 0;
        if !is_surely_new {
            match self.remote.size(self.asking(here.is_some()), Key::Object(digest))? {
                Some(size)
                    if here.is_none_or(|here| {
                        here == size && !self.uploader.remote_state.is_copy_bad(digest)
                    }) =>
                {
                    self.misses_in_a_row.store(0, Ordering::Relaxed);
                    return Ok(size);
                }
                _ => self.misses_in_a_row.fetch_add(1, Ordering::Relaxed),
            };
        }
        let size = self.put_object(digest)?;
        self.uploader.remote_state.note_copy_mended(digest);
        self.report(upload);
        Ok(size)
    }

    /// What is here can be sent to a server that lacks it, so that need not ask its own remote.
    pub(super) fn asking(&self, is_here: bool) -> Wait {
        if is_here { self.wait.along(Route::END) } else { self.wait }
    }

    /// Sends the local copy, which may be removed or replaced meanwhile. Returns its size.
    pub(super) fn put_object(&self, digest: Digest) -> Result<u64> {
        for _ in 0..3 {
            // Hashed first, so that damage on this host stays on this host.
            let Some(checked) = self
                .uploader
                .checks
                .sound_file(*self.wait, digest, Rigour::Always)?
                .map(|copy| copy.meta)
            else {
                return Err(nowhere(digest));
            };
            seam::reach("upload-checked");
            let open = || {
                let copy = self.uploader.objects.open(digest).map_err(io::Error::other)?;
                let copy = copy.filter(|copy| copy.meta.id == checked.id);
                copy.map(|copy| copy.file).ok_or(io::ErrorKind::NotFound.into())
            };
            let sent =
                self.remote.put(self.wait, Key::Object(digest), Source::File(&open, checked.size));
            if sent.is_ok()
                || self.uploader.objects.stat(digest)?.is_some_and(|now| now.id == checked.id)
            {
                return sent.map(|()| checked.size);
            }
        }
        Err(err!(Unavailable, "{digest} keeps being replaced while it is sent; try again"))
    }

    pub(super) fn report(&self, upload: Upload) {
        let (digest, kind) = (upload.digest(), upload.kind().to_owned());
        self.uploader.events.record(EventKind::Uploaded { digest, kind });
    }
}

pub(super) fn nowhere(digest: Digest) -> Error {
    err!(Missing, "{digest} is neither here nor on the remote")
}
