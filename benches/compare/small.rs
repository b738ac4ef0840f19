//! Many small files: reading them, building against them, and storing them.

use std::fs::{self, File};
use std::io::Write;
use std::path::{Path, PathBuf};

use rustix::thread::{CpuSet, sched_getaffinity, sched_getcpu, sched_setaffinity};

use crate::support::{Blob, KIB, Sandbox};
use crate::timing::{can_run, report, rounds, timed};
use crate::work::{PeerMount, quiesce, read_all, small_files, walk_and_read};

const FILES: u64 = 5_000;

pub fn reads(sandbox: &Sandbox) {
    let source = sandbox.path("source");
    let files = small_files(&source, FILES);
    let tree = sandbox.put_tree(&source);
    let below = |root: &Path| Vec::from_iter(files.iter().map(|(path, _)| root.join(path)));
    // A pass to warm the caches, then three that count.
    let warm = |paths: &[PathBuf]| {
        read_all(paths);
        (0..3).map(|_| read_all(paths)).sum::<std::time::Duration>() / 3
    };
    let bare = below(&source);

    let tree_mount = sandbox.mount(&["--tree", &tree]);
    let in_tree = below(&tree_mount.root);
    let [ours, disk] = rounds(21, [&mut || warm(&in_tree), &mut || warm(&bare)]);
    report("Warm 4 KiB files, tree mount", &ours, "ext4", &disk, Some(1.25));

    if can_run("Tree mounts", &["buildbox-fuse"]) {
        let buildbox = buildbox_mounter(sandbox, &tree);
        let peer = buildbox();
        let in_peer = below(&peer.root);
        let [ours, theirs] = rounds(21, [&mut || warm(&in_tree), &mut || warm(&in_peer)]);
        report("Warm 4 KiB files, tree mount", &ours, "buildbox-fuse", &theirs, Some(1.0));

        let first = |root: &Path| {
            timed(|| assert_eq!(walk_and_read(root, &mut [0; 128 * KIB]), FILES as usize))
        };
        let [ours, theirs] = rounds(
            9,
            [&mut || first(&sandbox.mount(&["--tree", &tree]).root), &mut || {
                first(&buildbox().root)
            }],
        );
        report(
            "First listing and reading of 5,000 files",
            &ours,
            "buildbox-fuse",
            &theirs,
            Some(0.5),
        );
    }

    let (mount, flat) = (sandbox.mount(&[]), sandbox.path("flat"));
    let named = |root: &Path| Vec::from_iter(files.iter().map(|(_, blob)| root.join(&blob.hex)));
    let (objects, bare) = (named(&mount.path("by-digest")), named(&flat));
    files.iter().zip(&bare).for_each(|((_, blob), path)| drop(sandbox.write(path, &blob.bytes)));
    quiesce();
    let [ours, disk] = rounds(11, [&mut || warm(&objects), &mut || warm(&bare)]);
    report("Warm 4 KiB objects, by-digest/", &ours, "ext4", &disk, Some(7.0));
    on_one_core(|| {
        let mount = sandbox.mount(&[]);
        let objects = named(&mount.path("by-digest"));
        let [ours, disk] = rounds(11, [&mut || warm(&objects), &mut || warm(&bare)]);
        report("The same, with reader and daemon on one core", &ours, "ext4", &disk, None);
    });
    if can_run("Warm 4 KiB objects, by-digest/", &["bindfs"]) {
        let peer = PeerMount::start(
            sandbox,
            sandbox.program("bindfs").args(["-f", "-o", "kernel_cache"]).arg(&flat),
        );
        let in_peer = named(&peer.root);
        let [ours, theirs] = rounds(11, [&mut || warm(&objects), &mut || warm(&in_peer)]);
        report("Warm 4 KiB objects, by-digest/", &ours, "bindfs", &theirs, Some(1.0));
    }
}

/// Runs `work`, and the processes that it starts, where no request has to wake another core.
fn on_one_core(work: impl FnOnce()) {
    let (all, mut one) = (sched_getaffinity(None).unwrap(), CpuSet::new());
    one.set(sched_getcpu());
    sched_setaffinity(None, &one).unwrap();
    work();
    sched_setaffinity(None, &all).unwrap();
}

/// Gives buildbox-fuse the store's own files, under the names that it expects.
pub fn buildbox_mounter(sandbox: &Sandbox, tree: &str) -> impl Fn() -> PeerMount {
    let cas = sandbox.path("buildbox");
    for line in sandbox.run(&["ls"]).ok().stdout.lines() {
        let shard = cas.join("objects").join(&line[..2]);
        fs::create_dir_all(&shard).unwrap();
        fs::hard_link(sandbox.object_file(&line[..64]), shard.join(&line[2..64])).unwrap();
    }
    let root = tree.trim_start_matches("trees/");
    let size = fs::metadata(sandbox.object_file(root)).unwrap().len();
    let arguments =
        [format!("--local={}", cas.display()), format!("--input-digest-value={root}/{size}")];
    move || PeerMount::start(sandbox, sandbox.program("buildbox-fuse").args(&arguments))
}

pub fn build(sandbox: &Sandbox) {
    const WORK: &str = "C build against mounted headers, warm";
    if !can_run(WORK, &["gcc"]) {
        return;
    }
    let headers = [
        "stdio",
        "stdlib",
        "string",
        "math",
        "pthread",
        "signal",
        "unistd",
        "netdb",
        "sys/socket",
        "sys/stat",
    ];
    let includes = headers.map(|header| format!("#include <{header}.h>\n")).concat();
    for unit in 0..20 {
        let body = format!(
            "int print{unit}(const char *text) {{ return printf(\"%f\", sqrt(strlen(text) + {unit})); }}\n"
        );
        sandbox.write(format!("unit{unit}.c"), format!("{includes}{body}"));
    }
    sandbox.write("unit.c", "int main(void) { return 0; }\n");
    sandbox.shell("cp -rL /usr/include include || test -f include/stdio.h").ok();
    let mount = sandbox.mount(&["--tree", &sandbox.put_tree("include")]);
    let compile = |headers: &Path| {
        let script = format!(
            "gcc -O2 -nostdinc -isystem \"$(gcc -print-file-name=include)\" -isystem {0}/$(gcc -dumpmachine) \
             -isystem {0} unit*.c -lm -o program",
            headers.display()
        );
        timed(|| sandbox.shell(&script).ok())
    };
    let bare = sandbox.path("include");
    compile(&mount.root);
    quiesce();
    let [ours, disk] = rounds(21, [&mut || compile(&mount.root), &mut || compile(&bare)]);
    report(WORK, &ours, "ext4", &disk, Some(1.03));
}

pub fn put(sandbox: &Sandbox) {
    let source = sandbox.path("source");
    let files = small_files(&source, 10_000);
    let mut put = || {
        quiesce();
        timed(|| sandbox.with_store(sandbox.fresh_path("store")).put_tree(&source))
    };
    let mut by_hand = || {
        let target = sandbox.fresh_path("by-hand");
        fs::create_dir(&target).unwrap();
        let (directory, draft) = (File::open(&target).unwrap(), target.join("draft"));
        quiesce();
        timed(|| {
            for (path, _) in &files {
                let (blob, mut file) =
                    (Blob::of(fs::read(source.join(path)).unwrap()), File::create(&draft).unwrap());
                file.write_all(&blob.bytes).and_then(|()| file.sync_all()).unwrap();
                fs::rename(&draft, target.join(blob.hex))
                    .and_then(|()| directory.sync_all())
                    .unwrap();
            }
        })
    };
    let [ours, theirs] = rounds(5, [&mut put, &mut by_hand]);
    report(
        "Durable put of 10,000 small files",
        &ours,
        "a loop that syncs each",
        &theirs,
        Some(1.0 / 3.0),
    );

    let [smaller, larger] = [20_000, 200_000].map(|count| {
        let source = sandbox.fresh_path("source");
        small_files(&source, count);
        source
    });
    let put_and_mount = |source: &Path| {
        let sandbox = sandbox.with_store(sandbox.fresh_path("store"));
        quiesce();
        timed(|| {
            walk_and_read(
                &sandbox.mount(&["--tree", &sandbox.put_tree(source)]).root,
                &mut [0; 128 * KIB],
            )
        })
    };
    let [larger, smaller] =
        rounds(1, [&mut || put_and_mount(&larger), &mut || put_and_mount(&smaller)]);
    report("Put, mount and read a tree of 200,000 files", &larger, "20,000 files", &smaller, None);
}
