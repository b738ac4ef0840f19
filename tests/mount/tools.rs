//! Everyday programs publish, publish again, and fail on wrong bytes.

use std::fs::{self, File};
use std::os::unix::fs::FileExt;
use std::path::Path;
use std::sync::Arc;

use super::helpers::names;
use crate::support::{Blob, KIB, MIB, Outcome, Sandbox, eventually};

/// `script` makes `$DST` from the file `$SRC`.
fn run(sandbox: &Sandbox, script: &str, source: &str, destination: &Path) -> Outcome {
    sandbox.with_variable("SRC", source).with_variable("DST", destination.display()).shell(script)
}

fn check_in(sandbox: &Sandbox, script: &str) {
    let mount = sandbox.mount(&[]);
    for (seed, name) in [(1, "right"), (2, "wrong")] {
        // With a hole in the middle and one at the end, for the tools that keep those.
        let (file, data) =
            (File::create(sandbox.path(name)).unwrap(), Blob::seeded(seed, 99 * KIB));
        file.set_len(3 * MIB as u64).unwrap();
        for offset in [0, MIB as u64] {
            file.write_all_at(&data.bytes, offset).unwrap();
        }
    }
    let plain = sandbox.path("plain");
    run(sandbox, script, "right", &plain).ok();
    let blob = Blob::of(fs::read(plain).unwrap());
    let produce = |source| run(sandbox, script, source, &mount.object(&blob));

    assert!(produce("wrong").code > 0, "wrong bytes were taken for a new digest");
    assert!(!mount.serves(&blob) && !sandbox.stores(&blob));
    for _ in ["new", "existing"] {
        produce("right").ok();
        assert!(mount.serves(&blob));
        eventually("the writer's hold has ended", || {
            sandbox.status()["holders"] == serde_json::json!([])
        });
    }
    assert_eq!(names(mount.path("by-digest")).last(), Some(&blob.hex));
    assert!(produce("wrong").code > 0, "wrong bytes were taken for an existing digest");
    // Some of the tools unlink first, so it may be a miss, but never their bytes.
    assert_eq!(mount.serves(&blob), sandbox.stores(&blob));
    mount.unmount();
    assert!(sandbox.staged_files().is_empty());
    sandbox.run(&["verify"]).ok();
}

macro_rules! tools {
    ($($(#[$attribute:meta])* $name:ident: $script:expr;)*) => {$(
        #[test]
        $(#[$attribute])*
        fn $name() {
            check_in(&Sandbox::begin(), $script);
        }
    )*};
}

tools! {
    cp: "cp --sparse=never $SRC $DST";
    cp_archive: "cp -a $SRC $DST";
    cp_sparse: "cp --sparse=always $SRC $DST";
    mv_from_another_filesystem: "cp $SRC moved; mv -f moved $DST";
    install: "install -m 755 $SRC $DST";
    tee: "tee $DST < $SRC > /dev/null";
    dd: "dd if=$SRC of=$DST bs=64k";
    dd_with_fsync: "dd if=$SRC of=$DST bs=64k conv=fsync,sparse";
    cat_under_sh: "cat $SRC > $DST";
    #[ignore = "needs bash"]
    cat_under_bash: "bash -c 'cat $SRC > $DST'";
    #[ignore = "needs dash"]
    cat_under_dash: "dash -c 'cat $SRC > $DST'";
    #[ignore = "needs rsync"]
    rsync: "rsync -a $SRC $DST";
    #[ignore = "needs tar"]
    tar: "mkdir -p packed; cp $SRC packed/${DST##*/}; tar -cf packed.tar -C packed ${DST##*/}
          tar -xf packed.tar -C ${DST%/*}";
    #[ignore = "needs zstd"]
    zstd: "zstd -qf $SRC -o $DST";
    #[ignore = "needs ld and ld.gold"]
    ld_gold: "ld -r -b binary -o input.o $SRC; ld.gold -shared -o $DST input.o";
    #[ignore = "needs python3"]
    python_copy2: "python3 -c 'import shutil, sys; shutil.copy2(*sys.argv[1:])' $SRC $DST";
}

/// As [`check_in`], with the sandbox's files served at `$URL`.
fn check_download(script: &str) {
    let sandbox = Sandbox::begin();
    let server = Arc::new(tiny_http::Server::http("127.0.0.1:0").unwrap());
    let (serving, root) = (server.clone(), sandbox.path(""));
    std::thread::spawn(move || {
        for request in serving.incoming_requests() {
            let file = File::open(root.join(&request.url()[1..])).unwrap();
            let _ = request.respond(tiny_http::Response::from_file(file));
        }
    });
    check_in(&sandbox.with_variable("URL", format!("http://{}", server.server_addr())), script);
    server.unblock();
}

#[test]
#[ignore = "needs curl"]
fn curl() {
    check_download("curl -fsS -o $DST $URL/$SRC");
}

#[test]
#[ignore = "needs wget"]
fn wget() {
    check_download("wget -q -O $DST $URL/$SRC");
}
