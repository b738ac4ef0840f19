//! The times that `--sources` gives a checkout.

use std::fs;

use crate::support::Sandbox;

#[test]
fn unchanged_sources_get_their_old_times_and_all_others_a_later_one() {
    let test = Sandbox::begin();
    let script = r#"mkdir -p one/.git one/kept one/shrunk one/out; cd one; echo far > ../outside
        for name in same edited kept/a shrunk/a shrunk/b .git/HEAD "$(printf 'x\377')"; do echo 1 > "$name"; done
        ln -s ../outside link; touch -d 2020-01-01 same kept; touch out/app
        digestfs save key out --sources .; cd ..; cp -r one two; cd two; rm -r out shrunk/b
        echo 2 > edited; echo 1 > new; find . ../outside -exec touch -hd 2010-01-01 {} +
        digestfs restore key out --sources ."#;
    test.shell(script).ok();
    let time = |path: &str| fs::symlink_metadata(test.path(path)).unwrap().modified().unwrap();
    for name in ["same", "kept", "kept/a", "shrunk/a", "link", "out/app"] {
        assert_eq!(time(&format!("two/{name}")), time(&format!("one/{name}")), "{name}");
    }
    let later =
        test.shell("cd two; find . -mindepth 1 -newer out/app | tr -d '\\377' | sort").ok().stdout;
    assert_eq!(later, "./edited\n./new\n./shrunk\n./x\n");
    assert_eq!([time("two/.git"), time("two/.git/HEAD")], [time("outside"); 2]);
    assert!(time("outside") < time("two/same"));
}

#[test]
fn without_a_record_every_source_counts_as_changed() {
    let test = Sandbox::begin();
    test.shell(
        "mkdir src out; touch -d 2010-01-01 src/a; touch out/app; digestfs save key out; rm -r out",
    )
    .ok();
    test.run(&["restore", "key", "out", "--sources", "src"]).ok().says("no record");
    test.shell("test src/a -nt out/app").ok();
    test.run(&["save", "key", "out", "--sources", "out"]).exits(2).says("outside the saved paths");
    test.run(&["save", "key", "out", "--sources", "absent"]).exits(2).says("absent");
}

#[test]
fn the_bytes_of_sources_are_not_kept() {
    let test = Sandbox::begin();
    test.write("src/large", crate::support::Blob::seeded(1, 1 << 20).bytes);
    let saved = test.shell("mkdir out; digestfs save key out --sources src --json").ok().json();
    assert!(saved["stored_bytes"].as_u64() < Some(1000), "{saved}");
}

#[test]
fn a_source_that_is_edited_during_the_restore_keeps_its_new_time() {
    let test = Sandbox::begin();
    test.shell("mkdir src out; echo 1 > src/a; touch -d 2010-01-01 src/a; touch -d 2011-01-01 out/app; digestfs save key out --sources src").ok();
    let (host, failpoints) = test.steered();
    let checked = failpoints.pause("save-checked");
    let mut restore = host.start(&["restore", "key", "out", "--sources", "src"]);
    checked.wait_until_reached();
    test.write("src/a", "2\n");
    checked.resume();
    restore.wait().ok();
    test.shell("test src/a -nt out/app").ok();
}

#[test]
fn what_a_changed_symlink_leads_to_counts_as_changed() {
    let test = Sandbox::begin();
    let script = r#"mkdir -p src/b out; cd src; touch -d 2010-01-01 a b/file other; ln -s a current
        ln -s "$(printf '\377')" odd; cd ..; touch -d 2011-01-01 out/app; digestfs save key out --sources src
        ln -sfn b src/current; digestfs restore key out --sources src
        test src/current/file -nt out/app; test src/other -ot out/app"#;
    test.shell(script).ok();
}

#[test]
fn times_that_are_still_to_come_give_way_to_the_present() {
    let test = Sandbox::begin();
    let script = "mkdir src out; touch -d 1hour out/object; touch -d 2hours out/app; digestfs save key out --sources src
        rm -r out; echo > src/a; digestfs restore key out --sources src; touch rebuilt
        test out/app -nt out/object -a src/a -nt out/app -a rebuilt -nt src/a";
    test.shell(script).ok();
}
