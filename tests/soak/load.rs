//! What the users do, and what each of them checks.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io::{self, ErrorKind, Read, Write};
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::sync::{Arc, Mutex};
use std::thread;
use std::time::{Duration, Instant};

use fastrand::Rng;
use rustix::process::Signal;

use crate::support::{Blob, Crashes, KIB, Mount, Sandbox, close};

/// Nothing is stopped for as long as a second, so an operation that takes this long has hung.
const HUNG: Duration = Duration::from_secs(60);

/// One life of a mount.
pub struct Target {
    root: PathBuf,
    pub is_killed: AtomicBool,
    pub crashes: Crashes,
}

impl Target {
    pub fn of(mount: &Mount) -> Arc<Self> {
        Arc::new(Self {
            root: mount.root.clone(),
            is_killed: AtomicBool::new(false),
            crashes: Crashes::default(),
        })
    }

    fn object(&self, blob: &Blob) -> PathBuf {
        self.root.join("by-digest").join(&blob.hex)
    }
}

pub struct Load {
    pub sandbox: Sandbox,
    pub victim: Mutex<Arc<Target>>,
    pub is_over: AtomicBool,
    pub counts: Mutex<BTreeMap<&'static str, u64>>,
    survivor: Arc<Target>,
    /// Together more than the limit, each with a file to `put`.
    blobs: Vec<(Blob, String)>,
    pinned: Blob,
    /// A tree of the first few blobs, which nothing protects.
    tree: String,
}

const TREE_MEMBERS: usize = 6;

/// Ends the load when it is dropped, so that one thread's failure stops the others.
pub struct Ending<'a>(&'a AtomicBool);

impl Drop for Ending<'_> {
    fn drop(&mut self) {
        self.0.store(true, SeqCst);
    }
}

impl Load {
    pub fn prepare(sandbox: &Sandbox, survivor: &Mount, victim: &Mount) -> Self {
        let sizes = [100, 5 * KIB, 70 * KIB, 300 * KIB, 900 * KIB];
        let blobs = Vec::from_iter((0..150).map(|index| {
            let blob = Blob::seeded(index as u64, sizes[index % sizes.len()]);
            let file = format!("{}/{index}", if index < TREE_MEMBERS { "tree" } else { "files" });
            sandbox.write(&file, &blob.bytes);
            (blob, file)
        }));
        let pinned = Blob::seeded(u64::MAX, 400 * KIB);
        sandbox.run_with_input(&["put", "--pin", "kept", "-"], &pinned.bytes).ok();
        let tree = sandbox.put_tree("tree");
        sandbox.run(&["push"]).ok();
        Self {
            sandbox: sandbox.clone(),
            victim: Mutex::new(Target::of(victim)),
            is_over: AtomicBool::new(false),
            counts: Mutex::default(),
            survivor: Target::of(survivor),
            blobs,
            pinned,
            tree,
        }
    }

    pub fn ending(&self) -> Ending<'_> {
        Ending(&self.is_over)
    }

    pub fn count(&self, what: &'static str) {
        *self.counts.lock().unwrap().entry(what).or_default() += 1;
    }

    pub fn repeat(&self, step: fn(&Self, &mut Rng), mut rng: Rng) {
        let _ending = self.ending();
        while !self.is_over.load(SeqCst) {
            let start = Instant::now();
            step(self, &mut rng);
            assert!(start.elapsed() < HUNG, "an operation took {:?}", start.elapsed());
            assert!(self.sandbox.stores(&self.pinned), "the pinned object is gone");
        }
    }

    /// Only a mount that was killed, or whose worker is killed meanwhile, may give an error.
    pub fn use_a_mount(&self, rng: &mut Rng) {
        let target =
            if rng.bool() { self.survivor.clone() } else { self.victim.lock().unwrap().clone() };
        let (blob, _) = &self.blobs[rng.usize(..self.blobs.len())];
        let scratch = target.root.join(format!("staging/{}", rng.u64(..)));
        let link = target.root.join(format!("refs/{}", rng.u8(..4)));
        let began = target.crashes.now();
        let (what, outcome) = match rng.u8(..16) {
            0..=4 => ("reads", self.read(&target, blob)),
            5..=7 => ("writes", self.write(&target, blob, rng.bool())),
            8 => ("writes", self.write(&target, &Blob::seeded(rng.u64(..), 200), false)),
            9 | 10 => ("renames", rename(&scratch, &target.object(blob), blob)),
            11 => ("wrong writes", write_wrong_bytes(&target, blob)),
            12 => {
                let removed = fs::remove_file(target.object(blob));
                ("unlinks", excusing(removed, &[ErrorKind::NotFound, ErrorKind::ResourceBusy]))
            }
            13 => ("reads by name", excusing(read_by_name(&link), &[ErrorKind::NotFound])),
            14 => ("reads in a tree", self.read_member(&target, rng.usize(..TREE_MEMBERS))),
            _ => {
                let listing = fs::read_dir(target.root.join("by-digest"));
                ("listings", listing.and_then(|mut names| names.try_for_each(|n| n.map(drop))))
            }
        };
        match outcome {
            Ok(()) => self.count(what),
            Err(_) if target.is_killed.load(SeqCst) => {
                self.count("operations on a killed mount");
                thread::sleep(Duration::from_millis(5));
            }
            Err(_) if target.crashes.any_since(began) => self.count("operations in a crash"),
            Err(error) => panic!("{what} of {} in {:?}: {error}", blob.hex, target.root),
        }
    }

    fn check_kept(&self, target: &Target, blob: &Blob) {
        let is_kept = self.sandbox.stores(blob) || target.is_killed.load(SeqCst);
        assert!(is_kept, "{} was removed while it was open", blob.hex);
    }

    fn read(&self, target: &Target, blob: &Blob) -> io::Result<()> {
        let mut file = match File::open(target.object(blob)) {
            Err(error) if error.kind() == ErrorKind::NotFound => return Ok(()),
            opened => opened?,
        };
        let mut bytes = Vec::new();
        file.read_to_end(&mut bytes)?;
        assert!(bytes == blob.bytes, "{} wrong bytes for {}", bytes.len(), blob.hex);
        self.check_kept(target, blob);
        Ok(())
    }

    fn write(&self, target: &Target, blob: &Blob, backwards: bool) -> io::Result<()> {
        let file = File::create(target.object(blob))?;
        let mut pieces = Vec::from_iter(blob.bytes.chunks(64 * KIB).enumerate());
        if backwards {
            pieces.reverse();
        }
        for (index, piece) in pieces {
            file.write_all_at(piece, (index * 64 * KIB) as u64)?;
        }
        file.sync_all()?;
        self.check_kept(target, blob);
        close(file)
    }

    /// The remote has the whole tree, so a member is never missing.
    fn read_member(&self, target: &Target, index: usize) -> io::Result<()> {
        let bytes = fs::read(target.root.join(&self.tree).join(index.to_string()))?;
        assert!(bytes == self.blobs[index].0.bytes, "wrong bytes for member {index}");
        Ok(())
    }

    /// A command may say no, but must not fail unless it is killed.
    pub fn run_a_command(&self, rng: &mut Rng) {
        let (blob, file) = &self.blobs[rng.usize(..self.blobs.len())];
        let (hex, name) = (&*blob.hex, &*rng.u8(..4).to_string());
        let (arguments, may_say_no): (&[&str], bool) = match rng.u8(..14) {
            0..=2 => (&["put", "--expect", hex, file], false),
            3 => (&["put", "--pin", name, file], false),
            4 => (&["put", "--ref", name, file], false),
            5 => (&["put", "tree"], false),
            6 | 7 => (&["get", hex], true),
            8 => (&["rm", hex], true),
            9 => (&["unpin", name], true),
            10 => (&["pin", name, hex, "--ttl", "1s"], true),
            11 => (&["gc", "--max-size", "12M"], false),
            12 => (&["status"], false),
            _ => (&["verify"], false),
        };
        let mut command = self.sandbox.start(arguments);
        let fate = rng.u8(..5);
        if fate < 2 {
            thread::sleep(Duration::from_micros(rng.u64(..30_000)));
            command.signal(if fate == 0 { Signal::KILL } else { Signal::STOP });
        }
        if fate == 1 {
            thread::sleep(Duration::from_millis(rng.u64(..200)));
            command.signal(Signal::CONT);
            self.count("commands stopped");
        }
        let outcome = command.wait();
        match outcome.code {
            -9 if fate == 0 => return self.count("commands killed"),
            1 if may_say_no => {}
            _ if arguments[0] == "get" => {
                assert!(outcome.ok().bytes == blob.bytes, "wrong bytes for {hex}");
            }
            _ => drop(outcome.ok()),
        }
        self.count("commands");
    }
}

fn excusing(outcome: io::Result<()>, kinds: &[ErrorKind]) -> io::Result<()> {
    outcome.or_else(|error| if kinds.contains(&error.kind()) { Ok(()) } else { Err(error) })
}

fn rename(scratch: &Path, object: &Path, blob: &Blob) -> io::Result<()> {
    fs::write(scratch, &blob.bytes)?;
    fs::rename(scratch, object)
}

fn write_wrong_bytes(target: &Target, blob: &Blob) -> io::Result<()> {
    let mut file = File::create(target.object(blob))?;
    file.write_all(&blob.bytes[1..])?;
    let error = close(file).expect_err("wrong bytes were accepted");
    if error.raw_os_error() == Some(libc::EBADMSG) { Ok(()) } else { Err(error) }
}

fn read_by_name(link: &Path) -> io::Result<()> {
    let object = link.with_file_name(fs::read_link(link)?);
    assert!(object.ends_with(Blob::of(fs::read(&object)?).hex), "wrong bytes in {object:?}");
    Ok(())
}
