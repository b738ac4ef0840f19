//! `pins`, `why`, and who is named as a holder.

use std::process::Stdio;

use serde_json::{Value, json};

use crate::servers::HttpCache;
use crate::support::{Blob, KIB, Sandbox, eventually};

fn column(list: &Value, field: &str) -> Vec<Value> {
    list.as_array().unwrap().iter().map(|row| row[field].clone()).collect()
}

#[test]
fn pins_shows_what_each_keeps_and_what_only_it_keeps() {
    let test = Sandbox::begin();
    let (shared, own) = (Blob::seeded(1, 400 * KIB), Blob::seeded(2, 200 * KIB));
    for (name, blob) in [("a", &shared), ("twin", &shared), ("b", &own)] {
        test.write(format!("tree/{name}"), &blob.bytes);
    }
    test.shell("digestfs put --pin tree tree; digestfs put --pin 'a\nfile' --ttl 1h tree/a").ok();
    let pins = test.run(&["pins", "--json"]).ok().json();
    let hundreds = |field| {
        Vec::from_iter(column(&pins, field).iter().map(|it| it.as_u64().unwrap() / 102_400))
    };
    assert_eq!((hundreds("size"), hundreds("exclusive_bytes")), (vec![4, 6], vec![0, 2]));
    assert!(pins[0]["expires"].is_string() && pins[1]["expires"].is_null());
    let text = test.run(&["pins"]).ok().stdout;
    assert!(text.lines().count() == 3 && text.contains("400.00 KiB"), "{text}");
}

#[test]
fn why_says_where_it_is_what_keeps_it_and_what_became_of_it() {
    let (test, server, blob) = (Sandbox::begin(), HttpCache::start(), Blob::of("member"));
    test.configure("remote", &server.url());
    test.write("tree/file", &blob.bytes);
    test.run(&["put", "--no-wait", "--loose", "--pin", "tools", "tree"]).ok();
    let why = || test.run(&["why", &blob.hex, "--json"]).ok().json();
    let facts = |why: &Value| {
        json!([why["local"], why["remote"], why["awaits_upload"], column(&why["pins"], "name")])
    };
    assert_eq!(facts(&why()), json!([true, false, true, ["tools"]]));
    assert!(test.run(&["why", "pins/tools/file"]).ok().stdout.contains("as \"tools\""));
    test.shell("digestfs push; digestfs unpin tools; digestfs gc --max-size 1").ok();
    assert_eq!(facts(&why()), json!([false, true, false, []]));
    assert_eq!(column(&why()["events"], "event"), ["published", "uploaded", "removed"]);
    assert!(test.run(&["why", &blob.hex]).ok().stdout.contains("max-size"));
    assert!(!test.stores(&blob));
}

#[test]
fn the_holder_of_what_a_job_has_open_is_the_job() {
    let (test, blob) = (Sandbox::begin(), Blob::of("member"));
    test.write("tree/file", &blob.bytes);
    let (tree, mount) = (test.put_tree("tree"), test.mount_at("mnt", &[]));
    let wait = "sh -c 'echo ready; exec cat'";
    for (script, command) in [
        (format!("exec {wait} 3< mnt/by-digest/{}", blob.hex), "cat"),
        (format!("exec {wait} 3< mnt/{tree}"), "cat"),
        (format!("exec digestfs --store mnt hold {tree} -- {wait}"), "digestfs"),
    ] {
        let mut jobs = [(); 2]
            .map(|()| test.spawn(test.program("sh").args(["-c", &script]).stdin(Stdio::piped())));
        let pids = Vec::from_iter(jobs.iter().map(|job| json!(job.pid())));
        eventually("both are named", || {
            let holders = test.status()["holders"].take();
            let named = column(&holders, "pid");
            column(&holders, "command") == [command; 2]
                && pids.iter().all(|pid| named.contains(pid))
        });
        assert_eq!(
            test.run(&["why", &blob.hex, "--json"]).ok().json()["holders"],
            test.status()["holders"]
        );
        let busy = test.run(&["rm", &blob.hex]).exits(1).says(&format!("({command})"));
        assert!(!busy.stderr.contains(&format!("process {} ", mount.daemon.pid())));
        for job in &mut jobs {
            job.child.stdin = None;
            job.wait().ok();
        }
        eventually("the holds end", || test.status()["holders"] == json!([]));
    }
}
