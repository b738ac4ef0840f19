//! Looking up and opening objects, wherever in the mount they appear.

use std::sync::Arc;

use derive_new::new;
use rustix::io::Errno;

use super::handles::{Caching, Handle, OpenObject, Opened};
use super::kernel::{Backing, Backings};
use super::last_answers::Told;
use super::layout::MountDir;
use super::node::{ObjectNode, View};
use super::{Answer, Found, Inodes, LastAnswers, Op, Quotas, TreeDirs};
use crate::cache::{Catalog, Reader, ReaderRecord, Readers, Resolver, Rigour};
use crate::digest::{Blob, Digest};

#[derive(new)]
pub(super) struct ObjectFiles {
    readers: Arc<Readers>,
    catalog: Arc<Catalog>,
    resolver: Arc<Resolver>,
    backings: Arc<Backings>,
    inodes: Arc<Inodes>,
    last_answers: Arc<LastAnswers>,
    quotas: Arc<Quotas>,
    tree_dirs: Arc<TreeDirs>,
}

impl ObjectFiles {
    pub fn lookup(&self, op: &Op, dir: MountDir, digest: Digest) -> Answer<Found> {
        let (told, may_create) =
            (self.last_answers.get(op.thread, digest), dir == MountDir::ByDigest);
        if may_create && matches!(told, Some(Told::Missed { by_copier: true, .. })) {
            return Err(Errno::NOENT.into());
        }
        let budget = if dir.is_writable() { op.budget.briefly() } else { op.budget };
        match self.catalog.find(budget, digest)? {
            Some(blob) => Ok(Found::object(dir, blob)),
            None => Err(self.last_answers.miss(&self.catalog, op, digest, may_create)),
        }
    }

    pub fn open(&self, op: &Op, ino: u64, node: &ObjectNode) -> Answer<Opened> {
        let Blob { digest, size } = node.blob;
        let open = |budget| self.readers.open(budget, digest, Some(size), Rigour::AsSet);
        let (reader, tree) = match node.view {
            View::Named(_) => (open(op.budget)?, None),
            View::Content(..) => (open(op.budget.locally())?, None),
            View::Member { root, .. } => {
                let tree = self.tree_dirs.enter(op, root, true)?;
                let member = self.readers.open_member(op.budget, &tree.hold, node.blob);
                (Some(member.inspect_err(|error| self.tree_dirs.doubt(root, error))?), Some(tree))
            }
        };
        let reader = reader.ok_or_else(|| self.last_answers.gone(op, digest))?;
        let Some((object, caching)) = self.share(node, reader) else {
            self.inodes.retire(ino);
            return Err(self.last_answers.stale(op, Errno::NOENT));
        };
        self.use_name(node);
        Ok(Opened::new(op, Handle::object(object, tree, op.thread), caching))
    }

    /// What one of the inode's handles had open under the worker before.
    pub fn resume(
        &self,
        node: &ObjectNode,
        reader: ReaderRecord,
        backing: Option<Backing>,
    ) -> Arc<OpenObject> {
        let mut serving = node.serving.lock();
        let object = serving.open.upgrade().unwrap_or_else(|| {
            Arc::new(OpenObject { backing, _descriptor: None, reader: self.readers.resume(reader) })
        });
        (serving.open, serving.cached) = (Arc::downgrade(&object), object.reader.copy);
        object
    }

    /// Joins the inode's other handles, and says whether its cached pages are from this copy. `None` if
    /// the inode cannot serve it: its size or its open copy came from damage, or from a wrong remote.
    fn share(&self, node: &ObjectNode, mut reader: Reader) -> Option<(Arc<OpenObject>, Caching)> {
        let (mut serving, copy) = (node.serving.lock(), reader.copy);
        let object = match serving.open.upgrade() {
            _ if reader.blob != node.blob => return None,
            Some(object) => Some(object).filter(|object| object.reader.copy == copy)?,
            None => {
                let _descriptor = reader.is_mappable().then(|| self.quotas.descriptor()).flatten();
                if _descriptor.is_none() {
                    reader.park();
                }
                let backing = reader.file().and_then(|file| self.backings.open(file));
                Arc::new(OpenObject { backing, _descriptor, reader })
            }
        };
        serving.open = Arc::downgrade(&object);
        let is_same_copy = std::mem::replace(&mut serving.cached, copy) == copy;
        Some((object, if is_same_copy { Caching::Keep } else { Caching::Drop }))
    }

    pub fn read_mounted(
        &self,
        op: &Op,
        node: &ObjectNode,
        offset: u64,
        len: usize,
    ) -> Answer<Vec<u8>> {
        let tree = self.tree_dirs.mounted().ok_or(Errno::BADF)?;
        Ok(self.readers.read_member(op.budget, tree, node.blob, offset, len)?)
    }

    /// Setting an object's times changes nothing, but counts as a use.
    pub fn touch(&self, op: &Op, node: &ObjectNode) -> Answer<()> {
        // Bazel sets a blob's time to learn whether it exists, and fails the build if it then cannot
        // read it. So damage has to show here.
        if let View::Named(MountDir::CasShard(_)) = node.view
            && !self.readers.is_sound(op.budget.briefly(), node.blob.digest)?
        {
            return Err(Errno::NOENT.into());
        }
        self.catalog.record_use(node.blob.digest);
        self.use_name(node);
        Ok(())
    }

    fn use_name(&self, node: &ObjectNode) {
        if let View::Content(namespace, hash) = node.view {
            namespace.key(hash.to_string()).inspect(|key| self.resolver.record_use(key));
        }
    }
}
