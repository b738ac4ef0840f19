//! Both programs work on one store.

use std::fs::{self, File};
use std::io::Write;

use crate::entries::Entry;
use crate::support::{Blob, KIB, MIB, close, eventually};
use crate::{assert_agree, assert_gets_tree, both_ways, evict_all, lay_out_tree, old_and_new};

#[test]
#[ignore = "needs a released program"]
fn each_reads_and_changes_what_the_other_stored() {
    both_ways(|one, other| {
        let ([top, _, large], tree) = (lay_out_tree(one), one.put_tree("tree"));
        assert_eq!(other.with_store("apart").put_tree("tree"), tree);
        one.run(&["pin", "tools", &tree, "--ttl", "1h"]).ok();
        one.run(&["ref", "set", "latest", &tree]).ok();
        assert_gets_tree(other, &tree);
        assert!(other.run(&["get", &large.hex]).ok().bytes == large.bytes);

        other.run(&["ref", "set", "latest", &top.hex, "--if-absent"]).exits(1);
        other.run(&["ref", "set", "latest", &top.hex, "--if", &tree]).ok();
        assert_eq!(one.run(&["ref", "get", "latest"]).ok().stdout.trim(), top.hex);
        other.run(&["unpin", "tools"]).ok();
        other.run(&["rm", &large.hex]).ok();
        one.run(&["has", &tree]).exits(1);
        one.run(&["verify"]).ok();
    });
}

#[test]
#[ignore = "needs a released program"]
fn both_report_the_same_of_what_both_did() {
    old_and_new(|old, new| {
        for (host, seed) in [(new, 0), (old, 10)] {
            let [pinned, removed, damaged] = [1, 2, 3].map(|n| Blob::seeded(seed + n, KIB));
            [&pinned, &removed, &damaged].into_iter().for_each(|blob| host.put(blob));
            host.run(&["pin", &format!("pin{seed}"), &pinned.hex, "--ttl", "1h"]).ok();
            host.run(&["get", &pinned.hex]).ok();
            host.run(&["rm", &removed.hex]).ok();
            host.run(&["get", &removed.hex]).exits(1);
            host.damage(&damaged.hex);
            host.run(&["verify", "--repair"]).exits(1);
        }
        assert_agree(old, new);
        let status = old.status();
        assert_eq!(
            ["published", "hits", "misses", "quarantined"].map(|it| &status[it]),
            [6, 2, 2, 2]
        );
    });
}

#[test]
#[ignore = "needs a released program"]
fn names_that_one_mount_writes_show_in_the_other() {
    both_ways(|one, other| {
        let (writer, reader) = (one.mount(&["--bazel"]), other.mount(&["--bazel"]));
        for entry in [Entry::Ref("name"), Entry::Action("key")] {
            assert_eq!(entry.read(&reader), None);
            for value in ["first", "second"].map(Blob::of) {
                entry.write(&one.with_store(&writer.root), &writer, &value);
                eventually("the value shows", || entry.read(&reader) == Some(value.hex.clone()));
            }
        }
        other.run(&["verify"]).ok();
    });
}

#[test]
#[ignore = "needs a released program"]
fn the_old_daemon_works_on_through_an_upgrade() {
    old_and_new(|old, new| {
        let mut installed = old.clone();
        installed.binary = old.path("digestfs");
        let install = |program| {
            let mut command = old.program("install");
            old.spawn(command.arg(program).arg(&installed.binary)).wait().ok();
        };
        install(&old.binary);
        let mut before = installed.mount(&[]);
        let [read, written, later] = [1, 2, 3].map(|seed| Blob::seeded(seed, MIB));
        before.publish(&read).unwrap();
        let reader = File::open(before.object(&read)).unwrap();
        // A child would close a copy of an open draft, which is a verdict unless it is in staging/.
        let mut writer = File::create(before.path("staging/draft")).unwrap();
        writer.write_all(&written.bytes[..KIB]).unwrap();

        install(&new.binary);
        let after = installed.mount(&[]);
        evict_all(&installed);
        writer.write_all(&written.bytes[KIB..]).unwrap();
        close(writer).unwrap();
        fs::rename(before.path("staging/draft"), before.object(&written)).unwrap();
        after.publish(&later).unwrap();
        for mount in [&before, &after] {
            assert!([&read, &written, &later].iter().all(|blob| mount.serves(blob)));
        }
        drop(reader);
        assert_eq!(installed.status()["mounts"].as_array().unwrap().len(), 2);

        installed.run(&["unmount", before.root.to_str().unwrap()]).ok();
        before.daemon.wait().ok();
        let again = installed.mount_at(&before.root, &[]);
        assert!(again.serves(&written));
        [again, after].into_iter().for_each(|mount| mount.unmount());
        assert_agree(old, new);
    });
}

#[test]
#[ignore = "needs a released program"]
fn each_clears_up_after_the_others_dead_daemon() {
    both_ways(|one, other| {
        let (mut dead, blob) = (one.mount(&[]), Blob::seeded(1, MIB));
        dead.publish(&blob).unwrap();
        fs::write(dead.path("staging/left"), &blob.bytes).unwrap();
        dead.kill();
        other.run(&["gc"]).ok();
        assert!(other.staged_files().is_empty() && other.status()["staged_bytes"] == 0);
        assert!(other.mount_at(&dead.root, &[]).serves(&blob));
        one.run(&["verify"]).ok();
    });
}

#[test]
#[ignore = "needs a released program"]
fn the_step_to_format_2_waits_until_no_released_process_has_the_store_open() {
    old_and_new(|old, new| {
        let (mount, blob) = (old.mount(&[]), Blob::of("kept"));
        mount.publish(&blob).unwrap();
        let process = format!("process {}", mount.daemon.pid());
        for (key, value) in [("transfers", "4"), ("remote", "az://cache")] {
            new.run(&["config", key, value]).exits(2).says(&process).says("restart");
        }
        assert!(mount.serves(&blob));
        mount.unmount();

        // One that starts in the middle of the step undoes it.
        let (steered, seams) = new.steered();
        let checked = seams.pause("peers-checked");
        let mut step = steered.start(&["config", "transfers", "4"]);
        checked.wait_until_reached();
        let mount = old.mount(&[]);
        checked.resume();
        step.wait().exits(2).says("restart");
        old.run(&["status"]).ok();
        mount.unmount();

        new.configure("transfers", "4");
        old.run(&["status"]).exits(2).says("newer");
        assert!(new.mount(&[]).serves(&blob));
    });
}

#[test]
#[ignore = "needs a released program"]
fn no_tree_with_times_is_stored_or_protected_beside_a_released_daemon() {
    old_and_new(|old, new| {
        lay_out_tree(new);
        let (server, mount) = (crate::add_remote(new), old.mount(&[]));
        let other = new.with_store("other");
        other.configure("remote", &server.url());
        other
            .shell(
                "digestfs save key tree; digestfs put --preserve --ref timed tree; digestfs push",
            )
            .ok();
        let process = format!("process {}", mount.daemon.pid());
        for command in ["put --preserve tree", "put --tar - < archive", "save key tree"] {
            for host in [new, &new.with_store(&mount.root)] {
                host.shell(&format!("tar -cf archive tree; digestfs {command}"))
                    .exits(2)
                    .says("restart");
            }
        }
        for command in ["restore key copy", "pin p refs/timed", "hold refs/timed -- true"] {
            new.shell(&format!("digestfs {command}")).exits(2).says(&process).says("restart");
        }
        assert_eq!(new.shell("digestfs cached key tree -- echo ran").ok().stdout, "ran\n");
        old.run(&["verify"]).ok();
        mount.unmount();
        new.run(&["restore", "key", "copy"]).ok();
        old.run(&["gc"]).exits(2).says("newer");
    });
}

#[test]
#[ignore = "needs a released program, root and Linux 6.5"]
fn the_kernel_serves_no_tree_that_a_released_collector_could_take() {
    old_and_new(|old, new| {
        new.write("tree/file", "member");
        let (daemon, tree) = (old.mount(&[]), new.put_tree("tree"));
        let mount = ["mount", "kernel", "--kernel", "--tree", &tree];
        new.run(&mount).exits(2).says(&format!("process {}", daemon.daemon.pid()));
        daemon.unmount();
        new.run(&mount).ok();
        old.run(&["gc", "--max-size", "1K"]).exits(2).says("format");
    });
}
