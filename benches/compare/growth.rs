//! A busy host: each job at one size and at ten times that. Work must grow no faster than the job.

use std::fs;
use std::thread::sleep;
use std::time::{Duration, Instant};

use crate::support::{Blob, KIB, Mount, Process, Sandbox, eventually};
use crate::timing::{report, rounds, timed};

/// The most that ten times the size may cost, with room for noise.
const FLAT: f64 = 2.0;
const LINEAR: f64 = 12.0;

/// Does the job once, and says what that cost.
type Job = Box<dyn FnMut() -> Duration>;
/// The work, with `N` for its size; the smaller size; the target; and what sets the job up.
type Row = (&'static str, usize, f64, fn(Sandbox, usize) -> Job);

const ROWS: [Row; 9] = [
    ("put into a full cache beside N pinned trees of 500 files", 20, LINEAR, put_beside_pins),
    ("put into a full cache in an outage, N queued", 2_000, FLAT, put_in_outage),
    ("CPU of gc beside N pins and a lease that is renewed", 500, LINEAR, gc_beside_lease),
    ("Evicting 500 objects beside N held trees", 40, LINEAR, evict_beside_holds),
    ("CPU of a mount in an idle second, N pinned files fill 97%", 500, FLAT, idle_mount),
    ("One dd for each of N MiB of a scratch file", 8, LINEAR, piecewise_writes),
    ("Killing a job that closes a sparse file of N MiB", 800, FLAT, kill_in_close),
    ("ls refs/ of N refs to trees", 20, LINEAR, list_refs),
    ("ref set with a remote, beside N refs", 2_000, FLAT, set_ref),
];

pub fn run(sandbox: &Sandbox) {
    let fresh = || {
        let sandbox = sandbox.with_store(sandbox.fresh_path("store"));
        sandbox.configure("sync", "false");
        sandbox
    };
    for (work, size, target, prepare) in ROWS {
        let [mut small, mut large] = [size, 10 * size].map(|size| prepare(fresh(), size));
        let [large, small] = rounds(3, [&mut *large, &mut *small]);
        let work = work.replace(" N ", &format!(" {} ", 10 * size));
        report(&work, &large, &size.to_string(), &small, Some(target));
    }

    let sandbox = fresh();
    pin_many(&sandbox, 5_000);
    let [mut renewed, mut quiet] = [true, false].map(|renew| gc(sandbox.clone(), renew));
    let [renewed, quiet] = rounds(3, [&mut *renewed, &mut *quiet]);
    let work = "CPU of gc beside 5000 pins and a lease that is renewed";
    report(work, &renewed, "no renewals", &quiet, Some(2.0));
}

fn unique(size: usize) -> Blob {
    Blob::seeded(fastrand::u64(..), size)
}

/// Places objects by hand, which is much quicker than publishing each.
fn place(sandbox: &Sandbox, count: usize) -> Vec<Blob> {
    let blobs = Vec::from_iter((0..count).map(|_| unique(16)));
    blobs.iter().for_each(|blob| drop(sandbox.write(sandbox.object_file(&blob.hex), &blob.bytes)));
    blobs
}

/// Places a tree of new files, and gives its ID.
fn place_tree(sandbox: &Sandbox, files: usize) -> String {
    let field = |key: u8, body: &[u8]| [&[key, body.len() as u8], body].concat();
    let entry = |(index, blob): (usize, &Blob)| {
        let digest = [field(0x0a, blob.hex.as_bytes()), vec![0x10, blob.bytes.len() as u8]];
        let name = field(0x0a, format!("{index:06}").as_bytes());
        field(0x0a, &[name, field(0x12, &digest.concat())].concat())
    };
    let root = Blob::of(Vec::from_iter(place(sandbox, files).iter().enumerate().flat_map(entry)));
    sandbox.write(sandbox.object_file(&root.hex), &root.bytes);
    format!("trees/{}", root.hex)
}

/// Sets the limit so that what is there takes `percent` of it.
fn fill_to(sandbox: &Sandbox, percent: u64) {
    let usage = sandbox.status()["usage_bytes"].as_u64().unwrap();
    sandbox.configure("max-size", &(usage * 100 / percent).to_string());
}

/// A `put` that has to evict, each time.
fn put_when_full(sandbox: Sandbox) -> Job {
    Box::new(move || {
        place(&sandbox, 50);
        fill_to(&sandbox, 100);
        timed(|| sandbox.put(&unique(16 * KIB)))
    })
}

fn put_beside_pins(sandbox: Sandbox, trees: usize) -> Job {
    for index in 0..trees {
        sandbox.run(&["pin", &index.to_string(), &place_tree(&sandbox, 500)]).ok();
    }
    put_when_full(sandbox)
}

/// A remote that is down, since its directory is not there.
fn lose_remote(sandbox: &Sandbox) {
    sandbox.configure("remote", &format!("file://{}", sandbox.path("absent/remote").display()));
}

fn put_in_outage(sandbox: Sandbox, queued: usize) -> Job {
    lose_remote(&sandbox);
    for blob in place(&sandbox, queued) {
        sandbox.write(sandbox.store.join(format!("uploads/object-{}", blob.hex)), "");
    }
    // A queue may take only half of the cache. Its objects are the oldest, so eviction must pass them.
    place(&sandbox, 2 * queued);
    fill_to(&sandbox, 100);
    Box::new(move || timed(|| (0..10).for_each(|_| sandbox.put(&unique(64 * KIB)))))
}

/// The processor time of all threads that the mount's worker has now.
fn cpu(mount: &Mount) -> Duration {
    let threads = fs::read_dir(mount.worker().proc("task")).unwrap();
    let stats = threads.filter_map(|it| fs::read_to_string(it.ok()?.path().join("schedstat")).ok());
    stats.map(|stat| Duration::from_nanos(stat.split(' ').next().unwrap().parse().unwrap())).sum()
}

/// The processor time of the children that have been waited for.
fn cpu_of_children() -> Duration {
    // SAFETY: all zeros is a valid `rusage`, which the call fills in.
    let usage = unsafe {
        let mut usage: libc::rusage = std::mem::zeroed();
        libc::getrusage(libc::RUSAGE_CHILDREN, &mut usage);
        usage
    };
    let times = [usage.ru_utime, usage.ru_stime];
    times.iter().map(|time| Duration::new(time.tv_sec as u64, time.tv_usec as u32 * 1000)).sum()
}

fn pin_many(sandbox: &Sandbox, pins: usize) {
    sandbox.run_with_input(&["put", "--pin", "first", "-"], "pinned").ok();
    let pin = |name: &str| sandbox.store.join("pins").join(name);
    (1..pins).for_each(|index| _ = fs::copy(pin("first"), pin(&index.to_string())).unwrap());
}

fn gc_beside_lease(sandbox: Sandbox, pins: usize) -> Job {
    pin_many(&sandbox, pins);
    gc(sandbox, true)
}

fn gc(sandbox: Sandbox, renew: bool) -> Job {
    Box::new(move || {
        place(&sandbox, 2_000);
        let script = "while digestfs pin lease $0 --ttl 1h; do sleep 0.05; done";
        let mut renewals = sandbox.program("sh");
        renewals.args(["-c", script, &Blob::of("pinned").hex]);
        let _renewer = renew.then(|| sandbox.spawn(&mut renewals));
        let before = cpu_of_children();
        sandbox.run(&["gc", "--max-size", "1"]).ok();
        cpu_of_children() - before
    })
}

fn evict_beside_holds(sandbox: Sandbox, trees: usize) -> Job {
    let cache = digestfs::Cache::open(&sandbox.store).unwrap();
    let hold = |_| cache.hold(place_tree(&sandbox, 2).parse().unwrap()).unwrap();
    let holds = Vec::from_iter((0..trees).map(hold));
    Box::new(move || {
        let _kept = &holds;
        place(&sandbox, 500);
        timed(|| sandbox.run(&["gc", "--max-size", "1"]).ok())
    })
}

fn idle_mount(sandbox: Sandbox, files: usize) -> Job {
    sandbox.run(&["pin", "most", &place_tree(&sandbox, files)]).ok();
    fill_to(&sandbox, 97);
    let mount = sandbox.mount(&[]);
    sleep(Duration::from_secs(1));
    Box::new(move || {
        let before = cpu(&mount);
        sleep(Duration::from_secs(1));
        cpu(&mount).saturating_sub(before)
    })
}

fn in_mount(sandbox: &Sandbox, mount: &Mount, script: &str) -> Process {
    sandbox.spawn(sandbox.program("sh").current_dir(&mount.root).args(["-ec", script]))
}

fn piecewise_writes(sandbox: Sandbox, mebibytes: usize) -> Job {
    let mount = sandbox.mount(&[]);
    let script = format!(
        "for i in $(seq 0 {}); do
            dd if=/dev/zero of=staging/pieces bs=1M count=1 seek=$i conv=notrunc status=none
        done
        rm staging/pieces",
        mebibytes - 1
    );
    Box::new(move || timed(|| in_mount(&sandbox, &mount, &script).wait().ok()))
}

fn kill_in_close(sandbox: Sandbox, mebibytes: usize) -> Job {
    Box::new(move || {
        // A daemon of its own, which is not still hashing the last round's file.
        let mount = sandbox.mount(&[]);
        let mut job =
            in_mount(&sandbox, &mount, &format!("exec truncate -s {mebibytes}M staging/x"));
        let has_its_size = |file: &std::path::PathBuf| file.metadata().is_ok_and(|it| it.len() > 0);
        eventually("the file has its size", || sandbox.staged_files().iter().any(has_its_size));
        sleep(Duration::from_millis(20));
        let killed = Instant::now();
        job.child.kill().unwrap();
        job.wait();
        let took = killed.elapsed();
        drop(mount);
        sandbox.run(&["gc"]).ok();
        // Less than this is the scheduler's noise.
        took.max(Duration::from_millis(10))
    })
}

fn list_refs(sandbox: Sandbox, refs: usize) -> Job {
    for index in 0..refs {
        sandbox.run(&["ref", "set", &index.to_string(), &place_tree(&sandbox, 100)]).ok();
    }
    Box::new(move || {
        let mount = sandbox.mount(&[]);
        timed(|| in_mount(&sandbox, &mount, "ls refs").wait().ok())
    })
}

fn set_ref(sandbox: Sandbox, refs: usize) -> Job {
    let target = Blob::of("target");
    sandbox.put(&target);
    let (cache, id) = (digestfs::Cache::open(&sandbox.store).unwrap(), target.hex.parse().unwrap());
    for index in 0..refs {
        cache.set_ref(&digestfs::Name::new(index.to_string()).unwrap(), id, None).unwrap();
    }
    let remote = sandbox.fresh_path("remote");
    fs::create_dir(&remote).unwrap();
    sandbox.configure("remote", &format!("file://{}", remote.display()));
    sandbox.status();
    let set = move || drop(sandbox.run(&["ref", "set", &unique(8).hex, &target.hex]).ok());
    Box::new(move || timed(|| (0..20).for_each(|_| set())))
}
