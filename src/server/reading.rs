//! GET and HEAD.

use http::header::RANGE;
use http::request::Parts as Head;
use http::{HeaderValue, Method};
use url::form_urlencoded;

use super::access::header;
use super::body::Content;
use super::target::{Item, TURBO_HEADERS};
use super::{Refusal, Reply, Visit};
use crate::cache::{Hit, Size};
use crate::digest::Digest;
use crate::error::{Result, err};
use crate::names::NameKind;
use crate::policy::{Asks, Policy};
use crate::store::{Record, Role, Traffic, Verify};
use crate::wait;

/// With the note that was put beside it.
type Found = Option<(Content, String)>;

impl Visit {
    /// It counts the hit or the miss of a GET.
    pub(super) async fn look_up(&self, item: Item, is_get: bool) -> Result<Found> {
        let wanted = item.clone();
        let found = match self.run(move |visit| visit.find(&wanted, is_get)).await {
            // Some tools fail the build on an error, or stop caching.
            Err(error) if self.route.is_none() => {
                log::warn!("a request counts as a miss: {error}");
                None
            }
            found => found?,
        };
        if is_get {
            self.count(
                &item,
                found.as_ref().map_or(Traffic::Miss, |(content, _)| Traffic::Hit(content.size())),
            );
            found.is_none().then(|| self.cache.count_miss());
        }
        Ok(found)
    }

    /// With `may_map`, nothing but the kernel will read the reply's body.
    pub(super) async fn read(
        &self,
        item: Item,
        head: &Head,
        may_map: bool,
    ) -> Result<Reply, Refusal> {
        let is_get = head.method == Method::GET;
        let (content, note) = self.look_up(item, is_get).await?.ok_or_else(Refusal::missing)?;
        let mut reply =
            content.into_reply(header(&head.headers, RANGE).filter(|_| is_get), may_map);
        for (name, value) in form_urlencoded::parse(note.as_bytes()) {
            let name = TURBO_HEADERS.into_iter().find(|&known| known == name);
            if let (Some(name), Ok(value)) = (name, HeaderValue::try_from(&*value)) {
                reply.headers_mut().insert(name, value);
            }
        }
        Ok(reply)
    }

    pub(super) fn find(&self, item: &Item, is_get: bool) -> Result<Found> {
        if self.is_echo() {
            return Ok(None);
        }
        let plain = |content: Option<Content>| content.map(|content| (content, String::new()));
        match item {
            &Item::Object(digest) => {
                self.here_or_there(|policy| self.object(policy, digest, is_get)).map(plain)
            }
            &Item::Action(hash) => self.here_or_there(|policy| self.entry(policy, hash)).map(plain),
            Item::Key(key, _) => {
                let Some(Hit { reader, note, .. }) =
                    self.cache.open_key(self.policy(), &self.principal.scope, key)?
                else {
                    return Ok(None);
                };
                Ok(Some((Content::of(reader)?, note)))
            }
        }
    }

    /// A tool gives the remote two seconds, and takes an outage for a miss. Another host is told of one, at once
    /// if it is known.
    fn here_or_there(
        &self,
        look: impl Fn(Policy) -> Result<Option<Content>>,
    ) -> Result<Option<Content>> {
        let policy = self.policy();
        if self.route.is_none() {
            return look(policy.briefly());
        }
        match self.cache.outage().filter(|_| policy.asks != Asks::Never) {
            Some(cause) => {
                look(Policy::LOCAL)?.map(Some).ok_or_else(|| err!(Unavailable, "{cause}"))
            }
            None => look(policy),
        }
    }

    fn object(&self, policy: Policy, digest: Digest, is_get: bool) -> Result<Option<Content>> {
        // The size comes first, so that two servers which name each other never wait for each other's fetch.
        let Some(blob) = self.cache.find(policy, digest)? else { return Ok(None) };
        if is_get {
            let reader =
                self.cache.open_object(policy, digest, Size::Seen(blob.size), Verify::AsSet)?;
            return reader.map(Content::of).transpose();
        }
        // Whoever hears yes does not send it, and goes on to name it.
        self.cache.store.record_use(digest);
        if self.principal.rights.role > Role::Reader && policy.route.has_ended() {
            self.cache.pass_on(digest)?;
        }
        Ok(self.cache.is_readable(policy, digest)?.then_some(Content::Unread(blob.size)))
    }

    /// What is under `/ac/`: for a tool, an action's result in the nearest scope. For another host, any entry of one scope.
    fn entry(&self, policy: Policy, base: Digest) -> Result<Option<Content>> {
        let (cache, scope, name) = (&self.cache, &self.principal.scope, NameKind::Action.at(base));
        let open = |record: &Record| {
            cache.open_object(Policy::LOCAL, record.target.digest(), Size::Unknown, Verify::AsSet)
        };
        if self.route.is_none() {
            let found = cache.get_action(
                (policy, policy),
                &name.seen_from(scope),
                self.invocation.as_deref(),
            )?;
            return found
                .map_or(Ok(None), |(_, record)| open(&record))?
                .map(Content::of)
                .transpose();
        }
        let (_blocking, names) = (wait::disk()?, [name.within(scope)]);
        let entry = match cache.local_entry(policy, scope, base)? {
            entry @ Some(_) => entry,
            None if let Some((_, record)) =
                cache.get_action((policy, Policy::LOCAL), &names, None)? =>
            {
                open(&record)?
                    .map(|result| result.read_all().map(|it| record.stamp().after(it)))
                    .transpose()?
            }
            None => cache.passed_on_entry(policy, &names[0])?,
        };
        Ok(entry.map(|entry| Content::Bytes(entry.into())))
    }
}
