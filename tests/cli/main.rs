//! The `pewter` command and library, as their users meet them.

mod attachments;
mod batch;
mod bench;
mod chat;
#[cfg(unix)]
mod chat_terminal;
mod completions;
mod devices;
mod doctor;
mod downloads;
mod embed;
mod examples;
mod generate;
mod greedy;
mod image;
mod image_files;
#[cfg(unix)]
mod image_terminal;
mod info;
mod library;
mod library_images;
mod logits;
mod memory;
#[cfg(unix)]
mod outputs;
mod perplexity;
mod pictures;
#[cfg(unix)]
mod process;
mod prompts;
mod saved_files;
mod schema;
mod shaders;
mod smollm2;
mod speculation;
mod stress;
mod support;
#[cfg(unix)]
mod terminal;
mod tokenize;
mod transcribe;
mod upscale;
mod usage;
