//! Recording what happened to one key and when, and asking the checker about it.

use std::fmt::{Debug, Write};
use std::sync::Mutex;
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use porcupine_rs::{CheckResult, Model, Operation, check_operations_timeout};

/// Nanoseconds on the wall clock, which the event log and `date` use too.
pub type Time = i64;

pub fn time_of(time: SystemTime) -> Time {
    time.duration_since(UNIX_EPOCH).unwrap().as_nanos() as Time
}

pub fn now() -> Time {
    time_of(SystemTime::now())
}

/// Steps, each of which took effect at some instant between two times.
pub struct History<Step>(Mutex<Vec<(Time, Time, Step)>>);

impl<Step: Copy + Debug> History<Step> {
    pub fn of(steps: &[(Time, Time, Step)]) -> Self {
        Self(Mutex::new(steps.to_vec()))
    }

    pub fn add(&self, from: Time, to: Time, step: Step) {
        self.0.lock().unwrap().push((from, to, step));
    }

    pub fn add_since(&self, from: Time, step: Step) {
        self.add(from, now(), step);
    }

    pub fn add_now(&self, step: Step) {
        self.add_since(now(), step);
    }

    pub fn steps(&self) -> Vec<(Time, Time, Step)> {
        self.0.lock().unwrap().clone()
    }

    pub fn verdict<M: Model<Op = Step>>(&self) -> CheckResult {
        let operation = |(call_time, return_time, op)| Operation::<M> {
            client_id: None,
            call_time,
            return_time,
            op,
            metadata: None,
        };
        let operations = Vec::from_iter(self.steps().into_iter().map(operation));
        check_operations_timeout(&operations, Duration::from_secs(60))
    }

    /// Fails the test unless the history is linearizable, and gives its length.
    pub fn check<M: Model<Op = Step>>(&self, key: &str) -> usize {
        let (verdict, mut steps) = (self.verdict::<M>(), self.steps());
        if verdict != CheckResult::Ok {
            steps.sort_by_key(|&(from, ..)| from);
            let mut listing = String::new();
            for (from, to, step) in &steps {
                let micros = |time| (time - steps[0].0) / 1000;
                writeln!(listing, "{:>9} {:>9} {step:?}", micros(from), micros(to)).unwrap();
            }
            panic!("{verdict:?}: the history of {key}, in microseconds, is\n{listing}");
        }
        steps.len()
    }
}
