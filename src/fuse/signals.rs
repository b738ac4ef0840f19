//! Which of a caller's signals should end its wait.

use std::fs;

/// Job control, timers and news of children. A read from a disk would not fail for them, and few
/// programs retry an `open` that does.
const ROUTINE: [libc::c_int; 11] = [
    libc::SIGCHLD,
    libc::SIGCONT,
    libc::SIGSTOP,
    libc::SIGTSTP,
    libc::SIGTTIN,
    libc::SIGTTOU,
    libc::SIGURG,
    libc::SIGVTALRM,
    libc::SIGPROF,
    libc::SIGWINCH,
    libc::SIGIO,
];

/// Whether any other signal is pending for `thread`. True as well if that cannot be told.
pub(super) fn wants_to_leave(thread: u32) -> bool {
    let routine = ROUTINE.iter().fold(0, |mask, signal| mask | 1 << (signal - 1));
    pending(thread).is_none_or(|pending| pending & !routine != 0)
}

fn pending(thread: u32) -> Option<u128> {
    let status = fs::read(format!("/proc/{thread}/status")).ok()?;
    let status = String::from_utf8_lossy(&status);
    let mask = |label: &str| {
        let digits = status.lines().find_map(|line| line.strip_prefix(label))?;
        u128::from_str_radix(digits.trim(), 16).ok()
    };
    Some((mask("SigPnd:")? | mask("ShdPnd:")?) & !mask("SigBlk:")?)
}
