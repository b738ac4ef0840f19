//! `hold` where its holds could be lost.

use crate::support::{Blob, Process, Sandbox, eventually};

/// Holds `blob` for as long as the sandbox's directory is there.
fn hold(sandbox: &Sandbox, blob: &Blob) -> Process {
    let job = r#"echo started; while [ -d "$HOME" ]; do sleep 0.1; done"#;
    let holder = sandbox.start(&["hold", &blob.hex, "--", "sh", "-c", job]);
    eventually("the job starts", || holder.stdout_so_far().contains("started"));
    holder
}

#[test]
fn it_holds_again_through_a_restarted_mount() {
    let (test, blob) = (Sandbox::begin(), Blob::of("held"));
    test.put(&blob);
    let mut first = test.mount_at("mnt", &[]);
    let holder = hold(&test.with_store("mnt"), &blob);
    first.kill();
    eventually("it tells of the loss", || holder.stderr_so_far().contains("nothing is held"));
    let _second = test.mount_at("mnt", &[]);
    eventually("it holds again", || holder.stderr_so_far().contains("1 of 1 held again"));
    test.run(&["rm", &blob.hex]).exits(1).says("busy");
}

#[test]
#[ignore = "needs root"]
fn a_read_only_bind_of_the_store_protects() {
    let (test, [held, open]) = (Sandbox::begin(), ["held", "open"].map(Blob::of));
    [&held, &open].into_iter().for_each(|blob| test.put(blob));
    test.write("tree/member", "member");
    let tree = test.put_tree("tree");
    test.shell("mkdir bind; mount --bind -o ro store bind").ok();
    let bound = test.with_store("bind");
    let (holder, mount) = (hold(&bound, &held), bound.mount(&["--read-only"]));
    let _file = std::fs::File::open(mount.object(&open)).unwrap();
    let collect = ["digestfs", "--store", "store", "gc", "--max-size", "1"];
    bound.run(&[&["hold", &tree, "--"], &collect[..]].concat()).ok();
    test.run(&["has", &held.hex, &open.hex, &tree]).ok();
    assert_eq!(holder.stderr_so_far(), "");
}

#[test]
#[ignore = "needs root"]
fn a_running_collector_sees_a_tree_that_is_held_through_a_read_only_bind() {
    let (test, [spare, member]) = (Sandbox::begin(), ["spare", "member"].map(Blob::of));
    test.put(&spare);
    test.write("tree/member", "member");
    let (tree, mount) = (test.put_tree("tree"), test.mount(&[]));
    // From here on the daemon expects to be told of new holds.
    std::fs::remove_file(mount.object(&spare)).unwrap();
    test.shell("mkdir bind; mount --bind -o ro store bind").ok();
    let member = mount.object(&member);
    let remove = ["hold", &tree, "--", "rm", member.to_str().unwrap()];
    test.with_store("bind").run(&remove).exits(1).says("busy");
}

#[test]
fn it_tells_when_the_locks_are_removed() {
    let (test, blob) = (Sandbox::begin(), Blob::of("held"));
    test.put(&blob);
    let mut holder = test.start(&["hold", &blob.hex, "--", "rm", "-r", "store/run"]);
    holder.wait().ok().says("nothing is held");
    assert!(!test.store.join("run").exists());
}
