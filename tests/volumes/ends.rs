//! However a volume ends, nothing of it is left. Until then, all that it shows is held.

use rustix::process::Signal;

use super::{mount, mounted, remains, save};
use crate::saves::lay_out;
use crate::support::{Blob, Sandbox, eventually};

fn with_volume(test: &Sandbox) {
    test.write("work/sub/file", "member");
    save(test, "key", "work");
    mount(test, "key", "out");
}

#[test]
#[ignore = "needs root"]
fn status_why_gc_and_verify_know_of_it() {
    let (test, member) = (Sandbox::begin(), Blob::of("member"));
    with_volume(&test);
    test.write("out/new", Blob::seeded(1, 1 << 20).bytes);
    let status = test.status();
    assert_eq!(status["volumes"][0]["path"], test.path("out").to_str().unwrap());
    assert!(
        status["volumes"][0]["changed_bytes"].as_u64() >= Some(1 << 20)
            && status["usage_bytes"].as_u64() < Some(1 << 20)
    );
    assert!(test.run(&["status"]).ok().stdout.contains("MiB of changes"));
    assert_eq!(
        test.run(&["why", "--json", &member.hex]).ok().json()["mounts"][0],
        status["volumes"][0]["path"]
    );
    test.run(&["rm", &member.hex]).exits(1).says("mounted at");
    test.shell("digestfs gc --max-size 0; digestfs verify; grep member out/sub/file").ok();
    // Its packs have gone.
    test.shell("digestfs save again out; digestfs restore again copy; diff -r out copy").ok();
    test.damage(&member.hex);
    assert!(test.run(&["verify", "--repair"]).exits(4).stdout.contains("/out"));
}

#[test]
#[ignore = "needs root"]
fn one_that_is_in_use_stays() {
    let test = Sandbox::begin();
    with_volume(&test);
    mount(&test, "key", "idle");
    let open = std::fs::File::create(test.path("out/open")).unwrap();
    test.run(&["unmount", "out"]).exits(1).says("busy");
    test.run(&["unmount", "--all", "."]).exits(1).says("busy");
    test.run(&["restore", "key", "out", "--mount", "--exact"]).ok().says("earlier volume stays");
    assert_eq!((mounted(&test), test.describe("out")), (1, test.describe("work")));
    drop(open);
    test.shell("mkdir bound; mount --bind out bound; digestfs unmount out; digestfs gc --max-size 0; echo more >> bound/sub/file").ok();
    test.shell("digestfs unmount --all .; digestfs unmount --all absent").ok();
    eventually("all has gone", || test.run(&["gc"]).code == 0 && remains(&test) == [0, 0]);
}

#[test]
#[ignore = "needs root"]
fn after_a_plain_umount_or_the_end_of_its_namespace_the_changes_go_by_themselves() {
    let test = Sandbox::begin();
    with_volume(&test);
    let ends = [
        "touch out/new; umount out",
        // As after a reboot, nothing has unmounted it.
        "unshare -m sh -ec 'digestfs restore key out --mount; mkdir -p out/deep/er; chmod 0 out/deep'",
    ];
    for end in ends {
        test.shell(end).ok();
        eventually("the next command clears it", || {
            test.run(&["restore", "none", "x"]).code == 1 && remains(&test) == [0, 0]
        });
    }
    let _server = test.serve(&[]);
    test.shell(ends[1]).ok();
    eventually("a daemon clears it", || remains(&test) == [0, 0]);
    test.run(&["gc", "--max-size", "0"]).ok();
    assert_eq!(test.status()["objects"], 0);
}

#[test]
#[ignore = "needs root"]
fn a_kill_at_any_step_leaves_a_whole_volume_or_none_and_nothing_else() {
    let test = Sandbox::begin();
    test.write("work/sub/file", "member");
    let is_cleared = |host: &Sandbox| {
        host.shell("digestfs unmount --all .; digestfs gc; digestfs verify").code == 0
            && remains(host) == [0, 0]
    };
    for arguments in [&["restore", "key", "out", "--mount"][..], &["save", "next", "out"]] {
        let steps = [
            "image-written",
            "overlay-made",
            "outputs-detached",
            "mount-point-made",
            "outputs-committed",
        ];
        let steps = if arguments[0] == "save" { &[][..] } else { &steps };
        // Those, and then each operation on the store.
        for number in 0.. {
            let host = test.with_store(test.fresh_path("store"));
            host.configure("sync", "false");
            save(&host, "key", "work");
            if arguments[0] == "save" {
                mount(&host, "key", "out");
                test.shell("mv out/sub out/moved; echo new > out/new; rm -rf copy").ok();
            }
            let (steered, failpoints) = host.steered();
            let pause = steps.get(number).map(|step| failpoints.pause(step));
            pause
                .is_none()
                .then(|| failpoints.fail_disk(1 + (number - steps.len()) * 3, 0, "kill"));
            let mut process = steered.start(arguments);
            pause
                .iter()
                .for_each(|pause| (pause.wait_until_reached(), process.signal(Signal::KILL)).1);
            let code = process.wait().code;
            let due = if arguments[0] == "save" { "out" } else { "work" };
            let found = match arguments[0] {
                "save" => {
                    (host.run(&["restore", "next", "copy", "--exact"]).code == 0).then_some("copy")
                }
                _ => (mounted(&test) > 0).then_some("out"),
            };
            assert!(found.is_some() || code != 0);
            if steps.get(number) == Some(&"mount-point-made") {
                host.run(&["save", "half", "out"]).exits(2).says("unfinished");
            }
            found.inspect(|found| {
                assert_eq!(test.describe(found), test.describe(due), "step {number}")
            });
            eventually("it is cleared", || is_cleared(&host));
            if code == 0 {
                assert!(number > 20);
                break;
            }
        }
    }
}

#[test]
#[ignore = "needs root"]
fn eight_jobs_share_one_save_beside_a_collector_at_a_tight_limit() {
    let test = Sandbox::begin();
    lay_out(&test);
    save(&test, "key", "work");
    let manifest = test.run(&["restore", "key", "first", "--check"]).ok().stdout;
    test.run(&["pin", "packs", &manifest[..70]]).ok();
    let _collector =
        test.spawn(test.program("sh").args(["-c", "while :; do digestfs gc --max-size 1M; done"]));
    let job = |number| {
        let script = format!(
            "for round in 1 2 3; do digestfs restore key job{number} --mount; mountpoint job{number}; diff -r --no-dereference work job{number}
                echo {number} $round >> job{number}/large; digestfs save own{number} job{number}
                test \"$(tail -c 4 job{number}/large)\" = \"{number} $round\"; digestfs unmount job{number}; done"
        );
        test.spawn(test.program("sh").args(["-ec", &script]))
    };
    Vec::from_iter((0..8).map(job)).into_iter().for_each(|mut job| drop(job.wait().ok()));
    eventually("all has gone", || remains(&test) == [0, 0]);
    test.run(&["verify"]).ok();
}
