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
use super::{Globals, YES, output};
use crate::backoff::Backoff;
use crate::cache::{Grant, Request, Response, ToolRequest};
use crate::seam;
use crate::store::IfAbsent;

const BY_VARIABLES: [Tool; 5] = [Tool::Ccache, Tool::Sccache, Tool::Go, Tool::Turbo, Tool::Nx];

type Variables = Vec<(&'static str, OsString)>;

fn grant(globals: &Globals, if_absent: IfAbsent, read_only: bool, renew: bool) -> Result<Grant> {
    let request = Request::Tool(ToolRequest::Token { read_only, renew });
    let grant = match Access::open(globals, if_absent)?.request(request, &())? {
        Response::Grant(grant) => grant,
        other => return Err(other.unexpected().into()),
    };
    // `env` asks again while there is no server.
    if grant.read_only && !read_only && (grant.server.is_some() || if_absent == IfAbsent::Create) {
        log::warn!("this is read-only, since the mount has no --trust-users");
    }
    Ok(grant)
}

pub(super) fn token(globals: &Globals, read_only: bool, renew: bool) -> Result<u8> {
    let Grant { token, read_only, .. } = grant(globals, IfAbsent::Create, read_only, renew)?;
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
            (Tool::Gradle | Tool::Bazel, _) if tools.len() > 1 => {
                bail!("gradle and bazel are set up by a file each, so name either one alone")
            }
            (Tool::Gradle, Some(server)) => write!(out, "{}", server.gradle_script())?,
            (Tool::Bazel, Some(server)) => write!(out, "{}", server.bazelrc())?,
            (Tool::Go, _) | (_, None) => variables.extend(go_variables(globals, read_only)?),
            (_, Some(server)) => variables.extend(server.variables(tool)),
        }
    }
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
    match word(&store) {
        Some(store) => words.extend(["--store".into(), store]),
        None => variables.push(("DIGESTFS_STORE", store)),
    }
    variables.push(("GOCACHEPROG", words.join(OsStr::new(" "))));
    Ok(variables)
}

struct Server {
    address: SocketAddr,
    token: String,
    read_only: bool,
}

impl Server {
    /// Waits for a moment, since a script may have started the server in the line before.
    fn find(globals: &Globals, read_only: bool) -> Result<Self> {
        let mut backoff = Backoff::new(Duration::from_secs(2));
        loop {
            match Self::look(globals, read_only) {
                Err(_) if backoff.wait() => seam::reach("no-server-yet"),
                found => return found,
            }
        }
    }

    fn look(globals: &Globals, read_only: bool) -> Result<Self> {
        let Grant { token, read_only, server } = grant(globals, IfAbsent::Fail, read_only, false)?;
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
        Ok(Self { address, token, read_only })
    }

    fn variables(&self, tool: Tool) -> Variables {
        let Self { address, token, read_only } = self;
        let (url, either) =
            (
                format!("http://{address}"),
                |reading, writing| if *read_only { reading } else { writing },
            );
        let variables = match tool {
            Tool::Ccache => vec![
                (
                    "CCACHE_REMOTE_STORAGE",
                    format!(
                        "http://digestfs:{token}@{address}/keys/ccache{}",
                        either("|read-only", "")
                    ),
                ),
                ("CCACHE_REMOTE_ONLY", "true".into()),
            ],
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
                ("TURBO_CACHE", either("remote:r", "remote:rw").into()),
            ],
            Tool::Nx => vec![
                ("NX_SELF_HOSTED_REMOTE_CACHE_SERVER", url),
                ("NX_SELF_HOSTED_REMOTE_CACHE_ACCESS_TOKEN", token.clone()),
            ],
            Tool::Go | Tool::Gradle | Tool::Bazel => Vec::new(),
        };
        variables.into_iter().map(|(name, value)| (name, value.into())).collect()
    }

    fn gradle_script(&self) -> String {
        let Self { address, token, read_only } = self;
        format!(
            "// Save this as ~/.gradle/init.d/digestfs.gradle, for your eyes only.
gradle.startParameter.buildCacheEnabled = true
gradle.settingsEvaluated {{ settings ->
    settings.buildCache {{
        local.enabled = false
        remote(HttpBuildCache) {{
            url = 'http://{address}/keys/gradle/'
            allowInsecureProtocol = true
            push = {}
            credentials.username = 'digestfs'
            credentials.password = '{token}'
        }}
    }}
}}
",
            !read_only
        )
    }

    fn bazelrc(&self) -> String {
        let Self { address, token, read_only } = self;
        format!(
            "# Add this to ~/.bazelrc, for your eyes only.
build --remote_cache=http://{address}
build \"--remote_header=Authorization=Bearer {token}\"
build --remote_upload_local_results={}
",
            !read_only
        )
    }
}
