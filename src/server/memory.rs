//! One bound on the large buffers of all requests together.

use bytes::Bytes;
use tokio::sync::{Semaphore, SemaphorePermit};

const TOTAL: usize = 96 << 20;
/// Each request may have a buffer of this size without asking.
pub(super) const FREE: usize = 64 << 10;

static MEMORY: Semaphore = Semaphore::const_new(TOTAL);

/// For work whose memory shows only as it goes: unpacking an upload, and walking a tree.
static TURNS: Semaphore = Semaphore::const_new(4);

pub(super) async fn take_turn() -> Reserved {
    Reserved { _permit: TURNS.acquire().await.ok() }
}

pub(super) struct Reserved {
    _permit: Option<SemaphorePermit<'static>>,
}

pub(super) async fn reserve(bytes: usize) -> Reserved {
    Reserved {
        _permit: if bytes > FREE {
            MEMORY.acquire_many(bytes.min(TOTAL) as u32).await.ok()
        } else {
            None
        },
    }
}

/// Only while half of all is free, for those who can do with less.
pub(super) fn try_reserve(bytes: usize) -> Option<Reserved> {
    let permit = (MEMORY.available_permits() > TOTAL / 2)
        .then(|| MEMORY.try_acquire_many(bytes as u32).ok());
    Some(Reserved { _permit: Some(permit??) })
}

impl Reserved {
    /// It stays reserved until `bytes` are sent or dropped.
    pub fn carrying(self, bytes: impl Into<Bytes>) -> Bytes {
        struct Carrier(Bytes, #[allow(dead_code, reason = "it is only kept")] Reserved);
        impl AsRef<[u8]> for Carrier {
            fn as_ref(&self) -> &[u8] {
                &self.0
            }
        }
        Bytes::from_owner(Carrier(bytes.into(), self))
    }
}
