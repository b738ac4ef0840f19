//! On whose behalf something is done.

/// A user of the cache.
#[derive(Clone, Copy, Debug, PartialEq, serde::Serialize, serde::Deserialize)]
pub(crate) struct Caller {
    pub uid: u32,
    /// Root or the store's owner.
    pub is_privileged: bool,
    /// Whether the keys that they write are for everyone.
    pub is_trusted: bool,
}

impl Caller {
    /// Whoever runs this process. Having opened the store, they could change it by hand.
    pub fn own() -> Self {
        Self { uid: rustix::process::geteuid().as_raw(), is_privileged: true, is_trusted: true }
    }

    /// A user of a door to the store of `owner`.
    pub fn visitor(uid: u32, owner: u32, trusts_users: bool) -> Self {
        let is_privileged = uid == 0 || uid == owner;
        Self { uid, is_privileged, is_trusted: is_privileged || trusts_users }
    }

    /// The uid whose uploads are told apart from all others. Root and the owner answer for all.
    pub(super) fn user(self) -> Option<u32> {
        (!self.is_privileged).then_some(self.uid)
    }
}
