//! HTTP requests to the services that give tokens and keys.

use std::error::Error as _;
use std::time::Duration;

use lowmark_core::{Cause, ClientError as Error};
use reqwest::redirect::Policy;
use reqwest::{Client, ClientBuilder, Response};

const TIMEOUT: Duration = Duration::from_secs(10);
const LARGEST_ANSWER: usize = 1 << 20;

pub(crate) fn failed(why: impl ToString) -> Error {
    Error::new(Cause::Transient, why.to_string())
}

/// Runs requests on this thread, which is outside any runtime.
pub(crate) fn block_on<T>(requests: impl Future<Output = Result<T, Error>>) -> Result<T, Error> {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build();
    let runtime = runtime.map_err(failed)?;
    let result = runtime.block_on(requests);
    // A lookup of a name that has timed out may still be running.
    runtime.shutdown_background();
    result
}

/// It follows no redirect, which would take the credentials elsewhere.
pub(crate) fn client() -> ClientBuilder {
    let name = concat!("lowmark/", env!("CARGO_PKG_VERSION"));
    Client::builder()
        .tls_backend_native()
        .timeout(TIMEOUT)
        .redirect(Policy::none())
        .user_agent(name)
}

pub(crate) async fn body(mut response: Response) -> Result<Vec<u8>, Error> {
    let mut body = Vec::new();
    while let Some(chunk) = response.chunk().await.map_err(describe)? {
        body.extend_from_slice(&chunk);
        if body.len() > LARGEST_ANSWER {
            return Err(failed("its answer is over 1 MiB"));
        }
    }
    Ok(body)
}

/// The innermost cause. The outer ones say little, and one has the URL, which may have a secret.
pub(crate) fn describe(error: reqwest::Error) -> Error {
    let error = error.without_url();
    let causes = std::iter::successors(error.source(), |&cause| cause.source());
    failed(causes.last().unwrap_or(&error))
}
