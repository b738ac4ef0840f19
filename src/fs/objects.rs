//! Looking up, opening and reading objects, wherever in the mount they appear.

use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};

use rustix::io::Errno;

use super::attr::date_of;
use super::draft::{Content, Draft};
use super::handles::{Caching, Handle, OpenObject, Opened};
use super::inodes::Found;
use super::last_answers::{Offered, Told};
use super::layout::MountDir;
use super::node::{Node, ObjectNode, View};
use super::quota::Share;
use super::{Answer, Fail, Fs, Line, Op, Pace};
use crate::cache::Asker;
use crate::digest::{Blob, Digest};
use crate::error::err;
use crate::store::{Domain, FileId, Hold, LockKey, MAPPABLE_SIZE, RemoteItem, StoredFile};

/// How long `stat` may trail a removal, with room to spare within the second that is promised.
pub(super) const NAME_TTL: Duration = Duration::from_millis(900);

impl Fs {
    /// The size is part of the identity: the kernel trusts it, and would cut reads short by it.
    pub(super) fn found_object(&self, dir: MountDir, blob: Blob) -> Found {
        self.inodes.found((dir, blob), Node::object(blob, View::Named(dir)), NAME_TTL)
    }

    pub(super) fn lookup_object(&self, op: &Op, dir: MountDir, digest: Digest) -> Answer<Found> {
        match self.last_answers.get(op.thread, digest) {
            Some(Told::Writing { draft, reads, .. })
                if draft.0.uid == op.uid && draft.0.name == Some((dir, digest)) =>
            {
                if reads {
                    self.start_from_object(op, &draft, dir, digest)?;
                }
                Ok(self.found_draft(draft.0.clone()))
            }
            Some(Told::Missed { by_copier: true, .. }) if dir == MountDir::ByDigest => {
                Err(Errno::NOENT.into())
            }
            _ => match self.blob_in(op, dir, digest)? {
                Some(blob) => Ok(self.found_object(dir, blob)),
                None => Err(self.miss(op, digest, dir == MountDir::ByDigest)),
            },
        }
    }

    /// The object with its size, here or on the remote.
    fn blob_in(&self, op: &Op, dir: MountDir, digest: Digest) -> Answer<Option<Blob>> {
        let asker = if dir == MountDir::Exec { Asker::Reader } else { Asker::Publisher };
        let mut size = self.cache.store().objects.size(digest)?;
        if size.is_none() && self.cache.would_ask(RemoteItem::Object(digest), asker) {
            op.needs(Pace::Remote)?;
            size = self.cache.size(digest, asker)?;
        }
        // The kernel would read nothing of an empty file, so nothing would expose that claim.
        let size = size.filter(|&size| size > 0 || digest == Digest::EMPTY);
        Ok(size.map(|size| Blob { digest, size: size.min(i64::MAX as u64) }))
    }

    /// Gives the draft of a writer that also reads the object's bytes, or else a miss.
    fn start_from_object(
        &self,
        op: &Op,
        offered: &Arc<Offered>,
        dir: MountDir,
        digest: Digest,
    ) -> Answer<()> {
        let hold = self.hold(op, digest)?;
        let Some(blob) = self.blob_in(op, dir, digest)? else {
            let told = Told::Writing { draft: offered.clone(), reads: true, has_missed: true };
            self.last_answers.put(op.thread, Some(digest), told);
            return Err(Errno::NOENT.into());
        };
        let draft = &offered.0;
        draft.with_content(op, |content| {
            if blob.size > 0 {
                *content = Content::Stored { blob, _hold: hold };
                draft.touch(|state| (state.size, state.modified) = (blob.size, date_of(digest)));
            }
            Ok(())
        })
    }

    /// Counts one miss, however often a tool asks before it gives up.
    pub(super) fn miss(&self, op: &Op, digest: Digest, may_create: bool) -> Fail {
        let told = self.last_answers.get(op.thread, digest);
        if !matches!(told, Some(Told::Missed { .. })) {
            self.cache.count_miss();
        }
        let after_stale = match told {
            // The rename has its own way back.
            Some(Told::Renaming(_)) => return Errno::NOENT.into(),
            Some(Told::Stale) => true,
            Some(Told::Missed { after_stale, .. }) => after_stale,
            _ => false,
        };
        let by_copier = may_create && is_copier(op.thread);
        if by_copier || !matches!(told, Some(Told::Missed { .. })) {
            self.last_answers.put(op.thread, Some(digest), Told::Missed { after_stale, by_copier });
        }
        Errno::NOENT.into()
    }

    pub fn open(&self, op: &Op, ino: u64, flags: i32) -> Answer<Opened> {
        let access = flags & libc::O_ACCMODE;
        let opened = match &*self.inodes.get_to_open(ino)? {
            Node::Draft(draft) => self.open_draft(op, draft, flags),
            Node::Object(node) if access != libc::O_RDONLY => {
                Err(self.divert_writer(op, node, access == libc::O_RDWR))
            }
            Node::Object(node) => self.open_object(op, ino, node),
            _ => Err(Errno::ISDIR.into()),
        };
        opened.inspect(|_| self.last_answers.end_walk(op.thread))
    }

    /// A writer must not share an inode with readers: truncation, readahead and mappings would all
    /// reach them. `ESTALE` makes the kernel look the name up again, and that finds a draft.
    fn divert_writer(&self, op: &Op, node: &ObjectNode, reads: bool) -> Fail {
        let digest = node.blob.digest;
        let errno = match (node.view, self.last_answers.get(op.thread, digest)) {
            (View::Named(MountDir::Exec) | View::Member { .. }, _) => Errno::ROFS,
            (View::Content(..), _) => Errno::PERM,
            // Without its id, the thread cannot be told from others when it comes back.
            _ if op.thread == 0 => Errno::PERM,
            // It came back without a lookup, so by way of /proc.
            (_, Some(Told::Writing { has_missed: false, .. })) => {
                self.last_answers.clear(op.thread);
                Errno::PERM
            }
            (View::Named(dir), _) => {
                let draft = Draft::new(op.uid, 0o644, Some((dir, digest)), Content::Untouched);
                let told =
                    Told::Writing { draft: Arc::new(Offered(draft)), reads, has_missed: false };
                self.last_answers.put(op.thread, Some(digest), told);
                Errno::STALE
            }
        };
        errno.into()
    }

    /// `ESTALE`, which makes the kernel drop its entry and try again. A second one would reach the
    /// caller, who gets `otherwise` instead, whatever the second walk has led to.
    pub(super) fn stale(&self, op: &Op, otherwise: Errno) -> Fail {
        if op.thread != 0 && matches!(self.last_answers.latest(op.thread), Some(Told::Stale)) {
            self.last_answers.clear(op.thread);
            return otherwise.into();
        }
        self.last_answers.put(op.thread, None, Told::Stale);
        Errno::STALE.into()
    }

    /// The answer to an open of what is gone.
    pub(super) fn gone(&self, op: &Op, digest: Digest) -> Fail {
        if let Some(Told::Missed { after_stale: true, .. }) =
            self.last_answers.get(op.thread, digest)
        {
            self.last_answers.put(op.thread, None, Told::Stale);
        }
        self.stale(op, Errno::NOENT)
    }

    fn hold(&self, op: &Op, digest: Digest) -> Answer<Hold> {
        match self.cache.store().locks.try_hold(LockKey::of(Domain::Object, digest))? {
            Some(hold) => Ok(hold),
            None => {
                op.needs_turn(Line::Hold(digest))?;
                Ok(self.cache.store().locks.hold_object(digest)?)
            }
        }
    }

    fn open_object(&self, op: &Op, ino: u64, node: &ObjectNode) -> Answer<Opened> {
        let Blob { digest, size } = node.blob;
        let _tree = match node.view {
            View::Member { root, .. } => Some(self.enter_tree(op, root, true)?),
            _ => None,
        };
        let hold = self.hold(op, digest)?;
        // The usual case, a small object that was checked before, takes one `stat` and no descriptor.
        let checked = match size {
            1..MAPPABLE_SIZE => self.cache.store().objects.stat(digest)?,
            _ => None,
        };
        let (copy_id, copy) = match checked {
            _ if digest == Digest::EMPTY => (None, None),
            Some(meta) if meta.size == size && self.cache.is_trusted(digest, &meta) => {
                (Some(meta.id), None)
            }
            _ => {
                let copy = self.copy_to_open(op, ino, node)?;
                let share = (size >= MAPPABLE_SIZE).then(|| self.quotas.descriptor()).flatten();
                (Some(copy.meta.id), share.map(|share| (copy, share)))
            }
        };
        let (object, caching) = self.share(op, ino, node, copy_id, copy, hold)?;
        self.cache.store().uses.record(digest);
        self.cache.count_hit(size);
        if let View::Content(namespace, hash) = node.view {
            namespace.key(hash.to_string()).inspect(|key| self.cache.store().names.record_use(key));
        }
        Ok(Opened { handle: Handle::Object { object, since: Instant::now(), _tree }, caching })
    }

    fn copy_to_open(&self, op: &Op, ino: u64, node: &ObjectNode) -> Answer<StoredFile> {
        let digest = node.blob.digest;
        let may_fetch = match node.view {
            View::Member { root, .. } => {
                return self.required_copy(op, node.blob).inspect_err(|fail| {
                    if let Fail::Cache(_) = fail {
                        self.cache.doubt_tree(root);
                    }
                });
            }
            View::Named(_) => self.cache.would_ask(RemoteItem::Object(digest), Asker::Reader),
            View::Content(..) => false,
        };
        match self.sound_copy(op, node.blob, may_fetch)? {
            Some(copy) if copy.blob() == node.blob => Ok(copy),
            // The size came from a damaged copy, or from a remote that had it wrong.
            Some(_) => {
                self.inodes.retire(ino);
                Err(self.stale(op, Errno::NOENT))
            }
            None => Err(self.gone(op, digest)),
        }
    }

    /// A checked copy of the object, whatever its size turns out to be.
    fn sound_copy(
        &self,
        op: &Op,
        Blob { digest, size }: Blob,
        may_fetch: bool,
    ) -> Answer<Option<StoredFile>> {
        if let Some(copy) = self.cache.store().objects.open(digest)? {
            let is_quick =
                copy.meta.size < MAPPABLE_SIZE || self.cache.is_trusted(digest, &copy.meta);
            if is_quick && self.cache.is_sound(&copy)? {
                return Ok(Some(copy));
            }
            // Setting a damaged copy aside may have to wait for its shard.
            op.needs_turn(Line::Check(digest))?;
            if let Some(copy) = self.cache.checked(copy, false)? {
                return Ok(Some(copy));
            }
        }
        if !may_fetch {
            // A damaged copy may just have been replaced by a sound one.
            op.needs(Pace::Disk)?;
            return Ok(self.cache.local_copy(digest, false)?);
        }
        op.needs(Pace::Remote)?;
        let _hold = self.hold(op, digest)?;
        Ok(self.cache.obtain_copy(digest, Some(size), false)?)
    }

    /// A copy of something that has to exist. A miss would be a wrong answer here: a compiler would
    /// go on to the next directory of its search path.
    pub(super) fn required_copy(&self, op: &Op, blob: Blob) -> Answer<StoredFile> {
        let copy = self.sound_copy(op, blob, self.cache.has_remote())?;
        copy.filter(|copy| copy.blob() == blob).ok_or_else(|| {
            err!(
                Io,
                "{} is in use, but is damaged, gone or not {} bytes long; publish it again",
                blob.digest,
                blob.size
            )
            .into()
        })
    }

    /// Joins the inode's other handles, and says whether its cached pages are from this copy.
    fn share(
        &self,
        op: &Op,
        ino: u64,
        node: &ObjectNode,
        copy_id: Option<FileId>,
        copy: Option<(StoredFile, Share)>,
        _hold: Hold,
    ) -> Answer<(Arc<OpenObject>, Caching)> {
        let mut serving = node.serving.lock();
        let object = match serving.open.upgrade() {
            Some(object) if object.copy_id == copy_id => object,
            // The open copy was replaced, so it was damaged, and this inode is tied to it.
            Some(_) => {
                self.inodes.retire(ino);
                return Err(self.stale(op, Errno::NOENT));
            }
            None => Arc::new(OpenObject {
                blob: node.blob,
                copy_id,
                copy,
                backing: OnceLock::new(),
                _hold,
            }),
        };
        serving.open = Arc::downgrade(&object);
        let is_same_copy = std::mem::replace(&mut serving.cached, copy_id) == copy_id;
        Ok((object, if is_same_copy { Caching::Keep } else { Caching::Drop }))
    }

    pub fn read(&self, op: &Op, ino: u64, handle: u64, offset: u64, len: usize) -> Answer<Vec<u8>> {
        if self.options.tree.is_some() {
            // A tree's own mount is sent no opens.
            let Node::Object(node) = &*self.inodes.get(ino)? else {
                return Err(Errno::ISDIR.into());
            };
            let bytes = self.read_blob(op, node.blob, offset, len)?;
            if offset == 0 {
                // Its use is recorded with the whole tree's.
                self.cache.count_hit(node.blob.size);
            }
            return Ok(bytes);
        }
        match &*self.handles.get(handle)? {
            Handle::Object { object, .. } => match &object.copy {
                Some((copy, _)) => Ok(copy.read(offset, len)?),
                None => self.read_blob(op, object.blob, offset, len),
            },
            Handle::Draft { draft, .. } => self.read_draft(op, draft, offset, len),
            Handle::Directory(_) => Err(Errno::ISDIR.into()),
        }
    }

    /// Reads from an object that is held.
    pub(super) fn read_blob(
        &self,
        op: &Op,
        blob: Blob,
        offset: u64,
        len: usize,
    ) -> Answer<Vec<u8>> {
        if offset >= blob.size {
            return Ok(Vec::new());
        }
        Ok(self.required_copy(op, blob)?.read(offset, len)?)
    }
}

/// Whether `thread` is a tool that looks for its target, and then creates it with `O_EXCL`. Its miss
/// is repeated until then, or it would fail when another job publishes in between. Any other
/// program may be polling, and must see the object at once.
fn is_copier(thread: u32) -> bool {
    std::fs::read(format!("/proc/{thread}/comm"))
        .is_ok_and(|name| matches!(&name[..], b"cp\n" | b"install\n" | b"mv\n"))
}
