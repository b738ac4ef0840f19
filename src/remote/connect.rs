//! Choosing the backend for an address, and what it may know of this process's environment.

use std::sync::Arc;

use super::backend::{
    Attempt, Backend, CONFIG_FILE, CREDENTIALS_FILE, Environment, Failure, PROFILE, TOKEN,
};
use super::directory::Directory;
use super::owner::OtherOwner;
#[cfg(feature = "network")]
use super::{azure_settings, http_cache::HttpCache, s3_settings};
use crate::address::{Address, Location};
use crate::config::REMOTE_VARIABLE;

/// Variables that replace all the credentials in a process's own.
pub(crate) type Credentials = Vec<(String, String)>;

/// Whether the variable says who is asking, as opposed to where the remote is or how it is trusted.
pub(crate) fn is_credential(variable: &str) -> bool {
    const CREDENTIALS: [&str; 16] = [
        PROFILE[0],
        PROFILE[1],
        CONFIG_FILE,
        CREDENTIALS_FILE,
        REMOTE_VARIABLE,
        "AWS_ACCESS_KEY_ID",
        "AWS_SECRET_ACCESS_KEY",
        "AWS_SESSION_TOKEN",
        "AWS_TOKEN",
        "AWS_WEB_IDENTITY_TOKEN_FILE",
        "AZURE_STORAGE_CONNECTION_STRING",
        "AZURE_STORAGE_TOKEN",
        "AZURE_FEDERATED_TOKEN_FILE",
        "AZURE_TENANT_ID",
        "AZURE_STORAGE_TENANT_ID",
        TOKEN,
    ];
    const FAMILIES: [&str; 5] = [
        "AWS_ROLE_",
        "AWS_CONTAINER_",
        "AZURE_CLIENT_",
        "AZURE_STORAGE_CLIENT_",
        "AZURE_STORAGE_SAS_",
    ];
    CREDENTIALS.contains(&variable)
        || FAMILIES.iter().any(|family| variable.starts_with(family))
        || variable.starts_with("AZURE_STORAGE_") && variable.ends_with("_KEY")
}

/// This process's variables, with the full paths of the files that have its profiles.
fn variables() -> Environment {
    let all = std::env::vars_os()
        .filter_map(|(name, value)| Some((name.into_string().ok()?, value.into_string().ok()?)));
    let mut all = Environment::from_iter(all.filter(|(_, value)| !value.is_empty()));
    for (name, default) in
        [(CONFIG_FILE, "~/.aws/config"), (CREDENTIALS_FILE, "~/.aws/credentials")]
    {
        let typed = all.get(name).map_or(default, String::as_str);
        let path = match typed.strip_prefix("~/") {
            Some(rest) => std::env::home_dir().map(|home| home.join(rest)),
            None => std::path::absolute(typed).ok(),
        };
        all.extend(path.and_then(|path| Some((name.into(), path.to_str()?.into()))));
    }
    all
}

/// For a daemon. That keeps its own files, unless this process names a profile or a file.
pub(crate) fn own_credentials() -> Credentials {
    let is_named =
        |name: &str| PROFILE.into_iter().chain([name]).any(|it| std::env::var_os(it).is_some());
    variables().into_iter().filter(|(name, _)| is_credential(name) && is_named(name)).collect()
}

pub(super) struct Connector {
    pub address: Address,
    /// Whether a cloud's metadata service may be asked.
    pub instance_credentials: bool,
    pub environment: Environment,
    pub other_owner: Option<OtherOwner>,
}

impl Connector {
    /// `owner` is the user whose store names the address.
    pub fn new(
        address: Address,
        instance_credentials: bool,
        owner: u32,
        credentials: Option<Credentials>,
    ) -> Self {
        let (other_owner, is_replaced) = (OtherOwner::of(owner), credentials.is_some());
        let own = variables().into_iter().filter(|(name, _)| match is_credential(name) {
            true => !is_replaced || [CONFIG_FILE, CREDENTIALS_FILE].contains(&name.as_str()),
            false => ["AWS_", "AZURE_", "IDENTITY_ENDPOINT"].iter().any(|it| name.starts_with(it)),
        });
        let environment: Environment = own
            .chain(credentials.into_iter().flatten().filter(|(name, _)| is_credential(name)))
            .filter(|(name, _)| other_owner.is_none() || OtherOwner::may_see(name))
            .filter(|(_, value)| !value.is_empty())
            .collect();
        let given =
            environment.get(REMOTE_VARIABLE).and_then(|it| it.trim().parse::<Address>().ok());
        let given = given.filter(|given| given.has_credentials() && given.is_same_place(&address));
        let instance_credentials = instance_credentials && other_owner.is_none();
        Self { address: given.unwrap_or(address), instance_credentials, environment, other_owner }
    }

    pub fn connect(&self) -> Attempt<Arc<dyn Backend>> {
        Ok(match (&self.address.location, self.other_owner) {
            (Location::Directory(root), owner) => Arc::new(Directory::new(root, owner)),
            (Location::S3(_) | Location::Azure(_), Some(owner)) if self.address.login.is_none() => {
                return Err(Failure::Unusable(owner.explain("no credentials for S3 or Azure")));
            }
            #[cfg(feature = "network")]
            (Location::Http(base), _) => Arc::new(HttpCache::new(base, self)?),
            #[cfg(feature = "network")]
            (Location::S3(bucket), _) => Arc::new(s3_settings::connect(bucket, self)?),
            #[cfg(feature = "network")]
            (Location::Azure(container), _) => Arc::new(azure_settings::connect(container, self)?),
            #[cfg(not(feature = "network"))]
            _ => return Err(Failure::Unusable("this build lacks the feature `network`".into())),
        })
    }
}
