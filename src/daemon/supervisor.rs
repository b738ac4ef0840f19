//! A mount from start to end: seeing to it that there is always a worker.

use std::ops::ControlFlow::{self, Break, Continue};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::thread;
use std::time::{Duration, Instant};

use crossbeam_channel::{Receiver, at, never, select_biased};

use super::launch::{Launcher, Program, Worker, own_program, program_path};
use super::process::{CLEARING_UP, raise_descriptor_limit};
use super::protocol::{Message, Report};
use super::reload::{self, Reload};
use super::restarts::{Life, MAX_STRIKES, Restarts};
use super::state::{MountOptions, MountState, Role, TIMEOUT};
use super::worker::GRACE;
use super::{detach, log_file, mount_point, notify, signals};
use crate::error::{Context, Error, Result, err};
use crate::failpoint;
use crate::remote::Credentials;
use crate::store::{Counter, IfAbsent, Store};

/// After the store was removed: how long the remover gets to finish.
const SETTLING: Duration = Duration::from_millis(300);

/// Serves the store until it is unmounted or removed, or a signal comes. The process must exit
/// afterwards.
pub(crate) fn keep(store: &Path, options: MountOptions) -> Result<()> {
    raise_descriptor_limit();
    let mount_point = mount_point::check(&options.mount_point, store)?;
    failpoint::reach("mount-point-checked");
    let store = Store::open(
        store,
        if options.fs.tree.is_some() { IfAbsent::Fail } else { IfAbsent::Create },
    )?;
    let state = MountState::new(store, MountOptions { mount_point, ..options })?;
    let program = Program::Open(Arc::new(own_program()?.into()));
    let mut supervisor = Supervisor {
        posts: state.roles().map(Post::new).collect(),
        state,
        launcher: Launcher { program, credentials: None, signalled: signals::watch()? },
        program_path: program_path().cannot(|| "find this program")?,
        lingering: Vec::new(),
    };
    let outcome = supervisor.start().and_then(|reloads| supervisor.watch(&reloads));
    supervisor.stop();
    outcome
}

struct Supervisor {
    /// The one for the kernel comes first.
    posts: Vec<Post>,
    /// Workers for HTTP that have retired, and still have connections.
    lingering: Vec<Worker>,
    state: MountState,
    /// Starts the program that last served, with the credentials that it had.
    launcher: Launcher,
    program_path: PathBuf,
}

struct Post {
    role: Role,
    worker: Option<Worker>,
    /// When the worker began to serve, and how many requests had been read by then.
    since: Instant,
    requests: u64,
    restarts: Restarts,
}

impl Post {
    fn new(role: Role) -> Self {
        Self { role, worker: None, since: Instant::now(), requests: 0, restarts: Restarts::new() }
    }
}

/// `Break` ends the mount.
type Next = ControlFlow<Result<()>>;

impl Supervisor {
    fn start(&mut self) -> Result<Receiver<Reload>> {
        (0..self.posts.len()).try_for_each(|post| self.fill(post))?;
        let MountState { store, options, entry, connection, .. } = &self.state;
        let mount = entry.as_ref().zip(connection.as_ref());
        let reloads = mount.map(|(entry, connection)| {
            reload::listen(
                &reload::name_of_mount(entry),
                connection.watcher(),
                store.root.owner().0,
            )
        });
        let reloads = reloads.transpose().unwrap_or_else(|error| {
            log::warn!("`digestfs reload` will not work: {error}");
            None
        });
        // The working directory would keep its filesystem busy.
        let _ = std::env::set_current_dir("/");
        if detach::is_detached() {
            detach::report_ready(store)?;
        }
        notify_if_foreground("READY=1");
        log::info!("serving {:?} at {:?}", store.root.path(), options.mount_point);
        Ok(reloads.unwrap_or_else(never))
    }

    fn watch(&mut self, reloads: &Receiver<Reload>) -> Result<()> {
        loop {
            if let Break(outcome) = self.next_event(reloads) {
                return outcome;
            }
            self.lingering.retain_mut(|worker| !worker.has_exited());
        }
    }

    fn next_event(&mut self, reloads: &Receiver<Reload>) -> Next {
        let reports = |post: usize| {
            let worker = self.posts.get(post).and_then(|post| post.worker.as_ref());
            worker.map_or_else(never, |worker| worker.reports.clone())
        };
        let vacant = self.posts.iter().enumerate().filter(|(_, post)| post.worker.is_none());
        let vacant = vacant.map(|(index, post)| (post.restarts.due, index)).min();
        let reaping =
            (!self.lingering.is_empty()).then(|| Instant::now() + Duration::from_millis(200));
        let alarm = vacant.map(|(due, _)| due).or(reaping).map_or_else(never, at);
        let (kernel, http, signalled) = (reports(0), reports(1), self.launcher.signalled.clone());
        select_biased! {
            recv(signalled) -> _ => Break(Ok(())),
            recv(kernel) -> report => self.part_with(0, report.ok().map(|it| it.0)),
            recv(http) -> report => self.part_with(1, report.ok().map(|it| it.0)),
            recv(reloads) -> reload => reload.map_or(Continue(()), |reload| self.reload(reload)),
            recv(alarm) -> _ => vacant.map_or(Continue(()), |(_, post)| self.restart(post)),
        }
    }

    /// Starts a worker for a post that has none.
    fn fill(&mut self, post: usize) -> Result<()> {
        let worker = self.state.prepare(self.posts[post].role, &mut self.launcher, false)?;
        self.install(post, worker)
    }

    fn install(&mut self, post: usize, mut worker: Worker) -> Result<()> {
        let post = &mut self.posts[post];
        post.requests = self.state.requests();
        if let Err(error) = self.state.install(post.role, &mut worker) {
            drop(worker);
            if post.role == Role::Kernel {
                self.state.vacate(false);
            }
            return Err(error);
        }
        post.since = Instant::now();
        let predecessor = post.worker.replace(worker);
        self.lingering.extend(predecessor.inspect(|worker| worker.tell(&Message::Retire, &[])));
        Ok(())
    }

    fn restart(&mut self, post: usize) -> Next {
        if let Err(cause) = self.state.store.check_present() {
            return self.lose_store(cause);
        }
        match self.fill(post) {
            Ok(()) => Continue(()),
            Err(error) => {
                self.count_death(post, error.about("no worker could start"), Life::default())
            }
        }
    }

    /// Acts on a worker's last report, or on its death without one.
    fn part_with(&mut self, post: usize, report: Option<Report>) -> Next {
        let Some(mut worker) = self.posts[post].worker.take() else { return Continue(()) };
        let (death, was_killed) = (worker.death(), report.is_none() && worker.was_killed());
        if self.posts[post].role == Role::Kernel {
            self.state.vacate(matches!(report, Some(Report::Retired | Report::Ended)));
        }
        let cause = match report {
            Some(Report::Retired) => {
                self.follow_log();
                log::info!("the worker, process {}, has retired", worker.pid());
                self.posts[post].restarts.pardon();
                return Continue(());
            }
            Some(Report::Ended) => return Break(Ok(())),
            Some(Report::StoreLost(cause)) => return self.lose_store(cause.into_error()),
            Some(Report::Failed(error)) => error.into_error().about("the worker has failed"),
            _ => death,
        };
        self.state.store.count(Counter::WorkerCrashes, 1);
        let Post { role, since, requests, .. } = self.posts[post];
        let requests =
            if role == Role::Kernel { self.state.requests().saturating_sub(requests) } else { 0 };
        self.count_death(post, cause, Life { served: since.elapsed(), requests, was_killed })
    }

    fn count_death(&mut self, post: usize, cause: Error, life: Life) -> Next {
        let Some(pause) = self.posts[post].restarts.count(life) else {
            let path = &self.state.options.mount_point;
            let cure = format!(
                "{MAX_STRIKES} in a row have died, so {path:?} is unmounted; mend the cause, and mount it again"
            );
            return Break(Err(err!(Io, "{cause}").cure(cure)));
        };
        self.follow_log();
        let when = if pause.is_zero() { "at once".into() } else { format!("in {pause:?}") };
        log::error!("{cause}; the next starts {when}");
        Continue(())
    }

    fn lose_store(&self, cause: Error) -> Next {
        let path = &self.state.options.mount_point;
        Break(Err(cause.cure(format_args!("{path:?} is unmounted, so mount it again"))))
    }

    fn reload(&mut self, mut reload: Reload) -> Next {
        if reload.is_abandoned() {
            return Continue(());
        }
        let mut next = Continue(());
        let outcome = self.replace_workers(reload.credentials.take(), &mut next);
        let outcome = outcome.map_err(|error| {
            let (program, path) = (&self.program_path, &self.state.options.mount_point);
            err!(Io, "cannot hand {path:?} over to {program:?}: {error}")
        });
        self.follow_log();
        match &outcome {
            Ok(()) => log::info!("reloaded {:?}", self.program_path),
            Err(error) => log::error!("{error}"),
        }
        // A failed reload returns only when the program before serves again.
        if next.is_continue()
            && self.posts[0].worker.is_none()
            && self.posts[0].restarts.due <= Instant::now()
        {
            next = self.restart(0);
        }
        reload.answer(outcome);
        next
    }

    /// `next` tells if the mount has ended meanwhile.
    fn replace_workers(&mut self, credentials: Option<Credentials>, next: &mut Next) -> Result<()> {
        let mut launcher =
            Launcher { program: Program::At(self.program_path.clone()), ..self.launcher.clone() };
        launcher.credentials = credentials.or(launcher.credentials);
        let successors =
            self.state.roles().map(|role| self.state.prepare(role, &mut launcher, true));
        let successors = successors.collect::<Result<Vec<_>>>().map_err(|error| {
            let cure = "the old one goes on; see the mount's log";
            error.about("the new program cannot take over").cure(cure)
        })?;
        if let Some(worker) = &self.posts[0].worker {
            worker.tell(&Message::Retire, &[]);
            // If it retires after all, the same program takes over.
            let report = worker
                .next_report(TIMEOUT)
                .map_err(|error| error.about("the old program is still at work"))?;
            *next = self.part_with(0, report.map(|it| it.0));
        }
        if next.is_break() {
            return Err(err!(Io, "the mount has ended"));
        }
        for (post, successor) in successors.into_iter().enumerate() {
            self.install(post, successor)?;
            self.launcher = launcher.clone();
        }
        Ok(())
    }

    fn follow_log(&self) {
        if detach::is_detached() {
            log_file::reopen_log(&self.state.store);
        }
    }

    fn stop(mut self) {
        let was_mounted = self.state.entry.is_some();
        if was_mounted {
            notify_if_foreground("STOPPING=1");
        }
        self.state.detach();
        let workers = self.posts.iter_mut().filter_map(|post| post.worker.take());
        let workers = Vec::from_iter(workers.chain(self.lingering));
        let MountState { store, options, .. } = &self.state;
        if store.check_present().is_ok() {
            workers.iter().for_each(|worker| worker.tell(&Message::Stop, &[]));
            let deadline = Instant::now() + GRACE + CLEARING_UP + SETTLING;
            workers.into_iter().for_each(|worker| drop(worker.reports.recv_deadline(deadline)));
            store.leave();
        } else {
            // Open files get no time, since no collector sees their holds.
            drop(workers);
            thread::sleep(SETTLING);
            if let Err(error) = store.leave_usable() {
                log::error!("{error}");
            }
        }
        if was_mounted {
            log::info!("left {:?}", options.mount_point);
        }
    }
}

/// In the background, a socket in the environment belongs to the service that ran the command.
fn notify_if_foreground(state: &str) {
    if !detach::is_detached() {
        notify::notify(state);
    }
}
