//! `gc`, `verify`, `config` and `push`.

use std::cell::RefCell;
use std::io::{self, Write};

use anyhow::Result;
use serde_json::json;

use super::access::Access;
use super::output::{self, Bar};
use super::{Globals, YES, complain};
use crate::cache::requests::{Push, ReportFailures, Settings};
use crate::config;
use crate::gc::GcOptions;
use crate::store::{IfAbsent, Store};
use crate::units::{count, size};
use crate::verify::VerifyReport;

const FSCK_REPAIRED: u8 = 1;
const FSCK_DAMAGED: u8 = 4;

pub(super) fn collect(globals: &Globals, options: &GcOptions) -> Result<u8> {
    let (cache, bar) = (globals.cache()?, Bar::new("evicting"));
    let chosen = RefCell::new(Vec::new());
    let choose =
        |digest, disk| chosen.borrow_mut().extend(options.dry_run.then_some((digest, disk)));
    let report = cache.collector.collect(options, &choose, &bar)?;
    drop(bar);
    if !options.dry_run {
        cache.remote().inspect(|remote| remote.give_up_soon());
        cache.renew_pinned().unwrap_or_else(|error| {
            log::warn!("cannot renew what is pinned on the remote: {error}")
        });
    }

    let (mut out, chosen) = (output::stdout(), chosen.into_inner());
    if globals.json {
        let mut value = json!(report);
        value["dry_run"] = options.dry_run.into();
        if options.dry_run {
            value["would_remove"] = chosen.iter().map(|(digest, _)| json!(digest)).collect();
        }
        output::json_line(&mut out, &value)?;
    } else {
        chosen.iter().try_for_each(|(digest, disk)| writeln!(out, "{digest}  {}", size(*disk)))?;
        writeln!(
            out,
            "{} {} and {}, {} in all, which leaves {}",
            if options.dry_run { "would remove" } else { "removed" },
            count(report.removed_objects, "object"),
            count(report.removed_other, "other file"),
            size(report.freed_bytes),
            size(report.usage_bytes),
        )?;
        if report.shortfall_bytes > 0 {
            writeln!(
                out,
                "that is {} above the target: {} is pinned, {} held, open or waiting for upload, and {} staged; `digestfs status` says by whom",
                size(report.shortfall_bytes),
                size(report.pinned_bytes),
                size(report.held_bytes),
                size(report.staged_bytes),
            )?;
        }
    }
    out.flush()?;
    anyhow::ensure!(report.broken_pins.is_empty(), "{}", report.broken_pins.join("\n"));
    Ok(YES)
}

pub(super) fn verify(globals: &Globals, repair: bool) -> Result<u8> {
    let report = globals.cache()?.check(repair, &Bar::new("verifying"))?;
    let printed = if globals.json { output::print_json(&report) } else { print_findings(&report) };
    // The exit code is the result, even if nobody reads the report to its end.
    if let Err(error) = printed {
        complain(&error.into());
    }
    Ok(match &report.findings[..] {
        [] => YES,
        findings if findings.iter().all(|finding| finding.repaired) => FSCK_REPAIRED,
        _ => FSCK_DAMAGED,
    })
}

fn print_findings(report: &VerifyReport) -> io::Result<()> {
    let mut out = output::stdout();
    for finding in &report.findings {
        writeln!(out, "{} {:?}: {}", finding.code, finding.path, finding.problem)?;
        match finding.repaired {
            true => writeln!(out, "  repaired")?,
            false => writeln!(out, "  cure: {}", finding.cure)?,
        }
    }
    for name in &report.quarantined {
        writeln!(out, "in quarantine, until it is evicted: {}", name.escape_debug())?;
    }
    let repaired = report.findings.iter().filter(|finding| finding.repaired).count();
    let outcome = match report.findings.len() {
        0 => "clean".to_owned(),
        found => format!("{found} found, {repaired} repaired"),
    };
    writeln!(out, "{}, {}: {outcome}", count(report.objects, "object"), size(report.bytes))?;
    out.flush()
}

pub(super) fn config(globals: &Globals, key: Option<&str>, value: Option<&str>) -> Result<u8> {
    let path = globals.store_path()?;
    if let (Some(key), Some(value)) = (key, value) {
        // A typo should not leave a new store behind.
        config::edit("", key, value)?;
        let store = Store::open(&path, IfAbsent::Create)?;
        let before = store.load_config().ok().map(|()| store.config());
        store.set_config(key, value)?;
        match store.load_config() {
            Ok(()) => store.trim_events(),
            Err(error) => log::warn!("{key} is set, but another setting is faulty: {error}"),
        }
        let now = store.config();
        let uploaded_there = before.is_some_and(|it| it.uploads() && it.remote == now.remote);
        if now.uploads() && !uploaded_there && store.object_count() > 0 {
            log::warn!(
                "only what is published from now on is uploaded; to send what is here already, \
                 run `digestfs push --all`"
            );
        }
        return Ok(YES);
    }
    let config = globals.cache()?.store.config();
    let mut out = output::stdout();
    match key {
        Some(key) if globals.json => output::json_line(&mut out, &config.get(key)?)?,
        Some(key) => writeln!(out, "{}", config::show(key, &config.get(key)?))?,
        None if globals.json => output::json_line(&mut out, &config.values())?,
        None => {
            for key in config::KEYS {
                writeln!(out, "{key} = {}", config::show(key, &config.get(key)?))?;
            }
        }
    }
    out.flush()?;
    Ok(YES)
}

pub(super) fn push(globals: &Globals, all: bool) -> Result<u8> {
    let access = Access::for_transfer(globals)?;
    access.request(Push { all }, &Bar::new("uploading"))?;
    access.ask(ReportFailures {})?;
    let settings = access.ask(Settings {})?;
    if settings.get("remote").is_none_or(serde_json::Value::is_null) {
        log::warn!(
            "this store has no remote, so all stays on this host; set one with `digestfs config remote`"
        );
    } else if settings.get("upload") == Some(&false.into()) {
        log::warn!("`upload` is false, so what is published here stays on this host");
    }
    Ok(YES)
}
