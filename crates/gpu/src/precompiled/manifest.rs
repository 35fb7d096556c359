//! What an export says about its kernels.

use serde::{Deserialize, Serialize};

use super::checksum;
use crate::Api;

pub const FILE: &str = "manifest.json";
/// What an export's build script makes.
pub const METALLIB: &str = "kernels.metallib";
/// Goes up when the manifest changes, or the way that a translated kernel is called.
const FORMAT: u64 = 1;

#[derive(Serialize, Deserialize)]
pub struct Manifest {
    format: u64,
    pewter: String,
    pub target: String,
    device: String,
    /// The checksum of `kernels`, written as compact JSON.
    sha256: String,
    pub kernels: Vec<Entry>,
}

#[derive(Serialize, Deserialize)]
pub struct Entry {
    pub name: String,
    pub label: String,
    pub workgroup_size: [u32; 3],
    pub file: String,
    pub sha256: String,
}

/// A kernel's entry point. A library of other kernels simply lacks it.
pub fn entry_point(template: &str, wgsl: &str) -> String {
    // The hash is not last, since naga renames what ends in a digit.
    format!("pewter{FORMAT}_{}_{template}", &checksum(wgsl.as_bytes())[..24])
}

pub fn target_name(api: Api) -> &'static str {
    match api {
        Api::Metal => "msl",
        Api::Vulkan => "spirv",
    }
}

fn list_checksum(kernels: &[Entry]) -> serde_json::Result<String> {
    Ok(checksum(&serde_json::to_vec(kernels)?))
}

impl Manifest {
    pub fn render(api: Api, device: &str, kernels: Vec<Entry>) -> serde_json::Result<Vec<u8>> {
        let (pewter, target) = (env!("CARGO_PKG_VERSION").into(), target_name(api).into());
        let sha256 = list_checksum(&kernels)?;
        serde_json::to_vec_pretty(&Self {
            format: FORMAT,
            pewter,
            target,
            device: device.into(),
            sha256,
            kernels,
        })
    }

    pub fn parse(bytes: &[u8]) -> Result<Self, String> {
        let damaged = |_| format!("its {FILE} is damaged");
        let value: serde_json::Value = serde_json::from_slice(bytes).map_err(damaged)?;
        if let Some(format) = value["format"].as_u64().filter(|&format| format != FORMAT) {
            return Err(format!("it has format {format}, but this Pewter reads format {FORMAT}"));
        }
        let manifest: Self = serde_json::from_value(value).map_err(damaged)?;
        if list_checksum(&manifest.kernels).map_err(damaged)? != manifest.sha256 {
            return Err(format!("its {FILE} does not match its checksum"));
        }
        Ok(manifest)
    }
}
