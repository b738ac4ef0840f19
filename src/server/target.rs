//! What the path of a request stands for.

use http::StatusCode;
use percent_encoding::percent_decode_str;

use super::Refusal;
use crate::digest::Digest;
use crate::names::{Space, ToolKey};

/// The space in which objects and results are counted.
pub(super) const BAZEL: &str = "bazel";

pub(super) enum Target {
    Item(Item),
    /// Anything under `/keys/` that ends in a slash. All of them exist, and none has a listing.
    Collection,
    TurboStatus,
    TurboEvents,
}

#[derive(Clone)]
pub(super) enum Item {
    Object(Digest),
    Action(Digest),
    Key(ToolKey, Dialect),
}

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Dialect {
    Plain,
    Turbo,
    Nx,
}

fn bad(cause: impl ToString) -> Refusal {
    Refusal::new(StatusCode::BAD_REQUEST, cause)
}

impl Target {
    pub fn parse(path: &str) -> Result<Self, Refusal> {
        let decode = |part| match percent_decode_str(part).decode_utf8() {
            Ok(part) if part.contains('/') => {
                Err(bad("the path has an encoded slash; write it as /"))
            }
            Ok(part) if matches!(&*part, "." | "..") => Err(bad("the path has . or .. in it")),
            decoded => decoded.map_err(|_| bad("the path is not UTF-8")),
        };
        // A tool may double a slash when it joins its address with a key.
        let parts = path
            .split('/')
            .filter(|part| !part.is_empty())
            .map(decode)
            .collect::<Result<Vec<_>, _>>()?;
        let digest = |hex: &str| {
            Digest::from_hex(hex).ok_or_else(|| bad("a digest is 64 lower-case hex digits"))
        };
        let key = |space: &str, path: &str, dialect| match ToolKey::new(space, path) {
            Err(error) if path.len() > ToolKey::MAX_PATH => {
                Err(Refusal::new(StatusCode::URI_TOO_LONG, error))
            }
            key => key.map(|key| Self::Item(Item::Key(key, dialect))).map_err(bad),
        };
        match Vec::from_iter(parts.iter().map(|part| &**part))[..] {
            ["keys", Space::SAVES, ..] => {
                Err(Refusal::new(StatusCode::FORBIDDEN, "saves cannot be reached here"))
            }
            ["keys", space, ref rest @ ..] if !rest.is_empty() && !path.ends_with('/') => {
                key(space, &rest.join("/"), Dialect::Plain)
            }
            ["keys", ..] => Ok(Self::Collection),
            ["v8", "artifacts", "status"] => Ok(Self::TurboStatus),
            ["v8", "artifacts", "events"] => Ok(Self::TurboEvents),
            ["v8", "artifacts", hash] => key("turbo", hash, Dialect::Turbo),
            ["v1", "cache", hash] => key("nx", hash, Dialect::Nx),
            // What comes first is an instance's name, which means nothing.
            [.., "cas", hex] => Ok(Self::Item(Item::Object(digest(hex)?))),
            [.., "ac", hex] => Ok(Self::Item(Item::Action(digest(hex)?))),
            _ => Err(Refusal::new(
                StatusCode::NOT_FOUND,
                "the routes are /cas/, /ac/, /keys/<space>/, /v8/artifacts/ and /v1/cache/",
            )),
        }
    }
}

impl Item {
    /// Where it is counted. `is_from_host` says that a digestfs asks.
    pub fn space(&self, is_from_host: bool) -> &str {
        match self {
            Self::Key(key, _) => key.space(),
            _ if is_from_host => "hosts",
            _ => BAZEL,
        }
    }
}

/// The headers that Turborepo wants back as it has put them.
pub(super) const TURBO_HEADERS: [&str; 2] = ["x-artifact-tag", "x-artifact-duration"];
