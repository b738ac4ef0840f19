//! Scopes: whose saves and keys a job writes, and whose it reads.

use std::fmt::{self, Write};
use std::str::FromStr;

use serde::{Deserialize, Serialize};

use crate::digest::Digest;
use crate::error::{Error, Result, err};

const MAX_PARTS: usize = 3;
/// Of one part as a bucket spells it. Some servers keep each in a file's name.
const MAX_SPELT: usize = 240;

/// The fleet's, which is the default, or up to three parts below it.
#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(try_from = "String")]
pub(crate) struct Scope(String);

impl Scope {
    /// One of these parts, each of which may be any bytes. Different parts give different scopes.
    pub fn of(parts: &[&[u8]]) -> Self {
        Self(Vec::from_iter(parts.iter().take(MAX_PARTS).map(|part| part_of(part))).join("/"))
    }

    pub fn is_root(&self) -> bool {
        self.0.is_empty()
    }

    fn parts(&self) -> impl Iterator<Item = &str> {
        self.0.split_terminator('/')
    }

    /// Those that a job in this one reads: itself, and then each one above.
    pub fn and_above(&self) -> impl Iterator<Item = Self> {
        let ends = self.0.rmatch_indices('/').map(|(end, _)| end);
        let ends = (!self.is_root()).then_some(self.0.len()).into_iter().chain(ends).chain([0]);
        ends.map(|end| Self(self.0[..end].into()))
    }

    /// Whether `other` is this one, or lies below it.
    pub fn contains(&self, other: &Self) -> bool {
        self.is_root()
            || other
                .0
                .strip_prefix(&self.0)
                .is_some_and(|rest| rest.is_empty() || rest.starts_with('/'))
    }

    /// Whether one of the two contains the other.
    pub fn is_in_line_with(&self, other: &Self) -> bool {
        self.contains(other) || other.contains(self)
    }

    /// `found`, with this scope in place of as many of its leading parts.
    pub fn leading(&self, found: &Self) -> Self {
        Self(Vec::from_iter(self.parts().chain(found.parts().skip(self.parts().count()))).join("/"))
    }

    /// What its names start with in a bucket. No part can pass for the `ac/` of the scope above.
    pub fn bucket_prefix(&self) -> String {
        self.parts().map(|part| format!("scope-{}/", spell(part))).collect()
    }
}

/// With only characters that mean nothing to a URL or to a bucket's policy.
fn spell(part: &str) -> String {
    let mut spelt = String::new();
    for byte in part.bytes() {
        let _ = match byte.is_ascii_alphanumeric() || b"._-+".contains(&byte) {
            true => spelt.write_char(byte.into()),
            false => write!(spelt, "!{byte:02X}"),
        };
    }
    spelt
}

fn part_of(bytes: &[u8]) -> String {
    let escaped = |bytes: &[u8]| String::from_iter(bytes.iter().map(|byte| format!("%{byte:02X}")));
    let mut part = String::new();
    for chunk in bytes.utf8_chunks() {
        for c in chunk.valid().chars() {
            let is_plain = !c.is_control() && !c.is_whitespace() && !matches!(c, '/' | '%');
            part += &if is_plain { c.to_string() } else { escaped(c.to_string().as_bytes()) };
        }
        part += &escaped(chunk.invalid());
    }
    if spell(&part).len() > MAX_SPELT {
        // No shorter part has `%%`.
        part = format!(
            "{}%%{:.32}",
            &part[..part.floor_char_boundary(64)],
            Digest::of(bytes).to_string()
        );
    }
    part
}

impl TryFrom<String> for Scope {
    type Error = Error;

    fn try_from(text: String) -> Result<Self> {
        let parts = || text.split('/').filter(|_| !text.is_empty());
        let fault = match () {
            () if parts().count() > MAX_PARTS => {
                "it has more than three parts; write a slash in a branch's name as %2F"
            }
            () if parts().any(|part| matches!(part, "" | "." | "..")) => {
                "it has a part that is empty, . or .."
            }
            () if text.contains(char::is_control) => "it has a control character",
            () if parts().any(|part| spell(part).len() > MAX_SPELT) => {
                "it has a part beyond the limit of 240 plain characters"
            }
            () => return Ok(Self(text)),
        };
        Err(err!(Invalid, "{:?} cannot be a scope: {fault}", format!("{text:.80}")))
    }
}

/// As people type it.
impl FromStr for Scope {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        text.trim().trim_matches('/').to_owned().try_into()
    }
}

impl fmt::Display for Scope {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(if self.is_root() { "/" } else { &self.0 })
    }
}

#[cfg(test)]
mod tests {
    use std::collections::HashSet;

    use super::*;

    fn scope(text: &str) -> Scope {
        text.parse().unwrap()
    }

    #[test]
    fn a_job_reads_upward_and_a_token_replaces_leading_parts() {
        assert_eq!(
            Vec::from_iter(scope("/a/b/c/").and_above()),
            ["a/b/c", "a/b", "a", "/"].map(scope)
        );
        assert_eq!(Vec::from_iter(scope("/").and_above()), [scope("/")]);
        assert_eq!(
            ["a", "a/b", "ab", "/"].map(|it| scope("a").contains(&scope(it))),
            [true, true, false, false]
        );
        assert_eq!(
            ["/", "x", "x/y/z"].map(|it| scope(it).leading(&scope("a/b"))),
            ["a/b", "x/b", "x/y/z"].map(scope)
        );
    }

    #[test]
    fn all_names_of_branches_stay_apart_and_can_be_typed() {
        let (long, longer) = ("ветка".repeat(40), "ветка".repeat(41));
        let names = [
            "a/b", "a%2Fb", "a!2Fb", "a b", "a\u{a0}", "a", "A", "..", "a/../b", "*", "a\n", &long,
            &longer,
        ];
        let branch = |name: &[u8]| Scope::of(&[b"project", &[b"branch-", name].concat()]);
        let scopes = Vec::from_iter(
            names.iter().map(|it| it.as_bytes()).chain([&b"\xfe"[..], b"\xff"]).map(branch),
        );
        assert!(
            scopes.iter().all(|it| scope(&it.to_string()) == *it && it.and_above().count() == 3)
        );
        let prefixes = HashSet::<_>::from_iter(scopes.iter().map(Scope::bucket_prefix));
        assert_eq!(prefixes.len(), scopes.len());
        assert!(prefixes.iter().all(|it| it.is_ascii() && !it.contains(['*', '%', ' ', '?'])));
    }
}
