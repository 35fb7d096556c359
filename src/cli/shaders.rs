use std::path::{Path, PathBuf};

use clap::{Args, Subcommand, ValueEnum};
use pewter_engine::DType;
use pewter_engine::shaders::{self, Api, ExportOptions, Profile};

use super::failure::Result;
use super::options::{CacheOption, ModelOption};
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
    /// For weights that are quantised while loading: q8_0 or q4_0
    #[arg(long, value_name = "T", value_parser = quantized_type)]
    quantize: Option<DType>,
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

fn quantized_type(text: &str) -> std::result::Result<DType, &'static str> {
    let named = |dtype: &DType| dtype.to_string().eq_ignore_ascii_case(text);
    [DType::Q8_0, DType::Q4_0].into_iter().find(named).ok_or("use q8_0 or q4_0")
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
        let options =
            ExportOptions { api, gpu: device, profile: gpu_profile, quantize, kv_cache: cache.dtype() };
        let exported = shaders::export(&model.fetch()?, &output, &options)?;
        terminal::print_line(format_args!("Wrote {} kernels to {}", exported.kernels, output.display()))?;
        if let Some(script) = &exported.build_script {
            terminal::print_line(format_args!(
                "Build them on a Mac that has Xcode's Metal tools: sh {}",
                quoted(script)
            ))?;
        }
        terminal::print_line(format_args!("Use them with: --shader-library {}", quoted(&exported.library)))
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
