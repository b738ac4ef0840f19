//! Running a request on a thread that can afford what it waits for, and answering it once.

use std::collections::HashMap;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::time::{Duration, Instant};

use fuser::{Errno, Request, RequestId};
use parking_lot::Mutex;

use super::convert::errno;
use super::linger::Linger;
use super::pool::Pool;
use super::signals;
use crate::fs::{Answer, Fail, Fs, Op, Pace};
use crate::seam;

const WATCH_EVERY: Duration = Duration::from_millis(50);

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

pub(super) struct Dispatcher {
    pub fs: Arc<Fs>,
    pub linger: Linger,
    observer: Option<Observer>,
    /// Apart, so that a slow remote never keeps local work waiting.
    disk: Pool,
    remote: Pool,
    watchers: Pool,
    deferred: Mutex<HashMap<RequestId, Deferred>>,
}

/// A request that has gone to a pool, and has no answer yet.
struct Deferred {
    thread: u32,
    /// How to fail it, once it waits for the remote.
    abort: Option<Box<dyn FnOnce() + Send>>,
}

impl Deferred {
    fn of(call: &Call) -> Self {
        Self { thread: call.op.thread, abort: None }
    }
}

/// One request on its way.
pub(super) struct Call {
    name: &'static str,
    id: RequestId,
    pub op: Op,
    began: Option<Instant>,
}

impl Dispatcher {
    pub fn new(fs: Arc<Fs>, observer: Option<Observer>) -> Self {
        let (disk, remote) = (Pool::new("disk", 256), Pool::new("remote", 1024));
        let watchers = Pool::new("signals", 1024);
        Self {
            fs,
            linger: Linger::default(),
            observer,
            disk,
            remote,
            watchers,
            deferred: Mutex::default(),
        }
    }

    pub fn call(&self, name: &'static str, request: &Request) -> Call {
        let op =
            Op { uid: request.uid().unwrap_or(u32::MAX), thread: request.pid(), pace: Pace::Now };
        Call {
            name,
            id: request.request_id(),
            op,
            began: self.observer.as_ref().map(|_| Instant::now()),
        }
    }

    /// Runs `work`, here if it is quick, and passes its result to `answer`.
    pub fn serve<R: Reply, T>(
        self: &Arc<Self>,
        call: Call,
        reply: R,
        work: impl Fn(&Fs, &Op) -> Answer<T> + Send + 'static,
        answer: impl FnOnce(&Fs, R, T) + Send + 'static,
    ) {
        match self.attempt(&call, &work) {
            Err(Fail::Wait(pace)) if pace > call.op.pace => {
                self.defer(call, pace, reply, work, answer)
            }
            result => {
                self.finish(&call, reply, result, answer);
                if call.op.pace == Pace::Now {
                    self.linger.for_next_request();
                }
            }
        }
    }

    /// A panic fails its own request only.
    pub fn attempt<T>(&self, call: &Call, work: impl FnOnce(&Fs, &Op) -> Answer<T>) -> Answer<T> {
        let work = || {
            seam::reach(call.name);
            work(&self.fs, &call.op)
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
        if call.op.pace != Pace::Now {
            self.deferred.lock().remove(&call.id);
        }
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
        pace: Pace,
        reply: R,
        work: impl Fn(&Fs, &Op) -> Answer<T> + Send + 'static,
        answer: impl FnOnce(&Fs, R, T) + Send + 'static,
    ) {
        call.op.pace = pace;
        let this = self.clone();
        if pace != Pace::Remote {
            self.deferred.lock().entry(call.id).or_insert_with(|| Deferred::of(&call));
            return self.disk.run(move || this.serve(call, reply, work, answer));
        }
        // An interrupt takes the reply and leaves the work running, for those who share it.
        let reply = Arc::new(Mutex::new(Some(reply)));
        let waiting = reply.clone();
        let abort = move || waiting.lock().take().map_or((), |reply| reply.fail(Errno::EINTR));
        self.deferred.lock().entry(call.id).or_insert_with(|| Deferred::of(&call)).abort =
            Some(Box::new(abort));
        self.remote.run(move || {
            let is_wanted = reply.lock().is_some();
            let result = is_wanted.then(|| this.attempt(&call, &work));
            if let (Some(result), Some(reply)) = (result, reply.lock().take()) {
                this.finish(&call, reply, result, answer);
            }
        });
    }

    /// False if the request has not been deferred, or not yet.
    ///
    /// The kernel tells of a request's first signal only, whatever it is, and never restarts the
    /// call. So the caller is watched from then on, until it has a signal that is worth an `EINTR`.
    pub fn interrupt(self: &Arc<Self>, id: RequestId) -> bool {
        let Some(thread) = self.deferred.lock().get(&id).map(|request| request.thread) else {
            return false;
        };
        let this = self.clone();
        self.watchers.run(move || {
            while this.deferred.lock().contains_key(&id) {
                if signals::wants_to_leave(thread) {
                    this.abort(id);
                }
                std::thread::sleep(WATCH_EVERY);
            }
        });
        true
    }

    /// Fails the request, if it waits for the remote.
    fn abort(&self, id: RequestId) {
        let mut deferred = self.deferred.lock();
        if let Some(abort) = deferred.get_mut(&id).and_then(|request| request.abort.take()) {
            deferred.remove(&id);
            drop(deferred);
            abort();
        }
    }
}
