//! Acting on another user's store. That user chose the remote, so it gets nothing of this process's:
//! no credentials, and no rights to files.

use std::ffi::CString;
use std::{io, thread};

use nix::unistd::{User, getgrouplist};
use rustix::process::{Gid, Uid, geteuid};
use rustix::thread::{set_thread_groups, set_thread_res_gid, set_thread_res_uid};

use super::backend::{Attempt, Failure};

/// They say where a cloud is, and prove nothing to it.
const HARMLESS_VARIABLES: [&str; 7] = [
    "AWS_REGION",
    "AWS_DEFAULT_REGION",
    "AWS_ENDPOINT",
    "AWS_ENDPOINT_URL",
    "AWS_ENDPOINT_URL_S3",
    "AWS_CA_BUNDLE",
    "AZURE_STORAGE_ENDPOINT",
];
const NO_GROUP: u32 = 65_534;

/// The owner of a store, who is neither root nor the user of this process.
#[derive(Clone, Copy)]
pub(super) struct OtherOwner(u32);

impl OtherOwner {
    pub fn of(uid: u32) -> Option<Self> {
        (uid != 0 && uid != geteuid().as_raw()).then_some(Self(uid))
    }

    pub fn may_see(variable: &str) -> bool {
        HARMLESS_VARIABLES.contains(&variable)
    }

    /// Why the remote may have refused, and the cure.
    pub fn explain(self, refusal: &str) -> String {
        format!(
            "{refusal}. The store belongs to uid {0}, who chose its remote, so this process uses \
             none of its own credentials or rights there; run it as uid {0}",
            self.0
        )
    }

    /// Runs `job` on a thread of its own, which has the owner's rights to files.
    pub fn run<T: Send>(self, job: impl FnOnce() -> Attempt<T> + Send) -> Attempt<T> {
        let local = |cause| Failure::Local(self.explain(&format!("cannot change user: {cause}")));
        thread::scope(|scope| {
            let job = || self.adopt_rights().map_err(local).and_then(|()| job());
            let thread = thread::Builder::new().spawn_scoped(scope, job).map_err(local)?;
            thread.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))
        })
    }

    /// The real and saved ids stay, or the owner could send this process signals.
    fn adopt_rights(self) -> io::Result<()> {
        // Not the group of the store's directory, which `chown USER` leaves as root's.
        let (group, others) = match User::from_uid(self.0.into()).ok().flatten() {
            Some(user) => (user.gid.as_raw(), getgrouplist(&CString::new(user.name)?, user.gid)?),
            None => (NO_GROUP, Vec::new()),
        };
        set_thread_groups(&Vec::from_iter(others.iter().map(|gid| Gid::from_raw(gid.as_raw()))))?;
        set_thread_res_gid(None, Gid::from_raw(group), None)?;
        Ok(set_thread_res_uid(None, Uid::from_raw(self.0), None)?)
    }
}
