//! The key of a save, and the names that it has here and on a remote.

use std::fmt;
use std::str::FromStr;

use serde::{Deserialize, Serialize};

use super::{NameKey, NameKind};
use crate::digest::Digest;
use crate::error::{Error, Result, err};

/// In bytes, as it is typed.
const MAX_LEN: usize = 512;
/// How many hex digits of a hash `--key-from` appends.
const HASH_DIGITS: usize = 32;
/// A remote cannot be listed, so this many prefixes of a key are names too.
const MAX_PREFIXES: usize = 16;
const SEPARATORS: [char; 2] = ['/', '-'];

/// UTF-8 without control characters.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(try_from = "String")]
pub(crate) struct SaveKey(String);

impl SaveKey {
    /// A key that may yet get a hash appended.
    pub fn typed(text: &str) -> Result<Self> {
        Self::within(text.into(), MAX_LEN)
    }

    fn within(text: String, longest: usize) -> Result<Self> {
        let fault = match text.chars().find(|c| c.is_control()) {
            Some(control) => format!("it has the control character {control:?}; remove that"),
            None if text.is_empty() => "it is empty; is a variable unset?".into(),
            None if text.len() > longest => "it is longer than the limit of 512 bytes".into(),
            None => return Ok(Self(text)),
        };
        Err(err!(Invalid, "{text:?} cannot be a key: {fault}"))
    }

    pub fn with_hash(&self, hash: Digest) -> Self {
        Self(format!("{self}{:.HASH_DIGITS$}", hash.to_string()))
    }

    /// Whether it is `typed` with a hash appended.
    pub fn is_hashed(&self, typed: &Self) -> bool {
        self.0.strip_prefix(&typed.0).is_some_and(|hash| hash.len() == HASH_DIGITS)
    }

    pub fn as_str(&self) -> &str {
        &self.0
    }

    /// Whether, as a fallback, it stands for all keys that begin so.
    pub fn is_prefix(&self) -> bool {
        self.0.ends_with(SEPARATORS)
    }

    /// Those by which it is found, the shortest first.
    pub fn prefixes(&self) -> impl Iterator<Item = Self> {
        let ends = self.0.match_indices(SEPARATORS).take(MAX_PREFIXES);
        ends.map(|(end, _)| Self(self.0[..=end].into()))
    }

    /// What was typed, if a hash was appended.
    pub fn stem(&self) -> Option<Self> {
        self.0.get(..self.0.len().checked_sub(HASH_DIGITS)?)?.parse().ok()
    }

    pub fn name(&self) -> NameKey {
        let hash = Digest::of(format!("digestfs save\0{}", Digest::of(&self.0)));
        NameKey { text: self.0.clone(), ..NameKind::Save.at(hash) }
    }

    /// The name that lists the saves whose keys begin so.
    pub fn as_prefix(&self) -> NameKey {
        NameKind::Prefix.at(Digest::of(format!("digestfs save prefix\0{self}")))
    }
}

impl TryFrom<String> for SaveKey {
    type Error = Error;

    fn try_from(text: String) -> Result<Self> {
        Self::within(text, MAX_LEN + HASH_DIGITS)
    }
}

impl FromStr for SaveKey {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        text.to_owned().try_into()
    }
}

impl fmt::Display for SaveKey {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}
