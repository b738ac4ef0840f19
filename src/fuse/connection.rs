//! The supervisor's end of a mount: mounting, and failing what a dead worker has left unanswered.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::{self, Write};
use std::mem::ManuallyDrop;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd};
use std::path::Path;
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use fuser::{Config, Filesystem, InitFlags, KernelConfig, MountOption, Request, SessionACL};
use rustix::fs::{MemfdFlags, memfd_create};
use rustix::ioctl::{Opcode, Setter, ioctl, opcode};

use super::in_flight::InFlightTable;
use super::messages;
use crate::mount::{Loss, Options};
use crate::os::has_hung_up;

/// As the mount table shows it.
pub(crate) const FILESYSTEM_TYPE: &str = "fuse.digestfs";

/// How far from the latest entry a request's id may be that was read, but not yet noted.
const UNNOTED: u64 = 2048;

pub(crate) struct Settings {
    /// What the mount table shows as the source: the store's path.
    pub source: String,
    pub allow_other: bool,
    pub no_exec: bool,
    /// SELinux options, such as `context=LABEL`.
    pub labels: Vec<String>,
    pub passthrough: bool,
}

/// What was agreed with the kernel, once for all workers.
#[derive(Clone, Copy, Debug, serde::Serialize, serde::Deserialize)]
pub(crate) struct Terms {
    /// The kernel's version of the protocol, after the 7.
    pub minor: u32,
    /// Those that were asked for beyond fuser's own.
    pub capabilities: u64,
}

pub(crate) struct Connection {
    /// It is never run. Dropping it would unmount whatever is at its path by then.
    session: ManuallyDrop<fuser::Session<Handshake>>,
    pub terms: Terms,
    /// The descriptor that workers read. Closing it fails all requests that were read from it.
    lane: File,
    in_flight: (File, InFlightTable),
}

impl Connection {
    /// Mounts. Callers wait until there is a worker.
    pub fn mount(mount_point: &Path, options: &Options, settings: Settings) -> io::Result<Self> {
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
        if options.read_only {
            config.mount_options.push(MountOption::RO);
        }
        if options.tree.is_some() {
            // The modes are the whole truth there, so the kernel need not ask.
            config.mount_options.push(MountOption::DefaultPermissions);
        }
        config.acl = if settings.allow_other { SessionACL::All } else { SessionACL::Owner };

        let file = File::from(memfd_create("in-flight", MemfdFlags::CLOEXEC)?);
        let in_flight = InFlightTable::map(&file).map(|in_flight| (file, in_flight))?;
        let agreed = Arc::new(OnceLock::new());
        let passthrough = settings.passthrough && options.tree.is_none();
        let handshake = Handshake { passthrough, agreed: agreed.clone() };
        let session = fuser::Session::new(handshake, mount_point, &config)?;
        let (terms, lane) =
            (*agreed.get().ok_or(io::ErrorKind::NotConnected)?, new_lane(&session)?);
        Ok(Self { session: ManuallyDrop::new(session), terms, lane, in_flight })
    }

    /// What a worker needs: the lane, and the in-flight table.
    pub fn descriptors(&self) -> [BorrowedFd<'_>; 2] {
        [self.lane.as_fd(), self.in_flight.0.as_fd()]
    }

    /// Tells from any thread whether the kernel has ended the connection.
    pub fn watcher(&self) -> io::Result<impl Fn() -> bool + Send + use<>> {
        let device = self.session.as_fd().try_clone_to_owned()?;
        Ok(move || has_hung_up(&device, Duration::ZERO))
    }

    /// About how many requests workers have read so far.
    pub fn requests(&self) -> u64 {
        self.in_flight.1.latest_id() / 2
    }

    /// Fails the requests that a dead worker has read, whose callers not even SIGKILL would free.
    /// With `ESTALE`, the kernel repeats a call by path.
    pub fn sweep(&mut self) -> Loss {
        let (in_flight, latest) = (&self.in_flight.1, self.in_flight.1.latest_id());
        let nearby = (latest.saturating_sub(UNNOTED).max(2) & !1..latest + UNNOTED).step_by(2);
        let mut lost = BTreeMap::from_iter(nearby.map(|id| (id, Loss::Anything)));
        lost.extend(in_flight.all().map(|it| (it.id(), it.at_stake())));
        lost.retain(|&id, _| self.lane.write(&messages::failure(id, libc::ESTALE)).is_ok());
        // Any that are left get `ECONNABORTED`.
        if let Ok(lane) = new_lane(&*self.session) {
            self.lane = lane;
        }
        lost.into_values().max().unwrap_or(Loss::Answers)
    }

    /// Detaches the mount at once. The connection ends when the last open file is closed.
    pub fn detach(&mut self) -> io::Result<()> {
        self.session.unmount()
    }
}

/// A clone of `device`. Whoever may not open `/dev/fuse` makes do with a duplicate.
fn new_lane(device: impl AsFd) -> io::Result<File> {
    const CLONE: Opcode = opcode::read::<u32>(229, 0);
    let clone = File::options().read(true).write(true).open("/dev/fuse").and_then(|lane| {
        // SAFETY: `FUSE_DEV_IOC_CLONE` reads one `u32`, which is a descriptor.
        unsafe { ioctl(&lane, Setter::<CLONE, _>::new(device.as_fd().as_raw_fd() as u32)) }?;
        Ok(lane)
    });
    clone.or_else(|_| device.as_fd().try_clone_to_owned().map(File::from))
}

struct Handshake {
    passthrough: bool,
    agreed: Arc<OnceLock<Terms>>,
}

impl Filesystem for Handshake {
    fn init(&mut self, _: &Request, config: &mut KernelConfig) -> io::Result<()> {
        // Not ATOMIC_O_TRUNC: with it, a writer's open would zero the size under every reader.
        let mut wanted = InitFlags::FUSE_PARALLEL_DIROPS
            | InitFlags::FUSE_DO_READDIRPLUS
            | InitFlags::FUSE_CACHE_SYMLINKS
            | InitFlags::FUSE_HAS_IOCTL_DIR
            // Spares every write a question about `security.capability`. No file here is setuid.
            | InitFlags::FUSE_HANDLE_KILLPRIV_V2;
        wanted.set(InitFlags::FUSE_PASSTHROUGH, self.passthrough);
        let capabilities = wanted & config.capabilities();
        let _ = config.add_capabilities(capabilities);
        if capabilities.contains(InitFlags::FUSE_PASSTHROUGH) {
            let _ = config.set_max_stack_depth(1);
        }
        let _ = config.set_max_write(1 << 20);
        // Releases queue as background requests, and a late one keeps its object busy.
        let _ = config.set_max_background(1024);
        self.agreed.get_or_init(|| Terms {
            minor: config.kernel_abi().1,
            capabilities: capabilities.bits(),
        });
        Ok(())
    }
}
