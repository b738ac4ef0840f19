//! MinIO and nginx behind a proxy that adds 20 ms, and a real tree to send to them.

use std::fs;
use std::path::PathBuf;
use std::time::Duration;

use crate::servers::{Distance, Minio, Nginx};
use crate::support::Sandbox;
use crate::timing::{report_count, timed};
use crate::work::quiesce;

const ROUND_TRIP: Duration = Duration::from_millis(20);
const PACKAGES: &str = "eslint@9 jest@29 webpack@5 typescript@5";

/// Has npm make `tree/node_modules`, and tar make `tree.tar.zst` of it.
pub fn install_tree(sandbox: &Sandbox) {
    let install = format!(
        "mkdir tree; npm install --prefix tree --ignore-scripts --no-audit --no-fund {PACKAGES} >&2
        tar --zstd -cf tree.tar.zst tree; find tree -type f | wc -l"
    );
    let mut online = sandbox.program("sh");
    let files = sandbox.spawn(online.envs(std::env::vars_os()).args(["-ec", &install])).wait().ok();
    report_count("Files in the real tree", files.stdout.trim().parse().unwrap(), None);
}

/// One server, as each client reaches it.
pub struct Far {
    pub name: &'static str,
    pub sandbox: Sandbox,
    pub proxy: Distance,
    /// The start of a place on it: for digestfs, rclone, and curl with its options.
    pub roots: [String; 3],
}

impl Far {
    pub fn nginx(sandbox: &Sandbox, server: &Nginx) -> Self {
        let proxy = Distance::to(&server.url(), ROUND_TRIP);
        let sandbox = sandbox
            .with_variable("RCLONE_CONFIG_FAR_TYPE", "webdav")
            // By default, it pauses 10 ms between any two requests.
            .with_variable("RCLONE_CONFIG_FAR_PACER_MIN_SLEEP", "0s")
            .with_variable("RCLONE_CONFIG_FAR_URL", proxy.url());
        Self { name: "nginx", sandbox, roots: [proxy.url(), "far:".into(), proxy.url()], proxy }
    }

    pub fn minio(sandbox: &Sandbox, server: &Minio) -> Self {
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
    pub fn host(&self, place: &str) -> Sandbox {
        let host = self.sandbox.with_store(self.sandbox.fresh_path("store"));
        host.configure("remote", &format!("{}/{place}", self.roots[0]));
        quiesce();
        host
    }

    /// Times `script`, which gets a new directory as `$OUT`.
    pub fn time_into(&self, script: &str) -> (Duration, PathBuf) {
        let out = self.sandbox.fresh_path("out");
        fs::create_dir(&out).unwrap();
        quiesce();
        (timed(|| self.sandbox.with_variable("OUT", out.display()).shell(script).ok()), out)
    }
}
