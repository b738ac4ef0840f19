//! The upload queue: one file in `uploads/` for each thing that the remote should get.

use std::ffi::{OsStr, OsString};
use std::io::Write;
use std::os::unix::fs::{FileExt, MetadataExt};
use std::path::PathBuf;
use std::time::SystemTime;

use rustix::fs::OFlags;

use super::areas::{Area, Edit};
use super::dir::{Meta, attempt};
use super::events::EventKind;
use super::{BLOCK, Origin, RUN, Store};
use crate::digest::Digest;
use crate::error::Result;
use crate::id::Id;
use crate::names::{NameKey, NameKind};

/// The time of an entry whose object may be evicted while it waits.
const EVICTABLE: SystemTime = SystemTime::UNIX_EPOCH;
/// How a tree goes up: as packs, or as packs and loose. One with neither note goes up only loose.
const PACKED: &[u8] = b"packs";
const PACKED_AND_LOOSE: &[u8] = b"root";

/// In the order in which they go up.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(crate) enum Upload {
    Object(Digest),
    Tree(Digest),
    /// By its hash.
    Name(NameKind, Digest),
}

impl From<&NameKey> for Upload {
    fn from(key: &NameKey) -> Self {
        Self::Name(key.kind, key.hash)
    }
}

impl From<Id> for Upload {
    fn from(id: Id) -> Self {
        match id {
            Id::Object(digest) => Self::Object(digest),
            Id::Tree(root) => Self::Tree(root),
        }
    }
}

impl Upload {
    pub fn digest(self) -> Digest {
        let (Self::Object(digest) | Self::Tree(digest) | Self::Name(_, digest)) = self;
        digest
    }

    pub fn kind(self) -> &'static str {
        match self {
            Self::Object(_) => "object",
            Self::Tree(_) => "tree",
            Self::Name(kind, _) => kind.noun(),
        }
    }

    pub fn file_name(self) -> OsString {
        format!("{}-{}", self.kind(), self.digest()).into()
    }

    fn path(self) -> PathBuf {
        Area::Uploads.path().join(self.file_name())
    }

    pub fn from_file_name(name: &OsStr) -> Option<Self> {
        let (kind, hex) = name.to_str()?.split_once('-')?;
        let digest = Digest::from_hex(hex)?;
        let names = NameKind::ALL[1..].iter().map(|&kind| Self::Name(kind, digest));
        names.chain([Self::Object(digest), Self::Tree(digest)]).find(|it| it.kind() == kind)
    }
}

/// What an entry's file holds, if anything: a note on a tree, and then a NUL and a uid for each user who waits for the upload.
#[derive(Default)]
struct Entry {
    note: Vec<u8>,
    /// Only ever added to at the end, since readers take no lock.
    users: Vec<u32>,
}

impl Entry {
    fn from_bytes(bytes: &[u8]) -> Self {
        let mut fields = bytes.split(|&byte| byte == 0);
        let note = fields.next().unwrap_or_default().into();
        Self {
            note,
            users: fields.filter_map(|uid| str::from_utf8(uid).ok()?.parse().ok()).collect(),
        }
    }

    fn to_bytes(&self) -> Vec<u8> {
        let users = self.users.iter().flat_map(|uid| format!("\0{uid}").into_bytes());
        self.note.iter().copied().chain(users).collect()
    }
}

impl Store {
    pub fn queues(&self, origin: Origin) -> bool {
        !matches!(origin, Origin::Part | Origin::Remote) && self.config().uploads()
    }

    /// Queues what is here, or is about to be with `size` bytes. `user` waits for it, unless that is root or the store's owner.
    pub fn queue_object(
        &self,
        digest: Digest,
        size: Option<u64>,
        origin: Origin,
        user: Option<u32>,
    ) -> Result<()> {
        match origin {
            _ if !self.queues(origin) => {}
            Origin::Tree { is_loose } => {
                let note = if is_loose { PACKED_AND_LOOSE } else { PACKED };
                self.enqueue(Upload::Tree(digest), note, user, true)?;
                self.shared.kept_for_upload.set(0);
                self.shared.tree_upload_changes.add(1);
            }
            Origin::File => {
                self.enqueue(Upload::Object(digest), b"", user, true)?;
                let stored = || Ok(self.stat_object(digest)?.map_or(0, |meta| meta.size));
                let size = size.map_or_else(stored, Result::Ok)?;
                self.shared.kept_for_upload.add_unless_zero(size.next_multiple_of(BLOCK));
            }
            _ => self.enqueue(Upload::Object(digest), b"", user, false)?,
        }
        Ok(())
    }

    pub fn queue_name(&self, key: &NameKey, user: Option<u32>) -> Result<()> {
        self.enqueue(key.into(), b"", user, true)
    }

    /// Unless it `is_kept`, it may be evicted while it waits.
    fn enqueue(&self, upload: Upload, note: &[u8], user: Option<u32>, is_kept: bool) -> Result<()> {
        let (mut queue, file_name) = (self.edit(Area::Uploads)?, upload.file_name());
        let (old, is_plain) = (queue.stat(&file_name)?, note.is_empty() && user.is_none());
        let mut entry = if is_plain { Entry::default() } else { self.upload_entry(upload)? };
        // An empty file takes no block.
        let space = if is_plain || !entry.to_bytes().is_empty() { 0 } else { BLOCK };
        if !note.is_empty() {
            let was_loose = old.is_some() && entry.note != PACKED;
            entry.note = if was_loose { PACKED_AND_LOOSE } else { note }.into();
        }
        entry.users.extend(user.filter(|user| !entry.users.contains(user)));
        if space > 0 {
            self.reserve(space)?;
        }
        let is_kept = is_kept || old.is_some_and(|old| old.used != EVICTABLE);
        let inserted = queue.insert(&file_name, |dir| {
            let path = || dir.path().join(&file_name);
            let file = dir.open_writable(&file_name, OFlags::CREATE)?;
            if !is_plain {
                let bytes = entry.to_bytes();
                attempt("write", path, || {
                    file.write_all_at(&bytes, 0).and_then(|()| file.set_len(bytes.len() as u64))
                })?;
            }
            if !is_kept || is_plain {
                let time = if is_kept { SystemTime::now() } else { EVICTABLE };
                attempt("date", path, || file.set_modified(time))?;
            }
            attempt("stat", path, || Meta::of(&file))
        });
        self.unreserve(space);
        inserted
    }

    fn upload_entry(&self, upload: Upload) -> Result<Entry> {
        Ok(Entry::from_bytes(&self.root.read(upload.path(), 1 << 20)?.unwrap_or_default()))
    }

    /// Whether the tree is to go up as packs, and whether loose. One that is not queued goes up as packs.
    pub fn forms_of_tree(&self, root: Digest) -> Result<(bool, bool)> {
        let entry = self.root.read(Upload::Tree(root).path(), 16)?;
        let note = entry.map_or(PACKED.into(), |bytes| Entry::from_bytes(&bytes).note);
        Ok((!note.is_empty(), note != PACKED))
    }

    pub fn is_queued_for(&self, upload: Upload, user: u32) -> Result<bool> {
        Ok(self.upload_entry(upload)?.users.contains(&user))
    }

    pub fn dequeue(&self, upload: Upload) -> Result<()> {
        match self.is_queued(upload)? {
            true => self.remove_entry(self.edit(Area::Uploads)?, upload),
            false => Ok(()),
        }
    }

    fn remove_entry(&self, mut queue: Edit<'_>, upload: Upload) -> Result<()> {
        queue.remove(&upload.file_name())?;
        self.shared.tree_upload_changes.add(matches!(upload, Upload::Tree(_)).into());
        Ok(())
    }

    pub fn is_queued(&self, upload: Upload) -> Result<bool> {
        Ok(self.root.stat(upload.path())?.is_some())
    }

    /// Whether the object `digest` waits for upload, as a file or as a tree's root.
    pub fn awaits_upload(&self, digest: Digest) -> Result<bool> {
        Ok(self.entries(Area::Uploads) > 0
            && (self.is_queued(Upload::Object(digest))? || self.is_queued(Upload::Tree(digest))?))
    }

    /// Whether somebody has put the object `digest`, and it has yet to reach the remote.
    pub fn is_kept_for_upload(&self, digest: Digest) -> Result<bool> {
        Ok(self.entries(Area::Uploads) > 0
            && self.config().uploads()
            && self
                .root
                .stat(Upload::Object(digest).path())?
                .is_some_and(|it| it.used != EVICTABLE))
    }

    /// A number that moves when [`Self::kept_trees`] may have changed.
    pub fn kept_trees_version(&self) -> u64 {
        self.shared.tree_upload_changes.get() << 1 | u64::from(self.config().uploads())
    }

    /// The trees that have yet to reach the remote.
    pub fn kept_trees(&self) -> Result<Vec<Digest>> {
        let root = |upload| if let Upload::Tree(root) = upload { Some(root) } else { None };
        let queue = self.config().uploads().then(|| self.queued_uploads()).transpose()?;
        queue.into_iter().flatten().filter_map(|upload| upload.map(root).transpose()).collect()
    }

    /// The disk that what is kept for upload takes, which `count` gives. That is called only if it may have reached `limit`.
    pub fn kept_for_upload(&self, limit: u64, count: impl FnOnce() -> Result<u64>) -> Result<u64> {
        match self.shared.kept_for_upload.get() {
            bound @ 1.. if bound < limit => Ok(bound),
            bound => {
                count().inspect(|kept| _ = self.shared.kept_for_upload.replace_if(bound, kept + 1))
            }
        }
    }

    /// The queue, in no order.
    pub fn queued_uploads(&self) -> Result<impl Iterator<Item = Result<Upload>> + use<>> {
        let names = self.list_area(Area::Uploads)?;
        Ok(names.filter_map(|name| name.map(|name| Upload::from_file_name(&name)).transpose()))
    }

    /// Takes off the queue what a writer queued and then failed to publish. The area's lock keeps
    /// out a writer that is between the two steps.
    pub fn dequeue_orphan(
        &self,
        upload: Upload,
        exists: impl FnOnce() -> Result<bool>,
    ) -> Result<()> {
        let _edit = self.edit(match upload {
            Upload::Object(digest) | Upload::Tree(digest) => Area::Objects(digest.shard()),
            Upload::Name(kind, hash) => (&kind.at(hash)).into(),
        })?;
        if !exists()? {
            self.dequeue(upload)?;
        }
        Ok(())
    }

    /// Says that `upload`, whose entry is about to go, will not reach the remote.
    pub fn report_lost(&self, upload: Upload, is_failure: bool, reason: &str) {
        let (digest, kind) = (upload.digest(), upload.kind());
        if is_failure {
            log::warn!("the {kind} {digest} will not be uploaded: {reason}");
            self.shared.failed_uploads.add(1);
            let users = self.upload_entry(upload).map(|entry| entry.users);
            let count = |user| self.count_failure(user);
            if let Err(error) = users.and_then(|users| users.into_iter().try_for_each(count)) {
                log::error!("its user will not be told: {error}");
            }
        }
        self.log_event(EventKind::UploadFailed {
            digest,
            kind: kind.into(),
            reason: reason.into(),
        });
    }

    /// Takes `upload` off the queue for good, if it is on it. The report comes first, or a `push`
    /// could find the queue empty and nothing failed.
    pub fn abandon_upload(&self, upload: Upload, is_failure: bool, reason: &str) -> Result<()> {
        if self.is_queued(upload)? {
            let queue = self.edit(Area::Uploads)?;
            if queue.stat(&upload.file_name())?.is_some() {
                self.report_lost(upload, is_failure, reason);
                self.remove_entry(queue, upload)?;
            }
        }
        Ok(())
    }

    pub(super) fn abandon_uploads_of(&self, digest: Digest, is_failure: bool, reason: &str) {
        for upload in [Upload::Object(digest), Upload::Tree(digest)] {
            if self.entries(Area::Uploads) > 0
                && let Err(error) = self.abandon_upload(upload, is_failure, reason)
            {
                // The entry is dropped when its turn comes.
                self.report_lost(upload, is_failure, &format!("{reason}; {error}"));
            }
        }
    }

    fn count_failure(&self, user: u32) -> Result<()> {
        let path = || failures_path(user);
        loop {
            let mut file = self.root.open_writable(path(), OFlags::CREATE | OFlags::APPEND)?;
            let written = || file.write_all(b"\n").and_then(|()| file.metadata());
            // If a push has taken the file meanwhile, it may have missed this.
            if attempt("append to", path, written)?.nlink() > 0 {
                return Ok(());
            }
        }
    }

    /// Uploads that were given up since the last `push`.
    pub fn failed_uploads(&self) -> u64 {
        self.shared.failed_uploads.get()
    }

    /// Those of `user`, or else of all. Each is told of a failure once, whoever else has been.
    pub fn take_failed_uploads(&self, user: Option<u32>) -> Result<u64> {
        let Some(user) = user else { return Ok(self.shared.failed_uploads.take()) };
        let Some((file, _)) = self.root.open(failures_path(user))? else { return Ok(0) };
        self.root.require_dir(RUN)?.remove(failures_path(user).file_name().unwrap_or_default())?;
        attempt("stat", || failures_path(user), || Meta::of(&file)).map(|meta| meta.size)
    }
}

/// It has a byte for each failure that the user has not been told of.
fn failures_path(user: u32) -> PathBuf {
    format!("{RUN}/failed.{user}").into()
}

/// Of the store at `path`, which it does not open.
pub(crate) fn count_queued_uploads(path: &std::path::Path) -> std::io::Result<usize> {
    std::fs::read_dir(path.join(Area::Uploads.path())).map(Iterator::count)
}
