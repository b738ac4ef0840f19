//! Sending names, each after what it points to.

use std::collections::BTreeSet;
use std::collections::btree_map::Entry;

use super::{Members, Round, Uploader, is_final};
use crate::cache::checks::Rigour;
use crate::digest::Digest;
use crate::error::{ErrorKind, Result, err};
use crate::id::Id;
use crate::namespace::action_result::{self, MAX_REF, Meaning, REF_SIZES};
use crate::namespace::{Format, NameKey, Target};
use crate::remote::{Key, Source};
use crate::route::Route;
use crate::store::{Area, Record, Upload};
use crate::tree::pack;
use crate::units::size;
use crate::{clock, seam};

impl Round<'_> {
    pub(super) fn send_queued(&self, upload: Upload, area: Area) -> Result<()> {
        let hash = upload.digest();
        let exists = || Ok(self.uploader.names.keys(area)?.iter().any(|key| key.hash() == hash));
        match self
            .uploader
            .uploads
            .queued_key(upload)?
            .map_or_else(|| self.search(area, hash), |key| Ok(Some(key)))?
        {
            Some(key) => self.send_name(upload, &key),
            None => self.uploader.uploads.dequeue_orphan(self.wait, upload, exists),
        }
    }

    /// For an entry that an older release has queued, or that power loss has emptied.
    fn search(&self, area: Area, hash: Digest) -> Result<Option<NameKey>> {
        let mut listed = self.listed.lock();
        if let Entry::Vacant(unlisted) = listed.entry(area) {
            let keys = self.uploader.names.keys(area)?.into_iter();
            unlisted.insert(keys.map(|key| (key.hash(), key)).collect());
        }
        Ok(listed.get(&area).and_then(|keys| keys.get(&hash).cloned()))
    }

    fn send_name(&self, upload: Upload, key: &NameKey) -> Result<()> {
        let (version, record) = self.uploader.names.read_versioned(key)?;
        // A newer write has a claim on the same entry of the queue.
        let give_up = || {
            self.uploader.uploads.dequeue_orphan(self.wait, upload, || {
                Ok(self.uploader.names.version(key) != version)
            })
        };
        let Some(record) = record.filter(|record| !record.is_expired()) else { return give_up() };
        // What came from a remote, or went to one, may have been replaced there since.
        if record.synced.is_some() && self.remote.size(self.wait, Key::Name(key.hash()))?.is_some()
        {
            return give_up();
        }
        let value = match &key.namespace.target {
            Target::Link => self.ref_to(record.target).map(|value| (value, Vec::new())),
            Target::Content(format) => self
                .content_of(key, record.target.digest(), format)
                .map(|value| (value, Vec::new())),
            Target::Manifest => self.link_to_save(&record),
            Target::Entry => self.entry_of(&record).map(|value| (value, Vec::new())),
        };
        let wait = self.wait.along(record.label.as_ref().map_or(Route::NONE, |label| label.route));
        match value.and_then(|(value, further_entries)| {
            let entries = further_entries.into_iter().chain([Key::Name(key.hash())]);
            self.crew.for_each(entries, |entry| self.remote.put(wait, entry, Source::Bytes(&value)))
        }) {
            Ok(()) => self.report(upload),
            Err(error) if is_final(error.kind()) => {
                self.uploader.uploads.report_lost(upload, true, &format!("the {key}: {error}"));
                return give_up();
            }
            Err(error) => return Err(error),
        }
        seam::reach("name-uploaded");
        let synced = Record { synced: Some(clock::now()), ..record };
        match self
            .uploader
            .room
            .with(*self.wait, 0, || self.uploader.names.prepare(self.wait, &synced, None))
        {
            Ok(mut prepared) => self
                .uploader
                .names
                .swap(self.wait, key, version, Some(&mut prepared), || true)
                .map(drop),
            // It stays a local write, which only means that it is not refreshed.
            Err(_) => give_up(),
        }
    }

    fn ref_to(&self, target: Id) -> Result<Vec<u8>> {
        let (digest, Uploader { remote_state, uploads, .. }) = (target.digest(), self.uploader);
        let size = match target {
            Id::Object(_) => self.ensure(Upload::Object(digest), Members::Sent)?,
            Id::Tree(_)
                if remote_state.is_tree_sent(self.remote.address(), digest)
                    && !uploads.is_queued(Upload::Directory(digest))?
                    && let Some(size) = self.remote.size(self.wait, Key::Object(digest))? =>
            {
                size
            }
            Id::Tree(_) => self.ensure(Upload::Directory(digest), Members::OfTarget)?,
        };
        Ok(action_result::encode_ref(target, size))
    }

    /// The value of an entry, once all that it leads to is on the remote.
    fn entry_of(&self, record: &Record) -> Result<Vec<u8>> {
        let link = record.link().ok_or_else(|| err!(Missing, "its record is damaged"))?;
        let mut objects = BTreeSet::from([link.blob.digest]);
        match link.meaning() {
            Some(Meaning::Ref(target)) => return self.ref_to(target),
            Some(Meaning::Packs) => {
                let index = self.uploader.checks.sound_file(
                    *self.wait,
                    link.blob.digest,
                    Rigour::Always,
                )?;
                let index =
                    index.map(|index| index.read(0, pack::MAX_INDEX as usize)).transpose()?;
                let packs = index.and_then(|index| pack::decode_index(&index)).unwrap_or_default();
                objects.extend(packs.iter().map(|pack| pack.blob.digest));
            }
            _ => {}
        }
        self.ensure_objects(objects).map(|()| link.encode())
    }

    /// The bytes of a name's content, once all that they mention is on the remote.
    fn content_of(&self, key: &NameKey, digest: Digest, format: &Format) -> Result<Vec<u8>> {
        let content =
            self.read(digest, format)?.ok_or_else(|| err!(Missing, "its result is gone"))?;
        action_result::check_is_no_ref(&content, ErrorKind::Refused)?;
        let (objects, lists) = (format.mentions)(&content);
        self.ensure_objects(objects)?;
        self.crew.for_each(&lists, |&list| {
            self.ensure_objects(
                self.read(list, format)?.map(|it| (format.listed)(&it)).unwrap_or_default(),
            )
        })?;
        self.ensure_objects(lists)?;
        if self.has_ref_at(Key::Name(key.hash()))? {
            return Err(err!(Refused, "the remote has a ref under that key, which stays"));
        }
        Ok(content)
    }

    fn has_ref_at(&self, key: Key) -> Result<bool> {
        // A digestfs server looks for itself before it passes a result on.
        let wait = self.wait.along(Route::END);
        if self.remote.size(wait, key)?.is_none_or(|size| !REF_SIZES.contains(&size)) {
            return Ok(false);
        }
        let value = self.remote.get(wait, key, |body| body.read_all(MAX_REF))?;
        Ok(value.is_some_and(|value| action_result::resembles_ref(&value)))
    }

    fn read(&self, digest: Digest, format: &Format) -> Result<Option<Vec<u8>>> {
        match self.uploader.checks.sound_file(*self.wait, digest, Rigour::Always)? {
            Some(copy) if copy.meta.size > format.longest => Err(err!(
                Refused,
                "{digest} is over the limit of {} for a result",
                size(format.longest)
            )),
            Some(copy) => copy.read(0, usize::MAX).map(Some),
            None => Ok((digest == Digest::EMPTY).then(Vec::new)),
        }
    }
}
