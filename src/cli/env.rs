//! `env` and `token`.

use std::ffi::{OsStr, OsString};
use std::io::Write;
use std::net::{Ipv4Addr, Ipv6Addr, SocketAddr};
use std::os::unix::ffi::OsStrExt;
use std::time::Duration;

use anyhow::{Context, Result, bail};
use serde_json::json;

use super::access::Access;
use super::args::Tool;
use super::scope::Purpose;
use super::{Globals, YES, output};
use crate::backoff::Backoff;
use crate::cache::requests::{GetToken, RenewToken};
use crate::cache::{Grant, JobContext, Wish};
use crate::failpoint;
use crate::store::{IfAbsent, Role};

const BY_VARIABLES: [Tool; 6] =
    [Tool::Ccache, Tool::Sccache, Tool::Go, Tool::Turbo, Tool::Nx, Tool::Moon];

type Variables = Vec<(&'static str, OsString)>;

fn grant(
    globals: &Globals,
    job: JobContext,
    if_absent: IfAbsent,
    Wish { role, ttl, renew }: Wish,
) -> Result<Grant> {
    let (access, read_only) = (Access::open(globals, if_absent)?, role == Role::Reader);
    let grant = if renew {
        access.ask(RenewToken { job, role, ttl })
    } else {
        access.ask(GetToken { job, role, ttl })
    }?;
    // `env` asks again while there is no server.
    if grant.read_only && !read_only && (grant.server.is_some() || if_absent == IfAbsent::Create) {
        log::warn!(
            "this is read-only, since the mount has no --trust-users and DIGESTFS_TOKEN allows no more"
        );
    }
    Ok(grant)
}

pub(super) fn token(
    globals: &Globals,
    read_only: bool,
    renew: bool,
    ttl: Option<Duration>,
    is_for_job: bool,
) -> Result<u8> {
    let job =
        if is_for_job { globals.context(Purpose::Saves)? } else { globals.named_context()? };
    if is_for_job && job.scope.is_root() && globals.scope.is_none() {
        bail!(
            "--job finds no CI job and no checkout with an origin; keep the CI's variables with `sudo -E`, or give --scope"
        );
    }
    let role = match is_for_job || globals.scope.is_some() {
        _ if read_only => Role::Reader,
        true => Role::Job,
        false => Role::Owner,
    };
    let wish = Wish { role, ttl, renew };
    let Grant { token, read_only, .. } = grant(globals, job, IfAbsent::Create, wish)?;
    match globals.json {
        true => output::print_json(&json!({ "token": token, "read_only": read_only }))?,
        false => writeln!(std::io::stdout(), "{token}")?,
    }
    Ok(YES)
}

pub(super) fn env(globals: &Globals, tools: &[Tool], read_only: bool) -> Result<u8> {
    let (tools, mut out) = (if tools.is_empty() { &BY_VARIABLES } else { tools }, output::stdout());
    // Go alone needs none.
    let server = (tools != [Tool::Go]).then(|| Server::find(globals, read_only)).transpose()?;
    let read_only = server.as_ref().map_or(read_only, |server| server.read_only);
    let mut variables = Variables::new();
    for &tool in tools {
        match (tool, &server) {
            (Tool::Gradle | Tool::Bazel | Tool::Buck2 | Tool::Buildstream, _)
                if tools.len() > 1 =>
            {
                bail!(
                    "gradle, bazel, buck2 and buildstream are set up by a file each, so name such a one alone"
                )
            }
            (Tool::Gradle, Some(server)) => write!(out, "{}", server.gradle_script())?,
            (Tool::Bazel, Some(server)) => write!(out, "{}", server.bazelrc())?,
            (Tool::Buck2, Some(server)) => write!(out, "{}", server.buckconfig())?,
            (Tool::Buildstream, Some(server)) => write!(out, "{}", server.buildstream_conf())?,
            (Tool::Go, _) | (_, None) => variables.extend(go_variables(globals, read_only)?),
            (_, Some(server)) => variables.extend(server.variables(tool)),
        }
    }
    let heeds_proxy = |tool| matches!(tool, &Tool::Sccache | Tool::Turbo | Tool::Nx | Tool::Moon);
    variables.extend(
        server.filter(|_| tools.iter().any(heeds_proxy)).iter().flat_map(Server::proxy_exceptions),
    );
    if globals.json && !variables.is_empty() {
        let fields = variables
            .iter()
            .map(|(name, value)| (name.to_string(), value.to_string_lossy().into()));
        output::json_line(&mut out, &serde_json::Map::from_iter(fields))?;
    } else {
        for (name, value) in variables {
            // Within single quotes, only the quote itself means anything to a shell.
            let quoted =
                Vec::from_iter(value.as_bytes().split(|&byte| byte == b'\'')).join(&b"'\\''"[..]);
            out.write_all(&[b"export ", name.as_bytes(), b"='", &quoted, b"'\n"].concat())?;
        }
    }
    out.flush()?;
    Ok(YES)
}

/// Go splits the command at spaces. It knows both kinds of quote, and no way to escape one.
fn go_variables(globals: &Globals, read_only: bool) -> Result<Variables> {
    let word = |text: &OsStr| {
        let quote = ["'", "\""]
            .into_iter()
            .find(|quote| !text.as_bytes().contains(&quote.as_bytes()[0]))?;
        Some([quote.as_ref(), text, quote.as_ref()].join(OsStr::new("")))
    };
    let store = std::path::absolute(globals.location()?)?.into_os_string();
    let program = std::env::current_exe().ok().and_then(|path| word(path.as_os_str()));
    let (mut words, mut variables) =
        (vec![program.unwrap_or("digestfs".into()), "go-cache".into()], Variables::new());
    words.extend(read_only.then(|| "--read-only".into()));
    let scope = globals.context(Purpose::Tools)?.scope;
    match word(format!("--scope={scope}").as_ref()) {
        _ if scope.is_root() && globals.scope.is_none() => {}
        Some(flag) => words.push(flag),
        None => variables.push(("DIGESTFS_SCOPE", scope.to_string().into())),
    }
    match word(&store) {
        Some(store) => words.extend(["--store".into(), store]),
        None => variables.push(("DIGESTFS_STORE", store)),
    }
    variables.push(("GOCACHEPROG", words.join(OsStr::new(" "))));
    Ok(variables)
}

struct Server {
    address: SocketAddr,
    /// What `http` and `grpc` get appended.
    s: &'static str,
    token: String,
    read_only: bool,
}

impl Server {
    /// Waits for a moment, since a script may have started the server in the line before.
    fn find(globals: &Globals, read_only: bool) -> Result<Self> {
        let mut backoff = Backoff::new(Duration::from_secs(2));
        loop {
            match Self::look(globals, read_only) {
                Err(_) if backoff.wait() => failpoint::reach("no-server-yet"),
                found => return found,
            }
        }
    }

    fn look(globals: &Globals, read_only: bool) -> Result<Self> {
        // Every compiler gets this token, so it writes no save and no ref.
        let wish = Wish {
            role: if read_only { Role::Reader } else { Role::Tool },
            ttl: None,
            renew: false,
        };
        let Grant { token, read_only, server } =
            grant(globals, globals.context(Purpose::Tools)?, IfAbsent::Fail, wish)?;
        let server = server.context(
            "no server is running on this store; start `digestfs serve`, or mount with --listen",
        )?;
        // Settings that only read look safe to hand out, so they must be.
        if server.read_only && !read_only {
            return Self::look(globals, true);
        }
        let mut address = server.address;
        if address.ip().is_unspecified() {
            address.set_ip(if address.is_ipv4() {
                Ipv4Addr::LOCALHOST.into()
            } else {
                Ipv6Addr::LOCALHOST.into()
            });
        }
        let s = if server.tls && !address.ip().to_canonical().is_loopback() { "s" } else { "" };
        Ok(Self { address, s, token, read_only })
    }

    fn variables(&self, tool: Tool) -> Variables {
        let Self { address, s, token, read_only } = self;
        let (url, either) =
            (
                format!("http{s}://{address}"),
                |reading, writing| if *read_only { reading } else { writing },
            );
        let variables = match tool {
            Tool::Ccache => {
                let storage = format!(
                    "http{s}://digestfs:{token}@{address}/keys/ccache{}",
                    either("|read-only", "")
                );
                vec![
                    ("CCACHE_REMOTE_STORAGE", storage.clone()),
                    // The name before ccache 4.7.
                    ("CCACHE_SECONDARY_STORAGE", storage),
                    ("CCACHE_REMOTE_ONLY", "true".into()),
                ]
            }
            Tool::Sccache => {
                vec![
                    ("SCCACHE_WEBDAV_ENDPOINT", format!("{url}/keys/sccache")),
                    ("SCCACHE_WEBDAV_TOKEN", token.clone()),
                ]
            }
            Tool::Turbo => vec![
                ("TURBO_API", url),
                ("TURBO_TOKEN", token.clone()),
                ("TURBO_TEAM", "digestfs".into()),
            ],
            Tool::Nx => vec![
                ("NX_SELF_HOSTED_REMOTE_CACHE_SERVER", url),
                ("NX_SELF_HOSTED_REMOTE_CACHE_ACCESS_TOKEN", token.clone()),
            ],
            Tool::Moon => vec![
                ("MOON_REMOTE_HOST", format!("grpc{s}://{address}")),
                ("MOON_REMOTE_API", "grpc".into()),
                // It takes the name of the variable that has the token.
                ("MOON_REMOTE_AUTH_TOKEN", "DIGESTFS_MOON_TOKEN".into()),
                ("DIGESTFS_MOON_TOKEN", token.clone()),
            ],
            Tool::Pants => vec![
                ("PANTS_REMOTE_STORE_ADDRESS", format!("grpc{s}://{address}")),
                ("PANTS_REMOTE_STORE_HEADERS", format!("+{{'authorization': 'Bearer {token}'}}")),
                ("PANTS_REMOTE_CACHE_READ", "true".into()),
                ("PANTS_REMOTE_CACHE_WRITE", either("false", "true").into()),
            ],
            Tool::Go | Tool::Gradle | Tool::Bazel | Tool::Buck2 | Tool::Buildstream => Vec::new(),
        };
        variables.into_iter().map(|(name, value)| (name, value.into())).collect()
    }

    /// sccache, Turborepo, Nx and moon would send their token to `http_proxy`, even for a loopback address.
    fn proxy_exceptions(&self) -> Variables {
        let exceptions = |[name, other]: [&'static str; 2]| {
            // Tools read one spelling or the other, so setting one must not hide what the user has in the other.
            let own = [name, other]
                .into_iter()
                .filter_map(std::env::var_os)
                .find(|list| !list.is_empty());
            let (own, host) = (own.unwrap_or_default(), self.address.ip().to_string());
            let is_covered =
                own == "*" || own.to_string_lossy().split(',').any(|it| it.trim() == host);
            let hosts = [own, if is_covered { "" } else { &host }.into()];
            (
                name,
                Vec::from_iter(hosts.into_iter().filter(|it| !it.is_empty())).join(OsStr::new(",")),
            )
        };
        let mut variables =
            Vec::from([["no_proxy", "NO_PROXY"], ["NO_PROXY", "no_proxy"]].map(exceptions));
        // To those tools `*` covers no address, and to curl it covers all only when it stands alone.
        if variables.iter().any(|(_, list)| list == "*") {
            let proxies = ["http_proxy", "HTTP_PROXY", "all_proxy", "ALL_PROXY"].into_iter();
            variables.extend(
                proxies
                    .filter(|name| std::env::var_os(name).is_some())
                    .map(|name| (name, "".into())),
            );
        }
        variables
    }

    fn gradle_script(&self) -> String {
        include_str!("init.gradle")
            .replace("@URL@", &format!("http{}://{}", self.s, self.address))
            .replace("@PUSH@", &(!self.read_only).to_string())
            .replace("@TOKEN@", &self.token)
    }

    /// The token is in the address, since a header would go to whichever cache a later flag names. Only over gRPC does
    /// Bazel name its invocation, for which the server holds its outputs.
    fn bazelrc(&self) -> String {
        let Self { address, s, token, read_only } = self;
        let uploads = if *read_only { "build --remote_upload_local_results=false\n" } else { "" };
        format!(
            "# Add this to ~/.bazelrc, for your eyes only.\n\
             build --remote_cache=grpc{s}://digestfs:{token}@{address}\n{uploads}"
        )
    }

    fn buckconfig(&self) -> String {
        let Self { address, s, token, .. } = self;
        let addresses = ["action_cache", "cas", "engine"]
            .map(|service| format!("{service}_address = grpc://{address}\n"))
            .concat();
        format!(
            "# Add this to .buckconfig.local, for your eyes only.\n[buck2]\ndigest_algorithms = SHA256\n\n\
             [buck2_re_client]\n{addresses}tls = {}\nhttp_headers = authorization:Bearer {token}\n",
            !s.is_empty()
        )
    }

    /// The token is the instance's name, since buildbox-casd sends no header without TLS.
    fn buildstream_conf(&self) -> String {
        let Self { address, s, token, read_only } = self;
        let (url, instance) =
            (format!("url: http{s}://{address}"), format!("instance-name: {token}"));
        let (storage, service) =
            (format!("  storage-service:\n    {url}\n    {instance}\n"), "remote-execution:\n");
        // One that only reads cannot keep BuildStream's own objects there.
        let start = if *read_only {
            format!("{service}{storage}")
        } else {
            format!("cache:\n{storage}{service}")
        };
        format!(
            "# Add this to ~/.config/buildstream.conf, for your eyes only.\n\
             {start}  action-cache-service:\n    {url}\n    {instance}\n    push: {}\n",
            !read_only
        )
    }
}
