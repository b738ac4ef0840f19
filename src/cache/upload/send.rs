//! Sending one object, tree or name.

use std::cell::Cell;
use std::io;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::{Duration, Instant};

use super::{Delivery, Round, is_final, nowhere};
use crate::cache::relay::link_of;
use crate::digest::{Blob, Digest};
use crate::error::{ErrorKind, Result, err};
use crate::id::Id;
use crate::names::action_result::{self, Link, MAX_REF, MAX_RESULT, REF_SIZES};
use crate::names::{NameKey, NameKind, SaveKey};
use crate::pack::Index;
use crate::policy::Policy;
use crate::remote::{Key, Source};
use crate::route::Route;
use crate::store::{EventKind, Record, Update, Upload, Verify};
use crate::units::size;
use crate::{clock, failpoint, tree};

const POLICY: Policy = Policy::COMMAND;
/// How long an object that was seen on the remote is assumed to be there.
const DELIVERY_LASTS: Duration = Duration::from_secs(60);
/// After this many objects in a row that the remote lacked, small ones are sent without asking.
const FRESH_AFTER: u32 = 32;
const SMALL: u64 = 64 << 10;
/// A bucket's rules expire an object by the time of its upload, however often it is used.
const RESEND_AFTER: Duration = Duration::from_secs(2 * 24 * 3600);

/// What is here can be sent to a server that lacks it, so that need not ask its own remote.
fn asking(is_here: bool) -> Policy {
    if is_here { POLICY.along(Route::END) } else { POLICY }
}

/// Objects.
impl Round<'_> {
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

    /// Sees to it that the remote has an object or a tree. Returns its size.
    pub(super) fn ensure(&self, upload: Upload) -> Result<u64> {
        let size = Cell::new(0);
        let is_done = || Ok(self.delivered(upload)?.map(|seen| size.set(seen)).is_some());
        if !is_done()? {
            self.alone(upload, is_done, || self.send_blob(upload).map(|sent| size.set(sent)))?;
        }
        Ok(size.get())
    }

    fn ensure_objects(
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
                let (remote, at) = (Arc::downgrade(&self.remote), Instant::now());
                self.cache.uploader.delivered.put(digest, Delivery { remote, upload, at, size }, 1);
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

    fn send_object(&self, upload: Upload) -> Result<u64> {
        let (store, digest) = (&self.cache.store, upload.digest());
        let here = store.object_size(digest)?;
        // One in sixteen is asked for all the same, to notice when the remote has them again.
        let is_surely_new = here.is_some_and(|size| size <= SMALL)
            && self.misses_in_a_row.load(Ordering::Relaxed) >= FRESH_AFTER
            && fastrand::u8(..16) > 0;
        if !is_surely_new {
            match self.remote.size(asking(here.is_some()), Key::Object(digest))? {
                Some(size)
                    if here.is_none_or(|here| here == size && !store.is_copy_bad(digest)) =>
                {
                    self.misses_in_a_row.store(0, Ordering::Relaxed);
                    return Ok(size);
                }
                _ => self.misses_in_a_row.fetch_add(1, Ordering::Relaxed),
            };
        }
        self.put_copy(digest).inspect(|_| self.report(upload))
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
            let sent =
                self.remote.put(POLICY, Key::Object(digest), Source::File(&open, checked.size));
            if sent.is_ok() || store.stat_object(digest)?.is_some_and(|now| now.id == checked.id) {
                return sent.map(|()| checked.size);
            }
        }
        Err(err!(Unavailable, "{digest} keeps being replaced while it is sent; try again"))
    }

    fn report(&self, upload: Upload) {
        let (digest, kind) = (upload.digest(), upload.kind().to_owned());
        self.cache.store.note_copy_mended(digest);
        self.cache.store.log_event(EventKind::Uploaded { digest, kind });
    }
}

/// Trees, and the packs of trees and saves.
impl Round<'_> {
    /// The root goes last, under its own key, so whoever finds that finds the rest.
    fn send_tree(&self, root: Digest, (is_packed, is_loose): (bool, bool)) -> Result<u64> {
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
        let is_local = |part: &Blob| matches!(cache.store.has_object(part.digest), Ok(true));
        let is_whole_here = cache.check_presence(root)?.first_gap().is_none();
        // A reader gives up at the first wrong pack, so any other may be wrong too.
        let is_doubted = cache.store.is_copy_bad(key);
        if !is_doubted && let Some((index, parts)) = cache.index_and_parts(POLICY, root, false)? {
            let has = |part: Blob| {
                self.has_part(part, is_whole_here)?
                    .then_some(())
                    .ok_or_else(|| nowhere(part.digest))
            };
            match self.pool.for_each(parts.into_iter().chain([index]), has) {
                Err(error) if error.kind() == ErrorKind::Missing => {}
                found => return found.map(|()| true),
            }
        }
        let index = match cache.index_and_parts(Policy::LOCAL, root, true)? {
            Some((index, parts)) if !is_whole_here || parts.iter().all(is_local) => {
                self.send_parts(parts, index).map(|()| index)?
            }
            _ => match cache.pack_tree(root, |pack| self.send_bytes(pack, is_doubted))? {
                Some(index) => self.send_bytes(&index, is_doubted)?,
                None => return Ok(false),
            },
        };
        self.remote.put(POLICY, Key::Hint(key), Source::Bytes(&Link::Manifest(index).encode()))?;
        cache.store.note_copy_mended(key);
        Ok(true)
    }

    /// Whether the remote has a pack or an index. If this host `can_send` it, one that may soon expire there does not count.
    fn has_part(&self, Blob { digest, size }: Blob, can_send: bool) -> Result<bool> {
        let found =
            self.remote.stat(asking(can_send), Key::Object(digest))?.filter(|it| it.size == size);
        let is_old = |time| can_send && clock::since(time) > RESEND_AFTER;
        Ok(found.is_some_and(|it| !it.modified.is_some_and(is_old))
            && !self.cache.store.is_copy_bad(digest))
    }

    fn send_bytes(&self, bytes: &[u8], is_doubted: bool) -> Result<Blob> {
        let part = Blob::of(bytes);
        if is_doubted || !self.has_part(part, true)? {
            self.remote.put(POLICY, Key::Object(part.digest), Source::Bytes(bytes))?;
            self.cache.store.note_copy_mended(part.digest);
        }
        Ok(part)
    }

    /// It asks for each every time, since a part that was lost a moment ago must go again too.
    fn send_parts(&self, parts: Vec<Blob>, index: Blob) -> Result<()> {
        self.pool.for_each(parts.into_iter().chain([index]), |part| {
            let upload = Upload::Object(part.digest);
            self.alone(
                upload,
                || Ok(false),
                || match self.has_part(part, self.cache.store.has_object(part.digest)?)? {
                    true => Ok(()),
                    false => self.put_copy(part.digest).map(|_| self.report(upload)),
                },
            )
        })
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

/// Names.
impl Round<'_> {
    pub(super) fn send_name(&self, key: &NameKey) -> Result<()> {
        let (store, upload) = (&self.cache.store, Upload::from(key));
        let (version, record) = (store.name_version(key), store.live_name(key)?);
        // A newer write has a claim on the same entry of the queue.
        let give_up = || store.dequeue_orphan(upload, || Ok(store.name_version(key) != version));
        let Some(record) = record.filter(|record| !record.is_private) else { return give_up() };
        // What came from a remote, or went to one, may have been replaced there since.
        if record.synced.is_some() && self.remote.size(POLICY, Key::Name(key.hash))?.is_some() {
            return give_up();
        }
        let sent = self.send_target(key, &record).and_then(|(value, further)| {
            let put =
                |entry| self.remote.put(POLICY.along(record.route), entry, Source::Bytes(&value));
            self.pool.for_each(further.into_iter().chain([Key::Name(key.hash)]), put)
        });
        match sent {
            Ok(()) => self.report(upload),
            Err(error) if is_final(error.kind()) => {
                let key = NameKey { text: record.key, ..key.clone() };
                store.report_lost(upload, true, &format!("the {key}: {error}"));
                return give_up();
            }
            Err(error) => return Err(error),
        }
        failpoint::reach("name-uploaded");
        let synced = Record { synced: Some(clock::now()), ..record.clone() };
        let mark = |now| {
            Ok(if now == Some(record.clone()) { Update::Set(synced.clone()) } else { Update::Keep })
        };
        // Without room it stays a local write, which only means that it is not refreshed.
        self.cache.update_name(key, None, mark).map(drop).or_else(|_| give_up())
    }

    /// Sends all that the name leads to. Gives its value on the remote, and the other entries that get the same.
    fn send_target(&self, key: &NameKey, record: &Record) -> Result<(Vec<u8>, Vec<Key>)> {
        let (store, digest, mut further) = (&self.cache.store, record.target.digest(), Vec::new());
        let size = match (key.kind, record.target) {
            (NameKind::Action, _) => return Ok((self.send_outputs(key, digest)?, further)),
            (NameKind::Save, _) => {
                let save = self.cache.open_save(POLICY, digest)?.ok_or_else(|| nowhere(digest))?;
                self.send_parts(save.manifest.parts(), save.blob)?;
                // After an outage, or with `push --all`, an older save may go up later than a newer one.
                for prefix in save.prefixes() {
                    let is_coming = |it: &Record| {
                        let name = it.key.parse().map(|key: SaveKey| key.name());
                        it.synced.is_some()
                            || name.is_ok_and(|name| {
                                matches!(store.is_queued((&name).into()), Ok(true))
                            })
                    };
                    if !self
                        .cache
                        .saves_under(&prefix)?
                        .iter()
                        .any(|it| it.written > record.written && is_coming(it))
                    {
                        further.push(Key::Name(prefix.hash));
                    }
                }
                further.push(Key::Hint(NameKey::index_of(save.manifest.tree.root.digest).hash));
                save.blob.size
            }
            (NameKind::Index, _) => {
                let index = Index::load(store, digest)?.ok_or_else(|| nowhere(digest))?;
                self.ensure_objects(index.parts().iter().map(|part| part.digest))?;
                self.ensure(Upload::Object(digest))?
            }
            (_, Id::Tree(root))
                if store.is_tree_sent(self.remote.address(), root)
                    && !store.is_queued(Upload::Tree(root))?
                    && let Some(size) = self.remote.size(POLICY, Key::Object(root))? =>
            {
                size
            }
            (_, target) => self.ensure(target.into())?,
        };
        let link = link_of(key.kind, record.clone(), Blob { digest, size });
        Ok((link.ok_or_else(|| err!(Missing, "its record is damaged"))?.encode(), further))
    }

    /// The bytes of an action's result, once all that they name is on the remote.
    fn send_outputs(&self, key: &NameKey, result: Digest) -> Result<Vec<u8>> {
        let read = |digest| match self.cache.store.open_valid(digest, Verify::Always)? {
            Some(copy) if copy.meta.size > MAX_RESULT => Err(err!(
                Refused,
                "{digest} is over the limit of {} for a result",
                size(MAX_RESULT)
            )),
            Some(copy) => copy.read(0, usize::MAX).map(Some),
            None => Ok((digest == Digest::EMPTY).then(Vec::new)),
        };
        let bytes = read(result)?.ok_or_else(|| err!(Missing, "its result is gone"))?;
        action_result::check_is_no_ref(&bytes, ErrorKind::Refused)?;
        let (files, trees) = action_result::outputs(&bytes);
        self.ensure_objects(files)?;
        self.pool.for_each(&trees, |&tree| {
            self.ensure_objects(
                read(tree)?.map(|it| action_result::files_of_inline_tree(&it)).unwrap_or_default(),
            )
        })?;
        self.ensure_objects(trees)?;
        // A digestfs server looks for itself before it passes a result on.
        let (policy, key) = (POLICY.along(Route::END), Key::Name(key.hash));
        if self.remote.size(policy, key)?.is_some_and(|size| REF_SIZES.contains(&size))
            && let Some(value) = self.remote.get(policy, key, |body| body.read_all(MAX_REF))?
            && action_result::resembles_ref(&value)
        {
            return Err(err!(Refused, "the remote has a ref under that key, which stays"));
        }
        Ok(bytes)
    }
}
