//! The settings in a store's `config.toml`, and the variables that set up a new store.

use std::collections::BTreeMap;
use std::time::Duration;

use toml_edit::{Document, DocumentMut, Value};

use crate::address::Address;
use crate::error::{Result, err};
use crate::units::{exact_size, parse_size, parse_time};

pub(crate) const KEYS: [&str; 9] = [
    "max-size",
    "min-free",
    "max-age",
    "sync",
    "verify-reads",
    "remote",
    "transfers",
    "upload",
    "instance-credentials",
];

/// The credentials in its address are used, and never stored.
pub(crate) const REMOTE_VARIABLE: &str = "DIGESTFS_REMOTE";

/// Settings by their keys, as [`Config::get`] gives them.
pub(crate) type Values = BTreeMap<String, serde_json::Value>;

#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Config {
    pub max_size: Option<u64>,
    /// Whether eviction keeps the cache no larger than the free space beside it.
    pub is_size_auto: bool,
    /// `None` is the default, which depends on the filesystem's size.
    pub min_free: Option<u64>,
    pub max_age: Option<Duration>,
    pub sync: bool,
    pub verify_reads: bool,
    pub remote: Option<Address>,
    /// `None` is the default, which depends on the limit on open files.
    pub transfers: Option<usize>,
    pub upload: bool,
    pub instance_credentials: bool,
}

impl Default for Config {
    fn default() -> Self {
        Self {
            max_size: None,
            is_size_auto: true,
            min_free: None,
            max_age: None,
            sync: true,
            verify_reads: true,
            remote: None,
            transfers: None,
            upload: true,
            instance_credentials: false,
        }
    }
}

impl Config {
    pub fn parse(text: &str) -> Result<Self> {
        let document = read_document(text)?;
        let mut config = Self::default();
        for (key, item) in document.iter() {
            let start = document.key(key).and_then(|key| key.span()).map_or(0, |span| span.start);
            let typed = match item.as_value() {
                Some(Value::String(text)) => Ok(text.value().clone()),
                Some(Value::Integer(number)) => Ok(number.value().to_string()),
                Some(Value::Boolean(flag)) => Ok(flag.value().to_string()),
                _ => check_key(key).and(Err(err!(Invalid, "{key}: expected a value in quotes"))),
            };
            typed
                .and_then(|typed| config.set(key, &typed))
                .map_err(|error| error.about(format_args!("line {}", line_at(text, start))))?;
        }
        Ok(config)
    }

    /// Whether what is published here goes into the upload queue.
    pub fn uploads(&self) -> bool {
        self.upload && self.remote.is_some()
    }

    /// A setting's value, in a form that it can be set to. Credentials are left out.
    pub fn get(&self, key: &str) -> Result<serde_json::Value> {
        Ok(match key {
            "max-size" if self.is_size_auto => "auto".into(),
            "max-size" => self.max_size.into(),
            "min-free" => self.min_free.map_or("default".into(), Into::into),
            "max-age" => self.max_age.map(|age| humantime::format_duration(age).to_string()).into(),
            "sync" => self.sync.into(),
            "verify-reads" => self.verify_reads.into(),
            "remote" => self.remote.as_ref().map(Address::to_string).into(),
            "transfers" => self.transfers.map_or("default".into(), Into::into),
            "upload" => self.upload.into(),
            "instance-credentials" => self.instance_credentials.into(),
            _ => return Err(unknown(key)),
        })
    }

    pub fn values(&self) -> Values {
        KEYS.into_iter().filter_map(|key| Some((key.into(), self.get(key).ok()?))).collect()
    }

    fn set(&mut self, key: &str, typed: &str) -> Result<()> {
        let typed = typed.trim();
        if is_default(key, typed) {
            return check_key(key);
        }
        let given = Some(typed).filter(|typed| !typed.eq_ignore_ascii_case("none"));
        let parsed = match key {
            "max-size" => given
                .map(parse_size)
                .transpose()
                .map(|size| (self.max_size, self.is_size_auto) = (size, false)),
            "min-free" => given.map_or(Ok(0), parse_size).map(|size| self.min_free = Some(size)),
            "max-age" => given.map(parse_time).transpose().map(|age| self.max_age = age),
            "sync" => parse_flag(typed).map(|flag| self.sync = flag),
            "verify-reads" => parse_flag(typed).map(|flag| self.verify_reads = flag),
            "remote" => given.map(str::parse).transpose().map(|address| self.remote = address),
            "transfers" => parse_transfers(typed).map(|count| self.transfers = Some(count)),
            "upload" => parse_flag(typed).map(|flag| self.upload = flag),
            "instance-credentials" => {
                parse_flag(typed).map(|flag| self.instance_credentials = flag)
            }
            _ => return Err(unknown(key)),
        };
        parsed.map_err(|error| error.about(key))
    }
}

pub(crate) fn variable_of(key: &str) -> String {
    format!("DIGESTFS_{}", key.to_ascii_uppercase().replace('-', "_"))
}

/// The settings that this process's variables give. One that is empty gives none.
pub(crate) fn from_variables() -> Result<Values> {
    let (mut config, mut values) = (Config::default(), Values::new());
    for key in KEYS {
        let name = variable_of(key);
        let typed = std::env::var_os(&name).unwrap_or_default();
        let typed = typed.to_str().ok_or_else(|| err!(Invalid, "{name} is not UTF-8"))?;
        if !typed.trim().is_empty() {
            config.set(key, typed).map_err(|error| error.about(&name))?;
            values.insert(key.into(), config.get(key)?);
        }
    }
    Ok(values)
}

/// A setting's value as a user would type it.
pub(crate) fn show(key: &str, value: &serde_json::Value) -> String {
    match (value.as_u64(), value.as_str()) {
        _ if value.is_null() => "none".into(),
        (Some(bytes), _) if key != "transfers" => exact_size(bytes),
        (_, text) => text.map_or_else(|| value.to_string(), Into::into),
    }
}

/// The `config.toml` that has these settings.
pub(crate) fn text_of(values: &Values) -> Result<String> {
    values.iter().try_fold(String::new(), |text, (key, value)| edit(&text, key, &show(key, value)))
}

fn is_default(key: &str, typed: &str) -> bool {
    typed.eq_ignore_ascii_case("default") || key == "max-size" && typed.eq_ignore_ascii_case("auto")
}

/// `text` with one setting changed, or taken out if `typed` is `default`. Comments stay.
pub(crate) fn edit(text: &str, key: &str, typed: &str) -> Result<String> {
    let typed = typed.trim();
    Config::default().set(key, typed)?;
    let mut document: DocumentMut = read_document(text)?.into_mut();
    if is_default(key, typed) {
        document.remove(key);
    } else {
        let mut value = parse_flag(typed).map_or_else(|_| Value::from(typed), Value::from);
        if let Some(old) = document.get(key).and_then(|item| item.as_value()) {
            *value.decor_mut() = old.decor().clone();
        }
        document[key] = value.into();
    }
    Ok(document.to_string())
}

fn read_document(text: &str) -> Result<Document<&str>> {
    Document::parse(text).map_err(|error| {
        // The parser's own report quotes the line, which may hold a password.
        let line = line_at(text, error.span().map_or(0, |span| span.start));
        let source = text.lines().nth(line - 1).unwrap_or_default();
        let source = source.trim_start_matches('\u{feff}').trim_start();
        let key = KEYS.iter().find(|key| source.starts_with(**key));
        let subject = key.map(|key| format!("{key}: ")).unwrap_or_default();
        let cause = error.message().trim_end();
        err!(
            Invalid,
            "line {line}: {subject}{cause}; write each setting once, like max-size = \"10G\""
        )
    })
}

fn line_at(text: &str, offset: usize) -> usize {
    1 + text.bytes().take(offset).filter(|&byte| byte == b'\n').count()
}

fn parse_transfers(typed: &str) -> Result<usize> {
    let count = typed.parse().ok().filter(|count| (1..=1024).contains(count));
    count.ok_or_else(|| err!(Invalid, "{typed:?} is not a whole number from 1 to 1024"))
}

fn parse_flag(typed: &str) -> Result<bool> {
    match typed.to_ascii_lowercase().as_str() {
        "true" | "yes" | "on" => Ok(true),
        "false" | "no" | "off" => Ok(false),
        _ => Err(err!(Invalid, "{typed:?} is neither true nor false")),
    }
}

fn check_key(key: &str) -> Result<()> {
    if KEYS.contains(&key) { Ok(()) } else { Err(unknown(key)) }
}

fn unknown(key: &str) -> crate::Error {
    // What follows one of these may be an address with a password.
    let key = key.find(['=', ':', '@']).map_or(key, |end| &key[..=end]);
    err!(Invalid, "unknown setting {key:?}; the settings are {}", KEYS.join(", "))
}
