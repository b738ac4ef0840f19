//! What a command can ask of the cache. Each request is one method of [`Cache`]. It runs in the command's own
//! process, or travels through a mount and runs in its daemon.

use std::time::Duration;

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use super::objects::is_present;
use super::saves::{ListedKey, Restored};
use super::why::PinUse;
use super::{
    Body, Cache, Caller, Condition, Disk, Grant, JobContext, Listed, Lookup, NameWrite, Principal,
    Session, Wish,
};
use crate::config::Values;
use crate::digest::{Blob, Digest};
use crate::error::{Context as _, ErrorKind, Queue, Result};
use crate::id::{Id, Name};
use crate::names::{NameKey, NameKind, SaveKey, Space, ToolKey};
use crate::policy::Policy;
use crate::progress::Progress;
use crate::store::{Event, Record, Role};
use crate::wait::Blocking;
use crate::{handover, wait};

/// Who asks.
pub(crate) struct Context<'a> {
    pub cache: &'a Cache,
    pub caller: Caller,
    /// It keeps what a request holds.
    pub session: &'a Session,
    pub progress: &'a dyn Progress,
}

impl Context<'_> {
    fn principal(&self, job: JobContext) -> Result<Principal> {
        self.cache.principal(self.caller, job)
    }

    /// Unless a daemon will. In an outage they stay queued.
    fn upload(&self, names: &[NameKey]) -> Result<()> {
        if self.cache.has_uploader()? {
            return Ok(());
        }
        match self.cache.upload_now(&[], names, self.progress) {
            Err(error) if error.kind() == ErrorKind::Unavailable => {
                log::warn!(
                    "the removal stays queued for a mount or `digestfs push` to upload: {error}"
                );
                Ok(())
            }
            sent => sent,
        }
    }
}

pub(crate) trait Request: Into<AnyRequest> {
    type Reply: Serialize + DeserializeOwned;

    fn answer(self, context: &Context<'_>) -> Result<Self::Reply>;

    fn run(self, context: &Context<'_>) -> Result<Self::Reply> {
        let reply = self.answer(context);
        context.session.gather(&context.cache.store);
        reply
    }
}

/// How a mount treats a request.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Class {
    Read,
    /// A read-only mount refuses it.
    Write,
    /// Its reply may be long, so each user's take turns.
    Report,
    /// A write that takes turns.
    Upload,
}

/// A name that a command may change as it likes.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) enum Link {
    Pin(Name),
    Ref(Name),
}

impl Link {
    pub fn key(&self) -> NameKey {
        match self {
            Self::Pin(name) => NameKind::Pin.called(name),
            Self::Ref(name) => NameKind::Ref.called(name),
        }
    }
}

fn policy(local: bool) -> Policy {
    if local { Policy::LOCAL } else { Policy::COMMAND }
}

fn job_policy(local: bool) -> Policy {
    if local { Policy::LOCAL } else { Policy::JOB }
}

macro_rules! requests {
    ($context:ident; $($(#[$doc:meta])* $class:ident $name:ident { $($field:ident: $type:ty),* } -> $reply:ty = $body:expr;)*) => {
        $(
            $(#[$doc])*
            #[derive(Debug, Serialize, Deserialize)]
            pub(crate) struct $name { $(pub $field: $type),* }

            impl Request for $name {
                type Reply = $reply;

                fn answer(self, $context: &Context<'_>) -> Result<$reply> {
                    let Self { $($field),* } = self;
                    $body
                }
            }

            impl From<$name> for AnyRequest {
                fn from(request: $name) -> Self {
                    Self::$name(request)
                }
            }
        )*

        /// A request on its way through a mount.
        #[derive(Debug, Serialize, Deserialize)]
        pub(crate) enum AnyRequest { $($name($name)),* }

        impl AnyRequest {
            pub fn class(&self) -> Class {
                match self { $(Self::$name(_) => Class::$class),* }
            }

            pub fn run(self, context: &Context<'_>) -> Result<serde_json::Value> {
                let reply = match self { $(Self::$name(request) => serde_json::to_value(request.run(context)?)),* };
                reply.cannot(|| "write the reply")
            }
        }
    };
}

// With `local`, a request asks no remote. A save is named by its manifest's digest.
requests! { it;
    Read Has { id: Id, local: bool } -> bool = it.cache.contains(policy(local), id);
    /// Holds it for the session if it is here, and hashes nothing.
    Read HoldLocal { id: Id } -> bool = is_present(it.cache.hold_available(policy(true), id).map(|hold| it.session.keep(hold)));
    /// With `holds`, for as long as the session lasts.
    Read Fetch { id: Id, holds: bool } -> () =
        it.cache.obtain(Policy::COMMAND, id, it.progress).map(|hold| _ = it.session.keep_if(holds.then_some(hold)));
    Read Locate { root: Digest, path: Vec<String>, local: bool, fetches: bool } -> Id =
        it.cache.locate(policy(local), root, &path, fetches.then_some(it.progress));
    /// Whether this process has seen the remote fail.
    Read HasTrouble {} -> bool = Ok(it.cache.trouble().is_some());
    /// A store that sends nothing has no need to know.
    Read Probe { is_doubted: bool } -> () =
        if is_doubted || it.cache.store.config().uploads() { it.cache.probe(is_doubted) } else { Ok(()) };
    Read Settings {} -> Values = Ok(it.cache.store.config().values());

    /// With `local`, as a listing shows it.
    Read GetName { link: Link, local: bool } -> Option<Record> = match local {
        true => Ok(it.cache.listed_name(&link.key())),
        false => it.cache.get_name(Policy::COMMAND, &link.key()).inspect(|_| it.cache.store.record_name_use(&link.key(), None)),
    };
    /// Says whether the caller's refs reach other hosts.
    Write SetName { job: JobContext, link: Link, target: Id, ttl: Option<Duration>, condition: Condition, within: Option<Digest> } -> bool = {
        let write = NameWrite { job, ttl, condition, within, ..NameWrite::new(link.key(), target) };
        it.cache.set_name(Policy::COMMAND, &write, it.caller, it.progress).map(|()| it.caller.is_trusted)
    };
    Write RemoveName { job: JobContext, link: Link, is_local: bool } -> () = match is_local {
        true => it.cache.remove_name(Policy::COMMAND, &link.key(), it.caller, &job),
        false => it.cache.remove_ref_everywhere(&link.key(), it.caller, &job).and_then(|()| it.upload(&[link.key()])),
    };
    Report ListRefs {} -> Vec<(Name, Record)> = {
        let listed = |key: &NameKey| Name::new(key.name()).ok().zip(it.cache.listed_for(it.caller, key));
        Ok(it.cache.stored_names(NameKind::Ref, 0)?.iter().filter_map(listed).collect())
    };

    Read FindSaves { job: JobContext, key: SaveKey, lookup: Lookup, local: bool } -> (Vec<Digest>, Option<String>) =
        it.cache.find_saves(job_policy(local), &it.principal(job)?, &key, lookup);
    Read IsWhole { save: Digest, local: bool } -> bool = it.cache.is_save_whole(job_policy(local), save);
    /// These two hold a manifest or a part for the session, unless it is lost.
    Read UseSave { job: JobContext, save: Digest, is_listed: bool, local: bool } -> bool =
        Ok(it.session.keep_if(it.cache.use_save(job_policy(local), &it.principal(job)?, save, is_listed)?));
    Read HoldPart { part: Blob, local: bool } -> bool = Ok(it.session.keep_if(it.cache.hold_part(job_policy(local), part)?));
    Read CountRestore { job: JobContext, key: SaveKey, restored: Option<Restored>, note: Option<String> } -> () =
        it.principal(job).map(|principal| it.cache.count_restore(&principal, &key, restored, note));
    /// These two say whether the job's saves are shared.
    Write MaySave { job: JobContext } -> bool = it.principal(job)?.may_share_saves();
    Write SetSave { job: JobContext, save: Digest, only_over: Option<Vec<Digest>> } -> bool =
        it.cache.set_save(&it.principal(job)?, save, only_over.as_deref());
    Write SendPart { job: JobContext, part: Blob } -> () = it.cache.send_ahead(&it.principal(job)?, part);
    Write SendSave { job: JobContext, key: SaveKey } -> () =
        it.cache.upload_now(&[], &[key.name().within(&it.principal(job)?.scope)], it.progress);
    Read LockKey { job: JobContext, key: SaveKey } -> bool = it.cache.lock_key(it.session, &it.principal(job)?, &key);
    Read CheckSpace { bytes: u64 } -> () = it.cache.check_space(bytes);
    Write FreeDisk { disk: Disk, bytes: u64 } -> bool = it.cache.free_disk(disk, bytes);

    Read GetKey { job: JobContext, key: ToolKey } -> Option<Body> = it.cache.hold_key(it.session, &it.principal(job)?, &key);
    /// Without a key, it only fails if the job may write none.
    Write SetKey { job: JobContext, entry: Option<(ToolKey, Digest)> } -> () = match entry {
        Some((key, body)) => it.cache.set_held_key(it.session, &it.principal(job)?, &key, body),
        None => it.principal(job)?.check_may_write(Role::Tool),
    };
    Report ListKeys { job: JobContext, space: Space, prefix: String, shard: u8 } -> Vec<ListedKey> =
        it.cache.list_space(&it.principal(job)?, &space, &prefix, shard);
    Write RemoveKey { job: JobContext, space: Space, key: String, is_local: bool } -> () =
        it.upload(&it.cache.remove_in_space(&it.principal(job)?, &space, &key, is_local)?);
    Write Purge { job: JobContext, space: Space, prefix: String } -> () =
        it.upload(&[it.cache.purge(&it.principal(job)?, &space, &prefix)?]);
    Read GetToken { job: JobContext, role: Role, ttl: Option<Duration> } -> Grant =
        it.cache.grant(&it.principal(job)?, Wish { role, ttl, renew: false });
    Write RenewToken { job: JobContext, role: Role, ttl: Option<Duration> } -> Grant =
        it.cache.grant(&it.principal(job)?, Wish { role, ttl, renew: true });

    Report ListObjects { shard: u8 } -> Vec<Listed> = if it.caller.is_trusted { it.cache.list_objects(shard) } else { Ok(Vec::new()) };
    Report Status {} -> super::Status = it.cache.status().map(|status| status.seen_by(it.caller));
    Report Pins {} -> Vec<PinUse> =
        Ok(it.cache.pin_uses()?.into_iter().filter(|used| it.caller.sees(used.pin.uid)).collect());
    Report Why { id: Id, whole: Id } -> super::Why = it.cache.why(it.caller, id, whole);
    Report WhyKey { job: JobContext, space: Space, key: String } -> super::WhyKey =
        it.cache.why_key(&it.principal(job)?, &space, &key);
    /// Those since the session last asked.
    Report Events {} -> Vec<Event> = {
        handover::commit();
        let events = it.session.events.lock().get_or_insert_with(|| it.cache.store.event_reader()).read()?;
        Ok(events.into_iter().filter(|event| it.caller.sees(event.what.uid())).collect())
    };

    Upload Push { all: bool } -> () = it.cache.push_for(it.caller, all, it.progress);
    /// It is apart from the push, so that one which is interrupted takes no report away.
    Read ReportFailures {} -> () = {
        handover::commit();
        it.cache.report_failed_uploads(it.caller.user())
    };
}

impl Class {
    /// The right to wait as such a request may have to.
    pub fn admit(self, cache: &Cache) -> Result<Blocking> {
        match self {
            Self::Upload => wait::turn(Queue::Push),
            Self::Report => wait::turn(Queue::Report),
            Self::Read | Self::Write => cache.wait_for_remote_or_disk(Policy::COMMAND),
        }
    }
}
