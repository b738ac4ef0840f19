//! Draining the upload queue. Nothing goes up before what it points to.

mod names;
mod objects;
mod saves;

use std::collections::{BTreeMap, BTreeSet, HashMap, HashSet};
use std::sync::atomic::AtomicU32;
use std::sync::{Arc, Weak};
use std::thread;
use std::time::{Duration, Instant};

use crossbeam_channel::{RecvTimeoutError, bounded};
use derive_new::new;
use parking_lot::Mutex;

use super::checks::Checks;
use super::packing::Packer;
use super::recent::Recent;
use super::room::Room;
use super::saves::{Manifests, SaveList};
use super::transfers::{Direction, Transfers};
use super::upstream::Upstream;
use crate::digest::Digest;
use crate::error::{Error, ErrorKind, Result, err};
use crate::id::Id;
use crate::namespace::NameKey;
use crate::parallel::Crew;
use crate::progress::Progress;
use crate::remote::Remote;
use crate::store::{Area, Events, Names, Objects, RemoteItem, RemoteState, Upload, Uploads};
use crate::wait::Wait;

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
    packer: Arc<Packer>,
    manifests: Arc<Manifests>,
    save_list: Arc<SaveList>,
    #[new(default)]
    delivered: Recent<Delivery, { 2 * ROUND }>,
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
    crew: Crew,
    began: Instant,
    misses_in_a_row: AtomicU32,
    /// Names by their hashes, once an entry of the queue has lacked its name.
    listed: Mutex<BTreeMap<Area, HashMap<Digest, NameKey>>>,
    in_flight: Mutex<HashSet<Upload>>,
    /// Why entries stay in the queue.
    setbacks: Mutex<Vec<Error>>,
}

/// Whether all that lies below a directory is known to be on the remote.
#[derive(Clone, Copy, PartialEq)]
enum Members {
    Sent,
    Unsent,
    /// Unsent, and a name makes the directory the root of a tree.
    OfTarget,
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
        let queue = self.uploads.all()?.filter_map(wanted).take(ROUND).collect::<Result<_>>()?;
        self.send(wait, queue, progress)
    }

    /// Sends one name ahead of the queue, if it is on it.
    pub fn send_now(&self, wait: Wait, key: &NameKey) -> Result<()> {
        let Some(upload) = Upload::of(key) else { return Ok(()) };
        while self.uploads.is_queued(upload)? {
            self.send(wait, vec![upload], &())?;
        }
        // Any process may have given it up. One that was written again since is back on the queue.
        let (version, record) = self.names.read_versioned(key)?;
        if self.upstream.takes_uploads()
            && record.is_some_and(|record| record.synced.is_none() && !record.is_expired())
            && !self.uploads.is_queued(upload)?
            && self.names.version(key) == version
        {
            return Err(not_uploadable());
        }
        Ok(())
    }

    /// Sends what was just published ahead of the queue.
    pub fn send_ids(&self, wait: Wait, ids: &[Id], progress: &dyn Progress) -> Result<()> {
        let upload = |&id: &Id| match id {
            Id::Object(digest) => Upload::Object(digest),
            Id::Tree(root) => Upload::Directory(root),
        };
        let failures = self.uploads.failures();
        self.send(wait, Vec::from_iter(BTreeSet::from_iter(ids.iter().map(upload))), progress)?;
        match self.uploads.failures() > failures {
            true => Err(not_uploadable()),
            false => Ok(()),
        }
    }

    fn send(&self, wait: Wait, mut queue: Vec<Upload>, progress: &dyn Progress) -> Result<usize> {
        if queue.is_empty() {
            return Ok(0);
        }
        let remote = self.upstream.remote().ok_or_else(|| {
            err!(Invalid, "uploads are waiting, but there is no remote; set one with `digestfs config remote URL`")
        })?;
        // Roots start first, so that their packs are made while the members go up.
        queue.sort_by_cached_key(|&it| {
            (self.setbacks.get(it.digest()), !self.uploads.is_root(it), it)
        });
        progress.expect(queue.len() as u64);
        let (misses_in_a_row, listed, in_flight, setbacks) = Default::default();
        // A quarter of the requests is left to readers.
        let (width, began) = (self.upstream.width(), Instant::now());
        let (wait, crew) = (wait.afresh(), Crew::of(width - width / 4));
        let round = Round {
            uploader: self,
            wait,
            remote,
            crew,
            began,
            misses_in_a_row,
            listed,
            in_flight,
            setbacks,
        };

        let (running, ended) = bounded::<()>(0);
        thread::scope(|scope| {
            let _ = thread::Builder::new().spawn_scoped(scope, || {
                while ended.recv_timeout(Duration::from_secs(1)) == Err(RecvTimeoutError::Timeout) {
                    round.tick();
                }
            });
            let _running = running;
            round.crew.for_each(&queue, |&upload| {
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
}

fn not_uploadable() -> Error {
    err!(Refused, "it is on this host, but cannot be uploaded; `digestfs events` says why")
}

/// Whether an upload that failed in this way has left the queue.
fn is_final(kind: ErrorKind) -> bool {
    matches!(kind, ErrorKind::Refused | ErrorKind::Missing | ErrorKind::NotATree)
}
