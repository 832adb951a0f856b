//! Kerberos, with MIT's KDC.

use std::process::Child;

use lowmark_testkit::{until, until_eq};

use crate::client::Client;
use crate::cluster::CLUSTER;

fn client(options: &str, more: &str) -> Client {
    let file = format!(
        "security.protocol=SASL_PLAINTEXT\nsasl.kerberos.service.name=broker\n{more}\n\
         sasl.jaas.config=com.sun.security.auth.module.Krb5LoginModule required {options};"
    );
    Client::new(CLUSTER.kerberos, &file)
}

fn with_keytab(principal: &str, ticket_seconds: u32, more: &str) -> Client {
    let keytab = CLUSTER.kdc.add(principal, ticket_seconds).unwrap();
    let options = format!(
        r#"useKeyTab=true storeKey=true keyTab="{keytab}" principal="{principal}@LOWMARK.TEST""#
    );
    client(&options, more)
}

#[test]
fn a_keytab_in_the_jaas_line() {
    with_keytab("MACHINE$", 3600, "sasl.mechanism=GSSAPI").uses_every_client();
}

#[test]
fn librdkafkas_names() {
    let keytab = CLUSTER.kdc.add("bob", 3600).unwrap();
    let file = format!(
        "security.protocol=sasl_plaintext\nsasl.kerberos.service.name=broker\n\
         sasl.kerberos.keytab={keytab}\nsasl.kerberos.principal=bob"
    );
    Client::new(CLUSTER.kerberos, &file).reads();
}

#[test]
fn a_ticket_cache() {
    let client = client(r#"useTicketCache=true ticketCache="cache""#, "");
    client.is_refused("set the variable KRB5CCNAME");
    let client = client.with("KRB5CCNAME", "FILE:cache");
    client.is_refused("No Kerberos credentials available");
    let keytab = CLUSTER.kdc.add("ann", 3600).unwrap();
    assert!(client.program("kinit").args(["-k", "-t", &keytab, "ann"]).status().unwrap().success());
    client.reads();
}

struct Running(Child);

impl Drop for Running {
    fn drop(&mut self) {
        let _ = self.0.kill().and_then(|()| self.0.wait());
    }
}

/// The broker asks for a new login every two seconds.
#[test]
fn a_consumer_outlasts_its_ticket() {
    let client = with_keytab("brief", 5, "sasl.kerberos.min.time.before.relogin=1000");
    let _relay = Running(client.command(&client.relay(200)).spawn().unwrap());
    until_eq(|| client.committed(), Some(1));
    let logins = || CLUSTER.kdc.logins("brief").unwrap();
    let before = logins();
    until(|| logins() >= before + 8);
    client.write();
    until_eq(|| client.committed(), Some(2));
}
