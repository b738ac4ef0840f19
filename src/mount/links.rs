//! Names in the mount: `refs/` and `pins/` as symlinks, and those with content as files.
//!
//! The kernel caches none of them, since an open must never follow a name that has changed.

use std::time::Duration;

use rustix::io::Errno;

use super::inodes::Subject;
use super::node::{Node, View};
use super::{Answer, Found, Fs, Op};
use crate::cache::{Caller, Condition, JobContext, NameWrite};
use crate::digest::Digest;
use crate::id::Id;
use crate::names::NameKey;
use crate::names::NameKind;
use crate::policy::Policy;
use crate::store::{Record, Traffic};
use crate::tree::Time;

impl Fs {
    pub(super) fn lookup_name(&self, op: &Op, key: &NameKey) -> Answer<Found> {
        if key.kind != NameKind::Action {
            return self
                .found_name(key, &self.cache.get_name(op.policy, key)?.ok_or(Errno::NOENT)?);
        }
        let briefly = op.policy.briefly();
        match self.cache.get_action(
            (briefly, briefly),
            &key.seen_from(&self.options.scope),
            None,
        )? {
            Some((key, record)) => self.found_name(&key, &record),
            None => {
                self.count_action(op, key.hash, Traffic::Miss);
                Err(self.last_answers.miss(&self.cache, op, key.hash, false))
            }
        }
    }

    pub(super) fn count_action(&self, op: &Op, hash: Digest, traffic: Traffic) {
        let job = JobContext { scope: self.options.scope.clone(), ..JobContext::default() };
        self.cache.count_action(hash, traffic, job.actor(self.caller(op)));
    }

    /// As a listing shows it: only what is on this host counts.
    pub(super) fn listed_name(&self, caller: Caller, key: &NameKey) -> Option<Found> {
        self.found_name(key, &self.cache.listed_for(caller, key)?).ok()
    }

    /// An action's result is written and removed in the mount's own scope.
    pub(super) fn in_own_scope(&self, key: NameKey) -> NameKey {
        if key.kind == NameKind::Action { key.within(&self.options.scope) } else { key }
    }

    fn found_name(&self, key: &NameKey, &Record { target, owner, .. }: &Record) -> Answer<Found> {
        let (mut size, digest) = (0, target.digest());
        let node = if key.kind == NameKind::Action {
            let blob = self.cache.find(Policy::LOCAL, digest)?.ok_or(Errno::NOENT)?;
            size = blob.size;
            Node::object(blob, View::Action(key.hash))
        } else {
            let directory = if let Id::Tree(_) = target { "trees" } else { "by-digest" };
            Node::symlink(
                format!("../{directory}/{digest}"),
                owner,
                Time::drawn_from(digest).into(),
            )
        };
        Ok(Found::new(
            Subject::Name { kind: key.kind, hash: key.hash, target, owner, size },
            node,
            Duration::ZERO,
        ))
    }

    pub(super) fn create_name(&self, op: &Op, key: NameKey, target: Id) -> Answer<Found> {
        let write = NameWrite { condition: Condition::Absent, ..NameWrite::new(key, target) };
        self.cache.set_name(op.policy, &write, self.caller(op), &())?;
        self.found_name(
            &write.key,
            &Record { owner: Some(self.caller(op).uid), ..Record::new(&write.key, target) },
        )
    }
}
