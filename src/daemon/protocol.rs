//! What a supervisor and its workers say to each other.
//!
//! A supervisor is never replaced, so these belong to the store's format. A worker of another format fails at the first, when
//! it opens the store.

use std::ffi::OsString;

use serde::{Deserialize, Serialize};

use crate::error::ErrorRecord;
use crate::fuse::Terms;
use crate::mount::{self, Loss};
use crate::server;
use crate::store::Seat;

#[derive(Debug, Serialize, Deserialize)]
pub(super) enum Message {
    /// Check all that can be checked while another worker serves. It comes with the ledger and any
    /// metrics listener, or with the HTTP listener.
    Prepare(Brief),
    /// Read the ledger; the worker before has exited. It comes with the supervisor's lock files.
    TakeOver {
        seat: Seat,
        loss: Loss,
    },
    /// The point of no return. It comes with the lane and the in-flight table.
    ServeKernel {
        terms: Terms,
        device_number: Option<u64>,
    },
    ServeHttp,
    /// Leave all to the next worker.
    Retire,
    /// The mount is detached: clear up.
    Stop,
}

#[derive(Debug, Serialize, Deserialize)]
pub(super) struct Brief {
    pub store: OsString,
    /// Whether to log to the store once it serves.
    pub is_detached: bool,
    /// Whether another worker serves, and should go on if this one cannot use the store.
    pub is_trial: bool,
    pub job: Job,
}

#[derive(Debug, Serialize, Deserialize)]
pub(super) enum Job {
    Kernel { mount_point: OsString, options: mount::Options },
    Http(server::Options),
}

#[derive(Debug, Serialize, Deserialize)]
pub(super) enum Report {
    /// It comes with the worker's own program, which is started again after a crash.
    Prepared,
    TakenOver,
    Serving,
    /// With each of the others, the worker exits.
    Retired,
    /// The kernel has ended the connection, or the supervisor has said [`Message::Stop`].
    Ended,
    StoreLost(ErrorRecord),
    Failed(ErrorRecord),
}
