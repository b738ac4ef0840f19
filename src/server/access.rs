//! Who a request is from.

use base64::prelude::{BASE64_STANDARD, Engine};
use http::header::{AUTHORIZATION, AsHeaderName};
use http::{HeaderMap, StatusCode};

use super::{Options, Refusal};
use crate::route::Route;
use crate::store::{Role, Store};

pub(super) fn header(headers: &HeaderMap, name: impl AsHeaderName) -> Option<&str> {
    headers.get(name)?.to_str().ok()
}

/// A token that is shown counts also where none is needed, so that a read-only one stays so.
pub(super) fn role(store: &Store, options: Options, headers: &HeaderMap) -> Result<Role, Refusal> {
    let shown =
        header(headers, AUTHORIZATION).and_then(token_in).and_then(|token| store.role_of(&token));
    shown.or(options.no_auth.then_some(Role::Owner)).ok_or_else(|| {
        Refusal::new(
            StatusCode::UNAUTHORIZED,
            "give what `digestfs token` prints, as a bearer token or a password",
        )
    })
}

fn token_in(authorization: &str) -> Option<Vec<u8>> {
    let (scheme, value) = authorization.split_once(' ')?;
    if scheme.eq_ignore_ascii_case("bearer") {
        return Some(value.trim().into());
    }
    let login = BASE64_STANDARD
        .decode(value.trim())
        .ok()
        .filter(|_| scheme.eq_ignore_ascii_case("basic"))?;
    login.splitn(2, |&byte| byte == b':').nth(1).map(|password| password.trim_ascii().into())
}

/// `None` unless it is from a digestfs.
pub(super) fn route(headers: &HeaderMap) -> Option<Route> {
    header(headers, Route::HEADER).map(Route::parse)
}
