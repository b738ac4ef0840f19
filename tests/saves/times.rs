//! The times that a restore gives a checkout, with make as the judge.

use super::checkout::Checkout;
use crate::support::Sandbox;

/// Each output is a copy of `source`, and make names those that it builds.
const MAKEFILE: &str =
    "out/debug/app out/release/app app: source\n\t@echo $@; mkdir -p $(@D); cp $< $@
out/debug/other: other\n\t@echo $@; mkdir -p $(@D); cp $< $@
linked: out/debug/app\n\t@echo $@; cp $< $@\n";

/// At its commit `two`, with the save `b/one` of `out/debug` as commit `one` builds it.
fn project(test: &Sandbox, ignored: &str, sources: &str) -> Checkout {
    let job = Checkout::new(
        test,
        ignored,
        &format!("printf '%s' '{MAKEFILE}' > Makefile; echo 1 > source; touch other"),
    );
    job.shell(&format!("make out/debug/{{app,other}}; digestfs save b/one out/debug {sources}; rm -r out; echo 2 > source; commit two")).ok();
    job
}

#[test]
fn a_checkout_that_is_older_than_the_save_is_rebuilt() {
    let test = Sandbox::begin();
    let origin = project(&test, "out", "");
    let [branch, blind] = [(); 2].map(|()| origin.clone_at("two"));
    origin.shell("git checkout -q one; make out/debug/app; digestfs save build/main out").ok();
    for job in [branch, blind.without_git()] {
        let script = "digestfs restore build/pr-7 out --fallback build/ --allow-miss; make -s out/debug/app; cat out/debug/app";
        assert_eq!(job.words(script), "out/debug/app 2");
    }
}

#[test]
fn in_a_fresh_clone_times_come_back_exactly_and_no_source_is_touched() {
    let test = Sandbox::begin();
    let origin = project(&test, "out", "");
    origin.shell("make out/debug/app; digestfs save key out").ok();
    let job = origin.clone_at("two");
    let times = || job.words("stat -c %y source other Makefile");
    let before = times();
    job.shell("digestfs restore key out").ok();
    assert_eq!((job.describe("out"), times()), (origin.describe("out"), before));
}

#[test]
fn another_output_of_a_later_commit_does_not_pass_for_fresh() {
    let test = Sandbox::begin();
    for (ignored, other) in [("out", "out/release/app"), ("out app", "app"), ("out", "app")] {
        let job = project(&test, ignored, "--sources .");
        let script = format!(
            "make {other} > /dev/null; tick; git checkout -q one; digestfs restore b/one out/debug --sources .
            make -s {other} out/debug/other; cat {other} out/debug/app"
        );
        assert_eq!(job.words(&script), format!("{other} 1 1"), "with {ignored} ignored");
    }
}

#[test]
fn what_is_made_from_a_restored_input_is_made_again() {
    let test = Sandbox::begin();
    let job = project(&test, "out linked", "--sources .");
    let script =
        "make linked > /dev/null; tick; git checkout -q one; digestfs restore b/one out/debug --sources .
        make -s linked; cat linked";
    assert_eq!(job.words(script), "linked 1");
}

#[test]
fn a_second_restore_does_not_undo_the_first() {
    let test = Sandbox::begin();
    let origin = project(&test, "out", "--sources .");
    origin.shell("make out/release/app; digestfs save b/two out/release --sources .").ok();
    let restore = |(key, path)| format!("digestfs restore {key} out/{path} --sources .");
    let [old, new] = [("b/one", "debug"), ("b/two", "release")].map(restore);
    let judge = "make out/{debug,release}/app > /dev/null; cat out/*/app";
    assert_eq!(origin.clone_at("two").words(&format!("{old}; {new}; {judge}")), "2 2");
    assert_eq!(origin.clone_at("two").words(&format!("{new}; {old}; {judge}")), "2 2");

    // Nor if they run at once.
    for point in ["save-checked", "outputs-committed"] {
        let (job, (host, failpoints)) = (origin.clone_at("two"), test.steered());
        let (pause, awaited) = (failpoints.pause(point), failpoints.pause("job-awaited"));
        let mut first = job.on(&host).start(&new);
        pause.wait_until_reached();
        let mut second = job.on(&host).start(&old);
        awaited.wait_until_reached();
        drop((pause, awaited));
        first.wait().ok();
        second.wait().ok();
        assert_eq!(job.words(judge), "2 2", "{point}");
    }
}

#[test]
fn an_output_outside_the_checkout_does_not_pass_for_fresh() {
    let test = Sandbox::begin();
    let job = Checkout::new(
        &test,
        "",
        r"echo 1 > source; printf '../%%/app: source\n\tmkdir -p $(@D); cp $< $@\n' > Makefile",
    );
    let script = "make -s ../debug/app; digestfs save key ../debug --sources .; tick; echo 2 > source; make -s ../release/app
        tick; git checkout -q source; rm -r ../debug; digestfs restore key ../debug --sources .
        make -q ../debug/app; make -s ../release/app; cat ../release/app";
    assert_eq!(job.words(script), "1");
}

#[test]
fn a_source_outside_the_named_ones_is_dated_if_it_has_changed() {
    let test = Sandbox::begin();
    let origin =
        Checkout::new(&test, "out", "mkdir app common; touch app/main.c common/{same,edited}.h");
    origin.shell("cd app; mkdir out; touch out/app; digestfs save key out --sources .").ok();
    let script = "echo > common/edited.h; touch -d 2010-01-01 common/*; cd app; digestfs restore key out --sources .
        find ../common -type f -newermt 2010-01-02; test ../common/edited.h -nt out/app";
    assert_eq!(origin.clone_at("one").words(script), "../common/edited.h");
}

#[test]
fn what_was_built_from_other_ignored_inputs_is_built_again() {
    let test = Sandbox::begin();
    let makefile = r"touch source; printf 'out/app: source deps/lib\n\t@echo built; mkdir -p out; cat $^ > $@\n' > Makefile";
    let origin = Checkout::new(&test, "out deps", makefile);
    origin
        .shell("mkdir deps; echo 1 > deps/lib; tick; make; digestfs save key out --sources .")
        .ok();
    for (version, due) in [(1, "1"), (2, "built 2")] {
        let script = format!(
            "mkdir deps; echo {version} > deps/lib; digestfs restore key out --sources .; make -s; cat out/app"
        );
        assert_eq!(origin.clone_at("one").words(&script), due);
    }
}

#[test]
fn beside_other_outputs_only_what_has_changed_is_rebuilt() {
    let test = Sandbox::begin();
    let job = project(&test, "out app", "--sources .").clone_at("two");
    let script = "make app > /dev/null; touch -r other ../before; digestfs restore b/one out/debug --sources .
        make -s out/debug/{app,other}; test ! other -nt ../before -a ! other -ot ../before";
    assert_eq!(job.words(script), "out/debug/app");
}

#[test]
fn what_was_out_of_date_in_the_save_stays_so() {
    let test = Sandbox::begin();
    let origin = project(&test, "out app", "--sources .");
    origin.shell("git checkout -q one; make out/debug/app; tick; git checkout -q two; make out/debug/other; digestfs save stale out --sources .").ok();
    for prepare in [":", "touch app"] {
        let script = format!(
            "{prepare}; digestfs restore stale out --sources .; make -s out/debug/{{app,other}}; cat out/debug/app"
        );
        assert_eq!(origin.clone_at("two").words(&script), "out/debug/app 2");
    }
}

#[test]
fn a_restore_that_changes_no_file_moves_no_time() {
    let test = Sandbox::begin();
    for sources in ["", "--sources ."] {
        let job = project(&test, "out app", sources);
        let restore = format!("digestfs restore b/one out/debug {sources}");
        job.shell(&format!("make app; {restore}")).ok();
        let before = job.describe(".");
        job.shell(&restore).ok();
        assert_eq!(job.describe("."), before);
    }
}

#[test]
fn a_tools_own_folder_just_gets_its_saved_times() {
    let test = Sandbox::begin();
    let job = project(&test, "out app", "");
    job.shell("make app; mkdir ~/.tool; touch ~/.tool/file; digestfs save tool ~/.tool").ok();
    let before = [job.describe("."), test.describe(".tool")];
    job.shell("rm -r ~/.tool; digestfs restore tool ~/.tool").ok();
    assert_eq!([job.describe("."), test.describe(".tool")], before);
}

#[test]
fn sources_in_a_submodule_or_beside_their_outputs_are_dated_too() {
    let test = Sandbox::begin();
    let library = Checkout::new(&test, "", "touch lib.c");
    let script = format!(
        "git -c protocol.file.allow=always submodule -q add {:?} module; mkdir src; touch src/main.c",
        library.root
    );
    let job = Checkout::new(&test, "*.o", &script);
    let script = "touch -d 2010-01-01 module/lib.c src/main.c; touch src/main.o; digestfs save key src; rm src/main.o
        digestfs restore key src; test module/lib.c -nt src/main.o -a src/main.c -nt src/main.o";
    job.shell(script).ok();
}

#[test]
fn a_save_that_contains_its_checkouts_path_is_bound_to_it() {
    let test = Sandbox::begin();
    let origin = Checkout::new(&test, "out", "touch source");
    for make in [
        "pwd > out/file",
        "ln -s $PWD/source out/link",
        // Across the end of a pack.
        "(head -c 8388600 /dev/zero; pwd) > out/file",
    ] {
        let job = origin.clone_at("one");
        job.shell("touch -d 2010-01-01 source").ok();
        origin
            .shell(&format!("rm -rf out; mkdir out; {make}; digestfs save key out --sources ."))
            .ok();
        // The second save reads no file.
        origin.shell("digestfs save key out --sources .; digestfs restore key out").ok();
        job.shell("digestfs restore key out --check").exits(1);
        job.shell("digestfs restore key out").exits(1).says("works only there");
        job.shell("test ! -e out; digestfs restore key out --sources .; test source -nt out").ok();
    }
}
