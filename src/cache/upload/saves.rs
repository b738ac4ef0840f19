//! Sending a save: the parts that the remote lacks or may soon drop, and then all entries that lead to it.

use std::time::Duration;

use super::Round;
use super::objects::nowhere;
use crate::cache::saves::tree_hint;
use crate::clock;
use crate::digest::Blob;
use crate::error::Result;
use crate::namespace::{Namespace, action_result};
use crate::remote::Key;
use crate::store::{Record, Upload};

/// A bucket's rules expire an object by the time of its upload, however often it is used.
const RESEND_AFTER: Duration = Duration::from_secs(2 * 24 * 3600);

impl Round<'_> {
    /// Once the remote has all of the save: the value of its key, and the other entries that get the same.
    pub(super) fn link_to_save(&self, record: &Record) -> Result<(Vec<u8>, Vec<Key>)> {
        let digest = record.target.digest();
        let save =
            self.uploader.manifests.get(self.wait, digest)?.ok_or_else(|| nowhere(digest))?;
        let manifest = &save.manifest;
        self.crew.for_each(manifest.parts().into_iter().chain([save.blob]), |part| {
            self.send_part(part)
        })?;

        // After an outage, or with `push --all`, an older save may go up later than a newer one.
        let written = record.label.as_ref().map(|label| label.written);
        let all = self.uploader.save_list.search(Namespace::SAVES, |_, _| true)?;
        let is_queued = |key| {
            Upload::of(key)
                .is_some_and(|it| matches!(self.uploader.uploads.is_queued(it), Ok(true)))
        };
        let newer = Vec::from_iter(all.iter().filter(|known| {
            Some(known.label.written) > written && (known.is_synced || is_queued(&known.name))
        }));
        let prefixes = manifest.key.prefixes().filter_map(|prefix| {
            let is_newest = !newer.iter().any(|known| known.label.key.starts_with(prefix.as_str()));
            is_newest.then(|| Key::Name(prefix.as_remote_prefix()))
        });
        let entries = prefixes.chain([tree_hint(manifest.tree.root.digest)]).collect();
        Ok((action_result::encode_save(save.blob), entries))
    }

    /// It asks every time, since a part that was lost a moment ago must go again too.
    fn send_part(&self, Blob { digest, size }: Blob) -> Result<()> {
        let send = || {
            let is_here = self.uploader.objects.stat(digest)?.is_some();
            let found = self
                .remote
                .stat(self.asking(is_here), Key::Object(digest))?
                .filter(|it| it.size == size);
            let is_old = |time| is_here && clock::since(time) > RESEND_AFTER;
            if found.is_some_and(|stat| !stat.modified.is_some_and(is_old))
                && !self.uploader.remote_state.is_copy_bad(digest)
            {
                return Ok(());
            }
            self.put_object(digest)?;
            self.uploader.remote_state.note_copy_mended(digest);
            self.report(Upload::Object(digest));
            Ok(())
        };
        self.alone(Upload::Object(digest), || Ok(false), send)
    }
}
