//! Both ends of `digestfs reload`.
//!
//! A supervisor or a server listens on an abstract socket, which needs no space on any disk. Anyone can take such a name,
//! so it ends in a random part, and each end checks the other's uid.

use std::collections::BTreeSet;
use std::fs;
use std::io;
use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::thread;
use std::time::Duration;

use crossbeam_channel::{Receiver, Sender, bounded};
use rustix::net::sockopt::{Timeout, set_socket_timeout, socket_peercred};
use rustix::net::{self, AddressFamily, SocketAddrUnix, SocketFlags, SocketType};
use rustix::process::geteuid;

use super::channel::Channel;
use super::mount_table::{TableEntry, require_mount};
use crate::error::{Context, Result, err};
use crate::os::has_hung_up;
use crate::remote::{Credentials, own_credentials};

/// The supervisor says this first, to admit or refuse the caller, and again at the end.
type Answer = Result<(), String>;

#[derive(serde::Serialize, serde::Deserialize)]
struct Request {
    credentials: Option<Credentials>,
}

/// A request that a supervisor has admitted.
pub(super) struct Reload {
    pub credentials: Option<Credentials>,
    caller: Channel,
}

impl Reload {
    /// Whether the caller has left while it waited for its turn.
    pub fn is_abandoned(&self) -> bool {
        has_hung_up(&self.caller.0, Duration::ZERO)
    }

    pub fn answer(self, outcome: Result<()>) {
        let answer: Answer = outcome.map_err(|error| error.to_string());
        let _ = self.caller.send(&answer, &[]);
    }
}

pub(super) fn name_of_mount(mount: &TableEntry) -> String {
    format!("digestfs/{}/", mount.device.display())
}

/// For the servers of the store at `path`.
pub(super) fn name_of_store(path: &Path) -> Result<String> {
    let meta = path.metadata().cannot(|| format!("look at {path:?}"))?;
    Ok(format!("digestfs/store-{}-{}/", meta.dev(), meta.ino()))
}

fn socket(flags: SocketFlags) -> io::Result<Channel> {
    Ok(Channel(net::socket_with(
        AddressFamily::UNIX,
        SocketType::SEQPACKET,
        flags | SocketFlags::CLOEXEC,
        None,
    )?))
}

/// Takes requests from root, from this process's user, and from `owner`.
pub(super) fn listen(
    prefix: &str,
    has_ended: io::Result<impl Fn() -> bool + Send + 'static>,
    owner: u32,
) -> Result<Receiver<Reload>> {
    let listen = || {
        let name = format!("{prefix}{:016x}", getrandom::u64().map_err(io::Error::other)?);
        let (Channel(listener), (tell, reloads)) = (socket(SocketFlags::empty())?, bounded(0));
        net::bind(&listener, &SocketAddrUnix::new_abstract_name(name.as_bytes())?)?;
        net::listen(&listener, 1024)?;
        let has_ended = has_ended?;
        let accept = move || {
            loop {
                match net::accept_with(&listener, SocketFlags::CLOEXEC) {
                    // Its device number may be another mount's by now.
                    Ok(_) if has_ended() => {}
                    Ok(caller) => drop(admit(Channel(caller), owner, &tell)),
                    Err(_) => thread::sleep(Duration::from_millis(100)),
                }
            }
        };
        thread::Builder::new().name("reload".into()).spawn(accept).map(|_| reloads)
    };
    listen().cannot(|| "listen for it")
}

fn admit(caller: Channel, owner: u32, tell: &Sender<Reload>) -> io::Result<()> {
    let uid = socket_peercred(&caller.0)?.uid.as_raw();
    if ![0, owner, geteuid().as_raw()].contains(&uid) {
        let refusal = format!("only root and the store's owner, uid {owner}, can reload");
        return caller.send(&Answer::Err(refusal), &[]);
    }
    caller.send(&Answer::Ok(()), &[])?;
    set_socket_timeout(&caller.0, Timeout::Recv, Some(Duration::from_secs(5)))?;
    let (Request { credentials }, _) = caller.receive()?;
    tell.send(Reload { credentials, caller }).map_err(io::Error::other)
}

/// Has the supervisor of the mount at `path` replace its workers, and returns once the new ones serve. If `path` is a
/// store, it gives each of its servers the credentials.
pub(crate) fn reload(path: &Path, with_credentials: bool) -> Result<()> {
    let credentials = with_credentials.then(own_credentials);
    let (prefix, user, role) = match require_mount(path) {
        Ok(mount) if !mount.has_daemon => {
            log::warn!("the kernel serves {path:?}, so there is nothing to reload");
            return Ok(());
        }
        Ok(mount) => (name_of_mount(&mount), mount.mounted_by, "keeper"),
        Err(_) if with_credentials && path.join("format").exists() => {
            (name_of_store(path)?, path.metadata().ok().map(|meta| meta.uid()), "server")
        }
        Err(error) => return Err(error),
    };
    let (request, mut is_done) = (Request { credentials }, false);
    for (daemon, pid) in find_daemons(&prefix, user)? {
        let hear = |timeout| {
            set_socket_timeout(&daemon.0, Timeout::Recv, Some(timeout))?;
            daemon.receive::<Answer>().map(|(answer, _)| answer)
        };
        let answer = match hear(Duration::from_secs(30)) {
            Ok(Ok(())) => daemon.send(&request, &[]).and_then(|()| hear(Duration::from_secs(300))),
            // Its own mount has ended.
            Err(cause) if cause.kind() != io::ErrorKind::WouldBlock => continue,
            refusal => refusal,
        };
        let answer = answer.map_err(|cause| match cause.kind() {
            io::ErrorKind::WouldBlock => {
                err!(Stuck, "the {role} of {path:?}, process {pid}, does not answer; see whether it is stopped")
            }
            _ => err!(Io, "the {role} of {path:?}, process {pid}, has ended; start it again"),
        })?;
        answer.map_err(|complaint| err!(Io, "{complaint}"))?;
        is_done = true;
    }
    is_done.then_some(()).ok_or_else(|| {
        err!(
            Invalid,
            "no {role} of {path:?} takes reloads here; run this in its network namespace, or if it has died, \
             start it again"
        )
    })
}

/// The sockets whose names begin so, and that belong to the caller or to `user`, each with its process.
fn find_daemons(prefix: &str, user: Option<u32>) -> Result<Vec<(Channel, i32)>> {
    let sockets = fs::read("/proc/net/unix").cannot(|| "list the sockets in /proc")?;
    let sockets = String::from_utf8_lossy(&sockets);
    let names = sockets.lines().filter_map(|line| Some(line.split_once(" @")?.1));
    let connect = |name: &str| {
        // Another user's socket may never accept.
        let supervisor = socket(SocketFlags::NONBLOCK).ok()?;
        net::connect(&supervisor.0, &SocketAddrUnix::new_abstract_name(name.as_bytes()).ok()?)
            .ok()?;
        rustix::io::ioctl_fionbio(&supervisor.0, false).ok()?;
        let peer = socket_peercred(&supervisor.0).ok()?;
        let is_trusted = peer.uid == geteuid() || Some(peer.uid.as_raw()) == user;
        is_trusted.then_some((supervisor, peer.pid.as_raw_pid()))
    };
    // Each connection shows under its listener's name too.
    let names = BTreeSet::from_iter(names.filter(|name| name.starts_with(prefix)));
    Ok(names.into_iter().filter_map(connect).collect())
}
