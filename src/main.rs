//! The `digestfs` command.

fn main() -> std::process::ExitCode {
    digestfs::cli::main()
}
