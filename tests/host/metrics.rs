//! `--metrics-listen`.

use std::fs::{self, File};
use std::io::{Read, Write};
use std::net::{TcpListener, TcpStream};
use std::time::Duration;

use crate::servers::HttpCache;
use crate::support::{Blob, Mount, Sandbox, eventually};

struct Listener(String);

impl Listener {
    fn start(sandbox: &Sandbox) -> (Mount, Self) {
        let mount = sandbox.mount(&["--metrics-listen", "127.0.0.1:0"]);
        let log = mount.log();
        let address = log.split_once("http://").unwrap().1.split_once('/').unwrap().0;
        (mount, Self(address.to_owned()))
    }

    fn send(&self, request: &str) -> TcpStream {
        let mut stream = TcpStream::connect(&self.0).unwrap();
        stream.set_read_timeout(Some(Duration::from_secs(30))).unwrap();
        // The listener may hang up on a bad request before it has all arrived.
        let _ = stream.write_all(request.as_bytes());
        stream
    }

    fn ask(&self, method: &str, path: &str) -> (u16, String) {
        let request = format!("{method} {path} HTTP/1.1\r\nHost: x\r\nConnection: close\r\n\r\n");
        let mut response = String::new();
        self.send(&request).read_to_string(&mut response).unwrap();
        let (head, body) = response.split_once("\r\n\r\n").unwrap();
        (head[9..12].parse().unwrap(), body.to_owned())
    }

    #[track_caller]
    fn value(&self, name: &str) -> f64 {
        let (page, prefix) = (self.ask("GET", "/metrics").1, format!("digestfs_{name} "));
        let value = page.lines().find_map(|line| line.strip_prefix(&prefix));
        value.unwrap_or_else(|| panic!("no {name} in\n{page}")).parse().unwrap()
    }
}

#[test]
fn metrics_count_what_happened() {
    let test = Sandbox::begin();
    let (mount, listener) = Listener::start(&test);
    let [read, removed, damaged, absent] = [1, 2, 3, 4].map(|seed| Blob::seeded(seed, 1000));
    mount.publish(&read).unwrap();
    test.put(&removed);
    test.put(&damaged);
    assert_eq!(listener.value("published_total"), 3.0);
    assert_eq!(listener.value("published_bytes_total"), 3000.0);

    let _open = File::open(mount.object(&read)).unwrap();
    assert_eq!(listener.value("hits_total"), 1.0);
    assert_eq!(listener.value("hit_bytes_total"), 1000.0);
    eventually("one hold is left", || listener.value("holds") == 1.0);
    let misses = listener.value("misses_total");
    assert!(!mount.serves(&absent));
    assert_eq!(listener.value("misses_total"), misses + 1.0);

    mount.publish(&Blob { bytes: b"wrong".into(), ..absent }).unwrap_err();
    eventually("the rejection is counted", || listener.value("rejections_total") == 1.0);
    test.run(&["rm", &removed.hex]).ok();
    assert_eq!(listener.value("evictions_total{cause=\"request\"}"), 1.0);
    assert_eq!(listener.value("evictions_total{cause=\"max-size\"}"), 0.0);
    test.damage(&damaged.hex);
    assert!(!mount.serves(&damaged));
    assert_eq!(listener.value("quarantines_total"), 1.0);
    assert_eq!(listener.value("objects"), 1.0);
    assert!(listener.value("request_duration_seconds_count{operation=\"open\"}") >= 1.0);
    assert!(listener.ask("GET", "/metrics").1.ends_with("# EOF\n"));
}

#[test]
fn an_outage_shows_in_the_metrics_and_is_no_failure_of_health() {
    let test = Sandbox::begin();
    let (mount, listener) = Listener::start(&test);
    let stopped = HttpCache::start().url();
    test.configure("remote", &stopped);
    test.put(&Blob::of("queued"));
    eventually("the upload fails", || listener.value("remote_errors_total") >= 1.0);
    assert_eq!(listener.value("upload_queue_depth"), 1.0);
    eventually("the remote counts as down", || listener.value("remote_up") == 0.0);
    assert_eq!(listener.ask("GET", "/health"), (200, "ok, but the remote is failing\n".into()));
    mount.unmount();
}

#[test]
fn health_fails_once_the_store_is_gone() {
    let test = Sandbox::begin();
    // Or the daemon would notice too, and leave.
    let (steered, failpoints) = test.steered();
    failpoints.set_background(false);
    let (_mount, listener) = Listener::start(&steered);
    assert_eq!(listener.ask("GET", "/health?probe=1"), (200, "ok\n".into()));
    assert_eq!(listener.ask("HEAD", "/health"), (200, String::new()));
    assert_eq!(listener.ask("GET", "/other").0, 404);
    eventually("the store is removed", || fs::remove_dir_all(&test.store).is_ok());
    assert_eq!(listener.ask("GET", "/health").0, 503);
}

#[test]
fn bad_requests_stop_neither_the_listener_nor_the_mount() {
    let test = Sandbox::begin();
    let (mount, listener) = Listener::start(&test);
    let _silent = listener.send("");
    let with_length = |length: u64| format!("POST / HTTP/1.1\r\nContent-Length: {length}\r\n\r\n");
    for request in
        ["\0\r\n\r\n".into(), "x".repeat(100_000), with_length(5000), with_length(1 << 60)]
    {
        let _unfinished = listener.send(&request);
        // The first may overtake the bad one.
        (0..3).for_each(|_| assert_eq!(listener.ask("GET", "/health").0, 200));
    }
    mount.unmount();
}

#[test]
fn nothing_listens_unless_asked() {
    let test = Sandbox::begin();
    let listens = |mount: &Mount| {
        let process = format!("/proc/{}", mount.worker().pid);
        let read = |table| fs::read_to_string(format!("{process}/net/{table}")).unwrap_or_default();
        let tables = read("tcp") + &read("tcp6");
        fs::read_dir(format!("{process}/fd")).unwrap().any(|fd| {
            let link = fs::read_link(fd.unwrap().path()).unwrap_or_default();
            let inode =
                link.to_str().unwrap().strip_prefix("socket:[").and_then(|s| s.strip_suffix(']'));
            inode.is_some() && tables.lines().any(|row| row.split_whitespace().nth(9) == inode)
        })
    };
    assert!(!listens(&test.mount(&[])));
    assert!(listens(&Listener::start(&test).0));
}

#[test]
fn an_address_that_will_not_do_is_refused_before_mounting() {
    let test = Sandbox::begin();
    let taken = TcpListener::bind("127.0.0.1:0").unwrap();
    for address in [&taken.local_addr().unwrap().to_string(), "127.0.0.1"] {
        test.run(&["mount", "mnt", "--metrics-listen", address]).exits(2).says("a free address");
        assert_eq!(super::mounts_at(test.path("mnt")), 0);
    }
}
