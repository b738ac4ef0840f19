//! Running a request on a thread that can afford what it waits for, and answering it once.

use std::collections::HashMap;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::time::{Duration, Instant};

use fuser::{Errno, Request, RequestId};
use parking_lot::Mutex;

use super::convert::errno;
use super::pool::Pool;
use crate::fs::{Answer, Fail, Fs, Op, Pace};
use crate::seam;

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
    observer: Option<Observer>,
    /// Apart, so that a slow remote never keeps local work waiting.
    disk: Pool,
    remote: Pool,
    /// How to fail each request that waits for the remote.
    interruptible: Mutex<HashMap<RequestId, Box<dyn FnOnce() + Send>>>,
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
        Self { fs, observer, disk, remote, interruptible: Mutex::default() }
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
            result => self.finish(&call, reply, result, answer),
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
            return self.disk.run(move || this.serve(call, reply, work, answer));
        }
        // An interrupt takes the reply and leaves the work running, for those who share it.
        let reply = Arc::new(Mutex::new(Some(reply)));
        let waiting = reply.clone();
        let interrupt = move || waiting.lock().take().map_or((), |reply| reply.fail(Errno::EINTR));
        self.interruptible.lock().insert(call.id, Box::new(interrupt));
        self.remote.run(move || {
            let is_wanted = reply.lock().is_some();
            let result = is_wanted.then(|| this.attempt(&call, &work));
            this.interruptible.lock().remove(&call.id);
            if let (Some(result), Some(reply)) = (result, reply.lock().take()) {
                this.finish(&call, reply, result, answer);
            }
        });
    }

    /// False if the request does not wait for the remote, or not yet.
    pub fn interrupt(&self, id: RequestId) -> bool {
        let interrupt = self.interruptible.lock().remove(&id);
        interrupt.map(|interrupt| interrupt()).is_some()
    }
}
