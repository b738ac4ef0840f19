//! Checking that names can be read, and that all that is pinned is there.

use super::Mode;
use super::finding::{Fault, Findings};
use crate::digest::Digest;
use crate::error::{ErrorKind, Result, err};
use crate::gc::Pin;
use crate::id::{Id, Name};
use crate::names::{NameKey, NameKind};
use crate::store::{Area, Store};
use crate::tree;

pub(super) fn check(store: &Store, mode: &Mode<'_>, findings: &Findings<'_>) -> Result<()> {
    for area in Area::all().filter(|area| area.kind().is_some()) {
        for key in store.list_names(area)? {
            let (version, record) = (store.name_version(&key), store.read_name(&key)?);
            let name = &key.file_name();
            let path = area.path().join(name);
            // A name that changes while it is checked says nothing about the store.
            let is_unchanged = || store.name_version(&key) == version;
            match record {
                None => {
                    if let Some(dir) = store.area_dir(area)?
                        && let Some(meta) = dir.stat(name)?.filter(|meta| meta.is_file())
                        && store.read_name(&key)?.is_none()
                        && is_unchanged()
                    {
                        if still_protects(store, &key)? {
                            let keep =
                                || Err(err!(Invalid, "that would end what it still protects"));
                            findings.add(&path, &Fault::BadPin, keep);
                        } else {
                            let set_aside = || store.set_aside(&dir, name, &meta);
                            findings.add(&path, &Fault::BadRecord, set_aside);
                        }
                    }
                }
                Some(pin) if key.kind == NameKind::Pin => {
                    if let Some(cause) = gap_in(store, pin.target)?
                        && !pin.is_expired()
                        && is_unchanged()
                    {
                        let fault = Fault::BrokenPin { target: pin.target, cause };
                        findings.add(&path, &fault, || mode.restore(pin.target));
                    }
                }
                // A ref whose target has gone is absent, which is no damage.
                Some(_) => {}
            }
        }
    }
    Ok(())
}

/// Whether `key` is a pin whose damaged record still names something.
fn still_protects(store: &Store, key: &NameKey) -> Result<bool> {
    let bytes = store.pin_bytes(&Name::new(key.name())?)?.unwrap_or_default();
    Ok(key.kind == NameKind::Pin && !Pin::from_record(store, &bytes)?.covers.is_empty())
}

/// As far as the tree can be read. It sets no damaged message aside.
pub(super) fn members_of(store: &Store, root: Digest) -> Result<tree::Members> {
    tree::walk(root, |digest| tree::load_with(store, digest, |_| Ok(())))
}

/// What keeps `id` from being whole, if anything does.
pub(super) fn gap_in(store: &Store, id: Id) -> Result<Option<String>> {
    let digests = match id {
        Id::Object(digest) => vec![digest],
        Id::Tree(root) => match members_of(store, root) {
            Ok(members) => match members.unread.first() {
                Some(gap) if store.stat_object(*gap)?.is_some() => {
                    return Ok(Some(format!("its directory {gap} is damaged")));
                }
                _ => members.sorted_digests(),
            },
            Err(error) if error.kind() == ErrorKind::NotATree => {
                return Ok(Some(error.to_string()));
            }
            Err(error) => return Err(error),
        },
    };
    for digest in digests {
        if !store.has_object(digest)? {
            return Ok(Some(format!("{digest} is missing")));
        }
    }
    Ok(None)
}
