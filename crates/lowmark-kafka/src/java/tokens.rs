//! Translates the logins that use tokens: Kafka's and Strimzi's OAuth, and MSK's IAM.

use lowmark_login::join_extensions;

use super::jaas::Jaas;
use super::settings::{JavaSettings, take};

const LOGIN_HANDLER: &str = "sasl.login.callback.handler.class";
const CLIENT_HANDLER: &str = "sasl.client.callback.handler.class";
const RETRIEVER: &str = "sasl.oauthbearer.jwt.retriever.class";
const HOST_CHECK: &str = "oauth.ssl.endpoint.identification.algorithm";
const URL: &str = "sasl.oauthbearer.token.endpoint.url";

/// The classes that lowmark stands in for, without their packages, which differ between versions.
const CLASSES: [(&str, &str, Handler); 10] = [
    (LOGIN_HANDLER, "OAuthBearerLoginCallbackHandler", Handler::Other),
    (LOGIN_HANDLER, "OAuthBearerUnsecuredLoginCallbackHandler", Handler::Other),
    (LOGIN_HANDLER, "JaasClientOauthLoginCallbackHandler", Handler::Other),
    (LOGIN_HANDLER, "IAMOAuthBearerLoginCallbackHandler", Handler::Iam),
    (CLIENT_HANDLER, "IAMOAuthBearerLoginCallbackHandler", Handler::Iam),
    (CLIENT_HANDLER, "IAMClientCallbackHandler", Handler::Iam),
    (CLIENT_HANDLER, "OAuthBearerSaslClientCallbackHandler", Handler::Other),
    (RETRIEVER, "ClientCredentialsJwtRetriever", Handler::Other),
    (RETRIEVER, "DefaultJwtRetriever", Handler::Other),
    (RETRIEVER, "FileJwtRetriever", Handler::Other),
];

/// Kafka's options, and then Strimzi's.
const OAUTH_OPTIONS: &[(&str, &str)] = &[
    ("clientId", "sasl.oauthbearer.client.credentials.client.id"),
    ("clientSecret", "sasl.oauthbearer.client.credentials.client.secret"),
    ("scope", "sasl.oauthbearer.scope"),
    ("ssl.truststore.location", "https.ca.location"),
    ("ssl.truststore.password", "https.ca.password"),
    ("oauth.token.endpoint.uri", URL),
    ("oauth.client.id", "sasl.oauthbearer.client.credentials.client.id"),
    ("oauth.client.secret", "sasl.oauthbearer.client.credentials.client.secret"),
    ("oauth.scope", "sasl.oauthbearer.scope"),
    ("oauth.audience", "sasl.oauthbearer.audience"),
    ("oauth.username.claim", "sasl.oauthbearer.sub.claim.name"),
    ("oauth.ssl.truststore.location", "https.ca.location"),
    ("oauth.ssl.truststore.password", "https.ca.password"),
];

const OAUTH_TUNING: &[&str] = &[
    "ssl.protocol",
    "oauth.access.token.is.jwt",
    "oauth.connect.timeout.seconds",
    "oauth.enable.metrics",
    "oauth.fallback.username.claim",
    "oauth.fallback.username.prefix",
    "oauth.http.retries",
    "oauth.http.retry.pause.millis",
    "oauth.include.accept.header",
    "oauth.max.token.expiry.seconds",
    "oauth.read.timeout.seconds",
    HOST_CHECK,
    "oauth.ssl.secure.random.implementation",
];

const IAM_OPTIONS: &[(&str, &str)] = &[
    ("awsProfileName", "sasl.aws.profile"),
    ("awsRoleArn", "sasl.aws.role.arn"),
    ("awsRoleSessionName", "sasl.aws.role.session.name"),
    ("awsRoleExternalId", "sasl.aws.role.external.id"),
    ("awsRoleAccessKeyId", "sasl.aws.access.key.id"),
    ("awsRoleSecretAccessKey", "sasl.aws.secret.access.key"),
    ("awsRoleSessionToken", "sasl.aws.session.token"),
    ("awsStsRegion", "sasl.aws.sts.region"),
];

const IAM_TUNING: &[&str] =
    &["awsAddDefaultProviders", "awsDebugCreds", "awsMaxBackOffTimeMs", "awsMaxRetries"];

/// Whose code a file names.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Handler {
    Iam,
    Other,
}

pub(super) fn take_classes(settings: &mut JavaSettings) -> Result<Handler, String> {
    let mut found = Handler::Other;
    for property in [LOGIN_HANDLER, CLIENT_HANDLER, RETRIEVER] {
        let Some(class) = take(settings, property) else { continue };
        let name = class.rsplit('.').next().unwrap_or_default();
        match CLASSES.iter().find(|known| (known.0, known.1) == (property, name)) {
            Some((.., Handler::Iam)) => found = Handler::Iam,
            Some(_) => {}
            None if property == LOGIN_HANDLER => _ = settings.insert(property.to_owned(), class),
            None => return Err(format!("{property} names Java code, which lowmark cannot run")),
        }
    }
    Ok(found)
}

pub(super) fn translate_oauth(mut jaas: Jaas, settings: &mut JavaSettings) -> Result<(), String> {
    // The options are then for that class.
    if settings.contains_key(LOGIN_HANDLER) {
        if !jaas.take_prefixed(&["extension_"]).is_empty() {
            tracing::warn!(target: "lowmark", "the extensions in sasl.jaas.config have no effect: `oauth_token` gives them");
        }
        return Ok(());
    }
    if jaas.is_blank(HOST_CHECK) {
        return Err(format!(
            "{HOST_CHECK} is empty, and lowmark always checks the token endpoint's host name"
        ));
    }
    jaas.rename(OAUTH_OPTIONS, settings);
    // A store's content tells its type.
    jaas.take_prefixed(&["ssl.truststore.type", "oauth.ssl.truststore.type"]);
    for name in ["ssl.truststore.certificates", "oauth.ssl.truststore.certificates"] {
        if let Some(text) = jaas.take(name) {
            let pem = super::tls::rewrap(&text);
            let pem = pem.ok_or_else(|| format!("{name} in sasl.jaas.config is not whole PEM"))?;
            settings.insert("https.ca.pem".to_owned(), pem);
        }
    }
    if let Some(path) = jaas.take("oauth.access.token.location") {
        settings.insert(URL.to_owned(), format!("file:{path}"));
    }
    let extensions =
        jaas.take_prefixed(&["extension_", "oauth.sasl.extension.", "unsecuredLoginExtension_"]);
    if !extensions.is_empty() {
        let list = join_extensions(extensions.iter().map(|(name, value)| (&**name, &**value)));
        settings.insert("sasl.oauthbearer.extensions".to_owned(), list);
    }
    if let Some(principal) = jaas.take("unsecuredLoginStringClaim_sub") {
        let life = jaas.take("unsecuredLoginLifetimeSeconds").unwrap_or_else(|| "3600".into());
        let config = format!("principal={principal} lifeSeconds={life}");
        settings.insert("sasl.oauthbearer.config".to_owned(), config);
        settings.insert("enable.sasl.oauthbearer.unsecure.jwt".to_owned(), "true".to_owned());
    }
    jaas.finish("OAUTHBEARER", OAUTH_TUNING)
}

pub(super) fn translate_iam(mut jaas: Jaas, settings: &mut JavaSettings) -> Result<(), String> {
    jaas.rename(IAM_OPTIONS, settings);
    jaas.finish("MSK IAM", IAM_TUNING)
}
