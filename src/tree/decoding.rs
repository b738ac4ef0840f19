//! A bound on the memory of the messages that are being read at one time.

use parking_lot::{Condvar, Mutex};

use super::MAX_MESSAGE;
use crate::digest::Blob;
use crate::error::{Queue, Result};
use crate::wait;

/// Messages up to this size never wait.
const SMALL_MESSAGE: u64 = 128 << 10;
const MAX_BYTES: u64 = 2 * MAX_MESSAGE;

static IN_PROGRESS: Mutex<u64> = Mutex::new(0);
static ENDED: Condvar = Condvar::new();

/// Space for one message, until it is dropped.
pub(super) struct Decoding(u64);

impl Decoding {
    pub fn admit(Blob { digest, size }: Blob) -> Result<Option<Self>> {
        if size <= SMALL_MESSAGE {
            return Ok(None);
        }
        drop(wait::turn(Queue::Check(digest.prefix()))?);
        let mut bytes = IN_PROGRESS.lock();
        ENDED.wait_while(&mut bytes, |bytes| *bytes + size > MAX_BYTES);
        *bytes += size;
        Ok(Some(Self(size)))
    }
}

impl Drop for Decoding {
    fn drop(&mut self) {
        *IN_PROGRESS.lock() -= self.0;
        ENDED.notify_all();
    }
}
