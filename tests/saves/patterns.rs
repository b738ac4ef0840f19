//! Which paths of a job are which paths of a save.

use super::checkout::Checkout;
use crate::support::Sandbox;

const BUILD: &str =
    "for name in api web; do mkdir -p pkg/$name/dist; echo $name > pkg/$name/dist/file; done";
const BOTH: &str = "pkg/api/dist/file:api pkg/web/dist/file:web";

#[test]
fn paths_pair_by_their_place_in_the_checkout() {
    let test = Sandbox::begin();
    let job = Checkout::new(&test, "dist", "mkdir pkg; touch pkg/.keep");
    job.shell(&format!("{BUILD}; digestfs save key pkg/api/dist pkg/web/dist")).ok();
    for restore in [
        "digestfs restore key pkg/web/dist pkg/api/dist",
        "digestfs restore key pkg/{admin,api,web}/dist",
        "digestfs restore key pkg/*/dist",
        "(cd pkg; digestfs restore key ./web/dist/ ../pkg/api/dist)",
        "ln -sfn $PWD ../link; (cd ../link; digestfs restore key $PWD/pkg/{web,api}/dist)",
    ] {
        let found = job.clone_at("one").words(&format!("{restore}; grep -r . pkg | sort; ls pkg"));
        assert_eq!(found, format!("{BOTH} api web"), "{restore}");
    }
    job.shell("digestfs restore key other/dist").exits(1).says("none of these paths");
}

#[test]
fn paths_pair_by_their_place_in_the_home_directory() {
    let test = Sandbox::begin();
    let job = Checkout::new(&test, "", "");
    let script = "HOME=$PWD/../alice; mkdir -p ~/.{a,b}/cache; touch ~/.a/cache/a ~/.b/cache/b; digestfs save key ~/.{a,b}/cache
        HOME=$PWD/../bob; mkdir ~; digestfs restore key ~/.{b,a}/cache; cd; find . -type f | sort";
    assert_eq!(job.words(script), "./.a/cache/a ./.b/cache/b");
}

#[test]
fn an_output_that_matches_and_that_the_save_lacks_is_removed() {
    let test = Sandbox::begin();
    let job = Checkout::new(
        &test,
        "dist gone",
        "mkdir -p pkg/vendor/dist; touch pkg/vendor/dist/x; git add -f pkg",
    );
    job.shell(&format!(
        "{BUILD}; digestfs save key '**/dist' gone --exclude pkg/vendor --exclude pkg/own"
    ))
    .ok();
    let script = "mkdir -p gone pkg/{old,own,.hidden,new}/dist pkg/api/dist/dist; touch gone/x pkg/{old,own,new}/dist/x
        git add -f pkg/new; digestfs restore key '**/dist' gone; find . -name dist -o -name gone | sort";
    let due = "./pkg/api/dist ./pkg/new/dist ./pkg/own/dist ./pkg/vendor/dist ./pkg/web/dist";
    assert_eq!(job.words(script), due);
}

#[test]
fn cached_saves_the_matches_that_its_command_makes() {
    let test = Sandbox::begin();
    let job = Checkout::new(&test, "dist", "");
    let cached = format!(
        "digestfs cached m- dist pkg/*/dist -- sh -c 'echo ran; mkdir dist; {BUILD}'; grep -r . pkg | sort"
    );
    assert_eq!(job.words(&cached), format!("ran {BOTH}"));
    assert_eq!(job.clone_at("one").words(&cached), BOTH);
}

#[test]
fn a_name_that_exists_as_typed_is_no_pattern() {
    let test = Sandbox::begin();
    let job = Checkout::new(&test, "out", "mkdir '[id]' i; touch '[id]/page' i/page");
    let script = "mkdir '[id]/out' i/out; touch '[id]/out/a' i/out/b; digestfs save key '[id]/out'
        rm -r '[id]/out'; digestfs restore key '[id]/out'";
    job.shell(script).ok();
    assert_eq!(job.files("*/out"), "[id]/out/a i/out/b");
}

#[test]
fn a_second_match_of_an_options_value_is_not_taken_for_a_path() {
    let test = Sandbox::begin();
    let job =
        Checkout::new(&test, "deps", "touch need1.txt need2.txt; mkdir deps dir-need{1,2}.txt");
    for arguments in [
        "cached deps- deps --key-from need*.txt -- true",
        "cached deps- --key-from need*.txt deps -- true",
        "cached --key-from need*.txt deps- deps -- true",
        "cached deps- --key-from dir-* deps -- true",
        "save key deps --exclude need*.txt",
        "restore key deps --key-from=need1.txt need2.txt",
    ] {
        job.shell(&format!("digestfs {arguments}"))
            .exits(2)
            .says("need2.txt")
            .says("quote the pattern");
    }
    job.shell(
        "digestfs save --exclude x key deps; digestfs save key --key-from need1.txt deps need2.txt",
    )
    .ok();
}

#[test]
fn many_paths_need_few_descriptors() {
    let test = Sandbox::begin();
    let job = Checkout::new(&test, "dist", "");
    let script = "ulimit -n 256; for n in {1..300}; do mkdir -p $n/dist; echo $n > $n/dist/file; done
        digestfs save key {1..300}/dist; rm -r {1..150}; touch {151..300}/dist/stale
        digestfs restore key {1..300}/dist; cat */dist/* | sort -u | wc -l; find . -name stale -o -name '.digestfs*'";
    assert_eq!(job.words(script), "300");
}
