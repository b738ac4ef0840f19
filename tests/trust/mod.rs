//! Names that can be trusted: scopes, tokens, what other users see, removals, order and renewal.

mod found;
mod removal;
mod renewal;
mod tokens;
mod users;

use std::time::Duration;

use crate::support::{Outcome, Sandbox};

/// Longer than a loaded name stays fresh.
const MINUTE: Duration = Duration::from_secs(65);

fn join(sandbox: &Sandbox, remote: &str) -> Sandbox {
    let host = sandbox.with_store(sandbox.fresh_path("host"));
    host.configure("remote", remote);
    host
}

fn scoped(host: &Sandbox, scope: &str) -> Sandbox {
    host.with_variable("DIGESTFS_SCOPE", scope)
}

/// `arguments` begin with the key.
fn save(host: &Sandbox, arguments: &str, text: &str) -> Outcome {
    host.shell(&format!(
        "cd $(mktemp -d -p .); printf %s '{text}' >out; digestfs save {arguments} out"
    ))
}

/// What `restore` gives, which is nothing for a miss.
#[track_caller]
fn restored(host: &Sandbox, arguments: &str) -> String {
    let script = format!(
        "cd $(mktemp -d -p .); digestfs restore {arguments} out --allow-miss >&2; test ! -e out || cat out"
    );
    host.shell(&script).ok().stdout
}
