//! Real Bazel, offline. Each build has a fresh output base, so only the cache can spare it work.

use std::os::unix::process::CommandExt;
use std::path::PathBuf;
use std::time::Duration;
use std::{env, fs};

use crate::servers::{Minio, Nginx};
use crate::support::{Blob, KIB, Mount, Sandbox, Test};

const PARTS: usize = 6;
const PART_SIZE: usize = 256 * KIB;
/// The parts, the directory, and the file that joins them.
const ACTIONS: usize = PARTS + 2;

const RULES: &str = r#"
def _directory(ctx):
    out = ctx.actions.declare_directory(ctx.label.name + ".d")
    command = "mkdir -p $1/sub; echo member > $1/sub/file; : > $1/empty; echo made it"
    ctx.actions.run_shell(outputs = [out], command = command, arguments = [out.path])
    return DefaultInfo(files = depset([out]))

directory = rule(_directory)
"#;

const BUILD: &str = r#"
load(":rules.bzl", "directory")
platform(name = "p")
directory(name = "d")
[genrule(
    name = "part%d" % n,
    outs = ["%d.out" % n],
    cmd = "head -c PART_SIZE /dev/zero | tr '\\0' %d > $@" % n,
) for n in range(PARTS)]
genrule(
    name = "joined",
    srcs = [":part%d" % n for n in range(PARTS)] + [":d"],
    outs = ["joined.out"],
    cmd = "find -L $(SRCS) -type f | xargs cat > $@",
)
"#;

fn part(n: usize) -> Blob {
    Blob::of(n.to_string().repeat(PART_SIZE))
}

fn workspace() -> Test {
    let sandbox = Sandbox::begin_with_deadline(Duration::from_secs(600));
    let build = BUILD.replace("PARTS", &PARTS.to_string());
    sandbox.write("workspace/BUILD", build.replace("PART_SIZE", &PART_SIZE.to_string()));
    sandbox.write("workspace/rules.bzl", RULES);
    sandbox.write("workspace/WORKSPACE", "");
    sandbox
}

struct Built {
    hits: usize,
    install_base: PathBuf,
}

/// Builds, and checks the output. Another user gets the installation that an earlier build used.
#[track_caller]
fn build(sandbox: &Sandbox, mount: &Mount, user: Option<(u32, &Built)>, flags: &[&str]) -> Built {
    let path = env::var_os("PATH").unwrap_or_default();
    let bin = env::split_paths(&path).find(|directory| directory.join("bazel").is_file());
    let bin = bin.expect("bazel is not on PATH; run .ci/install");
    let home = sandbox.fresh_path("home");
    fs::create_dir(&home).unwrap();

    let mut bazel = sandbox.program(bin.join("bazel"));
    // PATH is part of an action's key, so it is the same for every user.
    bazel.current_dir(sandbox.path("workspace")).env("HOME", &home).env("PATH", "/usr/bin:/bin");
    let java = bin.with_file_name("lib/jvm");
    if java.is_dir() {
        bazel.env("JAVA_HOME", java);
    }
    bazel.args(["--batch", "--ignore_all_rc_files", "--host_jvm_args=-XX:TieredStopAtLevel=1"]);
    bazel.arg(format!("--output_base={}/base", home.display()));
    if let Some((uid, earlier)) = user {
        std::os::unix::fs::chown(&home, Some(uid), Some(uid)).unwrap();
        bazel.uid(uid).gid(uid).arg(format!("--output_user_root={}/root", home.display()));
        bazel.arg(format!("--install_base={}", earlier.install_base.display()));
    }
    bazel.args(["build", "--noenable_bzlmod", "--repository_disable_download"]);
    bazel.args(["--repository_cache=", "--host_platform=//:p", "--platforms=//:p"]);
    bazel.arg(format!("--disk_cache={}", mount.path("bazel").display()));
    let log =
        sandbox.spawn(bazel.args(["--symlink_prefix=/", "//:joined"]).args(flags)).wait().ok();
    let log = log.stderr;

    let output = log.lines().map(str::trim).find(|line| line.ends_with("bin/joined.out")).unwrap();
    let expected = [(0..PARTS).flat_map(|n| part(n).bytes).collect(), b"member\n".to_vec()];
    assert!(fs::read(output).unwrap() == expected.concat(), "wrong output:\n{log}");
    let summary = log.lines().find(|line| line.contains(" processes: ")).unwrap();
    let hits = summary.split_once(" disk cache hit").map_or("0", |(before, _)| before);
    let hits = hits.rsplit(' ').next().unwrap().parse().unwrap();
    eprintln!("{log}");
    Built { hits, install_base: fs::read_link(home.join("base/install")).unwrap() }
}

#[test]
#[ignore = "needs Bazel in a place that all users can read, and root to be a second user"]
fn later_builds_are_all_hits_for_any_user_and_survive_damage() {
    let sandbox = workspace();
    let mount = sandbox.mount(&["--bazel", "--allow-other"]);
    let first = build(&sandbox, &mount, None, &[]);
    assert_eq!(first.hits, 0);
    assert_eq!(build(&sandbox, &mount, None, &[]).hits, ACTIONS);
    assert_eq!(build(&sandbox, &mount, Some((65534, &first)), &[]).hits, ACTIONS);
    assert_eq!(sandbox.status()["rejected"], 0);
    mount.unmount();

    sandbox.damage(&part(3).hex);
    let mount = sandbox.mount(&["--bazel"]);
    // The last action has to run again, and needs the damaged part, which Bazel has not copied out.
    let rules = fs::read_to_string(sandbox.path("workspace/BUILD")).unwrap();
    sandbox.write("workspace/BUILD", rules.replace("xargs cat", "xargs  cat"));
    assert_eq!(build(&sandbox, &mount, None, &[]).hits, ACTIONS - 2);
    assert_eq!(sandbox.events_of("quarantined")[0]["digest"], part(3).hex);
    assert!(mount.serves(&part(3)));
    sandbox.run(&["verify"]).ok();
}

#[test]
#[ignore = "needs Bazel"]
fn builds_succeed_with_a_limit_far_below_their_outputs() {
    let sandbox = workspace();
    // The outputs come to 3 MiB, and the largest could never fit.
    sandbox.configure("max-size", "512K");
    let mount = sandbox.mount(&["--bazel"]);
    for flags in [&[][..], &["--remote_download_all"]] {
        assert!(build(&sandbox, &mount, None, flags).hits < ACTIONS);
        assert!(sandbox.status()["usage_bytes"].as_u64().unwrap() <= 512 << 10);
        assert_eq!(fs::read_dir(mount.path("bazel/tmp")).unwrap().count(), 0);
    }
    assert!(sandbox.status()["removed"]["max-size"].as_u64().unwrap() > 0);
    sandbox.run(&["verify"]).ok();
}

fn a_second_store_is_all_hits(sandbox: &Sandbox, remote: &str) {
    for (store, hits) in [("first", 0), ("second", ACTIONS)] {
        let host = sandbox.with_store(store);
        host.configure("remote", remote);
        let mount = host.mount(&["--bazel"]);
        assert_eq!(build(&host, &mount, None, &["--remote_download_all"]).hits, hits);
        host.run(&["push"]).ok();
        assert!(host.stores(&part(0)) && host.stores(&Blob::of("member\n")));
        mount.unmount();
    }
}

#[test]
#[ignore = "needs Bazel and MinIO"]
fn a_second_store_that_shares_only_minio_is_all_hits() {
    let (mut sandbox, minio) = (workspace(), Minio::start());
    sandbox.environment.extend(minio.environment().map(|(name, value)| (name.to_owned(), value)));
    a_second_store_is_all_hits(&sandbox, &format!("s3://{}/fleet", Minio::BUCKET));
}

#[test]
#[ignore = "needs Bazel and nginx"]
fn a_second_store_that_shares_only_nginx_is_all_hits() {
    let (sandbox, nginx) = (workspace(), Nginx::start());
    a_second_store_is_all_hits(&sandbox, &nginx.url());
}
