//! When `cached` skips its command.

use super::checkout::Checkout;
use crate::support::Sandbox;

const COMMAND: &str = "-- sh -c 'echo ran; mkdir -p out'";

/// Whether `script`, which has `cached` in it, runs its command.
#[track_caller]
fn runs(job: &Checkout, script: &str) -> bool {
    job.words(script).contains("ran")
}

/// `cached` hits until `change`, misses once for the reason `named`, and hits again.
#[track_caller]
fn misses_after(job: &Checkout, cached: &str, change: &str, named: &str) {
    runs(job, cached);
    assert!(!runs(job, cached), "it never hits");
    let changed = job.shell(&format!("{change}\n{cached}; {cached}")).ok().says(named);
    assert_eq!(changed.stdout, "ran\n", "{change}");
}

#[test]
fn the_sources_are_in_the_key_unless_other_inputs_are_named() {
    let test = Sandbox::begin();
    let job = Checkout::new(&test, "out *.log", "mkdir src; touch src/a lock");
    let cached = |options| format!("digestfs cached key- out {options} {COMMAND}");
    for change in [
        "echo 1 > src/a",
        "touch src/new",
        "mv src/new src/moved",
        "chmod +x src/a",
        "ln -s a src/link",
    ] {
        misses_after(&job, &cached(""), change, "the sources in .");
    }
    assert!(!runs(&job, &format!("touch src/a build.log; {}", cached(""))));
    misses_after(
        &job,
        &cached("--sources src --key-from lock"),
        "echo 2 > src/a",
        "the sources in ./src",
    );
    misses_after(&job, &cached("--key-from lock"), "echo 1 > lock", "differ: ./lock");
    assert!(!runs(&job, &format!("echo 3 > src/a; {}", cached("--key-from lock"))));
    misses_after(&job.without_git(), &cached(""), "echo 4 > src/a", "the sources in .");
    job.shell("rm -rf .git").ok();
    misses_after(&job, &cached(""), "echo 5 > src/a", "the sources in .");
}

#[test]
fn a_pattern_covers_names_and_contents_but_not_the_saved_paths() {
    let test = Sandbox::begin();
    let job = Checkout::new(&test, "out", "mkdir -p a .b; touch a/need.txt .b/need.txt");
    for inputs in ["'**/need*.txt'", "."] {
        let job = job.clone_at("one");
        let cached = format!(
            "digestfs cached key- out --key-from {inputs} -- sh -c 'echo ran; mkdir -p out; touch out/need.txt'"
        );
        misses_after(&job, &cached, "echo 1 > .b/need.txt", "differ: ./.b/need.txt");
        misses_after(&job, &cached, "mv a/need.txt a/need2.txt", "./a/need2.txt");
    }
}

#[test]
fn variables_exclusions_and_programs_are_in_the_key() {
    let test = Sandbox::begin();
    let script = "mkdir bin; cp /bin/sh bin/node; printf '#!/usr/bin/env node\\necho ran; mkdir -p out\\n' > bin/npm; chmod +x bin/*";
    let job = Checkout::new(&test, "out", script);
    let cached = |rest| {
        format!("PATH=$PWD/bin:$PATH digestfs cached key- out $more --key-env MODE -- {rest}")
    };
    for (change, named) in [
        ("export MODE=", "$MODE"),
        ("export MODE=secret", "$MODE"),
        ("export NODE_ENV=production", "$NODE_ENV"),
        ("more='--exclude x'", "the exclusions"),
        ("more=other", "the paths"),
    ] {
        misses_after(&job, &cached("npm"), change, named);
    }
    for command in [
        "npm",
        "env -u B A=1 npm",
        "timeout 9 npm",
        "env -S 'npm ci'",
        "sh bin/npm",
        "sh -c 'true && A=1 npm ci'",
    ] {
        misses_after(&job, &cached(command), "echo >> bin/npm", "the program npm");
        misses_after(&job, &cached(command), "echo >> bin/node", "the program node");
    }
    job.shell("grep -r secret $DIGESTFS_STORE").exits(1);
}

#[test]
fn an_input_that_is_not_there_is_an_error() {
    let test = Sandbox::begin();
    let job = Checkout::new(&test, "out", "touch empty");
    for (options, cause) in [
        ("--key-from <(false)", "gave nothing"),
        ("--key-from '*.lock'", "matches no file"),
        ("--key-from absent", "No such file"),
        ("--key-env A=1", "name alone"),
    ] {
        let outcome = job.shell(&format!("digestfs cached key out {options} {COMMAND}"));
        assert_eq!(outcome.exits(2).says(cause).stdout, "");
    }
    assert!(runs(&job, &format!("digestfs cached key out --key-from empty {COMMAND}")));
}

#[test]
fn the_command_starts_on_empty_outputs_unless_it_has_a_fallback() {
    let test = Sandbox::begin();
    let job = Checkout::new(&test, "out", "");
    let cached = |lock, options| {
        let install = "sh -c 'mkdir -p out; touch out/$(cat lock)'";
        job.words(&format!("echo {lock} > lock; digestfs cached key- out --key-from lock {options} -- {install}; ls out"))
    };
    assert_eq!([cached("a", ""), cached("b", ""), cached("a", "")], ["a", "b", "a"]);
    assert_eq!([cached("c", "--fallback key-"), cached("d", "--merge")], ["b c", "b c d"]);
    assert_eq!([cached("d", "--refresh"), cached("a", ""), cached("d", "")], ["d", "a", "d"]);
    let keys = job.words("digestfs key ls | wc -l");
    assert_eq!([cached("e", "--read-only"), cached("a", "--read-only")], ["e", "a"]);
    assert_eq!(job.words("digestfs key ls | wc -l"), keys);
}

#[test]
fn a_path_that_differs_from_the_save_is_no_hit_and_does_not_spoil_the_save() {
    let test = Sandbox::begin();
    let origin = Checkout::new(&test, "", "touch lock");
    let cached = "digestfs cached key- deps --key-from lock -- sh -c 'echo ran; mkdir -p deps; touch deps/a'; ls deps";
    assert_eq!(origin.words(cached), "ran a");
    assert_eq!(origin.words(cached), "a");
    assert_eq!(origin.words(&format!("touch deps/stray; {cached}")), "ran a stray");
    assert_eq!(origin.clone_at("one").words(cached), "a");
}

#[test]
fn each_checkout_gets_its_own_save_of_what_contains_its_path() {
    let test = Sandbox::begin();
    let first = Checkout::new(&test, "out", "");
    let second = first.clone_at("one");
    let cached = "rm -rf out; digestfs cached key- out --fallback key- -- sh -c 'echo ran; mkdir out; pwd > out/path'
        test $(cat out/path) = $PWD";
    assert_eq!(
        [&first, &second, &first, &second].map(|job| runs(job, cached)),
        [true, true, false, false]
    );
}

#[test]
fn a_job_waits_for_the_one_that_is_making_its_key() {
    let test = Sandbox::begin();
    let origin = Checkout::new(&test, "out", "");
    let cached = "exec digestfs cached key- out -- sh -ec 'echo ran; mkdir out; test -z \"$gate\" || cat $gate'";
    let ((host, failpoints), mount) = (test.steered(), test.mount(&[]));
    for (round, (store, due)) in
        [(&host.store, ""), (&mount.root, ""), (&host.store, "ran\n")].into_iter().enumerate()
    {
        origin
            .shell(&format!("echo {round} > source; commit r{round}; mkfifo ../gate{round}"))
            .ok();
        let job = || origin.clone_at(&format!("r{round}")).on(&host.with_store(store));
        let mut maker = job().start(&format!("gate=../gate{round} {cached}"));
        crate::support::eventually("the first job runs", || maker.stdout_so_far() == "ran\n");
        let awaited = failpoints.pause("key-awaited");
        let mut waiter = job().start(cached);
        awaited.wait_until_reached();
        if !due.is_empty() {
            failpoints.set_clock_ahead(std::time::Duration::from_secs(601));
            awaited.resume();
            assert_eq!(waiter.wait().ok().stdout, due);
            origin.shell(&format!(": > ../gate{round}")).ok();
            continue;
        }
        awaited.resume();
        origin.shell(&format!(": > ../gate{round}")).ok();
        maker.wait().ok();
        assert_eq!(waiter.wait().ok().says("waiting for").stdout, due);
    }
}

#[test]
fn a_stamp_or_an_output_file_from_an_earlier_job_is_not_trusted() {
    let test = Sandbox::begin();
    let makefile = r"printf 'stamp:\n\tmkdir -p out; echo $$MODE | tee out/app > $@\n' > Makefile";
    let job = Checkout::new(&test, "out stamp", makefile);
    let cached = |mode, paths| {
        format!(
            "MODE={mode} digestfs cached key- {paths} --key-env MODE --fallback key- -- make -s"
        )
    };
    for mode in ["debug", "release"] {
        assert_eq!(
            job.words(&format!("{}; cat stamp out/app", cached(mode, "out stamp"))),
            format!("{mode} {mode}")
        );
    }
    job.shell(&cached("other", "out")).ok().says("not saving").says("stamp file");
}

#[test]
fn what_an_earlier_job_has_left_in_a_merged_path_is_not_saved() {
    let test = Sandbox::begin();
    let origin = Checkout::new(&test, "out/?", "mkdir out; touch out/.gitkeep");
    let cached = |name| {
        format!(
            "NAME={name} digestfs cached key- out --key-env NAME -- sh -c 'echo ran; touch out/$NAME'; ls out"
        )
    };
    assert_eq!(origin.words(&cached("a")), "ran a");
    origin.shell(&cached("b")).ok().says("not saving").says("from before the command");
    assert_eq!(["a", "b"].map(|name| origin.clone_at("one").words(&cached(name))), ["a", "ran b"]);
    assert!(runs(
        &origin.clone_at("one"),
        &format!("git rm -q out/.gitkeep; mkdir out; {}", cached("a"))
    ));
}

#[test]
fn nothing_is_saved_if_a_source_changes_while_the_command_runs() {
    let test = Sandbox::begin();
    let job = Checkout::new(&test, "out", "echo 1 > source");
    job.shell("digestfs cached key- out -- sh -c 'mkdir out; echo 2 > source; cp source out'")
        .ok()
        .says("has changed while");
    assert_eq!(job.words("digestfs key ls"), "");
}

#[test]
fn the_key_sees_through_symlinks_and_into_a_work_tree_that_holds_the_home() {
    let test = Sandbox::begin();
    let job = Checkout::new(
        &test,
        "out",
        "mkdir -p common app/proto; touch common/x app/proto/own; ln -s ../../common app/proto/link",
    );
    for (options, named) in [("--key-from app/proto", "link/x"), ("--sources app", "./common")] {
        misses_after(
            &job,
            &format!("digestfs cached key- out {options} {COMMAND}"),
            "echo >> common/x",
            named,
        );
    }
    let cached = format!("HOME=$PWD digestfs cached key- out {COMMAND}");
    misses_after(&job, &cached, "echo >> common/x", "the sources in .");
}
