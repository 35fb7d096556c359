//! The files of a diffusers repository that Pewter reads. Such a repository often holds its transformer a second
//! time as one file, and pictures for its model card.

use crate::Parts;
use crate::gguf::split_shard;
use crate::listing::Listing;
use crate::plan::{CONFIG, Form, Plan, TEXT_FILES};

const INDEX: &str = "model_index.json";
const SCHEDULER: &str = "scheduler/scheduler_config.json";
pub(crate) const TOKENIZER: &str = "tokenizer/tokenizer.json";

/// A folder, and what its weights are called.
type Component = (&'static str, &'static str);

const TRANSFORMER: Component = ("transformer", "diffusion_pytorch_model");
const TEXT_ENCODER: Component = ("text_encoder", "model");
const VAE: Component = ("vae", "diffusion_pytorch_model");

/// A repository of GGUFs may keep the index of the model that they came from, but not its folders.
pub(crate) fn is_repository(listing: &Listing) -> bool {
    listing.has(INDEX) && listing.names().any(|name| name.contains('/') && name.ends_with(CONFIG))
}

pub(crate) fn is_config(name: &str) -> bool {
    [INDEX, SCHEDULER].contains(&name) || name.split_once('/').is_some_and(|(_, name)| name == CONFIG)
}

pub(crate) fn plan(listing: &Listing, parts: Parts) -> Plan {
    let components: &[Component] = match parts {
        Parts::All => &[TRANSFORMER, TEXT_ENCODER, VAE],
        Parts::TextEncoder => &[TEXT_ENCODER],
        Parts::Vae => &[VAE],
        Parts::NoWeights => &[],
    };
    let mut plan = Plan::of(Form::Diffusers, Vec::new());
    let mut needed = Vec::from_iter((parts == Parts::All).then(|| SCHEDULER.to_owned()));
    for (folder, stem) in components {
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
    plan.text.extend(needed.into_iter().chain([INDEX.to_owned()]));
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
