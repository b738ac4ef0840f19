//! Making a tree's packs, and sending those that the remote lacks.

use std::collections::HashSet;
use std::io::{self, Read};
use std::sync::{Arc, OnceLock};

use derive_new::new;

use super::checks::{Checks, Rigour};
use super::lost;
use crate::digest::{Blob, Digest};
use crate::error::{Context, Result};
use crate::namespace::action_result::{self, MAX_REF};
use crate::parallel;
use crate::remote::{Key, Remote, Source};
use crate::store::{Objects, RemoteState};
use crate::tree::pack::{self, Contents, Pack};
use crate::tree::{self, Kind};
use crate::turnstile::Turnstile;
use crate::wait::Wait;

/// Each is in memory while it is sent.
const MOST_AT_ONCE: usize = 8;

#[derive(new)]
pub(super) struct Packer {
    objects: Arc<Objects>,
    remote_state: Arc<RemoteState>,
    checks: Arc<Checks>,
    #[new(value = "Turnstile::new(MOST_AT_ONCE)")]
    turns: Arc<Turnstile>,
}

impl Packer {
    /// Sends the packs of the tree at `root`, and then their index, which it returns. A tree that is
    /// small, or not all here, has none.
    pub fn send_packs(&self, wait: Wait, remote: &Remote, root: Digest) -> Result<Option<Blob>> {
        let plans = self.plan(wait, root)?;
        let packs: Vec<OnceLock<Blob>> = plans.iter().map(|_| OnceLock::new()).collect();
        parallel::for_each(MOST_AT_ONCE, plans.iter().zip(&packs), |((_, members), pack)| {
            let _pass = self.turns.enter(false);
            let bytes = self.compress(wait, members)?;
            // A lone file that does not shrink is as well off under its own key.
            if members.len() > 1 || (bytes.len() as u64) < pack::unpacked_size(members) / 10 * 9 {
                let sent = self.send(wait, remote, &bytes)?;
                pack.get_or_init(|| sent);
            }
            Ok(())
        })?;
        let packs = plans.into_iter().zip(packs).filter_map(|((contents, members), blob)| {
            Some(Pack { blob: blob.into_inner()?, contents, members })
        });
        let packs = Vec::from_iter(packs);
        (!packs.is_empty())
            .then(|| self.send(wait, remote, &pack::encode_index(&packs)))
            .transpose()
    }

    /// Tells readers of the tree at `root` where its index is.
    pub fn announce(&self, wait: Wait, remote: &Remote, root: Digest, index: Blob) -> Result<()> {
        let key = Key::Hint(pack::key_of(root));
        if announced_index(wait, remote, root).ok().flatten() == Some(index) {
            return Ok(());
        }
        remote.put(wait, key, Source::Bytes(&action_result::encode_packs(index)))
    }

    /// In the order of a walk, so that neighbours in the tree are neighbours in a pack.
    fn plan(&self, wait: Wait, root: Digest) -> Result<Vec<(Contents, Vec<Blob>)>> {
        let (mut messages, mut files, mut seen) = (Vec::new(), Vec::new(), HashSet::new());
        let members = tree::walk(root, |digest| {
            let loaded = tree::load(wait, &self.objects, digest)?;
            if let Some((directory, size)) = &loaded {
                messages.push(Blob { digest, size: *size });
                files.extend(directory.entries().filter_map(|entry| match entry.kind {
                    Kind::File { blob, .. } if seen.insert(blob.digest) => Some(blob),
                    _ => None,
                }));
            }
            Ok(loaded)
        })?;
        let count = messages.len() + files.len();
        if !members.unread.is_empty()
            || !(pack::FEWEST_MEMBERS..pack::MOST_MEMBERS).contains(&count)
        {
            return Ok(Vec::new());
        }
        let plan =
            |contents, members| pack::divide(members).into_iter().map(move |it| (contents, it));
        Ok(plan(Contents::Directories, messages).chain(plan(Contents::Files, files)).collect())
    }

    fn compress(&self, wait: Wait, members: &[Blob]) -> Result<Vec<u8>> {
        let mut pack = pack::compressor().cannot(|| "start a pack")?;
        for &member in members {
            let copy = self.checks.sound_file(*wait, member.digest, Rigour::Always)?;
            let copy = copy.filter(|copy| copy.blob() == member).ok_or_else(|| lost(member))?;
            io::copy(&mut copy.file.take(member.size), &mut pack)
                .cannot(|| format!("pack {}", member.digest))?;
        }
        pack.finish().cannot(|| "finish a pack")
    }

    fn send(&self, wait: Wait, remote: &Remote, bytes: &[u8]) -> Result<Blob> {
        let blob @ Blob { digest, size } = Blob::of(bytes);
        if self.remote_state.is_copy_bad(digest)
            || remote.size(wait, Key::Object(digest))? != Some(size)
        {
            remote.put(wait, Key::Object(digest), Source::Bytes(bytes))?;
            self.remote_state.note_copy_mended(digest);
        }
        Ok(blob)
    }
}

/// Where the remote says that the index of the tree at `root` is.
pub(super) fn announced_index(wait: Wait, remote: &Remote, root: Digest) -> Result<Option<Blob>> {
    let entry = remote.get(wait, Key::Hint(pack::key_of(root)), |body| body.read_all(MAX_REF))?;
    Ok(entry.and_then(|entry| action_result::decode_packs(&entry)))
}
