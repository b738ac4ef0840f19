//! A job's whole use of a volume, beside a tarball and a copy.

use std::time::Duration;

use crate::far::{Far, install_tree};
use crate::servers::Nginx;
use crate::support::{Blob, Sandbox};
use crate::timing::{can_run, report, report_count, report_memory, rounds, timed};
use crate::work::quiesce;

const JOBS: usize = 10;

pub fn run(sandbox: &Sandbox) {
    if !can_run("Volumes", &["nginx", "npm", "zstd", "time", "git", "cargo"]) {
        return;
    }
    install_tree(sandbox);
    let copies = "git init -q job; echo out > job/.gitignore; mkdir out; for n in 0 1 2 3 4; do
        cp -a tree/node_modules out/$n; find out/$n -type f -exec sed -i \"1i // $n\" {} +; done
        tar --zstd -cf job.tar.zst out; find out -type f | wc -l";
    report_count(
        "Files in five copies of it",
        sandbox.shell(copies).ok().stdout.trim().parse().unwrap(),
        None,
    );
    let tarball =
        "tar --zstd -xf ../job.tar.zst; change; tar --zstd -cf ../job.tar.zst out; rm -rf out";
    let volume = jobs(sandbox, "real", "out", "out/0/ajv");
    let [volume, tarball] = rounds(
        3,
        [&mut { volume }, &mut || in_turn(sandbox, "rm -rf out", tarball, "out/0/ajv", 2) * 5],
    );
    report(
        "Mount, change one package, save, unmount; ten times",
        &volume,
        "a tarball",
        &tarball,
        Some(0.15),
    );

    let [many, few] = [(100, "heavy"), (1, "light")].map(|(scale, name)| {
        for number in 0..38_000 {
            // The package that changes is the same in both.
            let size = if number < 100 { 1000 } else { 1000 * scale };
            sandbox.write(
                format!("{name}/{}/{}/{number}", number / 100, number / 10),
                Blob::seeded(number, size).bytes,
            );
        }
        jobs(sandbox, name, name, "out/0")
    });
    let [many, few] = rounds(3, [&mut { many }, &mut { few }]);
    report("The same with 3.8 GB in 38,000 files", &many, "38 MB", &few, Some(1.5));
    sandbox.shell("rm -rf heavy* light*").ok();
    cold(sandbox);
    cargo(sandbox);
    memory(sandbox);
}

fn in_turn(host: &Sandbox, before: &str, job: &str, package: &str, count: usize) -> Duration {
    let change =
        format!("change() {{ find {package} -type f -exec sed -i \"\\$a // $$ $n\" {{}} +; }}");
    host.shell(&format!("cd job; {before}")).ok();
    quiesce();
    timed(|| host.shell(&format!("cd job; {change}; for n in $(seq {count}); do {job}; done")).ok())
}

/// Saves `path` in a store of its own, and gives what times a row of jobs there.
fn jobs(
    sandbox: &Sandbox,
    name: &str,
    path: &str,
    package: &'static str,
) -> impl FnMut() -> Duration + use<> {
    let host = sandbox.with_store(format!("{name}-store"));
    let job = "digestfs restore key out --mount; mountpoint out; change; digestfs save key out; digestfs unmount out";
    in_turn(&host, &format!("digestfs save key ../{path}"), job, package, 1);
    move || in_turn(&host, ":", job, package, JOBS)
}

fn cold(sandbox: &Sandbox) {
    let nginx = Nginx::start();
    let far = Far::nginx(sandbox, &nginx);
    far.host("cold").run(&["save", "key", "out"]).ok();
    let restore = |flags: &'static str| {
        let far = &far;
        move || {
            let host = far.host("cold");
            timed(|| {
                host.shell(&format!("digestfs restore key {:?} {flags}", host.fresh_path("out")))
                    .ok()
            })
        }
    };
    let [volume, copy] = rounds(3, [&mut restore("--mount"), &mut restore("")]);
    report("The first volume on a cold host", &volume, "a cold restore", &copy, Some(2.0));
}

/// A crate that uses some of this project's dependencies, which cargo has fetched already.
fn cargo(sandbox: &Sandbox) {
    let home = |name: &str, usual: &str| {
        std::env::var(name).unwrap_or(format!("{}/{usual}", std::env::var("HOME").unwrap()))
    };
    let host =
        sandbox.with_store("cargo-store").with_variable("CARGO_HOME", home("CARGO_HOME", ".cargo"));
    let host = host.with_variable("RUSTUP_HOME", home("RUSTUP_HOME", ".rustup"));
    host.write("app/Cargo.toml", "package = { name = 'app', edition = '2024' }\ndependencies = { serde_json = '1', toml_edit = '0.25' }");
    host.write("app/src/main.rs", r#"fn main() { println!("{:?} {}", "a = 1".parse::<toml_edit::DocumentMut>(), serde_json::json!([1])); }"#);
    host.shell("cd app; git init -q; echo target > .gitignore; cargo build --offline; digestfs save key target --sources .").ok();
    let build = |flags: &'static str| {
        let host = &host;
        move || {
            let fresh = "cd app; digestfs unmount --all .; rm -rf target; digestfs restore key target --sources .";
            host.shell(&format!("{fresh} {flags}; echo // $$ >> src/main.rs")).ok();
            quiesce();
            timed(|| {
                assert_eq!(
                    host.shell("cd app; cargo build --offline")
                        .ok()
                        .stderr
                        .matches("Compiling")
                        .count(),
                    1
                )
            })
        }
    };
    let [volume, plain] = rounds(15, [&mut build("--mount"), &mut build("")]);
    report("cargo build after one edit, in a volume", &volume, "the plain disk", &plain, Some(1.1));
}

fn memory(sandbox: &Sandbox) {
    let host = sandbox.with_store("many-store");
    for number in 0..400_000 {
        sandbox.write(
            format!("many/{}/{}/file-{number}.js", number / 1000, number / 10),
            number.to_string(),
        );
    }
    host.run(&["save", "key", "many"]).ok();
    for (what, command) in [
        ("first volume", "restore key in --mount"),
        ("save", "save key in"),
        ("next volume", "restore key in --mount"),
    ] {
        let peak = host.shell(&format!("env time -f %M -o peak digestfs {command} >&2; mountpoint -q in; date > in/0/new; cat peak"));
        let mebibytes = peak.ok().stdout.trim().parse::<f64>().unwrap() / 1024.0;
        report_memory(&format!("Peak of the {what}, 400,000 files"), mebibytes, Some(256.0));
    }
}
