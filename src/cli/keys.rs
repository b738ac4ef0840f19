//! `key`.

use std::io::Write;

use anyhow::Result;

use super::access::Access;
use super::args::Key;
use super::names::say_if_local;
use super::scope::Purpose;
use super::{Globals, YES, output};
use crate::cache::requests::{ListKeys, Purge, RemoveKey};
use crate::names::Space;
use crate::store::IfAbsent;
use crate::units::{age, size};

pub(super) fn key(globals: &Globals, command: Key) -> Result<u8> {
    let access = Access::open(globals, IfAbsent::Fail)?.give_up_soon();
    let (Key::Ls { space, .. } | Key::Rm { space, .. }) = &command;
    let space = space.space.clone();
    let job = globals.context(Purpose::of(&space))?;
    let prefix = match command {
        Key::Ls { prefix, .. } => prefix,
        Key::Rm { key, all, local, .. } => {
            let (key, scope) = (key.unwrap_or_default(), job.scope.clone());
            if all {
                access.ask(Purge { job, space, prefix: key })?;
                output::note(format_args!(
                    "digestfs: removed from the scope \"{scope}\"; other scopes keep theirs"
                ));
            } else {
                access.ask(RemoveKey { job, space, key, is_local: local })?;
            }
            say_if_local(&access, local)?;
            return Ok(YES);
        }
    };
    let mut keys = Vec::new();
    for shard in 0..=if space.as_str() == Space::SAVES { 0 } else { u8::MAX } {
        keys.extend(access.ask(ListKeys {
            job: job.clone(),
            space: space.clone(),
            prefix: prefix.clone(),
            shard,
        })?);
    }
    keys.sort_by(|a, b| a.key.cmp(&b.key));
    let mut out = output::stdout();
    if globals.json {
        output::json_line(&mut out, &keys)?;
    } else {
        for listed in keys {
            let (stored, age) = (size(listed.stored_bytes), age(listed.age_seconds));
            let whose = if listed.shared { "shared" } else { "yours" };
            let writer = listed.host.unwrap_or("-".into())
                + &listed.job.map_or(String::new(), |job| format!(":{job}"));
            writeln!(
                out,
                "{stored:>11}  {age:>4} old  last used {}  {whose:<6}  {}  {writer}  {}",
                listed.last_used, listed.scope, listed.key
            )?;
        }
    }
    out.flush()?;
    Ok(YES)
}
