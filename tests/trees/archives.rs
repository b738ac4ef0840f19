//! `put --tar` and `get --tar`.

use tar::{Builder, EntryType, Header};

use super::preserved::lay_out;
use crate::support::{Outcome, Sandbox};

/// Adds to `work` what tar's first headers had no room for.
fn add_oddities(sandbox: &Sandbox) {
    let script = r#"cd work; long=$(printf 'ü%0200d' 0); mkdir -p $long/$long; echo x > "$long/$long/new
line"; ln -s $long/$long/$long far; ln a hard; truncate -s 3M sparse
        for at in 1 20 40 60 80 100 120; do echo x | dd of=sparse bs=16k seek=$at conv=notrunc 2> /dev/null; done"#;
    sandbox.shell(script).ok();
}

/// Checks that the archive which `command` writes gives the tree that GNU tar unpacks.
fn agrees_with_unpacking(test: &Sandbox, command: &str) {
    let (tree, unpacked) = (test.fresh_path("tree"), test.fresh_path("unpacked"));
    let script = format!(
        "{command} > archive; digestfs get $(cat archive | digestfs put --tar - | cut -d' ' -f1) {tree:?}
        mkdir {unpacked:?}; tar --delay-directory-restore -xpf archive -C {unpacked:?}; touch -r {tree:?} {unpacked:?}"
    );
    test.shell(&script).ok();
    assert_eq!(test.describe(tree), test.describe(unpacked), "{command}");
}

#[test]
fn what_gnu_tar_writes_is_taken() {
    let test = Sandbox::begin();
    lay_out(&test);
    add_oddities(&test);
    for options in [
        "--format=gnu",
        "--format=gnu -S",
        "--format=pax",
        "--format=pax -S",
        "--format=pax -S --sparse-version=0.0",
        "--format=pax -S --sparse-version=0.1",
        "-V label",
        "-g snapshot",
    ] {
        agrees_with_unpacking(&test, &format!("tar {options} -C work -c ."));
    }
    agrees_with_unpacking(&test, "tar --format=v7 -C work -c a link empty");
}

#[test]
#[ignore = "needs bsdtar, git and Python"]
fn what_bsdtar_git_and_python_write_is_taken() {
    let test = Sandbox::begin();
    lay_out(&test);
    add_oddities(&test);
    // The two disagree about the fraction of a time before 1970.
    test.shell("touch work/shut/in").ok();
    let python = r#"python3 -c 'import sys, tarfile
with tarfile.open(fileobj=sys.stdout.buffer, mode="w|") as tar: tar.add("work")'"#;
    let git = "(cd work; git init -q; git add .; git -c user.name=a -c user.email=a@example.invalid commit -qm a; git archive HEAD)";
    for command in ["bsdtar -cf - work", "bsdtar --format pax -cf - work", python, git] {
        agrees_with_unpacking(&test, command);
    }
}

#[test]
fn a_tree_goes_out_as_an_archive_and_comes_back_the_same() {
    let test = Sandbox::begin();
    lay_out(&test);
    add_oddities(&test);
    let mount = test.mount(&[]);
    let tree = test.shell("digestfs put --preserve work | cut -d' ' -f1").ok().stdout;
    for host in [&*test, &test.with_store(&mount.root)] {
        let script = format!(
            "digestfs get --tar {0} out.tar; digestfs get --tar {0} | cmp - out.tar
            digestfs put --tar --pin p --expect {0} out.tar",
            tree.trim()
        );
        host.shell(&script).ok();
    }
    test.shell("mkdir copy; tar -xpf out.tar -C copy").ok();
    assert_eq!(test.describe("copy"), test.describe("work"));
    let plain = test.put_tree("work");
    test.shell(&format!("mkdir plain; digestfs get --tar {plain} | tar -xC plain")).ok();
    assert_eq!(test.put_tree("plain"), plain);
    test.run(&["get", "--tar", "pins/p/a"]).exits(2).says("names an object");
}

/// Each entry is a kind, a name, and its content or target.
pub fn archive(entries: &[(EntryType, &str, &str)]) -> Vec<u8> {
    let mut builder = Builder::new(Vec::new());
    for &(kind, name, text) in entries {
        let (mut header, content) = (Header::new_gnu(), if kind.is_file() { text } else { "" });
        header.as_old_mut().name[..name.len()].copy_from_slice(name.as_bytes());
        header.set_link_name_literal(text).unwrap();
        header.set_entry_type(kind);
        header.set_size(content.len() as u64);
        header.set_mode(0o755);
        header.set_mtime(1);
        header.set_cksum();
        builder.append(&header, content.as_bytes()).unwrap();
    }
    builder.into_inner().unwrap()
}

pub fn put(sandbox: &Sandbox, bytes: &[u8]) -> Outcome {
    sandbox.run_with_input(&["put", "--tar", "--pin", "p", "-"], bytes)
}

#[test]
fn parents_may_be_missing_and_the_last_of_a_name_counts() {
    use EntryType::{Directory, Fifo, Link, Regular};
    let test = Sandbox::begin();
    let entries = [
        (Regular, "/deep/down//file", "first"),
        (Link, "hard", "./deep/down/file"),
        (Regular, "./deep/down/file", "second"),
        (Directory, "deep/", ""),
        (Regular, "becomes", "file"),
        (Directory, "becomes", ""),
        (Regular, "becomes/inner", "inner"),
        (Fifo, "pipe", ""),
    ];
    put(&test, &archive(&entries)).ok().says("skipping \"pipe\"");
    let found = test
        .shell("digestfs get pins/p copy; cd copy; grep -r . | sort; stat -c %Y deep")
        .ok()
        .stdout;
    assert_eq!(found, "becomes/inner:inner\ndeep/down/file:second\nhard:first\n1\n");
}

#[test]
fn what_is_no_sound_archive_is_refused_with_the_cause() {
    use EntryType::{Link, Regular, Symlink};
    let test = Sandbox::begin();
    let refuse = |bytes: &[u8], cause: &str| put(&test, bytes).exits(2).says(cause);
    refuse(&archive(&[(Regular, "a/../../b", "x")]), "\"..\" in a name");
    refuse(&archive(&[(Link, "a", "../b")]), "\"..\" in a name");
    refuse(&archive(&[(Link, "a", "b")]), "no earlier file");
    refuse(&archive(&[(Symlink, "a", "/etc"), (Regular, "a/b", "x")]), "out of the tree");
    refuse(b"", "empty");
    refuse(b"<html>Sign in</html>", "not a tar archive");
    let mut sound = archive(&[(Regular, "a", "some text"), (Regular, "b", "x")]);
    for length in [512, 515, 600, 1024, 1100, 2048] {
        refuse(&sound[..length], "cut short");
    }
    refuse(b"PK\x03\x04 and so on", "bsdtar");
    sound[1024] ^= 1;
    refuse(&sound, "damaged");
    assert_eq!(test.run(&["pins", "--json"]).ok().stdout, "[]\n");
}
