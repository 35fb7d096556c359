//! The kinds of model, and what each can do.

use std::ops::ControlFlow;
use std::path::PathBuf;
use std::sync::Arc;

use pewter_engine::image::ImageModel;
use pewter_engine::speech::Transcriber;
use pewter_engine::store::{self, Parts};
use pewter_engine::{
    Capabilities, Error, LoadOptions, ModelFiles, ModelKind, Result, Speculation, TextModel, identify,
};

use crate::Model;

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Kind {
    Text,
    Speech,
    Image,
}

#[derive(Clone)]
pub(crate) enum Loaded {
    Text(Arc<TextModel>),
    Speech(Arc<Transcriber>),
    Image(Arc<ImageModel>),
}

impl Loaded {
    pub fn new(source: &Model) -> Result<(Self, ModelFiles)> {
        let source = on_disk(source.clone())?;
        let (model, files) = ModelFiles::record(|| Self::open(&source));
        files.check()?;
        Ok((model?, files))
    }

    fn open(Model { path, load, text, parts, .. }: &Model) -> Result<Self> {
        Ok(match identify(path)? {
            ModelKind::Generator => {
                // The other options are for the language models that are served beside it.
                let load = LoadOptions {
                    runtime: load.runtime.clone(),
                    quantize: load.quantize,
                    ..LoadOptions::default()
                };
                Self::Image(ImageModel::load(path, &load, parts)?.into())
            }
            ModelKind::Upscaler => {
                return Err(Error::Invalid(
                    "it is an upscaler, which no route uses; run it with `pewter upscale`".into(),
                ));
            }
            ModelKind::Speech => {
                Self::Speech(Transcriber::load(path, load, text.tokenizer.as_deref())?.into())
            }
            ModelKind::Text => Self::Text(TextModel::load(path, load, text)?.into()),
        })
    }

    /// Whether any request holds it.
    pub fn is_shared(&self) -> bool {
        1 < match self {
            Self::Text(model) => Arc::strong_count(model),
            Self::Speech(model) => Arc::strong_count(model),
            Self::Image(model) => Arc::strong_count(model),
        }
    }

    pub fn is_lost(&self) -> bool {
        match self {
            Self::Text(model) => model.engine().is_lost(),
            Self::Speech(model) => model.is_lost(),
            Self::Image(_) => false,
        }
    }
}

/// What a model's files are for, or `None` if they cannot be read.
pub(super) fn kind_of(source: &Model) -> Option<Kind> {
    let path = on_disk(source.clone()).ok()?.path;
    Some(match identify(&path).ok()? {
        ModelKind::Generator | ModelKind::Upscaler => Kind::Image,
        ModelKind::Speech => Kind::Speech,
        ModelKind::Text => Kind::Text,
    })
}

/// The most context that each of these language models may take by default, if they are all to fit.
pub(super) fn shared_context<'a>(
    models: impl Iterator<Item = &'a Model>,
    beside_images: bool,
) -> Option<usize> {
    // A model that cannot be read is reported when it is loaded, by its name.
    let models: Vec<Model> = models.map(|model| on_disk(model.clone())).collect::<Result<_>>().ok()?;
    let models = Vec::from_iter(models.iter().map(|model| (&*model.path, &model.load)));
    pewter_engine::shared_context(&models, beside_images).ok()?
}

/// Replaces names with the files that they stand for now, as `rm` and `pull` may have moved those.
fn on_disk(mut source: Model) -> Result<Model> {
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
    pub kind: Kind,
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
    pub fn of(model: &Loaded) -> Self {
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
                ..plain(Kind::Text, model.engine().device(), Some(model.engine().context()))
            },
            Loaded::Speech(model) => plain(Kind::Speech, model.device(), Some(model.context())),
            Loaded::Image(model) => Self {
                takes_references: model.family() == "flux2-klein",
                ..plain(Kind::Image, model.device(), None)
            },
        }
    }
}
