//! Tokens, for the HTTP server and for users of a mount.
//!
//! The store has three secrets. Each is itself a token for all scopes, without an end. Any other token states its rights,
//! and is signed with the secret that allows at least as much. So checking one takes no table.

use std::time::{Duration, Instant, SystemTime};

use base64::prelude::{BASE64_URL_SAFE_NO_PAD, Engine};
use hmac::{Hmac, KeyInit, Mac};
use parking_lot::RwLock;
use serde::{Deserialize, Serialize};
use sha2::Sha256;
use subtle::ConstantTimeEq;

use super::Store;
use crate::clock;
use crate::digest::Digest;
use crate::error::{Context, Result};
use crate::names::Scope;

const FILE: &str = "token";
/// For a change by hand.
const REREAD_AFTER: Duration = Duration::from_secs(1);
const SIGNED: &str = "dfs1.";

/// Each role may do all that those before it may.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub(crate) enum Role {
    Reader,
    /// Writes objects, tools' keys and the results of actions.
    Tool,
    /// Writes saves too.
    Job,
    /// Writes refs and the indexes of trees too, which have no scope.
    Owner,
}

/// In the order of their secrets, which is that of the file's lines.
const WITH_SECRETS: [Role; 3] = [Role::Reader, Role::Tool, Role::Owner];

impl Role {
    fn secret(self) -> usize {
        (self as usize).min(2)
    }
}

/// What a token allows: to write `scope` and below, and to read those and what is above.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Rights {
    pub role: Role,
    pub scope: Scope,
    pub expires: Option<SystemTime>,
    /// The CI job that it was made for, if any. Its writes are labelled so.
    pub job: String,
}

impl From<Role> for Rights {
    fn from(role: Role) -> Self {
        Self { role, scope: Scope::default(), expires: None, job: String::new() }
    }
}

impl Rights {
    pub fn is_signed(token: &str) -> bool {
        token.starts_with(SIGNED)
    }

    /// What a signed token says of itself, which only the store that made it can check.
    pub fn claimed_by(token: &str) -> Option<Self> {
        let (claims, _) = token.strip_prefix(SIGNED)?.split_once('.')?;
        let (role, scope, millis, job): (_, _, Option<u64>, _) =
            serde_json::from_slice(&BASE64_URL_SAFE_NO_PAD.decode(claims).ok()?).ok()?;
        let expires =
            millis.and_then(|it| SystemTime::UNIX_EPOCH.checked_add(Duration::from_millis(it)));
        Some(Self { role, scope, expires, job })
    }

    fn sign(&self, secret: Digest) -> Option<String> {
        let millis = |time: SystemTime| {
            u64::try_from(
                time.duration_since(SystemTime::UNIX_EPOCH).unwrap_or_default().as_millis(),
            )
            .unwrap_or(u64::MAX)
        };
        let claims =
            serde_json::to_vec(&(self.role, &self.scope, self.expires.map(millis), &self.job))
                .ok()?;
        let text = format!("{SIGNED}{}", BASE64_URL_SAFE_NO_PAD.encode(claims));
        Some(format!(
            "{text}.{}",
            BASE64_URL_SAFE_NO_PAD.encode(mac(secret, &text)?.finalize().into_bytes())
        ))
    }
}

fn mac(secret: Digest, text: &str) -> Option<Hmac<Sha256>> {
    Some(Hmac::new_from_slice(secret.as_bytes()).ok()?.chain_update(text))
}

type Secrets = [Digest; 3];

/// With the count of changes from before they were read, and when that was.
pub(super) type KnownTokens = RwLock<Option<(Option<Secrets>, u64, Instant)>>;

impl Store {
    fn read_secrets(&self) -> Result<Option<Secrets>> {
        let text = self.root.read(FILE, 1024)?.unwrap_or_default();
        let secrets = text.split(u8::is_ascii_whitespace).filter_map(Digest::from_hex);
        Ok(Vec::from_iter(secrets).try_into().ok())
    }

    /// A token with these rights. `renew` first ends all earlier ones, or for a reader those of readers.
    pub fn token(&self, rights: &Rights, renew: bool) -> Result<String> {
        let _editing = self.lock_settings()?;
        let old = self.read_secrets()?;
        let mut secrets = old.unwrap_or([Digest::EMPTY; 3]);
        let replaced = match (old, renew, rights.role) {
            (Some(_), false, _) => 0,
            (Some(_), true, Role::Reader) => 1,
            _ => secrets.len(),
        };
        for secret in &mut secrets[..replaced] {
            let mut bytes = [0; 32];
            getrandom::fill(&mut bytes).map_err(std::io::Error::other).cannot(|| "make a token")?;
            *secret = bytes.into();
        }
        if replaced > 0 {
            let text = secrets.map(|secret| format!("{secret}\n")).concat();
            self.write_file(text.as_bytes(), &self.root, FILE)?;
            self.shared.token_changes.add(1);
            self.root.sync()?;
        }
        let number = rights.role.secret();
        match *rights == WITH_SECRETS[number].into() {
            true => Ok(secrets[number].to_string()),
            false => rights
                .sign(secrets[number])
                .ok_or(std::io::ErrorKind::InvalidInput)
                .map_err(std::io::Error::from)
                .cannot(|| "sign a token"),
        }
    }

    /// `None` unless the token is this store's, and has not expired. How long this takes does not depend on how much of it is right.
    pub fn rights_of(&self, token: &str) -> Option<Rights> {
        let changes = self.shared.token_changes.get();
        let known = self.tokens.read().filter(|known| known.1 == changes);
        let fresh = known.filter(|known| known.2.elapsed() < REREAD_AFTER);
        let (secrets, ..) = fresh.unwrap_or_else(|| {
            // A failed read ends no token. A refusal would turn some tools' caching off for the whole build.
            let secrets = self.read_secrets().unwrap_or_else(|error| {
                log::error!("{error}");
                known?.0
            });
            *self.tokens.write().insert((secrets, changes, Instant::now()))
        });
        let secrets = secrets?;
        if let Some(shown) = Digest::from_hex(token) {
            let is_shown =
                |role: &Role| secrets[role.secret()].as_bytes().ct_eq(shown.as_bytes()).into();
            return WITH_SECRETS.into_iter().filter(is_shown).max().map(Rights::from);
        }
        let (rights, (text, signature)) = (Rights::claimed_by(token)?, token.rsplit_once('.')?);
        mac(secrets[rights.role.secret()], text)?
            .verify_slice(&BASE64_URL_SAFE_NO_PAD.decode(signature).ok()?)
            .ok()?;
        Some(rights).filter(|rights| !clock::has_passed(rights.expires))
    }
}
