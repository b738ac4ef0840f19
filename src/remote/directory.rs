//! A directory in the layout of Bazel's disk cache.
//!
//! It may lie on a network filesystem that hangs, so every system call on it, `close` included,
//! is made on a thread that the caller can abandon. Others write to it too, so no symlink below its
//! root is followed.

use std::fs::{File, Metadata};
use std::io::{self, Read, Seek, SeekFrom, Write};
use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::sync::Arc;

use async_trait::async_trait;
use bytes::Bytes;
use futures_util::{StreamExt, stream};
use rustix::fs::{self as sys, AtFlags, CWD, Mode, OFlags, ResolveFlags};
use rustix::io::Errno;
use tokio::sync::{Semaphore, mpsc, oneshot};
use tokio::task::JoinHandle;

use super::backend::{Attempt, Backend, Download, Failure, Head, Key, Receipt, Span, Stat};
use super::owner::OtherOwner;
use super::upload::Source;
use crate::digest::CHUNK;
use crate::route::Route;

/// Bounds the threads that a hung filesystem can swallow.
const MAX_THREADS: usize = 128;

pub(super) struct Directory {
    root: Arc<Path>,
    other_owner: Option<OtherOwner>,
    threads: Arc<Semaphore>,
}

impl Directory {
    pub fn new(root: &Path, other_owner: Option<OtherOwner>) -> Self {
        Self { root: root.into(), other_owner, threads: Arc::new(Semaphore::new(MAX_THREADS)) }
    }

    /// Starts `job` on the open root.
    async fn start<T: Send + 'static>(
        &self,
        job: impl FnOnce(&File) -> Attempt<T> + Send + 'static,
    ) -> JoinHandle<Attempt<T>> {
        let (root, permit) = (self.root.clone(), self.threads.clone().acquire_owned().await);
        let (other_owner, job) = (self.other_owner, move || job(&open_root(&root)?));
        tokio::task::spawn_blocking(move || {
            let _permit = permit;
            match other_owner {
                Some(owner) => owner.run(job),
                None => job(),
            }
        })
    }
}

async fn finish<T>(job: JoinHandle<Attempt<T>>) -> Attempt<T> {
    job.await.map_err(|cause| Failure::Local(cause.to_string()))?
}

#[async_trait]
impl Backend for Directory {
    async fn head(&self, key: Key<'_>, _: Route) -> Attempt<Head> {
        let key = key.flat();
        let stat = finish(self.start(move |root| stat(root, key)).await).await?;
        Ok(stat.map_or(Head::Absent, Head::Found))
    }

    async fn get(&self, key: Key<'_>, span: Option<Span>, _: Route) -> Attempt<Option<Download>> {
        let key = key.flat();
        let start = span.map(|span| span.start);
        let (announce, announced) = oneshot::channel();
        let (sender, mut chunks) = mpsc::channel(2);
        let job = self.start(move |root| {
            if let Some((mut file, size)) = open(root, key)?
                && announce.send(size).is_ok()
            {
                file.seek(SeekFrom::Start(start.unwrap_or(0))).map_err(failure)?;
                send_chunks(&file, &sender);
            }
            Ok(None)
        });
        let job = job.await;
        let Ok(size) = announced.await else { return finish(job).await };
        let chunks = stream::poll_fn(move |context| chunks.poll_recv(context)).boxed();
        Ok(Some(Download { size: Some(size), start, takes_ranges: false, chunks }))
    }

    async fn put(&self, key: Key<'_>, source: Source<'_>, _: usize, _: Route) -> Attempt<Receipt> {
        let key = key.flat();
        let size = source.size();
        let upload = source.feed(|chunks| async move {
            let job = self.start(move |root| store(root, key, size, chunks).map_err(failure));
            finish(job.await).await
        });
        upload.await.map(|()| Receipt::Stored)
    }
}

/// Fails unless the root is there, since an unmounted share must not look like an empty cache.
fn open_root(root: &Path) -> Attempt<File> {
    let flags = OFlags::PATH | OFlags::DIRECTORY | OFlags::CLOEXEC;
    // The links in /proc/self lead past directories that the store's owner may not search.
    match sys::openat2(CWD, root, flags, Mode::empty(), ResolveFlags::NO_MAGICLINKS) {
        Ok(root) => Ok(root.into()),
        Err(Errno::ACCESS) => Err(failure(Errno::ACCESS.into())),
        Err(cause) => {
            Err(Failure::Unusable(format!("cannot use the directory: {cause}; create or mount it")))
        }
    }
}

fn open_below(directory: &File, path: &str, flags: OFlags) -> io::Result<File> {
    let mode = Mode::from_raw_mode(if flags.contains(OFlags::CREATE) { 0o600 } else { 0 });
    let flags = flags | OFlags::CLOEXEC;
    Ok(sys::openat2(directory, path, flags, mode, ResolveFlags::NO_SYMLINKS)?.into())
}

/// The regular file of `key`, and its size. Anything else is a miss.
fn find(root: &File, key: Key<'_>, flags: OFlags) -> Attempt<Option<(File, u64)>> {
    let opened = open_below(root, &key.sharded(), flags);
    if let Some(Errno::NOENT | Errno::NOTDIR | Errno::LOOP) =
        opened.as_ref().err().and_then(Errno::from_io_error)
    {
        return Ok(None);
    }
    let file = opened.map_err(failure)?;
    let metadata = Some(file.metadata().map_err(failure)?).filter(Metadata::is_file);
    Ok(metadata.map(|metadata| (file, metadata.len())))
}

fn stat(root: &File, key: Key<'_>) -> Attempt<Option<Stat>> {
    let modified = |file: File| file.metadata().and_then(|meta| meta.modified()).ok();
    Ok(find(root, key, OFlags::PATH)?.map(|(file, size)| Stat { size, modified: modified(file) }))
}

fn open(root: &File, key: Key<'_>) -> Attempt<Option<(File, u64)>> {
    // Opening a device can have effects, so look first. The flags cover a swap in between.
    if stat(root, key)?.is_none() {
        return Ok(None);
    }
    find(root, key, OFlags::RDONLY | OFlags::NONBLOCK | OFlags::NOCTTY)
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

fn store(root: &File, key: Key<'_>, size: u64, chunks: mpsc::Receiver<Bytes>) -> io::Result<()> {
    // A new directory admits the writers that the root admits, and every reader.
    let mode = root.metadata()?.mode() & 0o3777 | 0o755;
    let (space, digest) = key.parts();
    let scratch = make_directory(root, "tmp", mode)?;
    let space = make_directory(root, space, mode)?;
    let shard = make_directory(&space, &format!("{:02x}", digest.shard()), mode)?;

    let temporary = format!("digestfs-{:016x}", fastrand::u64(..));
    let file = open_below(&scratch, &temporary, OFlags::WRONLY | OFlags::CREATE | OFlags::EXCL)?;
    let rename = || Ok(sys::renameat(&scratch, &temporary, &shard, digest.to_string())?);
    let Err(cause) = fill(file, size, chunks).and_then(|()| rename()) else { return sync(&shard) };
    let _ = sys::unlinkat(&scratch, &temporary, AtFlags::empty());
    // In a sticky directory, another user's copy of the same object cannot be replaced.
    let stored = matches!(key, Key::Object(_))
        && cause.kind() == io::ErrorKind::PermissionDenied
        && matches!(stat(root, key), Ok(Some(found)) if found.size == size);
    if stored { Ok(()) } else { Err(cause) }
}

fn fill(mut file: File, size: u64, mut chunks: mpsc::Receiver<Bytes>) -> io::Result<()> {
    let abandoned = || io::Error::other("the upload was given up");
    let mut written = 0;
    while written < size {
        let chunk = chunks.blocking_recv().ok_or_else(abandoned)?;
        file.write_all(&chunk)?;
        written += chunk.len() as u64;
    }
    share(&file, 0o644);
    file.sync_all()?;
    drop(file);
    // A write that wakes from a hang must not replace an action result stored since.
    if chunks.is_closed() { Err(abandoned()) } else { Ok(()) }
}

/// Opens the directory `name`, made if nothing is there.
fn make_directory(parent: &File, name: &str, mode: u32) -> io::Result<File> {
    match sys::mkdirat(parent, name, Mode::from_raw_mode(mode)) {
        Err(Errno::EXIST) => return open_below(parent, name, OFlags::PATH | OFlags::DIRECTORY),
        made => made?,
    }
    let directory = open_below(parent, name, OFlags::DIRECTORY)?;
    share(&directory, mode);
    sync(parent).map(|()| directory)
}

fn sync(directory: &File) -> io::Result<()> {
    open_below(directory, ".", OFlags::DIRECTORY)?.sync_all()
}

/// Overrides the umask. Filesystems without modes, such as SMB shares, refuse and need none.
fn share(file: &File, mode: u32) {
    if let Err(cause) = sys::fchmod(file, Mode::from_raw_mode(mode)) {
        log::debug!("cannot set a mode in the remote directory: {cause}");
    }
}

fn failure(cause: io::Error) -> Failure {
    use io::ErrorKind::*;
    match cause.kind() {
        _ if Errno::from_io_error(&cause) == Some(Errno::LOOP) => Failure::Denied(
            "a symlink is in the way, and none is followed; put a directory in its place".into(),
        ),
        PermissionDenied | ReadOnlyFilesystem => {
            Failure::Denied(format!("{cause}; give this user access to the directory"))
        }
        StorageFull | QuotaExceeded | IsADirectory | NotADirectory => Failure::Denied(format!(
            "the directory cannot take the file: {cause}; make room for it"
        )),
        FileTooLarge => Failure::Refused(format!("the directory cannot take the file: {cause}")),
        _ => Failure::Transient(format!("cannot use the directory: {cause}")),
    }
}
