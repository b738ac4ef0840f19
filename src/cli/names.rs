//! `pin`, `unpin` and `ref`.

use std::io::Write;
use std::time::Duration;

use anyhow::Result;
use serde_json::json;

use super::access::Access;
use super::args::Ref;
use super::locator::Locator;
use super::output::{self, Bar};
use super::{Globals, YES};
use crate::cache::{Condition, NameWrite, Request, Response};
use crate::clock;
use crate::error::err;
use crate::id::Name;
use crate::namespace::{NameKey, Namespace};
use crate::store::{IfAbsent, Record};

pub(super) fn pin(
    globals: &Globals,
    name: Name,
    id: &Locator,
    ttl: Option<Duration>,
) -> Result<u8> {
    change(globals, |access| {
        let (key, target) =
            (NameKey::new(Namespace::PINS, name), access.resolver(false).fetched(id)?);
        Ok(Request::WriteName(NameWrite { key, target, ttl, condition: Condition::None }))
    })
}

pub(super) fn unpin(globals: &Globals, name: Name) -> Result<u8> {
    change(globals, |_| Ok(Request::RemoveName(NameKey::new(Namespace::PINS, name))))
}

pub(super) fn reference(globals: &Globals, command: Ref) -> Result<u8> {
    match command {
        Ref::Set { name, id, ttl, if_absent, if_current, no_wait } => {
            let access = Access::open(globals, IfAbsent::Fail)?.give_up_soon();
            let condition = match if_current {
                Some(current) => Condition::Is(access.resolve(&current)?),
                None if if_absent => Condition::Absent,
                None => Condition::None,
            };
            let (key, target) = (NameKey::new(Namespace::REFS, name.name), access.resolve(&id)?);
            let write = NameWrite { key: key.clone(), target, ttl: ttl.ttl, condition };
            access.request(Request::WriteName(write), &Bar::new("fetching"))?;
            let sent = if no_wait { Ok(()) } else { access.upload(&[], &[key]) };
            access.settle();
            Ok(sent.map(|()| YES)?)
        }
        Ref::Rm(name) => {
            change(globals, |_| Ok(Request::RemoveName(NameKey::new(Namespace::REFS, name.name))))
        }
        Ref::Get(name) => get(globals, &name.name),
        Ref::Ls => list(globals),
    }
}

fn change(globals: &Globals, request: impl FnOnce(&Access) -> Result<Request>) -> Result<u8> {
    let access = Access::open(globals, IfAbsent::Fail)?;
    access.request(request(&access)?, &Bar::new("fetching"))?;
    access.settle();
    Ok(YES)
}

fn read(access: &Access, name: &Name, local: bool) -> Result<Option<Record>> {
    match access.request(
        Request::ReadName { key: NameKey::new(Namespace::REFS, name.clone()), local },
        &(),
    )? {
        Response::Name(record) => Ok(record),
        _ => Ok(None),
    }
}

fn describe(name: &Name, record: &Record) -> serde_json::Value {
    let (name, expires) = (name.as_os_str().to_string_lossy(), record.expires.map(clock::format));
    json!({ "name": name, "id": record.target, "uid": record.owner, "expires": expires })
}

fn get(globals: &Globals, name: &Name) -> Result<u8> {
    let access = Access::open(globals, IfAbsent::Fail)?;
    let record =
        read(&access, name, false)?.ok_or_else(|| err!(Missing, "there is no ref \"{name}\""))?;
    if globals.json {
        output::print_json(&describe(name, &record))?;
    } else {
        writeln!(std::io::stdout(), "{}", record.target)?;
    }
    access.settle();
    Ok(YES)
}

fn list(globals: &Globals) -> Result<u8> {
    let access = Access::open(globals, IfAbsent::Fail)?;
    let mut refs = Vec::new();
    for name in access.ref_names()? {
        let name = Name::new(name)?;
        refs.extend(read(&access, &name, true)?.map(|record| (name, record)));
    }
    let mut out = output::stdout();
    if globals.json {
        output::json_line(
            &mut out,
            &Vec::from_iter(refs.iter().map(|(name, record)| describe(name, record))),
        )?;
    } else {
        refs.iter().try_for_each(|(name, record)| {
            output::sum_line(&mut out, record.target, name.as_os_str())
        })?;
    }
    out.flush()?;
    Ok(YES)
}
