use std::fmt::Display;
use std::path::Path;

use clap::Args;
use indicatif::HumanCount;
use pewter_engine::image::{self, Kind, Outline, Pipeline, UpscalerFile};
use pewter_engine::store::Parts;
use pewter_engine::{
    Bytes, Description, LoadOptions, MediaKind, ModelKind, Needs, Summary, describe, identify,
};
use pewter_runtime::Fit;
use serde_json::{Value, json};

use super::failure::{Result, refuse_if};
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
        refuse_if(
            self.files.given().iter().any(|&(_, is_given)| is_given)
                && identify(&path).ok() != Some(ModelKind::Generator),
            "--text-encoder, --vae, --variant and --tokenizer are for a model that makes images; leave them out",
        )?;
        let options = LoadOptions {
            runtime: self.limits.options(),
            kv_cache: self.cache.kv_cache,
            context: self.context.context,
            mmproj: self.towers.mmproj,
            ..LoadOptions::default()
        };
        let Facts { text, json, .. } = Facts::of(&path, &options, &self.files.fetch()?)?;
        if self.json { terminal::print_line(json) } else { terminal::print(text) }
    }
}

/// What a model's files say without its being loaded, for people and as JSON.
pub struct Facts {
    text: String,
    json: Value,
    /// Why it cannot run, whatever memory there is.
    pub fault: Option<String>,
}

impl Facts {
    pub fn of(path: &Path, options: &LoadOptions, parts: &image::Parts) -> pewter_engine::Result<Self> {
        let Some(Outline { kind, architecture, summary, .. }) = Outline::of(path)? else {
            let Description { architecture, summary, needs } = describe(path, options)?;
            let facts = Self::new(path, &architecture, &summary);
            return Ok(match needs {
                Ok(needs) => facts.with_needs(&needs, &summary),
                Err(fault) => facts.with_fault(fault),
            });
        };
        let command = if kind == Kind::Generator { "image" } else { "upscale" };
        let new = |summary: &Summary| {
            let mut facts = Self::new(path, &architecture, summary);
            facts.json["command"] = command.into();
            facts
        };
        let opened = match kind {
            Kind::Generator => {
                Pipeline::open(path, parts).map(|it| new(&it.summary()).with_pipeline(path, &it))
            }
            Kind::Upscaler => UpscalerFile::open(path).map(|it| new(&it.summary()).with_upscaler(&it)),
        };
        Ok(match opened {
            Ok(mut facts) => {
                facts.line("runs", format!("yes, with `pewter {command}`"));
                facts
            }
            // Only the main part is counted then.
            Err(fault) => new(&summary).with_fault(fault.to_string()),
        })
    }

    fn new(path: &Path, architecture: &str, summary: &Summary) -> Self {
        let json = json!({
            "path": path.to_string_lossy(),
            "architecture": architecture,
            "parameters": summary.parameters,
            "tensors": summary.tensors,
            "size_bytes": file_bytes(summary),
            "types": Value::from_iter(summary.bytes_by_type.iter().cloned()),
            "runs": true,
            "problem": null,
        });
        let mut facts = Self { text: String::new(), json, fault: None };
        facts.line("path", path.display());
        summary_lines(architecture, summary).into_iter().for_each(|(label, value)| facts.line(label, value));
        facts
    }

    fn line(&mut self, label: &str, value: impl Display) {
        self.text += &format!("{label:14}{value}\n");
    }

    fn count(&mut self, label: &str, key: &str, count: usize) {
        self.line(label, count);
        self.json[key] = count.into();
    }

    fn refuse(&mut self, problem: &str) {
        self.line("runs", format!("no: {problem}"));
        (self.json["runs"], self.json["problem"]) = (false.into(), problem.into());
    }

    fn with_fault(mut self, fault: String) -> Self {
        self.refuse(&fault);
        Self { fault: Some(fault), ..self }
    }

    fn with_upscaler(mut self, file: &UpscalerFile) -> Self {
        self.count("layers", "layers", file.config.blocks);
        self.count("width", "width", file.config.features);
        self.count("scale", "scale", file.config.scale);
        self
    }

    fn with_pipeline(mut self, path: &Path, pipeline: &Pipeline) -> Self {
        let sizes = pipeline.denoiser.sizes();
        self.count("layers", "layers", sizes.layers);
        self.count("width", "width", sizes.width);
        self.count("feed-forward", "feed_forward", sizes.ffn_width);
        self.count("heads", "heads", sizes.heads);
        self.count("head size", "head_size", sizes.width / sizes.heads);
        self.line("distilled", if pipeline.distilled { "yes" } else { "no" });
        self.json["distilled"] = pipeline.distilled.into();
        let names = [("transformer", "transformer"), ("text encoder", "text_encoder"), ("VAE", "vae")];
        for ((label, key), part) in names.into_iter().zip(pipeline.summaries()) {
            let (files, bytes) = (part.files.iter().map(|(file, _)| file), file_bytes(&part));
            let within = files
                .clone()
                .map(|file| file.strip_prefix(path).ok().filter(|_| path.is_dir()).unwrap_or(file));
            let within = Vec::from_iter(within.map(Path::to_string_lossy));
            self.line(label, format!("{} in {}", size(bytes), within.join(", ")));
            let files = Value::from_iter(files.map(|file| file.to_string_lossy()));
            self.json["parts"][key] =
                json!({ "files": files, "parameters": part.parameters, "size_bytes": bytes });
        }
        self
    }

    fn with_needs(mut self, needs: &Needs, summary: &Summary) -> Self {
        let active = summary.parameters.saturating_sub(needs.idle_parameters);
        if needs.idle_parameters > 0 {
            self.line("active", format!("{} parameters for each token", HumanCount(active)));
        }
        self.json["active_parameters"] = active.into();
        let Needs { sizes, context, .. } = needs;
        self.count("layers", "layers", sizes.layers);
        self.line("width", format!("{}, feed-forward {}", sizes.width, sizes.ffn_width));
        (self.json["width"], self.json["feed_forward"]) = (sizes.width.into(), sizes.ffn_width.into());
        let (heads, kv_heads, head_size) = (sizes.heads, sizes.kv_heads, sizes.head_dim);
        self.line("heads", format!("{heads} of {head_size}, {kv_heads} for keys and values"));
        for (key, count) in [("heads", heads), ("kv_heads", kv_heads), ("head_size", head_size)] {
            self.json[key] = count.into();
        }
        self.count("vocabulary", "vocabulary", sizes.vocabulary);
        self.count("context", "context", sizes.context);
        let media =
            needs.media.iter().map(|&kind| if kind == MediaKind::Picture { "pictures" } else { "sound" });
        let inputs = Vec::from_iter(needs.takes_text.then_some("text").into_iter().chain(media));
        self.line("takes", inputs.join(", "));
        self.json["takes"] = inputs.into();

        self.line("memory", format!("about {}", size(needs.total_bytes())));
        self.line("  weights", size(needs.weight_bytes));
        self.line(
            "  KV cache",
            format!("{} at {context} tokens, taken as they come", size(needs.cache_bytes)),
        );
        self.line("  working", size(needs.working_bytes));
        if needs.tower_bytes > 0 {
            self.line("  towers", format!("{}, while they encode", size(needs.tower_bytes)));
        }
        self.json["memory"] = json!({
            "context": context,
            "weight_bytes": needs.weight_bytes,
            "kv_cache_bytes": needs.cache_bytes,
            "working_bytes": needs.working_bytes,
            "tower_bytes": needs.tower_bytes,
            "total_bytes": needs.total_bytes(),
        });
        match &needs.refusal {
            Some(refusal) => self.refuse(refusal),
            None => self.line("runs", if needs.takes_text { "yes" } else { "yes, with `pewter transcribe`" }),
        }

        if let Some(share) = &needs.cpu_share {
            self.line("placement", format!("the CPU takes {share}"));
        }
        self.json["cpu_share"] = needs.cpu_share.clone().into();

        let (mut gpus, mut cpu) = (Vec::new(), None);
        for &Fit { ref id, ref name, needed_bytes: needed, limit_bytes: limit, context: most } in &needs.fits
        {
            let fits = match most {
                0 => "the weights do not fit".to_string(),
                _ if most < *context => format!("fits with a context of {most}"),
                _ => "fits".to_string(),
            };
            self.line(id, format!("{name} needs {} of {}: {fits}", Bytes(needed), Bytes(limit)));
            let fit = json!({"id": id, "name": name, "needed_bytes": needed, "limit_bytes": limit, "context": most});
            if id == "cpu" { cpu = Some(fit) } else { gpus.push(fit) }
        }
        (self.json["gpus"], self.json["cpu"]) = (gpus.into(), cpu.into());
        self
    }
}

fn file_bytes(summary: &Summary) -> u64 {
    summary.files.iter().map(|(_, bytes)| bytes).sum()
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
