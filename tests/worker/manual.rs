//! The manual's Rust blocks, as doctests. With the examples, they are the programs that must compile.

#[doc = include_str!("../../README.md")]
#[doc = include_str!("../../docs/configuration.md")]
#[doc = include_str!("../../docs/downstream.md")]
#[doc = include_str!("../../docs/failures.md")]
#[doc = include_str!("../../docs/getting-started.md")]
#[doc = include_str!("../../docs/moving.md")]
#[doc = include_str!("../../docs/outputs.md")]
#[doc = include_str!("../../docs/runbook.md")]
#[doc = include_str!("../../docs/services.md")]
#[doc = include_str!("../../docs/stores.md")]
struct Manual;
