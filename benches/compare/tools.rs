//! The HTTP server beside nginx, and build tools beside their own caches.

use std::io::{BufRead, BufReader, Write};
use std::net::TcpStream;
use std::time::Duration;
use std::{fs, thread};

use crate::servers::Nginx;
use crate::support::{Blob, Client, KIB, Sandbox, Server};
use crate::timing::{can_run, report, report_memory, rounds, timed};
use crate::work::{GIB, large_file, quiesce};

const KEYS: u64 = 1000;

pub fn run(sandbox: &Sandbox) {
    let server = sandbox.serve(&[]);
    if can_run("HTTP", &["wrk", "curl"]) {
        reads(sandbox, &server);
        writes(sandbox, &server);
    }
    if can_run("ccache", &["ccache", "gcc", "make"]) {
        ccache(sandbox);
    }
    if can_run("Go", &["go"]) {
        go(sandbox);
    }
}

/// The time that 1,000 requests take at the rate that wrk reaches. `request` is Lua, with a counter `n`.
fn load(
    sandbox: &Sandbox,
    client: &Client,
    url: &str,
    connections: u32,
    request: &str,
) -> Duration {
    let start = fastrand::u32(..1 << 20) as u64 * 1_000_000;
    sandbox.write(
        "load.lua",
        format!("n = {start}; request = function() n = n + 1; return {request} end"),
    );
    let header = client.headers.trim();
    let report = sandbox
        .shell(&format!("wrk -t1 -c{connections} -d2s -H '{header}' -s load.lua {url}"))
        .ok()
        .stdout;
    assert!(!report.contains("Non-2xx") && !report.contains("errors"), "{report}");
    let rate = report.split_once("Requests/sec:").unwrap().1.split_whitespace().next().unwrap();
    Duration::from_secs_f64(1000.0 / rate.parse::<f64>().unwrap())
}

fn reads(sandbox: &Sandbox, server: &Client) {
    let nginx = Nginx::start();
    for n in 0..KEYS {
        let blob = Blob::seeded(n, 4 * KIB);
        server.put(&format!("/keys/bench/{n}"), &blob.bytes).is(200);
        sandbox.write(nginx.root().join(format!("keys/bench/{n}")), blob.bytes);
    }
    let large = nginx.root().join("keys/bench/large");
    large_file(&large, 1, GIB);
    let curl = |words: &str| {
        sandbox
            .shell(&format!("curl -fsS -o /dev/null -H '{}' {words}", server.headers.trim()))
            .ok()
    };
    curl(&format!("-T {large:?} {}/keys/bench/large", server.url()));
    quiesce();

    let request = format!("wrk.format('GET', '/keys/bench/' .. n % {KEYS})");
    let get = |url: String| load(sandbox, server, &url, 32, &request);
    let [ours, theirs] = rounds(7, [&mut || get(server.url()), &mut || get(nginx.url())]);
    report("1,000 warm GETs of 4 KiB, 32 connections", &ours, "nginx", &theirs, Some(1.2));

    let get = |url: String| timed(|| curl(&format!("{url}/keys/bench/large")));
    let [ours, theirs] = rounds(9, [&mut || get(server.url()), &mut || get(nginx.url())]);
    report("GET of 1 GiB, already checked", &ours, "nginx", &theirs, Some(1.2));
}

fn writes(sandbox: &Sandbox, server: &Client) {
    let request =
        "wrk.format('PUT', '/keys/new/' .. n, nil, string.rep(string.format('%32d', n), 128))";
    let put = |connections| load(sandbox, server, &server.url(), connections, request);
    let [many, one] = rounds(5, [&mut || put(32), &mut || put(1)]);
    report(
        "1,000 durable PUTs of 4 KiB, 32 connections",
        &many,
        "one connection",
        &one,
        Some(1.0 / 3.0),
    );
}

/// Times `build` with what `digestfs env` says, and with `other`. A first run of each fills its cache.
fn rebuild(sandbox: &Sandbox, work: &str, tool: &str, build: &str, other: Option<&Sandbox>) {
    let variables = sandbox.run(&["env", "--json", tool]).ok().json();
    let variables = variables.as_object().unwrap().iter();
    let served = variables
        .fold(sandbox.clone(), |it, (name, value)| it.with_variable(name, value.as_str().unwrap()));
    let (other, against, target) =
        other.map_or((sandbox, "its own cache", Some(1.1)), |it| (it, "nginx", None));
    let run = |sandbox: &Sandbox| timed(|| sandbox.shell(build).ok());
    run(&served);
    run(other);
    quiesce();
    let [ours, theirs] = rounds(15, [&mut || run(&served), &mut || run(other)]);
    assert_ne!(sandbox.status()["spaces"][tool]["hits"], 0);
    report(work, &ours, against, &theirs, target);
}

/// zstd's sources come with this crate's dependencies.
fn ccache(sandbox: &Sandbox) {
    let mut cargo = std::process::Command::new(env!("CARGO"));
    cargo.args(["metadata", "--format-version=1", "--filter-platform=host-tuple", "--offline"]);
    let metadata = sandbox.spawn(&mut cargo).wait().ok().json();
    let zstd = metadata["packages"]
        .as_array()
        .unwrap()
        .iter()
        .find(|it| it["name"] == "zstd-sys")
        .unwrap();
    sandbox.shell(&format!("cp -r \"$(dirname {})/zstd/lib\" zstd", zstd["manifest_path"])).ok();
    sandbox.write(
        "zstd/GNUmakefile",
        "all: $(patsubst %.c,%.o,$(wildcard common/*.c *compress/*.c dict*/*.c))\n",
    );
    let nginx = Nginx::start();
    let with_nginx = sandbox
        .with_variable("CCACHE_REMOTE_STORAGE", nginx.url())
        .with_variable("CCACHE_REMOTE_ONLY", true);
    for other in [None, Some(&with_nginx)] {
        let build = "make -B -j2 -C zstd CC='ccache gcc' CFLAGS=-O1";
        rebuild(sandbox, "zstd rebuilt from ccache", "ccache", build, other);
    }
}

fn go(sandbox: &Sandbox) {
    let go = sandbox.with_variable("GOTOOLCHAIN", "local").with_variable("GOPROXY", "off");
    let go = go.with_variable("CGO_ENABLED", 0);
    go.shell("go telemetry off").ok();
    rebuild(&go, "Go's pprof rebuilt", "go", "rm -f pprof; go build -o pprof cmd/pprof", None);
}

/// Points each of `keys` at one small body.
fn fill(server: &Client, keys: std::ops::Range<u64>) {
    let write = |share: u64| {
        let mut stream = BufReader::new(TcpStream::connect(&server.address).unwrap());
        for n in keys.clone().filter(|n| n % 4 == share) {
            let head = format!("PUT /keys/bench/{n} HTTP/1.1\r\nHost: x\r\n{}", server.headers);
            stream
                .get_mut()
                .write_all(format!("{head}Content-Length: 1\r\n\r\nx").as_bytes())
                .unwrap();
            let mut lines = (&mut stream).lines().map(Result::unwrap);
            assert!(lines.next().unwrap().contains("200"));
            lines.find(String::is_empty);
        }
    };
    thread::scope(|scope| (0..4).for_each(|share| drop(scope.spawn(move || write(share)))));
}

pub fn peak_memory(server: &Server) -> f64 {
    let status = fs::read_to_string(format!("/proc/{}/status", server.process.pid())).unwrap();
    let peak = status.split_once("VmHWM:").unwrap().1.split_whitespace().next().unwrap();
    peak.parse::<f64>().unwrap() / 1024.0
}

pub fn many_keys(sandbox: &Sandbox) {
    let [few, many] = [(KEYS, "1,000"), (KEYS * KEYS, "1,000,000")].map(|(keys, count)| {
        let host = sandbox.with_store(sandbox.fresh_path("store"));
        host.configure("sync", "false");
        let server = host.serve(&[]);
        fill(&server, 0..keys);
        report_memory(
            &format!("Peak of a server that has taken {count} keys"),
            peak_memory(&server),
            None,
        );
        host
    });
    quiesce();
    let start = |host: &Sandbox| timed(|| host.serve(&[]).get("/keys/bench/7").unwrap());
    let [ours, theirs] = rounds(15, [&mut || start(&many), &mut || start(&few)]);
    report(
        "Server's start to first hit after SIGKILL, 1,000,000 keys",
        &ours,
        "1,000 keys",
        &theirs,
        None,
    );
}
