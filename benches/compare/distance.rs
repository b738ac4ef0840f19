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

pub fn run(sandbox: &Sandbox) {
    let work = "Remotes at 20 ms";
    if !can_run(work, &["minio", "nginx", "rclone", "npm", "curl", "zstd", "openssl"]) {
        return;
    }
    if !Path::new(Nginx::LISTING_MODULE).exists() {
        return println!("| {work} | not run: nginx lacks its module dav-ext | | | | |");
    }
    install_tree(sandbox);
    sandbox.write("small.js", "let a = 1;\n");
    let hex = large_file(&sandbox.path("large"), 1, GIB);
    let loose = small_files(&sandbox.path("source"), 5_000);
    let ids: String = loose.iter().map(|(_, blob)| format!("{}\n", blob.hex)).collect();
    let compare = |far: Far, most_for_upload| {
        far.trees(most_for_upload);
        far.objects(&hex, &ids);
    };
    let nginx = Nginx::start_with_listings();
    compare(Far::nginx(sandbox, &nginx), 0.5);
    drop(nginx);
    compare(Far::minio(sandbox, &Minio::start()), 1.0);
}

impl Far {
    fn trees(&self, most_for_upload: f64) {
        let (Self { name, sandbox, proxy, roots: [_, rclone, curl] }, mut round) = (self, 0..);
        let mut ours = || {
            let host = self.host(&format!("ours{}", round.next().unwrap()));
            timed(|| host.shell("digestfs put tree; digestfs push").ok())
        };
        let mut theirs = || {
            let copy = format!("rclone copy --transfers 32 tree {rclone}/$(basename $OUT)");
            self.time_into(&copy).0
        };
        let [ours, theirs] = rounds(3, [&mut ours, &mut theirs]);
        let work = format!("put and push of the tree, {name}");
        report(&work, &ours, "rclone copy", &theirs, Some(most_for_upload));

        let tree = sandbox.put_tree("tree");
        sandbox.shell(&format!("curl -fsS -T tree.tar.zst {curl}/tree.tar.zst")).ok();
        let mut requests = 0;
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
        report(&work, &fetch, "curl and tar", &tar, Some(2.0));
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
            Some(1.0),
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
        report(&work, &ours, "rclone copy", &theirs, Some(1.0));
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
