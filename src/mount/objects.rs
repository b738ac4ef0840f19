//! Looking up and opening objects, wherever in the mount they appear.

use std::sync::Arc;

use rustix::io::Errno;

use super::handles::{Caching, Handle, OpenObject, Opened};
use super::kernel::Backing;
use super::last_answers::Told;
use super::layout::MountDir;
use super::node::{ObjectNode, View};
use super::{Answer, Found, Fs, Op};
use crate::cache::{Reader, ReaderRecord, Size};
use crate::digest::{Blob, Digest};
use crate::names::NameKind;
use crate::policy::Policy;
use crate::store::{Traffic, Verify};

impl Fs {
    pub(super) fn lookup_object(&self, op: &Op, dir: MountDir, digest: Digest) -> Answer<Found> {
        let (told, may_create) =
            (self.last_answers.get(op.thread, digest), dir == MountDir::ByDigest);
        if may_create && matches!(told, Some(Told::Missed { by_copier: true, .. })) {
            return Err(Errno::NOENT.into());
        }
        let policy = if dir.is_writable() { op.policy.briefly() } else { op.policy };
        match self.cache.find(policy, digest)? {
            Some(blob) => Ok(Found::object(dir, blob)),
            None => Err(self.last_answers.miss(&self.cache, op, digest, may_create)),
        }
    }

    pub(super) fn open_object(&self, op: &Op, ino: u64, node: &ObjectNode) -> Answer<Opened> {
        let Blob { digest, size } = node.blob;
        let open = |policy| self.cache.open_object(policy, digest, Size::Seen(size), Verify::AsSet);
        let (reader, tree) = match node.view {
            View::Named(_) => (open(op.policy)?, None),
            View::Action(_) => (open(Policy::LOCAL)?, None),
            View::Member { root, .. } => {
                let tree = self.enter_tree(op, root, true)?;
                let member = self.cache.open_member(&tree.hold, node.blob);
                (Some(member.inspect_err(|error| self.cache.doubt_tree(root, error))?), Some(tree))
            }
        };
        let reader = reader.ok_or_else(|| self.last_answers.gone(op, digest))?;
        let Some((object, caching)) = self.share_object(node, reader) else {
            self.inodes.retire(ino);
            return Err(self.last_answers.stale(op, Errno::NOENT));
        };
        self.use_name(node);
        if let View::Action(hash) = node.view {
            self.count_action(op, hash, Traffic::Hit(size));
        }
        Ok(Opened::new(op, Handle::object(object, tree, op.thread), caching))
    }

    /// What one of the inode's handles had open under the worker before.
    pub(super) fn resume_object(
        &self,
        node: &ObjectNode,
        reader: ReaderRecord,
        backing: Option<Backing>,
    ) -> Arc<OpenObject> {
        let mut serving = node.serving.lock();
        let object = serving.open.upgrade().unwrap_or_else(|| {
            Arc::new(OpenObject {
                backing,
                _descriptor: None,
                reader: self.cache.resume_reader(reader),
            })
        });
        (serving.open, serving.cached) = (Arc::downgrade(&object), object.reader.copy);
        object
    }

    /// Joins the inode's other handles, and says whether its cached pages are from this copy. `None` if
    /// the inode cannot serve it: its size or its open copy came from damage, or from a wrong remote.
    fn share_object(
        &self,
        node: &ObjectNode,
        mut reader: Reader,
    ) -> Option<(Arc<OpenObject>, Caching)> {
        let (mut serving, copy) = (node.serving.lock(), reader.copy);
        let object = match serving.open.upgrade() {
            _ if reader.blob != node.blob => return None,
            Some(object) => Some(object).filter(|object| object.reader.copy == copy)?,
            None => {
                let _descriptor = reader.is_mappable().then(|| self.quotas.descriptor()).flatten();
                if _descriptor.is_none() {
                    reader.park();
                }
                let backing = reader.file().and_then(|file| self.open_backing(file));
                Arc::new(OpenObject { backing, _descriptor, reader })
            }
        };
        serving.open = Arc::downgrade(&object);
        let is_same_copy = std::mem::replace(&mut serving.cached, copy) == copy;
        Some((object, if is_same_copy { Caching::Keep } else { Caching::Drop }))
    }

    /// Setting an object's times changes nothing, but counts as a use.
    pub(super) fn touch_object(&self, op: &Op, node: &ObjectNode) -> Answer<()> {
        // Bazel sets a blob's time to learn whether it exists, and fails the build if it then cannot
        // read it. So damage has to show here.
        if let View::Named(MountDir::CasShard(_)) = node.view
            && !self.cache.is_readable(op.policy.briefly(), node.blob.digest)?
        {
            return Err(Errno::NOENT.into());
        }
        self.cache.store.record_use(node.blob.digest);
        self.use_name(node);
        Ok(())
    }

    fn use_name(&self, node: &ObjectNode) {
        if let View::Action(hash) = node.view {
            self.cache.store.record_name_use(&NameKind::Action.at(hash), None);
        }
    }
}
