//! The same random changes in a volume and in a copy give the same tree.

use std::fs::{self, File, Permissions};
use std::io::{self, Write};
use std::os::unix::fs::{PermissionsExt, symlink};
use std::path::{Path, PathBuf};

use fastrand::Rng;

use super::{mount, save};
use crate::saves::join;
use crate::servers::HttpCache;
use crate::support::{Blob, MIB, Sandbox, variable};

fn entries(root: &Path, below: &Path, found: &mut Vec<(PathBuf, fs::FileType)>) {
    let mut listed = Vec::from_iter(fs::read_dir(root.join(below)).unwrap().map(Result::unwrap));
    listed.sort_by_key(fs::DirEntry::file_name);
    for entry in listed {
        let (path, kind) = (below.join(entry.file_name()), entry.file_type().unwrap());
        found.push((path.clone(), kind));
        if kind.is_dir() {
            entries(root, &path, found);
        }
    }
}

/// Names are few, so that a new entry often takes the place of one that the lower layer has.
fn change(root: &Path, random: &mut Rng, is_growing: bool) -> io::Result<()> {
    let mut all = Vec::new();
    entries(root, "".as_ref(), &mut all);
    let mut pick = |is_wanted: fn(&fs::FileType) -> bool| {
        let wanted = Vec::from_iter(all.iter().filter(|it| is_wanted(&it.1)));
        random.choice(wanted).map_or(root.join("absent"), |it| root.join(&it.0))
    };
    let (file, directory, any, parent) =
        (pick(|it| it.is_file()), pick(|it| it.is_dir()), pick(|_| true), pick(|it| it.is_dir()));
    let new =
        if random.u8(..4) == 0 { root } else { &parent }.join(random.char('a'..='e').to_string());
    let bytes = Blob::seeded(
        random.u64(..20),
        if random.u8(..40) == 0 { 3 * MIB } else { random.usize(..3) * 5000 },
    )
    .bytes;
    let is_free = new.symlink_metadata().is_err();
    match random.u8(..if is_growing { 4 } else { 18 }) {
        0 | 1 if !new.is_symlink() => fs::write(new, bytes),
        2 => fs::create_dir(new),
        3 => symlink("/etc/passwd", new),
        4 => File::options().append(true).open(file)?.write_all(b"more"),
        5 => File::options().write(true).open(file)?.set_len(7),
        // It is copied up, and stays as it is. But overlayfs dates a file whose attributes it has copied up before.
        6 => file
            .metadata()?
            .modified()
            .and_then(|time| File::options().write(true).open(file)?.set_modified(time)),
        7 => fs::set_permissions(file, Permissions::from_mode(random.u32(..0o1000))),
        8 => fs::set_permissions(directory, Permissions::from_mode(random.u32(..0o1000))),
        9 => File::open(file)?.set_modified(std::time::UNIX_EPOCH),
        10 => fs::remove_file(any),
        11 => fs::remove_dir_all(&directory).and_then(|()| fs::create_dir(directory)),
        12 if is_free => fs::hard_link(&file, new).and_then(|()| fs::remove_file(file)),
        13 => fs::rename(&any, any.with_file_name(new.file_name().unwrap())),
        14 | 15 => fs::rename(directory, new),
        _ => fs::rename(any, new),
    }
}

/// Gives what has got the present time one that is the same on both sides.
fn play(test: &Sandbox, root: &str, seed: u64, round: u64) -> Vec<bool> {
    let (mut random, steps) =
        (Rng::with_seed(seed * 100 + round), if round == 0 { 150 } else { 25 });
    let outcomes = Vec::from_iter(
        (0..steps).map(|_| change(&test.path(root), &mut random, round == 0).is_ok()),
    );
    test.shell(&format!("find {root} -newermt 2020-01-01 -exec touch -hd @{round}000.5 {{}} +"))
        .ok();
    outcomes
}

#[test]
#[ignore = "needs root"]
fn a_chain_of_volumes_gives_the_trees_of_a_chain_of_copies() {
    let (first, count) = (variable("DIGESTFS_SEED", 1), variable("DIGESTFS_VOLUME_ROUNDS", 4));
    for seed in first..first + count {
        let (test, remote) = (Sandbox::begin(), HttpCache::start());
        let (mut host, copier) = (join(&test, &remote.url()), test.with_store("copies"));
        test.shell("mkdir -p copy/out volume").ok();
        play(&test, "copy/out", seed, 0);
        save(&host, "0", "copy/out");
        for round in 1..=10 {
            if round % 4 == 0 {
                host = join(&test, &remote.url());
            }
            mount(&host, &(round - 1).to_string(), "volume/out");
            assert_eq!(
                test.describe("volume/out"),
                test.describe("copy/out"),
                "seed {seed}, round {round}"
            );
            assert_eq!(
                play(&test, "volume/out", seed, round),
                play(&test, "copy/out", seed, round)
            );
            let [volume, copy] = ["volume/out", "copy/out"].map(|it| test.describe(it));
            assert_eq!(volume.lines().zip(copy.lines()).find(|(one, other)| one != other), None);
            let trees = [(&host, "volume/out"), (&copier, "copy/out")]
                .map(|(it, path)| save(it, &round.to_string(), path));
            assert_eq!(trees[0], trees[1], "seed {seed}, round {round}");
            host.run(&["unmount", "volume/out"]).ok();
        }
        join(&test, &remote.url()).run(&["restore", "10", "last"]).ok();
        assert_eq!(test.describe("last"), test.describe("copy/out"));
    }
}
