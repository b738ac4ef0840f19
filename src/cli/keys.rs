//! `key`.

use std::io::Write;

use anyhow::Result;

use super::access::Access;
use super::args::Key;
use super::{Globals, YES, output};
use crate::cache::requests::{ListKeys, RemoveKey};
use crate::names::Space;
use crate::store::IfAbsent;
use crate::units::{age, size};

pub(super) fn key(globals: &Globals, command: Key) -> Result<u8> {
    let access = Access::open(globals, IfAbsent::Fail)?;
    let (prefix, space) = match command {
        Key::Ls { prefix, space } => (prefix, space.space),
        Key::Rm { key, space } => {
            return Ok(access.ask(RemoveKey { space: space.space, key }).map(|()| YES)?);
        }
    };
    let mut keys = Vec::new();
    for shard in 0..=if space.as_str() == Space::SAVES { 0 } else { u8::MAX } {
        keys.extend(access.ask(ListKeys {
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
            writeln!(
                out,
                "{stored:>11}  {age:>4} old  last used {}  {whose:<6}  {}",
                listed.last_used, listed.key
            )?;
        }
    }
    out.flush()?;
    Ok(YES)
}
