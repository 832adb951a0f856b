//! What reqsign needs of the system: files, HTTP, commands and hashes. Its futures run on a thread
//! of their own, so they may block.

use std::process::Command;
use std::time::Duration;

use bytes::Bytes;
use lowmark_core::ClientError;
use openssl::error::ErrorStack;
use openssl::hash::MessageDigest;
use openssl::pkey::PKey;
use openssl::sign::Signer;
use reqsign_core::crypto::CryptoProvider;
use reqsign_core::{
    CommandExecute, CommandOutput, Context, Error, FileRead, HttpSend, OsEnv, Result,
};

use crate::http::{body, client, describe};
use crate::stores::read_file;

/// Off AWS, nothing answers at the metadata service's address.
const LOCAL_CONNECT_TIMEOUT: Duration = Duration::from_secs(1);

pub(super) fn context() -> Context {
    let context = Context::new().with_env(OsEnv).with_file_read(System).with_http_send(System);
    context.with_command_execute(System).with_crypto(System)
}

#[derive(Debug)]
struct System;

impl FileRead for System {
    async fn file_read(&self, path: &str) -> Result<Vec<u8>> {
        read_file(path).map_err(Error::unexpected)
    }
}

impl HttpSend for System {
    async fn http_send(&self, request: http::Request<Bytes>) -> Result<http::Response<Bytes>> {
        let send = async {
            // Only the services of the instance and the container have no TLS. A proxy would reach
            // its own.
            let client = match request.uri().scheme_str() {
                Some("http") => client().no_proxy().connect_timeout(LOCAL_CONNECT_TIMEOUT),
                _ => client(),
            };
            let request = request.try_into().map_err(describe)?;
            let reply =
                client.build().map_err(describe)?.execute(request).await.map_err(describe)?;
            let mut response = http::Response::new(Bytes::new());
            *response.status_mut() = reply.status();
            *response.headers_mut() = reply.headers().clone();
            *response.body_mut() = body(reply).await?.into();
            Ok(response)
        };
        send.await.map_err(|error: ClientError| Error::unexpected(error.message))
    }
}

impl CommandExecute for System {
    async fn command_execute(&self, program: &str, arguments: &[&str]) -> Result<CommandOutput> {
        let output = Command::new(program).args(arguments).output();
        let output = output.map_err(|error| Error::unexpected(format!("{program:?}: {error}")))?;
        let status = output.status.code().unwrap_or(-1);
        Ok(CommandOutput { status, stdout: output.stdout, stderr: output.stderr })
    }
}

impl CryptoProvider for System {
    fn sha1(&self, input: &[u8]) -> Result<[u8; 20]> {
        Ok(openssl::sha::sha1(input))
    }

    fn sha256(&self, input: &[u8]) -> Result<[u8; 32]> {
        Ok(openssl::sha::sha256(input))
    }

    fn hmac_sha1(&self, key: &[u8], input: &[u8]) -> Result<[u8; 20]> {
        hmac(MessageDigest::sha1(), key, input)
    }

    fn hmac_sha256(&self, key: &[u8], input: &[u8]) -> Result<[u8; 32]> {
        hmac(MessageDigest::sha256(), key, input)
    }
}

fn hmac<const N: usize>(digest: MessageDigest, key: &[u8], input: &[u8]) -> Result<[u8; N]> {
    let sign = || {
        let (key, mut code) = (PKey::hmac(key)?, [0; N]);
        Signer::new(digest, &key)?.sign_oneshot(&mut code, input)?;
        Ok(code)
    };
    sign().map_err(|error: ErrorStack| Error::unexpected(error.to_string()))
}
