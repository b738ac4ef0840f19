//! Calls that are under way during a reload.

use std::fs::{self, File};
use std::io::{Read, Write};
use std::net::TcpStream;
use std::os::unix::fs::{FileExt, symlink};
use std::thread;

use rustix::process::Signal;

use crate::servers::HttpCache;
use crate::support::{Answer, Blob, Client, MIB, Relative, Sandbox, close, eventually};

#[test]
fn calls_that_wait_for_the_remote_are_passed_on_as_often_as_it_takes() {
    let (sandbox, remote) = (Sandbox::begin(), HttpCache::start());
    let [opened, pinned, held, member, killed] =
        [1, 2, 3, 4, 5].map(|seed| Blob::seeded(seed, MIB));
    let other = sandbox.with_store("other");
    other.configure("remote", &remote.url());
    other.write("tree/member", &member.bytes);
    let tree = other.put_tree("tree");
    [&opened, &pinned, &held, &killed].into_iter().for_each(|blob| other.put(blob));
    other.run(&["push"]).ok();
    sandbox.configure("remote", &remote.url());
    let mounts = [sandbox.mount(&[]), sandbox.mount(&["--tree", &tree])];
    let gate = remote.hold("GET", "/cas/");

    let mut fetch = sandbox.with_store(&mounts[0].root).start(&["fetch", &held.hex]);
    let mut doomed = sandbox.spawn(sandbox.program("cat").arg(mounts[0].object(&killed)));
    thread::scope(|scope| {
        let open = scope.spawn(|| mounts[0].serves(&opened));
        let pin = scope
            .spawn(|| symlink(format!("../by-digest/{}", pinned.hex), mounts[0].path("pins/x")));
        let read = scope.spawn(|| fs::read(mounts[1].path("member")));
        gate.await_arrivals(5);
        for _ in 0..2 {
            mounts
                .each_ref()
                .map(|mount| mount.start_reload())
                .iter_mut()
                .for_each(|it| drop(it.wait().ok()));
        }
        doomed.signal(Signal::KILL);
        doomed.wait().exits(-9);
        assert!(!open.is_finished() && !pin.is_finished() && !read.is_finished());
        gate.open();
        assert!(open.join().unwrap() && read.join().unwrap().unwrap() == member.bytes);
        pin.join().unwrap().unwrap();
    });
    fetch.wait().ok();
    assert!(sandbox.stores(&pinned) && sandbox.stores(&held));
    eventually("the abandoned downloads are gone", || sandbox.staged_files().is_empty());
}

/// The failpoint holds the first worker's thread for good, so only the next can have answered.
#[test]
fn every_kind_of_call_that_can_be_run_again_is() {
    let test = Sandbox::begin();
    let (sandbox, failpoints) = test.steered();
    let (mount, target) = (sandbox.mount(&[]), Blob::of("target"));
    sandbox.put(&target);
    let object = mount.object(&Blob::of("x")).display().to_string();
    let link = format!("../by-digest/{}", target.hex);
    let calls = [
        ("symlink", format!("ln -s {link} refs/a")),
        ("rename", "mv refs/a refs/b".into()),
        ("readdir", "test $(ls refs) = b".into()),
        ("unlink", "rm refs/b; test ! -L refs/b".into()),
        ("flush", "printf x | dd of=staging/x status=none".into()),
        (
            "getxattr",
            format!("getfattr -n user.checksum.sha256 staging/x | grep -q {}", Blob::of("x").hex),
        ),
        ("link", format!("ln staging/x {object}; test -f {object}")),
        (
            "fsync",
            format!("printf x | dd of={object} conv=fsync status=none; cmp staging/x {object}"),
        ),
    ];
    for (operation, script) in calls {
        let pause = failpoints.pause(&format!("deferred-{operation}"));
        let mut caller =
            sandbox.spawn(sandbox.program("sh").args(["-ec", &script]).current_dir(&mount.root));
        pause.wait_until_reached();
        mount.reload().ok();
        caller.wait().ok();
    }
}

#[test]
fn a_rename_that_has_been_sent_round_once_is_not_sent_round_again() {
    let test = Sandbox::begin();
    let (sandbox, failpoints) = test.steered();
    let (mount, blob) = (sandbox.mount(&[]), Blob::seeded(1, 20 * MIB));
    let (file, pause) =
        (File::create(mount.path("staging/x")).unwrap(), failpoints.pause("deferred-rename"));
    let mut reload = sandbox.spawn(
        sandbox
            .program("sh")
            .args(["-c", "until [ -e go ]; do sleep 0.01; done; exec digestfs reload $0"])
            .arg(&mount.root),
    );
    // Backwards and still open, so that nothing is hashed yet.
    for (index, piece) in blob.bytes.chunks(MIB).enumerate().rev() {
        file.write_all_at(piece, (index * MIB) as u64).unwrap();
    }
    thread::scope(|scope| {
        let rename = scope.spawn(|| fs::rename(mount.path("staging/x"), mount.object(&blob)));
        pause.wait_until_reached();
        sandbox.write("go", "");
        reload.wait().ok();
        rename.join().unwrap().unwrap();
    });
}

#[test]
fn a_call_that_has_changed_something_is_finished_while_others_are_served() {
    let test = Sandbox::begin();
    let (sandbox, failpoints) = test.steered();
    let (mount, blob) = (sandbox.mount(&[]), Blob::of("removed once"));
    sandbox.put(&blob);
    let (unlinked, winding) =
        (failpoints.pause("object-unlinked"), failpoints.pause("winding-down"));
    let mut remover = sandbox.spawn(sandbox.program("rm").arg(mount.object(&blob)));
    unlinked.wait_until_reached();
    let mut reload = mount.start_reload();
    winding.wait_until_reached();
    // It comes back only if it has found that it must wait.
    let winding = (0..600).fold(winding, |winding, _| {
        let winding = winding.resume_until_next();
        while !winding.is_reached() {
            assert!(reload.is_running());
        }
        winding
    });
    fs::read_dir(mount.path("staging")).unwrap().count();
    drop((winding, unlinked));
    remover.wait().ok();
    reload.wait().ok();
    assert_eq!(sandbox.events_of("removed").len(), 1);
}

#[test]
fn a_writer_on_its_way_back_to_an_existing_object_finds_its_own_file() {
    let test = Sandbox::begin();
    let (sandbox, failpoints) = test.steered();
    let (mount, blob) = (sandbox.mount(&[]), Blob::of("exists"));
    sandbox.put(&blob);
    assert!(mount.serves(&blob));
    let diverted = failpoints.pause("open");
    let mut writer =
        sandbox.spawn(sandbox.program("dd").arg(format!("of={}", mount.object(&blob).display())));
    diverted.wait_until_reached();
    // The old worker's last answer sends the writer round again.
    let redirected = failpoints.pause("readers-interrupted");
    let mut reload = mount.start_reload();
    redirected.wait_until_reached();
    drop((redirected, diverted));
    reload.wait().ok();
    writer.wait().ok();
    assert!(mount.serves(&blob));
}

#[test]
fn http_connections_go_on_and_a_stalled_one_holds_up_nothing() {
    let sandbox = Sandbox::begin();
    let mount = sandbox.mount(&["--listen", "127.0.0.1:0", "--metrics-listen", "127.0.0.1:0"]);
    let (client, blob) = (Client::of(&mount.log(), &sandbox.token(&[])), Blob::seeded(1, MIB));
    let metrics = mount
        .log()
        .split_once("metrics are at http://")
        .unwrap()
        .1
        .split('/')
        .next()
        .unwrap()
        .to_owned();
    let (metrics, path) =
        (Client { address: metrics, headers: String::new() }, format!("/cas/{}", blob.hex));
    let mut stalled = client.begin_put(&path, MIB);
    stalled.write_all(&blob.bytes[..MIB - 1]).unwrap();
    let (mut idle, _silent) = (
        TcpStream::connect(&client.address).unwrap(),
        TcpStream::connect(&metrics.address).unwrap(),
    );
    let head = format!("HEAD {path} HTTP/1.1\r\nHost: x\r\n{}\r\n", client.headers);
    idle.write_all(head.as_bytes()).and_then(|()| idle.read(&mut [0; 1000])).unwrap();
    eventually("the upload has begun", || !sandbox.staged_files().is_empty());

    for _ in 0..2 {
        mount.reload().ok();
    }
    assert_eq!(sandbox.status()["servers"].as_array().unwrap().len(), 1);
    assert_eq!(client.get(&path), None);
    metrics.ask("GET", "/metrics").is(200).says("digestfs_worker_crashes_total 0");
    stalled.write_all(&blob.bytes[MIB - 1..]).unwrap();
    Answer::read(stalled).is(200);
    // `reload` does not wait until the old worker has heard that it is to retire.
    eventually("the old worker announces the connection's end", || {
        let mut answer = [0; 1000];
        let len = idle.write_all(head.as_bytes()).and_then(|()| idle.read(&mut answer)).unwrap();
        let answer = String::from_utf8_lossy(&answer[..len]);
        assert!(answer.starts_with("HTTP/1.1 200"), "{answer}");
        answer.contains("connection: close")
    });
    eventually("the old workers have left", || {
        Relative::children_of(mount.daemon.pid()).len() == 2
    });

    for worker in Relative::children_of(mount.daemon.pid()) {
        worker.signal(Signal::KILL);
        worker.wait();
    }
    assert!(client.get(&path).unwrap() == blob.bytes);
    metrics.ask("GET", "/metrics").is(200);
    assert_eq!(sandbox.status()["worker_crashes"], 2);
    mount.unmount();
    assert!(
        fs::read_dir(sandbox.store.join("staging")).unwrap().all(|it| it
            .unwrap()
            .path()
            .extension()
            .unwrap()
            == "server")
    );
}

#[test]
fn a_signal_to_the_worker_alone_is_no_crash() {
    let sandbox = Sandbox::begin();
    let (mount, blob) = (sandbox.mount(&[]), Blob::of("goes on"));
    let (mut file, worker) = (File::create(mount.object(&blob)).unwrap(), mount.worker());
    worker.signal(Signal::TERM);
    worker.wait();
    file.write_all(&blob.bytes).and_then(|()| close(file)).unwrap();
    assert_eq!(sandbox.status()["worker_crashes"], 0);
}
