//! Writes the kernels of a graph to a folder.

use std::collections::BTreeMap;
use std::fs;
use std::path::{Path, PathBuf};

use pewter_graph::{Error, Graph, Result};
use rayon::prelude::*;

use super::checksum;
use super::manifest::{self, Entry, METALLIB, Manifest};
use super::translate::Shader;
use crate::dispatch::Dispatch;
use crate::exec::fence::Fence;
use crate::lower::lower;
use crate::{Api, Caps, Target, Tier};

#[derive(Debug, Clone)]
pub struct Exported {
    pub kernels: usize,
    /// The shell script that makes `library`, if it has to be built.
    pub build_script: Option<PathBuf>,
    /// What to give as [`crate::Options::shader_library`].
    pub library: PathBuf,
}

/// Exports MSL for a Metal target and SPIR-V for a Vulkan one. The lower tiers are included, since the
/// self-check may step down to them.
pub fn export(graph: &Graph, target: &Target, folder: &Path) -> Result<Exported> {
    let mut dispatches = BTreeMap::from([(Fence::dispatch().kernel.key(), Fence::dispatch())]);
    for tier in Tier::ALL.into_iter().filter(|&tier| tier <= target.tier) {
        let lowered = lower(graph, &Target { tier, ..target.clone() })?;
        dispatches.extend(lowered.dispatches.into_iter().map(|dispatch| (dispatch.kernel.key(), dispatch)));
    }
    let translated = dispatches.par_iter().map(|(_, dispatch)| translate(dispatch, &target.caps));
    let mut kernels: Vec<(Entry, Vec<u8>)> = translated.collect::<Result<_>>()?;
    kernels.sort_by(|(a, _), (b, _)| a.name.cmp(&b.name));
    kernels.dedup_by(|(a, _), (b, _)| a.name == b.name);

    let unwritable = |error: std::io::Error| {
        Error::Io(format!(
            "cannot write to {}: {error}; name a folder that is writable and has room",
            folder.display()
        ))
    };
    let write = |name: &str, bytes: &[u8]| fs::write(folder.join(name), bytes).map_err(unwritable);
    fs::create_dir_all(folder).map_err(unwritable)?;
    kernels.iter().try_for_each(|(entry, bytes)| write(&entry.file, bytes))?;
    let entries: Vec<Entry> = kernels.into_iter().map(|(entry, _)| entry).collect();
    let mut exported = Exported { kernels: entries.len(), build_script: None, library: folder.into() };
    if target.caps.api == Api::Metal {
        write("build.sh", build_script(&entries).as_bytes())?;
        (exported.build_script, exported.library) = (Some(folder.join("build.sh")), folder.join(METALLIB));
    }
    let manifest = Manifest::render(target.caps.api, &target.caps.name, entries);
    write(manifest::FILE, &manifest.map_err(|error| unwritable(error.into()))?)?;
    Ok(exported)
}

fn translate(dispatch: &Dispatch, caps: &Caps) -> Result<(Entry, Vec<u8>)> {
    let shader = Shader::new(dispatch)?;
    let (extension, bytes): (_, Vec<u8>) = match caps.api {
        Api::Metal => ("metal", shader.msl()?.into()),
        Api::Vulkan => {
            ("spv", shader.spirv(caps.packed_dot)?.into_iter().flat_map(u32::to_le_bytes).collect())
        }
    };
    let entry = Entry {
        label: dispatch.label.clone(),
        workgroup_size: shader.workgroup_size(),
        file: format!("{}.{extension}", shader.name),
        sha256: checksum(&bytes),
        name: shader.name,
    };
    Ok((entry, bytes))
}

fn build_script(entries: &[Entry]) -> String {
    let files: String = entries.iter().map(|entry| format!(" \\\n  {}", entry.file)).collect();
    format!(
        "#!/bin/sh\n# Builds {METALLIB}. It needs Xcode's Metal tools.\nset -e\ncd \"$(dirname \"$0\")\"\n\
         xcrun -sdk macosx metal -std=macos-metal2.4 -mmacosx-version-min=12.0 -w -o {METALLIB}{files}\n"
    )
}
