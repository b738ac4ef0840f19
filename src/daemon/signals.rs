//! The signals that ask a process to end.

use std::thread;

use crossbeam_channel::{Receiver, bounded};
use signal_hook::consts::{SIGHUP, SIGINT, SIGTERM};
use signal_hook::iterator::Signals;

use crate::error::{Context, Result};

/// Whether `signal` is ignored, as `nohup` arranges. Catching it would undo that.
pub(crate) fn is_ignored(signal: libc::c_int) -> bool {
    // SAFETY: all zeros is a valid `sigaction`, and without a new action the call only fills it in.
    unsafe {
        let mut current: libc::sigaction = std::mem::zeroed();
        libc::sigaction(signal, std::ptr::null(), &mut current) == 0
            && current.sa_sigaction == libc::SIG_IGN
    }
}

/// Is disconnected when the daemon is asked to stop, so that it tells every waiter, and for good.
pub(super) fn watch() -> Result<Receiver<()>> {
    let watch = || {
        let unless_ignored = [SIGINT, SIGHUP].into_iter().filter(|&signal| !is_ignored(signal));
        let mut signals = Signals::new(unless_ignored.chain([SIGTERM]))?;
        let (tell, signalled) = bounded(0);
        let mut tell = Some(tell);
        thread::Builder::new()
            .name("signals".into())
            .spawn(move || signals.forever().for_each(|_| drop(tell.take())))?;
        std::io::Result::Ok(signalled)
    };
    watch().cannot(|| "watch for signals")
}
