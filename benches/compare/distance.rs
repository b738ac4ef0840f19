//! Trees and objects to and from remotes at a distance, beside curl, tar and rclone.

use std::fs;
use std::path::Path;

use crate::far::{Far, install_tree};
use crate::servers::{Minio, Nginx};
use crate::support::Sandbox;
use crate::timing::{can_run, report, report_count, rounds, timed};
use crate::work::{GIB, large_file, small_files};

/// A program in the real tree.
const PROGRAM: &str = "node_modules/eslint/bin/eslint.js --no-config-lookup small.js";

pub fn trees(sandbox: &Sandbox) {
    if can_run("Trees at 20 ms", &["minio", "nginx", "npm", "curl", "zstd"]) {
        install_tree(sandbox);
        sandbox.write("small.js", "let a = 1;\n");
        Far::nginx(sandbox, &Nginx::start()).trees();
        Far::minio(sandbox, &Minio::start()).trees();
    }
}

pub fn objects(sandbox: &Sandbox) {
    let work = "Objects at 20 ms";
    if !can_run(work, &["minio", "nginx", "rclone", "openssl"]) {
        return;
    }
    if !Path::new(Nginx::LISTING_MODULE).exists() {
        return println!("| {work} | not run: nginx lacks its module dav-ext | | | | |");
    }
    let hex = large_file(&sandbox.path("large"), 1, GIB);
    let loose = small_files(&sandbox.path("source"), 5_000);
    let ids: String = loose.iter().map(|(_, blob)| format!("{}\n", blob.hex)).collect();
    let nginx = Nginx::start_with_listings();
    Far::nginx(sandbox, &nginx).objects(&hex, &ids);
    drop(nginx);
    Far::minio(sandbox, &Minio::start()).objects(&hex, &ids);
}

impl Far {
    fn trees(&self) {
        let (Self { name, sandbox, proxy, roots: [.., curl] }, mut round, mut requests) =
            (self, 0.., 0);
        let mut ours = || {
            let host = self.host(&format!("ours{}", round.next().unwrap()));
            proxy.take_requests();
            let took = timed(|| host.shell("digestfs put tree; digestfs push").ok());
            requests = proxy.take_requests();
            took
        };
        let [ours, theirs] = rounds(5, [&mut ours, &mut || self.send_tarball()]);
        report(
            &format!("put and push of the tree, {name}"),
            &ours,
            "tar and curl",
            &theirs,
            Some(2.5),
        );
        report_count(&format!("Requests of that push, {name}"), requests, Some(200));

        let tree = sandbox.put_tree("tree");
        sandbox.shell(&format!("curl -fsS -T tree.tar.zst {curl}/tree.tar.zst")).ok();
        let mut fetch = || {
            let host = self.host("ours0");
            proxy.take_requests();
            let took = timed(|| host.run(&["fetch", &tree]).ok());
            requests = proxy.take_requests();
            took
        };
        let mut tar =
            || self.time_into(&format!("curl -fsS {curl}/tree.tar.zst | tar --zstd -xC $OUT")).0;
        let [fetch, tar] = rounds(5, [&mut fetch, &mut tar]);
        let work = format!("Cold fetch of the tree, {name}");
        report(&work, &fetch, "curl and tar", &tar, Some(1.4));
        report_count(&format!("Requests of that fetch, {name}"), requests, Some(100));

        let first_run = |before: &str| {
            let host = self.host("ours0");
            let mount = host.mount(&[]);
            let script = format!("{before} node {}/{PROGRAM}", mount.path(&tree).display());
            timed(|| host.shell(&script).ok())
        };
        let fetch = format!("digestfs fetch {tree};");
        let [lazy, whole] = rounds(5, [&mut || first_run(""), &mut || first_run(&fetch)]);
        report(
            &format!("ESLint's first run, lazily, {name}"),
            &lazy,
            "after a fetch",
            &whole,
            Some(0.8),
        );
    }

    fn objects(&self, large: &str, loose: &str) {
        let Self { name, roots: [_, rclone, _], .. } = self;
        self.host("large").shell("digestfs put large; digestfs push").ok();
        let mut ours = || {
            let host = self.host("large");
            let took = timed(|| host.run(&["fetch", large]).ok());
            fs::remove_dir_all(&host.store).unwrap();
            took
        };
        let copy = |and_then: &str| {
            let (took, out) =
                self.time_into(&format!("rclone copy {rclone}/large $OUT; {and_then}"));
            fs::remove_dir_all(out).unwrap();
            took
        };
        let check = "find $OUT -type f | xargs openssl dgst -sha256; sync -f $OUT";
        let [ours, theirs, checked] = rounds(3, [&mut ours, &mut || copy(""), &mut || copy(check)]);
        let work = format!("Cold fetch of 1 GiB, {name}");
        report(&work, &ours, "rclone copy", &theirs, Some(1.2));
        report(&work, &ours, "rclone, openssl, sync", &checked, None);

        self.host("loose").shell("digestfs put source/*/*; digestfs push").ok();
        let mut ours = || {
            let host = self.host("loose");
            timed(|| host.run_with_input(&["fetch", "-"], loose).ok())
        };
        let mut theirs =
            || self.time_into(&format!("rclone copy --transfers 32 {rclone}/loose $OUT")).0;
        let [ours, theirs] = rounds(3, [&mut ours, &mut theirs]);
        let work = format!("fetch of 5,000 loose objects, {name}");
        report(&work, &ours, "rclone copy", &theirs, Some(0.8));
    }
}
