//! `pins` and `why`.

use std::io::{self, Write};

use anyhow::Result;
use nix::unistd::User;

use super::access::Access;
use super::locator::Locator;
use super::resolve::{Found, Reach};
use super::status::{describe_event, describe_holder, describe_pin};
use super::{Globals, YES, output};
use crate::cache::{Why, requests};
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

pub(super) fn why(globals: &Globals, id: &Locator) -> Result<u8> {
    let access = Access::for_transfer(globals)?;
    let Found { id, whole } = access.locate(id, Reach::Remote)?;
    let why = access.ask(requests::Why { id, whole })?;
    if globals.json { output::print_json(&why) } else { print_why(&why) }?;
    Ok(YES)
}

fn print_why(why: &Why) -> io::Result<()> {
    let mut out = output::stdout();
    let mut row = |label: &str, text: &str| writeln!(out, "{label:<10}{text}");
    row("id", &why.id.to_string())?;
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
    why.events.iter().try_for_each(|event| row("event", &describe_event(event)))?;
    out.flush()
}
