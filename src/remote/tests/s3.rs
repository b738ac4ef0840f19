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
    let url = &*server.url();
    connect(
        "s3://bucket",
        &[("AWS_ENDPOINT_URL", url), ("AWS_METADATA_ENDPOINT", url)],
        instance_credentials,
    )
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
    assert_fails(remote.probe(), Unavailable, "role");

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
        assert_fails(remote("s3://bucket", &variables).probe(), Unavailable, name);
    }
}

#[test]
fn a_curable_400_keeps_an_upload() {
    for (code, cure) in [
        ("ExpiredToken", "renew"),
        ("AuthorizationHeaderMalformed", "AWS_REGION"),
        ("RequestExpired", "clock"),
        ("RequestTimeTooSkewed", "clock"),
        ("KMS.DisabledException", "(KMS.DisabledException)"),
    ] {
        let (server, remote) = s3();
        server.fail("PUT", "", coded(400, code));
        assert_fails(remote.put(FULL, key(), Source::Bytes(BYTES)), Unavailable, cure);
        server.fail("", "", coded(400, code));
        assert_fails(remote.size(FULL, key()), Unavailable, code);
    }
}

#[test]
fn a_container_gets_its_role_for_a_token() {
    for token in [Some("container token"), None] {
        let (server, _) = s3();
        server.insert(
            "/role",
            r#"{"AccessKeyId": "rolekey", "SecretAccessKey": "s", "Token": "t",
                "Expiration": "2999-01-01T00:00:00Z"}"#,
        );
        let (url, role) = (server.url(), format!("{}/role", server.url()));
        let mut variables = vec![
            ("AWS_ENDPOINT_URL", &*url),
            ("AWS_METADATA_ENDPOINT", &*url),
            ("AWS_CONTAINER_CREDENTIALS_FULL_URI", &*role),
        ];
        variables.extend(token.map(|token| ("AWS_CONTAINER_AUTHORIZATION_TOKEN", token)));
        assert_fails(
            fetch(&remote("s3://bucket", &variables), key()),
            Unavailable,
            "instance-cred",
        );
        assert_eq!(
            fetch(&connect("s3://bucket", &variables, true), key()).unwrap().unwrap(),
            BYTES
        );
        let [asked, signed] = &server.requests()[..] else { panic!("{:?}", server.requests()) };
        assert_eq!((asked.path(), asked.header("authorization")), ("/role", token));
        assert!(signed.header("authorization").unwrap().contains("Credential=rolekey/"));
    }
}

#[test]
fn a_bucket_that_wants_checksums_gets_them_from_then_on() {
    let (server, remote) = s3();
    server.fail("PUT", "", Fault::WantChecksum);
    for puts in [2, 3] {
        remote.put(FULL, key(), Source::Bytes(b"abc")).unwrap();
        assert_eq!(server.count("PUT", ""), puts);
    }
    let last = server.requests().into_iter().rfind(|request| request.method == "PUT").unwrap();
    assert_eq!(last.header("content-md5"), Some("kAFQmDzST7DWlj99KOF/cg=="));
    assert!(last.header("authorization").unwrap().contains("content-md5;"));
}

#[test]
fn only_the_part_that_failed_goes_again() {
    let (server, remote) = s3();
    server.fail("POST", "?uploads", Fault::Reply(200, "<R><UploadId>up1</UploadId></R>".into()));
    server.fail("POST", "uploadId", Fault::Reply(200, "<R><ETag>done</ETag></R>".into()));
    server.fail_times(1, "PUT", "partNumber=2", Fault::Status(500));
    server.fail_times(1, "PUT", "partNumber=2", coded(503, "SlowDown"));
    remote.put(FULL, key(), Source::Bytes(&vec![0; 17 << 20])).unwrap();
    assert_eq!([1, 2, 3].map(|part| server.count("PUT", &format!("partNumber={part}"))), [1, 3, 1]);
    assert_eq!(server.count("POST", "?uploads"), 1);
}

#[test]
#[ignore = "needs MinIO"]
fn minio_with_a_private_authority_is_trusted_by_its_bundle() {
    let (server, authority) = Minio::start_with_tls();
    let address = format!("s3://{}:{}@{}", Minio::KEY, Minio::SECRET, Minio::BUCKET);
    let endpoint = ("AWS_ENDPOINT_URL", &*server.endpoint().replace("http:", "https:"));
    let with = |bundle| remote(&address, &[endpoint, ("AWS_CA_BUNDLE", bundle)]);
    assert_fails(remote(&address, &[endpoint]).probe(), Unavailable, "certificate");
    assert_fails(with("/dev/null").probe(), Unavailable, "AWS_CA_BUNDLE holds no certificate");
    with(authority.to_str().unwrap()).put(FULL, key(), Source::Bytes(BYTES)).unwrap();
}

#[test]
#[ignore = "needs MinIO"]
fn minio_with_object_lock_takes_uploads() {
    let server = Minio::start();
    server.make_locked_bucket("locked");
    let address = format!("s3://{}:{}@locked", Minio::KEY, Minio::SECRET);
    for size in [10, 9 << 20] {
        let remote = remote(&address, &[("AWS_ENDPOINT_URL", &server.endpoint())]);
        remote.put(FULL, key(), Source::Bytes(&vec![0; size])).unwrap();
        assert_eq!(remote.size(FULL, key()).unwrap(), Some(size as u64));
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
    assert_fails(remote.probe(), Unavailable, "bucket does not exist");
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

#[test]
fn a_public_bucket_needs_no_keys_if_that_is_said() {
    let (server, _) = s3();
    let url = server.url();
    let variables = [
        ("AWS_ENDPOINT_URL", &*url),
        ("AWS_METADATA_ENDPOINT", &*url),
        ("AWS_SKIP_SIGNATURE", "true"),
    ];
    assert_eq!(fetch(&remote("s3://bucket", &variables), key()).unwrap().unwrap(), BYTES);
    let [request] = &server.requests()[..] else { panic!("{:?}", server.requests()) };
    assert_eq!(request.header("authorization"), None);
}
