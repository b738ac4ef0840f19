//! Finding a job's scope: from its CI system, or else from its checkout.

use std::os::unix::ffi::OsStringExt;
use std::os::unix::fs::MetadataExt;

use anyhow::{Context, Result};
use serde_json::Value;

use super::Globals;
use crate::cache::JobContext;
use crate::files::save::Workspace;
use crate::names::{Scope, Space};
use crate::store::Rights;

const MAX_TOKEN: usize = 2048;

/// Saves belong to their project. Tools' keys hash their inputs already, so all projects share them.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Purpose {
    Saves,
    Tools,
}

impl Purpose {
    pub fn of(space: &Space) -> Self {
        if space.as_str() == Space::SAVES { Self::Saves } else { Self::Tools }
    }
}

/// What a CI system says of the job.
struct CiJob {
    repository: Option<String>,
    /// The part below the project, unless the job is known to run the default branch.
    below: Option<Vec<u8>>,
    label: String,
}

impl Globals {
    /// With the scope that was named, or else the token's.
    pub fn named_context(&self) -> Result<JobContext> {
        let token = text("DIGESTFS_TOKEN").filter(|token| token.len() <= MAX_TOKEN);
        let scope = match &self.scope {
            Some(typed) => typed.parse().context("--scope")?,
            None => {
                token.as_deref().and_then(Rights::claimed_by).map(|it| it.scope).unwrap_or_default()
            }
        };
        Ok(JobContext { scope, token, label: String::new() })
    }

    pub fn context(&self, purpose: Purpose) -> Result<JobContext> {
        let (mut context, job) = (self.named_context()?, ci_job());
        let below = job.as_ref().and_then(|job| job.below.as_deref());
        if self.scope.is_none() && (below.is_some() || purpose == Purpose::Saves) {
            let repository = job
                .as_ref()
                .and_then(|job| job.repository.clone())
                .or_else(|| Workspace::find().ok()?.origin());
            // What is not the default branch must not land in the fleet's scope.
            let project = repository.map(|it| project_of(&it)).or(below.map(|_| "unknown".into()));
            let found =
                Scope::of(&Vec::from_iter(project.iter().map(String::as_bytes).chain(below)));
            context.scope = context.scope.leading(&found);
        }
        let label = text("DIGESTFS_JOB").or(job.map(|job| job.label));
        Ok(JobContext { label: label.unwrap_or_default(), ..context })
    }

    /// Under a plain `sudo`, nothing says whose job this is. It may be a pull request's.
    pub fn is_scope_a_guess(&self, workspace: &Workspace) -> bool {
        let is_anothers =
            |meta: std::fs::Metadata| meta.uid() != rustix::process::geteuid().as_raw();
        self.scope.is_none()
            && workspace.is_checkout
            && !text("DIGESTFS_TOKEN").is_some_and(|token| Rights::is_signed(&token))
            && ci_job().is_none()
            && workspace.root.join(".git").symlink_metadata().is_ok_and(is_anothers)
    }
}

fn bytes(name: &str) -> Option<Vec<u8>> {
    std::env::var_os(name).map(OsStringExt::into_vec).filter(|value| !value.is_empty())
}

fn text(name: &str) -> Option<String> {
    Some(String::from_utf8_lossy(&bytes(name)?).trim().to_owned()).filter(|value| !value.is_empty())
}

fn part(kind: &str, name: impl AsRef<[u8]>) -> Option<Vec<u8>> {
    Some([kind.as_bytes(), b"-", name.as_ref()].concat())
}

/// The event decides, and not the ref: a fork may call its branch anything.
fn classify(
    request: Option<String>,
    tag: Option<Vec<u8>>,
    branch: Option<Vec<u8>>,
    default: Option<Vec<u8>>,
) -> Option<Vec<u8>> {
    match (request, tag, branch) {
        (Some(number), ..) => part("pr", number),
        (_, Some(tag), _) => part("tag", tag),
        (.., branch @ Some(_)) if branch == default => None,
        (.., branch) => part("branch", branch.unwrap_or_default()),
    }
}

fn ci_job() -> Option<CiJob> {
    let label = |name| text(name).unwrap_or_default();
    if text("GITHUB_ACTIONS").is_some() {
        Some(github_job())
    } else if text("GITLAB_CI").is_some() {
        let request = text("CI_MERGE_REQUEST_IID").or_else(|| text("CI_EXTERNAL_PULL_REQUEST_IID"));
        let branch = bytes("CI_COMMIT_BRANCH").or_else(|| bytes("CI_COMMIT_REF_NAME"));
        Some(CiJob {
            repository: text("CI_MERGE_REQUEST_PROJECT_URL").or_else(|| text("CI_PROJECT_URL")),
            below: classify(request, bytes("CI_COMMIT_TAG"), branch, bytes("CI_DEFAULT_BRANCH")),
            label: label("CI_JOB_ID"),
        })
    } else if text("BUILDKITE").is_some() {
        let request = text("BUILDKITE_PULL_REQUEST").filter(|number| number != "false");
        let default = bytes("BUILDKITE_PIPELINE_DEFAULT_BRANCH");
        Some(CiJob {
            repository: text("BUILDKITE_REPO"),
            below: classify(request, bytes("BUILDKITE_TAG"), bytes("BUILDKITE_BRANCH"), default),
            label: label("BUILDKITE_JOB_ID"),
        })
    } else {
        None
    }
}

fn github_job() -> CiJob {
    let read = |path| {
        let warn = |cause: &_| {
            log::warn!(
                "cannot read the event {path:?}, so no branch counts as the default: {cause}"
            )
        };
        std::fs::read(&path).inspect_err(warn).ok()
    };
    let payload = std::env::var_os("GITHUB_EVENT_PATH").and_then(read);
    let payload: Value =
        payload.and_then(|bytes| serde_json::from_slice(&bytes).ok()).unwrap_or_default();
    let (event, run) =
        (text("GITHUB_EVENT_NAME").unwrap_or_default(), text("GITHUB_RUN_ID").unwrap_or_default());
    let full_ref = bytes("GITHUB_REF").unwrap_or_default();
    let named =
        |kind: &str| full_ref.strip_prefix(format!("refs/{kind}/").as_bytes()).map(<[u8]>::to_vec);

    // Some events run a pull request's code under the ref of the default branch.
    let trigger = &payload["workflow_run"];
    let default = payload["repository"]["default_branch"].as_str();
    let is_for_request = event.starts_with("pull_request")
        || named("pull").is_some()
        || payload["issue"]["pull_request"].is_object()
        || event == "issue_comment" && !payload["issue"].is_object()
        || event == "workflow_run"
            && !(matches!(
                trigger["event"].as_str(),
                Some("push" | "schedule" | "workflow_dispatch")
            ) && trigger["head_branch"].as_str() == default
                && trigger["head_repository"]["id"] == payload["repository"]["id"]);
    let in_payload =
        [&payload["pull_request"], &payload["issue"], &trigger["pull_requests"][0], &payload];
    let number = (in_payload
        .iter()
        .find_map(|it| it["number"].as_u64())
        .map(|number| number.to_string()))
    .or_else(|| Some(String::from_utf8(named("pull")?).ok()?.split('/').next()?.to_owned()));
    let request = is_for_request.then(|| number.unwrap_or_else(|| format!("of-run-{run}")));
    // Only the default branch has schedules.
    let default = if event == "schedule" { named("heads") } else { default.map(Vec::from) };
    let server = text("GITHUB_SERVER_URL").unwrap_or_else(|| "https://github.com".into());
    CiJob {
        repository: text("GITHUB_REPOSITORY").map(|name| format!("{server}/{name}")),
        below: classify(request, named("tags"), named("heads"), default),
        label: text("GITHUB_JOB").map_or(run.clone(), |job| format!("{run}/{job}")),
    }
}

/// The host and the path of a repository, joined by `+`, however a clone spells them.
fn project_of(address: &str) -> String {
    let address = address.trim().trim_end_matches('/');
    let (place, path) = match address.split_once("://") {
        // A password may have a slash.
        Some((_, rest)) => {
            rest.rsplit_once('@').map_or(rest, |it| it.1).split_once('/').unwrap_or_default()
        }
        None => address
            .split_once(':')
            .filter(|(place, _)| !place.contains('/'))
            .unwrap_or(("", address)),
    };
    let host = place.rsplit('@').next().unwrap_or_default().to_lowercase();
    let host = host
        .rsplit_once(':')
        .filter(|(_, port)| port.parse::<u16>().is_ok())
        .map_or(&*host, |it| it.0);
    // Some hosts have another name, or another start of the path, for one of the two protocols.
    let host =
        ["ssh.", "altssh.", "www."].iter().find_map(|it| host.strip_prefix(it)).unwrap_or(host);
    let path = if host.is_empty() { path.into() } else { path.to_lowercase() };
    let path = path.split(['?', '#']).next().unwrap_or_default().trim_end_matches('/');
    let path = path.strip_suffix(".git").unwrap_or(path).trim_matches('/');
    let path = ["v3/", "scm/"]
        .iter()
        .find_map(|it| path.strip_prefix(it).filter(|rest| rest.contains('/')))
        .unwrap_or(path);
    let parts = [host].into_iter().chain(path.split('/').filter(|it| !matches!(*it, "" | "_git")));
    Vec::from_iter(parts.map(|part| part.replace('+', "++"))).join("+")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_clone_of_a_repository_has_the_same_project() {
        let same = |addresses: &[&str], project: &str| {
            addresses.iter().for_each(|it| assert_eq!(project_of(it), project, "{it}"))
        };
        let clones = [
            "https://example.com/Acme/app",
            "https://user:pa/ss@EXAMPLE.com:8443/acme/app.git/",
            "git@example.com:acme/app.git",
            "ssh://git@ssh.example.com:443/acme/app.git",
            "https://example.com/scm/acme/app.git?token=secret",
        ];
        same(&clones, "example.com+acme+app");
        same(
            &["git@ssh.example.com:v3/org/team/app", "https://org@example.com/org/team/_git/app"],
            "example.com+org+team+app",
        );
        same(&["/srv/App.git", "file:///srv/App/.git"], "+srv+App");
        same(&["https://example.com/acme+app"], "example.com+acme++app");
    }
}
