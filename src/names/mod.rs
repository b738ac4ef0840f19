//! Mutable names. Each is known by the hash that is its key on a remote, here too.

pub(crate) mod action_result;
mod purges;
mod save_key;
mod scope;
mod stamp;
mod tool_key;

use std::ffi::{OsStr, OsString};
use std::fmt;
use std::os::unix::ffi::OsStringExt;

use percent_encoding::{CONTROLS, NON_ALPHANUMERIC, percent_decode_str, percent_encode};
use serde::{Deserialize, Serialize};

pub(crate) use purges::Purges;
pub(crate) use save_key::SaveKey;
pub(crate) use scope::Scope;
pub(crate) use stamp::Stamp;
pub(crate) use tool_key::{Space, ToolKey};

use crate::digest::Digest;
use crate::id::Name;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub(crate) enum NameKind {
    /// The only kind that protects its target, and the only one that never leaves its host.
    Pin,
    Ref,
    /// Points at a save's manifest.
    Save,
    /// Lists the newest saves whose keys begin alike.
    Prefix,
    /// For the root of a tree, points at the list of its packs.
    Index,
    /// Points at one of Bazel's action results, which travels in its place.
    Action,
    /// Points at what a build tool has put.
    Tool,
    /// What `key rm --all` has ended in one scope.
    Purge,
}

impl NameKind {
    pub const ALL: [Self; 8] = [
        Self::Pin,
        Self::Ref,
        Self::Save,
        Self::Prefix,
        Self::Index,
        Self::Action,
        Self::Tool,
        Self::Purge,
    ];

    /// What one is called in messages, events and the upload queue, and where its records lie.
    fn words(self) -> (&'static str, &'static str) {
        match self {
            Self::Pin => ("pin", "pins"),
            Self::Ref => ("ref", "refs"),
            Self::Save => ("save", "saves"),
            Self::Prefix => ("prefix", "prefixes"),
            Self::Index => ("index", "indexes"),
            Self::Action => ("action", "ac"),
            Self::Tool => ("key", "keys"),
            Self::Purge => ("purge", "purges"),
        }
    }

    pub fn noun(self) -> &'static str {
        self.words().0
    }

    pub fn directory(self) -> &'static str {
        self.words().1
    }

    /// Whether there may be millions, which are then spread over 256 directories.
    pub fn is_sharded(self) -> bool {
        matches!(self, Self::Action | Self::Tool)
    }

    /// Whether a job writes it in its own scope, where a purge can end it.
    pub fn is_scoped(self) -> bool {
        matches!(self, Self::Save | Self::Action | Self::Tool)
    }

    /// The name of this kind that has `hash`, whatever it is called.
    pub fn at(self, hash: Digest) -> NameKey {
        NameKey { kind: self, hash, text: String::new(), scope: Scope::default(), base: hash }
    }

    /// A pin or a ref.
    pub fn called(self, name: &Name) -> NameKey {
        let name = name.as_os_str().as_encoded_bytes();
        NameKey {
            text: percent_encode(name, &const { CONTROLS.add(b'%') }).to_string(),
            ..self.at(Digest::of([b"digestfs ", self.noun().as_bytes(), b"\0", name].concat()))
        }
    }

    /// The name whose record is the file `name`.
    pub fn filed_as(self, name: &OsStr) -> Option<NameKey> {
        match self {
            Self::Pin => Some(self.called(&Name::new(name).ok()?)),
            _ => Some(self.at(Digest::from_hex(name.as_encoded_bytes())?)),
        }
    }
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(crate) struct NameKey {
    pub kind: NameKind,
    pub hash: Digest,
    /// What the hash stands for, if that is known. For a pin or a ref, which need not be UTF-8, it is percent-encoded.
    pub text: String,
    pub scope: Scope,
    /// The hash that it would have in the fleet's scope.
    pub base: Digest,
}

impl NameKey {
    /// With it, a host tells a digestfs server the base and the scope of a name. Other servers need only the hash.
    pub const HEADER: &str = "digestfs-name";

    pub fn to_header(&self) -> String {
        format!(
            "{} {}",
            self.base,
            percent_encode(self.scope.to_string().as_bytes(), NON_ALPHANUMERIC)
        )
    }

    pub fn from_header(kind: NameKind, text: &str) -> Option<Self> {
        let (base, scope) = text.split_once(' ')?;
        let scope = percent_decode_str(scope).decode_utf8().ok()?.into_owned().try_into().ok()?;
        Some(kind.at(Digest::from_hex(base)?).within(&scope))
    }

    pub fn index_of(root: Digest) -> Self {
        NameKind::Index.at(Digest::of(format!("digestfs saved tree\0{root}")))
    }

    pub fn purges_of(scope: &Scope) -> Self {
        NameKind::Purge.at(Digest::of("digestfs purge\0")).within(scope)
    }

    /// The same name in `scope`.
    pub fn within(self, scope: &Scope) -> Self {
        let scoped = || Digest::of(format!("digestfs scope\0{scope}\0{}", self.base));
        Self {
            hash: if scope.is_root() { self.base } else { scoped() },
            scope: scope.clone(),
            ..self
        }
    }

    /// The same name in each scope that a job in `scope` reads, the nearest first.
    pub fn seen_from(&self, scope: &Scope) -> Vec<Self> {
        scope.and_above().map(|scope| self.clone().within(&scope)).collect()
    }

    /// The same name in one user's private space, or with `None` in the shared one.
    pub fn private_to(self, user: Option<u32>) -> Self {
        let own = |uid| Digest::of(format!("digestfs user\0{uid}\0{}", self.hash));
        Self { hash: user.map_or(self.hash, own), ..self }
    }

    /// As a directory of the mount lists it, if it is a pin, a ref or an action.
    pub fn name(&self) -> OsString {
        match self.text.is_empty() {
            true => self.hash.to_string().into(),
            false => OsString::from_vec(percent_decode_str(&self.text).collect()),
        }
    }

    /// A pin is filed by its name, so that a damaged record still says whose it is.
    pub fn file_name(&self) -> OsString {
        if self.kind == NameKind::Pin { self.name() } else { self.hash.to_string().into() }
    }
}

impl fmt::Display for NameKey {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match (self.kind, Name::new(self.name())) {
            (NameKind::Pin | NameKind::Ref, Ok(name)) => {
                write!(f, "{} \"{name}\"", self.kind.noun())
            }
            _ => write!(f, "{} {}", self.kind.noun(), self.hash),
        }
    }
}
