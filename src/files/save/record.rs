//! What a save with `--sources` records of the checkout, and what a restore makes of that record.

use std::path::{Path, PathBuf};

use super::Exclusions;
use super::sources::{Source, Sources, follow_changed_symlinks};
use crate::error::Result;
use crate::files::tree_builder::{Node, TreeBuilder};
use crate::pack::{Input, Manifest};
use crate::tree::{FlatTree, Time};

/// The entry of the record that has the whole checkout, if `--sources` names only parts of it.
const CHECKOUT: &str = "checkout";
/// Keeps the manifest small where a build strews its outputs among the sources.
const MAX_IGNORED: usize = 10_000;

impl Sources<'_> {
    /// The checkout, unless one of the `named` directories has all of it. A build may read any source there.
    fn rest(&self, named: &[PathBuf]) -> Option<&Path> {
        let workspace = &self.selection.workspace;
        let is_named = named.iter().any(|top| workspace.root.starts_with(top));
        Some(&*workspace.root).filter(|_| workspace.is_checkout && !is_named)
    }

    pub fn record(&self, named: &[PathBuf]) -> Result<TreeBuilder> {
        let numbered = named.iter().enumerate().map(|(number, top)| (number.to_string(), &**top));
        let tops = numbered.chain(self.rest(named).map(|root| (CHECKOUT.into(), root)));
        let entries =
            tops.map(|(name, top)| Ok((name.into(), Node::Directory(self.tree_builder(top)?))));
        Ok(TreeBuilder { entries: entries.collect::<Result<_>>()?, ..TreeBuilder::default() })
    }

    /// What git ignores in the `named` directories and the save may have been built from, as from a
    /// `node_modules` or a `config.h`: whatever has a file that is older than the save's `newest`.
    pub fn record_ignored(
        &self,
        named: &[PathBuf],
        newest: Time,
        exclusions: &Exclusions,
    ) -> Result<Vec<Input>> {
        let (workspace, mut recorded) = (&self.selection.workspace, Vec::new());
        let listed = named
            .iter()
            .filter(|top| top.starts_with(&workspace.root) && self.listing.has_any(top));
        for path in listed.flat_map(|top| self.ignored(top)).take(MAX_IGNORED) {
            if path.is_symlink()
                || exclusions.has_match(path.strip_prefix(&workspace.cwd).unwrap_or(&path))
            {
                continue;
            }
            let mut files = self.at(&path)?;
            if files.iter().any(|it| !it.stat.is_dir() && it.stat.version.modified < newest) {
                recorded.push(Input {
                    name: workspace.place(&path),
                    hash: self.digest(&path, &mut files)?,
                });
            }
        }
        Ok(recorded)
    }

    /// The first of those that is here too, and differs.
    pub fn changed_ignored<'m>(&self, manifest: &'m Manifest) -> Result<Option<&'m str>> {
        let workspace = &self.selection.workspace;
        for Input { name, hash } in &manifest.ignored {
            let Some(path) = workspace.path_of(name).filter(|it| it.starts_with(&workspace.root))
            else {
                continue;
            };
            let mut files = self.at(&path)?;
            if files.iter().any(|it| !it.stat.is_dir()) && self.digest(&path, &mut files)? != *hash
            {
                return Ok(Some(name));
            }
        }
        Ok(None)
    }

    /// The sources that a restore dates. Without a `record`, all count as changed.
    pub fn to_date(
        &self,
        named: &[PathBuf],
        record: Option<&FlatTree>,
        places: &[String],
    ) -> Result<Vec<Source>> {
        let compared = |top: &Path, entry: Option<String>| {
            let mut found = self.at(top)?;
            let folder = record.zip(entry).and_then(|(flat_tree, entry)| {
                Some((flat_tree, flat_tree.child(FlatTree::ROOT, &entry)?))
            });
            folder.map_or(Ok(()), |(flat_tree, folder)| {
                self.compare(&mut found, flat_tree, folder)
            })?;
            crate::Result::Ok((found, folder.is_some()))
        };
        let (workspace, mut all) = (&self.selection.workspace, Vec::new());
        let number_of =
            |top: &Path| places.iter().position(|it| workspace.path_of(it).as_deref() == Some(top));
        for (number, top) in named.iter().enumerate() {
            // Format 2 pairs them by their order. With one on each side, any name will do.
            let is_by_order = places.is_empty() || places.len() == 1 && named.len() == 1;
            let number = if is_by_order { Some(number) } else { number_of(top) };
            let (mut found, is_recorded) = compared(top, number.map(|it| it.to_string()))?;
            if record.is_some() && !is_recorded {
                log::warn!("the save has no record of {top:?}, so all there counts as changed");
            }
            all.append(&mut found);
        }
        let count = all.len();
        if let Some(root) = self.rest(named) {
            let entry = number_of(root).map_or(CHECKOUT.into(), |number| number.to_string());
            let is_apart = |source: &Source| !named.iter().any(|top| source.path.starts_with(top));
            all.extend(compared(root, Some(entry))?.0.into_iter().filter(is_apart));
        }
        follow_changed_symlinks(&mut all);
        // A source that nobody has named is dated only if it has changed.
        let mut numbers = 0..;
        all.retain(|source| numbers.next() < Some(count) || source.unchanged.is_none());
        Ok(all)
    }
}
