//! `put`.

use std::fs::File;
use std::io::{self, Write};
use std::os::fd::AsFd;
use std::path::Path;
use std::sync::OnceLock;

use anyhow::{Result, bail};
use serde_json::json;

use super::access::Access;
use super::args::Put;
use super::output::{self, Bar};
use super::scope::Purpose;
use super::{Globals, YES, complain};
use crate::cache::Condition;
use crate::cache::requests::{Link, SetName};
use crate::digest::Digest;
use crate::error::Context;
use crate::files::tar::Expected;
use crate::files::{self, Sink, TreeOptions};
use crate::id::Id;
use crate::parallel;
use crate::progress::Progress;
use crate::store::IfAbsent;

/// Fewer files than this are published in the order given.
const MANY: usize = 64;

pub(super) fn put(globals: &Globals, arguments: &Put) -> Result<u8> {
    let Put { expect, pin, reference, ttl, preserve, tar, archive_sha256, loose, no_wait, paths } =
        arguments;
    let names = Vec::from_iter(
        pin.clone().map(Link::Pin).into_iter().chain(reference.clone().map(Link::Ref)),
    );
    if paths.len() > 1 && (expect.is_some() || archive_sha256.is_some() || !names.is_empty()) {
        bail!(
            "--expect, --archive-sha256, --pin and --ref take one PATH, not {}; run put once for each",
            paths.len()
        );
    }
    if ttl.ttl.is_some() && names.is_empty() {
        bail!("--ttl says when a name expires; give --pin or --ref with it");
    }
    let access = Access::open(globals, IfAbsent::Create)?.give_up_soon();
    let expect = expect.as_ref().map(|id| access.resolve(id)).transpose()?;
    let (expected, bar) = (expect.map(|id| id.digest()), Bar::new("storing"));
    let archive =
        archive_sha256.as_ref().map(|id| access.resolve(id)).transpose()?.map(|id| id.digest());
    let job =
        if names.is_empty() { Default::default() } else { globals.context(Purpose::Tools)? };
    // The import still holds what it took, so nothing can come between publishing and naming.
    let name = |target: Id| {
        names.iter().try_for_each(|link| {
            access
                .ask(SetName {
                    job: job.clone(),
                    link: link.clone(),
                    target,
                    ttl: ttl.ttl,
                    condition: Condition::None,
                    within: None,
                })
                .map(|is_shared| super::names::say_if_private(link, is_shared))
        })
    };

    let outcomes: Vec<OnceLock<crate::Result<Id>>> =
        paths.iter().map(|_| OnceLock::new()).collect();
    let (trees, files): (Vec<_>, Vec<_>) = paths
        .iter()
        .zip(&outcomes)
        .partition(|(path, _)| *tar || path.as_os_str() != "-" && path.is_dir());
    if *preserve && !files.is_empty() {
        log::warn!("a single file has no time or mode in the cache; --preserve is for directories");
    }
    if !files.is_empty() {
        let import = access.import(false)?;
        let threads = if files.len() < MANY { 1 } else { 2 * parallel::cores() };
        bar.expect(files.len() as u64);
        parallel::for_each(threads, &files, |(path, outcome)| {
            outcome.get_or_init(|| put_file(&*import, path, expected));
            bar.advance();
            Ok(())
        })?;
        import.commit()?;
        if let Some(&Ok(id)) = files[0].1.get() {
            name(id)?;
        }
    }
    for (path, outcome) in trees {
        outcome.get_or_init(|| {
            let import = access.import(true)?;
            let id = match tar {
                true => put_archive(
                    &*import,
                    path,
                    &Expected { archive, tree: expected, limit: access.capacity()? },
                    *loose,
                    &bar,
                )?,
                false => files::import_path(
                    &*import,
                    path,
                    TreeOptions { preserve: *preserve, is_loose: *loose },
                    expected,
                    &bar,
                )?,
            };
            import.commit().and_then(|()| name(id)).map(|()| id)
        });
    }
    drop(bar);

    let (mut stored, mut code) = (Vec::new(), YES);
    for (path, outcome) in paths.iter().zip(outcomes) {
        match outcome.into_inner() {
            Some(Ok(id)) => stored.push((id, path)),
            Some(Err(error)) => code = code.max(complain(&error.into())),
            None => {}
        }
    }
    if !no_wait && !stored.is_empty() {
        let ids = Vec::from_iter(stored.iter().map(|&(id, _)| id));
        code = code.max(
            access
                .upload(&ids, &Vec::from_iter(names.iter().map(Link::key)))
                .map_or_else(|error| complain(&error.into()), |()| YES),
        );
    }
    access.settle();
    let mut out = output::stdout();
    if globals.json {
        let describe = |(id, path): &(Id, &std::path::PathBuf)| json!({ "id": id, "digest": id.digest(), "path": path.to_string_lossy() });
        output::json_line(&mut out, &Vec::from_iter(stored.iter().map(describe)))?;
    } else {
        stored
            .iter()
            .try_for_each(|(id, path)| output::sum_line(&mut out, *id, path.as_os_str()))?;
    }
    out.flush()?;
    Ok(code)
}

fn put_file(import: &dyn Sink, path: &Path, expected: Option<Digest>) -> crate::Result<Id> {
    if path.as_os_str() != "-" {
        return files::import_path(import, path, TreeOptions::default(), expected, &());
    }
    let blob = files::import_file(import, &standard_input()?, expected)
        .map_err(|error| error.about("standard input"))?;
    Ok(blob.digest.into())
}

fn put_archive(
    import: &dyn Sink,
    path: &Path,
    expected: &Expected,
    is_loose: bool,
    bar: &Bar,
) -> crate::Result<Id> {
    let (archive, name) = match path.as_os_str() == "-" {
        true => (standard_input()?, "standard input".to_owned()),
        false => (File::open(path).cannot(|| format!("open {path:?}"))?, format!("{path:?}")),
    };
    files::tar::import(import, archive, expected, is_loose, bar)
        .map(Id::Tree)
        .map_err(|error| error.about(name))
}

fn standard_input() -> crate::Result<File> {
    io::stdin().as_fd().try_clone_to_owned().map(File::from).cannot(|| "read standard input")
}
