use super::assert_fails;
use crate::ErrorKind;
use crate::address::Address;

#[test]
fn shows_neither_credentials_nor_query() {
    for (text, shown) in [
        ("s3://bucket", "s3://bucket"),
        ("s3://key:hunter2%2F@bucket/ci/", "s3://bucket/ci/"),
        ("https://user:hunter2@host:8443/a?token=hunter2", "https://host:8443/a"),
        ("http://hunter2@host", "http://host/"),
        ("file:///srv/a@b%20c", "file:///srv/a@b%20c"),
    ] {
        let address: Address = text.parse().unwrap();
        assert_eq!(format!("{address} {address:?}"), format!("{shown} {shown}"));
    }
}

#[test]
fn rejects_malformed_addresses_without_quoting_them() {
    for text in [
        "",
        "/hunter2",
        "hunter2://host",
        "user:hunter2@host",
        "http://user:12/hunter2@host",
        "http://hunter2?x@host",
        "http://user:hunter2#x@host",
        "s3://key:hunter2/x@bucket",
        "s3://",
        "s3://host:9000/bucket",
        "s3://bucket/a//b",
        "s3://bucket/a%0A",
        "s3://bucket?secret=hunter2",
        "file://relative/path",
        "file:relative",
    ] {
        assert_fails(text.parse::<Address>(), ErrorKind::Invalid, "s3://BUCKET/PREFIX");
    }
}
