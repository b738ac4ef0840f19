//! What `status` and `gc` say about who keeps what.

use std::fs::{self, File};

use super::common::*;
use crate::support::*;

#[test]
fn status_and_gc_say_who_keeps_the_cache_above_its_target() {
    let sandbox = Sandbox::begin();
    let all: Vec<_> = (1..5).map(|n| Blob::seeded(n as u64, n * 64 * KIB)).collect();
    put_aged(&sandbox, &all);
    let (steered, failpoints) = sandbox.steered();
    failpoints.set_background(false);
    let mount = steered.mount(&[]);
    sandbox.run(&["pin", "job", &all[0].hex, "--ttl", "1h"]).ok();
    let holder = hold(&sandbox, &all[1]);
    let _open = File::open(mount.object(&all[2])).unwrap();
    fs::write(mount.path("staging/scratch"), vec![1; 32 * KIB]).unwrap();
    sandbox.configure("max-size", "100K");

    let report = sandbox.run(&["gc", "--json"]).ok().json();
    let status = sandbox.status();
    for said in [&report, &status] {
        assert_eq!(said["pinned_bytes"], 64 * KIB);
        assert_eq!(said["held_bytes"], (128 + 192) * KIB);
        assert_eq!(said["staged_bytes"], 36 * KIB);
        assert_eq!(said["shortfall_bytes"], said["usage_bytes"].as_u64().unwrap() - 100 * 1024);
    }
    assert_eq!(status["objects"], 3);
    assert_eq!(status["mounts"][0]["path"], mount.root.to_str().unwrap());
    assert!(status["pins"][0]["expires"].is_string());
    assert!(sandbox.run(&["gc"]).ok().stdout.contains("64.00 KiB is pinned"));
    let text = sandbox.run(&["status"]).ok().stdout;
    for line in [
        format!("{} as \"job\" until", all[0].hex),
        format!("{} by process {}", all[1].hex, holder.pid()),
        format!("{} by process {}", all[2].hex, std::process::id()),
        "beyond the limits".to_owned(),
    ] {
        assert!(text.contains(&line), "no {line:?} in {text}");
    }
}

#[test]
fn hits_and_misses_add_up_over_all_processes() {
    let sandbox = Sandbox::begin();
    let blob = Blob::of("read");
    sandbox.put(&blob);
    let mount = sandbox.mount(&[]);
    assert!(mount.serves(&blob) && mount.serves(&blob));
    sandbox.run(&["get", &blob.hex]).ok();
    sandbox.run(&["get", &Blob::of("absent").hex]).exits(1);
    mount.unmount();
    let status = sandbox.status();
    assert_eq!([&status["hits"], &status["misses"], &status["published"]], [3, 1, 1]);
    assert_eq!(status["hit_rate"], 0.75);
    assert_eq!(status["mounts"], serde_json::json!([]));
}
