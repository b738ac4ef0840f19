//! `--help`, with the commands grouped by the job that they do.

use std::fmt::Write;

use clap::{Command, CommandFactory};

use super::args::Cli;

const GROUPS: [(&str, &[&str]); 5] = [
    ("Objects by digest", &["mount", "put", "get", "has", "ls", "rm", "fetch", "ref"]),
    ("Toolchains in place, with put DIR and mount --tree", &["pin", "unpin", "pins", "hold"]),
    ("Saved directories", &["cached", "save", "restore", "key"]),
    ("Build tools' caches", &["serve", "env", "token", "go-cache"]),
    (
        "Running the host",
        &[
            "status", "summary", "why", "events", "config", "gc", "verify", "push", "reload",
            "unmount",
        ],
    ),
];

/// The command line, for printing its help. clap itself has one heading for all commands.
pub(super) fn grouped() -> Command {
    let (cli, mut groups) = (Cli::command(), String::new());
    let header = *cli.get_styles().get_header();
    for (title, names) in GROUPS {
        let commands = names.iter().filter_map(|name| cli.find_subcommand(name)).zip(0..);
        let group = Command::new("").max_term_width(100).disable_help_subcommand(true);
        let group = group
            .subcommands(commands.map(|(command, place)| command.clone().display_order(place)));
        let table = group.help_template("{subcommands}").render_help();
        let _ = writeln!(groups, "{header}{title}:{header:#}\n{}", table.ansi());
    }
    cli.help_template(format!(
        "{{about-with-newline}}\n{{usage-heading}} {{usage}}\n\n{groups}{header}Options:{header:#}\n{{options}}{{after-help}}"
    ))
}
