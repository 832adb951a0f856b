//! SASL logins: PLAIN (RFC 4616), SCRAM (RFC 5802), OAUTHBEARER (RFC 7628) and Kerberos.

use std::time::Duration;

use kafka_protocol::error::ParseResponseErrorCode;
use kafka_protocol::messages::{SaslAuthenticateRequest, SaslHandshakeRequest};

use super::connection::Connection;
use super::error::Error;
use super::wire::text;
use crate::TokenHandle;
use crate::config::Sasl;
use crate::plan::describe;

/// How long a login waits for an OAUTHBEARER token.
const TOKEN_WAIT: Duration = Duration::from_secs(5);

/// Logs in, and returns how long the broker accepts that login, if it sets a limit (KIP-368).
/// `token` serves an OAUTHBEARER login whose properties name no source of tokens.
pub(super) fn log_in(
    connection: &mut Connection,
    sasl: &Sasl,
    token: &TokenHandle,
) -> Result<Option<Duration>, Error> {
    match sasl {
        Sasl::Plain { username, password } => {
            let mut login = Login::begin(connection, "PLAIN")?;
            login.exchange(format!("\0{username}\0{password}").into_bytes())?;
            Ok(login.lifetime)
        }
        Sasl::Scram { mechanism, username, password } => {
            let mut login = Login::begin(connection, mechanism)?;
            scram(&mut login, mechanism, username, password)?;
            Ok(login.lifetime)
        }
        #[cfg(feature = "kerberos")]
        Sasl::Kerberos { service, principal } => {
            let host = connection.host_name.clone();
            let mut login = Login::begin(connection, "GSSAPI")?;
            super::kerberos::log_in(service, &host, principal.as_deref(), |it| login.exchange(it))?;
            Ok(login.lifetime)
        }
        Sasl::OAuthBearer(own) => {
            let token = own.as_ref().unwrap_or(token).wait(TOKEN_WAIT).map_err(Error::failed)?;
            let extensions =
                token.extensions.iter().map(|(name, value)| format!("{name}={value}\x01"));
            let extensions = String::from_iter(extensions);
            let message = format!("n,,\x01auth=Bearer {}\x01{extensions}\x01", token.value);
            let mut login = Login::begin(connection, "OAUTHBEARER")?;
            // A broker that refuses the token sends its reason, and fails the next message.
            if !login.exchange(message.into_bytes())?.is_empty() {
                login.exchange(vec![1])?;
                return Err(Error::failed("the broker refuses the OAUTHBEARER token"));
            }
            Ok(login.lifetime)
        }
    }
}

struct Login<'a> {
    connection: &'a mut Connection,
    /// Before Kafka 1.0, the messages after the handshake are not wrapped in requests (KIP-152). Such a
    /// broker refuses a login by closing the connection.
    is_bare: bool,
    lifetime: Option<Duration>,
}

impl<'a> Login<'a> {
    fn begin(connection: &'a mut Connection, mechanism: &str) -> Result<Self, Error> {
        let request = SaslHandshakeRequest::default().with_mechanism(text(mechanism));
        // Kerberos' last message has no answer unless it is wrapped, and each exchange here waits for one.
        let oldest = i16::from(mechanism == "GSSAPI");
        let version = connection.version::<SaslHandshakeRequest>(oldest..=1)?;
        match connection.call(&request, version..=version)?.error_code.err() {
            None => Ok(Self { connection, is_bare: version == 0, lifetime: None }),
            Some(error) => Err(Error::failed(format!("SASL {mechanism}: {}", describe(error)))),
        }
    }

    fn exchange(&mut self, message: Vec<u8>) -> Result<Vec<u8>, Error> {
        if self.is_bare {
            let answer = self.connection.exchange_bytes(&message);
            return answer.map_err(|why| Error::failed(format!("the SASL login failed: {why}")));
        }
        let request = SaslAuthenticateRequest::default().with_auth_bytes(message.into());
        let reply = self.connection.call(&request, 0..=1)?;
        if let Some(error) = reply.error_code.err() {
            let why = reply.error_message.map_or_else(|| describe(error), |why| why.to_string());
            return Err(Error::failed(format!("the SASL login failed: {why}")));
        }
        let milliseconds = u64::try_from(reply.session_lifetime_ms).ok().filter(|&ms| ms > 0);
        self.lifetime = milliseconds.map(Duration::from_millis);
        Ok(reply.auth_bytes.into())
    }
}

#[cfg(feature = "tls")]
fn scram(login: &mut Login<'_>, name: &str, username: &str, password: &str) -> Result<(), Error> {
    use rsasl::prelude::{Mechname, SASLClient, SASLConfig};

    let failed = |error: &dyn std::error::Error| Error::failed(format!("{name}: {error}"));
    let config = SASLConfig::with_credentials(None, username.into(), password.into());
    let client = SASLClient::new(config.map_err(|error| failed(&error))?);
    let mechanism = Mechname::parse(name.as_bytes()).map_err(|error| failed(&error))?;
    let mut session = client.start_suggested(&[mechanism]).map_err(|error| failed(&error))?;
    let mut challenge = None;
    loop {
        let mut message = Vec::new();
        let state = session.step(challenge.as_deref(), &mut message).map_err(|e| failed(&e))?;
        // The last step only checks the broker's signature.
        if state.is_finished() {
            return Ok(());
        }
        challenge = Some(login.exchange(message)?);
    }
}

#[cfg(not(feature = "tls"))]
fn scram(_: &mut Login<'_>, name: &str, _: &str, _: &str) -> Result<(), Error> {
    Err(Error::Unsupported(format!("{name} needs lowmark's feature `tls`")))
}
