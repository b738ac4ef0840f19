//! A profile in the two files that AWS's own tools read. Its credentials are read again as they change or expire.

use std::collections::BTreeMap;
use std::os::unix::process::CommandExt;
use std::process::{Command, Stdio};
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use async_trait::async_trait;
use futures_util::FutureExt;
use futures_util::future::{BoxFuture, Shared};
use ini::{Ini, ParseOption};
use object_store::CredentialProvider;
use object_store::aws::AwsCredential;
use parking_lot::Mutex;
use rustix::process::{Signal, set_parent_process_death_signal};
use serde::Deserialize;

use super::backend::{Attempt, CONFIG_FILE, CREDENTIALS_FILE, Environment, Failure, PROFILE};
use super::cloud_transport::fits_header;
use crate::clock;
use crate::os::has_hung_up;

/// Marks the errors that come from a profile.
pub(super) const ORIGIN: &str = "profile";
const KEY: &str = "aws_access_key_id";
const PROCESS: &str = "credential_process";
/// Those that get credentials in a way that only AWS's own program knows.
const INDIRECT: [&str; 3] = ["sso_session", "sso_start_url", "role_arn"];
/// Each setting, with the variables that come before it.
const DEFAULTS: [(&str, &[&str]); 3] = [
    ("region", &["AWS_REGION", "AWS_DEFAULT_REGION"]),
    ("endpoint_url", &["AWS_ENDPOINT_URL", "AWS_ENDPOINT_URL_S3", "AWS_ENDPOINT"]),
    ("ca_bundle", &["AWS_CA_BUNDLE"]),
];
const SECOND: Duration = Duration::from_secs(1);
const MINUTE: Duration = Duration::from_secs(60);

#[derive(Clone, Debug)]
pub(super) struct Profile {
    name: String,
    pub is_named: bool,
    /// Each with the profile's section there. The later has the last word.
    files: Vec<(String, String)>,
}

type Settings = BTreeMap<String, String>;

impl Profile {
    pub fn of(environment: &Environment) -> Self {
        let named = PROFILE.iter().find_map(|&name| environment.get(name)).map(|name| name.trim());
        let name = named.unwrap_or("default").to_owned();
        let section = format!("profile {name}");
        let plain = (name == "default").then(|| (CONFIG_FILE, name.clone()));
        let files =
            plain.into_iter().chain([(CONFIG_FILE, section), (CREDENTIALS_FILE, name.clone())]);
        let files =
            files.filter_map(|(file, section)| Some((environment.get(file)?.clone(), section)));
        Self { files: files.collect(), is_named: named.is_some(), name }
    }

    fn fault(&self, cause: impl std::fmt::Display) -> Failure {
        Failure::Unusable(format!("the AWS profile {:?} {cause}", self.name))
    }

    fn read(&self) -> Attempt<Settings> {
        let mut settings = Settings::new();
        for (path, wanted) in &self.files {
            let options =
                ParseOption { enabled_escape: false, enabled_quote: false, ..Default::default() };
            let bytes = match std::fs::read(path) {
                Err(cause) if cause.kind() == std::io::ErrorKind::NotFound => continue,
                read => read.map_err(|cause| {
                    self.fault(format!("cannot be read from {path:?}: {cause}"))
                })?,
            };
            // AWS's own parser lets anything follow a section's name.
            let text = String::from_utf8_lossy(&bytes);
            let lines = text.trim_start_matches('\u{feff}').lines().map(|line| {
                line.find(']')
                    .filter(|_| line.trim_start().starts_with('['))
                    .map_or(line, |end| &line[..=end])
            });
            let text = Vec::from_iter(lines).join("\n");
            // The parser's own words may quote a secret.
            let fault = |it: ini::ParseError| {
                self.fault(format!("has a fault near line {} of {path:?}", it.line))
            };
            for (section, values) in &Ini::load_from_str_opt(&text, options).map_err(fault)? {
                let section = section.unwrap_or_default().replace(['"', '\''], "");
                if section.split_whitespace().eq(wanted.split_whitespace()) {
                    // A token goes with the key beside it.
                    settings
                        .retain(|key, _| key != "aws_session_token" || !values.contains_key(KEY));
                    let values = values.iter().filter(|(_, value)| !value.is_empty());
                    settings.extend(values.map(|(key, value)| (key.to_lowercase(), value.into())));
                }
            }
        }
        Ok(settings)
    }

    /// Adds the profile's region, endpoint and certificates where no variable gives them. Says whether it has credentials.
    pub fn fill_in(&self, environment: &mut Environment) -> Attempt<bool> {
        let settings = self.read()?;
        for (key, variables) in DEFAULTS {
            if !variables.iter().any(|&name| environment.contains_key(name)) {
                environment.extend(settings.get(key).map(|it| (variables[0].into(), it.clone())));
            }
        }
        if settings.is_empty() && self.is_named {
            let files =
                std::collections::BTreeSet::from_iter(self.files.iter().map(|file| &file.0));
            return Err(self.fault(format_args!("is in none of {files:?}; check AWS_PROFILE")));
        }
        Ok([KEY, PROCESS].iter().chain(&INDIRECT).any(|&key| settings.contains_key(key)))
    }

    /// With the time at which to load them again, and that until which they serve meanwhile.
    fn load(&self) -> Attempt<(AwsCredential, [SystemTime; 2])> {
        let mut settings = self.read()?;
        let is_indirect = INDIRECT.iter().any(|&key| settings.contains_key(key));
        let mut take = |key| settings.remove(key);
        let (credential, lasts) =
            match (take(KEY).zip(take("aws_secret_access_key")), take(PROCESS)) {
                // The keys beside a role are only for assuming it.
                (Some((key_id, secret_key)), _) if !is_indirect => (
                    AwsCredential { key_id, secret_key, token: take("aws_session_token") },
                    [SECOND; 2],
                ),
                (_, Some(command)) => run(&command)
                    .map_err(|cause| self.fault(format_args!("has a {PROCESS} that {cause}")))?,
                _ if is_indirect => {
                    return Err(self.fault(format_args!(
                        "needs AWS's own program; name a profile that has \
                     `{PROCESS} = aws configure export-credentials --profile {}`",
                        self.name
                    )));
                }
                _ => return Err(self.fault("lacks aws_access_key_id or aws_secret_access_key")),
            };
        // The client would panic.
        if !credential.token.iter().chain([&credential.key_id]).all(|it| fits_header(it)) {
            return Err(self.fault("gives a malformed key or token"));
        }
        Ok((credential, lasts.map(|it| clock::now() + it)))
    }
}

/// What a `credential_process` prints, and for how long to use that. No error quotes the command or its output.
fn run(command: &str) -> Result<(AwsCredential, [Duration; 2]), String> {
    #[derive(Deserialize)]
    #[serde(rename_all = "PascalCase")]
    struct Printed {
        access_key_id: String,
        secret_access_key: String,
        session_token: Option<String>,
        expiration: Option<String>,
    }
    let output = || {
        let mut shell = Command::new("/bin/sh");
        // One that hangs must neither outlive the job nor keep its log open.
        shell
            .args(["-c", command])
            .stdin(Stdio::null())
            .stdout(Stdio::piped())
            .stderr(Stdio::null());
        // SAFETY: it makes one system call, and allocates nothing.
        unsafe { shell.pre_exec(|| Ok(set_parent_process_death_signal(Some(Signal::KILL))?)) };
        let mut child = shell.spawn()?;
        if !child.stdout.as_ref().is_some_and(|output| has_hung_up(output, MINUTE)) {
            child.kill().and_then(|()| child.wait())?;
            return Err(std::io::ErrorKind::TimedOut.into());
        }
        child.wait_with_output()
    };
    let output = output().map_err(|cause| format!("could not be run to its end: {cause}"))?;
    if !output.status.success() {
        return Err(format!("has ended with {}; run it by hand, or sign in again", output.status));
    }
    let printed: Printed = serde_json::from_slice(&output.stdout)
        .map_err(|_| "prints no JSON with AccessKeyId and SecretAccessKey")?;
    let expires =
        printed.expiration.as_deref().map(chrono::DateTime::parse_from_rfc3339).transpose();
    let left = expires
        .map_err(|_| "prints an Expiration that is no time")?
        .map(|end| SystemTime::from(end).duration_since(clock::now()).unwrap_or_default());
    let lasts = left.map_or([MINUTE, Duration::from_secs(u32::MAX.into())], |left| {
        [(left / 2).clamp(SECOND, 15 * MINUTE), left.saturating_sub(MINUTE)]
    });
    let (key_id, secret_key) = (printed.access_key_id, printed.secret_access_key);
    let token = printed.session_token.filter(|token| !token.is_empty());
    Ok((AwsCredential { key_id, secret_key, token }, lasts))
}

type Loading = Shared<BoxFuture<'static, (Attempt<Arc<AwsCredential>>, [SystemTime; 2])>>;

/// All requests share one load, which goes on if they give up.
#[derive(Debug)]
pub(super) struct Provider {
    profile: Profile,
    latest: Mutex<Option<Loading>>,
    /// These serve until that time while newer ones are loaded, or cannot be.
    valid: Mutex<Option<(Arc<AwsCredential>, SystemTime)>>,
}

impl Provider {
    pub fn new(profile: Profile) -> Self {
        Self { profile, latest: Mutex::default(), valid: Mutex::default() }
    }

    fn start(&self) -> Loading {
        let profile = self.profile.clone();
        let loading = tokio::task::spawn_blocking(move || match profile.load() {
            Ok((credential, until)) => (Ok(credential.into()), until),
            Err(failure) => (Err(failure), [clock::now() + SECOND; 2]),
        });
        let lost = |cause: tokio::task::JoinError| {
            (Err(Failure::Local(cause.to_string())), [clock::now() + SECOND; 2])
        };
        loading.map(move |loaded| loaded.unwrap_or_else(lost)).boxed().shared()
    }
}

#[async_trait]
impl CredentialProvider for Provider {
    type Credential = AwsCredential;

    async fn get_credential(&self) -> object_store::Result<Arc<AwsCredential>> {
        loop {
            let loading = self.latest.lock().get_or_insert_with(|| self.start()).clone();
            let valid = self.valid.lock().clone().filter(|it| clock::now() < it.1).map(|it| it.0);
            if let (None, Some(valid)) = (loading.clone().now_or_never(), &valid) {
                return Ok(valid.clone());
            }
            let (loaded, [due, end]) = loading.clone().await;
            loaded.iter().for_each(|it| *self.valid.lock() = Some((it.clone(), end)));
            if clock::now() < due {
                return loaded.or_else(|failure| valid.ok_or(failure)).map_err(|it| {
                    object_store::Error::Generic { store: ORIGIN, source: it.into() }
                });
            }
            self.latest.lock().take_if(|latest| latest.ptr_eq(&loading));
        }
    }
}
