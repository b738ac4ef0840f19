//! A directory in the layout of Bazel's disk cache.
//!
//! It may lie on a network filesystem that hangs, so every system call on it, `close` included,
//! is made on a thread that the caller can abandon.

use std::fs::{self, File, Permissions};
use std::io::{self, Read, Write};
use std::os::unix::fs::{OpenOptionsExt, PermissionsExt};
use std::path::Path;
use std::sync::Arc;

use async_trait::async_trait;
use bytes::Bytes;
use futures_util::{StreamExt, stream};
use rustix::io::Errno;
use tokio::sync::{Semaphore, mpsc, oneshot};
use tokio::task::JoinHandle;

use super::backend::{Attempt, Backend, Download, Failure, Key};
use super::upload::Source;
use crate::digest::CHUNK;

/// Bounds the threads that a hung filesystem can swallow.
const MOST_THREADS: usize = 128;

pub(super) struct Directory {
    root: Arc<Path>,
    threads: Arc<Semaphore>,
}

impl Directory {
    pub fn new(root: &Path) -> Self {
        Self { root: root.into(), threads: Arc::new(Semaphore::new(MOST_THREADS)) }
    }

    async fn start<T: Send + 'static>(
        &self,
        job: impl FnOnce(&Path) -> Attempt<T> + Send + 'static,
    ) -> JoinHandle<Attempt<T>> {
        let (root, permit) = (self.root.clone(), self.threads.clone().acquire_owned().await);
        tokio::task::spawn_blocking(move || {
            let _permit = permit;
            job(&root)
        })
    }
}

async fn finish<T>(job: JoinHandle<Attempt<T>>) -> Attempt<T> {
    job.await.map_err(|cause| Failure::Local(cause.to_string()))?
}

#[async_trait]
impl Backend for Directory {
    async fn size(&self, key: Key) -> Attempt<Option<u64>> {
        finish(self.start(move |root| size(root, key)).await).await
    }

    async fn get(&self, key: Key) -> Attempt<Option<Download>> {
        let (announce, announced) = oneshot::channel();
        let (sender, mut chunks) = mpsc::channel(2);
        let job = self.start(move |root| {
            if let Some((file, size)) = open(root, key)?
                && announce.send(size).is_ok()
            {
                send_chunks(&file, &sender);
            }
            Ok(None)
        });
        let job = job.await;
        let Ok(size) = announced.await else { return finish(job).await };
        let chunks = stream::poll_fn(move |context| chunks.poll_recv(context)).boxed();
        Ok(Some(Download { announced: Some(size), chunks }))
    }

    async fn put(&self, key: Key, source: Source<'_>) -> Attempt<()> {
        let size = source.size();
        let upload = source.feed(|chunks| async move {
            let job = self.start(move |root| {
                store(root, root_mode(root)?, key, size, chunks).map_err(failure)
            });
            finish(job.await).await
        });
        upload.await
    }
}

/// Fails unless the root is there, since an unmounted share must not look like an empty cache.
fn root_mode(root: &Path) -> Attempt<u32> {
    let cause = match fs::metadata(root) {
        Ok(metadata) if metadata.is_dir() => return Ok(metadata.permissions().mode()),
        Ok(_) => Errno::NOTDIR.into(),
        Err(cause) => cause,
    };
    Err(Failure::Unusable(format!("cannot use the directory: {cause}; create or mount it")))
}

/// Turns the absence of a file into a miss.
fn present<T>(root: &Path, outcome: io::Result<T>) -> Attempt<Option<T>> {
    match outcome.as_ref().err().and_then(Errno::from_io_error) {
        Some(Errno::NOENT | Errno::NOTDIR | Errno::LOOP) => root_mode(root).map(|_| None),
        _ => outcome.map(Some).map_err(failure),
    }
}

fn size(root: &Path, key: Key) -> Attempt<Option<u64>> {
    let metadata = present(root, fs::symlink_metadata(root.join(key.sharded())))?;
    Ok(metadata.filter(fs::Metadata::is_file).map(|metadata| metadata.len()))
}

fn open(root: &Path, key: Key) -> Attempt<Option<(File, u64)>> {
    // Opening a device can have effects, so look first. The flags cover a swap in between.
    if size(root, key)?.is_none() {
        return Ok(None);
    }
    let opened = File::options()
        .read(true)
        .custom_flags(libc::O_NOFOLLOW | libc::O_NONBLOCK | libc::O_NOCTTY)
        .open(root.join(key.sharded()));
    let Some(file) = present(root, opened)? else { return Ok(None) };
    let metadata = file.metadata().map_err(failure)?;
    Ok(metadata.is_file().then_some((file, metadata.len())))
}

fn send_chunks(file: &File, sender: &mpsc::Sender<Attempt<Bytes>>) {
    loop {
        let mut chunk = Vec::with_capacity(CHUNK);
        let read = file.take(CHUNK as u64).read_to_end(&mut chunk);
        let last = !matches!(read, Ok(CHUNK));
        if matches!(read, Ok(0))
            || sender.blocking_send(read.map(|_| chunk.into()).map_err(failure)).is_err()
            || last
        {
            return;
        }
    }
}

fn store(
    root: &Path,
    root_mode: u32,
    key: Key,
    size: u64,
    mut chunks: mpsc::Receiver<Bytes>,
) -> io::Result<()> {
    let abandoned = || io::Error::other("the upload was given up");
    let target = root.join(key.sharded());
    let (scratch, space) = (root.join("tmp"), root.join(key.parts().0));
    let shard = target.parent().unwrap_or(&space);
    for directory in [&scratch, &space, shard] {
        make_directory(directory, root_mode)?;
    }

    let mut file = tempfile::Builder::new().prefix("digestfs-").tempfile_in(scratch)?;
    let mut written = 0;
    while written < size {
        let chunk = chunks.blocking_recv().ok_or_else(abandoned)?;
        file.as_file_mut().write_all(&chunk)?;
        written += chunk.len() as u64;
    }
    share(file.path(), 0o644);
    file.as_file().sync_all()?;
    // A write that wakes from a hang must not replace an action result stored since.
    if chunks.is_closed() {
        return Err(abandoned());
    }
    if let Err(refusal) = file.persist(&target) {
        // In a sticky directory, another user's copy of the same object cannot be replaced.
        let stored = matches!(key, Key::Object(_))
            && refusal.error.kind() == io::ErrorKind::PermissionDenied
            && matches!(self::size(root, key), Ok(Some(found)) if found == size);
        return if stored { Ok(()) } else { Err(refusal.error) };
    }
    File::open(shard)?.sync_all()
}

/// A new directory admits the writers that the root admits, and every reader.
fn make_directory(path: &Path, root_mode: u32) -> io::Result<()> {
    match fs::create_dir(path) {
        Err(cause) if cause.kind() == io::ErrorKind::AlreadyExists => return Ok(()),
        created => created?,
    }
    share(path, root_mode & 0o3777 | 0o755);
    File::open(path.join(".."))?.sync_all()
}

/// Overrides the umask. Filesystems without modes, such as SMB shares, refuse and need none.
fn share(path: &Path, mode: u32) {
    if let Err(cause) = fs::set_permissions(path, Permissions::from_mode(mode)) {
        log::debug!("cannot set the mode of {path:?}: {cause}");
    }
}

fn failure(cause: io::Error) -> Failure {
    use io::ErrorKind::*;
    match cause.kind() {
        PermissionDenied | ReadOnlyFilesystem => {
            Failure::Denied(format!("{cause}; give this user access to the directory"))
        }
        StorageFull | QuotaExceeded | FileTooLarge | IsADirectory | NotADirectory => {
            Failure::Refused(format!("the directory cannot take the file: {cause}"))
        }
        _ => Failure::Transient(format!("cannot use the directory: {cause}")),
    }
}
