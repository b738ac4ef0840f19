//! The command line. Help, man pages and completions all come from this one definition.

#![allow(rustdoc::invalid_html_tags, reason = "these comments are help text")]

use std::ffi::OsString;
use std::path::PathBuf;
use std::time::Duration;

use clap::builder::{OsStringValueParser, TypedValueParser, ValueParser, ValueParserFactory};
use clap::{Args, Parser, Subcommand, ValueEnum};

use super::locator::Locator;
use super::owner::parse_owner;
use crate::id::Name;
use crate::names::{SaveKey, Space};
use crate::tree::Owner;
use crate::units::{parse_size, parse_time};

const AFTER_HELP: &str = "\
An ID is a SHA-256 in any of these forms: <hex> in either case, sha256:<hex>, sha256-<base64>, \
<hex>/<size>, a line of sha256sum, or a path in a mount. A tree is trees/<hex>. \
pins/<name>, refs/<name> and any path below a tree are IDs too.

Exit codes: 0 yes; 1 no (missing, mismatch, busy, condition not met); 2 error. \
verify follows fsck(8).";

/// A verified, bounded, content-addressed cache for build hosts, served as a filesystem
#[derive(Parser)]
#[command(name = "digestfs", version, after_long_help = AFTER_HELP, max_term_width = 100)]
pub(super) struct Cli {
    /// The store, or a mount of it [default: $XDG_CACHE_HOME/digestfs]
    #[arg(long, global = true, env = "DIGESTFS_STORE", value_name = "DIR", hide_env_values = true)]
    pub store: Option<OsString>,

    /// The scope of saves, tools' keys and tokens, like app/pr-7 [default: found from the CI job or the checkout]
    #[arg(
        long,
        global = true,
        env = "DIGESTFS_SCOPE",
        value_name = "SCOPE",
        hide_env_values = true
    )]
    pub scope: Option<String>,

    /// Report as JSON
    #[arg(long, global = true)]
    pub json: bool,

    #[command(subcommand)]
    pub command: Command,
}

#[derive(Subcommand)]
pub(super) enum Command {
    /// Serve the store as a filesystem
    ///
    /// Returns once the mount serves. Makes the store and MNT if needed, and replaces a dead mount.
    ///
    /// To publish a file, copy it to by-digest/ under its SHA-256. Each close checks the bytes so far,
    /// and fails with EBADMSG if they do not match. A writer that ignores the result of close, or
    /// writes from several processes in turn, should write to staging/ and then rename into
    /// by-digest/.
    Mount(Mount),

    /// Unmount, and wait until the daemon has left; or discard a volume
    #[command(visible_alias = "umount")]
    Unmount {
        /// The mount point
        #[arg(value_name = "MNT")]
        mount_point: PathBuf,
        /// Discard each volume at or below MNT, if there are any
        #[arg(long)]
        all: bool,
    },

    /// Hand a mount over to a new build of this program, with all files open
    ///
    /// Starts the program that is now at the path which the mount was started from, and returns once that
    /// serves. No call on the mount fails. If the new program cannot start, the old one goes on, and this
    /// exits with 2.
    Reload {
        /// The mount point; or with --credentials a store, whose servers then get those
        #[arg(value_name = "MNT")]
        mount_point: PathBuf,
        /// Replace the daemon's credentials for the remote with those in this environment
        #[arg(long)]
        credentials: bool,
    },

    /// Serve the store over HTTP and gRPC, to build tools and as the remote of other hosts
    ///
    /// Stays in the foreground, and needs neither FUSE nor root. Evicts and uploads as a mount does.
    Serve(Serve),

    /// Print shell lines that point build tools at the running server
    ///
    /// Use it as: eval "$(digestfs env)". For gradle, bazel, buck2 and buildstream, it prints what goes into their file.
    Env {
        /// The tools [default: ccache, sccache, go, turbo, nx and moon]
        #[arg(value_name = "TOOL", ignore_case = true)]
        tools: Vec<Tool>,
        /// Let the tools only read
        #[arg(long)]
        read_only: bool,
    },

    /// Print a token for the HTTP server or a mount
    ///
    /// With --scope, it writes saves and keys in that scope and below, and reads those and what is above. Without, it
    /// allows all that you may do.
    Token {
        /// Let it expire after this long, like 2h
        #[arg(long, value_name = "TIME", value_parser = parse_time)]
        ttl: Option<Duration>,
        /// For the scope that this CI job's variables, or this checkout, give its saves
        #[arg(long)]
        job: bool,
        /// Let it only read
        #[arg(long)]
        read_only: bool,
        /// First end all earlier tokens; with --read-only, only those that read
        #[arg(long)]
        renew: bool,
    },

    /// Run as Go's GOCACHEPROG helper; needs no server
    GoCache {
        /// Only read
        #[arg(long)]
        read_only: bool,
    },

    /// Publish files, and directories as trees
    ///
    /// Prints "<hex>  PATH" for a file, as sha256sum does, and "trees/<hex>  PATH" for a directory.
    Put(Put),

    /// Copy a verified object or tree out of the cache
    Get {
        /// The object or tree
        id: Locator,
        /// Where it appears, whole or not at all [default: standard output]
        #[arg(value_name = "DEST")]
        destination: Option<PathBuf>,
        /// Write a tree as a tar archive
        #[arg(long)]
        tar: bool,
    },

    /// Store files and directories with their times and modes, under a key
    ///
    /// Prints "trees/<hex>  KEY", and returns once the remote has it. In an outage it warns, and leaves the
    /// upload queued.
    Save {
        #[command(flatten)]
        subject: Subject,
        #[command(flatten)]
        saving: Saving,
    },

    /// Restore what was saved under a key, or else under the first fallback that has a whole save
    ///
    /// An output directory, which has only what git ignores, becomes exactly the save. Any other path is
    /// merged into. Prints "trees/<hex>  KEY" for what it took. Exits with 0 only for KEY itself, with 1 for a
    /// fallback or nothing, and with 2 if it took nothing and could not ask the remote.
    Restore {
        #[command(flatten)]
        subject: Subject,
        #[command(flatten)]
        restoring: Restoring,
        /// Exit with 0 also for a fallback, and for nothing
        #[arg(long)]
        allow_miss: bool,
    },

    /// Restore by key; on a miss or a fallback, run a command and save its output
    ///
    /// KEY gets a hash appended. It covers --key-from, --key-env and --sources, or with none of those, the
    /// checkout's sources. It also covers the paths, the command, its program and the system.
    /// Exits as the command does. Trouble with the cache is only a warning.
    Cached(Cached),

    /// List and remove the keys of saves and of build tools
    #[command(subcommand)]
    Key(Key),

    /// Print the IDs that are missing, and exit with 1 if any is
    Has {
        /// Ask no remote
        #[arg(long)]
        local: bool,
        #[command(flatten)]
        ids: Ids,
    },

    /// List the local objects: digest, size and time of last use
    Ls,

    /// Evict local copies, unless they are in use
    Rm(Ids),

    /// Bring objects and whole trees from the remote
    Fetch(Ids),

    /// Run a command while objects and trees are held, and exit as it does
    Hold {
        #[command(flatten)]
        ids: Ids,
        /// The command and its arguments
        #[arg(last = true, required = true)]
        command: Vec<OsString>,
    },

    /// Protect an object or tree from eviction, and show it as pins/NAME
    Pin {
        #[command(flatten)]
        name: NameArg,
        /// The object or tree; all of it is present on return
        id: Locator,
        #[command(flatten)]
        ttl: Ttl,
    },

    /// Remove a pin
    Unpin(NameArg),

    /// List the pins: owner, expiry, size, and the bytes that only each one keeps
    Pins,

    /// Say who wrote a key, where and when; or where an object or tree is, and what protects it
    Why {
        /// An ID, a save's key, or the start of one up to a / or -
        #[arg(value_name = "ID|KEY")]
        subject: OsString,
        /// Take it for a key in this space: saves, or a tool's, like ccache or go
        #[arg(long, value_name = "NAME")]
        space: Option<Space>,
    },

    /// Set, read, remove and list mutable names, which show as refs/NAME
    #[command(subcommand)]
    Ref(Ref),

    /// Evict down to the limits, least recently used first, and clear what dead writers left
    Gc {
        /// Evict down to this size, like 10G [default: the setting]
        #[arg(long, value_name = "SIZE", value_parser = parse_size)]
        max_size: Option<u64>,
        /// Evict what has not been used for this long, like 30d [default: the setting]
        #[arg(long, value_name = "TIME", value_parser = parse_time)]
        max_age: Option<Duration>,
        /// List what would be evicted, and evict nothing
        #[arg(long, short = 'n')]
        dry_run: bool,
    },

    /// Rehash every object and check the store's structure, mounted or not
    ///
    /// Exit codes: 0 clean, 1 all repaired, 4 damage remains, 8 could not run, 16 usage.
    #[command(visible_alias = "fsck")]
    Verify {
        /// Quarantine what is damaged, and fetch what pins have lost
        #[arg(long)]
        repair: bool,
    },

    /// Show each tool's hit rate and disk, the limits, daemons, holders, pins, uploads and the remote's health
    Status,

    /// Show what happened to keys, refs, pins and objects
    Events {
        /// Keep printing events as they happen
        #[arg(long, short)]
        follow: bool,
    },

    /// Sum up a job's hits, misses and saves; with --scope, those of that scope and below
    Summary {
        /// As `events` shows it [default: this CI job, unless --scope is given]
        #[arg(long)]
        job: Option<String>,
    },

    /// Show or change the settings
    ///
    /// The settings are max-size, min-free, max-age, sync, verify-reads, remote, transfers, upload
    /// and instance-credentials. Running mounts adopt a change within a second. Variables such as
    /// DIGESTFS_REMOTE and DIGESTFS_MAX_SIZE set up a new store.
    Config {
        /// The setting [default: all]
        key: Option<String>,
        /// Its new value; "none" lifts a limit, and "default" restores the default
        #[arg(allow_hyphen_values = true)]
        value: Option<String>,
    },

    /// Upload until the queue is empty
    Push {
        /// First queue all that is here, such as what was published before the remote was set
        #[arg(long)]
        all: bool,
    },

    /// Write man pages and shell completions into a directory, for packaging
    #[command(hide = true)]
    Generate {
        #[arg(value_name = "DIR")]
        directory: PathBuf,
    },
}

#[derive(Args)]
pub(super) struct Mount {
    /// The mount point
    #[arg(value_name = "MNT")]
    pub mount_point: PathBuf,
    /// Stay in the foreground, and log to standard error
    #[arg(long, short)]
    pub foreground: bool,
    /// Refuse all writes
    #[arg(long)]
    pub read_only: bool,
    /// Admit every user; with --kernel, let them read what the tree's own modes do not
    #[arg(long)]
    pub allow_other: bool,
    /// Serve this one tree, read-only, as the root of MNT
    #[arg(long, value_name = "ID", conflicts_with = "bazel")]
    pub tree: Option<Locator>,
    /// Show the tree's entries as this user's and writable by them, for an overlay: NAME, UID or UID:GID
    #[arg(long, value_name = "USER", requires = "tree", value_parser = parse_owner)]
    pub owner: Option<Owner>,
    /// Let the kernel serve the tree, with no daemon, once all its files have been hashed since boot; needs root and Linux 6.5
    #[arg(long, requires = "tree", conflicts_with = "metrics_listen")]
    pub kernel: bool,
    /// Let every user write every scope and the refs, and see every digest
    #[arg(long, conflicts_with = "tree")]
    pub trust_users: bool,
    /// Add bazel/, a directory for Bazel's --disk_cache
    #[arg(long)]
    pub bazel: bool,
    /// Also serve build tools and other hosts over HTTP and gRPC at this address, like 127.0.0.1:7380
    #[arg(long, value_name = "ADDR", conflicts_with = "tree")]
    pub listen: Option<String>,
    /// Ask HTTP clients for no token; only on loopback
    #[arg(long, requires = "listen")]
    pub no_auth: bool,
    /// Log each request over HTTP and gRPC
    #[arg(long, requires = "listen")]
    pub log_requests: bool,
    #[command(flatten)]
    pub tls: TlsFiles,
    /// Serve /metrics and /health over HTTP at this address, like 127.0.0.1:9464
    #[arg(long, value_name = "ADDR")]
    pub metrics_listen: Option<String>,
    /// Serve large objects through the daemon even where the kernel could read them itself
    #[arg(long)]
    pub no_passthrough: bool,
    /// The option noexec of mount(8), which `user` in fstab implies
    #[arg(long, hide = true)]
    pub noexec: bool,
    /// The option setuid= of mount(8): serve as this user
    #[arg(long, hide = true)]
    pub setuid: Option<String>,
    /// An SELinux option of mount(8), such as context=LABEL
    #[arg(long, hide = true)]
    pub selinux: Vec<String>,
    /// The option remount of mount(8), which is refused
    #[arg(long, hide = true)]
    pub remount: bool,
    /// The flag --fake of mount(8): check the arguments, and mount nothing
    #[arg(long, hide = true)]
    pub fake: bool,
}

#[derive(Args)]
pub(super) struct Serve {
    /// The address to listen on
    #[arg(long, value_name = "ADDR", default_value = "127.0.0.1:7380")]
    pub listen: String,
    /// Refuse all writes
    #[arg(long)]
    pub read_only: bool,
    /// Ask for no token; only on loopback
    #[arg(long)]
    pub no_auth: bool,
    /// Log each request
    #[arg(long)]
    pub log_requests: bool,
    #[command(flatten)]
    pub tls: TlsFiles,
    /// Serve /metrics and /health over HTTP at this address, like 127.0.0.1:9464
    #[arg(long, value_name = "ADDR")]
    pub metrics_listen: Option<String>,
}

#[derive(Args)]
pub(super) struct TlsFiles {
    /// Speak TLS, with the certificate chain in this PEM file; only clients on loopback may still do without
    #[arg(long, value_name = "FILE", requires = "tls_key")]
    pub tls_cert: Option<PathBuf>,
    /// The PEM file with that certificate's private key
    #[arg(long, value_name = "FILE", requires = "tls_cert")]
    pub tls_key: Option<PathBuf>,
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
pub(super) enum Tool {
    Ccache,
    Sccache,
    Go,
    #[value(alias = "turborepo")]
    Turbo,
    Nx,
    Moon,
    Gradle,
    Bazel,
    Buck2,
    Pants,
    #[value(alias = "bst")]
    Buildstream,
}

#[derive(Args)]
pub(super) struct Put {
    /// Fail, and publish nothing under another digest, unless PATH hashes to this
    #[arg(long, value_name = "ID")]
    pub expect: Option<Locator>,
    /// Pin it under this name, with no moment in which it could be evicted
    #[arg(long, value_name = "NAME", value_parser = name_parser())]
    pub pin: Option<Name>,
    /// Point this ref at it
    #[arg(long = "ref", value_name = "NAME", value_parser = name_parser())]
    pub reference: Option<Name>,
    #[command(flatten)]
    pub ttl: Ttl,
    /// Record the times and permission bits in a directory
    #[arg(long)]
    pub preserve: bool,
    /// Make a tree, with times and permission bits, of each PATH, which is a tar archive: plain, gzip, xz, zstd or bzip2
    #[arg(long)]
    pub tar: bool,
    /// Fail, and set no name, unless the archive itself hashes to this
    #[arg(long, value_name = "HEX", requires = "tar")]
    pub archive_sha256: Option<Locator>,
    /// Also upload each file and directory of a tree under its own digest, for tools that ask for them so
    #[arg(long)]
    pub loose: bool,
    /// Leave the upload to a mount, a server or `push`
    #[arg(long)]
    pub no_wait: bool,
    /// Files or directories; - is standard input
    #[arg(required = true, value_name = "PATH")]
    pub paths: Vec<PathBuf>,
}

#[derive(Args)]
pub(super) struct Subject {
    /// Up to 512 bytes of text, like npm/main/1234
    #[arg(value_parser = SaveKey::typed)]
    pub key: SaveKey,
    /// Files or directories. Quote a pattern, like '**/node_modules', so that digestfs expands it
    #[arg(required = true, value_name = "PATH")]
    pub paths: Vec<PathBuf>,
    /// Append to KEY a hash of this file, directory or quoted pattern, and of the platform; may be repeated
    #[arg(long, value_name = "FILE")]
    pub key_from: Vec<PathBuf>,
    /// Append to KEY a hash of this environment variable; may be repeated
    #[arg(long, value_name = "NAME", value_parser = variable_name)]
    pub key_env: Vec<String>,
    /// Record the sources here, and on a restore date them so that exactly the changed ones rebuild
    #[arg(long, value_name = "DIR")]
    pub sources: Vec<PathBuf>,
}

#[derive(Args)]
pub(super) struct Saving {
    /// Leave out what matches, like '*/incremental' or '*.log'; may be repeated
    #[arg(long, value_name = "GLOB")]
    pub exclude: Vec<String>,
    /// Let the key expire after this long, like 2h or 7d
    #[arg(long, value_name = "TIME", value_parser = parse_time)]
    pub ttl: Option<Duration>,
    /// Only if the key has no whole save
    #[arg(long)]
    pub if_absent: bool,
    /// Leave the upload to a mount, or to `push`
    #[arg(long)]
    pub no_wait: bool,
}

#[derive(Args)]
pub(super) struct Restoring {
    /// Try this key next, or if it ends in / or -, the newest save with that prefix; may be repeated
    #[arg(long, value_name = "KEY")]
    pub fallback: Vec<SaveKey>,
    /// Report what would be restored, and write nothing; `cached` then still skips its command on a hit
    #[arg(long)]
    pub check: bool,
    /// Make every path exactly the save, and delete what the save lacks, whatever git says of it
    #[arg(long, conflicts_with = "merge")]
    pub exact: bool,
    /// Delete nothing: add to every path, and replace files that git does not track
    #[arg(long)]
    pub merge: bool,
    /// Mount each output directory as a writable volume, in place of copying it; needs root and Linux 6.5
    #[arg(long, conflicts_with = "check")]
    pub mount: bool,
    /// Give the files to this user, who also runs the command of `cached`: NAME, UID or UID:GID [default: the directory's owner]
    #[arg(long, value_name = "USER", requires = "mount", value_parser = parse_owner)]
    pub owner: Option<Owner>,
}

#[derive(Args)]
pub(super) struct Cached {
    #[command(flatten)]
    pub subject: Subject,
    #[command(flatten)]
    pub restoring: Restoring,
    #[command(flatten)]
    pub saving: Saving,
    /// Restore nothing: run the command, and save over what the key has
    #[arg(long)]
    pub refresh: bool,
    /// Never save
    #[arg(long)]
    pub read_only: bool,
    /// The command and its arguments
    #[arg(last = true, required = true)]
    pub command: Vec<OsString>,
}

/// With `$NAME` or `NAME=VALUE`, the key would quietly cover a variable that is never set.
fn variable_name(text: &str) -> Result<String, &'static str> {
    let is_name =
        !text.is_empty() && text.chars().all(|c| c.is_alphanumeric() || "_.-".contains(c));
    is_name.then(|| text.into()).ok_or("give one variable's name alone, like NODE_ENV")
}

#[derive(Subcommand)]
pub(super) enum Key {
    /// List the keys on this host: size, age, last use, scope, writer and key
    Ls {
        /// Only those that begin so
        #[arg(default_value = "", hide_default_value = true)]
        prefix: String,
        #[command(flatten)]
        space: SpaceArg,
    },
    /// Remove a key from your scope, on every host
    Rm {
        /// The whole key, as `key ls` shows it; with --all, how the keys begin
        #[arg(required_unless_present = "all")]
        key: Option<String>,
        /// End all that any host has written so far in the space, in your scope alone
        #[arg(long)]
        all: bool,
        /// Remove only this host's copy
        #[arg(long, conflicts_with = "all")]
        local: bool,
        #[command(flatten)]
        space: SpaceArg,
    },
}

#[derive(Args)]
pub(super) struct SpaceArg {
    /// That of saves, or a tool's, like ccache or go
    #[arg(long, value_name = "NAME", default_value = Space::SAVES)]
    pub space: Space,
}

#[derive(Subcommand)]
pub(super) enum Ref {
    /// Point a ref at an object or tree, which it does not protect
    Set {
        #[command(flatten)]
        name: NameArg,
        /// The object or tree, which must be present
        id: Locator,
        #[command(flatten)]
        ttl: Ttl,
        /// Only if the ref does not exist
        #[arg(long, conflicts_with = "if_current")]
        if_absent: bool,
        /// Only if the ref points at this
        #[arg(long = "if", value_name = "ID")]
        if_current: Option<Locator>,
        /// Leave the upload to a mount, a server or `push`
        #[arg(long)]
        no_wait: bool,
    },
    /// Print what a ref points at
    Get(NameArg),
    /// Remove a ref, on every host
    Rm {
        #[command(flatten)]
        name: NameArg,
        /// Remove only this host's copy
        #[arg(long)]
        local: bool,
    },
    /// List the refs on this host: ID and name
    Ls,
}

#[derive(Args)]
pub(super) struct Ids {
    /// Objects or trees; - reads one a line from standard input
    #[arg(required = true, value_name = "ID")]
    pub ids: Vec<OsString>,
}

#[derive(Args)]
pub(super) struct NameArg {
    /// Any one path component
    #[arg(value_parser = name_parser())]
    pub name: Name,
}

#[derive(Args, Clone, Copy)]
pub(super) struct Ttl {
    /// Let the name expire after this long, like 90s or 2h
    #[arg(long, value_name = "TIME", value_parser = parse_time)]
    pub ttl: Option<Duration>,
}

fn name_parser() -> impl TypedValueParser<Value = Name> {
    OsStringValueParser::new().try_map(Name::new)
}

impl ValueParserFactory for Locator {
    type Parser = ValueParser;

    fn value_parser() -> ValueParser {
        OsStringValueParser::new().try_map(Self::parse).into()
    }
}
