use std::path::Path;

use clap::Args;
use indicatif::HumanCount;
use pewter_engine::store::{self, Parts};
use pewter_engine::{Bytes, Description, LoadOptions, MediaKind, Needs};
use serde_json::{Value, json};

use super::failure::Result;
use super::options::{CacheOption, ContextOption, GpuLimits, ModelArgument, TowerOption};
use super::progress;
use super::terminal::{self, size};

#[derive(Args)]
pub struct Info {
    #[command(flatten)]
    model: ModelArgument,
    #[command(flatten)]
    context: ContextOption,
    #[command(flatten)]
    cache: CacheOption,
    #[command(flatten)]
    limits: GpuLimits,
    #[command(flatten)]
    towers: TowerOption,
    /// Print a JSON object
    #[arg(long)]
    json: bool,
}

impl Info {
    pub fn run(self) -> Result {
        let name = self.model.named_or_default()?;
        let path = store::resolve(&name, Parts::All, &mut progress::download(&name))?;
        let options = LoadOptions {
            runtime: self.limits.options(),
            kv_cache: self.cache.dtype(),
            context: self.context.context,
            mmproj: self.towers.mmproj,
            ..LoadOptions::default()
        };
        let description = pewter_engine::describe(&path, &options)?;
        if self.json {
            return terminal::print_line(to_json(&path, &description));
        }
        let lines = lines(&path, &description).into_iter();
        terminal::print(String::from_iter(lines.map(|(label, value)| format!("{label:14}{value}\n"))))
    }
}

fn file_bytes(description: &Description) -> u64 {
    description.summary.files.iter().map(|(_, bytes)| bytes).sum()
}

fn inputs(needs: &Needs) -> Vec<&'static str> {
    let media = needs.media.iter().map(|kind| match kind {
        MediaKind::Picture => "pictures",
        MediaKind::Sound => "sound",
    });
    needs.takes_text.then_some("text").into_iter().chain(media).collect()
}

fn lines<'a>(path: &Path, description: &'a Description) -> Vec<(&'a str, String)> {
    let Description { architecture, summary, needs } = description;
    let types = summary.bytes_by_type.iter().map(|(name, bytes)| format!("{name} {}", size(*bytes)));
    let mut lines = vec![
        ("path", path.display().to_string()),
        ("architecture", architecture.escape_debug().to_string()),
        ("parameters", format!("{} in {} tensors", HumanCount(summary.parameters), summary.tensors)),
        ("on disk", size(file_bytes(description))),
        ("types", Vec::from_iter(types).join(", ")),
    ];
    match needs {
        Err(problem) => lines.push(("runs", format!("no: {problem}"))),
        Ok(needs @ Needs { sizes, context, .. }) => lines.extend([
            ("layers", sizes.layers.to_string()),
            ("width", format!("{}, feed-forward {}", sizes.width, sizes.ffn_width)),
            (
                "heads",
                format!("{} of {}, {} for keys and values", sizes.heads, sizes.head_dim, sizes.kv_heads),
            ),
            ("vocabulary", sizes.vocabulary.to_string()),
            ("context", sizes.context.to_string()),
            ("takes", inputs(needs).join(", ")),
            ("memory", format!("about {} on the CPU", size(needs.total_bytes()))),
            ("  weights", size(needs.weight_bytes)),
            ("  KV cache", format!("{} at {context} tokens, taken as they come", size(needs.cache_bytes))),
            ("  working", size(needs.working_bytes)),
        ]),
    }
    if let Ok(Needs { gpus, context, tower_bytes, takes_text, .. }) = needs {
        if *tower_bytes > 0 {
            lines.push(("  towers", format!("{}, while they encode", size(*tower_bytes))));
        }
        lines.push(("runs", if *takes_text { "yes" } else { "yes, with `pewter transcribe`" }.into()));
        lines.extend(gpus.iter().map(|gpu| {
            let fits = match gpu.context {
                0 => "the weights do not fit".to_string(),
                fitting if fitting < *context => format!("fits with a context of {fitting}"),
                _ => "fits".to_string(),
            };
            (
                gpu.id.as_str(),
                format!(
                    "{} needs {} of {}: {fits}",
                    gpu.name,
                    Bytes(gpu.needed_bytes),
                    Bytes(gpu.limit_bytes)
                ),
            )
        }));
    }
    lines
}

fn to_json(path: &Path, description: &Description) -> Value {
    let Description { architecture, summary, needs } = description;
    let mut value = json!({
        "path": path.to_string_lossy(),
        "architecture": architecture,
        "parameters": summary.parameters,
        "tensors": summary.tensors,
        "size_bytes": file_bytes(description),
        "types": Value::from_iter(summary.bytes_by_type.iter().cloned()),
        "runs": needs.is_ok(),
        "problem": needs.as_ref().err(),
    });
    if let Ok(needs @ Needs { sizes, .. }) = needs {
        for (key, count) in [
            ("layers", sizes.layers),
            ("width", sizes.width),
            ("feed_forward", sizes.ffn_width),
            ("heads", sizes.heads),
            ("kv_heads", sizes.kv_heads),
            ("head_size", sizes.head_dim),
            ("vocabulary", sizes.vocabulary),
            ("context", sizes.context),
        ] {
            value[key] = count.into();
        }
        value["takes"] = inputs(needs).into();
        value["memory"] = json!({
            "context": needs.context,
            "weight_bytes": needs.weight_bytes,
            "kv_cache_bytes": needs.cache_bytes,
            "working_bytes": needs.working_bytes,
            "tower_bytes": needs.tower_bytes,
            "total_bytes": needs.total_bytes(),
        });
        value["gpus"] = Value::from_iter(needs.gpus.iter().map(|gpu| {
            json!({
                "id": gpu.id,
                "name": gpu.name,
                "needed_bytes": gpu.needed_bytes,
                "limit_bytes": gpu.limit_bytes,
                "context": gpu.context,
            })
        }));
    }
    value
}
