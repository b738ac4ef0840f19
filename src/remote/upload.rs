//! The bytes of an upload, handed to a backend chunk by chunk for as long as it takes them.

use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;
use std::pin::pin;
use std::time::Duration;

use bytes::Bytes;
use futures_util::future::{Either, select};
use tokio::sync::mpsc;
use tokio::time::{sleep, timeout};

use super::backend::{Attempt, Failure};

/// A larger upload goes in parts of this size, where the remote takes parts.
pub(super) const PART: u64 = 8 << 20;
/// Small, because progress shows only when a whole chunk is taken.
const CHUNK: u64 = 64 << 10;
/// Twice a download's, because the buffers on the way hide an upload's progress.
const STALL: Duration = Duration::from_secs(20);
/// Bytes a second at which a slow remote makes an upload durable before it answers.
const SLOWEST_SYNC: u64 = 32 << 20;

/// What to upload.
#[derive(Clone, Copy)]
pub enum Source<'a> {
    /// How to open a file, and its size. It is open only while a piece is read, so that a slow
    /// remote never keeps it in use.
    File(&'a (dyn Fn() -> io::Result<File> + Sync), u64),
    /// Bytes in memory.
    Bytes(&'a [u8]),
}

impl Source<'_> {
    pub(super) fn size(self) -> u64 {
        match self {
            Self::File(_, size) => size,
            Self::Bytes(bytes) => bytes.len() as u64,
        }
    }

    /// Reads consecutive pieces of `length` bytes, each when it is asked for.
    pub(super) fn pieces(self, length: u64) -> impl Iterator<Item = Attempt<Bytes>> {
        (0..self.size().div_ceil(length)).map(move |index| {
            let start = index * length;
            self.read(start, length.min(self.size() - start) as usize)
        })
    }

    pub(super) fn read(self, start: u64, length: usize) -> Attempt<Bytes> {
        match self {
            Self::Bytes(bytes) => Ok(Bytes::copy_from_slice(&bytes[start as usize..][..length])),
            Self::File(open, _) => {
                let mut buffer = vec![0; length];
                open().and_then(|file| file.read_exact_at(&mut buffer, start)).map_err(
                    |cause| Failure::Local(format!("cannot read the local file: {cause}")),
                )?;
                Ok(buffer.into())
            }
        }
    }

    /// Runs `consume` on the chunks until it ends or stalls. The channel closes only when the
    /// upload is given up, so the consumer counts the bytes to find the end.
    pub(super) async fn feed<T, F: Future<Output = Attempt<T>>>(
        self,
        consume: impl FnOnce(mpsc::Receiver<Bytes>) -> F,
    ) -> Attempt<T> {
        let (sender, receiver) = mpsc::channel(2);
        let produce = async {
            let stalled = || Failure::Transient("the upload stalled".into());
            for chunk in self.pieces(CHUNK) {
                let chunk = match chunk {
                    Ok(chunk) => chunk,
                    Err(failure) => return failure,
                };
                match timeout(STALL, sender.send(chunk)).await {
                    Ok(Ok(())) => {}
                    // The consumer stopped early, and is about to say why.
                    Ok(Err(_)) => break,
                    Err(_) => return stalled(),
                }
            }
            sleep(STALL + Duration::from_secs(self.size() / SLOWEST_SYNC)).await;
            stalled()
        };
        match select(pin!(consume(receiver)), pin!(produce)).await {
            Either::Left((outcome, _)) => outcome,
            Either::Right((failure, _)) => Err(failure),
        }
    }
}
