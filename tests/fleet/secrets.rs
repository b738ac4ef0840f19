//! Credentials reach the remote and nothing else.

use std::fs;

use base64::prelude::{BASE64_STANDARD, Engine};

use super::hosts::join;
use crate::servers::{Fault, HttpCache};
use crate::support::{Blob, Sandbox, eventually};

const SECRET: &str = "hunter2sesame";

#[track_caller]
fn assert_clean(text: &str) {
    for form in [SECRET, &BASE64_STANDARD.encode(format!("user:{SECRET}"))] {
        let leak = text.lines().find(|line| line.contains(form));
        assert_eq!(leak, None);
    }
}

/// Makes requests succeed and fail in several ways, and searches all that is said, at every level.
fn keeps_quiet(sandbox: &Sandbox, server: &HttpCache, remote: &str) {
    let host = join(&sandbox.with_variable("DIGESTFS_LOG", "trace"), remote);
    let mount = host.mount(&[]);
    let say = |command: &str| {
        let outcome = host.run(&Vec::from_iter(command.split(' ')));
        assert_clean(&(outcome.stdout + &outcome.stderr));
    };
    let echo = format!("<Error><Code>{SECRET}</Code><Message>{SECRET}</Message></Error>");
    let faults = [
        Fault::NoLength,
        Fault::Reply(403, echo.clone()),
        Fault::Reply(400, echo),
        Fault::Redirect(307, format!("{}/again?token={SECRET}", server.url())),
    ];
    for (seed, fault) in (0..).zip(faults) {
        let (blob, absent) = (Blob::seeded(seed, 10), Blob::seeded(seed, 11));
        server.heal();
        server.fail("PUT", "", fault.clone());
        server.fail(if seed == 0 { "PUT" } else { "" }, &absent.hex, fault);
        host.put(&blob);
        fs::metadata(mount.path("exec").join(&absent.hex)).unwrap_err();
        let get = format!("get {}", absent.hex);
        ["push", &get, "status", "status --json"].into_iter().for_each(say);
    }
    ["config", "config remote", "config --json", "events", "events --json"]
        .into_iter()
        .for_each(say);
    assert_clean(&mount.log());
    let found = host.shell(&format!("grep -rl {SECRET} \"$DIGESTFS_STORE\" || true")).stdout;
    assert!(found.lines().all(|path| path.ends_with("/config.toml")), "{found}");
}

fn authorizations(server: &HttpCache) -> Vec<String> {
    let requests = server.requests();
    assert!(!requests.is_empty());
    requests.iter().map(|request| request.header("authorization").unwrap().to_owned()).collect()
}

#[test]
fn a_password_and_a_query_in_the_url() {
    let (sandbox, server) = (Sandbox::begin(), HttpCache::start());
    let url = server.url().replace("//", &format!("//user:{SECRET}@"));
    keeps_quiet(&sandbox, &server, &format!("{url}/ci?signature={SECRET}"));
    let basic = format!("Basic {}", BASE64_STANDARD.encode(format!("user:{SECRET}")));
    assert!(authorizations(&server).iter().all(|sent| *sent == basic));
}

#[test]
fn a_bearer_token() {
    let (sandbox, server) = (Sandbox::begin(), HttpCache::start());
    keeps_quiet(&sandbox.with_variable("DIGESTFS_TOKEN", SECRET), &server, &server.url());
    assert!(authorizations(&server).iter().all(|sent| *sent == format!("Bearer {SECRET}")));
}

#[test]
fn keys_for_s3() {
    let (sandbox, server) = (Sandbox::begin(), HttpCache::start());
    let sandbox = sandbox
        .with_variable("AWS_ENDPOINT_URL", server.url())
        .with_variable("AWS_ACCESS_KEY_ID", "key")
        .with_variable("AWS_SECRET_ACCESS_KEY", SECRET)
        .with_variable("AWS_SESSION_TOKEN", SECRET);
    keeps_quiet(&sandbox, &server, "s3://bucket/ci");
    assert!(authorizations(&server).iter().all(|sent| sent.contains("Credential=key/")));
}

#[test]
fn mistakes_in_the_settings_do_not_quote_a_password() {
    let (host, server) = (Sandbox::begin(), HttpCache::start());
    let good = server.url().replace("//", &format!("//user:{SECRET}@"));
    let addresses = [
        good.replace("http", "htp"),
        good.replace("://", ":/"),
        good.replace("http://", ""),
        good.replace('@', "/x@"),
        good.replace('@', "#@"),
        format!("{good}999"),
        format!("s3://key:{SECRET}@/prefix"),
    ];
    for address in &addresses {
        assert_clean(&host.run(&["config", "remote", address]).exits(2).says("remote").stderr);
    }
    for misplaced in [&good, &format!("remote={good}")] {
        assert_clean(&host.run(&["config", misplaced, "x"]).exits(2).stderr);
    }
    host.configure("sync", "true");
    let mount = host.mount(&[]);
    let lines = [
        format!("remote = {good}"),
        format!("remote = \"{good}"),
        format!("remote = [\"{good}\"]"),
        format!("remot = \"{good}\""),
        format!("remote = \"{good}\"\nremote = \"{good}\""),
        format!("remote = \"{}\"", addresses[0]),
    ];
    for line in lines {
        fs::write(host.store.join("config.toml"), line).unwrap();
        assert_clean(&host.run(&["status"]).exits(2).says("config.toml").stderr);
    }
    eventually("the mount complains", || mount.log().contains("config.toml"));
    assert_clean(&mount.log());
}

#[test]
fn without_credentials_the_metadata_service_is_asked_only_if_allowed() {
    let (sandbox, bucket, metadata) = (Sandbox::begin(), HttpCache::start(), HttpCache::start());
    let sandbox = sandbox
        .with_variable("AWS_ENDPOINT_URL", bucket.url())
        .with_variable("AWS_METADATA_ENDPOINT", metadata.url());
    let (host, blob, absent) = (join(&sandbox, "s3://bucket"), Blob::of("a"), Blob::of("b"));
    let mount = host.mount(&[]);
    mount.publish(&blob).unwrap();
    for command in [&["has", &absent.hex][..], &["push"]] {
        host.run(command).exits(2).says("AWS_ACCESS_KEY_ID").says("instance-credentials");
    }
    eventually("status tells", || host.run(&["status"]).stdout.contains("no credentials"));
    mount.unmount();
    assert_eq!(metadata.count("", "") + bucket.count("", ""), 0);

    metadata.fail("", "", Fault::Status(404));
    host.configure("instance-credentials", "true");
    host.run(&["has", &absent.hex]).exits(2).says("this machine's role");
    assert!(metadata.count("", "") > 0);
}
