//! `events`.

use std::io::{self, Write};
use std::time::Duration;

use anyhow::Result;

use super::access::Access;
use super::{Globals, YES, output};
use crate::cache::requests;
use crate::os::has_hung_up;
use crate::store::{Event, EventKind, KeyUse};
use crate::units::{count, size};

pub(super) fn events(globals: &Globals, follow: bool) -> Result<u8> {
    let (access, mut out) = (Access::for_report(globals)?, output::stdout());
    loop {
        let events = access.ask(requests::Events {})?;
        for event in events {
            if globals.json {
                output::json_line(&mut out, &event)
            } else {
                writeln!(out, "{}", describe_event(&event))
            }?;
        }
        out.flush()?;
        // The pause ends early if the reader of a pipe has gone.
        if !follow || has_hung_up(io::stdout(), Duration::from_millis(50)) {
            return Ok(YES);
        }
    }
}

pub(super) fn describe_event(Event { time, pid, what }: &Event) -> String {
    let bytes = |size: &u64| count(*size, "byte");
    let mut text = match what {
        EventKind::Published { digest, size, .. } => format!("published {digest} {}", bytes(size)),
        EventKind::Fetched { digest, size } => format!("fetched {digest} {}", bytes(size)),
        EventKind::Rejected { expected, actual, size, uid } => {
            let writer = uid.map_or("the remote".to_owned(), |uid| format!("uid {uid}"));
            format!("rejected {expected} {} from {writer}, whose hash is {actual}", bytes(size))
        }
        EventKind::Uploaded { digest, kind } => format!("uploaded {digest} {kind}"),
        EventKind::UploadFailed { digest, kind, reason } => {
            format!("upload-failed {digest} {kind}: {reason:?}")
        }
        EventKind::Quarantined { digest, size, .. } => {
            format!("quarantined {digest} {}", bytes(size))
        }
        EventKind::Removed { digest, size, cause } => {
            format!("removed {digest} {}, {}", bytes(size), cause.name())
        }
        EventKind::Hit(used) => format!("hit {}, {}", describe_use(used), size(used.size)),
        EventKind::Miss(used) => format!("miss {}", describe_use(used)),
        EventKind::Saved(used) => format!("saved {}, {}", describe_use(used), size(used.size)),
        EventKind::Moved { kind, name, target, host, .. } => {
            let target = target.map_or("nothing".into(), |target| target.to_string());
            let host = host.as_ref().map_or(String::new(), |host| format!(" on {host:?}"));
            format!("moved {kind} {name:?} to {target}{host}")
        }
    };
    if let Some(actor) = what.actor() {
        text += &format!(", scope {:?}", actor.scope);
        text.extend(actor.job.iter().map(|job| format!(", job {job:?}")));
        text.extend(actor.uid.map(|uid| format!(", uid {uid}")));
    }
    let note = what.key_use().and_then(|used| used.note.as_ref());
    text.extend(note.map(|note| format!(": {}", note.replace(char::is_control, " "))));
    format!("{time} {text} [{pid}]")
}

fn describe_use(KeyUse { space, key, count: uses, fallback, .. }: &KeyUse) -> String {
    let key = key.as_ref().map_or(count(*uses, "key"), |key| format!("{key:?}"));
    let fallback =
        fallback.as_ref().map_or(String::new(), |key| format!(" by the fallback {key:?}"));
    format!("{space} {key}{fallback}")
}
