//! The tokens that clients of the HTTP server show.

use std::time::{Duration, Instant};

use parking_lot::RwLock;
use subtle::ConstantTimeEq;

use super::Store;
use crate::digest::Digest;
use crate::error::{Context, Result};

const FILE: &str = "token";
/// For a change by hand.
const REREAD_AFTER: Duration = Duration::from_secs(1);

/// What a token allows. Each role may do all that those before it may.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Role {
    Reader,
    /// Writes anything but what would pass for a ref.
    Writer,
    Owner,
}

const ROLES: [Role; 3] = [Role::Reader, Role::Writer, Role::Owner];

/// One for each role, and one a line in the file.
type Secrets = [Digest; 3];

/// With the count of changes from before they were read, and when that was.
pub(super) type KnownTokens = RwLock<Option<(Option<Secrets>, u64, Instant)>>;

impl Store {
    fn read_tokens(&self) -> Result<Option<Secrets>> {
        let text = self.root.read(FILE, 1024)?.unwrap_or_default();
        let secrets = text.split(u8::is_ascii_whitespace).filter_map(Digest::from_hex);
        Ok(Vec::from_iter(secrets).try_into().ok())
    }

    /// The token for `role`, made if there is none. With `renew`, it and those of lesser roles are replaced.
    pub fn token(&self, role: Role, renew: bool) -> Result<String> {
        let _editing = self.lock_settings()?;
        let old = self.read_tokens()?;
        let mut secrets = old.unwrap_or([Digest::EMPTY; 3]);
        for replaced in ROLES.into_iter().filter(|&other| old.is_none() || renew && other <= role) {
            let mut bytes = [0; 32];
            getrandom::fill(&mut bytes).map_err(std::io::Error::other).cannot(|| "make a token")?;
            secrets[replaced as usize] = bytes.into();
        }
        if old != Some(secrets) {
            let text = secrets.map(|secret| format!("{secret}\n")).concat();
            self.write_file(text.as_bytes(), &self.root, FILE)?;
            self.shared.token_changes.add(1);
            self.root.sync()?;
        }
        Ok(secrets[role as usize].to_string())
    }

    /// How long this takes does not depend on how much of `token` is right.
    pub fn role_of(&self, token: &[u8]) -> Option<Role> {
        let changes = self.shared.token_changes.get();
        let known = self
            .tokens
            .read()
            .filter(|known| known.1 == changes && known.2.elapsed() < REREAD_AFTER);
        let (secrets, ..) = known.unwrap_or_else(|| {
            let secrets =
                self.read_tokens().inspect_err(|error| log::error!("{error}")).ok().flatten();
            *self.tokens.write().insert((secrets, changes, Instant::now()))
        });
        let (secrets, shown) = (secrets?, Digest::from_hex(token)?);
        ROLES
            .into_iter()
            .filter(|&role| secrets[role as usize].as_bytes().ct_eq(shown.as_bytes()).into())
            .max()
    }
}
