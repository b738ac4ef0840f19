//! Queueing all that is here for upload, as after a remote is first set.

use std::collections::HashMap;
use std::sync::Arc;

use derive_new::new;

use super::room::Room;
use super::saves::SaveList;
use crate::digest::Digest;
use crate::error::{Result, err};
use crate::store::{Area, Names, Objects, Origin, Publisher, Settings, Uploads};
use crate::tree::{self, Directory, Kind};
use crate::wait::Wait;

#[derive(new)]
pub(super) struct Backfill {
    settings: Arc<Settings>,
    objects: Arc<Objects>,
    names: Arc<Names>,
    uploads: Arc<Uploads>,
    publisher: Arc<Publisher>,
    room: Arc<Room>,
    save_list: Arc<SaveList>,
}

impl Backfill {
    pub fn queue_all(&self, wait: Wait, user: Option<u32>) -> Result<()> {
        if !self.settings.get().uploads() {
            return Err(err!(
                Invalid,
                "this store uploads nothing; set a `remote`, and `upload` to true, with `digestfs config`"
            ));
        }
        let mut messages = self.messages(wait)?;
        messages.extend(self.save_list.objects()?.into_iter().map(|part| (part, None)));
        for shard in 0..=u8::MAX {
            for digest in self.objects.in_shard(shard)? {
                let Some(origin) = messages.get(&digest).copied().unwrap_or(Some(Origin::Tool))
                else {
                    continue;
                };
                self.room
                    .with(*wait, 0, || self.publisher.queue_object(wait, digest, origin, user))?;
            }
        }
        for area in Area::all().filter(|area| area.namespace().is_some_and(|it| it.travels)) {
            for key in self.names.keys(area)? {
                self.room.with(*wait, 0, || self.uploads.enqueue_name(wait, &key, user))?;
            }
        }
        Ok(())
    }

    /// How each message goes up. Nothing records which objects are messages, so this goes by their
    /// bytes. One whose tree is not all here may well be somebody's file, and goes up as that.
    fn messages(&self, wait: Wait) -> Result<HashMap<Digest, Option<Origin>>> {
        let (mut messages, mut whole) = (HashMap::new(), HashMap::new());
        for shard in 0..=u8::MAX {
            for digest in self.objects.in_shard(shard)? {
                let start = self.objects.open(digest)?.map(|copy| copy.read(0, 1)).transpose()?;
                if start.is_some_and(|start| tree::may_start_message(&start))
                    && let Ok(Some((directory, _))) = tree::load(wait, &self.objects, digest)
                {
                    whole.extend(
                        self.children(wait, &directory)?.map(|children| (digest, children)),
                    );
                }
            }
        }
        loop {
            let is_broken =
                |children: &Vec<Digest>| children.iter().any(|it| !whole.contains_key(it));
            let broken = Vec::from_iter(whole.iter().filter(|it| is_broken(it.1)).map(|it| *it.0));
            if broken.is_empty() {
                break;
            }
            broken.iter().for_each(|digest| drop(whole.remove(digest)));
        }
        messages.extend(whole.keys().map(|&digest| (digest, Some(Origin::Root))));
        messages.extend(whole.values().flatten().map(|&child| (child, Some(Origin::Directory))));
        Ok(messages)
    }

    /// The subdirectories that are not empty, if all of the files are here.
    fn children(&self, wait: Wait, directory: &Directory) -> Result<Option<Vec<Digest>>> {
        let mut children = Vec::new();
        for entry in directory.entries() {
            match entry.kind {
                Kind::File { blob, .. } if self.objects.size(*wait, blob.digest)?.is_none() => {
                    return Ok(None);
                }
                Kind::Directory(child) if child.digest != Digest::EMPTY => {
                    children.push(child.digest)
                }
                _ => {}
            }
        }
        Ok(Some(children))
    }
}
