//! Temporary roots: growing lists of protected objects, for more of them than one could hold singly.
//!
//! A temporary root is a file of digest prefixes in `staging/`, which counts while its key is held.

use std::collections::{HashMap, HashSet};
use std::fs::File;
use std::os::unix::fs::FileExt;
use std::sync::Arc;

use rustix::fs::OFlags;

use super::Store;
use super::counters::Counter;
use super::dir::{Meta, attempt};
use super::locks::{Domain, Hold, LockKey, Opener, Process};

use super::STAGING;
use crate::digest::Digest;
use crate::error::Result;

/// The low bits of a key tell apart the temporary roots of one family.
const MEMBER_BITS: u32 = 14;

pub(crate) struct TempRoot {
    store: Arc<Store>,
    name: String,
    file: File,
    len: u64,
    key: LockKey,
    hold: Hold,
}

impl Store {
    fn temp_root_name(&self, slot: usize, key: LockKey) -> String {
        self.file_name(slot, format_args!("claim-{:x}", key.number()))
    }

    fn open_temp_root(&self, slot: usize, key: LockKey) -> Result<Option<(File, Meta)>> {
        let staging = self.staging_dir()?;
        if let Some(opened) = staging.open(self.temp_root_name(slot, key))? {
            return Ok(Some(opened));
        }
        // The slot may have lost its token to garbage.
        let suffix = format!(".claim-{:x}", key.number());
        for name in staging.names()? {
            let name = name?;
            if name.as_encoded_bytes().ends_with(suffix.as_bytes()) {
                return staging.open(name);
            }
        }
        Ok(None)
    }

    pub fn begin_temp_root(self: &Arc<Self>) -> Result<TempRoot> {
        self.begin_temp_root_in(fastrand::u64(..))
    }

    /// The prefixes in all temporary roots of `family`, whichever process has them.
    pub fn prefixes_of_family(&self, family: u64) -> Result<Vec<u64>> {
        let (wanted, mut prefixes) = (key_in(family, 0).number() >> MEMBER_BITS, Vec::new());
        for (key, process) in self.locks.holders(Domain::TempRoot)? {
            if key.number() >> MEMBER_BITS == wanted {
                prefixes.extend(self.read_temp_root(process, key, 0)?);
            }
        }
        Ok(prefixes)
    }

    /// Its prefixes after the first `known`.
    fn read_temp_root(&self, process: Process, key: LockKey, known: u64) -> Result<Vec<u64>> {
        let Some((file, meta)) = self.open_temp_root(process.slot, key)? else {
            return Ok(Vec::new());
        };
        let mut bytes = vec![0; (meta.size / 8).saturating_sub(known) as usize * 8];
        let path = || self.root.path().join(STAGING).join(self.temp_root_name(process.slot, key));
        attempt("read", path, || file.read_exact_at(&mut bytes, 8 * known))?;
        Ok(bytes.as_chunks().0.iter().copied().map(u64::from_be_bytes).collect())
    }

    pub fn begin_temp_root_in(self: &Arc<Self>, family: u64) -> Result<TempRoot> {
        let key = key_in(family, self.next_number(Counter::TempRoots));
        let (name, hold) = (self.temp_root_name(self.locks.slot, key), self.locks.hold(key)?);
        let file = self.staging_dir()?.open_writable(&name, OFlags::CREATE | OFlags::EXCL)?;
        Ok(TempRoot { store: self.clone(), name, file, len: 0, key, hold })
    }

    /// Goes on with the temporary root of an earlier worker.
    pub fn resume_temp_root(self: &Arc<Self>, number: u64) -> Result<TempRoot> {
        let key = LockKey::numbered(Domain::TempRoot, number);
        let name = self.temp_root_name(self.locks.slot, key);
        let file = self.staging_dir()?.open_writable(&name, OFlags::empty())?;
        let len =
            attempt("stat", || self.root.path().join(STAGING).join(&name), || Meta::of(&file))?
                .size;
        self.resume_file(&name, 0);
        Ok(TempRoot {
            store: self.clone(),
            name,
            file,
            len,
            key,
            hold: self.locks.resume_hold(key),
        })
    }
}

fn key_in(family: u64, member: u64) -> LockKey {
    LockKey::numbered(Domain::TempRoot, family << MEMBER_BITS | member & ((1 << MEMBER_BITS) - 1))
}

impl TempRoot {
    /// What [`Store::resume_temp_root`] takes.
    pub fn number(&self) -> u64 {
        self.key.number()
    }

    pub fn name_opener(&self, thread: u32) -> Option<Opener> {
        self.hold.name_opener(thread)
    }

    /// Protects each of `digests` that the caller holds when this returns, or at any time after.
    pub fn extend(&mut self, digests: impl Iterator<Item = Digest>) -> Result<()> {
        self.add_prefixes(digests.map(|digest| digest.prefix()))
    }

    pub fn add_prefixes(&mut self, prefixes: impl Iterator<Item = u64>) -> Result<()> {
        let bytes: Vec<u8> = prefixes.flat_map(u64::to_be_bytes).collect();
        let path = || self.store.root.path().join(STAGING).join(&self.name);
        attempt("write", path, || self.file.write_all_at(&bytes, self.len))?;
        self.len += bytes.len() as u64;
        Ok(())
    }
}

impl Drop for TempRoot {
    fn drop(&mut self) {
        let _ = self.store.staging_dir().and_then(|staging| staging.remove(&self.name));
    }
}

/// A remover's copy of all temporary roots.
#[derive(Default)]
pub(crate) struct TempRootReader {
    temp_roots: HashMap<u64, ReadTempRoot>,
}

struct ReadTempRoot {
    process: Process,
    read: u64,
    prefixes: HashSet<u64>,
}

impl TempRootReader {
    /// Reads what has been added since the last call.
    pub fn refresh(&mut self, store: &Store) -> Result<()> {
        let live = store.locks.holders(Domain::TempRoot)?;
        self.temp_roots.retain(|number, _| live.iter().any(|(key, _)| key.number() == *number));
        for (key, process) in live {
            let new = || ReadTempRoot { process, read: 0, prefixes: HashSet::new() };
            let temp_root = self.temp_roots.entry(key.number()).or_insert_with(new);
            let more = store.read_temp_root(process, key, temp_root.read)?;
            temp_root.read += more.len() as u64;
            temp_root.prefixes.extend(more);
        }
        Ok(())
    }

    /// Each temporary root's key, its holder, and the prefixes of its digests.
    pub fn temp_roots(&self) -> impl Iterator<Item = (LockKey, Process, &HashSet<u64>)> {
        let key = |number| LockKey::numbered(Domain::TempRoot, number);
        self.temp_roots.iter().map(move |(&number, it)| (key(number), it.process, &it.prefixes))
    }

    pub fn protector_of(&self, digest: Digest) -> Option<Process> {
        let mut temp_roots = self.temp_roots.values();
        temp_roots
            .find(|temp_root| temp_root.prefixes.contains(&digest.prefix()))
            .map(|temp_root| temp_root.process)
    }
}
