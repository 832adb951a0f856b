//! The layout of a JKS file, as OpenJDK's `sun.security.provider.JavaKeyStore` documents it.
//!
//! The crate `jks` would add a dozen crates to every build with TLS, among them an old `syn`.

/// The start of every JKS file.
pub const MAGIC: [u8; 4] = [0xfe, 0xed, 0xfe, 0xed];

const DIGEST_LENGTH: usize = 20;
const SEQUENCE: u8 = 0x30;
const OCTET_STRING: u8 = 0x04;

/// A JKS file's parts. Certificates are in DER.
#[derive(Debug, Default)]
pub struct Jks<'a> {
    /// The certificates that have no key.
    pub trusted: Vec<&'a [u8]>,
    /// The private keys.
    pub keys: Vec<KeyEntry<'a>>,
    /// All of the file but its digest.
    pub content: &'a [u8],
    /// A SHA-1 of the store's password and the content.
    pub digest: &'a [u8],
}

/// A private key, which is still encrypted, and its certificates.
#[derive(Debug)]
pub struct KeyEntry<'a> {
    /// The start of the key stream.
    pub salt: &'a [u8],
    /// The key in PKCS #8, combined with the key stream.
    pub encrypted: &'a [u8],
    /// A SHA-1 of the key's password and the key.
    pub digest: &'a [u8],
    /// The key's own certificate, and then its issuers.
    pub chain: Vec<&'a [u8]>,
}

impl<'a> Jks<'a> {
    /// It is `None` if the file is damaged.
    pub fn parse(file: &'a [u8]) -> Option<Self> {
        let (content, digest) = split_digest(file)?;
        let mut input = Input(content.strip_prefix(&MAGIC)?);
        let names_types = match input.number(4)? {
            1 => false,
            2 => true,
            _ => return None,
        };
        let certificate = |input: &mut Input<'a>| {
            if names_types {
                input.sized(2)?;
            }
            input.sized(4)
        };
        let mut store = Self { content, digest, ..Self::default() };
        for _ in 0..input.number(4)? {
            let (kind, _alias, _time) = (input.number(4)?, input.sized(2)?, input.take(8)?);
            match kind {
                1 => {
                    let mut key = KeyEntry::parse(input.sized(4)?)?;
                    for _ in 0..input.number(4)? {
                        key.chain.push(certificate(&mut input)?);
                    }
                    store.keys.push(key);
                }
                2 => store.trusted.push(certificate(&mut input)?),
                _ => return None,
            }
        }
        input.0.is_empty().then_some(store)
    }
}

impl<'a> KeyEntry<'a> {
    /// Reads PKCS #8's `EncryptedPrivateKeyInfo`. JKS has only one algorithm.
    fn parse(der: &'a [u8]) -> Option<Self> {
        let mut fields = Input(Input(der).element(SEQUENCE)?);
        let (_algorithm, data) = (fields.element(SEQUENCE)?, fields.element(OCTET_STRING)?);
        let (salt, rest) = data.split_at_checked(DIGEST_LENGTH)?;
        let (encrypted, digest) = split_digest(rest)?;
        Some(Self { salt, encrypted, digest, chain: Vec::new() })
    }
}

fn split_digest(bytes: &[u8]) -> Option<(&[u8], &[u8])> {
    Some(bytes.split_at(bytes.len().checked_sub(DIGEST_LENGTH)?))
}

struct Input<'a>(&'a [u8]);

impl<'a> Input<'a> {
    fn take(&mut self, length: usize) -> Option<&'a [u8]> {
        self.0.split_off(..length)
    }

    /// A big-endian number of up to four bytes.
    fn number(&mut self, width: usize) -> Option<usize> {
        Some(self.take(width)?.iter().fold(0, |number, &byte| number << 8 | usize::from(byte)))
    }

    /// Bytes that follow their length.
    fn sized(&mut self, width: usize) -> Option<&'a [u8]> {
        let length = self.number(width)?;
        self.take(length)
    }

    /// The content of a DER element.
    fn element(&mut self, tag: u8) -> Option<&'a [u8]> {
        self.0 = self.0.strip_prefix(&[tag])?;
        match self.number(1)? {
            length @ 0..=0x7f => self.take(length),
            width @ 0x81..=0x84 => self.sized(width - 0x80),
            _ => None,
        }
    }
}
