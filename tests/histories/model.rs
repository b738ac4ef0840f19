//! The sequential model: what one digest and one name may do, one operation at a time.

use porcupine_rs::Model;

/// One digest. It leaves only by a request or by an eviction that the event log shows.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct Object {
    is_present: bool,
    /// Open files, holds and pins that are known to last. The real ones may end later.
    protections: u32,
    is_downloading: bool,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum ObjectStep {
    /// `close`, `rename` or `put` succeeded.
    Publish,
    /// A read or a query found a local copy, or found none.
    Saw(bool),
    /// `open`, `hold` or `pin` succeeded.
    Protect,
    Release,
    /// `rm` succeeded, or the event log shows an eviction.
    Remove,
    /// `unlink` succeeded, which it also does for what only a remote has.
    Unlink,
    /// The remote got a request for the bytes.
    DownloadBegins,
    DownloadEnds,
    /// The event log shows that a download was stored.
    Fetched,
}

impl Model for Object {
    type State = Self;
    type Op = ObjectStep;
    type Metadata = ();

    fn init() -> Self {
        Self::default()
    }

    fn step(state: &Self, step: &ObjectStep) -> (bool, Self) {
        let Self { is_present, protections, is_downloading } = *state;
        let may_go = protections == 0 && !is_downloading;
        let with_presence = |is_present| Self { is_present, ..*state };
        let with_protections = |protections| Self { protections, ..*state };
        match *step {
            ObjectStep::Publish => (true, with_presence(true)),
            ObjectStep::Fetched => (!is_present, with_presence(true)),
            ObjectStep::Saw(seen) => (seen == is_present, state.clone()),
            ObjectStep::Protect => (is_present, with_protections(protections + 1)),
            ObjectStep::Release => {
                (protections > 0, with_protections(protections.saturating_sub(1)))
            }
            ObjectStep::Remove => (is_present && may_go, with_presence(false)),
            ObjectStep::Unlink => (!is_present || may_go, with_presence(false)),
            ObjectStep::DownloadBegins => {
                (!is_downloading, Self { is_downloading: true, ..*state })
            }
            ObjectStep::DownloadEnds => (is_downloading, Self { is_downloading: false, ..*state }),
        }
    }
}

/// What a name points at.
pub type Value = usize;

/// The value that the remote has for its names. Nobody writes it locally.
pub const REMOTE_VALUE: Value = 0;

/// One name.
///
/// Two things happen unobserved: a value with a time expires, and if `IS_ON_REMOTE`, an absent name
/// takes the remote's value. Nothing else changes a name, so a load never replaces a write.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Name<const IS_ON_REMOTE: bool> {
    value: Option<Value>,
    may_expire: bool,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Test {
    Always,
    Is(Option<Value>),
    IsNot(Option<Value>),
}

pub const ABSENT: Test = Test::Is(None);
pub const PRESENT: Test = Test::IsNot(None);

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum NameStep {
    /// A read, or a write that was refused, found this to be true.
    Saw(Test),
    Write {
        condition: Test,
        value: Value,
        has_ttl: bool,
    },
    Remove,
}

impl<const IS_ON_REMOTE: bool> Name<IS_ON_REMOTE> {
    /// The earliest state, from this one on, that passes `test`. It can still reach the later ones.
    fn advanced_until(&self, test: Test) -> Option<Self> {
        let can_be_absent = self.value.is_none() || self.may_expire;
        let lasting = |value| Self { value, may_expire: false };
        let expired = can_be_absent.then(|| lasting(None));
        let loaded = (can_be_absent && IS_ON_REMOTE).then(|| lasting(Some(REMOTE_VALUE)));
        [Some(self.clone()), expired, loaded].into_iter().flatten().find(|state| match test {
            Test::Always => true,
            Test::Is(value) => state.value == value,
            Test::IsNot(value) => state.value != value,
        })
    }
}

impl<const IS_ON_REMOTE: bool> Model for Name<IS_ON_REMOTE> {
    type State = Self;
    type Op = NameStep;
    type Metadata = ();

    fn init() -> Self {
        Self { value: None, may_expire: false }
    }

    fn step(state: &Self, step: &NameStep) -> (bool, Self) {
        let next = match *step {
            NameStep::Saw(test) => state.advanced_until(test),
            NameStep::Write { condition, value, has_ttl } => state
                .advanced_until(condition)
                .map(|_| Self { value: Some(value), may_expire: has_ttl }),
            NameStep::Remove => state.advanced_until(PRESENT).map(|_| Self::init()),
        };
        (next.is_some(), next.unwrap_or_else(Self::init))
    }
}
