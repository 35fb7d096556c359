//! The served models, by name.

mod loaded;
mod slot;

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use axum::http::StatusCode;
use pewter_engine::LoadOptions;

pub(crate) use loaded::{Facts, Kind};
pub(crate) use slot::{Slot, State, Ticket, Turn};

use crate::error::{ApiError, Result};
use crate::{Config, Error, Model};

const MAX_PARALLEL: usize = 1024;

pub(crate) struct Models(Vec<Arc<Slot>>);

impl Models {
    pub fn load(config: &Config) -> Result<Self, Error> {
        if config.parallel.get() > MAX_PARALLEL {
            return Err(Error::Config(format!(
                "--parallel is {}; use at most {MAX_PARALLEL}",
                config.parallel
            )));
        }
        for (index, Model { name, .. }) in config.models.iter().enumerate() {
            if config.models[..index].iter().any(|earlier| earlier.name == *name) {
                return Err(Error::Config(format!("two models are called {name}; name one with -m ALIAS=M")));
            }
        }
        if let [only] = &config.models[..] {
            return Ok(Self(vec![Slot::new(only.clone(), config)?.into()]));
        }
        // The other kinds come first, and the language models then share what is left. Each keeps its share through
        // every later load, so that none can take the room of one that is unloaded for now.
        let kinds = Vec::from_iter(config.models.iter().map(loaded::kind_of));
        let (text, others): (Vec<_>, Vec<_>) =
            config.models.iter().enumerate().partition(|&(index, _)| kinds[index] == Some(Kind::Text));
        let load = |(index, model): (usize, &Model), context_cap| {
            let model = Model { load: LoadOptions { context_cap, ..model.load.clone() }, ..model.clone() };
            Ok((index, Arc::new(Slot::new(model, config)?)))
        };
        let mut slots =
            others.into_iter().map(|model| load(model, None)).collect::<Result<BTreeMap<_, _>, Error>>()?;
        let cap =
            loaded::shared_context(text.iter().map(|(_, model)| *model), kinds.contains(&Some(Kind::Image)));
        for model in text {
            slots.extend([load(model, cap)?]);
        }
        Ok(Self(slots.into_values().collect()))
    }

    pub fn all(&self) -> &[Arc<Slot>] {
        &self.0
    }

    /// A lone model answers to any name.
    pub fn find(&self, name: Option<&str>) -> Result<&Arc<Slot>> {
        if let Some(slot) = self.0.iter().find(|slot| self.0.len() == 1 || Some(slot.name()) == name) {
            return Ok(slot);
        }
        let names = self.0.iter().map(|slot| slot.name()).collect::<Vec<_>>().join(", ");
        let error = match name {
            Some(name) => {
                let message = format!("there is no model called {name:?}; use one of {names}");
                ApiError::new(StatusCode::NOT_FOUND, "model_not_found", message)
            }
            None => ApiError::bad_request(
                "missing_required_parameter",
                format!("`model` is missing; use one of {names}"),
            ),
        };
        Err(error.about("model"))
    }
}

pub(crate) fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
