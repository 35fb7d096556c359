//! The served models: their names, their kinds, and what each can do.

mod slot;

use std::collections::BTreeMap;
use std::ops::ControlFlow;
use std::path::PathBuf;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use axum::http::StatusCode;
use pewter_engine::image::ImageModel;
use pewter_engine::speech::Transcriber;
use pewter_engine::store::{self, Parts};
use pewter_engine::{
    Capabilities, LoadOptions, ModelFiles, ModelKind, Speculation, TextModel, identify, shared_context,
};

use crate::error::{ApiError, Result};
use crate::{Config, Error, Model};

pub(crate) use slot::{Slot, State, Ticket, Turn};

const MAX_PARALLEL: usize = 1024;

pub(crate) struct Models(Vec<Arc<Slot>>);

impl Models {
    pub fn load(config: &Config) -> Result<Self, Error> {
        if config.parallel.get() > MAX_PARALLEL {
            let message = format!("--parallel is {}; use at most {MAX_PARALLEL}", config.parallel);
            return Err(Error::Config(message));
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
        // A model that cannot be read is reported when it is loaded, by its name.
        let found = Vec::from_iter(config.models.iter().map(|model| on_disk(model).ok()));
        let kinds = Vec::from_iter(found.iter().map(|model| identify(&model.as_ref()?.path).ok()));
        let (text, others): (Vec<_>, Vec<_>) =
            (0..kinds.len()).partition(|&index| kinds[index] == Some(ModelKind::Text));
        let load = |&index: &usize, context_cap| {
            let mut model = config.models[index].clone();
            model.load.context_cap = context_cap;
            Ok((index, Arc::new(Slot::new(model, config)?)))
        };
        let mut slots =
            others.iter().map(|index| load(index, None)).collect::<Result<BTreeMap<_, _>, Error>>()?;
        let sharing = text.iter().flat_map(|&index| &found[index]).map(|model| (&*model.path, &model.load));
        let cap = shared_context(&Vec::from_iter(sharing), kinds.contains(&Some(ModelKind::Generator)));
        let cap = cap.ok().flatten();
        for index in &text {
            slots.extend([load(index, cap)?]);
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

#[derive(Clone)]
pub(crate) enum Loaded {
    Text(Arc<TextModel>),
    Speech(Arc<Transcriber>),
    Image(Arc<ImageModel>),
}

impl Loaded {
    fn new(source: &Model) -> pewter_engine::Result<(Self, ModelFiles)> {
        let source = on_disk(source)?;
        let (model, files) = ModelFiles::record(|| Self::open(&source));
        files.check()?;
        Ok((model?, files))
    }

    fn open(Model { path, load, text, parts, .. }: &Model) -> pewter_engine::Result<Self> {
        Ok(match identify(path)? {
            ModelKind::Generator => {
                // The other options are for the language models that are served beside it.
                let (runtime, quantize) = (load.runtime.clone(), load.quantize);
                let load = LoadOptions { runtime, quantize, ..LoadOptions::default() };
                Self::Image(ImageModel::load(path, &load, parts)?.into())
            }
            ModelKind::Upscaler => {
                let message = "it is an upscaler, which no route uses; run it with `pewter upscale`";
                return Err(pewter_engine::Error::Invalid(message.into()));
            }
            ModelKind::Speech => {
                Self::Speech(Transcriber::load(path, load, text.tokenizer.as_deref())?.into())
            }
            ModelKind::Text => Self::Text(TextModel::load(path, load, text)?.into()),
        })
    }

    /// Whether any request holds it.
    fn is_shared(&self) -> bool {
        1 < match self {
            Self::Text(model) => Arc::strong_count(model),
            Self::Speech(model) => Arc::strong_count(model),
            Self::Image(model) => Arc::strong_count(model),
        }
    }

    fn is_lost(&self) -> bool {
        match self {
            Self::Text(model) => model.engine().is_lost(),
            Self::Speech(model) => model.is_lost(),
            Self::Image(_) => false,
        }
    }
}

/// Replaces names with the files that they stand for now, as `rm` and `pull` may have moved those.
fn on_disk(source: &Model) -> pewter_engine::Result<Model> {
    let mut source = source.clone();
    let find = |name: &mut PathBuf, parts| {
        let found = store::resolve_with(name.as_os_str(), parts, false, &mut |_| ControlFlow::Continue(()));
        found.map(|path| *name = path)
    };
    find(&mut source.path, Parts::All)?;
    if let Speculation::Draft(draft) = &mut source.load.speculation {
        find(draft, Parts::All)?;
    }
    source.parts.text_encoder.iter_mut().try_for_each(|name| find(name, Parts::TextEncoder))?;
    source.parts.vae.iter_mut().try_for_each(|name| find(name, Parts::Vae))?;
    Ok(source)
}

/// What stays known of a model while it is not loaded.
#[derive(Clone)]
pub(crate) struct Facts {
    pub kind: ModelKind,
    pub device: String,
    /// An image model has none.
    pub context: Option<usize>,
    pub capabilities: Capabilities,
    pub embeds: bool,
    pub only_embeds: bool,
    /// Whether an image model can draw from pictures that it does not start from.
    pub takes_references: bool,
}

impl Facts {
    fn of(model: &Loaded) -> Self {
        let plain = |kind, device: &str, context| Self {
            kind,
            device: device.into(),
            context,
            capabilities: Capabilities::default(),
            embeds: false,
            only_embeds: false,
            takes_references: false,
        };
        match model {
            Loaded::Text(model) => Self {
                capabilities: model.capabilities(),
                embeds: model.check_embeds().is_ok(),
                only_embeds: model.only_embeds(),
                ..plain(ModelKind::Text, model.engine().device(), Some(model.engine().context()))
            },
            Loaded::Speech(model) => plain(ModelKind::Speech, model.device(), Some(model.context())),
            Loaded::Image(model) => Self {
                takes_references: model.family() == "flux2-klein",
                ..plain(ModelKind::Generator, model.device(), None)
            },
        }
    }
}
