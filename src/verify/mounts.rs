//! Checking the trees that the kernel serves, since it checks nothing itself.

use std::path::Path;

use super::Mode;
use super::finding::{Fault, Findings};
use super::names::{gap_in, members_of};
use crate::digest::Digest;
use crate::error::{Result, err};
use crate::id::Id;
use crate::store::{KernelMount, Store};

pub(super) fn check(store: &Store, mode: &Mode<'_>, findings: &Findings<'_>) -> Result<()> {
    for KernelMount { root, path, made, .. } in store.kernel_mounts()? {
        let (path, tree) = (Path::new(&path), Id::Tree(root));
        if let Some(damaged) = file_set_aside(store, root, made)? {
            let fault = Fault::StaleMount { tree, damaged };
            findings.add(path, &fault, || Err(err!(Busy, "it is still mounted")));
        } else if let Some(cause) = gap_in(store, tree)? {
            findings.add(path, &Fault::BrokenMount { tree, cause }, || mode.restore(tree));
        }
    }
    Ok(())
}

/// A file of the tree that went into quarantine after the change time `made`. The kernel keeps a file that it has
/// opened, whatever has taken its name since.
fn file_set_aside(store: &Store, root: Digest, made: u64) -> Result<Option<Digest>> {
    let set_aside = store.quarantined_after(made)?;
    if set_aside.is_empty() {
        return Ok(None);
    }
    // `gap_in` reports a tree that cannot be walked.
    let files = members_of(store, root).map(|members| members.files).unwrap_or_default();
    Ok(files.iter().map(|file| file.digest).find(|digest| set_aside.contains(digest)))
}
