# The logins that a first build leaves out, for their build time and their C libraries.
logins := "lowmark-cli/aws,lowmark-cli/kerberos"

# List the recipes.
default:
    @just --list

# The quick tests, on the embedded broker.
test:
    cargo test

# The tests on Apache Kafka and the databases, chaos included. `.ci/run` installs what they need.
test-real:
    cargo test -- --ignored

# OIDC, MSK IAM, Kerberos and Java's stores, on Apache Kafka and a KDC.
test-logins:
    cargo test --features {{ logins }} --test logins

# rustfmt, clippy, rustdoc and mypy, on all code.
lint:
    cargo fmt --all --check
    cargo fmt --manifest-path fuzz/Cargo.toml --check
    cargo fmt --manifest-path benches/peers/ruststream/Cargo.toml --check
    cargo fmt --manifest-path benches/peers/krafka/Cargo.toml --check
    cargo clippy --workspace --all-targets --features criterion,{{ logins }} -- -D warnings
    cargo clippy --workspace --test upgrade --features {{ logins }} -- -D warnings
    cargo clippy -p lowmark-login -- -D warnings
    cargo clippy -p lowmark-core --features shuttle --test interleavings -- -D warnings
    cargo clippy --manifest-path fuzz/Cargo.toml -- -D warnings
    RUSTDOCFLAGS='-D warnings' cargo doc --workspace --no-deps --features {{ logins }}
    mypy --strict --cache-dir target/mypy examples/relay crates/lowmark-cli/tests/logins

# Check that each feature builds on its own.
features:
    for features in '' postgres mysql sqlite; do cargo check -p lowmark-sql --features "$features" || exit; done
    for features in json opentelemetry serde testing; do cargo check -p lowmark --features $features || exit; done
    for features in '' tls tls-vendored; do for crate in lowmark-wire lowmark lowmark-lag; do cargo check -p $crate --features "$features" || exit; done; done
    for features in aws kerberos oidc; do for crate in lowmark lowmark-lag; do cargo check -p $crate --features $features || exit; done; done

# Apache Kafka on 127.0.0.1:9092, until Ctrl-C.
kafka:
    cargo run --bin kafka

# Write the lines of standard input to a topic of `just kafka`. A line's first word is its key.
produce topic:
    cargo run -q --bin produce -- {{ topic }}

# The `lowmark` command as one file in target/dist. It needs only glibc, libgcc and zlib.
dist:
    cargo build --release --locked -p lowmark-cli --features aws
    mkdir -p target/dist
    strip -o "target/dist/lowmark-$(rustc --print host-tuple)" target/release/lowmark

# Change a running group of release 0.2.0 over to this code.
upgrade:
    mkdir -p target/old-release
    git archive 32422cc | tar -x -C target/old-release
    cp tests/upgrade/member.rs target/old-release/examples/minimal.rs
    cd target/old-release && cargo build --locked -p lowmark-examples --bin minimal
    LOWMARK_OLD_MEMBER="$PWD/target/old-release/target/debug/minimal" cargo test --test upgrade -- --nocapture

# Without `-p`, the examples would turn lowmark's feature `opentelemetry` on, and with it a span for each record.
[doc('The benchmarks, or the workloads named.')]
bench *arguments:
    cargo run --release -p lowmark-bench --bin lowmark-bench -- {{ arguments }}

# Every public way in, on a small and a large input, with the worst ratio first.
bench-width *arguments="--rounds 1":
    cargo build --release -p lowmark-cli -p lowmark-bench --bin lowmark --bin lowmark-bench
    target/release/lowmark-bench width-calls width {{ arguments }}

# The core's cost per record.
bench-core:
    cargo bench --features criterion --bench core-costs

# `lowmark groups` beside Kafka's tool, and the exporter's memory.
bench-lag:
    cargo build --release -p lowmark-cli -p lowmark-bench --bin lowmark --bin lag-bench
    target/release/lag-bench

# A downstream that is overloaded or down, or the parts named: overload, fixed, harm, idle, priority.
bench-overload *parts:
    cargo run --release -p lowmark-bench --bin overload-bench -- {{ parts }}

# `lowmark relay` beside its HTTP client alone.
bench-relay:
    cargo build --release -p lowmark-cli -p lowmark-bench --bin lowmark --bin relay-bench
    target/release/relay-bench

# Kill workers and brokers on a three-broker cluster.
chaos minutes="2" seed="":
    LOWMARK_CHAOS_SECONDS=$(({{ minutes }} * 60)) LOWMARK_CHAOS_SEED={{ seed }} cargo test --test chaos nothing_is_lost -- --ignored --nocapture

# Kill workers and databases under the SQL store, and audit the balances.
chaos-sql minutes="1" seed="":
    LOWMARK_CHAOS_SECONDS=$(({{ minutes }} * 60)) LOWMARK_CHAOS_SEED={{ seed }} cargo test --test chaos every_balance -- --ignored --nocapture

# Kill workers at each step of their Kafka transactions, and audit the outputs.
chaos-outputs minutes="2" seed="":
    LOWMARK_CHAOS_SECONDS=$(({{ minutes }} * 60)) LOWMARK_CHAOS_SEED={{ seed }} cargo test --test chaos every_output -- --ignored --nocapture

# Kill relays, their service and brokers.
chaos-relay minutes="2" seed="":
    LOWMARK_CHAOS_SECONDS=$(({{ minutes }} * 60)) LOWMARK_CHAOS_SEED={{ seed }} cargo test --test relay chaos -- --ignored --nocapture

# Features in combination on Apache Kafka and the embedded broker. Each seed draws every pair of features.
combine from="0" to="4":
    for seed in $(seq {{ from }} $(({{ to }} - 1))); do LOWMARK_SEED=$seed cargo test --test system every_pair -- --include-ignored || exit; done

# Run the core on virtual time, one schedule for each seed.
simulate seeds="0..1000000":
    LOWMARK_SEEDS={{ seeds }} cargo test --profile simulation -p lowmark-core --test core every_schedule -- --nocapture

# Run the pipeline's driver, workers and controls on threads, in so many orders of their steps.
interleave orders="2000":
    LOWMARK_ORDERS={{ orders }} cargo test -p lowmark-core --features shuttle --test interleavings

# Run the fetcher's state machine on virtual time.
simulate-fetcher seeds="0..100000":
    LOWMARK_SEEDS={{ seeds }} cargo test --profile simulation -p lowmark-wire --test fetcher every_schedule -- --nocapture

# Run the producer's state machine on virtual time.
simulate-producer seeds="0..100000":
    LOWMARK_SEEDS={{ seeds }} cargo test --profile simulation -p lowmark-wire --test producer every_schedule -- --nocapture

# Run the client layer's tests under valgrind.
valgrind rebalances="1000":
    LOWMARK_REBALANCES={{ rebalances }} cargo test --test client --config 'target."cfg(all())".runner = ["valgrind", "--leak-check=full", "--errors-for-leak-kinds=definite,indirect", "--show-possibly-lost=no", "--error-exitcode=1"]'

# Fuzz the decoders of checkpoints, JKS files, batches and replies. It needs cargo-fuzz.
fuzz seconds="60":
    for target in checkpoint batches replies logins; do cargo fuzz run --features tls --sanitizer none --debug-assertions $target -- -max_total_time={{ seconds }} || exit; done

# Check that the core's tests notice changes to its code. It needs cargo-mutants.
mutants *arguments:
    PROPTEST_MAX_SHRINK_ITERS=0 cargo mutants -p lowmark-core --jobs 2 --timeout 20 {{ arguments }}
