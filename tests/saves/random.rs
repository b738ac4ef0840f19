//! Random jobs in kept and fresh workspaces. After each build, make's outputs must be those of a clean build.

use std::fs;

use rustix::process::Signal;

use super::checkout::Checkout;
use super::kills::STEPS;
use crate::support::{Sandbox, eventually, variable};

/// `gen` is made from the sources, `out` from both, and `app` from `out`. So `gen` and `out` are each an output
/// and an input of the build.
const MAKEFILE: &str = "app: out/all\n\tcp $< $@
out/all: out/a out/b out/deep/c\n\tcat $^ > $@
out/%: src/% gen/table\n\tmkdir -p $(@D); cat $^ > $@
gen/table: src/table\n\tmkdir -p $(@D); cp $< $@\n";
const SOURCES: [&str; 4] = ["src/a", "src/b", "src/deep/c", "src/table"];
const TARGETS: [&str; 5] = ["app", "app", "out/all", "out/a", "gen/table"];

fn clean_build(job: &Checkout, target: &str) -> String {
    let read = |name: &str| fs::read_to_string(job.root.join(name)).unwrap();
    match target {
        "gen/table" => read("src/table"),
        "out/a" => read("src/a") + &read("src/table"),
        _ => SOURCES[..3].iter().map(|name| read(name) + &read("src/table")).collect(),
    }
}

/// With `may_mount`, most restores mount.
fn play(test: &Sandbox, seed: u64, may_mount: bool) {
    let mut random = fastrand::Rng::with_seed(seed);
    let host = test.with_store(test.fresh_path("store"));
    let script = format!(
        "printf %s '{MAKEFILE}' > Makefile; mkdir -p src/deep; for name in {}; do echo 0 > $name; done",
        SOURCES.join(" ")
    );
    let origin = Checkout::new(&host, "/gen /out /app", &script);
    for tag in 0..4 {
        origin
            .shell(&format!("echo {tag}{tag} > {}; commit c{tag}", random.choice(SOURCES).unwrap()))
            .ok();
    }
    let paths = ["gen", "out", "gen out"][seed as usize % 3];
    let (mut jobs, mut story) = ([(); 2].map(|()| origin.clone_at("one")), Vec::new());
    for step in 0..40 {
        let (number, tag, key) = (random.usize(..2), random.u8(..4), random.u8(..3));
        let sources = if random.u8(..4) == 0 { "" } else { "--sources ." };
        let mount = if may_mount && random.u8(..4) > 0 { "--mount" } else { "" };
        let restore = format!(
            "digestfs restore k/{key} {paths} {sources} {mount} --fallback k/ --allow-miss"
        );
        let (action, target) = (random.u8(..13), random.choice(TARGETS).unwrap());
        let script = match action {
            0 => {
                jobs[number] = origin.clone_at(&format!("c{tag}"));
                format!(": a fresh clone of c{tag}")
            }
            1 => format!("echo e{step} > {}", random.choice(SOURCES).unwrap()),
            2 | 3 => format!("git checkout -qf c{tag}"),
            4 | 5 => format!(
                "if test -d gen; then digestfs save k/{key} {paths} {sources} || test -z \"$(find {paths} -mindepth 1)\"; fi"
            ),
            6..=8 => restore,
            9 => format!("exec {restore}"),
            10 => format!(
                "digestfs cached c- gen out --fallback c- {sources} {mount} -- make out/all; make {target}"
            ),
            _ => format!("make {target}"),
        };
        let (job, point) = (&jobs[number], random.choice(STEPS).unwrap());
        story.push(format!(
            "{number}: {script}{}",
            if action == 9 { format!(", killed at {point}") } else { String::new() }
        ));
        job.shell("tick").ok();
        if action == 9 {
            let (host, failpoints) = host.steered();
            let pause = failpoints.pause(point);
            let mut restore = job.on(&host).start(&script);
            eventually("it pauses or ends", || pause.is_reached() || !restore.is_running());
            if pause.is_reached() {
                restore.signal(Signal::KILL);
            }
            restore.wait();
            continue;
        }
        job.shell(&script).ok();
        if action >= 10 {
            let built = fs::read_to_string(job.root.join(target)).unwrap();
            assert_eq!(built, clean_build(job, target), "seed {seed}:\n{}", story.join("\n"));
        }
    }
}

#[test]
fn every_build_equals_a_clean_one() {
    play_all(false);
}

#[test]
#[ignore = "needs root"]
fn every_build_equals_a_clean_one_in_volumes_too() {
    play_all(true);
}

fn play_all(may_mount: bool) {
    let (first, count) = (variable("DIGESTFS_SEED", 1), variable("DIGESTFS_SAVE_ROUNDS", 6));
    let test = Sandbox::begin_with_deadline(std::time::Duration::from_secs(60 * count));
    (first..first + count).for_each(|seed| play(&test, seed, may_mount));
}
