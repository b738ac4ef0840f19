//! The HTTP server: a cache for build tools, and a remote for other hosts.
//!
//! A request starts on one of the runtime's threads, which must not block. What has to wait
//! is run again on a thread that may block.

mod access;
mod body;
mod dav;
mod listener;
mod reading;
mod reply;
mod target;
mod timeout;
mod writing;

use http::header::CONNECTION;
use http::{HeaderValue, Method, Request, StatusCode};
use hyper::body::{Body, Incoming};

pub(crate) use listener::{Listener, Serving};
use reply::Refusal;
pub(crate) use reply::{Reply, line, reply};
use target::Target;

use crate::cache::{Cache, Principal};
use crate::error::{Context, Result};
use crate::policy::Policy;
use crate::route::Route;
use crate::store::Role;
use crate::wait::Allowance;

#[derive(Clone, Copy, Debug, serde::Serialize, serde::Deserialize)]
pub(crate) struct Options {
    pub read_only: bool,
    pub no_auth: bool,
}

pub(crate) fn serve(listener: Listener, cache: Cache, options: Options) -> Result<Serving> {
    cache.store.syncs.share();
    listener.serve(listener::MAX_CONNECTIONS, move |request| {
        let cache = cache.clone();
        async move {
            let has_body = !request.body().is_end_stream();
            let is_read = !matches!(request.method().as_str(), "GET" | "HEAD" | "DELETE");
            let answered = answer(cache, options, request).await;
            // A body that is left unread ends the connection, and a client must not send on it again.
            let is_last = has_body && (answered.is_err() || !is_read);
            let mut reply = answered.unwrap_or_else(Refusal::into_reply);
            reply
                .headers_mut()
                .extend(is_last.then_some((CONNECTION, HeaderValue::from_static("close"))));
            reply
        }
    })
}

/// One request that has been let in.
#[derive(Clone)]
struct Visit {
    cache: Cache,
    principal: Principal,
    /// That of a digestfs which has this server as its remote. A tool has none.
    route: Option<Route>,
}

async fn answer(
    cache: Cache,
    options: Options,
    request: Request<Incoming>,
) -> Result<Reply, Refusal> {
    let (head, body) = request.into_parts();
    let rights = access::rights(&cache.store, options, &head.headers)?;
    let (role, mut target) = (rights.role, Target::parse(head.uri.path())?);
    let principal = access::principal(rights, &head.headers, &mut target)?;
    let visit = Visit { cache, principal, route: access::route(&head.headers) };
    let is_write = matches!(head.method.as_str(), "PUT" | "DELETE" | "MKCOL");
    if is_write && (role == Role::Reader || options.read_only) {
        return Err(Refusal::new(StatusCode::FORBIDDEN, "this token or this server is read-only"));
    }
    if is_write {
        visit.principal.check_may_write(Role::Tool)?;
    }
    match (head.method.clone(), target) {
        (Method::GET | Method::HEAD, Target::TurboStatus) => {
            Ok(reply::json(r#"{"status":"enabled"}"#))
        }
        (Method::POST, Target::TurboEvents) => {
            writing::skip(body).await.map(|()| reply::json("{}"))
        }
        (Method::GET | Method::HEAD, Target::Item(item)) => visit.read(item, &head).await,
        (Method::PUT, Target::Item(item)) => visit.write(item, &head.headers, body).await,
        (Method::DELETE, Target::Item(item)) => visit.delete(item).await,
        (Method::GET | Method::HEAD, Target::Collection) => Err(Refusal::missing()),
        (method, target) => {
            writing::skip(body).await?;
            visit.dav(&method, target, head.uri.path()).await
        }
    }
}

impl Visit {
    fn policy(&self) -> Policy {
        let route = self.route.unwrap_or(Route::NONE);
        if route.has_ended() { Policy::LOCAL } else { Policy::MOUNT }.along(route)
    }

    /// Whether the request has been here before.
    fn is_echo(&self) -> bool {
        self.route.is_some_and(|route| route.has(self.cache.store.number))
    }

    /// Runs `work` here, and again where it may wait if it needs to.
    async fn run<T: Send + 'static>(
        &self,
        work: impl Fn(&Self) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        match Allowance::NONE.run(|| work(self)) {
            Err(error) if error.need().is_some() => self.block(work).await,
            done => done,
        }
    }

    async fn block<T: Send + 'static>(
        &self,
        work: impl FnOnce(&Self) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        let visit = self.clone();
        tokio::task::spawn_blocking(move || work(&visit)).await.cannot(|| "finish the request")?
    }
}
