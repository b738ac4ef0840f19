//! Checking the trees that the kernel serves, since it checks nothing itself.

use std::path::Path;

use super::Mode;
use super::finding::{Fault, Findings};
use super::names::gap_in;
use crate::error::{Result, err};
use crate::id::Id;
use crate::store::{KernelMount, Store};
use crate::tree;
use crate::wait::Wait;

pub(super) fn check(
    wait: Wait,
    store: &Store,
    mode: &Mode<'_>,
    findings: &Findings<'_>,
) -> Result<()> {
    for KernelMount { root, path, made } in store.anchors.mounts()? {
        let (path, tree) = (Path::new(&path), Id::Tree(root));
        let set_aside = store.quarantine.added_after(made)?;
        let load = |digest| tree::load_with(*wait, &store.objects, digest, |_| Ok(()));
        let files = tree::walk(root, load).map(|members| members.files).unwrap_or_default();
        // The kernel keeps a file that it has opened, whatever has taken its name since.
        if let Some(file) = files.iter().find(|file| set_aside.contains(&file.digest)) {
            let fault = Fault::StaleMount { tree, damaged: file.digest };
            findings.add(path, &fault, || Err(err!(Busy, "it is still mounted")));
        } else if let Some(cause) = gap_in(wait, store, tree)? {
            findings.add(path, &Fault::BrokenMount { tree, cause }, || mode.restore(tree));
        }
    }
    Ok(())
}
