//! What a command can ask of the cache. Each request is one method of [`Cache`]. It runs in the command's own
//! process, or travels through a mount and runs in its daemon.

use std::time::Duration;

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use super::saves::ListedKey;
use super::why::PinUse;
use super::{Body, Cache, Caller, Condition, Disk, Grant, Listed, Lookup, NameWrite, Session};
use crate::digest::{Blob, Digest};
use crate::error::{Context as _, Queue, Result};
use crate::id::{Id, Name};
use crate::names::{NameKey, NameKind, SaveKey, Space, ToolKey};
use crate::policy::Policy;
use crate::progress::Progress;
use crate::store::{Event, Record, Traffic};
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

pub(crate) trait Request: Into<AnyRequest> {
    type Reply: Serialize + DeserializeOwned;

    fn run(self, context: &Context<'_>) -> Result<Self::Reply>;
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

macro_rules! requests {
    ($context:ident; $($(#[$doc:meta])* $class:ident $name:ident { $($field:ident: $type:ty),* } -> $reply:ty = $body:expr;)*) => {
        $(
            $(#[$doc])*
            #[derive(Debug, Serialize, Deserialize)]
            pub(crate) struct $name { $(pub $field: $type),* }

            impl Request for $name {
                type Reply = $reply;

                fn run(self, $context: &Context<'_>) -> Result<$reply> {
                    let Self { $($field),* } = self;
                    let reply = (|| $body)();
                    $context.session.gather(&$context.cache.store);
                    reply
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
    /// With `holds`, for as long as the session lasts.
    Read Fetch { id: Id, holds: bool } -> () =
        it.cache.obtain(Policy::COMMAND, id, it.progress).map(|hold| _ = it.session.keep_if(holds.then_some(hold)));
    Read Locate { root: Digest, path: Vec<String>, local: bool, fetches: bool } -> Id =
        it.cache.locate(policy(local), root, &path, fetches.then_some(it.progress));
    /// Whether this process has seen the remote fail.
    Read HasTrouble {} -> bool = Ok(it.cache.trouble().is_some());

    /// With `local`, as a listing shows it.
    Read GetName { link: Link, local: bool } -> Option<Record> = match local {
        true => Ok(it.cache.listed_name(&link.key())),
        false => it.cache.get_name(Policy::COMMAND, &link.key()).inspect(|_| it.cache.store.record_name_use(&link.key(), None)),
    };
    Write SetName { link: Link, target: Id, ttl: Option<Duration>, condition: Condition, within: Option<Digest> } -> () =
        it.cache.set_name(Policy::COMMAND, &NameWrite { key: link.key(), target, ttl, condition, within }, it.caller, it.progress);
    Write RemoveName { link: Link } -> () = it.cache.remove_name(Policy::COMMAND, &link.key(), it.caller);
    Report ListRefs {} -> Vec<(Name, Record)> = {
        let listed = |key: &NameKey| Name::new(key.name()).ok().zip(it.cache.listed_name(key));
        Ok(it.cache.stored_names(NameKind::Ref, 0)?.iter().filter_map(listed).collect())
    };

    Read FindSaves { key: SaveKey, lookup: Lookup, local: bool } -> (Vec<Digest>, Option<String>) =
        it.cache.find_saves(policy(local), it.caller, &key, lookup);
    Read IsWhole { save: Digest, local: bool } -> bool = it.cache.is_save_whole(policy(local), save);
    /// These two hold a manifest or a part for the session, unless it is lost.
    Read UseSave { save: Digest, local: bool } -> bool =
        Ok(it.session.keep_if(it.cache.use_save(policy(local), it.caller, save)?));
    Read HoldPart { part: Blob, local: bool } -> bool = Ok(it.session.keep_if(it.cache.hold_part(policy(local), part)?));
    /// A hit of so many bytes, or a miss.
    Read CountRestore { size: Option<u64> } -> () = {
        it.cache.store.count_traffic(Space::SAVES, size.map_or(Traffic::Miss, |size| Traffic::Hit(size.min(1 << 40))));
        Ok(())
    };
    /// Says whether the save is shared.
    Write SetSave { save: Digest, only_over: Option<Vec<Digest>> } -> bool =
        it.cache.set_save(it.caller, save, only_over.as_deref()).map(|()| it.caller.is_trusted);
    Write SendSave { key: SaveKey } -> () = it.cache.upload_now(&[], &[key.name()], it.progress);
    Read LockKey { key: SaveKey } -> bool = it.cache.lock_key(it.session, it.caller, &key);
    Read CheckSpace { bytes: u64 } -> () = it.cache.check_space(bytes);
    Write FreeDisk { disk: Disk, bytes: u64 } -> bool = it.cache.free_disk(disk, bytes);

    Read GetKey { key: ToolKey } -> Option<Body> = it.cache.hold_key(it.session, &key);
    /// Without a key, it only fails if the caller may write none.
    Write SetKey { entry: Option<(ToolKey, Digest)> } -> () = match entry {
        Some((key, body)) => it.cache.set_held_key(it.session, it.caller, &key, body),
        None => super::tools::check_may_write(it.caller),
    };
    Report ListKeys { space: Space, prefix: String, shard: u8 } -> Vec<ListedKey> =
        it.cache.list_space(it.caller, &space, &prefix, shard);
    Write RemoveKey { space: Space, key: String } -> () = it.cache.remove_in_space(it.caller, &space, &key);
    Read GetToken { read_only: bool } -> Grant = it.cache.grant(it.caller, read_only, false);
    Write RenewToken { read_only: bool } -> Grant = it.cache.grant(it.caller, read_only, true);

    Report ListObjects { shard: u8 } -> Vec<Listed> = it.cache.list_objects(shard);
    Report Status {} -> super::Status = it.cache.status();
    Report Pins {} -> Vec<PinUse> = it.cache.pin_uses();
    Report Why { id: Id, whole: Id } -> super::Why = it.cache.why(it.caller, id, whole);
    /// Those since the session last asked.
    Report Events {} -> Vec<Event> = {
        handover::commit();
        it.session.events.lock().get_or_insert_with(|| it.cache.store.event_reader()).read()
    };

    /// Returns once none of the caller's uploads is queued. With `all`, it first queues all that is here.
    Upload Push { all: bool } -> () = {
        all.then(|| it.cache.queue_all(it.caller.user())).transpose()?;
        it.cache.drain_uploads(it.caller.user(), it.progress)
    };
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
