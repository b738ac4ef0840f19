//! Go's `GOCACHEPROG` protocol, on standard input and output.

mod paths;
mod protocol;

use std::collections::HashMap;
use std::fs::File;
use std::io::{BufRead, Write};
use std::path::PathBuf;
use std::sync::Once;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};
use std::time::SystemTime;

use parking_lot::Mutex;
use tempfile::NamedTempFile;

use paths::Paths;
use protocol::{Command, Request, Requests, Response};

use crate::cache::Body;
use crate::clock;
use crate::digest::{Blob, Digest};
use crate::error::{Context, Error, ErrorKind, Result, err};
use crate::names::ToolKey;

/// Most of them wait for the remote or the disk.
const THREADS: usize = 64;

/// The cache, however it is reached. All that it gives or takes stays held.
pub(crate) trait Keys: Sync {
    fn get(&self, key: ToolKey) -> Result<Option<Body>>;

    /// False if it takes no writes.
    fn put(&self, key: ToolKey, body: &File, blob: Blob) -> Result<bool>;

    /// The store or the mount.
    fn root(&self) -> PathBuf;

    /// Where an object lies below that.
    fn path_of(&self, digest: Digest) -> PathBuf;
}

struct Helper<'a> {
    keys: Option<&'a dyn Keys>,
    paths: Paths,
    /// What was written before this is a miss.
    cleaned: Option<SystemTime>,
    /// What Go has put and the cache has not taken. Go expects to get that back.
    unstored: Mutex<HashMap<Digest, (Blob, PathBuf)>>,
    is_full: AtomicBool,
    warning: Once,
}

/// Answers Go until it closes. Without `keys`, only this build's own outputs are hits.
pub(crate) fn serve(
    keys: Option<&dyn Keys>,
    input: impl BufRead + Send,
    output: impl Write + Send,
) -> Result<()> {
    let paths = Paths::new(keys.map(Keys::root))?;
    let helper = Helper {
        keys,
        cleaned: paths.last_clean(),
        paths,
        unstored: Mutex::default(),
        is_full: false.into(),
        warning: Once::new(),
    };
    let output = Mutex::new(output);
    let send = |response: &Response| response.write(&mut *output.lock()).cannot(|| "answer Go");
    send(&Response::greeting())?;

    let mut requests = Requests::new(input, helper.paths.directory());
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
    // A cache that is too small for one build evicts its outputs as soon as their holds end.
    helper.tolerate(helper.is_full.load(Ordering::Relaxed).then(|| helper.paths.copy_out()));
    helper.paths.sweep();
    close.map_or(Ok(()), |id| send(&Response::to(id)))
}

impl Helper<'_> {
    fn answer(&self, Request { id, command }: Request) -> Response {
        let answered = match command {
            Command::Get(key) => self.get(id, key),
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
        let note = |error: &Error| {
            self.is_full.fetch_or(error.kind() == ErrorKind::Full, Ordering::Relaxed);
            self.warning.call_once(|| log::warn!("{error}"));
        };
        outcome?.inspect_err(note).ok()
    }

    /// The empty object has no file in a store.
    fn path_of(&self, digest: Digest) -> Result<PathBuf> {
        match self.keys.filter(|_| digest != Digest::EMPTY) {
            Some(keys) => Ok(self.paths.in_cache(keys.path_of(digest))),
            None => self.paths.keep(self.paths.new_file()?, digest),
        }
    }

    fn get(&self, id: i64, key: ToolKey) -> Result<Response> {
        if let Some((blob, path)) = self.unstored.lock().get(&key.name().hash).cloned() {
            return Ok(Response::hit(id, blob, clock::format(clock::now()), path));
        }
        let found = self.tolerate(self.keys.map(|keys| keys.get(key))).flatten();
        let Some(Body { blob, written }) = found.filter(|it| Some(it.written) > self.cleaned)
        else {
            return Ok(Response::miss(id));
        };
        Ok(Response::hit(id, blob, clock::format(written), self.path_of(blob.digest)?))
    }

    fn put(&self, key: ToolKey, body: NamedTempFile, blob: Blob) -> Result<PathBuf> {
        let (file, hash) = (body.reopen().cannot(|| "read a temporary file")?, key.name().hash);
        if self.tolerate(self.keys.map(|keys| keys.put(key, &file, blob))) == Some(true) {
            self.unstored.lock().remove(&hash);
            return self.path_of(blob.digest);
        }
        let path = self.paths.keep(body, blob.digest)?;
        self.unstored.lock().insert(hash, (blob, path.clone()));
        Ok(path)
    }
}
