//! Finding this host's refs and saves by the hashes under which other hosts ask for them.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;

use derive_new::new;
use parking_lot::Mutex;

use crate::cache::saves::tree_hint;
use crate::digest::Digest;
use crate::error::Result;
use crate::namespace::{NameKey, Namespace, SaveKey};
use crate::store::{Area, Names};
use crate::wait::Wait;

const INDEXED: [Namespace; 3] = [Namespace::REFS, Namespace::SAVES, Namespace::SAVED_TREES];

#[derive(Clone)]
pub(super) enum OwnName {
    Ref(NameKey),
    Save(SaveKey),
    Prefix(SaveKey),
    SavedTree(Digest),
}

#[derive(new)]
pub(in crate::cache) struct OwnNames {
    names: Arc<Names>,
    #[new(default)]
    index: Mutex<Index>,
}

/// It only grows, until most of it is of names that have gone.
#[derive(Default)]
struct Index {
    /// Of each namespace when it was last listed, with the number of its names.
    edits: [(Option<u64>, usize); 3],
    seen: HashSet<NameKey>,
    by_hash: HashMap<Digest, OwnName>,
}

impl OwnNames {
    /// What `hash` stands for, if this host has or had such a name.
    pub(super) fn find(&self, _: Wait, hash: Digest) -> Result<Option<OwnName>> {
        let mut index = self.index.lock();
        if index.seen.len() > 1024 + 2 * index.edits.iter().map(|it| it.1).sum::<usize>() {
            *index = Index::default();
        }
        for (place, namespace) in INDEXED.into_iter().enumerate() {
            let area = Area::Names(namespace, 0);
            let edits = self.names.settled_edits(area);
            if edits.is_none() || edits != index.edits[place].0 {
                let listed = self.names.keys(area)?;
                listed.iter().try_for_each(|name| self.add(&mut index, name))?;
                index.edits[place] = (edits, listed.len());
            }
        }
        Ok(index.by_hash.get(&hash).cloned())
    }

    fn add(&self, index: &mut Index, name: &NameKey) -> Result<()> {
        if index.seen.contains(name) {
            return Ok(());
        }
        if name.namespace == Namespace::REFS {
            index.by_hash.insert(name.hash(), OwnName::Ref(name.clone()));
        } else if name.namespace == Namespace::SAVES {
            let label = self.names.read(name)?.and_then(|record| record.label);
            let Some(key) = label.and_then(|label| label.key.parse::<SaveKey>().ok()) else {
                return Ok(());
            };
            index
                .by_hash
                .extend(key.prefixes().map(|it| (it.as_remote_prefix(), OwnName::Prefix(it))));
            index.by_hash.insert(name.hash(), OwnName::Save(key));
        } else if let Some(root) = Digest::from_hex(name.name.as_os_str().as_encoded_bytes()) {
            index.by_hash.insert(tree_hint(root).digest(), OwnName::SavedTree(root));
        }
        index.seen.insert(name.clone());
        Ok(())
    }
}
