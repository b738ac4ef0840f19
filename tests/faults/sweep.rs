//! Running one piece of work again and again, with a fault at each of its disk operations.

use std::collections::HashMap;
use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::time::Duration;

use crate::support::{Blob, Failpoints, Mount, Sandbox, eventually};

const FAULTS: [(i32, &str); 5] = [
    (libc::EIO, "once"),
    (libc::ENOSPC, "once"),
    (libc::EIO, "forever"),
    (libc::ENOSPC, "forever"),
    (0, "kill"),
];

/// The quick form tries one fault at every third point. Three and five have no common factor, so
/// fifteen seeds in a row try everything.
const QUICK_STRIDE: usize = 3;

pub enum Work<'a> {
    /// The arguments, and the exit codes that claim success.
    Command(&'a [&'a str], &'a [i32]),
    Mounted(&'a dyn Fn(&Mount) -> std::io::Result<()>),
}

pub struct Scenario<'a> {
    /// Fills the store that each run gets a copy of.
    pub prepare: &'a dyn Fn(&Sandbox),
    pub work: Work<'a>,
    /// Whether the store shows that the work is done.
    pub is_done: &'a dyn Fn(&Sandbox) -> bool,
    /// Whether `verify` finds damage before the work is done.
    pub starts_damaged: bool,
}

/// Keeps this thread and its children on one core. `verify` then uses one thread, and so does its
/// operations in the same order each time.
pub fn keep_to_one_core() {
    let mut core = rustix::thread::CpuSet::new();
    core.set(rustix::thread::sched_getcpu());
    rustix::thread::sched_setaffinity(None, &core).unwrap();
}

/// A pinned object, which no fault may cost.
fn bystander() -> Blob {
    Blob::of("bystander")
}

/// A copy of the prepared store, and its mount if the work needs one.
struct Run<'a> {
    scenario: &'a Scenario<'a>,
    sandbox: Sandbox,
    failpoints: Failpoints,
    mount: Option<Mount>,
}

impl<'a> Run<'a> {
    fn new(scenario: &'a Scenario, prepared: &Sandbox) -> Self {
        let (sandbox, failpoints) = prepared.with_store("copy").steered();
        prepared.shell("rm -rf copy; cp -a store copy").ok();
        // The copied counts are stale, and correcting them is not the work under test.
        sandbox.status();
        failpoints.set_background(false);
        let mount = matches!(scenario.work, Work::Mounted(_)).then(|| sandbox.mount(&[]));
        Self { scenario, sandbox, failpoints, mount }
    }

    /// Does the work, and gives its complaint if it fails.
    fn work(&self) -> Result<(), String> {
        match self.scenario.work {
            Work::Mounted(work) => work(self.mount.as_ref().unwrap()).map_err(|e| e.to_string()),
            Work::Command(arguments, successes) => {
                let outcome = self.sandbox.run(arguments);
                assert!(!outcome.stderr.contains("panicked"), "{}", outcome.stderr);
                if successes.contains(&outcome.code) {
                    return Ok(());
                }
                let complaint = outcome.stderr + &outcome.stdout;
                assert!(outcome.code == -9 || !complaint.is_empty(), "it failed in silence");
                assert!(outcome.code != 1, "a fault was reported as the answer no: {complaint}");
                Err(complaint)
            }
        }
    }

    fn suffer(mut self, nth: usize, (errno, mode): (i32, &str)) {
        let Scenario { is_done, starts_damaged, .. } = self.scenario;
        self.failpoints.fail_disk(nth, errno, mode);
        let outcome = self.work();
        self.failpoints.heal_disk();
        let log = self.failpoints.disk_log();
        let mut failed =
            log.iter().skip(nth - 1).take(if mode == "forever" { log.len() } else { 1 });
        if outcome.is_ok() {
            assert!(is_done(&self.sandbox), "it claimed success, and the work is not done");
            // A sync that a worker died before is no failed one, and the next worker can make up for it.
            let is_made_up_for = |line| mode == "kill" && log[nth..].contains(line);
            let unsynced = failed.find(|line| line.starts_with("sync") && !is_made_up_for(line));
            assert_eq!(unsynced, None, "it claimed success");
        }
        if let Some(mount) = &mut self.mount {
            assert!(!mount.log().contains("panicked"));
            assert!(outcome.as_ref().is_ok() || !outcome.unwrap_err().contains("No such file"));
            if mode == "kill" {
                mount.kill();
                *mount = self.sandbox.mount(&[]);
            }
        }
        assert!(self.sandbox.stores(&bystander()), "a pinned object is gone");
        if !starts_damaged {
            self.sandbox.run(&["verify"]).ok();
        }

        self.work().expect("it fails on a sound disk too");
        assert!(is_done(&self.sandbox), "the work is not done on a sound disk either");
        self.mount.take().into_iter().for_each(Mount::unmount);
        self.sandbox.run(&["verify"]).ok();
        self.sandbox.run(&["gc"]).ok();
        eventually("no staged file is left", || self.sandbox.staged_files().is_empty());
        assert_eq!(self.sandbox.status()["usage_bytes"], usage_on_disk(&self.sandbox.store));
    }
}

const SHARDED: [&str; 3] = ["cas", "ac", "keys"];

fn usage_on_disk(store: &Path) -> u64 {
    fn below(directory: &Path) -> u64 {
        let entries = fs::read_dir(directory).into_iter().flatten();
        entries.map(|entry| with_all_below(&entry.unwrap().path())).sum()
    }
    fn with_all_below(path: &Path) -> u64 {
        fs::metadata(path).map_or(0, |meta| meta.blocks() * 512) + below(path)
    }
    let bins = ["pins", "refs", "saves", "prefixes", "indexes", "quarantine", "uploads"]
        .map(|bin| with_all_below(&store.join(bin)));
    bins.iter().sum::<u64>() + SHARDED.map(|it| below(&store.join(it))).iter().sum::<u64>()
}

/// The numbers of the operations in `log`. Of the looks at the hundreds of shards that the store
/// does not have, and of the uses of lock files, only the first few count.
fn points(log: &[String], store: &Path) -> Vec<usize> {
    let mut seen = HashMap::new();
    let mut counts = |line: &str| {
        let (verb, path) = line.split_once(" \"").unwrap();
        let path = Path::new(path.trim_end_matches('"'));
        let parent = path.parent().unwrap();
        let is_shard = SHARDED.iter().any(|directory| parent == store.join(directory));
        let is_absent_shard =
            is_shard && !log.iter().any(|other| other.contains(&format!("{}/", path.display())));
        let is_routine = is_absent_shard || parent == store.join("run");
        let times = seen.entry((verb.to_owned(), parent.to_owned())).or_insert(0);
        *times += usize::from(is_routine);
        !is_routine || *times <= 2
    };
    (1..=log.len()).filter(|&nth| counts(&log[nth - 1])).collect()
}

impl Scenario<'_> {
    pub fn sweep(&self) {
        let tries_all = std::env::var_os("DIGESTFS_ALL_FAULTS").is_some();
        let seed = std::env::var("DIGESTFS_SEED").map_or(1, |text| text.parse::<usize>().unwrap());
        let minutes = if tries_all { 60 } else { 10 };
        let prepared = Sandbox::begin_with_deadline(Duration::from_secs(60 * minutes));
        prepared.run_with_input(&["put", "--pin", "bystander", "-"], bystander().bytes).ok();
        (self.prepare)(&prepared);

        let rehearsal = Run::new(self, &prepared);
        assert!(!(self.is_done)(&rehearsal.sandbox));
        rehearsal.failpoints.watch_disk();
        rehearsal.work().unwrap();
        let log = rehearsal.failpoints.disk_log();
        let points = points(&log, &rehearsal.sandbox.store);
        drop(rehearsal);
        assert!(points.len() > 10, "{log:#?}");

        let mut runs = 0;
        let stride = if tries_all { 1 } else { QUICK_STRIDE };
        for (index, &nth) in points.iter().enumerate().skip(seed % stride).step_by(stride) {
            let faults = FAULTS.iter().cycle().skip((index + seed) % FAULTS.len());
            for &fault in faults.take(if tries_all { FAULTS.len() } else { 1 }) {
                let _context = Context(format!("{fault:?} at operation {nth}, {}", log[nth - 1]));
                Run::new(self, &prepared).suffer(nth, fault);
                runs += 1;
            }
        }
        println!("{runs} faults tried, of {} points in {} operations", points.len(), log.len());
    }
}

/// Says which fault a failed check belongs to.
struct Context(String);

impl Drop for Context {
    fn drop(&mut self) {
        if std::thread::panicking() {
            eprintln!("the fault was {}", self.0);
        }
    }
}
