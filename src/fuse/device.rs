//! A worker's descriptor of `/dev/fuse`, for all but requests and their replies.
//!
//! Only notifications that wait for nothing are sent. Invalidating a name and filling a page both wait,
//! beyond the reach of signals, for requests in progress. A worker that is killed there answers none
//! any more, so it never exits.

use std::fs::File;
use std::io::{self, Write};
use std::sync::OnceLock;

use fuser::{BackingId, InitFlags};
use rustix::ioctl::{Opcode, Setter, ioctl, opcode};

use super::Terms;
use super::messages::{Fields, Notification};
use crate::mount::Kernel;

/// A worker makes its filesystem first, so this is connected only later.
#[derive(Default)]
pub(crate) struct Device(OnceLock<Connected>);

pub(super) struct Connected {
    pub lane: File,
    pub terms: Terms,
    number: Option<u64>,
}

impl Device {
    /// `number` is the mount's `st_dev`.
    pub fn connect(&self, lane: File, terms: Terms, number: Option<u64>) {
        self.0.get_or_init(|| Connected { lane, terms, number });
    }

    pub(super) fn connected(&self) -> io::Result<&Connected> {
        Ok(self.0.get().ok_or(io::ErrorKind::NotConnected)?)
    }

    pub(super) fn send(&self, message: &[u8]) -> io::Result<()> {
        (&self.connected()?.lane).write(message).map(drop)
    }

    /// Asks the kernel to forget inodes. It passes over those that are in use.
    pub(super) fn prune(&self, inodes: &[u64]) -> io::Result<()> {
        let count = Fields::default().u32(inodes.len() as u32).zeros(12);
        let fields = inodes.iter().copied().fold(count, Fields::u64);
        self.send(&fields.into_notification(Notification::Prune))
    }
}

impl Kernel for Device {
    /// This needs `CAP_SYS_ADMIN`, and a store that is not on a stacked filesystem.
    fn open_backing(&self, file: &File) -> Option<u32> {
        let Connected { lane, terms, .. } = self.0.get()?;
        let is_agreed = terms.capabilities & InitFlags::FUSE_PASSTHROUGH.bits() != 0;
        is_agreed.then(|| BackingId::create_raw(lane, file).ok())?
    }

    fn close_backing(&self, id: u32) {
        const BACKING_CLOSE: Opcode = opcode::write::<u32>(229, 2);
        if let Some(Connected { lane, .. }) = self.0.get() {
            // SAFETY: `FUSE_DEV_IOC_BACKING_CLOSE` reads one `u32`.
            let _ = unsafe { ioctl(lane, Setter::<BACKING_CLOSE, _>::new(id)) };
        }
    }

    fn unused(&self, inodes: &[u64]) -> Vec<u64> {
        // An older kernel forgets them when it is short of memory.
        let _ = inodes.chunks(4096).try_for_each(|inodes| self.prune(inodes));
        let is_forgotten = |&ino: &u64| {
            // With a negative offset this touches no page.
            let attributes = Fields::default().u64(ino).u64(u64::MAX).zeros(8);
            self.send(&attributes.into_notification(Notification::InvalidateInode))
                .is_err_and(|cause| cause.kind() == io::ErrorKind::NotFound)
        };
        inodes.iter().copied().filter(is_forgotten).collect()
    }

    fn device_number(&self) -> Option<u64> {
        self.0.get()?.number
    }
}
