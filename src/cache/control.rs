//! Requests that work the same on a store and through a mount.

use serde::{Deserialize, Serialize};

use super::Cache;
use super::fetch::Asker;
use super::names::{Caller, NameWrite};
use crate::error::Result;
use crate::id::Id;
use crate::namespace::NameKey;
use crate::progress::Progress;
use crate::store::{Hold, Record};

#[derive(Debug, Serialize, Deserialize)]
pub(crate) enum Request {
    Has {
        id: Id,
        local: bool,
    },
    /// The hold lasts as long as the list that it is put on.
    Hold(Id),
    WriteName(NameWrite),
    ReadName {
        key: NameKey,
        local: bool,
    },
    RemoveName(NameKey),
}

#[derive(Debug, Serialize, Deserialize)]
pub(crate) enum Response {
    Done,
    Found(bool),
    Name(Option<Record>),
    Stored(crate::digest::Blob),
}

impl Cache {
    pub(crate) fn has_id(&self, id: Id, local: bool) -> Result<bool> {
        match id {
            Id::Tree(root) => self.has_tree(root, local),
            Id::Object(digest) if local => Ok(self.store.objects.size(digest)?.is_some()),
            Id::Object(digest) => Ok(self.size(digest, Asker::Command)?.is_some()),
        }
    }

    pub(crate) fn execute(
        &self,
        request: &Request,
        caller: Caller,
        keep: impl FnOnce(Id, Hold),
        progress: &dyn Progress,
    ) -> Result<Response> {
        match request {
            &Request::Has { id, local } => return self.has_id(id, local).map(Response::Found),
            Request::ReadName { key, local: true } => {
                return Ok(Response::Name(self.resolve_listed(key)));
            }
            Request::ReadName { key, .. } => {
                let record = self.resolve(key, Asker::Command)?;
                self.store.names.record_use(key);
                return Ok(Response::Name(record));
            }
            &Request::Hold(id) => keep(id, self.obtain(id, progress)?),
            Request::WriteName(write) => self.write_name(write, caller, progress)?,
            Request::RemoveName(key) => self.remove_name(key, caller)?,
        }
        Ok(Response::Done)
    }
}
