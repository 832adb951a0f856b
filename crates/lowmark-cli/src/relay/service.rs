//! One request for one record, and what its answer means.

use std::time::{Duration, SystemTime};

use anyhow::Result;
use lowmark::{Decision, Failure, Record};
use reqwest::header::{HeaderMap, RETRY_AFTER};
use reqwest::redirect::Policy;
use reqwest::{Body, Client, Method, Request, Response, Url};

use super::{RelayArgs, headers};
use crate::options::http_url;

/// The range of `Retry-After` that is obeyed.
const DEFERRALS: (Duration, Duration) = (Duration::from_millis(100), Duration::from_secs(3600));
/// Node closes an idle connection after 5 s, and a request that crosses that close would fail.
const IDLE_TIMEOUT: Duration = Duration::from_secs(4);

/// A failure that says nothing about its record, which is therefore never given up for it.
#[derive(Debug)]
struct ServiceFault(String);

impl std::fmt::Display for ServiceFault {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str(&self.0)
    }
}

impl std::error::Error for ServiceFault {}

/// For `on_failure`.
pub(super) fn decide(_: &Record, failure: &Failure, decision: Decision) -> Decision {
    if failure.downcast_ref::<ServiceFault>().is_some() { Decision::Retry } else { decision }
}

pub(super) struct Service {
    client: Client,
    url: Url,
    fixed_headers: HeaderMap,
    timeout: Duration,
    max_answer_bytes: usize,
}

impl Service {
    pub(super) fn new(options: &RelayArgs) -> Result<Self> {
        let client = Client::builder()
            .no_proxy()
            .redirect(Policy::none())
            .timeout(options.request_timeout)
            // It is the shorter one, so that a host which drops packets is not taken for a slow record.
            .connect_timeout(options.request_timeout / 2)
            .pool_idle_timeout(IDLE_TIMEOUT)
            .build()?;
        // The builder turns a user and a password in the URL into a header.
        let template =
            client.post(http_url(&options.url)?).build().map_err(reqwest::Error::without_url)?;
        let mut fixed_headers = template.headers().clone();
        fixed_headers.extend(headers::fixed(&options.header, options.header_file.as_deref())?);
        let (url, timeout, max_answer_bytes) =
            (template.url().clone(), options.request_timeout, options.max_answer_bytes);
        Ok(Self { client, url, fixed_headers, timeout, max_answer_bytes })
    }

    /// Returns the body of a 2xx answer. No failure has the URL, or any text of the service's.
    pub(super) async fn post(&self, record: &Record) -> Result<Vec<u8>, Failure> {
        let mut request = Request::new(Method::POST, self.url.clone());
        *request.headers_mut() = headers::of(record, &self.fixed_headers)?;
        match record.payload().unwrap_or_default() {
            // hyper would send no length for an empty body, and some servers need one.
            [] => _ = request.headers_mut().insert("content-length", 0.into()),
            payload => *request.body_mut() = Some(Body::from(payload.to_vec())),
        }
        let mut answer =
            self.client.execute(request).await.map_err(|error| self.unanswered(record, error))?;
        // Any body is read, so that the connection can be used again.
        let (status, body) = (answer.status(), self.read_body(record, &mut answer).await);
        let why = || format!("the service answered {status}");
        if status.is_success() || matches!(status.as_u16(), 400 | 413 | 415 | 422) {
            return if status.is_success() { body } else { Err(Failure::permanent(why())) };
        }
        Err(match (status.as_u16(), retry_after(answer.headers())) {
            (429 | 503, Some(delay)) => Failure::defer(delay.clamp(DEFERRALS.0, DEFERRALS.1)),
            (300..=399 | 401 | 403..=405 | 407 | 429 | 502..=504, _) => ServiceFault(why()).into(),
            _ => why().into(),
        })
    }

    async fn read_body(&self, record: &Record, answer: &mut Response) -> Result<Vec<u8>, Failure> {
        let mut body = Vec::new();
        while let Some(chunk) =
            answer.chunk().await.map_err(|error| self.unanswered(record, error))?
        {
            if body.len() + chunk.len() > self.max_answer_bytes {
                let why = format!(
                    "the answer is over {} bytes, which is --max-answer-bytes",
                    self.max_answer_bytes
                );
                return Err(Failure::permanent(why));
            }
            body.extend_from_slice(&chunk);
        }
        Ok(body)
    }

    /// A connection that is lost may be the record's doing, unless that happens only once, as it does to every running
    /// request when the service restarts.
    fn unanswered(&self, record: &Record, error: reqwest::Error) -> Failure {
        if error.is_timeout() && !error.is_connect() {
            return format!("the service did not answer within {:?}", self.timeout).into();
        }
        let is_services = error.is_connect() || record.attempt() == 1;
        let why = format!("no answer from the service: {}", Failure::from(error.without_url()));
        if is_services { ServiceFault(why).into() } else { why.into() }
    }
}

/// It has seconds, or a date.
fn retry_after(headers: &HeaderMap) -> Option<Duration> {
    let text = headers.get(RETRY_AFTER)?.to_str().ok()?.trim();
    let until = || {
        Some(
            httpdate::parse_http_date(text)
                .ok()?
                .duration_since(SystemTime::now())
                .unwrap_or_default(),
        )
    };
    text.parse().ok().map(Duration::from_secs).or_else(until)
}
