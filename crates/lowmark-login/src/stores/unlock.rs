//! Opens a store of each format with its passwords.

use openssl::error::ErrorStack;
use openssl::pkcs12::Pkcs12;
use openssl::pkey::{PKey, Private};
use openssl::sha::sha1;
use openssl::x509::X509;

use super::jks::{self, Jks, KeyEntry};

const JCEKS_MAGIC: [u8; 4] = [0xce; 4];
/// What JKS puts between the password and the content, for its digest.
const JKS_SEPARATOR: &[u8] = b"Mighty Aphrodite";
const WRONG_PASSWORD: &str = "its password is wrong or missing, or it is damaged";

/// What a store has.
pub(super) struct Content {
    /// The key, and its own certificate.
    pub(super) key: Option<(PKey<Private>, X509)>,
    pub(super) certificates: Vec<X509>,
}

/// A key is looked for only with a `key_password`.
pub(super) fn unlock(
    file: &[u8],
    password: Option<&str>,
    key_password: Option<&str>,
) -> Result<Content, String> {
    // The openssl crate panics on one (`Pkcs12Ref::parse2`).
    if password.into_iter().chain(key_password).any(|text| text.contains('\0')) {
        return Err("its password has a NUL".into());
    }
    if file.starts_with(&jks::MAGIC) {
        unlock_jks(file, password, key_password)
    } else if file.starts_with(&JCEKS_MAGIC) {
        Err("it is JCEKS: convert it with `keytool -importkeystore -deststoretype PKCS12`".into())
    } else if let Ok(store) = Pkcs12::from_der(file) {
        unlock_pkcs12(&store, password.unwrap_or_default())
    } else if let Some(start) = file.windows(11).position(|it| it == b"-----BEGIN ") {
        unlock_pem(&file[start..], key_password)
    } else {
        Err("it is not JKS, PKCS12 or PEM, or it is damaged".into())
    }
}

fn unlock_pem(file: &[u8], key_password: Option<&str>) -> Result<Content, String> {
    let certificates = X509::stack_from_pem(file).map_err(damaged)?;
    let mut key = None;
    if let Some((password, own)) = key_password.zip(certificates.first()) {
        let private = PKey::private_key_from_pem_passphrase(file, password.as_bytes());
        let private = private.map_err(|_| "it has no private key, or ssl.key.password is wrong")?;
        key = Some((private, own.clone()));
    }
    Ok(Content { key, certificates })
}

fn unlock_pkcs12(store: &Pkcs12, password: &str) -> Result<Content, String> {
    let says =
        |stack: &ErrorStack, reason| stack.errors().iter().any(|it| it.reason() == Some(reason));
    let parsed = match store.parse2(password) {
        // Java before 11.0.12 and OpenSSL before 3 encrypt with RC2, which only this provider has.
        Err(error) if says(&error, "unsupported") => {
            if !load_legacy_provider() {
                return Err(
                    "it has an old cipher such as RC2, and OpenSSL lacks its legacy provider: \
                            convert it with `keytool -importkeystore` of Java 17 or later"
                        .into(),
                );
            }
            store.parse2(password)
        }
        parsed => parsed,
    };
    let parsed = parsed.map_err(|_| WRONG_PASSWORD)?;
    let certificates = parsed.cert.iter().cloned().chain(parsed.ca.into_iter().flatten()).collect();
    Ok(Content { key: parsed.pkey.zip(parsed.cert), certificates })
}

/// It stays loaded for the whole process, beside the default provider, because another thread may be
/// using it.
fn load_legacy_provider() -> bool {
    #[cfg(has_providers)]
    {
        use openssl::provider::Provider;

        static LEGACY: std::sync::OnceLock<Option<Provider>> = std::sync::OnceLock::new();
        LEGACY.get_or_init(|| Provider::try_load(None, "legacy", true).ok()).is_some()
    }
    #[cfg(not(has_providers))]
    false
}

fn unlock_jks(
    file: &[u8],
    password: Option<&str>,
    key_password: Option<&str>,
) -> Result<Content, String> {
    let store = Jks::parse(file).ok_or("it is damaged")?;
    // As in Java, a store without its password is read unchecked.
    let digest = |password| sha1(&[&utf16(password), JKS_SEPARATOR, store.content].concat());
    if password.is_some_and(|password| digest(password) != store.digest) {
        return Err(WRONG_PASSWORD.into());
    }
    let (key, certificates) = match (key_password, &store.keys[..]) {
        (Some(password), [entry]) => (Some(decrypt(entry, password)?), entry.chain.clone()),
        (Some(_), [_, _, ..]) => {
            return Err(
                "it has several private keys: copy the client's to a store of its own with \
                        `keytool -importkeystore -srcalias NAME`"
                    .into(),
            );
        }
        // Java also trusts the certificate of a key that is in a trust store.
        (_, keys) => {
            let own = keys.iter().filter_map(|entry| entry.chain.first());
            (None, store.trusted.iter().chain(own).copied().collect())
        }
    };
    let certificates = certificates.into_iter().map(X509::from_der);
    let certificates: Vec<_> = certificates.collect::<Result<_, _>>().map_err(damaged)?;
    Ok(Content { key: key.zip(certificates.first().cloned()), certificates })
}

/// Each block of the key stream is the SHA-1 of the password and the block before it.
fn decrypt(entry: &KeyEntry<'_>, password: &str) -> Result<PKey<Private>, String> {
    let password = utf16(password);
    let hash = |bytes: &[u8]| sha1(&[&password, bytes].concat());
    let stream = std::iter::successors(Some(hash(entry.salt)), |block| Some(hash(block)));
    let key = entry.encrypted.iter().zip(stream.flatten()).map(|(byte, mask)| byte ^ mask);
    let key = Vec::from_iter(key);
    if hash(&key) != entry.digest {
        return Err("its key has another password: set ssl.key.password to that".into());
    }
    PKey::private_key_from_pkcs8(&key).map_err(damaged)
}

fn utf16(password: &str) -> Vec<u8> {
    password.encode_utf16().flat_map(u16::to_be_bytes).collect()
}

fn damaged(error: ErrorStack) -> String {
    let reason = error.errors().first().and_then(|error| error.reason());
    format!("it is damaged: {}", reason.unwrap_or("OpenSSL cannot read it"))
}
