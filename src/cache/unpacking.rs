//! Fetching a tree's members from its packs.
//!
//! Nothing here is trusted or needed. Only what the tree's own messages name is taken, each member is
//! checked against its digest, and whatever is still absent afterwards comes under its plain key.

use std::collections::{BTreeMap, HashSet};
use std::io::{self, Read};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, SystemTime};

use derive_new::new;
use parking_lot::Mutex;

use super::fetch::Fetcher;
use super::import::{Import, Imports};
use super::packing::announced_index;
use super::recent::Recent;
use super::surveys::Surveys;
use super::transfers::{Direction, Transfers};
use super::turns::Turns;
use super::upstream::Upstream;
use crate::digest::{Blob, Digest};
use crate::error::{Context, ErrorKind, Result, err};
use crate::progress::Progress;
use crate::remote::{Body, Key, Remote};
use crate::store::{Domain, Limits, LockKey, Locks, Objects, Origin, RemoteItem, RemoteState};
use crate::transfer::Sink;
use crate::tree::pack::{self, Contents, Pack};
use crate::tree::{Directory, Kind};
use crate::turnstile::Turnstile;
use crate::wait::Wait;
use crate::{clock, parallel};

/// How long it is believed that a tree has no packs, or that one of them is of no use.
const FAILURE_LASTS: Duration = Duration::from_secs(60);
/// A request costs about as much as this many bytes.
const REQUEST_COST: u64 = 32 << 10;
/// For fewer files, it is not worth asking whether a tree has packs.
const FEWEST_FILES: usize = 8;
const MOST_AT_ONCE: usize = 16;

#[derive(new)]
pub(super) struct Unpacker {
    locks: Arc<Locks>,
    limits: Arc<Limits>,
    objects: Arc<Objects>,
    remote_state: Arc<RemoteState>,
    upstream: Arc<Upstream>,
    transfers: Arc<Transfers>,
    fetcher: Arc<Fetcher>,
    surveys: Arc<Surveys>,
    imports: Arc<Imports>,
    /// By root, and weighed by members.
    #[new(default)]
    indexes: Recent<Arc<Index>, 1_000_000, 1>,
    #[new(default)]
    in_progress: Turns,
    #[new(value = "Turnstile::new(MOST_AT_ONCE)")]
    turns: Arc<Turnstile>,
}

/// The packs of one tree, if it has any.
struct Index {
    /// Each with whether it has failed.
    packs: Vec<(Pack, AtomicBool)>,
    /// The start of each member's digest, with its pack, in order.
    homes: Vec<(u64, usize)>,
    has_sought_directories: Mutex<bool>,
    loaded: SystemTime,
}

impl Index {
    fn new(packs: Vec<Pack>) -> Self {
        let homes = packs.iter().enumerate().flat_map(|(number, pack)| {
            pack.members.iter().map(move |member| (member.digest.prefix(), number))
        });
        let mut homes = Vec::from_iter(homes);
        homes.sort_unstable();
        let packs = packs.into_iter().map(|pack| (pack, AtomicBool::new(false))).collect();
        Self { packs, homes, has_sought_directories: false.into(), loaded: clock::now() }
    }

    fn home_of(&self, digest: Digest) -> Option<usize> {
        let found = self.homes.binary_search_by_key(&digest.prefix(), |home| home.0);
        found.ok().map(|place| self.homes[place].1)
    }

    fn is_current(&self) -> bool {
        let has_failed = || self.packs.iter().any(|(_, failed)| failed.load(Ordering::Relaxed));
        clock::since(self.loaded) < FAILURE_LASTS || !self.packs.is_empty() && !has_failed()
    }
}

/// A download that shows those who wait for it that it gets on.
struct Beating<'a, R>(R, &'a RemoteState, RemoteItem);

impl<R: Read> Read for Beating<'_, R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        self.1.heartbeat(self.2);
        self.0.read(buffer)
    }
}

impl Unpacker {
    /// Fetches the `unread` messages of a tree that is held, and those below them.
    pub fn fetch_directories(&self, wait: Wait, root: Digest, unread: &[Digest]) -> Result<()> {
        let (index, mut wanted) = (self.index(wait, root)?, HashSet::from_iter(unread.to_vec()));
        for (number, (pack, has_failed)) in index.packs.iter().enumerate() {
            if pack.contents == Contents::Directories {
                self.unpack(wait, &index, number, &mut wanted)?;
                // A hostile index could offer the same message a great many times.
                if has_failed.load(Ordering::Relaxed) {
                    break;
                }
            }
        }
        Ok(())
    }

    /// Fetches `absent` files of a tree that is held. Returns those that no pack has brought.
    pub fn fetch_files(
        &self,
        wait: Wait,
        root: Digest,
        absent: &[Blob],
        progress: &dyn Progress,
    ) -> Result<Vec<Blob>> {
        if absent.len() < FEWEST_FILES {
            return Ok(absent.to_vec());
        }
        let (index, mut by_pack) = (self.index(wait, root)?, BTreeMap::<_, Vec<Blob>>::new());
        absent
            .iter()
            .for_each(|&file| by_pack.entry(index.home_of(file.digest)).or_default().push(file));
        let left = Mutex::new(by_pack.remove(&None).unwrap_or_default());
        parallel::for_each(MOST_AT_ONCE, by_pack, |(number, mut files)| {
            let (mut wanted, count) = (files.iter().map(|file| file.digest).collect(), files.len());
            number.map_or(Ok(()), |number| self.unpack(wait, &index, number, &mut wanted))?;
            files.retain(|file| wanted.contains(&file.digest));
            (files.len()..count).for_each(|_| progress.advance());
            left.lock().append(&mut files);
            Ok(())
        })?;
        Ok(left.into_inner())
    }

    /// For a reader of one member: fetches it with its neighbours, and all of the tree's messages.
    pub fn fetch_around(&self, wait: Wait, root: Digest, member: Digest) -> Result<()> {
        let _tree = self.locks.hold(*wait, LockKey::of(Domain::Tree, root))?;
        let mut survey = self.surveys.any(wait, root)?;
        if survey.unread_directories.is_empty() && survey.members().len() < pack::FEWEST_MEMBERS {
            return Ok(());
        }
        let index = self.index(wait, root)?;
        let Some(number) = index.home_of(member) else { return Ok(()) };
        if !survey.unread_directories.is_empty() {
            let mut has_sought = index.has_sought_directories.lock();
            if !std::mem::replace(&mut *has_sought, true) {
                self.fetch_directories(wait, root, &survey.unread_directories)?;
                self.surveys.make(wait, root)?;
            }
            survey = self.surveys.any(wait, root)?;
        }
        let members = &index.packs[number].0.members;
        // The neighbours must not take over a small cache.
        if self.objects.stat(member)?.is_some()
            || pack::unpacked_size(members) > self.limits.space()?.capacity() / 8
        {
            return Ok(());
        }
        let mut wanted = HashSet::new();
        for &Blob { digest, .. } in members {
            if survey.members().binary_search(&digest).is_ok()
                && self.objects.stat(digest)?.is_none()
            {
                wanted.insert(digest);
            }
        }
        self.unpack(wait, &index, number, &mut wanted)
    }

    fn index(&self, wait: Wait, root: Digest) -> Result<Arc<Index>> {
        let _turn = self.in_progress.turn(root);
        if let Some(index) = self.indexes.get(root).filter(|index| index.is_current()) {
            return Ok(index);
        }
        let _pass = self.turns.enter(false);
        let packs = self.attempt(&format!("the index of trees/{root}"), |remote| {
            self.load_index(wait.afresh(), remote, root)
        })?;
        let index = Arc::new(Index::new(packs.flatten().unwrap_or_default()));
        self.indexes.put(root, index.clone(), index.homes.len() + 100);
        Ok(index)
    }

    fn load_index(&self, wait: Wait, remote: &Remote, root: Digest) -> Result<Option<Vec<Pack>>> {
        let Some(index) = announced_index(wait, remote, root)? else {
            return Ok(None);
        };
        let limit = index.size.min(pack::MAX_INDEX);
        let bytes = remote.get(wait, Key::Object(index.digest), |body| body.read_all(limit))?;
        let Some(bytes) = bytes else { return Ok(None) };
        if Blob::of(&bytes) != index {
            self.remote_state.note_bad_copy(index.digest);
            return Err(err!(Mismatch, "the index {} has wrong bytes", index.digest));
        }
        Ok(pack::decode_index(&bytes))
    }

    /// `None` if `work` fails in a way that plain keys may get round.
    fn attempt<T>(
        &self,
        subject: &str,
        work: impl FnOnce(&Remote) -> Result<T>,
    ) -> Result<Option<T>> {
        let Some(remote) = self.upstream.remote() else { return Ok(None) };
        match work(&remote) {
            Err(error) if remote.outage().is_some() || error.kind() == ErrorKind::Stuck => {
                Err(error)
            }
            Err(error) => {
                log::warn!(
                    "fetching members one by one, since {subject} is of no use: {error}; if a pack or \
                     an index is damaged, `put` of the directory on this host sends it again"
                );
                Ok(None)
            }
            Ok(done) => Ok(Some(done)),
        }
    }

    /// Takes the `wanted` members from one pack, if that is the cheaper way, and strikes them off. What
    /// a message names becomes wanted.
    fn unpack(
        &self,
        wait: Wait,
        index: &Index,
        number: usize,
        wanted: &mut HashSet<Digest>,
    ) -> Result<()> {
        let (pack, has_failed) = &index.packs[number];
        let own = Vec::from_iter(pack.members.iter().filter(|it| wanted.contains(&it.digest)));
        let singly: u64 = own.iter().map(|member| member.size + REQUEST_COST).sum();
        if own.is_empty() || pack.contents == Contents::Files && 2 * singly < pack.blob.size {
            return Ok(());
        }
        let is_done = || {
            let is_here = |member: &&Blob| matches!(self.objects.stat(member.digest), Ok(Some(_)));
            Ok(has_failed.load(Ordering::Relaxed) || own.iter().all(is_here))
        };
        let digest = pack.blob.digest;
        self.transfers.once(wait, Direction::Down, RemoteItem::Object(digest), is_done, || {
            let (mut left, _pass) = (wanted.clone(), self.turns.enter(false));
            let taken = self.attempt(&format!("the pack {digest}"), |remote| {
                let import = self.imports.begin(wait, None, false)?;
                let receive = |body: &mut Body| self.receive(pack, body, &import, &mut left);
                let found = remote.get(wait.afresh(), Key::Object(digest), receive)?;
                import.commit().map(|()| found)
            })?;
            match taken.flatten() {
                Some(()) => *wanted = left,
                None => has_failed.store(true, Ordering::Relaxed),
            }
            Ok(())
        })
    }

    fn receive(
        &self,
        pack: &Pack,
        body: &mut Body,
        import: &Import,
        wanted: &mut HashSet<Digest>,
    ) -> Result<()> {
        let unpacking = || format!("unpack {}", pack.blob.digest);
        let body = Beating(body, &self.remote_state, RemoteItem::Object(pack.blob.digest));
        let mut stream = pack::decompressor(pack, body).cannot(unpacking)?;
        let take_member = |&Blob { digest, size }: &Blob| {
            let mut bytes = stream.by_ref().take(size);
            if !wanted.remove(&digest) {
                return io::copy(&mut bytes, &mut io::sink()).map(drop).cannot(unpacking);
            }
            self.fetcher.note_download(digest);
            if pack.contents == Contents::Files {
                return import.add(&mut bytes, Some(size), Origin::Remote, Some(digest)).map(drop);
            }
            let mut message = Vec::new();
            bytes.read_to_end(&mut message).cannot(unpacking)?;
            import.add(&mut &message[..], Some(size), Origin::Remote, Some(digest))?;
            for entry in Directory::decode(message)?.entries() {
                if let Kind::Directory(child) = entry.kind
                    && self.objects.stat(child.digest)?.is_none()
                {
                    wanted.insert(child.digest);
                }
            }
            Ok(())
        };
        pack.members.iter().try_for_each(take_member).inspect_err(|error| {
            // So that the next `put` of the tree on this host sends the pack again.
            if error.kind() != ErrorKind::Full {
                self.remote_state.note_bad_copy(pack.blob.digest);
            }
        })
    }
}
