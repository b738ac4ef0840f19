//! `get`, `has`, `ls`, `rm` and `fetch`.

use std::fs::File;
use std::io::{self, IsTerminal, Write};
use std::os::fd::AsFd;
use std::path::PathBuf;
use std::sync::atomic::{AtomicU8, Ordering};

use anyhow::{Context, Result, bail};
use serde_json::json;

use super::access::Access;
use super::locator::Locator;
use super::output::{self, Bar};
use super::resolve::{Found, Reach};
use super::{Globals, NO, YES, complain};
use crate::cache::Listed;
use crate::cache::requests::{Fetch, HasTrouble, ListObjects};
use crate::error::ErrorKind;
use crate::id::Id;
use crate::progress::Progress;
use crate::store::IfAbsent;
use crate::{files, parallel};

pub(super) fn get(
    globals: &Globals,
    locator: &Locator,
    destination: Option<PathBuf>,
    tar: bool,
) -> Result<u8> {
    let destination = destination.filter(|path| path.as_os_str() != "-");
    // First, while no descriptor is one of the store's.
    let stream = destination.as_deref().map(files::open_descriptor).transpose()?.flatten();
    let access = Access::open(globals, IfAbsent::Fail)?;
    let Found { id, whole } = access.locate(locator, Reach::Fetch)?;
    let refetch = || match id {
        Id::Object(digest) if id == whole => Err(crate::cache::missing(digest.into())),
        _ => access.fetched(locator).and_then(|id| access.ask(Fetch { id, holds: true })).map(drop),
    };
    let source = &files::Refetching { source: access.source(), refetch: &refetch };
    let stdout = || io::stdout().as_fd().try_clone_to_owned().map(File::from);
    match (id, destination) {
        (Id::Object(_), _) if tar => {
            bail!("--tar writes a tree, and {id} names an object; give trees/<hex>")
        }
        (Id::Tree(_), None) if tar && io::stdout().is_terminal() => {
            bail!("an archive is not for a terminal; give a destination, or a pipe")
        }
        (Id::Tree(root), destination) if tar => {
            let bar = Bar::new("archiving");
            access.request(Fetch { id, holds: true }, &bar)?;
            let write = |out: &File| files::tar::export(source, root, out, &bar);
            let written = match (stream, destination) {
                (None, Some(destination)) => files::write_whole(&destination, write),
                (stream, _) => write(&stream.map_or_else(stdout, Ok)?),
            };
            // Whoever reads it has seen enough.
            written.or_else(|error| {
                if error.errno() == Some(libc::EPIPE) { Ok(()) } else { Err(error) }
            })?;
        }
        (Id::Tree(_), None) => {
            bail!("a tree cannot go to standard output as it is; give a DEST, or --tar")
        }
        (Id::Tree(root), Some(destination)) => {
            let bar = Bar::new("copying");
            access.request(Fetch { id, holds: true }, &bar)?;
            files::export_tree(source, root, &destination, &bar)?;
        }
        (Id::Object(digest), Some(destination)) if stream.is_none() => {
            let _bar = Bar::new("copying");
            files::export_file(source, digest, &destination)?;
        }
        (Id::Object(digest), destination) => {
            let object = files::Source::open(source, digest)?;
            let place = destination.map_or("standard output".into(), |path| format!("{path:?}"));
            (stream.map_or_else(stdout, Ok).and_then(|out| object.copy_to(&out)))
                .with_context(|| format!("cannot write to {place}"))?;
        }
    }
    access.settle();
    Ok(YES)
}

pub(super) fn has(globals: &Globals, ids: &[Locator], local: bool) -> Result<u8> {
    let access = Access::open(globals, IfAbsent::Fail)?;
    let missing = parallel::map(access.width(), ids, |id| {
        let is_found = match access.locate(id, if local { Reach::Local } else { Reach::Remote }) {
            Err(error) if error.kind() == ErrorKind::Missing => false,
            Err(error) => return Err(error),
            // A member may be only in the packs of its tree.
            Ok(Found { id, whole }) => {
                access.has(id, local)? || id != whole && access.has(whole, local)?
            }
        };
        Ok((!is_found).then(|| id.to_string()))
    })?;
    let missing = Vec::from_iter(missing.into_iter().flatten());
    let print = || {
        if globals.json {
            return output::print_json(&json!({ "missing": missing }));
        }
        let mut out = output::stdout();
        missing.iter().try_for_each(|id| writeln!(out, "{id}"))?;
        out.flush()
    };
    // The exit code is the answer, even if nobody reads the list to its end.
    let printing = print().map_or_else(|error| complain(&error.into()), |()| YES);
    Ok(printing.max(if missing.is_empty() { YES } else { NO }))
}

pub(super) fn list(globals: &Globals) -> Result<u8> {
    let (access, mut out) = (Access::for_report(globals)?, output::stdout());
    for shard in 0..=u8::MAX {
        let objects = access.ask(ListObjects { shard })?;
        for object @ Listed { digest, size, last_used } in &objects {
            match globals.json {
                true => output::json_line(&mut out, &json!(object))?,
                false => writeln!(out, "{digest}  {size:>12}  {last_used}")?,
            }
        }
    }
    out.flush()?;
    Ok(YES)
}

pub(super) fn remove(globals: &Globals, ids: &[Locator]) -> Result<u8> {
    let cache = globals.cache()?;
    let access = Access::to(cache.clone());
    // All first, since one removal may take away the way to the next.
    let ids =
        Vec::from_iter(ids.iter().map(|id| access.locate(id, Reach::Local).map(|found| found.id)));
    let codes = ids.into_iter().map(|id| match id.and_then(|id| cache.remove(id.digest())) {
        Ok(()) => YES,
        Err(error) if error.kind() == ErrorKind::Denied => complain(&error.into()).min(NO),
        Err(error) => complain(&error.into()),
    });
    Ok(codes.max().unwrap_or(YES))
}

pub(super) fn fetch(globals: &Globals, ids: &[Locator]) -> Result<u8> {
    let access = Access::for_transfer(globals)?;
    let (bar, code) = (Bar::new("fetching"), AtomicU8::new(YES));
    bar.expect(ids.len() as u64);
    let has_trouble = || access.ask(HasTrouble {}).unwrap_or(false);
    parallel::for_each(access.width(), ids, |id| {
        match access.fetched(id).and_then(|id| access.request(Fetch { id, holds: false }, &bar)) {
            // The rest would only fail as slowly.
            Err(error) if error.kind() == ErrorKind::Unavailable && has_trouble() => {
                return Err(error);
            }
            Err(error) => {
                code.fetch_max(bar.aside(|| complain(&error.into())), Ordering::Relaxed);
            }
            Ok(_) => bar.advance(),
        }
        Ok(())
    })?;
    access.settle();
    Ok(code.into_inner())
}
