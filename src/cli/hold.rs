//! `hold`.

use std::ffi::OsString;
use std::io::{self, IsTerminal};
use std::os::unix::process::ExitStatusExt;
use std::process::Command;

use anyhow::{Context, Result};
use rustix::process::{Pid, Signal, kill_process};
use signal_hook::consts::{SIGCHLD, SIGHUP, SIGINT, SIGQUIT, SIGTERM};
use signal_hook::iterator::Signals;

use super::Setting;
use super::access::Access;
use super::output::Bar;
use crate::cache::Request;
use crate::daemon::is_ignored;
use crate::id::Id;
use crate::store::IfAbsent;

pub(super) fn hold(setting: &Setting, ids: &[Id], command: &[OsString]) -> Result<u8> {
    let (program, arguments) = command.split_first().context("give a command after --")?;
    let access = Access::open(setting, IfAbsent::Fail)?;
    let bar = Bar::new("fetching");
    ids.iter().try_for_each(|&id| access.request(Request::Hold(id), &bar).map(drop))?;
    drop(bar);

    // The holds must outlast the command, so a signal goes to it, and this process stays.
    let passed_on = [SIGTERM, SIGHUP, SIGINT, SIGQUIT].into_iter().filter(|&it| !is_ignored(it));
    let mut signals = Signals::new(passed_on.chain([SIGCHLD]))?;
    let mut child = Command::new(program)
        .args(arguments)
        .spawn()
        .with_context(|| format!("cannot run {program:?}"))?;
    let status = loop {
        if let Some(status) = child.try_wait()? {
            break status;
        }
        for number in signals.wait() {
            // A terminal sends these two to the command itself.
            let has_it_too = matches!(number, SIGINT | SIGQUIT) && io::stdin().is_terminal();
            if let Some(signal) =
                Signal::from_named_raw(number).filter(|_| number != SIGCHLD && !has_it_too)
            {
                let _ = kill_process(Pid::from_child(&child), signal);
            }
        }
    };
    Ok(status.code().or(status.signal().map(|signal| 128 + signal)).unwrap_or(1) as u8)
}
