//! `pins` and `why`.

use std::ffi::OsStr;
use std::io::{self, Write};

use anyhow::{Result, bail};
use nix::unistd::User;

use super::access::Access;
use super::events::describe_event;
use super::locator::{Locator, Start};
use super::resolve::{Found, Reach};
use super::scope::Purpose;
use super::status::{describe_holder, describe_pin};
use super::{Globals, YES, output};
use crate::cache::{NameWriter, Why, WhyKey, requests};
use crate::names::Space;
use crate::units::size;

pub(super) fn pins(globals: &Globals) -> Result<u8> {
    let pins = Access::for_report(globals)?.ask(requests::Pins {})?;
    if globals.json {
        return Ok(output::print_json(&pins).map(|()| YES)?);
    }
    let mut out = output::stdout();
    let mut row = |[size, only, owner, expires, name]: [&str; 5]| {
        writeln!(out, "{size:>11}  {only:>11}  {owner:<12}  {expires:<24}  {name}")
    };
    if !pins.is_empty() {
        row(["SIZE", "ONLY HERE", "OWNER", "EXPIRES", "NAME"])?;
    }
    for used in &pins {
        let (owner, name) =
            (used.pin.uid.map_or("-".into(), user_name), used.pin.name.escape_debug());
        let expires = used.pin.expires.as_deref().unwrap_or("never");
        row([&size(used.size), &size(used.exclusive_bytes), &owner, expires, &name.to_string()])?;
    }
    out.flush()?;
    Ok(YES)
}

fn user_name(uid: u32) -> String {
    User::from_uid(uid.into()).ok().flatten().map_or(uid.to_string(), |user| user.name)
}

/// What is no ID is a save's key.
pub(super) fn why(globals: &Globals, subject: &OsStr, space: Option<Space>) -> Result<u8> {
    let (access, mut out) = (Access::for_transfer(globals)?, output::stdout());
    let locator = match (Locator::parse(subject), subject.to_str()) {
        (Ok(locator), _) if space.is_none() => locator,
        (_, Some(key)) => {
            let space = space.map_or_else(|| Space::SAVES.parse(), Ok)?;
            let job = globals.context(Purpose::of(&space))?;
            let why = access.ask(requests::WhyKey { job, space, key: key.into() })?;
            if globals.json {
                output::json_line(&mut out, &why)
            } else {
                print_key(&mut out, &why)
            }?;
            return Ok(out.flush().map(|()| YES)?);
        }
        _ => bail!("{subject:?} is no ID, and a key is UTF-8"),
    };
    let Found { id, whole } = access.locate(&locator, Reach::Remote)?;
    let why = access.ask(requests::Why { id, whole })?;
    let record = match &locator {
        Locator::Path(route) if let Start::Name(link) = &route.start => {
            access.ask(requests::GetName { link: link.clone(), local: true })?
        }
        _ => None,
    };
    let writer = record.filter(|it| it.target == whole).map(|it| NameWriter::of(&it, false));
    if globals.json {
        let mut report = serde_json::json!(why);
        report["name"] = serde_json::json!(writer);
        output::json_line(&mut out, &report)?;
    } else {
        print_why(&mut out, &why, writer)?;
    }
    Ok(out.flush().map(|()| YES)?)
}

fn describe_writer(NameWriter { written, host, job, uid, shared, .. }: &NameWriter) -> String {
    let parts = [
        written.as_ref().map(|time| format!("at {time}")),
        host.as_ref().map(|host| format!("on {host:?}")),
        job.as_ref().map(|job| format!("by job {job:?}")),
        uid.map(|uid| format!("as {}", user_name(uid))),
        (!shared).then(|| "privately".into()),
    ];
    let text = Vec::from_iter(parts.into_iter().flatten()).join(" ");
    if text.is_empty() { "on a host that did not say when".into() } else { text }
}

fn print_key(out: &mut impl Write, why: &WhyKey) -> io::Result<()> {
    let mut row = |label: &str, text: &str| writeln!(out, "{label:<10}{text}");
    row("key", &format!("{:?} in {}", why.key, why.space))?;
    row(
        "scopes",
        &Vec::from_iter(why.scopes.iter().map(|scope| format!("{scope:?}"))).join(", then "),
    )?;
    for write in &why.writes {
        let (label, verb) = match &*write.state {
            "live" => ("written", ""),
            "removed" => ("removed", ""),
            state => (state, "; written"),
        };
        row(
            label,
            &format!("{:?} in {:?}{verb} {}", write.key, write.scope, describe_writer(write)),
        )?;
    }
    if why.writes.is_empty() {
        row("written", "in none of those scopes, or privately by another user, or evicted since")?;
    }
    why.remote_error.iter().try_for_each(|error| row("remote", &format!("unknown: {error}")))?;
    why.events.iter().try_for_each(|event| row("event", &describe_event(event)))
}

fn print_why(out: &mut impl Write, why: &Why, writer: Option<NameWriter>) -> io::Result<()> {
    let mut row = |label: &str, text: &str| writeln!(out, "{label:<10}{text}");
    row("id", &why.id.to_string())?;
    writer.iter().try_for_each(|writer| row("named", &describe_writer(writer)))?;
    let here = match why {
        Why { local: true, .. } => format!("yes, in {}", size(why.size)),
        Why { packed: true, .. } => "yes, as packs".into(),
        Why { size: 0, .. } => "no".into(),
        _ => format!("in part, in {}", size(why.size)),
    };
    row("here", &here)?;
    why.last_used.iter().try_for_each(|time| row("used", time))?;
    let remote = match (why.remote, &why.remote_error) {
        (_, Some(error)) => format!("unknown: {error}"),
        (None, _) => "none is set".into(),
        (Some(true), _) => "has it".into(),
        (Some(false), _) if why.awaits_upload => {
            "lacks it; it waits for upload, so it is evicted last".into()
        }
        (Some(false), _) => "lacks it".into(),
    };
    row("remote", &remote)?;
    why.pins.iter().try_for_each(|pin| row("pin", &describe_pin(pin)))?;
    why.holders.iter().try_for_each(|holder| row("held", &describe_holder(holder)))?;
    why.mounts.iter().try_for_each(|path| row("mounted", &format!("at {path:?}")))?;
    match why.pins.is_empty() && why.holders.is_empty() && why.mounts.is_empty() {
        true if why.mapped => row("held", "by a process that has it mapped")?,
        true if why.size > 0 || why.packed => {
            row("kept", "by nothing; it stays until its room is needed")?
        }
        _ => {}
    }
    why.keys.iter().try_for_each(|key| row("save", key))?;
    why.events.iter().try_for_each(|event| row("event", &describe_event(event)))
}
