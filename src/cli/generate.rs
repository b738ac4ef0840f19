//! Man pages and shell completions, from the definition of the command line.

use std::fs;
use std::path::Path;

use anyhow::{Context, Result};
use clap::CommandFactory;
use clap_complete::Shell;

use super::YES;
use super::args::Cli;

/// Writes `man/` and `completions/` into `directory`.
pub(super) fn generate(directory: &Path) -> Result<u8> {
    let (man, completions) = (directory.join("man"), directory.join("completions"));
    let write = || {
        fs::create_dir_all(&man)?;
        fs::create_dir_all(&completions)?;
        clap_mangen::generate_to(Cli::command(), &man)?;
        [Shell::Bash, Shell::Zsh, Shell::Fish].into_iter().try_for_each(|shell| {
            clap_complete::generate_to(shell, &mut Cli::command(), "digestfs", &completions)
                .map(drop)
        })
    };
    write().with_context(|| format!("cannot write to {directory:?}"))?;
    Ok(YES)
}
