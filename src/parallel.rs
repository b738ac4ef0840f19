//! Spreading a list of work over threads.

use std::num::NonZero;
use std::thread;

use parking_lot::Mutex;

use crate::error::Result;

pub(crate) fn cores() -> usize {
    thread::available_parallelism().map_or(1, NonZero::get)
}

/// Runs `work` on every item, on up to `threads` threads. The first error ends the run.
pub(crate) fn for_each<I: Iterator + Send>(
    threads: usize,
    items: impl IntoIterator<IntoIter = I>,
    work: impl Fn(I::Item) -> Result<()> + Sync,
) -> Result<()> {
    let items = items.into_iter();
    let threads = threads.min(items.size_hint().1.unwrap_or(usize::MAX));
    let remaining: Mutex<Result<I>> = Mutex::new(Ok(items));
    let next = || remaining.lock().as_mut().ok()?.next();
    let drain = || {
        while let Some(item) = next() {
            if let Err(error) = work(item) {
                let mut remaining = remaining.lock();
                if remaining.is_ok() {
                    *remaining = Err(error);
                }
            }
        }
    };
    thread::scope(|scope| {
        for _ in 1..threads {
            // Without a further thread the work only takes longer.
            let _ = thread::Builder::new().spawn_scoped(scope, drain);
        }
        drain();
    });
    remaining.into_inner().map(drop)
}
