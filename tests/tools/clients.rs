//! The real tools, set up only as `env` says. Each build has a new home, so only the cache can spare it work.

use std::path::PathBuf;
use std::time::Duration;
use std::{env, fs};

use crate::servers::{Fault, HttpCache};
use crate::support::Sandbox;

struct Tool {
    /// As `status` calls its space.
    name: &'static str,
    files: &'static [(&'static str, &'static str)],
    /// Builds in a copy of `files`, and prints the product's answer last. Real work leaves a file at `$WORKED`.
    script: &'static str,
}

fn installed() -> PathBuf {
    env::var_os("DIGESTFS_TOOLS").map_or("/opt/digestfs-tools".into(), PathBuf::from)
}

impl Tool {
    /// Checks the product, and says whether the tool had to make it.
    #[track_caller]
    fn works_on(&self, host: &Sandbox) -> bool {
        for leftover in ["project", "home", "worked"] {
            host.shell(&format!("rm -rf {leftover}")).ok();
        }
        fs::create_dir(host.path("home")).unwrap();
        self.files
            .iter()
            .for_each(|(name, text)| drop(host.write(format!("project/{name}"), text)));
        let start = r#"export HOME=$PWD/home WORKED=$PWD/worked PATH=$TOOLS/clients/bin:$TOOLS/bin:$PATH; cd project"#;
        let host = host.with_variable("TOOLS", installed().display());
        let built = host.shell(&format!("{start}\n{}", self.script)).ok();
        eprintln!("{}{}", built.stdout, built.stderr);
        assert_eq!(built.stdout.lines().last(), Some("42"));
        host.path("worked").exists()
    }

    fn misses_hits_travels_and_outlasts_trouble(&self) {
        let (sandbox, remote) =
            (Sandbox::begin_with_deadline(Duration::from_secs(600)), HttpCache::start());
        let [first, second, cut_off, full] = ["first", "second", "cut-off", "full"].map(|name| {
            let host = sandbox.with_store(name);
            host.configure("remote", &remote.url());
            host
        });
        let count =
            |host: &Sandbox, what: &str| host.status()["spaces"][self.name][what].as_u64().unwrap();
        let _server = first.serve(&[]);
        assert!(self.works_on(&first));
        assert!(count(&first, "misses") > 0 && count(&first, "writes") > 0);
        assert!(!self.works_on(&first), "no hit from a clean state");
        assert!(count(&first, "hits") > 0);
        first.run(&["push"]).ok();

        let _server = second.serve(&[]);
        assert!(!self.works_on(&second), "no hit through the remote");

        let request = |host: &Sandbox| host.with_variable("DIGESTFS_SCOPE", "app/pr-7");
        assert!(
            !self.works_on(&request(&second)),
            "a pull request gets no hit from the default branch"
        );

        remote.fail("", "", Fault::Hangup);
        let _server = cut_off.serve(&[]);
        assert!(self.works_on(&cut_off));

        let objects = first.shell("find first/cas -type f -printf '%f\n'").ok().stdout;
        objects.lines().for_each(|hex| first.damage(hex));
        assert!(self.works_on(&first));
        assert_ne!(first.status()["quarantined"], 0);

        full.configure("remote", "none");
        full.configure("max-size", "1M");
        full.run_with_input(&["put", "--pin", "all", "-"], vec![1; 900 << 10]).ok();
        full.configure("max-size", "900K");
        let _server = full.serve(&[]);
        assert!(self.works_on(&full));
        assert_eq!(full.status()["objects"], 1);
    }

    fn keeps_a_pull_request_to_itself(&self) {
        let (sandbox, remote) =
            (Sandbox::begin_with_deadline(Duration::from_secs(600)), HttpCache::start());
        let [first, second] = ["first", "second"].map(|name| sandbox.with_store(name));
        let _servers = [&first, &second]
            .map(|host| (host.configure("remote", &remote.url()), host.serve(&[])));
        let request = |host: &Sandbox| {
            host.with_variable("GITLAB_CI", "true").with_variable("CI_MERGE_REQUEST_IID", 7)
        };
        assert!(self.works_on(&request(&first)));
        first.run(&["push"]).ok();
        assert!(!self.works_on(&request(&second)), "no hit on its second run");
        assert!(self.works_on(&second), "the default branch has taken a pull request's entry");
    }
}

const C_PROJECT: &[(&str, &str)] = &[
    ("a.c", "#include <stdio.h>\nint main(void) { printf(\"%d\\n\", 6 * 7); }\n"),
    // The compiler proper runs the assembler, and the preprocessor does not.
    (
        "bin/as",
        "#!/bin/sh\ncase $* in *--version*|*/dev/null*) ;; *) touch \"$HOME/../worked\";; esac\nexec /usr/bin/as \"$@\"\n",
    ),
];

#[test]
#[ignore = "needs ccache and gcc"]
fn ccache() {
    let script = r#"eval "$(digestfs env ccache)"
        chmod +x bin/as; PATH=$PWD/bin:$PATH ccache /usr/bin/gcc -c a.c
        gcc a.o; ./a.out"#;
    let tool = Tool { name: "ccache", files: C_PROJECT, script };
    tool.misses_hits_travels_and_outlasts_trouble();
    tool.keeps_a_pull_request_to_itself();
}

#[test]
#[ignore = "needs sccache and gcc"]
fn sccache() {
    let script = r#"eval "$(digestfs env sccache)"
        export SCCACHE_SERVER_UDS=$HOME/socket SCCACHE_IDLE_TIMEOUT=30 PATH=$TOOLS/sccache/bin:$PATH
        trap 'sccache --stop-server >&2' EXIT
        http_proxy=http://127.0.0.1:1 sccache /usr/bin/gcc -c a.c
        sccache --show-stats | grep -E '^Cache hits +1$' || touch "$WORKED"
        gcc a.o; ./a.out"#;
    Tool { name: "sccache", files: C_PROJECT, script }.misses_hits_travels_and_outlasts_trouble();
}

#[test]
#[ignore = "needs Go"]
fn go() {
    let files = &[
        ("go.mod", "module example\ngo 1.24\n"),
        ("lib/a.go", "package lib\n"),
        ("a.go", "package main\nfunc main() { println(6 * 7) }\n"),
    ];
    let script = r#"eval "$(digestfs env go)"
        export GOTOOLCHAIN=local GOPROXY=off GOFLAGS=-buildvcs=false CGO_ENABLED=0
        go telemetry off
        go build -x -o a . 2>log || { cat log; exit 1; }
        go build -o lib.a ./lib; rm lib.a; go build -o lib.a ./lib; test $(stat -c %h lib.a) = 1
        test -s "$(go list -export -f '{{.Export}}' ./lib)"
        go list -compiled ./lib
        if grep -q '/compile ' log; then touch "$WORKED"; fi
        ./a 2>&1"#;
    let tool = Tool { name: "go", files, script };
    tool.misses_hits_travels_and_outlasts_trouble();
    tool.keeps_a_pull_request_to_itself();
}

const JAVA_PROJECT: &[(&str, &str)] = &[
    ("settings.gradle", "rootProject.name = 'example'\n"),
    ("build.gradle", "plugins { id 'java' }\n"),
    (
        "src/main/java/A.java",
        "class A { public static void main(String[] a) { System.out.println(6 * 7); } }\n",
    ),
];

#[test]
#[ignore = "needs Gradle"]
fn gradle() {
    let script = r#"export GRADLE_USER_HOME=$HOME/.gradle JAVA_HOME=$TOOLS/clients/lib/jvm
        digestfs env gradle | install -Dm600 /dev/stdin ~/.gradle/init.d/digestfs.gradle
        export JAVA_TOOL_OPTIONS=-XX:TieredStopAtLevel=1
        gradle --no-daemon --console=plain compileJava | tee log
        grep -q 'compileJava FROM-CACHE' log || touch "$WORKED"
        java -cp build/classes/java/main A"#;
    Tool { name: "gradle", files: JAVA_PROJECT, script }.misses_hits_travels_and_outlasts_trouble();
}

#[test]
#[ignore = "needs Gradle"]
fn gradle_caches_with_its_configuration_cache_and_not_when_told_not_to() {
    let sandbox = Sandbox::begin_with_deadline(Duration::from_secs(600));
    let _server = sandbox.serve(&[]);
    let script = r#"export GRADLE_USER_HOME=$HOME/.gradle JAVA_HOME=$TOOLS/clients/lib/jvm
        digestfs env gradle | install -Dm600 /dev/stdin ~/.gradle/init.d/digestfs.gradle
        export JAVA_TOOL_OPTIONS=-XX:TieredStopAtLevel=1
        build() { rm -rf build; gradle --no-daemon --console=plain compileJava "$@" > log; cat log; }
        build --no-build-cache; test -z "$(digestfs key ls --space gradle --json | grep key)"
        build --configuration-cache
        build --configuration-cache; grep -q 'Reusing configuration' log; grep -q FROM-CACHE log
        build --no-build-cache; grep -q FROM-CACHE log || touch "$WORKED"
        java -cp build/classes/java/main A"#;
    assert!(Tool { name: "gradle", files: JAVA_PROJECT, script }.works_on(&sandbox));
}

const NODE_PROJECT: &[(&str, &str)] = &[
    ("package.json", r#"{"name": "root", "packageManager": "npm@10.0.0", "workspaces": ["app"]}"#),
    (
        "package-lock.json",
        r#"{"name": "root", "lockfileVersion": 3, "packages": {"": {"name": "root", "workspaces": ["app"]}, "app": {}}}"#,
    ),
    (
        "app/package.json",
        r#"{"name": "app", "scripts": {"build": "touch ../../worked; mkdir -p dist; expr 6 '*' 7 > dist/a"}}"#,
    ),
    ("turbo.json", r#"{"tasks": {"build": {"outputs": ["dist/**"]}}}"#),
    (
        "nx.json",
        r#"{"targetDefaults": {"build": {"cache": true, "outputs": ["{projectRoot}/dist"]}}}"#,
    ),
    (".gitignore", "dist\n.nx\n.turbo\nnode_modules\n"),
];

#[test]
#[ignore = "needs Turborepo"]
fn turbo() {
    let script = r#"eval "$(digestfs env turbo)"
        export TURBO_TELEMETRY_DISABLED=1 TURBO_NO_UPDATE_NOTIFIER=1 NPM_CONFIG_UPDATE_NOTIFIER=false
        echo update-notifier=false > ~/.npmrc
        turbo run build --no-daemon --remote-only
        turbo run build --no-daemon --no-cache --dry-run
        cat app/dist/a"#;
    Tool { name: "turbo", files: NODE_PROJECT, script }.misses_hits_travels_and_outlasts_trouble();
}

#[test]
#[ignore = "needs Nx"]
fn nx() {
    let script = r#"eval "$(digestfs env nx)"
        export NX_DAEMON=false NX_NO_CLOUD=true NX_TUI=false NX_ISOLATE_PLUGINS=false
        echo update-notifier=false > ~/.npmrc
        mkdir node_modules; ln -s "$TOOLS/lib/node_modules/nx" node_modules/nx
        http_proxy=http://127.0.0.1:1 nx run app:build
        cat app/dist/a"#;
    Tool { name: "nx", files: NODE_PROJECT, script }.misses_hits_travels_and_outlasts_trouble();
}

#[test]
#[ignore = "needs moon"]
fn moon() {
    let files = &[
        (".moon/workspace.yml", "projects: [app]\ntelemetry: false\nversionConstraint: '>=2'\n"),
        (
            "app/moon.yml",
            "tasks:\n  build:\n    script: touch ../../worked; mkdir -p dist; expr 41 + 1 > dist/a\n    \
             inputs: [moon.yml]\n    outputs: [dist]\n",
        ),
        (".gitignore", "dist\n.moon/cache\n"),
    ];
    let script = r#"eval "$(digestfs env moon)"
        export MOON_TELEMETRY=false PROTO_OFFLINE=1 PROTO_TELEMETRY=false
        git init -q -b master; git add .; git -c user.name=a -c user.email=a@example.invalid commit -qm a
        moon run app:build
        cat app/dist/a"#;
    let tool = Tool { name: "bazel", files, script };
    tool.misses_hits_travels_and_outlasts_trouble();
    tool.keeps_a_pull_request_to_itself();
}

#[test]
#[ignore = "needs Bazel"]
fn bazel() {
    let files = &[
        ("WORKSPACE", ""),
        (
            "BUILD",
            "platform(name = 'p')\ngenrule(name = 'g', outs = ['a'], cmd = 'expr 6 \"*\" 7 > $@')\n",
        ),
    ];
    let script = r#"digestfs env bazel >> ~/.bazelrc; chmod 600 ~/.bazelrc
        JAVA_HOME=$TOOLS/lib/jvm bazel --batch --host_jvm_args=-XX:TieredStopAtLevel=1 --output_base="$HOME/base" \
            build --noenable_bzlmod --repository_disable_download --repository_cache= \
            --host_platform=//:p --platforms=//:p //:g 2>log || { cat log; exit 1; }
        grep '1 remote cache hit' log || touch "$WORKED"
        cat bazel-bin/a"#;
    let tool = Tool { name: "bazel", files, script };
    tool.misses_hits_travels_and_outlasts_trouble();
    tool.keeps_a_pull_request_to_itself();
}
