//! `mount` and `serve`.

use std::path::Path;

use anyhow::{Context, Result, bail};

use super::access::Access;
use super::args::{Mount, Serve, TlsFiles};
use super::owner::become_user;
use super::{Globals, YES, output};
use crate::daemon::{self, Addresses, MountOptions};
use crate::names::Scope;
use crate::server::Tls;
use crate::{erofs, mount};

pub(super) fn mount(globals: &Globals, arguments: Mount) -> Result<u8> {
    if arguments.fake {
        return Ok(YES);
    }
    if arguments.remount {
        bail!(
            "a mount cannot change its options; unmount {:?}, and mount it again",
            arguments.mount_point
        );
    }
    if arguments.tls.tls_cert.is_some() && arguments.listen.is_none() {
        bail!("--tls-cert is for the server; give --listen too");
    }
    arguments.setuid.as_deref().map(become_user).transpose()?;
    if arguments.kernel {
        erofs::check_support().map_err(daemon::without_kernel)?;
    } else if !arguments.foreground
        && let Some(code) = daemon::detach()?
    {
        return Ok(code);
    }
    let resolve = |id| anyhow::Ok(Access::to(globals.cache()?).fetched(id)?.digest());
    let tree = arguments.tree.as_ref().map(resolve).transpose()?;
    // Like mount(8), drop the labels where the kernel would refuse them.
    let has_selinux = Path::new("/sys/fs/selinux/enforce").exists();
    let options = MountOptions {
        mount_point: arguments.mount_point,
        fs: mount::Options {
            read_only: arguments.read_only || tree.is_some(),
            bazel: arguments.bazel,
            tree,
            owner: arguments.owner,
            trust_users: arguments.trust_users,
            scope: scope(globals)?,
        },
        allow_other: arguments.allow_other,
        no_exec: arguments.noexec,
        labels: if has_selinux { arguments.selinux } else { Vec::new() },
        passthrough: !arguments.no_passthrough,
        addresses: Addresses {
            cache: arguments.listen,
            no_auth: arguments.no_auth,
            logs_requests: arguments.log_requests,
            scope: scope(globals)?,
            tls: tls(arguments.tls)?,
            metrics: arguments.metrics_listen,
        },
    };
    match tree.filter(|_| arguments.kernel) {
        Some(root) => daemon::mount_in_kernel(
            &globals.cache()?,
            root,
            options,
            &output::Bar::new("checking"),
        )?,
        None => daemon::keep(&globals.store_path()?, options)?,
    }
    Ok(YES)
}

fn scope(globals: &Globals) -> Result<Scope> {
    globals.scope.as_deref().unwrap_or_default().parse().context("--scope")
}

fn tls(TlsFiles { tls_cert, tls_key }: TlsFiles) -> Result<Option<Tls>> {
    let Some((certificates, key)) = tls_cert.zip(tls_key) else { return Ok(None) };
    Ok(Some(Tls {
        certificates: std::path::absolute(certificates)?.into(),
        key: std::path::absolute(key)?.into(),
    }))
}

pub(super) fn serve(
    globals: &Globals,
    Serve { listen, read_only, no_auth, log_requests, tls: files, metrics_listen }: Serve,
) -> Result<u8> {
    let addresses = Addresses {
        cache: Some(listen),
        no_auth,
        logs_requests: log_requests,
        scope: scope(globals)?,
        tls: tls(files)?,
        metrics: metrics_listen,
    };
    daemon::serve_http(&globals.store_path()?, &addresses, read_only)?;
    Ok(YES)
}
