//! Reading and changing `config.toml`, and keeping up with changes to it.

use std::sync::Arc;
use std::time::{Duration, Instant};

use derive_new::new;
use parking_lot::{Mutex, RwLock};

use super::{Dir, Session, Upgrade};
use crate::config::{self, Config};
use crate::error::{Error, Result, err};
use crate::wait::Wait;

const FILE: &str = "config.toml";
const LONGEST: u64 = 1 << 20;
const REREAD_AFTER: Duration = Duration::from_millis(500);

#[derive(new)]
#[new(visibility = "pub(super)")]
pub(crate) struct Settings {
    root: Arc<Dir>,
    session: Arc<Session>,
    upgrade: Arc<Upgrade>,
    /// The settings in force, and when the file was last read.
    #[new(default)]
    current: RwLock<(Arc<Config>, Option<Instant>)>,
    /// The fault that was last logged. Whoever has this locked is rereading the file.
    #[new(default)]
    complaint: Mutex<String>,
}

impl Settings {
    /// The settings as of a moment ago. While the file is faulty, the last good ones stay in force.
    pub fn get(&self) -> Arc<Config> {
        let (config, read_at) = self.current.read().clone();
        if read_at.is_none_or(|read_at| read_at.elapsed() < REREAD_AFTER) {
            return config;
        }
        let Some(mut complaint) = self.complaint.try_lock() else { return config };
        let fault = self.load().err().map(|error| error.to_string()).unwrap_or_default();
        if !fault.is_empty() && fault != *complaint {
            log::error!("{fault}; keeping the settings from before");
        }
        *complaint = fault;
        self.current.read().0.clone()
    }

    pub fn load(&self) -> Result<()> {
        let text = self.config_text();
        let parsed =
            text.and_then(|text| Config::parse(&text).map_err(|error| self.in_file(error)));
        let mut current = self.current.write();
        current.1 = Some(Instant::now());
        current.0 = Arc::new(parsed?);
        Ok(())
    }

    fn in_file(&self, error: Error) -> Error {
        error.about(self.root.path().join(FILE).display())
    }

    fn config_text(&self) -> Result<String> {
        let Some(bytes) = self.root.read(FILE, LONGEST + 1)? else {
            return match self.root.stat(FILE)? {
                Some(meta) if !meta.is_file() => Err(self.in_file(err!(
                    Invalid,
                    "not a regular file, and a store follows no symlink; put a copy in its place"
                ))),
                _ => Ok(String::new()),
            };
        };
        if bytes.len() as u64 > LONGEST {
            return Err(self.in_file(err!(Invalid, "longer than 1 MiB; is it the right file?")));
        }
        String::from_utf8(bytes)
            .map_err(|_| self.in_file(err!(Invalid, "not UTF-8 text; save it as UTF-8")))
    }

    /// Changes one setting, durably. It works in a full cache, since it may be the cure.
    pub fn set(&self, wait: Wait, key: &str, typed: &str) -> Result<()> {
        let editing = self.upgrade.lock(wait)?;
        let before = self.config_text()?;
        let text = config::edit(&before, key, typed)?;
        if !config::needs_format_2(key, typed) {
            return self.write(&text);
        }
        let stepped =
            self.upgrade.step(wait, &editing, || self.write(&text), || self.write(&before));
        stepped.map_err(|error| error.about(key))
    }

    fn write(&self, text: &str) -> Result<()> {
        self.session.write_file(text.as_bytes(), &self.root, FILE)?;
        self.root.sync()
    }
}
