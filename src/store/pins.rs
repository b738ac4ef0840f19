//! Reading all pins as they were at one instant.

use super::Store;
use super::bins::Bin;
use super::names::{NameKey, Record};
use crate::error::Result;
use crate::id::Name;

impl Store {
    /// All pins as they were at one instant, and [`Self::edits`] of that instant.
    pub fn read_pins(&self) -> Result<(u64, Vec<(Name, Record)>)> {
        let _frozen = self.edit(Bin::Pins)?;
        let mut pins = Vec::new();
        for key in self.name_keys(Bin::Pins)? {
            if let (Some(record), NameKey::Pin(name)) = (self.read_name(&key)?, key) {
                pins.push((name, record));
            }
        }
        Ok((self.edits(Bin::Pins), pins))
    }
}
