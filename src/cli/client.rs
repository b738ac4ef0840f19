//! A cache as reached through a mount, by any user that it admits.

use std::fs::File;
use std::io::{self, BufWriter, Read, Write};
use std::path::PathBuf;
use std::sync::Arc;

use rustix::fs::{FallocateFlags, fallocate};
use rustix::io::Errno;
use rustix::ioctl::{Updater, ioctl};
use serde::de::DeserializeOwned;
use tempfile::NamedTempFile;

use crate::cache::missing;
use crate::cache::requests::{Fetch, Request};
use crate::daemon::TableEntry;
use crate::digest::{Blob, Digest};
use crate::error::{Context, Error, Result, err};
use crate::files::{Sink, Source, Verified};
use crate::mount::{COMMAND_PREFIX, CONTROL_BUFFER, CONTROL_IOCTL, ControlReply, ControlRequest};
use crate::store::{FORMAT, OTHER_FORMAT, Origin};
use crate::tree::{Directory, MAX_MESSAGE};

pub(super) struct Client {
    pub mount: TableEntry,
    pub is_read_only: bool,
    /// The mount's root. Holds and batches belong to this handle.
    root: File,
}

impl Client {
    pub fn connect(mount: TableEntry) -> Result<Self> {
        let client = Self::open(mount)?;
        Ok(Self { is_read_only: client.send(&ControlRequest::Hello)?, ..client })
    }

    fn open(mount: TableEntry) -> Result<Self> {
        let mount_point = &mount.mount_point;
        let root = File::open(mount_point).cannot(|| format!("open the mount {mount_point:?}"));
        let root = root.map_err(|error| match error.errno() {
            Some(libc::EACCES) => error.cure("it admits other users only with --allow-other"),
            Some(libc::ENOTCONN) => error.cure("its daemon has died, so mount it again"),
            _ => error,
        })?;
        Ok(Self { mount, root, is_read_only: false })
    }

    /// Whether its daemon still runs. The kernel never answers a `statfs` itself.
    pub fn is_connected(&self) -> bool {
        !matches!(rustix::fs::fstatfs(&self.root), Err(Errno::NOTCONN | Errno::CONNABORTED))
    }

    fn send<T: DeserializeOwned>(&self, request: &ControlRequest) -> Result<T> {
        let mount_point = &self.mount.mount_point;
        let json = match self.exchange(request) {
            Err(Errno::NOTTY) => {
                return Err(err!(
                    Invalid,
                    "{mount_point:?} serves a single tree; give --store a mount of the whole cache"
                ));
            }
            Err(Errno::INVAL) => {
                let process = self
                    .mount
                    .started_by()
                    .map_or(String::new(), |pid| format!(", process {pid},"));
                let error = err!(
                    Invalid,
                    "the daemon of {mount_point:?}{process} is not of this program's format {FORMAT}; use the digestfs \
                     that it runs, or stop it and start it again with this one"
                );
                return Err(error.with_errno(OTHER_FORMAT));
            }
            Err(Errno::NOTCONN | Errno::CONNABORTED) => {
                return Err(err!(Io, "the daemon of {mount_point:?} has ended; mount it again"));
            }
            json => json.cannot(|| format!("ask the mount {mount_point:?}"))?,
        };
        let reply: ControlReply<T> =
            serde_json::from_slice(&json).cannot(|| format!("understand {mount_point:?}"))?;
        reply.map_err(|(kind, message)| Error::new(kind, message))
    }

    /// The whole reply, in however many parts it comes.
    fn exchange(&self, request: &ControlRequest) -> Result<Vec<u8>, Errno> {
        let mut reply = Vec::new();
        for request in std::iter::once(request).chain(std::iter::repeat(&ControlRequest::More)) {
            let mut buffer = [0; CONTROL_BUFFER];
            serde_json::to_writer(&mut buffer[..], &(FORMAT, request))
                .map_err(|_| Errno::TOOBIG)?;
            // SAFETY: the opcode says that the kernel reads and writes one buffer of exactly this size.
            unsafe { ioctl(&self.root, Updater::<CONTROL_IOCTL, _>::new(&mut buffer)) }?;
            let end = buffer.iter().position(|&byte| byte == 0);
            reply.extend(&buffer[..end.unwrap_or(CONTROL_BUFFER)]);
            if end.is_some() {
                break;
            }
        }
        Ok(reply)
    }

    pub fn request<R: Request>(&self, request: R) -> Result<R::Reply> {
        self.send(&ControlRequest::Cache(request.into()))
    }

    pub fn import(&self, keep_all: bool) -> Result<Self> {
        let import = Self::open(self.mount.clone())?;
        import.send(&ControlRequest::Begin { keep_all }).map(|()| import)
    }

    /// With space for `size` bytes, so that what cannot fit is refused before anything is evicted.
    fn scratch_file(&self, size: u64) -> Result<NamedTempFile> {
        let staging = self.mount.mount_point.join("staging");
        let scratch =
            tempfile::Builder::new().prefix(COMMAND_PREFIX).rand_bytes(16).tempfile_in(staging);
        let scratch = scratch.cannot(|| self.copying())?;
        if size > 1 << 20 {
            fallocate(&scratch, FallocateFlags::KEEP_SIZE, 0, size).cannot(|| self.copying())?;
        }
        Ok(scratch)
    }

    fn copying(&self) -> String {
        format!("copy it into {:?}", self.mount.mount_point.join("staging"))
    }

    fn object_path(&self, digest: Digest) -> PathBuf {
        self.mount.mount_point.join("by-digest").join(digest.to_string())
    }

    fn open_object(&self, digest: Digest) -> Result<File> {
        let path = self.object_path(digest);
        let mut opened = File::open(&path);
        if opened.as_ref().is_err_and(|error| error.kind() == io::ErrorKind::NotFound) {
            // A lookup there takes an outage for a miss, and a command must not.
            self.request(Fetch { id: digest.into(), holds: true })?;
            opened = File::open(&path);
        }
        match opened {
            Err(error) if error.kind() == io::ErrorKind::NotFound => Err(missing(digest.into())),
            opened => opened.cannot(|| format!("open {path:?}")),
        }
    }
}

impl Sink for Client {
    fn reuse(&self, digest: Digest, origin: Origin) -> Result<bool> {
        self.send(&ControlRequest::Reuse { digest, origin })
    }

    fn add(
        &self,
        content: &mut dyn Read,
        size: Option<u64>,
        origin: Origin,
        expected: Option<Digest>,
    ) -> Result<Blob> {
        let scratch = self.scratch_file(size.unwrap_or(0))?;
        let mut writer = BufWriter::with_capacity(
            size.map_or(1 << 20, |size| size.min(1 << 20)) as usize,
            scratch.as_file(),
        );
        io::copy(content, &mut writer).and_then(|_| writer.flush()).cannot(|| self.copying())?;
        // Before the close, which would sync this one file alone.
        let name = scratch.path().file_name().unwrap_or_default().to_owned();
        self.send(&ControlRequest::Adopt { name, origin, expected })
    }

    fn has_space(&self, size: u64) -> bool {
        rustix::fs::fstatvfs(&self.root).is_ok_and(|space| space.f_bavail * space.f_frsize > size)
    }

    fn make_space(&self, size: u64) -> Result<()> {
        self.commit().and_then(|()| self.scratch_file(size)).map(drop)
    }

    fn commit(&self) -> Result<()> {
        self.send(&ControlRequest::Commit)
    }
}

impl Source for Client {
    fn open(&self, digest: Digest) -> Result<Box<dyn Verified>> {
        Ok(Box::new(self.open_object(digest)?))
    }

    fn directory(&self, digest: Digest) -> Result<Arc<Directory>> {
        let (mut bytes, file) = (Vec::new(), self.open_object(digest)?);
        file.take(MAX_MESSAGE + 1).read_to_end(&mut bytes).cannot(|| format!("read {digest}"))?;
        Directory::decode(bytes).map(Arc::new)
    }
}
