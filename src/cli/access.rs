//! The two ways for a command to reach a cache: its store, or a mount of it.

use std::os::unix::fs::MetadataExt;
use std::path::Path;

use super::Globals;
use super::client::Client;
use super::output::Bar;
use crate::cache::requests::{self, Has, IsWhole, Request};
use crate::cache::{Cache, Caller, Session};
use crate::daemon;
use crate::digest::Digest;
use crate::error::{Context, Error, ErrorKind, Result, err};
use crate::files::{Sink, Source};
use crate::id::Id;
use crate::names::NameKey;
use crate::parallel;
use crate::progress::Progress;
use crate::store::{IfAbsent, OTHER_FORMAT};

/// Whatever is held through it stays held until it is dropped.
pub(super) enum Access {
    Direct(Cache, Box<Session>),
    Mounted(Client),
}

impl Access {
    pub fn open(globals: &Globals, if_absent: IfAbsent) -> anyhow::Result<Self> {
        globals.check_usable()?;
        let location = globals.location()?;
        Ok(match daemon::mount_at(&location)? {
            Some(mount) => Self::Mounted(Client::connect(mount)?),
            None => Self::to(Cache::at(&location, if_absent)?),
        })
    }

    /// `None` if there is no store yet, if another process is just making it, or if one of another format has it.
    pub fn if_present(globals: &Globals) -> anyhow::Result<Option<Self>> {
        match Self::open(globals, IfAbsent::Fail) {
            Err(error) if error.downcast_ref().and_then(Error::errno) == Some(libc::ENOENT) => {
                Ok(None)
            }
            Err(error) if error.downcast_ref().and_then(Error::errno) == Some(OTHER_FORMAT) => {
                log::warn!("{error}");
                Ok(None)
            }
            opened => opened.map(Some),
        }
    }

    /// For a report. Whoever can open the store behind a mount does, so that it needs no daemon.
    pub fn for_report(globals: &Globals) -> anyhow::Result<Self> {
        globals.cache().map(Self::to).or_else(|_| Self::open(globals, IfAbsent::Fail))
    }

    /// For `fetch`, `push` and `why`. Only the store's owner brings credentials of their own, so root too uses
    /// those of a daemon that can do the work.
    pub fn for_transfer(globals: &Globals) -> anyhow::Result<Self> {
        globals.check_usable()?;
        if let Some(mount) = daemon::mount_at(&globals.location()?)?
            && mount.store.metadata().is_ok_and(|store| store.uid() != Caller::own().uid)
            && let Ok(client) = Client::connect(mount)
            && !client.is_read_only
        {
            return Ok(Self::Mounted(client));
        }
        Self::for_report(globals)
    }

    pub fn to(cache: Cache) -> Self {
        Self::Direct(cache, Box::default())
    }

    pub fn store_path(&self) -> &Path {
        match self {
            Self::Direct(cache, _) => cache.store.root.path(),
            Self::Mounted(client) => &client.mount.store,
        }
    }

    /// The most that the cache could hold.
    pub fn capacity(&self) -> Result<u64> {
        match self {
            Self::Direct(cache, _) => Ok(cache.store.space()?.capacity()),
            Self::Mounted(client) => {
                let space = rustix::fs::statvfs(&client.mount.mount_point)
                    .cannot(|| "measure the mount")?;
                Ok(space.f_blocks.saturating_mul(space.f_frsize))
            }
        }
    }

    /// Fails if collectors cannot see what is held through this.
    pub fn check_holds(&self) -> Result<()> {
        match self {
            Self::Direct(cache, _) => cache.store.check_locks_shared(),
            Self::Mounted(client) if client.is_connected() => Ok(()),
            Self::Mounted(client) => {
                Err(err!(Io, "the daemon of {:?} has ended", client.mount.mount_point))
            }
        }
    }

    /// How many requests about a list of IDs are worth having under way at once.
    pub fn width(&self) -> usize {
        match self {
            Self::Direct(cache, _) if cache.has_remote() => cache.transfers(),
            Self::Direct(..) => parallel::cores(),
            Self::Mounted(_) => 128,
        }
    }

    /// Whether it has a remote, and sends nothing there.
    pub fn only_reads(&self) -> Result<bool> {
        let settings = self.ask(requests::Settings {})?;
        let has_remote = settings.get("remote").is_some_and(|remote| !remote.is_null());
        Ok(has_remote && settings.get("upload") == Some(&false.into()))
    }

    pub fn has(&self, id: Id, local: bool) -> Result<bool> {
        self.ask(Has { id, local })
    }

    pub fn check_whole(&self, save: Digest, local: bool) -> Result<()> {
        self.ask(IsWhole { save, local })?
            .then_some(())
            .ok_or_else(|| err!(Mismatch, "it has lost a part"))
    }

    pub fn ask<R: Request>(&self, request: R) -> Result<R::Reply> {
        self.request(request, &())
    }

    pub fn request<R: Request>(&self, request: R, progress: &dyn Progress) -> Result<R::Reply> {
        match self {
            Self::Direct(cache, session) => {
                request.run(&requests::Context { cache, caller: Caller::own(), session, progress })
            }
            Self::Mounted(client) => client.request(request),
        }
    }

    /// With `keep_all`, nothing that it takes is evicted while it and `self` exist.
    pub fn import(&self, keep_all: bool) -> Result<Box<dyn Sink>> {
        Ok(match self {
            Self::Direct(cache, _) => Box::new(cache.import(Some(Caller::own()), keep_all)?),
            Self::Mounted(client) => Box::new(client.import(keep_all)?),
        })
    }

    pub fn source(&self) -> &dyn Source {
        match self {
            Self::Direct(cache, _) => cache,
            Self::Mounted(client) => client,
        }
    }

    /// Sends what this command has stored and named, unless a daemon will. In an outage it stays queued.
    pub fn upload(&self, ids: &[Id], names: &[NameKey]) -> Result<()> {
        let Self::Direct(cache, _) = self else { return Ok(()) };
        if cache.has_uploader()? {
            return Ok(());
        }
        match cache.upload_now(ids, names, &Bar::new("uploading")) {
            Err(error) if error.kind() == ErrorKind::Unavailable => {
                log::warn!("it stays queued for a mount or `digestfs push` to upload: {error}");
                Ok(())
            }
            sent => sent,
        }
    }

    /// Has a silent remote cost one wait of ten seconds, since the command's work does not depend on it.
    pub fn give_up_soon(self) -> Self {
        if let Self::Direct(cache, _) = &self {
            cache.remote().inspect(|remote| remote.give_up_soon());
        }
        self
    }

    /// Does the upkeep that a mount would do in the background. The command's own work is done.
    pub fn settle(&self) {
        if let Self::Direct(cache, _) = self
            && let Err(error) = cache.settle()
        {
            log::warn!("{error}");
        }
    }
}
