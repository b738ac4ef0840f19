//! How a call treats the remote. Only calls that can reach the remote take a policy.

use crate::route::Route;

#[derive(Clone, Copy, Debug)]
pub(crate) struct Policy {
    pub asks: Asks,
    /// Whether the remote gets two seconds, after which an outage counts as a miss.
    pub is_brief: bool,
    /// Whether ten seconds of silence end the call, with no second try.
    pub gives_up_soon: bool,
    pub route: Route,
}

/// When the remote is asked for what is not here.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Asks {
    Never,
    /// Unless it has just said no.
    Sparingly,
    Always,
}

impl Policy {
    pub const LOCAL: Self =
        Self { asks: Asks::Never, is_brief: false, gives_up_soon: false, route: Route::NONE };
    /// For a daemon, whose clients ask the same thing again and again.
    pub const MOUNT: Self = Self { asks: Asks::Sparingly, ..Self::LOCAL };
    /// For a command, or a call of the library.
    pub const COMMAND: Self = Self { asks: Asks::Always, ..Self::LOCAL };
    /// For a job's saves, which it can do without.
    pub const JOB: Self = Self { gives_up_soon: true, ..Self::COMMAND };

    /// For a lookup in a directory that builds publish into, which an outage must not stop.
    pub fn briefly(self) -> Self {
        Self { is_brief: true, ..self }
    }

    /// For a caller that asks once, and has no use for a remembered or a guessed miss.
    pub fn afresh(self) -> Self {
        let asks = if self.asks == Asks::Never { Asks::Never } else { Asks::Always };
        Self { asks, is_brief: false, ..self }
    }

    pub fn along(self, route: Route) -> Self {
        Self { route, ..self }
    }
}
