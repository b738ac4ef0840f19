//! Running a request on a thread that can afford what it waits for, and answering it once.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::time::{Duration, Instant};

use fuser::{Errno, Request, RequestId};
use parking_lot::Mutex;

use super::Device;
use super::convert::errno;
use super::in_flight::{InFlight, InFlightTable};
use super::linger::Linger;
use super::pool::Pool;
use super::queues::KeyedQueues;
use super::replay::Replay;
use super::waiting::Waiting;
use crate::error::{Error, ErrorKind, Need, Queue};
use crate::mount::{Answer, Fail, Fs, Op};
use crate::policy::Policy;
use crate::wait::Allowance;
use crate::{failpoint, handover};

/// How many of one user's reads, and how many of their other requests, are at the disk at once.
const THREADS_FOR_A_USER: usize = 128;

/// Is told the name of each operation, and how long it took.
pub(crate) type Observer = Box<dyn Fn(&'static str, Duration) + Send + Sync>;

pub(super) trait Reply: Send + 'static {
    fn fail(self, errno: Errno);
}

macro_rules! replies {
    ($($reply:ident),*) => {$(
        impl Reply for fuser::$reply {
            fn fail(self, errno: Errno) {
                self.error(errno);
            }
        }
    )*};
}
replies!(ReplyAttr, ReplyCreate, ReplyData, ReplyDirectoryPlus, ReplyEmpty, ReplyEntry);
replies!(ReplyIoctl, ReplyOpen, ReplyStatfs, ReplyWrite, ReplyXattr);

/// Runs a request, or fails it with the error that it is given. Returns the error if the request
/// has waited in vain for a stopped process, since those in line behind it would only wait as long.
type Job = Box<dyn FnOnce(Option<&Error>) -> Option<Error> + Send>;

pub(super) struct Dispatcher {
    pub fs: Arc<Fs>,
    pub device: Arc<Device>,
    pub replay: Replay,
    pub waiting: Arc<Waiting>,
    linger: Linger,
    observer: Option<Observer>,
    /// Apart, so that a slow remote keeps no local work waiting, and a crowd of readers no lookup.
    disk: Pool,
    remote: Pool,
    lookups: Pool,
    /// Each user has their own, or one user's backlog would hold up a line for all.
    queues: KeyedQueues<(u32, Queue), Job>,
    /// By uid, and by whether the work is for a read.
    users: KeyedQueues<(u32, bool), Box<dyn FnOnce() + Send>>,
}

/// One request on its way.
pub(super) struct Call {
    name: &'static str,
    id: RequestId,
    pub op: Op,
    allowance: Allowance,
    /// The request as the kernel has sent it, if it has to wait and the next worker may run it again.
    message: Option<Vec<u8>>,
    began: Option<Instant>,
}

impl Dispatcher {
    pub fn new(
        fs: Arc<Fs>,
        device: Arc<Device>,
        in_flight: InFlightTable,
        observer: Option<Observer>,
    ) -> Self {
        Self {
            fs,
            device,
            replay: Replay::default(),
            linger: Linger::default(),
            observer,
            disk: Pool::new("disk", 2048),
            remote: Pool::new("remote", 1024),
            lookups: Pool::new("remote", 512),
            queues: KeyedQueues::new(1),
            users: KeyedQueues::new(THREADS_FOR_A_USER),
            waiting: Arc::new(Waiting::new(in_flight)),
        }
    }

    pub fn note_read(&self, name: &'static str, request: &Request) {
        self.waiting.in_flight.note_read(InFlight::new(request.request_id(), name));
    }

    pub fn call(&self, name: &'static str, request: &Request) -> Call {
        self.note_read(name, request);
        let op = Op {
            uid: request.uid().unwrap_or(u32::MAX),
            thread: request.pid(),
            policy: Policy::MOUNT,
        };
        Call {
            name,
            id: request.request_id(),
            op,
            allowance: Allowance::NONE,
            message: None,
            began: self.observer.as_ref().map(|_| Instant::now()),
        }
    }

    /// Runs `work`, here if it is quick, and passes its result to `answer`. `message` gives the request
    /// as the kernel has sent it, if running it twice does no harm before it commits.
    pub fn serve<R: Reply, T>(
        self: &Arc<Self>,
        call: Call,
        message: impl FnOnce() -> Option<Vec<u8>>,
        reply: R,
        work: impl Fn(&Fs, &Op) -> Answer<T> + Send + 'static,
        answer: impl FnOnce(&Fs, R, T) + Send + 'static,
    ) {
        let caller = (!call.name.starts_with("release")).then_some(call.op.thread);
        let began = Instant::now();
        if !self.replay.is_over() {
            let (this, message) = (self.clone(), message());
            self.replay.hold(move || _ = this.start(call, || message, reply, work, answer));
        } else if self.start(call, message, reply, work, answer) {
            let took = began.elapsed();
            Allowance::NONE.run(|| self.fs.cache.read_ahead());
            self.linger.for_next_request(&self.device, caller, took);
        }
    }

    /// False if the request has to wait.
    fn start<R: Reply, T>(
        self: &Arc<Self>,
        call: Call,
        message: impl FnOnce() -> Option<Vec<u8>>,
        reply: R,
        work: impl Fn(&Fs, &Op) -> Answer<T> + Send + 'static,
        answer: impl FnOnce(&Fs, R, T) + Send + 'static,
    ) -> bool {
        let result = self.attempt(&call, &work);
        if let Err(Fail::Wait(need)) = result {
            self.defer(Call { message: message(), ..call }, need, reply, work, answer);
            return false;
        }
        self.finish(&call, reply, result, answer);
        true
    }

    /// A panic fails its own request only.
    pub fn attempt<T>(&self, call: &Call, work: impl FnOnce(&Fs, &Op) -> Answer<T>) -> Answer<T> {
        let work = || {
            failpoint::reach(call.name);
            call.allowance.run(|| work(&self.fs, &call.op))
        };
        catch_unwind(AssertUnwindSafe(work)).unwrap_or(Err(rustix::io::Errno::IO.into()))
    }

    pub fn finish<R: Reply, T>(
        &self,
        call: &Call,
        reply: R,
        result: Answer<T>,
        answer: impl FnOnce(&Fs, R, T),
    ) {
        // A reply that is dropped unsent goes out as `EIO`.
        let _ = catch_unwind(AssertUnwindSafe(|| match result {
            Ok(value) => answer(&self.fs, reply, value),
            Err(fail) => reply.fail(errno(call.name, fail)),
        }));
        if let (Some(observer), Some(began)) = (&self.observer, call.began) {
            observer(call.name, began.elapsed());
        }
    }

    pub fn defer<R: Reply, T>(
        self: &Arc<Self>,
        mut call: Call,
        need: Need,
        reply: R,
        work: impl Fn(&Fs, &Op) -> Answer<T> + Send + 'static,
        answer: impl FnOnce(&Fs, R, T) + Send + 'static,
    ) {
        // An interrupt takes the reply and leaves the work running, for those who share it.
        let reply = Arc::new(Mutex::new(Some(reply)));
        let unsent = reply.clone();
        let abort = move || unsent.lock().take().map_or((), |reply| reply.fail(Errno::EINTR));
        // Nothing would ever close the file that an abandoned `create` has opened.
        let abort = (call.name != "create").then(|| Box::new(abort) as _);
        self.waiting.add(
            InFlight::new(call.id, call.name),
            call.op.thread,
            call.message.take(),
            abort,
        );
        if call.name == "flush" {
            self.waiting.watch(call.id);
        }
        self.submit(call, need, reply, work, answer);
    }

    fn submit<R: Reply, T>(
        self: &Arc<Self>,
        mut call: Call,
        need: Need,
        reply: Arc<Mutex<Option<R>>>,
        work: impl Fn(&Fs, &Op) -> Answer<T> + Send + 'static,
        answer: impl FnOnce(&Fs, R, T) + Send + 'static,
    ) {
        call.allowance = call.allowance.meeting(need);
        let (this, id, uid) = (self.clone(), call.id, call.op.uid);
        let run = move |stuck: Option<&Error>| {
            reply.lock().as_ref()?;
            failpoint::reach(format_args!("deferred-{}", call.name));
            // A release has to happen, and nobody waits for it.
            let result = match stuck.filter(|_| call.name != "release") {
                Some(error) => Err(error.clone().into()),
                None => this.attempt(&call, &work),
            };
            let stuck = match &result {
                &Err(Fail::Wait(need)) => {
                    this.submit(call, need, reply, work, answer);
                    return None;
                }
                Err(Fail::Cache(error)) if error.kind() == ErrorKind::Stuck => Some(error.clone()),
                _ => None,
            };
            this.waiting.remove(call.id);
            let reply = reply.lock().take();
            if let Some(reply) = reply {
                this.finish(&call, reply, result, answer);
            }
            stuck
        };
        let job: Job = Box::new(move |stuck| handover::request(|| run(stuck)));
        match need {
            Need::Remote | Need::RemoteBriefly => {
                self.waiting.waits_for_remote(id);
                let pool = if need == Need::Remote { &self.remote } else { &self.lookups };
                pool.run(move || drop(job(None)));
            }
            Need::Disk => self.run_for((uid, false), move || drop(job(None))),
            Need::Turn(queue) => {
                let Some(first) = self.queues.join((uid, queue), job) else { return };
                let this = self.clone();
                let is_read = !matches!(queue, Queue::StagedInode(_));
                self.run_for((uid, is_read), move || this.work_through((uid, queue), first));
            }
        }
    }

    /// Runs `job` on a thread of its own, once the user has one to spare.
    fn run_for(self: &Arc<Self>, user: (u32, bool), job: impl FnOnce() + Send + 'static) {
        let Some(first) = self.users.join(user, Box::new(job)) else { return };
        let this = self.clone();
        self.disk.run(move || {
            first();
            std::iter::from_fn(|| this.users.next(user)).for_each(|job| job());
        });
    }

    fn work_through(&self, queue: (u32, Queue), first: Job) {
        for job in std::iter::once(first).chain(std::iter::from_fn(|| self.queues.next(queue))) {
            if let Some(stuck) = job(None) {
                self.queues
                    .take_waiting(&queue)
                    .into_iter()
                    .for_each(|job| drop(job(Some(&stuck))));
            }
        }
    }
}
