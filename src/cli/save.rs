//! `save`.

use std::thread;

use anyhow::{Context, Result};
use serde::Serialize;

use super::access::Access;
use super::args::{Saving, Subject};
use super::job::{Job, Key, print_save};
use super::output::{self, Bar};
use super::search::Search;
use super::volumes::Overlays;
use super::{Globals, YES};
use crate::cache::Lookup;
use crate::cache::requests::{CheckSpace, FindSaves, MaySave, Probe, SendPart, SendSave, SetSave};
use crate::error::{ErrorKind, err};
use crate::files::save::{Capture, Captured, Exclusions, read_manifest};
use crate::id::Id;
use crate::names::SaveKey;
use crate::pack::{Manifest, unpacked_size};
use crate::parallel;
use crate::store::IfAbsent;

/// So many packs go up at once while the rest are made.
const SENT_AHEAD: usize = 16;

#[derive(Serialize)]
pub(super) struct Saved {
    pub id: Id,
    pub key: SaveKey,
    /// Of its files, and of its packs.
    size: u64,
    stored_bytes: u64,
    /// Whether other users and hosts see it.
    pub shared: bool,
    scope: String,
}

pub(super) fn save(globals: &Globals, subject: &Subject, saving: &Saving) -> Result<u8> {
    let (exclusions, access) = (
        Exclusions::new(&saving.exclude)?,
        Access::open(globals, IfAbsent::Create)?.give_up_soon(),
    );
    let job = Job::new(globals, subject, Some(&access))?;
    let saved = save_as(globals, &access, &job, &job.key(None)?, saving, &exclusions)?;
    if globals.json { output::print_json(&saved) } else { print_save(saved.id, &saved.key) }?;
    Ok(YES)
}

pub(super) fn save_as(
    globals: &Globals,
    access: &Access,
    job: &Job<'_>,
    Key { plain, bound, inputs, .. }: &Key,
    saving: &Saving,
    exclusions: &Exclusions,
) -> Result<Saved> {
    let saved = thread::scope(|scope| {
        let may_share = access.ask(MaySave { job: job.context.clone() })?;
        if may_share && job.is_scope_a_guess {
            anyhow::bail!(
                "this checkout is another user's, and nothing says whose job it is; give --scope or DIGESTFS_TOKEN, or keep the CI's variables with `sudo -E`"
            );
        }
        let (mut search, is_doubted) =
            (Search::new(access, &job.context), job.has_met_outage.get());
        // A silent remote gets its ten seconds once in a job, and a daemon's uploads would give it more.
        let needs_remote = saving.if_absent || may_share && !saving.no_wait;
        if needs_remote && (is_doubted || matches!(access, Access::Mounted(_))) {
            let answer = access.ask(Probe { is_doubted });
            search.outage = answer.err().filter(|error| error.kind() == ErrorKind::Unavailable);
        }
        for key in [plain, bound].into_iter().filter(|_| saving.if_absent) {
            if search.first(key, false, |save, _, local| access.check_whole(save, local))?.is_some()
            {
                return Err(err!(Conflict, "the key has a save already").into());
            }
        }
        let (import, overlays) = (access.import(true)?, Overlays::open(globals, Some(access)).ok());
        let (stored, unsent) = crossbeam_channel::unbounded();
        if may_share && !saving.no_wait && search.outage.is_none() {
            let (parts, job) = (unsent.clone(), job.context.clone());
            let send = move |part| access.ask(SendPart { job: job.clone(), part });
            // The upload at the end makes up for whatever fails here.
            let _ = thread::Builder::new()
                .spawn_scoped(scope, || parallel::for_each(SENT_AHEAD, parts, send));
        }
        let capture = Capture {
            sink: &*import,
            source: access.source(),
            check_space: &|bytes| match access.ask(CheckSpace { bytes }) {
                Err(error) if error.kind() == ErrorKind::Full => Err(error),
                // Without an answer, the writes will tell.
                _ => Ok(()),
            },
            selection: &job.selection,
            exclusions,
            index: &job.index,
            earlier: &similar_saves(access, job, plain)?,
            on_stored: &|part| _ = stored.send(part),
            volumes: overlays.as_ref().map(|it| it as _),
            progress: &Bar::new("saving"),
        };
        let captured = capture.run([plain, bound], saving.ttl, inputs.clone());
        drop(stored);
        unsent.into_iter().for_each(drop);
        let Captured { digest, manifest } = captured?;
        let key = &manifest.key;
        // This save's packs may have made those whole again, here but not on the remote.
        let only_over = saving.if_absent.then(|| search.tried.drain().collect());
        let shared = access.ask(SetSave { job: job.context.clone(), save: digest, only_over })?;
        job.store_index(access);
        // The import still keeps every part from eviction.
        if !shared {
            log::warn!(
                "the save is private: only this user restores it, and only on this host; to share it, give a valid token as DIGESTFS_TOKEN"
            );
        } else if access.only_reads()? {
            log::warn!("the save stays on this host, since `upload` is false in its store");
        } else if !saving.no_wait {
            upload(access, job, key, search.outage)?;
        }
        anyhow::Ok(Saved {
            id: Id::Tree(manifest.tree.root.digest),
            key: key.clone(),
            size: unpacked_size(&manifest.files),
            stored_bytes: manifest.stored_size(),
            shared,
            scope: job.context.scope.to_string(),
        })
    });
    access.settle();
    saved.with_context(|| format!("cannot save {:?}", plain.as_str()))
}

fn similar_saves(access: &Access, job: &Job<'_>, key: &SaveKey) -> Result<Vec<Manifest>> {
    let (found, _) = access.ask(FindSaves {
        job: job.context.clone(),
        key: key.clone(),
        lookup: Lookup::Similar,
        local: true,
    })?;
    Ok(found.into_iter().filter_map(|save| read_manifest(access.source(), save).ok()).collect())
}

fn upload(
    access: &Access,
    job: &Job<'_>,
    key: &SaveKey,
    outage: Option<crate::Error>,
) -> Result<()> {
    let bar = Bar::new("uploading");
    let send = || access.request(SendSave { job: job.context.clone(), key: key.clone() }, &bar);
    match outage.map_or_else(send, Err) {
        Err(error) if error.kind() == ErrorKind::Unavailable => {
            bar.aside(|| {
                log::warn!(
                    "the save stays queued for a mount or `digestfs push` to upload: {error}"
                )
            });
        }
        sent => sent?,
    }
    Ok(())
}
