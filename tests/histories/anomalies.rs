//! Histories that the checker must refuse. Each has a sound twin, which differs in one step.

use porcupine_rs::{CheckResult, Model};

use super::history::{History, Time};
use super::model::ObjectStep::*;
use super::model::{ABSENT, Name, NameStep, Object, REMOTE_VALUE, Test, Value};

type Timed<M> = (Time, Time, <M as Model>::Op);

#[track_caller]
fn tells_apart<M: Model<Op: Copy>>(common: &[Timed<M>], sound: Timed<M>, bad: Timed<M>) {
    let verdict = |last| History::of(&[common, &[last]].concat()).verdict::<M>();
    assert_eq!((verdict(sound), verdict(bad)), (CheckResult::Ok, CheckResult::Illegal));
}

fn write(condition: Test, value: Value) -> NameStep {
    NameStep::Write { condition, value, has_ttl: false }
}

fn read(value: Value) -> NameStep {
    NameStep::Saw(Test::Is(Some(value)))
}

#[test]
fn a_new_value_and_then_an_old_one() {
    let common = [(0, 1, write(ABSENT, 1)), (2, 9, write(Test::Always, 2)), (4, 5, read(2))];
    tells_apart::<Name<false>>(&common, (3, 7, read(1)), (6, 7, read(1)));
}

#[test]
fn a_write_lost_to_a_load() {
    let common = [(0, 5, read(REMOTE_VALUE)), (2, 3, write(Test::Always, 1))];
    tells_apart::<Name<true>>(&common, (6, 7, read(1)), (6, 7, read(REMOTE_VALUE)));
}

#[test]
fn a_write_lost_to_a_refresh() {
    let common = [(0, 1, read(REMOTE_VALUE)), (2, 3, write(Test::Always, 1)), (4, 5, read(1))];
    tells_apart::<Name<true>>(&common, (6, 7, read(1)), (6, 7, read(REMOTE_VALUE)));
}

#[test]
fn two_conditional_writers_that_both_saw_absence() {
    let refused = NameStep::Saw(Test::IsNot(None));
    tells_apart::<Name<true>>(
        &[(0, 5, write(ABSENT, 1))],
        (1, 4, refused),
        (1, 4, write(ABSENT, 2)),
    );
}

#[test]
fn a_name_that_returns_after_it_expired() {
    let lease = NameStep::Write { condition: ABSENT, value: 1, has_ttl: true };
    let common = [(0, 1, lease), (4, 5, NameStep::Saw(ABSENT))];
    tells_apart::<Name<false>>(&common, (2, 3, read(1)), (6, 7, read(1)));
}

#[test]
fn a_read_after_removal() {
    let common = [(0, 1, Publish), (2, 5, Remove)];
    tells_apart::<Object>(&common, (4, 7, Saw(true)), (6, 7, Saw(true)));
}

#[test]
fn an_object_that_is_lost_without_an_event() {
    let common = [(0, 1, Publish), (4, 5, Saw(false))];
    tells_apart::<Object>(&common, (2, 3, Remove), (2, 3, Saw(true)));
}

#[test]
fn two_fetches_in_flight() {
    let common = [(0, 0, DownloadBegins), (4, 4, DownloadEnds)];
    tells_apart::<Object>(&common, (5, 5, DownloadBegins), (3, 3, DownloadBegins));
}

#[test]
fn a_hold_granted_on_what_is_being_evicted() {
    let common = [(0, 1, Publish), (2, 6, Remove), (3, 4, Protect)];
    tells_apart::<Object>(&common, (5, 5, Release), (7, 7, Release));
}
