//! Following a [`Locator`] to its digest.

use super::access::Access;
use super::client::Client;
use super::locator::{Locator, Route, Start};
use crate::cache::requests::{GetName, Locate};
use crate::error::{Result, err};
use crate::id::Id;

/// How much may be asked of the remote.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Reach {
    Local,
    Remote,
    /// What a path into a tree leads to is brought here too, since only the whole tree has packs.
    Fetch,
}

pub(super) struct Found {
    pub id: Id,
    /// The tree that it was found in, or else the same.
    pub whole: Id,
}

impl Access {
    pub fn resolve(&self, locator: &Locator) -> Result<Id> {
        self.locate(locator, Reach::Remote).map(|found| found.id)
    }

    pub fn fetched(&self, locator: &Locator) -> Result<Id> {
        self.locate(locator, Reach::Fetch).map(|found| found.id)
    }

    pub fn locate(&self, locator: &Locator, reach: Reach) -> Result<Found> {
        let route = match locator {
            &Locator::Id(id) => return Ok(Found { id, whole: id }),
            Locator::Path(route) => route,
        };
        let found = match &route.mount {
            // A name in a mount of another store means what it means there.
            Some(mount) if mount.store != self.store_path() => {
                let reach = if reach == Reach::Fetch { Reach::Remote } else { reach };
                Client::connect(mount.clone())
                    .and_then(|client| Self::Mounted(client).follow(route, reach))
            }
            _ => self.follow(route, reach),
        };
        found.map_err(|error| error.about(locator))
    }

    fn follow(&self, Route { start, below, .. }: &Route, reach: Reach) -> Result<Found> {
        let (local, fetches) = (reach == Reach::Local, reach == Reach::Fetch);
        let whole = match start {
            &Start::Tree(root) => Id::Tree(root),
            Start::Name(link) => {
                let record = self.ask(GetName { link: link.clone(), local })?;
                record.ok_or_else(|| err!(Missing, "there is no such name"))?.target
            }
        };
        let id = match (whole, below.first()) {
            (_, None) => whole,
            (Id::Object(_), Some(name)) => {
                return Err(err!(Missing, "there is no {name:?} below a file"));
            }
            (Id::Tree(root), _) => {
                let path = below.iter().map(|name| {
                    name.clone()
                        .into_string()
                        .map_err(|name| err!(Missing, "the tree has no {name:?} there"))
                });
                let request = Locate { root, path: path.collect::<Result<_>>()?, local, fetches };
                self.ask(request)?
            }
        };
        Ok(Found { id, whole })
    }
}
