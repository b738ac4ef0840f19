//! `token` and `env`.

use std::os::unix::fs::PermissionsExt;

use crate::support::Sandbox;

/// The one that `env` gives the tools.
fn tools_token(host: &Sandbox) -> String {
    host.shell(r#"eval "$(digestfs env turbo)"; printf %s "$TURBO_TOKEN""#).ok().stdout
}

#[test]
fn a_token_lasts_until_it_is_renewed_and_shows_nowhere() {
    let sandbox = Sandbox::begin();
    let server = sandbox.serve(&[]);
    let (token, reader) = (sandbox.token(&[]), sandbox.token(&["--read-only"]));
    assert!(token.len() >= 32 && token != reader);
    assert_eq!(sandbox.store.join("token").metadata().unwrap().permissions().mode() & 0o077, 0);
    server.put("/keys/a/b", "x").is(200);
    server.put(&format!("/cas/{}", "0".repeat(64)), "wrong").is(400);

    let renewed = sandbox.token(&["--renew"]);
    server.ask("GET", "/keys/a/b").is(401);
    server.with_token(&renewed).ask("GET", "/keys/a/b").is(200);
    let shown = format!("{}{:?}{}", sandbox.status(), sandbox.events(), server.stop());
    assert!([token, reader, renewed].iter().all(|token| !shown.contains(token)));
}

#[test]
fn what_env_prints_is_safe_to_eval_whatever_the_store_is_called() {
    let sandbox = Sandbox::begin();
    for name in ["a b", "it's $(touch run)", "\"`touch run`\" and '\n\\"] {
        let host = sandbox.with_store(name);
        let server = host.serve(&[]);
        let script = r#"eval "$(digestfs env)"; printf '%s\n' "$TURBO_API" "$TURBO_TOKEN" "$GOCACHEPROG $DIGESTFS_STORE""#;
        let printed = host.shell(script).ok().stdout;
        assert!(
            printed.starts_with(&format!("{}\n{}\n", server.url(), tools_token(&host))),
            "{printed}"
        );
        assert!(printed.contains(name) && !sandbox.path("run").exists());
    }
}

#[test]
fn env_says_what_it_lacks_and_gives_a_reader_only_the_readers_token() {
    let sandbox = Sandbox::begin();
    let (token, reader) = (sandbox.token(&[]), sandbox.token(&["--read-only"]));
    sandbox.run(&["env"]).exits(2).says("digestfs serve");
    assert!(sandbox.run(&["env", "go"]).ok().stdout.starts_with("export GOCACHEPROG="));
    let server = sandbox.serve(&[]);
    sandbox.run(&["env", "gradle", "ccache"]).exits(2).says("alone");
    for tool in ["ccache", "sccache", "turbo", "nx", "moon", "gradle", "bazel"] {
        let printed = sandbox.run(&["env", "--read-only", tool]).ok().stdout;
        assert!(printed.contains(&reader) && !printed.contains(&token), "{printed}");
    }
    server.process.signal(rustix::process::Signal::KILL);
    drop(server);
    sandbox.run(&["env"]).exits(2).says("no server");
}

#[test]
fn env_prefers_a_server_that_writes_and_otherwise_lets_no_tool_write() {
    let sandbox = Sandbox::begin();
    let (token, reader) = (sandbox.token(&[]), sandbox.token(&["--read-only"]));
    let _reading = [sandbox.serve(&["--read-only"]), sandbox.serve(&["--read-only"])];
    let printed = sandbox.run(&["env"]).ok().stdout;
    assert!(printed.contains(&reader) && !printed.contains(&token), "{printed}");
    assert!(printed.contains("go-cache --read-only"), "{printed}");

    let writing = sandbox.serve(&[]);
    let printed = sandbox.run(&["env", "turbo"]).ok().stdout;
    assert!(!printed.contains(&token) && printed.contains(&writing.url()), "{printed}");
    writing.with_token(&tools_token(&sandbox)).put("/keys/a/b", "x").is(200);
}

#[test]
fn env_waits_for_a_server_that_is_just_starting() {
    let sandbox = Sandbox::begin();
    let (steered, failpoints) = sandbox.steered();
    let pause = failpoints.pause("no-server-yet");
    let mut env = steered.start(&["env", "turbo"]);
    pause.wait_until_reached();
    let server = sandbox.serve(&[]);
    pause.resume();
    assert!(env.wait().ok().stdout.contains(&server.url()));
}

#[test]
fn env_keeps_the_token_from_proxies_and_from_other_caches() {
    let sandbox = Sandbox::begin();
    let (server, token) = (sandbox.serve(&[]), tools_token(&sandbox));
    for tool in ["sccache", "turbo", "nx", "moon"] {
        let script = format!(
            r#"eval "$(digestfs env {tool})"; eval "$(digestfs env)"; echo $no_proxy $NO_PROXY"#
        );
        let printed = sandbox.with_variable("NO_PROXY", ".corp").shell(&script).ok().stdout;
        assert_eq!(printed, ".corp,127.0.0.1 .corp,127.0.0.1\n");
    }
    let script =
        r#"export no_proxy='*' http_proxy=x; eval "$(digestfs env)"; echo "$no_proxy$http_proxy""#;
    assert_eq!(sandbox.shell(script).ok().stdout, "*\n");
    let printed = sandbox.run(&["env", "bazel"]).ok().stdout;
    assert_eq!(printed.matches(&token).count(), 1);
    assert!(printed.contains(&format!(":{token}@{}\n", server.address)), "{printed}");
}
