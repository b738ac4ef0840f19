//! The paths that Go is given for its outputs.
//!
//! They all lie below `GOCACHE`. Go copies a hit from there, and would rename any other to the place of `-o`. They
//! also outlast this process, since a linter opens them after `go list` has ended. A stored output is reached
//! through one symlink to the cache. Any other is a file that has its digest as its name.

use std::collections::HashSet;
use std::fs;
use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};

use parking_lot::Mutex;
use tempfile::{NamedTempFile, TempDir};

use crate::clock;
use crate::digest::Digest;
use crate::error::{Context, Result, err};

/// How long a path outlasts the build that it was last given to.
const KEPT: Duration = Duration::from_secs(24 * 3600);
const SWEPT: &str = "swept";
const CLEANED: &str = "cleaned";
/// From [`Paths::directory`], a file that `go clean -cache` removes.
const CANARY: &str = "../00/digestfs";

pub(super) struct Paths {
    directory: PathBuf,
    /// This build's symlink to the cache, and what it has been given below that.
    link: PathBuf,
    given: Mutex<HashSet<PathBuf>>,
    temporary: Option<TempDir>,
}

impl Paths {
    /// Go sets `GOCACHE` for the programs that it starts. JSON can carry only a path that is UTF-8.
    pub fn new(cache: Option<PathBuf>) -> Result<Self> {
        let name = format!("cache-{:016x}", fastrand::u64(..));
        let begin = |directory: PathBuf, temporary| {
            let link = directory.join(&name);
            fs::create_dir_all(&directory)
                .and_then(|()| symlink(cache.as_deref().unwrap_or("/dev/null".as_ref()), &link))
                .cannot(|| format!("write in {directory:?}"))?;
            Ok(Self { directory, link, given: Mutex::default(), temporary })
        };
        let own =
            std::env::var("GOCACHE").ok().map(PathBuf::from).filter(|path| path.is_absolute());
        if let Some(Ok(paths)) = own.map(|path| begin(path.join("digestfs"), None)) {
            return Ok(paths);
        }
        let temporary =
            TempDir::with_prefix("digestfs-go-").cannot(|| "make a temporary directory")?;
        match temporary.path().to_str() {
            Some(path) => begin(path.into(), Some(temporary)),
            None => Err(err!(Invalid, "Go needs paths that are UTF-8; set GOCACHE to one")),
        }
    }

    pub fn directory(&self) -> &Path {
        &self.directory
    }

    /// When `go clean -cache` was last seen to have run. Go does not tell its helper, and users count on a rebuild.
    pub fn last_clean(&self) -> Option<SystemTime> {
        let [canary, swept, cleaned] =
            [CANARY, SWEPT, CLEANED].map(|name| self.directory.join(name));
        if self.temporary.is_none() && !canary.exists() {
            if swept.exists() {
                let _ = fs::write(&cleaned, "\n");
            }
            let _ = fs::create_dir_all(canary.parent()?).and_then(|()| fs::write(canary, ""));
        }
        cleaned.metadata().ok()?.modified().ok()
    }

    pub fn new_file(&self) -> Result<NamedTempFile> {
        NamedTempFile::new_in(&self.directory).cannot(|| format!("write in {:?}", self.directory))
    }

    /// The path of what lies so `below` the cache's root.
    pub fn in_cache(&self, below: PathBuf) -> PathBuf {
        let path = self.link.join(&below);
        self.given.lock().insert(below);
        path
    }

    pub fn keep(&self, body: NamedTempFile, digest: Digest) -> Result<PathBuf> {
        let path = self.directory.join(digest.to_string());
        body.persist(&path).map_err(|error| error.error).cannot(|| format!("write {path:?}"))?;
        Ok(path)
    }

    /// Puts copies of what was given out in place of the symlink. Builds share them, by hard links.
    pub fn copy_out(&self) -> Result<()> {
        let copying = || format!("copy Go's outputs to {:?}", self.directory);
        let copies = TempDir::new_in(&self.directory).cannot(copying)?;
        for below in &*self.given.lock() {
            let shared = self.directory.join(below.file_name().unwrap_or_default());
            let copy = || {
                if fs::File::open(&shared).and_then(|it| it.set_modified(clock::now())).is_err() {
                    let new = NamedTempFile::new_in(&self.directory)?;
                    fs::copy(self.link.join(below), &new)?;
                    new.persist(&shared)?;
                }
                fs::create_dir_all(copies.path().join(below.parent().unwrap_or(below)))?;
                fs::hard_link(&shared, copies.path().join(below))
            };
            copy().cannot(copying)?;
        }
        fs::remove_file(&self.link).and_then(|()| fs::rename(&copies, &self.link)).cannot(copying)
    }

    /// Removes what earlier builds have left, about once an hour.
    pub fn sweep(&self) {
        let age = |path: &Path| Some(clock::since(path.symlink_metadata().ok()?.modified().ok()?));
        let stamp = self.directory.join(SWEPT);
        if age(&stamp).is_some_and(|age| age < KEPT / 24) || fs::write(&stamp, "\n").is_err() {
            return;
        }
        for path in
            fs::read_dir(&self.directory).into_iter().flatten().flatten().map(|it| it.path())
        {
            if path != self.link && !path.ends_with(CLEANED) && age(&path) > Some(KEPT) {
                let _ = fs::remove_file(&path).or_else(|_| fs::remove_dir_all(&path));
            }
        }
    }
}
