//! A store too large for eviction to look at every object.

use std::time::{Duration, SystemTime};

use super::common::*;
use crate::support::*;

#[test]
#[ignore = "slow: stores 100,000 objects"]
fn with_100_000_tiny_objects_usage_matches_du_and_sampled_eviction_takes_the_old() {
    let sandbox = Sandbox::begin_with_deadline(Duration::from_secs(900));
    sandbox.configure("sync", "false");
    let all: Vec<_> = (0..100_000).map(|number| Blob::of(format!("object {number}"))).collect();
    for some in all.chunks(5000) {
        let files = as_files(&sandbox, some);
        sandbox.spawn(sandbox.command(&["put"]).args(files)).wait().ok();
        std::fs::remove_dir_all(sandbox.path("files")).unwrap();
    }
    let (usage, disk) = (figure(&sandbox, "usage_bytes"), du(&sandbox.store));
    println!("usage {usage}, du {disk}");
    assert_eq!(figure(&sandbox, "objects"), all.len());
    assert!(usage.abs_diff(disk) * 50 <= disk, "usage {usage}, du {disk}");

    let start = SystemTime::now() - 100 * HOUR;
    for (index, blob) in all.iter().enumerate() {
        set_last_use(&sandbox, blob, start + Duration::from_secs(index as u64));
    }
    // Each command takes samples of its own, and together they must cover all shards.
    for round in 0..4 {
        let limit = figure(&sandbox, "usage_bytes");
        sandbox.configure("max-size", &limit.to_string());
        sandbox.put(&Blob::seeded(round, KIB));
        assert!(du(&sandbox.store) <= limit + MIB);
    }
    let kept = stored(&sandbox, &all);
    assert_eq!(kept[..5000].iter().filter(|&&kept| kept).count(), 0, "of the oldest, still here");
    assert_eq!(
        kept[50_000..].iter().filter(|&&kept| !kept).count(),
        0,
        "of the newer half, evicted"
    );

    // `gc` is exact at any size.
    let target = figure(&sandbox, "usage_bytes") - 20 * MIB;
    sandbox.run(&["gc", "--max-size", &target.to_string()]).ok();
    let after = stored(&sandbox, &all).into_iter().zip(kept).filter(|&(_, before)| before);
    let after: Vec<bool> = after.map(|(after, _)| after).collect();
    assert!(!after[0] && after.is_sorted());
}
