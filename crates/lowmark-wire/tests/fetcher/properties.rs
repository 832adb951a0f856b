//! Which properties choose the fallback, and which have no effect.

use lowmark_wire::FetchConfig;

fn config(properties: &[(&'static str, &'static str)]) -> Result<FetchConfig, String> {
    FetchConfig::new("a:1, [::1]:2,PLAINTEXT://b", properties.iter().copied(), 0)
        .map_err(|why| why.property)
}

#[test]
fn what_only_librdkafka_can_do_is_named() {
    let sasl = ("security.protocol", "sasl_plaintext");
    let bearer = ("sasl.mechanisms", "OAUTHBEARER");
    for (properties, name) in [
        (&[sasl][..], "sasl.mechanism"),
        (&[sasl, bearer, ("sasl.oauthbearer.method", "OIDC")], "sasl.oauthbearer.method"),
        (&[("ssl.engine.location", "x")], "ssl.engine.location"),
        (&[("plugin.library.paths", "x")], "plugin.library.paths"),
        (&[("api.version.request", "false")], "api.version.request"),
        (&[("fetch.min.bytes", "010")], "fetch.min.bytes"),
        (&[("a.property.of.the.future", "1")], "a.property.of.the.future"),
    ] {
        assert_eq!(config(properties).err().as_deref(), Some(name));
    }
}

#[test]
fn a_property_without_effect_is_listed_and_no_secret_is_shown() {
    let config = config(&[
        ("queued.min.messages", "5"),
        ("session.timeout.ms", "6000"),
        ("security.protocol", "SASL_PLAINTEXT"),
        ("sasl.mechanism", "PLAIN"),
        ("sasl.password", "hidden"),
    ])
    .unwrap();
    let unused = Vec::from_iter(config.unused().iter().map(|unused| &*unused.property));
    assert_eq!(unused, ["queued.min.messages"]);
    assert!(!format!("{config:?}").contains("hidden"));
}
