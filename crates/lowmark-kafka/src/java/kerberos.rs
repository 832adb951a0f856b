//! Translates the options of `Krb5LoginModule`.

use super::jaas::Jaas;
use super::settings::{JavaSettings, take};
use crate::login::{kinit_with_keytab, quote};

/// In Java this is the path of `kinit`, and in librdkafka a whole command.
const COMMAND: &str = "sasl.kerberos.kinit.cmd";

pub(super) fn translate(mut jaas: Jaas, settings: &mut JavaSettings) -> Result<(), String> {
    let names =
        [("principal", "sasl.kerberos.principal"), ("serviceName", "sasl.kerberos.service.name")];
    jaas.rename(&names, settings);
    let program = take(settings, COMMAND).unwrap_or_else(|| "kinit".to_owned());
    let (uses_keytab, keytab) = (jaas.flag("useKeyTab"), jaas.take("keyTab"));
    let (uses_cache, cache) = (jaas.flag("useTicketCache"), jaas.take("ticketCache"));
    let renews = jaas.flag("renewTGT") | jaas.flag("renewTicket");
    if uses_keytab {
        let principal = settings.get("sasl.kerberos.principal");
        let (keytab, principal) = keytab
            .zip(principal)
            .ok_or("with useKeyTab=true, sasl.jaas.config needs keyTab and principal")?;
        let keytab = keytab.strip_prefix("file://").unwrap_or(&keytab);
        settings.insert(COMMAND.to_owned(), kinit_with_keytab(&program, keytab, principal));
    } else if !uses_cache {
        return Err("sasl.jaas.config needs useKeyTab=true or useTicketCache=true".to_owned());
    } else if renews {
        settings.insert(COMMAND.to_owned(), format!("{} -R", quote(&program)));
    }
    if let Some(cache) = cache.filter(|_| uses_cache) {
        require_default_cache(&cache, &std::env::var("KRB5CCNAME").unwrap_or_default())?;
    }
    // These are about the state of Java's module, and lowmark never prompts.
    for name in ["storeKey", "doNotPrompt", "refreshKrb5Config", "isInitiator", "client"] {
        jaas.take(name);
    }
    jaas.finish("Kerberos", &["debug"])
}

/// librdkafka logs in through Cyrus SASL, which it gives no way to name a cache
/// (rdkafka_sasl_cyrus.c).
fn require_default_cache(cache: &str, default: &str) -> Result<(), String> {
    if cache.trim_start_matches("FILE:") == default.trim_start_matches("FILE:") {
        return Ok(());
    }
    Err(format!(
        "ticketCache in sasl.jaas.config must be the process's own cache: set the variable \
         KRB5CCNAME to {cache:?}"
    ))
}
