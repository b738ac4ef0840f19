//! Names, and paths below trees, as IDs.

use std::fs;

use crate::support::{Blob, Sandbox};

/// A tree that is both `pins/gcc` and `refs/gcc`.
fn toolchain(test: &Sandbox) -> String {
    let script = "mkdir -p tree/bin tree/refs; cd tree; echo gcc > bin/gcc; echo lib > refs/lib
        ln -s gcc bin/cc; ln -s ../refs bin/lib; ln -s loop loop; ln -s /bin absolute; ln -s .. up
        digestfs put --pin gcc --ref gcc .";
    test.shell(script).ok();
    test.put_tree("tree")
}

#[test]
fn they_lead_where_the_mount_would() {
    let test = Sandbox::begin();
    let (tree, mount) = (toolchain(&test), test.mount_at("pins/my mnt", &[]));
    let root = mount.root.display();
    for way in [test.clone(), test.with_store(&mount.root)] {
        for top in ["pins/gcc", "refs/gcc", &tree] {
            for top in [top.to_owned(), format!("{root}/{top}")] {
                assert_eq!(way.run(&["get", &format!("{top}/bin/cc")]).ok().stdout, "gcc\n");
                assert_eq!(way.run(&["get", &format!("{top}/bin/lib/lib")]).ok().stdout, "lib\n");
            }
        }
        let absent = ["x", "loop", "absolute/gcc", "up/bin", "bin/gcc/x", "bin/lib/../gcc"];
        let absent = absent.map(|path| format!("pins/gcc/{path}\n")).concat() + "refs/none\n";
        let list = format!("pins/gcc\nrefs/gcc/bin/\n{absent}");
        assert_eq!(way.run_with_input(&["has", "-"], list).exits(1).stdout, absent);
        way.run(&["get", "pins/none"]).exits(1).says("pins/none");
        let gcc = Blob::of("gcc\n").hex;
        way.run(&["has", &format!("{root}/by-digest/{gcc}"), &format!("{gcc}  a/refs/x")]).ok();
    }
    let other = test.with_store("other");
    other.shell("echo gcc | digestfs put --pin gcc -").ok();
    assert_eq!(other.run(&["get", &format!("{root}/pins/gcc/bin/cc")]).ok().stdout, "gcc\n");
}

#[test]
fn every_command_and_flag_takes_them() {
    let test = Sandbox::begin();
    toolchain(&test);
    let script = "digestfs pin cc refs/gcc/bin/cc; digestfs ref set now pins/cc
        digestfs ref set now pins/gcc/refs --if pins/cc; digestfs get refs/now copy
        digestfs put --expect pins/cc tree/bin/gcc; digestfs fetch pins/gcc refs/now/lib
        diff -r copy tree/refs";
    test.shell(script).ok();
    test.run(&["put", "--expect", "pins/cc", "tree/refs/lib"]).exits(1);
    let mount = test.mount(&["--tree", "pins/gcc/bin"]);
    assert_eq!(fs::read(mount.path("cc")).unwrap(), b"gcc\n");
    mount.unmount();

    // A member's path works only while its whole tree is there.
    let script = "digestfs unpin gcc; digestfs hold refs/gcc/bin/cc -- digestfs gc --max-size 1
        digestfs has refs/gcc";
    test.shell(script).ok();
    test.run(&["rm", "refs/none", "refs/gcc/refs/lib"]).exits(1).says("refs/none");
    assert!(!test.stores(&Blob::of("lib\n")));
}

#[test]
fn a_path_may_reach_a_mount_by_a_symlink_or_the_working_directory() {
    let test = Sandbox::begin();
    let (_, _mount) = (toolchain(&test), test.mount_at("mnt", &[]));
    let script = "ln -s mnt/pins/gcc link; digestfs get $PWD/link/bin/cc
        cd mnt/pins/gcc; digestfs has .; digestfs get ./bin/cc; digestfs get bin/cc";
    assert_eq!(test.shell(script).ok().stdout, "gcc\n".repeat(3));
    test.run(&["has", "tree/bin/cc"]).exits(2).says("not an ID");
}
