//! The manual's recipes as they stand there, with the real tools: through a change and its revert in a kept
//! workspace, and at a second path.

use super::checkout::Checkout;
use crate::support::Sandbox;

/// The first block of shell below `heading`.
fn recipe(heading: &str) -> &'static str {
    let below =
        include_str!("../../docs/ci.md").split_once(&format!("\n### {heading}\n")).unwrap().1;
    below.split_once("```sh\n").unwrap().1.split_once("```").unwrap().0
}

struct Project<'a> {
    heading: &'a str,
    ignored: &'a str,
    /// Makes the files of a commit whose `judge` prints `$n`.
    files: &'a str,
    judge: &'a str,
    /// What the tool prints when it works, and not when all is restored.
    work: &'a str,
}

fn follow(Project { heading, ignored, files, judge, work }: Project<'_>) {
    let mut test = Sandbox::begin();
    let rustup = std::env::var("RUSTUP_HOME")
        .unwrap_or(format!("{}/.rustup", std::env::var("HOME").unwrap()));
    test.environment.push(("RUSTUP_HOME".into(), rustup));
    let offline = "npm_config_offline npm_config_update_notifier=false npm_config_audit=false npm_config_fund=false \
        PIP_NO_INDEX PIP_DISABLE_PIP_VERSION_CHECK UV_OFFLINE CARGO_NET_OFFLINE CI";
    for (name, value) in
        offline.split_whitespace().map(|it| it.split_once('=').unwrap_or((it, "true")))
    {
        test.environment.push((name.into(), value.into()));
    }
    let kept = Checkout::new(&test, ignored, &format!("n=1; {files}"));
    kept.shell(&format!("n=2; {files}\n commit two; git clean -qfdx")).ok();
    // It is older than all saves.
    let second = kept.clone_at("two");
    let job = |job: &Checkout, tag: &str| {
        let script = format!(
            "git checkout -q {tag}; branch=main commit={tag}; {{\n{}}} >&2; {judge}",
            recipe(heading)
        );
        let outcome = job.shell(&script).ok();
        (outcome.stdout.trim().to_owned(), outcome.stderr.contains(work))
    };
    let (one, two) =
        (|has_worked| ("1".to_owned(), has_worked), |has_worked| ("2".to_owned(), has_worked));
    assert_eq!(
        [job(&kept, "one"), job(&kept, "two"), job(&kept, "one")],
        [one(true), two(true), one(false)]
    );
    kept.shell("git clean -qfdx").ok();
    assert_eq!(job(&kept, "two"), two(false));
    kept.shell("git clean -qfdx").ok();
    assert_eq!([job(&second, "two").0, job(&second, "one").0], ["2", "1"]);
    assert_eq!(job(&second, "one"), one(false));
}

/// `pack NAME VERSION CODE` makes a package of the directory `package`.
pub const PACK: &str = r#"pack() { mkdir -p package; echo "{\"name\": \"$1\", \"version\": \"$2.0.0\"$4}" > package/package.json
        echo "module.exports = $3" > package/index.js; tar czf $1$2.tgz package; rm -r package; }
    test -e dep1.tgz || { pack dep 1 1; pack dep 2 2; pack mid 1 "require('dep')"
        mkdir -p package/node_modules/dep; tar xzf dep2.tgz -C package/node_modules/dep --strip-components 1
        pack mid 2 "require('dep')" ', "dependencies": {"dep": "2.0.0"}, "bundleDependencies": ["dep"]'; }
    rm -rf node_modules app/node_modules *-lock.*"#;
/// In the second commit, `app` has a nested `dep` that hides the root's.
const WORKSPACES: &str = r#"mkdir -p app; echo '{"workspaces": ["app"], "dependencies": {"dep": "file:dep1.tgz"}}' > package.json
    test $n = 1 || more=', "dependencies": {"dep": "file:../dep2.tgz"}'; echo "{\"name\": \"app\"$more}" > app/package.json"#;

#[test]
#[ignore = "needs npm"]
fn npm() {
    let manifest = r#"echo "{\"name\": \"root\", \"dependencies\": {\"dep\": \"file:dep1.tgz\", \"mid\": \"file:mid$n.tgz\"}}" > package.json"#;
    let files = &format!("{PACK}; {manifest}; npm install");
    follow(Project {
        heading: "npm",
        ignored: "node_modules",
        files,
        judge: "node -p \"require('mid')\"",
        work: "added",
    });
}

#[test]
#[ignore = "needs npm"]
fn a_pull_requests_install_script_stays_in_its_scope_on_every_host() {
    let (test, remote) = (Sandbox::begin(), crate::servers::HttpCache::start());
    let npm =
        "export npm_config_offline=true npm_config_update_notifier=false npm_config_audit=false";
    let manifest = r#"echo '{"dependencies": {"dep": "file:dep1.tgz"}, "scripts": {"postinstall": "sh hook"}}' > package.json"#;
    let main = Checkout::new(
        &test,
        "node_modules",
        &format!("{npm}; {PACK}; {manifest}; touch hook; npm install"),
    );
    let job = |variables: &str, key: &str, mark: &str| {
        let script = format!(
            "{npm} GITLAB_CI=true CI_PROJECT_URL=https://example.invalid/app CI_DEFAULT_BRANCH=main {variables}
            git clean -qfdx; echo 'echo {mark} > node_modules/mark' > hook
            digestfs cached {key} node_modules --key-from package-lock.json -- npm ci >&2; cat node_modules/mark"
        );
        main.on(&super::join(&test, &remote.url())).words(&script)
    };
    let (branch, request) = ("CI_COMMIT_BRANCH=main", "CI_MERGE_REQUEST_IID=7");
    assert_eq!([job(branch, "a-", "main"), job(request, "a-", "unused")], ["main", "main"]);
    assert_eq!(
        [job(request, "b-", "own"), job(request, "b-", "unused"), job(branch, "b-", "main")],
        ["own", "own", "main"]
    );
}

#[test]
#[ignore = "needs npm"]
fn npm_with_workspaces() {
    let (files, judge) =
        (&format!("{PACK}; {WORKSPACES}; npm install"), "cd app; node -p \"require('dep')\"");
    follow(Project { heading: "npm", ignored: "node_modules", files, judge, work: "added" });
}

#[test]
#[ignore = "needs pnpm"]
fn pnpm() {
    let files = &format!(
        "{PACK}; {WORKSPACES}; echo 'packages: [app]' > pnpm-workspace.yaml; pnpm install --no-frozen-lockfile"
    );
    let judge = "cd app; node -p \"require('dep')\"";
    follow(Project { heading: "pnpm", ignored: "node_modules", files, judge, work: "Done in" });
}

/// The program `dep` prints its version, if it runs in this checkout's environment. Only the second commit has `extra`.
pub const WHEELS: &str = r#"wheel() { mkdir -p wheels $1-$2.dist-info; (cd $1-$2.dist-info; touch RECORD
        printf "Metadata-Version: 2.1\nName: $1\nVersion: $2\n" > METADATA
        printf 'Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n' > WHEEL
        printf "[console_scripts]\n$1 = $1:main\n" > entry_points.txt)
        printf "import os, sys\ndef main(): print($2 if sys.prefix == os.getcwd() + '/.venv' else sys.prefix)\n" > $1.py
        python3 -m zipfile -c wheels/$1-$2-py3-none-any.whl $1.py $1-$2.dist-info; rm -r $1.py $1-$2.dist-info; }
    test -e wheels || { wheel dep 1; wheel dep 2; wheel extra 2; }; test $n = 1 || extra=extra"#;
const RUN_DEP: &str = "if test -e .venv/bin/extra; then .venv/bin/extra; else .venv/bin/dep; fi";

#[test]
#[ignore = "needs python3-venv"]
fn pip() {
    let files = &format!("{WHEELS}; printf '%s\\n' '-f wheels' dep==$n $extra > requirements.txt");
    follow(Project {
        heading: "pip",
        ignored: ".venv",
        files,
        judge: RUN_DEP,
        work: "Successfully installed",
    });
}

#[test]
#[ignore = "needs uv"]
fn uv() {
    let project = r#"echo "project = { name = 'app', version = '1', dependencies = ['dep==$n', ${extra:+'extra'}] }
        tool.uv = { no-index = true, find-links = ['wheels'] }" > pyproject.toml; uv lock"#;
    follow(Project {
        heading: "uv",
        ignored: ".venv",
        files: &format!("{WHEELS}; {project}"),
        judge: RUN_DEP,
        work: "Installed",
    });
}

#[test]
#[ignore = "needs cargo"]
fn cargo() {
    let files = r#"mkdir -p src; echo "package = { name = 'app', edition = '2021' }" > Cargo.toml;
        echo "fn main() { println!(\"$n{}\", env!(\"CARGO_MANIFEST_DIR\")); }" > src/main.rs; cargo generate-lockfile"#;
    let judge = "target/debug/app | sed \"s|$PWD$||\"";
    follow(Project { heading: "cargo", ignored: "target", files, judge, work: "Compiling" });
}

const C_SOURCES: &str = r##"echo "#define VALUE $n" > value.h
    printf '#include <stdio.h>\n#include "value.h"\nint main(void) { printf("%%d", VALUE); }\n' > main.c"##;

#[test]
#[ignore = "needs gcc"]
fn make() {
    let files = &format!(
        r"{C_SOURCES}; printf 'out/app: main.c value.h\n\tmkdir -p out; cc -g -o $@ $<\n' > Makefile"
    );
    follow(Project { heading: "make", ignored: "out", files, judge: "out/app", work: "cc -g" });
}

#[test]
#[ignore = "needs cmake, ninja and gcc"]
fn ninja() {
    let lists = r"printf 'cmake_minimum_required(VERSION 3.20)\nproject(app C)\nadd_executable(app main.c)\n' > CMakeLists.txt";
    let files = &format!("{C_SOURCES}; {lists}");
    follow(Project {
        heading: "ninja",
        ignored: "build",
        files,
        judge: "build/app",
        work: "Building C",
    });
}
