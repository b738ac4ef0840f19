//! `go-cache`, spoken to as Go does.

use std::fs;
use std::io::Write;
use std::process::Stdio;

use base64::prelude::{BASE64_STANDARD, Engine};
use serde_json::{Value, json};

use crate::support::{Blob, MIB, Process, Sandbox, eventually};

struct Helper {
    process: Process,
    requests: usize,
}

fn id_of(blob: &Blob) -> String {
    BASE64_STANDARD.encode(hex::decode(&blob.hex).unwrap())
}

impl Helper {
    fn start(sandbox: &Sandbox, flags: &[&str]) -> Self {
        let mut command = sandbox.command(&[&["go-cache"], flags].concat());
        Self { process: sandbox.spawn(command.stdin(Stdio::piped())), requests: 0 }
    }

    fn ask(&mut self, mut request: Value, body: &[u8]) -> Value {
        self.requests += 1;
        request["ID"] = self.requests.into();
        let input = self.process.child.stdin.as_mut().unwrap();
        input.write_all(format!("{request}\n\n").as_bytes()).unwrap();
        if !body.is_empty() {
            input.write_all(format!("\"{}\"\n", BASE64_STANDARD.encode(body)).as_bytes()).unwrap();
        }
        // The first line is the greeting.
        eventually("it answers", || {
            self.process.stdout_so_far().matches('\n').count() > self.requests
        });
        serde_json::from_str(self.process.stdout_so_far().lines().last().unwrap()).unwrap()
    }

    fn put(&mut self, action: &str, blob: &Blob) -> Value {
        let (action, size) = (id_of(&Blob::of(action)), blob.bytes.len());
        let request = json!({ "Command": "put", "ActionID": action, "OutputID": id_of(blob), "BodySize": size });
        self.ask(request, &blob.bytes)
    }

    fn get(&mut self, action: &str) -> Value {
        self.ask(json!({ "Command": "get", "ActionID": id_of(&Blob::of(action)) }), &[])
    }

    fn close(mut self) -> String {
        self.ask(json!({ "Command": "close" }), &[]);
        self.process.wait().ok().stderr
    }
}

#[track_caller]
fn leads_to(answer: &Value, blob: &Blob) -> bool {
    fs::read(answer["DiskPath"].as_str().unwrap()).is_ok_and(|bytes| bytes == blob.bytes)
}

#[test]
fn every_path_stays_right_until_go_closes_with_or_without_a_mount() {
    for is_mounted in [false, true] {
        let sandbox = Sandbox::begin();
        sandbox.configure("max-size", "8M");
        let mount = is_mounted.then(|| sandbox.mount(&[]));
        let door =
            mount.as_ref().map_or(sandbox.clone(), |mount| sandbox.with_store(mount.path("")));
        let (earlier, empty) = (Blob::seeded(99, MIB), Blob::of(""));
        let mut helper = Helper::start(&door, &[]);
        assert_eq!(helper.get("earlier")["Miss"], true);
        helper.put("earlier", &earlier);
        helper.put("empty", &empty);
        helper.close();

        let mut helper = Helper::start(&door, &[]);
        let hit = helper.get("earlier");
        assert_eq!((&hit["OutputID"], &hit["Size"]), (&id_of(&earlier).into(), &MIB.into()));
        let mut given = vec![(hit, earlier.clone()), (helper.get("empty"), empty)];
        // More than the cache can take.
        for blob in (0..10).map(|seed| Blob::seeded(seed, MIB)) {
            given.push((helper.put(&blob.hex, &blob), blob));
        }
        sandbox.configure("max-size", "1M");
        sandbox.run(&["gc"]).exits_within(0..=1);
        assert!(given.iter().all(|(answer, blob)| leads_to(answer, blob)));

        helper.close();
        eventually("nothing is held or left", || {
            sandbox.run(&["gc"]);
            !given.iter().any(|(answer, blob)| leads_to(answer, blob))
        });
    }
}

#[test]
fn damage_is_a_miss_and_a_body_with_a_false_id_is_refused() {
    let sandbox = Sandbox::begin();
    let (mut helper, blob) = (Helper::start(&sandbox, &[]), Blob::of("output"));
    helper.put("action", &blob);
    let refused = helper.put("action", &Blob { bytes: b"forged".into(), ..blob.clone() });
    assert!(refused["Err"].as_str().unwrap().contains("OutputID"));
    helper.close();

    sandbox.damage(&blob.hex);
    let mut helper = Helper::start(&sandbox, &[]);
    assert_eq!(helper.get("action")["Miss"], true);
    assert!(leads_to(&helper.put("action", &blob), &blob));
    assert!(leads_to(&helper.get("action"), &blob));
    assert_eq!(sandbox.status()["spaces"]["go"]["hits"], 1);
}

#[test]
fn a_build_goes_on_with_a_cache_that_it_may_not_write_or_cannot_open() {
    let sandbox = Sandbox::begin();
    let (blob, broken) = (Blob::of("output"), sandbox.with_store(sandbox.write("file", "")));
    for (door, flags, log) in [(&*sandbox, &["--read-only"][..], ""), (&broken, &[], "no cache")] {
        let mut helper = Helper::start(door, flags);
        assert_eq!(helper.get("action")["Miss"], true);
        assert!(leads_to(&helper.put("action", &blob), &blob));
        assert!(leads_to(&helper.get("action"), &blob));
        assert!(helper.close().contains(log));
    }
    sandbox.run_with_input(&["go-cache"], "hello\n").exits(2).says("digestfs env go");
}

#[test]
fn paths_lie_below_gocache_and_outlast_the_helper_whatever_the_cache_took() {
    use std::os::unix::ffi::OsStrExt;
    let sandbox = Sandbox::begin();
    let go = sandbox.with_variable("GOCACHE", sandbox.path("go").display());
    let [odd, full] = [&b"not \xff UTF-8"[..], b"full"].map(|name| {
        go.with_variable("TMPDIR", "/absent").with_store(std::ffi::OsStr::from_bytes(name))
    });
    full.configure("max-size", "2M");
    for (host, flags) in [(&odd, &["--read-only"][..]), (&odd, &[]), (&full, &[])] {
        let mut helper = Helper::start(host, flags);
        let blobs = [0, 1, 2].map(|seed| Blob::seeded(seed, MIB));
        let puts = blobs.each_ref().map(|blob| helper.put(&blob.hex, blob));
        let gets = blobs.each_ref().map(|blob| helper.get(&blob.hex));
        helper.close();
        full.run(&["gc", "--max-size", "0"]).ok();
        for (answer, blob) in puts.iter().chain(&gets).zip(blobs.iter().cycle()) {
            assert!(leads_to(answer, blob), "{answer}");
            assert!(
                answer["DiskPath"]
                    .as_str()
                    .unwrap()
                    .starts_with(sandbox.path("go").to_str().unwrap())
            );
        }
    }
}

#[test]
fn what_was_built_before_go_clean_is_a_miss_in_that_gocache_alone() {
    let (sandbox, blob) = (Sandbox::begin(), Blob::of("output"));
    let [own, other] =
        ["own", "other"].map(|it| sandbox.with_variable("GOCACHE", sandbox.path(it).display()));
    let builds = |host| {
        let mut helper = Helper::start(host, &[]);
        let is_miss = helper.get("action")["Miss"] == true;
        is_miss.then(|| helper.put("action", &blob));
        helper.close();
        is_miss
    };
    assert_eq!([&own, &own].map(builds), [true, false]);
    sandbox.shell("rm -rf own/[0-9a-f][0-9a-f]").ok();
    assert_eq!([&other, &own, &own].map(builds), [false, true, false]);
}
