//! What `save`, `restore` and `cached` share: the paths, their index, and the key with its hash.

use std::cell::Cell;
use std::ffi::OsString;
use std::io::{self, Write};
use std::path::Path;

use anyhow::{Result, bail};
use clap::ArgMatches;

use super::access::Access;
use super::args::Subject;
use super::scope::Purpose;
use super::{Globals, output};
use crate::cache::JobContext;
use crate::daemon;
use crate::files::save::{Exclusions, Index, Inputs, Pattern, Selection, Tracked, Workspace};
use crate::id::Id;
use crate::names::SaveKey;
use crate::os::real_path;
use crate::pack::Input;
use crate::store::indexes;

pub(super) struct Job<'a> {
    pub subject: &'a Subject,
    pub selection: Selection,
    pub index: Index,
    pub context: JobContext,
    /// Whether a save must be told its scope.
    pub is_scope_a_guess: bool,
    /// Whether its lookup has found the remote down.
    pub has_met_outage: Cell<bool>,
}

pub(super) struct Key {
    pub plain: SaveKey,
    /// For a save that is bound to this checkout's path. Only `cached` keeps one for each path.
    pub bound: SaveKey,
    pub inputs: Vec<Input>,
    pub tracked: Tracked,
}

impl Key {
    fn simple(plain: SaveKey) -> Self {
        Self { bound: plain.clone(), plain, inputs: Vec::new(), tracked: Tracked::default() }
    }
}

impl<'a> Job<'a> {
    pub fn new(globals: &Globals, subject: &'a Subject, access: Option<&Access>) -> Result<Self> {
        let location = globals.location()?;
        let behind = daemon::mount_at(&location).ok().flatten().map(|mount| mount.store);
        let selection = Selection {
            workspace: Workspace::find()?,
            paths: subject.paths.iter().map(|path| Pattern::new(path)).collect(),
            sources: subject.sources.clone(),
            cache: behind.iter().chain([&location]).map(|path| real_path(path)).collect(),
        };
        let index =
            Index::new(&selection, |slot| indexes::read(access?.store_path(), slot).ok()?);
        let (context, is_scope_a_guess) =
            (globals.context(Purpose::Saves)?, globals.is_scope_a_guess(&selection.workspace));
        Ok(Self {
            subject,
            selection,
            index,
            context,
            is_scope_a_guess,
            has_met_outage: false.into(),
        })
    }

    /// With the command and the exclusions of `cached`, it always has a hash.
    pub fn key(&self, cached: Option<(&[OsString], &Exclusions)>) -> Result<Key> {
        let Subject { key, key_from, key_env, .. } = self.subject;
        let has_named_inputs = !key_from.is_empty() || !key_env.is_empty();
        if !has_named_inputs && cached.is_none() {
            return Ok(Key::simple(key.clone()));
        }
        let mut inputs = Inputs::new(&self.selection, &self.index);
        key_from.iter().try_for_each(|typed| inputs.add_key_from(typed))?;
        key_env.iter().for_each(|name| inputs.add_variable(name));
        if let Some((command, exclusions)) = cached {
            inputs.add_command(command, exclusions, has_named_inputs)?;
        }
        let [plain, bound] = inputs.digests().map(|hash| key.with_hash(hash));
        Ok(match cached {
            Some(_) => Key { plain, bound, inputs: inputs.listed, tracked: inputs.tracked },
            None => Key::simple(plain),
        })
    }

    /// The index only saves time, so whoever cannot write in the store goes without.
    pub fn store_index(&self, access: &Access) {
        let write = |bytes: Vec<u8>| {
            indexes::write(access.store_path(), self.index.slot, &bytes, access.capacity()?)
        };
        if let Some(Err(error)) = self.index.encode().map(write) {
            log::debug!("cannot store the index: {error}");
        }
    }
}

/// Refuses what a shell makes of a pattern that was not quoted: its second match would be taken for a path,
/// and a restore would overwrite it.
pub(super) fn check_paths_stand_together(matches: &ArgMatches) -> Result<()> {
    let Some(("save" | "restore" | "cached", matches)) = matches.subcommand() else {
        return Ok(());
    };
    let indices = |id| {
        matches.try_contains_id(id).ok().and_then(|_| matches.indices_of(id)).into_iter().flatten()
    };
    let words =
        ["key", "paths"].map(|id| indices(id).zip(matches.get_raw(id).into_iter().flatten()));
    let words = Vec::from_iter(words.into_iter().flatten());
    for option in ["key_from", "key_env", "exclude", "sources"] {
        for (value, text) in
            indices(option).zip(matches.try_get_raw(option).into_iter().flatten().flatten())
        {
            let is_alike = |word: &Path| {
                word.is_file() || option != "sources" && word.is_dir() && Path::new(text).is_dir()
            };
            let Ok(position) = words.binary_search_by_key(&(value + 1), |word| word.0) else {
                continue;
            };
            let (word, option) = (words[position].1, option.replace('_', "-"));
            // Options may come first. A second match there that is followed by the real paths is still a stray.
            if position > 1 || words.len() > 2 && is_alike(word.as_ref()) {
                bail!(
                    "{word:?} follows the value of --{option}, apart from the other paths; quote the pattern, \
                     or give --{option} once for each value"
                );
            }
        }
    }
    Ok(())
}

/// A key has no control characters, so it needs no escaping to stay on its line.
pub(super) fn print_save(id: Id, key: &SaveKey) -> io::Result<()> {
    let mut out = output::stdout();
    writeln!(out, "{id}  {key}").and_then(|()| out.flush())
}
