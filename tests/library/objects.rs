//! Opening a store, and putting, reading, holding and removing what is in it.

use std::fs;
use std::io::{self, Read, Seek, SeekFrom};

use digestfs::{Cache, Digest, ErrorKind, Id};

use crate::servers::Fault;
use crate::support::{Blob, MIB, Sandbox};
use crate::{begin, begin_with_remote, evict_all, failure, offer, put, read};

#[test]
fn open_finds_a_store_and_makes_none() {
    let sandbox = Sandbox::begin();
    let error = Cache::open(&sandbox.store).map(drop).unwrap_err();
    assert!(error.to_string().contains(sandbox.store.to_str().unwrap()), "{error}");
    assert!(!sandbox.store.exists());
    sandbox.put(&Blob::of("by the command"));
    let cache = Cache::open(&sandbox.store).unwrap();
    assert_eq!(read(&cache, Digest::of("by the command")), b"by the command");
}

#[test]
fn open_or_create_makes_a_store_once_and_only_where_nothing_is() {
    let (sandbox, cache) = begin();
    let id = put(&cache, "kept");
    assert!(Cache::open_or_create(&sandbox.store).unwrap().has(id).unwrap());
    sandbox.write("occupied/file", "");
    assert_eq!(failure(Cache::open_or_create(sandbox.path("occupied"))), ErrorKind::Invalid);
    assert_eq!(fs::read_dir(sandbox.path("occupied")).unwrap().count(), 1);
}

#[test]
fn put_publishes_and_holds() {
    let ((sandbox, cache), blob) = (begin(), Blob::seeded(1, MIB + 1));
    let hold = cache.put(&blob.bytes[..], None).unwrap();
    assert_eq!(hold.id().to_string(), blob.hex);
    evict_all(&sandbox);
    assert!(sandbox.run(&["get", &blob.hex]).ok().bytes == blob.bytes);
    drop(hold);
    evict_all(&sandbox);
    assert!(!sandbox.stores(&blob));
}

#[test]
fn put_publishes_nothing_of_other_bytes_or_of_a_reader_that_fails() {
    let (sandbox, cache) = begin();
    assert_eq!(failure(cache.put(&b"other"[..], Some(Digest::of("wanted")))), ErrorKind::Mismatch);
    let unreadable = fs::File::open(&sandbox.store).unwrap();
    assert_eq!(failure(cache.put(b"start".chain(unreadable), None)), ErrorKind::Io);
    assert_eq!(sandbox.run(&["ls"]).ok().stdout, "");
    assert!(sandbox.staged_files().is_empty());
}

#[test]
fn put_refuses_what_cannot_fit() {
    let sandbox = Sandbox::begin();
    sandbox.configure("max-size", "1M");
    let cache = Cache::open(&sandbox.store).unwrap();
    assert_eq!(failure(cache.put(io::repeat(1).take(4 << 20), None)), ErrorKind::Full);
}

#[test]
fn put_path_takes_a_file_or_a_directory_and_holds_all_of_it() {
    let (sandbox, cache) = begin();
    let file = cache.put_path(sandbox.write("file", "alone")).unwrap();
    assert_eq!(file.id(), Id::Object(Digest::of("alone")));
    sandbox.write("tree/sub/member", "member");
    let tree = cache.put_path(sandbox.path("tree")).unwrap();
    assert_eq!(tree.id().to_string(), sandbox.with_store("other").put_tree("tree"));
    evict_all(&sandbox);
    assert!(sandbox.stores(&Blob::of("alone")) && sandbox.stores(&Blob::of("member")));
    assert_eq!(failure(cache.put_path(sandbox.path("absent"))), ErrorKind::Io);
}

#[test]
fn an_object_has_a_size_reads_seeks_and_is_held() {
    let (sandbox, cache) = begin();
    let mut object = cache.read(put(&cache, "0123456789").digest()).unwrap();
    evict_all(&sandbox);
    assert!(sandbox.stores(&Blob::of("0123456789")));
    assert_eq!(object.size(), 10);
    assert_eq!(object.seek(SeekFrom::End(-3)).unwrap(), 7);
    assert_eq!(io::read_to_string(&mut object).unwrap(), "789");
    object.rewind().unwrap();
    assert_eq!(io::read_to_string(object).unwrap(), "0123456789");
}

#[test]
fn the_empty_object_is_in_every_store() {
    let (_sandbox, cache) = begin();
    let mut object = cache.read(Digest::EMPTY).unwrap();
    assert_eq!((object.size(), object.seek(SeekFrom::End(0)).unwrap()), (0, 0));
    assert_eq!(io::read_to_string(object).unwrap(), "");
}

#[test]
fn read_counts_and_serves_no_damaged_copy() {
    let (sandbox, cache) = begin();
    let [good, bad] = ["good", "bad"].map(Blob::of);
    [&good, &bad].into_iter().for_each(|blob| sandbox.put(blob));
    assert_eq!(read(&cache, Digest::of("good")), b"good");
    assert_eq!(failure(cache.read(Digest::of("absent"))), ErrorKind::Missing);
    let status = sandbox.status();
    assert_eq!([&status["hits"], &status["misses"]], [1, 1]);
    sandbox.damage(&bad.hex);
    assert_eq!(failure(cache.read(Digest::of("bad"))), ErrorKind::Missing);
}

#[test]
fn read_fetches_once_and_takes_no_wrong_bytes() {
    let (sandbox, cache, server) = begin_with_remote();
    let [good, bad] = ["good", "bad"].map(Blob::of);
    let digest = offer(&server, &good);
    assert_eq!([read(&cache, digest), read(&cache, digest)], [b"good"; 2]);
    assert_eq!(server.count("GET", &good.hex), 1);
    server.fail("GET", &bad.hex, Fault::WrongBytes);
    assert!(cache.read(offer(&server, &bad)).is_err() && !sandbox.stores(&bad));
}

#[test]
fn get_copies_an_object_or_a_tree_or_nothing() {
    let (sandbox, cache) = begin();
    cache.get(put(&cache, "text"), sandbox.path("file")).unwrap();
    assert_eq!(fs::read(sandbox.path("file")).unwrap(), b"text");
    sandbox.write("tree/sub/member", "member");
    let tree = cache.put_path(sandbox.path("tree")).unwrap().id();
    cache.get(tree, sandbox.path("copy")).unwrap();
    sandbox.shell("diff -r tree copy").ok();
    cache.remove(Digest::of("member")).unwrap();
    assert_eq!(failure(cache.get(tree, sandbox.path("partial"))), ErrorKind::Missing);
    assert!(!sandbox.path("partial").exists());
}

#[test]
fn has_wants_all_of_a_tree_and_asks_the_remote_without_fetching() {
    let (sandbox, cache, server) = begin_with_remote();
    sandbox.write("tree/member", "member");
    let tree = cache.put_path(sandbox.path("tree")).unwrap().id();
    assert!(cache.has(tree).unwrap());
    cache.remove(Digest::of("member")).unwrap();
    assert!(!cache.has(tree).unwrap());
    assert!(cache.has(offer(&server, &Blob::of("far")).into()).unwrap());
    // The one entry is that which would lead to a save of the tree.
    assert_eq!((server.count("GET", ""), server.count("GET", "/ac/")), (1, 1));
}

#[test]
fn hold_fetches_and_protects() {
    let ((sandbox, cache, server), blob) = (begin_with_remote(), Blob::of("far"));
    let id = Id::Object(offer(&server, &blob));
    let hold = cache.hold(id).unwrap();
    evict_all(&sandbox);
    assert!(hold.id() == id && sandbox.stores(&blob));
    assert_eq!(failure(cache.hold(Digest::of("absent").into())), ErrorKind::Missing);
    assert_eq!(failure(cache.hold(Id::Tree(id.digest()))), ErrorKind::NotATree);
}

#[test]
fn remove_evicts_what_is_not_in_use() {
    let (sandbox, cache) = begin();
    let (hold, digest) = (cache.put(&b"text"[..], None).unwrap(), Digest::of("text"));
    assert_eq!(failure(cache.remove(digest)), ErrorKind::Busy);
    drop(hold);
    cache.remove(digest).unwrap();
    assert!(!sandbox.stores(&Blob::of("text")));
    assert_eq!(failure(cache.remove(digest)), ErrorKind::Missing);
}

#[test]
fn clones_serve_other_threads() {
    let (_sandbox, cache) = begin();
    let clone = cache.clone();
    let hold = std::thread::spawn(move || clone.put(&b"text"[..], None)).join().unwrap().unwrap();
    assert_eq!(failure(cache.remove(hold.id().digest())), ErrorKind::Busy);
}
