//! AWS profiles, and new credentials for a daemon that runs.

use std::time::Duration;

use super::hosts::join;
use crate::servers::HttpCache;
use crate::support::{Blob, Sandbox, eventually};

/// The key and the region that the last request was signed with.
fn signer(server: &HttpCache) -> String {
    let request = server.requests().pop().unwrap();
    let scope = request.header("authorization").unwrap().split_once("Credential=").unwrap().1;
    let parts = Vec::from_iter(scope.split('/'));
    format!("{} {}", parts[0], parts[2])
}

fn keys(section: &str, key: &str) -> String {
    format!("[{section}]\naws_access_key_id = {key}\naws_secret_access_key = a/b+c=\n")
}

#[test]
fn a_profile_gives_what_no_variable_does() {
    let (test, server) = (Sandbox::begin(), HttpCache::start());
    let config = format!(
        "\u{feff}# saved on Windows\n[default]\nregion=eu-west-1\nendpoint_url = {0}\n\n[profile  ci]\nendpoint_url={0}\n\
         region = ap-south-1\ns3 =\n  max_concurrent_requests = 20\n",
        server.url()
    );
    test.write(".aws/config", config.replace('\n', "\r\n"));
    test.write(
        ".aws/credentials",
        [
            b"# caf\xe9\n",
            keys("default", "plain").as_bytes(),
            keys("ci", "named").replace(']', "] # for jobs").as_bytes(),
        ]
        .concat(),
    );
    test.write("elsewhere", keys("default", "moved"));
    let host = join(&test, "s3://bucket");
    for (variables, due) in [
        ("", "plain eu-west-1"),
        ("AWS_PROFILE=ci", "named ap-south-1"),
        ("AWS_DEFAULT_PROFILE=ci", "named ap-south-1"),
        ("AWS_SHARED_CREDENTIALS_FILE='~/elsewhere'", "moved eu-west-1"),
        ("AWS_PROFILE=ci AWS_REGION=us-west-2", "named us-west-2"),
        ("AWS_SHARED_CREDENTIALS_FILE=elsewhere", "moved eu-west-1"),
        ("AWS_ACCESS_KEY_ID=given AWS_SECRET_ACCESS_KEY=secret", "given eu-west-1"),
    ] {
        host.shell(&format!("{variables} digestfs has {}", Blob::of("a").hex)).exits(1);
        assert_eq!(signer(&server), due);
    }
}

#[test]
fn a_profile_that_cannot_work_says_why_and_sends_nothing() {
    let (test, server) = (Sandbox::begin(), HttpCache::start());
    let host = join(&test.with_variable("AWS_ENDPOINT_URL", server.url()), "s3://bucket")
        .with_variable("AWS_PROFILE", "ci");
    for (config, words) in [
        (keys("default", "plain"), "check AWS_PROFILE"),
        (keys("profile ci", "base") + "role_arn = arn:aws:iam::1:role/ci", "export-credentials"),
        ("[profile ci]\nsso_session = work".into(), "export-credentials"),
        ("[profile ci]\ncredential_process = exit 3".into(), "sign in again"),
        ("[profile ci]\ncredential_process = echo hunter2".into(), "prints no JSON"),
        ("[profile ci\nhunter2".into(), "near line"),
    ] {
        test.write(".aws/config", config);
        assert!(
            !host.run(&["has", &Blob::of("a").hex]).exits(2).says(words).stderr.contains("hunter2")
        );
    }
    assert_eq!(server.count("", ""), 0);
}

#[test]
fn a_server_runs_its_credential_process_once_and_again_before_that_expires() {
    let (test, bucket) = (Sandbox::begin(), HttpCache::start());
    let script = r#"test ! -e ~/runs || until test -e ~/go-on; do sleep 0.05; done
        echo >> ~/runs; echo "{\"Version\": 1, \"AccessKeyId\": \"run$(wc -l < ~/runs)\", \"SecretAccessKey\": \"s\",
        \"SessionToken\": \"t\", \"Expiration\": \"$(date -u -d '1 hour' +%FT%TZ)\"}""#;
    test.write("sign in", script);
    test.write(".aws/config", "[default]\ncredential_process = sh \"$HOME/sign in\"");
    let (host, failpoints) =
        join(&test.with_variable("AWS_ENDPOINT_URL", bucket.url()), "s3://bucket").steered();
    let server = host.serve(&[]);
    let ask =
        |seed| (server.get(&format!("/cas/{}", Blob::seeded(seed, 9).hex)), signer(&bucket)).1;
    assert_eq!([ask(1), ask(2)], ["run1 us-east-1"; 2]);
    failpoints.set_clock_ahead(Duration::from_secs(45 * 60));
    assert_eq!(ask(3), "run1 us-east-1", "a request waits for the renewal");
    test.shell("echo > go-on").ok();
    let mut seeds = 4..;
    eventually("it renews them", || ask(seeds.next().unwrap()) == "run2 us-east-1");
}

#[test]
fn a_server_takes_new_credentials_and_status_tells_what_it_sees() {
    let test = Sandbox::begin();
    let far = test.with_store("far");
    let (remote, blob) = (far.serve(&[]), Blob::of("a"));
    let host = test.with_remote(&remote, &far.token(&[]));
    let server = host.with_variable("DIGESTFS_TOKEN", "stale").serve(&[]);
    eventually("status tells of the refusal", || host.status()["remote"]["reachable"] == false);
    assert!(host.status()["remote"]["own_error"].is_null());
    let text = host.run(&["status"]).ok().stdout;
    assert!(
        text.lines().any(|line| line.contains(&server.address) && line.contains("401")),
        "{text}"
    );

    server.put(&format!("/cas/{}", blob.hex), &blob.bytes).is(200);
    host.run(&["reload", "--credentials", "store"]).ok();
    eventually("the server uploads", || far.stores(&blob));
    eventually("status tells of the cure", || host.status()["remote"]["reachable"] == true);
    let careless = host.with_variable("DIGESTFS_TOKEN", "");
    careless.run(&["reload", "--credentials", "store"]).exits(2).says("keeps its credentials");
    assert_eq!(careless.status()["remote"]["reachable"], true);
    server.stop();
    host.run(&["reload", "--credentials", "store"]).exits(2).says("no server");
}
