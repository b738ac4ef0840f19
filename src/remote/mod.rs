//! The transport to a shared store: S3, an HTTP cache or a directory.
//!
//! Every call blocks its thread. Backends make single attempts; this file adds the retries and keeps
//! track of outages. No bytes are verified here.

mod backend;
mod body;
mod directory;
#[cfg(feature = "network")]
mod http_cache;
mod owner;
mod retry;
mod runtime;
#[cfg(feature = "network")]
mod s3;
#[cfg(feature = "network")]
mod s3_settings;
#[cfg(all(test, feature = "network"))]
mod tests;
mod upload;
#[cfg(feature = "network")]
mod wire;

use std::sync::OnceLock;

use parking_lot::Mutex;

pub use self::backend::Key;
use self::backend::{Attempt, Backend, Environment, Failure};
pub use self::body::Body;
use self::owner::OtherOwner;
use self::retry::Attempts;
pub(crate) use self::retry::BRIEF;
pub use self::upload::Source;
use crate::address::{Address, Location};
use crate::digest::Digest;
use crate::error::{Error, ErrorKind, Result, err};
use crate::wait::Wait;

/// A remote and its health.
///
/// Errors are `Unavailable` if time or an operator can cure them, `Refused` for an upload that
/// will never be taken, and `Io` if this host is at fault.
pub struct Remote {
    address: Address,
    instance_credentials: bool,
    environment: Environment,
    other_owner: Option<OtherOwner>,
    backend: OnceLock<Attempt<Box<dyn Backend>>>,
    outage: Mutex<Option<String>>,
}

impl Remote {
    /// Does no I/O. A cloud's metadata service is asked only with `instance_credentials`.
    /// `owner` is the user whose store names the address.
    pub fn new(address: Address, instance_credentials: bool, owner: u32) -> Self {
        let other_owner = OtherOwner::of(owner);
        let environment = std::env::vars_os()
            .filter_map(|(name, value)| Some((name.into_string().ok()?, value.into_string().ok()?)))
            .filter(|(name, _)| name.starts_with("AWS_") || name == backend::TOKEN)
            .filter(|(name, _)| other_owner.is_none() || OtherOwner::may_see(name))
            .filter(|(_, value)| !value.is_empty());
        let instance_credentials = instance_credentials && other_owner.is_none();
        let remote = Self::with_environment(address, instance_credentials, environment.collect());
        Self { other_owner, ..remote }
    }

    fn with_environment(
        address: Address,
        instance_credentials: bool,
        environment: Environment,
    ) -> Self {
        let (backend, outage) = Default::default();
        Self { address, instance_credentials, environment, other_owner: None, backend, outage }
    }

    /// Where the remote is.
    pub fn address(&self) -> &Address {
        &self.address
    }

    /// The size that the remote claims for `key`, or `None` for a miss.
    pub fn size(&self, wait: Wait, key: Key) -> Result<Option<u64>> {
        self.call(wait, key, self.admit(wait)?, |backend, attempts| {
            attempts.deadline.wait(backend.size(key))
        })
    }

    /// Hands the bytes of `key` to `receive`, or returns `None` for a miss.
    ///
    /// After a failure of the body, `receive` may be called again with a new one, from its first
    /// byte. Its own errors are returned as they are.
    pub fn get<T>(
        &self,
        wait: Wait,
        key: Key,
        mut receive: impl FnMut(&mut Body) -> Result<T>,
    ) -> Result<Option<T>> {
        let received = self.call(wait, key, self.admit(wait)?, |backend, attempts| {
            let Some(download) = attempts.deadline.wait(backend.get(key))? else { return Ok(None) };
            let mut body = Body::new(download, attempts.deadline);
            let received = receive(&mut body);
            attempts.progressed(body.last_progress);
            body.end.transpose()?;
            Ok(Some(received))
        });
        received?.transpose()
    }

    /// Stores `source` under `key`, replacing what was there. A failure that may pass starts an
    /// outage only if a probe fails too.
    pub fn put(&self, wait: Wait, key: Key, source: Source<'_>) -> Result<()> {
        self.call(wait, key, Attempts::for_upload(wait), |backend, _| {
            runtime::block_on(backend.put(key, source))
        })
    }

    /// The cause of the outage, while there is one.
    pub fn outage(&self) -> Option<String> {
        self.outage.lock().clone()
    }

    /// Asks the remote once, even during an outage, to see whether it answers.
    pub fn probe(&self, wait: Wait) -> Result<()> {
        // Not the empty object, which some servers report without looking at their storage.
        let key = Key::Object(Digest::of("digestfs probe"));
        self.call(wait, key, Attempts::single(wait), |backend, attempts| {
            attempts.deadline.wait(backend.size(key)).map(drop)
        })
    }

    /// Whether the last request got no proper answer, for a cause other than this process's own
    /// settings or credentials.
    pub fn is_unreachable(&self) -> bool {
        self.outage().is_some() && self.backend.get().is_some_and(Result::is_ok)
    }

    fn admit(&self, wait: Wait) -> Result<Attempts> {
        match (wait.is_brief, self.outage()) {
            (true, Some(cause)) => {
                Err(err!(Unavailable, "remote {} is down: {cause}", self.address))
            }
            _ => Ok(Attempts::of(wait)),
        }
    }

    fn call<T>(
        &self,
        wait: Wait,
        key: Key,
        mut attempts: Attempts,
        mut attempt: impl FnMut(&dyn Backend, &mut Attempts) -> Attempt<T>,
    ) -> Result<T> {
        loop {
            let outcome = match self.backend.get_or_init(|| self.open()) {
                Ok(backend) => attempt(backend.as_ref(), &mut attempts),
                Err(failure) => Err(failure.clone()),
            };
            // A server that is full, or chokes on one object, still serves reads.
            if !(attempts.is_upload && matches!(outcome, Err(Failure::Transient(_)))) {
                self.record(outcome.as_ref().err());
            }
            let (kind, cause) = match outcome {
                Ok(value) => return Ok(value),
                Err(Failure::Transient(cause)) if attempts.back_off() => {
                    log::debug!("remote {}: {key}: {cause}; trying again", self.address);
                    continue;
                }
                Err(Failure::Transient(cause)) if attempts.is_upload => {
                    let _ = self.probe(wait);
                    (ErrorKind::Unavailable, cause)
                }
                Err(Failure::Refused(cause)) => (ErrorKind::Refused, cause),
                Err(Failure::Local(cause)) => (ErrorKind::Io, cause),
                Err(Failure::Denied(cause)) => {
                    let explained = self.other_owner.map(|owner| owner.explain(&cause));
                    (ErrorKind::Unavailable, explained.unwrap_or(cause))
                }
                Err(failure) => (ErrorKind::Unavailable, failure.to_string()),
            };
            return Err(Error::new(kind, cause)
                .about(key)
                .about(format!("remote {}", self.address)));
        }
    }

    fn record(&self, failure: Option<&Failure>) {
        *self.outage.lock() = match failure {
            Some(Failure::Transient(cause) | Failure::Unusable(cause)) => Some(cause.clone()),
            None | Some(Failure::Denied(_) | Failure::Refused(_)) => None,
            Some(Failure::Local(_)) => return,
        };
    }

    fn open(&self) -> Attempt<Box<dyn Backend>> {
        Ok(match &self.address.location {
            Location::Directory(root) => {
                Box::new(directory::Directory::new(root, self.other_owner))
            }
            #[cfg(feature = "network")]
            Location::Http(base) => Box::new(http_cache::HttpCache::new(
                base,
                self.address.login.as_ref(),
                &self.environment,
            )?),
            #[cfg(not(feature = "network"))]
            _ => {
                return Err(Failure::Unusable(
                    "this program was built without the feature `network`".into(),
                ));
            }
            #[cfg(feature = "network")]
            Location::S3 { bucket, prefix } => {
                let login = self.address.login.as_ref();
                if let (Some(owner), None) = (self.other_owner, login) {
                    return Err(Failure::Unusable(owner.explain("no credentials for S3")));
                }
                let settings =
                    s3_settings::read(login, &self.environment, self.instance_credentials)?;
                Box::new(s3::S3::new(settings, bucket, prefix)?)
            }
        })
    }
}
