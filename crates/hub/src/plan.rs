//! Decides which files of a repository make up a model.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};

use pewter_formats::{ADAPTER_FILES, parse_json};

use crate::cache::is_present;
use crate::error::at;
use crate::gguf::{self, split_shard};
use crate::listing::Listing;
use crate::{Error, HubName, RepoId, Result};

pub(crate) const CONFIG: &str = "config.json";
const WEIGHTS: &str = "model.safetensors";
const INDEX: &str = "model.safetensors.index.json";
const MODEL_INDEX: &str = "model_index.json";
const SCHEDULER: &str = "scheduler/scheduler_config.json";
pub(crate) const DIFFUSERS_TOKENIZER: &str = "tokenizer/tokenizer.json";
/// Fetched if the repository has them.
const TEXT_FILES: [&str; 10] = [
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

/// Gives the text of a listed file.
type ReadFile<'a> = dyn Fn(&str) -> Result<String> + 'a;

/// How much of a hub model is wanted.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub enum Parts {
    All,
    /// Configs, tokenizer and chat template. A GGUF holds these itself, so it is fetched whole.
    NoWeights,
    /// Only a diffusers model's text encoder and tokenizer. Any other model's weights come as for `All`.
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
    pub fn new(listing: &Listing, name: &HubName, parts: Parts, read: &ReadFile) -> Result<Self> {
        let (repo, quant) = (&name.repo, name.quant.as_deref());
        let variants = gguf::variants(listing);
        let is_folder = safetensors_entry(listing).is_some()
            || parts == Parts::NoWeights && variants.is_empty() && listing.has("tokenizer.json");
        let loose = Loose::of(listing);
        let untagged = loose.untagged(listing);
        let plan = match quant {
            Some(tag) if loose_stem(tag).is_some() => Self::loose(loose.choose(repo, quant)?),
            None if is_diffusers(listing) => diffusers(listing, parts),
            None if is_folder => Self::folder(listing, parts, read)?,
            _ if !variants.is_empty() => {
                let plan = Self::gguf(listing, gguf::choose(&variants, repo, quant)?);
                if parts == Parts::All { plan } else { Self { for_media: Vec::new(), ..plan } }
            }
            None if !untagged.0.is_empty() && parts != Parts::NoWeights => {
                Self::loose(untagged.choose(repo, None)?)
            }
            Some(quant) if is_folder || is_diffusers(listing) || !untagged.0.is_empty() => {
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
        if let Some(name) = plan.files().find(|name| !listing.has(name)) {
            let message = format!("{repo} lacks {name:?}, a part of its weights; use another upload");
            return Err(Error::Corrupt(message));
        }
        Ok(plan)
    }

    /// Each model that a listing offers, with the shortest tag that picks it. `folder` holds what there is of them.
    pub fn all(listing: &Listing, folder: &Path) -> Vec<(Option<String>, Self)> {
        let (mut models, variants, loose) = (Vec::new(), gguf::variants(listing), Loose::of(listing));
        if is_diffusers(listing) {
            models.push((None, diffusers(listing, Parts::All)));
        } else if safetensors_entry(listing).is_some() {
            // Without its index, only a model's small files can be counted.
            let plan = |parts| Self::folder(listing, parts, &read_from(folder)).ok();
            models.extend(plan(Parts::All).or_else(|| plan(Parts::NoWeights)).map(|plan| (None, plan)));
        }
        models.extend(
            variants.iter().map(|variant| (Some(variant.tag(&variants)), Self::gguf(listing, variant))),
        );
        let untagged = loose.untagged(listing).0;
        let needs_tag = !models.is_empty();
        for &name in &loose.0 {
            let shortest = if loose.named(last_part(name)) == [name] { last_part(name) } else { name };
            models.push(((needs_tag || untagged != [name]).then(|| shortest.into()), Self::loose(name)));
        }
        models
    }

    fn loose(name: &str) -> Self {
        Self::of(Form::Loose, vec![name.into()])
    }

    fn of(form: Form, weights: Vec<String>) -> Self {
        Self { form, text: Vec::new(), weights, for_media: Vec::new(), lacking: None }
    }

    fn gguf(listing: &Listing, variant: &gguf::Variant) -> Self {
        let for_media = Vec::from_iter(variant.mmproj(listing).map(String::from));
        Self { for_media, ..Self::of(Form::Gguf, variant.files.clone()) }
    }

    fn folder(listing: &Listing, parts: Parts, read: &ReadFile) -> Result<Self> {
        let mut text: Vec<_> =
            TEXT_FILES.into_iter().filter(|name| listing.has(name)).map(String::from).collect();
        // They come along, so that a fine-tune is not taken for its base model.
        let adapters =
            ADAPTER_FILES.into_iter().filter(|name| parts != Parts::NoWeights && listing.has(name));
        text.extend(adapters.map(String::from));
        let usual = safetensors_entry(listing).filter(|_| parts != Parts::NoWeights);
        let config = usual.map(|_| read(CONFIG)).transpose()?.and_then(|text| parse_json(CONFIG, &text).ok());
        // transformers reads this file or index in place of the usual ones.
        let named = config.as_ref().and_then(|config| config["transformers_weights"].as_str());
        let weights = match named.filter(|name| listing.has(name)).or(usual) {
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
        let is_other =
            |name: &str| name.contains('/') || name.starts_with("consolidated") || name.contains("-of-");
        let mut found = listing.names().filter(|name| name.ends_with(suffix) && !is_other(name));
        found.next().filter(|_| found.next().is_none())
    };
    let standard = [INDEX, WEIGHTS].into_iter().find(|name| listing.has(name));
    standard
        .or_else(|| only(".safetensors.index.json"))
        .or_else(|| only(".safetensors"))
        .filter(|_| listing.has(CONFIG))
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

/// A repository of GGUFs may keep the index of the model that they came from, but not its folders.
fn is_diffusers(listing: &Listing) -> bool {
    listing.has(MODEL_INDEX) && listing.names().any(|name| name.contains('/') && name.ends_with(CONFIG))
}

pub(crate) fn is_diffusers_config(name: &str) -> bool {
    [MODEL_INDEX, SCHEDULER].contains(&name) || name.split_once('/').is_some_and(|(_, name)| name == CONFIG)
}

/// Such a repository often holds its transformer a second time as one file, and pictures for its model card.
fn diffusers(listing: &Listing, parts: Parts) -> Plan {
    // Each component's folder, what its weights are called, and how it is asked for alone.
    let components = [
        ("transformer", "diffusion_pytorch_model", Parts::All),
        ("text_encoder", "model", Parts::TextEncoder),
        ("vae", "diffusion_pytorch_model", Parts::Vae),
    ];
    let mut plan = Plan::of(Form::Diffusers, Vec::new());
    let mut needed = Vec::from_iter((parts == Parts::All).then(|| SCHEDULER.to_owned()));
    for (folder, stem, _) in components.iter().filter(|(.., alone)| [Parts::All, *alone].contains(&parts)) {
        needed.push(format!("{folder}/{CONFIG}"));
        let stem = format!("{folder}/{stem}");
        let index = format!("{stem}.safetensors.index.json");
        let mut wholes =
            ["", ".bf16", ".fp16"].into_iter().map(|variant| format!("{stem}{variant}.safetensors"));
        match (shard_count(listing, &stem), wholes.find(|name| listing.has(name))) {
            (Some(count), whole) if whole.is_none() || listing.has(&index) => {
                plan.weights.extend((1..=count).map(|n| format!("{stem}-{n:05}-of-{count:05}.safetensors")));
                plan.text.push(index);
            }
            (_, Some(whole)) => plan.weights.push(whole),
            (_, None) => needed.push(format!("{stem}.safetensors")),
        }
    }
    plan.lacking = needed.iter().find(|name| !listing.has(name)).cloned();
    plan.text.extend(needed.into_iter().chain([MODEL_INDEX.to_owned()]));
    if parts != Parts::Vae {
        plan.text.extend(TEXT_FILES.map(|name| format!("tokenizer/{name}")));
    }
    plan.text.retain(|name| listing.has(name));
    plan
}

fn shard_count(listing: &Listing, stem: &str) -> Option<u32> {
    let mut series = listing.names().filter_map(|name| split_shard(name.strip_suffix(".safetensors")?));
    series.find(|(other, _)| *other == stem).map(|(_, count)| count)
}

/// The safetensors and `.pth` files that stand alone, as upscalers and the parts of image models often do.
pub(crate) struct Loose<'a>(pub Vec<&'a str>);

impl<'a> Loose<'a> {
    pub fn of(listing: &'a Listing) -> Self {
        let (has_config, has_components) = (safetensors_entry(listing).is_some(), is_diffusers(listing));
        let is_whole = |name: &str| loose_stem(name).is_some_and(|stem| split_shard(stem).is_none());
        let is_part = |name: &str| has_config || has_components && name.contains('/');
        Self(listing.names().filter(|name| is_whole(name) && !is_part(name)).collect())
    }

    /// What a name without a tag chooses from. A pickle beside other weights, or beside a config, is a copy or a
    /// trainer's state.
    fn untagged(&self, listing: &Listing) -> Self {
        let has_others = listing.has(CONFIG) || !self.0.iter().all(|name| is_pickle(name));
        Self(self.0.iter().copied().filter(|name| !(has_others && is_pickle(name))).collect())
    }

    /// Those that `tag` names by their path or its last part.
    pub fn named(&self, tag: &str) -> Vec<&'a str> {
        let is_path = self.0.contains(&tag);
        self.0.iter().copied().filter(|&name| tag == if is_path { name } else { last_part(name) }).collect()
    }

    /// The file that `tag` names, or without a tag the only one.
    pub fn choose(&self, repo: &RepoId, tag: Option<&str>) -> Result<&'a str> {
        match tag.map_or(self.0.clone(), |tag| self.named(tag))[..] {
            [only] => Ok(only),
            [] if self.0.is_empty() => {
                Err(Error::NotFound(format!("{repo} has no such file that stands alone; name it as {repo}")))
            }
            [] => Err(no_such(repo, tag.unwrap_or("such file"), &self.0.join(", "))),
            ref several => Err(ambiguous(repo, &several.join(", "))),
        }
    }
}

pub(crate) fn no_such(repo: &RepoId, wanted: &str, tags: &str) -> Error {
    Error::NotFound(format!("{repo} has no {wanted}; it has {tags}"))
}

pub(crate) fn ambiguous(repo: &RepoId, tags: &str) -> Error {
    Error::Name(format!("several files of {repo} fit; write {repo}:NAME with one of {tags}"))
}

/// `None` for the name of any other kind of file.
fn loose_stem(name: &str) -> Option<&str> {
    let (stem, extension) = name.rsplit_once('.')?;
    (extension.eq_ignore_ascii_case("safetensors") || is_pickle(name)).then_some(stem)
}

pub(crate) fn is_pickle(name: &str) -> bool {
    name.to_ascii_lowercase().ends_with(".pth")
}

fn last_part(name: &str) -> &str {
    name.rsplit_once('/').map_or(name, |(_, last)| last)
}
