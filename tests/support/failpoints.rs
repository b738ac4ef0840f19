//! Steering the failpoints of a debug build: pauses, the clock and disk faults.

use std::fs;
use std::path::PathBuf;
use std::time::Duration;

use super::{Sandbox, eventually};

pub struct Failpoints(PathBuf);

/// A pause that is set. Dropping it lets the thread go on.
pub struct Pause {
    point: String,
    armed: PathBuf,
    reached: PathBuf,
}

impl Sandbox {
    /// The same sandbox, whose commands and mounts obey the returned failpoints, and no others.
    pub fn steered(&self) -> (Self, Failpoints) {
        if !cfg!(debug_assertions) {
            panic!("this test needs the failpoints of a debug build; run it without --release");
        }
        let directory = self.fresh_path("failpoints");
        fs::create_dir(&directory).unwrap();
        (self.with_variable("DIGESTFS_FAILPOINTS", directory.display()), Failpoints(directory))
    }
}

impl Failpoints {
    fn set(&self, name: &str, value: &str) {
        let draft = self.0.join(format!("{name}.draft"));
        fs::write(&draft, value).unwrap();
        fs::rename(draft, self.0.join(name)).unwrap();
    }

    /// Stops the next thread that comes to `point`.
    pub fn pause(&self, point: &str) -> Pause {
        self.set(&format!("{point}.pause"), "");
        let file = |state| self.0.join(format!("{point}.{state}"));
        Pause { point: point.to_owned(), armed: file("pause"), reached: file("reached") }
    }

    pub fn panic_at(&self, point: &str) {
        self.set(&format!("{point}.panic"), "");
    }

    /// Puts the wall clock this far ahead of the real one, in whole seconds.
    pub fn set_clock_ahead(&self, by: Duration) {
        self.set("clock", &by.as_secs().to_string());
    }

    /// Stops or restarts a mount's background threads, so that only inline work happens.
    pub fn set_background(&self, runs: bool) {
        match runs {
            true => drop(fs::remove_file(self.0.join("no-background"))),
            false => self.set("no-background", ""),
        }
    }

    /// Makes a mount act as one that may not trace its callers.
    pub fn hide_system_calls(&self) {
        self.set("no-tracing", "");
    }

    /// Makes `mount --kernel` act as on a kernel that mounts images only from devices.
    pub fn forbid_file_images(&self) {
        self.set("no-file-images", "");
    }

    /// Logs disk operations from now on, and fails the `nth` of them, counted from 1.
    /// `mode` is `once`, `forever` or `kill`.
    pub fn fail_disk(&self, nth: usize, errno: i32, mode: &str) {
        let _ = fs::remove_file(self.0.join("disk-log"));
        self.set("fault", &format!("{nth} {errno} {mode}"));
    }

    /// Logs disk operations from now on, and fails none.
    pub fn watch_disk(&self) {
        self.fail_disk(0, 0, "watch");
    }

    /// Ends the logging and the failing.
    pub fn heal_disk(&self) {
        let _ = fs::remove_file(self.0.join("fault"));
    }

    /// The operations that were logged, each as a verb and a quoted path.
    pub fn disk_log(&self) -> Vec<String> {
        fs::read_to_string(self.0.join("disk-log"))
            .unwrap_or_default()
            .lines()
            .map(Into::into)
            .collect()
    }
}

impl Pause {
    pub fn is_reached(&self) -> bool {
        // An earlier thread may still stand at the same point.
        !self.armed.exists() && self.reached.exists()
    }

    #[track_caller]
    pub fn wait_until_reached(&self) {
        eventually(&format!("a thread reaches {}", self.point), || self.is_reached());
    }

    pub fn resume(self) {}

    /// Lets the thread go on, and stops the next that comes to the same point.
    pub fn resume_until_next(self) -> Self {
        fs::rename(&self.reached, &self.armed).unwrap();
        self
    }
}

impl Drop for Pause {
    fn drop(&mut self) {
        let _ = fs::remove_file(&self.armed);
        let _ = fs::remove_file(&self.reached);
    }
}
