//! Every kind of writer through a mount, every kind of name, and who then reads what.

use super::{join, restored, scoped};
use crate::host::shared::{ALICE, BOB, Host};
use crate::servers::HttpCache;
use crate::support::{Blob, Client, Mount, Outcome, Sandbox};

#[derive(Clone, Copy, Debug, PartialEq)]
enum Who {
    Owner,
    Holder,
    Trusted,
    Plain,
    Container,
    Bystander,
}

struct Shared {
    plain: Mount,
    trusting: Mount,
    token: String,
    remote: HttpCache,
    host: Host,
}

impl Shared {
    fn begin() -> Self {
        let (host, remote) = (Host::begin(), HttpCache::start());
        host.configure("remote", &remote.url());
        let [plain, trusting] = [&[][..], &["--trust-users"]].map(|more| {
            host.mount(&[&["--allow-other", "--listen", "127.0.0.1:0"], more].concat())
        });
        Self {
            plain,
            trusting,
            token: host.token(&["--scope", "app", "--ttl", "1h"]),
            remote,
            host,
        }
    }

    /// In a new directory, and in the scope `app`.
    fn run(&self, who: Who, script: &str) -> Outcome {
        let mount = if who == Who::Trusted { &self.trusting } else { &self.plain };
        let token = if who == Who::Holder { &self.token } else { "" };
        let script = format!(
            "export DIGESTFS_STORE={:?} DIGESTFS_SCOPE=app DIGESTFS_TOKEN={token}; cd $(mktemp -d -p .); {script}",
            mount.root
        );
        match who {
            Who::Owner => self.host.shell(&script),
            Who::Container => {
                // It has the mount, and not the store.
                let script = format!("mount -t tmpfs tmpfs {:?}; {script}", self.host.store);
                self.host
                    .spawn(self.host.program("unshare").args([
                        "-pfm",
                        "--mount-proc",
                        "sh",
                        "-ec",
                        &script,
                    ]))
                    .wait()
            }
            Who::Bystander => self.host.shell_as(BOB, &script),
            _ => self.host.shell_as(ALICE, &script),
        }
    }

    fn tool(&self, who: Who) -> Client {
        let variables = self.run(who, "digestfs env turbo --json").ok().json();
        let [url, token] =
            ["TURBO_API", "TURBO_TOKEN"].map(|name| variables[name].as_str().unwrap());
        Client::of(&format!("listening at {url}"), token)
    }
}

#[test]
#[ignore = "needs root"]
fn who_reads_what_each_kind_of_writer_has_written() {
    // Whether others on this host, and other hosts, read its save, its ref and its tool's key.
    let table = [
        (Who::Owner, [true, true, true], [true, true, true]),
        (Who::Trusted, [true, true, true], [true, true, true]),
        (Who::Holder, [true, true, true], [true, false, true]),
        (Who::Plain, [false, true, false], [false, false, false]),
        (Who::Container, [false, true, false], [false, false, false]),
    ];
    let shared = Shared::begin();
    let far = scoped(&join(&shared.host, &shared.remote.url()), "app");
    let far_server = far.serve(&[]);
    for (who, here, there) in table {
        let (name, path) = (format!("{who:?}"), format!("/keys/tool/{who:?}"));
        let written = shared
            .run(
                who,
                &format!(
                    "printf {name} >out; digestfs save {name} out; digestfs put --ref {name} out"
                ),
            )
            .ok();
        assert_eq!(
            [
                written.stderr.contains("only this user"),
                written.stderr.contains("stays on this host")
            ],
            [!here[0], !there[1]],
            "{who:?}"
        );
        shared.tool(who).put(&path, &name).is(if here[2] { 200 } else { 403 });
        shared.host.run(&["push", "--all"]).ok();

        let restore = format!("digestfs restore {name} out");
        shared.run(who, &restore).ok();
        for reader in [Who::Owner, Who::Bystander] {
            let found = [
                shared.run(reader, &restore).code == 0,
                shared.run(reader, &format!("digestfs get refs/{name}")).code == 0,
                shared.tool(reader).get(&path).is_some(),
            ];
            assert_eq!(found, here, "{reader:?} after {who:?}");
            shared.run(reader, &format!("{restore} --scope other")).exits(1);
        }
        let tool = far_server.with_token(&far.token(&[]));
        let found = [
            restored(&far, &name) == name,
            far.run(&["ref", "get", &name]).code == 0,
            tool.get(&path).is_some(),
        ];
        assert_eq!(found, there, "another host after {who:?}");
    }
}

#[test]
#[ignore = "needs root"]
fn a_token_through_a_mount_allows_its_scope_and_gives_only_lesser_tokens() {
    let shared = Shared::begin();
    for command in ["save key out", "key rm --all", "token", "env turbo"] {
        for scope in ["/", "other"] {
            shared
                .run(Who::Holder, &format!("touch out; digestfs {command} --scope {scope}"))
                .exits(2)
                .says("\"app\"")
                .says(&format!("\"{scope}\""));
        }
    }
    shared
        .run(Who::Holder, "touch out; DIGESTFS_TOKEN=${DIGESTFS_TOKEN}x digestfs save key out")
        .exits(2)
        .says("DIGESTFS_TOKEN");
    shared.run(Who::Holder, "digestfs token --renew").exits(2);
    for who in [Who::Plain, Who::Container] {
        shared.run(who, "digestfs key rm --all").exits(2);
        shared
            .run(
                who,
                "touch out; DIGESTFS_TOKEN=$(digestfs token --scope app) digestfs save key out",
            )
            .exits(2)
            .says("does not allow");
    }
    let lesser = "export DIGESTFS_TOKEN=$(digestfs env turbo | sed -n \"s/.*TURBO_TOKEN='\\(.*\\)'/\\1/p\"); touch out; digestfs save key out";
    shared.run(Who::Holder, lesser).exits(2).says("does not allow");
    // The same uid saves this without a token.
    shared.run(Who::Plain, "touch out; digestfs save key out; digestfs restore key out").ok();
    shared.run(Who::Holder, "digestfs restore key out").exits(1);
    assert_eq!(shared.host.run(&["key", "ls"]).ok().stdout, "");
}

#[test]
#[ignore = "needs root"]
fn a_users_name_gives_way_to_the_owners_and_to_the_remotes() {
    let shared = Shared::begin();
    let set = |who, flag: &str| shared.run(who, &format!("printf {who:?} | digestfs put {flag} -"));
    let read =
        |path: &str| shared.run(Who::Bystander, &format!("cat $DIGESTFS_STORE/{path}")).ok().stdout;
    for (flag, path) in [("--pin gcc", "pins/gcc"), ("--ref gcc", "refs/gcc")] {
        set(Who::Plain, flag).ok();
        set(Who::Owner, flag).ok();
        [Who::Plain, Who::Container].into_iter().for_each(|who| drop(set(who, flag).exits(2)));
        assert_eq!(read(path), "Owner");
    }
    let far = join(&shared.host, &shared.remote.url());
    far.shell("printf far | digestfs put --ref taken -").ok();
    set(Who::Plain, "--ref taken").exits(2).says("another host");
    set(Who::Plain, "--ref release").ok();
    far.shell("printf far | digestfs put --ref release -").ok();
    crate::support::eventually("the remote's value is taken", || read("refs/release") == "far");
    set(Who::Plain, "--ref release").exits(2);
}

#[test]
#[ignore = "needs root"]
fn other_users_get_no_digest_that_they_did_not_bring() {
    let shared = Shared::begin();
    let known = Blob::of("known");
    let script = "mkdir out; echo secret >out/.npmrc; printf known >out/known; digestfs save key out
        digestfs put --pin pin --ref ref out; digestfs put --expect $(printf known | sha256sum | cut -c-64) out/.npmrc || true";
    shared.run(Who::Plain, script).ok();
    let mount = shared.plain.root.display();
    let holder = shared.host.start_as(
        ALICE,
        &format!("digestfs --store {mount} hold pins/pin -- sh -c 'echo held; sleep 100'"),
    );
    crate::support::eventually("it is held", || holder.stdout_so_far().contains("held"));
    let look = format!(
        "ls -lR {mount}/; digestfs push --all || true
        for command in ls events status pins 'key ls' 'ref ls' 'why {}'; do digestfs $command; digestfs --json $command; done",
        known.hex
    );
    let digests = |who| {
        let seen = shared.run(who, &look).ok();
        let text = seen.stdout + &seen.stderr;
        text.split(|c: char| !c.is_ascii_hexdigit())
            .filter(|word| word.len() == 64 && *word != known.hex)
            .count()
    };
    assert_eq!([Who::Bystander, Who::Container].map(digests), [0, 0]);
    assert!([Who::Plain, Who::Trusted].map(digests).iter().all(|&count| count > 0));
}

#[test]
#[ignore = "needs root"]
fn under_a_plain_sudo_a_save_needs_a_scope() {
    let host = Host::begin();
    host.shell_as(ALICE, "git init -q work; echo out >work/.gitignore; touch work/out").ok();
    let save =
        |sandbox: &Sandbox| sandbox.shell(&format!("cd home/{ALICE}/work; digestfs save key out"));
    save(&host).exits(2).says("--scope");
    save(&scoped(&host, "app")).ok();
    save(&host.with_variable("DIGESTFS_TOKEN", host.token(&["--scope", "app"]))).ok();
    save(&host.with_variable("GITLAB_CI", "true")).ok();
}

#[test]
#[ignore = "needs root"]
fn a_private_save_stays_here_though_its_user_has_read_it_as_a_tree() {
    let shared = Shared::begin();
    let script = "mkdir -p out/sub; echo secret >out/sub/file; cat $DIGESTFS_STORE/$(digestfs save key out | cut -c-70)/out/sub/file";
    assert_eq!(shared.run(Who::Plain, script).ok().stdout, "secret\n");
    shared.host.run(&["push", "--all"]).ok();
    assert_eq!(shared.remote.paths(), [""; 0]);
}

#[test]
#[ignore = "needs root"]
fn a_user_does_not_cancel_a_removal_that_waits_for_upload() {
    let shared = Shared::begin();
    shared.run(Who::Owner, "echo bad | digestfs put --ref name -; digestfs push").ok();
    let gate = shared.remote.hold("PUT", "/ac/");
    shared.run(Who::Owner, "digestfs ref rm name").ok();
    shared.run(Who::Plain, "echo own | digestfs put --ref name -").exits(2).says("removed");
    gate.open();
    shared.host.run(&["push"]).ok();
    join(&shared.host, &shared.remote.url()).run(&["ref", "get", "name"]).exits(1);
}
