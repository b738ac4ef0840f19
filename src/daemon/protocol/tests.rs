use super::*;

/// What a keeper of version 1 says. It goes on saying so to the workers of every later release.
const ORDERS: [&str; 8] = [
    r#"{"Prepare":{"version":1,"store":{"Unix":[47,115]},"is_detached":true,"is_trial":false,"job":{"Kernel":{"mount_point":{"Unix":[47,109]},"options":{"read_only":true,"bazel":false,"tree":"e3b0c44298fc1c149afbf4c8996fb92427ae41e4649b934ca495991b7852b855","owner":{"uid":1,"gid":2,"may_write":true},"trust_users":false}}}}}"#,
    r#"{"Prepare":{"version":1,"store":{"Unix":[47,115]},"is_detached":false,"is_trial":true,"job":{"Http":{"read_only":false,"no_auth":true}}}}"#,
    r#"{"TakeOver":{"seat":{"slot":3,"token":4,"first_number":5},"loss":"Nothing"}}"#,
    r#"{"TakeOver":{"seat":{"slot":3,"token":4,"first_number":5},"loss":"Anything"}}"#,
    r#"{"ServeKernel":{"terms":{"minor":45,"capabilities":6},"device_number":7}}"#,
    r#""ServeHttp""#,
    r#""Retire""#,
    r#""Stop""#,
];

/// What it understands.
const REPORTS: [&str; 7] = [
    r#""Prepared""#,
    r#""TakenOver""#,
    r#""Serving""#,
    r#""Retired""#,
    r#""Ended""#,
    r#"{"StoreLost":{"kind":"Io","message":"gone","errno":2}}"#,
    r#"{"Failed":{"kind":"Missing","message":"no tree","errno":null}}"#,
];

fn assert_unchanged<T: Serialize + serde::de::DeserializeOwned>(json: &str) {
    assert_eq!(serde_json::to_string(&serde_json::from_str::<T>(json).unwrap()).unwrap(), json);
}

#[test]
fn the_messages_of_version_1_never_change() {
    ORDERS.into_iter().for_each(assert_unchanged::<Order>);
    REPORTS.into_iter().for_each(assert_unchanged::<Report>);
}
