//! Real tools in a volume, as another user, between the manual's two hooks.

use crate::host::shared::{ALICE, Host};
use crate::saves::recipes::{PACK, WHEELS};

struct Project<'a> {
    directory: &'a str,
    /// Makes the files of a commit whose `judge` prints `$n`.
    files: &'a str,
    build: &'a str,
    judge: &'a str,
}

fn follow(Project { directory, files, build, judge }: Project<'_>) {
    let host = Host::begin();
    // The toolchain may lie in a home that is closed to other users.
    let sysroot =
        std::process::Command::new("rustc").args(["--print", "sysroot"]).output().unwrap().stdout;
    host.shell(&format!(
        "mkdir rust; mount --bind {} rust",
        String::from_utf8(sysroot).unwrap().trim()
    ))
    .ok();
    let path =
        format!("{}/bin:/usr/bin:{}", host.path("rust").display(), std::env::var("PATH").unwrap());
    let job = |script: &str| {
        let offline = "npm_config_offline=true npm_config_update_notifier=false npm_config_audit=false PIP_NO_INDEX=1 CI=true";
        host.shell_as(
            ALICE,
            &format!("export PATH={path} {offline}; mkdir -p work; cd work; {script}"),
        )
        .ok()
    };
    let manual = include_str!("../../docs/volumes.md");
    let hook = |title: &str, n: u8| {
        let script = manual
            .split_once(title)
            .unwrap()
            .1
            .split_once("```")
            .unwrap()
            .0
            .replace("target", directory);
        let variables =
            format!("export DIGESTFS_SCOPE=app; workspace=$PWD/home/{ALICE}/work commit={n}");
        assert_eq!(
            host.shell(&format!("{variables}\n{}", script.replace("builder", &ALICE.to_string())))
                .ok()
                .stderr
                .matches("copying")
                .count(),
            0
        );
    };
    job(&format!("git init -q; echo {directory} > .gitignore"));
    for n in [1, 2, 1, 2] {
        job(&format!("n={n}; {files}"));
        hook("# Before the job", n);
        let judged = job(&format!("mountpoint -q {directory}; {{ {build}; }} >&2; {judge}"));
        assert_eq!(judged.stdout.trim(), n.to_string());
        hook("# After the job", n);
        job(&format!("! mountpoint -q {directory}"));
    }
    hook("# Before the job", 2);
    assert_eq!(job(judge).stdout.trim(), "2");
    assert!(!job(build).stderr.contains("Compiling"));
}

const MANIFEST: &str = r#"echo "{\"dependencies\": {\"dep\": \"file:dep1.tgz\", \"mid\": \"file:mid$n.tgz\"}}" > package.json"#;

#[test]
#[ignore = "needs root and npm"]
fn npm() {
    let files = &format!("{PACK}; {MANIFEST}; npm install --package-lock-only");
    follow(Project {
        directory: "node_modules",
        files,
        build: "npm ci",
        judge: "node -p \"require('mid')\"",
    });
}

#[test]
#[ignore = "needs root and pnpm"]
fn pnpm() {
    let (files, build) =
        (&format!("{PACK}; {MANIFEST}"), "pnpm install --no-frozen-lockfile --store-dir ~/store");
    follow(Project {
        directory: "node_modules",
        files,
        build,
        judge: "node -p \"require('mid')\"",
    });
}

#[test]
#[ignore = "needs root and python3-venv"]
fn pip() {
    let files = &format!("{WHEELS}; printf '%s\\n' '-f wheels' dep==$n > requirements.txt");
    let build =
        "test -e .venv/bin || python3 -m venv .venv; .venv/bin/pip install -r requirements.txt";
    follow(Project { directory: ".venv", files, build, judge: ".venv/bin/dep" });
}

#[test]
#[ignore = "needs root and cargo"]
fn cargo() {
    let files = r#"mkdir -p src; echo "package = { name = 'app', edition = '2021' }" > Cargo.toml
        echo "fn main() { println!(\"$n\"); }" > src/main.rs; cargo generate-lockfile"#;
    follow(Project {
        directory: "target",
        files,
        build: "cargo build --offline",
        judge: "target/debug/app",
    });
}
