//! The `pewter` command and library, as their users meet them.

mod bench;
mod devices;
mod downloads;
mod examples;
mod generate;
mod info;
mod library;
mod logits;
mod perplexity;
#[cfg(unix)]
mod process;
mod prompts;
mod shaders;
mod smollm2;
mod support;
mod tokenize;
mod usage;
