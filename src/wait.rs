//! How long a call may wait. One [`Budget`] is passed down from the request to the disk.
//!
//! Whatever can block takes a [`Wait`], and the only way to one is through a budget that allows it. A
//! FUSE thread has [`Budget::NONE`], which allows nothing. A call that needs more than its budget fails
//! with that [`Need`] while it is still safe to repeat, and is run again where it can have it.

use std::ops::Deref;

use crate::error::{Error, Line, Need, Result};
use crate::route::Route;

/// After this many moves a request waits wherever it is, so that none goes round for ever.
const MOST_MOVES: u8 = 6;

#[derive(Clone, Copy, Debug)]
pub(crate) struct Budget {
    allowed: Option<Need>,
    moves: u8,
    pub asks: Asks,
    /// Whether the remote gets two seconds, after which an outage counts as a miss.
    pub is_brief: bool,
    /// Whether its syncs may be those of the whole filesystem, together with other writers'.
    pub shares_syncs: bool,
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

/// The right to block this thread. As a budget, it allows everything.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Wait(Budget);

impl Budget {
    /// Only a few quick system calls: other requests are waiting for this thread.
    pub const NONE: Self = Self {
        allowed: None,
        moves: 0,
        asks: Asks::Sparingly,
        is_brief: false,
        shares_syncs: false,
        route: Route::NONE,
    };

    /// The budget of the same request, on a thread that can meet `need`.
    pub fn allowing(self, need: Need) -> Self {
        let need = if need == Need::RemoteBriefly { Need::Remote } else { need };
        Self { allowed: Some(need), moves: self.moves.saturating_add(1), ..self }
    }

    /// For a lookup in a directory that builds publish into, which an outage must not stop.
    pub fn briefly(self) -> Self {
        Self { is_brief: true, ..self }
    }

    /// For a caller that asks once, and has no use for a remembered or a guessed miss.
    pub fn afresh(self) -> Self {
        let asks = if self.asks == Asks::Never { Asks::Never } else { Asks::Always };
        Self { asks, is_brief: false, ..self }
    }

    pub fn locally(self) -> Self {
        Self { asks: Asks::Never, ..self }
    }

    pub fn sharing_syncs(self) -> Self {
        Self { shares_syncs: true, ..self }
    }

    pub fn along(self, route: Route) -> Self {
        Self { route, ..self }
    }

    /// For hashing, syncing, evicting, and other processes' locks.
    pub fn disk(self) -> Result<Wait> {
        self.grant(self.allowed.is_some(), Need::Disk)
    }

    /// For work that many may need at once. In another line it would hold up others.
    pub fn turn(self, line: Line) -> Result<Wait> {
        self.grant(
            self.allowed == Some(Need::Turn(line)) || self.moves >= MOST_MOVES,
            Need::Turn(line),
        )
    }

    pub fn remote(self) -> Result<Wait> {
        self.grant(false, if self.is_brief { Need::RemoteBriefly } else { Need::Remote })
    }

    fn grant(self, is_met: bool, need: Need) -> Result<Wait> {
        if is_met || self.allowed == Some(Need::Remote) {
            return Ok(Wait(Self { allowed: Some(Need::Remote), ..self }));
        }
        Err(Error::needing(need))
    }
}

impl Wait {
    /// For a daemon's own threads.
    pub const BACKGROUND: Self = Self(Budget { allowed: Some(Need::Remote), ..Budget::NONE });
    /// For a command, or a call of the library.
    pub const COMMAND: Self = Self(Budget { asks: Asks::Always, ..Self::BACKGROUND.0 });

    pub fn briefly(self) -> Self {
        Self(self.0.briefly())
    }

    pub fn afresh(self) -> Self {
        Self(self.0.afresh())
    }

    pub fn along(self, route: Route) -> Self {
        Self(self.0.along(route))
    }
}

impl Deref for Wait {
    type Target = Budget;

    fn deref(&self) -> &Budget {
        &self.0
    }
}
