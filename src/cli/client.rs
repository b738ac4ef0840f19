//! A cache as reached through a mount, by any user that it admits.

use std::ffi::OsString;
use std::fs::{self, File};
use std::io::{self, BufWriter, Read, Write};
use std::sync::Arc;

use rustix::io::Errno;
use rustix::ioctl::{Updater, ioctl};

use crate::cache::{Request, Response, missing};
use crate::daemon::TableEntry;
use crate::digest::{Blob, Digest};
use crate::error::{Context, Error, Result, err};
use crate::fs::{CONTROL_BUFFER, CONTROL_IOCTL, ControlReply, ControlRequest};
use crate::store::Origin;
use crate::transfer::{Sink, Source, Verified};
use crate::tree::{Directory, MAX_MESSAGE};

pub(super) struct Client {
    pub mount: TableEntry,
    /// The mount's root. Holds and batches belong to this handle.
    root: File,
}

impl Client {
    pub fn connect(mount: TableEntry) -> Result<Self> {
        let mount_point = &mount.mount_point;
        let root = File::open(mount_point).cannot(|| format!("open the mount {mount_point:?}"));
        let root = root.map_err(|error| match error.errno() {
            Some(libc::EACCES) => error.cure("it admits other users only with --allow-other"),
            Some(libc::ENOTCONN) => error.cure("its daemon has died, so mount it again"),
            _ => error,
        })?;
        Ok(Self { mount, root })
    }

    /// Whether its daemon still runs. The kernel never answers a `statfs` itself.
    pub fn is_connected(&self) -> bool {
        !matches!(rustix::fs::fstatfs(&self.root), Err(Errno::NOTCONN | Errno::CONNABORTED))
    }

    fn send(&self, request: &ControlRequest) -> Result<Response> {
        let asking = || format!("ask the mount {:?}", self.mount.mount_point);
        let mut buffer = [0; CONTROL_BUFFER];
        serde_json::to_writer(&mut buffer[..], request).cannot(asking)?;
        // SAFETY: the opcode says that the kernel reads and writes one buffer of exactly this size.
        match unsafe { ioctl(&self.root, Updater::<CONTROL_IOCTL, _>::new(&mut buffer)) } {
            Err(Errno::NOTTY) => {
                return Err(err!(
                    Invalid,
                    "{:?} serves a single tree; give --store a mount of the whole cache",
                    self.mount.mount_point
                ));
            }
            sent => sent.cannot(asking)?,
        }
        let json = buffer.split(|&byte| byte == 0).next().unwrap_or_default();
        let reply: ControlReply = serde_json::from_slice(json).cannot(asking)?;
        reply.map_err(|(kind, message)| Error::new(kind, message))
    }

    pub fn request(&self, request: Request) -> Result<Response> {
        self.send(&ControlRequest::Cache(request))
    }

    pub fn import(&self, keep_all: bool) -> Result<Self> {
        let import = Self::connect(self.mount.clone())?;
        import.send(&ControlRequest::Begin { keep_all }).map(|_| import)
    }

    pub fn ref_names(&self) -> Result<Vec<OsString>> {
        let refs = self.mount.mount_point.join("refs");
        let names = fs::read_dir(&refs)
            .and_then(|entries| entries.map(|entry| Ok(entry?.file_name())).collect());
        names.cannot(|| format!("list {refs:?}"))
    }
}

impl Sink for Client {
    fn reuse(&self, digest: Digest, origin: Origin) -> Result<bool> {
        Ok(matches!(self.send(&ControlRequest::Reuse { digest, origin })?, Response::Found(true)))
    }

    fn add(
        &self,
        content: &mut dyn Read,
        size: Option<u64>,
        origin: Origin,
        expected: Option<Digest>,
    ) -> Result<Blob> {
        let staging = self.mount.mount_point.join("staging");
        let writing = || format!("copy it into {staging:?}");
        let scratch = tempfile::Builder::new()
            .prefix("put-")
            .rand_bytes(16)
            .tempfile_in(&staging)
            .cannot(writing)?;
        // What can never fit is then refused before anything is evicted for it.
        if let Some(size) = size.filter(|&size| size > 1 << 20) {
            rustix::fs::fallocate(&scratch, rustix::fs::FallocateFlags::KEEP_SIZE, 0, size)
                .cannot(writing)?;
        }
        let mut writer = BufWriter::with_capacity(
            size.map_or(1 << 20, |size| size.min(1 << 20)) as usize,
            scratch.as_file(),
        );
        io::copy(content, &mut writer).and_then(|_| writer.flush()).cannot(writing)?;
        // Before the close, which would sync this one file alone.
        let name = scratch.path().file_name().unwrap_or_default().to_owned();
        match self.send(&ControlRequest::Adopt { name, origin, expected })? {
            Response::Stored(blob) => Ok(blob),
            other => {
                Err(err!(Io, "the mount answered {other:?}; is it another version of digestfs?"))
            }
        }
    }

    fn has_room(&self, size: u64) -> bool {
        rustix::fs::fstatvfs(&self.root).is_ok_and(|space| space.f_bavail * space.f_frsize > size)
    }

    fn commit(&self) -> Result<()> {
        self.send(&ControlRequest::Commit).map(drop)
    }
}

impl Source for Client {
    fn open(&self, digest: Digest) -> Result<Verified> {
        let path = self.mount.mount_point.join("by-digest").join(digest.to_string());
        let mut opened = File::open(&path);
        if opened.as_ref().is_err_and(|error| error.kind() == io::ErrorKind::NotFound) {
            // A lookup there takes an outage for a miss, and a command must not.
            self.request(Request::Hold(digest.into()))?;
            opened = File::open(&path);
        }
        match opened {
            Err(error) if error.kind() == io::ErrorKind::NotFound => Err(missing(digest.into())),
            opened => Ok(Verified {
                file: Some(opened.cannot(|| format!("open {path:?}"))?),
                _hold: None,
            }),
        }
    }

    fn directory(&self, digest: Digest) -> Result<Arc<Directory>> {
        let mut bytes = Vec::new();
        if let Some(file) = self.open(digest)?.file {
            file.take(MAX_MESSAGE + 1)
                .read_to_end(&mut bytes)
                .cannot(|| format!("read {digest}"))?;
        }
        Directory::decode(bytes).map(Arc::new)
    }
}
