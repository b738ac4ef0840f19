//! The key of a save, and the names that it has here and on a remote.

use std::fmt;
use std::str::FromStr;

use serde::{Deserialize, Serialize};

use super::{NameKey, Namespace};
use crate::digest::Digest;
use crate::error::{Error, Result, err};

/// In bytes, as it is typed.
const LONGEST: usize = 512;
/// How many hex digits of a hash `--key-from` appends.
const HASH_DIGITS: usize = 32;
/// A remote cannot be listed, so it has an entry for each of this many prefixes of a key.
const MOST_PREFIXES: usize = 16;
const SEPARATORS: [char; 2] = ['/', '-'];

/// UTF-8 without control characters.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(try_from = "String")]
pub(crate) struct SaveKey(String);

impl SaveKey {
    /// A key that may yet get a hash appended.
    pub fn typed(text: &str) -> Result<Self> {
        Self::within(text.into(), LONGEST)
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

    /// Those by which a remote finds it.
    pub fn prefixes(&self) -> impl Iterator<Item = Self> {
        let ends = self.0.match_indices(SEPARATORS).take(MOST_PREFIXES);
        ends.map(|(end, _)| Self(self.0[..=end].into()))
    }

    /// Its name among the saves that everyone sees.
    pub fn shared(&self) -> NameKey {
        Namespace::SAVES.key_of(Digest::of(&self.0))
    }

    /// Its name among the saves of one user.
    pub fn own(&self, uid: u32) -> NameKey {
        Namespace::OWN_SAVES.key_of(Digest::of(format!("{uid}\0{self}")))
    }

    /// The remote's entry for the latest save whose key begins so.
    pub fn as_remote_prefix(&self) -> Digest {
        Digest::of(format!("digestfs save prefix\0{self}"))
    }
}

impl TryFrom<String> for SaveKey {
    type Error = Error;

    fn try_from(text: String) -> Result<Self> {
        Self::within(text, LONGEST + HASH_DIGITS)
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
