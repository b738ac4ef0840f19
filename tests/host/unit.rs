//! Running a unit file's command line as systemd would.

use std::fs;
use std::os::unix::net::UnixDatagram;
use std::process::Command;
use std::time::Duration;

use super::shared::Host;
use crate::support::Process;

pub struct Unit(String);

impl Unit {
    /// Reads a file below `systemd/`, and replaces these specifiers in it.
    pub fn read(name: &str, specifiers: &[(&str, &str)]) -> Self {
        let text = fs::read_to_string(super::project_file("systemd").join(name)).unwrap();
        Self(specifiers.iter().fold(text, |text, (from, to)| text.replace(from, to)))
    }

    pub fn values(&self, key: &str) -> Vec<&str> {
        self.0.lines().filter_map(|line| line.strip_prefix(key)?.strip_prefix('=')).collect()
    }

    /// The command line, in the unit's environment, after `prefix`.
    pub fn command(&self, mut prefix: Command) -> Command {
        let files = self.values("EnvironmentFile").into_iter();
        let files: String =
            files.map(|path| fs::read_to_string(&path[1..]).unwrap_or_default() + "\n").collect();
        let lines = self.values("Environment").into_iter().chain(files.lines());
        let variables = Vec::from_iter(lines.filter_map(|line| line.split_once('=')));
        prefix.env_remove("DIGESTFS_STORE");
        prefix.envs(variables.iter().copied().filter(|(name, _)| !name.starts_with('#')));
        for word in self.values("ExecStart")[0].split(' ') {
            let value = word.strip_prefix('$').map_or(word, |wanted| {
                variables.iter().rfind(|(name, _)| *name == wanted).map_or("", |(_, value)| value)
            });
            prefix.args(value.split_whitespace());
        }
        prefix
    }

    /// The command of a system unit: with its directories, its user and only its capabilities.
    pub fn system_command(&self, host: &Host) -> Command {
        let user = self.values("User")[0];
        for (key, parent) in [("CacheDirectory", "/var/cache"), ("RuntimeDirectory", "/run")] {
            let mode = self.values(&format!("{key}Mode")).pop().unwrap_or("755");
            for name in self.values(key) {
                host.shell(&format!("install -d -o {user} -g {user} -m {mode} {parent}/{name}"))
                    .ok();
            }
        }
        let only = |key| {
            let names = self.values(key).join(" ").to_lowercase().replace("cap_", ",+");
            format!("-all{}", names.replace(' ', ""))
        };
        let mut setpriv = host.program("setpriv");
        setpriv.args(["--reuid", user, "--regid", user, "--clear-groups"]);
        setpriv.arg("--bounding-set").arg(only("CapabilityBoundingSet"));
        setpriv.arg("--inh-caps").arg(only("AmbientCapabilities"));
        setpriv.arg("--ambient-caps").arg(only("AmbientCapabilities"));
        setpriv.args(self.values("NoNewPrivileges").contains(&"yes").then_some("--no-new-privs"));
        self.command(setpriv)
    }
}

/// A service that has reported readiness to a stand-in for systemd's socket.
pub struct Service {
    pub process: Process,
    socket: UnixDatagram,
}

impl Service {
    pub fn start(host: &Host, mut command: Command) -> Self {
        let path = host.fresh_path("notify");
        let socket = UnixDatagram::bind(&path).unwrap();
        socket.set_read_timeout(Some(Duration::from_secs(30))).unwrap();
        host.shell(&format!("chmod 666 {path:?}")).ok();
        let service = Self { process: host.spawn(command.env("NOTIFY_SOCKET", path)), socket };
        service.expect("READY=1");
        service
    }

    fn expect(&self, state: &str) {
        let mut message = [0; 256];
        let length = self.socket.recv(&mut message);
        let length =
            length.unwrap_or_else(|_| panic!("no {state}: {}", self.process.stderr_so_far()));
        assert_eq!(String::from_utf8_lossy(&message[..length]).trim(), state);
    }

    pub fn stop(mut self) {
        self.process.signal(rustix::process::Signal::TERM);
        self.expect("STOPPING=1");
        self.process.wait().ok();
    }
}
