//! A git checkout for a job to run in.

use std::path::PathBuf;

use crate::support::{Outcome, Process, Sandbox};

/// `commit TAG` commits all that git does not ignore. `tick` waits until the kernel dates files later than
/// all so far: make cannot order two writes within one tick, with or without a cache.
const PRELUDE: &str = "export GIT_AUTHOR_NAME=test GIT_AUTHOR_EMAIL=test@example.invalid
    export GIT_COMMITTER_NAME=test GIT_COMMITTER_EMAIL=test@example.invalid
    commit() { git add -A; git commit -q --allow-empty -m \"$1\"; git tag \"$1\"; }
    tick() { touch ~/.then; until touch ~/.now.$((++ticks)); test ~/.now.$ticks -nt ~/.then; do :; done; rm ~/.now.*; }";

#[derive(Clone)]
pub struct Checkout {
    pub host: Sandbox,
    pub root: PathBuf,
}

impl Checkout {
    /// A new repository that ignores `ignored`, and whose commit `one` has what `script` makes.
    #[track_caller]
    pub fn new(host: &Sandbox, ignored: &str, script: &str) -> Self {
        let checkout = Self { host: host.clone(), root: host.fresh_path("checkout") };
        host.write(checkout.root.join(".gitignore"), ignored.replace(' ', "\n"));
        checkout.shell(&format!("git init -q; {script}\n commit one")).ok();
        checkout
    }

    /// A fresh clone at another path.
    #[track_caller]
    pub fn clone_at(&self, tag: &str) -> Self {
        let root = self.host.fresh_path("clone");
        self.shell(&format!("git -c advice.detachedHead=false clone -q -b {tag} . {root:?}")).ok();
        Self { root, ..self.clone() }
    }

    pub fn on(&self, host: &Sandbox) -> Self {
        Self { host: host.clone(), ..self.clone() }
    }

    pub fn start(&self, script: &str) -> Process {
        let mut bash = self.host.program("bash");
        self.host.spawn(bash.args(["-ec", &format!("{PRELUDE}\n{script}")]).current_dir(&self.root))
    }

    pub fn shell(&self, script: &str) -> Outcome {
        self.start(script).wait()
    }

    /// What `script` prints, without the lines of `save` and `restore`, as words.
    #[track_caller]
    pub fn words(&self, script: &str) -> String {
        let printed = self.shell(script).ok().stdout;
        let lines = printed.lines().filter(|line| !line.starts_with("trees/"));
        lines.flat_map(str::split_whitespace).collect::<Vec<_>>().join(" ")
    }

    /// The files and symlinks below `paths`.
    #[track_caller]
    pub fn files(&self, paths: &str) -> String {
        self.words(&format!("find {paths} -name .git -prune -o ! -type d -print | sort"))
    }

    #[track_caller]
    pub fn describe(&self, path: &str) -> String {
        self.host.describe(self.root.join(path))
    }

    /// The same checkout for commands that find all programs but git.
    pub fn without_git(&self) -> Self {
        let bin = self.host.fresh_path("bin");
        let link = "for name in bash sh digestfs make cat cp touch mkdir find sort; do ln -s $(command -v $name) $bin; done";
        self.shell(&format!("bin={bin:?}; mkdir $bin; {link}")).ok();
        self.on(&self.host.with_variable("PATH", bin.display()))
    }
}
