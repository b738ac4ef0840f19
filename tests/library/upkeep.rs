//! `push`, `gc`, `verify` and `repair`.

use std::time::Duration;

use digestfs::{ErrorKind, GcOptions};

use crate::servers::Fault;
use crate::support::Blob;
use crate::{begin, begin_with_remote, failure, name, offer, put, read};

#[test]
fn push_empties_the_queue_and_reports_a_refusal_once() {
    let (sandbox, cache, server) = begin_with_remote();
    let (taken, refused) = (put(&cache, "taken"), put(&cache, "refused"));
    server.fail("PUT", &refused.to_string(), Fault::Status(413));
    assert_eq!(failure(cache.push()), ErrorKind::Refused);
    assert_eq!(server.entry(&format!("/cas/{taken}")).unwrap(), b"taken");
    assert_eq!(sandbox.status()["upload_queue"], 0);
    cache.push().unwrap();
}

#[test]
fn gc_evicts_to_a_size_and_says_what_stays() {
    let (_sandbox, cache) = begin();
    let (loose, pinned) = (put(&cache, "loose"), put(&cache, "pinned"));
    cache.pin(&name("pin"), pinned, None).unwrap();
    let _held = cache.put(&b"held"[..], None).unwrap();
    let mut options = GcOptions::default();
    assert_eq!(cache.gc(&options).unwrap().removed_objects, 0);
    options.max_size = Some(1);
    for dry_run in [true, false] {
        options.dry_run = dry_run;
        let report = cache.gc(&options).unwrap();
        assert_eq!((report.removed_objects, cache.has(loose).unwrap()), (1, dry_run));
        let sizes = [report.freed_bytes, report.pinned_bytes, report.held_bytes];
        assert!(!sizes.contains(&0) && report.broken_pins.is_empty(), "{report:?}");
        assert_eq!(report.shortfall_bytes, report.usage_bytes - 1);
    }
}

#[test]
fn gc_evicts_by_age() {
    let (sandbox, cache) = begin();
    let (old, young) = (put(&cache, "old"), put(&cache, "young"));
    let file = sandbox.object_file(&old.to_string());
    sandbox.shell(&format!("touch -d '3 days ago' {file:?}")).ok();
    let mut options = GcOptions::default();
    options.max_age = Some(Duration::from_secs(86_400));
    assert_eq!(cache.gc(&options).unwrap().removed_objects, 1);
    assert!(!cache.has(old).unwrap() && cache.has(young).unwrap());
}

#[test]
fn verify_finds_damage_and_changes_nothing() {
    let ((sandbox, cache), blob) = (begin(), Blob::of("text"));
    sandbox.put(&blob);
    let clean = cache.verify().unwrap();
    assert_eq!((clean.objects, clean.bytes, clean.findings.len()), (1, 4, 0));
    sandbox.damage(&blob.hex);
    let report = cache.verify().unwrap();
    let [finding] = &report.findings[..] else { panic!("{report:?}") };
    assert_eq!((finding.code, finding.repaired), ("damaged-object", false));
    assert!(finding.path.ends_with(&blob.hex) && finding.cure.contains("repair"), "{finding:?}");
    assert!(sandbox.stores(&blob) && report.quarantined.is_empty());
}

#[test]
fn repair_quarantines_damage_and_fetches_what_a_pin_has_lost() {
    let ((sandbox, cache, server), blob) = (begin_with_remote(), Blob::of("text"));
    let digest = offer(&server, &blob);
    cache.pin(&name("pin"), digest.into(), None).unwrap();
    sandbox.damage(&blob.hex);
    let findings = cache.repair().unwrap().findings;
    assert!(!findings.is_empty() && findings.iter().all(|it| it.repaired), "{findings:?}");
    let after = cache.verify().unwrap();
    assert_eq!((after.objects, after.findings.len(), after.quarantined.len()), (1, 0, 1));
    assert_eq!(read(&cache, digest), b"text");
}
