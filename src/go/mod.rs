//! The door for Go: its `GOCACHEPROG` protocol, on standard input and output.
//!
//! Go reads each hit from a path, at any time until it closes this program. That is the object's own, under a
//! hold. What the cache cannot take lies in a temporary directory for as long.

mod protocol;

use std::fs::File;
use std::io::{BufRead, Write};
use std::path::PathBuf;
use std::sync::Once;
use std::sync::atomic::{AtomicUsize, Ordering};

use parking_lot::Mutex;
use tempfile::{NamedTempFile, TempDir};

use protocol::{Command, Request, Requests, Response};

use crate::cache::Body;
use crate::clock;
use crate::digest::{Blob, Digest};
use crate::error::{Context, Error, Result, err};
use crate::namespace::ToolKey;

/// Most of them wait for the remote or the disk.
const THREADS: usize = 64;

/// The cache, however it is reached. All that it gives or takes stays held.
pub(crate) trait Keys: Sync {
    fn get(&self, key: ToolKey) -> Result<Option<Body>>;

    /// False if it takes no writes.
    fn put(&self, key: ToolKey, body: &File, blob: Blob) -> Result<bool>;

    fn path_of(&self, digest: Digest) -> PathBuf;
}

struct Helper<'a> {
    keys: Option<&'a dyn Keys>,
    directory: TempDir,
    warning: Once,
}

/// Answers Go until it closes. Without `keys`, all is a miss, and the build goes on.
pub(crate) fn serve(
    keys: Option<&dyn Keys>,
    input: impl BufRead + Send,
    output: impl Write + Send,
) -> Result<()> {
    let directory = TempDir::with_prefix("digestfs-go-").cannot(|| "make a temporary directory")?;
    File::create(directory.path().join("empty")).cannot(|| "make a temporary file")?;
    let (helper, output) = (Helper { keys, directory, warning: Once::new() }, Mutex::new(output));
    let send = |response: &Response| response.write(&mut *output.lock()).cannot(|| "answer Go");
    send(&Response::greeting())?;

    let mut requests = Requests::new(input, helper.directory.path());
    let (queue, queued) = crossbeam_channel::bounded::<Request>(THREADS);
    let in_flight = AtomicUsize::new(0);
    let close = std::thread::scope(|scope| {
        let mut workers = 0;
        // The workers end when this is dropped.
        let queue = queue;
        while let Some(request) = requests.next()? {
            if let Command::Close = request.command {
                return Ok(Some(request.id));
            }
            if in_flight.fetch_add(1, Ordering::Relaxed) >= workers && workers < THREADS {
                let work = || {
                    for request in &queued {
                        let response = helper.answer(request);
                        in_flight.fetch_sub(1, Ordering::Relaxed);
                        // If Go has gone, its requests end too.
                        let _ = send(&response);
                    }
                };
                std::thread::Builder::new()
                    .spawn_scoped(scope, work)
                    .cannot(|| "start a thread")?;
                workers += 1;
            }
            queue.send(request).map_err(|_| err!(Io, "no thread is left to answer Go"))?;
        }
        Ok::<_, Error>(None)
    })?;
    close.map_or(Ok(()), |id| send(&Response::to(id)))
}

impl Helper<'_> {
    fn answer(&self, Request { id, command }: Request) -> Response {
        let answered = match command {
            Command::Get(key) => Ok(self.get(id, key)),
            Command::Put { key, body, blob } => {
                self.put(key, body, blob).map(|path| Response::stored(id, path))
            }
            Command::Close => Ok(Response::to(id)),
            Command::Invalid(error) => Err(error),
        };
        answered.unwrap_or_else(|error| Response::failed(id, &error))
    }

    /// Trouble with the cache fails no build, and is mentioned once.
    fn tolerate<T>(&self, outcome: Option<Result<T>>) -> Option<T> {
        outcome?.inspect_err(|error| self.warning.call_once(|| log::warn!("{error}"))).ok()
    }

    /// The empty object has no file in a store.
    fn path_of(&self, digest: Digest) -> PathBuf {
        let keys = self.keys.filter(|_| digest != Digest::EMPTY);
        keys.map_or_else(|| self.directory.path().join("empty"), |keys| keys.path_of(digest))
    }

    fn get(&self, id: i64, key: ToolKey) -> Response {
        match self.tolerate(self.keys.map(|keys| keys.get(key))).flatten() {
            Some(Body { blob, written }) => {
                Response::hit(id, blob, clock::format(written), self.path_of(blob.digest))
            }
            None => Response::miss(id),
        }
    }

    fn put(&self, key: ToolKey, body: NamedTempFile, blob: Blob) -> Result<PathBuf> {
        let file = body.reopen().cannot(|| "read a temporary file")?;
        match self.tolerate(self.keys.map(|keys| keys.put(key, &file, blob))) {
            Some(true) => Ok(self.path_of(blob.digest)),
            _ => body.into_temp_path().keep().cannot(|| "keep a temporary file"),
        }
    }
}
