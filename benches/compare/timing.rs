//! Timing contenders in turns, and printing the ratios as a Markdown table.

use std::time::{Duration, Instant};

/// Does the work once, and says how long the part that counts took.
pub type Contender<'a> = &'a mut dyn FnMut() -> Duration;

pub fn timed<T>(work: impl FnOnce() -> T) -> Duration {
    let start = Instant::now();
    let _outcome = work();
    start.elapsed()
}

/// Each contender's seconds in each round. The order rotates, so that none is always first.
pub fn rounds<const N: usize>(count: usize, contenders: [Contender<'_>; N]) -> [Vec<f64>; N] {
    let mut samples = [const { Vec::new() }; N];
    for round in 0..count {
        for turn in (0..N).map(|turn| (turn + round) % N) {
            samples[turn].push(contenders[turn]().as_secs_f64());
        }
    }
    samples
}

/// The least, the median and the most.
fn spread(values: impl Iterator<Item = f64>) -> [f64; 3] {
    let mut sorted: Vec<_> = values.collect();
    sorted.sort_by(f64::total_cmp);
    [sorted[0], sorted[sorted.len() / 2], sorted[sorted.len() - 1]]
}

pub fn print_heading() {
    println!("| Work | Against | Ratio | Range | Times, ms | Target |\n|---|---|---|---|---|---|");
}

/// Prints the median of the ratios within each round.
pub fn report(work: &str, ours: &[f64], against: &str, theirs: &[f64], target: Option<f64>) {
    let [least, median, most] = spread(ours.iter().zip(theirs).map(|(ours, theirs)| ours / theirs));
    let [ours, theirs] = [ours, theirs].map(|times| spread(times.iter().copied())[1] * 1000.0);
    let target = target.map_or(String::new(), |target| verdict(median, target));
    println!(
        "| {work} | {against} | {median:.2} | {least:.2}-{most:.2} | {ours:.1} / {theirs:.1} | {target} |"
    );
}

pub fn report_memory(work: &str, mebibytes: f64, target: Option<f64>) {
    let target = target.map_or(String::new(), |target| verdict(mebibytes, target));
    println!("| {work} | | {mebibytes:.0} MiB | | | {target} |");
}

pub fn report_count(work: &str, count: usize, target: Option<usize>) {
    let target = target.map_or(String::new(), |target| verdict(count as f64, target as f64));
    println!("| {work} | | {count} | | | {target} |");
}

pub fn report_share(work: &str, bytes: u64, against: &str, whole: u64, target: f64) {
    let share = bytes as f64 / whole as f64;
    println!("| {work} | {against} | {share:.2} | | | {} |", verdict(share, target));
}

fn verdict(figure: f64, target: f64) -> String {
    format!("{target:.2}, {}", if figure <= target { "met" } else { "missed" })
}

/// Whether all of `programs` are on the path. If not, says that `work` was not run.
pub fn can_run(work: &str, programs: &[&str]) -> bool {
    let path = std::env::var_os("PATH").unwrap_or_default();
    let is_missing =
        |program: &&&str| !std::env::split_paths(&path).any(|dir| dir.join(program).is_file());
    let missing = programs.iter().find(is_missing);
    missing
        .inspect(|program| println!("| {work} | not run: {program} is not on PATH | | | | |"))
        .is_none()
}
