//! What `status`, `events`, `summary` and `why` tell of keys.

use serde_json::{Value, json};

use crate::fleet::hosts::{begin, join};
use crate::support::{Blob, KIB, Sandbox};

/// The words of the line that begins with `first`.
#[track_caller]
fn row(text: &str, first: &str) -> Vec<String> {
    let line = text
        .lines()
        .find(|line| line.starts_with(first))
        .unwrap_or_else(|| panic!("no {first} in {text}"));
    line.split_whitespace().skip(1).map(String::from).collect()
}

fn job(host: &Sandbox, name: &str, scope: &str) -> Sandbox {
    host.with_variable("DIGESTFS_JOB", name).with_variable("DIGESTFS_SCOPE", scope)
}

#[test]
fn status_leads_with_each_tools_own_rate_and_disk() {
    let test = Sandbox::begin();
    test.write("out/file", Blob::seeded(1, 100 * KIB).bytes);
    test.write("tree/file", Blob::seeded(2, 300 * KIB).bytes);
    let script = "digestfs save key out; for n in $(seq 9); do digestfs restore other$n copy --allow-miss; done
        digestfs restore key copy; digestfs put --pin tools tree";
    test.shell(script).ok();
    let server = test.serve(&[]);
    server.put("/keys/ccache/a", Blob::seeded(3, 200 * KIB).bytes).is(200);
    ["a", "a", "a", "b"].iter().for_each(|key| drop(server.get(&format!("/keys/ccache/{key}"))));
    let (text, status) = (test.run(&["status"]).ok().stdout, test.status());
    assert!(text.trim_start().starts_with("HITS"), "{text}");
    assert_eq!(row(&text, "saves")[..3], ["1", "9", "10.0%"]);
    assert_eq!(row(&text, "ccache")[..3], ["3", "1", "75.0%"]);
    assert_eq!(status["hit_rate"], 4.0 / 14.0);
    let disk = |of: &Value| of["disk_bytes"].as_u64().unwrap() as usize / (100 * KIB);
    assert_eq!(
        [&status["spaces"]["saves"], &status["spaces"]["ccache"], &status["trees"]].map(disk),
        [1, 2, 3]
    );
}

#[test]
fn a_job_has_its_own_events_and_summary() {
    let test = Sandbox::begin();
    let (main, request) = (job(&test, "1", "app"), job(&test, "12", "app/pr-7"));
    let cached = "digestfs cached deps- out --key-from lock -- sh -c 'mkdir out; cp lock out'";
    main.shell(&format!(
        "echo a > lock; {cached}; rm -r out; {cached}; digestfs put --ref release lock"
    ))
    .ok();
    request.shell(&format!("rm -r out; echo b > lock; {cached}; digestfs restore new out --fallback deps- --allow-miss")).ok();
    let server = test.serve(&[]);
    let token = request.run(&["env", "--json", "turbo"]).ok().json()["TURBO_TOKEN"]
        .as_str()
        .unwrap()
        .to_owned();
    assert_eq!(server.with_token(&token).get("/keys/tool/key"), None);

    let told = test.events().into_iter().filter(|it| !it["scope"].is_null());
    let told = Vec::from_iter(told.map(|it| json!([it["event"], it["scope"], it["job"]])));
    let (scopes, jobs) = (["app", "app/pr-7"], ["1", "12"]);
    let due = [
        ("miss", 0),
        ("saved", 0),
        ("hit", 0),
        ("moved", 0),
        ("miss", 1),
        ("saved", 1),
        ("hit", 1),
        ("miss", 1),
    ];
    assert_eq!(told, due.map(|(event, job)| json!([event, scopes[job], jobs[job]])));

    let summary = request.run(&["summary"]).ok().stdout;
    assert_eq!(
        (&row(&summary, "saves")[..2], &row(&summary, "tool")[..2]),
        (&["1", "1"].map(String::from)[..], &["0", "1"].map(String::from)[..])
    );
    assert!(
        summary.contains("these differ")
            && summary.contains("lock")
            && summary.contains("by the fallback"),
        "{summary}"
    );
    let writes = |flags: &[&str]| {
        test.run(&[&["summary", "--json"], flags].concat()).ok().json()["spaces"]["saves"]["writes"]
            .clone()
    };
    assert_eq!(
        [writes(&["--job", "1"]), writes(&["--scope", "app"]), writes(&["--scope", "ap"])],
        [json!(1), json!(2), json!(null)]
    );
}

#[test]
fn why_says_who_wrote_a_key_on_another_host() {
    let (test, server) = begin();
    job(&test, "build 7", "app").shell("echo a > out; digestfs save deps-1 out").ok();
    let reader = job(&join(&test, &server.url()), "other", "app/pr-7");
    for key in ["deps-1", "deps-"] {
        let write = &reader.run(&["why", key, "--json"]).ok().json()["writes"][0];
        assert_eq!(
            json!([write["key"], write["scope"], write["job"], write["state"]]),
            json!(["deps-1", "app", "build 7", "live"])
        );
        assert!(write["host"].is_string() && write["written"].is_string());
    }
    let text = reader.run(&["why", "deps-2"]).ok().stdout;
    assert!(
        text.contains("in none of those scopes")
            && text.contains(r#""app/pr-7", then "app", then "/""#),
        "{text}"
    );
    assert_eq!(reader.status()["hit_rate"], Value::Null, "asking why is a use");
}

#[test]
fn a_fallback_that_is_no_prefix_gets_a_hint() {
    let test = Sandbox::begin();
    test.shell("echo a > out; digestfs save deps-1 out").ok();
    test.run(&["restore", "deps-2", "copy", "--fallback", "deps"])
        .exits(1)
        .says("end it in - or /");
}

#[test]
fn a_server_logs_requests_if_asked_and_never_a_token() {
    let test = Sandbox::begin();
    let token = job(&test, "7", "app").token(&["--job"]);
    let logs = [&["--log-requests"][..], &[]].map(|flags| {
        let server = test.serve(flags);
        server.with_token(&token).get(&format!("/keys/tool/key?secret={token}"));
        server.anonymous().ask("GET", "/keys/tool/other").is(401);
        server.get(&format!("/{token}/cas/{}", Blob::of("a").hex));
        server.grpc().missing(vec![Blob::of("a").digest()]).unwrap();
        server.stop()
    });
    for words in [
        r#"GET "/keys/tool/key": 404"#,
        r#"scope "app", job "7""#,
        r#"other": 401"#,
        r#"FindMissingBlobs": Ok"#,
    ] {
        assert_eq!(
            logs.each_ref().map(|log| log.contains(words)),
            [true, false],
            "{words} in {logs:?}"
        );
    }
    assert!(!logs[0].contains(&token));
}

#[test]
#[ignore = "needs curl"]
fn a_flood_of_tools_keys_is_summed_up_and_spares_the_saves_events() {
    let test = Sandbox::begin();
    test.shell("echo a > out; digestfs save key out").ok();
    let server = test.serve(&[]);
    test.shell(&format!(
        "curl -s -H '{}' '{}/keys/tool/[1-30000]' >/dev/null || true",
        server.headers.trim(),
        server.url()
    ))
    .ok();
    server.stop();
    let spaces = &test.run(&["summary", "--json", "--scope", "/"]).ok().json()["spaces"];
    assert_eq!([&spaces["tool"]["misses"], &spaces["saves"]["writes"]], [30_000, 1]);
}

#[test]
fn a_restore_after_which_the_command_runs_is_no_hit() {
    let test = Sandbox::begin();
    let cached =
        "digestfs cached key out --merge --key-env NONE -- sh -c 'mkdir -p out; echo a > out/a'";
    test.shell(&format!("{cached}; echo b > out/b; {cached}")).ok();
    assert_eq!(test.status()["spaces"]["saves"]["misses"], 2);
}
