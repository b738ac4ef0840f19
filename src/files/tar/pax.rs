//! The records of a pax header.

use std::collections::HashMap;

use crate::tree::Time;

pub(super) type Records = HashMap<Vec<u8>, Vec<u8>>;

/// The offsets and lengths of a sparse file's pieces, with commas between them.
pub(super) const SPARSE_MAP: &str = "GNU.sparse.map";
/// Only these are kept, so that headers cannot pile up.
const KEYS: [&str; 9] = [
    "path",
    "linkpath",
    "size",
    "mtime",
    "comment",
    "GNU.sparse.name",
    "GNU.sparse.realsize",
    "GNU.sparse.size",
    SPARSE_MAP,
];

/// Each is `LENGTH KEY=VALUE` and a newline. A value may have newlines too, which the `tar` crate's own
/// parser takes for its end.
pub(super) fn parse(mut bytes: &[u8]) -> Option<Records> {
    let mut records = Records::new();
    while bytes.first().is_some_and(|&byte| byte != 0) {
        let space = bytes.iter().position(|&byte| byte == b' ')?;
        let record = bytes.split_off(..number(&bytes[..space])?.try_into().ok()?)?;
        let mut halves =
            record.get(space + 1..)?.strip_suffix(b"\n")?.splitn(2, |&byte| byte == b'=');
        let (key, value) = (halves.next()?, halves.next()?);
        if matches!(key, b"GNU.sparse.offset" | b"GNU.sparse.numbytes") {
            // The oldest form repeats these two.
            records.entry(SPARSE_MAP.into()).or_default().extend(value.iter().chain(b","));
        } else if KEYS.iter().any(|known| known.as_bytes() == key) {
            records.insert(key.into(), value.into());
        }
    }
    Some(records)
}

pub(super) fn number(text: &[u8]) -> Option<u64> {
    str::from_utf8(text).ok()?.parse().ok()
}

const NANOS: i128 = 1_000_000_000;

/// Seconds as a decimal fraction, which may be negative.
pub(super) fn parse_time(text: &[u8]) -> Option<Time> {
    let text = str::from_utf8(text).ok()?;
    let (whole, fraction) = text.split_once('.').unwrap_or((text, ""));
    let nanos: i128 = format!("{whole}{fraction:0<9.9}").parse().ok()?;
    Some(Time::new(nanos.div_euclid(NANOS).try_into().ok()?, nanos.rem_euclid(NANOS) as u32))
}

pub(super) fn format_time(time: Time) -> String {
    let nanos = i128::from(time.seconds) * NANOS + i128::from(time.nanos);
    let sign = if nanos < 0 { "-" } else { "" };
    format!("{sign}{}.{:09}", nanos.abs() / NANOS, nanos.abs() % NANOS)
}
