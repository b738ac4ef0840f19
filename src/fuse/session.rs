//! One worker's time on the connection: from the requests that it was left to those that it leaves.

use std::fs::{self, File};
use std::io;
use std::os::fd::{AsFd, AsRawFd, RawFd};
use std::sync::Arc;
use std::thread;
use std::time::{Duration, Instant};

use crossbeam_channel::{Receiver, bounded};
use fuser::{Config, Notifier, RequestId, SessionACL};
use rustix::net::{
    AddressFamily, RecvFlags, SendFlags, SocketFlags, SocketType, recv, send, socketpair,
};

use super::dispatch::{Dispatcher, Observer};
use super::in_flight::InFlightTable;
use super::operations::Adapter;
use super::outbox::Outbox;
use super::pruning::keep_pruning;
use super::{Device, messages};
use crate::mount::Fs;
use crate::{failpoint, handover, parallel};

/// How long a retiring worker goes on with a request that the next could start again.
const FINISHING: Duration = Duration::from_secs(1);
const QUICK: Duration = Duration::from_millis(10);
const POLL: Duration = Duration::from_micros(200);

pub(crate) struct Session {
    dispatcher: Arc<Dispatcher>,
    descriptor: Descriptor,
    /// Gets the outcome when fuser's threads have ended, as they do with the connection.
    pub ended: Receiver<io::Result<()>>,
}

/// The number through which fuser reads and replies, whatever is behind it.
struct Descriptor {
    number: RawFd,
    _keeps_it_open: Notifier,
}

impl Descriptor {
    fn redirect(&self, to: &File) -> io::Result<()> {
        // SAFETY: the number stays open, and fuser uses it for nothing but `read` and `writev`.
        let outcome = unsafe { libc::dup3(to.as_raw_fd(), self.number, libc::O_CLOEXEC) };
        if outcome < 0 { Err(io::Error::last_os_error()) } else { Ok(()) }
    }
}

impl Session {
    /// Serves `fs`, beginning with the `requests` that the worker before has left.
    ///
    /// Only fuser can make a reply, and only for a request that it has read. So it first reads from a
    /// socket, and then the device takes the socket's place.
    pub fn start(
        fs: Arc<Fs>,
        device: Arc<Device>,
        in_flight: &File,
        requests: &[Vec<u8>],
        observer: Option<Observer>,
    ) -> io::Result<Self> {
        let in_flight = InFlightTable::map(in_flight)?;
        let dispatcher = Arc::new(Dispatcher::new(fs.clone(), device.clone(), in_flight, observer));
        let (stand_in, socket) =
            socketpair(AddressFamily::UNIX, SocketType::SEQPACKET, SocketFlags::CLOEXEC, None)?;
        let ask = |request: &[u8]| send(&stand_in, request, SendFlags::NOSIGNAL).map(drop);

        let (mut config, threads) = (Config::default(), parallel::cores().clamp(3, 16));
        config.n_threads = Some(threads);
        ask(&messages::init(device.connected()?.terms.minor))?;
        // The kernel has let in only those whom the mount admits.
        let session =
            fuser::Session::from_fd(Adapter(dispatcher.clone()), socket, SessionACL::All, config)?;
        recv(&stand_in, &mut [0; 256], RecvFlags::empty())?;
        let descriptor =
            Descriptor { number: session.as_fd().as_raw_fd(), _keeps_it_open: session.notifier() };
        let (report, ended) = bounded(1);
        thread::Builder::new().name("session".into()).spawn(move || report.send(session.run()))?;

        requests.iter().try_for_each(|request| ask(request))?;
        if !dispatcher.replay.wait_for(requests.len()) {
            return Err(io::Error::other("a request of the worker before was not understood"));
        }
        descriptor.redirect(&device.connected()?.lane)?;
        // Each thread may still be waiting at the socket.
        (0..threads).for_each(|_| _ = ask(&messages::nudge()));
        dispatcher.replay.end();
        // The worker before may have had the only word of a caller's signal.
        for id in requests.iter().filter_map(|request| messages::id_of(request)) {
            dispatcher.waiting.watch(RequestId(id));
        }
        thread::Builder::new().name("prune".into()).spawn(move || keep_pruning(&fs, &device))?;
        Ok(Self { dispatcher, descriptor, ended })
    }

    /// Goes on serving until a pause would be short: while any request that has to end here has taken
    /// long, and briefly for those that the next worker would have to start again.
    pub fn wind_down(&self) {
        let (waiting, began) = (&self.dispatcher.waiting, Instant::now());
        let is_due = || {
            // On a busy disk there is always one, so the bound grows.
            let is_slow = |since: Instant| since.elapsed() > QUICK + began.elapsed() / 4;
            let is_worth_finishing = |since| since < began && began.elapsed() < FINISHING;
            !waiting.oldest(true).is_some_and(is_worth_finishing)
                && !waiting.oldest(false).into_iter().chain(handover::oldest_commit()).any(is_slow)
        };
        while !is_due() {
            failpoint::reach("winding-down");
            thread::sleep(5 * POLL);
        }
    }

    /// Stops reading requests, which the kernel then queues. Finishes those that cannot be run twice, and
    /// gives the others. The process must exit afterwards.
    pub fn pause(self) -> io::Result<Vec<Vec<u8>>> {
        let Dispatcher { device, waiting, .. } = &*self.dispatcher;
        // A `read` that is interrupted starts again, and meets the outbox.
        signal_hook::flag::register(libc::SIGURG, Arc::default())?;
        let mut outbox = Outbox::new()?;
        self.descriptor.redirect(&outbox.slot)?;
        interrupt_readers()?;
        failpoint::reach("readers-interrupted");
        while self.ended.recv_timeout(POLL).is_err_and(|error| error.is_timeout()) {
            outbox.relay(device)?;
            // A listing of the threads may miss one while others end.
            interrupt_readers()?;
        }
        while waiting.oldest(false).is_some() || !handover::try_close() {
            outbox.relay(device)?;
            thread::sleep(POLL);
        }
        outbox.relay(device)?;
        Ok(waiting.repeatable())
    }
}

fn interrupt_readers() -> io::Result<()> {
    for thread in fs::read_dir("/proc/self/task")?.flatten() {
        let is_reader =
            fs::read(thread.path().join("comm")).is_ok_and(|it| it.starts_with(b"fuser"));
        let id = thread.file_name().to_str().and_then(|id| id.parse::<libc::pid_t>().ok());
        if let Some(id) = id.filter(|_| is_reader) {
            // SAFETY: the call takes only numbers, and the signal has a handler.
            unsafe { libc::syscall(libc::SYS_tgkill, libc::getpid(), id, libc::SIGURG) };
        }
    }
    Ok(())
}
