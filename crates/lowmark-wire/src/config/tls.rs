//! The settings of TLS.

use super::properties::{Properties, PropertyError};

/// The `ssl.*` properties.
#[derive(Clone)]
#[cfg_attr(not(feature = "tls"), expect(dead_code, reason = "only TLS connections read it"))]
pub(crate) struct TlsConfig {
    pub(crate) verify_certificate: bool,
    pub(crate) verify_host: bool,
    pub(crate) ca_location: Option<String>,
    pub(crate) ca_pem: Option<String>,
    pub(crate) truststore_location: Option<String>,
    pub(crate) truststore_password: Option<String>,
    pub(crate) crl_location: Option<String>,
    pub(crate) certificate_location: Option<String>,
    pub(crate) certificate_pem: Option<String>,
    pub(crate) key_location: Option<String>,
    pub(crate) key_pem: Option<String>,
    pub(crate) key_password: Option<String>,
    pub(crate) keystore_location: Option<String>,
    pub(crate) keystore_password: Option<String>,
    pub(crate) cipher_suites: Option<String>,
    pub(crate) curves: Option<String>,
    pub(crate) signature_algorithms: Option<String>,
}

impl TlsConfig {
    pub(crate) fn has_certificate(&self) -> bool {
        [&self.certificate_location, &self.certificate_pem, &self.keystore_location]
            .iter()
            .any(|source| source.is_some())
    }

    #[cfg(feature = "tls")]
    pub(crate) fn without_certificate(&self) -> Self {
        Self {
            certificate_location: None,
            certificate_pem: None,
            key_location: None,
            key_pem: None,
            keystore_location: None,
            ..self.clone()
        }
    }

    pub(super) fn take(set: &mut Properties<'_>) -> Result<Self, PropertyError> {
        let mut filled = |name| set.text(name).filter(|text| !text.is_empty());
        let (truststore_location, truststore_password) =
            (filled("ssl.truststore.location"), filled("ssl.truststore.password"));
        let (keystore_location, keystore_password) =
            (filled("ssl.keystore.location"), filled("ssl.keystore.password"));
        let key_password = filled("ssl.key.password");
        let algorithms = [("https", true), ("none", false)];
        Ok(Self {
            verify_certificate: set.flag("enable.ssl.certificate.verification", true)?,
            verify_host: set.choice("ssl.endpoint.identification.algorithm", true, &algorithms)?,
            ca_location: set.text("ssl.ca.location"),
            ca_pem: set.text("ssl.ca.pem"),
            truststore_location,
            truststore_password,
            crl_location: set.text("ssl.crl.location"),
            certificate_location: set.text("ssl.certificate.location"),
            certificate_pem: set.text("ssl.certificate.pem"),
            key_location: set.text("ssl.key.location"),
            key_pem: set.text("ssl.key.pem"),
            key_password,
            keystore_location,
            keystore_password,
            cipher_suites: set.text("ssl.cipher.suites"),
            curves: set.text("ssl.curves.list"),
            signature_algorithms: set.text("ssl.sigalgs.list"),
        })
    }
}
