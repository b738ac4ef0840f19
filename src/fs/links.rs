//! Names in the mount: `refs/` and `pins/` as symlinks, and those with content as files.
//!
//! The kernel caches none of them, since an open must never follow a name that has changed.

use std::sync::Arc;
use std::time::Duration;

use derive_new::new;
use rustix::io::Errno;

use super::inodes::Subject;
use super::node::{Node, View};
use super::{Answer, Found, LastAnswers, Op};
use crate::cache::{Catalog, Condition, NameEditor, NameWrite, Record, Resolver, Time};
use crate::id::Id;
use crate::namespace::NameKey;
use crate::wait::{Budget, Wait};

#[derive(new)]
pub(super) struct Links {
    resolver: Arc<Resolver>,
    name_editor: Arc<NameEditor>,
    catalog: Arc<Catalog>,
    last_answers: Arc<LastAnswers>,
}

impl Links {
    pub fn lookup(&self, op: &Op, key: &NameKey) -> Answer<Found> {
        let has_content = key.namespace.content().is_some();
        let budget = if has_content { op.budget.briefly() } else { op.budget };
        match self.resolver.resolve_whole(budget, budget, key)? {
            Some(record) => self.found(budget, key, &record),
            None if has_content => {
                Err(self.last_answers.miss(&self.catalog, op, key.hash(), false))
            }
            None => Err(Errno::NOENT.into()),
        }
    }

    /// As a listing shows it: only what is on this host counts.
    pub fn listed(&self, wait: Wait, key: &NameKey) -> Option<Found> {
        self.found(*wait, key, &self.resolver.resolve_listed(wait, key)?).ok()
    }

    fn found(&self, budget: Budget, key: &NameKey, record: &Record) -> Answer<Found> {
        let (mut size, digest) = (0, record.target.digest());
        let node = match record.target {
            _ if key.namespace.content().is_some() => {
                let blob = self.catalog.find(budget.locally(), digest)?.ok_or(Errno::NOENT)?;
                size = blob.size;
                Node::object(blob, View::Content(key.namespace, key.hash()))
            }
            target => {
                let directory = if let Id::Tree(_) = target { "trees" } else { "by-digest" };
                Node::symlink(
                    format!("../{directory}/{digest}"),
                    record.owner,
                    Time::drawn_from(digest).into(),
                )
            }
        };
        let (namespace, &Record { target, owner, .. }) = (key.namespace, record);
        let subject = Subject::Name { namespace, hash: key.hash(), target, owner, size };
        Ok(Found::new(subject, node, Duration::ZERO))
    }

    pub fn create(&self, op: &Op, key: NameKey, target: Id) -> Answer<Found> {
        let write = NameWrite { key, target, ttl: None, condition: Condition::Absent };
        self.name_editor.write(op.budget, &write, op.caller, &())?;
        let record =
            Record { target, owner: Some(op.caller.uid), expires: None, synced: None, label: None };
        self.found(op.budget, &write.key, &record)
    }

    pub fn remove(&self, op: &Op, key: &NameKey) -> Answer<()> {
        Ok(self.name_editor.remove(op.budget, key, op.caller)?)
    }

    /// `ln -sfn` makes a link under a temporary name, and renames that over the old one.
    pub fn rename(&self, op: &Op, from: &NameKey, to: NameKey, condition: Condition) -> Answer<()> {
        Ok(self.name_editor.rename(op.budget, from, to, condition, op.caller)?)
    }
}
