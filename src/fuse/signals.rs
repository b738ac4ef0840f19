//! Which of a caller's signals should end its wait.

use std::fs;

/// These end no process that has no handler for them.
const HARMLESS: [libc::c_int; 8] = [
    libc::SIGCHLD,
    libc::SIGCONT,
    libc::SIGSTOP,
    libc::SIGTSTP,
    libc::SIGTTIN,
    libc::SIGTTOU,
    libc::SIGURG,
    libc::SIGWINCH,
];
/// A handler for one of these is most likely a program's way out.
const ASKS_TO_END: [libc::c_int; 3] = [libc::SIGINT, libc::SIGQUIT, libc::SIGTERM];

/// What the pending signals of a thread mean for it.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Fate {
    /// A read from a disk would not fail for a timer or the like, and few programs retry an `open`.
    /// The kernel never restarts a call that FUSE has failed, whatever `SA_RESTART` says.
    GoesOn,
    AskedToEnd,
    Killed,
}

/// `None` if that cannot be told. A signal that kills stays pending while its process exits.
pub(super) fn fate_of(thread: u32) -> Option<Fate> {
    let status = fs::read(format!("/proc/{thread}/status")).ok()?;
    let status = String::from_utf8_lossy(&status);
    let mask = |label: &str| {
        let digits = status.lines().find_map(|line| line.strip_prefix(label))?;
        u128::from_str_radix(digits.trim(), 16).ok()
    };
    let set = |signals: &[libc::c_int]| signals.iter().fold(0, |mask, it| mask | 1 << (it - 1));
    let pending = (mask("SigPnd:")? | mask("ShdPnd:")?) & !mask("SigBlk:")? & !mask("SigIgn:")?;
    Some(if pending & !mask("SigCgt:")? & !set(&HARMLESS) != 0 {
        Fate::Killed
    } else if pending & set(&ASKS_TO_END) != 0 {
        Fate::AskedToEnd
    } else {
        Fate::GoesOn
    })
}
