//! A store that variables set up.

use super::hosts::has;
use crate::servers::HttpCache;
use crate::support::{Blob, Sandbox};

const JOB: &str = "rm -rf out ran; digestfs cached out- out --key-env NONE -- sh -c 'mkdir out; echo built > out/file; touch ran'
    test $(cat out/file) = built; test ! -e ran || echo ran";

#[test]
fn one_variable_lets_a_cache_outlive_its_container() {
    let (test, server) = (Sandbox::begin(), HttpCache::start());
    let job = |store| {
        test.with_store(store).with_variable("DIGESTFS_REMOTE", server.url()).shell(JOB).ok().stdout
    };
    assert_eq!([job("first"), job("second")], ["ran\n", ""]);
}

#[test]
fn any_command_makes_the_store_with_its_settings_and_without_its_password() {
    let (test, server) = (Sandbox::begin(), HttpCache::start());
    let blob = super::hosts::offer(&server, 1, 10);
    let job = test
        .with_variable(
            "DIGESTFS_REMOTE",
            format!(" {}\r\n", server.url().replace("//", "//user:hunter2@")),
        )
        .with_variable("DIGESTFS_MAX_SIZE", "1.5 gib")
        .with_variable("DIGESTFS_MAX_AGE", "");
    job.run(&["has", &blob.hex]).ok();
    assert_eq!(server.requests()[0].header("authorization"), Some("Basic dXNlcjpodW50ZXIy"));
    assert_eq!(test.run(&["config", "--json"]).ok().json()["max-size"], 3u64 << 29);
    test.shell("grep -r hunter2 store").exits(1);
    assert_eq!(job.run(&["status"]).ok().stderr, "");
}

#[test]
fn variables_never_change_a_store_that_exists() {
    let (test, server) = super::hosts::begin();
    let (other, blob) = (HttpCache::start(), Blob::of("a"));
    let settings = test.run(&["config"]).ok().stdout;
    let mount = test.mount(&[]);
    for host in [&*test, &test.with_store(&mount.root)] {
        let job = host.with_variable("DIGESTFS_REMOTE", other.url());
        job.run_with_input(&["put", "-"], "b").exits(2).says("DIGESTFS_REMOTE");
        job.run(&["push"]).exits(2).says("config remote");
        assert_eq!(job.shell(JOB).ok().says("DIGESTFS_REMOTE").stdout, "ran\n");
        assert_eq!(job.run(&["config"]).ok().stdout, settings);
        host.with_variable("DIGESTFS_MAX_SIZE", "1G")
            .run_with_input(&["put", "-"], "a")
            .ok()
            .says("DIGESTFS_MAX_SIZE");
    }
    test.run(&["push"]).ok();
    assert!(has(&server, &blob));
    assert_eq!((other.count("", ""), server.paths().len()), (0, 1));
}

#[test]
fn a_mistake_in_a_variable_is_named_and_makes_no_store() {
    let test = Sandbox::begin();
    for (name, value) in [
        ("DIGESTFS_REMOTE", "s4://bucket"),
        ("DIGESTFS_MAX_SIZE", "lots"),
        ("DIGESTFS_SYNC", "maybe"),
    ] {
        let job = test.with_variable(name, value);
        job.run_with_input(&["put", "-"], "a").exits(2).says(name);
        assert_eq!(job.shell(JOB).ok().says(name).stdout, "ran\n");
        assert!(!test.store.exists());
    }
}

#[test]
fn jobs_that_make_one_store_at_once_all_find_its_remote() {
    let (test, server) = (Sandbox::begin(), HttpCache::start());
    let job = test.with_variable("DIGESTFS_REMOTE", server.url());
    let blob = super::hosts::offer(&server, 1, 10);
    for round in 0..5 {
        let job = job.with_store(format!("store{round}"));
        for mut process in [(); 8].map(|()| job.start(&["has", &blob.hex])) {
            process.wait().ok();
        }
    }
}

#[test]
fn push_says_when_it_has_nowhere_to_go() {
    let test = Sandbox::begin();
    test.put(&Blob::of("a"));
    test.run(&["push"]).ok().says("no remote");
}

#[test]
#[ignore = "waits out a silent remote"]
fn a_job_waits_for_a_silent_remote_only_once() {
    let job = |is_mounted: bool| {
        let (test, server) = super::hosts::begin();
        let (_silence, mount) = (server.hold("", ""), is_mounted.then(|| test.mount(&[])));
        let host = mount.as_ref().map_or(test.clone(), |mount| test.with_store(&mount.root));
        assert_eq!(host.shell(JOB).ok().says("queued").stdout, "ran\n");
        let lookups = Vec::from_iter(
            server.requests().into_iter().filter(|it| it.path().starts_with("/ac/")),
        );
        let distinct =
            std::collections::HashSet::<_>::from_iter(lookups.iter().map(|it| it.path()));
        assert_eq!(lookups.len(), distinct.len(), "a lookup is tried again");
        assert!(is_mounted || server.count("PUT", "") == 0);
    };
    std::thread::scope(|scope| {
        [false, true].map(|it| scope.spawn(move || job(it))).map(|it| it.join().unwrap())
    });
}

#[test]
#[ignore = "waits out a silent remote"]
fn a_remote_that_falls_silent_during_a_save_gets_no_second_try() {
    let job = |is_mounted: bool| {
        let (test, server) = super::hosts::begin();
        let (upload, mount) = (server.hold("PUT", ""), is_mounted.then(|| test.mount(&[])));
        let host = mount.as_ref().map_or(test.clone(), |mount| test.with_store(&mount.root));
        let mut job = host.spawn(host.program("sh").args(["-ec", JOB]));
        upload.await_arrivals(1);
        let _silence = server.hold("", "");
        job.wait().ok().says("queued");
        let sent = server.requests().into_iter().filter(|it| it.method == "PUT");
        assert_eq!(sent.map(|it| server.count("PUT", it.path())).max(), Some(1));
    };
    std::thread::scope(|scope| {
        [false, true].map(|it| scope.spawn(move || job(it))).map(|it| it.join().unwrap())
    });
}

#[test]
fn a_save_says_so_if_an_earlier_job_has_turned_uploads_off() {
    let (test, server) = (Sandbox::begin(), HttpCache::start());
    let job = test.with_variable("DIGESTFS_REMOTE", server.url());
    job.with_variable("DIGESTFS_UPLOAD", false).run(&["status"]).ok();
    job.shell(JOB).ok().says("`upload` is false");
}
