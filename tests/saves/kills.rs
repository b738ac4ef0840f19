//! A restore or a command that is stopped, and two restores at once.

use rustix::process::Signal;

use super::checkout::Checkout;
use crate::support::{Sandbox, eventually};

/// Where a restore can be paused, in order.
pub const STEPS: [&str; 7] = [
    "member-copied",
    "save-checked",
    "outputs-detached",
    "extras-removed",
    "outputs-changed",
    "output-attached",
    "outputs-committed",
];
const PATHS: &str = "'*/out'";

/// Has the saves `old` and `new`, each of two directories, and `new` on disk.
fn project(test: &Sandbox) -> Checkout {
    let job = Checkout::new(test, "out", "");
    let script = format!(
        "mkdir a b; for key in old new; do rm -rf */out; for out in a/out b/out; do
            mkdir -p $out/$key; echo $key | tee $out/file > $out/$key/file; echo same > $out/same
        done; digestfs save $key {PATHS}; done"
    );
    job.shell(&script).ok();
    job
}

fn contents(job: &Checkout, path: &str) -> String {
    job.words(&format!("test ! -e {path} || grep -rh --exclude-dir='.digestfs*' . {path} | sort"))
}

fn kill_at(job: &Checkout, step: &str, script: &str) {
    let (host, failpoints) = job.host.steered();
    let pause = failpoints.pause(step);
    let mut restore = job.on(&host).start(&format!("exec {script}"));
    pause.wait_until_reached();
    restore.signal(Signal::TERM);
    restore.wait().exits(-libc::SIGTERM);
}

#[test]
fn a_killed_restore_leaves_no_mixture_and_the_next_run_clears_up() {
    let test = Sandbox::begin();
    let job = project(&test);
    for step in STEPS {
        job.shell(&format!("digestfs restore old {PATHS}")).ok();
        kill_at(&job, step, &format!("digestfs restore new {PATHS}"));
        let mut found = vec![contents(&job, "a/out"), contents(&job, "b/out")];
        found.retain(|files| !files.is_empty());
        found.dedup();
        let found = found.join(" and ");
        assert!(["", "old old same", "new new same"].contains(&&*found), "{step}: {found}");
        assert_eq!(job.words("git status --porcelain"), "");
        let next =
            format!("digestfs restore absent {PATHS} --allow-miss; find . -name '.digestfs*'");
        assert_eq!(job.words(&next), "", "{step}");
    }
}

#[test]
#[ignore = "needs root"]
fn a_mount_point_that_was_left_unfinished_is_known_as_such() {
    let test = Sandbox::begin();
    let job = project(&test);
    job.shell("digestfs save new a/out; digestfs restore old '*/out'; digestfs save old a/out; mkdir ../disk; mount -t tmpfs none ../disk").ok();
    for (next, due) in
        [("restore new ../disk", "new new same"), ("restore absent ../disk --allow-miss", "")]
    {
        job.shell("digestfs restore old ../disk --exact").ok();
        kill_at(&job, "extras-removed", "digestfs restore new ../disk --exact");
        job.shell("digestfs save key ../disk").exits(2).says("unfinished");
        assert_eq!(job.words(&format!("digestfs {next}; find ../disk -name '.digestfs*'")), "");
        assert_eq!(contents(&job, "../disk"), due);
    }
    // Work that it has got since is not deleted unasked.
    job.shell("digestfs restore old ../disk").ok();
    kill_at(&job, "extras-removed", "digestfs restore new ../disk --exact");
    job.shell("digestfs restore absent ../disk --merge").exits(2).says("unfinished");
    job.shell("git init -q ../disk/clone; digestfs restore absent ../disk")
        .exits(2)
        .says("--exact");
    job.shell(
        "test -d ../disk/clone/.git; digestfs restore new ../disk --exact; test ! -e ../disk/clone",
    )
    .ok();
}

#[test]
fn of_two_restores_of_one_path_the_second_waits() {
    let test = Sandbox::begin();
    let job = project(&test);
    for (step, is_checkout) in [true, false].into_iter().flat_map(|it| STEPS.map(|step| (step, it)))
    {
        // Without one, only the stages keep them apart.
        job.shell(&format!("{is_checkout} || rm -rf .git")).ok();
        let (host, failpoints) = test.steered();
        let pause = failpoints.pause(step);
        let mut first = job.on(&host).start("digestfs restore old a/out b/out --exact");
        pause.wait_until_reached();
        let awaited = failpoints.pause("job-awaited");
        let mut second = job.on(&host).start("digestfs restore new b/out a/out --exact");
        eventually("it waits or ends", || awaited.is_reached() || !second.is_running());
        drop((awaited, pause));
        first.wait().ok();
        second.wait().ok();
        assert_eq!(
            [contents(&job, "a/out"), contents(&job, "b/out")],
            ["new new same"; 2],
            "{step}"
        );
    }
}

#[test]
fn a_command_that_winds_down_on_a_signal_is_not_saved() {
    let test = Sandbox::begin();
    let job = Checkout::new(&test, "out", "");
    let command = "sh -c 'mkdir out; trap \"kill \\$!; exit 0\" TERM; sleep 100 & echo half; wait'";
    let mut cached = job.start(&format!("exec digestfs cached key out -- {command}"));
    eventually("the command runs", || cached.stdout_so_far() == "half\n");
    cached.signal(Signal::TERM);
    cached.wait().ok();
    assert_eq!(job.words("digestfs key ls"), "");
}

#[test]
#[ignore = "needs root"]
fn cached_never_runs_its_command_on_part_of_a_restore() {
    let test = Sandbox::begin();
    let makefile = r"printf 'out/a-stamp:\n\tmkdir -p out; for n in 1 2 3 4 5; do head -c 1M /dev/urandom > out/$$n || exit; done; touch $@\n' > Makefile";
    let origin = Checkout::new(&test, "out", makefile);
    let cached = "digestfs cached key- out -- make -s";
    origin.shell(cached).ok();
    let script = format!(
        "mkdir ../disk; mount -t tmpfs -o size=3m none ../disk; git clone -q . ../disk/job; cd ../disk/job; {cached}"
    );
    origin.shell(&script).exits(2).says("No space left");
    assert_eq!(origin.clone_at("one").words(&format!("{cached}; ls out")), "1 2 3 4 5 a-stamp");

    // A merge that fails midway cannot be undone.
    let (host, failpoints) = test.steered();
    let job = origin.clone_at("one").on(&host);
    let pause = failpoints.pause("extras-removed");
    let mut merging = job.start(&format!("mkdir out; {} ", cached.replace(" -- ", " --merge -- ")));
    pause.wait_until_reached();
    job.shell("mkdir -p out/3/in-the-way").ok();
    pause.resume();
    merging.wait().exits(2).says("not complete");
    job.shell("test ! -e out/a-stamp -o -d out/3").ok();
}

#[test]
fn a_save_and_a_restore_in_one_checkout_take_turns() {
    let test = Sandbox::begin();
    let (host, failpoints) = test.steered();
    let job = project(&test).on(&host);
    let (scanned, awaited) = (failpoints.pause("paths-scanned"), failpoints.pause("job-awaited"));
    let mut save = job.start(&format!("digestfs save again {PATHS}"));
    scanned.wait_until_reached();
    let mut restore = job.start(&format!("digestfs restore old {PATHS}"));
    awaited.wait_until_reached();
    drop((scanned, awaited));
    save.wait().ok();
    restore.wait().ok();
    job.shell(&format!("digestfs restore again {PATHS}")).ok();
    assert_eq!(contents(&job, "a/out"), "new new same");
}

#[test]
fn a_directory_that_was_emptied_for_a_killed_job_does_not_pass_for_built() {
    let test = Sandbox::begin();
    let job = Checkout::new(
        &test,
        "out",
        r"echo 1 > lock; printf 'out: lock\n\tmkdir -p out; cp lock out\n' > Makefile",
    );
    let cached = "digestfs cached key- out -- make -s";
    job.shell(&format!("{cached}; tick; echo 2 > lock")).ok();
    kill_at(&job, "output-attached", cached);
    assert_eq!(job.words(&format!("{cached}; cat out/lock")), "2");
}
