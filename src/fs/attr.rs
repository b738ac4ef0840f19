//! What `stat` says.

use std::time::{Duration, SystemTime, UNIX_EPOCH};

use super::inodes::FOREVER;
use super::layout::MountDir;
use super::node::{Node, View};
use crate::digest::Digest;

/// The first of January 2000. Some tools take 0 for "no time", and zip has none before 1980.
const THE_DAY: Duration = Duration::from_secs(946_684_800);

/// A time of that day, drawn from `digest`: rsync and ccache take a file of the same size and time
/// for the same file.
pub(super) fn date_of(digest: Digest) -> SystemTime {
    const NANOS_A_DAY: u64 = 24 * 3600 * 1_000_000_000;
    UNIX_EPOCH + THE_DAY + Duration::from_nanos(digest.prefix() % NANOS_A_DAY)
}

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
    /// `uid` and `gid` are those of the store's owner.
    pub(super) fn of(ino: u64, node: &Node, (uid, gid): (u32, u32)) -> Self {
        let time = UNIX_EPOCH + THE_DAY;
        let kind = FileKind::Directory;
        let directory =
            Attr { ino, kind, size: 0, mode: 0o555, uid, gid, time, io_size: 4096, ttl: FOREVER };
        let file = Attr { kind: FileKind::File, mode: 0o444, ..directory };
        match node {
            Node::MountDir(dir) if dir.is_writable() => Attr { mode: 0o777, ..directory },
            Node::MountDir(_) => directory,
            Node::TreeDir(dir) => Attr { time: date_of(dir.root), ..directory },
            Node::Object(object) => {
                let executable = matches!(
                    object.view,
                    View::Named(MountDir::Exec) | View::Member { executable: true, .. }
                );
                Attr {
                    size: object.blob.size,
                    mode: if executable { 0o555 } else { 0o444 },
                    time: date_of(match object.view {
                        View::Member { root, .. } => root,
                        _ => object.blob.digest,
                    }),
                    ..file
                }
            }
            Node::Draft(draft) => {
                let state = draft.state();
                // Each write is a round trip, so they should be large.
                let (io_size, ttl) = (1 << 20, Duration::ZERO);
                Attr {
                    size: state.size,
                    mode: state.mode,
                    uid: draft.caller.uid,
                    time: state.modified,
                    io_size,
                    ttl,
                    ..file
                }
            }
            &Node::Symlink { ref target, uid: owner, modified: time } => {
                let (kind, size) = (FileKind::Symlink, target.len() as u64);
                Attr { kind, size, mode: 0o777, uid: owner.unwrap_or(uid), time, ..file }
            }
        }
    }
}
