//! Holding the variables that set up a new store against a store that exists.

use anyhow::{Result, bail};
use serde_json::Value;

use super::Globals;
use super::access::Access;
use super::args::Command;
use crate::address::Address;
use crate::cache::requests::Settings;
use crate::config::{self, show, variable_of};
use crate::store::IfAbsent;

/// With `DIGESTFS_REMOTE`, it first makes the store. An error means that `command` must not use the store.
pub(super) fn check(globals: &Globals, command: &Command) -> Result<()> {
    use Command::{Config, Generate, Mount, Reload, Serve, Unmount};
    let wanted = match command {
        Unmount { .. } | Reload { .. } | Generate { .. } => return Ok(()),
        // It may be the cure.
        Config { value: Some(_), .. } => return Ok(()),
        _ => config::from_variables()?,
    };
    // A daemon makes the store itself, once it has checked its arguments.
    let is_daemon =
        matches!(command, Serve(_)) || matches!(command, Mount(it) if it.tree.is_none());
    let access = match wanted.get("remote") {
        _ if wanted.is_empty() => return Ok(()),
        Some(Value::String(_)) if !is_daemon => Access::open(globals, IfAbsent::Create),
        _ => Access::open(globals, IfAbsent::Fail),
    };
    // The command meets any fault of the store again, and knows what that means to it.
    let Ok(stored) = access.and_then(|access| Ok(access.ask(Settings {})?)) else { return Ok(()) };
    for (key, wanted) in &wanted {
        let (stored, name) = (stored.get(key).unwrap_or(&Value::Null), variable_of(key));
        let address = |value: &Value| value.as_str()?.parse::<Address>().ok();
        let places = address(wanted).zip(address(stored));
        if stored == wanted || places.is_some_and(|(one, other)| one.is_same_place(&other)) {
            continue;
        }
        let (wanted, stored) = (show(key, wanted), show(key, stored));
        let complaint = format!(
            "{name} is {wanted}, but the store exists, and its {key} is {stored}; unset the variable, give \
             another --store, or change the store with `digestfs config {key}`"
        );
        if key == "remote" && !matches!(command, Config { .. }) {
            bail!(complaint);
        }
        log::warn!("{complaint}");
    }
    Ok(())
}
