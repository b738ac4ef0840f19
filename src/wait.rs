//! Which threads may block.
//!
//! A FUSE thread may not, nor one of the HTTP runtime. There, a call that would block fails with what it [`Need`]s, at
//! a point from which it is safe to repeat. Its frontend then runs it again on a thread that can meet that need. Any other
//! thread may block, so code below those points says nothing of waiting.

use std::cell::Cell;

use crate::error::{Error, Need, Queue, Result};
use crate::policy::Policy;

/// After this many moves a request waits wherever it is, so that none goes round for ever.
const MAX_MOVES: u8 = 6;

thread_local!(static CURRENT: Cell<Allowance> = const { Cell::new(Allowance::ALL) });

/// What a thread may wait for.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Allowance {
    need: Option<Need>,
    moves: u8,
}

/// Lets this thread wait for anything, until it is dropped.
#[must_use = "the right to block ends when this is dropped"]
pub(crate) struct Blocking(Allowance);

impl Allowance {
    /// Only a few quick system calls: other requests are waiting for this thread.
    pub const NONE: Self = Self { need: None, moves: 0 };
    const ALL: Self = Self { need: Some(Need::Remote), moves: 0 };

    /// That of the same request, on a thread that can meet `need`.
    pub fn meeting(self, need: Need) -> Self {
        let need = if need == Need::RemoteBriefly { Need::Remote } else { need };
        Self { need: Some(need), moves: self.moves.saturating_add(1) }
    }

    pub fn run<T>(self, work: impl FnOnce() -> T) -> T {
        let _outer = Blocking(CURRENT.replace(self));
        work()
    }
}

impl Drop for Blocking {
    fn drop(&mut self) {
        CURRENT.set(self.0);
    }
}

/// For hashing, syncing, evicting, and other processes' locks.
pub(crate) fn disk() -> Result<Blocking> {
    grant(CURRENT.get().need.is_some(), Need::Disk)
}

/// For work that many may need at once. In another line it would hold up others.
pub(crate) fn turn(line: Queue) -> Result<Blocking> {
    let Allowance { need, moves } = CURRENT.get();
    grant(need == Some(Need::Turn(line)) || moves >= MAX_MOVES, Need::Turn(line))
}

pub(crate) fn remote(policy: Policy) -> Result<Blocking> {
    grant(false, if policy.is_brief { Need::RemoteBriefly } else { Need::Remote })
}

fn grant(is_met: bool, need: Need) -> Result<Blocking> {
    match is_met || CURRENT.get().need == Some(Need::Remote) {
        true => Ok(Blocking(CURRENT.replace(Allowance::ALL))),
        false => Err(Error::needing(need)),
    }
}

/// Stands before each call that blocks. In a debug build, a request that gets there on a FUSE thread fails.
#[track_caller]
pub(crate) fn assert_allowed() {
    debug_assert!(CURRENT.get().need.is_some(), "this thread may not block");
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    #[cfg(debug_assertions)]
    #[should_panic = "may not block"]
    fn a_thread_that_blocks_without_asking_is_caught() {
        Allowance::NONE.run(assert_allowed);
    }

    #[test]
    fn a_thread_meets_only_its_own_need_until_that_is_granted() {
        let need = |granted: Result<Blocking>| granted.err().and_then(|error| error.need());
        assert_eq!(Allowance::NONE.run(|| need(disk())), Some(Need::Disk));
        Allowance::NONE.meeting(Need::Turn(Queue::Push)).run(|| {
            assert_eq!(need(turn(Queue::Report)), Some(Need::Turn(Queue::Report)));
            let blocking = turn(Queue::Push).unwrap();
            assert_eq!(need(remote(Policy::MOUNT)), None);
            drop(blocking);
            assert_eq!(need(remote(Policy::MOUNT.briefly())), Some(Need::RemoteBriefly));
        });
        assert_eq!(need(remote(Policy::MOUNT)), None);
    }
}
