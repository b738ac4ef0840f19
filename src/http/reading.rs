//! GET and HEAD.

use http::header::RANGE;
use http::request::Parts as Head;
use http::{HeaderValue, Method};
use url::form_urlencoded;

use super::access::header;
use super::body::Content;
use super::target::{Item, TURBO_HEADERS};
use super::{Refusal, Reply, Visit};
use crate::cache::{Hit, Rigour, Traffic};
use crate::digest::Digest;
use crate::error::{Result, err};
use crate::namespace::Namespace;
use crate::wait::{Asks, Budget};

/// With the note that was put beside it.
type Found = Option<(Content, String)>;

impl Visit {
    pub(super) async fn read(&self, item: Item, head: &Head) -> Result<Reply, Refusal> {
        let (is_get, wanted) = (head.method == Method::GET, item.clone());
        let found = match self.run(move |visit, budget| visit.find(budget, &wanted, is_get)).await {
            // Some tools fail the build on an error, or stop caching.
            Err(error) if self.route.is_none() => {
                log::warn!("a request counts as a miss: {error}");
                None
            }
            found => found?,
        };
        if is_get {
            let traffic =
                found.as_ref().map_or(Traffic::Miss, |(content, _)| Traffic::Hit(content.size()));
            self.cache.spaces.count(item.space(self.route.is_some()), traffic);
        }
        let Some((content, note)) = found else {
            is_get.then(|| self.cache.catalog.count_miss());
            return Err(Refusal::missing());
        };
        let mut reply = content.into_reply(header(&head.headers, RANGE).filter(|_| is_get));
        for (name, value) in form_urlencoded::parse(note.as_bytes()) {
            let name = TURBO_HEADERS.into_iter().find(|&known| known == name);
            if let (Some(name), Ok(value)) = (name, HeaderValue::try_from(&*value)) {
                reply.headers_mut().insert(name, value);
            }
        }
        Ok(reply)
    }

    pub(super) fn find(&self, budget: Budget, item: &Item, is_get: bool) -> Result<Found> {
        if self.is_echo() {
            return Ok(None);
        }
        let plain = |content: Option<Content>| content.map(|content| (content, String::new()));
        match item {
            &Item::Object(digest) => {
                self.here_or_there(budget, |budget| self.object(budget, digest, is_get)).map(plain)
            }
            &Item::Action(hash) => {
                self.here_or_there(budget, |budget| self.entry(budget, hash)).map(plain)
            }
            Item::Key(key, _) => {
                let Some(Hit { reader, note, .. }) = self.cache.tool_keys.open(budget, key)? else {
                    return Ok(None);
                };
                Ok(Some((Content::of(budget, reader)?, note)))
            }
        }
    }

    /// A tool gives the remote two seconds, and takes an outage for a miss. Another host is told of one, at once
    /// if it is known.
    fn here_or_there(
        &self,
        budget: Budget,
        look: impl Fn(Budget) -> Result<Option<Content>>,
    ) -> Result<Option<Content>> {
        if self.route.is_none() {
            return look(budget.briefly());
        }
        match self.cache.relay.outage().filter(|_| budget.asks != Asks::Never) {
            Some(cause) => {
                look(budget.locally())?.map(Some).ok_or_else(|| err!(Unavailable, "{cause}"))
            }
            None => look(budget),
        }
    }

    fn object(&self, budget: Budget, digest: Digest, is_get: bool) -> Result<Option<Content>> {
        let (catalog, readers) = (&self.cache.catalog, &self.cache.readers);
        // The size comes first, so that two servers which name each other never wait for each other's fetch.
        let Some(blob) = catalog.find(budget, digest)? else { return Ok(None) };
        if is_get {
            let reader = readers.open(budget, digest, Some(blob.size), Rigour::AsSet)?;
            return reader.map(|reader| Content::of(budget, reader)).transpose();
        }
        // Whoever hears yes does not send it, and goes on to name it.
        catalog.record_use(digest);
        Ok(readers.is_sound(budget, digest)?.then_some(Content::Unread(blob.size)))
    }

    /// What is under `/ac/`: an action's result, or for another host a link.
    fn entry(&self, budget: Budget, hash: Digest) -> Result<Option<Content>> {
        let (cache, name) = (&self.cache, Namespace::ACTIONS.key_of(hash));
        let wait = self.route.map(|_| budget.disk()).transpose()?;
        let bytes = |link: Option<Vec<u8>>| link.map(|link| Content::Bytes(link.into()));
        if let Some(link) =
            wait.map(|wait| cache.relay.link_here(wait, hash)).transpose()?.flatten()
        {
            return Ok(bytes(Some(link)));
        }
        let reach = if wait.is_some() { budget.locally() } else { budget };
        let Some(record) = cache.resolver.resolve_whole(budget, reach, &name)? else {
            return wait.map_or(Ok(None), |wait| cache.relay.value_there(wait, hash).map(bytes));
        };
        cache.resolver.record_use(&name);
        let reader =
            cache.readers.open(budget.locally(), record.target.digest(), None, Rigour::AsSet)?;
        reader.map(|reader| Content::of(budget, reader)).transpose()
    }
}
