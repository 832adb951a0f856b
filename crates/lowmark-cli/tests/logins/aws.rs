//! MSK's IAM login, with made-up keys. botocore checks the tokens that the broker has got.

use std::collections::BTreeSet;
use std::process::Command;
use std::sync::mpsc;

use base64::Engine;
use base64::engine::general_purpose::URL_SAFE_NO_PAD;

use crate::client::Client;
use crate::cluster::{CLUSTER, HERE};
use crate::http::serve;

const SECRET: &str = "made+up/horse";
const SESSION_TOKEN: &str = "session+horse/==";

fn msk(options: &str) -> Client {
    let file = format!(
        "security.protocol = SASL_SSL\nsasl.mechanism = AWS_MSK_IAM\n{}\
         sasl.jaas.config = software.amazon.msk.auth.iam.IAMLoginModule required {options};\n\
         sasl.client.callback.handler.class = software.amazon.msk.auth.iam.IAMClientCallbackHandler",
        CLUSTER.stores.trust("trust.jks")
    );
    Client::new(CLUSTER.recording, &file)
}

fn with_key(client: Client, id: &str) -> Client {
    client
        .with("AWS_REGION", "eu-west-1")
        .with("AWS_ACCESS_KEY_ID", id)
        .with("AWS_SECRET_ACCESS_KEY", SECRET)
}

#[track_caller]
fn check_tokens(region: &str, id: &str, session_token: &str) {
    let has_id = |token: &String| {
        URL_SAFE_NO_PAD.decode(token).is_ok_and(|url| String::from_utf8_lossy(&url).contains(id))
    };
    let tokens = BTreeSet::from_iter(CLUSTER.recorded("token").into_iter().filter(has_id));
    assert!(!tokens.is_empty());
    for token in tokens {
        let mut python = Command::new("/usr/bin/python3");
        python.arg(format!("{HERE}/check_iam_token.py")).env("AWS_EC2_METADATA_DISABLED", "true");
        let output = python.args([&token, region, id, SECRET, session_token]).output().unwrap();
        assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    }
}

#[test]
fn msks_file_with_a_key_in_the_environment() {
    with_key(msk(""), "MADEUPVARIABLE").uses_every_client();
    check_tokens("eu-west-1", "MADEUPVARIABLE", "");
}

#[test]
fn a_named_profile_comes_before_the_environment() {
    let client = msk(r#"awsProfileName="ops""#)
        .with("AWS_ACCESS_KEY_ID", "OTHER")
        .with("AWS_SECRET_ACCESS_KEY", "x");
    client.file(".aws/config", "[profile ops]\nregion = us-east-2\n");
    client.is_refused(r#"the profile "ops" does not exist, or has no credentials"#);
    let key = format!(
        "[ops]\r\naws_access_key_id = MADEUPPROFILE\r\naws_secret_access_key = {SECRET}\r\n\
         aws_session_token = {SESSION_TOKEN}\r\n"
    );
    client.file(".aws/credentials", key);
    client.reads();
    check_tokens("us-east-2", "MADEUPPROFILE", SESSION_TOKEN);
}

#[test]
fn a_role_is_assumed() {
    let (sender, requests) = mpsc::channel();
    let sts = serve(None, move |request| {
        let asked =
            format!("{} {} {}", request.line, request.body, request.headers["authorization"]);
        if asked.contains("forbidden") {
            return (
                403,
                "<ErrorResponse><Error><Code>AccessDenied</Code></Error></ErrorResponse>".into(),
            );
        }
        sender.send(asked).unwrap();
        let end = jiff::Timestamp::now() + jiff::SignedDuration::from_hours(1);
        let key = format!(
            "<AccessKeyId>MADEUPASSUMEDROLE</AccessKeyId><SecretAccessKey>{SECRET}</SecretAccessKey>\
             <SessionToken>{SESSION_TOKEN}</SessionToken><Expiration>{end:.0}</Expiration>"
        );
        let result =
            format!("<AssumeRoleResult><Credentials>{key}</Credentials></AssumeRoleResult>");
        (200, format!("<AssumeRoleResponse>{result}</AssumeRoleResponse>"))
    });
    let client = |role| {
        let options = format!(
            r#"awsRoleArn="arn:aws:iam::123456789012:role/{role}" awsRoleSessionName="billing" awsStsRegion="us-west-2""#
        );
        with_key(msk(&options), "MADEUPCALLER").with("AWS_ENDPOINT_URL_STS", &sts)
    };
    client("reader").reads();
    check_tokens("eu-west-1", "MADEUPASSUMEDROLE", SESSION_TOKEN);
    let asked = requests.try_recv().unwrap();
    for part in [
        "Action=AssumeRole",
        "reader",
        "RoleSessionName=billing",
        "MADEUPCALLER/",
        "/us-west-2/sts/",
    ] {
        assert!(asked.contains(part), "{asked}");
    }
    client("forbidden").is_refused("cannot assume the role");
}

/// The container stands for any later source, such as the machine's own role.
#[test]
fn a_source_that_fails_is_named_and_no_other_takes_its_place() {
    let container = serve(None, |_| {
        let end = jiff::Timestamp::now() + jiff::SignedDuration::from_hours(1);
        let key = format!(r#""AccessKeyId": "MADEUPCONTAINER", "SecretAccessKey": "{SECRET}""#);
        (200, format!(r#"{{{key}, "Token": "{SESSION_TOKEN}", "Expiration": "{end:.0}"}}"#))
    });
    let client = msk("")
        .with("AWS_REGION", "eu-west-1")
        .with("AWS_CONTAINER_CREDENTIALS_FULL_URI", &container);
    client.reads();
    check_tokens("eu-west-1", "MADEUPCONTAINER", SESSION_TOKEN);
    client.file(".aws/config", "[default]\ncredential_process = /bin/false\n");
    client.expect("groups --list --timeout 3000", 1, "no credentials came from credential_process");
    let token = client.file("token", "made-up");
    client
        .with("AWS_ENDPOINT_URL_STS", serve(None, |_| (503, String::new())))
        .with("AWS_ROLE_ARN", "arn:aws:iam::123456789012:role/pod")
        .with("AWS_WEB_IDENTITY_TOKEN_FILE", token)
        .expect("groups --list --timeout 3000", 1, "no credentials came from the web identity");
}

#[test]
fn what_is_missing_is_named() {
    msk("").is_refused("set sasl.aws.region or AWS_REGION");
    msk("").with("AWS_REGION", "eu-west-1").expect(
        "groups --list --timeout 3000",
        1,
        "no credentials",
    );
}
