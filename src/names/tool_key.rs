//! The keys of build tools: a path in the tool's own space.

use std::fmt;
use std::str::FromStr;

use serde::{Deserialize, Serialize};

use super::{NameKey, NameKind};
use crate::digest::Digest;
use crate::error::{Error, Result, err};

/// Letters, digits, `.`, `_` and `-`, so that it can stand anywhere as it is.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(try_from = "String")]
pub(crate) struct Space(String);

impl Space {
    pub const MAX_LEN: usize = 32;
    /// Its keys are no tool's.
    pub const SAVES: &str = "saves";
    /// It stands for the results of actions too.
    pub const ACTIONS: &str = "bazel";

    pub fn as_str(&self) -> &str {
        &self.0
    }
}

impl TryFrom<String> for Space {
    type Error = Error;

    fn try_from(name: String) -> Result<Self> {
        let is_plain =
            name.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"._-".contains(&byte));
        if !is_plain || !(1..=Self::MAX_LEN).contains(&name.len()) || name.starts_with('.') {
            return Err(err!(
                Invalid,
                "{name:?} cannot be a space; use up to 32 letters, digits, dots, _ and -, with no dot first"
            ));
        }
        Ok(Self(name))
    }
}

impl FromStr for Space {
    type Err = Error;

    fn from_str(name: &str) -> Result<Self> {
        name.to_owned().try_into()
    }
}

/// It is spelt `<space>/<path>`.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(try_from = "String")]
pub(crate) struct ToolKey(String);

impl ToolKey {
    pub const MAX_PATH: usize = 1024;

    pub fn new(space: &str, path: &str) -> Result<Self> {
        let fault = match () {
            () if Space::from_str(space)?.as_str() == Space::SAVES => {
                "that space is for `digestfs save`"
            }
            () if path.len() > Self::MAX_PATH => "it is longer than the limit of 1,024 bytes",
            () if path.contains(char::is_control) => "it has a control character",
            () if path.split('/').any(|part| matches!(part, "" | "." | "..")) => {
                "it has a part that is empty, . or .."
            }
            () => return Ok(Self(format!("{space}/{path}"))),
        };
        Err(err!(Invalid, "{:?} cannot be a key in {space}: {fault}", format!("{path:.80}")))
    }

    pub fn space(&self) -> &str {
        self.0.split('/').next().unwrap_or_default()
    }

    pub fn path(&self) -> &str {
        self.0.split_once('/').unwrap_or_default().1
    }

    pub fn name(&self) -> NameKey {
        let hash = Digest::of(format!("digestfs key\0{self}"));
        NameKey { text: self.0.clone(), ..NameKind::Tool.at(hash) }
    }
}

impl TryFrom<String> for ToolKey {
    type Error = Error;

    fn try_from(text: String) -> Result<Self> {
        let (space, path) = text.split_once('/').unwrap_or((&text, ""));
        Self::new(space, path)
    }
}

impl fmt::Display for ToolKey {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}
