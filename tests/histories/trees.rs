//! Histories of two trees that share a file. Each is here whole or not at all, and stays while it is in use.

use std::fs::{self, File};

use super::history::{History, now};
use super::model::Object;
use super::model::ObjectStep::*;
use super::objects::unexpected;
use crate::support::Sandbox;

const NAMES: [&str; 2] = ["first", "second"];

fn round(seed: u64) -> usize {
    let sandbox = Sandbox::begin();
    sandbox.configure("sync", "false");
    let trees = NAMES.map(|name| {
        sandbox.write(format!("{name}/shared"), "shared");
        sandbox.write(format!("{name}/sub/own"), name);
        (sandbox.put_tree(name), History::of(&[(0, 0, Publish)]))
    });
    let mounts = [sandbox.mount(&[]), sandbox.mount(&[])];

    super::run_clients(seed, 80, &mounts, |client, rng| {
        let (index, way) = (rng.usize(..NAMES.len()), rng.usize(..2));
        let _calm = (way == 1).then(super::without_crash);
        let (name, (id, history), pin, start) =
            (NAMES[index], &trees[index], client.to_string(), now());
        let record = |step| history.add_since(start, step);
        let root = mounts[way].path(id);
        let read_and_release = || {
            record(Protect);
            assert_eq!(
                ["shared", "sub/own"].map(|it| fs::read_to_string(root.join(it)).unwrap()),
                ["shared", name]
            );
            history.add_now(Release);
        };
        let arguments: &[&str] = match rng.u8(..7) {
            0 | 1 => &["put", name],
            2 | 3 => &["rm", id],
            4 => &["has", id],
            5 => &["pin", &pin, id],
            _ => match File::open(root.join("shared")) {
                Ok(_held) => return read_and_release(),
                Err(error) if error.kind() == std::io::ErrorKind::NotFound => {
                    return record(Saw(false));
                }
                Err(error) => panic!("{error} for {name}"),
            },
        };
        let outcome = sandbox.run(arguments);
        match (arguments[0], outcome.code) {
            ("put", 0) => record(Publish),
            ("rm", 0) => record(Remove),
            ("has", 0) => record(Saw(true)),
            ("pin", 0) => {
                read_and_release();
                sandbox.run(&["unpin", &pin]).ok();
            }
            ("rm", 1) if outcome.stderr.contains("is busy") => {}
            (_, 1) => record(Saw(false)),
            _ => unexpected(arguments, &outcome),
        }
    });

    assert!(trees.iter().flat_map(|(_, history)| history.steps()).any(|(.., step)| step == Remove));
    trees.iter().map(|(id, history)| history.check::<Object>(id)).sum()
}

#[test]
fn trees_are_linearizable() {
    super::rounds("trees", round);
}
