//! Asking the remote about objects, and fetching them.

use super::Cache;
use super::sharing::Direction;
use crate::digest::Digest;
use crate::error::{Error, ErrorKind, Result, err};
use crate::remote::{Body, Key, Patience, Remote};
use crate::seam;
use crate::store::{Counter, Origin, RemoteItem, Staged};

/// Who asks the remote, which decides how long to wait and what an outage means.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Asker {
    /// A lookup in a directory that builds publish into. It must not stop them, so it is brief, and
    /// an outage is a miss.
    Publisher,
    /// Any other lookup in a mount.
    Reader,
    /// A command, which asks once, and so has no use for remembered misses.
    Command,
}

impl Asker {
    pub(super) fn patience(self) -> Patience {
        if self == Self::Publisher { Patience::Brief } else { Patience::Full }
    }
}

impl Cache {
    /// Whether the remote would be asked about `item` now.
    pub(crate) fn would_ask(&self, item: RemoteItem, asker: Asker) -> bool {
        self.has_remote()
            && (asker == Asker::Command || !self.store.remote_state.is_noted_absent(item))
    }

    /// The object's size, here or on the remote.
    pub(crate) fn size(&self, digest: Digest, asker: Asker) -> Result<Option<u64>> {
        let item = RemoteItem::Object(digest);
        let local = self.store.objects.size(digest)?;
        let remote = self.remote().filter(|_| local.is_none() && self.would_ask(item, asker));
        let Some(remote) = remote else { return Ok(local) };
        let size = self
            .asking(&remote, item, asker, || remote.size(Key::Object(digest), asker.patience()))?;
        // The object may have been published or removed here in the meantime.
        Ok(self.store.objects.size(digest)?.or(size.filter(|_| self.would_ask(item, asker))))
    }

    /// Runs `request`, remembers a miss, and applies the rule on outages.
    pub(super) fn asking<T>(
        &self,
        remote: &Remote,
        item: RemoteItem,
        asker: Asker,
        request: impl FnOnce() -> Result<Option<T>>,
    ) -> Result<Option<T>> {
        let was_down = remote.outage().is_some();
        let answer = request();
        self.note_request(
            Direction::Down,
            answer.as_ref().err().filter(|error| is_remote_fault(error)),
        );
        match answer {
            Ok(None) if asker != Asker::Command => {
                self.store.remote_state.note_absence(item);
                Ok(None)
            }
            Err(error) if is_remote_fault(&error) => {
                if asker != Asker::Publisher {
                    return Err(error);
                }
                let level = if was_down { log::Level::Debug } else { log::Level::Warn };
                log::log!(level, "a lookup counts as a miss: {error}");
                Ok(None)
            }
            answer => answer,
        }
    }

    /// Brings the object here if the remote has it. It is thought to have `size` bytes.
    ///
    /// The caller holds `digest`, so that no removal comes between the start and the publication.
    pub(super) fn fetch(&self, digest: Digest, size: Option<u64>) -> Result<()> {
        self.fetch_within(digest, size, u64::MAX)
    }

    /// As [`Self::fetch`], for a tree's message, which is no tree if it is longer than `limit`.
    pub(super) fn fetch_within(&self, digest: Digest, size: Option<u64>, limit: u64) -> Result<()> {
        let Some(remote) = self.remote() else { return Ok(()) };
        let item = RemoteItem::Object(digest);
        let is_here = || Ok(self.store.objects.size(digest)?.is_some());
        self.shared(Direction::Down, item, None, is_here, || {
            let receive = |body: &mut Body| match body.announced() {
                Some(size) if size > limit => Err(err!(NotATree, "{digest} is too long to be a tree")),
                _ => self.receive(body, item, body.announced().or(size).unwrap_or(limit)),
            };
            let get = || remote.get(Key::Object(digest), Patience::Full, receive);
            let Some(mut staged) = self.asking(&remote, item, Asker::Command, get)? else {
                return Ok(());
            };
            seam::reach("object-fetched");
            let offered = staged.verify()?.blob();
            if offered.digest != digest {
                self.reject(digest, offered, None);
                self.store.remote_state.note_bad_copy(digest);
                self.store.counters.add(Counter::RemoteErrors, 1);
                return Err(err!(
                    Unavailable,
                    "the remote {} has wrong bytes for {digest}: they hash to {}; publish the right \
                     ones on this host, which uploads them",
                    remote.address(),
                    offered.digest
                ));
            }
            self.publish(&mut staged, digest, Origin::Remote).map(drop)
        })
    }

    /// Stages a download, and cuts it off beyond `size`.
    fn receive(&self, body: &mut Body, item: RemoteItem, size: u64) -> Result<Staged> {
        let mut staged = self.stage(body.announced())?;
        while let Some(chunk) = body.next_chunk()? {
            self.store.remote_state.heartbeat(item);
            let end = staged.size();
            if end + chunk.len() as u64 > size {
                return Err(err!(
                    Unavailable,
                    "the remote sent more than the {size} bytes that were due"
                ));
            }
            self.write_at(&mut staged, end, chunk)?;
        }
        Ok(staged)
    }
}

fn is_remote_fault(error: &Error) -> bool {
    matches!(error.kind(), ErrorKind::Unavailable | ErrorKind::Refused)
}
