//! What the hash in a key covers.

use std::collections::{BTreeSet, HashSet};
use std::env::consts::{ARCH, OS};
use std::ffi::{OsStr, OsString};
use std::fs::{self, File};
use std::io::{self};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use super::git::Listing;
use super::paths::Target;
use super::programs::programs;
use super::sources::Sources;
use super::{Exclusions, Index, Pattern, Selection};
use crate::digest::{Blob, Digest, Hasher};
use crate::error::{Context, Result, err};
use crate::files::disk::Stat;
use crate::os::real_path;
use crate::pack::Input;

/// Variables that change what common tools install or build. `cached` covers them unasked.
const BUILD_VARIABLES: [&str; 17] = [
    "NODE_ENV",
    "NPM_CONFIG_OMIT",
    "NPM_CONFIG_PRODUCTION",
    "npm_config_omit",
    "npm_config_production",
    "CC",
    "CXX",
    "CPPFLAGS",
    "CFLAGS",
    "CXXFLAGS",
    "LDFLAGS",
    "RUSTFLAGS",
    "RUSTUP_TOOLCHAIN",
    "CARGO_BUILD_TARGET",
    "GOOS",
    "GOARCH",
    "UV_PYTHON",
];
/// A pattern with more matches is one input in the manifest, and not one for each file.
const MAX_LISTED: usize = 100;

pub(crate) struct Inputs<'a> {
    selection: &'a Selection,
    index: &'a Index,
    targets: Vec<Target>,
    hasher: Hasher,
    /// A hash of each, by which a later miss can say what differs.
    pub listed: Vec<Input>,
    pub tracked: Tracked,
}

impl<'a> Inputs<'a> {
    pub fn new(selection: &'a Selection, index: &'a Index) -> Self {
        let targets = selection.targets(&Exclusions::default());
        let mut inputs = Self {
            selection,
            index,
            targets,
            hasher: Hasher::default(),
            listed: Vec::new(),
            tracked: Tracked::default(),
        };
        inputs.hash(b'p', format!("{OS} {ARCH}").as_bytes());
        inputs
    }

    /// The hash for the key, and the one for a save that is bound to this checkout's path.
    pub fn digests(&self) -> [Digest; 2] {
        let digest = self.hasher.blob().digest;
        [
            digest,
            Digest::of(
                [digest.as_bytes(), self.selection.workspace.root.as_os_str().as_bytes()].concat(),
            ),
        ]
    }

    fn hash(&mut self, kind: u8, bytes: &[u8]) {
        [&[kind], bytes, b"\0"].iter().for_each(|it| self.hasher.update(it));
    }

    /// Keys with only `--key-from` files must stay as they were released, so the name is not hashed.
    fn add(&mut self, kind: u8, name: String, hash: Digest) {
        self.hash(kind, hash.to_string().as_bytes());
        self.listed.push(Input { name, hash });
    }

    fn add_words<T: AsRef<OsStr>>(
        &mut self,
        kind: u8,
        name: &str,
        words: impl IntoIterator<Item = T>,
    ) {
        let words = Vec::from_iter(
            words.into_iter().map(|word| [word.as_ref().as_bytes(), b"\0"].concat()),
        );
        self.add(kind, name.into(), Digest::of(words.concat()));
    }

    fn place(&self, typed: &Path) -> String {
        self.selection.workspace.place(&self.selection.workspace.absolute(typed))
    }

    /// The saved paths and the cache, which a kept workspace has and a fresh one lacks.
    fn is_output(&self) -> impl Fn(&Path) -> bool + use<'a> {
        let (selection, paths) = (self.selection, self.targets.iter().map(|it| it.path.clone()));
        let outputs: HashSet<PathBuf> = paths.chain(selection.cache.iter().cloned()).collect();
        // A path such as `.` holds the job's own files too.
        let is_apart = |step: &Path| !selection.workspace.cwd.starts_with(step);
        move |typed| {
            selection
                .workspace
                .absolute(typed)
                .ancestors()
                .any(|it| outputs.contains(it) && is_apart(it))
        }
    }

    pub fn add_key_from(&mut self, typed: &Path) -> Result<()> {
        let pattern = Pattern::new(typed);
        if pattern.is_literal() && !typed.is_dir() {
            let name = if typed.is_file() {
                self.place(typed)
            } else {
                format!("the pipe {}", self.listed.len() + 1)
            };
            return self.content(typed).map(|hash| self.add(b'f', name, hash));
        }
        let is_output = self.is_output();
        // Only a wildcard leaves the saved paths out. Whoever names a file in one means it.
        let is_named = is_output(&pattern.base);
        let skipped = |path: &Path| !is_named && is_output(path);
        let (mut pending, mut seen) =
            (pattern.expand(&|path| path.exists(), &skipped), HashSet::new());
        let (mut files, is_end) = (Vec::new(), |path: &Path| path.is_file() || path.is_symlink());
        while let Some(path) = pending.pop() {
            if path.is_dir() && seen.insert(real_path(&path)) {
                pending.extend(Pattern::all_in(&path).expand(&is_end, &skipped));
            }
            if !path.is_file() {
                continue;
            }
            let name = self.place(&path);
            files.push(Input {
                hash: Digest::of(format!("{name}\0{}", self.content(&path)?)),
                name,
            });
        }
        let all = Vec::from_iter(files.iter().map(|file| file.hash.to_string()));
        match files.len() {
            0 => {
                return Err(err!(
                    Invalid,
                    "--key-from {typed:?} matches no file; check the pattern and the working directory"
                ));
            }
            1..=MAX_LISTED => {
                files.into_iter().for_each(|file| self.add(b'g', file.name, file.hash))
            }
            _ => self.add_words(b'G', &self.place(typed), all),
        }
        Ok(())
    }

    /// It may be a pipe, as from `<(rustc -V)`.
    fn content(&self, path: &Path) -> Result<Digest> {
        let reading = || format!("read {path:?} for --key-from");
        let mut hasher = Hasher::default();
        let size = File::open(path)
            .and_then(|mut file| io::copy(&mut file, &mut hasher))
            .cannot(reading)?;
        if size == 0 && !path.is_file() {
            return Err(err!(
                Invalid,
                "--key-from {path:?} gave nothing; has the command behind it failed?"
            ));
        }
        Ok(hasher.blob().digest)
    }

    /// An empty variable differs from one that is not set.
    pub fn add_variable(&mut self, name: &str) {
        let words = [Some(name.into()), std::env::var_os(name)];
        self.add_words(b'e', &format!("${name}"), words.into_iter().flatten());
    }

    /// What `cached` covers beyond the options that `save` has too. If it `has_named_inputs` and no
    /// `--sources`, that leaves the sources out.
    pub fn add_command(
        &mut self,
        command: &[OsString],
        exclusions: &Exclusions,
        has_named_inputs: bool,
    ) -> Result<()> {
        self.add_sources(has_named_inputs)?;
        let paths =
            BTreeSet::from_iter(self.selection.paths.iter().map(|it| self.place(&it.typed)));
        self.add_words(b'n', "the paths", paths);
        self.add_words(b'x', "the exclusions", &exclusions.patterns);
        let workspace = &self.selection.workspace;
        self.add_words(b'w', "the working directory", [workspace.place(&workspace.cwd)]);
        self.add_words(b'c', "the command", command);
        let is_output = self.is_output();
        for (name, program) in programs(command, &is_output) {
            let program = real_path(&program);
            let stat = Stat::of(&program).ok().flatten();
            let content = stat.and_then(|stat| self.index.content(&program, &stat).ok()?);
            // One that may be run but not read is told by its size and time.
            let unread = || {
                Digest::of(format!("{:?}", stat.map(|it| (it.version.size, it.version.modified))))
            };
            self.add(
                b'r',
                format!("the program {name}"),
                content.map_or_else(unread, |(it, _)| it.blob.digest),
            );
        }
        for name in BUILD_VARIABLES.into_iter().filter(|name| std::env::var_os(name).is_some()) {
            self.add_variable(name);
        }
        self.add_words(b's', "the system", system());
        Ok(())
    }

    fn add_sources(&mut self, has_named_inputs: bool) -> Result<()> {
        let (selection @ Selection { workspace, .. }, targets) =
            (self.selection, self.targets.clone());
        let listing = Listing::of(workspace);
        // A restore leaves tracked files as they are, so only the key can tell if those in the paths differ.
        let sources = Sources::new(selection, &listing, self.index, targets.iter());
        for Target { real, .. } in targets.iter().filter(|it| listing.has_tracked(&it.real)) {
            let hash = sources.digest(real, &mut sources.at(real)?)?;
            self.add(b't', format!("what git tracks in {}", workspace.place(real)), hash);
        }
        // If git cannot tell what it ignores, every file counts.
        let listing = Some(listing).filter(Listing::knows_ignored).unwrap_or_default();
        let sources = Sources::new(selection, &listing, self.index, targets.iter());
        let tops = sources.named()?;
        if !tops.is_empty() || has_named_inputs {
            return self.add_directories(&sources, tops);
        }
        // Without a checkout the working directory is the project, unless it is the user's home.
        if !workspace.holds_home(&workspace.root) {
            self.add_directories(&sources, vec![workspace.root.clone()])?;
        }
        // A job in a container often has its home in its work tree.
        let tracked = workspace.work_tree.as_ref().filter(|_| !workspace.is_checkout);
        let listing = tracked.map(|top| Listing::of_tracked(top)).unwrap_or_default();
        let sources = Sources::new(selection, &listing, self.index, targets.iter());
        self.add_directories(&sources, Vec::from_iter(listing.top.clone()))
    }

    fn add_directories(&mut self, sources: &Sources<'_>, mut tops: Vec<PathBuf>) -> Result<()> {
        let mut seen = HashSet::new();
        while let Some(top) = tops.pop() {
            if seen.insert(top.clone()) {
                let mut found = sources.at(&top)?;
                let hash = sources.digest(&top, &mut found)?;
                self.add(
                    b'S',
                    format!("the sources in {}", self.selection.workspace.place(&top)),
                    hash,
                );
                tops.extend(sources.linked(&top, &found));
                let tracked = found
                    .into_iter()
                    .filter(|it| it.is_tracked == Some(true) && it.stat.kind().is_file());
                let tracked = tracked.filter(|it| !sources.is_in_path(&it.path));
                self.tracked.0.extend(
                    tracked.filter_map(|it| Some((self.index.known(&it.stat)?.blob, it.path))),
                );
            }
        }
        Ok(())
    }
}

/// The tracked sources that a key covers, as they were.
#[derive(Default)]
pub(crate) struct Tracked(Vec<(Blob, PathBuf)>);

impl Tracked {
    /// What a command has made while one was edited may belong to neither version.
    pub fn check_unchanged(&self, index: &Index) -> Result<()> {
        self.0.iter().try_for_each(|(blob, path)| {
            let now = Stat::of(path)?.map(|stat| index.content(path, &stat)).transpose()?.flatten();
            match now.is_some_and(|(content, _)| content.blob == *blob) {
                true => Ok(()),
                false => Err(err!(Invalid, "{path:?} has changed while the command ran; if the command writes it, name the inputs with --key-from")),
            }
        })
    }
}

/// A variable, a program or the system that differs between two jobs. Make would not notice, so the one's
/// outputs are no start for the other.
pub(crate) fn changed_setting<'i>(now: &'i [Input], then: &'i [Input]) -> Option<&'i str> {
    let hash_in =
        |inputs: &[Input], name: &str| inputs.iter().find(|it| it.name == name).map(|it| it.hash);
    let differs = |name: &&str| match (hash_in(now, name), hash_in(then, name)) {
        (Some(one), Some(other)) => one != other,
        _ => name.starts_with('$') && !now.is_empty() && !then.is_empty(),
    };
    let names = now.iter().chain(then).map(|input| &*input.name);
    names
        .filter(|name| ["$", "the program ", "the system"].iter().any(|it| name.starts_with(it)))
        .find(differs)
}

/// The distribution and its C library, which compiled files are linked against.
fn system() -> Vec<String> {
    let release = fs::read_to_string("/etc/os-release").unwrap_or_default();
    let names =
        release.lines().filter(|line| line.starts_with("ID=") || line.starts_with("VERSION_ID="));
    names.map(String::from).chain([c_library()]).collect()
}

/// That of the image, which a static build does not run on.
fn c_library() -> String {
    #[cfg(target_env = "gnu")]
    // SAFETY: neither call takes a pointer, and glibc returns a static string that ends in a NUL.
    unsafe {
        if libc::getauxval(libc::AT_BASE) != 0 {
            return std::ffi::CStr::from_ptr(libc::gnu_get_libc_version()).to_string_lossy().into();
        }
    }
    let asked = std::process::Command::new("getconf").arg("GNU_LIBC_VERSION").output();
    let printed = asked.map(|output| output.stdout).unwrap_or_default();
    if let Some(version) = String::from_utf8_lossy(&printed).trim().strip_prefix("glibc ") {
        return version.into();
    }
    // musl's loader is all of musl.
    let files = ["/lib", "/lib64"].into_iter().flat_map(fs::read_dir).flatten().flatten();
    let loaders = files.filter(|file| file.file_name().as_bytes().starts_with(b"ld-"));
    let hashes =
        loaders.flat_map(|file| fs::read(file.path())).map(|it| Digest::of(it).to_string());
    BTreeSet::from_iter(hashes).into_iter().collect()
}
