//! Attributes, extended attributes, symlink targets and `statfs`.

use std::ffi::OsStr;

use rustix::io::Errno;

use super::attr::{Attr, AttrChange};
use super::node::{Node, View};
use super::{Answer, Fs, Op};

/// The numbers behind `df`, in bytes and objects.
pub(crate) struct Capacity {
    pub total: u64,
    pub used: u64,
    pub available: u64,
    pub objects: u64,
}

impl Fs {
    pub fn getattr(&self, ino: u64) -> Answer<Attr> {
        Ok(self.inodes.attr(ino, &*self.inodes.get(ino)?))
    }

    /// Many tools set modes and times after they have closed a file, and fail if that is refused.
    /// So on an object it succeeds, and changes nothing.
    pub fn setattr(&self, op: &Op, ino: u64, change: AttrChange) -> Answer<Attr> {
        let node = self.inodes.get(ino)?;
        match &*node {
            Node::Object(object) if change.size.is_some_and(|size| size != object.blob.size) => {
                return Err(Errno::PERM.into());
            }
            Node::Object(object) if change.sets_times => self.touch_object(op, object)?,
            Node::StagedInode(staged) => {
                change.size.map_or(Ok(()), |size| self.truncate(staged, size))?;
                staged.touch(|state| {
                    state.mode = change.mode.map_or(state.mode, |mode| (mode & 0o777) as u16);
                    state.modified = change.modified.unwrap_or(state.modified);
                });
                staged.save(|_| {});
                // `touch` opens for writing, so it gets a staged inode.
                staged
                    .expected()
                    .filter(|_| change.sets_times)
                    .inspect(|&digest| self.cache.store.record_use(digest));
            }
            _ => {}
        }
        Ok(self.inodes.attr(ino, &node))
    }

    /// Answers `access(2)` as an open would turn out. The kernel checks no permissions itself, since
    /// mode 0444 would keep a second user from publishing an object that exists.
    pub fn access(&self, ino: u64, wants_write: bool, wants_execute: bool) -> Answer<()> {
        let node = self.inodes.get(ino)?;
        let is_writable = match &*node {
            Node::MountDir(dir) => dir.is_writable(),
            Node::Object(object) => {
                matches!(object.view, View::Named(dir) if dir.is_writable())
            }
            Node::StagedInode(_) | Node::Symlink { .. } => true,
            Node::TreeDir(_) => false,
        };
        if wants_write && !is_writable
            || wants_execute && self.inodes.attr(ino, &node).mode & 0o111 == 0
        {
            return Err(Errno::ACCESS.into());
        }
        Ok(())
    }

    pub fn readlink(&self, ino: u64) -> Answer<Box<str>> {
        match &*self.inodes.get(ino)? {
            Node::Symlink { target, .. } => Ok(target.clone()),
            _ => Err(Errno::INVAL.into()),
        }
    }

    /// The digest, as text or as raw bytes. Neither is listed, so that `cp -a` does not carry them
    /// onto a copy that may then change.
    pub fn getxattr(&self, ino: u64, name: &OsStr) -> Answer<Vec<u8>> {
        let is_text = name == "user.checksum.sha256";
        if !is_text && name != "user.digestfs.sha256" {
            return Err(Errno::NODATA.into());
        }
        let digest = match &*self.inodes.get(ino)? {
            Node::Object(object) => object.blob.digest,
            Node::StagedInode(staged) => staged.digest()?,
            _ => return Err(Errno::NODATA.into()),
        };
        Ok(if is_text { digest.to_string().into_bytes() } else { digest.as_bytes().to_vec() })
    }

    pub fn capacity(&self) -> Answer<Capacity> {
        let (space, objects) = (self.cache.store.space()?, self.cache.store.object_count());
        Ok(Capacity {
            total: space.max_size.unwrap_or(space.capacity()).max(space.usage),
            used: space.usage,
            available: space.capacity().saturating_sub(space.usage),
            objects,
        })
    }
}
