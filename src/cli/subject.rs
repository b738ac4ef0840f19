//! What `save`, `restore` and `cached` are about: the key with its hash, and the paths.

use std::env::consts::{ARCH, OS};
use std::ffi::OsString;
use std::fs::File;
use std::io::{self, Write};

use anyhow::{Context, Result};

use super::Globals;
use super::access::Access;
use super::args::Subject;
use super::output;
use crate::digest::Hasher;
use crate::id::Id;
use crate::namespace::SaveKey;
use crate::transfer::save::{Selection, identity_of};

impl Subject {
    /// With the `command` of `cached`, it always has a hash.
    pub fn full_key(&self, command: Option<&[OsString]>) -> Result<SaveKey> {
        if self.key_from.is_empty() && command.is_none() {
            return Ok(self.key.clone());
        }
        let mut hasher = Hasher::default();
        let mut add = |kind: u8, bytes: &[u8]| {
            [&[kind], bytes, b"\0"].iter().for_each(|it| hasher.update(it))
        };
        add(b'p', format!("{OS} {ARCH}").as_bytes());
        for path in &self.key_from {
            // It may be a pipe, as from `<(rustc -V)`.
            let mut content = Hasher::default();
            (File::open(path).and_then(|mut file| io::copy(&mut file, &mut content)))
                .with_context(|| format!("cannot read {path:?} for --key-from"))?;
            add(b'f', content.blob().digest.to_string().as_bytes());
        }
        if let Some(command) = command {
            self.paths
                .iter()
                .for_each(|path| add(b'n', identity_of(path).as_os_str().as_encoded_bytes()));
            command.iter().for_each(|word| add(b'c', word.as_encoded_bytes()));
        }
        Ok(self.key.with_hash(hasher.blob().digest))
    }

    pub fn selection(&self, globals: &Globals, access: &Access) -> Result<Selection> {
        let cache = vec![access.store_path().into(), globals.location()?];
        Ok(Selection { paths: self.paths.clone(), sources: self.sources.clone(), cache })
    }
}

/// A key has no control characters, so it needs no escaping to stay on its line.
pub(super) fn print_save(id: Id, key: &SaveKey) -> io::Result<()> {
    let mut out = output::stdout();
    writeln!(out, "{id}  {key}").and_then(|()| out.flush())
}
