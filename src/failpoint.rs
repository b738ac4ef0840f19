//! Places where a test can pause the program, fail the disk or move the clock.
//!
//! They exist in debug builds only, and act only if `DIGESTFS_FAILPOINTS` names a directory. A test
//! steers them with files in that directory; docs/testing.md lists those.

use std::cell::Cell;
use std::fs::{self, File};
use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::sync::LazyLock;
use std::thread;
use std::time::Duration;

use parking_lot::Mutex;
use rustix::process::{Signal, getpid, kill_process};

fn controls() -> Option<&'static Path> {
    static DIR: LazyLock<Option<PathBuf>> =
        LazyLock::new(|| std::env::var_os("DIGESTFS_FAILPOINTS").map(PathBuf::from));
    if cfg!(debug_assertions) { DIR.as_deref() } else { None }
}

fn setting(name: &str) -> Option<String> {
    fs::read_to_string(controls()?.join(name)).ok()
}

/// Whether the test has made the file `name`.
pub(crate) fn is_set(name: &str) -> bool {
    setting(name).is_some()
}

/// The first thread to find `POINT.pause` renames it to `POINT.reached`, and waits until that is
/// gone. The first to find `POINT.panic` panics.
pub(crate) fn reach(point: impl std::fmt::Display) {
    let Some(dir) = controls() else { return };
    let file = |state: &str| dir.join(format!("{point}.{state}"));
    assert!(fs::remove_file(file("panic")).is_err(), "a test asked for a panic at {point}");
    if fs::rename(file("pause"), file("reached")).is_ok() {
        while file("reached").exists() {
            thread::sleep(Duration::from_millis(1));
        }
    }
}

/// How far the file `clock`, in seconds, puts the clock ahead.
pub(crate) fn clock_offset() -> Duration {
    Duration::from_secs(setting("clock").and_then(|text| text.trim().parse().ok()).unwrap_or(0))
}

thread_local!(static IS_UNLOGGED: Cell<bool> = const { Cell::new(false) });

/// Keeps `work` out of the disk log. What a timer starts would shift the log's numbers from run to run.
pub(crate) fn unlogged<T>(work: impl FnOnce() -> T) -> T {
    IS_UNLOGGED.set(true);
    let result = work();
    IS_UNLOGGED.set(false);
    result
}

/// Precedes each disk operation. While the file `fault` exists, operations are appended to
/// `disk-log`, and `N ERRNO once`, `N ERRNO forever` or `N 0 kill` fails the Nth line of that log.
/// `0 0 stop LINE` stops the process at the operation that is logged as `LINE`.
pub(crate) fn disk(operation: &str, path: &Path) -> io::Result<()> {
    static LOG: Mutex<()> = Mutex::new(());
    let (Some(dir), Some(fault)) = (controls(), setting("fault")) else { return Ok(()) };
    if IS_UNLOGGED.get() {
        return Ok(());
    }
    let _numbering = LOG.lock();
    let mut log = File::options().create(true).append(true).open(dir.join("disk-log"))?;
    let line = format!("{operation} {path:?}");
    log.write_all(format!("{line}\n").as_bytes())?;
    if fault.strip_prefix("0 0 stop ") == Some(&line) {
        return Ok(kill_process(getpid(), Signal::STOP)?);
    }
    if fault.ends_with("watch") {
        return Ok(());
    }
    let count = setting("disk-log").unwrap_or_default().lines().count();

    let [nth, errno, mode] = fault.split_whitespace().collect::<Vec<_>>()[..] else {
        return Ok(());
    };
    let (Ok(nth), Ok(errno)) = (nth.parse::<usize>(), errno.parse()) else { return Ok(()) };
    match mode {
        "kill" if count == nth => Ok(kill_process(getpid(), Signal::KILL)?),
        "once" if count == nth => Err(io::Error::from_raw_os_error(errno)),
        "forever" if count >= nth => Err(io::Error::from_raw_os_error(errno)),
        _ => Ok(()),
    }
}
