//! A worker from start to end. Its standard input is the channel to its keeper.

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
use super::protocol::{Brief, Job, Order, Report, VERSION};
use super::{background, log_file, signals};
use crate::cache::Cache;
use crate::error::{Context, Error, Result, err};
use crate::fs::{self, Fs, Ledger, Takeover};
use crate::fuse::{Device, Session};
use crate::http::{self, Listener};
use crate::id::Id;
use crate::store::{IfAbsent, Loan, MountInfo, Store};
use crate::wait::Wait;
use crate::{handover, seam};

/// After a signal: how long open files get to be closed.
pub(super) const GRACE: Duration = Duration::from_secs(2);
/// How long a retiring worker waits for what is not worth holding up the next.
const MOMENT: Duration = Duration::from_millis(250);
/// How long a retired worker goes on with its HTTP connections.
const LINGERING: Duration = Duration::from_secs(600);

/// An order, with the descriptors that it lends.
type Received = (Order, Vec<OwnedFd>);

/// Does as the keeper says. The process must exit afterwards.
pub(crate) fn work() -> Result<()> {
    let (keeper, brief) = Keeper::connect()?;
    let report = obey(&keeper, brief).unwrap_or_else(|error| Report::Failed(error.into()));
    keeper.report(&report);
    Ok(())
}

fn obey(keeper: &Keeper, first: Option<Received>) -> Result<Report> {
    let Some((Order::Prepare(brief), descriptors)) = first else {
        return Err(out_of_turn());
    };
    if brief.version > VERSION {
        return Err(err!(
            Invalid,
            "this program is older than the mount's keeper; install a newer one"
        ));
    }
    let mut descriptors = descriptors.into_iter();
    let (first, second) = (descriptors.next().ok_or_else(out_of_turn)?, descriptors.next());
    match &brief.job {
        Job::Kernel { mount_point, options } => {
            let metrics = second.map(Listener::inherit).transpose()?.map(Metrics::new);
            serve_kernel(keeper, &brief, (mount_point.as_ref(), *options), first.into(), metrics)
        }
        &Job::Http(options) => serve_http(keeper, &brief, Listener::inherit(first)?, options),
    }
}

fn serve_kernel(
    keeper: &Keeper,
    brief: &Brief,
    (mount_point, options): (&Path, fs::Options),
    ledger: File,
    metrics: Option<Metrics>,
) -> Result<Report> {
    if brief.is_trial {
        Ledger::check(&ledger)?;
        Cache::at(brief.store.as_ref(), IfAbsent::Fail)?;
    }
    let (Order::TakeOver { seat, loss }, lock_files) = keeper.report_prepared()? else {
        return Err(out_of_turn());
    };
    seam::reach("taking-over");
    let cache = Cache::over(Store::borrow(brief.store.as_ref(), Loan { seat, lock_files })?)?;
    let device = Arc::new(Device::default());
    let takeover =
        Takeover { ledger, first_number: seat.first_number, loss, kernel: device.clone() };
    let (fs, unfinished) = Fs::new(Wait::COMMAND, &cache.parts, options, takeover)?;
    // Whatever becomes of this worker, what is open stays so.
    let (fs, unfinished) = (ManuallyDrop::new(Arc::new(fs)), ManuallyDrop::new(unfinished));
    let fs = Arc::clone(&fs);
    seam::reach("taken-over");
    keeper.report(&Report::TakenOver);

    let (Order::ServeKernel { terms, device_number }, descriptors) = keeper.next_order()? else {
        return Err(out_of_turn());
    };
    let [lane, bookmarks] = <[OwnedFd; 2]>::try_from(descriptors).map_err(|_| out_of_turn())?;
    device.connect(lane.into(), terms, device_number);
    let (requests, observer) =
        (ManuallyDrop::into_inner(unfinished).accept(), metrics.as_ref().map(Metrics::observer));
    let serving = || format!("serve {mount_point:?}");
    let session = Session::start(fs.clone(), device, &bookmarks.into(), &requests, observer)
        .cannot(serving)?;
    let (tell_lost, lost) = bounded(1);
    let info = announce(&cache.store, brief, mount_point, options)?;
    background::start(&cache, !options.read_only, Some((fs.clone(), info)), &tell_lost)?;
    let metrics =
        metrics.map(|metrics| metrics.serve(cache.clone(), Some(fs.clone()))).transpose()?;
    if let Err(error) = cache.store.session.settle_inheritance(Wait::COMMAND) {
        log::warn!("cannot clear what the worker before has left: {error}");
    }
    keeper.report(&Report::Serving);

    match keeper.serve_until(&session.ended, &lost) {
        End::Retire | End::Dismissed => {
            metrics.map(|metrics| metrics.retire().recv_timeout(MOMENT));
            // Most uses are flushed while it still serves.
            flush_uses(&cache, 8 * MOMENT);
            session.wind_down();
            fs.hand_over(session.pause().cannot(|| "stop serving")?);
            flush_uses(&cache, MOMENT);
            handover::end_edits(MOMENT);
            seam::reach("handed-over");
            return Ok(Report::Retired);
        }
        End::StoreLost(cause) => return Ok(Report::StoreLost(cause.into())),
        End::Stop => drop(session.ended.recv_timeout(GRACE)),
        End::Done(outcome) => outcome.cannot(serving)?,
    }
    within(CLEARING_UP, move || {
        if cache.store.presence.check_present().is_ok() {
            fs.shut_down(Wait::BACKGROUND);
            cache.store.uses.flush();
        }
    });
    Ok(Report::Ended)
}

/// Tells `status` of this worker, and turns to the log that the keeper uses.
fn announce(
    store: &Store,
    brief: &Brief,
    mount_point: &Path,
    options: fs::Options,
) -> Result<MountInfo> {
    let log = brief.is_detached.then(|| log_file::log_to(store)).transpose()?.flatten();
    let info = MountInfo {
        path: mount_point.to_string_lossy().into_owned(),
        pid: Some(store.session.pid()),
        worker: Some(std::process::id()),
        read_only: options.read_only,
        tree: options.tree.map(Id::Tree),
        log: log.map(|path| path.to_string_lossy().into_owned()),
        remote_outage: None,
    };
    if let Err(error) = store.session.describe_mount(&info) {
        log::warn!("`digestfs status` will not show this mount: {error}");
    }
    Ok(info)
}

fn flush_uses(cache: &Cache, patience: Duration) {
    let store = cache.store.clone();
    within(patience, move || store.uses.flush());
}

/// This one has a session of its own in the store, since two of them can serve at once.
fn serve_http(
    keeper: &Keeper,
    brief: &Brief,
    listener: Listener,
    options: http::Options,
) -> Result<Report> {
    let cache = Cache::at(brief.store.as_ref(), IfAbsent::Fail)?;
    let (Order::ServeHttp, _) = keeper.report_prepared()? else { return Err(out_of_turn()) };
    let (tell_lost, lost) = bounded(1);
    background::start(&cache, false, None, &tell_lost)?;
    let serving =
        serve_tools(listener, &cache, options, getppid().map_or(0, |pid| pid.as_raw_pid() as u32))?;
    if brief.is_detached {
        log_file::log_to(&cache.store)?;
        background::follow_log(&cache, &tell_lost)?;
    }
    keeper.report(&Report::Serving);

    let report = match keeper.serve_until(&never::<()>(), &lost) {
        End::StoreLost(cause) => return Ok(Report::StoreLost(cause.into())),
        End::Retire => {
            select_biased! {
                recv(serving.retire()) -> _ => {}
                recv(keeper.orders) -> _ => {}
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
    err!(Invalid, "the keeper has given an order that this worker does not expect")
}

struct Keeper {
    channel: Arc<Channel>,
    orders: Receiver<Received>,
    signalled: Receiver<()>,
}

/// Why a worker stops serving.
enum End<T> {
    Retire,
    /// It has had a signal, and its keeper has not.
    Dismissed,
    Stop,
    StoreLost(Error),
    Done(T),
}

impl Keeper {
    /// Also gives the first order.
    fn connect() -> Result<(Self, Option<Received>)> {
        let connect = || {
            let channel = Arc::new(Channel(std::io::stdin().as_fd().try_clone_to_owned()?));
            rustix::net::sockopt::socket_type(&channel.0)?;
            set_parent_process_death_signal(Some(Signal::KILL))?;
            // It is started by a descriptor's number, and named after that.
            rustix::thread::set_name(c"digestfs")?;
            let first = channel.receive().ok();
            // Before there are other threads, since each has capabilities of its own.
            if matches!(&first, Some((Order::Prepare(brief), _)) if matches!(brief.job, Job::Http(_)))
            {
                drop_mounting()?;
            }
            let ((tell, orders), from_keeper) = (unbounded(), channel.clone());
            thread::Builder::new().name("orders".into()).spawn(move || {
                // It ends if the keeper has died, which may have been too early for the signal.
                while from_keeper.receive().is_ok_and(|order| tell.send(order).is_ok()) {}
            })?;
            std::io::Result::Ok((channel, orders, first))
        };
        let (channel, orders, first) =
            connect().cannot(|| "hear a keeper").map_err(|it| it.cure("run `digestfs mount`"))?;
        Ok((Self { channel, orders, signalled: signals::watch()? }, first))
    }

    fn report(&self, report: &Report) {
        let _ = self.channel.send(report, &[]);
    }

    fn report_prepared(&self) -> Result<Received> {
        let _ = self.channel.send(&Report::Prepared, &[own_program()?.as_fd()]);
        self.next_order()
    }

    fn next_order(&self) -> Result<Received> {
        self.orders.recv().map_err(|_| out_of_turn())
    }

    fn serve_until<T>(&self, done: &Receiver<T>, lost: &Receiver<Error>) -> End<T> {
        let (mut signalled, mut dismissed) = (self.signalled.clone(), never());
        loop {
            select_biased! {
                recv(self.orders) -> order => {
                    return if let Ok((Order::Retire, _)) = order { End::Retire } else { End::Stop };
                }
                recv(done) -> outcome => return outcome.map_or(End::Stop, End::Done),
                recv(lost) -> cause => return cause.map_or(End::Stop, End::StoreLost),
                // A terminal and systemd signal the keeper too, and its order is on its way.
                recv(signalled) -> _ => (signalled, dismissed) = (never(), after(4 * MOMENT)),
                recv(dismissed) -> _ => return End::Dismissed,
            }
        }
    }
}
