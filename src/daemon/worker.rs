//! A worker from start to end. Its standard input is the channel to its supervisor.

use std::fs::File;
use std::mem::ManuallyDrop;
use std::os::fd::{AsFd, OwnedFd};
use std::path::Path;
use std::sync::Arc;
use std::thread;
use std::time::Duration;

use crossbeam_channel::{Receiver, after, bounded, never, select_biased, unbounded};
use rustix::process::{Signal, getppid, set_parent_process_death_signal};

use super::channel::Channel;
use super::launch::own_program;
use super::listeners::serve_tools;
use super::metrics::Metrics;
use super::process::{CLEARING_UP, drop_mounting, leave, within};
use super::protocol::{Brief, Job, Message, Report};
use super::{background, log_file, signals};
use crate::cache::Cache;
use crate::error::{Context, Error, Result, err};
use crate::fuse::{Device, Session};
use crate::id::Id;
use crate::mount::{self, Fs, Ledger, Takeover};
use crate::server::{self, Listener};
use crate::store::{IfAbsent, Loan, MountInfo, Store};
use crate::{failpoint, handover};

/// After a signal: how long open files get to be closed.
pub(super) const GRACE: Duration = Duration::from_secs(2);
/// How long a retiring worker waits for what is not worth holding up the next.
const MOMENT: Duration = Duration::from_millis(250);
/// How long a retired worker goes on with its connections, and with the holds of builds that have yet to call the next.
const LINGERING: Duration = Duration::from_secs(900);

/// A message, with the descriptors that it lends.
type Received = (Message, Vec<OwnedFd>);

/// Does as the supervisor says. The process must exit afterwards.
pub(crate) fn work() -> Result<()> {
    let (supervisor, brief) = Supervisor::connect()?;
    let report = obey(&supervisor, brief).unwrap_or_else(|error| Report::Failed(error.into()));
    supervisor.report(&report);
    Ok(())
}

fn obey(supervisor: &Supervisor, first: Option<Received>) -> Result<Report> {
    let Some((Message::Prepare(brief), descriptors)) = first else {
        return Err(out_of_turn());
    };
    let mut descriptors = descriptors.into_iter();
    let (first, second) = (descriptors.next().ok_or_else(out_of_turn)?, descriptors.next());
    match &brief.job {
        Job::Kernel { mount_point, options } => {
            let metrics = second.map(Listener::inherit).transpose()?.map(Metrics::new);
            serve_kernel(supervisor, &brief, (mount_point.as_ref(), options), first.into(), metrics)
        }
        Job::Http(options) => {
            serve_http(supervisor, &brief, Listener::inherit(first)?, options.clone())
        }
    }
}

fn serve_kernel(
    supervisor: &Supervisor,
    brief: &Brief,
    (mount_point, options): (&Path, &mount::Options),
    ledger: File,
    metrics: Option<Metrics>,
) -> Result<Report> {
    if brief.is_trial {
        Cache::at(brief.store.as_ref(), IfAbsent::Fail)?;
        Ledger::check(&ledger)?;
    }
    let (Message::TakeOver { seat, loss }, lock_files) = supervisor.report_prepared()? else {
        return Err(out_of_turn());
    };
    failpoint::reach("taking-over");
    let cache = Cache::over(Store::borrow(brief.store.as_ref(), Loan { seat, lock_files })?)?;
    let device = Arc::new(Device::default());
    let takeover =
        Takeover { ledger, first_number: seat.first_number, loss, kernel: device.clone() };
    let (fs, unfinished) = Fs::new(cache.clone(), options.clone(), takeover)?;
    // Whatever becomes of this worker, what is open stays so.
    let (fs, unfinished) = (ManuallyDrop::new(Arc::new(fs)), ManuallyDrop::new(unfinished));
    let fs = Arc::clone(&fs);
    failpoint::reach("taken-over");
    supervisor.report(&Report::TakenOver);

    let (Message::ServeKernel { terms, device_number }, descriptors) = supervisor.next_message()?
    else {
        return Err(out_of_turn());
    };
    let [lane, in_flight] = <[OwnedFd; 2]>::try_from(descriptors).map_err(|_| out_of_turn())?;
    device.connect(lane.into(), terms, device_number);
    let (requests, observer) =
        (ManuallyDrop::into_inner(unfinished).accept(&fs), metrics.as_ref().map(Metrics::observer));
    let serving = || format!("serve {mount_point:?}");
    let session = Session::start(fs.clone(), device, &in_flight.into(), &requests, observer)
        .cannot(serving)?;
    let (tell_lost, lost) = bounded(1);
    let info = announce(&cache.store, brief, mount_point, options)?;
    background::start(&cache, !options.read_only, Some((fs.clone(), info)), &tell_lost)?;
    let metrics =
        metrics.map(|metrics| metrics.serve(cache.clone(), Some(fs.clone()))).transpose()?;
    if let Err(error) = cache.store.settle_inheritance() {
        log::warn!("cannot clear what the worker before has left: {error}");
    }
    supervisor.report(&Report::Serving);

    match supervisor.serve_until(&session.ended, &lost) {
        End::Retire | End::Dismissed => {
            metrics.map(|metrics| metrics.retire().recv_timeout(MOMENT));
            // Most uses are flushed while it still serves.
            flush_uses(&cache, 8 * MOMENT);
            session.wind_down();
            fs.hand_over(session.pause().cannot(|| "stop serving")?);
            flush_uses(&cache, MOMENT);
            handover::end_edits(MOMENT);
            return Ok(Report::Retired);
        }
        End::StoreLost(cause) => return Ok(Report::StoreLost(cause.into())),
        End::Stop => drop(session.ended.recv_timeout(GRACE)),
        End::Done(outcome) => outcome.cannot(serving)?,
    }
    within(CLEARING_UP, move || {
        if cache.store.check_present().is_ok() {
            fs.shut_down();
            cache.store.flush_uses();
        }
    });
    Ok(Report::Ended)
}

/// Tells `status` of this worker, and turns to the log that the supervisor uses.
fn announce(
    store: &Store,
    brief: &Brief,
    mount_point: &Path,
    options: &mount::Options,
) -> Result<MountInfo> {
    let log = brief.is_detached.then(|| log_file::log_to(store)).transpose()?.flatten();
    let info = MountInfo {
        path: mount_point.to_string_lossy().into_owned(),
        pid: Some(store.pid()),
        worker: Some(std::process::id()),
        read_only: options.read_only,
        tree: options.tree.map(Id::Tree),
        log: log.map(|path| path.to_string_lossy().into_owned()),
        remote: Default::default(),
    };
    if let Err(error) = store.describe_mount(&info) {
        log::warn!("`digestfs status` will not show this mount: {error}");
    }
    Ok(info)
}

fn flush_uses(cache: &Cache, timeout: Duration) {
    let store = cache.store.clone();
    within(timeout, move || store.flush_uses());
}

/// This one has a session of its own in the store, since two of them can serve at once.
fn serve_http(
    supervisor: &Supervisor,
    brief: &Brief,
    listener: Listener,
    options: server::Options,
) -> Result<Report> {
    let cache = Cache::at(brief.store.as_ref(), IfAbsent::Fail)?;
    let (Message::ServeHttp, _) = supervisor.report_prepared()? else { return Err(out_of_turn()) };
    let (tell_lost, lost) = bounded(1);
    background::start(&cache, false, None, &tell_lost)?;
    let serving =
        serve_tools(listener, &cache, options, getppid().map_or(0, |pid| pid.as_raw_pid() as u32))?;
    if brief.is_detached {
        log_file::log_to(&cache.store)?;
        background::follow_log(&cache, &tell_lost)?;
    }
    supervisor.report(&Report::Serving);

    let report = match supervisor.serve_until(&never::<()>(), &lost) {
        End::StoreLost(cause) => return Ok(Report::StoreLost(cause.into())),
        End::Retire => {
            select_biased! {
                recv(serving.retire()) -> _ => {}
                recv(supervisor.messages) -> _ => {}
                recv(after(LINGERING)) -> _ => {}
            }
            Report::Retired
        }
        // Nobody accepts until it is gone, so it cannot wait for long.
        End::Dismissed => {
            let _ = serving.retire().recv_timeout(GRACE);
            Report::Retired
        }
        End::Stop | End::Done(()) => Report::Ended,
    };
    leave(cache);
    handover::end_edits(MOMENT);
    Ok(report)
}

fn out_of_turn() -> Error {
    err!(Invalid, "the keeper has sent a message that this worker does not expect")
}

struct Supervisor {
    channel: Arc<Channel>,
    messages: Receiver<Received>,
    signalled: Receiver<()>,
}

/// Why a worker stops serving.
enum End<T> {
    Retire,
    /// It has had a signal, and its supervisor has not.
    Dismissed,
    Stop,
    StoreLost(Error),
    Done(T),
}

impl Supervisor {
    /// Also gives the first message.
    fn connect() -> Result<(Self, Option<Received>)> {
        let connect = || {
            let channel = Arc::new(Channel(std::io::stdin().as_fd().try_clone_to_owned()?));
            rustix::net::sockopt::socket_type(&channel.0)?;
            set_parent_process_death_signal(Some(Signal::KILL))?;
            // It is started by a descriptor's number, and named after that.
            rustix::thread::set_name(c"digestfs")?;
            let first = channel.receive().ok();
            // Before there are other threads, since each has capabilities of its own.
            if matches!(&first, Some((Message::Prepare(brief), _)) if matches!(brief.job, Job::Http(_)))
            {
                drop_mounting()?;
            }
            let ((tell, messages), from_supervisor) = (unbounded(), channel.clone());
            thread::Builder::new().name("messages".into()).spawn(move || {
                // It ends if the supervisor has died, which may have been too early for the signal.
                while from_supervisor.receive().is_ok_and(|message| tell.send(message).is_ok()) {}
            })?;
            std::io::Result::Ok((channel, messages, first))
        };
        let (channel, messages, first) =
            connect().cannot(|| "hear a keeper").map_err(|it| it.cure("run `digestfs mount`"))?;
        Ok((Self { channel, messages, signalled: signals::watch()? }, first))
    }

    fn report(&self, report: &Report) {
        let _ = self.channel.send(report, &[]);
    }

    fn report_prepared(&self) -> Result<Received> {
        let _ = self.channel.send(&Report::Prepared, &[own_program()?.as_fd()]);
        self.next_message()
    }

    fn next_message(&self) -> Result<Received> {
        self.messages.recv().map_err(|_| out_of_turn())
    }

    fn serve_until<T>(&self, done: &Receiver<T>, lost: &Receiver<Error>) -> End<T> {
        let (mut signalled, mut dismissed) = (self.signalled.clone(), never());
        loop {
            select_biased! {
                recv(self.messages) -> message => {
                    return if let Ok((Message::Retire, _)) = message { End::Retire } else { End::Stop };
                }
                recv(done) -> outcome => return outcome.map_or(End::Stop, End::Done),
                recv(lost) -> cause => return cause.map_or(End::Stop, End::StoreLost),
                // A terminal and systemd signal the supervisor too, and its message is on its way.
                recv(signalled) -> _ => (signalled, dismissed) = (never(), after(4 * MOMENT)),
                recv(dismissed) -> _ => return End::Dismissed,
            }
        }
    }
}
