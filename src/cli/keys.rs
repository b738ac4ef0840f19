//! `key`.

use std::io::Write;

use anyhow::Result;

use super::access::Access;
use super::args::Key;
use super::{Globals, YES, output};
use crate::cache::{Response, SaveRequest};
use crate::store::IfAbsent;
use crate::units::{age, size};

pub(super) fn key(globals: &Globals, command: Key) -> Result<u8> {
    let access = Access::open(globals, IfAbsent::Fail)?;
    let request = match command {
        Key::Ls { prefix } => SaveRequest::List { prefix },
        Key::Rm { key } => SaveRequest::Remove(key),
    };
    let Response::Keys(keys) = access.about_saves(request, true)? else { return Ok(YES) };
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
