//! One name in one namespace.

use std::collections::BTreeMap;
use std::ffi::OsStr;
use std::fmt;

use serde::{Deserialize, Serialize};

use super::Namespace;
use crate::digest::Digest;
use crate::id::Name;

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(into = "Tagged", try_from = "Tagged")]
pub(crate) struct NameKey {
    pub namespace: Namespace,
    pub name: Name,
}

impl Namespace {
    /// The key of `name`, if this namespace can have such a name.
    pub fn key(self, name: impl AsRef<OsStr>) -> Option<NameKey> {
        let name = Name::new(name).ok()?;
        let is_digest = || Digest::from_hex(name.as_os_str().as_encoded_bytes()).is_some();
        (!self.is_sharded || is_digest()).then_some(NameKey { namespace: self, name })
    }

    /// The key whose name is `digest`, which any namespace can have.
    pub fn key_of(self, digest: Digest) -> NameKey {
        NameKey { namespace: self, name: Name::of(digest) }
    }
}

impl NameKey {
    /// For a namespace without shards.
    pub fn new(namespace: Namespace, name: Name) -> Self {
        Self { namespace, name }
    }

    /// One digest for each name, which is also its key on a remote.
    pub fn hash(&self) -> Digest {
        let (noun, name) = (self.namespace.noun, self.name.as_os_str().as_encoded_bytes());
        let own = self.namespace.is_sharded.then(|| Digest::from_hex(name)).flatten();
        own.unwrap_or_else(|| Digest::of([b"digestfs ", noun.as_bytes(), b"\0", name].concat()))
    }
}

impl fmt::Display for NameKey {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let quote = if self.namespace.is_sharded { "" } else { "\"" };
        write!(f, "{} {quote}{}{quote}", self.namespace.noun, self.name)
    }
}

/// As the control protocol spells a key: `{"Pin": NAME}`.
type Tagged = BTreeMap<String, Name>;

impl From<NameKey> for Tagged {
    fn from(NameKey { namespace, name }: NameKey) -> Self {
        let (first, rest) = namespace.noun.split_at(1);
        [(first.to_ascii_uppercase() + rest, name)].into()
    }
}

impl TryFrom<Tagged> for NameKey {
    type Error = &'static str;

    fn try_from(mut tagged: Tagged) -> Result<Self, Self::Error> {
        let (noun, name) = tagged.pop_first().ok_or("no name")?;
        Namespace::called(&noun)
            .and_then(|it| it.key(name.as_os_str()))
            .ok_or("no such kind of name")
    }
}
