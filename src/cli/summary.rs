//! `summary`.

use std::collections::BTreeMap;
use std::io::Write;

use anyhow::Result;
use serde_json::json;

use super::access::Access;
use super::events::describe_event;
use super::scope::Purpose;
use super::status::{print_heading, print_rate};
use super::{Globals, YES, output};
use crate::cache::requests::Events;
use crate::names::{Scope, Space};
use crate::store::{Actor, Event, EventKind, Rights, SpaceCounts};
use crate::units::size;

/// Of the saves' events and the moves. JSON has all.
const MAX_LISTED: usize = 50;

pub(super) fn summary(globals: &Globals, job: Option<String>) -> Result<u8> {
    let context = globals.context(Purpose::Saves)?;
    let in_token = context.token.as_deref().and_then(Rights::claimed_by).map(|rights| rights.job);
    let own = in_token.into_iter().chain([context.clean_label()]).find(|job| !job.is_empty());
    // A job may have set DIGESTFS_SCOPE for all its commands.
    let is_typed = globals.scope.is_some() && globals.scope != std::env::var("DIGESTFS_SCOPE").ok();
    let job = job.or(own.filter(|_| !is_typed));
    let scope = (job.is_none() || is_typed).then_some(context.scope);
    let is_wanted = |actor: &Actor| {
        // A run of GitHub Actions stands for all its jobs.
        let rest =
            actor.job.as_ref().zip(job.as_ref()).and_then(|(own, job)| own.strip_prefix(job));
        (job.is_none() || rest.is_some_and(|rest| rest.is_empty() || rest.starts_with('/')))
            && scope.as_ref().is_none_or(|scope| {
                actor.scope.parse::<Scope>().is_ok_and(|it| scope.contains(&it))
            })
    };

    let mut events = Access::for_report(globals)?.ask(Events {})?;
    let (since, mut spaces) =
        (events.first().map(|it| it.time.clone()), BTreeMap::<String, SpaceCounts>::new());
    events.retain(|event| event.what.actor().is_some_and(is_wanted));
    for Event { what, .. } in &events {
        let Some(used) = what.key_use() else { continue };
        let sums = spaces.entry(used.space.clone()).or_default();
        let (number, bytes) = match what {
            EventKind::Hit(_) => (&mut sums.hits, &mut sums.hit_bytes),
            EventKind::Saved(_) => (&mut sums.writes, &mut sums.written_bytes),
            _ => (&mut sums.misses, &mut 0),
        };
        (*number, *bytes) = (number.saturating_add(used.count), bytes.saturating_add(used.size));
    }
    events.retain(|event| event.what.key_use().is_none_or(|used| used.space == Space::SAVES));

    let (scope, mut out) = (scope.map(|scope| scope.to_string()), output::stdout());
    if globals.json {
        let report = json!({ "job": job, "scope": scope, "since": since, "spaces": spaces, "events": events });
        return Ok(output::print_json(&report).map(|()| YES)?);
    }
    let subject = [job.map(|job| format!("job {job:?}")), scope.map(|it| format!("scope {it:?}"))];
    let subject = Vec::from_iter(subject.into_iter().flatten()).join(" in ");
    let since = since.map_or(String::new(), |time| format!(", whose log begins at {time}"));
    writeln!(out, "{subject} on this host{since}")?;
    print_heading(&mut out, &format!("{:>12} {:>7} {:>12}", "READ", "SAVES", "WRITTEN"))?;
    for (space, it) in &spaces {
        let last =
            format!("{:>12} {:>7} {:>12}", size(it.hit_bytes), it.writes, size(it.written_bytes));
        print_rate(&mut out, space, [it.hits, it.misses], &last)?;
    }
    let latest = &events[events.len().saturating_sub(MAX_LISTED)..];
    latest.iter().try_for_each(|event| writeln!(out, "{}", describe_event(event)))?;
    out.flush()?;
    Ok(YES)
}
