//! Draining the upload queue. Nothing goes up before what it points to.

use std::cell::Cell;
use std::collections::btree_map::Entry;
use std::collections::{BTreeMap, HashMap, HashSet};
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};
use std::{io, thread};

use crossbeam_channel::{RecvTimeoutError, bounded};
use derive_new::new;
use parking_lot::Mutex;

use super::checks::{Checks, Rigour};
use super::recent::Recent;
use super::room::Room;
use super::transfers::{Direction, Transfers};
use super::upstream::Upstream;
use crate::digest::Digest;
use crate::error::{Error, ErrorKind, Result, err};
use crate::id::Id;
use crate::namespace::action_result::{self, MAX_REF, REF_SIZES};
use crate::namespace::{Format, NameKey};
use crate::progress::Progress;
use crate::remote::{Key, Remote, Source};
use crate::store::{
    Area, EventKind, Events, Names, Objects, Record, RemoteItem, RemoteState, Upload, Uploads,
};
use crate::units::size;
use crate::wait::Wait;
use crate::{clock, parallel, seam, tree};

const TRANSFERS: usize = 8;
/// How many entries of the queue one round takes.
const ROUND: usize = 65_536;
/// How long an object that was seen on the remote is assumed to be there.
const DELIVERY_LASTS: Duration = Duration::from_secs(60);
/// How many entries may fail before a round gives up on a remote that still answers.
const MOST_SETBACKS: usize = 32;

#[derive(new)]
pub(super) struct Uploader {
    objects: Arc<Objects>,
    names: Arc<Names>,
    uploads: Arc<Uploads>,
    events: Arc<Events>,
    remote_state: Arc<RemoteState>,
    upstream: Arc<Upstream>,
    transfers: Arc<Transfers>,
    room: Arc<Room>,
    checks: Arc<Checks>,
    #[new(default)]
    delivered: Recent<Delivery, 32_768>,
    /// When entries last failed. They go to the back, so that they cannot starve the rest.
    #[new(default)]
    setbacks: Recent<Instant, 32_768>,
}

/// An object was seen on a remote.
#[derive(Clone)]
struct Delivery {
    remote: Weak<Remote>,
    /// As a directory, it was seen with all its members.
    upload: Upload,
    at: Instant,
    size: u64,
}

struct Round<'a> {
    uploader: &'a Uploader,
    wait: Wait,
    remote: Arc<Remote>,
    /// Names by their hashes, once an entry of the queue has lacked its name.
    listed: Mutex<BTreeMap<Area, HashMap<Digest, NameKey>>>,
    in_flight: Mutex<HashSet<Upload>>,
    /// Why entries stay in the queue.
    setbacks: Mutex<Vec<Error>>,
}

/// Whether all that lies below a directory is known to be on the remote.
#[derive(Clone, Copy)]
enum Members {
    Sent,
    Unsent,
}

fn item_of(upload: Upload) -> RemoteItem {
    match upload {
        Upload::Object(digest) | Upload::Directory(digest) => RemoteItem::Object(digest),
        Upload::Name(_, hash) => RemoteItem::Name(hash),
    }
}

impl Uploader {
    /// Sends what is in the queue now. Returns how many entries it found.
    pub fn round(&self, wait: Wait, user: Option<u32>, progress: &dyn Progress) -> Result<usize> {
        let is_wanted =
            |upload| user.map_or(Ok(true), |user| self.uploads.is_queued_for(upload, user));
        let wanted = |upload: Result<Upload>| {
            upload.and_then(|it| Ok(is_wanted(it)?.then_some(it))).transpose()
        };
        let mut queue =
            self.uploads.all()?.filter_map(wanted).take(ROUND).collect::<Result<Vec<_>>>()?;
        if queue.is_empty() {
            return Ok(0);
        }
        let remote = self.upstream.remote().ok_or_else(|| {
            err!(Invalid, "uploads are waiting, but there is no remote; set one with `digestfs config remote URL`")
        })?;
        queue.sort_by_cached_key(|&upload| (self.setbacks.get(upload.digest()), upload));
        progress.expect(queue.len() as u64);
        let (listed, in_flight, setbacks) = Default::default();
        let round =
            Round { uploader: self, wait: wait.afresh(), remote, listed, in_flight, setbacks };

        let (running, ended) = bounded::<()>(0);
        thread::scope(|scope| {
            let _ = thread::Builder::new().spawn_scoped(scope, || {
                while ended.recv_timeout(Duration::from_secs(1)) == Err(RecvTimeoutError::Timeout) {
                    round.tick();
                }
            });
            let _running = running;
            parallel::for_each(TRANSFERS, &queue, |&upload| {
                round
                    .take(upload)
                    .map(|()| progress.advance())
                    .or_else(|error| round.set_back(upload, error))
            })
        })?;
        let Some(error) = round.setbacks.into_inner().pop() else { return Ok(queue.len()) };
        Err(error)
    }

    /// Returns once the queue is empty, or with `user` once it has nothing of theirs.
    pub fn drain(&self, wait: Wait, user: Option<u32>, progress: &dyn Progress) -> Result<()> {
        while self.round(wait, user, progress)? > 0 {}
        Ok(())
    }

    /// Fails if an upload was given up since the last call: any, or one of `user`'s.
    pub fn report_failures(&self, user: Option<u32>) -> Result<()> {
        match self.uploads.take_failures(user)? {
            0 => Ok(()),
            failed => Err(err!(
                Refused,
                "{failed} of the uploads were refused, or evicted before their turn; `digestfs events` \
                 names them, and publishing them again queues them again"
            )),
        }
    }
}

impl Round<'_> {
    /// What must go on during a long upload.
    fn tick(&self) {
        // Shows waiters in other processes that it has not stopped.
        self.in_flight
            .lock()
            .iter()
            .for_each(|&upload| self.uploader.remote_state.heartbeat(item_of(upload)));
        // Lookups skip the remote until it answers, and the thread that would ask is busy here.
        if self.remote.outage().is_some() {
            let _ = self.remote.probe(self.wait);
        }
    }

    /// Lets the round go on without `upload`, unless the others would fail as well.
    fn set_back(&self, upload: Upload, error: Error) -> Result<()> {
        self.uploader.setbacks.put(upload.digest(), Instant::now(), 1);
        if self.setbacks.lock().len() >= MOST_SETBACKS
            || error.kind() == ErrorKind::Stuck
            || self.remote.probe(self.wait).is_err()
        {
            return Err(error);
        }
        self.setbacks.lock().push(error);
        Ok(())
    }

    /// Handles one entry of the queue. An error leaves it there.
    fn take(&self, upload: Upload) -> Result<()> {
        let taken = self.alone(
            upload,
            || Ok(!self.uploader.uploads.is_queued(upload)?),
            || match upload {
                Upload::Object(_) | Upload::Directory(_) => {
                    self.send_blob(upload, Members::Unsent).map(drop)
                }
                Upload::Name(namespace, hash) => {
                    self.send_queued(upload, Area::of_name(namespace, hash))
                }
            },
        );
        let fault = taken.as_ref().err().filter(|error| error.kind() == ErrorKind::Unavailable);
        if fault.is_some() || self.setbacks.lock().is_empty() {
            self.uploader.upstream.note_request(Direction::Up, fault);
        }
        taken.or_else(|error| if is_final(error.kind()) { Ok(()) } else { Err(error) })
    }

    /// Runs `send` while no other thread or process sends the same.
    fn alone(
        &self,
        upload: Upload,
        is_done: impl Fn() -> Result<bool>,
        send: impl FnOnce() -> Result<()>,
    ) -> Result<()> {
        self.uploader.transfers.once(self.wait, Direction::Up, item_of(upload), is_done, || {
            self.in_flight.lock().insert(upload);
            let sent = send();
            self.in_flight.lock().remove(&upload);
            sent
        })
    }

    /// The size of what was lately seen on the remote, unless it has been queued again.
    fn delivered(&self, upload: Upload) -> Result<Option<u64>> {
        let recent = self.uploader.delivered.get(upload.digest()).filter(|seen| {
            seen.at.elapsed() < DELIVERY_LASTS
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
    fn ensure(&self, upload: Upload, members: Members) -> Result<u64> {
        let size = Cell::new(0);
        let is_done = || Ok(self.delivered(upload)?.map(|seen| size.set(seen)).is_some());
        if !is_done()? {
            self.alone(upload, is_done, || {
                self.send_blob(upload, members).map(|sent| size.set(sent))
            })?;
        }
        Ok(size.get())
    }

    fn ensure_objects(&self, digests: impl IntoIterator<Item = Digest>) -> Result<()> {
        let ensure = |digest| self.ensure(Upload::Object(digest), Members::Sent).map(drop);
        digests.into_iter().try_for_each(ensure)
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
        for digest in absent {
            self.remote.size(self.wait, Key::Object(digest))?.ok_or_else(|| nowhere(digest))?;
        }
        self.ensure_objects(members.files.iter().map(|blob| blob.digest))?;
        for digest in members.directories.into_iter().filter(|&digest| digest != root) {
            self.ensure(Upload::Directory(digest), Members::Sent)?;
        }
        Ok(())
    }

    /// Sends an object, or a directory after its members, and takes it off the queue. Returns its
    /// size.
    fn send_blob(&self, upload: Upload, members: Members) -> Result<u64> {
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
        let digest = upload.digest();
        if let (Upload::Directory(_), Members::Unsent) = (upload, members) {
            self.send_members(digest)?;
        }
        let there = self.remote.size(self.wait, Key::Object(digest))?;
        let here = self.uploader.objects.size(*self.wait, digest)?;
        if let Some(size) = there
            && here
                .is_none_or(|here| here == size && !self.uploader.remote_state.is_copy_bad(digest))
        {
            return Ok(size);
        }
        let size = self.put_object(digest)?;
        self.uploader.remote_state.note_copy_mended(digest);
        self.report(upload);
        Ok(size)
    }

    /// Sends the local copy, which may be removed or replaced meanwhile. Returns its size.
    fn put_object(&self, digest: Digest) -> Result<u64> {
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

    fn report(&self, upload: Upload) {
        let (digest, kind) = (upload.digest(), upload.kind().to_owned());
        self.uploader.events.record(EventKind::Uploaded { digest, kind });
    }

    fn send_queued(&self, upload: Upload, area: Area) -> Result<()> {
        let hash = upload.digest();
        let exists = || Ok(self.uploader.names.keys(area)?.iter().any(|key| key.hash() == hash));
        match self
            .uploader
            .uploads
            .queued_key(upload)?
            .map_or_else(|| self.search(area, hash), |key| Ok(Some(key)))?
        {
            Some(key) => self.send_name(upload, &key),
            None => self.uploader.uploads.dequeue_orphan(self.wait, upload, exists),
        }
    }

    /// For an entry that an older release has queued, or that power loss has emptied.
    fn search(&self, area: Area, hash: Digest) -> Result<Option<NameKey>> {
        let mut listed = self.listed.lock();
        if let Entry::Vacant(unlisted) = listed.entry(area) {
            let keys = self.uploader.names.keys(area)?.into_iter();
            unlisted.insert(keys.map(|key| (key.hash(), key)).collect());
        }
        Ok(listed.get(&area).and_then(|keys| keys.get(&hash).cloned()))
    }

    fn send_name(&self, upload: Upload, key: &NameKey) -> Result<()> {
        let (version, record) = self.uploader.names.read_versioned(key)?;
        // A newer write has a claim on the same entry of the queue.
        let give_up = || {
            self.uploader.uploads.dequeue_orphan(self.wait, upload, || {
                Ok(self.uploader.names.version(key) != version)
            })
        };
        let Some(record) = record.filter(|record| !record.is_expired() && record.synced.is_none())
        else {
            return give_up();
        };
        let value = match &key.namespace.content {
            Some(format) => self.content_of(key, record.target.digest(), format),
            None => self.ref_to(record.target),
        };
        match value.and_then(|value| {
            self.remote.put(self.wait, Key::Name(key.hash()), Source::Bytes(&value))
        }) {
            Ok(()) => self.report(upload),
            Err(error) if is_final(error.kind()) => {
                self.uploader.uploads.report_lost(upload, true, &format!("the {key}: {error}"));
                return give_up();
            }
            Err(error) => return Err(error),
        }
        seam::reach("name-uploaded");
        let synced = Record { synced: Some(clock::now()), ..record };
        match self
            .uploader
            .room
            .with(*self.wait, 0, || self.uploader.names.prepare(self.wait, &synced, None))
        {
            Ok(mut prepared) => self
                .uploader
                .names
                .swap(self.wait, key, version, Some(&mut prepared), || true)
                .map(drop),
            // It stays a local write, which only means that it is not refreshed.
            Err(_) => give_up(),
        }
    }

    fn ref_to(&self, target: Id) -> Result<Vec<u8>> {
        let upload = match target {
            Id::Object(digest) => Upload::Object(digest),
            Id::Tree(digest) => Upload::Directory(digest),
        };
        let size = self.ensure(upload, Members::Unsent)?;
        Ok(action_result::encode_ref(target, size))
    }

    /// The bytes of a name's content, once all that they mention is on the remote.
    fn content_of(&self, key: &NameKey, digest: Digest, format: &Format) -> Result<Vec<u8>> {
        let content =
            self.read(digest, format)?.ok_or_else(|| err!(Missing, "its result is gone"))?;
        action_result::check_is_no_ref(&content, ErrorKind::Refused)?;
        let (objects, lists) = (format.mentions)(&content);
        self.ensure_objects(objects)?;
        for &list in &lists {
            self.ensure_objects(
                self.read(list, format)?.iter().flat_map(|it| (format.listed)(it)),
            )?;
        }
        self.ensure_objects(lists)?;
        if self.has_ref_at(Key::Name(key.hash()))? {
            return Err(err!(Refused, "the remote has a ref under that key, which stays"));
        }
        Ok(content)
    }

    fn has_ref_at(&self, key: Key) -> Result<bool> {
        if self.remote.size(self.wait, key)?.is_none_or(|size| !REF_SIZES.contains(&size)) {
            return Ok(false);
        }
        let value = self.remote.get(self.wait, key, |body| body.read_all(MAX_REF))?;
        Ok(value.is_some_and(|value| action_result::decode_ref(&value).is_some()))
    }

    fn read(&self, digest: Digest, format: &Format) -> Result<Option<Vec<u8>>> {
        match self.uploader.checks.sound_file(*self.wait, digest, Rigour::Always)? {
            Some(copy) if copy.meta.size > format.longest => Err(err!(
                Refused,
                "{digest} is over the limit of {} for a result",
                size(format.longest)
            )),
            Some(copy) => copy.read(0, usize::MAX).map(Some),
            None => Ok((digest == Digest::EMPTY).then(Vec::new)),
        }
    }
}

fn nowhere(digest: Digest) -> Error {
    err!(Missing, "{digest} is neither here nor on the remote")
}

/// Whether an upload that failed in this way has left the queue.
fn is_final(kind: ErrorKind) -> bool {
    matches!(kind, ErrorKind::Refused | ErrorKind::Missing | ErrorKind::NotATree)
}
