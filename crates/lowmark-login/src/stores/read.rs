//! Reads the certificates and keys that a client needs from their files.

use std::fs::File;
use std::io::Read;
use std::path::Path;

use openssl::error::ErrorStack;
use openssl::pkey::{PKey, Private};
use openssl::x509::{X509, X509VerifyResult};
use rustls_native_certs::CertificateResult;

use super::unlock::{Content, unlock};

const LARGEST_FILE: usize = 16 << 20;

/// What a client shows to a broker that asks for a certificate.
pub struct Identity {
    /// The private key.
    pub key: PKey<Private>,
    /// Its certificate, and then that one's issuers.
    pub chain: Vec<X509>,
}

impl Identity {
    /// The key in PEM, not encrypted.
    pub fn key_to_pem(&self) -> Result<String, String> {
        text(self.key.private_key_to_pem_pkcs8())
    }
}

/// The certificates in PEM, one after another.
pub fn to_pem(certificates: &[X509]) -> Result<String, String> {
    certificates.iter().map(|it| text(it.to_pem())).collect()
}

fn text(pem: Result<Vec<u8>, ErrorStack>) -> Result<String, String> {
    Ok(String::from_utf8_lossy(&pem.map_err(|error| error.to_string())?).into_owned())
}

/// The certificates of a trust store, or of a folder of PEM files. An error names the path.
pub fn read_trust_store(path: &str, password: Option<&str>) -> Result<Vec<X509>, String> {
    let trusted = match Path::new(path) {
        folder if folder.is_dir() => {
            let found = convert(rustls_native_certs::load_certs_from_paths(None, Some(folder)));
            Some(found).filter(|it| !it.is_empty()).ok_or_else(|| "it has no certificate".into())
        }
        _ => trusted_in(&read_file(path)?, password),
    };
    trusted.map_err(|why| format!("{path:?}: {why}"))
}

pub(crate) fn trusted_in(file: &[u8], password: Option<&str>) -> Result<Vec<X509>, String> {
    let Content { certificates, .. } = unlock(file, password, None)?;
    if certificates.is_empty() { Err("it has no certificate".into()) } else { Ok(certificates) }
}

/// The key of a key store. Its password is the store's unless it has its own. An error names the path.
pub fn read_key_store(
    path: &str,
    password: Option<&str>,
    key_password: Option<&str>,
) -> Result<Identity, String> {
    let key_password = key_password.or(password).unwrap_or_default();
    let content = unlock(&read_file(path)?, password, Some(key_password));
    let Content { key, mut certificates } = content.map_err(|why| format!("{path:?}: {why}"))?;
    let (key, own) =
        key.ok_or_else(|| format!("{path:?}: it has no private key with a certificate"))?;
    // A store may also have certificates that are only trusted, and has them in any order.
    certificates.retain(|other| *other != own);
    let issuers = std::iter::successors(Some(own), |last| {
        let issuer = certificates.iter().position(|it| it.issued(last) == X509VerifyResult::OK)?;
        Some(certificates.remove(issuer))
    });
    Ok(Identity { key, chain: issuers.collect() })
}

/// What the system trusts: its certificate files, or on macOS its keychain. `SSL_CERT_FILE` and
/// `SSL_CERT_DIR` replace those. A place that cannot be read is left out, and a handshake that
/// needed it then says what is missing.
pub fn system_certificates() -> Vec<X509> {
    convert(rustls_native_certs::load_native_certs())
}

fn convert(found: CertificateResult) -> Vec<X509> {
    found.certs.iter().filter_map(|der| X509::from_der(der).ok()).collect()
}

pub(crate) fn read_file(path: &str) -> Result<Vec<u8>, String> {
    let mut bytes = Vec::new();
    match File::open(path).and_then(|it| it.take(LARGEST_FILE as u64 + 1).read_to_end(&mut bytes)) {
        Ok(..=LARGEST_FILE) => Ok(bytes),
        Ok(_) => Err(format!("{path:?}: it is over 16 MiB")),
        Err(error) => Err(format!("{path:?}: {error}")),
    }
}
