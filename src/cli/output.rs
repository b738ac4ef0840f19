//! Printing: lines, JSON, progress and the log.

use std::fmt::Display;
use std::io::{self, Write};
use std::os::unix::ffi::OsStrExt;
use std::{ffi::OsStr, time::Duration};

use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};

use crate::id::Id;
use crate::progress::Progress;

/// `DIGESTFS_LOG` takes the filters of `env_logger`, such as `debug`.
pub(super) fn start_logging(is_daemon: bool) {
    // fuser warns of every optional operation that is left to the kernel.
    let filter = if is_daemon { "error,digestfs=info" } else { "error,digestfs=warn" };
    let mut logger =
        env_logger::Builder::from_env(env_logger::Env::new().filter_or("DIGESTFS_LOG", filter));
    if is_daemon {
        logger.format_target(false);
    } else {
        logger.format(|out, record| writeln!(out, "digestfs: {}", record.args()));
    }
    logger.init();
}

/// Writes a line to standard error, if that can be written to.
pub(super) fn note(line: impl Display) {
    let _ = writeln!(io::stderr(), "{line}");
}

pub(super) fn stdout() -> io::BufWriter<io::Stdout> {
    io::BufWriter::new(io::stdout())
}

pub(super) fn json_line(out: &mut impl Write, value: &impl serde::Serialize) -> io::Result<()> {
    serde_json::to_writer(&mut *out, value)?;
    writeln!(out)
}

pub(super) fn print_json(value: &impl serde::Serialize) -> io::Result<()> {
    let mut out = stdout();
    json_line(&mut out, value)?;
    out.flush()
}

/// A line as `sha256sum` writes it, which escapes a name that would not stay on one.
pub(super) fn sum_line(out: &mut impl Write, id: Id, name: &OsStr) -> io::Result<()> {
    let escaped: Vec<u8> = (name.as_bytes().iter())
        .flat_map(|byte| match byte {
            b'\\' => b"\\\\",
            b'\n' => b"\\n",
            b'\r' => b"\\r",
            _ => std::slice::from_ref(byte),
        })
        .copied()
        .collect();
    write!(out, "{}{id}  ", if escaped.len() == name.len() { "" } else { "\\" })?;
    out.write_all(&escaped)?;
    writeln!(out)
}

/// A bar on standard error, if that is a terminal. It goes when this is dropped.
pub(super) struct Bar(ProgressBar);

impl Bar {
    pub fn new(activity: &'static str) -> Self {
        let bar =
            ProgressBar::no_length().with_message(activity).with_finish(ProgressFinish::AndClear);
        if let Ok(style) =
            ProgressStyle::with_template("{spinner} {msg} {human_pos} {wide_bar} {elapsed}")
        {
            bar.set_style(style);
        }
        if !bar.is_hidden() {
            bar.enable_steady_tick(Duration::from_millis(200));
        }
        Self(bar)
    }

    /// Runs `print` with the bar out of its way.
    pub fn aside<T>(&self, print: impl FnOnce() -> T) -> T {
        self.0.suspend(print)
    }
}

impl Progress for Bar {
    fn expect(&self, items: u64) {
        self.0.update(|state| state.set_len(state.len().unwrap_or(0).saturating_add(items)));
    }

    fn advance(&self) {
        self.0.inc(1);
    }
}
