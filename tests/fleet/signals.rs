//! Which signals end a wait for the remote.

use std::ffi::CString;
use std::os::unix::ffi::OsStringExt;
use std::os::unix::fs::symlink;
use std::os::unix::thread::JoinHandleExt;
use std::{io, thread};

use super::hosts::{begin, key, offer};
use crate::support::{KIB, errno};

/// Runs `call` on a thread, and gives it a signal that has a handler with `SA_RESTART`.
fn signalled<T: Send + 'static>(
    signal: libc::c_int,
    call: impl FnOnce() -> T + Send + 'static,
    once: impl FnOnce(),
) -> thread::JoinHandle<T> {
    extern "C" fn ignore(_: libc::c_int) {}
    // SAFETY: the handler does nothing. glibc's `signal` sets `SA_RESTART`.
    unsafe { libc::signal(signal, ignore as *const () as libc::sighandler_t) };
    let thread = thread::spawn(call);
    once();
    // SAFETY: the thread has not been joined.
    unsafe { libc::pthread_kill(thread.as_pthread_t(), signal) };
    thread
}

/// The standard library would retry after `EINTR`.
fn open_once(path: std::path::PathBuf) -> io::Result<()> {
    let path = CString::new(path.into_os_string().into_vec()).unwrap();
    Ok(rustix::fs::open(path, rustix::fs::OFlags::RDONLY, rustix::fs::Mode::empty()).map(drop)?)
}

#[test]
fn a_handled_signal_ends_a_wait_only_if_it_asks_the_program_to_end() {
    let (host, server) = begin();
    let mount = host.mount(&[]);
    let blobs = [1, 2, 3].map(|seed| offer(&server, seed, KIB));
    let gates = blobs.each_ref().map(|blob| server.hold("GET", &key(&blob.hex)));
    let [first, second, third] = blobs.each_ref().map(|blob| mount.object(blob));
    let pin = mount.path("pins/cold");

    let opener = signalled(libc::SIGALRM, || open_once(first), || gates[0].await_arrivals(1));
    let pinner = signalled(libc::SIGUSR1, || symlink(second, pin), || gates[1].await_arrivals(1));
    let leaver = signalled(libc::SIGQUIT, || open_once(third), || gates[2].await_arrivals(1));
    // The daemon has looked at the earlier signals by the time that it acts on the last.
    assert_eq!(errno(leaver.join().unwrap()), libc::EINTR);
    gates.iter().for_each(|gate| gate.open());
    opener.join().unwrap().unwrap();
    pinner.join().unwrap().unwrap();
}
