//! Reading all pins as they were at one instant, and after that only those that have changed.

use std::collections::{HashMap, HashSet};
use std::time::{Duration, Instant};

use super::{Record, Store};
use crate::error::Result;
use crate::id::Name;
use crate::names::{NameKey, NameKind};
use crate::store::areas::Area;
use crate::store::shared::Word;

/// A record that is replaced by hand moves no version, and other names' versions can hide that.
const REREAD_ALL_AFTER: Duration = Duration::from_secs(10);

/// Pins with the bytes of their records, or with `None` if they have gone.
pub(crate) type PinChanges = Vec<(Name, Option<Vec<u8>>)>;

/// Remembers what the pins' versions were when they were last read.
#[derive(Default)]
pub(crate) struct PinReader {
    /// Each pin's place among the versions.
    places: HashMap<Name, usize>,
    versions: Vec<u64>,
    edits: u64,
    read_all: Option<Instant>,
}

impl PinReader {
    /// The pins that may have changed since the last call, and [`Store::edits`] of this instant.
    pub fn changes(&mut self, store: &Store) -> Result<(u64, PinChanges)> {
        let _frozen = store.edit(Area::PINS)?;
        let edits = store.edits(Area::PINS);
        let versions: Vec<u64> = store.shared.name_versions.iter().map(Word::get).collect();
        // A write moves its version by two. Any other edit is a recount, after who knows what.
        let moves = versions.iter().zip(&self.versions).map(|(now, then)| now.wrapping_sub(*then));
        let writes = moves.fold(0, u64::saturating_add) / 2;
        let is_whole = edits.wrapping_sub(self.edits) > writes
            || self.read_all.is_none_or(|at| at.elapsed() > REREAD_ALL_AFTER);

        let mut changes = PinChanges::new();
        for (name, &place) in &self.places {
            if is_whole || versions[place] != self.versions[place] {
                changes.push((name.clone(), store.pin_bytes(name)?));
            }
        }
        let gone = changes.iter().filter(|(_, bytes)| bytes.is_none()).count();
        if is_whole || (self.places.len() - gone) as u64 != store.entries(Area::PINS) {
            let listed = store.list_area(Area::PINS)?.collect::<Result<HashSet<_>>>()?;
            let listed = listed.iter().filter_map(|name| Name::new(name).ok());
            for name in listed.filter(|name| !self.places.contains_key(name)) {
                let bytes = store.pin_bytes(&name)?;
                changes.push((name, bytes));
            }
        }

        for (name, bytes) in &changes {
            let hash = NameKind::Pin.called(name).hash.prefix();
            match bytes {
                Some(_) => self.places.insert(name.clone(), hash as usize % versions.len()),
                None => self.places.remove(name),
            };
        }
        (self.versions, self.edits) = (versions, edits);
        self.read_all = is_whole.then(Instant::now).or(self.read_all);
        Ok((edits, changes))
    }

    /// Makes the next call give these changes again, and all other pins too.
    pub fn take_back(&mut self, changes: PinChanges) {
        self.places.extend(changes.into_iter().map(|(name, _)| (name, 0)));
        self.read_all = None;
    }
}

impl Store {
    /// The pin's record as it is stored, whether or not it can be parsed.
    pub fn pin_bytes(&self, name: &Name) -> Result<Option<Vec<u8>>> {
        self.root.read(Area::PINS.path().join(name.as_os_str()), 4096)
    }

    /// Whether `key` is a pin whose record cannot be parsed.
    pub fn is_damaged_pin(&self, key: &NameKey) -> Result<bool> {
        let bytes = self.pin_bytes(&Name::new(key.name())?)?;
        Ok(key.kind == NameKind::Pin
            && bytes.is_some_and(|bytes| serde_json::from_slice::<Record>(&bytes).is_err()))
    }

    /// All pins that can be parsed, in order, as they were at one instant.
    pub fn read_pins(&self) -> Result<Vec<(Name, Record)>> {
        let parse = |(name, bytes): (Name, Option<Vec<u8>>)| {
            Some((name, serde_json::from_slice(&bytes?).ok()?))
        };
        let mut pins: Vec<_> =
            PinReader::default().changes(self)?.1.into_iter().filter_map(parse).collect();
        pins.sort_by(|a, b| a.0.cmp(&b.0));
        Ok(pins)
    }
}
