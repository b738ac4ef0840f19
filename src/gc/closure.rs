//! What a tree or a pin covers, as far as that can still be known when it is damaged.
//!
//! Records and directory messages spell digests in hex, so most of them can be read off a damaged
//! one, and a digest with one wrong digit still tells which object it meant.

use std::collections::HashSet;
use std::time::SystemTime;

use crate::clock;
use crate::digest::Digest;
use crate::error::{ErrorKind, Result};
use crate::id::Id;
use crate::names::NameKey;
use crate::pack::Index;
use crate::store::{Area, FileId, Record, Store, object_path};
use crate::tree;

const HEX: usize = 64;
/// Each search for a misspelt digest lists a shard.
const MAX_SEARCHES: usize = 256;

#[derive(Default)]
pub(crate) struct Closure {
    /// In no order, and some more than once.
    pub members: Vec<Digest>,
    pub directories: Vec<Digest>,
    /// Directories that are absent, or whose copy here is damaged.
    pub unread: Vec<(Digest, Option<FileId>)>,
    /// If the tree has packs here, their index. Those are members too, since the others may yet have to be unpacked.
    pub index: Option<Digest>,
}

impl Closure {
    /// Changes nothing in the store. A root that is no tree covers itself.
    pub fn of(store: &Store, root: Digest) -> Result<Self> {
        let (mut closure, mut roots, mut seen) =
            (Self::default(), vec![root], HashSet::from([root]));
        closure.index = index_of(store, root)?;
        if let Some(index) = closure.index {
            let parts = Index::load(store, index)?.map(|it| it.parts()).unwrap_or_default();
            closure.members.extend(parts.iter().map(|part| part.digest).chain([index]));
        }
        while let Some(root) = roots.pop() {
            let mut unread = Vec::new();
            let walked = tree::walk(root, |digest| {
                let mut damaged = None;
                let loaded = tree::load_with(store, digest, |copy| {
                    damaged = Some(copy.meta.id);
                    Ok(())
                })?;
                unread.extend(loaded.is_none().then_some((digest, damaged)));
                Ok(loaded)
            });
            match walked {
                Err(error) if error.kind() == ErrorKind::NotATree => closure.members.push(root),
                walked => {
                    let members = walked?;
                    closure.members.extend(members.sorted_digests());
                    closure.directories.extend(members.directories.iter().chain(&members.unread));
                }
            }
            for &(digest, _) in &unread {
                // Any of these may be a directory.
                let named = salvage_message(store, digest)?;
                roots.extend(named.into_iter().filter(|&digest| seen.insert(digest)));
            }
            closure.unread.append(&mut unread);
        }
        Ok(closure)
    }
}

pub(super) fn index_of(store: &Store, root: Digest) -> Result<Option<Digest>> {
    Ok(store.read_name(&NameKey::index_of(root))?.map(|record| record.target.digest()))
}

pub(crate) struct Pin {
    /// What the record says, if it can be parsed.
    pub target: Option<Id>,
    expires: Option<SystemTime>,
    /// The target, and whatever a damaged record may have meant.
    pub covers: Vec<Id>,
}

impl Pin {
    pub fn from_record(store: &Store, bytes: &[u8]) -> Result<Self> {
        let record = serde_json::from_slice::<Record>(bytes).ok();
        let (target, expires) = record.map_or((None, None), |r| (Some(r.target), r.expires));
        let mut pin = Self { target, expires, covers: target.into_iter().collect() };
        if !pin.is_expired() && !target.map_or(Ok(false), |id| store.has_object(id.digest()))? {
            let meant = salvage(store, bytes)?.into_iter();
            let others = meant.filter(|&digest| Some(digest) != target.map(|id| id.digest()));
            pin.covers.extend(others.map(Id::Tree));
        }
        Ok(pin)
    }

    pub fn is_expired(&self) -> bool {
        clock::has_passed(self.expires)
    }
}

/// What the damaged copies of a directory's message name: the one in place, and then those in
/// quarantine, since that is the way they move.
fn salvage_message(store: &Store, digest: Digest) -> Result<Vec<Digest>> {
    let named_in = |path| match store.root.read(path, tree::MAX_MESSAGE)? {
        Some(bytes) => salvage(store, &bytes),
        None => Ok(Vec::new()),
    };
    let mut named = named_in(object_path(digest))?;
    for name in store.list_area(Area::Quarantine)? {
        let name = name?;
        if Digest::from_stem(&name) == Some(digest) {
            named.extend(named_in(Area::Quarantine.path().join(name))?);
        }
    }
    Ok(named)
}

fn parse(text: &[u8]) -> Option<Digest> {
    Digest::from_hex(str::from_utf8(text).ok()?)
}

/// The digests that `bytes` spell, and the local objects that they spell but for one digit.
fn salvage(store: &Store, bytes: &[u8]) -> Result<Vec<Digest>> {
    let (mut found, mut at, mut searches) = (Vec::new(), 0, 0);
    while let Some(text) = bytes.get(at..at + HEX) {
        let mut faults = text.iter().filter(|byte| !matches!(byte, b'0'..=b'9' | b'a'..=b'f'));
        let spelt = parse(text);
        found.extend(spelt);
        if spelt.map_or(Ok(false), |digest| store.has_object(digest))? {
            at += HEX;
            continue;
        }
        at += 1;
        let is_before_a_digest = || bytes.get(at..at + HEX).and_then(parse).is_some();
        if faults.nth(1).is_none()
            && searches < MAX_SEARCHES
            && (spelt.is_some() || !is_before_a_digest())
        {
            searches += 1;
            found.extend(near(store, text)?);
        }
    }
    Ok(found)
}

/// The local objects whose names differ from `text` in one place.
fn near(store: &Store, text: &[u8]) -> Result<Vec<Digest>> {
    let shard = str::from_utf8(&text[..2]).ok().and_then(|hex| u8::from_str_radix(hex, 16).ok());
    let mut near = shard.map_or(Ok(Vec::new()), |shard| store.list_shard(shard))?;
    near.retain(|digest| digest.to_string().bytes().zip(text).filter(|(a, b)| a != *b).count() < 2);
    for place in 0..2 {
        for &digit in b"0123456789abcdef" {
            let mut guess = text.to_vec();
            guess[place] = digit;
            if let Some(digest) = parse(&guess)
                && store.has_object(digest)?
            {
                near.push(digest);
            }
        }
    }
    Ok(near)
}
