//! Fetching a tree's members from its packs: those of a save on this host, or else those on the remote.
//!
//! No index or pack is trusted. Only what the tree's own messages name is taken, each member is checked against its
//! digest, and whatever is still absent afterwards is sought under its own key.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::sync::{Arc, OnceLock};
use std::time::{Duration, SystemTime};

use parking_lot::Mutex;

use super::import::Import;
use super::trees::incomplete;
use super::upstream::Direction;
use super::{Cache, Size, Writer};
use crate::digest::{Blob, Digest};
use crate::error::{Error, ErrorKind, Result};
use crate::files::Sink;
use crate::names::NameKey;
use crate::names::action_result::Link;
use crate::pack::{
    self, ALONE, Index, MAX_INDEX, MAX_MESSAGES, Pack, Unpacked, format2, unpacked_size,
};
use crate::policy::Policy;
use crate::progress::Progress;
use crate::recent::Recent;
use crate::remote::{Body, Key};
use crate::semaphore::Semaphore;
use crate::single_flight::SingleFlight;
use crate::store::{Origin, RemoteItem, Verify};
use crate::tree::{Directory, FlatTree};
use crate::{clock, parallel};

/// How long it is believed that a tree has no packs, or that one of them is of no use.
const FAILURE_LASTS: Duration = Duration::from_secs(60);
/// Of the ranges that are being unpacked, and of the packs that each downloads.
const MAX_RANGES: usize = 16;
const MAX_AHEAD: usize = 4;

pub(super) struct Layouts {
    /// By the digest of a local index, or by the root for the remote's. They are weighed by files.
    recent: Recent<Arc<Layout>, 1_000_000, 2>,
    loading: SingleFlight,
    /// Each reader and packer has all of its tree's messages in memory, and each unpacker a few packs.
    readers: Arc<Semaphore>,
    /// Apart from the readers, one of whom may have to upload a tree to make space.
    pub packers: Arc<Semaphore>,
    unpackers: Arc<Semaphore>,
}

impl Default for Layouts {
    fn default() -> Self {
        let (recent, loading) = Default::default();
        Self {
            recent,
            loading,
            readers: Semaphore::new(4),
            packers: Semaphore::new(4),
            unpackers: Semaphore::new(MAX_RANGES),
        }
    }
}

/// Where each file of a tree lies. It is empty if the tree has no packs that are of use.
struct Layout {
    pack_ranges: Vec<PackRange>,
    /// The start of each file's digest, with its range, in order.
    homes: Vec<(u64, usize)>,
    loaded: SystemTime,
}

/// Files that begin where a pack does, and end where one does.
struct PackRange {
    files: Vec<Blob>,
    packs: Vec<Pack>,
    failure: OnceLock<Error>,
}

impl Layout {
    fn new(pack_ranges: impl IntoIterator<Item = (Vec<Blob>, Vec<Pack>)>) -> Self {
        let pack_range = |(files, packs)| PackRange { files, packs, failure: OnceLock::new() };
        let pack_ranges = Vec::from_iter(pack_ranges.into_iter().map(pack_range));
        let homes = pack_ranges.iter().enumerate().flat_map(|(number, pack_range)| {
            pack_range.files.iter().map(move |file| (file.digest.prefix(), number))
        });
        let mut homes = Vec::from_iter(homes);
        homes.sort_unstable();
        homes.dedup_by_key(|home| home.0);
        Self { pack_ranges, homes, loaded: clock::now() }
    }

    fn home_of(&self, digest: Digest) -> Option<usize> {
        let found = self.homes.binary_search_by_key(&digest.prefix(), |home| home.0);
        found.ok().map(|place| self.homes[place].1)
    }

    fn is_current(&self) -> bool {
        let has_failed = || self.pack_ranges.iter().any(|it| it.failure.get().is_some());
        clock::since(self.loaded) < FAILURE_LASTS || !self.pack_ranges.is_empty() && !has_failed()
    }
}

/// Whose index to go by.
#[derive(Clone, Copy)]
enum Source {
    Local(Digest),
    Remote,
}

impl Cache {
    /// The indexes that may have the members of `root`, each with its tree. A pinned part of a tree has no packs of its own.
    fn sources(
        &self,
        policy: Policy,
        root: Digest,
    ) -> Result<impl Iterator<Item = (Digest, Source)> + use<'_>> {
        let of = move |root| {
            let key = NameKey::index_of(root);
            let local = self.store.read_name(&key)?.map(|it| Source::Local(it.target.digest()));
            let remote =
                self.would_ask(policy, RemoteItem::Name(key.hash)).then_some(Source::Remote);
            Result::Ok(local.into_iter().chain(remote).map(move |source| (root, source)))
        };
        let around = std::iter::once_with(move || of(self.pin_within(root).ok()??.0).ok());
        Ok(of(root)?.chain(around.flatten().flatten()))
    }

    /// The tree that `part` was pinned in, and the size of the part.
    pub(super) fn pin_within(&self, part: Digest) -> Result<Option<(Digest, u64)>> {
        let pins =
            self.store.read_pins()?.into_iter().filter(|(_, pin)| pin.target.digest() == part);
        Ok(pins.filter_map(|(_, pin)| Some((pin.within?, pin.size))).next())
    }

    /// Stores all messages of the tree at `root`, which is held, unless the `wanted` one is here. Says whether it is then.
    pub(super) fn unpack_messages(
        &self,
        policy: Policy,
        root: Digest,
        wanted: Digest,
    ) -> Result<bool> {
        for (root, source) in self.sources(policy, root)? {
            self.layout(policy, root, source, Some(wanted))?;
            if self.store.has_object(wanted)? {
                return Ok(true);
            }
        }
        Ok(false)
    }

    /// Brings `files` of the tree at `root` here, which is held. With `neighbours`, the others in their packs come too.
    pub(super) fn fetch_files(
        &self,
        policy: Policy,
        root: Digest,
        files: &[Blob],
        neighbours: bool,
        progress: &dyn Progress,
    ) -> Result<()> {
        let (mut left, failure) = (self.absent(files)?, OnceLock::new());
        if left.is_empty() {
            return Ok(());
        }
        for (root, source) in self.sources(policy.afresh(), root)? {
            let (layout, mut by_home) =
                (self.layout(policy, root, source, None)?, BTreeMap::<_, Vec<_>>::new());
            left.drain(..).for_each(|file| {
                by_home.entry(layout.home_of(file.digest)).or_default().push(file)
            });
            let rest = parallel::map(MAX_RANGES, by_home, |(home, wanted)| {
                let Some(pack_range) = home.map(|home| &layout.pack_ranges[home]) else {
                    return Ok(wanted);
                };
                let are_here = self.unpack(policy, root, pack_range, &wanted, neighbours)?;
                pack_range.failure.get().map(|error| failure.set(error.clone()));
                let rest = if are_here { Vec::new() } else { self.absent(&wanted)? };
                (rest.len()..wanted.len()).for_each(|_| progress.advance());
                Ok(rest)
            })?;
            left = rest.concat();
            if left.is_empty() {
                break;
            }
        }
        parallel::for_each(self.transfers(), left, |file| {
            if self.fetch(policy, file.digest, Size::AtMost(file.size))? {
                progress.advance();
                return Ok(());
            }
            // The remote may be mended at any moment.
            self.trees.layouts.recent.forget(root);
            let wrong = failure.get().filter(|error| error.kind() == ErrorKind::Unavailable);
            Err(wrong.cloned().unwrap_or_else(|| incomplete(root, file.digest)))
        })
    }

    fn absent(&self, files: &[Blob]) -> Result<Vec<Blob>> {
        let absent =
            |file: &Blob| Ok(self.store.object_size(file.digest)?.is_none().then_some(*file));
        files.iter().filter_map(|file| absent(file).transpose()).collect()
    }

    /// Working it out stores the tree's messages. So one that is known is worked out again if the `wanted` message is absent.
    fn layout(
        &self,
        policy: Policy,
        root: Digest,
        source: Source,
        wanted: Option<Digest>,
    ) -> Result<Arc<Layout>> {
        let (layouts, slot) =
            (&self.trees.layouts, if let Source::Local(index) = source { index } else { root });
        let _flight = layouts.loading.enter(slot);
        if let Some(known) = layouts.recent.get(slot).filter(|it| it.is_current()) {
            // That a tree has no packs is remembered only for one that is being read without.
            let needed = if known.pack_ranges.is_empty() { Some(root) } else { wanted };
            if needed.map_or(Ok(true), |message| self.store.has_object(message))? {
                return Ok(known);
            }
        }
        let _permit = layouts.readers.enter(false);
        let layout = match self.load_layout(policy, root, source) {
            Ok(layout) => layout,
            Err(error) => self.give_up_on_packs(root, error).map(|_| Layout::new([]))?,
        };
        let layout = Arc::new(layout);
        // Without the remote, a pack that it has may have been missed.
        if !layout.pack_ranges.is_empty() || matches!(source, Source::Remote) {
            layouts.recent.put(slot, layout.clone(), layout.homes.len() + 100);
        }
        Ok(layout)
    }

    /// Gives `error` back as a value if the members' own keys may get round it.
    fn give_up_on_packs(&self, root: Digest, error: Error) -> Result<Error> {
        match error.kind() {
            ErrorKind::Full | ErrorKind::Stuck | ErrorKind::Io => Err(error),
            ErrorKind::Unavailable if self.outage().is_some() => Err(error),
            _ => {
                log::warn!(
                    "the packs of trees/{root} are of no use: {error}; `put` of the directory on this host, or its \
                     next save, sends them again"
                );
                self.store.note_bad_copy(NameKey::index_of(root).hash);
                Ok(error)
            }
        }
    }

    fn load_layout(&self, policy: Policy, root: Digest, source: Source) -> Result<Layout> {
        let Some((_, index)) = self.index(policy, root, source)? else {
            return if let Source::Remote = source {
                self.format2_layout(policy, root)
            } else {
                Ok(Layout::new([]))
            };
        };
        let packs = &index.tree.packs;
        let tree = match FlatTree::load(&self.store, root, unpacked_size(packs)) {
            Err(error) if error.is_absence() => {
                let tree = index.tree.flat_tree(&self.pack_reader(policy, packs))?;
                self.store_messages(&tree, packs).map(|()| tree)?
            }
            loaded => loaded?,
        };
        let pack_ranges =
            pack::pack_ranges(&index.files, tree.files().map(|file| (file.blob, ())))?;
        Ok(Layout::new(
            pack_ranges.map(|it| (it.files.iter().map(|file| file.0).collect(), it.packs.to_vec())),
        ))
    }

    fn format2_layout(&self, policy: Policy, root: Digest) -> Result<Layout> {
        let Some((Link::Format2Index(index), _)) =
            self.remote_link(policy, Key::Hint(format2::key_of(root)))?
        else {
            return Ok(Layout::new([]));
        };
        let bytes = self.read_part(policy, index, format2::MAX_INDEX, index.digest)?;
        let [message_packs, file_packs] =
            format2::decode(&bytes).ok_or_else(|| pack::damaged("its index is none"))?;
        let (packs, members): (Vec<_>, Vec<_>) = message_packs.into_iter().unzip();
        if unpacked_size(&packs) > MAX_MESSAGES {
            return Err(pack::damaged("its messages are too long"));
        }
        let (read, mut messages) = (self.pack_reader(policy, &packs), HashMap::new());
        let mut unpacked = Unpacked::new(&packs, &read);
        for blob in members.concat() {
            messages.insert(blob.digest, Arc::new(Directory::decode(unpacked.read(blob)?)?));
        }
        messages.insert(Digest::EMPTY, Arc::default());
        let load = |digest| {
            messages.get(&digest).cloned().ok_or_else(|| pack::damaged("it lacks a message"))
        };
        let tree = FlatTree::of(load(root)?, |blob| load(blob.digest))?;
        self.store_messages(&tree, &packs)?;
        let own = HashSet::<Blob>::from_iter(tree.files().map(|file| file.blob));
        let is_own = |(_, files): &(Pack, Vec<Blob>)| files.iter().all(|file| own.contains(file));
        Ok(Layout::new(
            file_packs.into_iter().filter(is_own).map(|(pack, files)| (files, vec![pack])),
        ))
    }

    fn store_messages(&self, tree: &FlatTree, packs: &[Pack]) -> Result<()> {
        let (import, origin, mut seen) =
            (self.import(None, true)?, self.origin_of(packs)?, HashSet::new());
        let store = |folder| {
            let (Blob { digest, size }, mut message) =
                (tree.blob(folder), tree.directory(folder).message());
            if !import.reuse(digest, origin)? {
                import.add(&mut message, Some(size), origin, Some(digest))?;
            }
            Ok(())
        };
        let below = tree.span(FlatTree::ROOT).skip(1).filter(|&it| seen.insert(tree.blob(it)));
        parallel::for_each(parallel::few(), below, store)?;
        // Whoever finds the root finds the rest.
        store(FlatTree::ROOT).and_then(|()| import.commit())
    }

    fn origin_of(&self, packs: &[Pack]) -> Result<Origin> {
        let is_here = packs.first().map_or(Ok(true), |pack| self.store.has_object(pack.digest))?;
        Ok(if is_here { Origin::Part } else { Origin::Remote })
    }

    /// Stores the `wanted` files, unless the range fails. True if it has then seen all of them here.
    fn unpack(
        &self,
        policy: Policy,
        root: Digest,
        pack_range: &PackRange,
        wanted: &[Blob],
        neighbours: bool,
    ) -> Result<bool> {
        let Some(first) = pack_range.packs.first() else { return Ok(false) };
        // The neighbours must not take over a small cache.
        let neighbours =
            neighbours && unpacked_size(&pack_range.packs) <= self.store.space()?.capacity() / 8;
        let unpack = || {
            let _permit = self.trees.layouts.unpackers.enter(false);
            let left = HashSet::<Blob>::from_iter(self.absent(if neighbours {
                &pack_range.files
            } else {
                wanted
            })?);
            let (import, origin) = (self.import(None, false)?, self.origin_of(&pack_range.packs)?);
            let read = self.pack_reader(policy, &pack_range.packs);
            let unpacked = Unpacked::new(&pack_range.packs, &read);
            let files = pack_range.files.iter().copied();
            let taken = self.unpack_files((&import, origin), files, unpacked, left);
            match import.commit().and(taken) {
                Err(error) => self
                    .give_up_on_packs(root, error)
                    .map(|error| _ = pack_range.failure.set(error)),
                done => done,
            }
        };
        let is_done = || {
            let mut sizes = wanted.iter().map(|file| self.store.object_size(file.digest));
            let gap = sizes.find(|size| !matches!(size, Ok(Some(_)))).transpose()?;
            Ok(pack_range.failure.get().is_some() || gap.is_none())
        };
        let transfer = (Direction::Unpack, RemoteItem::Object(first.digest));
        self.transfer_once(policy.afresh(), transfer, is_done, unpack)?;
        // The transfer that this one has waited for may have wanted other files.
        if is_done()? { Ok(pack_range.failure.get().is_none()) } else { unpack().map(|()| false) }
    }

    /// Stores the `wanted` ones of `files`, which lie end to end in `unpacked`.
    pub(super) fn unpack_files(
        &self,
        (import, origin): (&Import, Origin),
        files: impl Iterator<Item = Blob> + Send,
        mut unpacked: Unpacked<'_>,
        mut wanted: HashSet<Blob>,
    ) -> Result<()> {
        let store = |file: Blob, fill: &mut dyn FnMut(&mut Writer) -> Result<()>| {
            let mut writer = self.writer(None);
            writer.expect(Some(file.size)).and_then(|()| fill(&mut writer))?;
            if origin == Origin::Remote {
                self.upstream.unread.put(file.digest, (), 1);
            }
            import.adopt(writer, origin, Some(file.digest)).map(drop)
        };
        let mut outcome = Ok(());
        let small = files.map_while(|file| {
            let small = match wanted.remove(&file) {
                false if wanted.is_empty() => return None,
                false => unpacked.take(file.size, |_| Ok(())).map(|()| None),
                true if file.size < ALONE => {
                    unpacked.take_all(file.size).map(|it| Some((file, it)))
                }
                true => store(file, &mut |to| unpacked.take(file.size, |it| to.append(it)))
                    .map(|()| None),
            };
            small.map_err(|error| outcome = Err(error)).ok()
        });
        let store_small = |(file, bytes): (Blob, Vec<u8>)| store(file, &mut |to| to.append(&bytes));
        parallel::for_each(parallel::few(), small.flatten(), store_small).and(outcome)
    }

    /// Gives the bytes of `packs` in their order, and reads a few at a time.
    fn pack_reader(
        &self,
        policy: Policy,
        packs: &[Pack],
    ) -> impl Fn(Blob) -> Result<Vec<u8>> + Sync {
        let state = Mutex::new((packs.chunks(MAX_AHEAD), Vec::new().into_iter()));
        move |wanted| {
            let (later, ready) = &mut *state.lock();
            if ready.len() == 0 {
                let read =
                    |pack: &Pack| self.read_part(policy, pack.blob(), u64::MAX, packs[0].digest);
                *ready =
                    parallel::map(MAX_AHEAD, later.next().unwrap_or_default(), read)?.into_iter();
            }
            ready.next().ok_or_else(|| pack::lost(wanted))
        }
    }

    /// A pack or an index of at most `limit` bytes. What is downloaded is not stored. Those who wait for the transfer of
    /// `awaited` see that it gets on.
    fn read_part(
        &self,
        policy: Policy,
        part: Blob,
        limit: u64,
        awaited: Digest,
    ) -> Result<Vec<u8>> {
        let (policy, size) = (policy.afresh(), part.size.min(limit));
        self.store.heartbeat(RemoteItem::Object(awaited));
        if let Some(copy) = self.store.open_valid(part.digest, Verify::Always)? {
            return copy.read(0, size as usize);
        }
        let receive = |body: &mut Body| {
            let mut bytes = Vec::with_capacity(size as usize);
            while bytes.len() as u64 <= size
                && let Some(chunk) = body.next_chunk()?
            {
                self.store.heartbeat(RemoteItem::Object(awaited));
                bytes.extend_from_slice(chunk);
            }
            Ok(bytes)
        };
        let item = RemoteItem::Object(part.digest);
        match self
            .ask(policy, item, |remote| remote.get(policy, Key::Object(part.digest), receive))?
        {
            Some(bytes) if Blob::of(&bytes) == part => Ok(bytes),
            Some(_) => Err(self.wrong_bytes(part.digest, format_args!("it is a part of a tree"))),
            None => Err(pack::lost(part)),
        }
    }

    fn index(&self, policy: Policy, root: Digest, source: Source) -> Result<Option<(Blob, Index)>> {
        let blob = match source {
            Source::Local(digest) => self.find(policy, digest)?,
            Source::Remote => {
                match self.remote_link(policy, Key::Hint(NameKey::index_of(root).hash))? {
                    Some((Link::Manifest(blob), _)) => Some(blob),
                    _ => None,
                }
            }
        };
        let Some(blob) = blob.filter(|blob| blob.size <= MAX_INDEX) else { return Ok(None) };
        let index = Index::decode(&self.read_part(policy, blob, MAX_INDEX, blob.digest)?);
        let index = index.filter(|index| index.tree.root.digest == root);
        index
            .map(|index| Some((blob, index)))
            .ok_or_else(|| pack::damaged("its index is none, or that of another tree"))
    }

    /// The tree's index on this host, or that on the remote, with its parts. A private save does not count.
    pub(super) fn index_and_parts(
        &self,
        policy: Policy,
        root: Digest,
        is_local: bool,
    ) -> Result<Option<(Blob, Vec<Blob>)>> {
        let record = self.store.read_name(&NameKey::index_of(root))?.filter(|it| !it.is_private);
        let source = if is_local {
            record.map(|it| Source::Local(it.target.digest()))
        } else {
            Some(Source::Remote)
        };
        match source.map_or(Ok(None), |source| self.index(policy, root, source)) {
            Ok(index) => Ok(index.map(|(blob, index)| (blob, index.parts()))),
            Err(error) => self.give_up_on_packs(root, error).map(|_| None),
        }
    }

    pub(super) fn has_whole_index(&self, policy: Policy, root: Digest) -> Result<bool> {
        for is_local in [true, false] {
            if let Some((_, parts)) = self.index_and_parts(policy, root, is_local)?
                && self.has_parts(policy, parts)?
            {
                return Ok(true);
            }
        }
        Ok(false)
    }
}
