//! Digests, IDs, names and errors.

use std::ffi::{OsStr, OsString};
use std::os::unix::ffi::OsStrExt;

use digestfs::{Digest, ErrorKind, Id, Name};
use serde_json::{from_value, json};

use crate::{failure, name};

/// The digest of `abc`, from FIPS 180.
const ABC: &str = "ba7816bf8f01cfea414140de5dae2223b00361a396177a9cb410ff61f20015ad";

#[test]
fn a_digest_is_the_sha256_and_converts_to_bytes_and_text() {
    let digest = Digest::of("abc");
    assert_eq!([format!("{digest}"), format!("{digest:?}")], [ABC; 2]);
    assert_eq!(hex::encode(digest.as_bytes()), ABC);
    assert_eq!(Digest::from(*digest.as_bytes()), digest);
    assert_eq!(Digest::of(""), Digest::EMPTY);
    assert!(Digest::from([0; 32]) < digest);
}

#[test]
fn ids_and_digests_parse_as_people_paste_them() {
    let digest = Digest::of("abc");
    for text in [
        ABC.to_uppercase(),
        format!("sha256:{ABC}"),
        "sha256-ungWv48Bz+pBQUDeXa4iI7ADYaOWF3qctBD/YfIAFa0=".to_owned(),
        format!("{ABC}/3"),
        format!("{ABC}  a file\n"),
        format!("/mnt/by-digest/{ABC}"),
    ] {
        assert_eq!(text.parse::<Id>().unwrap(), Id::Object(digest), "{text}");
        assert_eq!(text.parse::<Digest>().unwrap(), digest, "{text}");
    }
    for text in ["", &ABC[1..], &format!("other/{ABC}")] {
        assert_eq!(failure(text.parse::<Id>()), ErrorKind::Invalid, "{text}");
        assert_eq!(failure(text.parse::<Digest>()), ErrorKind::Invalid, "{text}");
    }
}

#[test]
fn an_id_keeps_its_kind_in_text_and_json() {
    let digest = Digest::of("abc");
    for (id, text) in [(digest.into(), ABC.to_owned()), (Id::Tree(digest), format!("trees/{ABC}"))]
    {
        assert_eq!((id.digest(), id.to_string(), json!(id)), (digest, text.clone(), json!(text)));
        assert_eq!([text.parse::<Id>().unwrap(), from_value(json!(text)).unwrap()], [id; 2]);
    }
}

#[test]
fn a_digest_has_one_spelling_in_json() {
    assert_eq!(json!(Digest::of("abc")), ABC);
    assert_eq!(from_value::<Digest>(json!(ABC)).unwrap(), Digest::of("abc"));
    assert!(from_value::<Digest>(json!(ABC.to_uppercase())).is_err());
}

#[test]
fn a_name_is_any_one_path_component() {
    for good in [&b"tools"[..], b"\xff not UTF-8", &[b'x'; 255]].map(OsStr::from_bytes) {
        let name = Name::new(good).unwrap();
        assert_eq!(name.as_os_str(), good);
        assert_eq!(Name::try_from(good.to_owned()).unwrap(), name);
        assert_eq!(from_value::<Name>(json!(name)).unwrap(), name);
    }
    for bad in ["", ".", "..", "a/b", "a\0b", &"x".repeat(256)].map(OsString::from) {
        assert_eq!(failure(Name::new(&bad)), ErrorKind::Invalid, "{bad:?}");
        assert!(from_value::<Name>(json!(bad)).is_err(), "{bad:?}");
        assert_eq!(failure(Name::try_from(bad)), ErrorKind::Invalid);
    }
}

#[test]
fn a_name_displays_on_one_line() {
    assert_eq!(name("two\nlin\u{e9}s").to_string(), "two\\nlin\u{e9}s");
}

#[test]
fn an_error_has_a_kind_and_a_sentence_and_can_be_boxed() {
    let error = Name::new("a/b").unwrap_err();
    assert_eq!(error.kind(), ErrorKind::Invalid);
    let boxed: Box<dyn std::error::Error + Send + Sync> = error.into();
    let text = boxed.to_string();
    assert!(text.contains("\"a/b\"") && text.contains("without a slash"), "{text}");
}
