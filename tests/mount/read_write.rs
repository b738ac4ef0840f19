//! Opening an object for reading and writing, as databases and archivers do.

use std::fs::{self, File};
use std::io::{self, Read, Write};
use std::os::unix::fs::FileExt;
use std::path::Path;

use super::helpers::{READ_PATHS, SIZES, create_readable, map, map_mut, plant};
use crate::support::{Blob, KIB, MIB, Sandbox, close, errno, eventually};

fn open_both_ways(path: &Path) -> io::Result<File> {
    File::options().read(true).write(true).open(path)
}

#[test]
fn it_reads_as_the_object_is_held_and_costs_no_space() {
    let sandbox = Sandbox::begin();
    for (arguments, size) in READ_PATHS.into_iter().zip(SIZES) {
        let (mount, blob) = (sandbox.mount(arguments), Blob::seeded(1, size));
        sandbox.put(&blob);
        let (mut file, mut bytes) = (open_both_ways(&mount.object(&blob)).unwrap(), Vec::new());
        assert_eq!(file.metadata().unwrap().len(), size as u64);
        file.read_to_end(&mut bytes).unwrap();
        assert!(bytes == blob.bytes && map(&file)[..] == blob.bytes);
        assert!(sandbox.staged_files().is_empty());
        sandbox.run(&["rm", &blob.hex]).exits(1).says("busy");
        close(file).unwrap();
        sandbox.remove_once_closed(&blob);
    }
}

#[test]
fn a_change_goes_to_a_copy_that_no_reader_sees() {
    let sandbox = Sandbox::begin();
    let (mount, blob) = (sandbox.mount(&[]), Blob::seeded(1, MIB));
    sandbox.put(&blob);
    let changes: [fn(&File); 3] = [
        |file| file.write_all_at(b"changed", 500).unwrap(),
        |file| file.set_len(1000).unwrap(),
        |file| {
            let mut mapping = map_mut(file);
            mapping[500] ^= 1;
            mapping.flush().unwrap();
        },
    ];
    for change in changes {
        let (file, mut start) = (open_both_ways(&mount.object(&blob)).unwrap(), [0; 500]);
        change(&file);
        file.read_exact_at(&mut start, 0).unwrap();
        assert!(start == blob.bytes[..500] && mount.serves(&blob));
        assert_eq!(errno(close(file)), libc::EBADMSG);
    }
    let file = open_both_ways(&mount.object(&blob)).unwrap();
    file.write_all_at(&blob.bytes[7..99], 7).unwrap();
    close(file).unwrap();
}

#[test]
fn it_never_reads_a_damaged_or_removed_object_as_empty() {
    let sandbox = Sandbox::begin();
    let (mount, blob) = (sandbox.mount(&[]), Blob::seeded(1, 20 * KIB));
    sandbox.put(&blob);
    plant(&sandbox, &blob.hex, &blob.bytes[..100]);
    let mut file = open_both_ways(&mount.object(&blob)).unwrap();
    assert_eq!(errno(file.read_to_end(&mut Vec::new())), libc::EIO);
    drop(file);

    // The kernel still has the name, so the open gets as far as the daemon.
    sandbox.put(&blob);
    eventually("the object is served", || mount.serves(&blob));
    sandbox.remove_once_closed(&blob);
    assert_eq!(errno(open_both_ways(&mount.object(&blob))), libc::ENOENT);
    let mut file = create_readable(mount.object(&blob));
    file.write_all(&blob.bytes).unwrap();
    close(file).unwrap();
    assert!(mount.serves(&blob));
}

#[test]
fn truncating_starts_empty_and_mends_damage() {
    let sandbox = Sandbox::begin();
    let (mount, blob) = (sandbox.mount(&[]), Blob::seeded(1, MIB));
    sandbox.put(&blob);
    sandbox.damage(&blob.hex);
    let mut file = create_readable(mount.object(&blob));
    assert_eq!(file.read_to_end(&mut Vec::new()).unwrap(), 0);
    file.write_all(&blob.bytes).unwrap();
    close(file).unwrap();
    assert!(fs::read(sandbox.object_file(&blob.hex)).unwrap() == blob.bytes);
}

#[test]
#[ignore = "needs sqlite3"]
fn sqlite_reads_a_database_in_place() {
    let sandbox = Sandbox::begin();
    let by_digest = sandbox.mount(&[]);
    let script = format!(
        "sqlite3 db 'create table t(n); insert into t values (42)'
         sqlite3 {:?}/$(digestfs put db | cut -c1-64) 'select n from t'",
        by_digest.path("by-digest")
    );
    assert_eq!(sandbox.shell(&script).ok().stdout, "42\n");
}
