//! Spreading a list of work over threads.

use std::collections::BTreeMap;
use std::iter::Peekable;
use std::num::NonZero;
use std::sync::{Arc, LazyLock};
use std::thread::{self, Scope};

use parking_lot::Mutex;

use crate::error::Result;
use crate::semaphore::Semaphore;

pub(crate) fn cores() -> usize {
    // Each answer takes reading several files about the cgroup.
    static CORES: LazyLock<usize> =
        LazyLock::new(|| thread::available_parallelism().map_or(1, NonZero::get));
    *CORES
}

/// For making many files in one directory, where more threads would only wait for its lock.
pub(crate) fn few() -> usize {
    cores().min(4)
}

/// Runs `work` on every item, on up to `threads` threads. The first error ends the run.
pub(crate) fn for_each<I: Iterator<Item: Send> + Send>(
    threads: usize,
    items: impl IntoIterator<IntoIter = I>,
    work: impl Fn(I::Item) -> Result<()> + Sync,
) -> Result<()> {
    Pool::of(threads).for_each(items, work)
}

/// As [`for_each`], with the results in the order of the items.
pub(crate) fn map<I: Iterator<Item: Send> + Send, T: Send>(
    threads: usize,
    items: impl IntoIterator<IntoIter = I>,
    work: impl Fn(I::Item) -> Result<T> + Sync,
) -> Result<Vec<T>> {
    let results = Mutex::new(BTreeMap::new());
    for_each(threads, items.into_iter().enumerate(), |(index, item)| {
        work(item).map(|result| drop(results.lock().insert(index, result)))
    })?;
    Ok(results.into_inner().into_values().collect())
}

/// A number of threads that several lists share, also lists within lists.
pub(crate) struct Pool {
    /// Apart from the caller's own thread.
    helpers: Arc<Semaphore>,
}

impl Pool {
    pub fn of(threads: usize) -> Self {
        Self { helpers: Semaphore::new(threads.saturating_sub(1)) }
    }

    /// As [`for_each`], on this thread and as many more as are spare.
    pub fn for_each<I: Iterator<Item: Send> + Send>(
        &self,
        items: impl IntoIterator<IntoIter = I>,
        work: impl Fn(I::Item) -> Result<()> + Sync,
    ) -> Result<()> {
        let remaining = Mutex::new(Ok(items.into_iter().peekable()));
        thread::scope(|scope| self.drain(scope, &remaining, &work));
        remaining.into_inner().map(drop)
    }

    fn drain<'scope, I: Iterator<Item: Send> + Send>(
        &'scope self,
        scope: &'scope Scope<'scope, '_>,
        remaining: &'scope Mutex<Result<Peekable<I>>>,
        work: &'scope (impl Fn(I::Item) -> Result<()> + Sync),
    ) {
        let next = || {
            let mut remaining = remaining.lock();
            let items = remaining.as_mut().ok()?;
            Some((items.next()?, items.peek().is_some()))
        };
        while let Some((item, has_more)) = next() {
            if let Some(permit) = has_more.then(|| self.helpers.try_enter()).flatten() {
                // Without a further thread the work only takes longer.
                let _ = thread::Builder::new().spawn_scoped(scope, move || {
                    self.drain(scope, remaining, work);
                    drop(permit);
                });
            }
            if let Err(error) = work(item) {
                let mut remaining = remaining.lock();
                if remaining.is_ok() {
                    *remaining = Err(error);
                }
            }
        }
    }
}
