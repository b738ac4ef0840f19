//! `go-cache`.

use std::fs::File;
use std::io::{self, BufReader};
use std::path::PathBuf;

use super::access::Access;
use super::{Globals, YES};
use crate::cache::Body;
use crate::cache::requests::{GetKey, SetKey};
use crate::digest::{Blob, CHUNK, Digest};
use crate::error::Result;
use crate::go::{self, Keys};
use crate::names::ToolKey;
use crate::store::{IfAbsent, Origin, object_path};

struct Reached {
    access: Access,
    may_write: bool,
}

pub(super) fn go_cache(globals: &Globals, read_only: bool) -> anyhow::Result<u8> {
    let access = Access::open(globals, IfAbsent::Create)
        .inspect_err(|error| log::warn!("Go gets no cache: {error:#}"));
    let cache = access.ok().map(|access| {
        if let Access::Direct(cache, _) = &access {
            cache.store.syncs.share();
        }
        let ask = || access.ask(SetKey { entry: None });
        let may_write = !read_only
            && ask().inspect_err(|error| log::warn!("Go only reads the cache: {error}")).is_ok();
        Reached { access, may_write }
    });
    let keys = cache.as_ref().map(|cache| cache as &dyn Keys);
    go::serve(keys, BufReader::with_capacity(CHUNK, io::stdin()), io::stdout())?;
    cache.inspect(|cache| cache.access.settle());
    Ok(YES)
}

impl Keys for Reached {
    fn get(&self, key: ToolKey) -> Result<Option<Body>> {
        self.access.ask(GetKey { key })
    }

    fn put(&self, key: ToolKey, mut body: &File, blob: Blob) -> Result<bool> {
        if self.may_write {
            let import = self.access.import(false)?;
            if !import.reuse(blob.digest, Origin::Part)? {
                import.add(&mut body, Some(blob.size), Origin::Part, Some(blob.digest))?;
            }
            import.commit()?;
            self.access.ask(SetKey { entry: Some((key, blob.digest)) })?;
        }
        Ok(self.may_write)
    }

    fn root(&self) -> PathBuf {
        match &self.access {
            Access::Direct(..) => self.access.store_path().into(),
            Access::Mounted(client) => client.mount.mount_point.clone(),
        }
    }

    fn path_of(&self, digest: Digest) -> PathBuf {
        match &self.access {
            Access::Direct(..) => object_path(digest),
            Access::Mounted(_) => format!("by-digest/{digest}").into(),
        }
    }
}
