//! The transport to a shared store: S3, Azure, an HTTP cache or a directory.
//!
//! Every call blocks its thread. Backends make single attempts; this file adds the turns and the
//! retries, and keeps track of outages. No bytes are verified here.

#[cfg(feature = "network")]
mod aws_profile;
#[cfg(feature = "network")]
mod azure_settings;
mod backend;
mod body;
#[cfg(feature = "network")]
mod cloud;
#[cfg(feature = "network")]
mod cloud_transport;
mod connect;
mod directory;
#[cfg(feature = "network")]
mod http_cache;
mod owner;
mod pace;
mod ranges;
mod retry;
mod runtime;
#[cfg(feature = "network")]
mod s3_settings;
#[cfg(all(test, feature = "network"))]
mod tests;
mod trust;
mod upload;
#[cfg(feature = "network")]
mod wire;

use std::pin::pin;
use std::sync::OnceLock;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::{Duration, Instant};

use futures_util::future::select;
use parking_lot::Mutex;

use self::backend::{Attempt, Failure, Receipt};
pub(crate) use self::backend::{Key, Stat};
pub use self::body::Body;
use self::connect::Connector;
pub(crate) use self::connect::{Credentials, is_credential, own_credentials};
use self::pace::Pace;
pub(crate) use self::retry::BRIEF;
use self::retry::{Attempts, Effort};
use self::trust::Trusted;
pub use self::upload::Source;
use crate::address::Address;
use crate::digest::Digest;
use crate::error::{Error, ErrorKind, Result};
use crate::policy::Policy;

/// Only a few uploads beyond this size are under way at once, each with up to this many requests.
const LARGE: u64 = 1 << 20;
const WIDEST: usize = 4;

/// A remote and its health.
///
/// Errors are `Unavailable` if time or an operator can cure them, `Refused` for an upload that
/// will never be taken, and `Io` if this host is at fault.
pub struct Remote {
    connector: Connector,
    /// What stands for this host's store on a route.
    store: u32,
    link: OnceLock<Trusted>,
    pace: Pace,
    outage: Mutex<Option<String>>,
    /// When a request last ended, however it did.
    last_asked: Mutex<Option<Instant>>,
    gives_up_soon: AtomicBool,
    /// When it last gave up on a remote that was silent.
    gave_up: Mutex<Option<Instant>>,
}

impl Remote {
    /// Does no I/O. A cloud's metadata service is asked only with `instance_credentials`.
    /// `owner` is the user whose store names the address.
    pub fn new(
        address: Address,
        instance_credentials: bool,
        credentials: Option<Credentials>,
        (owner, store): (u32, u32),
    ) -> Self {
        Self {
            store,
            ..Self::with(Connector::new(address, instance_credentials, owner, credentials))
        }
    }

    fn with(connector: Connector) -> Self {
        Self {
            connector,
            store: 0,
            link: OnceLock::new(),
            pace: Pace::new(16),
            outage: Mutex::default(),
            last_asked: Mutex::default(),
            gives_up_soon: false.into(),
            gave_up: Mutex::default(),
        }
    }

    /// Where the remote is.
    pub fn address(&self) -> &Address {
        &self.connector.address
    }

    /// Sets how many requests may be under way at once.
    pub fn set_transfers(&self, most: usize) {
        self.pace.set_most(most);
    }

    /// From now on, one request that meets ten seconds of silence is the last.
    pub fn give_up_soon(&self) {
        self.gives_up_soon.store(true, Relaxed);
    }

    /// The size that the remote claims for `key`, or `None` for a miss.
    pub fn size(&self, policy: Policy, key: Key<'_>) -> Result<Option<u64>> {
        Ok(self.stat(policy, key)?.map(|stat| stat.size))
    }

    /// As [`Self::size`], with the time of the upload if the remote tells it.
    pub fn stat(&self, policy: Policy, key: Key<'_>) -> Result<Option<Stat>> {
        self.call(policy, key, |link, attempts| link.stat(key, &self.pace, attempts))
    }

    /// Hands the bytes of `key` to `receive`, or returns `None` for a miss. The errors of `receive`
    /// are returned as they are. For a name, it is called anew after a failure of the body.
    pub fn get<T>(
        &self,
        policy: Policy,
        key: Key<'_>,
        mut receive: impl FnMut(&mut Body) -> Result<T>,
    ) -> Result<Option<T>> {
        let received = self.call(policy, key, |link, attempts| {
            let Some(download) =
                attempts.deadline.wait(link.backend.get(key, None, attempts.route))?
            else {
                link.note_no();
                return Ok(None);
            };
            // An object vouches for itself, by its digest.
            if link.backend.has_seen_page() {
                link.probe(attempts.deadline)?;
            } else if let Key::Name(_) | Key::Scoped(_) = key {
                link.vouch(attempts.deadline)?;
            }
            let mut body = Body::new((&link.backend, &self.pace, key), attempts, download);
            let received = receive(&mut body);
            body.end.transpose()?;
            Ok(Some(received))
        });
        received?.transpose()
    }

    /// Stores `source` under `key`, replacing what was there. It succeeds only once the remote has
    /// shown that it is a cache, and has it.
    pub fn put(&self, policy: Policy, key: Key<'_>, source: Source<'_>) -> Result<()> {
        let (policy, is_large) = (policy.afresh(), source.size() > LARGE);
        let turn = is_large.then(|| self.pace.large_uploads.enter(false));
        let receipt = self.call(policy, key, |link, attempts| {
            attempts.is_upload = true;
            let more = (1..WIDEST).filter(|_| source.size() > upload::PART);
            let more = Vec::from_iter(more.map_while(|_| self.pace.spare()));
            let upload = link.backend.put(key, source, 1 + more.len(), attempts.route);
            let silence = async {
                loop {
                    tokio::time::sleep(Duration::from_millis(200)).await;
                    self.silence(policy).map_or(Ok(()), |cause| Err(Failure::Unusable(cause)))?;
                }
            };
            runtime::block_on(async { select(pin!(upload), pin!(silence)).await.factor_first().0 })
        })?;
        drop(turn);
        // A server may rewrite a name's value.
        let is_it = |size| !matches!(key, Key::Object(_)) || size == source.size();
        self.call(policy, key, |link, attempts| {
            if receipt == Receipt::Stored {
                return link.vouch(attempts.deadline);
            }
            if link.stat(key, &self.pace, attempts)?.is_some_and(|stat| is_it(stat.size)) {
                return Ok(());
            }
            if link.size_by_get(key, &self.pace, attempts)?.is_some_and(is_it) {
                link.backend.distrust_head();
                return Ok(());
            }
            Err(Failure::Denied(
                "the server took the upload, but does not have it; check that it stores what is put, \
                 and that no sign-in page or proxy answers in its place"
                    .into(),
            ))
        })
    }

    /// Makes `key` count as new by a copy on the server. False if the remote has no such thing, or does not allow it.
    pub fn renew(&self, key: Key<'_>) -> bool {
        let copy = |link: &Trusted, attempts: &mut Attempts| {
            attempts.deadline.wait(async { Ok(link.backend.renew(key).await) })
        };
        let is_renewed = self.call(Policy::COMMAND, key, copy).unwrap_or(false);
        is_renewed.then(|| log::debug!("the remote has renewed {key}")).is_some()
    }

    /// The cause of the outage, while there is one.
    pub fn outage(&self) -> Option<String> {
        self.outage.lock().clone()
    }

    /// Asks the remote, even during an outage, to see whether it answers as a cache does.
    pub fn probe(&self) -> Result<()> {
        if let Some(cause) = self.silence(Policy::COMMAND) {
            return Err(self.explain(Failure::Unusable(cause)));
        }
        self.probe_within(Attempts::new(Effort::Probe)).map_err(|failure| self.explain(failure))
    }

    /// Whether the last request got no proper answer, for a cause other than this process's own
    /// settings or credentials.
    pub fn is_unreachable(&self) -> bool {
        self.outage().is_some() && self.link.get().is_some()
    }

    /// Whether a request has ended in the last ten seconds.
    pub fn has_asked(&self) -> bool {
        self.last_asked.lock().is_some_and(|at| at.elapsed() < runtime::STALL)
    }

    /// Fails unless the remote answers within ten seconds.
    pub fn ping(&self) -> Result<()> {
        self.size(Policy::JOB, Key::Object(Digest::of("digestfs probe"))).map(drop)
    }

    pub fn has_answered_within(&self, time: Duration) -> bool {
        self.pace.last_success().is_some_and(|at| at.elapsed() < time)
    }

    /// The cause, if a call with that policy is to give up at once. A daemon outlives the job that met the silence.
    pub fn silence(&self, policy: Policy) -> Option<String> {
        let gave_up = (*self.gave_up.lock())?;
        let lasts = policy.gives_up_soon && gave_up.elapsed() < runtime::STALL;
        self.outage().filter(|_| lasts || self.gives_up_soon.load(Relaxed))
    }

    /// A failure is not kept, since a profile may be mended at any time.
    fn link(&self) -> Attempt<&Trusted> {
        match self.link.get() {
            Some(link) => Ok(link),
            None => self.connector.connect().map(|it| self.link.get_or_init(|| Trusted::new(it))),
        }
    }

    fn probe_within(&self, mut attempts: Attempts) -> Attempt<()> {
        loop {
            self.pace.sit_out_pause(attempts.deadline)?;
            let outcome = self.link().and_then(|link| link.probe(attempts.deadline));
            if !outcome.as_ref().is_err_and(|failure| attempts.back_off(failure, &self.pace)) {
                self.record(outcome.as_ref().err());
                return outcome;
            }
        }
    }

    fn call<T>(
        &self,
        policy: Policy,
        key: Key<'_>,
        mut attempt: impl FnMut(&Trusted, &mut Attempts) -> Attempt<T>,
    ) -> Result<T> {
        crate::wait::assert_allowed();
        let effort = if policy.is_brief { Effort::Brief } else { Effort::Full };
        let admit = || match if policy.is_brief { self.outage() } else { self.silence(policy) } {
            Some(cause) => Err(Failure::Unusable(format!("it is down: {cause}"))),
            None => Ok(()),
        };
        let (refuse, mut attempts) =
            (|failure| self.explain(failure).about(key), Attempts::new(effort));
        attempts.route = policy.route.through(self.store);
        let is_urgent = policy.is_brief || policy.gives_up_soon && !matches!(key, Key::Object(_));
        loop {
            let permit = admit().and_then(|()| self.pace.enter(is_urgent, &mut attempts.deadline));
            let permit = permit.and_then(|permit| admit().map(|()| permit)).map_err(refuse)?;
            attempts.progressed();
            let (began, outcome) =
                (Instant::now(), self.link().and_then(|link| attempt(link, &mut attempts)));
            drop(permit);
            match outcome {
                Ok(value) => {
                    self.record(None);
                    self.pace.note_success();
                    return Ok(value);
                }
                Err(failure @ Failure::Transient(_))
                    if (policy.gives_up_soon || self.gives_up_soon.load(Relaxed))
                        && attempts.has_met_silence()
                        && self.pace.last_success() < Some(began) =>
                {
                    self.record(Some(&failure));
                    *self.gave_up.lock() = Some(Instant::now());
                    return Err(refuse(failure));
                }
                Err(failure) if attempts.back_off(&failure, &self.pace) => {
                    log::debug!("remote {}: {key}: {failure}; trying again", self.address());
                }
                // A server that chokes on one object may still serve the others.
                Err(failure @ Failure::Transient(_)) if !attempts.deadline.left().is_zero() => {
                    let mut probe = Attempts::new(Effort::Probe);
                    probe.deadline = probe.deadline.or_sooner(attempts.deadline);
                    let _ = self.probe_within(probe);
                    return Err(refuse(failure));
                }
                Err(failure) => {
                    self.record(Some(&failure));
                    return Err(refuse(failure));
                }
            }
        }
    }

    fn record(&self, failure: Option<&Failure>) {
        *self.outage.lock() = match failure {
            Some(Failure::Transient(cause) | Failure::Unusable(cause)) => Some(cause.clone()),
            None | Some(Failure::Throttled(..) | Failure::Denied(_) | Failure::Refused(_)) => None,
            Some(Failure::Local(_)) => return,
        };
        *self.last_asked.lock() = Some(Instant::now());
        self.gave_up.lock().take_if(|_| failure.is_none());
    }

    fn explain(&self, failure: Failure) -> Error {
        let (kind, cause) = match (failure, self.connector.other_owner) {
            (Failure::Refused(cause), _) => (ErrorKind::Refused, cause),
            (Failure::Local(cause), _) => (ErrorKind::Io, cause),
            (Failure::Denied(cause), Some(owner)) => {
                (ErrorKind::Unavailable, owner.explain(&cause))
            }
            (failure, _) => (ErrorKind::Unavailable, failure.to_string()),
        };
        Error::new(kind, cause).about(format!("remote {}", self.address()))
    }
}
