//! A host that a test may change: a private mount namespace with its own /dev/fuse, /run and
//! /var/cache, overlays on /usr and /etc, digestfs installed, and three users.

use std::fs::{self, File};
use std::os::fd::AsFd;
use std::os::unix::process::CommandExt;
use std::process::Command;

use rustix::thread::{LinkNameSpaceType, UnshareFlags, move_into_link_name_space, unshare_unsafe};

use crate::support::{BINARY, Outcome, Process, Sandbox, Test, eventually};

/// Each has the directory `home/UID` in the sandbox.
pub const OWNER: u32 = 61000;
pub const ALICE: u32 = 61001;
pub const BOB: u32 = 61002;

pub struct Host {
    test: Test,
    real_namespace: File,
}

impl Host {
    /// Moves this thread, and so the processes that it starts, into the namespace.
    pub fn begin() -> Self {
        let mut test = Sandbox::begin();
        let real_namespace = File::open("/proc/thread-self/ns/mnt").unwrap();
        // SAFETY: the table of descriptors stays shared.
        unsafe { unshare_unsafe(UnshareFlags::NEWNS) }.expect("this test needs root");
        // The build directory may be closed to other users.
        test.environment.push(("PATH".into(), "/usr/sbin:/usr/bin:/sbin:/bin".into()));
        let host = Self { test, real_namespace };
        let script = r#"
            mount --make-rprivate /
            mkdir layers
            mount -t tmpfs -o dev,mode=755 tmpfs layers
            mknod -m 666 layers/fuse c 10 229
            mount --bind layers/fuse /dev/fuse
            for top in usr etc; do
                layer=$PWD/layers/$top
                mkdir -p "$layer/upper" "$layer/work"
                mount -t overlay -o "lowerdir=/$top,upperdir=$layer/upper,workdir=$layer/work" overlay "/$top"
            done
            mount -t tmpfs -o mode=755 tmpfs /run
            mount -t tmpfs -o mode=755 tmpfs /var/cache
            rm -f /usr/bin/digestfs /usr/sbin/mount.fuse.digestfs
            install "$1" /usr/bin/digestfs
            : > /etc/fuse.conf
            shift
            for uid; do
                echo "user$uid:x:$uid:$uid::$PWD/home/$uid:/bin/sh" >> /etc/passwd
                install -d -o "$uid" -g "$uid" "home/$uid"
            done"#;
        let mut command = host.program("sh");
        command
            .args(["-ec", script, "sh", BINARY])
            .args([OWNER, ALICE, BOB].map(|u| u.to_string()));
        host.spawn(&mut command).wait().ok();
        host
    }

    /// A program in the home of `uid`, whose store is the default one there.
    pub fn program_as(&self, uid: u32, program: &str) -> Command {
        let (mut command, home) = (self.program(program), self.path(format!("home/{uid}")));
        command.uid(uid).gid(uid).env_remove("DIGESTFS_STORE").env("HOME", &home).current_dir(home);
        command
    }

    pub fn start_as(&self, uid: u32, script: &str) -> Process {
        self.spawn(self.program_as(uid, "sh").args(["-ec", script]))
    }

    pub fn shell_as(&self, uid: u32, script: &str) -> Outcome {
        self.start_as(uid, script).wait()
    }

    /// Runs `digestfs mount -f` as `uid`, until it serves.
    pub fn mount_as(&self, uid: u32, arguments: &str) -> Process {
        let mut daemon = self.start_as(uid, &format!("exec digestfs mount -f {arguments}"));
        eventually("the mount serves", || {
            assert!(daemon.is_running(), "cannot mount: {}", daemon.stderr_so_far());
            daemon.stderr_so_far().contains("serving")
        });
        daemon
    }

    pub fn store_of(&self, uid: u32) -> Sandbox {
        self.with_store(format!("home/{uid}/.cache/digestfs"))
    }

    pub fn allow_others(&self) {
        fs::write("/etc/fuse.conf", "user_allow_other\n").unwrap();
    }
}

impl std::ops::Deref for Host {
    type Target = Sandbox;

    fn deref(&self) -> &Sandbox {
        &self.test
    }
}

/// The namespace and its mounts end with its last process, which the sandbox kills.
impl Drop for Host {
    fn drop(&mut self) {
        // The kernel moves no thread that shares its root with another, such as a server's that is still ending.
        // SAFETY: the table of descriptors stays shared.
        unsafe { unshare_unsafe(UnshareFlags::FS) }.unwrap();
        let kind = Some(LinkNameSpaceType::Mount);
        move_into_link_name_space(self.real_namespace.as_fd(), kind).unwrap();
    }
}
