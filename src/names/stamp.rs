//! When, where and in which scope a name was written, as its entry on a remote says it.

use std::time::SystemTime;

use prost::encoding::{WireType, encode_key};
use serde::{Deserialize, Serialize};

use super::Scope;

/// A field that `ActionResult` does not have, so that every reader of that message skips it.
const FIELD: u32 = 2047;
const MAGIC: &[u8] = b"digestfs stamp";
/// The field's key and its length take two bytes each.
const HEAD: usize = 4;
const MAX_LABEL: usize = 255;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Stamp {
    pub written: SystemTime,
    pub scope: Scope,
    pub host: String,
    pub job: String,
}

impl Stamp {
    pub const MAX_SIZE: usize = 4096;

    /// `entry` with this as its last field. That ends in its own length, since an entry may be any bytes.
    pub fn after(&self, mut entry: Vec<u8>) -> Vec<u8> {
        let json = serde_json::to_vec(self).unwrap_or_default();
        let length = json.len() + 2 + MAGIC.len();
        encode_key(FIELD, WireType::LengthDelimited, &mut entry);
        entry.extend([length as u8 | 0x80, (length >> 7) as u8]);
        [&entry[..], &json, &(json.len() as u16).to_le_bytes(), MAGIC].concat()
    }

    /// What [`Self::after`] has joined. Earlier releases and other tools write no stamp.
    pub fn split(entry: &[u8]) -> (&[u8], Option<Self>) {
        let split = || {
            let (rest, &length) = entry.strip_suffix(MAGIC)?.split_last_chunk()?;
            let (rest, json) =
                rest.split_at(rest.len().checked_sub(u16::from_le_bytes(length).into())?);
            let stamp: Self = serde_json::from_slice(json).ok()?;
            let is_plain =
                |label: &String| label.len() <= MAX_LABEL && !label.contains(char::is_control);
            [&stamp.host, &stamp.job].into_iter().all(is_plain).then_some(())?;
            Some((rest.get(..rest.len().checked_sub(HEAD)?)?, Some(stamp)))
        };
        split().unwrap_or((entry, None))
    }
}
