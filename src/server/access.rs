//! Who a request is from.

use base64::prelude::{BASE64_STANDARD, Engine};
use http::header::{AUTHORIZATION, AsHeaderName};
use http::request::Parts as Head;
use http::{HeaderMap, StatusCode};

use super::target::{Item, Target};
use super::{Refusal, Server};
use crate::cache::Principal;
use crate::names::{NameKey, NameKind};
use crate::route::Route;
use crate::store::{Rights, Role};

pub(super) fn header(headers: &HeaderMap, name: impl AsHeaderName) -> Option<&str> {
    headers.get(name)?.to_str().ok()
}

/// Over HTTP/2, Bazel leaves the password in the address.
pub(super) fn token(head: &Head) -> Option<String> {
    let in_address =
        || Some(head.uri.authority()?.as_str().rsplit_once('@')?.0.split_once(':')?.1.into());
    header(&head.headers, AUTHORIZATION)
        .and_then(token_in)
        .and_then(|it| String::from_utf8(it).ok())
        .or_else(in_address)
}

/// A token that is shown counts also where none is needed, so that a read-only one stays so.
pub(super) fn rights(server: &Server, token: Option<String>) -> Result<Rights, Refusal> {
    // One that has expired must not come to allow more than it did.
    let needs_none = server.options.no_auth && !token.as_deref().is_some_and(Rights::is_signed);
    let shown = token.and_then(|token| server.cache.store.rights_of(&token));
    let scope = &server.options.scope;
    let role = if scope.is_root() { Role::Owner } else { Role::Job };
    shown.or_else(|| needs_none.then(|| Rights { scope: scope.clone(), ..role.into() })).ok_or_else(|| {
        Refusal::new(
            StatusCode::UNAUTHORIZED,
            "the token is missing, wrong or expired; give what `digestfs token` prints, as a bearer token or a password",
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

/// The token decides a tool's scope. A host says the scope of each entry, with the hash that it has without one.
pub(super) fn principal(
    rights: Rights,
    headers: &HeaderMap,
    target: &mut Target,
) -> Result<Principal, Refusal> {
    let scope = match (route(headers), target) {
        (Some(_), Target::Item(Item::Action(hash))) => {
            let named = |text| {
                NameKey::from_header(NameKind::Action, text).filter(|name| name.hash == *hash)
            };
            let name =
                header(headers, NameKey::HEADER).map_or(Some(NameKind::Action.at(*hash)), named);
            let name = name.ok_or_else(|| {
                Refusal::new(StatusCode::BAD_REQUEST, "the scope does not go with the hash")
            })?;
            *hash = name.base;
            name.scope
        }
        _ => rights.scope.clone(),
    };
    Ok(Principal::holding(rights, scope)?)
}
