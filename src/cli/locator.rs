//! IDs as commands take them: a digest, or a path that leads to one by a name or through a tree.

use std::ffi::{OsStr, OsString};
use std::fmt;
use std::path::{Path, PathBuf};

use crate::cache::requests::Link;
use crate::daemon::{self, TableEntry};
use crate::digest::Digest;
use crate::error::Result;
use crate::id::{Id, Name};

#[derive(Clone)]
pub(super) enum Locator {
    Id(Id),
    Path(Box<Route>),
}

#[derive(Clone)]
pub(super) struct Route {
    pub typed: PathBuf,
    /// The mount that the path runs through, if that is one on this host.
    pub mount: Option<TableEntry>,
    pub start: Start,
    pub below: Vec<OsString>,
}

#[derive(Clone)]
pub(super) enum Start {
    Name(Link),
    Tree(Digest),
}

impl Locator {
    pub fn parse(text: impl AsRef<OsStr>) -> Result<Self> {
        Self::parse_as_typed(&text).or_else(|error| {
            // A symlink or the working directory may lead into a mount.
            let real = Path::new(&text).canonicalize().ok();
            let is_mount = |path: &Path| matches!(daemon::mount_at(path), Ok(Some(_)));
            let real = real.filter(|real| real.ancestors().any(is_mount));
            real.and_then(|real| Self::parse_as_typed(real).ok()).ok_or(error)
        })
    }

    fn parse_as_typed(text: impl AsRef<OsStr>) -> Result<Self> {
        let (path, line) = (Path::new(&text), text.as_ref().to_string_lossy());
        let plain = line.parse::<Id>();
        let parts: Vec<&OsStr> = path.iter().collect();
        let route_at = |index: usize, mount| {
            let start = start_of(&parts[index..])?;
            let below = Vec::from_iter(parts[index + 2..].iter().map(OsString::from));
            let is_path = matches!(start, Start::Name(_)) || !below.is_empty();
            is_path.then(|| Self::Path(Box::new(Route { typed: path.into(), mount, start, below })))
        };
        // The file name on a line of sha256sum may look like anything.
        let is_line = plain.is_ok() && line.trim().contains(char::is_whitespace);
        let Some(first) = (0..parts.len()).find_map(|index| Some((index, route_at(index, None)?)))
        else {
            return plain.map(Self::Id);
        };
        // The way to a mount, and a tree in it, may have directories called `refs` too.
        for index in (1..parts.len()).filter(|&index| TOP.iter().any(|top| parts[index] == *top)) {
            if let Some(mount) = daemon::mount_at(&PathBuf::from_iter(&parts[..index]))? {
                return route_at(index, Some(mount)).map_or(plain.map(Self::Id), Ok);
            }
        }
        let is_sized = matches!(parts[..], [top, _, _] if top == "trees");
        match plain {
            Ok(id) if is_line || is_sized || first.0 > 0 => Ok(Self::Id(id)),
            _ => Ok(first.1),
        }
    }
}

/// The directories of a mount that IDs lead through.
const TOP: [&str; 5] = ["by-digest", "exec", "trees", "pins", "refs"];

fn start_of(parts: &[&OsStr]) -> Option<Start> {
    let [directory, name, ..] = parts else { return None };
    Some(match directory.to_str()? {
        "pins" => Start::Name(Link::Pin(Name::new(*name).ok()?)),
        "refs" => Start::Name(Link::Ref(Name::new(*name).ok()?)),
        "trees" => Start::Tree(Digest::from_hex(name.to_str()?.to_ascii_lowercase())?),
        _ => return None,
    })
}

/// Control characters are escaped, so that it stays on one line.
impl fmt::Display for Locator {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Id(id) => id.fmt(f),
            Self::Path(route) => crate::id::write_on_one_line(route.typed.as_os_str(), f),
        }
    }
}
