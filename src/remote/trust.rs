//! Believing a remote only as far as it has shown.
//!
//! A proxy or a sign-in page says yes to anything. So a yes counts only from a remote that has lately
//! said no, and a size only if it is one that a careless server would not make up.

use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::Mutex;

use super::backend::{Attempt, Backend, Failure, Head, Key, Stat};
use super::body::Body;
use super::pace::Pace;
use super::retry::Attempts;
use super::runtime::Deadline;
use crate::digest::Digest;
use crate::route::Route;

/// How long a no vouches for the answers that follow it.
const LASTS: Duration = Duration::from_secs(10);
/// How long a body without a length may take to count: for a lookup, and for anything else.
const COUNTING: (Duration, Duration) = (Duration::from_secs(8), Duration::from_secs(600));

/// A backend, and what it has shown.
pub(super) struct Trusted {
    pub backend: Arc<dyn Backend>,
    last_no: Mutex<Option<Instant>>,
    probing: Mutex<()>,
}

impl Trusted {
    pub fn new(backend: Arc<dyn Backend>) -> Self {
        Self { backend, last_no: Mutex::default(), probing: Mutex::default() }
    }

    pub fn note_no(&self) {
        *self.last_no.lock() = Some(Instant::now());
    }

    /// Fails unless the remote says no to a key that cannot exist.
    pub fn probe(&self, deadline: Deadline) -> Attempt<()> {
        let key = Key::Object(Digest::from(std::array::from_fn(|_| fastrand::u8(..))));
        let is_found = match deadline.wait(self.backend.head(key, Route::END))? {
            Head::Unsure => deadline.wait(self.backend.get(key, None, Route::END))?.is_some(),
            head => matches!(head, Head::Found(_)),
        };
        *self.last_no.lock() = (!is_found).then(Instant::now);
        if is_found {
            return Err(Failure::Unusable(
                "it says yes to a key that cannot exist, so it is not a cache, but perhaps a sign-in \
                 page or a proxy; check the address and the credentials"
                    .into(),
            ));
        }
        Ok(())
    }

    /// Fails if the yes that was just given means nothing.
    pub fn vouch(&self, deadline: Deadline) -> Attempt<()> {
        if self.backend.has_seen_page() {
            *self.last_no.lock() = None;
        }
        let is_shown = || self.last_no.lock().is_some_and(|at| at.elapsed() < LASTS);
        // One probe serves all who wait for it.
        let _turn = (!is_shown()).then(|| self.probing.try_lock_for(Duration::from_millis(500)));
        match (!is_shown()).then(|| self.probe(deadline)) {
            // That is S3's no, to those who may not list.
            Some(Err(Failure::Denied(_))) => self.note_no(),
            probed => probed.unwrap_or(Ok(()))?,
        }
        Ok(())
    }

    pub fn stat(
        &self,
        key: Key<'_>,
        pace: &Pace,
        attempts: &mut Attempts,
    ) -> Attempt<Option<Stat>> {
        match attempts.deadline.wait(self.backend.head(key, attempts.route))? {
            Head::Absent => {
                self.note_no();
                Ok(None)
            }
            Head::Found(stat) if stat.size > 0 => {
                self.vouch(attempts.deadline).map(|()| Some(stat))
            }
            Head::Found(_) | Head::Unsure => {
                let size = self.size_by_get(key, pace, attempts)?;
                Ok(size.map(|size| Stat { size, modified: None }))
            }
        }
    }

    pub fn size_by_get(
        &self,
        key: Key<'_>,
        pace: &Pace,
        attempts: &mut Attempts,
    ) -> Attempt<Option<u64>> {
        let Some(download) = attempts.deadline.wait(self.backend.get(key, None, attempts.route))?
        else {
            self.note_no();
            return Ok(None);
        };
        self.vouch(attempts.deadline)?;
        if download.size.is_some() {
            return Ok(download.size);
        }
        // The remote has said that it has it, which is worth more time than a silent one gets.
        let (least, most) = COUNTING;
        attempts.deadline = Deadline::after(attempts.deadline.left().clamp(least, most));
        let mut body = Body::new((&self.backend, pace, key), attempts, download);
        let size = std::io::copy(&mut body, &mut std::io::sink());
        body.end.transpose().map(|_| size.ok())
    }
}
