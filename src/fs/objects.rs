//! Looking up, opening and reading objects, wherever in the mount they appear.

use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};

use rustix::io::Errno;

use super::draft::{Content, Draft};
use super::handles::{Caching, Handle, OpenObject, Opened};
use super::inodes::Found;
use super::node::{Node, ObjectNode, View};
use super::notes::Note;
use super::place::Place;
use super::{Answer, Fail, Fs, Op, Pace};
use crate::cache::Asker;
use crate::digest::{Blob, Digest};
use crate::error::err;
use crate::store::{Copy, CopyId, Domain, Hold, LockKey, MAPPABLE_SIZE, NameKey, Subject};

/// How long `stat` may trail a removal, with room to spare within the second that is promised.
pub(super) const NAME_TTL: Duration = Duration::from_millis(900);

impl Fs {
    /// The size is part of the identity: the kernel trusts it, and would cut reads short by it.
    pub(super) fn found_object(&self, place: Place, blob: Blob) -> Found {
        self.inodes.found((place, blob), Node::object(blob, View::Named(place)), NAME_TTL)
    }

    pub(super) fn lookup_object(&self, op: &Op, place: Place, digest: Digest) -> Answer<Found> {
        let note = self.notes.get(op.thread, digest);
        if let Some(Note::Writing(draft)) = &note
            && draft.uid == op.uid
            && draft.name == Some((place, digest))
        {
            return Ok(self.found_draft(draft.clone()));
        }
        let asker = if place == Place::Exec { Asker::Reader } else { Asker::Publisher };
        let mut size = self.cache.store().size_of(digest)?;
        if size.is_none() && self.cache.would_ask(Subject::Object(digest), asker) {
            op.needs(Pace::Remote)?;
            size = self.cache.size(digest, asker)?;
        }
        // The kernel would read nothing of an empty file, so nothing would expose that claim.
        match size.filter(|&size| size > 0 || digest == Digest::EMPTY) {
            Some(size) => {
                Ok(self.found_object(place, Blob { digest, size: size.min(i64::MAX as u64) }))
            }
            None => Err(self.miss(op, digest)),
        }
    }

    /// Counts one miss, however often a tool asks before it gives up.
    pub(super) fn miss(&self, op: &Op, digest: Digest) -> Fail {
        let note = self.notes.get(op.thread, digest);
        if !matches!(note, Some(Note::Missed { .. })) {
            self.cache.count_miss();
            let after_stale = matches!(note, Some(Note::Stale));
            self.notes.put(op.thread, digest, Note::Missed { after_stale });
        }
        Errno::NOENT.into()
    }

    pub fn open(&self, op: &Op, ino: u64, flags: i32) -> Answer<Opened> {
        match &*self.inodes.get_to_open(ino)? {
            Node::Draft(draft) => self.open_draft(op, draft, flags),
            Node::Object(node) if flags & libc::O_ACCMODE != libc::O_RDONLY => {
                Err(self.divert_writer(op, node))
            }
            Node::Object(node) => self.open_object(op, ino, node),
            _ => Err(Errno::ISDIR.into()),
        }
    }

    /// A writer must not share an inode with readers: truncation, readahead and mappings would all
    /// reach them. `ESTALE` makes the kernel look the name up again, and that finds a draft.
    fn divert_writer(&self, op: &Op, node: &ObjectNode) -> Fail {
        let digest = node.blob.digest;
        let errno = match node.view {
            View::Named(Place::Exec) | View::Member { .. } => Errno::ROFS,
            View::Action(_) => Errno::PERM,
            // Without its id, the thread cannot be told from others when it comes back.
            View::Named(_) if op.thread == 0 => Errno::PERM,
            // It came back without a lookup, so by way of /proc.
            View::Named(_)
                if matches!(self.notes.get(op.thread, digest), Some(Note::Writing(_))) =>
            {
                self.notes.clear(op.thread);
                Errno::PERM
            }
            View::Named(place) => {
                let draft = Draft::new(op.uid, 0o644, Some((place, digest)), Content::Untouched);
                self.notes.put(op.thread, digest, Note::Writing(draft));
                Errno::STALE
            }
        };
        errno.into()
    }

    /// The answer to an open of what is gone. `ESTALE` makes the kernel drop its entry and try
    /// again, but a second one would reach the caller.
    pub(super) fn gone(&self, op: &Op, digest: Digest) -> Fail {
        if let Some(Note::Stale | Note::Missed { after_stale: true }) =
            self.notes.get(op.thread, digest).filter(|_| op.thread != 0)
        {
            self.notes.clear(op.thread);
            return Errno::NOENT.into();
        }
        self.notes.put(op.thread, digest, Note::Stale);
        Errno::STALE.into()
    }

    fn hold(&self, op: &Op, digest: Digest) -> Answer<Hold> {
        match self.cache.store().try_hold(LockKey::of(Domain::Object, digest))? {
            Some(hold) => Ok(hold),
            None => op.needs(Pace::Disk).and_then(|()| Ok(self.cache.store().hold(digest)?)),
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
            1..MAPPABLE_SIZE => self.cache.store().stat_object(digest)?,
            _ => None,
        };
        let (copy_id, copy) = match checked {
            _ if digest == Digest::EMPTY => (None, None),
            Some(meta) if meta.size == size && self.cache.is_trusted(digest, meta.copy) => {
                (Some(meta.copy), None)
            }
            _ => {
                let copy = self.copy_to_open(op, ino, node)?;
                (Some(copy.meta.copy), (size >= MAPPABLE_SIZE).then_some(copy))
            }
        };
        let (object, caching) = self.share(ino, node, copy_id, copy, hold)?;
        self.cache.store().record_use(digest);
        self.cache.count_hit(size);
        if let View::Action(key) = node.view {
            self.cache.store().record_name_use(&NameKey::Action(key));
        }
        Ok(Opened { handle: Handle::Object { object, since: Instant::now(), _tree }, caching })
    }

    fn copy_to_open(&self, op: &Op, ino: u64, node: &ObjectNode) -> Answer<Copy> {
        let digest = node.blob.digest;
        let may_fetch = match node.view {
            View::Member { root, .. } => {
                return self.required_copy(op, node.blob).inspect_err(|fail| {
                    if let Fail::Cache(_) = fail {
                        self.cache.doubt_tree(root);
                    }
                });
            }
            View::Named(_) => self.cache.would_ask(Subject::Object(digest), Asker::Reader),
            View::Action(_) => false,
        };
        match self.sound_copy(op, node.blob, may_fetch)? {
            Some(copy) if copy.blob() == node.blob => Ok(copy),
            // The size came from a damaged copy, or from a remote that had it wrong.
            Some(_) => {
                self.inodes.retire(ino);
                Err(Errno::STALE.into())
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
    ) -> Answer<Option<Copy>> {
        if let Some(copy) = self.cache.store().open_copy(digest)? {
            if copy.meta.size >= MAPPABLE_SIZE && !self.cache.is_trusted(digest, copy.meta.copy) {
                op.needs(Pace::Disk)?;
            }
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
    fn required_copy(&self, op: &Op, blob: Blob) -> Answer<Copy> {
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
        ino: u64,
        node: &ObjectNode,
        copy_id: Option<CopyId>,
        copy: Option<Copy>,
        _hold: Hold,
    ) -> Answer<(Arc<OpenObject>, Caching)> {
        let mut serving = node.serving.lock();
        let object = match serving.open.upgrade() {
            Some(object) if object.copy_id == copy_id => object,
            // The open copy was replaced, so it was damaged, and this inode is tied to it.
            Some(_) => {
                self.inodes.retire(ino);
                return Err(Errno::STALE.into());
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
                Some(copy) => Ok(copy.read(offset, len)?),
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
