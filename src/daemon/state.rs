//! What a supervisor keeps, and how it passes that to a worker.

use std::fs::File;
use std::os::fd::AsFd;
use std::path::PathBuf;
use std::time::Duration;

use rustix::fs::{MemfdFlags, memfd_create};

use super::launch::{Launcher, Program, Worker};
use super::listeners::{Addresses, Listeners};
use super::mount_table::TableEntry;
use super::protocol::{Brief, Job, Message};
use super::{detach, mount_point};
use crate::error::{Context, Result, err};
use crate::fuse::{Connection, Settings};
use crate::mount::{self, Loss};
use crate::store::Store;

/// For each step of a worker's start.
pub(super) const TIMEOUT: Duration = Duration::from_secs(25);
/// The first worker of a tree's mount may have to wait for the remote.
const FIRST_TIMEOUT: Duration = Duration::from_secs(24 * 3600);

pub(crate) struct MountOptions {
    pub mount_point: PathBuf,
    pub fs: mount::Options,
    pub allow_other: bool,
    pub no_exec: bool,
    pub labels: Vec<String>,
    pub passthrough: bool,
    pub addresses: Addresses,
}

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Role {
    Kernel,
    /// Apart, so that it can finish slow transfers long after a reload.
    Http,
}

pub(super) struct MountState {
    /// Its session carries the holds and staged files of the worker that serves the kernel.
    pub store: Store,
    /// With the mount point's real path.
    pub options: MountOptions,
    listeners: Listeners,
    ledger: File,
    /// The first worker makes sure that it can serve before anything is mounted.
    pub connection: Option<Connection>,
    pub entry: Option<TableEntry>,
    /// Since a worker last began to serve.
    loss: Loss,
    /// Whether a worker may have read requests, and has not retired.
    is_served: bool,
}

impl MountState {
    pub fn new(store: Store, options: MountOptions) -> Result<Self> {
        let listeners = options.addresses.bind()?;
        let ledger =
            memfd_create("ledger", MemfdFlags::CLOEXEC).cannot(|| "make the mount's state")?.into();
        let loss = Loss::Nothing;
        Ok(Self {
            store,
            options,
            listeners,
            ledger,
            connection: None,
            entry: None,
            loss,
            is_served: false,
        })
    }

    pub fn roles(&self) -> impl Iterator<Item = Role> + use<> {
        [Role::Kernel].into_iter().chain(self.listeners.cache.as_ref().map(|_| Role::Http))
    }

    /// Starts a worker that disturbs nothing yet. From then on, `launcher` has that very program.
    pub fn prepare(&self, role: Role, launcher: &mut Launcher, is_trial: bool) -> Result<Worker> {
        let MountOptions { mount_point, fs: options, addresses, .. } = &self.options;
        let (job, descriptors) = match role {
            Role::Kernel => {
                let metrics = self.listeners.metrics.iter().map(AsFd::as_fd);
                let job = Job::Kernel { mount_point: mount_point.into(), options: options.clone() };
                (job, [self.ledger.as_fd()].into_iter().chain(metrics).collect())
            }
            Role::Http => (
                Job::Http(addresses.options(options.read_only)),
                Vec::from_iter(self.listeners.cache.iter().map(AsFd::as_fd)),
            ),
        };
        let (store, is_detached) = (self.store.root.path().into(), detach::is_detached());
        let brief = Message::Prepare(Brief { store, is_detached, is_trial, job });
        let mut worker = launcher.spawn(mount_point)?;
        let program = worker.ask(&brief, &descriptors, TIMEOUT)?.pop();
        launcher.program = Program::Open(
            program.ok_or_else(|| err!(Io, "the worker has not named its program"))?.into(),
        );
        Ok(worker)
    }

    /// Has a prepared worker serve. For the kernel, the one before must be gone.
    pub fn install(&mut self, role: Role, worker: &mut Worker) -> Result<()> {
        if role == Role::Http {
            return worker.ask(&Message::ServeHttp, &[], TIMEOUT).map(drop);
        }
        let message = Message::TakeOver { seat: self.store.lend(), loss: self.loss };
        let timeout = if self.connection.is_some() { TIMEOUT } else { FIRST_TIMEOUT };
        worker.ask(&message, &self.store.locks.descriptions(), timeout)?;
        let connection = match self.connection.take() {
            Some(connection) => connection,
            None => self.mount()?,
        };
        let connection = self.connection.insert(connection);
        let device_number = self.entry.as_ref().and_then(TableEntry::device_number);
        let message = Message::ServeKernel { terms: connection.terms, device_number };
        self.is_served = true;
        worker.ask(&message, &connection.descriptors(), TIMEOUT)?;
        self.loss = Loss::Nothing;
        Ok(())
    }

    fn mount(&mut self) -> Result<Connection> {
        let MountOptions {
            mount_point: path, fs, allow_other, no_exec, labels, passthrough, ..
        } = &self.options;
        let settings = Settings {
            source: self.store.root.path().to_string_lossy().into_owned(),
            allow_other: *allow_other,
            no_exec: *no_exec,
            labels: labels.clone(),
            passthrough: *passthrough,
        };
        let mount = || {
            Connection::mount(path, fs, settings).map_err(|cause| mount_point::explain(cause, path))
        };
        let connection = mount_point::occupy(path, mount)?;
        self.entry = mount_point::occupant(path);
        Ok(connection)
    }

    /// Takes note that the worker for the kernel is gone, and fails the calls that it has not left to the next.
    pub fn vacate(&mut self, has_retired: bool) {
        if let Some(connection) =
            self.connection.as_mut().filter(|_| self.is_served && !has_retired)
        {
            self.loss = connection.sweep().max(self.loss);
        }
        self.is_served = false;
    }

    /// About how many requests of the kernel have been read.
    pub fn requests(&self) -> u64 {
        self.connection.as_ref().map_or(0, Connection::requests)
    }

    /// Detaches the mount at once. The connection ends when the last open file is closed.
    pub fn detach(&mut self) {
        let path = &self.options.mount_point;
        let device = |entry: &TableEntry| entry.device.clone();
        // Unmounting goes by path, and after a lazy unmount the path may be another daemon's.
        if let Some(connection) = &mut self.connection
            && mount_point::occupant(path).as_ref().map(device) == self.entry.as_ref().map(device)
            && let Err(error) = connection.detach()
        {
            log::error!("cannot unmount {path:?}: {error}");
        }
    }
}
