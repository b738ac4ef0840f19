//! Child processes that never outlive their test.

use std::fs::File;
use std::os::fd::OwnedFd;
use std::os::unix::process::ExitStatusExt;
use std::path::PathBuf;
use std::process::{Child, Command};
use std::sync::{Arc, Mutex};

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::io::retry_on_intr;
use rustix::process::{Pid, PidfdFlags, Signal, pidfd_open, pidfd_send_signal};

/// Every process of a test that may still run. A pidfd cannot come to mean another process.
#[derive(Clone, Default)]
pub struct Family(Arc<Mutex<Vec<(u32, OwnedFd)>>>);

impl Family {
    pub fn adopt(&self, pid: u32) {
        if let Ok(fd) = pidfd_open(Pid::from_raw(pid as i32).unwrap(), PidfdFlags::empty()) {
            self.0.lock().unwrap().push((pid, fd));
        }
    }

    pub fn kill_all(&self) {
        for (_, fd) in self.0.lock().unwrap().drain(..) {
            let _ = pidfd_send_signal(fd, Signal::KILL);
        }
    }
}

/// A process that is no child of the test.
pub struct Relative {
    pub pid: u32,
    pidfd: OwnedFd,
}

impl Relative {
    pub fn of(pid: u32) -> Option<Self> {
        Some(Self { pid, pidfd: pidfd_open(Pid::from_raw(pid as i32)?, PidfdFlags::empty()).ok()? })
    }

    pub fn children_of(parent: u32) -> Vec<Self> {
        let child = |entry: std::fs::DirEntry| {
            let status = std::fs::read_to_string(entry.path().join("status")).ok()?;
            status.contains(&format!("\nPPid:\t{parent}\n")).then_some(())?;
            Self::of(entry.file_name().to_str()?.parse().ok()?)
        };
        std::fs::read_dir("/proc").unwrap().flatten().filter_map(child).collect()
    }

    pub fn signal(&self, signal: Signal) {
        pidfd_send_signal(&self.pidfd, signal).unwrap();
    }

    #[track_caller]
    pub fn wait(&self) {
        let patience = Timespec { tv_sec: 30, tv_nsec: 0 };
        let ended =
            retry_on_intr(|| poll(&mut [PollFd::new(&self.pidfd, PollFlags::IN)], Some(&patience)));
        assert_eq!(ended, Ok(1), "process {} lives on", self.pid);
    }

    /// A file or directory about it in /proc.
    pub fn proc(&self, name: &str) -> PathBuf {
        format!("/proc/{}/{name}", self.pid).into()
    }

    pub fn descriptors(&self) -> Vec<PathBuf> {
        let descriptors = std::fs::read_dir(self.proc("fd")).into_iter().flatten();
        descriptors.filter_map(|entry| std::fs::read_link(entry.ok()?.path()).ok()).collect()
    }

    /// Its private memory, in KiB.
    pub fn memory(&self) -> u64 {
        let status = std::fs::read_to_string(self.proc("status")).unwrap();
        let line = status.lines().find(|line| line.starts_with("RssAnon:")).unwrap();
        line.split_whitespace().nth(1).unwrap().parse().unwrap()
    }
}

/// A script starts `cargo test &` with these signals ignored, and children would inherit that. One
/// that is caught here is back at its default in them.
pub fn stop_ignoring_signals() {
    extern "C" fn do_nothing(_: libc::c_int) {}
    for signal in [libc::SIGINT, libc::SIGQUIT, libc::SIGHUP, libc::SIGTERM] {
        // SAFETY: all zeros is a valid `sigaction`, and the handler does nothing.
        unsafe {
            let mut current: libc::sigaction = std::mem::zeroed();
            libc::sigaction(signal, std::ptr::null(), &mut current);
            if current.sa_sigaction == libc::SIG_IGN {
                libc::signal(signal, do_nothing as *const () as libc::sighandler_t);
            }
        }
    }
}

/// A running child. Dropping it kills it.
pub struct Process {
    pub child: Child,
    description: String,
    output: [File; 2],
    family: Family,
}

impl Process {
    /// Its output goes to files, so it never waits for a reader.
    pub fn spawn(command: &mut Command, family: &Family) -> Self {
        let output = [(); 2].map(|()| tempfile::tempfile().unwrap());
        command.stdout(output[0].try_clone().unwrap()).stderr(output[1].try_clone().unwrap());
        let program = command.get_program().to_owned();
        let description = format!("{program:?} {:?}", command.get_args().collect::<Vec<_>>());
        let child =
            command.spawn().unwrap_or_else(|error| panic!("cannot run {program:?}: {error}"));
        family.adopt(child.id());
        Self { child, description, output, family: family.clone() }
    }

    pub fn pid(&self) -> u32 {
        self.child.id()
    }

    pub fn signal(&self, signal: Signal) {
        rustix::process::kill_process(Pid::from_child(&self.child), signal).unwrap();
    }

    pub fn is_running(&mut self) -> bool {
        self.child.try_wait().unwrap().is_none()
    }

    fn written(&self, stream: usize) -> Vec<u8> {
        use std::os::fd::AsRawFd;
        std::fs::read(format!("/proc/thread-self/fd/{}", self.output[stream].as_raw_fd())).unwrap()
    }

    pub fn stdout_so_far(&self) -> String {
        String::from_utf8_lossy(&self.written(0)).into_owned()
    }

    pub fn stderr_so_far(&self) -> String {
        String::from_utf8_lossy(&self.written(1)).into_owned()
    }

    pub fn wait(&mut self) -> Outcome {
        let status = self.child.wait().unwrap();
        Outcome {
            code: status.code().or(status.signal().map(|signal| -signal)).unwrap(),
            stdout: self.stdout_so_far(),
            stderr: self.stderr_so_far(),
            bytes: self.written(0),
            description: self.description.clone(),
        }
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        let _ = self.child.kill();
        // A process inside a FUSE request dies only once that is answered, or its daemon is dead.
        if std::thread::panicking() {
            self.family.kill_all();
        }
        let _ = self.child.wait();
        self.family.0.lock().unwrap().retain(|(pid, _)| *pid != self.child.id());
    }
}

pub struct Outcome {
    /// The exit code, or the negated number of the signal that killed it.
    pub code: i32,
    pub stdout: String,
    pub stderr: String,
    /// Standard output as it was written.
    pub bytes: Vec<u8>,
    description: String,
}

impl Outcome {
    #[track_caller]
    pub fn exits(self, code: i32) -> Self {
        let Self { description, stdout, stderr, .. } = &self;
        assert_eq!(
            self.code, code,
            "{description}\nstdout: {stdout:.2000}\nstderr: {stderr:.4000}"
        );
        self
    }

    /// Checks that it exited by itself, with one of `codes`.
    #[track_caller]
    pub fn exits_within(self, codes: std::ops::RangeInclusive<i32>) -> Self {
        let nearest = self.code.clamp(*codes.start(), *codes.end());
        self.exits(nearest)
    }

    #[track_caller]
    pub fn ok(self) -> Self {
        self.exits(0)
    }

    /// Checks that standard error has `text` in it.
    #[track_caller]
    pub fn says(self, text: &str) -> Self {
        assert!(
            self.stderr.contains(text),
            "{} did not say {text:?}: {}",
            self.description,
            self.stderr
        );
        self
    }

    #[track_caller]
    pub fn json(&self) -> serde_json::Value {
        serde_json::from_str(&self.stdout).unwrap()
    }

    #[track_caller]
    pub fn json_lines(&self) -> Vec<serde_json::Value> {
        self.stdout.lines().map(|line| serde_json::from_str(line).unwrap()).collect()
    }
}
