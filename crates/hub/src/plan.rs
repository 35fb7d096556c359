//! Decides which files of a repository make up a model.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};

use pewter_formats::ADAPTER_FILES;

use crate::cache::is_present;
use crate::error::at;
use crate::listing::Listing;
use crate::{Error, RepoId, Result, diffusers, gguf, loose};

pub(crate) const CONFIG: &str = "config.json";
const WEIGHTS: &str = "model.safetensors";
const INDEX: &str = "model.safetensors.index.json";
/// Fetched if the repository has them.
pub(crate) const TEXT_FILES: [&str; 10] = [
    CONFIG,
    "generation_config.json",
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "chat_template.jinja",
    "chat_template.json",
    "additional_chat_templates/tool_use.jinja",
    "modules.json",
    "1_Pooling/config.json",
];

/// These say how pictures and sound are prepared.
const PROCESSOR_FILES: [&str; 2] = ["preprocessor_config.json", "processor_config.json"];

/// How much of a hub model is wanted.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub enum Parts {
    All,
    /// Configs, tokenizer and chat template. A GGUF holds these itself, so it is fetched whole.
    NoWeights,
    /// Of a diffusers model, only the text encoder and its tokenizer. Of any other, the weights as for `All`.
    TextEncoder,
    /// The same for the VAE.
    Vae,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Form {
    /// Safetensors with a config.
    Folder,
    Gguf,
    /// One safetensors or `.pth` file without a config.
    Loose,
    Diffusers,
}

/// The files of one model. Each is in the listing that the plan was made from.
#[derive(Debug)]
pub(crate) struct Plan {
    pub form: Form,
    /// Empty for a model in one file.
    pub text: Vec<String>,
    pub weights: Vec<String>,
    /// Needed only for pictures and sound, so a model without them still counts as complete.
    pub for_media: Vec<String>,
    /// A file that a diffusers model needs and the listing lacks. Its configs may give a better reason.
    pub lacking: Option<String>,
}

impl Plan {
    /// `read` gives the text of a listed file.
    pub fn new(
        listing: &Listing,
        repo: &RepoId,
        quant: Option<&str>,
        parts: Parts,
        read: impl Fn(&str) -> Result<String>,
    ) -> Result<Self> {
        let variants = gguf::variants(listing);
        let is_folder = safetensors_entry(listing).is_some()
            || parts == Parts::NoWeights && variants.is_empty() && listing.has("tokenizer.json");
        let loose = loose::files(listing);
        let loose = if quant.is_some_and(loose::is_tag) { loose } else { loose::untagged(listing, &loose) };
        let lone =
            |tag| loose::choose(&loose, repo, tag).map(|name| Self::of(Form::Loose, vec![name.into()]));
        let plan = match quant {
            Some(tag) if loose::is_tag(tag) => lone(quant)?,
            None if diffusers::is_repository(listing) => diffusers::plan(listing, parts),
            None if is_folder => Self::folder(listing, parts, read)?,
            _ if !variants.is_empty() => {
                let plan = Self::gguf(listing, gguf::choose(&variants, repo, quant)?);
                if parts == Parts::All { plan } else { Self { for_media: Vec::new(), ..plan } }
            }
            None if !loose.is_empty() && parts != Parts::NoWeights => lone(None)?,
            Some(quant) if is_folder || diffusers::is_repository(listing) || !loose.is_empty() => {
                return Err(Error::NotFound(format!(
                    "{repo} has no GGUF files, so no {quant}; name it as {repo} to use its safetensors weights"
                )));
            }
            _ => {
                return Err(Error::NotFound(format!(
                    "{repo} has neither a GGUF file nor safetensors weights with a config.json; look for a \
                     conversion of it in one of these formats"
                )));
            }
        };
        let absent = plan.files().find(|name| !listing.has(name));
        match absent {
            Some(name) => Err(Error::Corrupt(format!(
                "{repo} lacks {name:?}, a part of its weights; use another upload"
            ))),
            None => Ok(plan),
        }
    }

    pub fn of(form: Form, weights: Vec<String>) -> Self {
        Self { form, text: Vec::new(), weights, for_media: Vec::new(), lacking: None }
    }

    pub fn gguf(listing: &Listing, variant: &gguf::Variant) -> Self {
        let for_media = Vec::from_iter(variant.mmproj(listing).map(String::from));
        Self { for_media, ..Self::of(Form::Gguf, variant.files.clone()) }
    }

    pub fn folder(listing: &Listing, parts: Parts, read: impl Fn(&str) -> Result<String>) -> Result<Self> {
        let mut text: Vec<_> =
            TEXT_FILES.into_iter().filter(|name| listing.has(name)).map(String::from).collect();
        // They come along, so that a fine-tune is not taken for its base model.
        let adapters =
            ADAPTER_FILES.into_iter().filter(|name| parts != Parts::NoWeights && listing.has(name));
        text.extend(adapters.map(String::from));
        let usual = safetensors_entry(listing).filter(|_| parts != Parts::NoWeights);
        let named = usual.map(|_| read(CONFIG)).transpose()?.and_then(|config| named_weights(&config));
        let weights = match named.as_deref().filter(|name| listing.has(name)).or(usual) {
            Some(index) if index.ends_with(".json") => {
                text.push(index.to_owned());
                current_shards(listing, shards(index, &read(index)?)?)
            }
            file => file.map(String::from).into_iter().collect(),
        };
        let for_media = PROCESSOR_FILES.into_iter().filter(|name| parts == Parts::All && listing.has(name));
        Ok(Self { text, for_media: for_media.map(String::from).collect(), ..Self::of(Form::Folder, weights) })
    }

    pub fn files(&self) -> impl Iterator<Item = &str> {
        self.text.iter().chain(&self.weights).chain(&self.for_media).map(String::as_str)
    }

    /// What a loader opens, given the folder that holds the files.
    pub fn path(&self, folder: &Path) -> PathBuf {
        match self.form {
            Form::Gguf | Form::Loose => folder.join(&self.weights[0]),
            Form::Folder | Form::Diffusers => folder.to_owned(),
        }
    }

    pub fn is_complete(&self, listing: &Listing, folder: &Path) -> bool {
        self.lacking.is_none()
            && self.text.iter().chain(&self.weights).all(|name| is_on_disk(name, listing, folder))
    }

    pub fn has_media_files(&self, listing: &Listing, folder: &Path) -> bool {
        self.for_media.iter().all(|name| is_on_disk(name, listing, folder))
    }
}

fn is_on_disk(name: &str, listing: &Listing, folder: &Path) -> bool {
    listing.files.get(name).is_some_and(|file| is_present(&folder.join(name), file.size))
}

/// The index or single file that holds a model's safetensors weights, if it also has a config.
pub(crate) fn safetensors_entry(listing: &Listing) -> Option<&str> {
    let only = |suffix: &str| {
        // `consolidated` is a second copy under other tensor names.
        let mut found = listing.names().filter(|name| {
            name.ends_with(suffix)
                && !name.contains('/')
                && !name.starts_with("consolidated")
                && !name.contains("-of-")
        });
        found.next().filter(|_| found.next().is_none())
    };
    let standard = [INDEX, WEIGHTS].into_iter().find(|name| listing.has(name));
    standard
        .or_else(|| only(".safetensors.index.json"))
        .or_else(|| only(".safetensors"))
        .filter(|_| listing.has(CONFIG))
}

/// The file or index that transformers reads in place of the usual ones.
fn named_weights(config: &str) -> Option<String> {
    let config = pewter_formats::parse_json(CONFIG, config).ok()?;
    config["transformers_weights"].as_str().map(String::from)
}

/// A `read` for plans over files that are on disk.
pub(crate) fn read_from(folder: &Path) -> impl Fn(&str) -> Result<String> {
    move |name| {
        let path = folder.join(name);
        std::fs::read_to_string(&path).map_err(at(&path))
    }
}

/// A conversion may have kept the index of the model that it came from. Its own files then have the usual names.
fn current_shards(listing: &Listing, indexed: Vec<String>) -> Vec<String> {
    let is_numbered = |name: &&str| name.starts_with("model-0") && name.ends_with(".safetensors");
    let usual = match listing.has(WEIGHTS) {
        true => vec![WEIGHTS.to_owned()],
        false => listing.names().filter(is_numbered).map(String::from).collect(),
    };
    if usual.is_empty() || indexed.iter().any(|name| listing.has(name)) { indexed } else { usual }
}

fn shards(name: &str, index: &str) -> Result<Vec<String>> {
    #[derive(serde::Deserialize)]
    struct Index {
        weight_map: BTreeMap<String, String>,
    }
    let index: Index = serde_json::from_str(index.trim_start_matches('\u{feff}')).map_err(|cause| {
        Error::Corrupt(format!("the model's {name} is not a valid index ({cause}); use another upload"))
    })?;
    Ok(index.weight_map.into_values().collect::<BTreeSet<_>>().into_iter().collect())
}
