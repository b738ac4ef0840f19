//! `status`.

use std::io::{self, Write};
use std::time::Duration;

use anyhow::Result;

use super::access::Access;
use super::{Globals, YES, output};
use crate::cache::{Holder, Pin, RemoteHealth, Status, requests};
use crate::names::Space;
use crate::store::RemoteView;
use crate::units::{count, size};

pub(super) fn status(globals: &Globals) -> Result<u8> {
    let status = Access::for_report(globals)?.ask(requests::Status {})?;
    if globals.json { output::print_json(&status) } else { print_status(&status) }?;
    Ok(YES)
}

/// Heads a table of [`print_rate`]'s rows.
pub(super) fn print_heading(out: &mut impl Write, last: &str) -> io::Result<()> {
    writeln!(out, "{:<10} {:>9} {:>9} {:>7} {last}", "", "HITS", "MISSES", "RATE")
}

pub(super) fn print_rate(
    out: &mut impl Write,
    name: &str,
    [hits, misses]: [u64; 2],
    last: &str,
) -> io::Result<()> {
    // Rounded down, so that 100% means no miss.
    let rate = (u128::from(hits) * 1000).checked_div(u128::from(hits) + u128::from(misses));
    let rate = rate.map_or("-".into(), |rate| format!("{}.{}%", rate / 10, rate % 10));
    writeln!(out, "{name:<10} {hits:>9} {misses:>9} {rate:>7} {last}")
}

fn print_table(
    out: &mut impl Write,
    Status { spaces, fallbacks, trees, .. }: &Status,
) -> io::Result<()> {
    if spaces.is_empty() && trees.count + trees.hits + trees.misses == 0 {
        return Ok(());
    }
    print_heading(out, "     ON DISK")?;
    for (space, used) in spaces {
        let disk = format!("{}{}", if used.is_estimate { "~" } else { "" }, size(used.disk_bytes));
        let last = match space.as_str() {
            Space::SAVES if *fallbacks > 0 => {
                format!("{disk:>12}  {} by a fallback", count(*fallbacks, "hit"))
            }
            "hosts" => format!("{:>12}  requests of other hosts", "-"),
            _ => format!("{disk:>12}"),
        };
        print_rate(out, space, [used.counts.hits, used.counts.misses], &last)?;
    }
    let last = format!(
        "{:>12}  files read; {} in use or named",
        size(trees.disk_bytes),
        count(trees.count, "tree")
    );
    print_rate(out, "trees", [trees.hits, trees.misses], &last)?;
    writeln!(out)
}

/// A line for the remote, and one for what each process sees of it.
fn describe_remote(
    status: &Status,
    RemoteHealth { address, error, own_error, .. }: &RemoteHealth,
) -> Vec<String> {
    let mounts = status
        .mounts
        .iter()
        .filter_map(|it| Some((format!("mount {:?}", it.path), &it.remote, it.pid?)));
    let servers =
        status.servers.iter().map(|it| (format!("server {}", it.address), &it.remote, it.pid));
    let describe = |(daemon, RemoteView { has_asked, error }, pid): (_, &RemoteView, _)| {
        let health = if *has_asked { "reachable" } else { "no recent answer" };
        format!("  {daemon}, process {pid}: {}", error.as_deref().unwrap_or(health))
    };
    let daemons = Vec::from_iter(mounts.chain(servers).map(describe));
    let (health, own) = match error {
        Some(error) if daemons.is_empty() => (format!(", down: {error}"), None),
        None if daemons.is_empty() => (", reachable".into(), None),
        _ => {
            let own = own_error.as_ref().map(|error| format!("  this command: {error}"));
            (if error.is_some() { ", down" } else { "" }.into(), own)
        }
    };
    [format!("{address}{health}")].into_iter().chain(daemons).chain(own).collect()
}

fn print_status(status: &Status) -> io::Result<()> {
    let mut out = output::stdout();
    print_table(&mut out, status)?;
    let mut row = |label: &str, text: String| writeln!(out, "{label:<10}{text}");
    row("store", format!("{:?}", status.store))?;
    let limit = status.max_size.map_or(
        if status.max_size_auto { "max-size auto" } else { "no max-size" }.to_owned(),
        |max| format!("max-size {}", size(max)),
    );
    row(
        "usage",
        format!("{} in {}, {limit}", size(status.usage_bytes), count(status.objects, "object")),
    )?;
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
    let (opened, absent) = (count(status.hits, "object"), count(status.misses, "lookup"));
    let (local, downloaded) = (status.local_hits, status.downloaded_hits);
    row(
        "reads",
        format!("{opened} opened, {local} local, {downloaded} downloaded; {absent} in vain"),
    )?;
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
        let labels = ["remote"].into_iter().chain(std::iter::repeat(""));
        labels
            .zip(describe_remote(status, remote))
            .try_for_each(|(label, text)| row(label, text))?;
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
