//! The subcommands, and what they share.

pub mod bench;
pub mod chat;
pub mod devices;
pub mod doctor;
pub mod embed;
pub mod generate;
pub mod image;
pub mod info;
pub mod logits;
pub mod manuals;
pub mod perplexity;
pub mod serve;
pub mod shaders;
pub mod store;
pub mod stress;
pub mod tokenize;
pub mod transcribe;
pub mod upscale;

mod atomic_file;
mod editor;
pub mod failure;
mod in_order;
mod input;
pub mod interrupt;
mod media;
pub mod options;
mod picture_file;
mod preview;
pub mod process;
mod progress;
mod reply;
pub mod terminal;
