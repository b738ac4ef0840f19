//! Whether the files, the usage, the counters and the events of a store agree.

use std::collections::BTreeSet;
use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use serde_json::{Value, json};

use crate::support::Sandbox;

pub type Verdict = Result<(), String>;

pub fn same<T: PartialEq + std::fmt::Debug>(what: &str, found: T, expected: T) -> Verdict {
    match found == expected {
        true => Ok(()),
        false => Err(format!("{what}: found {found:?}, expected {expected:?}")),
    }
}

fn children(directory: &Path) -> Vec<PathBuf> {
    fs::read_dir(directory).into_iter().flatten().flatten().map(|entry| entry.path()).collect()
}

fn disk_of(path: &Path) -> u64 {
    let own = fs::symlink_metadata(path).map_or(0, |meta| meta.blocks() * 512);
    own + children(path).iter().map(|child| disk_of(child)).sum::<u64>()
}

/// An event's kind, with the cause of a removal: `removed:max-size`.
fn label(event: &Value) -> String {
    let kind = event["event"].as_str().unwrap();
    event["cause"].as_str().map_or(kind.to_owned(), |cause| format!("{kind}:{cause}"))
}

/// The labels of the events about one digest, in order.
pub fn story_of(events: &[Value], hex: &str) -> String {
    let about = events.iter().filter(|event| event["digest"] == hex || event["expected"] == hex);
    Vec::from_iter(about.map(label)).join(" ")
}

/// The objects that `events` leave in the store. Each must arrive and leave by turns.
fn replay(events: &[Value]) -> Result<BTreeSet<String>, String> {
    let mut present = BTreeSet::new();
    for event in events {
        let digest = event["digest"].as_str().unwrap_or_default();
        let is_possible = match event["event"].as_str().unwrap() {
            "published" | "fetched" => present.insert(digest.to_owned()),
            "removed" | "quarantined" => present.remove(digest),
            _ => true,
        };
        if !is_possible {
            return Err(format!("out of turn: {event}"));
        }
    }
    Ok(present)
}

/// For a store in which nothing is being written.
pub fn balance(sandbox: &Sandbox, events: &[Value]) -> Verdict {
    let (status, store) = (sandbox.status(), &sandbox.store);
    let figure = |name: &str, expected: u64| same(name, &status[name], &json!(expected));

    let shards = children(&store.join("cas"));
    let files = shards.iter().flat_map(|shard| children(shard));
    let objects = files.map(|file| file.file_name().unwrap().to_str().unwrap().to_owned());
    let objects = BTreeSet::from_iter(objects);
    figure("objects", objects.len() as u64)?;
    same("the objects that the events leave", replay(events)?, objects)?;

    let flat = ["pins", "refs", "saves", "prefixes", "indexes", "purges", "quarantine", "uploads"]
        .map(|name| store.join(name));
    let counted = shards.into_iter().chain(children(&store.join("ac"))).chain(flat);
    figure("usage_bytes", counted.map(|directory| disk_of(&directory)).sum())?;
    same("staged files", sandbox.staged_files(), Vec::new())?;
    for nothing in ["staged_bytes", "held_bytes", "shortfall_bytes", "upload_queue"] {
        figure(nothing, 0)?;
    }

    let count = |kind: &str| events.iter().filter(|event| label(event) == kind).count() as u64;
    for kind in ["published", "rejected", "fetched", "uploaded", "quarantined"] {
        figure(kind, count(kind))?;
    }
    figure("failed_uploads", count("upload-failed"))?;
    status["removed"].as_object().unwrap().iter().try_for_each(|(cause, removed)| {
        same(cause, removed, &json!(count(&format!("removed:{cause}"))))
    })
}
