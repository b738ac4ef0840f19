//! Names in the mount: `refs/` and `pins/` as symlinks, and Bazel's action entries as files.
//!
//! The kernel caches none of them, since an open must never follow a name that has changed.

use std::ffi::OsStr;
use std::path::Path;
use std::time::Duration;

use rustix::io::Errno;

use super::inodes::Found;
use super::layout::Meaning;
use super::node::{Node, View};
use super::{Answer, Fs, Op, Pace};
use crate::cache::{Asker, Condition, NameWrite};
use crate::digest::Blob;
use crate::id::Id;
use crate::namespace::NameKey;
use crate::store::Record;

impl Fs {
    fn pace_of(&self, key: &NameKey) -> Pace {
        if key.namespace.protects { Pace::Now } else { self.slowest_pace() }
    }

    /// With `is_listing`, only what is on this host counts.
    pub(super) fn lookup_name(&self, op: &Op, key: &NameKey, is_listing: bool) -> Answer<Found> {
        if is_listing {
            op.needs(Pace::Disk)?;
            let record = self.cache.resolve_listed(key).ok_or(Errno::NOENT)?;
            return self.found_name(key, &record).map_err(|_| Errno::NOENT.into());
        }
        let asker = if key.namespace.content.is_some() { Asker::Publisher } else { Asker::Reader };
        let record = match self.cache.resolve_quickly(key)? {
            Some(record) => Some(record),
            None => {
                op.needs(self.pace_of(key))?;
                self.cache.resolve(key, asker)?
            }
        };
        match record {
            Some(record) => self.found_name(key, &record),
            None if key.namespace.content.is_some() => Err(self.miss(op, key.hash(), false)),
            None => Err(Errno::NOENT.into()),
        }
    }

    fn found_name(&self, key: &NameKey, record: &Record) -> Answer<Found> {
        let (mut size, digest) = (0, record.target.digest());
        let node = match record.target {
            _ if key.namespace.content.is_some() => {
                size = self.cache.size_at_a_glance(digest)?.ok_or(Errno::NOENT)?;
                Node::object(Blob { digest, size }, View::Content(key.namespace, key.hash()))
            }
            Id::Object(_) => Node::symlink(format!("../by-digest/{digest}"), record.owner, digest),
            Id::Tree(_) => Node::symlink(format!("../trees/{digest}"), record.owner, digest),
        };
        Ok(self.inodes.found((key, record.target, record.owner, size), node, Duration::ZERO))
    }

    pub fn symlink(&self, op: &Op, parent: u64, name: &OsStr, target: &Path) -> Answer<Found> {
        let dir = self.writable_dir(parent)?;
        let Meaning::Link(key) = dir.meaning(name) else { return Err(Errno::PERM.into()) };
        let target: Id =
            target.to_str().and_then(|target| target.parse().ok()).ok_or(Errno::INVAL)?;
        op.needs(self.slowest_pace())?;
        let write = NameWrite { key, target, ttl: None, condition: Condition::Absent };
        self.cache.write_name(&write, self.cache.caller(op.uid), &())?;
        self.found_name(
            &write.key,
            &Record { target, owner: Some(op.uid), expires: None, synced: None },
        )
    }

    /// `ln -sfn` makes a link under a temporary name, and renames that over the old one.
    pub(super) fn rename_name(
        &self,
        op: &Op,
        from: &NameKey,
        to: NameKey,
        condition: Condition,
    ) -> Answer<()> {
        op.needs(self.slowest_pace())?;
        Ok(self.cache.move_name(from, to, condition, self.cache.caller(op.uid))?)
    }
}
