# An image with the `lowmark` command. The build stage does what `just dist` does.
FROM rust:1.95-bookworm AS build
WORKDIR /lowmark
COPY . .
RUN cargo build --release --locked -p lowmark-cli --features aws && strip target/release/lowmark

FROM debian:bookworm-slim
# TLS trusts the system's certificates, unless it is given others.
RUN apt-get update -q && apt-get install -qy --no-install-recommends ca-certificates && rm -rf /var/lib/apt/lists/*
COPY --from=build /lowmark/target/release/lowmark /usr/local/bin/
USER 65534:65534
ENTRYPOINT ["lowmark"]
