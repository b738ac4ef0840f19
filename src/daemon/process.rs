//! What every kind of daemon does as it starts and ends.

use std::thread;
use std::time::Duration;

use crossbeam_channel::bounded;
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use rustix::thread::{
    CapabilitySet, capabilities, remove_capability_from_bounding_set, set_capabilities,
};

use crate::cache::Cache;

/// How long a daemon may take to clear up. What is left then is swept later.
pub(super) const CLEARING_UP: Duration = Duration::from_secs(6);

/// Every large object that is open takes a descriptor, and so does every connection.
pub(super) fn raise_descriptor_limit() {
    let most = getrlimit(Resource::Nofile).maximum;
    let _ = setrlimit(Resource::Nofile, Rlimit { current: most, maximum: most });
}

pub(super) fn leave(cache: Cache) {
    within(CLEARING_UP, move || {
        cache.store.flush_uses();
        cache.store.leave();
    });
}

/// Runs `work` on a thread, because it may meet a stopped process's lock, and waits only so long for it.
pub(super) fn within(timeout: Duration, work: impl FnOnce() + Send + 'static) {
    let (_tell, done) = bounded::<()>(0);
    let _ = thread::Builder::new().spawn(move || {
        let _tell = _tell;
        work();
    });
    let _ = done.recv_timeout(timeout);
}

/// Takes `CAP_SYS_ADMIN` from this thread, and from those that it starts. What answers a network needs none.
pub(super) fn drop_mounting() -> std::io::Result<()> {
    let mut sets = capabilities(None)?;
    // Only with `CAP_SETPCAP`. The packaged service lacks that, and forbids new privileges instead.
    let _ = remove_capability_from_bounding_set(CapabilitySet::SYS_ADMIN);
    for set in [&mut sets.effective, &mut sets.permitted, &mut sets.inheritable] {
        set.remove(CapabilitySet::SYS_ADMIN);
    }
    Ok(set_capabilities(None, sets)?)
}
