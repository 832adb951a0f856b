//! Asks the endpoint for a token.

use std::time::SystemTime;

use lowmark_core::{Cause, ClientError as Error};
use reqwest::header::{ACCEPT, CONTENT_TYPE};
use reqwest::{Certificate, Client};

use super::answer::{self, Answer};
use super::{Endpoint, Oidc, Service};
use crate::http::{self, describe, failed};
use crate::stores;
use crate::token::Token;

impl Oidc {
    pub(crate) fn fetch(&self) -> Result<Token, Error> {
        let asked = SystemTime::now();
        let answer = match &self.endpoint {
            Endpoint::Service(service) => http::block_on(service.ask())
                .map_err(|error| error.context("the token endpoint"))?,
            Endpoint::File(path) => {
                let bytes = stores::read_file(path).map_err(failed)?;
                Answer::from_file(&bytes)
            }
        };
        Ok(answer.into_token(asked, &self.subject_claim, self.extensions.clone()))
    }
}

impl Service {
    async fn ask(&self) -> Result<Answer, Error> {
        let optional = [("scope", &self.scope), ("audience", &self.audience)];
        let form = form_urlencoded::Serializer::new(String::new())
            .append_pair("grant_type", "client_credentials")
            .extend_pairs(optional.iter().filter_map(|(name, value)| Some((name, value.as_ref()?))))
            .finish();
        let [id, secret] = [&self.client_id, &self.client_secret].map(|text| {
            let encoded = || form_urlencoded::byte_serialize(text.as_bytes()).collect();
            if self.encodes_credentials { encoded() } else { text.clone() }
        });
        let request = self.client()?.post(&self.url).basic_auth(id, Some(secret));
        let request = request.header(CONTENT_TYPE, "application/x-www-form-urlencoded");
        let response = request.header(ACCEPT, "application/json").body(form).send().await;
        let response = response.map_err(describe)?;
        let (status, body) = (response.status(), http::body(response).await?);
        if status.is_success() {
            return Answer::from_json(&body).map_err(failed);
        }
        let code = answer::error_code(&body);
        // RFC 6749 gives a refusal one of these, with a code. A gateway's own error has no code.
        let is_refusal = status == 401 || code.is_some() && (status == 400 || status == 403);
        let cause = if is_refusal { Cause::Refused } else { Cause::Transient };
        let code = code.map(|code| format!(" ({code})")).unwrap_or_default();
        Err(Error::new(cause, format!("it answers {status}{code}")))
    }

    /// Each request has a new one, so a renewed trust store is used.
    fn client(&self) -> Result<Client, Error> {
        let mut trusted = Vec::new();
        if let Some(path) = &self.ca_location {
            let read = stores::read_trust_store(path, self.ca_password.as_deref());
            trusted.extend(read.map_err(|why| failed(format!("its trust store: {why}")))?);
        }
        if let Some(pem) = &self.ca_pem {
            let read = stores::trusted_in(pem.as_bytes(), None);
            trusted.extend(read.map_err(|why| failed(format!("https.ca.pem: {why}")))?);
        }
        let convert = |it: &openssl::x509::X509| {
            Certificate::from_der(&it.to_der().map_err(failed)?).map_err(describe)
        };
        let builder = match trusted.iter().map(convert).collect::<Result<Vec<_>, _>>()? {
            trusted if trusted.is_empty() => http::client(),
            trusted => http::client().tls_certs_only(trusted),
        };
        builder.build().map_err(describe)
    }
}
