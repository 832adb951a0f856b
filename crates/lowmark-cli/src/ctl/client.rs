//! Calls the routes of `lowmark-admin`.

use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use reqwest::header::{AUTHORIZATION, HeaderValue};
use reqwest::redirect::Policy;
use reqwest::{Client, RequestBuilder, StatusCode, Url};
use serde_json::Value;

/// A seek drains, looks its position up and commits it.
const TIMEOUT: Duration = Duration::from_secs(120);
const LARGEST_ANSWER: usize = 64 << 20;

pub(super) struct AdminClient {
    client: Client,
    url: Url,
    authorization: Option<HeaderValue>,
}

impl AdminClient {
    pub(super) fn new(url: Url, token: Option<String>) -> Result<Self> {
        let authorization = token.map(|token| HeaderValue::try_from(format!("Bearer {token}")));
        let authorization =
            authorization.transpose().context("the token must be one line of text")?;
        let client =
            Client::builder().no_proxy().redirect(Policy::none()).timeout(TIMEOUT).build()?;
        Ok(Self { client, url, authorization })
    }

    pub(super) async fn get(&self, route: &str) -> Result<Value> {
        self.send(self.client.get(self.route(route))).await
    }

    pub(super) async fn post(&self, route: &str, body: Value) -> Result<Value> {
        self.send(self.client.post(self.route(route)).json(&body)).await
    }

    fn route(&self, route: &str) -> Url {
        let mut url = self.url.clone();
        url.set_path(&format!("{}/{route}", self.url.path().trim_end_matches('/')));
        url
    }

    async fn send(&self, request: RequestBuilder) -> Result<Value> {
        let request =
            self.authorization.iter().fold(request, |it, value| it.header(AUTHORIZATION, value));
        let mut answer = request
            .send()
            .await
            .map_err(reqwest::Error::without_url)
            .context("no answer from the service")?;
        let (status, mut body) = (answer.status(), Vec::new());
        while let Some(chunk) = answer.chunk().await.map_err(reqwest::Error::without_url)? {
            body.extend_from_slice(&chunk);
            ensure!(body.len() <= LARGEST_ANSWER, "the answer is over 64 MiB");
        }
        let body = serde_json::from_slice::<Value>(&body).ok().filter(Value::is_object);
        match body.as_ref().and_then(|body| body["error"].as_str()) {
            Some(why) if status == StatusCode::UNAUTHORIZED => {
                bail!("{why}: set LOWMARK_ADMIN_TOKEN, or give --token-file")
            }
            Some(why) => bail!("{why}"),
            None => body.filter(|_| status.is_success()).context(format!(
                "the answer ({status}) is not from lowmark's admin routes: is the URL's path right?"
            )),
        }
    }
}
