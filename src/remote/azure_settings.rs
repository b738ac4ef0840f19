//! The settings of an Azure client, from the `AZURE_*` variables and the remote's URL.

use object_store::azure::{
    AzureConfigKey as Setting, AzureCredential, MicrosoftAzure, MicrosoftAzureBuilder,
};

use super::backend::{Attempt, Failure};
use super::cloud::{Cloud, no_retries};
use super::cloud_transport::{Cures, Transport, fits_header, is_endpoint, is_on, malformed};
use super::connect::Connector;
use crate::address::{Bucket, Login};

const CURES: Cures = Cures {
    access: "check the credentials and this machine's clock, and allow reading and writing blobs",
    credentials: "correct or renew the AZURE_* credentials",
    place: "check AZURE_STORAGE_ACCOUNT and AZURE_STORAGE_ENDPOINT",
};
const CONNECTION_STRING: &str = "AZURE_STORAGE_CONNECTION_STRING";

pub(super) fn connect(
    container: &Bucket,
    from: &Connector,
) -> Attempt<Cloud<MicrosoftAzure, AzureCredential>> {
    let transport = Transport::new(&from.environment, CURES, None);
    let builder = read(from)?.with_container_name(&container.name).with_retry(no_retries());
    let store = builder.with_http_connector(transport.clone()).build();
    let store = store.map_err(|_| malformed("the account's key, or another AZURE_* variable,"))?;
    Ok(Cloud::new(
        store.credentials().clone(),
        [store.clone(), store],
        transport,
        &container.prefix,
    ))
}

/// The names of Azure's own tools, and then the client's.
fn setting_of(variable: &str) -> Option<Setting> {
    match variable {
        "AZURE_STORAGE_ACCOUNT" => Some(Setting::AccountName),
        "AZURE_STORAGE_KEY" => Some(Setting::AccessKey),
        "AZURE_STORAGE_SERVICE_ENDPOINT" => Some(Setting::Endpoint),
        // A type of credential could choose the metadata service.
        _ => variable.to_ascii_lowercase().parse().ok().filter(|it| *it != Setting::CredentialType),
    }
}

fn connection_settings(text: &str) -> Vec<(Setting, String)> {
    let field = |name: &str| {
        let mut fields = text.trim().split(';').filter_map(|field| field.split_once('='));
        fields
            .find(|(key, _)| key.trim().eq_ignore_ascii_case(name))
            .map(|it| it.1.trim().to_owned())
    };
    let in_other_cloud =
        || Some(format!("https://{}.blob.{}", field("AccountName")?, field("EndpointSuffix")?));
    let settings = [
        (Setting::AccountName, field("AccountName")),
        (Setting::AccessKey, field("AccountKey")),
        (Setting::SasKey, field("SharedAccessSignature")),
        (Setting::Endpoint, field("BlobEndpoint").or_else(in_other_cloud)),
        (Setting::UseEmulator, field("UseDevelopmentStorage")),
    ];
    settings.into_iter().filter_map(|(setting, value)| Some((setting, value?))).collect()
}

/// Checks the settings as well, because the client panics on one that does not fit in a request,
/// and asks the metadata service whenever it finds no credentials.
fn read(from: &Connector) -> Attempt<MicrosoftAzureBuilder> {
    let variables = from.environment.iter().filter_map(|(name, value)| {
        Some((name.as_str(), (setting_of(name)?, value.trim().to_owned())))
    });
    let connection = from.environment.get(CONNECTION_STRING).map(|it| connection_settings(it));
    let connection = connection.into_iter().flatten().map(|setting| (CONNECTION_STRING, setting));
    let login = from.address.login.iter().flat_map(|Login { user, password }| {
        [(Setting::AccountName, user.clone()), (Setting::AccessKey, password.clone())]
    });
    let mut builder = MicrosoftAzureBuilder::new();
    // Each source overrides those before it.
    for (name, (setting, value)) in
        variables.chain(connection).chain(login.map(|it| ("the URL", it)))
    {
        let fits = match setting {
            Setting::Token if from.address.login.is_some() => continue,
            Setting::Endpoint | Setting::AuthorityHost | Setting::MsiEndpoint => {
                is_endpoint(&value)
            }
            Setting::AccountName | Setting::AuthorityId => {
                value.chars().all(|c| c.is_ascii_alphanumeric() || "-.".contains(c))
            }
            Setting::Token | Setting::SasKey | Setting::AccessKey => fits_header(&value),
            _ => true,
        };
        if !fits {
            return Err(malformed(name));
        }
        builder = builder.with_config(setting, value);
    }

    let has = |setting| builder.get_config_value(&setting).is_some();
    let is_on = |setting| is_on(builder.get_config_value(&setting));
    let is_principal = has(Setting::ClientId)
        && has(Setting::AuthorityId)
        && (has(Setting::ClientSecret) || has(Setting::FederatedTokenFile));
    let has_credentials =
        [Setting::AccessKey, Setting::SasKey, Setting::Token].into_iter().any(has)
            || is_principal
            || is_on(Setting::UseAzureCli)
            || from.instance_credentials;
    match (has(Setting::AccountName), has(Setting::Endpoint)) {
        _ if is_on(Setting::UseEmulator) => Ok(builder),
        // This is never sent. Without it, the client would ask the metadata service.
        (true, _) if is_on(Setting::SkipSignature) => {
            Ok(builder.with_bearer_token_authorization("none"))
        }
        (true, _) if has_credentials => Ok(builder),
        // Only a key's signature has the account's name in it.
        (false, true) if has_credentials && !has(Setting::AccessKey) => {
            Ok(builder.with_account(""))
        }
        _ => Err(Failure::Unusable(format!(
            "no credentials for Azure; set {CONNECTION_STRING}, or AZURE_STORAGE_ACCOUNT with \
             AZURE_STORAGE_KEY or AZURE_STORAGE_SAS_TOKEN, or use this machine's identity with \
             `digestfs config instance-credentials true`"
        ))),
    }
}
