//! Draining the upload queue. Nothing goes up before what it points to.

mod backlog;
mod names;
mod renew;
mod send;

use std::collections::{BTreeSet, HashSet};
use std::sync::atomic::AtomicU32;
use std::sync::{Arc, Weak};
use std::thread;
use std::time::{Duration, Instant};

use crossbeam_channel::{RecvTimeoutError, bounded};
use parking_lot::Mutex;

use super::upstream::Direction;
use super::{Cache, Principal};
use crate::digest::{Blob, Digest};
use crate::error::{Error, ErrorKind, Result, err};
use crate::id::Id;
use crate::names::{NameKey, NameKind};
use crate::parallel::Pool;
use crate::policy::Policy;
use crate::progress::Progress;
use crate::recent::Recent;
use crate::remote::Remote;
use crate::semaphore::Semaphore;
use crate::store::{RemoteItem, Upload};

/// How many entries of the queue one round takes.
const ROUND: usize = 65_536;
/// How many entries may fail before a round gives up on a remote that still answers.
const MAX_SETBACKS: usize = 32;

#[derive(Default)]
pub(super) struct Uploader {
    delivered: Recent<Delivery, { 2 * ROUND }>,
    /// When entries last failed. They go to the back, so that they cannot starve the rest.
    setbacks: Recent<Instant, 32_768>,
    /// What was kept for upload at the last count, and until when that count serves.
    kept: Mutex<Option<(u64, Instant)>>,
    /// For the parts that go up before their saves are whole.
    ahead: Arc<Semaphore>,
}

/// An object was seen on a remote.
#[derive(Clone)]
struct Delivery {
    remote: Weak<Remote>,
    /// As a tree, it was seen with all its members.
    upload: Upload,
    at: Instant,
    size: u64,
}

struct Round<'a> {
    cache: &'a Cache,
    remote: Arc<Remote>,
    policy: Policy,
    pool: Pool,
    began: Instant,
    misses_in_a_row: AtomicU32,
    in_flight: Mutex<HashSet<Upload>>,
    /// Why entries stay in the queue.
    setbacks: Mutex<Vec<Error>>,
}

fn item_of(upload: Upload) -> RemoteItem {
    match upload {
        Upload::Object(digest) | Upload::Tree(digest) => RemoteItem::Object(digest),
        Upload::Name(_, hash) => RemoteItem::Name(hash),
    }
}

impl Cache {
    /// Sends what is in the queue now, or what `user` waits for. Returns how many entries it found.
    pub(super) fn upload_round(&self, user: Option<u32>, progress: &dyn Progress) -> Result<usize> {
        let is_wanted =
            |upload| user.map_or(Ok(true), |user| self.store.is_queued_for(upload, user));
        let wanted = |upload: Result<Upload>| {
            upload.and_then(|it| Ok(is_wanted(it)?.then_some(it))).transpose()
        };
        let queue = self
            .store
            .queued_uploads()?
            .filter_map(wanted)
            .take(ROUND)
            .collect::<Result<Vec<_>>>()?;
        let count = queue.len();
        self.send_each(Policy::COMMAND, queue, progress, |round, upload| round.take(upload))
            .map(|()| count)
    }

    /// Returns once the queue is empty, or with `user` once it has nothing of theirs.
    pub(super) fn drain_uploads(&self, user: Option<u32>, progress: &dyn Progress) -> Result<()> {
        while self.upload_round(user, progress)? > 0 {}
        Ok(())
    }

    /// Whether a daemon drains the queue, as far as is known.
    pub(crate) fn has_uploader(&self) -> Result<bool> {
        Ok(self
            .store
            .mounts()?
            .iter()
            .any(|mount| !mount.read_only && mount.remote.error.is_none())
            || self.store.servers()?.iter().any(|it| !it.read_only && it.remote.error.is_none()))
    }

    /// Returns once the remote has these. Each is judged by itself, since any process may have sent it or given it up.
    pub(crate) fn upload_now(
        &self,
        ids: &[Id],
        names: &[NameKey],
        progress: &dyn Progress,
    ) -> Result<()> {
        if !self.store.config().uploads() {
            return Ok(());
        }
        let refused = |cause| err!(Refused, "it is on this host, but cannot be uploaded: {cause}");
        let uploads = Vec::from_iter(BTreeSet::from_iter(ids.iter().map(|&id| Upload::from(id))));
        match self.send_each(Policy::JOB, uploads, progress, |round, upload| {
            round.ensure(upload).map(drop)
        }) {
            Err(error) if is_final(error.kind()) => return Err(refused(error.to_string())),
            sent => sent?,
        }
        for key in names.iter().filter(|key| key.kind != NameKind::Pin) {
            while self.store.is_queued(key.into())? {
                self.send_each(Policy::JOB, vec![key.into()], &(), |round, upload| {
                    round.take(upload)
                })?;
            }
            // One that was written again since is back on the queue.
            let (version, record) = (self.store.name_version(key), self.store.live_name(key)?);
            if record.is_some_and(|record| record.synced.is_none() && !record.is_private)
                && !self.store.is_queued(key.into())?
                && self.store.name_version(key) == version
            {
                return Err(refused("`digestfs events` says why".into()));
            }
        }
        Ok(())
    }

    /// Sends a part of a save that is still being made. An error means that the others need not be tried.
    pub(super) fn send_ahead(&self, principal: &Principal, part: Blob) -> Result<()> {
        if !self.store.config().uploads() || !principal.may_share_saves()? {
            return Err(err!(Refused, "the save stays on this host"));
        }
        // However many saves there are, they leave the requests to readers.
        let ahead = &self.uploader.ahead;
        ahead.set_limit(self.transfers() / 8);
        let Some(_turn) = ahead.try_enter() else { return Ok(()) };
        self.send_each(Policy::JOB, vec![Upload::Object(part.digest)], &(), |round, _| {
            round.send_part(part)
        })
    }

    fn send_each(
        &self,
        policy: Policy,
        mut queue: Vec<Upload>,
        progress: &dyn Progress,
        send: impl Fn(&Round<'_>, Upload) -> Result<()> + Sync,
    ) -> Result<()> {
        if queue.is_empty() {
            return Ok(());
        }
        let remote = self.remote().ok_or_else(|| {
            err!(Invalid, "uploads are waiting, but there is no remote; set one with `digestfs config remote URL`")
        })?;
        queue.sort_by_cached_key(|&it| (self.uploader.setbacks.get(it.digest()), it));
        progress.expect(queue.len() as u64);
        let (misses_in_a_row, in_flight, setbacks) = Default::default();
        // A quarter of the requests is left to readers.
        let (pool, began) = (Pool::of(self.transfers() - self.transfers() / 4), Instant::now());
        let round = Round {
            cache: self,
            remote,
            policy,
            pool,
            began,
            misses_in_a_row,
            in_flight,
            setbacks,
        };

        let (running, ended) = bounded::<()>(0);
        thread::scope(|scope| {
            let repeat = |work: fn(&Round<'_>), seconds| {
                let (round, ended) = (&round, &ended);
                let _ = thread::Builder::new().spawn_scoped(scope, move || {
                    while ended.recv_timeout(Duration::from_secs(seconds))
                        == Err(RecvTimeoutError::Timeout)
                    {
                        work(round);
                    }
                });
            };
            repeat(|round| round.tick(), 1);
            policy.gives_up_soon.then(|| repeat(|round| round.listen(), 2));
            let _running = running;
            round.pool.for_each(&queue, |&upload| {
                send(&round, upload)
                    .map(|()| progress.advance())
                    .or_else(|error| round.set_back(upload, error))
            })
        })?;
        round.setbacks.into_inner().pop().map_or(Ok(()), Err)
    }

    /// Fails if an upload was given up since the last call: any, or one of `user`'s.
    pub(super) fn report_failed_uploads(&self, user: Option<u32>) -> Result<()> {
        match self.store.take_failed_uploads(user)? {
            0 => Ok(()),
            failed => Err(err!(
                Refused,
                "the queue has lost {}, refused or evicted too early; `digestfs events` names each, and \
                 publishing one again queues it again",
                crate::units::count(failed, "upload")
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
            .for_each(|&upload| self.cache.store.heartbeat(item_of(upload)));
        // Lookups skip the remote until it answers, and the thread that would ask is busy here.
        if self.remote.outage().is_some() {
            let _ = self.remote.probe();
        }
    }

    /// Buffers hide an upload's progress, so it takes another request to tell a slow remote from a silent one.
    fn listen(&self) {
        if !self.remote.has_answered_within(Duration::from_secs(1)) {
            let _ = self.remote.ping();
        }
    }

    /// Lets the round go on without `upload`, unless the others would fail as well.
    fn set_back(&self, upload: Upload, error: Error) -> Result<()> {
        self.cache.uploader.setbacks.put(upload.digest(), Instant::now(), 1);
        if self.setbacks.lock().len() >= MAX_SETBACKS
            || error.kind() == ErrorKind::Stuck
            || self.remote.silence(self.policy).is_some()
            || self.remote.probe().is_err()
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
            || Ok(!self.cache.store.is_queued(upload)?),
            || match upload {
                Upload::Object(_) | Upload::Tree(_) => self.send_blob(upload).map(drop),
                Upload::Name(kind, hash) => self.send_name(&kind.at(hash)),
            },
        );
        let fault = taken.as_ref().err().filter(|error| error.kind() == ErrorKind::Unavailable);
        if fault.is_some() || self.setbacks.lock().is_empty() {
            self.cache.note_request(Direction::Up, fault);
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
        self.cache.transfer_once(self.policy, (Direction::Up, item_of(upload)), is_done, || {
            self.in_flight.lock().insert(upload);
            let sent = send();
            self.in_flight.lock().remove(&upload);
            sent
        })
    }
}

pub(super) fn nowhere(digest: Digest) -> Error {
    err!(Missing, "{digest} is neither here nor on the remote")
}

/// Whether an upload that failed in this way has left the queue.
fn is_final(kind: ErrorKind) -> bool {
    matches!(kind, ErrorKind::Refused | ErrorKind::Missing | ErrorKind::NotATree)
}
