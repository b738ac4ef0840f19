//! Cold reads from MinIO on loopback, beside rclone.

use std::fs;

use crate::servers::Minio;
use crate::support::Sandbox;
use crate::timing::{can_run, report, rounds};
use crate::work::{GIB, PeerMount, large_file, quiesce, read_all};

pub fn run(sandbox: &Sandbox) {
    if !can_run("Cold reads from MinIO", &["minio", "rclone"]) {
        return;
    }
    let minio = Minio::start();
    let rclone = [
        ("TYPE", "s3"),
        ("PROVIDER", "Minio"),
        ("ENDPOINT", &minio.endpoint()),
        ("ACCESS_KEY_ID", Minio::KEY),
        ("SECRET_ACCESS_KEY", Minio::SECRET),
    ];
    let mut sandbox = sandbox.clone();
    sandbox.environment.extend(minio.environment().map(|(name, value)| (name.to_owned(), value)));
    sandbox.environment.extend(
        rclone.map(|(name, value)| (format!("RCLONE_CONFIG_MINIO_{name}"), value.to_owned())),
    );
    let host = |prefix: &str| {
        let host = sandbox.with_store(sandbox.fresh_path("store"));
        host.configure("remote", &format!("s3://{}/{prefix}", Minio::BUCKET));
        quiesce();
        host
    };

    let hex = large_file(&sandbox.path("large"), 1, GIB);
    host("large").shell("digestfs put large; digestfs push").ok();
    let mut ours = || {
        let host = host("large");
        let took = read_all(&[host.mount(&[]).path("by-digest").join(&hex)]);
        fs::remove_dir_all(&host.store).unwrap();
        took
    };
    let mut theirs = || {
        let (mut command, cache) = (sandbox.program("rclone"), sandbox.fresh_path("rclone"));
        command.args(["mount", "--vfs-cache-mode", "full", "--cache-dir"]).arg(&cache);
        let mount =
            PeerMount::start(&sandbox, command.arg(format!("minio:{}/large", Minio::BUCKET)));
        quiesce();
        let took = read_all(&[mount.root.join("cas").join(&hex[..2]).join(&hex)]);
        drop(mount);
        fs::remove_dir_all(cache).unwrap();
        took
    };
    let [ours, theirs] = rounds(3, [&mut ours, &mut theirs]);
    report("Cold read of 1 GiB from MinIO", &ours, "rclone mount", &theirs, Some(1.0));
}
