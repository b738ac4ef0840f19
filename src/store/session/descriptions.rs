//! What daemons tell others of themselves: in a note for `status`, and in their log.

use std::fs::File;
use std::io::Write;
use std::path::PathBuf;

use rustix::fs::OFlags;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use crate::error::{Context, Result};
use crate::store::Store;
use crate::store::dir::attempt;
use crate::store::{Domain, Process, RUN, STAGING};

const LOG: &str = "log";
pub(super) const MOUNT: &str = "mount";

/// What a mount tells `status` about itself.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct MountInfo {
    pub path: String,
    /// The process that was started. A tree that the kernel serves has none.
    pub pid: Option<u32>,
    /// The one that serves.
    pub worker: Option<u32>,
    pub read_only: bool,
    pub tree: Option<crate::Id>,
    /// Where it logs, if not to its standard error.
    pub log: Option<String>,
    pub remote: RemoteView,
}

/// What one daemon has seen of the remote, with its own credentials.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub(crate) struct RemoteView {
    /// In the last few seconds.
    pub has_asked: bool,
    pub error: Option<String>,
}

/// What an HTTP server tells `status` and `env` about itself.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct ServerInfo {
    pub address: std::net::SocketAddr,
    pub pid: u32,
    pub read_only: bool,
    pub no_auth: bool,
    pub tls: bool,
    pub started: String,
    pub remote: RemoteView,
}

impl Store {
    pub fn describe_mount(&self, info: &MountInfo) -> Result<()> {
        self.describe(MOUNT, info)
    }

    pub fn describe_server(&self, info: &ServerInfo) -> Result<()> {
        self.describe("server", info)
    }

    fn describe(&self, kind: &str, info: &impl Serialize) -> Result<()> {
        let text = serde_json::to_vec(info).cannot(|| format!("describe the {kind}"))?;
        let (staging, temporary) =
            (self.staging_dir()?, format!("{}.{kind}", self.new_file_name()));
        // It ends with its daemon, so it needs no sync.
        let mut file = staging.open_writable(&temporary, OFlags::CREATE | OFlags::EXCL)?;
        attempt("write", || staging.path().join(&temporary), || file.write_all(&text))
            .and_then(|()| {
                staging.rename(
                    temporary.as_ref(),
                    &staging,
                    self.file_name(self.locks.slot, kind).as_ref(),
                )
            })
            .inspect_err(|_| drop(staging.remove(&temporary)))
    }

    pub fn mounts(&self) -> Result<Vec<MountInfo>> {
        self.described(MOUNT, |mount: &MountInfo| mount.path.clone())
    }

    /// Those that take writes come first.
    pub fn servers(&self) -> Result<Vec<ServerInfo>> {
        let mut servers = self.described("server", |it: &ServerInfo| {
            (it.read_only, it.address, std::cmp::Reverse(it.started.clone()))
        })?;
        // After a reload, the old worker may still be finishing its connections.
        servers.dedup_by_key(|server| (server.address, server.pid));
        Ok(servers)
    }

    fn described<T: DeserializeOwned, K: Ord>(
        &self,
        kind: &str,
        order: fn(&T) -> K,
    ) -> Result<Vec<T>> {
        let mut found = Vec::new();
        for (_, Process { slot, .. }) in self.locks.holders(Domain::Session)? {
            let path = format!("{STAGING}/{}", self.file_name(slot, kind));
            let text = self.root.read(path, 1 << 16)?.unwrap_or_default();
            found.extend(serde_json::from_slice(&text));
        }
        found.sort_by_key(order);
        Ok(found)
    }

    /// The log that daemons in the background share, and its path. A long one is moved aside first.
    pub fn open_log(&self) -> Result<(File, PathBuf)> {
        const LONG: u64 = 128 << 10;
        let run = &self.locks.run;
        if run.stat(LOG)?.is_some_and(|log| log.size > LONG) {
            // Another daemon may be doing the same.
            let _ = run.rename(LOG.as_ref(), run, "log.old".as_ref());
        }
        let file = run.open_writable(LOG, OFlags::CREATE | OFlags::APPEND)?;
        Ok((file, self.root.path().join(RUN).join(LOG)))
    }
}
