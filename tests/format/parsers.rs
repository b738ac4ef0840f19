//! Properties of the parsers of IDs, names, sizes and times. `DIGESTFS_SEED` picks other cases.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::{Component, Path};

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use digestfs::{Digest, Id, Name};
use proptest::prelude::*;
use proptest::sample::select;
use proptest::test_runner::{Config, RngSeed, TestRunner};
use serde_json::Value;

use crate::support::Sandbox;

const IN_PROCESS: u32 = 2000;
/// Sizes and times are read by the command only, so each case costs processes.
const BY_COMMAND: u32 = 60;

#[track_caller]
fn for_all<S: Strategy>(cases: u32, strategy: S, check: impl Fn(S::Value)) {
    let seed = std::env::var("DIGESTFS_SEED").map_or(1, |text| text.parse().unwrap());
    let config = Config {
        cases,
        rng_seed: RngSeed::Fixed(seed),
        failure_persistence: None,
        ..Config::default()
    };
    let outcome = TestRunner::new(config).run(&strategy, |value| {
        check(value);
        Ok(())
    });
    outcome.unwrap();
}

#[test]
fn every_spelling_of_an_id_is_read() {
    let parts =
        (any::<[u8; 32]>(), any::<u64>(), "\\PC{1,20}", "(/[a-z é]{1,8}){0,3}/", "[ \t\r\n]{0,2}");
    for_all(IN_PROCESS, parts, |(bytes, size, file, mount, space)| {
        let (hex, digest) = (hex::encode(bytes), Digest::from(bytes));
        let (object, tree) = (Id::Object(digest), Id::Tree(digest));
        let spellings = [
            (object.to_string(), object),
            (hex.to_uppercase(), object),
            (format!("sha256:{hex}"), object),
            (format!("sha256-{}", STANDARD.encode(bytes)), object),
            (format!("{hex}/{size}"), object),
            (format!("{hex}  {file}"), object),
            (format!("\\{hex} *{file}"), object),
            (format!("SHA256 ({file}) = {hex}"), object),
            (format!("{mount}by-digest/{hex}"), object),
            (tree.to_string(), tree),
            (format!("{tree}/{size}"), tree),
            (format!("{mount}trees/{hex}/"), tree),
            (format!("{tree}  {file}"), tree),
        ];
        for (text, id) in spellings {
            assert_eq!(format!("{space}{text}{space}").parse::<Id>().ok(), Some(id), "{text:?}");
        }
    });
}

#[test]
fn a_digest_of_another_length_or_with_a_typo_is_refused() {
    let digests = "[0-9a-f]{0,63}|[0-9a-f]{65,130}|[0-9a-f]{31}[g-zé+-][0-9a-f]{32}";
    for_all(IN_PROCESS, ("|sha256:|trees/|by-digest/", digests), |(prefix, digest)| {
        assert!(format!("{prefix}{digest}").parse::<Id>().is_err());
    });
}

#[test]
fn a_path_inside_a_tree_is_not_taken_for_the_tree() {
    for_all(IN_PROCESS, "(/mnt|\\.\\.)/trees/[0-9a-f]{64}(/[0-9]{1,3}|/[a-z]{1,3}){1,2}", |path| {
        assert!(path.parse::<Id>().is_err());
    });
}

#[test]
fn any_text_gives_an_id_that_it_contains_or_one_short_line() {
    let scraps =
        "(sha256[:-]|SHA256 \\(|trees/|/|\\\\|= | |[0-9a-fA-F]{64}|[0-9]{1,3}|(?s:.){1,3}){0,6}";
    for_all(IN_PROCESS, scraps, |text| match text.parse::<Id>() {
        Ok(id) => assert!(text.to_lowercase().contains(&id.digest().to_string())),
        Err(error) => {
            let message = error.to_string();
            assert!(message.len() < 1500 && !message.contains(char::is_control), "{message}");
        }
    });
}

#[test]
fn a_name_is_any_one_path_component() {
    let byte = prop_oneof![select(&b"./\0\n"[..]), any::<u8>()];
    let names = prop_oneof![
        prop::collection::vec(byte, 0..5),
        prop::collection::vec(b'0'..=u8::MAX, 250..260),
    ];
    for_all(IN_PROCESS, names, |bytes| {
        let text = OsStr::from_bytes(&bytes);
        let is_component = Path::new(text).components().eq([Component::Normal(text)]);
        let name = Name::new(text);
        assert_eq!(name.is_ok(), is_component && bytes.len() <= 255 && !bytes.contains(&0));
        if let Ok(name) = name {
            assert_eq!(name.as_os_str(), text);
            assert!(!name.to_string().contains(char::is_control));
            assert_eq!(serde_json::from_value::<Name>(serde_json::json!(name)).unwrap(), name);
        }
    });
}

/// What `status` reports as `field` once `key` is set to `typed`, unless that is refused.
fn setting(sandbox: &Sandbox, key: &str, field: &str, typed: &str) -> Option<Value> {
    let outcome = sandbox.run(&["config", "--", key, typed]);
    if outcome.code != 0 {
        outcome.exits(2).says(key);
        return None;
    }
    let value = sandbox.status()[field].take();
    sandbox.configure(key, sandbox.run(&["config", key]).ok().stdout.trim());
    assert_eq!(sandbox.status()[field], value, "{typed:?} is shown as another value");
    Some(value)
}

#[test]
fn sizes_are_exact_or_refused_as_too_large() {
    let sandbox = Sandbox::begin();
    let numbers = (prop_oneof![0..2000u128, 0..1u128 << 40], 0..100u128);
    let units = (0..4usize, select(vec!["", "iB", "B"]), " ?", any::<bool>());
    for_all(BY_COMMAND, (numbers, units), |((whole, cents), (power, suffix, space, is_lower))| {
        let typed = format!("{whole}.{cents:02}{space}{}{suffix}", ["K", "M", "G", "T"][power]);
        let typed = if is_lower { typed.to_lowercase() } else { typed };
        let unit = if suffix == "B" { 1000u128 } else { 1024 }.pow(power as u32 + 1);
        let bytes = u64::try_from((whole * 100 + cents) * unit / 100).ok();
        assert_eq!(setting(&sandbox, "max-size", "max_size", &typed), bytes.map(Value::from));
    });
}

#[test]
fn times_are_the_sum_of_their_parts() {
    let sandbox = Sandbox::begin();
    let units = select(vec![("s", 1), ("m", 60), ("M", 60), ("h", 3600), ("d", 86_400)]);
    for_all(BY_COMMAND, prop::collection::vec((1..5000u64, units), 1..3), |parts| {
        let typed = Vec::from_iter(parts.iter().map(|(count, (unit, _))| format!("{count}{unit}")));
        let seconds: u64 = parts.iter().map(|(count, (_, unit))| count * unit).sum();
        let read = setting(&sandbox, "max-age", "max_age_seconds", &typed.join(" "));
        assert_eq!(read.and_then(|value| value.as_f64()), Some(seconds as f64));
    });
}

#[test]
fn malformed_sizes_and_times_are_refused() {
    let sandbox = Sandbox::begin();
    let malformed = "-[1-9][GMs]|[1-9],[0-9][Gs]|[1-9]\\.[0-9]\\.[0-9][Gs]|[1-9][qxzé]|[GMs]|[1-9][0-9]{45}[Gs]| ?";
    for_all(BY_COMMAND, malformed, |typed| {
        assert_eq!(setting(&sandbox, "max-size", "max_size", &typed), None);
        assert_eq!(setting(&sandbox, "max-age", "max_age_seconds", &typed), None);
    });
}
