//! Tokens at a server, and a bucket's policy: what a stranger's job can and cannot do.

use std::time::Duration;

use super::{join, restored, save, scoped};
use crate::servers::{HttpCache, Minio};
use crate::support::{Blob, Client, Sandbox};

fn hash_in(scope: &str, base: &str) -> String {
    Blob::of(format!("digestfs scope\0{scope}\0{base}")).hex
}

fn token_of_env(host: &Sandbox) -> String {
    host.run(&["env", "turbo", "--json"]).ok().json()["TURBO_TOKEN"].as_str().unwrap().into()
}

#[test]
fn tools_read_upward_and_write_only_their_own_scope_on_every_host() {
    let (test, remote) = (Sandbox::begin(), HttpCache::start());
    let hosts = [0, 1].map(|_| join(&test, &remote.url()));
    let servers = hosts.each_ref().map(|host| host.serve(&[]));
    let client =
        |host: usize, scope| servers[host].with_token(&token_of_env(&scoped(&hosts[host], scope)));
    let action = |text: &str| format!("/ac/{}", Blob::of(text).hex);
    let routes: [&dyn Fn(&str) -> String; 4] = [
        &|it| format!("/keys/ccache/{it}"),
        &|it| format!("/v8/artifacts/{it}"),
        &|it| format!("/v1/cache/{it}"),
        &action,
    ];
    for route in routes {
        client(0, "/").put(&route("shared"), "main").is(200);
        client(0, "/").put(&route("both"), "main").is(200);
        client(0, "app/pr-7").put(&route("both"), "own").is(200);
        client(0, "app/pr-7").put(&route("own"), "own").is(200);
    }
    client(0, "app/pr-7").put("/v1/cache/own", "again").is(409);
    hosts[0].run(&["push"]).ok();
    for (host, route) in [0, 1].into_iter().flat_map(|host| routes.map(|route| (host, route))) {
        let reads = |scope| {
            let client = client(host, scope);
            ["both", "own", "shared"]
                .map(|key| String::from_utf8(client.get(&route(key)).unwrap_or_default()).unwrap())
        };
        assert_eq!(reads("app/pr-7"), ["own", "own", "main"]);
        assert_eq!([reads("/"), reads("app"), reads("app/pr-8")], [["main", "", "main"]; 3]);
    }
    // Anyone can work out the hash that another scope's result has.
    let sideways = format!("/ac/{}", hash_in("app/pr-7", &Blob::of("own").hex));
    assert!(remote.entry(&sideways).is_some());
    for host in [0, 1] {
        let client = client(host, "app/pr-8");
        assert_eq!(
            [client.get(&sideways), client.with_header("digestfs-route: 7").get(&sideways)],
            [None, None]
        );
    }
}

#[test]
fn a_token_that_is_malformed_altered_expired_or_renewed_away_gets_401() {
    let test = Sandbox::begin();
    let (host, failpoints) = test.steered();
    for flags in [&[][..], &["--no-auth"]] {
        failpoints.set_clock_ahead(Duration::ZERO);
        let server = host.serve(flags);
        let status = |token: &str| server.with_token(token).ask("GET", "/keys/tool/key").status;
        let [token, wider] =
            ["app/pr-7", "app"].map(|scope| host.token(&["--scope", scope, "--ttl", "1h"]));
        let spliced =
            format!("{}.{}", wider.rsplit_once('.').unwrap().0, token.rsplit_once('.').unwrap().1);
        assert_eq!(status(&token), 404);
        for wrong in
            [&spliced, &token[..token.len() - 2], "dfs1.", "dfs1.e30.e30", &format!("{token}.x")]
        {
            assert_eq!(status(wrong), 401, "{wrong}");
        }
        failpoints.set_clock_ahead(Duration::from_secs(3601));
        assert_eq!(status(&token), 401);
        let lasting = host.token(&["--scope", "app"]);
        assert_eq!(status(&lasting), 404);
        host.token(&["--renew"]);
        assert_eq!(status(&lasting), 401);
    }
}

#[test]
fn a_runner_with_only_a_token_reads_main_and_writes_its_own() {
    let test = Sandbox::begin();
    let server = test.serve(&[]);
    save(&scoped(&test, "app"), "deps-main", "main").ok();
    let token = test.token(&["--scope", "app/pr-7"]);
    let runner = || test.with_store(test.fresh_path("runner")).with_remote(&server, &token);
    assert_eq!(restored(&runner(), "none --fallback deps-"), "main");
    assert_eq!(save(&runner(), "deps-main", "own").ok().stderr, "");
    assert_eq!(
        [restored(&runner(), "deps-main"), restored(&runner(), "none --fallback deps-")],
        ["own", "own"]
    );
    assert_eq!(restored(&scoped(&test, "app"), "none --fallback deps-"), "main");
    for scope in ["app", "app/pr-8"] {
        save(&scoped(&runner(), scope), "deps-main", "poison")
            .exits(2)
            .says("\"app/pr-7\"")
            .says(&format!("\"{scope}\""));
    }
    runner().run(&["key", "rm", "deps-main"]).ok();
    assert_eq!(
        [restored(&runner(), "deps-main"), restored(&scoped(&test, "app"), "deps-main")],
        ["", "main"]
    );
}

/// Every entry that the owner's own host sends for a ref, a tree, saves, removals and purges, with its header.
fn entries_of_an_owner(test: &Sandbox) -> (HttpCache, Vec<(String, Option<String>)>) {
    let remote = HttpCache::start();
    let host = join(test, &remote.url());
    host.write("tree/file", "poison");
    host.shell(
        "digestfs put --ref release tree; digestfs put --ref gone tree/file; digestfs ref rm gone",
    )
    .ok();
    for scope in ["/", "app", "app/pr-8"] {
        let host = scoped(&host, scope);
        ["deps-1", "gone"].into_iter().for_each(|key| drop(save(&host, key, "poison").ok()));
        host.shell("digestfs key rm gone; digestfs key rm --all old-").ok();
    }
    let puts = remote.requests().into_iter().filter(|it| it.method == "PUT");
    let entries =
        puts.map(|it| (it.target.clone(), it.header("digestfs-name").map(Into::into))).collect();
    (remote, entries)
}

#[test]
fn whatever_a_runner_sends_it_changes_no_ref_index_or_other_scope() {
    let test = Sandbox::begin();
    let (server, (remote, entries)) = (test.serve(&[]), entries_of_an_owner(&test));
    let names = || {
        test.shell(
            "cd store; find refs saves prefixes indexes purges keys ac -type f 2>/dev/null | wc -l",
        )
        .ok()
        .stdout
    };
    let send = |client: &Client, path: &str, name: Option<&str>, from: &str| {
        let client = name.map_or(client.with_header("X: y"), |name| {
            client.with_header(&format!("digestfs-name: {name}"))
        });
        client.put(path, remote.entry(from).unwrap()).status
    };
    let (job, tool) = (test.token(&["--scope", "app/pr-7"]), token_of_env(&test));
    for (token, route) in
        [(&job, "digestfs-route: 7"), (&job, "X: y"), (&tool, "digestfs-route: 7")]
    {
        let client = server.with_token(token).with_header(route);
        for (path, name) in entries
            .iter()
            .filter(|_| route != "X: y")
            .chain(entries.iter().filter(|it| it.0.starts_with("/cas/")))
        {
            let status = send(&client, path, name.as_deref(), path);
            assert_eq!(
                status,
                if path.starts_with("/cas/") { 200 } else { 403 },
                "{path} {name:?}"
            );
            // It claims its own scope for the hash of another.
            let own = format!("{} app%2Fpr%2D7", &path[4..]);
            assert!(!path.starts_with("/ac/") || send(&client, path, Some(&own), path) == 400);
        }
    }
    assert_eq!(names(), "0\n");
    let owner = server.with_header("digestfs-route: 7");
    entries
        .iter()
        .for_each(|(path, name)| assert_eq!(send(&owner, path, name.as_deref(), path), 200));
    assert_eq!(restored(&scoped(&test, "app"), "deps-1"), "poison");
}

#[test]
#[ignore = "needs minio and curl"]
fn the_manuals_policy_fences_a_job_in_its_scope() {
    let (test, minio) = (Sandbox::begin(), Minio::start());
    let policy = include_str!("../../docs/trust.md")
        .split("```json")
        .nth(1)
        .unwrap()
        .split("```")
        .next()
        .unwrap();
    test.write("policy", policy.replace(":::bucket", &format!(":::{}", Minio::BUCKET)));
    let (key, secret, url) = (Minio::KEY, Minio::SECRET, minio.endpoint());
    let ask = format!(
        "curl -fsS --noproxy '*' --aws-sigv4 aws:amz:us-east-1:sts -u {key}:{secret} -d Action=AssumeRole -d Version=2011-06-15 --data-urlencode Policy@policy {url}/"
    );
    let answer = test.shell(&ask).ok().stdout;
    let field = |name: &str| {
        answer.split(&format!("<{name}>")).nth(1).unwrap().split('<').next().unwrap().to_owned()
    };
    let owner = minio
        .environment()
        .iter()
        .fold(test.clone(), |host, (name, value)| host.with_variable(name, value));
    let fenced = [
        ("AWS_ACCESS_KEY_ID", "AccessKeyId"),
        ("AWS_SECRET_ACCESS_KEY", "SecretAccessKey"),
        ("AWS_SESSION_TOKEN", "SessionToken"),
    ];
    let stranger =
        fenced.iter().fold(owner.clone(), |host, (name, tag)| host.with_variable(name, field(tag)));
    let (project, request) = ("github.com+acme+app", "github.com+acme+app/pr-7");
    let host =
        |who: &Sandbox, scope| scoped(&join(who, &format!("s3://{}/ci", Minio::BUCKET)), scope);

    save(&host(&owner, project), "deps-1", "main").ok();
    assert_eq!(restored(&host(&stranger, request), "deps-1"), "main");
    assert_eq!(save(&host(&stranger, request), "deps-1", "own").ok().stderr, "");
    assert_eq!(restored(&host(&stranger, request), "none --fallback deps-"), "own");
    for scope in ["/", project, "github.com+acme+app/pr-70"] {
        let liar = host(&stranger, scope);
        save(&liar, "deps-1", "poison").ok().says("stays queued");
        liar.shell(
            "digestfs key rm --all; echo poison | digestfs put --ref release -; digestfs push",
        )
        .exits(2);
        assert_ne!(restored(&host(&owner, scope), "deps-1"), "poison");
    }
    assert_eq!(restored(&host(&owner, project), "deps-1"), "main");
    host(&owner, "/").run(&["ref", "get", "release"]).exits(1);
}
