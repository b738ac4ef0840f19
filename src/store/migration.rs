//! Taking a store of format 1 or 2 to format 3. Those filed each kind of name in a way of its own.
//!
//! The directory `migration/` is made first, and removed last. In between, `format` says 3, which keeps older programs
//! out, and every step can be done again. So the next command goes on where one was killed.

use std::collections::BTreeMap;
use std::ffi::{OsStr, OsString};
use std::io::Write;
use std::time::SystemTime;

use rustix::fs::{FlockOperation, OFlags, flock};
use serde::Deserialize;

use super::dir::attempt;
use super::locks::RANGE;
use super::{Area, Dir, FORMAT, LOCK_TIMEOUT, OTHER_FORMAT, RUN, Record, STAGING, Upload, format};
use crate::backoff::Backoff;
use crate::digest::{Blob, Digest};
use crate::error::{Context, Result, err};
use crate::id::Name;
use crate::names::action_result::Link;
use crate::names::{NameKey, NameKind, SaveKey};
use crate::os::lock_range;
use crate::route::Route;

const MIGRATION: &str = "migration";
/// Their names are filed anew. `relayed` gathers the refs that lay among the tools' keys.
const MOVED: [&str; 5] = ["refs", "saves", "own-saves", "saved-trees", "relayed"];
/// In words of the old `run/state`: how many stay, and where the slots began, of three words each.
const KEPT_WORDS: u64 = 34;
const OLD_SLOTS: u64 = 36 + 5 * 516;
/// How many records share a sync.
const BATCH: usize = 1024;

#[derive(Deserialize)]
struct OldRecord {
    #[serde(flatten)]
    record: Record,
    label: Option<Label>,
}

#[derive(Deserialize)]
struct Label {
    key: String,
    written: SystemTime,
    size: Option<u64>,
    #[serde(default)]
    route: Route,
}

/// New records, each with its last use.
type Records = BTreeMap<NameKey, (Record, SystemTime)>;

pub(super) fn migrate(root: &Dir) -> Result<()> {
    let is_due = || Ok(format::version(root)? != Some(FORMAT) || root.stat(MIGRATION)?.is_some());
    let (path, mut backoff) = (root.path(), Backoff::new(LOCK_TIMEOUT));
    while is_due()? {
        let lock = root.require_dir(".")?;
        if flock(&lock, FlockOperation::NonBlockingLockExclusive).is_err() {
            if !backoff.wait() {
                return Err(err!(
                    Stuck,
                    "another process is migrating {path:?}; try again once it is done"
                ));
            }
        } else if is_due()? {
            fence(root)?;
            convert(root).map_err(|error| {
                let cure = "nothing is lost, and once that is mended the next command goes on";
                error.about(format_args!("migrating {path:?}")).cure(cure).into_final()
            })?;
            log::warn!(
                "migrated the store {path:?} to format {FORMAT}, which older releases cannot open"
            );
        }
    }
    Ok(())
}

/// Makes sure that no older program has the store open, or will.
fn fence(root: &Dir) -> Result<()> {
    refuse_if_open(root)?;
    let Some(old @ ..FORMAT) = format::version(root)? else { return Ok(()) };
    root.make_dir(MIGRATION).and_then(|()| root.sync())?;
    format::set_version(root, FORMAT)?;
    // One may have started since the first look.
    refuse_if_open(root).or_else(|error| {
        format::set_version(root, old).and_then(|()| root.remove(MIGRATION)).and(Err(error))
    })
}

/// No process of this format has a slot yet, so any that has one is older.
fn refuse_if_open(root: &Dir) -> Result<()> {
    let Some((slots, _)) = root.open("run/locks.12")? else { return Ok(()) };
    let lock = lock_range(&slots, libc::F_OFD_GETLK, libc::F_WRLCK, 0, 0);
    let lock = lock.cannot(|| "look for the store's locks")?;
    if libc::c_int::from(lock.l_type) == libc::F_UNLCK {
        return Ok(());
    }
    let word = OLD_SLOTS + 3 * (lock.l_start as u64 / RANGE);
    let state = root.read("run/state", 8 * (word + 1))?.unwrap_or_default();
    let pid = state.as_chunks().0.get(word as usize).map_or(0, |&it| u64::from_ne_bytes(it) as u32);
    let error = err!(
        Invalid,
        "process {pid} is of an older release and has {:?} open, so the store cannot move to format {FORMAT}; \
         stop that process, and start it again with this release",
        root.path()
    );
    Err(error.with_errno(OTHER_FORMAT))
}

fn convert(root: &Dir) -> Result<()> {
    let old = root.require_dir(MIGRATION)?;
    for name in MOVED.map(OsStr::new) {
        match (old.stat(name)?, root.stat(name)?) {
            (None, Some(_)) => root.rename(name, &old, name)?,
            _ => old.make_dir(name)?,
        }
    }
    root.sync_filesystem()?;
    MOVED.into_iter().try_for_each(|name| set_damaged_aside(root, &old, name))?;
    (0..=u8::MAX).try_for_each(|shard| convert_keys(root, &old, shard))?;
    let mut records = refs(&old)?;
    records.append(&mut saves(&old)?);
    install(root, &old, records)?;

    if let Some(state) = root.read("run/state", 8 * KEPT_WORDS)? {
        old.remove("state")?;
        old.write_to("state", &state, &root.require_dir(RUN)?, "state")?;
    }
    root.sync_filesystem()?;
    // In one step. If the removal is cut short, the rest is swept as what a dead writer left.
    let (staging, name) = (root.require_dir(STAGING)?, OsStr::new(MIGRATION));
    root.rename(name, &staging, name).and_then(|()| root.sync())?;
    staging.remove(name)
}

fn set_damaged_aside(root: &Dir, old: &Dir, directory: &str) -> Result<()> {
    let dir = old.require_dir(directory)?;
    for name in dir.names()?.collect::<Result<Vec<_>>>()? {
        if serde_json::from_slice::<OldRecord>(&dir.read(&name, 8192)?.unwrap_or_default()).is_err()
        {
            log::warn!(
                "the record of {name:?} in {directory}/ is damaged, and goes into quarantine"
            );
            let kept_as = format!("{directory}.{}", Digest::of(name.as_encoded_bytes()));
            dir.rename(&name, &root.require_dir(Area::Quarantine.path())?, kept_as.as_ref())?;
        }
    }
    Ok(())
}

/// A record with its file's name, its label's size, and its last use.
type Found = (OsString, Record, Option<u64>, SystemTime);

/// The records in `parent`/`name` that can be parsed.
fn read_all(parent: &Dir, name: impl AsRef<std::path::Path>) -> Result<Vec<Found>> {
    let (Some(dir), mut all) = (parent.dir(name)?, Vec::new()) else { return Ok(Vec::new()) };
    for name in dir.names()? {
        let name = name?;
        if let Some((bytes, meta)) = dir.read_with_meta(name.as_ref(), 8192)?
            && let Ok(OldRecord { record, label }) = serde_json::from_slice(&bytes)
        {
            let (record, size) = match label {
                Some(Label { key, written, size, route }) => {
                    (Record { key, written, route, ..record }, size)
                }
                None => (
                    Record { written: meta.used, is_untimed: record.synced.is_some(), ..record },
                    None,
                ),
            };
            all.push((name, record, size, meta.used));
        }
    }
    Ok(all)
}

/// Rewrites one shard in place, since a second copy of all tools' keys might not fit.
fn convert_keys(root: &Dir, old: &Dir, shard: u8) -> Result<()> {
    let (area, mut records) = (Area::Names(NameKind::Tool, shard), Records::new());
    for (name, record, size, used) in read_all(root, area.path())? {
        // One without the size is converted already.
        let (Some(key), Some(size)) = (area.key(&name), size) else { continue };
        let dir = root.require_dir(area.path())?;
        let requeue = |kind| {
            let Some(queue) = root.dir(Area::Uploads.path())? else { return Ok(()) };
            let (from, to) =
                (Upload::from(&key).file_name(), Upload::Name(kind, key.hash).file_name());
            queue.stat(&from)?.map_or(Ok(()), |_| queue.rename(&from, &queue, &to))
        };
        match Link::at(&record.key, Blob { digest: record.target.digest(), size }) {
            Some(Link::Tool(tool_key, note, _)) => {
                records.insert(
                    key,
                    (
                        Record {
                            key: tool_key.to_string(),
                            note,
                            size,
                            is_untimed: record.synced.is_some(),
                            ..record
                        },
                        used,
                    ),
                );
            }
            Some(Link::Ref(..)) => {
                requeue(NameKind::Ref)?;
                dir.rename(&name, &old.require_dir("relayed")?, &name)?;
            }
            // It names a tree's packs. Each member of such a tree is here under its own key too.
            _ => dir.remove(&name)?,
        }
    }
    install(root, old, records)
}

fn refs(old: &Dir) -> Result<Records> {
    let mut by_hash = BTreeMap::new();
    for (name, record, _, used) in read_all(old, "refs")? {
        let NameKey { hash, text: key, .. } = NameKind::Ref.called(&Name::new(name)?);
        by_hash.insert(hash, (Record { key, ..record }, used));
    }
    // What another host had sent was newer than the ref that it was to replace.
    for (name, sent, _, used) in read_all(old, "relayed")? {
        let link = Link::at(&sent.key, Blob { digest: sent.target.digest(), size: 0 });
        if let (Some(hash), Some(Link::Ref(target, _))) = (digest_in(&name), link) {
            let (key, owner) =
                by_hash.remove(&hash).map(|(it, _)| (it.key, it.owner)).unwrap_or_default();
            by_hash.insert(hash, (Record { target, key, owner, ..sent }, used));
        }
    }
    Ok(by_hash.into_iter().map(|(hash, record)| (NameKind::Ref.at(hash), record)).collect())
}

fn saves(old: &Dir) -> Result<Records> {
    let mut records = Records::new();
    for (directory, is_private) in [("saves", false), ("own-saves", true)] {
        for (_, save, _, used) in read_all(old, directory)? {
            let Ok(key) = save.key.parse::<SaveKey>() else { continue };
            let (user, save) = (save.owner.filter(|_| is_private), Record { is_private, ..save });
            let name = key.name().private_to(user);
            for prefix in key.prefixes().map(|prefix| prefix.as_prefix().private_to(user)) {
                let empty = || (save.derived(&prefix), used);
                records.entry(prefix.clone()).or_insert_with(empty).0.list_save(name.hash, &save);
            }
            records.insert(name, (save, used));
        }
    }
    for (name, record, _, used) in read_all(old, "saved-trees")? {
        let Some(index) = digest_in(&name).map(NameKey::index_of) else { continue };
        let record = Record { is_private: record.owner.is_some(), ..record }.derived(&index);
        records.insert(index, (record, used));
    }
    Ok(records)
}

fn digest_in(name: &OsStr) -> Option<Digest> {
    Digest::from_hex(name.as_encoded_bytes())
}

/// No record takes its place before its bytes are on disk.
fn install(root: &Dir, old: &Dir, records: Records) -> Result<()> {
    for batch in Vec::from_iter(records).chunks(BATCH) {
        for (number, (_, (record, used))) in batch.iter().enumerate() {
            let (name, bytes) = (number.to_string(), record.encode()?);
            let mut file = old.open_writable(&name, OFlags::CREATE | OFlags::TRUNC)?;
            let write = || file.write_all(&bytes).and_then(|()| file.set_modified(*used));
            attempt("write", || old.path().join(&name), write)?;
        }
        root.sync_filesystem()?;
        for (number, (key, _)) in batch.iter().enumerate() {
            let dir = root.require_dir(Area::from(key).path())?;
            old.rename(number.to_string().as_ref(), &dir, &key.file_name())?;
        }
    }
    Ok(())
}
