//! Following a [`Locator`] to its digest, with requests that every release of the daemon answers.

use std::ffi::OsString;
use std::num::NonZero;
use std::path::Path;
use std::sync::Arc;

use lru::LruCache;
use parking_lot::Mutex;

use super::access::Access;
use super::client::Client;
use super::locator::{Locator, Route, Start};
use crate::cache::{Request, Response, SaveRequest, missing};
use crate::digest::{Blob, Digest};
use crate::error::{Result, err};
use crate::id::Id;
use crate::tree::{Directory, Kind};

/// As many symlinks as Linux follows in one path.
const MOST_LINKS: usize = 40;
/// Neighbours in a list of paths share their directories.
const DIRECTORIES_KEPT: NonZero<usize> = NonZero::new(8).unwrap();

pub(super) struct Resolver<'a> {
    access: &'a Access,
    /// Whether to ask no remote.
    local: bool,
    recent: Mutex<LruCache<Digest, Arc<Directory>>>,
}

pub(super) struct Found {
    pub id: Id,
    /// The tree that it was found in, or else the same.
    pub whole: Id,
    /// As its tree gives it.
    size: Option<u64>,
}

impl Access {
    pub fn resolver(&self, local: bool) -> Resolver<'_> {
        Resolver { access: self, local, recent: LruCache::new(DIRECTORIES_KEPT).into() }
    }

    pub fn resolve(&self, locator: &Locator) -> Result<Id> {
        self.resolver(false).id(locator)
    }
}

impl Resolver<'_> {
    pub fn id(&self, locator: &Locator) -> Result<Id> {
        self.find(locator).map(|found| found.id)
    }

    /// As [`Self::id`], and fetches a file of a tree now, while its size is known.
    pub fn fetched(&self, locator: &Locator) -> Result<Id> {
        let Found { id, size, .. } = self.find(locator)?;
        let part = size.filter(|&size| size > 0).map(|size| Blob { digest: id.digest(), size });
        let hold = |part| self.access.confirms(SaveRequest::HoldPart(part), self.local);
        if part.map_or(Ok(true), hold)? { Ok(id) } else { Err(missing(id).about(locator)) }
    }

    pub fn find(&self, locator: &Locator) -> Result<Found> {
        let route = match locator {
            &Locator::Id(id) => return Ok(Found { id, whole: id, size: None }),
            Locator::Path(route) => route,
        };
        let found = match &route.mount {
            // A name in a mount of another store means what it means there.
            Some(mount) if mount.store != self.access.store_path() => {
                Client::connect(mount.clone())
                    .and_then(|client| Access::Mounted(client).resolver(self.local).follow(route))
            }
            _ => self.follow(route),
        };
        found.map_err(|error| error.about(locator))
    }

    fn follow(&self, route: &Route) -> Result<Found> {
        let whole = match &route.start {
            &Start::Tree(root) => Id::Tree(root),
            Start::Name(key) => {
                let request = Request::ReadName { key: key.clone(), local: self.local };
                match self.access.request(request, &())? {
                    Response::Name(Some(record)) => record.target,
                    _ => return Err(err!(Missing, "there is no such name")),
                }
            }
        };
        self.descend(whole, &route.below).map(|(id, size)| Found { id, whole, size })
    }

    /// Walks as the kernel would, but never out of the tree.
    fn descend(&self, top: Id, path: &[OsString]) -> Result<(Id, Option<u64>)> {
        let outside = || err!(Missing, "it leads out of its tree");
        let (mut here, mut size, mut above, mut links) = (top, None, Vec::new(), 0);
        let mut ahead = Vec::from_iter(path.iter().rev().cloned());
        while let Some(name) = ahead.pop() {
            let Id::Tree(digest) = here else {
                return Err(err!(Missing, "there is no {name:?} below a file"));
            };
            let kind = match name.as_encoded_bytes() {
                b"." => continue,
                b"/" => return Err(outside()),
                b".." => {
                    here = above.pop().ok_or_else(outside)?;
                    continue;
                }
                bytes => self.directory(digest)?.find(bytes).map(|entry| entry.kind),
            };
            match kind.ok_or_else(|| err!(Missing, "the tree has no {name:?} there"))? {
                Kind::File { blob, .. } => {
                    (here, size) = (Id::Object(blob.digest), Some(blob.size))
                }
                Kind::Directory(blob) => {
                    above.push(here);
                    here = Id::Tree(blob.digest);
                }
                Kind::Symlink(_) if links == MOST_LINKS => {
                    return Err(err!(Missing, "it leads through more than {MOST_LINKS} symlinks"));
                }
                Kind::Symlink(target) => {
                    links += 1;
                    ahead.extend(Path::new(&*target).iter().rev().map(OsString::from));
                }
            }
        }
        Ok((here, size))
    }

    fn directory(&self, digest: Digest) -> Result<Arc<Directory>> {
        if let Some(known) = self.recent.lock().get(&digest) {
            return Ok(known.clone());
        }
        if !self.access.has(digest.into(), self.local)? {
            // It may be the root of a save, which has no objects until it is wanted as a tree.
            if !self.access.has(Id::Tree(digest), self.local)? {
                return Err(missing(Id::Tree(digest)));
            }
            self.access.request(Request::Hold(Id::Tree(digest)), &())?;
        }
        let directory = self.access.source().directory(digest)?;
        self.recent.lock().put(digest, directory.clone());
        Ok(directory)
    }
}
