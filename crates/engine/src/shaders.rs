//! Exports a model's kernels, for use as a shader library.

use std::path::Path;

pub use pewter_gpu::{Api, Exported, Profile};
use pewter_gpu::{Caps, Target};
use pewter_graph::DType;

use crate::{Error, LoadOptions, Result, engine};

#[derive(Debug, Clone)]
pub struct ExportOptions {
    /// MSL for Metal, SPIR-V for Vulkan.
    pub api: Api,
    /// The rank of the GPU. None is needed for MSL with a profile.
    pub gpu: usize,
    pub profile: Option<Profile>,
    pub quantize: Option<DType>,
    pub kv_cache: Option<DType>,
}

pub fn export(model: &Path, folder: &Path, options: &ExportOptions) -> Result<Exported> {
    let target = Target::new(&caps(options)?, None);
    let checkpoint =
        engine::open(model, &LoadOptions { quantize: options.quantize, ..LoadOptions::default() })?;
    Ok(pewter_gpu::export(&engine::build(&checkpoint, options.kv_cache)?.graph, &target, folder)?)
}

fn caps(&ExportOptions { api, gpu, profile, .. }: &ExportOptions) -> Result<Caps> {
    if let (Api::Metal, Some(profile)) = (api, profile) {
        return Ok(profile.caps());
    }
    let remedy = "to export for a Mac without its GPU, use --target msl with --gpu-profile";
    let missing = || Error::Invalid(format!("there is no gpu:{gpu} among `pewter devices`; {remedy}"));
    let adapter = pewter_gpu::adapters().into_iter().nth(gpu).ok_or_else(missing)?;
    let caps = adapter.caps();
    match (api, caps.api) {
        (Api::Metal, Api::Vulkan) => Err(Error::Invalid(format!("{} does not run MSL; {remedy}", caps.name))),
        (Api::Vulkan, Api::Metal) => {
            Err(Error::Invalid(format!("{} does not run SPIR-V; use --target msl", caps.name)))
        }
        _ => Ok(profile.map_or_else(|| caps.clone(), |profile| profile.confine(caps))),
    }
}
