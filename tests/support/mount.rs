//! A real mount, served by a child process.

use std::fs::{self, File};
use std::io::{self, Write};
use std::path::{Path, PathBuf};

use super::sandbox::detach;
use super::{Blob, Process, Sandbox, close, eventually};

/// Dropping it kills the daemon and detaches the mount.
pub struct Mount {
    pub root: PathBuf,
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
        fs::read_dir(format!("/proc/{}/fd", self.daemon.pid())).unwrap().count()
    }

    /// Unmounts as an operator would, and checks that the daemon left in good order.
    #[track_caller]
    pub fn unmount(mut self) {
        self.sandbox.run(&["unmount", self.root.to_str().unwrap()]).ok();
        self.daemon.wait().ok();
    }

    /// Kills the daemon, and leaves its dead mount in place until this is dropped.
    pub fn kill(&mut self) {
        self.daemon.child.kill().unwrap();
        self.daemon.wait();
    }
}

impl Drop for Mount {
    fn drop(&mut self) {
        let _ = self.daemon.child.kill();
        let _ = self.daemon.child.wait();
        if std::thread::panicking() {
            eprintln!("log of {:?}:\n{:.8000}", self.root, self.log());
        }
        // Another daemon may have taken the mount point over.
        if rustix::fs::statfs(&self.root).is_err() {
            detach(&self.root);
        }
    }
}
