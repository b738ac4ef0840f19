//! Sizes and times as people type them.

use std::time::Duration;

use crate::error::{Result, err};

/// Reads `10G`, `10GiB`, `10 gb` or `1.5T`. `G` and `GiB` are binary, `GB` is decimal.
pub(crate) fn parse_size(text: &str) -> Result<u64> {
    let typed = text.trim().to_ascii_lowercase();
    let digits = typed.find(|c: char| !c.is_ascii_digit() && c != '.').unwrap_or(typed.len());
    let (number, unit) = typed.split_at(digits);
    let bytes = || {
        let (whole, fraction) = number.split_once('.').unwrap_or((number, ""));
        let mantissa: u128 = format!("{whole}{fraction}").parse().ok()?;
        let divisor = 10u128.checked_pow(fraction.len().try_into().ok()?)?;
        // A fraction of a byte is more likely a thousands separator, as in 1.000.
        let scale = unit_size(unit.trim()).filter(|&scale| scale > 1 || divisor == 1)?;
        u64::try_from(mantissa.checked_mul(scale)? / divisor).ok()
    };
    bytes().ok_or_else(|| {
        err!(Invalid, "{text:?} is not a size; write it like 500M, 10GiB, 10 GB or 1.5T")
    })
}

fn unit_size(unit: &str) -> Option<u128> {
    if matches!(unit, "" | "b") {
        return Some(1);
    }
    let (prefix, suffix) = unit.split_at_checked(1)?;
    let base: u128 = match suffix {
        "" | "i" | "ib" => 1024,
        "b" => 1000,
        _ => return None,
    };
    Some(base.pow("kmgtp".find(prefix)? as u32 + 1))
}

/// Reads `90s`, `2h`, `30d` or `1h 30m`, up to a thousand years.
pub(crate) fn parse_time(text: &str) -> Result<Duration> {
    const MAX_LEN: Duration = Duration::from_secs(1000 * 365 * 24 * 3600);
    // Lower case, because humantime would read `30M` as months.
    match humantime::parse_duration(&text.trim().to_ascii_lowercase()) {
        Ok(time) if time <= MAX_LEN => Ok(time),
        Ok(_) => Err(err!(Invalid, "{text:?} is over a thousand years; write a shorter time")),
        Err(_) => Err(err!(Invalid, "{text:?} is not a time; write it like 90s, 2h or 30d")),
    }
}

/// A size for people to read, such as `1.50 GiB`.
pub(crate) fn size(bytes: u64) -> String {
    match bytes.checked_ilog(1024).unwrap_or(0) as usize {
        0 => format!("{bytes} B"),
        power => {
            let prefix = &"KMGTPE"[power - 1..power];
            format!("{:.2} {prefix}iB", bytes as f64 / (1u64 << (10 * power)) as f64)
        }
    }
}

/// A number with its noun, such as `1 object` or `2 misses`.
pub(crate) fn count(number: u64, noun: &str) -> String {
    match number {
        1 => format!("1 {noun}"),
        _ if noun.ends_with('s') => format!("{number} {noun}es"),
        _ => format!("{number} {noun}s"),
    }
}

/// A time for people to read, in its largest unit, such as `3h`.
pub(crate) fn age(seconds: u64) -> String {
    let units = [(24 * 3600, 'd'), (3600, 'h'), (60, 'm')];
    let (length, unit) = units.into_iter().find(|unit| seconds >= unit.0).unwrap_or((1, 's'));
    format!("{}{unit}", seconds / length)
}

/// A size that [`parse_size`] reads back exactly, in the largest unit that divides it.
pub(crate) fn exact_size(bytes: u64) -> String {
    let units = ["TiB", "TB", "GiB", "GB", "MiB", "MB", "KiB", "KB"];
    let exact = units.into_iter().find_map(|unit| {
        let scale = unit_size(&unit.to_ascii_lowercase())? as u64;
        (bytes > 0 && bytes.is_multiple_of(scale)).then(|| format!("{}{unit}", bytes / scale))
    });
    exact.unwrap_or_else(|| bytes.to_string())
}
