//! A tree in memory, to compare what comes out with what went in.

use std::collections::BTreeMap;
use std::fs::{self, Permissions};
use std::os::unix::fs::{PermissionsExt, symlink};
use std::path::Path;

use super::wire;
use crate::support::{Blob, KIB, MIB, Sandbox};

#[derive(Clone, Default, PartialEq)]
pub struct Tree(pub BTreeMap<String, Node>);

#[derive(Clone, PartialEq)]
pub enum Node {
    File { bytes: Vec<u8>, executable: bool },
    Directory(Tree),
    Symlink(String),
}

pub fn file(bytes: impl Into<Vec<u8>>) -> Node {
    Node::File { bytes: bytes.into(), executable: false }
}

impl Tree {
    pub fn of<S: Into<String>>(entries: impl IntoIterator<Item = (S, Node)>) -> Self {
        Self(entries.into_iter().map(|(name, node)| (name.into(), node)).collect())
    }

    /// One entry of each kind.
    pub fn sample() -> Self {
        let run = Node::File { bytes: "#!/bin/sh\necho ran\n".into(), executable: true };
        Self::of([
            ("hello", file("hello\n")),
            ("link", Node::Symlink("hello".into())),
            ("empty", Node::Directory(Self::default())),
            ("sub", Node::Directory(Self::of([("run", run)]))),
        ])
    }

    /// The files `d0/f0`, `d0/f1` and so on, all different.
    pub fn grid(directories: usize, files: usize) -> Self {
        let directory =
            |d| Self::of((0..files).map(|f| (format!("f{f}"), file(format!("{d} {f}")))));
        Self::of((0..directories).map(|d| (format!("d{d}"), Node::Directory(directory(d)))))
    }

    /// The same tree for the same seed.
    pub fn seeded(seed: u64) -> Self {
        Self::random(&mut fastrand::Rng::with_seed(seed), 3)
    }

    fn random(rng: &mut fastrand::Rng, levels: usize) -> Self {
        // The last two sort one way in UTF-8, and the other way in UTF-16.
        const LETTERS: &str = "aaBb_.- \n\\\"%é日\u{ff5e}\u{1f600}";
        const TARGETS: [&str; 6] = ["a", "../..", "/etc/hostname", "./a//b/", "é \n", "."];
        const SIZES: [usize; 8] = [0, 1, 127, 128, 4 * KIB, 16 * KIB, 128 * KIB + 1, MIB + 1];
        let (letters, mut tree) = (Vec::from_iter(LETTERS.chars()), Self::default());
        for _ in 0..rng.usize(levels..4 + 2 * levels) {
            let name: String = match rng.usize(..20) {
                0 => "n".repeat(255),
                _ => (0..rng.usize(1..4)).map(|_| *rng.choice(&letters).unwrap()).collect(),
            };
            let node = match rng.usize(..10) {
                0 | 1 if levels > 0 => Node::Directory(Self::random(rng, levels - 1)),
                2 => Node::Symlink(rng.choice(TARGETS).unwrap().into()),
                3 => {
                    rng.choice(tree.0.values()).cloned().unwrap_or(Node::Directory(Self::default()))
                }
                _ => Node::File {
                    bytes: Blob::seeded(rng.u64(..4), rng.choice(SIZES).unwrap()).bytes,
                    executable: rng.bool(),
                },
            };
            if name != "." && name != ".." {
                tree.0.insert(name, node);
            }
        }
        tree
    }

    #[track_caller]
    pub fn read(path: &Path) -> Self {
        let entries = fs::read_dir(path).unwrap_or_else(|error| panic!("{path:?}: {error}"));
        Self::of(entries.map(|entry| {
            let entry = entry.unwrap();
            let (path, meta) = (entry.path(), entry.metadata().unwrap());
            assert_eq!(entry.file_type().unwrap(), meta.file_type(), "{path:?}");
            let node = if meta.is_dir() {
                Node::Directory(Self::read(&path))
            } else if meta.is_symlink() {
                Node::Symlink(fs::read_link(&path).unwrap().to_str().unwrap().into())
            } else {
                let bytes = fs::read(&path).unwrap_or_else(|error| panic!("{path:?}: {error}"));
                assert_eq!(bytes.len() as u64, meta.len(), "{path:?}");
                Node::File { bytes, executable: meta.permissions().mode() & 0o100 != 0 }
            };
            (entry.file_name().into_string().unwrap(), node)
        }))
    }

    #[track_caller]
    pub fn assert_at(&self, path: impl AsRef<Path>) {
        assert!(*self == Self::read(path.as_ref()), "{:?} is another tree", path.as_ref());
    }

    fn write(&self, directory: &Path) {
        fs::create_dir(directory).unwrap();
        for (name, node) in &self.0 {
            let path = directory.join(name);
            match node {
                Node::Directory(tree) => tree.write(&path),
                Node::Symlink(target) => symlink(target, path).unwrap(),
                Node::File { bytes, executable } => {
                    fs::write(&path, bytes).unwrap();
                    let mode = if *executable { 0o755 } else { 0o644 };
                    fs::set_permissions(path, Permissions::from_mode(mode)).unwrap();
                }
            }
        }
    }

    /// Writes it out as a plain directory.
    pub fn lay_out(&self, sandbox: &Sandbox) -> String {
        let path = sandbox.fresh_path("source");
        self.write(&path);
        text(path)
    }

    /// Stores it, and gives its ID.
    #[track_caller]
    pub fn put(&self, sandbox: &Sandbox) -> String {
        let id = sandbox.put_tree(self.lay_out(sandbox));
        assert_eq!(id, self.id());
        id
    }

    pub fn message(&self) -> Blob {
        let mut fields = Vec::from_iter(self.0.iter().map(|(name, node)| match node {
            Node::File { bytes, executable: true } => wire::executable(name, &Blob::of(&**bytes)),
            Node::File { bytes, .. } => wire::file(name, &Blob::of(&**bytes)),
            Node::Directory(tree) => wire::directory(name, &tree.message()),
            Node::Symlink(target) => wire::symlink(name, target),
        }));
        fields.sort_by_key(|field| field[0]);
        wire::message(fields)
    }

    pub fn id(&self) -> String {
        wire::tree_id(&self.message())
    }

    /// Its files and messages, apart from the empty object.
    pub fn members(&self) -> Vec<Blob> {
        let below = self.0.values().flat_map(|node| match node {
            Node::File { bytes, .. } => vec![Blob::of(&**bytes)],
            Node::Directory(tree) => tree.members(),
            Node::Symlink(_) => Vec::new(),
        });
        below.chain([self.message()]).filter(|blob| !blob.bytes.is_empty()).collect()
    }

    /// Checks that a collector which wants everything takes other things, but nothing of this.
    #[track_caller]
    pub fn assert_survives_gc(&self, sandbox: &Sandbox) {
        let bystander = Blob::of("a bystander");
        sandbox.run_with_input(&["put", "-"], &bystander.bytes).ok();
        collect_all(sandbox);
        assert!(!sandbox.stores(&bystander));
        let lost = self.members().iter().filter(|member| !sandbox.stores(member)).count();
        assert_eq!(lost, 0, "members were evicted");
    }

    /// Checks that nothing protects it any more. The kernel reports a close a little late.
    #[track_caller]
    pub fn assert_collectable(&self, sandbox: &Sandbox) {
        crate::support::eventually("the tree is evicted", || {
            collect_all(sandbox);
            !self.members().iter().any(|member| sandbox.stores(member))
        });
    }
}

#[track_caller]
pub fn collect_all(sandbox: &Sandbox) {
    sandbox.run(&["gc", "--max-size", "0"]).ok();
}

/// Stores them with one command.
#[track_caller]
pub fn put_all(sandbox: &Sandbox, blobs: &[Blob]) {
    let paths = blobs.iter().map(|blob| sandbox.write(format!("blobs/{}", blob.hex), &blob.bytes));
    sandbox.spawn(sandbox.command(&["put"]).args(paths)).wait().ok();
}

pub fn text(path: impl AsRef<Path>) -> String {
    path.as_ref().to_str().unwrap().into()
}
