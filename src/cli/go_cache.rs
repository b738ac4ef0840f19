//! `go-cache`.

use std::fs::File;
use std::io::{self, BufReader};
use std::path::PathBuf;

use super::access::Access;
use super::scope::Purpose;
use super::{Globals, YES};
use crate::cache::requests::{GetKey, SetKey};
use crate::cache::{Body, JobContext};
use crate::digest::{Blob, CHUNK, Digest};
use crate::error::Result;
use crate::go::{self, Keys};
use crate::names::ToolKey;
use crate::store::{IfAbsent, Origin, object_path};

struct Reached {
    access: Access,
    job: JobContext,
    may_write: bool,
}

pub(super) fn go_cache(globals: &Globals, read_only: bool) -> anyhow::Result<u8> {
    let open =
        || anyhow::Ok((globals.context(Purpose::Tools)?, Access::open(globals, IfAbsent::Create)?));
    let opened = open().inspect_err(|error| log::warn!("Go gets no cache: {error:#}"));
    let cache = opened.ok().map(|(job, access)| {
        if let Access::Direct(cache, _) = &access {
            cache.store.syncs.share();
        }
        let ask = || access.ask(SetKey { job: job.clone(), entry: None });
        let may_write = !read_only
            && ask().inspect_err(|error| log::warn!("Go only reads the cache: {error}")).is_ok();
        Reached { access, job, may_write }
    });
    let keys = cache.as_ref().map(|cache| cache as &dyn Keys);
    go::serve(keys, BufReader::with_capacity(CHUNK, io::stdin()), io::stdout())?;
    cache.inspect(|cache| cache.access.settle());
    Ok(YES)
}

impl Keys for Reached {
    fn get(&self, key: ToolKey) -> Result<Option<Body>> {
        self.access.ask(GetKey { job: self.job.clone(), key })
    }

    fn put(&self, key: ToolKey, mut body: &File, blob: Blob) -> Result<bool> {
        if self.may_write {
            let import = self.access.import(false)?;
            if !import.reuse(blob.digest, Origin::Part)? {
                import.add(&mut body, Some(blob.size), Origin::Part, Some(blob.digest))?;
            }
            import.commit()?;
            self.access.ask(SetKey { job: self.job.clone(), entry: Some((key, blob.digest)) })?;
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
