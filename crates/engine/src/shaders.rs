//! Exports a model's kernels, for use as a shader library.

use std::path::Path;

pub use pewter_gpu::{Api, Exported, Profile};
use pewter_gpu::{Caps, Target};

use crate::{Error, LoadOptions, Result, engine};

/// Writes MSL for Metal or SPIR-V for Vulkan, for the GPU of this rank. MSL with a profile needs no GPU.
pub fn export(model: &Path, folder: &Path, api: Api, gpu: usize, options: &LoadOptions) -> Result<Exported> {
    let target = Target::new(&caps(api, gpu, options.runtime.profile)?, None);
    let model = engine::build(&engine::open(model, options)?, options)?;
    Ok(pewter_gpu::export(&model.graph, &target, folder)?)
}

fn caps(api: Api, gpu: usize, profile: Option<Profile>) -> Result<Caps> {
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
