//! Creating, opening and changing staged inodes.

use std::ffi::OsStr;
use std::sync::Arc;

use rustix::fs::FallocateFlags;
use rustix::io::Errno;

use super::handles::{Caching, Handle, Opened};
use super::last_answers::Told;
use super::layout::{Meaning, MountDir};
use super::node::{ObjectNode, View};
use super::quota::Share;
use super::staged::{Content, StagedInode};
use super::{Answer, Fail, Found, Fs, Op};
use crate::cache::{Reader, Writer};
use crate::clock;
use crate::digest::{CHUNK, Digest};
use crate::error::Result;
use crate::policy::Policy;
use crate::tree::Time;
use crate::wait;

impl Fs {
    fn begin_staged(&self, op: &Op, mode: u32, dir: MountDir, digest: Digest) -> Arc<StagedInode> {
        let content = Content::Writing(self.cache.writer(Some(self.caller(op))));
        StagedInode::new(&self.ledger, self.caller(op), mode, Some((dir, digest)), content)
    }

    pub(super) fn create_staged(
        &self,
        op: &Op,
        (dir, name): (MountDir, &OsStr),
        mode: u32,
        flags: i32,
    ) -> Answer<(Found, Opened)> {
        let share = self.quotas.open_staged_file(op.uid)?;
        let staged = match dir.meaning(name) {
            Meaning::Object(digest) => {
                let told = self.last_answers.get(op.thread, digest);
                let is_copier = matches!(told, Some(Told::Missed { by_copier: true, .. }));
                let is_taken = flags & libc::O_EXCL != 0
                    && !is_copier
                    && self.cache.find(Policy::LOCAL, digest)?.is_some();
                self.last_answers.clear(op.thread);
                if is_taken {
                    return Err(Errno::EXIST.into());
                }
                self.begin_staged(op, mode, dir, digest)
            }
            Meaning::Scratch => {
                let share = self.quotas.scratch_file(op.uid)?;
                let mut writer = self.cache.writer(Some(self.caller(op)));
                writer.reserve(0)?;
                writer.park();
                let staged = StagedInode::new(
                    &self.ledger,
                    self.caller(op),
                    mode,
                    None,
                    Content::Writing(writer),
                );
                self.scratch_names.put(dir, name, (staged.clone(), share));
                staged
            }
            // No digest says when a result is complete, so it can only arrive by rename.
            Meaning::Content(_) => return Err(Errno::PERM.into()),
            Meaning::Link(_) | Meaning::Nothing => return Err(Errno::INVAL.into()),
        };
        let opened = self.opened_staged(op, &staged, flags, share)?;
        Ok((Found::staged(staged), opened))
    }

    /// A writer must not share an inode with readers: truncation, readahead and mappings would all
    /// reach them. `ESTALE` makes the kernel look the name up again, and that finds a staged inode.
    pub(super) fn divert_writer(&self, op: &Op, node: &ObjectNode, reads: bool) -> Fail {
        let digest = node.blob.digest;
        let errno = match (node.view, self.last_answers.get(op.thread, digest)) {
            (View::Named(MountDir::Exec) | View::Member { .. }, _) => Errno::ROFS,
            (View::Action(_), _) => Errno::PERM,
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
                    self.begin_staged(op, 0o644, dir, digest),
                    reads,
                );
                Errno::STALE
            }
        };
        errno.into()
    }

    /// The staged inode that a diverted writer is on its way back to, if this thread is one. If it also reads,
    /// the staged inode starts with the object's bytes.
    pub(super) fn lookup_staged(
        &self,
        op: &Op,
        dir: MountDir,
        digest: Digest,
    ) -> Answer<Option<Found>> {
        let Some(Told::Writing { staged: offered, reads, .. }) =
            self.last_answers.get(op.thread, digest)
        else {
            return Ok(None);
        };
        let staged = offered.0.clone();
        if staged.caller.uid != self.caller(op).uid || staged.name != Some((dir, digest)) {
            return Ok(None);
        }
        if reads {
            let Some(reader) = self.cache.open_lazily(op.policy.briefly(), digest)? else {
                let told = Told::Writing { staged: offered, reads, may_stay_away: true };
                self.last_answers.put(op.thread, Some(digest), told);
                return Err(Errno::NOENT.into());
            };
            staged.with_content(|content| {
                if let size @ 1.. = reader.blob.size {
                    staged.replace(content, Content::Stored(reader));
                    staged.touch(|state| {
                        (state.size, state.modified) = (size, Time::drawn_from(digest).into())
                    });
                }
                Answer::Ok(())
            })?;
        }
        Ok(Some(Found::staged(staged)))
    }

    pub(super) fn open_staged(
        &self,
        op: &Op,
        staged: &Arc<StagedInode>,
        flags: i32,
    ) -> Answer<Opened> {
        if self.caller(op).uid != staged.caller.uid {
            return Err(Errno::ACCESS.into());
        }
        let (state, is_write) = (staged.state(), flags & libc::O_ACCMODE != libc::O_RDONLY);
        let is_first = staged.expected().is_some() && state.handles == 0;
        // It was meant for an open for writing that never came. A reader must get the object.
        if is_first && !is_write {
            staged.unname();
        }
        if state.is_sealed && is_write && !state.is_abandoned {
            return Err(Errno::PERM.into());
        }
        let share = self.quotas.open_staged_file(op.uid);
        let opened = share.and_then(|share| self.opened_staged(op, staged, flags, share));
        if is_first && !staged.state().is_abandoned {
            self.last_answers.clear(op.thread);
        }
        opened
    }

    fn opened_staged(
        &self,
        op: &Op,
        staged: &Arc<StagedInode>,
        flags: i32,
        _share: Share,
    ) -> Answer<Opened> {
        if staged.touch(|state| state.handles += usize::from(!state.is_abandoned)).is_abandoned {
            return Err(self.last_answers.stale(op, Errno::NOENT));
        }
        let mut descriptor = staged.descriptor.lock();
        *descriptor = descriptor.take().or_else(|| self.quotas.descriptor());
        // A handle that can only write cannot be mapped, so the page cache would only cost it a copy.
        let caching =
            if flags & libc::O_ACCMODE == libc::O_WRONLY { Caching::Bypass } else { Caching::Drop };
        let (staged, syncs_itself) = (staged.clone(), flags & libc::O_DSYNC != 0);
        Ok(Opened::new(op, Handle::StagedInode { staged, syncs_itself, _share }, caching))
    }

    pub(super) fn change_staged(
        &self,
        staged: &StagedInode,
        change: impl FnOnce(&mut Writer) -> Result<()>,
    ) -> Answer<()> {
        staged.with_content(|content| {
            if let Content::Stored(reader) = content {
                let copy = self.copy_of(staged, reader)?;
                staged.replace(content, Content::Writing(copy));
            }
            let Content::Writing(writer) = content else { return Err(Errno::PERM.into()) };
            change(writer)?;
            staged.touch(|state| {
                (state.size, state.modified) = (writer.size(), clock::now());
                (state.closed_by, state.hashed) = (None, None);
            });
            Ok(())
        })
    }

    fn copy_of(&self, staged: &StagedInode, reader: &Reader) -> Result<Writer> {
        let (_blocking, mut writer) = (wait::disk()?, self.cache.writer(Some(staged.caller)));
        for offset in (0..reader.blob.size).step_by(CHUNK) {
            let bytes = reader.read(offset, CHUNK)?;
            if offset == 0 {
                writer.expect(Some(reader.blob.size))?;
            }
            writer.append(&bytes)?;
        }
        Ok(writer)
    }

    pub(super) fn truncate(&self, staged: &StagedInode, size: u64) -> Answer<()> {
        // `O_TRUNC` arrives as this, after the open. It copies nothing, and forgets a failed write.
        if size == 0 {
            staged.with_content(|content| match content {
                Content::Stored(_) => {
                    staged
                        .replace(content, Content::Writing(self.cache.writer(Some(staged.caller))));
                    staged.touch(|state| state.size = 0);
                    Ok(())
                }
                Content::Writing(writer) => writer.set_size(0),
                _ => Ok(()),
            })?;
        }
        if size == staged.state().size {
            return Ok(());
        }
        self.change_staged(staged, |writer| writer.set_size(size))
    }

    pub(super) fn allocate(
        &self,
        staged: &StagedInode,
        offset: u64,
        len: u64,
        mode: i32,
    ) -> Answer<()> {
        let (mode, end) =
            (FallocateFlags::from_bits_retain(mode as u32), offset.saturating_add(len));
        let keeps_size = mode.contains(FallocateFlags::KEEP_SIZE);
        let zeroes = mode.intersects(FallocateFlags::PUNCH_HOLE | FallocateFlags::ZERO_RANGE);
        self.change_staged(staged, |writer| {
            match (keeps_size, zeroes) {
                (false, _) => writer.set_size(end.max(writer.size()))?,
                (true, false) => writer.reserve(end)?,
                (true, true) => {}
            }
            if zeroes { writer.punch_hole(offset, len) } else { Ok(()) }
        })
    }
}
