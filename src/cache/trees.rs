//! Whether a tree is present, holding it, and bringing all of it here.

use std::cell::RefCell;
use std::collections::HashMap;
use std::sync::Arc;
use std::time::Instant;

use derive_new::new;

use super::fetch::Fetcher;
use super::saves::{Expander, Save};
use super::surveys::{Survey, Surveys};
use super::unpacking::Unpacker;
use super::upstream::Upstream;
use super::{Hold, missing};
use crate::digest::{Blob, Digest};
use crate::error::{Error, ErrorKind, Line, Result, err};
use crate::id::Id;
use crate::progress::Progress;
use crate::store::{Domain, Limits, LockKey, Locks, Objects, RemoteItem, Upgrade};
use crate::tree::Kind;
use crate::tree::Properties;
use crate::wait::{Asks, Budget, Wait};
use crate::{parallel, tree};

#[derive(new)]
#[new(visibility = "pub(super)")]
pub(crate) struct Trees {
    locks: Arc<Locks>,
    limits: Arc<Limits>,
    objects: Arc<Objects>,
    upgrade: Arc<Upgrade>,
    upstream: Arc<Upstream>,
    fetcher: Arc<Fetcher>,
    surveys: Arc<Surveys>,
    unpacker: Arc<Unpacker>,
    expander: Arc<Expander>,
}

fn incomplete(root: Digest, gap: Digest) -> Error {
    match gap == root {
        true => missing(Id::Tree(root)),
        false => err!(Missing, "trees/{root} is not in the cache: its member {gap} is missing"),
    }
}

impl Trees {
    /// Fails unless the tree is present: every member is here, or its root is and a remote can be
    /// asked for the rest. If the caller holds the tree, it stays so. Gives the root's own properties.
    pub fn require(&self, budget: Budget, root: Digest) -> Result<Properties> {
        self.survey_of_present(budget, root).map(|survey| survey.root_properties)
    }

    fn survey_of_present(&self, budget: Budget, root: Digest) -> Result<Arc<Survey>> {
        // A save goes to a remote without its members.
        let suffices = |survey: &Survey| {
            survey.first_gap().is_none_or(|gap| {
                gap != root
                    && self.upstream.is_set()
                    && survey.root_properties != Properties::OF_SAVE
            })
        };
        if let Some(survey) = self.surveys.standing(root).filter(|survey| suffices(survey)) {
            return Ok(survey);
        }
        let item = RemoteItem::Object(root);
        let wait = match self.upstream.would_ask(budget, item)
            && self.objects.size(budget, root)?.is_none()
        {
            true => budget.remote()?,
            false => budget.turn(Line::Survey(root.prefix()))?,
        };
        let look = || {
            let mut survey = self.surveys.current(wait, root, suffices)?;
            if survey.first_gap() == Some(root) && self.upstream.would_ask(budget, item) {
                let _root = self.locks.hold_object(*wait, root)?;
                if !self.fetcher.fetch_message(wait, root, None)? && budget.asks == Asks::Sparingly
                {
                    self.upstream.note_absence(item);
                }
                survey = self.surveys.make(wait, root)?;
            }
            let gap = survey.first_gap().filter(|_| !suffices(&survey));
            gap.map_or(Ok(survey), |gap| Err(incomplete(root, gap)))
        };
        match self.or_from_save(wait, root, look, |save| self.expand(wait, save)) {
            // A ref to it takes them there after all.
            Err(error) if error.kind() == ErrorKind::Missing && self.upstream.is_set() => {
                self.surveys.standing(root).filter(|it| it.first_gap() != Some(root)).ok_or(error)
            }
            found => found,
        }
    }

    /// What `as_saved` gives for a save of the tree, or else what `plainly` does. The remote is asked for a
    /// save only when the tree has turned out missing.
    fn or_from_save<T>(
        &self,
        wait: Wait,
        root: Digest,
        plainly: impl Fn() -> Result<T>,
        as_saved: impl Fn(&Save) -> Result<Option<T>>,
    ) -> Result<T> {
        let from = |save: Option<Save>| save.map_or(Ok(None), |save| as_saved(&save));
        if let Some(found) = from(self.expander.known_here(wait, root, true)?)? {
            return Ok(found);
        }
        match plainly() {
            Err(error)
                if matches!(error.kind(), ErrorKind::Missing | ErrorKind::Unavailable)
                    && self.expand_untrusted(wait, root)? =>
            {
                plainly()
            }
            Err(error) if error.kind() == ErrorKind::Missing => {
                from(self.expander.known_there(wait, root)?)?.ok_or(error)
            }
            found => found,
        }
    }

    /// Any user may claim that a save has the tree. That is believed only once it is unpacked.
    fn expand_untrusted(&self, wait: Wait, root: Digest) -> Result<bool> {
        let Some(save) = self.expander.known_here(wait, root, false)? else { return Ok(false) };
        let expanded = self.expand(wait, &save).inspect_err(|error| log::warn!("{error}"));
        Ok(matches!(expanded, Ok(Some(_))))
    }

    /// Brings every member of a save's tree here, unless the save is of no use.
    fn expand(&self, wait: Wait, save: &Save) -> Result<Option<Arc<Survey>>> {
        let root = save.manifest.tree.root.digest;
        let _hold = self.protect(*wait, root)?;
        let is_complete = |survey: &Survey| survey.first_gap().is_none();
        let complete = || {
            Ok(Some(self.surveys.current(wait, root, is_complete)?).filter(|it| is_complete(it)))
        };
        match self.expander.expand(wait, save, || Ok(complete()?.is_some()))? {
            true => complete(),
            false => Ok(None),
        }
    }

    /// To the first release a tree with times is no tree, so its collector would take the members.
    fn check_protectable(&self, budget: Budget, root: Digest, survey: &Survey) -> Result<()> {
        match survey.has_properties {
            true => self.upgrade.require(budget).map_err(|error| error.about(Id::Tree(root))),
            false => Ok(()),
        }
    }

    /// Protects whatever of the tree is here or comes here. It does not say that anything is.
    pub(super) fn protect(&self, budget: Budget, root: Digest) -> Result<Hold> {
        let _lock = self.locks.hold(budget, LockKey::of(Domain::Tree, root))?;
        Ok(Hold { id: Id::Tree(root), _lock })
    }

    /// Holds a tree that is present, though its members may yet have to be fetched.
    pub fn hold(&self, budget: Budget, root: Digest) -> Result<Hold> {
        let hold = self.protect(budget, root)?;
        self.check_protectable(budget, root, &*self.survey_of_present(budget, root)?).map(|()| hold)
    }

    /// Records a use of every member of a tree that is held, unless that was just done.
    pub fn record_use(&self, budget: Budget, root: Digest) -> Result<()> {
        if self.surveys.is_use_due(root) {
            self.record_use_now(budget.turn(Line::Survey(root.prefix()))?, root);
        }
        Ok(())
    }

    pub fn record_use_now(&self, wait: Wait, root: Digest) {
        self.surveys.record_use(wait, root, &[]);
    }

    /// Drops what is known about a tree, one of whose members turned out not to be here.
    pub fn doubt(&self, root: Digest) {
        self.surveys.forget(root);
    }

    /// Holds the tree, with every member here. That counts as a use.
    pub(super) fn obtain(&self, wait: Wait, root: Digest, progress: &dyn Progress) -> Result<Hold> {
        let (hold, began, fresh) = (self.protect(*wait, root)?, Instant::now(), RefCell::default());
        let fetch = || self.fetch_all(wait, root, &mut fresh.borrow_mut(), progress);
        let survey = self.or_from_save(wait, root, fetch, |save| self.expand(wait, save))?;
        self.check_protectable(*wait, root, &survey)?;
        // After a long fetch, the first files would count as older than the rest of the tree.
        let fresh = if began.elapsed().as_secs() < 5 { fresh.take() } else { Vec::new() };
        self.surveys.record_use(wait, root, &fresh);
        Ok(hold)
    }

    /// Fetches what is absent of a tree that is held, and leaves those files in `fresh`.
    fn fetch_all(
        &self,
        wait: Wait,
        root: Digest,
        fresh: &mut Vec<Blob>,
        progress: &dyn Progress,
    ) -> Result<Arc<Survey>> {
        // The second round is for members that were being evicted when the hold began.
        let mut round = 0;
        loop {
            let survey = match self.surveys.standing(root) {
                Some(survey) if survey.first_gap().is_none() => survey,
                _ => self.surveys.make(wait, root)?,
            };
            match survey.first_gap() {
                None => return Ok(survey),
                Some(gap) if !self.upstream.is_set() || round > 3 => {
                    return Err(incomplete(root, gap));
                }
                Some(_) => round += 1,
            }
            let absent = &self.fetch_directories(wait, root, survey)?.absent_files;
            let size = absent.iter().fold(0, |sum, blob| blob.size.saturating_add(sum));
            self.limits.check_fits(size).map_err(|error| error.about(Id::Tree(root)))?;
            progress.expect(absent.len() as u64);
            let loose = self.unpacker.fetch_files(wait, root, absent, progress)?;
            parallel::for_each(self.upstream.width(), loose, |blob| {
                let is_here = self.fetcher.fetch(wait, blob.digest, Some(blob.size))?;
                progress.advance();
                if is_here { Ok(()) } else { Err(incomplete(root, blob.digest)) }
            })?;
            fresh.clone_from(absent);
        }
    }

    /// Fetches the messages that `survey` lacks: from packs, or else level by level. The caller holds the tree.
    fn fetch_directories(
        &self,
        wait: Wait,
        root: Digest,
        survey: Arc<Survey>,
    ) -> Result<Arc<Survey>> {
        if survey.unread_directories.is_empty() {
            return Ok(survey);
        }
        self.unpacker.fetch_directories(wait, root, &survey.unread_directories)?;
        let survey = self.surveys.make(wait, root)?;
        if survey.unread_directories.is_empty() {
            return Ok(survey);
        }
        // Each walk also enforces the limits on what has come so far.
        for _ in 0..=2 * tree::MAX_DEPTH {
            let mut sizes = HashMap::new();
            let load = |digest| {
                let loaded = tree::load(wait, &self.objects, digest)?;
                for entry in loaded.iter().flat_map(|(directory, _)| directory.entries()) {
                    if let Kind::Directory(blob) = entry.kind {
                        sizes.insert(blob.digest, blob.size);
                    }
                }
                Ok(loaded)
            };
            let level = tree::walk(root, load)?.unread;
            if level.is_empty() {
                break;
            }
            parallel::for_each(self.upstream.width(), &level, |&digest| {
                match self.fetcher.fetch_message(wait, digest, sizes.get(&digest).copied())? {
                    true => Ok(()),
                    false => Err(incomplete(root, digest)),
                }
            })?;
        }
        self.surveys.make(wait, root)
    }

    /// Fails unless every member is here or on the remote. Fetches only messages.
    pub(super) fn require_members(&self, wait: Wait, root: Digest) -> Result<()> {
        let is_whole = |save: &Save| {
            let is_here = self.surveys.make(wait, root)?.first_gap().is_none();
            Ok((is_here || self.expander.is_whole(wait, save)?).then_some(()))
        };
        self.or_from_save(wait, root, || self.require_plain_members(wait, root), is_whole)
    }

    fn require_plain_members(&self, wait: Wait, root: Digest) -> Result<()> {
        let survey = self.surveys.make(wait, root)?;
        let Some(gap) = survey.first_gap() else { return Ok(()) };
        if !self.upstream.would_ask(*wait, RemoteItem::Object(gap)) {
            return Err(incomplete(root, gap));
        }
        let _hold = self.protect(*wait, root)?;
        let absent = &self.fetch_directories(wait, root, survey)?.absent_files;
        parallel::for_each(self.upstream.width(), absent, |blob| {
            let size = self.fetcher.size(*wait, blob.digest)?.filter(|&size| size == blob.size);
            size.map(drop).ok_or_else(|| incomplete(root, blob.digest))
        })
    }
}
