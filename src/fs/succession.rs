//! Going on from the ledger where the worker before has stopped, and leaving it so for the next.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;

use derive_new::new;

use super::draft::{Content, Draft};
use super::handles::{Handle, OpenDirectory, OpenTree};
use super::kernel::{Backing, Backings};
use super::ledger::{Ledger, Row, Rows};
use super::node::{Node, View};
use super::records::{
    ContentRecord, DraftRecord, HandleKind, HandleRecord, Handover, InodeRecord, NodeRecord,
    Record, ToldRecord,
};
use super::{Control, Handles, Inodes, LastAnswers, ObjectFiles, Quotas, ScratchNames};
use crate::cache::{EventCursor, InheritedHolds, Properties, Readers, Resumed, Writers};
use crate::digest::Digest;
use crate::id::Id;
use crate::wait::Wait;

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
pub(super) struct Estate {
    pub mounted_tree: Option<(Row, Digest, Properties)>,
    inodes: Vec<(Row, InodeRecord)>,
    drafts: Vec<(Row, DraftRecord)>,
    handles: Vec<(Row, HandleRecord)>,
    backings: Vec<(Row, u32)>,
    holds: Vec<(Row, u64, Id)>,
    claims: Vec<(Row, u64, u64)>,
    events: Vec<(Row, u64, EventCursor)>,
    pub suspects_below: Option<u64>,
    handover: Handover,
    /// The records that have served once this worker does.
    spent: Vec<Row>,
}

impl Estate {
    pub fn sort(records: Rows, loss: Loss) -> Self {
        let mut estate = Self::default();
        for (row, record) in records {
            match record {
                Record::MountedTree(root, top) => estate.mounted_tree = Some((row, root, top)),
                Record::Inode(inode) => estate.inodes.push((row, inode)),
                Record::Draft(draft) => estate.drafts.push((row, draft)),
                Record::Handle(handle) => estate.handles.push((row, handle)),
                Record::Backing(id) => estate.backings.push((row, id)),
                Record::Hold { handle, id } => estate.holds.push((row, handle, id)),
                Record::Claim { handle, number } => estate.claims.push((row, handle, number)),
                Record::Events { handle, cursor } => estate.events.push((row, handle, cursor)),
                Record::Suspects { below } => {
                    estate.suspects_below = estate.suspects_below.max(Some(below));
                    estate.spent.push(row);
                }
                // After a crash it is out of date, and its requests have been answered.
                Record::Handover(_) if loss != Loss::Nothing => {}
                Record::Handover(handover) => {
                    estate.handover = handover;
                    estate.spent.push(row);
                }
            }
        }
        estate
    }
}

/// What is left to do when the worker starts to serve. Until then, another can still take its place.
pub(crate) struct Unfinished {
    requests: Vec<Vec<u8>>,
    spent: Vec<Row>,
    last_answers: Arc<LastAnswers>,
    backings: Arc<Backings>,
    stray_backings: HashMap<u32, Backing>,
    /// Only after a crash.
    recorded_backings: Option<HashSet<u32>>,
}

impl Unfinished {
    /// Gives the requests that the worker before has left unanswered.
    pub fn accept(self) -> Vec<Vec<u8>> {
        drop((self.spent, self.stray_backings));
        if let Some(recorded) = self.recorded_backings {
            self.last_answers.note_crash();
            self.backings.close_unrecorded(|id| recorded.contains(&id));
        }
        self.requests
    }
}

type DraftsBySerial = HashMap<u64, Arc<Draft>>;

#[derive(new)]
pub(super) struct Succession {
    readers: Arc<Readers>,
    writers: Arc<Writers>,
    inherited_holds: Arc<InheritedHolds>,
    ledger: Arc<Ledger>,
    backings: Arc<Backings>,
    quotas: Arc<Quotas>,
    inodes: Arc<Inodes>,
    handles: Arc<Handles>,
    last_answers: Arc<LastAnswers>,
    scratch_names: Arc<ScratchNames>,
    objects: Arc<ObjectFiles>,
    control: Arc<Control>,
}

impl Succession {
    /// Rebuilds all that `estate` records. A record that lacks another which it needs was about to be
    /// erased, and is.
    pub fn resume(&self, wait: Wait, estate: Estate, loss: Loss) -> Unfinished {
        let Estate {
            inodes,
            drafts,
            handles,
            backings,
            holds,
            claims,
            events,
            handover,
            spent,
            ..
        } = estate;
        let uses = uses_of_drafts(&inodes, &handles, &handover);
        let drafts = DraftsBySerial::from_iter(drafts.into_iter().map(|(row, record)| {
            let handles = uses.get(&record.serial).copied();
            (record.serial, self.resume_draft(wait, row, record, handles, loss))
        }));
        for (row, record) in inodes {
            if let Some(node) = node_of(&record.node, &drafts) {
                self.inodes.resume(row, &record, node);
            }
        }
        let recorded_backings =
            (loss != Loss::Nothing).then(|| backings.iter().map(|&(_, id)| id).collect());
        let mut stray_backings =
            backings.into_iter().map(|(row, id)| (id, self.backings.resume(id, row))).collect();
        for (row, record) in handles {
            if let Some(handle) = self.resume_handle(&record, &mut stray_backings) {
                self.handles.resume(row, record, handle);
            }
        }

        for (row, handle, id) in holds {
            self.control.resume_hold(handle, row, || self.inherited_holds.resume(id));
        }
        for (row, handle, number) in claims {
            self.control.resume_claim(handle, row, number);
        }
        for (row, handle, cursor) in events {
            self.control.resume_events(handle, row, &cursor);
        }
        let Handover { requests, answers, unsent, imports } = handover;
        self.last_answers.resume(answers, |serial| drafts.get(&serial).cloned());
        self.control.resume_commands(wait, unsent, imports);
        let (last_answers, backings) = (self.last_answers.clone(), self.backings.clone());
        Unfinished { requests, spent, last_answers, backings, stray_backings, recorded_backings }
    }

    /// `handles` is `None` unless the draft is open, or about to be.
    fn resume_draft(
        &self,
        wait: Wait,
        row: Row,
        mut record: DraftRecord,
        handles: Option<usize>,
        loss: Loss,
    ) -> Arc<Draft> {
        record.scratch_name.take_if(|_| record.content == ContentRecord::Discarded);
        record.is_abandoned |= handles.is_none() && record.scratch_name.is_none();
        let handles = handles.unwrap_or(0);
        let content = match &record.content {
            &ContentRecord::Sealed(blob, reader) => {
                let reader = reader.filter(|_| !record.is_abandoned);
                Content::Sealed(blob, reader.map(|reader| self.readers.resume(reader)))
            }
            _ if record.is_abandoned => Content::Discarded,
            ContentRecord::Discarded => Content::Discarded,
            &ContentRecord::Stored(reader) => Content::Stored(self.readers.resume(reader)),
            ContentRecord::Writing(writer) => {
                match self.writers.resume(wait, record.caller, writer) {
                    Resumed::Published(it) => {
                        Content::Sealed(it.blob, Some(self.readers.reopen(it)))
                    }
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
        let draft = Draft::resume(row, record, content, handles);
        *draft.descriptor.lock() = (handles > 0).then(|| self.quotas.descriptor()).flatten();
        if let Some((dir, name)) = scratch_name {
            self.scratch_names.put(
                dir,
                &name,
                (draft.clone(), self.quotas.resume_scratch_file(uid)),
            );
        }
        draft
    }

    fn resume_handle(
        &self,
        record: &HandleRecord,
        backings: &mut HashMap<u32, Backing>,
    ) -> Option<Handle> {
        let tree = |root| OpenTree::new(self.inherited_holds.resume(Id::Tree(root)), record.thread);
        Some(match (&*self.inodes.get_to_open(record.ino).ok()?, record.kind) {
            (Node::Object(node), HandleKind::Object { reader, backing }) => {
                let backing = backing.and_then(|id| backings.remove(&id));
                let object = self.objects.resume(node, reader, backing);
                let root =
                    if let View::Member { root, .. } = node.view { Some(root) } else { None };
                Handle::object(object, root.map(tree), record.thread)
            }
            (Node::Draft(draft), HandleKind::Draft { syncs_itself }) => {
                let _share = self.quotas.resume_open_staged_file(record.uid);
                Handle::Draft { draft: draft.clone(), syncs_itself, _share }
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

    /// Records the middle of calls and commands. Nothing may change them afterwards.
    pub fn hand_over(&self, requests: Vec<Vec<u8>>) {
        let (answers, (unsent, imports)) = (self.last_answers.records(), self.control.commands());
        let handover = Record::Handover(Handover { requests, answers, unsent, imports });
        std::mem::forget(self.ledger.add(&handover));
    }
}

/// By serial, how many handles each draft has that is open or waits to be.
fn uses_of_drafts(
    inodes: &[(Row, InodeRecord)],
    handles: &[(Row, HandleRecord)],
    handover: &Handover,
) -> HashMap<u64, usize> {
    let serials = inodes.iter().filter_map(|(_, inode)| match inode.node {
        NodeRecord::Draft { serial } => Some((inode.ino, serial)),
        _ => None,
    });
    let serials = HashMap::<_, _>::from_iter(serials);
    let offered = handover.answers.iter().filter_map(|answer| match answer.told {
        ToldRecord::Writing { draft, .. } => Some((draft, 0)),
        _ => None,
    });
    let mut uses = HashMap::from_iter(offered);
    for &serial in handles.iter().filter_map(|(_, handle)| serials.get(&handle.ino)) {
        *uses.entry(serial).or_default() += 1;
    }
    uses
}

fn node_of(record: &NodeRecord, drafts: &DraftsBySerial) -> Option<Node> {
    Some(match *record {
        NodeRecord::MountDir(dir) => Node::MountDir(dir),
        NodeRecord::Object(blob, view) => Node::object(blob, view),
        NodeRecord::Draft { serial } => Node::Draft(drafts.get(&serial)?.clone()),
        NodeRecord::Symlink { ref target, uid, modified } => {
            Node::symlink(target.clone(), uid, modified.into())
        }
        NodeRecord::TreeDir(dir) => Node::TreeDir(dir),
    })
}
