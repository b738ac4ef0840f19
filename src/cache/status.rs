//! A picture of the whole cache, for `status`.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::os::unix::fs::MetadataExt;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::usage::{SpaceUse, TreeUse};
use super::{Cache, Caller};
use crate::backoff::Backoff;
use crate::clock;
use crate::digest::Digest;
use crate::error::Result;
use crate::gc::Closure;
use crate::id::{Id, Name};
use crate::remote::BRIEF;
use crate::store::{
    Area, Cause, Counter, Domain, LockKey, MountInfo, Process, Record, RemoteView, ServerInfo,
    Store, TempRootReader,
};

/// Sizes are bytes of disk.
#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct Status {
    pub store: String,
    pub objects: u64,
    pub usage_bytes: u64,
    pub max_size: Option<u64>,
    pub max_size_auto: bool,
    pub free_bytes: u64,
    pub min_free: u64,
    pub max_age_seconds: Option<u64>,
    /// By how much the limits are exceeded.
    pub shortfall_bytes: u64,
    /// What no collection can remove: pinned, or else held, or staged.
    pub pinned_bytes: u64,
    pub held_bytes: u64,
    pub staged_bytes: u64,
    pub quarantine_bytes: u64,
    pub hits: u64,
    /// The hits apart: a read of what was here, or the first of what had to be downloaded.
    pub local_hits: u64,
    pub downloaded_hits: u64,
    pub misses: u64,
    /// That of all keys together; or where none has been asked for, that of objects.
    pub hit_rate: Option<f64>,
    pub published: u64,
    pub rejected: u64,
    pub fetched: u64,
    pub uploaded: u64,
    pub quarantined: u64,
    pub removed: BTreeMap<String, u64>,
    pub worker_crashes: u64,
    pub mounts: Vec<MountInfo>,
    pub volumes: Vec<Volume>,
    pub servers: Vec<ServerInfo>,
    pub spaces: BTreeMap<String, SpaceUse>,
    /// Those of the saves' hits that took a fallback.
    pub fallbacks: u64,
    pub trees: TreeUse,
    pub holders: Vec<Holder>,
    pub pins: Vec<Pin>,
    /// A sentence for each pin that damage may keep from protecting all that it should.
    pub broken_pins: Vec<String>,
    pub upload_queue: u64,
    pub failed_uploads: u64,
    pub remote: Option<RemoteHealth>,
}

#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct Volume {
    pub path: String,
    pub tree: Option<Id>,
    /// Only root can tell.
    pub changed_bytes: Option<u64>,
}

#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct Holder {
    /// A process with many holds has one entry, which only counts them.
    pub id: Option<Id>,
    pub count: usize,
    pub pid: u32,
    pub command: Option<String>,
}

#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct Pin {
    pub name: String,
    pub id: Id,
    pub uid: Option<u32>,
    pub expires: Option<String>,
}

#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct Listed {
    pub digest: Digest,
    pub size: u64,
    pub last_used: String,
}

impl Status {
    /// Other users get the totals, and only the digests that they have brought.
    pub(super) fn seen_by(mut self, caller: Caller) -> Self {
        if caller.is_trusted {
            return self;
        }
        self.pins.retain(|pin| caller.sees(pin.uid));
        self.holders.retain(|holder| caller.sees(holder.uid()));
        self.mounts.iter_mut().for_each(|mount| mount.tree = None);
        self.volumes.iter_mut().for_each(|volume| volume.tree = None);
        (self.mounts.iter_mut().map(|mount| &mut mount.remote.error))
            .chain(self.servers.iter_mut().map(|server| &mut server.remote.error))
            .chain(self.remote.iter_mut().flat_map(|it| [&mut it.error, &mut it.own_error]))
            .flatten()
            .chain(&mut self.broken_pins)
            .for_each(|text| *text = without_digests(text));
        self
    }
}

fn without_digests(text: &str) -> String {
    let runs =
        text.as_bytes().chunk_by(|one, next| one.is_ascii_hexdigit() == next.is_ascii_hexdigit());
    let shown = runs.map(|run| {
        if run.len() >= 64 && run[0].is_ascii_hexdigit() { "…".as_bytes() } else { run }
    });
    String::from_utf8_lossy(&Vec::from_iter(shown).concat()).into_owned()
}

impl Holder {
    /// That of its process, if that can be seen.
    pub(super) fn uid(&self) -> Option<u32> {
        std::fs::metadata(format!("/proc/{}", self.pid)).ok().map(|meta| meta.uid())
    }

    pub(super) fn new(id: Id, process: Process) -> Self {
        Self { id: Some(id), count: 1, pid: process.pid, command: process.command() }
    }

    fn by_process(holds: &[(Id, Process)]) -> Vec<Self> {
        const MAX_LISTED: usize = 8;
        let mut holds = holds.to_vec();
        holds.sort_by_key(|(_, process)| process.pid);
        let entries = |holds: &[(Id, Process)]| match *holds {
            [(id, process), ..] if holds.len() > MAX_LISTED => {
                vec![Self { id: None, count: holds.len(), ..Self::new(id, process) }]
            }
            _ => holds.iter().map(|&(id, process)| Self::new(id, process)).collect(),
        };
        holds.chunk_by(|(_, one), (_, next)| one.pid == next.pid).flat_map(entries).collect()
    }
}

impl Pin {
    pub(super) fn new(name: &Name, pin: &Record) -> Self {
        let name = name.as_os_str().to_string_lossy().into_owned();
        Self { name, id: pin.target, uid: pin.owner, expires: pin.expires.map(clock::format) }
    }
}

#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct RemoteHealth {
    pub address: String,
    /// False if any daemon has trouble, or with none, if this process has.
    pub reachable: bool,
    pub error: Option<String>,
    /// What this process has met, with its own credentials.
    pub own_error: Option<String>,
}

impl Cache {
    pub(crate) fn status(&self) -> Result<Status> {
        let store = &self.store;
        let remote = self.remote_health()?;
        store.audit_all()?;
        let (space, mounts, holders) = (store.space()?, store.mounts()?, holders(store)?);
        let mut pins = store.read_pins()?;
        pins.retain(|(_, pin)| !pin.is_expired());
        let (mut counted, kernel_mounts) = (HashSet::new(), store.kernel_mounts()?);
        let held = holders
            .iter()
            .map(|&(id, _)| id)
            .chain(kernel_mounts.iter().map(|it| Id::Tree(it.root)));
        let (hits, misses) = (store.counter(Counter::Hits), store.counter(Counter::Misses));
        let downloaded_hits = store.counter(Counter::DownloadedHits);
        let (dead_writers, spaces) = (store.reserved_by_the_dead()?, self.space_uses()?);
        let keyed = spaces.iter().filter(|(space, _)| *space != "hosts").map(|(_, it)| &it.counts);
        let keyed =
            keyed.fold([0.; 2], |sums, it| [sums[0] + it.hits as f64, sums[1] + it.misses as f64]);
        let rates =
            [keyed, [hits as f64, misses as f64]].map(|[hits, misses]| hits / (hits + misses));
        Ok(Status {
            store: store.root.path().to_string_lossy().into_owned(),
            objects: store.object_count(),
            usage_bytes: space.usage,
            max_size: space.max_size,
            max_size_auto: store.config().is_size_auto,
            free_bytes: space.free,
            min_free: space.min_free,
            max_age_seconds: store.config().max_age.map(|age| age.as_secs()),
            shortfall_bytes: space.shortfall(0),
            pinned_bytes: self.disk_of(pins.iter().map(|(_, pin)| pin.target), &mut counted)?,
            held_bytes: self.disk_of(held.clone(), &mut counted)?,
            trees: self.tree_use(held.chain(pins.iter().map(|(_, pin)| pin.target)))?,
            staged_bytes: store.staged_bytes().saturating_sub(dead_writers),
            quarantine_bytes: store.area_bytes(Area::Quarantine),
            hits,
            local_hits: hits.saturating_sub(downloaded_hits),
            downloaded_hits,
            misses,
            hit_rate: rates.into_iter().find(|rate| !rate.is_nan()),
            published: store.counter(Counter::Published),
            rejected: store.counter(Counter::Rejected),
            fetched: store.counter(Counter::Fetched),
            uploaded: store.counter(Counter::Uploaded),
            quarantined: store.counter(Counter::Quarantined),
            removed: Cause::ALL
                .map(|cause| (cause.name().into(), store.counter(Counter::Removed(cause))))
                .into(),
            worker_crashes: store.counter(Counter::WorkerCrashes),
            remote,
            volumes: kernel_mounts
                .iter()
                .filter(|it| it.is_volume)
                .map(|it| Volume {
                    path: it.path.clone(),
                    tree: Some(Id::Tree(it.root)),
                    changed_bytes: store.size_of_volume(&it.name),
                })
                .collect(),
            mounts: mounts
                .into_iter()
                .chain(kernel_mounts.into_iter().filter(|it| !it.is_volume).map(MountInfo::from))
                .collect(),
            servers: store.servers()?,
            spaces,
            fallbacks: store.counter(Counter::Fallbacks),
            holders: Holder::by_process(&holders),
            pins: pins.iter().map(|(name, pin)| Pin::new(name, pin)).collect(),
            broken_pins: self.collector.broken_pins()?,
            upload_queue: store.entries(Area::Uploads),
            failed_uploads: store.failed_uploads(),
        })
    }

    /// The local objects of one shard.
    pub(crate) fn list_objects(&self, shard: u8) -> Result<Vec<Listed>> {
        let mut listed = Vec::new();
        for digest in self.store.list_shard(shard)? {
            let meta =
                self.store.stat_object(digest)?.filter(|it| it.size > 0 || digest == Digest::EMPTY);
            listed.extend(meta.map(|meta| Listed {
                digest,
                size: meta.size,
                last_used: clock::format_past(meta.used),
            }));
        }
        Ok(listed)
    }

    /// The disk that `ids` take, leaving out what is in `counted` already.
    pub(super) fn disk_of(
        &self,
        ids: impl Iterator<Item = Id>,
        counted: &mut HashSet<Digest>,
    ) -> Result<u64> {
        let mut disk = 0;
        for id in ids.collect::<HashSet<_>>() {
            let digests = members_of(&self.store, id)?;
            for digest in digests.into_iter().filter(|&digest| counted.insert(digest)) {
                disk += self.disk_of_object(digest)?;
            }
        }
        Ok(disk)
    }

    /// Each daemon has credentials of its own, so one that has asked nothing lately is given time to do so.
    fn remote_health(&self) -> Result<Option<RemoteHealth>> {
        let Some(remote) = self.remote() else { return Ok(None) };
        let views = || {
            let mounts =
                self.store.mounts()?.into_iter().filter_map(|it| it.pid.and(Some(it.remote)));
            Result::<Vec<RemoteView>>::Ok(
                mounts.chain(self.store.servers()?.into_iter().map(|it| it.remote)).collect(),
            )
        };
        self.store.count(Counter::ProbesWanted, 1);
        let mut backoff = Backoff::new(BRIEF + Duration::from_millis(500));
        let own_error = remote.probe().err().map(|error| error.to_string());
        while views()?.iter().any(|view| !view.has_asked) && backoff.wait() {}
        let views = views()?;
        let counts = views.is_empty() || remote.is_unreachable();
        let error =
            views.into_iter().find_map(|view| view.error).or(own_error.clone().filter(|_| counts));
        Ok(Some(RemoteHealth {
            address: remote.address().to_string(),
            reachable: error.is_none(),
            error,
            own_error,
        }))
    }
}

/// The local objects and trees that processes hold. For a mount, it names the jobs.
pub(super) fn holders(store: &Store) -> Result<Vec<(Id, Process)>> {
    let (mut holders, openers) = (Vec::new(), store.locks.openers());
    for (domain, id) in [(Domain::Tree, Id::Tree as fn(Digest) -> Id), (Domain::Object, Id::Object)]
    {
        let mut by_shard = BTreeMap::<u8, HashMap<u64, Vec<_>>>::new();
        for (key, process) in store.locks.holders(domain)? {
            let held = by_shard.entry(key.shard()).or_default();
            held.entry(key.number()).or_default().extend(openers.behind(key, process));
        }
        for (shard, held) in by_shard {
            for digest in store.list_shard(shard)? {
                let processes = held.get(&LockKey::of(domain, digest).number());
                holders.extend(processes.into_iter().flatten().map(|&it| (id(digest), it)));
            }
        }
    }
    // A hold is handed on from a lock to a claim, so this order cannot miss it.
    let mut temp_roots = TempRootReader::default();
    temp_roots.refresh(store)?;
    for (key, process, prefixes) in temp_roots.temp_roots() {
        let processes = openers.behind(key, process);
        for shard in HashSet::<u8>::from_iter(prefixes.iter().map(|prefix| (prefix >> 56) as u8)) {
            let mut digests = store.list_shard(shard)?;
            digests.retain(|digest| prefixes.contains(&digest.prefix()));
            for &process in &processes {
                holders.extend(digests.iter().map(|&digest| (Id::Object(digest), process)));
            }
        }
    }
    let mut seen = HashSet::new();
    holders.retain(|&(id, process)| seen.insert((id, process.pid)));
    Ok(holders)
}

/// The objects that `id` covers, as far as they can be told here.
pub(super) fn members_of(store: &Store, id: Id) -> Result<Vec<Digest>> {
    match id {
        Id::Object(digest) => Ok(vec![digest]),
        Id::Tree(root) => Ok(Closure::of(store, root)?.members),
    }
}
