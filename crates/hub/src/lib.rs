//! Finds a model on disk or downloads it for Pewter.
//!
//! Downloads go into the standard Hugging Face cache, which other tools share. Ollama's and
//! LM Studio's folders are only read.

mod cache;
mod client;
mod config;
mod diffusers;
mod download;
mod error;
mod fetch;
mod gguf;
mod ledger;
mod list;
mod listing;
mod lm_studio;
mod loose;
mod name;
mod observer;
mod ollama;
mod plan;
mod proxy;
mod remove;
#[cfg(test)]
mod tests;

use std::path::PathBuf;

pub use config::Config;
pub use error::{Error, Result};
pub use list::{Entry, Source};
pub use name::{ModelName, RepoId};
pub use observer::{FileHead, Observer, Preview, Progress, Refusal};
pub use plan::Parts;
pub use remove::Removal;

use fetch::Fetch;

/// The models on this machine, and the hub that has more. Making one touches nothing.
#[derive(Debug, Clone)]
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
            ModelName::Hub { repo, revision, quant } => {
                Fetch::new(&self.config, repo, revision.as_deref(), quant.as_deref(), parts).resolve(observer)
            }
        }
    }

    /// Asks the hub for the commit of `main`, or of the named revision, and downloads what the cache lacks of it.
    pub fn pull(&self, name: &ModelName, observer: &mut dyn Observer) -> Result<PathBuf> {
        let ModelName::Hub { repo, revision, quant } = name else {
            return Err(Error::Name(format!(
                "cannot download {name}: only hub models, named org/name or org/name:Q8_0, can be pulled"
            )));
        };
        Fetch::new(&self.config, repo, revision.as_deref(), quant.as_deref(), Parts::All).pull(observer)
    }

    /// The models in the Hugging Face cache and in Ollama's and LM Studio's folders.
    pub fn list(&self) -> Vec<Entry> {
        list::all(&self.config)
    }

    /// Deletes what Pewter downloaded of a repository, or of one model in it. What other tools fetched stays.
    pub fn remove(&self, name: &ModelName) -> Result<Removal> {
        remove::remove(&self.config, name)
    }
}
