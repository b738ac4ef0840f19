//! The server for HTTP and gRPC: a cache for build tools, and a remote for other hosts.
//!
//! A request starts on one of the runtime's threads, which must not block. What has to wait
//! is run again on a thread that may block.

mod access;
mod body;
mod connection;
mod dav;
mod grpc;
mod listener;
mod memory;
mod reading;
mod reply;
mod target;
mod timeout;
mod tls;
mod writing;

use std::sync::Arc;
use std::time::Instant;

use http::header::CONNECTION;
use http::request::Parts as Head;
use http::{HeaderValue, Method, StatusCode, Version};
use hyper::body::{Body, Incoming};

pub(crate) use listener::{Listener, Serving};
use reply::Refusal;
pub(crate) use reply::{Reply, line, reply};
use target::{Item, Target};
pub(crate) use tls::Tls;

use crate::cache::{Cache, Caller, Invocation, Invocations, Principal, Writer};
use crate::error::{Context, Result};
use crate::names::Scope;
use crate::policy::Policy;
use crate::route::Route;
use crate::store::{KeyUse, Role, Traffic};
use crate::wait::Allowance;

#[derive(Clone, Debug, serde::Serialize, serde::Deserialize)]
pub(crate) struct Options {
    pub read_only: bool,
    pub no_auth: bool,
    pub logs_requests: bool,
    /// That of clients who need no token, and show none.
    pub scope: Scope,
    pub tls: Option<Tls>,
}

struct Server {
    cache: Cache,
    options: Options,
    invocations: Invocations,
}

impl Server {
    /// What writes a request's line in the log, given its outcome, if requests are logged.
    fn begin_log(&self, head: &Head) -> Option<impl FnOnce(&dyn std::fmt::Debug) + use<>> {
        self.options.logs_requests.then(|| {
            let rights = access::token(head).and_then(|token| self.cache.store.rights_of(&token));
            let who =
                rights.map(|it| format!(", scope {:?}, job {:?}", it.scope.to_string(), it.job));
            // A query, the address and an instance's name may have a secret.
            let (path, routes) = (
                head.uri.path(),
                ["/keys/", "/cas/", "/ac/", "/v1/", "/v8/", "/build.", "/google."],
            );
            let path = routes
                .into_iter()
                .filter_map(|it| path.find(it))
                .min()
                .map_or("/…", |at| &path[at..]);
            let (request, began) = (format!("{} {path:.1200?}", head.method), Instant::now());
            move |outcome: &dyn std::fmt::Debug| {
                log::info!(
                    "{request}: {outcome:?} in {:.1?}{}",
                    began.elapsed(),
                    who.unwrap_or_default()
                );
            }
        })
    }

    fn check_may_write(&self, principal: &Principal) -> Result<(), Refusal> {
        if principal.rights.role == Role::Reader || self.options.read_only {
            return Err(Refusal::new(
                StatusCode::FORBIDDEN,
                "this token or this server is read-only",
            ));
        }
        Ok(principal.check_may_write(Role::Tool)?)
    }
}

pub(crate) fn serve(listener: Listener, cache: Cache, options: Options) -> Result<Serving> {
    cache.store.syncs.share();
    let tls = options.tls.as_ref().map(Tls::load).transpose()?;
    let server = Arc::new(Server { cache, options, invocations: Invocations::default() });
    let holder = server.clone();
    listener.serve(
        listener::MAX_CONNECTIONS,
        tls,
        move || holder.invocations.expire(),
        move |request| {
            let (server, (head, body)) = (server.clone(), request.into_parts());
            async move {
                if grpc::is_call(&head) {
                    return grpc::answer(&server, head, body).await;
                }
                let has_body = !body.is_end_stream() && head.version < Version::HTTP_2;
                let is_read = !matches!(head.method.as_str(), "GET" | "HEAD" | "DELETE");
                let (log, answered) = (server.begin_log(&head), answer(&server, head, body).await);
                // A body that is left unread ends the connection, and a client must not send on it again.
                let is_last = has_body && (answered.is_err() || !is_read);
                let mut reply = answered.unwrap_or_else(Refusal::into_reply);
                log.into_iter().for_each(|log| log(&reply.status()));
                reply
                    .headers_mut()
                    .extend(is_last.then_some((CONNECTION, HeaderValue::from_static("close"))));
                reply
            }
        },
    )
}

/// One request that has been let in.
#[derive(Clone)]
struct Visit {
    cache: Cache,
    principal: Principal,
    /// That of a digestfs which has this server as its remote. A tool has none.
    route: Option<Route>,
    /// The build that it belongs to, if its client says so.
    invocation: Option<Arc<Invocation>>,
    /// Work goes on after its call is cancelled, and must go on counting.
    _place: Option<connection::Place>,
}

async fn answer(server: &Server, head: Head, body: Incoming) -> Result<Reply, Refusal> {
    let (rights, mut target) =
        (access::rights(server, access::token(&head))?, Target::parse(head.uri.path())?);
    let principal = access::principal(rights, &head.headers, &mut target)?;
    if matches!(head.method.as_str(), "PUT" | "DELETE" | "MKCOL") {
        server.check_may_write(&principal)?;
    }
    let visit =
        Visit { route: access::route(&head.headers), ..Visit::new(server, principal, &head) };
    match (head.method.clone(), target) {
        (Method::GET | Method::HEAD, Target::TurboStatus) => {
            Ok(reply::json(r#"{"status":"enabled"}"#))
        }
        (Method::POST, Target::TurboEvents) => {
            writing::skip(body).await.map(|()| reply::json("{}"))
        }
        (Method::GET | Method::HEAD, Target::Item(item)) => {
            visit
                .read(item, &head, server.options.tls.is_none() && head.version < Version::HTTP_2)
                .await
        }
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
    fn new(server: &Server, principal: Principal, head: &Head) -> Self {
        let _place = head.extensions.get().cloned();
        Self { cache: server.cache.clone(), principal, route: None, invocation: None, _place }
    }

    fn writer(&self) -> Writer {
        self.cache.writer(Some(Caller::own()))
    }

    fn policy(&self) -> Policy {
        let route = self.route.unwrap_or(Route::NONE);
        if route.has_ended() { Policy::LOCAL } else { Policy::MOUNT }.along(route)
    }

    /// A tool hits or misses by key. The blobs that it then asks for add only their bytes.
    fn count(&self, item: &Item, traffic: Traffic) {
        let (store, space) = (&self.cache.store, item.space(self.route.is_some()));
        let log = |key: &dyn std::fmt::Display| {
            store.log_traffic(traffic, KeyUse::new(space, key, self.principal.actor()));
        };
        match (item, traffic) {
            (Item::Key(key, _), _) => log(&key.path()),
            _ if self.route.is_some() => store.count_traffic(space, traffic),
            (Item::Action(hash), _) => log(hash),
            (Item::Object(_), Traffic::Hit(size)) => {
                store.count_traffic(space, Traffic::Read(size))
            }
            (Item::Object(_), Traffic::Miss) => {}
            (Item::Object(_), _) => store.count_traffic(space, traffic),
        }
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
