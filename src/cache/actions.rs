//! The results of actions, and the blobs that builds ask about by the thousand.

use std::collections::{BTreeSet, HashSet};
use std::time::Duration;

use super::saves::read_whole;
use super::{Cache, Invocation, Size};
use crate::digest::{Blob, Digest};
use crate::error::{ErrorKind, Result, err};
use crate::names::action_result::{self, MAX_RESULT};
use crate::names::{NameKey, Space};
use crate::policy::{Asks, Policy};
use crate::store::{
    Actor, Domain, KeyUse, LockKey, MAPPABLE_SIZE, Record, RemoteItem, Traffic, Verify,
};
use crate::tree::{MAX_DEPTH, MAX_ENTRIES};
use crate::{parallel, wait};

/// So many digests are worth a thread of their own.
const PER_THREAD: usize = 256;

/// What lies at and below a `Directory` message, canonical or not.
#[derive(Default)]
pub(crate) struct Walk {
    /// Those that can be had, each once, from the root down.
    pub directories: Vec<Blob>,
    pub(super) files: BTreeSet<Digest>,
    has_gap: bool,
}

fn threads_for(count: usize) -> usize {
    if count > PER_THREAD { parallel::cores() } else { 1 }
}

fn too_deep() -> crate::Error {
    err!(NotATree, "the tree is past its limits of 256 levels and 10 million entries")
}

impl Cache {
    /// The first of `names` whose result names only blobs that are valid here or on the remote. Each is then renewed:
    /// Bazel takes a hit without its outputs, and fails the build if one is gone when it needs it. `loading` is the policy
    /// for the name itself.
    pub(crate) fn get_action(
        &self,
        (policy, loading): (Policy, Policy),
        names: &[NameKey],
        invocation: Option<&Invocation>,
    ) -> Result<Option<(NameKey, Record)>> {
        self.find_nearest((policy, loading), names, |policy, record| {
            let Some(outputs) = self.outputs_of(policy, record.target.digest())? else {
                return Ok(None);
            };
            let sizes = self.renew(policy, &Vec::from_iter(outputs), invocation, true)?;
            Ok(sizes.iter().all(Option::is_some).then_some(record))
        })
    }

    /// For an action in `bazel/`. Storing a result looks its name up again, which is no second miss.
    pub(crate) fn count_action(&self, hash: Digest, traffic: Traffic, actor: Actor) {
        let was_missed = self.upstream.missed.forget(hash);
        if traffic == Traffic::Miss {
            self.upstream.missed.put(hash, (), 1);
        }
        if traffic != Traffic::Miss || !was_missed {
            self.store.log_traffic(traffic, KeyUse::new(Space::ACTIONS, hash, actor));
        }
    }

    /// The blobs that a result names, those in its trees too. `None` if it or one of those trees cannot be had.
    pub(super) fn outputs_of(
        &self,
        policy: Policy,
        result: Digest,
    ) -> Result<Option<BTreeSet<Digest>>> {
        let Some(mut outputs) = self.parse(Policy::LOCAL, result, action_result::outputs)? else {
            return Ok(None);
        };
        for tree in outputs.trees {
            let Some(mut files) = self.parse(policy, tree, action_result::files_of_inline_tree)?
            else {
                return Ok(None);
            };
            outputs.files.append(&mut files);
            outputs.files.insert(tree);
        }
        for root in outputs.roots {
            let Walk { directories, files, has_gap: false } =
                self.walk_directories(policy, root)?
            else {
                return Ok(None);
            };
            outputs.files.extend(directories.iter().map(|it| it.digest).chain(files));
        }
        Ok(Some(outputs.files))
    }

    pub(crate) fn walk_directories(&self, policy: Policy, root: Digest) -> Result<Walk> {
        let (_blocking, mut walk) = (self.wait_for_remote_or_disk(policy)?, Walk::default());
        let (mut level, mut seen) = (vec![root], HashSet::from([root]));
        let threads = if self.has_remote() { self.transfers() } else { 1 };
        for _ in 0..=MAX_DEPTH {
            let read = |digest| {
                self.parse(policy, digest, |it| {
                    (Blob { digest, size: it.len() as u64 }, action_result::entries(it))
                })
            };
            for found in parallel::map(threads, std::mem::take(&mut level), read)? {
                walk.has_gap |= found.is_none();
                let Some((blob, (mut files, below))) = found else { continue };
                walk.directories.push(blob);
                walk.files.append(&mut files);
                level.extend(below.into_iter().filter(|&it| seen.insert(it)));
            }
            if (seen.len() + walk.files.len()) as u64 > MAX_ENTRIES {
                break;
            }
            if level.is_empty() {
                return Ok(walk);
            }
        }
        Err(too_deep())
    }

    fn parse<T>(
        &self,
        policy: Policy,
        digest: Digest,
        parse: impl FnOnce(&[u8]) -> T,
    ) -> Result<Option<T>> {
        let Some(Blob { size, .. }) =
            self.find(policy, digest)?.filter(|blob| blob.size <= MAX_RESULT)
        else {
            return Ok(None);
        };
        if size == 0 {
            return Ok(Some(parse(&[])));
        }
        let _blocking = (size >= MAPPABLE_SIZE).then(wait::disk).transpose()?;
        let read = || {
            let copy = self.valid_copy(policy, digest, Size::AtMost(MAX_RESULT), Verify::AsSet)?;
            copy.as_ref().map(read_whole).transpose()
        };
        // Damage since its check would name other outputs, and so never come to light.
        let found = match read()?.map(|it| self.store.confirm(digest, &it.0).then_some(it)) {
            Some(None) => read()?,
            found => found.flatten(),
        };
        Ok(found.map(|(bytes, _memory)| parse(&bytes)))
    }

    /// The size of each that is here or on the remote. Those count as used, and are held for the invocation. With `verifies`,
    /// a copy that is damaged counts as absent.
    pub(crate) fn renew(
        &self,
        policy: Policy,
        digests: &[Digest],
        invocation: Option<&Invocation>,
        verifies: bool,
    ) -> Result<Vec<Option<u64>>> {
        let _blocking =
            (invocation.is_some() || digests.len() > PER_THREAD).then(wait::disk).transpose()?;
        let is_held = self.hold_for(invocation, digests.iter().copied());
        let mut distinct = digests.to_vec();
        distinct.sort_unstable();
        distinct.dedup();
        let threads = threads_for(distinct.len());
        let shards = || distinct.chunk_by(|one, other| one.shard() == other.shard());
        // Without holds, it is the use that removers must have seen, so that comes first.
        let mut use_lasts = Duration::ZERO;
        if !is_held {
            parallel::for_each(threads, shards(), |shard| {
                self.store.use_in_shard(shard, use_lasts).map(drop)
            })?;
            use_lasts = Duration::MAX;
        }
        self.await_removals(distinct.iter().copied())?;
        let look = |shard: &[Digest]| {
            let size = |(&digest, copy): (&Digest, Option<crate::store::Meta>)| match copy
                .filter(|it| it.size > 0)
            {
                Some(meta) if verifies && !self.store.is_trusted(digest, &meta, Verify::AsSet) => {
                    Ok(self.store.open_valid(digest, Verify::AsSet)?.map(|copy| copy.meta.size))
                }
                copy => Ok(copy.map(|meta| meta.size).or((digest == Digest::EMPTY).then_some(0))),
            };
            shard
                .iter()
                .zip(self.store.use_in_shard(shard, use_lasts)?)
                .map(size)
                .collect::<Result<Vec<_>>>()
        };
        let mut sizes = parallel::map(threads, shards(), look)?.concat();
        let is_due = |(digest, size): &(&Digest, &mut Option<u64>)| {
            size.is_none()
                && self.would_ask(policy, RemoteItem::Object(**digest))
                && !self.store.is_copy_bad(**digest)
        };
        let absent = Vec::from_iter(distinct.iter().zip(&mut sizes).filter(is_due));
        let _blocking = (!absent.is_empty()).then(|| wait::remote(policy)).transpose()?;
        parallel::for_each(self.transfers(), absent, |(&digest, size)| {
            self.find(policy, digest).map(|found| *size = found.map(|it| it.size))
        })?;
        Ok(digests.iter().map(|digest| sizes[distinct.binary_search(digest).ok()?]).collect())
    }

    /// A remover that has not seen a new use or protection of these still has its lock. Any later one sees it.
    pub(crate) fn await_removals(&self, mut digests: impl Iterator<Item = Digest>) -> Result<()> {
        let locked = self.store.locks.locked_keys(Domain::Object)?;
        digests.try_for_each(|digest| match locked.contains(&LockKey::of(Domain::Object, digest)) {
            true => self.store.locks.hold_object(digest).map(drop),
            false => Ok(()),
        })
    }

    /// The checked bytes of each that can be had at that size. It counts the hits and misses.
    pub(crate) fn read_many(&self, policy: Policy, blobs: &[Blob]) -> Result<Vec<Option<Vec<u8>>>> {
        let local = |&blob: &Blob| {
            let bytes = self
                .store
                .read_valid(blob, Verify::Always)?
                .filter(|it| self.store.confirm(blob.digest, it));
            Ok(bytes.inspect(|_| {
                self.store.record_use(blob.digest);
                self.count_hit(blob);
            }))
        };
        let chunks = parallel::map(threads_for(blobs.len()), blobs.chunks(64), |chunk| {
            chunk.iter().map(local).collect::<Result<Vec<_>>>()
        })?;
        let mut found = Vec::from_iter(chunks.into_iter().flatten());
        let threads =
            if self.has_remote() && policy.asks != Asks::Never { self.transfers() } else { 1 };
        parallel::for_each(
            threads,
            blobs.iter().zip(&mut found).filter(|(_, bytes)| bytes.is_none()),
            |(&blob, bytes)| {
                let read = || {
                    let reader = (self.find(policy, blob.digest)? == Some(blob)).then(|| {
                        self.open_object(
                            policy,
                            blob.digest,
                            Size::AtMost(blob.size),
                            Verify::AsSet,
                        )
                    });
                    reader
                        .transpose()?
                        .flatten()
                        .filter(|it| it.blob == blob)
                        .map(|it| it.read_all())
                        .transpose()
                };
                *bytes = read()
                    .inspect_err(|error| log::warn!("a read counts as a miss: {error}"))
                    .unwrap_or_default();
                bytes.is_none().then(|| self.count_miss());
                Ok(())
            },
        )?;
        Ok(found)
    }

    /// Refuses a result that would pass for a ref, or whose trees, as far as they are here, are too deep.
    pub(super) fn check_result(&self, result: Digest) -> Result<()> {
        let check = |bytes: &[u8]| {
            action_result::check_is_no_ref(bytes, ErrorKind::Denied)
                .map(|()| action_result::outputs(bytes))
        };
        let outputs = self.parse(Policy::LOCAL, result, check)?.transpose()?.unwrap_or_default();
        for tree in outputs.trees {
            if self.parse(Policy::LOCAL, tree, |it| action_result::is_deeper(it, MAX_DEPTH))?
                == Some(true)
            {
                return Err(too_deep());
            }
        }
        outputs
            .roots
            .into_iter()
            .try_for_each(|root| self.walk_directories(Policy::LOCAL, root).map(drop))
    }
}
