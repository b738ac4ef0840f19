//! Mounting, and starting the threads that serve the kernel.

use std::fs::File;
use std::io;
use std::os::fd::AsFd;
use std::path::Path;
use std::sync::Arc;
use std::thread;

use crossbeam_channel::{Receiver, bounded};
use fuser::{Config, MountOption, Session, SessionACL, SessionUnmounter};

use super::dispatch::{Dispatcher, Observer};
use super::operations::Adapter;
use super::prune::keep_pruning;
use crate::fs::Fs;
use crate::parallel;

/// As the mount table shows it.
pub(crate) const FILESYSTEM_TYPE: &str = "fuse.digestfs";

pub(crate) struct Settings {
    /// What the mount table shows as the source: the store's path.
    pub source: String,
    pub allow_other: bool,
    pub no_exec: bool,
    /// SELinux options, such as `context=LABEL`.
    pub labels: Vec<String>,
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
        config.mount_options.extend(settings.labels.into_iter().map(MountOption::CUSTOM));
        if settings.no_exec {
            config.mount_options.push(MountOption::NoExec);
        }
        if fs.options.read_only {
            config.mount_options.push(MountOption::RO);
        }
        if fs.options.tree.is_some() {
            // The modes are the whole truth there, so the kernel need not ask.
            config.mount_options.push(MountOption::DefaultPermissions);
        }
        config.acl = if settings.allow_other { SessionACL::All } else { SessionACL::Owner };
        config.n_threads = Some(parallel::cores().clamp(3, 16));

        let dispatcher = Arc::new(Dispatcher::new(fs.clone(), settings.observer));
        let adapter = Adapter { dispatcher: dispatcher.clone(), passthrough: settings.passthrough };
        let mut session = Session::new(adapter, mount_point, &config)?;
        let unmounter = session.unmount_callable();
        let device = Arc::new(File::from(session.as_fd().try_clone_to_owned()?));
        dispatcher.linger.device.get_or_init(|| device.clone());
        let (report, ended) = bounded(1);
        thread::Builder::new().name("session".into()).spawn(move || report.send(session.run()))?;
        thread::Builder::new().name("prune".into()).spawn(move || keep_pruning(&fs, &device))?;
        Ok(Self { unmounter, ended })
    }

    /// Detaches the mount at once. The session ends when the last open file is closed.
    pub fn detach(&mut self) -> io::Result<()> {
        self.unmounter.unmount()
    }
}
