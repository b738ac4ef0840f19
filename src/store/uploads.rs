//! The upload queue: one file in `uploads/` for each thing that the remote should get.

use std::ffi::{OsStr, OsString};
use std::io::Write;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{FileExt, MetadataExt};
use std::path::PathBuf;
use std::sync::Arc;
use std::time::{Duration, Instant, SystemTime};

use derive_new::new;
use parking_lot::Mutex;
use rustix::fs::OFlags;

use super::RUN;
use super::areas::Area;
use super::dir::{Meta, attempt};
use super::events::EventKind;
use super::{Areas, BLOCK, Dir, Events, Limits, Mapping, object_path};
use crate::digest::Digest;
use crate::error::{Result, err};
use crate::namespace::{NameKey, Namespace};
use crate::units::size;
use crate::wait::Wait;

/// Stands in place of a name in the entry of a tree's root.
pub(super) const ROOT: &[u8] = b"root";

/// The time of an entry whose object may be evicted while it waits.
const EVICTABLE: SystemTime = SystemTime::UNIX_EPOCH;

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

/// What an entry's file holds, if anything: a name that is no digest, which spares the uploader a
/// search for its hash, and then a NUL and a uid for each user who waits for the upload.
#[derive(Default)]
struct Entry {
    name: Vec<u8>,
    /// Only ever added to at the end, since readers take no lock.
    users: Vec<u32>,
}

impl Entry {
    fn from_bytes(bytes: &[u8]) -> Self {
        let mut fields = bytes.split(|&byte| byte == 0);
        let name = fields.next().unwrap_or_default().into();
        Self {
            name,
            users: fields.filter_map(|uid| str::from_utf8(uid).ok()?.parse().ok()).collect(),
        }
    }

    fn to_bytes(&self) -> Vec<u8> {
        let users = self.users.iter().flat_map(|uid| format!("\0{uid}").into_bytes());
        self.name.iter().copied().chain(users).collect()
    }
}

#[derive(new)]
#[new(visibility = "pub(super)")]
pub(crate) struct Uploads {
    root: Arc<Dir>,
    shared: Arc<Mapping>,
    events: Arc<Events>,
    areas: Arc<Areas>,
    limits: Arc<Limits>,
    /// The disk that the kept objects took at the last count, with until when that count serves.
    #[new(default)]
    kept: Mutex<Option<(u64, Instant)>>,
}

impl Uploads {
    /// Queues `upload`, for `user` if that is not root or the store's owner. Unless it `is_kept`, it may be
    /// evicted while it waits.
    pub(super) fn enqueue(
        &self,
        wait: Wait,
        upload: Upload,
        name: &[u8],
        user: Option<u32>,
        is_kept: bool,
    ) -> Result<()> {
        let (mut queue, file_name) = (self.areas.edit(wait, Area::Uploads)?, upload.file_name());
        let is_plain = name.is_empty() && user.is_none();
        let mut entry = if is_plain { Entry::default() } else { self.entry(upload)? };
        // An empty file takes no block.
        let space = if is_plain || !entry.to_bytes().is_empty() { 0 } else { BLOCK };
        if !name.is_empty() {
            entry.name = name.into();
        }
        entry.users.extend(user.filter(|user| !entry.users.contains(user)));
        if space > 0 {
            self.limits.reserve(space)?;
        }
        let is_kept = is_kept || self.is_kept_entry(upload)?;
        let inserted = queue.insert(&file_name, |dir| {
            let path = || dir.path().join(&file_name);
            let file = dir.open_writable(&file_name, OFlags::CREATE)?;
            if !is_plain {
                attempt("write", path, || file.write_all_at(&entry.to_bytes(), 0))?;
            }
            if !is_kept || is_plain {
                let time = if is_kept { SystemTime::now() } else { EVICTABLE };
                attempt("date", path, || file.set_modified(time))?;
            }
            attempt("stat", path, || Meta::of(&file))
        });
        self.limits.unreserve(space);
        inserted
    }

    fn entry(&self, upload: Upload) -> Result<Entry> {
        let bytes = self.root.read(Area::Uploads.path().join(upload.file_name()), 1 << 20)?;
        Ok(Entry::from_bytes(&bytes.unwrap_or_default()))
    }

    /// Queues a name, if it is of a kind that travels.
    pub fn enqueue_name(&self, wait: Wait, key: &NameKey, user: Option<u32>) -> Result<()> {
        let name = if key.namespace.is_sharded { b"" } else { key.name.as_os_str().as_bytes() };
        Upload::of(key).map_or(Ok(()), |upload| self.enqueue(wait, upload, name, user, true))
    }

    pub fn is_root(&self, upload: Upload) -> bool {
        matches!(upload, Upload::Directory(_)) && self.entry(upload).is_ok_and(|it| it.name == ROOT)
    }

    pub fn is_queued_for(&self, upload: Upload, user: u32) -> Result<bool> {
        Ok(self.entry(upload)?.users.contains(&user))
    }

    /// The name that `upload` stands for, unless its entry has gone, is damaged, or is from the first
    /// release, which left entries empty.
    pub fn queued_key(&self, upload: Upload) -> Result<Option<NameKey>> {
        let Upload::Name(namespace, hash) = upload else { return Ok(None) };
        if namespace.is_sharded {
            return Ok(namespace.key(hash.to_string()));
        }
        let key = namespace.key(OsStr::from_bytes(&self.entry(upload)?.name));
        Ok(key.filter(|key| key.hash() == hash))
    }

    /// Takes `upload` off the queue. False if it was not on it.
    pub fn dequeue(&self, wait: Wait, upload: Upload) -> Result<bool> {
        Ok(self.is_queued(upload)?
            && self.areas.edit(wait, Area::Uploads)?.remove(&upload.file_name())?.is_some())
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

    fn is_kept_entry(&self, upload: Upload) -> Result<bool> {
        let entry = self.root.stat(Area::Uploads.path().join(upload.file_name()))?;
        Ok(entry.is_some_and(|entry| entry.used != EVICTABLE))
    }

    /// Whether somebody has put the object `digest`, and it has yet to reach the remote.
    pub fn keeps(&self, digest: Digest) -> Result<bool> {
        Ok(self.areas.entries(Area::Uploads) > 0
            && (self.is_kept_entry(Upload::Object(digest))?
                || self.is_kept_entry(Upload::Directory(digest))?))
    }

    pub(super) fn note_kept(&self, size: u64) {
        self.shared.kept_for_upload.add(size.next_multiple_of(BLOCK));
    }

    /// Counting takes two `stat`s an entry, so with a long queue one count serves ten times as long as it took.
    pub(super) fn check_backlog(&self) -> Result<()> {
        let (space, mut last) = (self.limits.space()?, self.kept.lock());
        let (half, began) = (space.capacity() / 2, Instant::now());
        let bound = self.shared.kept_for_upload.get();
        if space.usage.min(bound) < half || self.areas.entries(Area::Uploads) == 0 {
            return Ok(());
        }
        let count = || {
            let mut kept = 0;
            for upload in self.all()? {
                if let upload @ (Upload::Object(digest) | Upload::Directory(digest)) = upload?
                    && self.is_kept_entry(upload)?
                {
                    kept += self.root.stat(object_path(digest))?.map_or(0, |object| object.disk);
                }
            }
            self.shared.kept_for_upload.replace_if(bound, kept);
            let took = began.elapsed();
            crate::Result::Ok((
                kept,
                began + if took.as_millis() < 5 { Duration::ZERO } else { 10 * took },
            ))
        };
        let current = last.filter(|&(_, until)| began < until).map_or_else(count, Ok)?;
        let (kept, _) = *last.insert(current);
        if kept < half {
            return Ok(());
        }
        Err(err!(
            Full,
            "no space left: {} wait for upload, which is half of the cache; mend the remote and run `digestfs \
             push`, or release them with `digestfs config upload false`",
            size(kept)
        ))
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
        wait: Wait,
        upload: Upload,
        exists: impl FnOnce() -> Result<bool>,
    ) -> Result<()> {
        let _edit = self.areas.edit(
            wait,
            match upload {
                Upload::Object(digest) | Upload::Directory(digest) => Area::Objects(digest.shard()),
                Upload::Name(namespace, hash) => Area::of_name(namespace, hash),
            },
        )?;
        if !exists()? {
            self.dequeue(wait, upload)?;
        }
        Ok(())
    }

    /// Says that `upload`, whose entry is about to go, will not reach the remote.
    pub fn report_lost(&self, upload: Upload, is_failure: bool, reason: &str) {
        let (digest, kind) = (upload.digest(), upload.kind());
        if is_failure {
            log::warn!("the {kind} {digest} will not be uploaded: {reason}");
            self.shared.failed_uploads.add(1);
            let users = self.entry(upload).map(|entry| entry.users);
            let count = |user| self.count_failure(user);
            if let Err(error) = users.and_then(|users| users.into_iter().try_for_each(count)) {
                log::error!("its user will not be told: {error}");
            }
        }
        self.events.record(EventKind::UploadFailed {
            digest,
            kind: kind.into(),
            reason: reason.into(),
        });
    }

    /// Takes `upload` off the queue for good, if it is on it. The report comes first, or a `push`
    /// could find the queue empty and nothing failed.
    pub fn abandon(
        &self,
        wait: Wait,
        upload: Upload,
        is_failure: bool,
        reason: &str,
    ) -> Result<()> {
        if self.is_queued(upload)? {
            let (mut queue, name) = (self.areas.edit(wait, Area::Uploads)?, upload.file_name());
            if queue.stat(&name)?.is_some() {
                self.report_lost(upload, is_failure, reason);
                queue.remove(&name)?;
            }
        }
        Ok(())
    }

    pub(super) fn abandon_object(
        &self,
        wait: Wait,
        digest: Digest,
        is_failure: bool,
        reason: &str,
    ) {
        for upload in [Upload::Object(digest), Upload::Directory(digest)] {
            if self.areas.entries(Area::Uploads) > 0
                && let Err(error) = self.abandon(wait, upload, is_failure, reason)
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
    pub fn failures(&self) -> u64 {
        self.shared.failed_uploads.get()
    }

    /// Those of `user`, or else of all. Each is told of a failure once, whoever else has been.
    pub fn take_failures(&self, user: Option<u32>) -> Result<u64> {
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
