//! The upload queue: one file in `uploads/` for each thing that the remote should get.

use std::ffi::{OsStr, OsString};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::FileExt;
use std::sync::Arc;

use rustix::fs::OFlags;

use derive_new::new;

use super::areas::Area;
use super::dir::{Meta, attempt};
use super::events::EventKind;
use super::{Areas, Dir, Events, Mapping};
use crate::digest::Digest;
use crate::error::Result;
use crate::namespace::{NameKey, Namespace};

/// In the order in which they go up.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(crate) enum Upload {
    Object(Digest),
    Directory(Digest),
    /// By its hash.
    Name(Namespace, Digest),
}

impl Upload {
    /// How the name goes to a remote, if it does.
    pub fn of(key: &NameKey) -> Option<Self> {
        key.namespace.travels.then(|| Self::Name(key.namespace, key.hash()))
    }

    pub fn digest(self) -> Digest {
        let (Self::Object(digest) | Self::Directory(digest) | Self::Name(_, digest)) = self;
        digest
    }

    pub fn kind(self) -> &'static str {
        match self {
            Self::Object(_) => "object",
            Self::Directory(_) => "tree",
            Self::Name(namespace, _) => namespace.noun,
        }
    }

    pub fn file_name(self) -> OsString {
        format!("{}-{}", self.kind(), self.digest()).into()
    }

    pub fn from_file_name(name: &OsStr) -> Option<Self> {
        let (kind, hex) = name.to_str()?.split_once('-')?;
        let digest = Digest::from_hex(hex)?;
        let names = Namespace::all().filter(|it| it.travels).map(|it| Self::Name(it, digest));
        names.chain([Self::Object(digest), Self::Directory(digest)]).find(|it| it.kind() == kind)
    }
}

#[derive(new)]
#[new(visibility = "pub(super)")]
pub(crate) struct Uploads {
    root: Arc<Dir>,
    shared: Arc<Mapping>,
    events: Arc<Events>,
    areas: Arc<Areas>,
}

impl Uploads {
    pub(super) fn enqueue(&self, upload: Upload) -> Result<()> {
        self.enqueue_named(upload, b"")
    }

    /// A ref's entry holds its `name`, which spares the uploader a search for it by its hash.
    pub(super) fn enqueue_named(&self, upload: Upload, name: &[u8]) -> Result<()> {
        let entry = upload.file_name();
        self.areas.edit(Area::Uploads)?.insert(&entry, |dir| {
            let (file, path) =
                (dir.open_writable(&entry, OFlags::CREATE)?, || dir.path().join(&entry));
            if !name.is_empty() {
                attempt("write", path, || file.write_all_at(name, 0))?;
            }
            attempt("stat", path, || Meta::of(&file))
        })
    }

    /// The name that `upload` stands for, unless its entry has gone, is damaged, or is from the first
    /// release, which left entries empty.
    pub fn queued_key(&self, upload: Upload) -> Result<Option<NameKey>> {
        let Upload::Name(namespace, hash) = upload else { return Ok(None) };
        if namespace.is_sharded {
            return Ok(namespace.key(hash.to_string()));
        }
        let name = self.root.read(Area::Uploads.path().join(upload.file_name()), 4096)?;
        let key = name.and_then(|name| namespace.key(OsStr::from_bytes(&name)));
        Ok(key.filter(|key| key.hash() == hash))
    }

    /// Takes `upload` off the queue. False if it was not on it.
    pub fn dequeue(&self, upload: Upload) -> Result<bool> {
        Ok(self.is_queued(upload)?
            && self.areas.edit(Area::Uploads)?.remove(&upload.file_name())?.is_some())
    }

    pub fn is_queued(&self, upload: Upload) -> Result<bool> {
        Ok(self.root.stat(Area::Uploads.path().join(upload.file_name()))?.is_some())
    }

    /// Whether the object `digest` waits for upload, as a file or as a tree's message.
    pub fn has_object(&self, digest: Digest) -> Result<bool> {
        Ok(self.areas.entries(Area::Uploads) > 0
            && (self.is_queued(Upload::Object(digest))?
                || self.is_queued(Upload::Directory(digest))?))
    }

    /// The queue, in no order.
    pub fn all(&self) -> Result<impl Iterator<Item = Result<Upload>> + use<>> {
        let names = self.areas.names(Area::Uploads)?;
        Ok(names.filter_map(|name| name.map(|name| Upload::from_file_name(&name)).transpose()))
    }

    /// Takes off the queue what a writer queued and then failed to publish. The area's lock keeps
    /// out a writer that is between the two steps.
    pub fn dequeue_orphan(
        &self,
        upload: Upload,
        exists: impl FnOnce() -> Result<bool>,
    ) -> Result<()> {
        let _edit = self.areas.edit(match upload {
            Upload::Object(digest) | Upload::Directory(digest) => Area::Objects(digest.shard()),
            Upload::Name(namespace, hash) => Area::of_name(namespace, hash),
        })?;
        if !exists()? {
            self.dequeue(upload)?;
        }
        Ok(())
    }

    /// Says that `upload` has left the queue without reaching the remote.
    pub fn report_lost(&self, upload: Upload, is_failure: bool, reason: &str) {
        let (digest, kind) = (upload.digest(), upload.kind());
        if is_failure {
            log::warn!("the {kind} {digest} will not be uploaded: {reason}");
            self.shared.failed_uploads.add(1);
        }
        self.events.record(EventKind::UploadFailed {
            digest,
            kind: kind.into(),
            reason: reason.into(),
        });
    }

    /// Takes `upload` off the queue for good, if it is on it. The report comes first, or a `push`
    /// could find the queue empty and nothing failed.
    pub fn abandon(&self, upload: Upload, is_failure: bool, reason: &str) -> Result<()> {
        if self.is_queued(upload)? {
            let (mut queue, name) = (self.areas.edit(Area::Uploads)?, upload.file_name());
            if queue.stat(&name)?.is_some() {
                self.report_lost(upload, is_failure, reason);
                queue.remove(&name)?;
            }
        }
        Ok(())
    }

    pub(super) fn abandon_object(&self, digest: Digest, is_failure: bool, reason: &str) {
        for upload in [Upload::Object(digest), Upload::Directory(digest)] {
            if self.areas.entries(Area::Uploads) > 0
                && let Err(error) = self.abandon(upload, is_failure, reason)
            {
                // The entry is dropped when its turn comes.
                self.report_lost(upload, is_failure, &format!("{reason}; {error}"));
            }
        }
    }

    /// Uploads that were given up since the last `push`.
    pub fn failures(&self) -> u64 {
        self.shared.failed_uploads.get()
    }

    pub fn take_failures(&self) -> u64 {
        self.shared.failed_uploads.take()
    }
}
