//! The real tools, set up only as `env` says. Each build has a new home, so only the cache can spare it work.

use std::io::Write;
use std::path::PathBuf;
use std::time::Duration;
use std::{env, fs};

use crate::servers::{Fault, HttpCache};
use crate::support::{Blob, KIB, Sandbox, eventually};

struct Tool<'a> {
    /// As `status` calls its space.
    name: &'static str,
    files: &'static [(&'static str, &'static str)],
    /// Builds in a copy of `files`, and prints the product's answer last. Real work leaves a file at `$WORKED`.
    script: &'a str,
}

fn installed() -> PathBuf {
    env::var_os("DIGESTFS_TOOLS").map_or("/opt/digestfs-tools".into(), PathBuf::from)
}

impl Tool<'_> {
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

const MOON_PROJECT: &[(&str, &str)] = &[
    (".moon/workspace.yml", "projects: [app]\ntelemetry: false\nversionConstraint: '>=2'\n"),
    (
        "app/moon.yml",
        "tasks:\n  build:\n    script: touch ../../worked; mkdir -p dist; expr 41 + 1 > dist/a\n    \
         inputs: [moon.yml]\n    outputs: [dist]\n",
    ),
    (".gitignore", "dist\n.moon/cache\n"),
];

#[test]
#[ignore = "needs moon"]
fn moon() {
    for api in ["http", "grpc"] {
        let script = format!(
            r#"eval "$(digestfs env moon | sed -E "s,'(http|grpc)([:']),'{api}\2,")"
            export MOON_TELEMETRY=false PROTO_OFFLINE=1 PROTO_TELEMETRY=false
            git init -q -b master; git add .; git -c user.name=a -c user.email=a@example.invalid commit -qm a
            moon run app:build
            cat app/dist/a"#
        );
        let tool = Tool { name: "bazel", files: MOON_PROJECT, script: &script };
        tool.misses_hits_travels_and_outlasts_trouble();
        tool.keeps_a_pull_request_to_itself();
    }
}

const BAZEL: &str = r#"JAVA_HOME=$TOOLS/lib/jvm bazel --batch --host_jvm_args=-XX:TieredStopAtLevel=1 \
    --output_base="$HOME/base" build --noenable_bzlmod --repository_disable_download --repository_cache= \
    --host_platform=//:p --platforms=//:p //:g"#;

fn bazel_over(scheme: &str, flags: &str) {
    let files = &[
        ("WORKSPACE", ""),
        (
            "BUILD",
            "platform(name = 'p')\ngenrule(name = 'g', outs = ['a'], cmd = 'seq 9999 > $@; expr 6 \"*\" 7 >> $@')\n",
        ),
    ];
    let script = format!(
        r#"digestfs env bazel | sed -E 's,=(http|grpc):,={scheme}:,' >> ~/.bazelrc; chmod 600 ~/.bazelrc
        {BAZEL} {flags} 2>log || {{ cat log; exit 1; }}
        grep '1 remote cache hit' log || touch "$WORKED"
        tail -1 bazel-bin/a"#
    );
    let tool = Tool { name: "bazel", files, script: &script };
    tool.misses_hits_travels_and_outlasts_trouble();
    tool.keeps_a_pull_request_to_itself();
}

#[test]
#[ignore = "needs Bazel"]
fn bazel_over_http() {
    bazel_over("http", "");
}

#[test]
#[ignore = "needs Bazel"]
fn bazel_over_grpc_with_zstd() {
    bazel_over("grpc", "--remote_cache_compression");
}

#[test]
#[ignore = "needs Bazel"]
fn bazel_loses_no_output_while_a_writer_turns_the_cache_over_ten_times() {
    let test = Sandbox::begin_with_deadline(Duration::from_secs(600));
    test.configure("max-size", "8M");
    let server = test.serve(&[]);
    // Bazel fetches the parts only when `g` runs, and that waits for `gate`.
    let rules = r#"platform(name = "p")
[genrule(name = "p%d" % n, outs = [str(n)], cmd = "seq %d 50000 > $@" % n) for n in range(4)]
genrule(name = "gate", outs = ["answer"], cmd = "cat FIFO > $@", tags = ["no-cache", "local"])
genrule(name = "g", srcs = ["0", "1", "2", "3", "answer"], outs = ["a"], cmd = "cat $(SRCS) > $@")"#;
    test.write("project/BUILD", rules.replace("FIFO", test.path("fifo").to_str().unwrap()));
    test.shell("touch project/WORKSPACE; mkfifo fifo").ok();
    let host = test.with_variable("TOOLS", installed().display());
    let build = |run: u64, meanwhile: &dyn Fn()| {
        let script = format!(
            "export HOME=$PWD/home{run} PATH=$TOOLS/bin:/usr/bin:/bin:$PATH; mkdir $HOME; digestfs env bazel > ~/.bazelrc
            cd project; {BAZEL} --jobs=8; tail -1 bazel-bin/a"
        );
        let mut bazel = host.spawn(host.program("sh").args(["-ec", &script]));
        let mut gate = fs::File::options().write(true).open(test.path("fifo")).unwrap();
        meanwhile();
        writeln!(gate, "{run}").unwrap();
        drop(gate);
        assert_eq!(bazel.wait().ok().stdout, format!("{run}\n"));
    };
    build(1, &|| ());
    // Its holds end with the server.
    drop(server);
    let server = test.serve(&[]);
    build(2, &|| {
        eventually("the parts are hits", || {
            test.status()["spaces"]["bazel"]["hits"].as_u64() >= Some(4)
        });
        for blob in (0..160).map(|seed| Blob::seeded(seed, 512 * KIB)) {
            server.put(&format!("/cas/{}", blob.hex), &blob.bytes).is(200);
        }
    });
}

#[test]
#[ignore = "needs Pants"]
fn pants() {
    let files = &[
        (
            "pants.toml",
            "[GLOBAL]\npants_version = '2.17.1'\nbackend_packages = ['pants.backend.shell']\npantsd = false\n\
             remote_cache_rpc_timeout_millis = 30000\n\
             [anonymous-telemetry]\nenabled = false\n",
        ),
        // Pants starts the command while it asks the cache, so only the output tells which of them has won.
        (
            "BUILD",
            "shell_command(name='g', command='sleep 4; date +%s > a; expr 41 + 1 >> a', tools=['date', 'expr', 'sleep'], output_files=['a'])\n",
        ),
    ];
    let script = r#"eval "$(digestfs env pants)"; began=$(date +%s)
        NO_SCIE_WARNING=1 "$TOOLS/pants/bin/pants" export-codegen //:g
        test "$(head -1 dist/codegen/a)" -le "$began" || touch "$WORKED"
        tail -1 dist/codegen/a"#;
    let tool = Tool { name: "bazel", files, script };
    tool.misses_hits_travels_and_outlasts_trouble();
    tool.keeps_a_pull_request_to_itself();
}

#[test]
#[ignore = "needs BuildStream"]
fn buildstream_and_its_casd() {
    let files = &[
        ("project.conf", "name: example\nmin-version: 2.0\n"),
        ("files.bst", "kind: import\nsources:\n- kind: local\n  path: files\n"),
        ("files/a", "imported\n"),
        ("action.py", include_str!("through_casd.py")),
    ];
    let script = r#"mkdir ~/.config; digestfs env buildstream > ~/.config/buildstream.conf
        "$TOOLS/buildstream/bin/bst" --no-interactive build files.bst
        digestfs has "$(sha256sum files/a)"
        "$TOOLS/buildstream/bin/python" action.py"#;
    Tool { name: "bazel", files, script }.keeps_a_pull_request_to_itself();
}
