//! Concurrent operations of two mounts and many commands, checked for linearizability.
//!
//! `DIGESTFS_HISTORY_ROUNDS=50 cargo test --test histories -- --nocapture` is the long form, and
//! `DIGESTFS_SEED` picks other choices. The seed fixes each client's choices, not their interleaving.

#[path = "../support/mod.rs"]
mod support;

mod anomalies;
mod history;
mod model;
mod names;
mod objects;
mod remote;

use fastrand::Rng;

const CLIENTS: usize = 6;

/// Runs `round`, which gives the number of steps that it checked, for each seed.
fn rounds(what: &str, round: impl Fn(u64) -> usize) {
    let variable = |name| std::env::var(name).map_or(1, |text| text.parse::<u64>().expect(name));
    let seeds = (variable("DIGESTFS_SEED")..).take(variable("DIGESTFS_HISTORY_ROUNDS") as usize);
    let steps: usize = seeds.inspect(|seed| println!("seed {seed}")).map(round).sum();
    println!("{what}: {steps} steps are linearizable");
}

/// Has all clients, each known by its number, take `turns` turns at the same time.
fn run_clients(seed: u64, turns: usize, turn: impl Fn(usize, &mut Rng) + Sync) {
    let mut rng = Rng::with_seed(seed);
    std::thread::scope(|scope| {
        for client in 0..CLIENTS {
            let (turn, mut rng) = (&turn, rng.fork());
            scope.spawn(move || (0..turns).for_each(|_| turn(client, &mut rng)));
        }
    });
}
