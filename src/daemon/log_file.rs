//! Where a daemon in the background logs.

use std::fs::File;
use std::path::PathBuf;

use crate::error::{Context, Result};
use crate::store::Store;

/// Sends all output to the store's log, and gives its path. If it cannot be opened, the output is lost.
pub(super) fn log_to(store: &Store) -> Result<Option<PathBuf>> {
    let (log, path) = match store.open_log() {
        Ok((log, path)) => (log, Some(path)),
        Err(error) => {
            log::warn!("the daemon will log nothing: {error}");
            (File::create("/dev/null").cannot(|| "open /dev/null")?, None)
        }
    };
    redirect_output(&log).cannot(|| "redirect the log").map(|()| path)
}

/// Follows the log when it has been moved aside.
pub(super) fn reopen_log(store: &Store) {
    let _ = store.open_log().map(|(log, _)| redirect_output(&log));
}

fn redirect_output(to: &File) -> rustix::io::Result<()> {
    rustix::stdio::dup2_stderr(to).and(rustix::stdio::dup2_stdout(to))
}
