//! `cached`.

use std::ffi::OsString;
use std::io;

use anyhow::Result;
use serde_json::json;

use super::args::{Restoring, Saving, Subject};
use super::restore::{Restored, restore_from};
use super::save::save_as;
use super::{Globals, YES, child, complain, output};
use crate::error::{Error, ErrorKind};
use crate::transfer::save::Exclusions;

/// Standard output is the command's, so what the cache did goes to standard error.
pub(super) fn cached(
    globals: &Globals,
    subject: &Subject,
    restoring: &Restoring,
    saving: &Saving,
    command: &[OsString],
) -> Result<u8> {
    // Before the command, which may change the files that the key is made from.
    let (key, exclusions) = (subject.full_key(Some(command))?, Exclusions::new(&saving.exclude)?);
    let restored = restore_from(globals, &key, subject, restoring).unwrap_or_else(|error| {
        log::warn!("{error:#}");
        Restored::default()
    });
    if let (Some(id), Some(key), false) = (restored.id, &restored.key, globals.json) {
        let verb = if restoring.check { "found" } else { "restored" };
        output::note(format_args!("digestfs: {verb} {id}  {key}"));
    }
    if restored.exact && restored.have_sources_changed {
        log::warn!(
            "the sources have changed, but the key has not, so nothing is run; add --key-from"
        );
    }
    let code = if restored.exact { YES } else { child::run(command).unwrap_or_else(not_started) };
    let saved = (!restored.exact && code == YES)
        .then(|| save_as(globals, &key, subject, saving, &exclusions));
    let saved = saved.transpose().unwrap_or_else(|error| {
        if error.downcast_ref().map(Error::kind) != Some(ErrorKind::Conflict) {
            log::warn!("{error:#}");
        }
        None
    });
    if globals.json {
        let report =
            json!({ "key": key, "restored": restored, "ran": !restored.exact, "saved": saved });
        output::print_json(&report)
            .unwrap_or_else(|error| log::warn!("cannot print the report: {error}"));
    } else if let Some(saved) = saved {
        output::note(format_args!("digestfs: saved {}  {}", saved.id, saved.key));
    }
    Ok(code)
}

/// The exit code that a shell gives.
fn not_started(error: anyhow::Error) -> u8 {
    complain(&error);
    match error.downcast_ref().map(io::Error::kind) {
        Some(io::ErrorKind::NotFound) => 127,
        _ => 126,
    }
}
