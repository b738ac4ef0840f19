//! A directory with a store in it, a deadline, and a clean-up that also runs after a failure.

use std::ffi::OsStr;
use std::fs;
use std::io::{ErrorKind, Write};
use std::os::unix::fs::PermissionsExt;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError, mpsc};
use std::time::Duration;

use serde_json::Value;

use super::process::{Family, stop_ignoring_signals};
use super::{BINARY, Blob, Outcome, Process, eventually};

/// Tests that cannot be isolated take turns.
static TURN: Mutex<()> = Mutex::new(());

/// One store, as one host would have it.
#[derive(Clone)]
pub struct Sandbox {
    /// Absent until a command makes it.
    pub store: PathBuf,
    /// Added to the environment of every command.
    pub environment: Vec<(String, String)>,
    /// The `digestfs` that commands and mounts run. Scripts always get the one under test.
    pub binary: PathBuf,
    ground: Arc<Ground>,
}

struct Ground {
    root: PathBuf,
    family: Family,
    names: AtomicUsize,
    is_late: Arc<AtomicBool>,
    /// Its end tells the watchdog that the test is over.
    _running: mpsc::Sender<()>,
}

/// Clones of a sandbox can go to other threads. This, which the test itself keeps, cannot.
pub struct Test {
    sandbox: Sandbox,
    _turn: Option<MutexGuard<'static, ()>>,
}

impl std::ops::Deref for Test {
    type Target = Sandbox;

    fn deref(&self) -> &Sandbox {
        &self.sandbox
    }
}

impl std::ops::DerefMut for Test {
    fn deref_mut(&mut self) -> &mut Sandbox {
        &mut self.sandbox
    }
}

impl Sandbox {
    /// Begins a test that has five minutes. For a second store in it, use [`Self::with_store`].
    pub fn begin() -> Test {
        Self::begin_with_deadline(Duration::from_secs(300))
    }

    pub fn begin_with_deadline(deadline: Duration) -> Test {
        let _turn = (!crate::servers::isolate())
            .then(|| TURN.lock().unwrap_or_else(PoisonError::into_inner));
        stop_ignoring_signals();
        let root = tempfile::Builder::new().prefix("digestfs-test-").tempdir().unwrap().keep();
        let root = root.canonicalize().unwrap();
        fs::set_permissions(&root, fs::Permissions::from_mode(0o755)).unwrap();
        let (family, (_running, ended)) = (Family::default(), mpsc::channel());
        let is_late = Arc::new(AtomicBool::new(false));
        let (watched_root, watched, watched_late) = (root.clone(), family.clone(), is_late.clone());
        let test = std::thread::current().name().unwrap_or_default().to_owned();
        std::thread::spawn(move || {
            let is_late = |time| ended.recv_timeout(time) == Err(mpsc::RecvTimeoutError::Timeout);
            if is_late(deadline) {
                // Not eprintln, whose output the test harness would keep to itself.
                let _ = writeln!(std::io::stderr(), "{test} ran out of time");
                watched_late.store(true, Ordering::Relaxed);
                // That ends most waits, and lets the other tests clean up after themselves.
                clean_up(&watched_root, &watched);
                if is_late(Duration::from_secs(120)) {
                    std::process::exit(101);
                }
            }
        });
        let store = root.join("store");
        let ground =
            Arc::new(Ground { root, family, names: AtomicUsize::new(0), is_late, _running });
        Test {
            sandbox: Self { store, environment: Vec::new(), binary: BINARY.into(), ground },
            _turn,
        }
    }

    /// The same sandbox, with commands going to another store or to a mount.
    pub fn with_store(&self, store: impl AsRef<Path>) -> Self {
        Self { store: self.path(store), ..self.clone() }
    }

    /// The same sandbox, with one more variable for its commands.
    pub fn with_variable(&self, name: &str, value: impl ToString) -> Self {
        let mut sandbox = self.clone();
        sandbox.environment.push((name.to_owned(), value.to_string()));
        sandbox
    }

    pub fn path(&self, name: impl AsRef<Path>) -> PathBuf {
        self.ground.root.join(name)
    }

    /// A path that nothing in this test has used.
    pub fn fresh_path(&self, stem: &str) -> PathBuf {
        self.path(format!("{stem}{}", self.ground.names.fetch_add(1, Ordering::Relaxed)))
    }

    /// Writes a file, and makes its directories.
    pub fn write(&self, name: impl AsRef<Path>, bytes: impl AsRef<[u8]>) -> PathBuf {
        let path = self.path(name);
        // A daemon removes a shard that it finds empty.
        eventually("the directory stays", || {
            fs::create_dir_all(path.parent().unwrap()).unwrap();
            match fs::write(&path, &bytes) {
                Err(error) if error.kind() == ErrorKind::NotFound => false,
                written => written.map(|()| true).unwrap(),
            }
        });
        path
    }

    /// Any program, run in the sandbox with `digestfs` on its path and this store as its default.
    pub fn program(&self, program: impl AsRef<OsStr>) -> Command {
        let inherited = std::env::var("PATH").unwrap_or_default();
        let path = format!("{}:{inherited}", Path::new(BINARY).parent().unwrap().display());
        // To search another PATH, `spawn` would fork all of this process's memory.
        let own = self.environment.iter().rfind(|(name, _)| name == "PATH").map(|it| &it.1);
        let mut places =
            std::env::split_paths(own.unwrap_or(&path)).map(|it| it.join(program.as_ref()));
        let mut command =
            Command::new(places.find(|it| it.is_file()).unwrap_or(program.as_ref().into()));
        command.arg0(program);
        command
            .env_clear()
            .envs([("PATH", &*path), ("LC_ALL", "C")])
            .env("HOME", &self.ground.root);
        command.env("DIGESTFS_STORE", &self.store).envs(self.environment.iter().cloned());
        command.current_dir(&self.ground.root).stdin(Stdio::null());
        command
    }

    pub fn command(&self, arguments: &[&str]) -> Command {
        let mut command = self.program(&self.binary);
        command.args(arguments);
        command
    }

    pub fn spawn(&self, command: &mut Command) -> Process {
        Process::spawn(command, &self.ground.family)
    }

    /// Has a process that is no child, such as a daemon in the background, killed at the end.
    pub fn adopt(&self, pid: u32) {
        self.ground.family.adopt(pid);
    }

    /// Starts `digestfs` with these arguments.
    pub fn start(&self, arguments: &[&str]) -> Process {
        self.spawn(&mut self.command(arguments))
    }

    /// Runs `digestfs` with these arguments.
    pub fn run(&self, arguments: &[&str]) -> Outcome {
        self.start(arguments).wait()
    }

    pub fn run_with_input(&self, arguments: &[&str], input: impl AsRef<[u8]>) -> Outcome {
        let path = self.write(self.fresh_path("input"), input);
        let input = fs::File::open(&path).unwrap();
        fs::remove_file(path).unwrap();
        self.spawn(self.command(arguments).stdin(input)).wait()
    }

    /// Runs a script under `sh -e`.
    pub fn shell(&self, script: &str) -> Outcome {
        self.spawn(self.program("sh").args(["-ec", script])).wait()
    }

    /// It leaves the upload queued.
    #[track_caller]
    pub fn put(&self, blob: &Blob) {
        self.run_with_input(&["put", "--no-wait", "--expect", &blob.hex, "-"], &blob.bytes).ok();
    }

    /// Removes an object that was just closed. On a busy machine, a mount hears of that after `rm` has given up.
    #[track_caller]
    pub fn remove_once_closed(&self, blob: &Blob) {
        eventually("the mount lets go", || self.run(&["rm", &blob.hex]).code == 0);
    }

    /// Stores a directory, and gives its ID. It leaves the upload queued.
    #[track_caller]
    pub fn put_tree(&self, directory: impl AsRef<Path>) -> String {
        self.run(&["put", "--no-wait", directory.as_ref().to_str().unwrap()])
            .ok()
            .stdout
            .trim_start_matches('\\')[..70]
            .into()
    }

    /// As [`Self::put_tree`], so that each member goes up under its own key too.
    #[track_caller]
    pub fn put_loose_tree(&self, directory: impl AsRef<Path>) -> String {
        self.run(&["put", "--no-wait", "--loose", directory.as_ref().to_str().unwrap()]).ok().stdout
            [..70]
            .into()
    }

    /// Marks the queued objects as a build tool's outputs are, which may be evicted while they wait.
    pub fn let_uploads_be_evicted(&self) {
        for entry in fs::read_dir(self.store.join("uploads")).unwrap() {
            let entry = fs::File::open(entry.unwrap().path()).unwrap();
            entry.set_modified(std::time::UNIX_EPOCH).unwrap();
        }
    }

    /// A line for `path` and each entry below it: its name, kind, mode, time, and target or digest.
    #[track_caller]
    pub fn describe(&self, path: impl AsRef<Path>) -> String {
        let script = r"find . -printf '%p %y %m %T@ %l\n' | sort; find . -type f -exec sha256sum {} + | sort";
        let mut command = self.program("sh");
        self.spawn(command.args(["-ec", script]).current_dir(self.path(path))).wait().ok().stdout
    }

    #[track_caller]
    pub fn configure(&self, key: &str, value: &str) {
        self.run(&["config", key, value]).ok();
    }

    /// Where the store keeps an object.
    pub fn object_file(&self, hex: &str) -> PathBuf {
        self.store.join("cas").join(&hex[..2]).join(hex)
    }

    /// Whether the object's file is in the store.
    pub fn stores(&self, blob: &Blob) -> bool {
        self.object_file(&blob.hex).is_file()
    }

    /// Flips one bit of the stored copy, in place.
    pub fn damage(&self, hex: &str) {
        use std::os::unix::fs::FileExt;
        let file = fs::File::options().read(true).write(true).open(self.object_file(hex)).unwrap();
        let (middle, mut byte) = (file.metadata().unwrap().len() / 2, [0]);
        file.read_exact_at(&mut byte, middle).unwrap();
        file.write_all_at(&[byte[0] ^ 1], middle).unwrap();
    }

    #[track_caller]
    pub fn status(&self) -> Value {
        self.run(&["status", "--json"]).ok().json()
    }

    #[track_caller]
    pub fn events(&self) -> Vec<Value> {
        self.run(&["events", "--json"]).ok().json_lines()
    }

    /// The events of one kind, such as `removed`.
    #[track_caller]
    pub fn events_of(&self, kind: &str) -> Vec<Value> {
        self.events().into_iter().filter(|event| event["event"] == kind).collect()
    }

    /// The files in the store's staging area, apart from the daemons' notes on themselves.
    pub fn staged_files(&self) -> Vec<PathBuf> {
        let files =
            fs::read_dir(self.store.join("staging")).unwrap().map(|entry| entry.unwrap().path());
        files
            .filter(|path| path.extension().is_none_or(|end| end != "mount" && end != "server"))
            .collect()
    }
}

/// The mount points at or below `root`, the latest first.
pub(super) fn mounts_below(root: &Path) -> Vec<PathBuf> {
    let table =
        String::from_utf8_lossy(&fs::read("/proc/thread-self/mounts").unwrap()).into_owned();
    let points = table.lines().rev().filter_map(|line| line.split(' ').nth(1));
    points
        .map(|point| PathBuf::from(point.replace("\\040", " ")))
        .filter(|point| point.starts_with(root))
        .collect()
}

pub(super) fn detach(mount_point: &Path) {
    if rustix::mount::unmount(mount_point, rustix::mount::UnmountFlags::DETACH).is_err() {
        let _ = Command::new("fusermount3").arg("-uzq").arg(mount_point).status();
    }
}

/// A loop device that was set up by `mount -o loop` goes with its mount.
fn clean_up(root: &Path, family: &Family) {
    family.kill_all();
    mounts_below(root).iter().for_each(|point| detach(point));
    if mounts_below(root).is_empty() {
        let _ = fs::remove_dir_all(root);
    }
}

impl Drop for Test {
    fn drop(&mut self) {
        clean_up(&self.ground.root, &self.ground.family);
        let is_late = self.ground.is_late.load(Ordering::Relaxed);
        assert!(!is_late || std::thread::panicking(), "the test ran out of time");
    }
}
