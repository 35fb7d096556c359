//! Where drafts come from. The scheduler checks them.

mod lookup;
mod model;

use std::path::PathBuf;

pub(crate) use self::lookup::Lookup;
pub(crate) use self::model::DraftFiles;

/// How a reply that runs alone guesses tokens ahead. It changes the speed, and never the reply.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub enum Speculation {
    #[default]
    Off,
    /// What followed the latest tokens when they occurred before.
    Lookup,
    /// What this smaller model, with the same vocabulary, would write.
    Draft(PathBuf),
}
