//! PUT and DELETE. Nothing changes until all of a body has come.

use http::{HeaderMap, HeaderValue, StatusCode};
use hyper::body::{Body, Incoming};
use url::form_urlencoded::Serializer;

use super::access::header;
use super::target::{Dialect, Item, TURBO_HEADERS};
use super::timeout::Arriving;
use super::{Refusal, Reply, Visit, line, reply};
use crate::cache::{NameWrite, Writer};
use crate::digest::{CHUNK, Digest};
use crate::error::{Result, err};
use crate::names::action_result::{MAX_REF, MAX_RESULT, resembles_ref};
use crate::names::{NameKind, Stamp};
use crate::route::Route;
use crate::store::{Origin, Traffic};

/// Of a body that says nothing to this server, such as Turborepo's statistics.
const MAX_SKIPPED: usize = 1 << 20;

fn too_large(cause: impl ToString) -> Refusal {
    Refusal::new(StatusCode::PAYLOAD_TOO_LARGE, cause)
}

/// Reads a body to its end, so that the connection can be used again.
pub(super) async fn skip(body: Incoming) -> Result<(), Refusal> {
    let (mut body, mut skipped) = (Arriving::new(body), 0);
    while let Some(bytes) = body.next().await? {
        skipped += bytes.len();
        if skipped > MAX_SKIPPED {
            return Err(too_large("the body is over the limit of 1 MiB for this request"));
        }
    }
    Ok(())
}

/// Takes off the end of a result what its host has put there.
fn cut_stamp(writer: &mut Writer) -> Result<Option<Stamp>> {
    let start = writer.size().saturating_sub(Stamp::MAX_SIZE as u64);
    let end = writer.read(start, Stamp::MAX_SIZE)?;
    let (rest, stamp) = Stamp::split(&end);
    writer.set_size(start + rest.len() as u64).map(|()| stamp)
}

impl Visit {
    pub(super) async fn write(
        &self,
        item: Item,
        headers: &HeaderMap,
        body: Incoming,
    ) -> Result<Reply, Refusal> {
        let dialect = if let Item::Key(_, dialect) = item { dialect } else { Dialect::Plain };
        let shown =
            TURBO_HEADERS.into_iter().filter_map(|name| Some((name, header(headers, name)?)));
        let note = Serializer::new(String::new())
            .extend_pairs(shown.filter(|_| dialect == Dialect::Turbo))
            .finish();
        if note.len() > 512 {
            return Err(Refusal::new(
                StatusCode::BAD_REQUEST,
                "the artifact's tag is over the limit of 512 bytes",
            ));
        }
        let (space, declared) = (item.space(true).to_owned(), body.size_hint().lower());
        let mut body = Arriving::new(body);
        match self.receive(item, note, (&mut body, declared)).await {
            Err(mut refusal)
                if matches!(&*space, "gradle" | "nx")
                    && refusal.status != StatusCode::BAD_REQUEST =>
            {
                // Neither reads an answer before it has sent all.
                while refusal.status != StatusCode::REQUEST_TIMEOUT && body.next().await?.is_some()
                {
                }
                // Gradle stops caching for the rest of its build on any refusal, and Nx fails it on all but two.
                match refusal.status {
                    _ if space == "gradle" => return Ok(line(StatusCode::ACCEPTED, refusal.cause)),
                    StatusCode::CONFLICT => {}
                    _ => refusal.status = StatusCode::FORBIDDEN,
                }
                return Err(refusal);
            }
            received => received?,
        }
        let mut reply = if dialect == Dialect::Turbo {
            reply::json(r#"{"urls":[]}"#)
        } else {
            reply::empty(StatusCode::OK)
        };
        reply.headers_mut().insert(Route::STORED, HeaderValue::from_static("yes"));
        Ok(reply)
    }

    async fn receive(
        &self,
        item: Item,
        note: String,
        (body, declared): (&mut Arriving, u64),
    ) -> Result<(), Refusal> {
        let longest = if let Item::Action(_) = item { MAX_RESULT } else { u64::MAX };
        // It sets no space aside for a length, which would let a false one empty the cache.
        let check = |size| match size > longest {
            true => Err(too_large("the body is over the limit of 64 MiB for an action's result")),
            false if size < CHUNK as u64 => Ok(()),
            false => self.cache.store.check_fits(size).map_err(too_large),
        };
        check(declared)?;
        let mut writer = self.writer();
        let mut pending = Vec::new();
        while let Some(bytes) = body.next().await? {
            pending.extend_from_slice(&bytes);
            if pending.len() >= CHUNK {
                check(writer.size() + pending.len() as u64)?;
                let append = move |_: &Self| writer.append(&pending).map(|()| (writer, pending));
                (writer, pending) = self.block(append).await?;
                pending.clear();
            }
        }
        Ok(self.block(move |visit| visit.publish(&item, &note, writer, &pending)).await?)
    }

    /// `rest` is the end of the body, which `writer` does not have yet.
    pub(super) fn publish(
        &self,
        item: &Item,
        note: &str,
        mut writer: Writer,
        rest: &[u8],
    ) -> Result<()> {
        let (cache, principal, policy) = (&self.cache, &self.principal, self.policy());
        let is_link = writer.is_untouched() && rest.len() as u64 <= MAX_REF && resembles_ref(rest);
        match *item {
            // This store has sent it, and may have a newer value by now.
            Item::Action(_) if self.is_echo() => return Ok(()),
            // A longer route cannot show a loop.
            Item::Action(_) if policy.route.has_ended() => {
                return Err(err!(
                    Mismatch,
                    "it has come through three servers already; shorten the chain"
                ));
            }
            Item::Action(hash) if is_link => cache.receive_entry(policy, principal, hash, rest)?,
            _ if rest.is_empty() => {}
            _ => writer.append(rest)?,
        }
        let stamp = match item {
            Item::Action(_) if self.route.is_some() => cut_stamp(&mut writer)?,
            _ => None,
        };
        let size = writer.size();
        let mut publish = |expected: Option<Digest>, origin| writer.publish(expected, origin);
        match item {
            &Item::Object(digest) => drop(publish(Some(digest), Origin::Tool)?),
            Item::Action(_) if is_link => {}
            &Item::Action(hash) => {
                let (result, key) = (
                    publish(None, Origin::Part)?,
                    NameKind::Action.at(hash).within(&principal.scope),
                );
                let write = NameWrite {
                    job: principal.job(),
                    stamp,
                    ..NameWrite::new(key, result.blob.digest.into())
                };
                cache.set_name(policy, &write, principal.caller, &())?;
            }
            // Nx runs a cached task's outputs as they are, so a later job must not swap them.
            Item::Key(key, _) if key.space() == "nx" => {
                return cache.set_key_once(policy, principal, key, || publish(None, Origin::Part));
            }
            Item::Key(key, _) => {
                let body = publish(None, Origin::Part)?;
                return cache.set_key(principal, key, note, body.blob);
            }
        }
        self.count(item, Traffic::Write(size));
        Ok(())
    }

    pub(super) async fn delete(&self, item: Item) -> Result<Reply, Refusal> {
        let Item::Key(key, _) = item else {
            return Err(Refusal::new(StatusCode::METHOD_NOT_ALLOWED, "only keys can be deleted"));
        };
        match self
            .block(move |visit| visit.cache.remove_key(&key.name().within(&visit.principal.scope)))
            .await?
        {
            true => Ok(reply::empty(StatusCode::NO_CONTENT)),
            false => Err(Refusal::missing()),
        }
    }
}
