//! SHA-256 digests, and hashing of files.

use std::ffi::OsStr;
use std::fs::File;
use std::os::unix::fs::FileExt;
use std::{fmt, io};

use sha2::{Digest as _, Sha256};

/// The SHA-256 of an object's bytes. It displays as 64 lower-case hex digits.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Digest([u8; 32]);

impl Digest {
    /// The digest of no bytes. That object always exists.
    pub const EMPTY: Self = Self([
        0xe3, 0xb0, 0xc4, 0x42, 0x98, 0xfc, 0x1c, 0x14, 0x9a, 0xfb, 0xf4, 0xc8, 0x99, 0x6f, 0xb9,
        0x24, 0x27, 0xae, 0x41, 0xe4, 0x64, 0x9b, 0x93, 0x4c, 0xa4, 0x95, 0x99, 0x1b, 0x78, 0x52,
        0xb8, 0x55,
    ]);

    /// Hashes `bytes`.
    pub fn of(bytes: impl AsRef<[u8]>) -> Self {
        Self(Sha256::digest(bytes).into())
    }

    /// The 32 raw bytes.
    pub fn as_bytes(&self) -> &[u8; 32] {
        &self.0
    }

    /// Reads the one spelling that file names use: 64 lower-case hex digits.
    pub(crate) fn from_hex(text: impl AsRef<[u8]>) -> Option<Self> {
        let text = text.as_ref();
        let bytes = const_hex::decode_to_array(text).ok()?;
        // The decoder also takes capitals, and `0x` in front.
        (const_hex::Buffer::<32>::new().format(&bytes).as_bytes() == text).then_some(Self(bytes))
    }

    /// The digest that the file `name` stands for, if it belongs in `shard`.
    pub(crate) fn in_shard(shard: u8, name: &OsStr) -> Option<Self> {
        Self::from_hex(name.as_encoded_bytes()).filter(|digest| digest.shard() == shard)
    }

    /// The digest in a name of the form `<hex>.<random>`.
    pub(crate) fn from_stem(name: &OsStr) -> Option<Self> {
        Self::from_hex(name.to_str()?.split_once('.')?.0)
    }

    /// The first byte, which picks the directory that the object lies in.
    pub(crate) fn shard(&self) -> u8 {
        self.0[0]
    }

    /// The first eight bytes. They stand in for the digest where a rare collision only errs on
    /// the safe side, as in sets of protected objects.
    pub(crate) fn prefix(&self) -> u64 {
        let [a, b, c, d, e, f, g, h, ..] = self.0;
        u64::from_be_bytes([a, b, c, d, e, f, g, h])
    }
}

impl From<[u8; 32]> for Digest {
    fn from(bytes: [u8; 32]) -> Self {
        Self(bytes)
    }
}

impl fmt::Display for Digest {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(const_hex::Buffer::<32>::new().format(&self.0))
    }
}

impl fmt::Debug for Digest {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

impl serde::Serialize for Digest {
    fn serialize<S: serde::Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        if serializer.is_human_readable() {
            serializer.collect_str(self)
        } else {
            self.0.serialize(serializer)
        }
    }
}

impl<'de> serde::Deserialize<'de> for Digest {
    fn deserialize<D: serde::Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        if !deserializer.is_human_readable() {
            return <[u8; 32]>::deserialize(deserializer).map(Self);
        }
        Self::from_hex(String::deserialize(deserializer)?)
            .ok_or_else(|| serde::de::Error::custom("expected 64 lower-case hex digits"))
    }
}

/// A digest together with the length of the bytes behind it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, serde::Serialize, serde::Deserialize)]
pub(crate) struct Blob {
    pub digest: Digest,
    pub size: u64,
}

impl Blob {
    pub fn of(bytes: &[u8]) -> Self {
        Self { digest: Digest::of(bytes), size: bytes.len() as u64 }
    }
}

/// A blob as the Remote Execution API spells it.
#[derive(Clone, PartialEq, prost::Message)]
pub(crate) struct WireDigest {
    #[prost(string, tag = "1")]
    pub hash: String,
    #[prost(int64, tag = "2")]
    pub size_bytes: i64,
}

impl WireDigest {
    pub fn blob(&self) -> Option<Blob> {
        let (digest, size) = (Digest::from_hex(&self.hash)?, self.size_bytes.try_into().ok()?);
        // The kernel reads nothing of a file of size 0, so that claim could never be checked.
        ((size == 0) == (digest == Digest::EMPTY)).then_some(Blob { digest, size })
    }
}

impl From<Blob> for WireDigest {
    fn from(blob: Blob) -> Self {
        Self { hash: blob.digest.to_string(), size_bytes: blob.size as i64 }
    }
}

/// How much is read at a time: large enough to hide the system call, small enough for the L2 cache.
pub(crate) const CHUNK: usize = 256 << 10;

/// A hash of the first [`Hasher::len`] bytes of something.
#[derive(Clone, Default)]
pub(crate) struct Hasher {
    state: Sha256,
    len: u64,
}

impl Hasher {
    pub fn len(&self) -> u64 {
        self.len
    }

    pub fn update(&mut self, bytes: &[u8]) {
        self.state.update(bytes);
        self.len += bytes.len() as u64;
    }

    /// Takes in `file` from where the hash stands up to `end`, or to the file's end if sooner.
    pub fn catch_up(&mut self, file: &File, end: u64) -> io::Result<()> {
        let left = |len: u64| end.saturating_sub(len).min(CHUNK as u64) as usize;
        let mut buffer = vec![0; left(self.len)];
        while self.len < end {
            match file.read_at(&mut buffer[..left(self.len)], self.len)? {
                0 => break,
                read => self.update(&buffer[..read]),
            }
        }
        Ok(())
    }

    /// What the bytes so far come to. Hashing can go on afterwards.
    pub fn blob(&self) -> Blob {
        Blob { digest: Digest(self.state.clone().finalize().into()), size: self.len }
    }
}

impl io::Write for Hasher {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.update(bytes);
        Ok(bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
