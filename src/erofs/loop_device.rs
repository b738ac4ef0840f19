//! A file as a read-only block device, which goes when its last user does.

use std::fs::File;
use std::io;
use std::os::fd::AsRawFd;

const GET_FREE: libc::Ioctl = 0x4c82;
const CONFIGURE: libc::Ioctl = 0x4c0a;
const READ_ONLY_AND_AUTOCLEAR: u32 = 1 | 4;

/// `struct loop_config`, with only the fields that are set.
#[repr(C, align(8))]
struct Config {
    fd: u32,
    _before: [u32; 14],
    flags: u32,
    _after: [u32; 60],
}

pub(super) fn attach(file: &File) -> io::Result<File> {
    let control = File::open("/dev/loop-control")?;
    let config = Config {
        fd: file.as_raw_fd() as u32,
        _before: [0; 14],
        flags: READ_ONLY_AND_AUTOCLEAR,
        _after: [0; 60],
    };
    let checked = |result| if result < 0 { Err(io::Error::last_os_error()) } else { Ok(result) };
    let mut tries = 0;
    loop {
        // SAFETY: this request takes no argument.
        let number = checked(unsafe { libc::ioctl(control.as_raw_fd(), GET_FREE) })?;
        let device = File::open(format!("/dev/loop{number}"))?;
        // SAFETY: this one reads a `struct loop_config`, which is 304 bytes.
        match checked(unsafe { libc::ioctl(device.as_raw_fd(), CONFIGURE, &raw const config) }) {
            // Another process has taken the device first.
            Err(cause) if cause.kind() == io::ErrorKind::ResourceBusy && tries < 1000 => tries += 1,
            outcome => return outcome.map(|_| device),
        }
    }
}

const _: () = assert!(size_of::<Config>() == 304);
