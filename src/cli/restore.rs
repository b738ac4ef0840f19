//! `restore`.

use std::cell::Cell;
use std::path::Path;

use anyhow::{Context, Result};
use serde::Serialize;

use super::access::Access;
use super::args::{Restoring, Subject};
use super::job::{Job, Key, print_save};
use super::output::{self, Bar};
use super::search::Search;
use super::volumes::Overlays;
use super::{Globals, NO, YES};
use crate::cache::requests::{CountRestore, FreeDisk, HoldLocal, HoldPart};
use crate::digest::Blob;
use crate::files::Source;
use crate::files::save::{Parts, Policy, Restore, Restored};
use crate::id::Id;
use crate::names::SaveKey;
use crate::pack::Manifest;

/// What was taken, if anything.
#[derive(Default, Serialize)]
pub(super) struct Taken {
    pub id: Option<Id>,
    pub key: Option<SaveKey>,
    pub exact: bool,
    #[serde(skip)]
    pub restored: Restored,
    #[serde(skip)]
    pub stored_size: Option<u64>,
}

pub(super) fn restore(
    globals: &Globals,
    subject: &Subject,
    restoring: &Restoring,
    allow_miss: bool,
) -> Result<u8> {
    // On a new runner there is no store yet, which is a miss like any other.
    let access = Access::if_present(globals)?;
    let job = Job::new(globals, subject, access.as_ref())?;
    let key = job.key(None)?;
    let overlays =
        restoring.mount.then(|| Overlays::for_mounting(globals, access.as_ref())).flatten();
    let (restore, key) =
        (restoring.of(&job, &key, !subject.sources.is_empty(), overlays.as_ref()), &key.plain);
    let take = || {
        if !restoring.check {
            restore.clean_up()?;
        }
        let Some(access) = &access else { return Ok(Taken::default()) };
        let mut search = Search::new(access, &job.context);
        let taken = restoring.take(&restore, &mut search, &[key], &restoring.fallback);
        restoring.conclude((&job, key), search, taken)
    };
    let taken = take().with_context(|| format!("cannot restore {:?}", key.as_str()))?;
    if taken.id.is_none() {
        restore.mount_nothing()?;
    }
    match (taken.id, &taken.key) {
        _ if globals.json => output::print_json(&taken)?,
        (Some(id), Some(key)) => print_save(id, key)?,
        _ => output::note(format_args!(
            "digestfs: there is no save for {:?}{}",
            key.as_str(),
            if restoring.fallback.is_empty() { "" } else { " or its fallbacks" }
        )),
    }
    Ok(if taken.exact || allow_miss { YES } else { NO })
}

impl Restoring {
    pub fn of<'a>(
        &self,
        job: &'a Job<'_>,
        key: &'a Key,
        relocates: bool,
        overlays: Option<&'a Overlays>,
    ) -> Restore<'a> {
        let policy = match (self.exact, self.merge) {
            (true, _) => Policy::All,
            (_, true) => Policy::None,
            _ => Policy::Outputs,
        };
        Restore {
            selection: &job.selection,
            index: &job.index,
            policy,
            relocates,
            inputs: &key.inputs,
            is_partial: false.into(),
            volumes: overlays.map(|it| it as _),
            owner: self
                .owner
                .filter(|_| rustix::process::geteuid().is_root())
                .map(|it| (it.uid, it.gid)),
        }
    }

    /// Restores the first save that is of use: under one of `keys`, or else under one of `fallbacks`.
    pub fn take(
        &self,
        restore: &Restore<'_>,
        search: &mut Search<'_>,
        keys: &[&SaveKey],
        fallbacks: &[SaveKey],
    ) -> crate::Result<Taken> {
        let (access, restored) =
            (search.access, Cell::new(Restored { is_equal: true, ..Restored::default() }));
        let take = |save, manifest: &Manifest, local| match self.check {
            true => restore.check(manifest).and_then(|()| access.check_whole(save, local)),
            false => restore
                .run(manifest, &Reach { access, local }, &Bar::new("restoring"))
                .map(|it| restored.set(it)),
        };
        let all = keys
            .iter()
            .map(|&key| (key, false))
            .chain(fallbacks.iter().map(|it| (it, it.is_prefix())));
        for (key, is_prefix) in all {
            if let Some(manifest) = search.first(key, is_prefix, take)? {
                return Ok(Taken {
                    id: Some(Id::Tree(manifest.tree.root.digest)),
                    exact: keys.contains(&&manifest.key),
                    stored_size: Some(manifest.stored_size()),
                    key: Some(manifest.key),
                    restored: restored.take(),
                });
            }
        }
        if let Some(whole) = fallbacks.iter().find(|it| !it.is_prefix()) {
            log::warn!(
                "the fallback {:?} names one whole key; for the newest save that begins so, end it in - or /",
                whole.as_str()
            );
        }
        Ok(Taken::default())
    }

    /// Counts the hit or the miss. Having taken nothing is an error if not every save could be tried.
    pub fn conclude(
        &self,
        (job, key): (&Job<'_>, &SaveKey),
        search: Search<'_>,
        taken: crate::Result<Taken>,
    ) -> crate::Result<Taken> {
        let access = search.access;
        if let (Ok(taken), false) = (&taken, self.check) {
            let fallback = taken.key.clone().filter(|_| !taken.exact);
            let restored = taken.stored_size.map(|size| crate::cache::Restored { size, fallback });
            let trouble = search.outage.as_ref().or(search.too_large.as_ref());
            let note = trouble
                .map(ToString::to_string)
                .or(search.reason)
                .filter(|_| !taken.exact || restored.is_none());
            // A request through a mount has a limit.
            let note = note.map(|note| format!("{note:.1000}"));
            let _ = access.ask(CountRestore {
                job: job.context.clone(),
                key: key.clone(),
                restored,
                note,
            });
            taken.id.inspect(|_| job.store_index(access));
        }
        job.has_met_outage.set(search.outage.is_some());
        access.settle();
        let mut troubles = search.too_large.into_iter().chain(search.outage);
        let taken = taken.and_then(|taken| match taken.id {
            None => troubles.next().map_or(Ok(taken), Err),
            Some(_) => Ok(taken),
        });
        troubles.for_each(|trouble| log::warn!("not every save could be tried: {trouble}"));
        taken
    }
}

/// The cache, with or without its remote.
struct Reach<'a> {
    access: &'a Access,
    local: bool,
}

impl Parts for Reach<'_> {
    fn source(&self) -> &dyn Source {
        self.access.source()
    }

    fn hold_local(&self, part: Blob) -> bool {
        self.access.ask(HoldLocal { id: part.digest.into() }).unwrap_or(false)
    }

    fn hold(&self, part: Blob) -> crate::Result<bool> {
        self.access.ask(HoldPart { part, local: self.local })
    }

    fn free_disk(&self, path: &Path, bytes: u64) -> bool {
        let ask = |disk| self.access.ask(FreeDisk { disk, bytes }).unwrap_or(false);
        // The cache knows its disk by the free space, which any write or eviction may change under the request.
        (0..5).any(|_| rustix::fs::statvfs(path).is_ok_and(|disk| ask(disk.into())))
    }
}
