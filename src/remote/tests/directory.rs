use std::ffi::OsStr;
use std::fs::{self, Permissions};
use std::os::unix::fs::{PermissionsExt, symlink};
use std::path::Path;
use std::sync::mpsc;
use std::time::Duration;

use fuser::ReplyEntry;
use rustix::fs::{CWD, Mode, mkfifoat};

use super::*;
use super::{FULL, brief};
use crate::remote::Source;

fn at(root: &Path) -> Remote {
    remote(&format!("file://{}", root.display()), &[])
}

#[test]
fn the_layout_is_bazels_and_open_to_others() {
    let root = tempfile::tempdir().unwrap();
    fs::set_permissions(&root, Permissions::from_mode(0o770)).unwrap();
    let hex = Digest::of(BYTES).to_string();
    for (key, space) in [(key(), "cas"), (Key::Name(Digest::of(BYTES)), "ac")] {
        at(root.path()).put(FULL, key, Source::Bytes(BYTES)).unwrap();
        let file = root.path().join(space).join(&hex[..2]).join(&hex);
        assert_eq!(fs::read(&file).unwrap(), BYTES);
        let modes = file.ancestors().map(|path| path.metadata().unwrap().permissions().mode());
        assert_eq!(Vec::from_iter(modes.take(3).map(|mode| mode & 0o777)), [0o644, 0o775, 0o775]);
    }
    assert_eq!(fs::read_dir(root.path().join("tmp")).unwrap().count(), 0);
}

#[test]
fn a_missing_root_is_an_outage_and_is_not_created() {
    let parent = tempfile::tempdir().unwrap();
    let root = parent.path().join("share");
    let remote = at(&root);
    assert_fails(remote.size(FULL, key()), ErrorKind::Unavailable, "mount it");
    assert_fails(fetch(&remote, key()), ErrorKind::Unavailable, "mount it");
    assert_fails(remote.put(FULL, key(), Source::Bytes(BYTES)), ErrorKind::Unavailable, "mount it");
    assert!(remote.outage().is_some());

    fs::create_dir(&root).unwrap();
    remote.probe().unwrap();
    assert_eq!(remote.outage(), None);
}

#[test]
fn only_regular_files_count() {
    let oddities: [fn(&Path); 3] = [
        |path| fs::create_dir(path).unwrap(),
        |path| symlink("../../../real", path).unwrap(),
        |path| mkfifoat(CWD, path, Mode::RWXU).unwrap(),
    ];
    for make in oddities {
        let parent = tempfile::tempdir().unwrap();
        let root = parent.path().join("share");
        let path = root.join(key().sharded());
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(parent.path().join("real"), BYTES).unwrap();
        make(&path);
        assert_eq!(at(&root).size(FULL, key()).unwrap(), None);
        assert_eq!(fetch(&at(&root), key()).unwrap(), None);
    }
}

/// A filesystem whose lookups hang for as long as the test keeps their replies.
struct Hanging(mpsc::Sender<ReplyEntry>);

impl fuser::Filesystem for Hanging {
    fn lookup(&self, _: &fuser::Request, _: fuser::INodeNo, _: &OsStr, reply: ReplyEntry) {
        let _ = self.0.send(reply);
    }
}

#[test]
fn a_hung_filesystem_is_an_outage() {
    let share = tempfile::tempdir().unwrap();
    let (sender, replies) = mpsc::channel();
    let _mount = fuser::spawn_mount(Hanging(sender), &share, &fuser::Config::default()).unwrap();
    // Bound again, so that the replies go before the mount.
    let _replies = replies;
    let (remote, (done, outcome)) = (at(share.path()), mpsc::channel());
    std::thread::spawn(move || done.send(remote.get(brief(), key(), drain)));
    let outcome = outcome.recv_timeout(Duration::from_secs(60)).unwrap();
    assert_fails(outcome, ErrorKind::Unavailable, "timed out");
}
