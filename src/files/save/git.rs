//! Asking git which files of a checkout it tracks, and which it does not ignore.

use std::collections::{BTreeMap, BTreeSet};
use std::ffi::OsStr;
use std::io::Read;
use std::ops::Bound::{Included, Unbounded};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::sync::Once;

use nix::unistd::User;

use super::stage;
use super::workspace::{Workspace, has_git};
use crate::files::disk;
use crate::os::real_path;

/// With these, as in a hook, git would answer for another repository or index.
const OVERRIDES: [&str; 4] = ["GIT_DIR", "GIT_WORK_TREE", "GIT_INDEX_FILE", "GIT_COMMON_DIR"];

/// The files that git does not ignore, by their real paths, with those of submodules and nested clones.
#[derive(Default)]
pub(super) struct Listing {
    /// The work tree, unless nothing is known of it.
    pub top: Option<PathBuf>,
    /// Whether each is tracked. A directory is here only if git could not tell what is in it.
    files: BTreeMap<PathBuf, bool>,
    /// The work trees for which git has answered.
    answered: BTreeSet<PathBuf>,
}

impl Listing {
    pub fn of(workspace: &Workspace) -> Self {
        let root = &workspace.root;
        let mut listing = Self { top: Some(root.clone()), ..Self::default() };
        match workspace.is_checkout.then(|| listing.add(root)) {
            Some(Ok(())) => listing,
            Some(Err(cause)) => {
                static ONCE: Once = Once::new();
                ONCE.call_once(|| log::warn!("git cannot tell what {root:?} ignores, so nothing there is deleted: {cause}"));
                Self::of_tracked(root)
            }
            None => Self::default(),
        }
    }

    /// Only what the work tree `top` tracks, straight from its index. Slim images have no git, and there too
    /// a restore must spare tracked files and date them.
    pub fn of_tracked(top: &Path) -> Self {
        let Some(index) = read_index(top) else { return Self::default() };
        // A hash is as long as SHA-1's, or else SHA-256's. Under an index that is split, any file may be tracked.
        let names = [20, 32].into_iter().find_map(|hash| parse_index(&index, hash));
        let path = |name: &Vec<u8>| top.join(OsStr::from_bytes(name)).components().collect();
        let files =
            names.unwrap_or(vec![Vec::new()]).iter().map(|name| (path(name), true)).collect();
        Self { top: Some(top.into()), files, answered: BTreeSet::new() }
    }

    fn add(&mut self, top: &Path) -> Result<(), String> {
        let output = ls_files(top).output().map_err(|cause| format!("cannot run git: {cause}"))?;
        let complaints = String::from_utf8_lossy(&output.stderr);
        if !output.status.success() {
            return Err(complaints.lines().next().unwrap_or("git failed").to_owned());
        }
        self.answered.insert(top.into());
        let unread = complaints.lines().filter_map(|line| {
            Some(line.strip_prefix("warning: could not open directory '")?.rsplit_once("/'")?.0)
        });
        self.files.extend(unread.map(|name| (top.join(name), false)));
        for line in output.stdout.split(|&byte| byte == 0) {
            // `? NAME` is untracked, and `H MODE HASH STAGE<tab>NAME` tracked.
            let (name, is_tracked, is_clone) = match line {
                [b'?', b' ', name @ ..] => (name, false, name.ends_with(b"/")),
                [_, b' ', entry @ ..] => {
                    let name = entry.splitn(2, |&byte| byte == b'\t').last().unwrap_or(entry);
                    (name, true, entry.starts_with(b"160000"))
                }
                _ => continue,
            };
            let name = Path::new(OsStr::from_bytes(name)).components().as_path();
            let path = top.join(name);
            let is_listed =
                is_clone && !path.is_symlink() && has_git(&path) && self.add(&path).is_ok();
            if !is_listed && !name.iter().any(stage::is_stage) {
                self.files.insert(path, is_tracked);
            }
        }
        Ok(())
    }

    pub fn knows_ignored(&self) -> bool {
        !self.answered.is_empty()
    }

    pub fn has_answered_for(&self, top: &Path) -> bool {
        self.answered.contains(top)
    }

    /// Whether `path` is tracked, or `exists` in a tracked directory of which no more is known.
    pub fn protects(&self, path: &Path, exists: bool) -> bool {
        path.ancestors()
            .take(if exists { usize::MAX } else { 1 })
            .any(|step| self.get(step) == Some(true))
    }

    /// Whether it is tracked, if it is listed.
    pub fn get(&self, path: &Path) -> Option<bool> {
        self.files.get(path).copied()
    }

    fn below(&self, path: &Path) -> impl Iterator<Item = bool> {
        let from = self.files.range::<Path, _>((Included(path), Unbounded));
        from.take_while(move |(file, _)| file.starts_with(path)).map(|(_, &is_tracked)| is_tracked)
    }

    /// Whether `path` or anything below it is listed.
    pub fn has_any(&self, path: &Path) -> bool {
        self.below(path).next().is_some()
    }

    pub fn has_tracked(&self, path: &Path) -> bool {
        self.below(path).any(|is_tracked| is_tracked)
    }

    /// Whether `path` lies inside a work tree whose git ignores all that is there.
    pub fn ignores_all_in(&self, path: &Path) -> bool {
        let Some(top) = path.ancestors().find(|step| self.answered.contains(*step)) else {
            return false;
        };
        let is_opaque = |step: &Path| {
            step.ends_with(".git") || self.files.contains_key(step) || step != path && has_git(step)
        };
        top != path
            && !self.has_any(path)
            && !path.ancestors().take_while(|&step| step != top).any(is_opaque)
    }
}

fn ls_files(top: &Path) -> Command {
    let mut git = Command::new("git");
    // A repository's configuration can run programs, so root leaves that to the repository's owner.
    let owners = [top.join(".git"), top.into()].map(|path| path.symlink_metadata().ok());
    if let Some(owner) = owners.into_iter().flatten().find(|meta| meta.uid() != 0)
        && stage::is_root()
    {
        let user = User::from_uid(owner.uid().into()).ok().flatten();
        git.uid(owner.uid()).gid(user.as_ref().map_or(65534, |user| user.gid.as_raw()));
        git.env_clear().envs(std::env::var_os("PATH").map(|path| ("PATH", path)));
        git.envs(user.map(|user| ("HOME", user.dir)));
    }
    for name in OVERRIDES {
        git.env_remove(name);
    }
    git.env("LC_ALL", "C").env("GIT_CEILING_DIRECTORIES", top.parent().unwrap_or(top));
    git.args(["-c", "core.fsmonitor=false", "ls-files", "-z", "-t", "--stage", "--others"]);
    git.arg("--exclude-standard").current_dir(top).stdin(Stdio::null());
    git
}

fn read(path: PathBuf) -> Option<Vec<u8>> {
    let (mut file, mut bytes) = (disk::open_file(&real_path(&path)).ok()?.0, Vec::new());
    file.read_to_end(&mut bytes).ok().map(|_| bytes)
}

fn git_directory(top: &Path) -> Option<PathBuf> {
    Some(match read(top.join(".git")) {
        Some(link) => top.join(OsStr::from_bytes(link.strip_prefix(b"gitdir: ")?.trim_ascii())),
        None => top.join(".git"),
    })
}

fn read_index(top: &Path) -> Option<Vec<u8>> {
    read(git_directory(top)?.join("index"))
}

/// The first address of the remote `origin`. It is read from the file, so that it is the same without git, and for root.
pub(super) fn origin(top: &Path) -> Option<String> {
    let directory = git_directory(top)?;
    let common = read(directory.join("commondir")).unwrap_or_default();
    let config = read(directory.join(OsStr::from_bytes(common.trim_ascii())).join("config"))?;
    let mut is_origin = false;
    String::from_utf8_lossy(&config).lines().map(str::trim).find_map(|line| {
        if let Some(section) = line.strip_prefix('[') {
            is_origin = section.split(']').next()?.split_whitespace().eq(["remote", "\"origin\""]);
        }
        let (name, value) = line.split_once('=').filter(|_| is_origin)?;
        name.trim().eq_ignore_ascii_case("url").then(|| value.trim().trim_matches('"').to_owned())
    })
}

/// See gitformat-index(5).
fn parse_index(index: &[u8], hash: usize) -> Option<Vec<Vec<u8>>> {
    let number = |at: usize| Some(u32::from_be_bytes(*index.get(at..)?.first_chunk()?));
    let (version, count) = (number(4).filter(|it| (2..=4).contains(it))?, number(8)?);
    let (mut names, mut name, mut start) = (Vec::new(), Vec::new(), 12);
    for _ in 0..count {
        let flags = number(start + 38 + hash)? & 0xffff;
        let mut at = start + 42 + hash + if flags & 0x4000 == 0 { 0 } else { 2 };
        // Version 4 says how much of the last name to drop, and gives only the new end.
        let mut dropped = if version == 4 { 0 } else { name.len() };
        let mut goes_on = version == 4;
        while goes_on {
            let byte = *index.get(at)?;
            (dropped, goes_on, at) = (dropped + usize::from(byte & 0x7f), byte >= 0x80, at + 1);
            dropped = if goes_on { dropped.checked_add(1)?.checked_mul(128)? } else { dropped };
        }
        let end = at + memchr::memchr(0, index.get(at..)?)?;
        name.truncate(name.len().checked_sub(dropped)?);
        name.extend(&index[at..end]);
        if name.is_empty() || name.len().min(0xfff) != flags as usize & 0xfff {
            return None;
        }
        names.push(name.clone());
        start = if version == 4 { end + 1 } else { start + (end + 1 - start).next_multiple_of(8) };
    }
    // Extensions follow. With `link` the index is split, and most names or all are in another file.
    while start < index.len().saturating_sub(hash) {
        if index[start..].starts_with(b"link") {
            return None;
        }
        start = start.checked_add(8)?.checked_add(number(start + 4)? as usize)?;
    }
    Some(names)
}
