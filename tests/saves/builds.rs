//! Real builds, restored in another store into a fresh clone.

use std::fs;

use super::join;
use crate::support::Sandbox;

/// A project whose first commit prints 1, and whose second prints 2.
struct Project {
    files: &'static [(&'static str, &'static str)],
    /// The file in which the second commit replaces 1 by 2.
    changed: &'static str,
    output: &'static str,
    /// Prints a line for each unit that it builds.
    build: &'static str,
    run: &'static str,
    rebuilt_for_change: &'static str,
}

fn rebuilds_exactly_what_changed(project: &Project) {
    let Project { files, changed, output, build, run, rebuilt_for_change } = project;
    let mut test = Sandbox::begin();
    let rustup = std::env::var("RUSTUP_HOME")
        .unwrap_or(format!("{}/.rustup", std::env::var("HOME").unwrap()));
    test.environment.push(("RUSTUP_HOME".into(), rustup));
    files.iter().for_each(|(name, text)| drop(test.write(format!("origin/{name}"), text)));
    let commit = "git -c user.name=test -c user.email=test@example.invalid commit -qam";
    let history = format!(
        "cd origin; git init -q; git add .; {commit} one; git tag one
        sed -i s/1/2/ {changed}; {commit} two; git tag two"
    );
    test.shell(&history).ok();
    fs::create_dir(test.path("share")).unwrap();
    let host = || join(&test, &format!("file://{}", test.path("share").display()));
    let clone =
        |tag: &str, name: &str| test.shell(&format!("git clone -q -b {tag} origin {name}")).ok();
    // Each job runs at the same path, as it does on a runner.
    let job = |name: &str, script: &str| {
        host().shell(&format!("mv {name} job; cd job; {script}; cd ..; mv job {name}")).ok().stdout
    };

    let clone_both = |when| ["one", "two"].map(|tag| clone(tag, &format!("{tag}-{when}")));
    clone_both("before");
    clone("one", "first");
    job(
        "first",
        &format!("{build}; digestfs save b/one {output} --sources . --exclude '*/incremental'"),
    );
    clone_both("after");
    for (tag, due) in [("one", "1\n".to_owned()), ("two", format!("{rebuilt_for_change}2\n"))] {
        for when in ["before", "after"] {
            let restore =
                format!("digestfs restore b/{tag} {output} --sources . --fallback b/ >&2 || true");
            assert_eq!(
                job(&format!("{tag}-{when}"), &format!("{restore}; {build}; {run}")),
                due,
                "{tag} {when}"
            );
        }
    }
}

#[test]
#[ignore = "needs git, make and gcc"]
fn make_rebuilds_exactly_what_changed() {
    const MAKEFILE: &str = "out/app: out/main.o out/value.o out/other.o\n\t@echo $@; cc -o $@ $^\n\
        out/%.o: %.c\n\t@echo $@; mkdir -p out; cc -c -o $@ $<\nout/value.o: value.h\n";
    rebuilds_exactly_what_changed(&Project {
        files: &[
            ("Makefile", MAKEFILE),
            (
                "main.c",
                "#include <stdio.h>\nint value(void); int main(void) { printf(\"%d\\n\", value()); }",
            ),
            ("value.c", "#include \"value.h\"\nint value(void) { return VALUE; }"),
            ("value.h", "#define VALUE 1\n"),
            ("other.c", "int other;"),
        ],
        changed: "value.h",
        output: "out",
        build: "make -s",
        run: "out/app",
        rebuilt_for_change: "out/value.o\nout/app\n",
    });
}

#[test]
#[ignore = "needs git and cargo"]
fn cargo_rebuilds_exactly_what_changed() {
    const APP: &str = "package = { name = 'app', edition = '2021' }
        dependencies = { value.path = 'value', other.path = 'other' }";
    rebuilds_exactly_what_changed(&Project {
        files: &[
            ("Cargo.toml", APP),
            ("src/main.rs", "fn main() { println!(\"{}\", value::VALUE); }"),
            ("value/Cargo.toml", "package = { name = 'value', edition = '2021' }"),
            ("value/src/lib.rs", "pub const VALUE: u8 = 1;"),
            ("other/Cargo.toml", "package = { name = 'other', edition = '2021' }"),
            ("other/build.rs", "fn main() { println!(\"cargo:rerun-if-changed=data\"); }"),
            ("other/data/table", ""),
            ("other/src/lib.rs", ""),
        ],
        changed: "value/src/lib.rs",
        output: "target",
        build: "cargo build --offline 2>&1 | awk '/Compiling|error/ { print $2 }'",
        run: "target/debug/app",
        rebuilt_for_change: "value\napp\n",
    });
}

#[test]
#[ignore = "needs python3-venv"]
fn a_virtualenv_runs_after_a_restore_and_its_bytecode_is_fresh() {
    let test = Sandbox::begin();
    let cached = "digestfs cached pip- venv -- /usr/bin/python3 -m venv venv";
    test.shell(&format!("{cached}; rm -r venv; {cached}")).ok().says("restored");
    let outcome = test.shell("venv/bin/python -v venv/bin/pip --version").ok().says("venv/lib");
    assert!(outcome.stdout.starts_with("pip ") && !outcome.stderr.contains("bytecode is stale"));
}

#[test]
#[ignore = "needs npm"]
fn a_node_modules_runs_after_a_restore() {
    let test = Sandbox::begin();
    // npm itself is a real one that is at hand.
    let script = r#"cp -a "$(dirname "$(readlink -f "$(command -v npm)")")/.." npm; node npm/bin/npm-cli.js --version
        digestfs save key npm/node_modules >&2; rm -r npm/node_modules
        digestfs restore key npm/node_modules >&2; node npm/bin/npm-cli.js --version"#;
    let versions = test.shell(script).ok().stdout;
    let [before, after] = versions.lines().collect::<Vec<_>>()[..] else { panic!("{versions}") };
    assert_eq!(before, after);
}
