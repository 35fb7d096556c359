use std::path::Path;

use clap::Args;
use indicatif::HumanCount;
use pewter_engine::image::Kind;
use pewter_engine::store::Parts;
use pewter_engine::{
    Bytes, Description, ImageDescription, LoadOptions, MediaKind, ModelKind, Needs, Summary, identify,
};
use pewter_runtime::Fit;
use serde_json::{Value, json};

use super::failure::{Failure, Result};
use super::options::{
    self, CacheOption, ContextOption, DeviceLimits, ImageFiles, ModelArgument, TowerOption,
};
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
    limits: DeviceLimits,
    #[command(flatten)]
    towers: TowerOption,
    #[command(flatten)]
    files: ImageFiles,
    /// Print a JSON object
    #[arg(long)]
    json: bool,
}

impl Info {
    pub fn run(self) -> Result {
        let name = self.model.named_or_default()?;
        let path = options::fetch(&name, Parts::All)?;
        if self.files.given().iter().any(|&(_, is_given)| is_given)
            && identify(&path).ok() != Some(ModelKind::Generator)
        {
            return Err(Failure::Usage(
                "--text-encoder, --vae, --variant and --tokenizer are for a model that makes images; leave them out"
                    .into(),
            ));
        }
        if let Some(description) = pewter_engine::describe_image(&path, &self.files.fetch()?)? {
            return match self.json {
                true => terminal::print_line(image_json(&path, &description)),
                false => print(image_lines(&path, &description)),
            };
        }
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
        print(lines(&path, &description))
    }
}

fn print(lines: Vec<(&str, String)>) -> Result {
    terminal::print(String::from_iter(lines.into_iter().map(|(label, value)| format!("{label:14}{value}\n"))))
}

fn file_bytes(summary: &Summary) -> u64 {
    summary.files.iter().map(|(_, bytes)| bytes).sum()
}

fn file_lines(path: &Path, architecture: &str, summary: &Summary) -> Vec<(&'static str, String)> {
    [vec![("path", path.display().to_string())], summary_lines(architecture, summary)].concat()
}

pub fn summary_lines(architecture: &str, summary: &Summary) -> Vec<(&'static str, String)> {
    let types = summary.bytes_by_type.iter().map(|(name, bytes)| format!("{name} {}", size(*bytes)));
    vec![
        ("architecture", architecture.escape_debug().to_string()),
        ("parameters", format!("{} in {} tensors", HumanCount(summary.parameters), summary.tensors)),
        ("on disk", size(file_bytes(summary))),
        ("types", Vec::from_iter(types).join(", ")),
    ]
}

fn file_json(path: &Path, architecture: &str, summary: &Summary, problem: Option<&String>) -> Value {
    json!({
        "path": path.to_string_lossy(),
        "architecture": architecture,
        "parameters": summary.parameters,
        "tensors": summary.tensors,
        "size_bytes": file_bytes(summary),
        "types": Value::from_iter(summary.bytes_by_type.iter().cloned()),
        "runs": problem.is_none(),
        "problem": problem,
    })
}

/// The command that runs a model of images.
fn command(kind: Kind) -> &'static str {
    match kind {
        Kind::Generator => "image",
        Kind::Upscaler => "upscale",
    }
}

fn image_lines(path: &Path, description: &ImageDescription) -> Vec<(&'static str, String)> {
    let mut lines = file_lines(path, &description.architecture, &description.summary);
    let details = match &description.details {
        Ok(details) => details,
        Err(problem) => return [lines, vec![("runs", format!("no: {problem}"))]].concat(),
    };
    let label = |key| match key {
        "feed_forward" => "feed-forward",
        "head_size" => "head size",
        "text_encoder" => "text encoder",
        "vae" => "VAE",
        key => key,
    };
    lines.extend(details.sizes.iter().map(|&(key, count)| (label(key), count.to_string())));
    lines.extend(
        details.distilled.map(|distilled| ("distilled", if distilled { "yes" } else { "no" }.into())),
    );
    lines.extend(details.parts.iter().map(|(key, part)| {
        let files = Vec::from_iter(part.files.iter().map(|(file, _)| {
            file.strip_prefix(path).ok().filter(|_| path.is_dir()).unwrap_or(file).display().to_string()
        }));
        (label(key), format!("{} in {}", size(file_bytes(part)), files.join(", ")))
    }));
    lines.push(("runs", format!("yes, with `pewter {}`", command(description.kind))));
    lines
}

fn image_json(path: &Path, description: &ImageDescription) -> Value {
    let ImageDescription { kind, architecture, summary, details, .. } = description;
    let mut value = file_json(path, architecture, summary, details.as_ref().err());
    value["command"] = command(*kind).into();
    let Ok(details) = details else { return value };
    for &(key, count) in &details.sizes {
        value[key] = count.into();
    }
    if let Some(distilled) = details.distilled {
        value["distilled"] = distilled.into();
    }
    for (key, part) in &details.parts {
        let files = Value::from_iter(part.files.iter().map(|(file, _)| file.to_string_lossy()));
        value["parts"][key] =
            json!({ "files": files, "parameters": part.parameters, "size_bytes": file_bytes(part) });
    }
    value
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
    let mut lines: Vec<(&str, String)> = file_lines(path, architecture, summary);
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
            ("memory", format!("about {}", size(needs.total_bytes()))),
            ("  weights", size(needs.weight_bytes)),
            ("  KV cache", format!("{} at {context} tokens, taken as they come", size(needs.cache_bytes))),
            ("  working", size(needs.working_bytes)),
        ]),
    }
    if let Ok(Needs { fits, refusal, context, tower_bytes, takes_text, .. }) = needs {
        if *tower_bytes > 0 {
            lines.push(("  towers", format!("{}, while they encode", size(*tower_bytes))));
        }
        let runs = if *takes_text { "yes" } else { "yes, with `pewter transcribe`" };
        lines.push(("runs", refusal.as_ref().map_or(runs.into(), |refusal| format!("no: {refusal}"))));
        lines.extend(fits.iter().map(|Fit { id, name, needed_bytes, limit_bytes, context: fitting }| {
            let fits = match *fitting {
                0 => "the weights do not fit".to_string(),
                fitting if fitting < *context => format!("fits with a context of {fitting}"),
                _ => "fits".to_string(),
            };
            (id.as_str(), format!("{name} needs {} of {}: {fits}", Bytes(*needed_bytes), Bytes(*limit_bytes)))
        }));
    }
    lines
}

fn to_json(path: &Path, description: &Description) -> Value {
    let Description { architecture, summary, needs } = description;
    let mut value = file_json(
        path,
        architecture,
        summary,
        needs.as_ref().map_or_else(Some, |needs| needs.refusal.as_ref()),
    );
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
        let fit = |fit: &Fit| {
            json!({
                "id": fit.id,
                "name": fit.name,
                "needed_bytes": fit.needed_bytes,
                "limit_bytes": fit.limit_bytes,
                "context": fit.context,
            })
        };
        value["gpus"] = Value::from_iter(needs.fits.iter().filter(|device| device.id != "cpu").map(fit));
        value["cpu"] = needs.fits.iter().find(|device| device.id == "cpu").map(fit).into();
    }
    value
}
