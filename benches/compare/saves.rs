//! `save` and `restore` of a real `node_modules`, beside a tarball that curl carries.

use std::fs;
use std::time::Duration;

use crate::far::{Far, install_tree};
use crate::servers::{HttpCache, Minio, Nginx};
use crate::support::Sandbox;
use crate::timing::{can_run, report, report_count, report_memory, report_share, rounds, timed};
use crate::work::quiesce;

const ROUNDS: usize = 7;
/// With some hundred files, it is one of the larger ones.
const CHANGED_PACKAGE: &str = "node_modules/ajv";

pub fn run(sandbox: &Sandbox) {
    if !can_run("Saves", &["minio", "nginx", "npm", "curl", "zstd", "time", "git"]) {
        return;
    }
    install_tree(sandbox);
    in_a_checkout(sandbox);
    ten_times_the_paths(sandbox);
    silent_remote(sandbox);
    let nginx = Nginx::start();
    let far = Far::nginx(sandbox, &nginx);
    far.saves();
    far.ten_times_the_files();
    drop((far, nginx));
    let minio = Minio::start();
    Far::minio(sandbox, &minio).saves();
}

/// Times a command of digestfs.
fn time(host: &Sandbox, arguments: &[&str]) -> Duration {
    quiesce();
    timed(|| host.run(arguments).ok())
}

/// With no remote, in a checkout that ignores `node_modules`.
fn in_a_checkout(sandbox: &Sandbox) {
    let host = sandbox.with_store("local");
    let job = |script: &str| {
        quiesce();
        timed(|| host.shell(&format!("cd checkout; {script}")).ok())
    };
    let change =
        |mark: usize| format!("find {CHANGED_PACKAGE} -type f -exec sed -i '$a // {mark}' {{}} +");
    host.shell("git init -q checkout; echo node_modules > checkout/.gitignore; cp -a tree/node_modules checkout").ok();
    job(&format!(
        "tar --zstd -cf ../modules.tar.zst node_modules; digestfs save a node_modules; {}",
        change(0)
    ));
    job("digestfs save b node_modules");
    // Nothing is deleted, since ext4 is slow to use an inode again soon after.
    let into_nothing = |script: &str| {
        job(&format!("mv node_modules {:?}", host.fresh_path("old")));
        job(script)
    };
    let mut unpack = || into_nothing("exec tar --zstd -xf ../modules.tar.zst");
    let mut fresh = || into_nothing("exec digestfs restore a node_modules");
    let mut kept = || {
        into_nothing("digestfs restore a node_modules");
        job("exec digestfs restore b node_modules")
    };
    let [unpack, fresh, kept] = rounds(2 * ROUNDS + 1, [&mut unpack, &mut fresh, &mut kept]);
    report("restore into nothing, warm store", &fresh, "unpacking a tarball", &unpack, Some(0.75));
    report(
        "restore into a kept workspace, one package differs",
        &kept,
        "the same",
        &unpack,
        Some(0.25),
    );

    let mut marks = 1..;
    let mut save = || {
        job(&format!("digestfs restore a node_modules; {}", change(marks.next().unwrap())));
        job("exec digestfs save c node_modules")
    };
    let mut pack = || job("exec tar --zstd -cf ../packed.tar.zst node_modules");
    let [save, pack] = rounds(2 * ROUNDS + 1, [&mut save, &mut pack]);
    report(
        "save after one package has changed, no remote",
        &save,
        "packing a tarball",
        &pack,
        Some(0.25),
    );
}

fn silent_remote(sandbox: &Sandbox) {
    let server = HttpCache::start();
    let (host, _silence) = (
        sandbox.with_store("unheard").with_variable("DIGESTFS_REMOTE", server.url()),
        server.hold("", ""),
    );
    let took =
        timed(|| host.shell("digestfs cached key made --key-env NONE -- sh -c 'date > made'").ok());
    report_count(
        "Seconds that a silent remote costs `cached`",
        took.as_secs_f64().ceil() as usize,
        Some(15),
    );
}

fn ten_times_the_paths(sandbox: &Sandbox) {
    let make = "for count in 200 2000; do git init -q paths$count; (cd paths$count; echo dist > .gitignore
        for n in $(seq $count); do mkdir -p $n/dist; echo $n > $n/dist/file; done; echo */dist > .git/paths); done";
    sandbox.shell(make).ok();
    for (verb, before) in [("save", ":"), ("restore", "rm -r */dist")] {
        let job = |count: usize| {
            move || {
                let host = sandbox.with_store(format!("paths-store{count}"));
                host.shell(&format!(
                    "cd paths{count}; {before}; rm -rf $DIGESTFS_STORE/run/indexes"
                ))
                .ok();
                quiesce();
                timed(|| {
                    host.shell(&format!("cd paths{count}; digestfs {verb} key $(cat .git/paths)"))
                        .ok()
                })
            }
        };
        let [many, few] = rounds(ROUNDS, [&mut job(2000), &mut job(200)]);
        report(&format!("{verb} of 2,000 paths"), &many, "200 paths", &few, Some(12.0));
    }
}

impl Far {
    /// S3 takes no body of unknown length, so the tarball goes by way of a file there.
    pub fn send_tarball(&self) -> Duration {
        let place = format!("{}/tree.tar.zst", self.roots[2]);
        let script = match self.name {
            "MinIO" => format!("tar --zstd -cf $OUT/tar tree; curl -fsS -T $OUT/tar {place}"),
            _ => format!("tar --zstd -c tree | curl -fsS -H Expect: -T - {place}"),
        };
        self.time_into(&script).0
    }

    fn restore(&self, host: &Sandbox, key: &str) -> Duration {
        time(host, &["restore", key, host.fresh_path("out").to_str().unwrap()])
    }

    fn saves(&self) {
        let (Self { name, sandbox, proxy, roots: [.., curl] }, mut round, mut requests) =
            (self, 0.., 0);
        let mut first = || {
            let host = self.host(&format!("saves{}", round.next().unwrap()));
            proxy.take_requests();
            let took = time(&host, &["save", "npm/main/1", "tree"]);
            requests = proxy.take_requests();
            took
        };
        let [first, tarball] = rounds(ROUNDS, [&mut first, &mut || self.send_tarball()]);
        report(&format!("First save, {name}"), &first, "tar and curl", &tarball, Some(0.9));
        report_count(&format!("Requests of that save, {name}"), requests, Some(200));

        let mut cold = || self.restore(&self.host("saves0"), "npm/main/1");
        let mut tarball =
            || self.time_into(&format!("curl -fsS {curl}/tree.tar.zst | tar --zstd -xC $OUT")).0;
        let [cold, tarball] = rounds(ROUNDS, [&mut cold, &mut tarball]);
        report(&format!("restore, cold store, {name}"), &cold, "curl and tar", &tarball, Some(0.9));

        let mut bytes = 0;
        let mut changed = || {
            let (host, key) = (self.host("saves0"), format!("npm/main/{}", round.next().unwrap()));
            let job = format!("job-{name}-{}", key.replace('/', "-"));
            let change =
                format!("find {job}/{CHANGED_PACKAGE} -type f -exec sed -i '$a // {key}' {{}} +");
            host.shell(&format!("digestfs restore npm/main/1 {job}; {change}")).ok();
            proxy.take_bytes_sent();
            let took = time(&host, &["save", &key, &job]);
            bytes = proxy.take_bytes_sent();
            took
        };
        let [changed, tarball] = rounds(ROUNDS, [&mut changed, &mut || self.send_tarball()]);
        let work = format!("save after one package has changed, {name}");
        report(&work, &changed, "tar and curl", &tarball, Some(1.0));
        let whole = fs::metadata(sandbox.path("tree.tar.zst")).unwrap().len();
        report_share(
            &format!("Bytes of that save, {name}"),
            bytes as u64,
            "the tarball",
            whole,
            0.1,
        );
    }

    /// Each copy's files differ from the others', so that no pack is shared.
    fn ten_times_the_files(&self) {
        let copies = "mkdir ten; for n in 0 1 2 3 4 5 6 7 8 9; do
            cp -a tree ten/$n; find ten/$n -type f -exec sed -i \"1i // $n\" {} +; done";
        self.sandbox.shell(copies).ok();
        let save = |path: &'static str| {
            let mut round = 0..;
            move || {
                time(
                    &self.host(&format!("{path}{}", round.next().unwrap())),
                    &["save", "key", path],
                )
            }
        };
        let [ten, one] = rounds(3, [&mut save("ten"), &mut save("tree")]);
        report("First save of ten times the files", &ten, "the tree", &one, Some(12.0));
        let restore = |place| move || self.restore(&self.host(place), "key");
        let [ten, one] = rounds(3, [&mut restore("ten0"), &mut restore("tree0")]);
        report("Cold restore of ten times the files", &ten, "the tree", &one, Some(12.0));

        for (verb, path) in [("save", "ten"), ("restore", "ten-again")] {
            let peak = self
                .host("peak")
                .shell(&format!("env time -f %M -o peak digestfs {verb} key {path} >&2; cat peak"));
            let mebibytes = peak.ok().stdout.trim().parse::<f64>().unwrap() / 1024.0;
            report_memory(&format!("Peak of that {verb}"), mebibytes, Some(256.0));
        }
    }
}
