//! The cache as its users see it: the store first, then the remote, within the limits.
//!
//! The methods of [`Cache`] are the one API of the mount, the server, the commands and the library. Each file here has
//! those for one concept.

mod actions;
mod api;
mod export;
mod fetch;
mod import;
mod invocations;
mod names;
mod naming;
mod objects;
mod pack;
mod presence;
mod read;
mod read_ahead;
mod relay;
pub(crate) mod requests;
mod rights;
mod saves;
mod scopes;
mod session;
mod status;
mod tools;
mod trees;
mod unpack;
mod upkeep;
mod upload;
mod upstream;
mod usage;
mod why;
mod write;

use std::path::Path;
use std::sync::Arc;

pub use api::Object;
pub(crate) use export::Export;
pub(crate) use fetch::Size;
pub(crate) use import::{Import, ImportRecord};
pub(crate) use invocations::{Invocation, Invocations};
pub(crate) use naming::{Condition, NameWrite};
pub use objects::Hold;
pub(crate) use read::{Reader, ReaderRecord};
pub(crate) use rights::{Caller, Grant, JobContext, Principal, Wish};
pub(crate) use saves::{Disk, Lookup, Restored};
pub(crate) use session::Session;
pub(crate) use status::{Holder, Listed, Pin, RemoteHealth, Status};
pub(crate) use tools::{Body, Hit};
pub(crate) use upkeep::Upkeep;
pub(crate) use why::{NameWriter, Why, WhyKey};
pub(crate) use write::{Resumed, Writer, WriterRecord};

use crate::error::{Error, Result, err};
use crate::gc::Collector;
use crate::id::Id;
use crate::store::{IfAbsent, Store};

/// A handle on a store, which it shares with any number of mounts and other processes.
///
/// Clones are cheap, and all methods may be called from any thread.
#[derive(Clone)]
pub struct Cache {
    pub(crate) store: Arc<Store>,
    pub(crate) collector: Arc<Collector>,
    upstream: Arc<upstream::Upstream>,
    uploader: Arc<upload::Uploader>,
    trees: Arc<trees::KnownTrees>,
}

impl Cache {
    pub(crate) fn at(path: &Path, if_absent: IfAbsent) -> Result<Self> {
        Self::over(Store::open(path, if_absent)?)
    }

    pub(crate) fn over(store: Store) -> Result<Self> {
        store.load_config()?;
        let (store, (upstream, uploader, trees)) = (Arc::new(store), Default::default());
        Ok(Self {
            collector: Collector::new(store.clone()).into(),
            store,
            upstream,
            uploader,
            trees,
        })
    }
}

impl std::fmt::Debug for Cache {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_tuple("Cache").field(&self.store.root.path()).finish()
    }
}

pub(crate) fn missing(id: Id) -> Error {
    err!(Missing, "{id} is not in the cache")
}
