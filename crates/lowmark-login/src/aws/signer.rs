//! Makes MSK's token: a URL for the action `kafka-cluster:Connect`, signed with Signature Version 4.

use std::error::Error as _;
use std::time::{Duration, SystemTime};

use base64::Engine;
use base64::engine::general_purpose::URL_SAFE_NO_PAD;
use lowmark_core::{Cause, ClientError as Error};
use reqsign_aws_v4::{
    AssumeRoleCredentialProvider, AssumeRoleWithWebIdentityCredentialProvider, Credential,
    DefaultCredentialProvider, ECSCredentialProvider, EMPTY_STRING_SHA256,
    IMDSv2CredentialProvider, PayloadChecksumMode, PayloadHash, ProcessCredentialProvider,
    RequestSigner, SharedConfig, StaticCredentialProvider,
};
use reqsign_core::{
    Context, ErrorKind, ProvideCredential, ProvideCredentialDyn, SignRequest, Signer,
};

use super::context::context;
use super::{Iam, Role};
use crate::http::{block_on, failed};
use crate::token::Token;

/// That of AWS's own signers.
const LIFETIME: Duration = Duration::from_secs(900);

/// A profile that gives credentials has one of these.
const CREDENTIAL_SETTINGS: [&str; 5] =
    ["aws_access_key_id", "role_arn", "sso_session", "sso_start_url", "credential_process"];

impl Iam {
    pub(crate) fn fetch(&self) -> Result<Token, Error> {
        let token = block_on(async {
            let context = context();
            let region = self.region(&context).await?;
            let mut credential = self.own_credential(&context).await?;
            if let Some(role) = &self.role {
                let assumed = role.assume(&context, &region, &credential).await;
                credential = assumed.map_err(|error| error.context("cannot assume the role"))?;
            }
            sign(&context, &region, &credential).await
        });
        token.map_err(|error| error.context("MSK IAM"))
    }

    fn files(&self) -> SharedConfig {
        self.profile.iter().fold(SharedConfig::new(), SharedConfig::with_profile)
    }

    async fn region(&self, context: &Context) -> Result<String, Error> {
        if let Some(region) = &self.region {
            return Ok(region.clone());
        }
        let why = "the brokers' names do not tell the region: set sasl.aws.region or AWS_REGION";
        let region = self.files().resolve_region(context).await.map_err(describe)?;
        region.ok_or_else(|| Error::new(Cause::Refused, why))
    }

    async fn own_credential(&self, context: &Context) -> Result<Credential, Error> {
        if let Some((access_key_id, secret_access_key)) = self.key.clone() {
            let session_token = self.session_token.clone();
            return Ok(Credential {
                access_key_id,
                secret_access_key,
                session_token,
                expires_in: None,
            });
        }
        let profile = self.files().load(context).await.map_err(describe)?;
        let (mut chain, mut process) =
            (DefaultCredentialProvider::builder(), ProcessCredentialProvider::new());
        if let Some(name) = &self.profile {
            if CREDENTIAL_SETTINGS.iter().all(|setting| profile.get(setting).is_none()) {
                let why = format!("the profile {name:?} does not exist, or has no credentials");
                return Err(Error::new(Cause::Refused, why));
            }
            (chain, process) = (chain.with_profile(name), process.with_profile(name));
        }
        // A role names the source of its own credentials, which may be any of the chain's. Otherwise the chain
        // would pass over these four when they fail, and log in as someone else (`ProvideCredentialChain`).
        if profile.get("role_arn").is_none() {
            chain = chain.no_web_identity().no_process().no_ecs().no_imds();
            chain = if self.profile.is_some() { chain.no_env() } else { chain };
        }
        let (chain, web) = (chain.build(), AssumeRoleWithWebIdentityCredentialProvider::new());
        let (container, instance) = (ECSCredentialProvider::new(), IMDSv2CredentialProvider::new());
        let sources: &[(_, &dyn ProvideCredentialDyn<Credential = Credential>)] = match self.profile
        {
            Some(_) => &[("the profile", &chain), ("credential_process", &process)],
            None => &[
                ("AWS's variables or files", &chain),
                ("the web identity", &web),
                ("credential_process", &process),
                ("the container", &container),
                ("the instance", &instance),
            ],
        };
        for (name, source) in sources {
            let found = source.provide_credential_dyn(context).await.map_err(describe);
            if let Some(found) =
                found.map_err(|it| it.context(format!("no credentials came from {name}")))?
            {
                return Ok(found);
            }
        }
        Err(failed(
            "no credentials came from AWS's variables or files, the container or the instance",
        ))
    }
}

impl Role {
    async fn assume(
        &self,
        context: &Context,
        cluster_region: &str,
        own: &Credential,
    ) -> Result<Credential, Error> {
        let region = self.sts_region.as_deref().unwrap_or(cluster_region);
        let key = StaticCredentialProvider::new(&own.access_key_id, &own.secret_access_key);
        let key = own.session_token.iter().fold(key, |key, token| key.with_session_token(token));
        let signer = Signer::new(context.clone(), key, RequestSigner::new("sts", region));
        let provider = AssumeRoleCredentialProvider::new(self.arn.clone(), signer)
            .with_role_session_name(self.session_name.clone())
            .with_region(region.to_owned())
            .with_regional_sts_endpoint();
        let provider =
            self.external_id.iter().fold(provider, |it, id| it.with_external_id(id.clone()));
        let assumed = provider.provide_credential(context).await.map_err(describe)?;
        assumed.ok_or_else(|| failed("STS gave no credentials"))
    }
}

async fn sign(context: &Context, region: &str, credential: &Credential) -> Result<Token, Error> {
    let now = SystemTime::now();
    // A URL is valid no longer than its key, and the signer refuses to say otherwise. The margin is
    // for the time until it reads the clock.
    let left = credential
        .expires_in
        .map_or(Duration::MAX, |end| end.as_system_time().duration_since(now).unwrap_or_default());
    let lifetime = Duration::from_secs(left.as_secs().saturating_sub(5)).min(LIFETIME);
    if lifetime.is_zero() {
        return Err(failed("the credentials have expired"));
    }
    let url = format!("https://kafka.{region}.amazonaws.com/?Action=kafka-cluster%3AConnect");
    let (mut request, ()) = http::Request::get(url).body(()).map_err(failed)?.into_parts();
    request.extensions.insert(PayloadHash::new(EMPTY_STRING_SHA256).map_err(describe)?);
    let signer = RequestSigner::new("kafka-cluster", region)
        .with_payload_checksum_mode(PayloadChecksumMode::NoHeader);
    let signed = signer.sign_request(context, &mut request, Some(credential), Some(lifetime));
    signed.await.map_err(describe)?;
    let url = format!("{}&User-Agent=lowmark%2F{}", request.uri, env!("CARGO_PKG_VERSION"));
    let (value, principal) = (URL_SAFE_NO_PAD.encode(url), "aws".to_owned());
    Ok(Token { value, principal, expires: now + lifetime, extensions: Vec::new() })
}

/// Of its causes only ours is shown, because a parser's may quote a file with keys.
fn describe(error: reqsign_core::Error) -> Error {
    let cause = match error.kind() {
        ErrorKind::PermissionDenied | ErrorKind::ConfigInvalid => Cause::Refused,
        _ => Cause::Transient,
    };
    let mut causes = std::iter::successors(error.source(), |&cause| cause.source());
    match causes.find_map(|cause| cause.downcast_ref::<reqsign_core::Error>()) {
        Some(inner) => Error::new(cause, format!("{error}: {inner}")),
        None => Error::new(cause, error.to_string()),
    }
}
