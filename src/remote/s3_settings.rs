//! The settings of an S3 client, from the remote's URL, the `AWS_*` variables and a profile.

use std::sync::Arc;

use object_store::ClientOptions;
use object_store::aws::{AmazonS3, AmazonS3Builder, AmazonS3ConfigKey as Setting, AwsCredential};
use reqwest::header::{HeaderName, HeaderValue};

use super::aws_profile::{Profile, Provider};
use super::backend::{Attempt, Environment, Failure};
use super::cloud::{Cloud, no_retries};
use super::cloud_transport::{Cures, Transport, fits_header, is_endpoint, is_on, malformed};
use super::connect::Connector;
use crate::address::{Bucket, Login};

const CURES: Cures = Cures {
    access: "check the credentials and this machine's clock, and allow s3:GetObject, s3:PutObject \
        and s3:ListBucket (without the last, S3 answers 403 for a missing key)",
    credentials: "correct or renew the AWS_* credentials, or those of the profile",
    place: "check AWS_REGION and AWS_ENDPOINT_URL",
};
const ROLE_TOKEN: &str = "AWS_CONTAINER_AUTHORIZATION_TOKEN";

pub(super) fn connect(
    bucket: &Bucket,
    from: &Connector,
) -> Attempt<Cloud<AmazonS3, AwsCredential>> {
    let (profile, mut environment) = (Profile::of(&from.environment), from.environment.clone());
    let has_credentials = profile.fill_in(&mut environment);
    let (mut builder, mut role_token) = (read(from, &environment, profile, has_credentials)?, None);
    if let Some(place) = builder.get_config_value(&Setting::ContainerCredentialsFullUri)
        && builder.get_config_value(&Setting::ContainerAuthorizationTokenFile).is_none()
    {
        let token =
            from.environment.get(ROLE_TOKEN).map(|token| HeaderValue::try_from(token.trim()));
        let token = token.transpose().map_err(|_| malformed(ROLE_TOKEN))?;
        role_token = place.parse().ok().map(|place| (place, token));
        // Without a file, the client would turn to the machine's metadata service instead.
        builder = builder.with_config(Setting::ContainerAuthorizationTokenFile, "/dev/null");
    }
    let transport = Transport::new(&environment, CURES, role_token);
    let builder = builder.with_bucket_name(&bucket.name).with_retry(no_retries());
    let builder = builder.with_http_connector(transport.clone());
    let build =
        |builder: AmazonS3Builder| builder.build().map_err(|_| malformed("an AWS_* variable"));
    let store = build(builder.clone())?;
    // S3 copies an object onto itself only if that replaces its metadata.
    let replace = [(
        HeaderName::from_static("x-amz-metadata-directive"),
        HeaderValue::from_static("REPLACE"),
    )];
    let options = ClientOptions::new().with_default_headers(replace.into_iter().collect());
    let copier =
        build(builder.with_credentials(store.credentials().clone()).with_client_options(options))?;
    transport.sign_with(store.credentials());
    Ok(Cloud::new(store.credentials().clone(), [store, copier], transport, &bucket.prefix))
}

/// Checks the settings as well, because the client panics on one that does not fit in a request,
/// and asks the metadata service whenever it finds no credentials.
fn read(
    from: &Connector,
    environment: &Environment,
    profile: Profile,
    has_credentials: Attempt<bool>,
) -> Attempt<AmazonS3Builder> {
    let login = from.address.login.as_ref();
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
            return Err(malformed(name));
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
        // These are never sent. Without any, the client would ask the metadata service.
        (false, false) if is_on(builder.get_config_value(&Setting::SkipSignature)) => {
            Ok(builder.with_access_key_id("none").with_secret_access_key("none"))
        }
        (false, false) if (profile.is_named || !web_identity) && has_credentials? => {
            Ok(builder.with_credentials(Arc::new(Provider::new(profile))))
        }
        (false, false) if web_identity || from.instance_credentials => Ok(builder),
        _ => Err(Failure::Unusable(
            "no credentials for S3; set both AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, or \
             AWS_PROFILE, or use this machine's role with `digestfs config instance-credentials true`; \
             for a public bucket, set AWS_SKIP_SIGNATURE=true"
                .into(),
        )),
    }
}
