//! What is in a tree's image: two of the overlay's three layers.

use std::io;

use super::format::{self, Attributes, Child, Image};
use crate::store::path_in_shard;
use crate::tree::{FlatTree, Kind, Properties};

/// The tree itself. The name shows in the mount table, and tells this overlay from others.
pub(crate) const TREE_LAYER: &str = "digestfs-tree";
/// Lies below the store's objects, and has a symlink for each shard, which overlayfs refuses to follow. So a
/// missing object is an error. As a miss, it would send a compiler on along its search path.
pub(super) const GAP_LAYER: &str = "gaps";

#[derive(Clone, Copy)]
pub(super) enum Shape {
    File { executable: bool },
    Directory,
    Symlink,
}

/// Gives the attributes of an entry that has recorded these properties.
pub(super) type Show<'a> = &'a dyn Fn(Properties, Shape) -> Attributes;

pub(super) fn write(image: Image, flat_tree: &FlatTree, show: Show<'_>) -> io::Result<()> {
    let mut writer = Writer { image, flat_tree, show };
    let top = writer.image.place_directory([TREE_LAYER, GAP_LAYER].into_iter())?;
    let tree = writer.add_folder(
        FlatTree::ROOT,
        top.inode,
        flat_tree.directory(FlatTree::ROOT).properties,
    )?;
    let plain = show(Properties::default(), Shape::Directory);

    let shards = Vec::from_iter((0..=u8::MAX).map(|shard| format!("{shard:02x}")));
    let mut image = writer.image;
    let gaps = image.place_directory(shards.iter().map(String::as_str))?;
    let mut links = Vec::new();
    for name in &shards {
        links.push(Child {
            name,
            kind: format::Kind::Symlink,
            inode: image.add_symlink(plain, name)?,
        });
    }
    image.fill_directory(&gaps, plain, top.inode, links)?;
    let layers = [(TREE_LAYER, tree), (GAP_LAYER, gaps.inode)];
    let layers = layers.map(|(name, inode)| Child { name, kind: format::Kind::Directory, inode });
    image.fill_directory(&top, plain, format::ROOT, layers.into())?;
    image.finish()
}

struct Writer<'a> {
    image: Image<'a>,
    flat_tree: &'a FlatTree,
    show: Show<'a>,
}

impl Writer<'_> {
    /// A flattened tree is of bounded depth.
    fn add_folder(&mut self, folder: usize, parent: u64, recorded: Properties) -> io::Result<u64> {
        let (flat_tree, show) = (self.flat_tree, self.show);
        let directory = flat_tree.directory(folder);
        let entries = Vec::from_iter(directory.entries());
        let place = self.image.place_directory(entries.iter().map(|entry| &*entry.name))?;
        let (mut children, mut subfolders) = (Vec::new(), flat_tree.children(folder));
        for entry in &entries {
            let (kind, inode) = match &entry.kind {
                &Kind::File { blob, executable } => {
                    let redirect = format!("/{}", path_in_shard(blob.digest));
                    let pointer = [("overlay.metacopy", ""), ("overlay.redirect", &redirect)];
                    let attributes = show(entry.properties, Shape::File { executable });
                    let pointer = if blob.size == 0 { &[][..] } else { &pointer };
                    (format::Kind::File, self.image.add_file(attributes, blob.size, pointer)?)
                }
                Kind::Symlink(target) => (
                    format::Kind::Symlink,
                    self.image.add_symlink(show(entry.properties, Shape::Symlink), target)?,
                ),
                Kind::Directory(_) => {
                    let below = subfolders.next().ok_or(io::ErrorKind::InvalidData)?;
                    // As in a FUSE mount, which reads a directory's message only if its parent's has times.
                    let own =
                        directory.has_properties.then(|| flat_tree.directory(below).properties);
                    (
                        format::Kind::Directory,
                        self.add_folder(below, place.inode, own.unwrap_or_default())?,
                    )
                }
            };
            children.push(Child { name: &entry.name, kind, inode });
        }
        let attributes = show(recorded, Shape::Directory);
        self.image.fill_directory(&place, attributes, parent, children).map(|()| place.inode)
    }
}
