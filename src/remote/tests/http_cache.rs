use super::FULL;
use super::servers::Fault;
use super::*;
use crate::ErrorKind::{Refused, Unavailable};
use crate::remote::Source;

fn authorizations(server: &HttpCache) -> Vec<Option<String>> {
    server
        .requests()
        .iter()
        .map(|request| request.header("authorization").map(Into::into))
        .collect()
}

#[test]
fn the_urls_login_comes_before_the_token() {
    let server = HttpCache::start();
    for address in [server.url(), server.url().replace("://", "://a:b%2F@")] {
        remote(&address, &[("DIGESTFS_TOKEN", "token\n")]).probe().unwrap();
    }
    assert_eq!(
        authorizations(&server),
        [Some("Bearer token".into()), Some("Basic YTpiLw==".into())]
    );
}

#[test]
fn a_malformed_token_is_named() {
    let server = HttpCache::start();
    let remote = remote(&server.url(), &[("DIGESTFS_TOKEN", "hunter2\nmore")]);
    assert_fails(remote.probe(), Unavailable, "DIGESTFS_TOKEN");
}

#[test]
fn credentials_stay_with_their_origin() {
    let ((server, remote), other) = (http(), HttpCache::start());
    server.fail("", &key().to_string(), Fault::Redirect(307, "/moved".into()));
    server.fail("", "/moved", Fault::Redirect(308, format!("{}/first", other.url())));
    other.fail("", "/first", Fault::Redirect(307, "/second".into()));

    remote.put(FULL, key(), Source::Bytes(BYTES)).unwrap();
    assert_eq!(other.entry("/second").unwrap(), BYTES);
    assert_eq!(fetch(&remote, key()).unwrap().unwrap(), BYTES);
    assert!(authorizations(&server).iter().all(Option::is_some));
    assert_eq!(authorizations(&other), [const { None }; 6]);
    assert!(!format!("{:?}", other.requests()).contains(SECRET));
}

#[test]
fn an_upload_sent_to_a_login_page_is_not_a_success() {
    let (server, remote) = http();
    server.insert("/login", "welcome");
    server.fail("PUT", "/cas/", Fault::Redirect(303, "/login".into()));
    assert_fails(remote.put(FULL, key(), Source::Bytes(BYTES)), Unavailable, "303");
}

#[test]
fn a_redirect_loop_ends() {
    let (server, remote) = http();
    server.fail("", "", Fault::Redirect(302, format!("/again?{SECRET}")));
    assert_fails(fetch(&remote, key()), Unavailable, "too many redirects");
}

#[test]
fn a_server_need_not_announce_lengths() {
    let (server, remote) = http();
    server.fail("", "", Fault::NoLength);
    assert_eq!(remote.size(FULL, key()).unwrap(), Some(BYTES.len() as u64));
    assert_eq!(fetch(&remote, key()).unwrap().unwrap(), BYTES);
}

#[test]
fn bazel_remotes_mismatch_is_a_refusal() {
    for words in ["checksums don't match. Expected a, found b", "error: expected hash a, got b"] {
        let (server, remote) = http();
        server.fail("PUT", "", Fault::Reply(500, words.into()));
        assert_fails(remote.put(FULL, key(), Source::Bytes(BYTES)), Refused, "do not match");
    }
}

#[test]
fn a_long_body_that_is_cut_is_fetched_again() {
    let ((server, remote), bytes) = (http(), vec![7; 4 << 20]);
    remote.put(FULL, key(), Source::Bytes(&bytes)).unwrap();
    server.fail_times(1, "GET", "", Fault::CutAfter(3 << 20));
    assert!(fetch(&remote, key()).unwrap() == Some(bytes));
    assert_eq!(server.count("GET", ""), 2);
}

#[test]
fn a_strict_webdav_server_is_told_to_make_the_directories() {
    let server = HttpCache::start();
    server.fail_times(1, "PUT", "", Fault::Status(409));
    server.fail("MKCOL", "", Fault::Status(201));
    let remote = remote(&format!("{}/ci", server.url()), &[]);
    remote.put(FULL, key(), Source::Bytes(BYTES)).unwrap();
    let made = server.requests().into_iter().filter(|request| request.method == "MKCOL");
    assert_eq!(Vec::from_iter(made.map(|request| request.target)), ["/ci/", "/ci/cas/"]);
    assert_eq!(fetch(&remote, key()).unwrap().unwrap(), BYTES);
}

#[test]
fn idle_connections_that_the_server_has_dropped_cost_one_try() {
    let (server, remote) = http();
    let gate = server.hold("HEAD", "");
    std::thread::scope(|scope| {
        (0..12).for_each(|_| drop(scope.spawn(|| remote.size(FULL, key()).unwrap())));
        gate.await_arrivals(12);
        gate.open();
    });
    server.heal();
    server.forget_connections();
    assert_eq!(remote.size(brief(), key()).unwrap(), Some(BYTES.len() as u64));
}

#[test]
fn a_resumed_download_keeps_its_route() {
    let (server, remote) = http();
    server.take_ranges();
    server.fail_times(1, "GET", "", Fault::CutAfter(5));
    let policy = FULL.along(crate::route::Route::NONE.through(7));
    assert_eq!(remote.get(policy, key(), drain).unwrap().unwrap(), BYTES);
    let requests = server.requests();
    let routes = Vec::from_iter(requests.iter().map(|request| request.header("digestfs-route")));
    assert!(routes.len() == 2 && routes[0].is_some() && routes[0] == routes[1], "{routes:?}");
}
