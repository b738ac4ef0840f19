//! Mounting, and the threads that serve the kernel or talk to it unasked.

use std::io;
use std::path::Path;
use std::sync::Arc;
use std::thread;
use std::time::Duration;

use crossbeam_channel::{Receiver, bounded};
use fuser::{Config, INodeNo, MountOption, Notifier, Session, SessionACL, SessionUnmounter};

use super::dispatch::{Dispatcher, Observer};
use super::operations::Adapter;
use crate::fs::Fs;
use crate::parallel;

/// As the mount table shows it.
pub(crate) const FILESYSTEM_TYPE: &str = "fuse.digestfs";

pub(crate) struct Settings {
    /// What the mount table shows as the source: the store's path.
    pub source: String,
    pub allow_other: bool,
    pub no_exec: bool,
    pub passthrough: bool,
    pub observer: Option<Observer>,
}

pub(crate) struct Mounted {
    unmounter: SessionUnmounter,
    /// Gets the outcome when the kernel has ended the session.
    pub ended: Receiver<io::Result<()>>,
}

impl Mounted {
    /// Mounts `fs` and serves it.
    pub fn start(fs: Arc<Fs>, mount_point: &Path, settings: Settings) -> io::Result<Self> {
        let mut config = Config::default();
        config.mount_options = vec![
            MountOption::FSName(settings.source),
            // fuser's own `Subtype` does not reach the kernel when root mounts.
            MountOption::CUSTOM("subtype=digestfs".into()),
            MountOption::NoSuid,
            MountOption::NoDev,
            MountOption::NoAtime,
        ];
        if settings.no_exec {
            config.mount_options.push(MountOption::NoExec);
        }
        if fs.options().read_only {
            config.mount_options.push(MountOption::RO);
        }
        if fs.options().tree.is_some() {
            // The modes are the whole truth there, so the kernel need not ask.
            config.mount_options.push(MountOption::DefaultPermissions);
        }
        config.acl = if settings.allow_other { SessionACL::All } else { SessionACL::Owner };
        config.n_threads = Some(parallel::cores().clamp(4, 16));

        let dispatcher = Arc::new(Dispatcher::new(fs.clone(), settings.observer));
        let adapter = Adapter { dispatcher, passthrough: settings.passthrough };
        let mut session = Session::new(adapter, mount_point, &config)?;
        let (unmounter, notifier) = (session.unmount_callable(), session.notifier());
        let (report, ended) = bounded(1);
        thread::Builder::new().name("session".into()).spawn(move || report.send(session.run()))?;
        thread::Builder::new().name("notifier".into()).spawn(move || notify(&fs, &notifier))?;
        Ok(Self { unmounter, ended })
    }

    /// Detaches the mount at once. The session ends when the last open file is closed.
    pub fn detach(&mut self) -> io::Result<()> {
        self.unmounter.unmount()
    }
}

/// Notifications take locks that a request in progress may have, so they get a thread of their own.
/// Each is only a hint, and fails if the kernel has dropped its subject already.
fn notify(fs: &Fs, notifier: &Notifier) {
    let (requests, ticks) =
        (fs.read_ahead_requests(), crossbeam_channel::tick(Duration::from_secs(1)));
    let mut most_inodes = 0;
    loop {
        crossbeam_channel::select! {
            recv(requests) -> request => {
                let Ok(request) = request else { return };
                fs.read_ahead(&request, |ino, bytes| drop(notifier.store(INodeNo(ino), 0, bytes)));
            }
            recv(ticks) -> _ => {
                most_inodes = fs.inode_count().max(most_inodes);
                fs.surplus_entries(|parent, name| drop(notifier.inval_entry(INodeNo(parent), &name)));
                if fs.inode_count() + 4096 < most_inodes {
                    most_inodes = 0;
                    return_free_memory();
                }
            }
        }
    }
}

/// glibc keeps what is freed in the middle of its heap unless it is asked.
fn return_free_memory() {
    #[cfg(target_env = "gnu")]
    // SAFETY: the call takes no pointers, and may be made at any time.
    unsafe {
        libc::malloc_trim(0)
    };
}
