//! `cached`.

use std::collections::{BTreeSet, HashSet};
use std::ffi::OsString;
use std::time::{Duration, Instant, SystemTime};
use std::{io, thread};

use anyhow::{Context, Result};
use serde_json::json;

use super::access::Access;
use super::args::Cached;
use super::child::{self, Ended};
use super::job::{Job, Key};
use super::restore::Taken;
use super::save::save_as;
use super::search::Search;
use super::volumes::Overlays;
use super::{Globals, YES, complain, output};
use crate::cache::JobContext;
use crate::cache::requests::LockKey;
use crate::error::{Error, ErrorKind};
use crate::files::save::{Exclusions, Restore, read_manifest};
use crate::names::SaveKey;
use crate::pack::{Input, Manifest};
use crate::store::IfAbsent;
use crate::tree::Owner;
use crate::{clock, failpoint};

/// For another job that is making the same key.
const MAX_WAIT: Duration = Duration::from_secs(600);
/// How many of the inputs that differ a miss names.
const MAX_NAMED: usize = 10;

/// Standard output is the command's, so what the cache did goes to standard error.
pub(super) fn cached(globals: &Globals, arguments: &Cached) -> Result<u8> {
    let Cached { subject, restoring, saving, command, read_only, .. } = arguments;
    let exclusions = Exclusions::new(&saving.exclude)?;
    let access = match read_only {
        true => Access::if_present(globals),
        false => Access::open(globals, IfAbsent::Create).map(Some),
    };
    let access = access
        .inspect_err(|error| log::warn!("going on with no cache: {error:#}"))
        .ok()
        .flatten()
        .map(Access::give_up_soon);
    let read_only = &(*read_only || globals.objection.is_some());
    let job = Job::new(globals, subject, access.as_ref())?;
    // Before the command, which may change the files that the key is made from.
    let key = job.key(Some((command, &exclusions)))?;
    let overlays =
        restoring.mount.then(|| Overlays::for_mounting(globals, access.as_ref())).flatten();
    let (restore, mut claim) = (restoring.of(&job, &key, false, overlays.as_ref()), None);
    restore.clean_up()?;
    // The access ends here, and with it the holds on what was restored.
    let taken = access.filter(|_| !arguments.refresh).map_or(Ok(Taken::default()), |access| {
        let mut search = Search::new(&access, &job.context);
        let mut taken = look_up(globals, arguments, (&restore, &key), &mut search, &mut claim);
        // The command runs all the same, so it is no hit.
        if let Some(taken) = taken.as_mut().ok().filter(|it| it.exact && !it.restored.is_equal) {
            (taken.stored_size, search.reason) =
                (None, Some("a path has more than the save".into()));
        }
        restoring
            .conclude((&job, &key.plain), search, taken)
            .with_context(|| format!("cannot restore {:?}", key.plain.as_str()))
    });
    let taken = match taken {
        Err(error) if restore.is_partial.get() => return Err(error),
        taken => taken.inspect_err(|error| log::warn!("{error:#}")).unwrap_or_default(),
    };
    if let (Some(id), Some(key), false) = (taken.id, &taken.key, globals.json) {
        let verb = if restoring.check { "found" } else { "restored" };
        output::note(format_args!("digestfs: {verb} {id}  {key}"));
    }

    let is_hit = taken.exact && taken.restored.is_equal;
    let (mut code, mut saved) = (YES, None);
    if !is_hit {
        let emptied = restore.empty(&exclusions, &taken.restored, !taken.exact);
        let emptied = emptied.context("cannot empty the paths for the command")?;
        // A command may do something else with a directory that exists, as `cp -r` and make do.
        restore.mount_empty(false);
        let ended = run(command, restoring.owner);
        let save = || {
            (key.tracked
                .check_unchanged(&job.index)
                .and_then(|()| restore.check_made(&exclusions, &emptied)))
            .with_context(|| format!("not saving {:?}", key.plain.as_str()))?;
            save_as(
                globals,
                &Access::open(globals, IfAbsent::Create)?.give_up_soon(),
                &job,
                &key,
                saving,
                &exclusions,
            )
        };
        // A command that was told to stop may well exit with 0. And the key's own save, made where no other
        // work lay in its paths, is better than this one would be.
        if ended.code == YES && !ended.was_signalled && !taken.exact && !read_only {
            let is_trouble = |error: &anyhow::Error| {
                error.downcast_ref().map(Error::kind) != Some(ErrorKind::Conflict)
            };
            saved = save()
                .inspect_err(|error| {
                    if is_trouble(error) {
                        log::warn!("{error:#}")
                    }
                })
                .ok();
        }
        code = ended.code;
    }
    drop(claim);
    if globals.json {
        let used = saved.as_ref().map(|it| &it.key).or(taken.key.as_ref().filter(|_| taken.exact));
        let report = json!({ "key": used.unwrap_or(&key.plain), "restored": taken, "ran": !is_hit, "saved": saved });
        output::print_json(&report)
            .unwrap_or_else(|error| log::warn!("cannot print the report: {error}"));
    } else if let Some(saved) = saved {
        let how = if saved.shared { "" } else { " privately" };
        output::note(format_args!("digestfs: saved{how} {}  {}", saved.id, saved.key));
    }
    Ok(code)
}

/// Restores the key, which may take a wait for the job that is making it. On a miss, `claim` makes other
/// jobs wait for this one, and a fallback is restored.
fn look_up(
    globals: &Globals,
    Cached { subject, restoring, read_only, .. }: &Cached,
    (restore, key): (&Restore<'_>, &Key),
    search: &mut Search<'_>,
    claim: &mut Option<Access>,
) -> crate::Result<Taken> {
    let (keys, mut deadline) = ([&key.plain, &key.bound], clock::now() + MAX_WAIT);
    let newest = loop {
        let taken = restoring.take(restore, search, &keys, &[])?;
        if taken.exact {
            return Ok(taken);
        }
        let newest = newest_save(search, &subject.key);
        // A save that will be bound to one path is of no use to a job at another.
        let wanted = keys[usize::from(newest.as_ref().is_some_and(|it| !it.bound.is_empty()))];
        let (claimed, has_waited) = claim_key(globals, search.job, wanted, deadline);
        let is_new = |key: &&SaveKey| {
            search
                .find(key, false, true)
                .is_ok_and(|saves| saves.iter().any(|it| !search.tried.contains(it)))
        };
        if !has_waited && !keys.iter().any(is_new) {
            *claim = claimed.filter(|_| !read_only);
            break newest;
        }
        // Only once, or jobs whose command fails would run one after the other.
        deadline = if has_waited { SystemTime::UNIX_EPOCH } else { deadline };
    };
    let reason = explain(key, newest);
    let explained = reason.as_ref().map_or(String::new(), |reason| format!("; {reason}"));
    let place = if search.outage.is_some() { " on this host" } else { "" };
    output::note(format_args!("digestfs: there is no save for {}{place}{explained}", key.plain));
    search.reason = search.reason.take().or(reason);
    restoring.take(restore, search, &[], &restoring.fallback)
}

/// Gives what keeps the claim, and whether another job had it first.
fn claim_key(
    globals: &Globals,
    job: &JobContext,
    key: &SaveKey,
    deadline: SystemTime,
) -> (Option<Access>, bool) {
    let Ok(access) = Access::open(globals, IfAbsent::Fail) else { return (None, false) };
    let (began, mut has_waited) = (Instant::now(), false);
    while access.ask(LockKey { job: job.clone(), key: key.clone() }).is_ok_and(|is_free| !is_free)
        && clock::now() < deadline
    {
        if !std::mem::replace(&mut has_waited, true) {
            output::note(format_args!("digestfs: waiting for the job that is making {key}"));
            failpoint::reach("key-awaited");
        }
        thread::sleep(
            (began.elapsed() / 8).clamp(Duration::from_millis(5), Duration::from_millis(250)),
        );
    }
    (Some(access), has_waited)
}

/// The last that `cached` has saved under `typed` and any hash.
fn newest_save(search: &Search<'_>, typed: &SaveKey) -> Option<Manifest> {
    let saves = search.find(typed, true, search.outage.is_some() || !typed.is_prefix()).ok()?;
    let mut manifests =
        saves.into_iter().filter_map(|save| read_manifest(search.access.source(), save).ok());
    manifests.find(|manifest| !manifest.inputs.is_empty() && manifest.key.is_hashed(typed))
}

fn explain(key: &Key, newest: Option<Manifest>) -> Option<String> {
    let newest = newest?;
    let set = |inputs: &[Input]| {
        HashSet::<_>::from_iter(inputs.iter().map(|it| (it.name.clone(), it.hash)))
    };
    let (now, then) = (set(&key.inputs), set(&newest.inputs));
    let names = BTreeSet::from_iter(
        now.symmetric_difference(&then).map(|(name, _)| name.escape_debug().to_string()),
    );
    let more = if names.len() > MAX_NAMED {
        format!(", and {} more", names.len() - MAX_NAMED)
    } else {
        String::new()
    };
    match newest.bound.first() {
        _ if !names.is_empty() => {
            let named = Vec::from_iter(names.into_iter().take(MAX_NAMED)).join(", ");
            Some(format!("since the newest save, these differ: {named}{more}"))
        }
        Some(path) if newest.key != key.bound => {
            Some(format!("the newest save works only at {path:?}"))
        }
        _ => None,
    }
}

/// One that cannot start has the exit code that a shell gives.
fn run(command: &[OsString], user: Option<Owner>) -> Ended {
    child::run(command, user).unwrap_or_else(|error| {
        complain(&error);
        let is_absent = error.downcast_ref().map(io::Error::kind) == Some(io::ErrorKind::NotFound);
        Ended { code: if is_absent { 127 } else { 126 }, was_signalled: false }
    })
}
