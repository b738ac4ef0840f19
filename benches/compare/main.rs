//! Runs digestfs beside the bare filesystem and its peers, on the same work in the same run.
//!
//! `cargo bench` runs every group, and `cargo bench -- small large` those that are named.
//! docs/performance.md says what each needs.

#[path = "../../tests/servers/mod.rs"]
mod servers;
#[path = "../../tests/support/mod.rs"]
mod support;

mod distance;
mod far;
mod growth;
mod grpc;
mod kernel;
mod large;
mod reload;
mod remote;
mod saves;
mod scale;
mod scopes;
mod small;
mod timing;
mod tools;
mod volumes;
mod work;

use std::time::Duration;

use support::Sandbox;

type Group = (&'static str, fn(&Sandbox));

const GROUPS: [Group; 18] = [
    ("small", small::reads),
    ("kernel", kernel::run),
    ("build", small::build),
    ("put", small::put),
    ("large", large::run),
    ("verify", large::verify),
    ("remote", remote::run),
    ("packs", distance::trees),
    ("distance", distance::objects),
    ("saves", saves::run),
    ("volumes", volumes::run),
    ("scopes", scopes::run),
    ("tools", tools::run),
    ("grpc", grpc::run),
    ("keys", tools::many_keys),
    ("reload", reload::run),
    ("scale", scale::run),
    ("growth", growth::run),
];

fn main() {
    let wanted: Vec<_> = std::env::args().skip(1).filter(|word| !word.starts_with('-')).collect();
    let names = GROUPS.map(|(name, _)| name);
    if let Some(unknown) = wanted.iter().find(|name| !names.contains(&name.as_str())) {
        eprintln!("there is no group {unknown:?}; the groups are {}", names.join(", "));
        std::process::exit(2);
    }
    timing::print_heading();
    for (name, run) in GROUPS {
        if wanted.is_empty() || wanted.iter().any(|wanted| wanted == name) {
            run(&Sandbox::begin_with_deadline(Duration::from_secs(3600)));
        }
    }
}
