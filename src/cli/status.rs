//! `status` and `events`.

use std::io::{self, Write};
use std::time::Duration;

use anyhow::Result;

use super::access::Access;
use super::{Globals, YES, output};
use crate::cache::{Holder, Pin, Status, requests};
use crate::os::has_hung_up;
use crate::store::{Event, EventKind, SpaceCounts};
use crate::units::size;

pub(super) fn status(globals: &Globals) -> Result<u8> {
    let status = Access::for_report(globals)?.ask(requests::Status {})?;
    if globals.json { output::print_json(&status) } else { print_status(&status) }?;
    Ok(YES)
}

fn print_status(status: &Status) -> io::Result<()> {
    let mut out = output::stdout();
    let mut row = |label: &str, text: String| writeln!(out, "{label:<10}{text}");
    row("store", format!("{:?}", status.store))?;
    let limit = status.max_size.map_or(
        if status.max_size_auto { "max-size auto" } else { "no max-size" }.to_owned(),
        |max| format!("max-size {}", size(max)),
    );
    row("usage", format!("{} in {} objects, {limit}", size(status.usage_bytes), status.objects))?;
    row("disk", format!("{} free, min-free {}", size(status.free_bytes), size(status.min_free)))?;
    if let Some(seconds) = status.max_age_seconds {
        row("max-age", humantime::format_duration(Duration::from_secs(seconds)).to_string())?;
    }
    let [pinned, held, staged] =
        [status.pinned_bytes, status.held_bytes, status.staged_bytes].map(size);
    row(
        "kept",
        format!("{pinned} pinned, {held} held or open, {staged} staged; gc cannot go below these"),
    )?;
    if status.shortfall_bytes > 0 {
        row(
            "over",
            format!(
                "{} beyond the limits; run `digestfs gc`, or unpin something",
                size(status.shortfall_bytes)
            ),
        )?;
    }
    let rate =
        status.hit_rate.map_or(String::new(), |rate| format!(", hit rate {:.1}%", rate * 100.0));
    row("reads", format!("{} hits, {} misses{rate}", status.hits, status.misses))?;
    if status.remote.is_some() || status.downloaded_hits > 0 {
        row("hits", format!("{} local, {} downloaded", status.local_hits, status.downloaded_hits))?;
    }
    row("writes", format!("{} published, {} rejected", status.published, status.rejected))?;
    let removed: Vec<_> =
        status.removed.iter().map(|(cause, count)| format!("{count} by {cause}")).collect();
    row("removed", removed.join(", "))?;
    row(
        "damage",
        format!(
            "{} quarantined, {} still there",
            status.quarantined,
            size(status.quarantine_bytes)
        ),
    )?;
    if let Some(remote) = &status.remote {
        let health =
            remote.error.as_ref().map_or("reachable".to_owned(), |error| format!("down: {error}"));
        row("remote", format!("{}, {health}", remote.address))?;
    }
    if status.remote.is_some() || status.upload_queue > 0 {
        let Status { upload_queue, failed_uploads, uploaded, fetched, .. } = status;
        row(
            "uploads",
            format!(
                "{upload_queue} queued, {failed_uploads} failed, {uploaded} done; {fetched} fetched"
            ),
        )?;
    }
    for mount in &status.mounts {
        let kind = match mount.tree {
            Some(tree) => format!(", {tree}"),
            None if mount.read_only => ", read-only".to_owned(),
            None => String::new(),
        };
        let log =
            mount.log.as_ref().map_or("its standard error".to_owned(), |log| format!("{log:?}"));
        let worker = mount.worker.filter(|_| mount.worker != mount.pid);
        let worker = worker.map_or(String::new(), |worker| format!(", worker {worker}"));
        let server = mount.pid.map(|pid| format!("process {pid}{worker}, logs to {log}"));
        row(
            "mount",
            format!(
                "{:?}{kind}, {}",
                mount.path,
                server.as_deref().unwrap_or("served by the kernel")
            ),
        )?;
    }
    for volume in &status.volumes {
        let tree = volume.tree.map_or(String::new(), |tree| format!(", {tree}"));
        let changes = volume
            .changed_bytes
            .map_or(String::new(), |bytes| format!(", {} of changes", size(bytes)));
        row("volume", format!("{:?}{tree}{changes}", volume.path))?;
    }
    if let crashes @ 1.. = status.worker_crashes {
        row("crashes", format!("{crashes}; the mounts' logs say how their workers died"))?;
    }
    for server in &status.servers {
        let kind = if server.read_only { ", read-only" } else { "" };
        let access = if server.no_auth { ", needs no token" } else { "" };
        let is_exposed = !server.tls && !server.address.ip().to_canonical().is_loopback();
        let (scheme, clear) = (
            if server.tls { "https" } else { "http" },
            if is_exposed { ", in clear beyond this host" } else { "" },
        );
        row(
            "server",
            format!("{scheme}://{}{kind}{access}{clear}, process {}", server.address, server.pid),
        )?;
    }
    for (space, counts) in &status.spaces {
        let (read, written) = (size(counts.hit_bytes), size(counts.written_bytes));
        let SpaceCounts { hits, misses, writes, .. } = counts;
        row(
            "space",
            format!(
                "{space}: {hits} hits of {read}, {misses} misses, {writes} writes of {written}"
            ),
        )?;
    }
    status.pins.iter().try_for_each(|pin| row("pin", describe_pin(pin)))?;
    status.broken_pins.iter().try_for_each(|pin| row("broken", pin.clone()))?;
    status.holders.iter().try_for_each(|holder| row("held", describe_holder(holder)))?;
    out.flush()
}

pub(super) fn describe_pin(pin: &Pin) -> String {
    let until = pin.expires.as_ref().map_or(String::new(), |time| format!(" until {time}"));
    format!("{} as {:?}{until}", pin.id, pin.name)
}

pub(super) fn describe_holder(holder: &Holder) -> String {
    let command = holder.command.as_deref().unwrap_or("?").escape_debug();
    let held = holder.id.map_or(format!("{} objects and trees", holder.count), |id| id.to_string());
    format!("{held} by process {} ({command})", holder.pid)
}

pub(super) fn events(globals: &Globals, follow: bool) -> Result<u8> {
    let (access, mut out) = (Access::for_report(globals)?, output::stdout());
    loop {
        let events = access.ask(requests::Events {})?;
        for event in events {
            if globals.json {
                output::json_line(&mut out, &event)
            } else {
                writeln!(out, "{}", describe_event(&event))
            }?;
        }
        out.flush()?;
        // The pause ends early if the reader of a pipe has gone.
        if !follow || has_hung_up(io::stdout(), Duration::from_millis(50)) {
            return Ok(YES);
        }
    }
}

pub(super) fn describe_event(Event { time, pid, what }: &Event) -> String {
    let text = match what {
        EventKind::Published { digest, size, .. } => format!("published {digest} {size} bytes"),
        EventKind::Fetched { digest, size } => format!("fetched {digest} {size} bytes"),
        EventKind::Rejected { expected, actual, size, uid } => {
            let writer = uid.map_or("the remote".to_owned(), |uid| format!("uid {uid}"));
            format!("rejected {expected} {size} bytes from {writer} hash to {actual}")
        }
        EventKind::Uploaded { digest, kind } => format!("uploaded {digest} {kind}"),
        EventKind::UploadFailed { digest, kind, reason } => {
            format!("upload-failed {digest} {kind}: {reason:?}")
        }
        EventKind::Quarantined { digest, size, .. } => format!("quarantined {digest} {size} bytes"),
        EventKind::Removed { digest, size, cause } => {
            format!("removed {digest} {size} bytes, {}", cause.name())
        }
    };
    format!("{time} {text} [{pid}]")
}
