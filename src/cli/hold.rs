//! `hold`.

use std::ffi::OsString;
use std::thread;
use std::time::Duration;

use anyhow::Result;
use crossbeam_channel::{Receiver, RecvTimeoutError, bounded};

use super::access::Access;
use super::locator::Locator;
use super::output::Bar;
use super::resolve::Reach;
use super::{Globals, child};
use crate::cache::requests::Fetch;
use crate::id::Id;
use crate::store::IfAbsent;

/// How often the holds are checked, and how long the last check may take.
const CHECK_EVERY: Duration = Duration::from_millis(100);
const LAST_CHECK: Duration = Duration::from_secs(1);

pub(super) fn hold(globals: &Globals, ids: &[Locator], command: &[OsString]) -> Result<u8> {
    let access = Access::open(globals, IfAbsent::Fail)?;
    let bar = Bar::new("fetching");
    let mut held = Vec::new();
    for id in ids {
        // A path into a tree works only while all of the tree is there.
        let whole = access.locate(id, Reach::Remote)?.whole;
        if held.last() != Some(&whole) {
            access.request(Fetch { id: whole, holds: true }, &bar)?;
            held.push(whole);
        }
    }
    drop(bar);

    let ((running, ended), (keeping, kept)) = (bounded::<()>(0), bounded::<()>(0));
    let globals = globals.clone();
    thread::Builder::new().spawn(move || {
        keep(&globals, access, &held, &ended);
        drop(keeping);
    })?;
    let code = child::run(command, None).map(|ended| ended.code);
    drop(running);
    let _ = kept.recv_timeout(LAST_CHECK);
    code
}

/// Until `ended`, says when the holds are lost, and takes them again once the mount is back.
fn keep(globals: &Globals, mut access: Access, ids: &[Id], ended: &Receiver<()>) {
    let goes_on = || ended.recv_timeout(CHECK_EVERY) == Err(RecvTimeoutError::Timeout);
    loop {
        let is_last = !goes_on();
        if let Err(cause) = access.check_holds() {
            log::warn!("{cause}, so nothing is held");
            // Opening a store while it is being removed would make parts of it again.
            if matches!(access, Access::Direct(..)) {
                return;
            }
            drop(access);
            access = loop {
                match Access::open(globals, IfAbsent::Fail) {
                    Ok(access @ Access::Mounted(_)) if access.check_holds().is_ok() => {
                        break access;
                    }
                    _ if goes_on() => {}
                    _ => return,
                }
            };
            let outcomes = ids.iter().map(|&id| access.ask(Fetch { id, holds: true }));
            let lost = outcomes.filter_map(Result::err);
            let lost = lost.inspect(|error| log::warn!("no longer held: {error}")).count();
            log::warn!("{} of {} held again", ids.len() - lost, ids.len());
        }
        if is_last {
            return;
        }
    }
}
