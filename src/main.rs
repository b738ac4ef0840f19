//! The `digestfs` command.

fn main() {}
