//! Carrying out what a job's commands ask of the cache. The same requests run in the command's own process, or
//! travel through a mount and run in its daemon.

use std::sync::Arc;

use derive_new::new;

use super::backfill::Backfill;
use super::catalog::Catalog;
use super::names::{NameEditor, NameWrite};
use super::reasons::Reasons;
use super::resolve::Resolver;
use super::saves::Saves;
use super::status::Inspector;
use super::tools::Tools;
use super::upload::Uploader;
use super::upstream::Upstream;
use super::{Caller, Request, Response, Session};
use crate::error::{Line, Result, err};
use crate::handover;
use crate::progress::Progress;
use crate::store::{EventCursor, Store};
use crate::wait::{Budget, Wait};

#[derive(new)]
#[new(visibility = "pub(super)")]
pub(crate) struct Operations {
    store: Arc<Store>,
    upstream: Arc<Upstream>,
    catalog: Arc<Catalog>,
    resolver: Arc<Resolver>,
    name_editor: Arc<NameEditor>,
    uploader: Arc<Uploader>,
    backfill: Arc<Backfill>,
    inspector: Arc<Inspector>,
    reasons: Arc<Reasons>,
    saves: Arc<Saves>,
    tools: Arc<Tools>,
}

impl Operations {
    pub fn resume_events(&self, session: &Session, cursor: &EventCursor) {
        *session.events.lock() = Some(self.store.events.reader_at(cursor));
    }

    pub fn resume_claim(&self, session: &Session, number: u64) -> Result<()> {
        self.store.claims.resume(number).map(|claim| session.resume_claim(claim))
    }

    /// The right to wait as `request` may have to. What is costly takes turns.
    pub fn admit(&self, budget: Budget, request: &Request) -> Result<Wait> {
        match request {
            Request::QueueAll | Request::Push => budget.turn(Line::Push),
            _ if request.is_report() => budget.turn(Line::Report),
            _ => self.upstream.reach(budget),
        }
        .map(Wait::afresh)
    }

    pub fn run(
        &self,
        wait: Wait,
        session: &Session,
        caller: Caller,
        request: &Request,
        progress: &dyn Progress,
    ) -> Result<Response> {
        let response = self.answer(wait, session, caller, request, progress);
        session.gather(wait, &self.store.claims);
        response
    }

    fn answer(
        &self,
        wait: Wait,
        session: &Session,
        caller: Caller,
        request: &Request,
        progress: &dyn Progress,
    ) -> Result<Response> {
        match request {
            Request::WriteName(NameWrite { key, .. }) | Request::RemoveName(key)
                if !key.namespace.is_link() =>
            {
                return Err(err!(
                    Denied,
                    "the {key} is changed only by the tool that it belongs to"
                ));
            }
            Request::ReadName { key, .. }
                if key.namespace.is_save() || key.namespace.is_entry() =>
            {
                return Err(err!(Denied, "the {key} is read only by its key"));
            }
            Request::Save { request, local } => {
                let wait = if *local { wait.locally().disk()? } else { wait };
                return self.saves.run(wait, session, caller, request);
            }
            Request::Tool(request) => return self.tools.run(wait, session, caller, request),
            Request::Pins => return self.reasons.pins(wait).map(Response::Pins),
            &Request::Why(id) => {
                return Ok(Response::Why(self.reasons.why(wait, caller, id)?.into()));
            }
            Request::Upgrade => self.store.upgrade.require(*wait)?,
            &Request::Has { id, local } => {
                let wait = if local { wait.locally().disk()? } else { wait };
                return self.catalog.has(wait, id).map(Response::Found);
            }
            Request::ReadName { key, local: true } => {
                return Ok(Response::Name(self.resolver.resolve_listed(wait, key)));
            }
            Request::ReadName { key, .. } => {
                let record = self.resolver.resolve(*wait, key)?;
                self.resolver.record_use(key);
                return Ok(Response::Name(record));
            }
            Request::HasTrouble => return Ok(Response::Found(self.upstream.trouble().is_some())),
            &Request::List(shard) => return self.inspector.list(shard).map(Response::Objects),
            Request::Status => return Ok(Response::Status(self.inspector.status(wait)?.into())),
            Request::Events => {
                handover::commit();
                let mut reader = session.events.lock();
                return reader
                    .get_or_insert_with(|| self.store.events.reader())
                    .read()
                    .map(Response::Events);
            }
            &Request::Hold(id) => session.keep(self.catalog.obtain(wait, id, progress)?),
            &Request::Fetch(id) => drop(self.catalog.obtain(wait, id, progress)?),
            Request::WriteName(write) => self.name_editor.write(*wait, write, caller, progress)?,
            Request::RemoveName(key) => self.name_editor.remove(*wait, key, caller)?,
            Request::QueueAll => self.backfill.queue_all(wait, caller.user())?,
            Request::Push => self.uploader.drain(wait, caller.user(), progress)?,
            Request::ReportFailures => {
                handover::commit();
                self.uploader.report_failures(caller.user())?;
            }
        }
        Ok(Response::Done)
    }
}
