//! TLS through the OpenSSL that librdkafka links. Each `ssl.*` property is applied as
//! `rd_kafka_ssl_ctx_init` in librdkafka's rdkafka_ssl.c applies it.

use std::fs;
use std::net::{IpAddr, TcpStream};
use std::path::Path;

use lowmark_login::stores;
use openssl::pkey::PKey;
use openssl::ssl::{
    HandshakeError, Ssl, SslContext, SslContextBuilder, SslMethod, SslMode, SslStream,
    SslVerifyMode,
};
use openssl::x509::X509;
use openssl::x509::verify::X509VerifyFlags;
use parking_lot::Mutex;

use super::error::Error;
use crate::config::TlsConfig;

type Fallible = Result<(), Box<dyn std::error::Error>>;

pub(super) struct Tls {
    config: TlsConfig,
    /// It is used while the files cannot be read, as in the middle of their rotation.
    last_good: Mutex<Option<SslContext>>,
}

impl Tls {
    pub(super) fn new(config: TlsConfig) -> Self {
        Self { last_good: Mutex::new(load(&config).ok()), config }
    }

    /// Reads the certificates again, and makes the handshake.
    pub(super) fn connect(
        &self,
        socket: TcpStream,
        host: &str,
        sends_certificate: bool,
    ) -> Result<SslStream<TcpStream>, Error> {
        let context = match load(&self.config) {
            _ if !sends_certificate => {
                load(&self.config.without_certificate()).map_err(Error::Failed)?
            }
            Ok(context) => self.last_good.lock().insert(context).clone(),
            Err(why) => {
                tracing::warn!(target: "lowmark", "the TLS files cannot be read again: {why}");
                self.last_good.lock().clone().ok_or(Error::Failed(why))?
            }
        };
        let mut ssl = Ssl::new(&context).map_err(Error::failed)?;
        self.name_host(&mut ssl, host.trim_end_matches('.')).map_err(Error::failed)?;
        ssl.connect(socket).map_err(|error| match error {
            HandshakeError::WouldBlock(_) => Error::failed("the TLS handshake timed out"),
            error => Error::failed(format!("TLS: {error}")),
        })
    }

    fn name_host(&self, ssl: &mut Ssl, host: &str) -> Fallible {
        let address = host.split('%').next().and_then(|host| host.parse::<IpAddr>().ok());
        // RFC 6066 allows no address as a server name.
        if address.is_none() {
            ssl.set_hostname(host)?;
        }
        match address {
            _ if !self.config.verify_host => {}
            Some(address) => ssl.param_mut().set_ip(address)?,
            None => ssl.param_mut().set_host(host)?,
        }
        Ok(())
    }
}

fn load(config: &TlsConfig) -> Result<SslContext, String> {
    let mut builder = SslContext::builder(SslMethod::tls_client()).map_err(|e| e.to_string())?;
    builder.set_mode(SslMode::AUTO_RETRY);
    builder.set_read_ahead(true);
    builder.set_verify(match config.verify_certificate {
        true => SslVerifyMode::PEER,
        false => SslVerifyMode::NONE,
    });
    let location = config.ca_location.clone().filter(|location| location != "probe");
    if location.is_none() && config.ca_pem.is_none() && config.truststore_location.is_none() {
        trust_system(&mut builder);
    }
    let context = &mut builder;
    let password = config.key_password.as_deref().unwrap_or_default().as_bytes();
    let use_key = |context: &mut SslContextBuilder, pem: &[u8]| -> Fallible {
        Ok(context.set_private_key(&*PKey::private_key_from_pem_passphrase(pem, password)?)?)
    };
    let mut apply = |name: &str,
                     value: &Option<String>,
                     set: &dyn Fn(&mut SslContextBuilder, &str) -> Fallible| {
        let result = value.as_ref().map_or(Ok(()), |value| set(context, value));
        result.map_err(|error| format!("{name}: {error}"))
    };
    apply("ssl.cipher.suites", &config.cipher_suites, &|it, list| Ok(it.set_cipher_list(list)?))?;
    apply("ssl.curves.list", &config.curves, &|it, list| Ok(it.set_groups_list(list)?))?;
    let algorithms = &config.signature_algorithms;
    apply("ssl.sigalgs.list", algorithms, &|it, list| Ok(it.set_sigalgs_list(list)?))?;
    apply("ssl.ca.location", &location, &trust_location)?;
    apply("ssl.ca.pem", &config.ca_pem, &|it, pem| {
        trust(it, X509::stack_from_pem(pem.as_bytes())?)
    })?;
    apply("ssl.truststore.location", &config.truststore_location, &|it, path| {
        trust(it, stores::read_trust_store(path, config.truststore_password.as_deref())?)
    })?;
    apply("ssl.crl.location", &config.crl_location, &|it, path| {
        it.set_ca_file(path)?;
        Ok(it.cert_store_mut().set_flags(X509VerifyFlags::CRL_CHECK)?)
    })?;
    apply("ssl.certificate.location", &config.certificate_location, &|it, path| {
        Ok(it.set_certificate_chain_file(path)?)
    })?;
    apply("ssl.certificate.pem", &config.certificate_pem, &|it, pem| {
        use_chain(it, X509::stack_from_pem(pem.as_bytes())?)
    })?;
    apply("ssl.key.location", &config.key_location, &|it, path| use_key(it, &fs::read(path)?))?;
    apply("ssl.key.pem", &config.key_pem, &|it, pem| use_key(it, pem.as_bytes()))?;
    apply("ssl.keystore.location", &config.keystore_location, &|it, path| {
        let [password, key_password] = [&config.keystore_password, &config.key_password];
        let own = stores::read_key_store(path, password.as_deref(), key_password.as_deref())?;
        use_chain(it, own.chain)?;
        Ok(it.set_private_key(&own.key)?)
    })?;
    Ok(builder.build())
}

fn use_chain(context: &mut SslContextBuilder, chain: impl IntoIterator<Item = X509>) -> Fallible {
    let mut chain = chain.into_iter();
    context.set_certificate(&*chain.next().ok_or("it has no certificate")?)?;
    Ok(chain.try_for_each(|issuer| context.add_extra_chain_cert(issuer))?)
}

fn trust(context: &mut SslContextBuilder, certificates: Vec<X509>) -> Fallible {
    Ok(certificates.into_iter().try_for_each(|ca| context.cert_store_mut().add_cert(ca))?)
}

fn trust_location(context: &mut SslContextBuilder, location: &str) -> Fallible {
    match Path::new(location) {
        folder if folder.is_dir() => context.load_verify_locations(None, Some(folder))?,
        file => context.set_ca_file(file)?,
    }
    Ok(())
}

/// An OpenSSL that was built from source does not know where the system keeps its certificates. A
/// place that cannot be read is left out, and a handshake that needed it then says what is missing.
fn trust_system(context: &mut SslContextBuilder) {
    let _ = context.set_default_verify_paths();
    let _ = trust(context, stores::system_certificates());
}
