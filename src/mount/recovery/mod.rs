//! Going on from the ledger where the worker before has stopped, and leaving it so for the next.

pub(super) mod ledger;
pub(super) mod orphans;
pub(super) mod records;

use std::collections::{HashMap, HashSet};
use std::sync::Arc;

use super::Fs;
use super::handles::{Handle, OpenDirectory, OpenTree};
use super::kernel::Backing;
use super::node::{Node, View};
use super::staged::{Content, StagedInode};
use crate::cache::Resumed;
use crate::digest::Digest;
use crate::id::Id;
use crate::store::EventCursor;
use crate::tree::Properties;
use ledger::{Row, Rows};
use records::{
    ContentRecord, HandleKind, HandleRecord, Handover, InodeRecord, NodeRecord, Record,
    StagedRecord, ToldRecord,
};

/// What may have been lost when the worker before this one ended. Each includes those above it.
#[derive(
    Clone, Copy, Debug, PartialEq, PartialOrd, Eq, Ord, serde::Serialize, serde::Deserialize,
)]
pub(crate) enum Loss {
    /// It has retired, or there was none.
    Nothing,
    /// It has crashed.
    Answers,
    /// It had an open or a close in its hands.
    Handles,
    /// It may have had a write in its hands.
    Anything,
}

/// The ledger's records, by kind.
#[derive(Default)]
pub(super) struct Recovered {
    pub mounted_tree: Option<(Row, Digest, Properties)>,
    inodes: Vec<(Row, InodeRecord)>,
    all_staged: Vec<(Row, StagedRecord)>,
    handles: Vec<(Row, HandleRecord)>,
    backings: Vec<(Row, u32)>,
    holds: Vec<(Row, u64, Id)>,
    temp_roots: Vec<(Row, u64, u64)>,
    events: Vec<(Row, u64, EventCursor)>,
    pub orphans_below: Option<u64>,
    handover: Handover,
    /// The records that have served once this worker does.
    spent: Vec<Row>,
}

impl Recovered {
    pub fn sort(records: Rows, loss: Loss) -> Self {
        let mut recovered = Self::default();
        for (row, record) in records {
            match record {
                Record::MountedTree(root, top) => recovered.mounted_tree = Some((row, root, top)),
                Record::Inode(inode) => recovered.inodes.push((row, inode)),
                Record::StagedInode(staged) => recovered.all_staged.push((row, staged)),
                Record::Handle(handle) => recovered.handles.push((row, handle)),
                Record::Backing(id) => recovered.backings.push((row, id)),
                Record::Hold { handle, id } => recovered.holds.push((row, handle, id)),
                Record::TempRoot { handle, number } => {
                    recovered.temp_roots.push((row, handle, number))
                }
                Record::Events { handle, cursor } => recovered.events.push((row, handle, cursor)),
                Record::Orphans { below } => {
                    recovered.orphans_below = recovered.orphans_below.max(Some(below));
                    recovered.spent.push(row);
                }
                // After a crash it is out of date, and its requests have been answered.
                Record::Handover(_) if loss != Loss::Nothing => {}
                Record::Handover(handover) => {
                    recovered.handover = handover;
                    recovered.spent.push(row);
                }
            }
        }
        recovered
    }
}

/// What is left to do when the worker starts to serve. Until then, another can still take its place.
pub(crate) struct Unfinished {
    requests: Vec<Vec<u8>>,
    spent: Vec<Row>,
    stray_backings: HashMap<u32, Backing>,
    /// Only after a crash.
    recorded_backings: Option<HashSet<u32>>,
}

impl Unfinished {
    /// Gives the requests that the worker before has left unanswered.
    pub fn accept(self, fs: &Fs) -> Vec<Vec<u8>> {
        drop((self.spent, self.stray_backings));
        if let Some(recorded) = self.recorded_backings {
            fs.last_answers.note_crash();
            fs.close_unrecorded_backings(|id| recorded.contains(&id));
        }
        self.requests
    }
}

type StagedBySerial = HashMap<u64, Arc<StagedInode>>;

impl Fs {
    /// Rebuilds all that `recovered` records. A record that lacks another which it needs was about to be
    /// erased, and is.
    pub(super) fn resume(&self, recovered: Recovered, loss: Loss) -> Unfinished {
        let Recovered {
            inodes,
            all_staged,
            handles,
            backings,
            holds,
            temp_roots,
            events,
            handover,
            spent,
            ..
        } = recovered;
        let uses = uses_of_staged(&inodes, &handles, &handover);
        let all_staged = StagedBySerial::from_iter(all_staged.into_iter().map(|(row, record)| {
            let handles = uses.get(&record.serial).copied();
            (record.serial, self.resume_staged(row, record, handles, loss))
        }));
        for (row, record) in inodes {
            if let Some(node) = node_of(&record.node, &all_staged) {
                self.inodes.resume(row, &record, node);
            }
        }
        let recorded_backings =
            (loss != Loss::Nothing).then(|| backings.iter().map(|&(_, id)| id).collect());
        let mut stray_backings =
            backings.into_iter().map(|(row, id)| (id, self.resume_backing(id, row))).collect();
        for (row, record) in handles {
            if let Some(handle) = self.resume_handle(&record, &mut stray_backings) {
                self.handles.resume(row, record, handle);
            }
        }

        for (row, handle, id) in holds {
            self.resume_command_hold(handle, row, || self.cache.resume_hold(id));
        }
        for (row, handle, number) in temp_roots {
            self.resume_temp_root(handle, row, number);
        }
        for (row, handle, cursor) in events {
            self.resume_events(handle, row, &cursor);
        }
        let Handover { requests, answers, unsent, imports } = handover;
        self.last_answers.resume(answers, |serial| all_staged.get(&serial).cloned());
        self.resume_commands(unsent, imports);
        Unfinished { requests, spent, stray_backings, recorded_backings }
    }

    /// `handles` is `None` unless the staged inode is open, or about to be.
    fn resume_staged(
        &self,
        row: Row,
        mut record: StagedRecord,
        handles: Option<usize>,
        loss: Loss,
    ) -> Arc<StagedInode> {
        record.scratch_name.take_if(|_| record.content == ContentRecord::Discarded);
        record.is_abandoned |= handles.is_none() && record.scratch_name.is_none();
        let handles = handles.unwrap_or(0);
        let content = match &record.content {
            &ContentRecord::Sealed(blob, reader) => {
                let reader = reader.filter(|_| !record.is_abandoned);
                Content::Sealed(blob, reader.map(|reader| self.cache.resume_reader(reader)))
            }
            _ if record.is_abandoned => Content::Discarded,
            ContentRecord::Discarded => Content::Discarded,
            &ContentRecord::Stored(reader) => Content::Stored(self.cache.resume_reader(reader)),
            ContentRecord::Writing(writer) => {
                match self.cache.resume_writer(record.caller, writer) {
                    Resumed::Published(it) => Content::Sealed(it.blob, Some(self.cache.reader(it))),
                    Resumed::Writer(mut writer) => {
                        if loss == Loss::Anything && handles > 0 {
                            writer.doubt();
                        }
                        Content::Writing(writer)
                    }
                }
            }
        };
        let (uid, scratch_name) = (record.caller.uid, record.scratch_name.clone());
        let staged = StagedInode::resume(row, record, content, handles);
        *staged.descriptor.lock() = (handles > 0).then(|| self.quotas.descriptor()).flatten();
        if let Some((dir, name)) = scratch_name {
            self.scratch_names.put(
                dir,
                &name,
                (staged.clone(), self.quotas.resume_scratch_file(uid)),
            );
        }
        staged
    }

    fn resume_handle(
        &self,
        record: &HandleRecord,
        backings: &mut HashMap<u32, Backing>,
    ) -> Option<Handle> {
        let tree = |root| OpenTree::new(self.cache.resume_hold(Id::Tree(root)), record.thread);
        Some(match (&*self.inodes.get_to_open(record.ino).ok()?, record.kind) {
            (Node::Object(node), HandleKind::Object { reader, backing }) => {
                let backing = backing.and_then(|id| backings.remove(&id));
                let object = self.resume_object(node, reader, backing);
                let root =
                    if let View::Member { root, .. } = node.view { Some(root) } else { None };
                Handle::object(object, root.map(tree), record.thread)
            }
            (Node::StagedInode(staged), HandleKind::StagedInode { syncs_itself }) => {
                let _share = self.quotas.resume_open_staged_file(record.uid);
                Handle::StagedInode { staged: staged.clone(), syncs_itself, _share }
            }
            (Node::TreeDir(dir), HandleKind::Directory) => {
                Handle::Directory(OpenDirectory::new(Some(tree(dir.root)), record.thread))
            }
            (Node::MountDir(_), HandleKind::Directory) => {
                Handle::Directory(OpenDirectory::new(None, record.thread))
            }
            _ => return None,
        })
    }

    /// Leaves `requests`, which have no answer yet, and the middle of commands to the next worker. This one must exit.
    pub fn hand_over(&self, requests: Vec<Vec<u8>>) {
        let (answers, (unsent, imports)) = (self.last_answers.records(), self.commands());
        let handover = Record::Handover(Handover { requests, answers, unsent, imports });
        std::mem::forget(self.ledger.add(&handover));
    }
}

/// By serial, how many handles each staged inode has that is open or waits to be.
fn uses_of_staged(
    inodes: &[(Row, InodeRecord)],
    handles: &[(Row, HandleRecord)],
    handover: &Handover,
) -> HashMap<u64, usize> {
    let serials = inodes.iter().filter_map(|(_, inode)| match inode.node {
        NodeRecord::StagedInode { serial } => Some((inode.ino, serial)),
        _ => None,
    });
    let serials = HashMap::<_, _>::from_iter(serials);
    let offered = handover.answers.iter().filter_map(|answer| match answer.told {
        ToldRecord::Writing { staged, .. } => Some((staged, 0)),
        _ => None,
    });
    let mut uses = HashMap::from_iter(offered);
    for &serial in handles.iter().filter_map(|(_, handle)| serials.get(&handle.ino)) {
        *uses.entry(serial).or_default() += 1;
    }
    uses
}

fn node_of(record: &NodeRecord, all_staged: &StagedBySerial) -> Option<Node> {
    Some(match *record {
        NodeRecord::MountDir(dir) => Node::MountDir(dir),
        NodeRecord::Object(blob, view) => Node::object(blob, view),
        NodeRecord::StagedInode { serial } => Node::StagedInode(all_staged.get(&serial)?.clone()),
        NodeRecord::Symlink { ref target, uid, modified } => {
            Node::symlink(target.clone(), uid, modified.into())
        }
        NodeRecord::TreeDir(dir) => Node::TreeDir(dir),
    })
}
