//! What one host publishes another reads, over every kind of remote.

use std::fs;

use super::hosts::{join, sample_tree};
use crate::servers::{HttpCache, Minio, Nginx};
use crate::support::{Blob, KIB, MIB, Sandbox, errno, eventually};

/// Returns a blob that went through the remote.
fn share(sandbox: &Sandbox, remote: &str, largest: usize) -> Blob {
    let (first, second) = (join(sandbox, remote), join(sandbox, remote));
    let (small, large) = (Blob::seeded(1, 100), Blob::seeded(2, largest));
    let (writer, directory) = (first.mount(&[]), sample_tree(sandbox));
    writer.publish(&small).unwrap();
    first.put(&large);
    let tree = first.put_tree(&directory);
    eventually("the mount has drained the queue", || first.status()["upload_queue"] == 0);
    first.run(&["push"]).ok();

    let reader = second.mount(&[]);
    assert!(reader.serves(&small) && reader.serves(&large));
    assert!(!reader.serves(&Blob::of("nobody has this")));
    let (original, served) = (directory.display(), reader.path(&tree));
    second.shell(&format!("diff -r {original} {}", served.display())).ok();
    assert_eq!(second.shell(&format!("{}/a/deep/run", served.display())).ok().stdout, "ran\n");
    second.run(&["push"]).ok();
    let status = second.status();
    assert_eq!((&status["uploaded"], &status["remote"]["reachable"]), (&0.into(), &true.into()));

    let third = join(sandbox, remote);
    third.run(&["get", &tree, "copy"]).ok();
    third.shell(&format!("diff -r {original} copy")).ok();
    third.run(&["verify"]).ok();
    small
}

#[test]
fn two_stores_share_an_http_cache() {
    let (sandbox, server) = (Sandbox::begin(), HttpCache::start());
    let blob = share(&sandbox, &format!("{}/ci", server.url()), 2 * MIB);
    assert_eq!(server.entry(&format!("/ci/cas/{}", blob.hex)), Some(blob.bytes));
}

#[test]
fn two_stores_share_a_directory() {
    let sandbox = Sandbox::begin();
    let root = sandbox.path("share");
    fs::create_dir(&root).unwrap();
    let blob = share(&sandbox, &format!("file://{}", root.display()), 2 * MIB);
    assert_eq!(
        fs::read(root.join("cas").join(&blob.hex[..2]).join(&blob.hex)).unwrap(),
        blob.bytes
    );
}

#[test]
fn two_stores_share_a_stand_in_for_s3() {
    let (sandbox, server) = (Sandbox::begin(), HttpCache::start());
    let sandbox = sandbox
        .with_variable("AWS_ENDPOINT_URL", server.url())
        .with_variable("AWS_ACCESS_KEY_ID", "key")
        .with_variable("AWS_SECRET_ACCESS_KEY", "secret");
    let Blob { hex, bytes } = share(&sandbox, "s3://bucket/ci", 300 * KIB);
    assert_eq!(server.entry(&format!("/bucket/ci/cas/{}/{hex}", &hex[..2])), Some(bytes));
}

#[test]
#[ignore = "needs MinIO"]
fn two_stores_share_a_bucket() {
    let (mut sandbox, minio) = (Sandbox::begin(), Minio::start());
    sandbox.environment.extend(minio.environment().map(|(name, value)| (name.into(), value)));
    let blob = share(&sandbox, &format!("s3://{}/ci", Minio::BUCKET), 20 * MIB);

    let lost = join(&sandbox, "s3://no-such-bucket/ci");
    lost.run(&["has", &blob.hex]).exits(2).says("the bucket does not exist");
    let stranger = join(&sandbox, &format!("s3://{}/ci", Minio::BUCKET))
        .with_variable("AWS_SECRET_ACCESS_KEY", "wrong");
    stranger.run(&["get", &blob.hex]).exits(2).says("credentials");
    stranger.put(&Blob::of("kept"));
    stranger.run(&["push"]).exits(2);
    assert_eq!(stranger.status()["upload_queue"], 1);
}

#[test]
#[ignore = "needs nginx"]
fn two_stores_share_nginx_and_mend_its_wrong_bytes() {
    let (sandbox, nginx) = (Sandbox::begin(), Nginx::start());
    let blob = share(&sandbox, &nginx.url(), 20 * MIB);

    let stored = nginx.root().join("cas").join(&blob.hex);
    fs::write(&stored, vec![0; blob.bytes.len()]).unwrap();
    let host = join(&sandbox, &nginx.url());
    let mount = host.mount(&[]);
    assert_eq!(errno(fs::read(mount.object(&blob))), libc::EIO);
    mount.publish(&blob).unwrap();
    host.run(&["push"]).ok();
    assert_eq!(fs::read(stored).unwrap(), blob.bytes);
}
