//! `pin`, `unpin` and `ref`.

use std::io::Write;
use std::time::Duration;

use anyhow::Result;
use serde_json::json;

use super::access::Access;
use super::args::Ref;
use super::locator::Locator;
use super::output::{self, Bar};
use super::resolve::{Found, Reach};
use super::scope::Purpose;
use super::{Globals, YES};
use crate::cache::Condition;
use crate::cache::requests::{GetName, Link, ListRefs, RemoveName, SetName};
use crate::clock;
use crate::error::err;
use crate::id::Name;
use crate::store::{IfAbsent, Record};

pub(super) fn pin(
    globals: &Globals,
    name: Name,
    id: &Locator,
    ttl: Option<Duration>,
) -> Result<u8> {
    let access = Access::open(globals, IfAbsent::Fail)?;
    let Found { id: target, whole } = access.locate(id, Reach::Fetch)?;
    let within = (target != whole).then(|| whole.digest());
    let request = SetName {
        job: globals.context(Purpose::Tools)?,
        link: Link::Pin(name),
        target,
        ttl,
        condition: Condition::None,
        within,
    };
    access.request(request, &Bar::new("fetching"))?;
    access.settle();
    Ok(YES)
}

pub(super) fn remove(globals: &Globals, link: Link, is_local: bool) -> Result<u8> {
    let access = Access::open(globals, IfAbsent::Fail)?.give_up_soon();
    access.ask(RemoveName { job: globals.context(Purpose::Tools)?, link, is_local })?;
    say_if_local(&access, is_local)?;
    access.settle();
    Ok(YES)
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
            let (link, target) = (Link::Ref(name.name), access.fetched(&id)?);
            let request = SetName {
                job: globals.context(Purpose::Tools)?,
                link: link.clone(),
                target,
                ttl: ttl.ttl,
                condition,
                within: None,
            };
            say_if_private(&link, access.request(request, &Bar::new("fetching"))?);
            let sent = if no_wait { Ok(()) } else { access.upload(&[], &[link.key()]) };
            access.settle();
            Ok(sent.map(|()| YES)?)
        }
        Ref::Rm { name, local } => remove(globals, Link::Ref(name.name), local),
        Ref::Get(name) => get(globals, &name.name),
        Ref::Ls => list(globals),
    }
}

pub(super) fn say_if_private(link: &Link, is_shared: bool) {
    if let (Link::Ref(name), false) = (link, is_shared) {
        log::warn!("the ref \"{name}\" stays on this host, since the mount has no --trust-users");
    }
}

pub(super) fn say_if_local(access: &Access, is_meant: bool) -> Result<()> {
    if !is_meant && access.only_reads()? {
        log::warn!(
            "other hosts keep it, since `upload` is false here; remove it on a host that uploads"
        );
    }
    Ok(())
}

fn describe(name: &Name, record: &Record) -> serde_json::Value {
    let (name, expires) = (name.as_os_str().to_string_lossy(), record.expires.map(clock::format));
    json!({ "name": name, "id": record.target, "uid": record.owner, "expires": expires })
}

fn get(globals: &Globals, name: &Name) -> Result<u8> {
    let access = Access::open(globals, IfAbsent::Fail)?;
    let record = access
        .ask(GetName { link: Link::Ref(name.clone()), local: false })?
        .ok_or_else(|| err!(Missing, "there is no ref \"{name}\""))?;
    if globals.json {
        output::print_json(&describe(name, &record))?;
    } else {
        writeln!(std::io::stdout(), "{}", record.target)?;
    }
    access.settle();
    Ok(YES)
}

fn list(globals: &Globals) -> Result<u8> {
    let mut refs = Access::open(globals, IfAbsent::Fail)?.ask(ListRefs {})?;
    refs.sort_by(|one, other| one.0.cmp(&other.0));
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
