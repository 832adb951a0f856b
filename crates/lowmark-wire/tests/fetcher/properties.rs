//! Which properties are refused, and which have no effect.

use lowmark_wire::FetchConfig;

fn config(properties: &[(&'static str, &'static str)]) -> Result<FetchConfig, String> {
    FetchConfig::new("a:1, [::1]:2,PLAINTEXT://b", properties.iter().copied(), 0)
        .map_err(|why| why.property)
}

#[test]
fn what_cannot_be_honoured_is_named() {
    let sasl = ("security.protocol", "sasl_plaintext");
    let bearer = ("sasl.mechanisms", "OAUTHBEARER");
    for (properties, name) in [
        (&[sasl, ("sasl.mechanism", "NTLM")][..], "sasl.mechanism"),
        (&[sasl, bearer, ("sasl.oauthbearer.method", "SAML")], "sasl.oauthbearer.method"),
        (&[("ssl.engine.location", "x")], "ssl.engine.location"),
        (&[("plugin.library.paths", "x")], "plugin.library.paths"),
        (&[("fetch.min.bytes", "10 kB")], "fetch.min.bytes"),
    ] {
        assert_eq!(config(properties).err().as_deref(), Some(name));
    }
}

#[test]
fn a_property_without_effect_is_listed_and_no_secret_is_shown() {
    let config = config(&[
        ("a.property.of.the.future", "5"),
        ("session.timeout.ms", "6000"),
        ("security.protocol", "SASL_PLAINTEXT"),
        ("sasl.mechanism", "PLAIN"),
        ("sasl.password", "hidden"),
    ])
    .unwrap();
    let unused = Vec::from_iter(config.unused().iter().map(|unused| &*unused.property));
    assert_eq!(unused, ["a.property.of.the.future"]);
    assert!(!format!("{config:?}").contains("hidden"));
}
