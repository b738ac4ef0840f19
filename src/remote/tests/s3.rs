use super::servers::{Fault, Minio};
use super::*;
use super::{FULL, brief};
use crate::ErrorKind::{Refused, Unavailable};
use crate::remote::Source;

fn coded(status: u16, code: &str) -> Fault {
    Fault::Reply(status, format!("<Error><Code>{code}</Code><Token-0>{SECRET}</Token-0></Error>"))
}

/// A client without keys, for which `server` is both S3 and the metadata service.
fn keyless(server: &HttpCache, instance_credentials: bool) -> Remote {
    let names = ["AWS_ENDPOINT_URL", "AWS_METADATA_ENDPOINT"];
    let environment = names.map(|name| (name.to_owned(), server.url())).into();
    Remote::with_environment("s3://bucket".parse().unwrap(), instance_credentials, environment)
}

#[test]
fn missing_credentials_cause_no_request() {
    let server = HttpCache::start();
    let remote = keyless(&server, false);
    assert_fails(fetch(&remote, key()), Unavailable, "AWS_ACCESS_KEY_ID");
    assert_fails(remote.size(brief(), key()), Unavailable, "AWS_ACCESS_KEY_ID");
    assert_fails(
        remote.put(FULL, key(), Source::Bytes(BYTES)),
        Unavailable,
        "instance-credentials",
    );
    assert_eq!(server.count("", ""), 0);
}

#[test]
fn the_machines_role_is_used_when_allowed() {
    let (server, _) = s3();
    let remote = keyless(&server, true);
    server.fail("PUT", "/latest/api/token", Fault::Reply(200, "session".into()));
    assert_fails(remote.probe(FULL), Unavailable, "role");

    let roles = "/latest/meta-data/iam/security-credentials/";
    server.insert(roles, "builder");
    server.insert(
        &format!("{roles}builder"),
        r#"{"AccessKeyId": "rolekey", "SecretAccessKey": "s", "Token": "t",
            "Expiration": "2999-01-01T00:00:00Z"}"#,
    );
    assert_eq!(fetch(&remote, key()).unwrap().unwrap(), BYTES);
    let request = server.requests().pop().unwrap();
    assert!(request.header("authorization").unwrap().contains("Credential=rolekey/"));
}

#[test]
fn requests_follow_the_settings() {
    let (server, general) = (HttpCache::start(), HttpCache::start());
    let variables = [
        ("AWS_ENDPOINT_URL", &*general.url()),
        ("AWS_ENDPOINT_URL_S3", &*server.url()),
        ("AWS_DEFAULT_REGION", "us-west-2"),
        ("AWS_REGION", "eu-north-1"),
        ("AWS_ACCESS_KEY_ID", "envkey"),
        ("AWS_SECRET_ACCESS_KEY", "secret"),
        ("AWS_SESSION_TOKEN", "session"),
    ];
    let hex = Digest::of(BYTES).to_string();
    for (login, id, token) in [("", "envkey", Some("session")), ("urlkey:s@", "urlkey", None)] {
        fetch(&remote(&format!("s3://{login}bucket/ci/"), &variables), key()).unwrap();
        let request = server.requests().pop().unwrap();
        assert_eq!(request.path(), format!("/bucket/ci/cas/{}/{hex}", &hex[..2]));
        let signature = request.header("authorization").unwrap();
        assert!(signature.contains(id) && signature.contains("/eu-north-1/"), "{signature}");
        assert_eq!(request.header("x-amz-security-token"), token);
    }
}

#[test]
fn a_malformed_setting_is_named() {
    let server = HttpCache::start();
    for (name, value) in [
        ("AWS_ENDPOINT_URL", "127.0.0.1:9"),
        ("AWS_ENDPOINT_URL", "http://a:hunter2@127.0.0.1:9"),
        ("AWS_ENDPOINT_URL", "http://127.0.0.1:9/a b"),
        ("AWS_REGION", "a\nb"),
        ("AWS_ACCESS_KEY_ID", "hunter2\nb"),
        ("AWS_SESSION_TOKEN", "hunter2\nb"),
    ] {
        let variables = [
            ("AWS_ENDPOINT_URL", &*server.url()),
            ("AWS_ACCESS_KEY_ID", "key"),
            ("AWS_SECRET_ACCESS_KEY", SECRET),
            (name, value),
        ];
        assert_fails(remote("s3://bucket", &variables).probe(FULL), Unavailable, name);
    }
}

#[test]
fn a_curable_400_keeps_an_upload() {
    for (code, cure) in [("ExpiredToken", "renew"), ("AuthorizationHeaderMalformed", "AWS_REGION")]
    {
        let (server, remote) = s3();
        server.fail("PUT", "", coded(400, code));
        assert_fails(remote.put(FULL, key(), Source::Bytes(BYTES)), Unavailable, cure);
    }
}

#[test]
fn a_403_mentions_list_rights() {
    let (server, remote) = s3();
    server.fail("", "", coded(403, "AccessDenied"));
    assert_fails(remote.size(FULL, key()), Unavailable, "s3:ListBucket");
}

#[test]
fn a_redirect_is_not_followed() {
    let ((server, remote), other) = (s3(), HttpCache::start());
    server.fail("", "", Fault::Redirect(307, other.url()));
    assert_fails(fetch(&remote, key()), Unavailable, "AWS_REGION");
    assert_eq!(other.count("", ""), 0);
}

#[test]
fn a_missing_bucket_is_an_outage() {
    let (server, remote) = s3();
    server.fail("", "", coded(404, "NoSuchBucket"));
    assert_fails(remote.size(FULL, key()), Unavailable, "bucket does not exist");
    assert_fails(remote.probe(FULL), Unavailable, "bucket does not exist");
    assert!(remote.outage().is_some());
}

#[test]
fn a_failed_multipart_upload_is_aborted() {
    let (server, remote) = s3();
    server.fail("POST", "?uploads", Fault::Reply(200, "<R><UploadId>up1</UploadId></R>".into()));
    server.fail("PUT", "partNumber=2", Fault::Status(413));
    assert_fails(remote.put(FULL, key(), Source::Bytes(&vec![0; 9 << 20])), Refused, "413");
    assert_eq!((server.count("DELETE", "uploadId=up1"), server.count("POST", "uploadId")), (1, 0));
}

#[test]
fn an_error_inside_a_200_is_not_a_stored_upload() {
    let (server, remote) = s3();
    server.fail("POST", "?uploads", Fault::Reply(200, "<R><UploadId>up1</UploadId></R>".into()));
    server.fail("POST", "uploadId", coded(200, "InvalidPart"));
    assert_fails(
        remote.put(FULL, key(), Source::Bytes(&vec![0; 9 << 20])),
        Unavailable,
        "valid answer",
    );
}

#[test]
#[ignore = "needs MinIO"]
fn minio_reports_a_wrong_secret_and_a_missing_bucket() {
    let server = Minio::start();
    for (secret, bucket, words) in
        [(SECRET, Minio::BUCKET, "credentials"), (Minio::SECRET, "absent", "bucket does not exist")]
    {
        let address = format!("s3://{}:{secret}@{bucket}", Minio::KEY);
        let remote = remote(&address, &[("AWS_ENDPOINT_URL", &server.endpoint())]);
        assert_fails(remote.size(FULL, key()), Unavailable, words);
        assert_fails(fetch(&remote, key()), Unavailable, words);
        for size in [10, 8 << 20, 9 << 20] {
            assert_fails(
                remote.put(FULL, key(), Source::Bytes(&vec![0; size])),
                Unavailable,
                words,
            );
        }
    }
}
