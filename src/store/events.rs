//! The event log, which all processes add to.
//!
//! The log is a few numbered files of JSON lines. Events about a digest are written under the lock
//! that orders its changes, with one `write` each.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::{self, Read, Seek, SeekFrom, Write};
use std::os::unix::fs::MetadataExt;
use std::sync::Arc;

use rustix::fs::OFlags;
use serde::{Deserialize, Serialize};

use super::Store;
use super::counters::Counter;
use super::dir::{Dir, attempt};

use super::EVENTS;
use crate::clock;
use crate::digest::Digest;
use crate::error::{Context, Result};
use crate::id::Id;

const SEGMENTS_KEPT: u64 = 4;
const MIN_SEGMENT: u64 = 64 << 10;
const MAX_SEGMENT: u64 = 1 << 20;
/// The log of a small cache stays within this, and takes nothing from `max-size`.
const ALLOWANCE: u64 = (SEGMENTS_KEPT + 1) * MIN_SEGMENT;
/// No log has more segments or longer ones, whatever its writers' races. A reader takes no more.
const MAX_SEGMENTS_READ: usize = 4 * SEGMENTS_KEPT as usize;
const MAX_READ: u64 = 2 * MAX_SEGMENT;

/// Why an object was removed.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub(crate) enum Cause {
    MaxSize,
    MinFree,
    MaxAge,
    /// `rm` or `unlink`.
    Request,
}

impl Cause {
    pub const ALL: [Self; 4] = [Self::MaxSize, Self::MinFree, Self::MaxAge, Self::Request];

    pub fn name(self) -> &'static str {
        match self {
            Self::MaxSize => "max-size",
            Self::MinFree => "min-free",
            Self::MaxAge => "max-age",
            Self::Request => "request",
        }
    }
}

/// On whose behalf a name is used, as far as they say.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub(crate) struct Actor {
    pub scope: String,
    pub job: Option<String>,
    /// Absent for root and the store's owner.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub uid: Option<u32>,
}

/// A user who says nothing of a job.
impl From<Option<u32>> for Actor {
    fn from(uid: Option<u32>) -> Self {
        Self { scope: "/".into(), job: None, uid }
    }
}

/// A hit, a miss or a write of a save's or a tool's key.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct KeyUse {
    pub space: String,
    /// Absent if the event stands for `count` uses, which came too fast for an event each.
    pub key: Option<String>,
    pub count: u64,
    pub size: u64,
    /// The key of the save that was taken in its place.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub fallback: Option<String>,
    /// Why it missed, or that it is private.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub note: Option<String>,
    #[serde(flatten)]
    pub actor: Actor,
}

impl KeyUse {
    pub fn new(space: &str, key: impl ToString, actor: Actor) -> Self {
        let (space, key) = (space.into(), Some(key.to_string()));
        Self { space, key, count: 1, size: 0, fallback: None, note: None, actor }
    }
}

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(tag = "event", rename_all = "kebab-case")]
pub(crate) enum EventKind {
    /// `uid` is the writer, if that is another user of a mount.
    Published {
        digest: Digest,
        size: u64,
        #[serde(default, skip_serializing_if = "Option::is_none")]
        uid: Option<u32>,
    },
    /// `uid` is the writer, and is absent if the bytes came from the remote.
    Rejected {
        expected: Digest,
        actual: Digest,
        size: u64,
        uid: Option<u32>,
    },
    Fetched {
        digest: Digest,
        size: u64,
    },
    Uploaded {
        digest: Digest,
        kind: String,
    },
    UploadFailed {
        digest: Digest,
        kind: String,
        reason: String,
    },
    Quarantined {
        digest: Digest,
        size: u64,
        actual: Option<Digest>,
    },
    Removed {
        digest: Digest,
        size: u64,
        cause: Cause,
    },
    Hit(KeyUse),
    Miss(KeyUse),
    Saved(KeyUse),
    /// A ref or a pin has another target, or none. `host` is where that was written, if that is another.
    Moved {
        kind: String,
        name: String,
        target: Option<Id>,
        host: Option<String>,
        #[serde(flatten)]
        actor: Actor,
    },
}

impl EventKind {
    /// Who did it, if the event tells.
    pub fn uid(&self) -> Option<u32> {
        match self {
            Self::Published { uid, .. } | Self::Rejected { uid, .. } => *uid,
            _ => self.actor()?.uid,
        }
    }

    pub fn actor(&self) -> Option<&Actor> {
        match self {
            Self::Moved { actor, .. } => Some(actor),
            _ => self.key_use().map(|used| &used.actor),
        }
    }

    pub fn key_use(&self) -> Option<&KeyUse> {
        if let Self::Hit(used) | Self::Miss(used) | Self::Saved(used) = self {
            Some(used)
        } else {
            None
        }
    }

    /// The object or name that it is about.
    pub fn digest(&self) -> Option<Digest> {
        match self {
            Self::Published { digest, .. }
            | Self::Rejected { expected: digest, .. }
            | Self::Fetched { digest, .. }
            | Self::Uploaded { digest, .. }
            | Self::UploadFailed { digest, .. }
            | Self::Quarantined { digest, .. }
            | Self::Removed { digest, .. } => Some(*digest),
            Self::Moved { target, .. } => target.map(|id| id.digest()),
            Self::Hit(_) | Self::Miss(_) | Self::Saved(_) => None,
        }
    }
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Event {
    pub time: String,
    pub pid: u32,
    #[serde(flatten)]
    pub what: EventKind,
}

fn segment_numbers(events: &Dir) -> Result<Vec<u64>> {
    let names = events.names()?.collect::<Result<Vec<_>>>()?;
    Ok(names.iter().filter_map(|name| name.to_str()?.parse::<u32>().ok().map(u64::from)).collect())
}

fn segment_bytes(events: &Dir, number: u64) -> Result<u64> {
    Ok(events.stat(number.to_string())?.map_or(0, |meta| meta.size))
}

impl Store {
    /// Counts and logs `what`. A log that cannot be written fails nothing else.
    pub fn log_event(&self, what: EventKind) {
        let count = |counter| self.count(counter, 1);
        match what {
            EventKind::Published { size, .. } => {
                count(Counter::Published);
                self.count(Counter::PublishedBytes, size);
            }
            EventKind::Fetched { size, .. } => {
                count(Counter::Fetched);
                self.count(Counter::FetchedBytes, size);
            }
            EventKind::Rejected { .. } => count(Counter::Rejected),
            EventKind::Uploaded { .. } => count(Counter::Uploaded),
            EventKind::UploadFailed { .. } => count(Counter::UploadsFailed),
            EventKind::Quarantined { .. } => count(Counter::Quarantined),
            EventKind::Removed { cause, .. } => count(Counter::Removed(cause)),
            _ => {}
        }
        // On a full or read-only disk, every read of a key would complain.
        let level = if what.key_use().is_some() { log::Level::Debug } else { log::Level::Warn };
        let event = Event { time: clock::format(clock::now()), pid: self.pid(), what };
        if let Err(error) = self.append_event(&event) {
            log::log!(level, "an event is lost: {error}");
        }
    }

    fn append_event(&self, event: &Event) -> Result<()> {
        // The newline goes first too, so that a line torn by a crash spoils no other.
        let line = format!("\n{}\n", serde_json::to_string(event).cannot(|| "encode an event")?);
        let current = &self.shared.event_segment;
        let mut open = self.segment.lock();
        // One that was removed by hand would swallow every event.
        let size = |file: &File| Some(file.metadata().ok().filter(|it| it.nlink() > 0)?.len());
        let (number, mut file, size) = match open.take() {
            Some((number, file))
                if number == current.get()
                    && let Some(size) = size(&file) =>
            {
                (number, file, size)
            }
            _ => self.open_segment()?,
        };
        let path = || self.root.path().join(EVENTS).join(number.to_string());
        attempt("append to", path, || file.write_all(line.as_bytes()))?;
        self.count(Counter::LogBytes, line.len() as u64);
        if size + line.len() as u64 >= self.segment_size() {
            current.replace_if(number, number + 1);
        }
        *open = Some((number, file));
        Ok(())
    }

    pub fn event_reader(self: &Arc<Self>) -> EventReader {
        EventReader { store: self.clone(), segments: BTreeMap::new() }
    }

    /// A reader that goes on where another has stopped.
    pub fn event_reader_at(self: &Arc<Self>, cursor: &EventCursor) -> EventReader {
        let open = |&(number, offset): &(u64, u64)| {
            let (mut file, _) = self.root.open(format!("{EVENTS}/{number}")).ok()??;
            file.seek(SeekFrom::Start(offset)).ok()?;
            Some((number, (file, Vec::new())))
        };
        EventReader { store: self.clone(), segments: cursor.iter().filter_map(open).collect() }
    }

    /// The log takes under a hundredth of `max-size`, or else fits its allowance.
    fn segment_size(&self) -> u64 {
        let share = self.config().max_size.map_or(u64::MAX, |max| max / 512);
        share.clamp(MIN_SEGMENT, MAX_SEGMENT)
    }

    pub(super) fn log_beyond_allowance(&self) -> u64 {
        // Any more is garbage, or about to be cut, and no reason to evict.
        self.counter(Counter::LogBytes).min(self.max_log()).saturating_sub(ALLOWANCE)
    }

    fn max_log(&self) -> u64 {
        (SEGMENTS_KEPT + 1) * self.segment_size()
    }

    /// Cuts down a log that was written under a higher `max-size`.
    pub fn trim_events(&self) {
        if self.counter(Counter::LogBytes) > self.max_log()
            && let Err(error) = self.open_segment()
        {
            log::warn!("cannot shorten the event log: {error}");
        }
    }

    /// Opens the current segment, and drops the oldest. Gives its number and its size too.
    fn open_segment(&self) -> Result<(u64, File, u64)> {
        let (events, current) = (self.root.require_dir(EVENTS)?, &self.shared.event_segment);
        let hinted = current.get();
        let numbers = segment_numbers(&events)?;
        // The files are the truth, and the shared number may be from before a power loss.
        let newest = numbers.iter().copied().max().unwrap_or(0);
        if hinted < newest || hinted > newest + 1 {
            current.replace_if(hinted, newest);
        }
        if segment_bytes(&events, newest)? >= self.segment_size() {
            current.replace_if(newest, newest + 1);
        }
        let number = current.get();
        let file = events.open_writable(number.to_string(), OFlags::CREATE | OFlags::APPEND)?;
        self.drop_old_segments(&events, numbers, number)?;
        Ok((number, file, segment_bytes(&events, number)?))
    }

    /// Keeps the segments before `current` as far back as their number and their size allow.
    fn drop_old_segments(&self, events: &Dir, mut numbers: Vec<u64>, current: u64) -> Result<()> {
        numbers.retain(|&number| number < current);
        numbers.sort_unstable();
        let (mut from_here_on, mut kept) = (0, 0);
        for number in numbers.into_iter().rev() {
            from_here_on += segment_bytes(events, number)?;
            if number + SEGMENTS_KEPT > current
                && from_here_on <= SEGMENTS_KEPT * self.segment_size()
            {
                kept = from_here_on;
            } else {
                events.remove(number.to_string())?;
            }
        }
        self.set_counter(Counter::LogBytes, kept + segment_bytes(events, current)?);
        Ok(())
    }
}

/// Reads the log from its oldest event, and then whatever is added.
pub(crate) struct EventReader {
    store: Arc<Store>,
    /// Each open segment, and the start of a line that is not complete yet.
    segments: BTreeMap<u64, (File, Vec<u8>)>,
}

/// Each segment that has been read, and how far.
pub(crate) type EventCursor = Vec<(u64, u64)>;

impl EventReader {
    pub fn cursor(&self) -> EventCursor {
        let read_of = |(&number, (file, unread)): (&u64, &(File, Vec<u8>))| {
            Some((number, { file }.stream_position().ok()?.saturating_sub(unread.len() as u64)))
        };
        self.segments.iter().filter_map(read_of).collect()
    }

    /// The events since the last call.
    pub fn read(&mut self) -> Result<Vec<Event>> {
        let Some(events) = self.store.root.dir(EVENTS)? else { return Ok(Vec::new()) };
        let mut numbers = segment_numbers(&events)?;
        numbers.sort_unstable();
        numbers.drain(..numbers.len().saturating_sub(MAX_SEGMENTS_READ));
        let newest_seen = self.segments.last_key_value().map(|(&number, _)| number);
        for &number in numbers.iter().filter(|&&number| Some(number) > newest_seen) {
            if let Some((file, _)) = events.open(number.to_string())? {
                self.segments.insert(number, (file, Vec::new()));
            }
        }
        if newest_seen.is_some_and(|seen| numbers.iter().all(|&number| number > seen + 1)) {
            log::warn!("some events left the log before they could be read");
        }
        // Newest first: a writer may still add to an older segment, and if its event came before
        // one that is read here, it is there by the time that segment is read.
        for (file, unread) in self.segments.values_mut().rev() {
            attempt("read", || events.path().to_owned(), || read_more(file, unread))?;
        }
        let mut found = Vec::new();
        for (_, unread) in self.segments.values_mut() {
            let whole = unread.iter().rposition(|&byte| byte == b'\n').map_or(0, |last| last + 1);
            let lines = unread[..whole].split(|&byte| byte == b'\n');
            found.extend(lines.filter_map(|line| serde_json::from_slice::<Event>(line).ok()));
            unread.drain(..whole);
        }
        self.segments.retain(|number, _| numbers.contains(number));
        Ok(found)
    }
}

/// Adds what is new in `file` to `unread`. Of more than a segment can hold, it takes only the end.
fn read_more(file: &mut File, unread: &mut Vec<u8>) -> io::Result<usize> {
    let tail = file.metadata()?.len().saturating_sub(MAX_READ);
    if file.stream_position()?.saturating_sub(unread.len() as u64) < tail {
        unread.clear();
        file.seek(SeekFrom::Start(tail))?;
    }
    file.take(MAX_READ).read_to_end(unread)
}
