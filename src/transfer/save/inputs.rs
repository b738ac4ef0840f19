//! What the hash in a key covers.

use std::collections::{BTreeSet, HashSet};
use std::env::consts::{ARCH, OS};
use std::ffi::{OsStr, OsString};
use std::fs::{self, File};
use std::io::{self, Read};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use super::git::Listing;
use super::paths::Target;
use super::sources::Sources;
use super::{Exclusions, Index, Pattern, Selection};
use crate::digest::{Digest, Hasher};
use crate::error::{Context, Result, err};
use crate::os::real_path;
use crate::transfer::disk::Stat;
use crate::tree::save::Input;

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
const SHELLS: [&str; 5] = ["sh", "bash", "dash", "ash", "zsh"];
/// A pattern with more matches is one input in the manifest, and not one for each file.
const MAX_LISTED: usize = 100;

pub(crate) struct Inputs<'a> {
    selection: &'a Selection,
    index: &'a Index,
    targets: Vec<Target>,
    hasher: Hasher,
    /// A hash of each, by which a later miss can say what differs.
    pub listed: Vec<Input>,
}

impl<'a> Inputs<'a> {
    pub fn new(selection: &'a Selection, index: &'a Index) -> Self {
        let targets = selection.targets(&Exclusions::default());
        let mut inputs =
            Self { selection, index, targets, hasher: Hasher::default(), listed: Vec::new() };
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
        let files_in = |found: PathBuf| match found.is_dir() {
            true => Pattern::all_in(&found).expand(&|path| path.is_file(), &skipped),
            false => vec![found],
        };
        let mut files = Vec::new();
        for path in pattern
            .expand(&|path| path.is_file() || path.is_dir(), &skipped)
            .into_iter()
            .flat_map(files_in)
        {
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
        let Selection { workspace, sources, .. } = self.selection;
        // Without a checkout the working directory is the project, unless it is the user's home.
        if sources.is_empty() && (has_named_inputs || workspace.holds_home(&workspace.root)) {
            return Ok(());
        }
        // If git cannot tell what it ignores, every file counts.
        let listing =
            Some(Listing::of(workspace)).filter(Listing::knows_ignored).unwrap_or_default();
        let found = Sources::new(self.selection, &listing, self.index, self.targets.iter());
        let tops = if sources.is_empty() { vec![workspace.root.clone()] } else { found.named()? };
        let hashes = tops.iter().map(|top| found.digest(top)).collect::<Result<Vec<_>>>()?;
        for (top, hash) in tops.iter().zip(hashes) {
            self.add(b'S', format!("the sources in {}", workspace.place(top)), hash);
        }
        Ok(())
    }
}

/// The programs that `command` runs, as far as it shows, each with the file that it stands for: its first
/// word, what `env` or a shell's `-c` is given, and the interpreters of all those.
fn programs(command: &[OsString], is_output: &dyn Fn(&Path) -> bool) -> Vec<(String, PathBuf)> {
    let words = |text: &str| {
        Vec::from_iter(
            text.split_whitespace().map(|it| OsString::from(it.trim_matches(['"', '\'']))),
        )
    };
    let (mut found, mut pending) = (Vec::<(String, PathBuf)>::new(), vec![command.to_vec()]);
    let mut budget = 0..256;
    while let Some(line) = pending.pop().filter(|_| budget.next().is_some()) {
        // Neither an option, an assignment nor a word of the shell's own names the program.
        let is_prelude = |word: &&OsString| {
            word.as_bytes().starts_with(b"-")
                || word.as_bytes().contains(&b'=') && !Path::new(word).exists()
                || ["exec", "if", "then", "else", "do", "!"].iter().any(|it| word == it)
        };
        let mut rest = line.iter().skip_while(is_prelude);
        let Some((word, program)) =
            rest.next().and_then(|it| Some((it, find_program(it, is_output)?)))
        else {
            continue;
        };
        let name = Path::new(word).file_name().unwrap_or_default().to_string_lossy().into_owned();
        if name == "env" {
            pending.push(rest.cloned().collect());
        } else if SHELLS.contains(&&*name) {
            let is_flag = |word: &&OsString| {
                word.as_bytes().starts_with(b"-") && word.as_bytes().ends_with(b"c")
            };
            let script =
                rest.skip_while(|word| !is_flag(word)).nth(1).map(|it| it.to_string_lossy());
            pending.extend(
                script.unwrap_or_default().split([';', '&', '|', '(', ')', '`', '\n']).map(words),
            );
        }
        if !found.iter().any(|(_, known)| *known == program) {
            pending.extend(interpreter(&program).as_deref().map(words));
            found.push((name, program));
        }
    }
    found
}

/// As `execvp` would find it, though not in a saved path.
fn find_program(word: &OsStr, is_output: &dyn Fn(&Path) -> bool) -> Option<PathBuf> {
    let search = std::env::var_os("PATH").unwrap_or("/bin:/usr/bin".into());
    let candidates = match word.as_bytes().contains(&b'/') {
        true => vec![word.into()],
        false => {
            Vec::from_iter(std::env::split_paths(&search).map(|directory| directory.join(word)))
        }
    };
    let is_program = |path: &PathBuf| {
        path.metadata().is_ok_and(|it| it.is_file() && it.permissions().mode() & 0o111 != 0)
    };
    candidates.into_iter().filter(is_program).find(|path| !is_output(path))
}

/// The rest of a script's `#!` line.
fn interpreter(program: &Path) -> Option<String> {
    let mut start = Vec::new();
    File::open(program).ok()?.take(256).read_to_end(&mut start).ok()?;
    Some(String::from_utf8_lossy(start.strip_prefix(b"#!")?).lines().next()?.to_owned())
}

/// The distribution and its C library, which compiled files are linked against.
fn system() -> Vec<String> {
    let release = fs::read_to_string("/etc/os-release").unwrap_or_default();
    let names =
        release.lines().filter(|line| line.starts_with("ID=") || line.starts_with("VERSION_ID="));
    #[cfg(target_env = "gnu")]
    // SAFETY: glibc returns a static string that ends in a NUL.
    let library =
        unsafe { std::ffi::CStr::from_ptr(libc::gnu_get_libc_version()) }.to_string_lossy();
    #[cfg(not(target_env = "gnu"))]
    let library = "musl";
    names.map(String::from).chain([library.into()]).collect()
}
