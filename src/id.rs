//! How people and programs point at things: IDs and names.

use std::ffi::{OsStr, OsString};
use std::fmt;
use std::os::unix::ffi::OsStrExt;
use std::str::FromStr;

use base64::Engine as _;

use crate::digest::Digest;
use crate::error::{Error, Result, err};

/// An object or a tree. It displays as `<hex>` or `trees/<hex>`.
///
/// Parsing takes a digest as people paste it: in either letter case, as `sha256:<hex>`,
/// `sha256-<base64>` or `<hex>/<size>`, as a line of `sha256sum`, or as a path in a mount.
///
/// ```
/// use digestfs::{Digest, Id};
///
/// let id: Id = "sha256-47DEQpj8HBSa+/TImW+5JCeuQeRkm5NMpJWZG3hSuFU=".parse()?;
/// assert_eq!(id, Id::Object(Digest::EMPTY));
/// # Ok::<(), digestfs::Error>(())
/// ```
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Id {
    /// A file's bytes.
    Object(Digest),
    /// A directory and all below it, by the digest of its `Directory` message.
    Tree(Digest),
}

impl Id {
    /// The digest of the object, or of the tree's root.
    pub fn digest(&self) -> Digest {
        match *self {
            Self::Object(digest) | Self::Tree(digest) => digest,
        }
    }

    /// Reads an ID that has nothing before or after it.
    fn from_word(word: &str) -> Option<Self> {
        let hex = |text: &str| Digest::from_hex(text.to_ascii_lowercase());
        if let Some((algorithm, rest)) = word.split_at_checked("sha256:".len()) {
            if algorithm.eq_ignore_ascii_case("sha256:") {
                return Self::from_word(rest);
            }
            if algorithm.eq_ignore_ascii_case("sha256-") {
                let base64 = base64::engine::general_purpose::STANDARD_NO_PAD;
                let bytes = base64.decode(rest.trim_end_matches('=')).ok();
                let digest = bytes.and_then(|bytes| <[u8; 32]>::try_from(bytes).ok());
                if let Some(digest) = digest.map(Digest::from).or_else(|| hex(rest)) {
                    return Some(Self::Object(digest));
                }
            }
        }
        let is_size = |text: &str| hex(text).is_none() && text.parse::<u64>().is_ok();
        let mut parts = word.trim_end_matches('/').rsplit('/').peekable();
        let has_size = parts.next_if(|last| is_size(last)).is_some();
        let digest = hex(parts.next()?)?;
        match parts.next() {
            // In a path through a mount, that number is a file in the tree.
            Some("trees") if has_size && parts.peek().is_some() => None,
            None | Some("by-digest" | "exec") => Some(Self::Object(digest)),
            Some("trees") => Some(Self::Tree(digest)),
            Some(_) => None,
        }
    }
}

impl FromStr for Id {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let line = text.trim_start_matches('\u{feff}').trim();
        // sha256sum starts a line with a backslash if it had to escape the file's name.
        let line = line.strip_prefix('\\').unwrap_or(line);
        let first = line.split_whitespace().next().unwrap_or_default();
        // `sha256sum --tag` and OpenSSL put the digest last.
        let tagged = ["SHA256 (", "SHA256(", "SHA2-256("].iter().any(|tag| line.starts_with(tag));
        let last = line.rsplit_once("= ").filter(|_| tagged).map(|(_, digest)| digest);
        let candidates = [Some(first), Some(line), last];
        candidates.into_iter().flatten().find_map(Self::from_word).ok_or_else(|| {
            let shown: String = line.chars().take(100).collect();
            let cause = if first.bytes().all(|byte| byte.is_ascii_hexdigit()) {
                format!("it has {} hex digits, and a SHA-256 has 64", first.len())
            } else {
                "expected a SHA-256".to_owned()
            };
            err!(
                Invalid,
                "{shown:?} is not an ID: {cause}; write <hex>, sha256:<hex>, sha256-<base64>, \
                 <hex>/<size> or trees/<hex>"
            )
        })
    }
}

impl FromStr for Digest {
    type Err = Error;

    /// Takes all the spellings that [`Id`] takes.
    fn from_str(text: &str) -> Result<Self> {
        text.parse::<Id>().map(|id| id.digest())
    }
}

impl From<Digest> for Id {
    fn from(digest: Digest) -> Self {
        Self::Object(digest)
    }
}

impl fmt::Display for Id {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Object(digest) => write!(f, "{digest}"),
            Self::Tree(digest) => write!(f, "trees/{digest}"),
        }
    }
}

impl serde::Serialize for Id {
    fn serialize<S: serde::Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_str(self)
    }
}

impl<'de> serde::Deserialize<'de> for Id {
    fn deserialize<D: serde::Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        String::deserialize(deserializer)?.parse().map_err(serde::de::Error::custom)
    }
}

/// The longest path component that Linux filesystems take, in bytes.
pub(crate) const NAME_MAX: usize = 255;

/// The name of a pin or a ref: any one path component.
#[derive(
    Clone, Debug, PartialEq, Eq, Hash, PartialOrd, Ord, serde::Serialize, serde::Deserialize,
)]
#[serde(try_from = "OsString")]
pub struct Name(OsString);

impl Name {
    /// Checks that `name` is one path component.
    pub fn new(name: impl AsRef<OsStr>) -> Result<Self> {
        let name = name.as_ref();
        match component_fault(name.as_bytes()) {
            None => Ok(Self(name.to_owned())),
            Some(fault) => Err(err!(Invalid, "{name:?} cannot be a name: {fault}")),
        }
    }

    /// The name as a file name.
    pub fn as_os_str(&self) -> &OsStr {
        &self.0
    }
}

impl TryFrom<OsString> for Name {
    type Error = Error;

    fn try_from(name: OsString) -> Result<Self> {
        Self::new(name)
    }
}

/// Control characters are escaped, so a name never spans lines.
impl fmt::Display for Name {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write_on_one_line(&self.0, f)
    }
}

pub(crate) fn write_on_one_line(text: &OsStr, f: &mut fmt::Formatter<'_>) -> fmt::Result {
    text.to_string_lossy().chars().try_for_each(|c| match c.is_control() {
        true => write!(f, "{}", c.escape_default()),
        false => write!(f, "{c}"),
    })
}

/// Why `name` is not one path component, if it is not.
pub(crate) fn component_fault(name: &[u8]) -> Option<&'static str> {
    match name {
        b"" => Some("it is empty"),
        b"." | b".." => Some("that is how a directory refers to itself or its parent"),
        _ if name.len() > NAME_MAX => Some("it is longer than 255 bytes"),
        _ if name.contains(&b'/') => Some("it must be one path component, without a slash"),
        _ if name.contains(&0) => Some("it contains a NUL"),
        _ => None,
    }
}
