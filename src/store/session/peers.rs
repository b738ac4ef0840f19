//! Which releases the other processes of the store are.

use std::time::Duration;

use super::Session;
use crate::backoff::Backoff;
use crate::error::{Result, err};
use crate::seam;
use crate::store::locks::{Domain, Process, slot_key};
use crate::store::shared::Version;
use crate::wait::Wait;

pub(super) fn own_version() -> Version {
    match seam::is_set("later-release") {
        true => Version { number: 99, oldest_peer: 99 },
        false => Version::OWN,
    }
}

impl Session {
    /// Each process greets before it looks, so of two that cannot work together, one sees the other.
    pub(super) fn check_peers(&self) -> Result<()> {
        let own = own_version();
        for (slot, peer) in self.shared.versions() {
            if (peer.oldest_peer > own.number || own.oldest_peer > peer.number)
                && let Some(process) = self.locks.holder(slot_key(slot))?
            {
                return Err(err!(
                    Invalid,
                    "{process} has {:?} open with version {} of its shared state, which cannot work \
                     beside this program's version {}; use the newer release for both",
                    self.root.path(),
                    peer.number,
                    own.number
                ));
            }
        }
        Ok(())
    }

    /// Fails if a process of the first release has the store open.
    pub fn check_no_first_release(&self, _: Wait) -> Result<()> {
        let is_silent = |Process { slot, .. }: &Process| {
            self.shared.greetings[*slot].read(self.shared.slots[*slot].token.get())
                == Version::FIRST
        };
        // Any process has no greeting for a moment, while it comes or goes.
        let mut backoff = Backoff::new(Duration::from_millis(500));
        loop {
            let mut peers = self.locks.holders(Domain::Session)?.into_iter().map(|it| it.1);
            let Some(older) = peers.find(is_silent) else { return Ok(()) };
            if !backoff.wait() {
                return Err(err!(
                    Invalid,
                    "this takes the store to format 2, but {older} is of an older release and has it \
                     open; restart that with this release"
                ));
            }
        }
    }
}
