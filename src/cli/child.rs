//! Running the command of `hold` or `cached`.

use std::ffi::OsString;
use std::io::{self, IsTerminal};
use std::os::unix::process::ExitStatusExt;
use std::process::Command;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use anyhow::{Context, Result};
use rustix::process::{Pid, Signal, kill_process};
use signal_hook::consts::{SIGCHLD, SIGHUP, SIGINT, SIGQUIT, SIGTERM};
use signal_hook::flag;
use signal_hook::iterator::Signals;

use super::owner::run_as;
use crate::daemon::is_ignored;
use crate::tree::Owner;

pub(super) struct Ended {
    /// As a shell gives it.
    pub code: u8,
    /// Whether the command was told to stop.
    pub was_signalled: bool,
}

/// While it runs, a signal goes to it, and this process stays.
pub(super) fn run(command: &[OsString], user: Option<Owner>) -> Result<Ended> {
    let (program, arguments) = command.split_first().context("give a command after --")?;
    let passed_on = [SIGTERM, SIGHUP, SIGINT, SIGQUIT].into_iter().filter(|&it| !is_ignored(it));
    let has_ended = Arc::new(AtomicBool::new(false));
    for signal in passed_on.clone() {
        flag::register_conditional_default(signal, has_ended.clone())?;
    }
    let mut signals = Signals::new(passed_on.chain([SIGCHLD]))?;
    let mut command = Command::new(program);
    user.filter(|_| rustix::process::geteuid().is_root())
        .map(|user| run_as(&mut command, user))
        .transpose()?;
    let mut child =
        command.args(arguments).spawn().with_context(|| format!("cannot run {program:?}"))?;
    let mut was_signalled = false;
    let status = loop {
        if let Some(status) = child.try_wait()? {
            break status;
        }
        for number in signals.wait() {
            was_signalled |= number != SIGCHLD;
            // A terminal sends these two to the command itself.
            let has_it_too = matches!(number, SIGINT | SIGQUIT) && io::stdin().is_terminal();
            if let Some(signal) =
                Signal::from_named_raw(number).filter(|_| number != SIGCHLD && !has_it_too)
            {
                let _ = kill_process(Pid::from_child(&child), signal);
            }
        }
    };
    has_ended.store(true, Ordering::SeqCst);
    // A signal to the whole group may have ended the command before this process has looked.
    was_signalled |= signals.pending().any(|number| number != SIGCHLD);
    let code = status.code().or(status.signal().map(|signal| 128 + signal)).unwrap_or(1) as u8;
    Ok(Ended { code, was_signalled })
}
