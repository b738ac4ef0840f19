//! Refs and action entries behind one face, in a mount and on a remote.

#![allow(dead_code, reason = "each test crate uses a part")]

use std::fs::{self, File};
use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};

use crate::servers::HttpCache;
use crate::support::{Blob, Mount, Sandbox, close};

/// Long enough for a loaded name to be due for a refresh.
pub const STALE: Duration = Duration::from_secs(120);
/// Long enough for a name with `--ttl 1h` to expire.
pub const EXPIRED: Duration = Duration::from_secs(7200);

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Entry {
    Ref(&'static str),
    /// Its key is the hash of this text.
    Action(&'static str),
}

/// A length-delimited field of a protobuf message.
pub fn field(number: u8, bytes: &[u8]) -> Vec<u8> {
    let mut field = vec![number << 3 | 2];
    prost::encoding::encode_varint(bytes.len() as u64, &mut field);
    [&field, bytes].concat()
}

/// A `Digest` message.
pub fn digest_of(blob: &Blob) -> Vec<u8> {
    let mut digest = [field(1, blob.hex.as_bytes()), vec![2 << 3]].concat();
    prost::encoding::encode_varint(blob.bytes.len() as u64, &mut digest);
    digest
}

/// An `ActionResult` with one output file.
pub fn result_naming(path: &str, output: &Blob) -> Vec<u8> {
    field(2, &[field(1, path.as_bytes()), field(2, &digest_of(output))].concat())
}

pub fn cas_path(mount: &Mount, blob: &Blob) -> PathBuf {
    mount.path(format!("bazel/cas/{}/{}", &blob.hex[..2], blob.hex))
}

/// Writes a file as Bazel does.
pub fn save(mount: &Mount, path: &Path, bytes: &[u8]) -> io::Result<()> {
    let temporary = mount.path(format!("bazel/tmp/{}", fastrand::u64(..)));
    let mut file = File::create_new(&temporary)?;
    file.write_all(bytes)?;
    file.sync_all()?;
    close(file)?;
    fs::create_dir_all(path.parent().unwrap())?;
    fs::rename(temporary, path)
}

/// Sets a file's time by its path, which is Bazel's test for existence.
pub fn touch(path: &Path) -> io::Result<()> {
    use rustix::fs::{AtFlags, CWD, Timespec, Timestamps, utimensat};
    let now = Timespec::try_from(SystemTime::UNIX_EPOCH.elapsed().unwrap()).unwrap();
    let times = Timestamps { last_access: now, last_modification: now };
    Ok(utimensat(CWD, path, &times, AtFlags::empty())?)
}

impl Entry {
    pub fn key(self) -> String {
        match self {
            Self::Ref(name) => Blob::of(format!("digestfs ref\0{name}")).hex,
            Self::Action(text) => Blob::of(text).hex,
        }
    }

    pub fn url_path(self) -> String {
        format!("/ac/{}", self.key())
    }

    pub fn path(self, mount: &Mount) -> PathBuf {
        match self {
            Self::Ref(name) => mount.path("refs").join(name),
            Self::Action(_) => mount.path(format!("bazel/ac/{}/{}", &self.key()[..2], self.key())),
        }
    }

    /// What a remote holds for an entry with this value.
    pub fn encode(self, value: &Blob) -> Vec<u8> {
        match self {
            Self::Ref(_) => result_naming("digestfs-object", value),
            Self::Action(_) => value.bytes.clone(),
        }
    }

    /// Gives the entry this value on the remote, as another host would.
    pub fn offer(self, server: &HttpCache, value: &Blob) {
        if let Self::Ref(_) = self {
            server.insert(&format!("/cas/{}", value.hex), &*value.bytes);
        }
        server.insert(&self.url_path(), self.encode(value));
    }

    #[track_caller]
    pub fn write(self, sandbox: &Sandbox, mount: &Mount, value: &Blob) {
        match self {
            Self::Ref(name) => {
                sandbox.run_with_input(&["put", "--ref", name, "-"], &value.bytes).ok();
            }
            Self::Action(_) => save(mount, &self.path(mount), &value.bytes).unwrap(),
        }
    }

    /// The digest of the entry's value. Any error but a miss fails the test.
    #[track_caller]
    pub fn read(self, mount: &Mount) -> Option<String> {
        let value = match self {
            Self::Ref(_) => fs::read_link(self.path(mount))
                .map(|target| target.file_name().unwrap().to_str().unwrap().to_owned()),
            Self::Action(_) => fs::read(self.path(mount)).map(|bytes| Blob::of(bytes).hex),
        };
        match value {
            Err(error) if error.kind() == io::ErrorKind::NotFound => None,
            value => Some(value.unwrap()),
        }
    }

    /// As [`Self::read`], without loading.
    #[track_caller]
    pub fn read_local(self, mount: &Mount) -> Option<String> {
        let path = self.path(mount);
        let mut listing = fs::read_dir(path.parent().unwrap()).unwrap();
        listing.any(|entry| entry.unwrap().path() == path).then(|| self.read(mount))?
    }
}
