//! The settings of an S3 client, from the `AWS_*` variables and the remote's URL.

use object_store::aws::{AmazonS3Builder, AmazonS3ConfigKey as Setting};
use url::Url;

use super::backend::{Attempt, Environment, Failure};
use crate::address::Login;

/// Checks the settings as well, because the client panics on one that does not fit in a request,
/// and asks the metadata service whenever it finds no credentials.
pub(super) fn read(
    login: Option<&Login>,
    environment: &Environment,
    instance_credentials: bool,
) -> Attempt<AmazonS3Builder> {
    let mut builder = AmazonS3Builder::new();
    for (name, value) in environment {
        let Ok(setting) = name.to_ascii_lowercase().parse() else { continue };
        let value = value.trim();
        let fits = match setting {
            // A session token belongs to the variables' keys, not to the URL's.
            Setting::Token if login.is_some() => continue,
            Setting::Endpoint
            | Setting::S3Endpoint
            | Setting::StsEndpoint
            | Setting::MetadataEndpoint
            | Setting::ContainerCredentialsFullUri => is_endpoint(value),
            Setting::Region | Setting::DefaultRegion => {
                value.chars().all(|c| c.is_ascii_alphanumeric() || "-_".contains(c))
            }
            Setting::AccessKeyId | Setting::Token => fits_header(value),
            _ => true,
        };
        if !fits {
            return Err(Failure::Unusable(format!("{name} is malformed; set it again")));
        }
        builder = builder.with_config(setting, value);
    }
    if let Some(Login { user, password }) = login {
        if !fits_header(user) || password.is_empty() {
            let cure = "write s3://KEY:SECRET@BUCKET/PREFIX";
            return Err(Failure::Unusable(format!("the URL's credentials are malformed; {cure}")));
        }
        builder = builder.with_access_key_id(user).with_secret_access_key(password);
    }

    let has = |setting| builder.get_config_value(&setting).is_some();
    let web_identity = has(Setting::WebIdentityTokenFile) && has(Setting::RoleArn);
    match (has(Setting::AccessKeyId), has(Setting::SecretAccessKey)) {
        (true, true) => Ok(builder),
        (false, false) if web_identity || instance_credentials => Ok(builder),
        _ => Err(Failure::Unusable(
            "no credentials for S3; set both AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, or \
             neither and use this machine's role with `digestfs config instance-credentials true`"
                .into(),
        )),
    }
}

fn fits_header(value: &str) -> bool {
    !value.is_empty() && value.bytes().all(|byte| byte.is_ascii_graphic())
}

fn is_endpoint(value: &str) -> bool {
    value.parse::<http::Uri>().is_ok_and(|uri| uri.scheme().is_some())
        && !value.contains(['@', '?', '#'])
        && Url::parse(value).is_ok_and(|url| matches!(url.scheme(), "http" | "https"))
}
