//! A file that is being written: under a digest's name, or as a scratch file.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::SystemTime;

use parking_lot::{Mutex, MutexGuard};

use super::place::Place;
use super::{Answer, Fail, Op, Pace};
use crate::clock;
use crate::digest::{Blob, Digest};
use crate::store::{Hold, Staged};

pub(super) struct Draft {
    /// Its identity as an inode, which it shares with nothing, ever.
    pub serial: u64,
    pub uid: u32,
    /// Its directory, and the digest that closing compares it with. A scratch file has none.
    pub name: Option<(Place, Digest)>,
    /// Locked through hashing and syncing. Take it before `face`.
    content: Mutex<Content>,
    face: Mutex<Face>,
}

pub(super) enum Content {
    /// Nothing was written, which needs no space.
    Untouched,
    Staged(Box<Staged>),
    /// Published. The hold lasts as long as the draft's handles.
    Sealed(Blob, Option<Hold>),
    Discarded,
}

/// What can be asked about a draft while it is busy.
#[derive(Clone, Copy)]
pub(super) struct Face {
    pub size: u64,
    pub mode: u16,
    pub modified: SystemTime,
    /// When it was last opened, closed or changed.
    pub touched: SystemTime,
    pub handles: usize,
    /// Whether it is a scratch file that still has a name.
    pub is_scratch: bool,
}

impl Draft {
    /// With `name`, a draft of that object; without, a scratch file.
    pub fn new(uid: u32, mode: u32, name: Option<(Place, Digest)>, content: Content) -> Arc<Self> {
        static SERIALS: AtomicU64 = AtomicU64::new(0);
        let (now, mode, is_scratch) = (clock::now(), (mode & 0o777) as u16, name.is_none());
        Arc::new(Self {
            serial: SERIALS.fetch_add(1, Ordering::Relaxed),
            uid,
            name,
            content: Mutex::new(content),
            face: Mutex::new(Face {
                size: 0,
                mode,
                modified: now,
                touched: now,
                handles: 0,
                is_scratch,
            }),
        })
    }

    pub fn content(&self, op: &Op) -> Answer<MutexGuard<'_, Content>> {
        match op.pace {
            Pace::Now => self.content.try_lock().ok_or(Fail::Wait(Pace::Disk)),
            _ => Ok(self.wait_for_content()),
        }
    }

    pub fn wait_for_content(&self) -> MutexGuard<'_, Content> {
        self.content.lock()
    }

    pub fn face(&self) -> Face {
        *self.face.lock()
    }

    /// Changes the face, and returns it as it is then.
    pub fn touch(&self, change: impl FnOnce(&mut Face)) -> Face {
        let mut face = self.face.lock();
        face.touched = clock::now();
        change(&mut face);
        *face
    }

    /// Takes note that a scratch file has lost its name. Its bytes go with its last handle.
    pub fn unname(&self) {
        let mut content = self.wait_for_content();
        if self.touch(|face| face.is_scratch = false).handles == 0 {
            content.let_go();
        }
    }

    pub fn expected(&self) -> Option<Digest> {
        self.name.map(|(_, digest)| digest)
    }
}

impl Content {
    /// Gives up the space or the hold, once nothing can reach the draft.
    pub fn let_go(&mut self) {
        match self {
            Self::Sealed(_, hold) => *hold = None,
            _ => *self = Self::Discarded,
        }
    }
}
