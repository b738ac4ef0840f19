//! Archives as they ship: compressed, damaged on the way, and written by other programs than GNU tar.

use tar::EntryType::{self, Link, Regular, Symlink};
use tar::Header;

use super::archives::{archive, put};
use crate::support::{Blob, MIB, Sandbox};

const COMPRESSORS: [&str; 4] = ["gzip", "xz", "zstd", "bzip2"];
const END: [u8; 1024] = [0; 1024];

/// A member whose header `alter` may change.
fn member(kind: EntryType, name: &str, content: &[u8], alter: impl FnOnce(&mut Header)) -> Vec<u8> {
    let mut header = Header::new_ustar();
    header.set_path(name).unwrap();
    header.set_entry_type(kind);
    header.set_size(content.len() as u64);
    header.set_mode(0o644);
    header.set_mtime(1);
    alter(&mut header);
    header.set_cksum();
    let mut bytes = [header.as_bytes(), content].concat();
    bytes.resize(bytes.len().next_multiple_of(512), 0);
    bytes
}

fn pax(kind: u8, key: &str, value: &str) -> Vec<u8> {
    let text = |len: usize| format!("{len} {key}={value}\n");
    let record = (value.len()..).map(|len| (len, text(len))).find(|(len, it)| it.len() == *len);
    member(EntryType::new(kind), "pax", record.unwrap().1.as_bytes(), |_| {})
}

/// Each file of the archive, with its content.
#[track_caller]
fn files(test: &Sandbox, bytes: &[u8]) -> String {
    put(test, bytes).ok();
    test.shell("rm -rf copy; digestfs get pins/p copy; cd copy; grep -r . | sort").ok().stdout
}

#[test]
fn a_compressed_archive_is_the_same_tree_unless_it_is_damaged_or_cut() {
    let test = Sandbox::begin();
    test.write("work/a", Blob::seeded(1, MIB).bytes);
    let tree = test.shell("tar -cf a.tar work; digestfs put --tar a.tar").ok().stdout;
    let tree = tree.split(' ').next().unwrap();
    for compressor in COMPRESSORS {
        let sound = test.shell(&format!("{compressor} < a.tar")).ok().bytes;
        let (mut flipped, mut trailer) = (sound.clone(), sound.clone());
        flipped[sound.len() / 2] ^= 1;
        trailer[sound.len() - 3] ^= 1;
        for bad in [&flipped, &trailer, &sound[..sound.len() - 2]] {
            put(&test, bad).exits(2).says("damaged");
        }
        assert_eq!(test.run(&["pins", "--json"]).ok().stdout, "[]\n");
        test.run_with_input(&["put", "--tar", "--expect", tree, "-"], &sound).ok();
        let halves = format!("head -c 700 a.tar | {compressor}; tail -c +701 a.tar | {compressor}");
        test.shell(&format!("({halves}) | digestfs put --tar --expect {tree} -")).ok();
    }
}

#[test]
fn no_name_is_set_unless_the_archive_has_the_published_hash() {
    let test = Sandbox::begin();
    test.write("a.tar", archive(&[(Regular, "a", "x")]));
    for command in ["cat", "gzip"] {
        let shipped = Blob::of(test.shell(&format!("{command} < a.tar")).ok().bytes);
        let put = |hex: &str| {
            let arguments = ["put", "--tar", "--ref", command, "--archive-sha256", hex, "-"];
            test.run_with_input(&arguments, &shipped.bytes)
        };
        assert_ne!(put(&Blob::of("other").hex).says(&shipped.hex).code, 0);
        test.run(&["ref", "get", command]).exits(1);
        put(&shipped.hex).ok();
        test.run(&["ref", "get", command]).ok();
    }
}

#[test]
fn an_archive_that_expands_past_the_cache_is_refused() {
    let test = Sandbox::begin();
    test.configure("max-size", "8M");
    test.write("a.tar", archive(&[(Regular, "a", "x")]));
    test.shell("cat a.tar /dev/zero | zstd -1 | digestfs put --tar -").exits(2).says("max-size");
}

#[test]
fn what_other_writers_do_is_read_as_tar_reads_it() {
    let test = Sandbox::begin();
    let file = |name: &str, text: &str| member(Regular, name, text.as_bytes(), |_| {});
    let sized_link = member(Link, "b", b"", |header| {
        header.set_link_name("a").unwrap();
        header.set_size(3);
    });
    let bytes =
        [file("a", "one"), sized_link, file("c", ""), file("d", "two"), END.into()].concat();
    assert_eq!(files(&test, &bytes), "a:one\nb:one\nd:two\n");
    assert!(test.path("copy/c").exists());

    let long = "n".repeat(150);
    let bytes = [pax(b'X', "path", &long), file("cut", "x"), END.into()].concat();
    assert_eq!(files(&test, &bytes), format!("{long}:x\n"));

    let blank = member(Regular, "a", b"x", |header| header.as_old_mut().mtime.fill(0));
    assert_eq!(files(&test, &[blank, END.into()].concat()), "a:x\n");

    let through =
        [(Regular, "usr/lib/a", "1"), (Symlink, "lib", "usr/lib"), (Regular, "lib/b", "2")];
    assert_eq!(files(&test, &archive(&through)), "usr/lib/a:1\nusr/lib/b:2\n");

    let prefixed = member(Regular, "a", b"x", |header| {
        let fields = header.as_ustar_mut().unwrap();
        (fields.prefix[0], fields.version) = (b'p', [0, 0]);
    });
    assert_eq!(files(&test, &[prefixed, END.into()].concat()), "p/a:x\n");
    let both = [pax(b'x', "path", "pax"), member(EntryType::GNULongName, "l", b"gnu", |_| {})];
    assert_eq!(files(&test, &[both.concat(), file("a", "x"), END.into()].concat()), "pax:x\n");
    let fifo = [(EntryType::Fifo, "f", ""), (Link, "g", "f"), (Regular, "a", "x")];
    assert_eq!(files(&test, &archive(&fifo)), "a:x\n");

    let [one, two] = ["a", "b"].map(|name| {
        test.write("part", file(name, "x"));
        test.shell("gzip < part").ok().bytes
    });
    assert_eq!(files(&test, &[&one, &END[..], &two].concat()), "a:x\nb:x\n");
    put(&test, &[&one[..], &[0], &two[1..]].concat()).exits(2).says("damaged");

    let unmarked = file("a", "x");
    assert_eq!(files(&test, &zstd::bulk::compress(&unmarked, 1).unwrap()), "a:x\n");
    put(&test, &unmarked).exits(2).says("cut short");
}

#[test]
fn a_small_archive_takes_little_memory_whatever_its_names_and_headers() {
    let test = Sandbox::begin();
    let put = |members: Vec<Vec<u8>>| {
        test.write("a.tar", [members.concat(), END.into()].concat());
        test.shell("ulimit -d 1000000; digestfs put --tar a.tar")
    };
    let empty = |name: &str| member(Regular, name, b"", |_| {});
    let deep = |n| [pax(b'x', "path", &format!("{n}/{}f", "d/".repeat(250))), empty("f")].concat();
    put((0..3000).map(deep).collect()).exits(2).says("250,000");
    let global = pax(b'g', "comment", &"x".repeat(900_000));
    put([global].into_iter().chain((0..5000).map(|n| empty(&n.to_string()))).collect()).ok();
}

#[test]
fn an_exported_header_has_a_name_and_a_save_comes_back_the_same() {
    let test = Sandbox::begin();
    test.write(format!("work/{0}/{0}", "n".repeat(120)), "x");
    test.run(&["save", "k", "work"]).ok();
    let listed = test.run(&["key", "ls", "--json"]).ok().json();
    let tree = listed[0]["id"].as_str().unwrap();
    let bytes = test.run(&["get", "--tar", tree]).ok().bytes;
    let mut archive = tar::Archive::new(&bytes[..]);
    let headers = Vec::from_iter(archive.entries().unwrap().raw(true).map(Result::unwrap));
    assert!(headers.iter().any(|it| it.header().entry_type().is_pax_local_extensions()));
    assert!(headers.iter().all(|it| it.header().as_old().name[0] != 0));
    test.run_with_input(&["put", "--tar", "--expect", tree, "-"], &bytes).ok();
}
