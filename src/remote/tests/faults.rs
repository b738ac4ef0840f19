//! Faults of the server, for both protocols that run over HTTP.

use std::time::Duration;

use futures_util::{StreamExt, stream};

use super::servers::{Fault, Gate};
use super::*;
use super::{FULL, brief};
use crate::ErrorKind::{Refused, Unavailable};
use crate::remote::Source;
use crate::remote::backend::Download;
use crate::remote::retry::{Attempts, Effort};

fn for_both(test: impl Fn(HttpCache, Remote) + Sync) {
    std::thread::scope(|scope| {
        for (server, remote) in [http(), s3()] {
            scope.spawn(|| test(server, remote));
        }
    });
}

#[test]
fn a_passing_fault_is_retried() {
    let statuses = [429, 500, 503].map(Fault::Status);
    for fault in statuses.into_iter().chain([Fault::Hangup, Fault::CutAfter(4)]) {
        for_both(|server, remote| {
            server.take_ranges();
            server.fail_times(1, "GET", "", fault.clone());
            assert_eq!(fetch(&remote, key()).unwrap().unwrap(), BYTES);
            assert_eq!((server.count("GET", ""), remote.outage()), (2, None));
        });
    }
}

#[test]
fn a_retried_upload_starts_again() {
    for_both(|server, remote| {
        server.fail_times(1, "PUT", "", Fault::Status(503));
        remote.put(FULL, key(), Source::Bytes(&[7; 200_000])).unwrap();
        assert!(fetch(&remote, key()).unwrap().unwrap() == [7; 200_000]);
    });
}

#[test]
fn a_lasting_fault_is_an_outage_until_the_remote_answers() {
    for fault in [Fault::Status(500), Fault::Hangup] {
        for_both(|server, remote| {
            server.fail("", "", fault.clone());
            assert_fails(fetch(&remote, key()), Unavailable, &key().to_string());
            assert!(!remote.outage().unwrap().contains(SECRET));
            assert_fails(remote.size(brief(), key()), Unavailable, "is down");
            assert_fails(remote.get(brief(), key(), drain), Unavailable, "is down");
            assert_eq!(server.count("", &key().parts().1.to_string()), 4);

            server.heal();
            remote.probe().unwrap();
            assert_eq!(remote.size(brief(), key()).unwrap(), Some(BYTES.len() as u64));
        });
    }
}

#[test]
fn a_stopped_server_is_an_outage() {
    for_both(|server, remote| {
        drop(server);
        assert_fails(remote.put(FULL, key(), Source::Bytes(BYTES)), Unavailable, "cannot connect");
        assert!(remote.outage().is_some());
    });
}

#[test]
fn a_denial_is_not_retried_and_blocks_nothing_else() {
    for status in [401, 403] {
        for_both(|server, remote| {
            server.fail("", "", Fault::Reply(status, format!("<Code>{SECRET}</Code>")));
            assert_fails(fetch(&remote, key()), Unavailable, "check the");
            assert_fails(remote.size(FULL, key()), Unavailable, "check the");
            let only_reads = status == 403 && !remote.address().to_string().starts_with("s3:");
            let cure = if only_reads { "that may write there" } else { "check the" };
            assert_fails(remote.put(FULL, key(), Source::Bytes(BYTES)), Unavailable, cure);
            // A refused HEAD may be followed by a GET.
            assert!(server.count("", "") <= 4 && server.count("PUT", "") == 1);
            assert_eq!(remote.outage(), None);
        });
    }
}

#[test]
fn an_upload_is_refused_for_good_only_if_no_retry_could_succeed() {
    for (status, kind) in
        [(413, Refused), (405, Unavailable), (501, Unavailable), (507, Unavailable)]
    {
        for_both(|server, remote| {
            server.fail("PUT", "", Fault::Status(status));
            assert_fails(remote.put(FULL, key(), Source::Bytes(BYTES)), kind, &status.to_string());
            assert_eq!((server.count("", ""), remote.outage()), (1, None));
        });
    }
}

#[test]
fn an_object_that_always_fails_is_no_outage() {
    for fault in [Fault::Status(500), Fault::CutAfter(4)] {
        for_both(|server, remote| {
            server.fail("GET", &key().parts().1.to_string(), fault.clone());
            assert_fails(fetch(&remote, key()), Unavailable, &key().to_string());
            assert_eq!(remote.outage(), None);
        });
    }
}

#[test]
fn a_server_that_says_yes_to_everything_is_no_cache() {
    for fault in [Fault::Page, Fault::Reply(200, "yes".into())] {
        for_both(|server, remote| {
            server.fail("", "", fault.clone());
            assert_fails(remote.size(FULL, key()), Unavailable, "sign-in page");
            assert_fails(fetch(&remote, Key::Name(Digest::EMPTY)), Unavailable, "sign-in page");
            assert_fails(
                remote.put(FULL, key(), Source::Bytes(b"yes")),
                Unavailable,
                "sign-in page",
            );
        });
    }
}

#[test]
fn a_cut_body_is_resumed_as_often_as_it_gets_on() {
    // The larger one comes in parallel ranges.
    for size in [8 << 20, (40 << 20) + 1] {
        let mut bytes = vec![0; size];
        fastrand::Rng::with_seed(1).fill(&mut bytes);
        for_both(|server, remote| {
            server.insert(&server.paths()[0], bytes.clone());
            server.take_ranges();
            server.fail("GET", "", Fault::CutAfter(1 << 20));
            assert!(fetch(&remote, key()).unwrap().as_ref() == Some(&bytes));
            assert_eq!(server.count("GET", ""), size.div_ceil(1 << 20));
        });
    }
}

#[test]
fn a_large_object_comes_in_ranges_at_once_or_else_whole() {
    let mut bytes = vec![0; 40 << 20];
    fastrand::Rng::with_seed(1).fill(&mut bytes);
    for takes_ranges in [true, false] {
        for_both(|server, remote| {
            server.insert(&server.paths()[0], bytes.clone());
            let gate = Gate::default();
            std::thread::scope(|scope| {
                if takes_ranges {
                    server.take_ranges();
                    server.fail("GET", "", Fault::HoldAfter(4, gate.clone()));
                    scope.spawn(|| (gate.await_arrivals(5), gate.open()));
                }
                assert!(fetch(&remote, key()).unwrap().as_ref() == Some(&bytes));
            });
        });
    }
}

#[test]
#[ignore = "waits 20 seconds"]
fn a_body_that_drips_is_given_up() {
    for_both(|server, remote| {
        server.insert(&server.paths()[0], vec![0; 1000]);
        server.take_ranges();
        server.fail("GET", "", Fault::Trickle(Duration::from_secs(1)));
        assert_fails(fetch(&remote, key()), Unavailable, "under 1 KiB in 10 seconds");
    });
}

#[test]
fn a_brief_call_gives_up_on_a_silent_or_slow_server() {
    for fault in [Fault::Hold(Gate::default()), Fault::Trickle(Duration::from_millis(200))] {
        let (server, remote) = http();
        server.fail("GET", "", fault);
        assert_fails(remote.get(brief(), key(), drain), Unavailable, "timed out");
        assert!(remote.outage().is_some());
    }
}

#[test]
#[ignore = "waits 20 seconds"]
fn a_stalled_body_is_tried_twice() {
    for_both(|server, remote| {
        server.take_ranges();
        server.fail("GET", "", Fault::HoldAfter(4, Gate::default()));
        assert_fails(fetch(&remote, key()), Unavailable, "timed out");
        assert_eq!(server.count("GET", &key().parts().1.to_string()), 2);
    });
}

#[test]
#[ignore = "waits 20 seconds"]
fn a_stalled_upload_is_given_up() {
    for_both(|server, remote| {
        server.hold("PUT", "");
        assert_fails(remote.put(FULL, key(), Source::Bytes(BYTES)), Unavailable, "stalled");
        assert_eq!(server.count("PUT", ""), 1);
    });
}

#[test]
#[ignore = "waits 28 seconds"]
fn a_slow_download_is_not_cut_off() {
    for_both(|server, remote| {
        server.insert(&server.paths()[0], [7; 9500]);
        server.fail("GET", "", Fault::Pieces(500, Duration::from_millis(1500)));
        assert!(fetch(&remote, key()).unwrap().unwrap() == [7; 9500]);
        assert_eq!(server.count("GET", ""), 1);
    });
}

#[test]
fn no_byte_past_the_announced_length_is_delivered() {
    for_both(|server, remote| {
        server.fail("GET", "", Fault::WrongSize(4));
        assert_eq!(fetch(&remote, key()).unwrap().unwrap(), BYTES[..4]);
    });
}

#[test]
fn a_body_of_another_length_than_announced_fails_and_stays_failed() {
    for (announced, words) in [(4, "longer than"), (400, "ended after")] {
        let ((_server, remote), chunks) = (http(), stream::iter([Ok(BYTES.into())]).boxed());
        let download = Download { size: Some(announced), start: None, takes_ranges: false, chunks };
        let origin = (&remote.link().unwrap().backend, &remote.pace, Key::Name(Digest::EMPTY));
        let mut attempts = Attempts::new(Effort::Full);
        let mut body = Body::new(origin, &mut attempts, download);
        assert_fails(drain(&mut body), Unavailable, words);
        assert_fails(body.next_chunk(), Unavailable, words);
    }
}
