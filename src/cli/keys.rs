//! `key`.

use std::io::Write;

use anyhow::Result;

use super::access::Access;
use super::args::Key;
use super::{Globals, YES, output};
use crate::cache::{Request, Response, SaveRequest, ToolRequest};
use crate::namespace::{Space, ToolKey};
use crate::store::IfAbsent;
use crate::units::{age, size};

pub(super) fn key(globals: &Globals, command: Key) -> Result<u8> {
    let access = Access::open(globals, IfAbsent::Fail)?;
    let (prefix, space) = match command {
        Key::Ls { prefix, space } => (prefix, space.space),
        Key::Rm { key, space } => {
            match space.space.as_str() {
                Space::SAVES => access.about_saves(SaveRequest::Remove(key.parse()?), true)?,
                space => access
                    .request(Request::Tool(ToolRequest::Remove(ToolKey::new(space, &key)?)), &())?,
            };
            return Ok(YES);
        }
    };
    let list = |shard| {
        Request::Tool(ToolRequest::List { space: space.clone(), prefix: prefix.clone(), shard })
    };
    let requests = match space.as_str() {
        Space::SAVES => vec![Request::Save {
            request: SaveRequest::List { prefix: prefix.clone() },
            local: true,
        }],
        _ => (0..=u8::MAX).map(list).collect(),
    };
    let mut keys = Vec::new();
    for request in requests {
        match access.request(request, &())? {
            Response::Keys(listed) => keys.extend(listed),
            other => return Err(other.unexpected().into()),
        }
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
