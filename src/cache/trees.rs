//! Trees: whether one is present, its directories, and bringing all of it here.

use std::collections::HashMap;
use std::path::Path;
use std::sync::Arc;
use std::time::Instant;

use super::presence::{Presence, Presences};
use super::read_ahead::ReadAhead;
use super::unpack::Layouts;
use super::{Cache, Hold, Size, missing};
use crate::digest::{Blob, Digest};
use crate::error::{Error, ErrorKind, Queue, Result, err};
use crate::id::Id;
use crate::names::NameKey;
use crate::policy::{Asks, Policy};
use crate::progress::Progress;
use crate::recent::Recent;
use crate::single_flight::SingleFlight;
use crate::store::RemoteItem;
use crate::tree::{self, Directory, Kind, Properties};
use crate::wait::Blocking;
use crate::{parallel, wait};

/// What a directory costs in the table, apart from its own weight.
const OVERHEAD: usize = 192;
/// As many symlinks as Linux follows in one path.
const MAX_SYMLINKS: usize = 40;

/// What this process has worked out about trees.
#[derive(Default)]
pub(super) struct KnownTrees {
    pub presences: Presences,
    pub layouts: Layouts,
    pub read_ahead: ReadAhead,
    /// Weighed in bytes. The largest directory that a tree may have fits.
    directories: Recent<Arc<Directory>, { 128 << 20 }, 0>,
    decoding: SingleFlight,
}

pub(super) fn incomplete(root: Digest, gap: Digest) -> Error {
    match gap == root {
        true => missing(Id::Tree(root)),
        false => err!(Missing, "trees/{root} is not in the cache: its member {gap} is missing"),
    }
}

impl Cache {
    pub(super) fn wait_for_remote_or_disk(&self, policy: Policy) -> Result<Blocking> {
        if self.has_remote() { wait::remote(policy) } else { wait::disk() }
    }

    /// Fails unless the tree is present: every member is here, or its root is and the rest can be unpacked or fetched.
    /// If the caller holds the tree, it stays so. Gives the root's own properties.
    pub(crate) fn find_tree(&self, policy: Policy, root: Digest) -> Result<Properties> {
        let suffices = |it: &Presence| {
            it.first_gap().is_none_or(|gap| gap != root && (it.has_packs || self.has_remote()))
        };
        if let Some(presence) = self.known_presence(root).filter(|it| suffices(it)) {
            return Ok(presence.root_properties);
        }
        let item = RemoteItem::Object(root);
        let _blocking =
            match self.would_ask(policy, item) && self.store.object_size(root)?.is_none() {
                true => wait::remote(policy)?,
                false => wait::turn(Queue::Presence(root.prefix()))?,
            };
        let mut presence = self.current_presence(root, suffices)?;
        if !suffices(&presence) && self.fetch_root(policy, root)? {
            presence = self.check_presence(root)?;
        }
        match presence.first_gap() {
            Some(gap) if !suffices(&presence) => Err(incomplete(root, gap)),
            _ => Ok(presence.root_properties),
        }
    }

    /// False if there was nowhere to get it from.
    fn fetch_root(&self, policy: Policy, root: Digest) -> Result<bool> {
        let (item, index) =
            (RemoteItem::Object(root), self.store.read_name(&NameKey::index_of(root))?);
        if index.is_none() && !self.would_ask(policy, item) {
            return Ok(false);
        }
        let _hold = (self.protect(Id::Tree(root))?, self.protect(root.into())?);
        // A tree's root is on the remote under its own key, which takes one request. A save's is only in its packs.
        let is_here = self.unpack_private(root)?
            || self.unpack_messages(Policy::LOCAL, root, root)?
            || self.would_ask(policy, item)
                && (self.fetch(policy, root, Size::OfMessage)?
                    || self.unpack_messages(policy, root, root)?);
        if !is_here && policy.asks == Asks::Sparingly {
            self.store.note_absence(item);
        }
        Ok(is_here)
    }

    /// Any user may claim that their save has the tree. That is believed only once all of it is unpacked.
    fn unpack_private(&self, root: Digest) -> Result<bool> {
        let is_private =
            self.store.read_name(&NameKey::index_of(root))?.is_some_and(|it| it.is_private);
        let unpack = || {
            let _hold = self.protect(Id::Tree(root))?;
            self.fetch_tree(Policy::LOCAL, root, root, &())
        };
        Ok(is_private && unpack().inspect_err(|error| log::warn!("{error}")).is_ok())
    }

    /// A directory of the tree at `root`. Its parent gives its size.
    pub(crate) fn directory_in(
        &self,
        policy: Policy,
        root: Digest,
        (digest, size): (Digest, Option<u64>),
    ) -> Result<Arc<Directory>> {
        if let Some(directory) = self.known_directory(digest) {
            return Ok(directory);
        }
        let _blocking =
            match (self.store.object_size(digest)?, wait::turn(Queue::Check(digest.prefix()))) {
                (None, _) => self.wait_for_remote_or_disk(policy)?,
                (_, Ok(blocking)) => blocking,
                // Any thread may decode a small message that is valid.
                (_, Err(need)) => {
                    let (directory, _) =
                        tree::load_with(&self.store, digest, |_| Ok(()))?.ok_or(need)?;
                    return Ok(self.keep_directory(digest, directory));
                }
            };
        let (_hold, _flight) = (self.protect(digest.into())?, self.trees.decoding.enter(digest));
        if let Some(directory) = self.known_directory(digest) {
            return Ok(directory);
        }
        let mut loaded = tree::load(&self.store, digest)?;
        if loaded.is_none() {
            let _tree = self.protect(Id::Tree(root))?;
            if !self.unpack_messages(policy.afresh(), root, digest)? {
                self.fetch(policy, digest, size_of_message(size))?;
            }
            loaded = tree::load(&self.store, digest)?;
        }
        Ok(self.keep_directory(digest, loaded.ok_or_else(|| missing(Id::Tree(digest)))?.0))
    }

    /// Holds a directory and the tree at `root`. Fails if the directory is not here, and the tree is absent.
    pub(crate) fn hold_directory(
        &self,
        policy: Policy,
        root: Digest,
        digest: Digest,
    ) -> Result<[Hold; 2]> {
        let holds = [self.protect(Id::Tree(root))?, self.protect(digest.into())?];
        if !self.store.has_object(digest)? {
            self.find_tree(policy, root)?;
        }
        Ok(holds)
    }

    pub(crate) fn known_directory(&self, digest: Digest) -> Option<Arc<Directory>> {
        self.trees.directories.get(digest)
    }

    fn keep_directory(&self, digest: Digest, directory: Directory) -> Arc<Directory> {
        let directory = Arc::new(directory);
        self.trees.directories.put(digest, directory.clone(), directory.weight() + OVERHEAD);
        directory
    }

    /// Walks `path` as the kernel would, but never out of the tree. With `fetches`, it brings what it finds here, since
    /// only the whole tree has packs and gives sizes.
    pub(super) fn locate(
        &self,
        policy: Policy,
        root: Digest,
        path: &[String],
        fetches: Option<&dyn Progress>,
    ) -> Result<Id> {
        let outside = || err!(Missing, "it leads out of its tree");
        let (mut here, mut above, mut links) =
            ((Id::Tree(root), None), Vec::new(), 0..MAX_SYMLINKS);
        let mut ahead = Vec::from_iter(path.iter().rev().cloned());
        while let Some(name) = ahead.pop() {
            let (Id::Tree(digest), size) = here else {
                return Err(err!(Missing, "there is no {name:?} below a file"));
            };
            let entry = match &*name {
                "." => continue,
                "/" => return Err(outside()),
                ".." => {
                    here = above.pop().ok_or_else(outside)?;
                    continue;
                }
                _ => self.directory_in(policy, root, (digest, size))?.find(name.as_bytes()),
            };
            match entry.ok_or_else(|| err!(Missing, "the tree has no {name:?} there"))?.kind {
                Kind::File { blob, .. } => here = (Id::Object(blob.digest), Some(blob.size)),
                Kind::Directory(blob) => {
                    above.push(std::mem::replace(
                        &mut here,
                        (Id::Tree(blob.digest), Some(blob.size)),
                    ));
                }
                Kind::Symlink(target) => {
                    let too_many =
                        || err!(Missing, "it leads through more than {MAX_SYMLINKS} symlinks");
                    links.next().ok_or_else(too_many)?;
                    ahead.extend(
                        Path::new(&*target).iter().rev().map(|it| it.to_string_lossy().into()),
                    );
                }
            }
        }
        if let (Some(progress), (id, Some(size))) = (fetches, here) {
            let _holds = (self.protect(Id::Tree(root))?, self.protect(id)?);
            match id {
                Id::Tree(below) => self.fetch_tree(policy, root, below, progress)?,
                Id::Object(digest) => {
                    self.fetch_files(policy, root, &[Blob { digest, size }], false, progress)?
                }
            }
        }
        Ok(here.0)
    }

    /// Brings here all of the tree at `root`, which is held, and is or lies in the one at `top`. That counts as a use.
    pub(super) fn fetch_tree(
        &self,
        policy: Policy,
        top: Digest,
        root: Digest,
        progress: &dyn Progress,
    ) -> Result<()> {
        let (began, mut fresh) = (Instant::now(), Vec::new());
        // Further rounds are for members that were being evicted when the hold began.
        for round in 0.. {
            let known = self.known_presence(root).filter(|it| it.first_gap().is_none());
            let presence = known.map_or_else(|| self.check_presence(root), Ok)?;
            let Some(gap) = presence.first_gap() else { break };
            let has_source =
                self.has_remote() || self.store.read_name(&NameKey::index_of(top))?.is_some();
            if !has_source || round > 3 {
                return Err(incomplete(root, gap));
            }
            fresh.clone_from(&self.fetch_messages(policy, top, root, presence)?.absent_files);
            let size = fresh.iter().fold(0, |sum, blob: &Blob| blob.size.saturating_add(sum));
            self.store.check_fits(size).map_err(|error| error.about(Id::Tree(root)))?;
            progress.expect(fresh.len() as u64);
            self.fetch_files(policy, top, &fresh, false, progress)?;
        }
        // After a long fetch, the first files would count as older than the rest of the tree.
        self.record_tree_use_now(root, if began.elapsed().as_secs() < 5 { &fresh } else { &[] });
        Ok(())
    }

    /// Fetches the messages that `presence` lacks: from packs, or else level by level.
    fn fetch_messages(
        &self,
        policy: Policy,
        top: Digest,
        root: Digest,
        presence: Arc<Presence>,
    ) -> Result<Arc<Presence>> {
        let Some(&first) = presence.unread_directories.first() else { return Ok(presence) };
        if self.unpack_messages(policy.afresh(), top, first)? {
            return self.check_presence(root);
        }
        // Each walk also enforces the limits on what has come so far.
        for _ in 0..=2 * tree::MAX_DEPTH {
            let mut sizes = HashMap::new();
            let load = |digest| {
                let loaded = tree::load(&self.store, digest)?;
                for entry in loaded.iter().flat_map(|(directory, _)| directory.entries()) {
                    if let Kind::Directory(blob) = entry.kind {
                        sizes.insert(blob.digest, blob.size);
                    }
                }
                Ok(loaded)
            };
            let level = tree::walk(root, load)?.unread;
            if level.is_empty() {
                break;
            }
            parallel::for_each(self.transfers(), level, |digest| {
                let is_here =
                    self.fetch(policy, digest, size_of_message(sizes.get(&digest).copied()))?;
                if is_here { Ok(()) } else { Err(incomplete(root, digest)) }
            })?;
        }
        self.check_presence(root)
    }

    /// Fails unless every member is here or on the remote. It fetches no file, and messages only of a tree without packs.
    pub(super) fn require_members(&self, policy: Policy, root: Digest) -> Result<()> {
        let presence = self.check_presence(root)?;
        let Some(gap) = presence.first_gap() else { return Ok(()) };
        if presence.has_packs || self.unpack_private(root)? || self.has_whole_index(policy, root)? {
            return Ok(());
        }
        if !self.would_ask(policy, RemoteItem::Object(gap)) {
            return Err(incomplete(root, gap));
        }
        let _hold = self.protect(Id::Tree(root))?;
        let absent = &self.fetch_messages(policy, root, root, presence)?.absent_files;
        parallel::for_each(self.transfers(), absent, |&blob| {
            match self.find(policy, blob.digest)? {
                Some(found) if found == blob => Ok(()),
                _ => Err(incomplete(root, blob.digest)),
            }
        })
    }

    /// Drops what is known about a tree, if `error` shows that a member cannot be read.
    pub(crate) fn doubt_tree(&self, root: Digest, error: &Error) {
        if error.need().is_none() && error.kind() != ErrorKind::Full {
            self.forget_presence(root);
        }
    }
}

fn size_of_message(given: Option<u64>) -> Size {
    given.filter(|&size| size <= tree::MAX_MESSAGE).map_or(Size::OfMessage, Size::AtMost)
}
