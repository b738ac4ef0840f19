//! Asking the remote about objects, and fetching them.

use std::sync::Arc;

use derive_new::new;

use super::recent::Recent;
use super::transfers::{Direction, Transfers};
use super::upstream::Upstream;
use super::writer::{Writer, Writers};
use crate::digest::{Blob, Digest};
use crate::error::{ErrorKind, Result, err};
use crate::remote::{Body, Key};
use crate::store::{Counter, Counters, Locks, Objects, Origin, RemoteItem, RemoteState};
use crate::wait::{Budget, Wait};
use crate::{seam, tree};

#[derive(new)]
pub(super) struct Fetcher {
    locks: Arc<Locks>,
    objects: Arc<Objects>,
    counters: Arc<Counters>,
    remote_state: Arc<RemoteState>,
    upstream: Arc<Upstream>,
    transfers: Arc<Transfers>,
    writers: Arc<Writers>,
    /// What this process has downloaded, and nobody has read through it yet.
    #[new(default)]
    unread: Recent<(), 65_536>,
}

impl Fetcher {
    /// The object's size, here or on the remote.
    pub fn size(&self, budget: Budget, digest: Digest) -> Result<Option<u64>> {
        let (item, local) = (RemoteItem::Object(digest), self.objects.size(budget, digest)?);
        if local.is_some() || !self.upstream.would_ask(budget, item) {
            return Ok(local);
        }
        let wait = budget.remote()?;
        let size =
            self.upstream.ask(wait, item, |remote| remote.size(wait, Key::Object(digest)))?;
        // The object may have been published or removed here in the meantime. And an empty copy is
        // none, since no read would ever expose it.
        let size = size.filter(|&size| size > 0 && self.upstream.would_ask(budget, item));
        Ok(self.objects.size(budget, digest)?.or(size))
    }

    pub fn blob(&self, budget: Budget, digest: Digest) -> Result<Option<Blob>> {
        let size = self.size(budget, digest)?;
        Ok(size.map(|size| Blob { digest, size: size.min(i64::MAX as u64) }))
    }

    /// Brings the object here if the remote has it, and says whether it is here then. It has at most `size`
    /// bytes, if that is known.
    pub fn fetch(&self, wait: Wait, digest: Digest, size: Option<u64>) -> Result<bool> {
        match self.fetch_within(wait.afresh(), digest, size.unwrap_or(u64::MAX)) {
            Err(error) if error.kind() == ErrorKind::NotATree => {
                self.remote_state.note_bad_copy(digest);
                Err(err!(
                    Unavailable,
                    "the remote has wrong bytes for {digest}: more than the {} that are due",
                    size.unwrap_or(0)
                ))
            }
            fetched => fetched,
        }
    }

    /// As [`Self::fetch`], for a tree's message, which is no tree if it is too long.
    pub fn fetch_message(&self, wait: Wait, digest: Digest, size: Option<u64>) -> Result<bool> {
        match size.filter(|&size| size <= tree::MAX_MESSAGE) {
            Some(size) => self.fetch(wait, digest, Some(size)),
            None => self.fetch_within(wait.afresh(), digest, tree::MAX_MESSAGE),
        }
    }

    fn fetch_within(&self, wait: Wait, digest: Digest, limit: u64) -> Result<bool> {
        // So that no removal comes between the request and the publication.
        let _hold = self.locks.hold_object(*wait, digest)?;
        let item = RemoteItem::Object(digest);
        let is_here = || Ok(self.objects.size(*wait, digest)?.is_some());
        let receive = |body: &mut Body| match body.announced() {
            Some(size) if size > limit => Err(err!(NotATree, "{digest} is too long to be a tree")),
            announced => self.receive(wait, body, item, announced.unwrap_or(limit)),
        };
        if self.upstream.would_ask(*wait, item) {
            self.transfers.once(wait, Direction::Down, item, is_here, || {
                let got =
                    self.upstream.ask(wait, item, |it| it.get(wait, Key::Object(digest), receive));
                got?.map_or(Ok(()), |writer| self.publish(wait, writer, digest))
            })?;
        }
        is_here()
    }

    pub fn note_download(&self, digest: Digest) {
        self.unread.put(digest, (), 1);
    }

    /// Whether this is the first read since the object was downloaded.
    pub fn take_download(&self, digest: Digest) -> bool {
        self.unread.forget(digest)
    }

    /// Takes in a download, and cuts it off beyond `size`.
    fn receive(&self, wait: Wait, body: &mut Body, item: RemoteItem, size: u64) -> Result<Writer> {
        let mut writer = self.writers.begin(None);
        writer.expect(wait, body.announced())?;
        while let Some(chunk) = body.next_chunk()? {
            self.remote_state.heartbeat(item);
            if writer.size() + chunk.len() as u64 > size {
                return Err(err!(
                    Unavailable,
                    "the remote sent more than the {size} bytes that were due"
                ));
            }
            writer.append(wait, chunk)?;
        }
        Ok(writer)
    }

    fn publish(&self, wait: Wait, mut writer: Writer, digest: Digest) -> Result<()> {
        seam::reach("object-fetched");
        match writer.publish(*wait, Some(digest), Origin::Remote) {
            Err(error) if error.kind() == ErrorKind::Mismatch => {
                self.remote_state.note_bad_copy(digest);
                self.counters.add(Counter::RemoteErrors, 1);
                let remote = self.upstream.remote();
                // What says yes to anything has no bytes at all.
                if let Some(remote) = &remote
                    && let Err(error) = remote.probe(wait)
                    && remote.outage().is_some()
                {
                    return Err(error.about(digest));
                }
                let remote = remote.map(|remote| remote.address().to_string());
                Err(err!(
                    Unavailable,
                    "the remote {} has wrong bytes for {digest}: they hash to {}; publish the right \
                     ones on this host, which uploads them, or check that no proxy compresses them",
                    remote.unwrap_or_default(),
                    writer.blob(*wait)?.digest
                ))
            }
            published => published.map(|_| self.note_download(digest)),
        }
    }
}
