use std::path::{Path, PathBuf};

use clap::{Args, Subcommand};
use pewter_engine::shaders::{self, Api, Profile};
use pewter_engine::{LoadOptions, ModelKind};
use serde_json::Value;

use super::atomic_file::AtomicFolder;
use super::failure::{Failure, Result};
use super::options::{CacheOption, ModelOption, QuantizeOption, one_of};
use super::terminal;

#[derive(Subcommand)]
pub enum Shaders {
    /// Write the kernels that a model needs, for use with --shader-library
    Export(Export),
}

#[derive(Args)]
pub struct Export {
    #[command(flatten)]
    model: ModelOption,
    /// The folder to write to
    #[arg(short, long, value_name = "DIR")]
    output: PathBuf,
    /// msl or spirv [default: msl on a Mac or with a profile]
    #[arg(long, value_name = "T", ignore_case = true, hide_possible_values = true)]
    #[arg(value_parser = one_of(&[("msl", Api::Metal), ("spirv", Api::Vulkan)]))]
    target: Option<Api>,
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

fn gpu_rank(text: &str) -> std::result::Result<usize, &'static str> {
    match text.to_lowercase().as_str() {
        "gpu" => Ok(0),
        text => text.strip_prefix("gpu:").and_then(|rank| rank.parse().ok()).ok_or("use gpu or gpu:N"),
    }
}

impl Shaders {
    pub fn run(self) -> Result {
        let Self::Export(Export { model, output, target, device, gpu_profile, quantize, cache }) = self;
        let is_for_mac = gpu_profile.is_some() || cfg!(target_vendor = "apple");
        let api = target.unwrap_or(if is_for_mac { Api::Metal } else { Api::Vulkan });
        let mut options =
            LoadOptions { quantize: quantize.quantize, kv_cache: cache.kv_cache, ..Default::default() };
        options.runtime.profile = gpu_profile;
        check_replaceable(&output)?;
        let folder = AtomicFolder::create(&output)?;
        let (staging, path) = (folder.staging().to_owned(), model.fetch(ModelKind::Text)?);
        let exported = shaders::export(&path, &staging, api, device, &options).map_err(|error| {
            Failure::Failed(error.to_string().replace(&*staging.to_string_lossy(), &output.to_string_lossy()))
        })?;
        folder.finish()?;
        let placed = |path: &Path| {
            let within = path.strip_prefix(&staging).unwrap_or(path);
            quoted(&PathBuf::from_iter(output.components().chain(within.components())))
        };
        terminal::print_line(format_args!("Wrote {} kernels to {}", exported.kernels, output.display()))?;
        if let Some(script) = exported.build_script.as_deref().map(placed) {
            terminal::print_line(format!("Build them on a Mac that has Xcode's Metal tools: sh {script}"))?;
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
