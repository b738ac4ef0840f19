//! What `stat` says.

use std::time::{Duration, SystemTime};

use super::inodes::FOREVER;
use super::layout::MountDir;
use super::node::{Node, View};
use crate::cache::Caller;
use crate::tree::{Owner, Time};

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum FileKind {
    File,
    Directory,
    Symlink,
}

#[derive(Clone, Copy)]
pub(crate) struct Attr {
    pub ino: u64,
    pub kind: FileKind,
    pub size: u64,
    pub mode: u16,
    pub uid: u32,
    pub gid: u32,
    pub time: SystemTime,
    /// The size of reads and writes that tools should use.
    pub io_size: u32,
    /// How long the kernel may remember all this.
    pub ttl: Duration,
}

/// The parts of a `setattr` that mean something here.
#[derive(Clone, Copy)]
pub(crate) struct AttrChange {
    pub size: Option<u64>,
    pub mode: Option<u32>,
    pub modified: Option<SystemTime>,
    pub sets_times: bool,
}

impl Attr {
    pub(super) fn of(ino: u64, node: &Node, owner @ Owner { uid, gid, .. }: Owner) -> Self {
        let time = Time::THE_DAY.into();
        let kind = FileKind::Directory;
        let directory =
            Attr { ino, kind, size: 0, mode: 0o555, uid, gid, time, io_size: 4096, ttl: FOREVER };
        let file = Attr { kind: FileKind::File, mode: 0o444, ..directory };
        match node {
            Node::MountDir(dir) if dir.is_writable() => Attr { mode: 0o777, ..directory },
            Node::MountDir(_) => directory,
            Node::TreeDir(dir) => Attr {
                mode: owner.directory_mode(dir.properties),
                time: dir.properties.shown_time(dir.root).into(),
                ..directory
            },
            Node::Object(object) => {
                let undated = || Time::drawn_from(object.blob.digest).into();
                let (mode, time) = match object.view {
                    View::Member { root, executable, properties } => (
                        owner.file_mode(properties, executable),
                        properties.shown_time(root).into(),
                    ),
                    View::Named(MountDir::Exec) => (0o555, undated()),
                    _ => (0o444, undated()),
                };
                Attr { size: object.blob.size, mode, time, ..file }
            }
            Node::StagedInode(staged) => {
                let state = staged.state();
                // Each write is a round trip, so they should be large.
                let (io_size, ttl) = (1 << 20, Duration::ZERO);
                Attr {
                    size: state.size,
                    mode: state.mode,
                    uid: Caller::real_uid(staged.caller.uid, uid),
                    time: state.modified,
                    io_size,
                    ttl,
                    ..file
                }
            }
            &Node::Symlink { ref target, uid: owner, modified: time } => {
                let (kind, size) = (FileKind::Symlink, target.len() as u64);
                Attr {
                    kind,
                    size,
                    mode: 0o777,
                    uid: owner.map_or(uid, |it| Caller::real_uid(it, uid)),
                    time,
                    ..file
                }
            }
        }
    }
}
