//! What the public types implement, and what `put` asks of a reader.

use std::fmt::Debug;
use std::io::{self, Read};

use digestfs::{
    Cache, Digest, Error, ErrorKind, Finding, GcOptions, GcReport, Hold, Id, Name, Object,
    VerifyReport,
};

use crate::support::{Blob, MIB};
use crate::{begin, read};

#[test]
fn every_public_type_can_be_printed_and_shared_between_threads() {
    fn implements<T: Debug + Send + Sync + 'static>() {}
    implements::<(Cache, Hold, Object, Digest, Id, Name, Error, ErrorKind)>();
    implements::<(GcOptions, GcReport, Finding, VerifyReport)>();

    let ((sandbox, cache), digest) = (begin(), Digest::of("text"));
    let hold = cache.put(&b"text"[..], None).unwrap();
    assert!(format!("{cache:?}").contains(sandbox.store.to_str().unwrap()), "{cache:?}");
    assert!(format!("{hold:?}").contains(&digest.to_string()), "{hold:?}");
    let object = cache.read(digest).unwrap();
    assert!(format!("{object:?}").contains("size: 4"), "{object:?}");
}

/// Is interrupted before each read that succeeds, the one at the end too.
struct Interrupted<'a> {
    bytes: &'a [u8],
    was_interrupted: bool,
}

impl Read for Interrupted<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        self.was_interrupted = !self.was_interrupted;
        if self.was_interrupted {
            return Err(io::ErrorKind::Interrupted.into());
        }
        (&mut self.bytes).take(50_000).read(buffer)
    }
}

#[test]
fn put_reads_on_after_an_interruption() {
    let (_sandbox, cache) = begin();
    for size in [0, 10, 3 * MIB] {
        let blob = Blob::seeded(1, size);
        let reader = Interrupted { bytes: &blob.bytes, was_interrupted: false };
        let hold = cache.put(reader, Some(Digest::of(&blob.bytes))).unwrap();
        assert!(read(&cache, hold.id().digest()) == blob.bytes);
    }
}
