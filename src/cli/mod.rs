//! The `digestfs` command: arguments, output and exit codes.

mod access;
mod admin;
mod args;
mod cached;
mod child;
mod client;
mod env;
mod events;
mod generate;
mod go_cache;
mod help;
mod helper;
mod hold;
mod ids;
mod job;
mod keys;
mod locator;
mod mount;
mod names;
mod objects;
mod output;
mod owner;
mod put;
mod reasons;
mod resolve;
mod restore;
mod save;
mod scope;
mod search;
mod status;
mod summary;
mod variables;
mod volumes;

use std::io;
use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::{Result, anyhow};
use clap::{CommandFactory, FromArgMatches};

use args::{Cli, Command};

use crate::cache::Cache;
use crate::cache::requests::Link;
use crate::daemon;
use crate::error::{Error, ErrorKind, shorten};
use crate::store::IfAbsent;

const YES: u8 = 0;
const NO: u8 = 1;
const ERROR: u8 = 2;
/// What `verify` exits with instead of [`ERROR`], as fsck(8) does.
const FSCK_FAILED: u8 = 8;
const FSCK_USAGE: u8 = 16;

/// Runs the command line of this process.
pub fn main() -> ExitCode {
    let arguments = helper::translate_call(std::env::args_os().collect());
    // A mount's supervisor starts this, and waits for it. Parsing takes a tenth of that wait.
    if arguments.get(1).is_some_and(|word| word == "worker") {
        output::start_logging(true);
        return daemon::work().map_or_else(|error| complain(&error.into()), |()| YES).into();
    }
    let parsed = Cli::command().try_get_matches_from(&arguments);
    let (cli, matches) = match parsed.and_then(|it| Ok((Cli::from_arg_matches(&it)?, it))) {
        Ok(parsed) => parsed,
        Err(error) => {
            let error = match is_help(&error) {
                true => help::grouped().try_get_matches_from(&arguments).err().unwrap_or(error),
                false => error,
            };
            match shorten(error.to_string()) {
                // It quotes the argument, however long.
                short if !is_help(&error) && short != error.to_string() => {
                    output::note(short.trim_end());
                }
                _ => drop(error.print()),
            }
            let lenient = Cli::command().ignore_errors(true).try_get_matches_from(&arguments);
            let is_verify =
                lenient.is_ok_and(|matches| matches.subcommand_name() == Some("verify"));
            return match error.use_stderr() {
                false => YES,
                true if is_verify => FSCK_USAGE,
                true => ERROR,
            }
            .into();
        }
    };
    output::start_logging(matches!(cli.command, Command::Mount(_) | Command::Serve(_)));
    let is_verify = matches!(cli.command, Command::Verify { .. });
    let ran = job::check_paths_stand_together(&matches).and_then(|()| run(cli));
    let code = ran.unwrap_or_else(|error| match complain(&error) {
        NO | ERROR if is_verify => FSCK_FAILED,
        code => code,
    });
    code.into()
}

fn is_help(error: &clap::Error) -> bool {
    use clap::error::ErrorKind::{DisplayHelp, DisplayHelpOnMissingArgumentOrSubcommand};
    matches!(error.kind(), DisplayHelp | DisplayHelpOnMissingArgumentOrSubcommand)
}

/// Prints `error`, and gives the exit code that it calls for.
fn complain(error: &anyhow::Error) -> u8 {
    // Whoever reads the output has seen enough.
    if error
        .downcast_ref::<io::Error>()
        .is_some_and(|error| error.kind() == io::ErrorKind::BrokenPipe)
    {
        return YES;
    }
    output::note(shorten(format!("digestfs: {error:#}")));
    match error.downcast_ref::<Error>().map(Error::kind) {
        Some(ErrorKind::Missing | ErrorKind::Mismatch | ErrorKind::Busy | ErrorKind::Conflict) => {
            NO
        }
        _ => ERROR,
    }
}

/// What every command needs to know.
#[derive(Clone)]
struct Globals {
    store: Option<PathBuf>,
    json: bool,
    /// As it was typed.
    scope: Option<String>,
    /// Why the store must not be used.
    objection: Option<String>,
}

impl Globals {
    fn check_usable(&self) -> Result<()> {
        self.objection.clone().map_or(Ok(()), |objection| Err(anyhow!(objection)))
    }

    /// The store or mount that was named, or else the default.
    fn location(&self) -> Result<PathBuf> {
        let absolute =
            |name| std::env::var_os(name).map(PathBuf::from).filter(|path| path.is_absolute());
        let caches =
            || absolute("XDG_CACHE_HOME").or_else(|| Some(std::env::home_dir()?.join(".cache")));
        (self.store.clone())
            .or_else(|| Some(caches()?.join("digestfs")))
            .ok_or_else(|| anyhow!("there is no home directory to keep the store in; give --store"))
    }

    /// The store itself, also if a mount of it was named.
    fn store_path(&self) -> Result<PathBuf> {
        self.check_usable()?;
        let location = self.location()?;
        let Some(mount) = daemon::mount_at(&location)? else { return Ok(location) };
        std::fs::read_dir(&mount.store).map_err(|cause| {
            anyhow!(
                "cannot open {:?}, the store behind {location:?}: {cause}; config, gc, rm, serve and verify \
                 need the store itself, so run this on its host as the store's owner or root",
                mount.store
            )
        })?;
        Ok(mount.store)
    }

    fn cache(&self) -> Result<Cache> {
        Ok(Cache::at(&self.store_path()?, IfAbsent::Fail)?)
    }
}

fn run(Cli { store, json, scope, command }: Cli) -> Result<u8> {
    // A hook whose variable is unset must not hand out the owner's token.
    if matches!(command, Command::Token { job: false, .. })
        && scope.as_ref().is_some_and(|it| it.trim().is_empty())
    {
        anyhow::bail!("the scope is empty; is a variable unset? The fleet's scope is /");
    }
    let mut globals = Globals {
        store: store.filter(|store| !store.is_empty()).map(PathBuf::from),
        json,
        scope: scope.filter(|it| !it.trim().is_empty()),
        objection: None,
    };
    globals.objection = variables::check(&globals, &command).err().map(|it| format!("{it:#}"));
    let globals = &globals;
    match command {
        Command::Mount(arguments) => mount::mount(globals, arguments),
        Command::Unmount { mount_point, all } => volumes::unmount(&mount_point, all),
        Command::Reload { mount_point, credentials } => {
            Ok(daemon::reload(&mount_point, credentials).map(|()| YES)?)
        }

        Command::Serve(arguments) => mount::serve(globals, arguments),
        Command::Env { tools, read_only } => env::env(globals, &tools, read_only),
        Command::Token { read_only, renew, ttl, job } => {
            env::token(globals, read_only, renew, ttl, job)
        }
        Command::GoCache { read_only } => go_cache::go_cache(globals, read_only),
        Command::Put(arguments) => put::put(globals, &arguments),
        Command::Get { id, destination, tar } => objects::get(globals, &id, destination, tar),
        Command::Save { subject, saving } => save::save(globals, &subject, &saving),
        Command::Restore { subject, restoring, allow_miss } => {
            restore::restore(globals, &subject, &restoring, allow_miss)
        }
        Command::Cached(arguments) => cached::cached(globals, &arguments),
        Command::Key(command) => keys::key(globals, command),
        Command::Pins => reasons::pins(globals),
        Command::Why { subject, space } => reasons::why(globals, &subject, space),
        Command::Has { local, ids } => objects::has(globals, &ids.read()?, local),
        Command::Ls => objects::list(globals),
        Command::Rm(ids) => objects::remove(globals, &ids.read()?),
        Command::Fetch(ids) => objects::fetch(globals, &ids.read()?),
        Command::Hold { ids, command } => hold::hold(globals, &ids.read()?, &command),
        Command::Pin { name, id, ttl } => names::pin(globals, name.name, &id, ttl.ttl),
        Command::Unpin(name) => names::remove(globals, Link::Pin(name.name), true),
        Command::Ref(command) => names::reference(globals, command),
        Command::Gc { max_size, max_age, dry_run } => {
            admin::collect(globals, &crate::GcOptions { max_size, max_age, dry_run })
        }
        Command::Verify { repair } => admin::verify(globals, repair),
        Command::Status => status::status(globals),
        Command::Events { follow } => events::events(globals, follow),
        Command::Summary { job } => summary::summary(globals, job),
        Command::Config { key, value } => admin::config(globals, key.as_deref(), value.as_deref()),
        Command::Push { all } => admin::push(globals, all),
        Command::Generate { directory } => generate::generate(&directory),
    }
}
