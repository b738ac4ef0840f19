//! What joins the upload queue beside new objects and names, and how much of the cache it may keep from eviction.

use std::collections::HashSet;
use std::time::{Duration, Instant};

use super::send::DELIVERY_LASTS;
use crate::cache::status::members_of;
use crate::cache::{Cache, Caller};
use crate::digest::{Blob, Digest};
use crate::error::{Result, err};
use crate::id::Id;
use crate::names::NameKind;
use crate::pack;
use crate::policy::Policy;
use crate::progress::Progress;
use crate::store::{Area, Origin, Upload};
use crate::tree::{self, FlatTree};
use crate::units::size;

/// So many entries go up between two looks at whether that was enough.
const STEP: usize = 256;

impl Cache {
    /// Fails if what is kept for upload takes half of the cache, and the remote does not take it.
    pub(in crate::cache) fn check_backlog(&self, origin: Origin) -> Result<()> {
        if origin == Origin::Tool
            || !self.store.queues(origin)
            || self.store.entries(Area::Uploads) == 0
        {
            return Ok(());
        }
        let space = self.store.space()?;
        let half = space.capacity() / 2;
        loop {
            match if space.usage < half {
                0
            } else {
                self.store.kept_for_upload(half, || self.count_kept())?
            } {
                kept if kept < half => return Ok(()),
                _ if self.release_backlog() => {}
                kept => {
                    return Err(err!(
                        Full,
                        "no space left: {} wait for upload, which is half of the cache; mend the remote and run \
                         `digestfs push`, or release them with `digestfs config upload false`",
                        size(kept)
                    ));
                }
            }
        }
    }

    fn kept_uploads(&self) -> Result<impl Iterator<Item = Result<Id>>> {
        let kept = |upload| match upload? {
            Upload::Object(digest) => {
                Ok(self.store.is_kept_for_upload(digest)?.then_some(Id::Object(digest)))
            }
            Upload::Tree(root) => Ok(Some(Id::Tree(root))),
            Upload::Name(..) => Ok(None),
        };
        Ok(self
            .store
            .queued_uploads()?
            .filter_map(move |upload: Result<Upload>| kept(upload).transpose()))
    }

    /// With a long queue, one count serves ten times as long as it took.
    fn count_kept(&self) -> Result<u64> {
        let (mut last, began) = (self.uploader.kept.lock(), Instant::now());
        if let Some((kept, _)) = last.filter(|&(_, until)| began < until) {
            return Ok(kept);
        }
        let kept = self.disk_of(
            self.kept_uploads()?.collect::<Result<Vec<_>>>()?.into_iter(),
            &mut HashSet::new(),
        )?;
        *last = Some(began.elapsed())
            .filter(|&took| took > Duration::from_millis(5))
            .map(|took| (kept, began + 10 * took));
        Ok(kept)
    }

    /// Sends some of what is kept for upload, for a writer that it is in the way of. False if none went.
    pub(in crate::cache) fn release_backlog(&self) -> bool {
        let send = || {
            let kept = self
                .kept_uploads()?
                .take(STEP)
                .map(|id| id.map(Upload::from))
                .collect::<Result<Vec<_>>>()?;
            let has_any = !kept.is_empty();
            self.send_each(Policy::COMMAND, kept, &(), |round, upload| round.take(upload))
                .map(|()| has_any)
        };
        let is_sent =
            self.store.config().uploads() && self.outage().is_none() && send().unwrap_or(false);
        self.uploader.kept.lock().take_if(|_| is_sent);
        is_sent
    }

    /// A ref is of no use to other hosts without its target, which the caller holds.
    pub(in crate::cache) fn keep_until_uploaded(&self, target: Id, caller: Caller) -> Result<()> {
        let (digest, Some(remote)) = (target.digest(), self.remote()) else { return Ok(()) };
        let origin = match target {
            _ if self.store.stat_object(digest)?.is_none() => return Ok(()),
            Id::Tree(root) if self.store.is_tree_sent(remote.address(), root) => return Ok(()),
            Id::Tree(_) => Origin::Tree { is_loose: false },
            Id::Object(_) => Origin::File,
        };
        self.with_space(0, || self.store.queue_object(digest, None, origin, caller.user()))
    }

    /// Queues an object that a host was about to send, since this host's own remote may have it only in a pack. Not one that
    /// was just seen there: two servers that name each other would ask for it in turn for ever.
    pub(crate) fn pass_on(&self, digest: Digest) -> Result<()> {
        let is_delivered =
            self.uploader.delivered.get(digest).is_some_and(|it| it.at.elapsed() < DELIVERY_LASTS);
        if !is_delivered
            && self.store.queues(Origin::Tool)
            && !self.store.is_queued(Upload::Object(digest))?
        {
            let _blocking = crate::wait::disk()?;
            self.with_space(0, || self.store.queue_object(digest, None, Origin::Tool, None))?;
        }
        Ok(())
    }

    /// Returns once none of the caller's uploads is queued. With `all`, it first queues all that is here.
    pub(in crate::cache) fn push_for(
        &self,
        caller: Caller,
        all: bool,
        progress: &dyn Progress,
    ) -> Result<()> {
        if all && !caller.is_trusted {
            return Err(err!(
                Denied,
                "only root and the store's owner push --all through a mount without --trust-users"
            ));
        }
        all.then(|| self.queue_all(caller.user())).transpose()?;
        self.drain_uploads(caller.user(), progress)?;
        if caller.is_privileged
            && let Err(error) = self.renew_pinned()
        {
            log::warn!("cannot renew what is pinned on the remote: {error}");
        }
        Ok(())
    }

    /// Queues all that is here, as after a remote is first set.
    fn queue_all(&self, user: Option<u32>) -> Result<()> {
        if !self.store.config().uploads() {
            return Err(err!(
                Invalid,
                "this store uploads nothing; set a `remote`, and `upload` to true, with `digestfs config`"
            ));
        }
        // The parts of a save go to a remote with its key, or not at all.
        let (mut carried, mut private) = (HashSet::new(), HashSet::new());
        self.each_save(
            |_| true,
            |record, _, manifest| {
                carried.extend(
                    manifest.parts().iter().map(|part| part.digest).chain([record.target.digest()]),
                );
                // Its user may have read it as a tree, which has unpacked it.
                let read = |part: Blob| {
                    self.store
                        .open_copy(part.digest)?
                        .ok_or_else(|| pack::lost(part))?
                        .read(0, usize::MAX)
                };
                if record.is_private
                    && let Ok(tree) = manifest.tree.flat_tree(&read)
                {
                    private.extend(tree.members(FlatTree::ROOT).map(|it| it.digest));
                }
                Ok(())
            },
        )?;
        let queue = |digest, origin| {
            self.with_space(0, || self.store.queue_object(digest, None, origin, user))
        };
        for root in self.whole_trees()?.into_iter().filter(|root| !private.contains(root)) {
            queue(root, Origin::Tree { is_loose: true })?;
            carried.extend(members_of(&self.store, Id::Tree(root))?);
        }
        for shard in 0..=u8::MAX {
            let objects = self.store.list_shard(shard)?.into_iter();
            objects
                .filter(|it| !carried.contains(it) && !private.contains(it))
                .try_for_each(|digest| queue(digest, Origin::Tool))?;
        }
        for area in Area::all()
            .filter(|area| !matches!(area.kind(), None | Some(NameKind::Pin | NameKind::Prefix)))
        {
            for key in self.store.list_names(area)? {
                // A save's index goes with the save.
                let is_derived =
                    |target: Id| key.kind == NameKind::Index && carried.contains(&target.digest());
                if self
                    .store
                    .read_name(&key)?
                    .is_some_and(|it| !it.is_private && !is_derived(it.target))
                {
                    self.with_space(0, || self.store.queue_name(&key, user))?;
                }
            }
        }
        Ok(())
    }

    /// The roots of the trees that are all here. Nothing records which objects are messages, so this goes by their bytes.
    fn whole_trees(&self) -> Result<Vec<Digest>> {
        let (mut whole, mut below) = (Vec::new(), HashSet::new());
        for shard in 0..=u8::MAX {
            for digest in self.store.list_shard(shard)? {
                let start =
                    self.store.open_copy(digest)?.map(|copy| copy.read(0, 1)).transpose()?;
                if !below.contains(&digest)
                    && start.is_some_and(|start| tree::may_start_message(&start))
                    && let Ok(members) = tree::walk(digest, |it| tree::load(&self.store, it))
                    && members.unread.is_empty()
                    && members
                        .files
                        .iter()
                        .all(|file| matches!(self.store.has_object(file.digest), Ok(true)))
                {
                    below.extend(members.directories.into_iter().filter(|&it| it != digest));
                    whole.push(digest);
                }
            }
        }
        whole.retain(|root| !below.contains(root));
        Ok(whole)
    }
}
