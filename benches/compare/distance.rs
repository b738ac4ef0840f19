//! MinIO and nginx behind a proxy that adds 20 ms, beside curl, tar and rclone.

use std::fs;
use std::path::{Path, PathBuf};
use std::time::Duration;

use crate::servers::{Distance, Minio, Nginx};
use crate::support::Sandbox;
use crate::timing::{can_run, report, report_count, rounds, timed};
use crate::work::{GIB, large_file, quiesce, small_files};

const ROUND_TRIP: Duration = Duration::from_millis(20);
/// What npm installs as the real tree, and a program in it.
const PACKAGES: &str = "eslint@9 jest@29 webpack@5 typescript@5";
const PROGRAM: &str = "node_modules/eslint/bin/eslint.js --no-config-lookup small.js";

/// One server, as each client reaches it.
struct Far {
    name: &'static str,
    sandbox: Sandbox,
    proxy: Distance,
    /// The start of a place on it: for digestfs, rclone, and curl with its options.
    roots: [String; 3],
}

pub fn run(sandbox: &Sandbox) {
    let work = "Remotes at 20 ms";
    if !can_run(work, &["minio", "nginx", "rclone", "npm", "curl", "zstd", "openssl"]) {
        return;
    }
    if !Path::new(Nginx::LISTING_MODULE).exists() {
        return println!("| {work} | not run: nginx lacks its module dav-ext | | | | |");
    }
    let install = format!(
        "mkdir tree; npm install --prefix tree --ignore-scripts --no-audit --no-fund {PACKAGES} >&2
        tar --zstd -cf tree.tar.zst tree; echo 'let a = 1;' > small.js; find tree -type f | wc -l"
    );
    let mut online = sandbox.program("sh");
    let files = sandbox.spawn(online.envs(std::env::vars_os()).args(["-ec", &install])).wait().ok();
    report_count("Files in the real tree", files.stdout.trim().parse().unwrap(), None);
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
    fn nginx(sandbox: &Sandbox, server: &Nginx) -> Self {
        let proxy = Distance::to(&server.url(), ROUND_TRIP);
        let sandbox = sandbox
            .with_variable("RCLONE_CONFIG_FAR_TYPE", "webdav")
            // By default, it pauses 10 ms between any two requests.
            .with_variable("RCLONE_CONFIG_FAR_PACER_MIN_SLEEP", "0s")
            .with_variable("RCLONE_CONFIG_FAR_URL", proxy.url());
        Self { name: "nginx", sandbox, roots: [proxy.url(), "far:".into(), proxy.url()], proxy }
    }

    fn minio(sandbox: &Sandbox, server: &Minio) -> Self {
        let proxy = Distance::to(&server.endpoint(), ROUND_TRIP);
        let (key, secret, bucket, url) = (Minio::KEY, Minio::SECRET, Minio::BUCKET, proxy.url());
        let rclone = [
            ("TYPE", "s3"),
            ("PROVIDER", "Minio"),
            ("ENDPOINT", &url),
            ("ACCESS_KEY_ID", key),
            ("SECRET_ACCESS_KEY", secret),
        ];
        let mut sandbox = sandbox.with_variable("AWS_ENDPOINT_URL", &url);
        let variable =
            |(name, value): (&str, &str)| (format!("RCLONE_CONFIG_FAR_{name}"), value.into());
        sandbox.environment.extend(rclone.map(variable));
        let signed = format!(
            "--aws-sigv4 aws:amz:us-east-1:s3 -u {key}:{secret} \
             -H x-amz-content-sha256:UNSIGNED-PAYLOAD {url}/{bucket}"
        );
        let roots = [format!("s3://{key}:{secret}@{bucket}"), format!("far:{bucket}"), signed];
        Self { name: "MinIO", sandbox, proxy, roots }
    }

    /// A new store, whose remote is `place` on the server.
    fn host(&self, place: &str) -> Sandbox {
        let host = self.sandbox.with_store(self.sandbox.fresh_path("store"));
        host.configure("remote", &format!("{}/{place}", self.roots[0]));
        quiesce();
        host
    }

    /// Times `script`, which gets a new directory as `$OUT`.
    fn time_into(&self, script: &str) -> (Duration, PathBuf) {
        let out = self.sandbox.fresh_path("out");
        fs::create_dir(&out).unwrap();
        quiesce();
        (timed(|| self.sandbox.with_variable("OUT", out.display()).shell(script).ok()), out)
    }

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
