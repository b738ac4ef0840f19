//! Asking the remote about objects, and fetching them under their own keys.

use super::Cache;
use super::upstream::Direction;
use super::write::Writer;
use crate::digest::{Blob, Digest};
use crate::error::{Error, ErrorKind, Result, err};
use crate::policy::Policy;
use crate::remote::{Body, Key};
use crate::store::{Counter, Origin, RemoteItem};
use crate::{failpoint, tree, wait};

/// What is known of an object's size. It bounds the download.
#[derive(Clone, Copy)]
pub(crate) enum Size {
    Unknown,
    /// As a `stat` gave it. The copy may have been damaged or the remote wrong, so an announced length overrules it.
    Seen(u64),
    /// As a tree or a name gives it.
    AtMost(u64),
    /// It is wanted as a tree's root.
    OfMessage,
}

impl Cache {
    /// The object with its size, here or on the remote.
    pub(crate) fn find(&self, policy: Policy, digest: Digest) -> Result<Option<Blob>> {
        let (item, mut size) = (RemoteItem::Object(digest), self.store.object_size(digest)?);
        if size.is_none() && self.would_ask(policy, item) {
            let _blocking = wait::remote(policy)?;
            let there =
                self.ask(policy, item, |remote| remote.size(policy, Key::Object(digest)))?;
            // The object may have been published or removed here in the meantime. And an empty copy is
            // none, since no read would ever expose it.
            let there = there.filter(|&size| size > 0 && self.would_ask(policy, item));
            size = self.store.object_size(digest)?.or(there);
        }
        Ok(size.map(|size| Blob { digest, size: size.min(i64::MAX as u64) }))
    }

    /// Brings the object here if the remote has it, and says whether it is here then.
    pub(super) fn fetch(&self, policy: Policy, digest: Digest, size: Size) -> Result<bool> {
        let (item, policy) = (RemoteItem::Object(digest), policy.afresh());
        let is_here = || Ok(self.store.object_size(digest)?.is_some());
        if self.would_ask(policy, item) && !is_here()? {
            let _blocking = wait::remote(policy)?;
            // So that no removal comes between the request and the publication.
            let _hold = self.store.locks.hold_object(digest)?;
            self.transfer_once(policy, (Direction::Down, item), is_here, || {
                let receive = |body: &mut Body| self.receive(body, digest, size);
                let got = self.ask(policy, item, |it| it.get(policy, Key::Object(digest), receive));
                got?.map_or(Ok(()), |writer| self.publish_download(writer, digest))
            })?;
        }
        is_here()
    }

    fn receive(&self, body: &mut Body, digest: Digest, size: Size) -> Result<Writer> {
        let limit = match size {
            Size::Seen(size) if body.announced().is_none() => size,
            Size::Unknown | Size::Seen(_) => u64::MAX,
            Size::AtMost(size) => size,
            Size::OfMessage => tree::MAX_MESSAGE,
        };
        let check = |length| match size {
            _ if length <= limit => Ok(()),
            Size::OfMessage => Err(err!(NotATree, "{digest} is too long to be a tree")),
            _ => Err(self.wrong_bytes(
                digest,
                format_args!("it sent more than the {limit} bytes that were due"),
            )),
        };
        check(body.announced().unwrap_or(0))?;
        let mut writer = self.writer(None);
        writer.expect(body.announced())?;
        while let Some(chunk) = body.next_chunk()? {
            self.store.heartbeat(RemoteItem::Object(digest));
            check(writer.size() + chunk.len() as u64)?;
            writer.append(chunk)?;
        }
        Ok(writer)
    }

    fn publish_download(&self, mut writer: Writer, digest: Digest) -> Result<()> {
        failpoint::reach("object-fetched");
        match writer.publish(Some(digest), Origin::Remote) {
            Err(error) if error.kind() == ErrorKind::Mismatch => {
                self.store.count(Counter::RemoteErrors, 1);
                let wrong = self
                    .wrong_bytes(digest, format_args!("they hash to {}", writer.blob()?.digest));
                // What says yes to anything has no bytes at all.
                let outage =
                    self.remote().and_then(|it| it.probe().err().filter(|_| it.outage().is_some()));
                Err(outage.map_or(wrong, |error| error.about(digest)))
            }
            published => published.map(|_| self.upstream.unread.put(digest, (), 1)),
        }
    }

    /// Also has the next upload of `digest` from this host replace the remote's copy.
    pub(super) fn wrong_bytes(&self, digest: Digest, how: std::fmt::Arguments<'_>) -> Error {
        self.store.note_bad_copy(digest);
        let remote = self.remote().map(|remote| remote.address().to_string()).unwrap_or_default();
        err!(
            Unavailable,
            "the remote {remote} has wrong bytes for {digest}: {how}; publish the right ones on this host, which \
             uploads them, or check that no proxy compresses them"
        )
    }
}
