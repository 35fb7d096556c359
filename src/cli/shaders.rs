use std::path::{Path, PathBuf};

use clap::{Args, Subcommand, ValueEnum};
use pewter_engine::ModelKind;
use pewter_engine::shaders::{self, Api, ExportOptions, Profile};
use serde_json::Value;

use super::atomic_file::AtomicFolder;
use super::failure::{Failure, Result};
use super::options::{CacheOption, ModelOption, QuantizeOption};
use super::terminal;

#[derive(Args)]
pub struct Shaders {
    #[command(subcommand)]
    action: Action,
}

#[derive(Subcommand)]
enum Action {
    /// Write the kernels that a model needs, for use with --shader-library
    Export(Export),
}

#[derive(Args)]
struct Export {
    #[command(flatten)]
    model: ModelOption,
    /// The folder to write to
    #[arg(short, long, value_name = "DIR")]
    output: PathBuf,
    /// msl or spirv [default: msl on a Mac or with a profile]
    #[arg(long, value_name = "T", ignore_case = true, hide_possible_values = true)]
    target: Option<Language>,
    /// The GPU to export for: gpu or gpu:N
    #[arg(long, value_name = "D", default_value = "gpu", value_parser = gpu_rank)]
    device: usize,
    /// Export for a kind of Mac; MSL then needs no GPU
    #[arg(long, value_name = "P")]
    gpu_profile: Option<Profile>,
    #[command(flatten)]
    quantize: QuantizeOption,
    #[command(flatten)]
    cache: CacheOption,
}

#[derive(Clone, Copy, ValueEnum)]
enum Language {
    Msl,
    Spirv,
}

fn gpu_rank(text: &str) -> std::result::Result<usize, &'static str> {
    match text.to_lowercase().as_str() {
        "gpu" => Ok(0),
        text => text.strip_prefix("gpu:").and_then(|rank| rank.parse().ok()).ok_or("use gpu or gpu:N"),
    }
}

impl Shaders {
    pub fn run(self) -> Result {
        let Action::Export(Export { model, output, target, device, gpu_profile, quantize, cache }) =
            self.action;
        let api = match target {
            Some(Language::Msl) => Api::Metal,
            None if gpu_profile.is_some() || cfg!(target_vendor = "apple") => Api::Metal,
            Some(Language::Spirv) | None => Api::Vulkan,
        };
        let (quantize, kv_cache) = (quantize.dtype(), cache.dtype());
        let options = ExportOptions { api, gpu: device, profile: gpu_profile, quantize, kv_cache };
        check_replaceable(&output)?;
        let folder = AtomicFolder::create(&output)?;
        let staging = folder.staging().to_owned();
        let exported =
            shaders::export(&model.fetch(ModelKind::Text)?, &staging, &options).map_err(|error| {
                Failure::Failed(
                    error.to_string().replace(&*staging.to_string_lossy(), &output.to_string_lossy()),
                )
            })?;
        folder.finish()?;
        let placed = |path: &Path| {
            quoted(
                &output
                    .components()
                    .chain(path.strip_prefix(&staging).unwrap_or(path).components())
                    .collect::<PathBuf>(),
            )
        };
        terminal::print_line(format_args!("Wrote {} kernels to {}", exported.kernels, output.display()))?;
        if let Some(script) = &exported.build_script {
            terminal::print_line(format_args!(
                "Build them on a Mac that has Xcode's Metal tools: sh {}",
                placed(script)
            ))?;
        }
        terminal::print_line(format_args!("Use them with: --shader-library {}", placed(&exported.library)))
    }
}

/// An export has two files with names that any project may have.
fn check_replaceable(folder: &Path) -> Result {
    let [manifest, script] = ["manifest.json", "build.sh"].map(|name| folder.join(name));
    let found = std::fs::read(&manifest).ok().and_then(|bytes| serde_json::from_slice::<Value>(&bytes).ok());
    let is_export = found.is_some_and(|found| found["kernels"].is_array());
    match [manifest, script].iter().find(|file| !is_export && file.exists()) {
        Some(file) => Err(Failure::Failed(format!(
            "{} is not part of an export, and could be replaced; name another folder, or remove it",
            file.display()
        ))),
        None => Ok(()),
    }
}

/// A path as one word of a shell command.
fn quoted(path: &Path) -> String {
    let text = path.to_string_lossy();
    if text.chars().all(|c| c.is_alphanumeric() || "/._-".contains(c)) {
        return text.into_owned();
    }
    format!("'{}'", text.replace('\'', r"'\''"))
}
