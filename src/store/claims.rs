//! Claims: growing lists of protected objects, for more of them than one could hold singly.
//!
//! A claim is a file of digest prefixes in `staging/`, which counts while its key is held.

use std::collections::{HashMap, HashSet};
use std::fs::File;
use std::os::unix::fs::FileExt;
use std::sync::Arc;

use derive_new::new;
use rustix::fs::OFlags;

use super::dir::{Meta, attempt};
use super::locks::{Domain, Hold, LockKey, Opener, Process};

use super::{Dir, Locks, STAGING, Session};
use crate::digest::Digest;
use crate::error::Result;
use crate::wait::Wait;

pub(crate) struct Claim {
    claims: Arc<Claims>,
    name: String,
    file: File,
    len: u64,
    key: LockKey,
    hold: Hold,
}

#[derive(new)]
#[new(visibility = "pub(super)")]
pub(crate) struct Claims {
    root: Arc<Dir>,
    locks: Arc<Locks>,
    session: Arc<Session>,
}

impl Claims {
    fn claim_name(&self, slot: usize, key: LockKey) -> String {
        self.session.file_name(slot, format_args!("claim-{:x}", key.number()))
    }

    fn open_claim(&self, slot: usize, key: LockKey) -> Result<Option<(File, Meta)>> {
        let staging = self.session.staging_dir()?;
        if let Some(opened) = staging.open(self.claim_name(slot, key))? {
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

    pub fn begin(self: &Arc<Self>, wait: Wait) -> Result<Claim> {
        let key = LockKey::numbered(Domain::Claim, fastrand::u64(..));
        let (name, hold) = (self.claim_name(self.locks.slot, key), self.locks.hold(*wait, key)?);
        let file =
            self.session.staging_dir()?.open_writable(&name, OFlags::CREATE | OFlags::EXCL)?;
        Ok(Claim { claims: self.clone(), name, file, len: 0, key, hold })
    }

    /// Goes on with the claim of an earlier worker.
    pub fn resume(self: &Arc<Self>, number: u64) -> Result<Claim> {
        let key = LockKey::numbered(Domain::Claim, number);
        let name = self.claim_name(self.locks.slot, key);
        let file = self.session.staging_dir()?.open_writable(&name, OFlags::empty())?;
        let len =
            attempt("stat", || self.root.path().join(STAGING).join(&name), || Meta::of(&file))?
                .size;
        self.session.resume_file(&name, 0);
        Ok(Claim { claims: self.clone(), name, file, len, key, hold: self.locks.resume_hold(key) })
    }
}

impl Claim {
    /// What [`Claims::resume`] takes.
    pub fn number(&self) -> u64 {
        self.key.number()
    }

    pub fn name_opener(&self, thread: u32) -> Option<Opener> {
        self.hold.name_opener(thread)
    }

    /// Protects `digests`, which the caller holds until this returns.
    pub fn extend(&mut self, digests: impl Iterator<Item = Digest>) -> Result<()> {
        let bytes: Vec<u8> = digests.flat_map(|digest| digest.prefix().to_be_bytes()).collect();
        let path = || self.claims.root.path().join(STAGING).join(&self.name);
        attempt("write", path, || self.file.write_all_at(&bytes, self.len))?;
        self.len += bytes.len() as u64;
        Ok(())
    }
}

impl Drop for Claim {
    fn drop(&mut self) {
        let _ = self.claims.session.staging_dir().and_then(|staging| staging.remove(&self.name));
    }
}

/// A remover's copy of all claims.
#[derive(Default)]
pub(crate) struct ClaimReader {
    claims: HashMap<u64, ReadClaim>,
}

struct ReadClaim {
    process: Process,
    bytes_read: u64,
    prefixes: HashSet<u64>,
}

impl ClaimReader {
    /// Reads what has been added since the last call.
    pub fn refresh(&mut self, claims: &Claims) -> Result<()> {
        let live = claims.locks.holders(Domain::Claim)?;
        self.claims.retain(|number, _| live.iter().any(|(key, _)| key.number() == *number));
        for (key, process) in live {
            let Some((file, meta)) = claims.open_claim(process.slot, key)? else { continue };
            let claim = self.claims.entry(key.number()).or_insert_with(|| ReadClaim {
                process,
                bytes_read: 0,
                prefixes: HashSet::new(),
            });
            let mut bytes = vec![0; meta.size.saturating_sub(claim.bytes_read) as usize / 8 * 8];
            let path =
                || claims.root.path().join(STAGING).join(claims.claim_name(process.slot, key));
            attempt("read", path, || file.read_exact_at(&mut bytes, claim.bytes_read))?;
            claim.prefixes.extend(bytes.as_chunks().0.iter().copied().map(u64::from_be_bytes));
            claim.bytes_read += bytes.len() as u64;
        }
        Ok(())
    }

    /// Each claim's key, its holder, and the prefixes of its digests.
    pub fn claims(&self) -> impl Iterator<Item = (LockKey, Process, &HashSet<u64>)> {
        let key = |number| LockKey::numbered(Domain::Claim, number);
        self.claims.iter().map(move |(&number, it)| (key(number), it.process, &it.prefixes))
    }

    pub fn claimant(&self, digest: Digest) -> Option<Process> {
        let mut claims = self.claims.values();
        claims.find(|claim| claim.prefixes.contains(&digest.prefix())).map(|claim| claim.process)
    }
}
