//! Reading and changing `config.toml`, and keeping up with changes to it.

use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::{Mutex, RwLock};

use super::Store;
use super::{Domain, Lock, LockKey};
use crate::config::{self, Config};
use crate::error::{Error, Result, err};
use crate::failpoint;

pub(super) const FILE: &str = "config.toml";
const MAX_LEN: u64 = 1 << 20;
const REREAD_AFTER: Duration = Duration::from_millis(500);

#[derive(Default)]
pub(super) struct Settings {
    /// The settings in force, and when the file was last read.
    current: RwLock<(Arc<Config>, Option<Instant>)>,
    /// The fault that was last logged. Whoever has this locked is rereading the file.
    complaint: Mutex<String>,
}

impl Store {
    /// The settings as of a moment ago. While the file is faulty, the last good ones stay in force.
    pub fn config(&self) -> Arc<Config> {
        let (config, read_at) = self.settings.current.read().clone();
        if read_at.is_none_or(|read_at| read_at.elapsed() < REREAD_AFTER) {
            return config;
        }
        let Some(mut complaint) = self.settings.complaint.try_lock() else { return config };
        let loaded = failpoint::unlogged(|| self.load_config());
        let fault = loaded.err().map(|error| error.to_string()).unwrap_or_default();
        if !fault.is_empty() && fault != *complaint {
            log::error!("{fault}; keeping the settings from before");
        }
        *complaint = fault;
        self.settings.current.read().0.clone()
    }

    pub fn load_config(&self) -> Result<()> {
        let text = self.config_text();
        let parsed =
            text.and_then(|text| Config::parse(&text).map_err(|error| self.in_file(error)));
        let mut current = self.settings.current.write();
        current.1 = Some(Instant::now());
        current.0 = Arc::new(parsed?);
        Ok(())
    }

    fn in_file(&self, error: Error) -> Error {
        error.about(self.root.path().join(FILE).display())
    }

    fn config_text(&self) -> Result<String> {
        let Some(bytes) = self.root.read(FILE, MAX_LEN + 1)? else {
            return match self.root.stat(FILE)? {
                Some(meta) if !meta.is_file() => Err(self.in_file(err!(
                    Invalid,
                    "not a regular file, and a store follows no symlink; put a copy in its place"
                ))),
                _ => Ok(String::new()),
            };
        };
        if bytes.len() as u64 > MAX_LEN {
            return Err(self.in_file(err!(Invalid, "longer than 1 MiB; is it the right file?")));
        }
        String::from_utf8(bytes)
            .map_err(|_| self.in_file(err!(Invalid, "not UTF-8 text; save it as UTF-8")))
    }

    /// Changes one setting, durably. It works in a full cache, since it may be the cure.
    pub fn set_config(&self, key: &str, typed: &str) -> Result<()> {
        let _editing = self.lock_settings()?;
        let text = config::edit(&self.config_text()?, key, typed)?;
        self.write_file(text.as_bytes(), &self.root, FILE)?;
        self.root.sync()
    }

    /// Keeps others from changing the settings or the tokens.
    pub(super) fn lock_settings(&self) -> Result<Lock> {
        self.locks.lock(LockKey::numbered(Domain::Task, 0))
    }
}
