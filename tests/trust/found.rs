//! The scope that a job finds for itself, and what it then reads.

use serde_json::{Value, json};

use super::{join, restored, save, scoped};
use crate::servers::{Gate, HttpCache};
use crate::support::{Blob, Sandbox};

const APP: &str = "github.com+acme+app";

fn with_all(host: &Sandbox, variables: &[(&str, &str)]) -> Sandbox {
    variables.iter().fold(host.clone(), |host, (name, value)| host.with_variable(name, value))
}

fn github(host: &Sandbox, event: &str, full_ref: &str, mut payload: Value) -> Sandbox {
    payload["repository"] = json!({ "id": 1, "default_branch": "main" });
    let path = host.write(host.fresh_path("event"), payload.to_string());
    let variables = [
        ("GITHUB_ACTIONS", "true"),
        ("GITHUB_REPOSITORY", "acme/app"),
        ("GITHUB_RUN_ID", "99"),
        ("GITHUB_EVENT_NAME", event),
        ("GITHUB_REF", full_ref),
    ];
    with_all(host, &variables).with_variable("GITHUB_EVENT_PATH", path.display())
}

#[test]
fn the_event_decides_the_scope_and_a_fork_never_shares_one_with_a_branch() {
    let test = Sandbox::begin();
    let run = |event, head: u32| json!({ "workflow_run": { "event": event, "head_branch": "main", "head_repository": { "id": head } } });
    let gitlab = |more: &[(&str, &str)]| {
        let common = [
            ("GITLAB_CI", "true"),
            ("CI_PROJECT_URL", "https://github.com/acme/app"),
            ("CI_DEFAULT_BRANCH", "main"),
        ];
        with_all(&with_all(&test, &common), more)
    };
    let buildkite = |more: &[(&str, &str)]| {
        let common = [
            ("BUILDKITE", "true"),
            ("BUILDKITE_REPO", "git@github.com:acme/app.git"),
            ("BUILDKITE_PULL_REQUEST", "false"),
            ("BUILDKITE_BRANCH", "main"),
        ];
        with_all(&with_all(&test, &common), more)
    };
    let default = ("BUILDKITE_PIPELINE_DEFAULT_BRANCH", "main");
    let jobs = [
        (github(&test, "push", "refs/heads/main", json!({})), ""),
        (github(&test, "schedule", "refs/heads/trunk", json!({})), ""),
        (github(&test, "push", "refs/heads/pr-7", json!({})), "/branch-pr-7"),
        (
            github(&test, "push", "refs/heads/fix/../a b/é", json!({})),
            "/branch-fix%2F..%2Fa%20b%2Fé",
        ),
        (github(&test, "push", "refs/tags/main", json!({})), "/tag-main"),
        (github(&test, "pull_request", "refs/pull/7/merge", json!({})), "/pr-7"),
        (
            github(
                &test,
                "pull_request_target",
                "refs/heads/main",
                json!({ "pull_request": { "number": 7 } }),
            ),
            "/pr-7",
        ),
        (
            github(
                &test,
                "issue_comment",
                "refs/heads/main",
                json!({ "issue": { "number": 7, "pull_request": {} } }),
            ),
            "/pr-7",
        ),
        (github(&test, "workflow_run", "refs/heads/main", run("pull_request", 2)), "/pr-of-run-99"),
        (github(&test, "workflow_run", "refs/heads/main", run("push", 1)), ""),
        (gitlab(&[("CI_COMMIT_BRANCH", "main")]), ""),
        (gitlab(&[("CI_COMMIT_REF_NAME", "main"), ("CI_MERGE_REQUEST_IID", "7")]), "/pr-7"),
        (gitlab(&[("CI_COMMIT_REF_NAME", "main"), ("CI_COMMIT_TAG", "main")]), "/tag-main"),
        (buildkite(&[default]), ""),
        (buildkite(&[]), "/branch-main"),
        (buildkite(&[default, ("BUILDKITE_PULL_REQUEST", "7")]), "/pr-7"),
    ];
    for (number, (job, below)) in jobs.iter().enumerate() {
        assert_eq!(
            save(job, "--json key", "").ok().json()["scope"],
            format!("{APP}{below}"),
            "job {number}"
        );
        let go = job.run(&["env", "go"]).ok().stdout;
        assert_eq!(go.contains("--scope"), !below.is_empty(), "{go}");
    }
}

#[test]
fn clones_of_one_repository_share_saves_and_others_get_only_what_has_no_scope() {
    let test = Sandbox::begin();
    save(&test, "build-old", "old").ok();
    let clone = |name: &str, origin: &str, script: &str| {
        test.shell(&format!("git init -q {name}; cd {name}; git remote add origin {origin}; echo out >.gitignore; {script}")).ok().stdout
    };
    let restore = "digestfs restore none out --fallback build- --allow-miss >&2; cat out";
    clone(
        "first",
        "https://user:secret@github.com/acme/app",
        "printf app >out; digestfs save build-1 out",
    );
    assert_eq!(clone("second", "git@github.com:acme/app.git", restore), "app");
    assert_eq!(clone("other", "git@github.com:acme/other.git", restore), "old");
    let keys = test.run(&["key", "ls", "--json"]).ok().json();
    assert_eq!((&keys[0]["scope"], &keys[1]["scope"]), (&json!(APP), &json!("/")));
    assert!(keys[0]["host"].is_string());
}

#[test]
fn a_pull_request_reads_the_default_branch_and_never_becomes_its_hit() {
    let (test, server) = (Sandbox::begin(), HttpCache::start());
    test.write("lockfile", "same");
    let install = |event, full_ref, lockfile: &str, text: &str| {
        let job = github(&join(&test, &server.url()), event, full_ref, json!({}))
            .with_variable("TEXT", text);
        test.write("lockfile", lockfile);
        job.shell("rm -f out; digestfs cached deps- out --key-from lockfile -- sh -c 'printf $TEXT >out'; cat out").ok().stdout
    };
    let (main, request) = (
        |lockfile, text| install("push", "refs/heads/main", lockfile, text),
        |lockfile, text| install("pull_request", "refs/pull/7/merge", lockfile, text),
    );
    assert_eq!([main("a", "main"), request("a", "unused")], ["main", "main"]);
    assert_eq!(
        [request("b", "poison"), request("b", "unused"), main("b", "clean")],
        ["poison", "poison", "clean"]
    );
}

#[test]
fn each_key_is_sought_in_all_scopes_before_the_next_and_those_are_asked_together() {
    let (test, server) = (Sandbox::begin(), HttpCache::start());
    let host = |scope| scoped(&join(&test, &server.url()), scope);
    for (scope, key) in
        [("/", "exact"), ("a/b", "near-1"), ("a", "near-2"), ("a/c", "near-3"), ("a/b/c", "near-4")]
    {
        save(&host(scope), key, key).ok();
    }
    assert_eq!(restored(&host("a/b"), "exact --fallback near-"), "exact");
    assert_eq!(
        ["a/b", "a", "/"].map(|scope| restored(&host(scope), "none --fallback near-")),
        ["near-1", "near-2", ""]
    );

    let (cold, gate): (_, Gate) = (host("a/b"), server.hold("GET", "/ac/"));
    let mut restore = cold.start(&["restore", "none", "out"]);
    // The key and the purges, in each of three scopes.
    gate.await_arrivals(6);
    gate.open();
    restore.wait().exits(1);
}

#[test]
fn a_scope_that_is_none_is_refused_by_name() {
    let test = Sandbox::begin();
    for (scope, words) in [
        ("a/b/c/d", "three parts"),
        ("a/../b", ". or .."),
        ("a//b", "empty"),
        ("a\tb", "control"),
        (&"a".repeat(300), "limit"),
    ] {
        save(&scoped(&test, scope), "key", "").exits(2).says(words);
    }
    test.run(&["token", "--scope", ""]).exits(2).says("empty");
    save(&scoped(&test, " /a/b/\r\n"), "key", "typed").ok();
    assert_eq!(restored(&scoped(&test, "a/b"), "key"), "typed");
}

#[test]
fn the_bazel_directory_has_the_scope_of_its_mount() {
    let (test, key) = (Sandbox::begin(), Blob::of("action").hex);
    let [main, request] =
        [&["--bazel"][..], &["--bazel", "--scope", "app/pr-7"]].map(|flags| test.mount(flags));
    let entry = format!("bazel/ac/{}/{key}", &key[..2]);
    let write = |mount: &crate::support::Mount, text| {
        std::fs::write(mount.path("bazel/tmp/new"), text).unwrap();
        std::fs::rename(mount.path("bazel/tmp/new"), mount.path(&entry)).unwrap();
    };
    let read =
        || [&main, &request].map(|mount| std::fs::read_to_string(mount.path(&entry)).unwrap());
    write(&main, "main");
    assert_eq!(read(), ["main", "main"]);
    write(&request, "own");
    assert_eq!(read(), ["main", "own"]);
    assert_eq!(
        test.shell(&format!("find {:?} -type f | wc -l", main.path("bazel/ac"))).ok().stdout,
        "1\n"
    );
}
