//! The fixed directories of a mount.

use std::ffi::OsStr;

use crate::digest::Digest;
use crate::id::Name;
use crate::names::{NameKey, NameKind};

#[derive(
    Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, serde::Serialize, serde::Deserialize,
)]
pub(super) enum MountDir {
    Root,
    ByDigest,
    Exec,
    Trees,
    Staging,
    Refs,
    Pins,
    Bazel,
    BazelCas,
    BazelAc,
    BazelTmp,
    BazelGc,
    CasShard(u8),
    AcShard(u8),
}

/// What a name means in a directory that holds files.
pub(super) enum Meaning {
    Object(Digest),
    /// A name that shows as a symlink.
    Link(NameKey),
    /// A name that shows as a file with its content.
    Content(NameKey),
    Scratch,
    Nothing,
}

/// Each with its parent and its name. The index is the inode number less one.
const NAMED: [(MountDir, MountDir, &str); 12] = [
    (MountDir::Root, MountDir::Root, ""),
    (MountDir::ByDigest, MountDir::Root, "by-digest"),
    (MountDir::Exec, MountDir::Root, "exec"),
    (MountDir::Trees, MountDir::Root, "trees"),
    (MountDir::Staging, MountDir::Root, "staging"),
    (MountDir::Refs, MountDir::Root, "refs"),
    (MountDir::Pins, MountDir::Root, "pins"),
    (MountDir::Bazel, MountDir::Root, "bazel"),
    (MountDir::BazelCas, MountDir::Bazel, "cas"),
    (MountDir::BazelAc, MountDir::Bazel, "ac"),
    (MountDir::BazelTmp, MountDir::Bazel, "tmp"),
    (MountDir::BazelGc, MountDir::Bazel, "gc"),
];
const CAS_SHARDS: u64 = 0x100;
const AC_SHARDS: u64 = 0x200;
/// Inode numbers from here on are not those of these directories.
pub(super) const FIRST_FREE_INO: u64 = 0x300;

impl MountDir {
    pub fn from_ino(ino: u64) -> Option<Self> {
        match ino {
            FIRST_FREE_INO.. | 0 => None,
            AC_SHARDS.. => Some(Self::AcShard(ino as u8)),
            CAS_SHARDS.. => Some(Self::CasShard(ino as u8)),
            _ => NAMED.get(ino as usize - 1).map(|&(dir, ..)| dir),
        }
    }

    pub fn ino(self) -> u64 {
        match self {
            Self::CasShard(shard) => CAS_SHARDS + u64::from(shard),
            Self::AcShard(shard) => AC_SHARDS + u64::from(shard),
            _ => 1 + NAMED.iter().take_while(|&&(dir, ..)| dir != self).count() as u64,
        }
    }

    pub fn parent(self) -> Self {
        match self {
            Self::CasShard(_) => Self::BazelCas,
            Self::AcShard(_) => Self::BazelAc,
            _ => NAMED[self.ino() as usize - 1].1,
        }
    }

    /// The directories in this one.
    pub fn children(self, bazel: bool) -> Vec<(String, Self)> {
        let shards =
            |make: fn(u8) -> Self| (0..=255).map(|hh| (format!("{hh:02x}"), make(hh))).collect();
        match self {
            Self::BazelCas => shards(Self::CasShard),
            Self::BazelAc => shards(Self::AcShard),
            _ => NAMED[1..]
                .iter()
                .filter(|&&(dir, parent, _)| parent == self && (bazel || dir != Self::Bazel))
                .map(|&(dir, _, name)| (name.to_owned(), dir))
                .collect(),
        }
    }

    pub fn child(self, name: &OsStr, bazel: bool) -> Option<Self> {
        self.children(bazel)
            .into_iter()
            .find(|(child, _)| name == child.as_str())
            .map(|(_, dir)| dir)
    }

    /// The kind of name and the shard that it shows, if any.
    pub fn names(self) -> Option<(NameKind, u8)> {
        match self {
            Self::Refs => Some((NameKind::Ref, 0)),
            Self::Pins => Some((NameKind::Pin, 0)),
            Self::AcShard(shard) => Some((NameKind::Action, shard)),
            _ => None,
        }
    }

    pub fn meaning(self, name: &OsStr) -> Meaning {
        match (self, Digest::from_hex(name.as_encoded_bytes())) {
            (Self::Refs | Self::Pins, _)
                if let (Some((kind, _)), Ok(name)) = (self.names(), Name::new(name)) =>
            {
                Meaning::Link(kind.called(&name))
            }
            (Self::AcShard(shard), Some(hash)) if hash.shard() == shard => {
                Meaning::Content(NameKind::Action.at(hash))
            }
            (Self::ByDigest | Self::Exec, Some(digest)) => Meaning::Object(digest),
            (Self::CasShard(shard), Some(digest)) if digest.shard() == shard => {
                Meaning::Object(digest)
            }
            // rsync writes beside its target, under a name with a dot.
            (Self::ByDigest, None) if name.as_encoded_bytes().starts_with(b".") => Meaning::Scratch,
            // Older Bazels write in the root of their cache, and any may lock `gc/lock`.
            (Self::Staging | Self::BazelTmp | Self::Bazel | Self::BazelGc, _) => Meaning::Scratch,
            _ => Meaning::Nothing,
        }
    }

    pub fn is_writable(self) -> bool {
        !matches!(self, Self::Root | Self::Exec | Self::Trees)
    }
}
