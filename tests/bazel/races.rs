//! A load or refresh is held open with the remote's answer in hand, while the name changes.
//!
//! The remote forgets the name meanwhile, so only the held answer can bring the late value.

use std::fs;
use std::thread;

use super::entries::{EXPIRED, Entry, STALE};
use crate::servers::HttpCache;
use crate::support::{Blob, Sandbox, eventually};

const REF: Entry = Entry::Ref("name");
const ACTION: Entry = Entry::Action("key");

#[derive(Clone, Copy, PartialEq)]
enum Transfer {
    Load,
    Refresh,
}

#[derive(Clone, Copy, PartialEq)]
enum Meanwhile {
    Nothing,
    Write,
    /// A write that also reaches the remote, and so is no longer marked as local.
    UploadedWrite,
    Removal,
    /// Leaves the name as absent as the load found it.
    WriteAndRemoval,
    Expiry,
}

fn race(entry: Entry, transfer: Transfer, meanwhile: Meanwhile) {
    let (test, server) = (Sandbox::begin(), HttpCache::start());
    let (sandbox, failpoints) = test.steered();
    let [old, late, local] = ["old", "late", "local"].map(Blob::of);
    sandbox.configure("remote", &server.url());
    // A lookup that waits keeps its directory locked, so the other party has a mount of its own.
    let (loader, other) = (sandbox.mount(&["--bazel"]), sandbox.mount(&["--bazel"]));
    let write_with_ttl = |value: &Blob| {
        sandbox.run_with_input(&["put", "--ref", "name", "--ttl", "1h", "-"], &value.bytes).ok();
    };
    if transfer == Transfer::Refresh {
        // The control has a time to live as well, which has not run out.
        match entry {
            Entry::Ref(_) => write_with_ttl(&old),
            Entry::Action(_) => entry.write(&sandbox, &other, &old),
        }
        sandbox.run(&["push"]).ok();
        failpoints.set_clock_ahead(STALE);
    }
    entry.offer(&server, &late);

    let is_served_stale = transfer == Transfer::Refresh && entry == ACTION;
    let pause = failpoints.pause("name-loaded");
    let answer = thread::scope(|scope| {
        let asker = scope.spawn(|| entry.read(&loader));
        pause.wait_until_reached();
        failpoints.set_background(false);
        server.remove(&entry.url_path());
        if is_served_stale {
            eventually("the stale value is served", || asker.is_finished());
        }
        let remove = || match entry {
            Entry::Ref(name) => drop(sandbox.run(&["ref", "rm", name, "--local"]).ok()),
            Entry::Action(_) => fs::remove_file(entry.path(&other)).unwrap(),
        };
        match meanwhile {
            Meanwhile::Nothing => {}
            Meanwhile::Write => entry.write(&sandbox, &other, &local),
            Meanwhile::UploadedWrite => {
                entry.write(&sandbox, &other, &local);
                sandbox.run(&["push"]).ok();
            }
            Meanwhile::Removal if transfer == Transfer::Load => {
                // Only a name that the remote has can be removed before it is loaded.
                entry.offer(&server, &late);
                remove();
                server.remove(&entry.url_path());
            }
            Meanwhile::Removal => remove(),
            Meanwhile::WriteAndRemoval => {
                entry.write(&sandbox, &other, &local);
                remove();
                server.remove(&entry.url_path());
            }
            Meanwhile::Expiry => {
                if transfer == Transfer::Load {
                    write_with_ttl(&local);
                }
                failpoints.set_clock_ahead(EXPIRED);
            }
        }
        let ended = failpoints.pause("load-ended");
        pause.resume();
        ended.wait_until_reached();
        ended.resume();
        asker.join().unwrap()
    });

    let expected = match meanwhile {
        Meanwhile::Nothing => Some(late.hex.clone()),
        Meanwhile::Write | Meanwhile::UploadedWrite => Some(local.hex),
        Meanwhile::Removal | Meanwhile::WriteAndRemoval | Meanwhile::Expiry => None,
    };
    assert_eq!(answer, if is_served_stale { Some(old.hex) } else { expected.clone() });
    assert_eq!([entry.read(&loader), entry.read(&other)], [expected.clone(), expected]);
    if meanwhile == Meanwhile::Expiry {
        // An expired record is absent whatever it holds, so look at it from before its time.
        failpoints.set_clock_ahead(STALE);
        assert!(entry.read(&other).is_some_and(|value| value != late.hex));
    }
}

macro_rules! races {
    ($($name:ident: $entry:ident $transfer:ident $meanwhile:ident;)*) => {$(
        #[test]
        fn $name() {
            race($entry, Transfer::$transfer, Meanwhile::$meanwhile);
        }
    )*};
}

// Action entries have no time to live, and one that is not here yet cannot be unlinked.
races! {
    a_late_load_of_a_ref_is_applied: REF Load Nothing;
    a_load_of_a_ref_yields_to_a_write: REF Load Write;
    a_load_of_a_ref_yields_to_an_uploaded_write: REF Load UploadedWrite;
    a_load_of_a_ref_yields_to_a_removal: REF Load Removal;
    a_load_of_a_ref_yields_to_a_write_and_removal: REF Load WriteAndRemoval;
    a_load_of_a_ref_yields_to_expiry: REF Load Expiry;
    a_late_refresh_of_a_ref_is_applied: REF Refresh Nothing;
    a_refresh_of_a_ref_yields_to_a_write: REF Refresh Write;
    a_refresh_of_a_ref_yields_to_an_uploaded_write: REF Refresh UploadedWrite;
    a_refresh_of_a_ref_yields_to_a_removal: REF Refresh Removal;
    a_refresh_of_a_ref_yields_to_expiry: REF Refresh Expiry;
    a_late_load_of_an_action_is_applied: ACTION Load Nothing;
    a_load_of_an_action_yields_to_a_write: ACTION Load Write;
    a_load_of_an_action_yields_to_a_write_and_removal: ACTION Load WriteAndRemoval;
    a_late_refresh_of_an_action_is_applied: ACTION Refresh Nothing;
    a_refresh_of_an_action_yields_to_a_write: ACTION Refresh Write;
    a_refresh_of_an_action_yields_to_an_uploaded_write: ACTION Refresh UploadedWrite;
    a_refresh_of_an_action_yields_to_a_removal: ACTION Refresh Removal;
}

#[test]
fn a_load_begins_with_its_request_and_not_with_the_answer() {
    for writes in [false, true] {
        let (sandbox, server) = (Sandbox::begin(), HttpCache::start());
        let [late, local] = ["late", "local"].map(Blob::of);
        sandbox.configure("remote", &server.url());
        REF.offer(&server, &late);
        let gate = server.hold("GET", "/ac/");
        let mut asker = sandbox.start(&["ref", "get", "name"]);
        gate.await_arrivals(1);
        if writes {
            sandbox.run_with_input(&["put", "--no-wait", "--ref", "name", "-"], &local.bytes).ok();
        }
        gate.open();
        assert_eq!(asker.wait().ok().stdout.trim(), if writes { local.hex } else { late.hex });
    }
}
