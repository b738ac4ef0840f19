//! Making objects of a save's members, for one who wants it as a tree.

use std::sync::Arc;

use derive_new::new;

use super::{Manifests, Save, tree_hint};
use crate::cache::import::{Import, Imports};
use crate::cache::turns::Turns;
use crate::cache::writer::Writers;
use crate::digest::{Blob, Digest};
use crate::error::{ErrorKind, Result};
use crate::namespace::Namespace;
use crate::parallel;
use crate::store::{Limits, Names, Origin};
use crate::transfer::Sink;
use crate::tree::Outline;
use crate::tree::save::{Unpacked, unpacked_size};
use crate::turnstile::Turnstile;
use crate::wait::Wait;

/// Each has all of its messages in memory.
const MOST_AT_ONCE: usize = 2;
const MOST_THREADS: usize = 8;

#[derive(new)]
pub(in crate::cache) struct Expander {
    names: Arc<Names>,
    limits: Arc<Limits>,
    writers: Arc<Writers>,
    imports: Arc<Imports>,
    manifests: Arc<Manifests>,
    #[new(default)]
    in_progress: Turns,
    #[new(value = "Turnstile::new(MOST_AT_ONCE)")]
    turns: Arc<Turnstile>,
}

impl Expander {
    /// A save that is said to have the tree at `root`: by one who `is_trusted`, or else by any other user.
    pub fn known_here(&self, wait: Wait, root: Digest, is_trusted: bool) -> Result<Option<Save>> {
        let record = self.names.read(&Namespace::SAVED_TREES.key_of(root))?;
        let Some(record) = record.filter(|it| it.owner.is_none() == is_trusted) else {
            return Ok(None);
        };
        let save = self.manifests.get(wait.locally().disk()?, record.target.digest())?;
        Ok(save.filter(|save| save.manifest.tree.root.digest == root))
    }

    pub fn known_there(&self, wait: Wait, root: Digest) -> Result<Option<Save>> {
        self.manifests.ask(wait, tree_hint(root), |manifest| manifest.tree.root.digest == root)
    }

    pub fn is_whole(&self, wait: Wait, save: &Save) -> Result<bool> {
        self.manifests.is_whole(wait, save)
    }

    /// Stores every member, unless `is_done` once this thread has its turn. The caller holds the tree.
    /// False if the save is damaged, or has lost a part.
    pub fn expand(
        &self,
        wait: Wait,
        save: &Save,
        is_done: impl Fn() -> Result<bool>,
    ) -> Result<bool> {
        let root = save.manifest.tree.root.digest;
        let _turn = self.in_progress.turn(root);
        if is_done()? {
            return Ok(true);
        }
        match self.import(wait, save) {
            Err(error) if error.kind() == ErrorKind::Mismatch => {
                log::warn!("the save of trees/{root} is of no use: {error}");
                Ok(false)
            }
            imported => {
                imported.map(|()| true).map_err(|it| it.about(format_args!("trees/{root}")))
            }
        }
    }

    fn import(&self, wait: Wait, save @ Save { manifest, .. }: &Save) -> Result<()> {
        self.limits.check_fits(unpacked_size(&manifest.files))?;
        // In this order, so that no save which is here waits for another's download.
        let _holds = self.manifests.hold_parts(wait, save)?;
        let _pass = self.turns.enter(false);
        let read = |part| self.manifests.read_part(wait, part);
        let outline = manifest.tree.outline(&read)?;
        let import = self.imports.begin(wait, None, true)?;
        parallel::for_each(
            parallel::cores().min(MOST_THREADS),
            manifest.stretches(outline.files().map(|file| (file.blob, ())))?,
            |stretch| {
                let mut unpacked = Unpacked::new(stretch.packs, &read);
                stretch
                    .files
                    .iter()
                    .try_for_each(|&(blob, ())| self.add(wait, &import, blob, &mut unpacked))
            },
        )?;
        // The root comes last.
        for folder in outline.span(Outline::ROOT).rev() {
            let mut message = outline.directory(folder).message();
            let blob = Blob::of(message);
            if !import.reuse(blob.digest, Origin::Name)? {
                import.add(&mut message, Some(blob.size), Origin::Name, Some(blob.digest))?;
            }
        }
        import.commit()
    }

    fn add(
        &self,
        wait: Wait,
        import: &Import,
        member: Blob,
        unpacked: &mut Unpacked<'_>,
    ) -> Result<()> {
        if import.reuse(member.digest, Origin::Name)? {
            return unpacked.take(member.size, |_| Ok(()));
        }
        let mut writer = self.writers.begin(None);
        writer.expect(wait, Some(member.size))?;
        unpacked.take(member.size, |bytes| writer.append(wait, bytes))?;
        import.adopt(writer, Origin::Name, Some(member.digest)).map(drop)
    }
}
