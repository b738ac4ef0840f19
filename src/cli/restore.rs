//! `restore`.

use std::cell::Cell;
use std::{fs, io};

use anyhow::{Context, Result};
use serde::Serialize;

use super::access::Access;
use super::args::{Restoring, Subject};
use super::output::{self, Bar};
use super::search::Search;
use super::subject::print_save;
use super::{Globals, NO, YES};
use crate::cache::{Response, SaveRequest};
use crate::id::Id;
use crate::namespace::SaveKey;
use crate::store::IfAbsent;
use crate::transfer::save::Checked;
use crate::tree::save::Manifest;

/// What was taken, if anything.
#[derive(Default, Serialize)]
pub(super) struct Restored {
    pub id: Option<Id>,
    pub key: Option<SaveKey>,
    pub exact: bool,
    #[serde(skip)]
    pub have_sources_changed: bool,
}

pub(super) fn restore(globals: &Globals, subject: &Subject, restoring: &Restoring) -> Result<u8> {
    let key = subject.full_key(None)?;
    let restored = restore_from(globals, &key, subject, restoring)?;
    match (restored.id, &restored.key) {
        _ if globals.json => output::print_json(&restored)?,
        (Some(id), Some(key)) => print_save(id, key)?,
        _ => output::note(format_args!(
            "digestfs: there is no save for {:?}{}",
            key.as_str(),
            if restoring.fallback.is_empty() { "" } else { " or its fallbacks" }
        )),
    }
    Ok(if restored.exact { YES } else { NO })
}

pub(super) fn restore_from(
    globals: &Globals,
    key: &SaveKey,
    subject: &Subject,
    restoring: &Restoring,
) -> Result<Restored> {
    // On a new runner there is no store yet, which is a miss like any other.
    match fs::read_dir(globals.location()?)
        .map(|mut entries| entries.all(|it| it.is_ok_and(|it| it.file_name() == "lost+found")))
    {
        Ok(true) => return Ok(Restored::default()),
        Err(cause) if cause.kind() == io::ErrorKind::NotFound => return Ok(Restored::default()),
        _ => {}
    }
    let access = Access::open(globals, IfAbsent::Fail)?;
    let (mut search, selection) = (Search::new(&access), subject.selection(globals, &access)?);
    let have_sources_changed = Cell::new(false);
    let take = |search: &mut Search<'_>, key, is_prefix| match restoring.check {
        true => search.whole(key, is_prefix),
        false => search.first(key, is_prefix, |_, manifest, local| {
            let hold = |part| {
                Ok(matches!(
                    access.about_saves(SaveRequest::HoldPart(part), local)?,
                    Response::Found(true)
                ))
            };
            let checked = Checked::new(access.source(), manifest, &hold, &Bar::new("checking"))?;
            checked
                .restore(&selection, &Bar::new("restoring"))
                .map(|it| have_sources_changed.set(it))
        }),
    };
    let mut keys = std::iter::once((key, false))
        .chain(restoring.fallback.iter().map(|it| (it, it.is_prefix())));
    let taken =
        keys.find_map(|(key, is_prefix)| take(&mut search, key, is_prefix).transpose()).transpose();
    if let (Ok(taken), false) = (&taken, restoring.check) {
        let _ =
            access.about_saves(SaveRequest::Count(taken.as_ref().map(Manifest::stored_size)), true);
    }
    access.settle();
    let mut troubles = search.too_large.into_iter().chain(search.outage);
    let taken = taken.and_then(|taken| match taken {
        None => troubles.next().map_or(Ok(None), Err),
        taken => Ok(taken),
    });
    troubles.for_each(|trouble| log::warn!("not every save could be tried: {trouble}"));
    let taken = taken.with_context(|| format!("cannot restore {:?}", key.as_str()))?;
    Ok(taken.map_or_else(Restored::default, |manifest| Restored {
        id: Some(Id::Tree(manifest.tree.root.digest)),
        exact: manifest.key == *key,
        key: Some(manifest.key),
        have_sources_changed: have_sources_changed.get(),
    }))
}
