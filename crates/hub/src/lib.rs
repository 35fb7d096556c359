//! Finds a model on disk or downloads it for Pewter.
//!
//! Downloads go into the standard Hugging Face cache, which other tools share. Ollama's and
//! LM Studio's folders are only read.

mod cache;
mod client;
mod config;
mod download;
mod error;
mod fetch;
mod gguf;
mod ledger;
mod list;
mod listing;
mod name;
mod ollama;
mod plan;
mod proxy;
mod remove;
#[cfg(test)]
mod tests;

use std::path::PathBuf;

use fetch::Fetch;

pub use config::Config;
pub use download::{FileHead, Observer, Preview, Progress, Refusal};
pub use error::{Error, Result};
pub use list::{Entry, Source};
pub use name::{HubName, ModelName, RepoId};
pub use plan::Parts;
pub use remove::Removal;

/// The models on this machine, and the hub that has more. Making one touches nothing.
pub struct Hub {
    config: Config,
}

impl Hub {
    pub fn new(config: Config) -> Self {
        Self { config }
    }

    /// The model's folder or (first) file, downloaded if need be. A cached model costs no request.
    ///
    /// The path may be a link into the cache. Do not canonicalise it: its siblings lie beside the link.
    pub fn resolve(&self, name: &ModelName, parts: Parts, observer: &mut dyn Observer) -> Result<PathBuf> {
        match name {
            ModelName::Path(path) => Ok(path.clone()),
            ModelName::Ollama(name) => ollama::resolve(&self.config.ollama, name),
            ModelName::Hub(name) => Fetch::new(&self.config, name, parts).resolve(observer),
        }
    }

    /// Asks the hub for the commit of `main`, or of the named revision, and downloads what the cache lacks of it.
    pub fn pull(&self, name: &ModelName, observer: &mut dyn Observer) -> Result<PathBuf> {
        let ModelName::Hub(name) = name else {
            return Err(Error::Name(format!(
                "cannot download {name}: only hub models, named org/name or org/name:Q8_0, can be pulled"
            )));
        };
        Fetch::new(&self.config, name, Parts::All).pull(observer)
    }
}
