//! Finds the files of a model and of its parts.

use std::path::{Path, PathBuf};

use super::index::INDEX;
use super::{Content, Kind};
use pewter_formats::component::{Component, weight_files};
use pewter_formats::{Checkpoint, Error, Result};

const TOKENIZER: &str = "tokenizer.json";

/// A part that a transformer needs.
pub(super) struct Part {
    content: Content,
    title: &'static str,
    flag: &'static str,
    /// Its folder in diffusers' layout, and any others in ComfyUI's.
    folders: &'static [&'static str],
}

pub(super) const TEXT_ENCODER: Part = Part {
    content: Content::Decoder,
    title: "text encoder",
    flag: "--text-encoder",
    folders: &["text_encoder", "text_encoders", "clip"],
};

pub(super) const VAE: Part = Part { content: Content::Vae, title: "VAE", flag: "--vae", folders: &["vae"] };

impl Part {
    /// The part that is `named`, or else the only one near `model` that `open` accepts.
    pub fn find<T>(
        &self,
        named: Option<&Path>,
        model: &Path,
        open: impl Fn(Component) -> Result<T>,
    ) -> Result<T> {
        let Self { title, flag, .. } = self;
        let (rings, whereabouts) = match named {
            None => (self.near(model)?, format!("beside {}", model.display())),
            Some(named) => {
                let path =
                    if named.join(INDEX).exists() { named.join(self.folders[0]) } else { named.into() };
                if path == named && !path.is_dir() || Component::is_folder(&path) {
                    let files = Component::open(&path)?;
                    if Content::in_files(&files) != self.content {
                        return Err(Error::Invalid(format!(
                            "{} holds no {title}; name one with {flag}",
                            path.display()
                        )));
                    }
                    return open(files);
                }
                (vec![candidates(&path)?], format!("in {}", path.display()))
            }
        };
        let mut passed_over = String::new();
        for ring in rings {
            let mut fitting = Vec::new();
            for path in ring {
                let opened = Component::open(&path).and_then(|files| {
                    (Content::in_files(&files) == self.content).then(|| open(files)).transpose()
                });
                match opened {
                    Ok(part) => fitting.extend(part.map(|part| (path, part))),
                    Err(error) => passed_over += &format!("\n  passed over: {error}"),
                }
            }
            if fitting.len() > 1 {
                return Err(Error::Invalid(format!(
                    "several {title}s {whereabouts} fit the model ({}); choose one with {flag}",
                    listed(fitting.iter().map(|(path, _)| path))
                )));
            }
            if let Some((_, part)) = fitting.pop() {
                return Ok(part);
            }
        }
        Err(Error::Invalid(format!(
            "there is no {title} {whereabouts} that fits the model; name one with {flag}{passed_over}"
        )))
    }

    /// The files in the model's folder, those in the part's folders below it, and those in the ones next to it.
    fn near(&self, model: &Path) -> Result<Vec<Vec<PathBuf>>> {
        let places = places_around(model)?;
        let mut rings = Vec::from_iter(places.first().map(|folder| weight_files(folder)).transpose()?);
        for place in places {
            let folders = self.folders.iter().map(|folder| candidates(&place.join(folder)));
            rings.push(folders.collect::<Result<Vec<_>>>()?.concat());
        }
        Ok(rings)
    }
}

/// The transformer of the model at `path`, or whatever is there in its place.
pub(super) fn transformer(path: &Path) -> Result<Component> {
    let folder = if path.join(INDEX).exists() { path.join("transformer") } else { path.to_owned() };
    only_model(&folder, Kind::Generator)
}

/// The file at `path`, or the one in that folder that is of this kind, or else one that shows what the folder is.
pub(super) fn only_model(path: &Path, kind: Kind) -> Result<Component> {
    if !path.is_dir() || Component::is_folder(path) {
        return Component::open(path);
    }
    let (mut found, mut failure) = (Vec::new(), None);
    for file in weight_files(path)? {
        match Component::open(&file) {
            Ok(files) => found.push(files),
            Err(error) => failure = failure.or(Some(error)),
        }
    }
    let rank = |files: &Component| match Content::in_files(files) {
        content @ (Content::Transformer(_) | Content::Upscaler) if content.kind() == Some(kind) => 0,
        content if content.kind() == Some(kind) => 1,
        content if content.kind().is_some() => 2,
        _ => 3,
    };
    found.sort_by_key(rank);
    let usable = Vec::from_iter(found.iter().filter(|files| rank(files) == 0).map(|files| &files.path));
    match (usable.len(), failure) {
        (2.., _) => Err(Error::Invalid(format!(
            "{} holds several models; name one of them: {}",
            path.display(),
            listed(usable.into_iter())
        ))),
        (0, Some(failure)) => Err(failure),
        _ if found.is_empty() => Err(Content::Unknown.refusal(&path.display().to_string(), kind)),
        _ => Ok(found.swap_remove(0)),
    }
}

/// `own` is the model's diffusers folder. `None` if the tokenizer is the one in the encoder's GGUF.
pub(super) fn tokenizer(
    named: Option<&Path>,
    own: Option<&Path>,
    model: &Path,
    encoder: &Checkpoint,
) -> Result<Option<PathBuf>> {
    let within = |folder: &Path| {
        [folder.to_owned(), folder.join("tokenizer")].into_iter().find(|place| place.join(TOKENIZER).exists())
    };
    let missing = |whereabouts: String| {
        Error::Invalid(format!("there is no {TOKENIZER} {whereabouts}; name Qwen3's with --tokenizer"))
    };
    if let Some(named) = named {
        if !named.metadata().map_err(Error::io(named))?.is_dir() {
            return Ok(Some(named.to_owned()));
        }
        return within(named).map(Some).ok_or_else(|| missing(format!("in {}", named.display())));
    }
    if let Some(folder) = own.and_then(within) {
        return Ok(Some(folder));
    }
    // A tokenizer.json that merely lies nearby may be another model's.
    if encoder.gguf().is_some_and(|gguf| gguf.metadata().value("tokenizer.ggml.tokens").is_some()) {
        return Ok(None);
    }
    let mut places = vec![encoder.path().to_owned()];
    for path in [encoder.path(), model] {
        places.extend(places_around(path)?.into_iter().take(1));
    }
    let found = places.iter().find_map(|place| within(place));
    found.map(Some).ok_or_else(|| missing(format!("beside {} or its text encoder", model.display())))
}

/// The folder that holds `path`, and the one above. Links are not followed, as those of a hub cache lead away.
fn places_around(path: &Path) -> Result<Vec<PathBuf>> {
    let path = std::path::absolute(path).map_err(Error::io(path))?;
    Ok(path.ancestors().skip(1).take(2).map(Path::to_owned).collect())
}

/// The folder itself if it is one part, or else its files. It need not exist.
fn candidates(folder: &Path) -> Result<Vec<PathBuf>> {
    match folder.is_dir() {
        true if Component::is_folder(folder) => Ok(vec![folder.to_owned()]),
        true => weight_files(folder),
        false => Ok(Vec::new()),
    }
}

fn listed<'a>(paths: impl Iterator<Item = &'a PathBuf>) -> String {
    Vec::from_iter(paths.map(|path| path.display().to_string())).join(", ")
}
