//! The MSL of every kernel that a Mac can get. `crates/runtime/tests/ops/msl.rs` runs the ops through it.

#![cfg(target_os = "linux")]

mod budgets;
mod executor;
mod graphs;
mod smollm2;
mod type_check;
mod vulkan_cards;
