//! The properties of other clients that have no effect here.

/// Names, or starts of names if they end with a dot, and what to use instead.
const UNUSED: &[(&[&str], &str)] = &[
    (
        &["max.poll.records", "consume.callback.max.messages"],
        "use `concurrency` (lowmark.concurrency), or `run_batch`",
    ),
    (
        &[
            "key.deserializer",
            "key.deserializer.",
            "value.deserializer",
            "value.deserializer.",
            "schema.registry.",
            "basic.auth.",
            "bearer.auth.",
            "specific.avro.reader",
        ],
        "decode in the handler, with `Record::json` or from `Record::payload`",
    ),
    (
        &["enable.auto.offset.store", "offset.store."],
        "a record is committed once its handler has returned `Ok`; for a store of your own, use `offset_store`",
    ),
    (
        &["key.serializer", "value.serializer", "acks"],
        "it is a producer's; use `Output::set` or `DeadLetter::set`",
    ),
    (
        &["queued.min.messages", "queued.max.messages.kbytes", "fetch.queue.backoff.ms"],
        "`memory_budget` (lowmark.memory.budget.bytes) limits what is fetched ahead",
    ),
    (&["enable.partition.eof"], "use `until` (lowmark.until), or `Control::caught_up`"),
    (
        &["exclude.internal.topics"],
        "a pattern matches no internal topic; name one with `topic` (lowmark.topics)",
    ),
    (
        &["default.api.timeout.ms", "request.timeout.ms"],
        "use socket.timeout.ms, or `startup_timeout` (lowmark.startup.timeout.ms)",
    ),
    (&["socket.connection.setup.timeout.max.ms"], "use socket.connection.setup.timeout.ms"),
    (&["interceptor.classes"], "wrap the handler, or use `on_commit`"),
    (
        &["metric.reporters", "metrics.", "auto.include.jmx.reporter"],
        "install a recorder for the `metrics` crate",
    ),
    (
        &["sasl.login.callback.handler.class", "sasl.login.class"],
        "it names Java code; for tokens, use `oauth_token`",
    ),
    (
        &["sasl.login."],
        "a token is renewed after 80% of its lifetime, and a failed request is repeated",
    ),
    (&["sasl.kerberos.ticket.renew."], "use sasl.kerberos.min.time.before.relogin"),
    (
        &[
            "sasl.oauthbearer.clock.skew.seconds",
            "sasl.oauthbearer.expected.",
            "sasl.oauthbearer.jwks.",
            "sasl.oauthbearer.jwt.validator.class",
            "sasl.oauthbearer.scope.claim.name",
        ],
        "the broker checks a token",
    ),
    (
        &[
            "security.providers",
            "ssl.enabled.protocols",
            "ssl.protocol",
            "ssl.provider",
            "ssl.keymanager.algorithm",
            "ssl.trustmanager.algorithm",
            "ssl.secure.random.implementation",
        ],
        "OpenSSL's own configuration decides that",
    ),
];

/// Logs a warning and returns `true` if a property has no effect. The warning calls it `spelled`.
pub(crate) fn warn_if_unused(name: &str, spelled: &str) -> bool {
    let matches = |it: &&str| name == *it || it.ends_with('.') && name.starts_with(it);
    let unused = UNUSED.iter().find(|it| it.0.iter().any(matches));
    unused.inspect(|(_, instead)| warn(spelled, instead)).is_some()
}

/// The same, for a property that was given to `set`.
pub(crate) fn warn_if_unused_in_set(name: &str) {
    if !warn_if_unused(name, name) && name == "auto.commit.interval.ms" {
        warn(name, "use `commit_interval`, or `Builder::from_properties`");
    }
}

/// Logs that a variable is left to whatever else it was set for.
pub(super) fn warn_of_foreign(variable: &str) {
    warn(
        variable,
        "it is not a consumer's setting; check its spelling, unless it is for something else",
    );
}

fn warn(name: &str, instead: &str) {
    tracing::warn!(target: "lowmark", "{} has no effect: {instead}", super::shown(name));
}
