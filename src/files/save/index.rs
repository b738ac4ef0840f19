//! Reading a job's files, and remembering what they held, so that the next command can leave them unread.
//!
//! A file is skipped only if its device, inode, size, modification time and change time are all as they
//! were, within one boot. That is more than git's index asks.

use std::collections::HashMap;
use std::fs::File;
use std::hash::Hash;
use std::io::{self, Read};
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread;
use std::time::{Duration, SystemTime};

use memchr::memmem::Finder;
use parking_lot::Mutex;
use rustix::fs::{SeekFrom, seek};
use serde::{Deserialize, Serialize};

use super::Selection;
use crate::digest::{Blob, CHUNK, Digest, Hasher};
use crate::error::{Context, Result, err};
use crate::files::disk::{self, Stat, Version};
use crate::files::scan::skip_if_gone;
use crate::pack::Pack;
use crate::tree::Time;
use crate::{clock, failpoint};

const MAX_TRIES: u32 = 8;
const RETRY_PAUSE: Duration = Duration::from_millis(12);
/// A write sets the times first, and may then take this long.
const MAX_WRITE: Duration = Duration::from_secs(10);

/// What a file holds.
#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
pub(super) struct Content {
    pub blob: Blob,
    /// A bit for each of the workspace's bindings that it contains.
    pub mentions: u8,
}

/// What was loaded and what was learnt since. Only what is learnt or asked for is stored again.
struct Table<K, V> {
    loaded: HashMap<K, (V, AtomicBool)>,
    learnt: Mutex<HashMap<K, V>>,
}

impl<K: Hash + Eq + Copy, V: Clone> Table<K, V> {
    fn new(rows: Vec<(K, V)>) -> Self {
        let loaded = rows.into_iter().map(|(key, value)| (key, (value, false.into()))).collect();
        Self { loaded, learnt: Mutex::default() }
    }

    fn get(&self, key: &K) -> Option<V> {
        let Some((value, is_used)) = self.loaded.get(key) else {
            return self.learnt.lock().get(key).cloned();
        };
        is_used.store(true, Ordering::Relaxed);
        Some(value.clone())
    }

    fn rows(&self) -> Vec<(K, V)> {
        let used = self.loaded.iter().filter(|(_, (_, is_used))| is_used.load(Ordering::Relaxed));
        let used = used.map(|(&key, (value, _))| (key, value.clone()));
        used.chain(self.learnt.lock().clone()).collect()
    }
}

pub(crate) struct Index {
    /// Names the index of these paths in the store.
    pub slot: Digest,
    /// What the tables are valid for: this boot, and these bindings.
    era: Digest,
    /// One for each of the workspace's bindings.
    finders: Vec<Finder<'static>>,
    files: Table<Version, Content>,
    /// The packs that have some files end to end, by a hash of those files' digests.
    packs: Table<Digest, Vec<Pack>>,
}

fn hash_all<T: AsRef<[u8]>>(parts: impl Iterator<Item = T>) -> Digest {
    let mut hasher = Hasher::default();
    parts.for_each(|part| [part.as_ref(), b"\0"].iter().for_each(|it| hasher.update(it)));
    hasher.blob().digest
}

impl Index {
    /// `load` gives the bytes that were last stored for a slot.
    pub fn new(selection: &Selection, load: impl FnOnce(Digest) -> Option<Vec<u8>>) -> Self {
        let workspace = &selection.workspace;
        let paths = Vec::from_iter(selection.paths.iter().map(|it| workspace.cwd.join(&it.typed)));
        let slot = hash_all(paths.iter().map(|path| path.as_os_str().as_bytes()));
        let bindings = workspace.bindings(paths.iter());
        let needles = bindings.iter().map(|path| path.as_os_str().as_bytes());
        // After a power loss, a file may have its times and not its bytes.
        let boot = std::fs::read("/proc/sys/kernel/random/boot_id").unwrap_or_default();
        let era = hash_all(needles.clone().chain([&boot[..], b"digestfs index 1"]));
        let finders = needles.map(|needle| Finder::new(needle).into_owned()).collect();
        let decode =
            |bytes: Vec<u8>| postcard::from_bytes(bytes.strip_prefix(era.as_bytes())?).ok();
        let (files, packs) =
            load(slot).filter(|_| !boot.is_empty()).and_then(decode).unwrap_or_default();
        Self { slot, era, finders, files: Table::new(files), packs: Table::new(packs) }
    }

    /// `None` if this command has learnt nothing.
    pub fn encode(&self) -> Option<Vec<u8>> {
        let newest = self.files.learnt.lock().keys().map(|version| version.changed).max();
        if newest.is_none() && self.packs.learnt.lock().is_empty() {
            return None;
        }
        let bytes = postcard::to_extend(
            &(self.files.rows(), self.packs.rows()),
            self.era.as_bytes().to_vec(),
        );
        // A write within the same tick would leave a file's times as they are.
        newest.inspect(|&time| clock::await_file_time(time.into()));
        bytes.ok()
    }

    pub(super) fn known(&self, stat: &Stat) -> Option<Content> {
        self.files.get(&stat.version)
    }

    pub(super) fn record(&self, stat: &Stat, content: Content) {
        // Where times are whole seconds, a later write may yet get the same one.
        let changed = stat.version.changed;
        if stat.has_change_time && (changed.nanos != 0 || age(changed) > Duration::from_secs(2)) {
            self.files.learnt.lock().insert(stat.version, content);
        }
    }

    fn key_of(files: impl Iterator<Item = Blob>) -> Digest {
        hash_all(files.filter(|blob| blob.size > 0).map(|blob| *blob.digest.as_bytes()))
    }

    /// The packs that were last seen to have `files` end to end.
    pub(super) fn packs(&self, files: impl Iterator<Item = Blob>) -> Option<Vec<Pack>> {
        self.packs.get(&Self::key_of(files))
    }

    pub(super) fn record_packs(&self, files: impl Iterator<Item = Blob>, packs: &[Pack]) {
        let key = Self::key_of(files);
        self.packs.learnt.lock().insert(key, packs.into());
    }

    /// The bindings whose bits are set.
    pub(super) fn mentioned(&self, mentions: u8) -> Vec<String> {
        let found = self.finders.iter().enumerate().filter(|(bit, _)| mentions & 1 << bit != 0);
        found.map(|(_, finder)| String::from_utf8_lossy(finder.needle()).into()).collect()
    }

    pub(super) fn mentions(&self, bytes: &[u8]) -> u8 {
        let found = self.finders.iter().enumerate().filter(|(_, it)| it.find(bytes).is_some());
        found.fold(0, |mentions, (bit, _)| mentions | 1 << bit)
    }

    pub(super) fn examiner(&self) -> Examiner<'_> {
        Examiner { index: self, hasher: Hasher::default(), mentions: 0, tail: Vec::new() }
    }

    /// What the file at `path`, which was listed with `stat`, holds. `None` if it has vanished.
    pub(super) fn content(&self, path: &Path, stat: &Stat) -> Result<Option<(Content, Stat)>> {
        if let Some(content) = self.known(stat) {
            return Ok(Some((content, *stat)));
        }
        self.read(path, |file, size| {
            let mut examiner = self.examiner();
            let mut reader =
                io::BufReader::with_capacity(size.min(CHUNK as u64) as usize, file.take(size));
            io::copy(&mut reader, &mut examiner).cannot(|| "read it").map(|_| examiner.finish())
        })
    }

    /// Has `read` take the file, whose size it is told, until the file was the same before and after. So its
    /// time belongs to its bytes, though a job may be writing to it. `None` if it has vanished.
    pub(super) fn read(
        &self,
        path: &Path,
        mut read: impl FnMut(&File, u64) -> Result<Content>,
    ) -> Result<Option<(Content, Stat)>> {
        let about = |error: crate::Error| error.about(format_args!("{path:?}"));
        for attempt in 0..MAX_TRIES {
            let Some((file, before)) = skip_if_gone(path, disk::open_file(path).map_err(about))?
            else {
                return Ok(None);
            };
            let_writes_end(&file, before.version.changed);
            failpoint::reach("member-opened");
            let content = read(&file, before.version.size).map_err(about)?;
            if Stat::of_open(&file).map_err(about)?.version == before.version {
                self.record(&before, content);
                return Ok(Some((content, before)));
            }
            thread::sleep(RETRY_PAUSE * attempt.pow(2));
        }
        Err(err!(
            Io,
            "{path:?} keeps changing while it is read; stop its writer, or leave it out with --exclude"
        ))
    }
}

fn age(time: Time) -> Duration {
    SystemTime::from(time).elapsed().unwrap_or_default()
}

/// After this, any write to the file shows in its times.
fn let_writes_end(file: &File, changed: Time) {
    clock::await_file_time(changed.into());
    // On ext4 a read does not wait for a write in progress, but a search for data does.
    if age(changed) < MAX_WRITE && seek(file, SeekFrom::Data(0)).is_ok() {
        let _ = seek(file, SeekFrom::Start(0));
    }
}

/// Works out the [`Content`] of a file that comes in pieces.
pub(super) struct Examiner<'a> {
    index: &'a Index,
    hasher: Hasher,
    mentions: u8,
    /// The end of the bytes so far, where a path may begin that the next piece completes.
    tail: Vec<u8>,
}

impl Examiner<'_> {
    pub fn update(&mut self, bytes: &[u8]) {
        let overlap = self.index.finders.iter().map(|it| it.needle().len()).max().unwrap_or(0);
        self.hasher.update(bytes);
        self.mentions |= self.index.mentions(bytes);
        if !self.tail.is_empty() {
            let joint = [&self.tail, &bytes[..overlap.min(bytes.len())]].concat();
            self.mentions |= self.index.mentions(&joint);
        }
        self.tail.extend(&bytes[bytes.len().saturating_sub(overlap)..]);
        self.tail.drain(..self.tail.len().saturating_sub(overlap));
    }

    pub fn finish(&self) -> Content {
        Content { blob: self.hasher.blob(), mentions: self.mentions }
    }
}

impl io::Write for Examiner<'_> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.update(bytes);
        Ok(bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
