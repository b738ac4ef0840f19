//! One program's commands, with `--store` naming the other's mount.

use serde_json::Value;

use crate::support::{Blob, KIB, eventually};
use crate::{
    add_remote, assert_extends, assert_gets_tree, both_ways, evict_all, lay_out_tree, offer,
};

#[test]
#[ignore = "needs a released program"]
fn objects_and_trees_go_in_and_come_out() {
    both_ways(|one, other| {
        let (mount, files) = (one.mount(&[]), lay_out_tree(one));
        let (through, absent) = (other.with_store(&mount.root), Blob::of("absent").hex);
        through.put(&files[2]);
        assert!(through.run(&["get", &files[2].hex]).ok().bytes == files[2].bytes);
        through.run(&["put", "--expect", &absent, "tree/top"]).exits(1).says(&files[0].hex);
        assert!(!one.stores(&files[0]));

        let tree = through.put_tree("tree");
        assert_eq!(tree, one.with_store("apart").put_tree("tree"));
        assert_gets_tree(&through, &tree);
        for has in [&["has"][..], &["has", "--local"]] {
            let missing = through.run(&[has, &[&tree, &absent, &files[1].hex]].concat()).exits(1);
            assert_eq!(missing.stdout.trim(), absent);
        }
        through.run(&["get", &absent]).exits(1);
        through.run(&["hold", &absent, "--", "true"]).exits(1);
        through.run(&["hold", &tree, "--", "sh", "-c", "exit 7"]).exits(7);
        through.run(&["hold", &format!("trees/{}", files[0].hex), "--", "true"]).exits(2);
    });
}

#[test]
#[ignore = "needs a released program"]
fn pins_and_refs_are_set_read_and_removed() {
    both_ways(|one, other| {
        let (mount, [top, ..]) = (one.mount(&[]), lay_out_tree(one));
        let through = other.with_store(&mount.root);
        through.run(&["put", "--pin", "tools", "--ref", "latest", "--ttl", "1h", "tree"]).ok();
        through.run(&["pin", "top", &top.hex]).ok();
        evict_all(one);
        let (tree, pins) = (one.status()["pins"][0]["id"].clone(), one.status()["pins"].clone());
        assert!(pins[0]["expires"].is_string() && pins[1]["id"] == top.hex, "{pins}");
        let tree = tree.as_str().unwrap();
        assert_gets_tree(one, tree);

        let record = through.run(&["ref", "get", "latest", "--json"]).ok().json();
        assert!(record["id"] == tree && record["expires"].is_string(), "{record}");
        through.run(&["ref", "set", "latest", &top.hex, "--if-absent"]).exits(1);
        through.run(&["ref", "set", "latest", tree, "--if", &top.hex]).exits(1);
        through.run(&["ref", "set", "latest", &top.hex, "--if", tree]).ok();
        through.run(&["ref", "set", "odd \u{e9}\"", tree, "--if-absent"]).ok();
        let listed = format!("{}  latest\n{tree}  odd \u{e9}\"\n", top.hex);
        assert_eq!([&through, one].map(|host| host.run(&["ref", "ls"]).ok().stdout), [&*listed; 2]);

        for removal in [&["ref", "rm", "latest"][..], &["unpin", "tools"], &["unpin", "top"]] {
            through.run(removal).ok();
            through.run(removal).exits(1);
        }
        through.run(&["ref", "get", "latest"]).exits(1);
        assert_eq!(one.status()["pins"], Value::Array(Vec::new()));
    });
}

#[test]
#[ignore = "needs a released program"]
fn a_read_only_mount_answers_and_takes_no_changes() {
    both_ways(|one, other| {
        let blob = Blob::of("present");
        one.put(&blob);
        let mount = one.mount(&["--read-only"]);
        let through = other.with_store(&mount.root);
        through.run(&["hold", &blob.hex, "--", "true"]).ok();
        through.run(&["pin", "x", &blob.hex]).exits(2).says("read-only");
        through.run_with_input(&["put", "-"], "new").exits(2).says("read-only");
    });
}

#[test]
#[ignore = "needs a released program"]
fn the_owner_reports_fetches_and_pushes() {
    both_ways(|one, other| {
        let server = add_remote(one);
        let (steered, seams) = one.steered();
        seams.set_background(false);
        let mut mount = steered.mount(&[]);
        let through = other.with_store(&mount.root);
        let [far, near, last] = [1, 2, 3].map(|seed| Blob::seeded(seed, KIB));
        offer(&server, &far);
        through.run(&["fetch", &far.hex]).ok();
        assert!(one.stores(&far));
        through.run(&["fetch", &near.hex]).exits(1);
        mount.publish(&near).unwrap();
        through.run(&["push"]).ok();
        assert_eq!(server.entry(&format!("/cas/{}", near.hex)), Some(near.bytes));

        assert_eq!(through.status()["mounts"][0]["pid"], mount.daemon.pid());
        for command in ["status", "ls", "events"] {
            let [direct, through] =
                [other, &through].map(|host| host.run(&[command, "--json"]).ok().json_lines());
            assert!(!direct.is_empty());
            assert_extends(&through.into(), &direct.into(), command);
        }
        let follower = through.start(&["events", "--follow"]);
        eventually("it has caught up", || follower.stdout_so_far().contains(&near.hex));
        mount.publish(&last).unwrap();
        eventually("it follows", || follower.stdout_so_far().contains(&last.hex));
        drop(follower);

        through.run(&["config", "max-size", "1G"]).ok();
        through.run(&["rm", &far.hex]).ok();
        through.run(&["gc"]).ok();
        through.run(&["verify"]).ok();
        assert!(!one.stores(&far) && one.status()["max_size"] == 1 << 30);
        eventually("it is unmounted", || {
            other.run(&["unmount", mount.root.to_str().unwrap()]).code == 0
        });
        mount.daemon.wait().ok();
    });
}
