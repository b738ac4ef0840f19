//! Creating, opening and changing drafts.

use std::ffi::OsStr;
use std::sync::Arc;

use derive_new::new;
use rustix::fs::FallocateFlags;
use rustix::io::Errno;

use super::draft::{Content, Draft};
use super::handles::{Caching, Handle, Opened};
use super::last_answers::Told;
use super::layout::{Meaning, MountDir};
use super::ledger::Ledger;
use super::node::{ObjectNode, View};
use super::quota::Share;
use super::{Answer, Fail, Found, LastAnswers, Op, Quotas, ScratchNames};
use crate::cache::{Catalog, Reader, Readers, Time, Writer, Writers};
use crate::clock;
use crate::digest::{CHUNK, Digest};
use crate::error::Result;

#[derive(new)]
pub(super) struct Drafts {
    readers: Arc<Readers>,
    writers: Arc<Writers>,
    catalog: Arc<Catalog>,
    ledger: Arc<Ledger>,
    last_answers: Arc<LastAnswers>,
    scratch_names: Arc<ScratchNames>,
    quotas: Arc<Quotas>,
}

impl Drafts {
    fn begin(&self, op: &Op, mode: u32, dir: MountDir, digest: Digest) -> Arc<Draft> {
        let content = Content::Writing(self.writers.begin(Some(op.caller)));
        Draft::new(&self.ledger, op.caller, mode, Some((dir, digest)), content)
    }

    pub fn create(
        &self,
        op: &Op,
        (dir, name): (MountDir, &OsStr),
        mode: u32,
        flags: i32,
    ) -> Answer<(Found, Opened)> {
        let share = self.quotas.open_staged_file(op.caller.uid)?;
        let draft = match dir.meaning(name) {
            Meaning::Object(digest) => {
                let told = self.last_answers.get(op.thread, digest);
                let is_copier = matches!(told, Some(Told::Missed { by_copier: true, .. }));
                let is_taken = flags & libc::O_EXCL != 0
                    && !is_copier
                    && self.catalog.find(op.budget.locally(), digest)?.is_some();
                self.last_answers.clear(op.thread);
                if is_taken {
                    return Err(Errno::EXIST.into());
                }
                self.begin(op, mode, dir, digest)
            }
            Meaning::Scratch => {
                let share = self.quotas.scratch_file(op.caller.uid)?;
                let mut writer = self.writers.begin(Some(op.caller));
                writer.reserve(op.budget, 0)?;
                writer.park();
                let draft =
                    Draft::new(&self.ledger, op.caller, mode, None, Content::Writing(writer));
                self.scratch_names.put(dir, name, (draft.clone(), share));
                draft
            }
            // No digest says when a result is complete, so it can only arrive by rename.
            Meaning::Content(_) => return Err(Errno::PERM.into()),
            Meaning::Link(_) | Meaning::Nothing => return Err(Errno::INVAL.into()),
        };
        let opened = self.opened(op, &draft, flags, share)?;
        Ok((Found::draft(draft), opened))
    }

    /// A writer must not share an inode with readers: truncation, readahead and mappings would all
    /// reach them. `ESTALE` makes the kernel look the name up again, and that finds a draft.
    pub fn divert_writer(&self, op: &Op, node: &ObjectNode, reads: bool) -> Fail {
        let digest = node.blob.digest;
        let errno = match (node.view, self.last_answers.get(op.thread, digest)) {
            (View::Named(MountDir::Exec) | View::Member { .. }, _) => Errno::ROFS,
            (View::Content(..), _) => Errno::PERM,
            // Without its id, the thread cannot be told from others when it comes back.
            _ if op.thread == 0 => Errno::PERM,
            // It came back without a lookup, so by way of /proc.
            (_, Some(Told::Writing { may_stay_away: false, .. })) => {
                self.last_answers.clear(op.thread);
                Errno::PERM
            }
            (View::Named(dir), _) => {
                self.last_answers.offer(
                    op.thread,
                    digest,
                    self.begin(op, 0o644, dir, digest),
                    reads,
                );
                Errno::STALE
            }
        };
        errno.into()
    }

    /// The draft that a diverted writer is on its way back to, if this thread is one. If it also reads,
    /// the draft starts with the object's bytes.
    pub fn lookup(&self, op: &Op, dir: MountDir, digest: Digest) -> Answer<Option<Found>> {
        let Some(Told::Writing { draft: offered, reads, .. }) =
            self.last_answers.get(op.thread, digest)
        else {
            return Ok(None);
        };
        let draft = offered.0.clone();
        if draft.caller.uid != op.caller.uid || draft.name != Some((dir, digest)) {
            return Ok(None);
        }
        if reads {
            let Some(reader) = self.readers.open_later(op.budget.briefly(), digest)? else {
                let told = Told::Writing { draft: offered, reads, may_stay_away: true };
                self.last_answers.put(op.thread, Some(digest), told);
                return Err(Errno::NOENT.into());
            };
            draft.with_content(op.budget, |content| {
                if let size @ 1.. = reader.blob.size {
                    draft.replace(content, Content::Stored(reader));
                    draft.touch(|state| {
                        (state.size, state.modified) = (size, Time::drawn_from(digest).into())
                    });
                }
                Answer::Ok(())
            })?;
        }
        Ok(Some(Found::draft(draft)))
    }

    pub fn open(&self, op: &Op, draft: &Arc<Draft>, flags: i32) -> Answer<Opened> {
        if op.caller.uid != draft.caller.uid {
            return Err(Errno::ACCESS.into());
        }
        let (state, is_write) = (draft.state(), flags & libc::O_ACCMODE != libc::O_RDONLY);
        let is_first = draft.expected().is_some() && state.handles == 0;
        // It was meant for an open for writing that never came. A reader must get the object.
        if is_first && !is_write {
            draft.unname();
        }
        if state.is_sealed && is_write && !state.is_abandoned {
            return Err(Errno::PERM.into());
        }
        let share = self.quotas.open_staged_file(op.caller.uid);
        let opened = share.and_then(|share| self.opened(op, draft, flags, share));
        if is_first && !draft.state().is_abandoned {
            self.last_answers.clear(op.thread);
        }
        opened
    }

    fn opened(&self, op: &Op, draft: &Arc<Draft>, flags: i32, _share: Share) -> Answer<Opened> {
        if draft.touch(|state| state.handles += usize::from(!state.is_abandoned)).is_abandoned {
            return Err(self.last_answers.stale(op, Errno::NOENT));
        }
        let mut descriptor = draft.descriptor.lock();
        *descriptor = descriptor.take().or_else(|| self.quotas.descriptor());
        // A handle that can only write cannot be mapped, so the page cache would only cost it a copy.
        let caching =
            if flags & libc::O_ACCMODE == libc::O_WRONLY { Caching::Bypass } else { Caching::Drop };
        let (draft, syncs_itself) = (draft.clone(), flags & libc::O_DSYNC != 0);
        Ok(Opened::new(op, Handle::Draft { draft, syncs_itself, _share }, caching))
    }

    pub fn change(
        &self,
        op: &Op,
        draft: &Draft,
        change: impl FnOnce(&mut Writer) -> Result<()>,
    ) -> Answer<()> {
        draft.with_content(op.budget, |content| {
            if let Content::Stored(reader) = content {
                let copy = self.copy_of(op, draft, reader)?;
                draft.replace(content, Content::Writing(copy));
            }
            let Content::Writing(writer) = content else { return Err(Errno::PERM.into()) };
            change(writer)?;
            draft.touch(|state| {
                (state.size, state.modified) = (writer.size(), clock::now());
                (state.closed_by, state.hashed) = (None, None);
            });
            Ok(())
        })
    }

    fn copy_of(&self, op: &Op, draft: &Draft, reader: &Reader) -> Result<Writer> {
        let (wait, mut writer) = (op.budget.disk()?, self.writers.begin(Some(draft.caller)));
        for offset in (0..reader.blob.size).step_by(CHUNK) {
            let bytes = reader.read(op.budget, offset, CHUNK)?;
            if offset == 0 {
                writer.expect(wait, Some(reader.blob.size))?;
            }
            writer.append(wait, &bytes)?;
        }
        Ok(writer)
    }

    pub fn truncate(&self, op: &Op, draft: &Draft, size: u64) -> Answer<()> {
        // `O_TRUNC` arrives as this, after the open. It copies nothing, and forgets a failed write.
        if size == 0 {
            draft.with_content(op.budget, |content| match content {
                Content::Stored(_) => {
                    draft
                        .replace(content, Content::Writing(self.writers.begin(Some(draft.caller))));
                    draft.touch(|state| state.size = 0);
                    Ok(())
                }
                Content::Writing(writer) => writer.set_size(op.budget, 0),
                _ => Ok(()),
            })?;
        }
        if size == draft.state().size {
            return Ok(());
        }
        self.change(op, draft, |writer| writer.set_size(op.budget, size))
    }

    pub fn fallocate(
        &self,
        op: &Op,
        draft: &Draft,
        offset: u64,
        len: u64,
        mode: i32,
    ) -> Answer<()> {
        let (mode, end) =
            (FallocateFlags::from_bits_retain(mode as u32), offset.saturating_add(len));
        let keeps_size = mode.contains(FallocateFlags::KEEP_SIZE);
        let zeroes = mode.intersects(FallocateFlags::PUNCH_HOLE | FallocateFlags::ZERO_RANGE);
        self.change(op, draft, |writer| {
            match (keeps_size, zeroes) {
                (false, _) => writer.set_size(op.budget, end.max(writer.size()))?,
                (true, false) => writer.reserve(op.budget, end)?,
                (true, true) => {}
            }
            if zeroes { writer.punch_hole(op.budget, offset, len) } else { Ok(()) }
        })
    }
}
