use super::servers::Azurite;
use super::*;
use crate::ErrorKind::Unavailable;

#[test]
fn the_metadata_service_is_asked_only_when_allowed() {
    let server = HttpCache::start();
    let (url, identity) = (server.url(), format!("{}/identity", server.url()));
    let variables = [
        ("AZURE_STORAGE_ACCOUNT", "account"),
        ("AZURE_STORAGE_ENDPOINT", &*url),
        ("AZURE_MSI_ENDPOINT", &*identity),
        ("AZURE_CREDENTIAL_TYPE", "managed_identity"),
    ];
    assert_fails(
        fetch(&remote("az://cache", &variables), key()),
        Unavailable,
        "instance-credentials",
    );
    assert_eq!(server.count("", ""), 0);
    server.insert("/identity", r#"{"access_token": "granted", "expires_on": "32503680000"}"#);
    assert_eq!(fetch(&connect("az://cache", &variables, true), key()).unwrap(), None);
    assert_eq!(server.requests().pop().unwrap().header("authorization"), Some("Bearer granted"));
}

#[test]
fn each_usual_form_of_credentials_is_used() {
    let server = HttpCache::start();
    let (account, endpoint) =
        (("AZURE_STORAGE_ACCOUNT", "me"), ("AZURE_STORAGE_ENDPOINT", &*server.url()));
    let by_key = format!(" accountname=me;AccountKey=a2V5;BlobEndpoint={};\n", server.url());
    let by_signature = format!("BlobEndpoint={};SharedAccessSignature=sv=1&sig=x%3D", server.url());
    for (address, variables, sign) in [
        ("az://cache/ci", vec![account, endpoint, ("AZURE_STORAGE_KEY", "a2V5")], "SharedKey me:"),
        ("az://me:a2V5@cache/ci", vec![endpoint], "SharedKey me:"),
        ("az://cache/ci", vec![("AZURE_STORAGE_CONNECTION_STRING", &*by_key)], "SharedKey me:"),
        ("az://cache/ci", vec![("AZURE_STORAGE_CONNECTION_STRING", &*by_signature)], "sig=x%3D"),
        (
            "az://cache/ci",
            vec![account, endpoint, ("AZURE_STORAGE_SAS_TOKEN", "?sv=1&sig=x")],
            "sig=x",
        ),
    ] {
        assert_eq!(fetch(&remote(address, &variables), key()).unwrap(), None);
        let request = server.requests().pop().unwrap();
        assert_eq!(request.path(), format!("/cache/ci/{}", key().sharded()));
        assert!(format!("{request:?}").contains(sign), "{request:?}");
    }
}

#[test]
fn a_malformed_setting_is_named() {
    let server = HttpCache::start();
    for (name, value) in [
        ("AZURE_STORAGE_ENDPOINT", "http://a:hunter2@127.0.0.1:9"),
        ("AZURE_STORAGE_ACCOUNT", "a\nb"),
        ("AZURE_STORAGE_TOKEN", "hunter2\nb"),
    ] {
        let variables = [
            ("AZURE_STORAGE_ENDPOINT", &*server.url()),
            ("AZURE_STORAGE_ACCOUNT", "me"),
            ("AZURE_STORAGE_KEY", "a2V5"),
            (name, value),
        ];
        assert_fails(remote("az://cache", &variables).probe(), Unavailable, name);
    }
}

#[test]
#[ignore = "needs Azurite"]
fn azurite_reports_a_wrong_key_and_a_missing_container() {
    let server = Azurite::start();
    for (secret, container, words) in [
        ("d3Jvbmc=", Azurite::CONTAINER, "credentials"),
        (Azurite::KEY, "absent", "ContainerNotFound"),
    ] {
        let address = format!("az://{}:{secret}@{container}", Azurite::ACCOUNT);
        let remote = remote(&address, &[("AZURE_STORAGE_ENDPOINT", &server.endpoint())]);
        assert_fails(remote.size(FULL, key()), Unavailable, words);
        assert_fails(fetch(&remote, key()), Unavailable, words);
    }
}

#[test]
#[ignore = "needs Azurite"]
fn azurite_takes_one_large_object_from_two_hosts_at_once() {
    let server = Azurite::start();
    let address = format!("az://{}:{}@{}", Azurite::ACCOUNT, Azurite::KEY, Azurite::CONTAINER);
    let bytes = vec![1; 40 << 20];
    let push = || {
        let remote = remote(&address, &[("AZURE_STORAGE_ENDPOINT", &server.endpoint())]);
        remote.put(FULL, key(), crate::remote::Source::Bytes(&bytes)).unwrap();
        assert_eq!(remote.size(FULL, key()).unwrap(), Some(bytes.len() as u64));
    };
    std::thread::scope(|scope| (0..2).for_each(|_| drop(scope.spawn(push))));
}
