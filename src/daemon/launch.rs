//! Starting a worker, talking to it, and seeing it gone.

use std::ffi::{OsStr, OsString};
use std::fs::File;
use std::io;
use std::os::fd::{AsRawFd, BorrowedFd, OwnedFd};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{MetadataExt, OpenOptionsExt};
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::path::{Path, PathBuf};
use std::process::{Child, Command};
use std::sync::Arc;
use std::thread;
use std::time::Duration;

use crossbeam_channel::{Receiver, after, select_biased, unbounded};

use super::channel::Channel;
use super::protocol::{Message, Report};
use crate::error::{Context, Error, Result, err};
use crate::remote::{Credentials, is_credential};

const OWN_PROGRAM: &str = "/proc/self/exe";

/// The path that this program was started from, with its symlinks: an upgrade may point them elsewhere.
pub(super) fn program_path() -> io::Result<PathBuf> {
    let identity = |path: &Path| path.metadata().map(|meta| (meta.dev(), meta.ino())).ok();
    let path = std::path::absolute(OsStr::from_bytes(rustix::param::linux_execfn().to_bytes()))?;
    let is_own = !path.starts_with("/proc")
        && !path.starts_with("/dev")
        && identity(&path) == identity(OWN_PROGRAM.as_ref());
    if is_own { Ok(path) } else { std::env::current_exe() }
}

/// The running program, which stays this one whatever becomes of its path.
pub(super) fn own_program() -> Result<File> {
    let opened = File::options().read(true).custom_flags(libc::O_PATH).open(OWN_PROGRAM);
    opened.cannot(|| format!("open {OWN_PROGRAM}"))
}

/// What workers are started from.
#[derive(Clone)]
pub(super) struct Launcher {
    pub program: Program,
    /// In place of those in the supervisor's environment.
    pub credentials: Option<Credentials>,
    /// Disconnected once the supervisor is asked to stop, which ends every wait for a worker.
    pub signalled: Receiver<()>,
}

#[derive(Clone)]
pub(super) enum Program {
    At(PathBuf),
    Open(Arc<OwnedFd>),
}

impl Launcher {
    pub fn spawn(&self, mount_point: &Path) -> Result<Worker> {
        let path = match &self.program {
            Program::At(path) => path.clone(),
            Program::Open(file) => format!("/proc/self/fd/{}", file.as_raw_fd()).into(),
        };
        let mut command = Command::new(&path);
        // The mount point is only for `ps`.
        command.arg0("digestfs").args(["worker", "--"]).arg(mount_point).current_dir("/");
        command.env_remove("NOTIFY_SOCKET");
        if let Some(credentials) = &self.credentials {
            let is_replaced = |name: &OsString| name.to_str().is_some_and(is_credential);
            std::env::vars_os()
                .map(|(name, _)| name)
                .filter(is_replaced)
                .for_each(|name| _ = command.env_remove(name));
            command.envs(credentials.iter().filter(|(name, _)| is_credential(name)).cloned());
        }
        let start = || {
            let ((channel, theirs), (tell, reports)) = (Channel::pair()?, unbounded());
            let child = { command }.stdin(theirs.0).spawn()?;
            let (channel, signalled) = (Arc::new(channel), self.signalled.clone());
            let worker = Worker { child, channel: channel.clone(), reports, signalled };
            let listen =
                move || while channel.receive().is_ok_and(|report| tell.send(report).is_ok()) {};
            thread::Builder::new().name("reports".into()).spawn(listen).map(|_| worker)
        };
        start().cannot(|| format!("run {path:?}"))
    }
}

/// Dropping it kills it.
pub(super) struct Worker {
    child: Child,
    channel: Arc<Channel>,
    /// Disconnected when it has died.
    pub reports: Receiver<(Report, Vec<OwnedFd>)>,
    signalled: Receiver<()>,
}

impl Worker {
    pub fn pid(&self) -> u32 {
        self.child.id()
    }

    /// If it cannot hear, its reports will tell why.
    pub fn tell(&self, message: &Message, descriptors: &[BorrowedFd]) {
        let _ = self.channel.send(message, descriptors);
    }

    /// Gives a message, and waits until it is carried out. Gives the descriptors of the report.
    pub fn ask(
        &mut self,
        message: &Message,
        descriptors: &[BorrowedFd],
        timeout: Duration,
    ) -> Result<Vec<OwnedFd>> {
        self.tell(message, descriptors);
        match self.next_report(timeout)? {
            Some((Report::Prepared | Report::TakenOver | Report::Serving, descriptors)) => {
                Ok(descriptors)
            }
            Some((Report::Failed(error) | Report::StoreLost(error), _)) => Err(error.into_error()),
            Some((Report::Retired | Report::Ended, _)) | None => Err(self.death()),
        }
    }

    /// `None` if it has died.
    pub fn next_report(&self, timeout: Duration) -> Result<Option<(Report, Vec<OwnedFd>)>> {
        select_biased! {
            recv(self.reports) -> report => Ok(report.ok()),
            recv(self.signalled) -> _ => Err(err!(Io, "the mount is being stopped")),
            recv(after(timeout)) -> _ => {
                Err(err!(Stuck, "the worker, process {}, has not answered within {timeout:?}", self.pid()))
            }
        }
    }

    /// Makes sure that it is gone, and says how it went.
    pub fn death(&mut self) -> Error {
        let _ = self.child.kill();
        let status = self.child.wait().map_or_else(|cause| cause.to_string(), |it| it.to_string());
        err!(Io, "the worker, process {}, has ended with {status}", self.pid())
    }

    /// As the OOM killer does it.
    pub fn was_killed(&mut self) -> bool {
        matches!(self.child.try_wait(), Ok(Some(status)) if status.signal() == Some(libc::SIGKILL))
    }

    pub fn has_exited(&mut self) -> bool {
        !matches!(self.child.try_wait(), Ok(None))
    }
}

impl Drop for Worker {
    fn drop(&mut self) {
        self.death();
    }
}
