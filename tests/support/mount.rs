//! A real mount, served by a child process.

use std::fs::{self, File};
use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicU64, Ordering::SeqCst};

use rustix::process::Signal;

use super::sandbox::detach;
use super::{Blob, Outcome, Process, Relative, Sandbox, close, eventually};

/// Dropping it kills the daemon and detaches the mount.
pub struct Mount {
    pub root: PathBuf,
    /// The keeper.
    pub daemon: Process,
    sandbox: Sandbox,
}

impl Sandbox {
    /// Mounts the store at a fresh path, with these further arguments.
    #[track_caller]
    pub fn mount(&self, arguments: &[&str]) -> Mount {
        self.mount_at(self.fresh_path("mount"), arguments)
    }

    #[track_caller]
    pub fn mount_at(&self, root: impl AsRef<Path>, arguments: &[&str]) -> Mount {
        let root = self.path(root);
        let mut daemon = self.spawn(self.command(&["mount", "-f"]).arg(&root).args(arguments));
        eventually("the mount serves", || {
            assert!(daemon.is_running(), "cannot mount: {}", daemon.stderr_so_far());
            daemon.stderr_so_far().contains("serving")
        });
        Mount { root, daemon, sandbox: self.clone() }
    }
}

impl Mount {
    pub fn path(&self, path: impl AsRef<Path>) -> PathBuf {
        self.root.join(path)
    }

    pub fn object(&self, blob: &Blob) -> PathBuf {
        self.path("by-digest").join(&blob.hex)
    }

    /// Writes `blob` under its digest, and gives the verdict of `close`.
    pub fn publish(&self, blob: &Blob) -> io::Result<()> {
        let mut file = File::create(self.object(blob))?;
        file.write_all(&blob.bytes)?;
        close(file)
    }

    /// Whether `blob` can be read. Wrong bytes, or any error but a miss, fail the test.
    #[track_caller]
    pub fn serves(&self, blob: &Blob) -> bool {
        match fs::read(self.object(blob)) {
            Ok(bytes) => {
                assert!(bytes == blob.bytes, "{} wrong bytes for {}", bytes.len(), blob.hex)
            }
            Err(error) if error.kind() == io::ErrorKind::NotFound => return false,
            Err(error) => panic!("cannot read {}: {error}", blob.hex),
        }
        true
    }

    pub fn log(&self) -> String {
        self.daemon.stderr_so_far()
    }

    pub fn open_descriptors(&self) -> usize {
        self.worker().descriptors().len()
    }

    /// The process that serves the kernel, once there is one.
    #[track_caller]
    pub fn worker(&self) -> Relative {
        let serves = |child: &Relative| {
            child.descriptors().iter().any(|it| it == "/dev/fuse") && {
                fs::read(child.proc("cmdline"))
                    .is_ok_and(|line| line.starts_with(b"digestfs\0worker"))
            }
        };
        let mut worker = None;
        eventually("a worker serves", || {
            worker = Relative::children_of(self.daemon.pid()).into_iter().find(serves);
            worker.is_some()
        });
        worker.unwrap()
    }

    pub fn start_reload(&self) -> Process {
        self.sandbox.start(&["reload", self.root.to_str().unwrap()])
    }

    pub fn reload(&self) -> Outcome {
        self.start_reload().wait()
    }

    /// Kills the worker, and waits until the next has the connection.
    #[track_caller]
    pub fn crash(&self) {
        let worker = self.worker();
        worker.signal(Signal::KILL);
        worker.wait();
        self.worker();
    }

    /// Unmounts as an operator would, and checks that the daemon left in good order.
    #[track_caller]
    pub fn unmount(mut self) {
        self.sandbox.run(&["unmount", self.root.to_str().unwrap()]).ok();
        self.daemon.wait().ok();
    }

    /// Kills the daemon, and leaves its dead mount in place until this is dropped.
    pub fn kill(&mut self) {
        let workers = Relative::children_of(self.daemon.pid());
        self.daemon.child.kill().unwrap();
        self.daemon.wait();
        workers.iter().for_each(Relative::wait);
    }
}

impl Drop for Mount {
    fn drop(&mut self) {
        let _ = self.daemon.child.kill();
        let _ = self.daemon.child.wait();
        if std::thread::panicking() {
            let log = self.log();
            let end = &log[log.floor_char_boundary(log.len().saturating_sub(4000))..];
            eprintln!("end of the log of {:?}:\n{end}", self.root);
        }
        // Another daemon may have taken the mount point over.
        if rustix::fs::statfs(&self.root).is_err() {
            detach(&self.root);
        }
    }
}

/// Tells the calls that a crash may fail from those that it may not. The count is odd during one.
#[derive(Default)]
pub struct Crashes(AtomicU64);

impl Crashes {
    pub fn during(&self, crash: impl FnOnce()) {
        self.0.fetch_add(1, SeqCst);
        crash();
        self.0.fetch_add(1, SeqCst);
    }

    pub fn now(&self) -> u64 {
        self.0.load(SeqCst)
    }

    pub fn any_since(&self, then: u64) -> bool {
        then % 2 == 1 || self.now() != then
    }
}
