//! Translates WGSL as wgpu does for an unchecked kernel, into forms that need no help from it to run.

use naga::back::{msl, pipeline_constants, spv};
use naga::proc::{BoundsCheckPolicies, BoundsCheckPolicy};
use naga::valid::{Capabilities, ModuleInfo, ValidationFlags, Validator};
use naga::{AddressSpace, Module, ResourceBinding, ShaderStage};
use pewter_graph::{Error, Result};

use super::manifest;
use crate::dispatch::Dispatch;

const UNCHECKED: BoundsCheckPolicies = BoundsCheckPolicies {
    index: BoundsCheckPolicy::Unchecked,
    buffer: BoundsCheckPolicy::Unchecked,
    image_load: BoundsCheckPolicy::Unchecked,
    binding_array: BoundsCheckPolicy::Unchecked,
};

/// A parsed and validated kernel.
pub struct Shader {
    /// The name of its entry point.
    pub name: String,
    pub module: Module,
    pub info: ModuleInfo,
    /// For each binding, whether the kernel writes it.
    written: Vec<bool>,
    has_params: bool,
}

fn untranslatable(name: &str, cause: impl std::fmt::Debug) -> Error {
    Error::Unsupported(format!("the kernel {name} cannot be translated, which is a bug in Pewter: {cause:?}"))
}

impl Shader {
    pub fn new(dispatch: &Dispatch) -> Result<Self> {
        Self::from_source(dispatch, &dispatch.kernel.source()?)
    }

    /// With `wgsl` in the place of the dispatch's own.
    pub fn from_source(dispatch: &Dispatch, wgsl: &str) -> Result<Self> {
        let name = manifest::entry_point(dispatch.kernel.template, wgsl);
        let mut module =
            naga::front::wgsl::parse_str(wgsl).map_err(|error| untranslatable(&name, error.message()))?;
        module.entry_points.iter_mut().for_each(|entry| entry.name = name.clone());
        let mut validator = Validator::new(ValidationFlags::all(), Capabilities::all());
        let info = validator.validate(&module).map_err(|error| untranslatable(&name, error))?;
        let entry = Some((ShaderStage::Compute, name.as_str()));
        let (module, info) =
            pipeline_constants::process_overrides(&module, &info, entry, &Default::default())
                .map_err(|error| untranslatable(&name, error))?;
        let written = dispatch.bindings.iter().map(|binding| binding.written).collect();
        Ok(Self {
            module: module.into_owned(),
            info: info.into_owned(),
            written,
            has_params: !dispatch.params.is_empty(),
            name,
        })
    }

    pub fn workgroup_size(&self) -> [u32; 3] {
        self.module.entry_points[0].workgroup_size
    }

    /// The bytes of each workgroup variable that it uses, in the order of the MSL's arguments.
    pub fn workgroup_bytes(&self) -> Vec<usize> {
        let used = self.module.global_variables.iter().filter(|(handle, variable)| {
            variable.space == AddressSpace::WorkGroup && !self.info.get_entry_point(0)[*handle].is_empty()
        });
        used.map(|(_, variable)| self.module.types[variable.ty].inner.size(self.module.to_ctx()) as usize)
            .collect()
    }

    /// SPIR-V 1.3, which every Vulkan 1.1 driver takes.
    pub fn spirv(&self, packed_dot: bool) -> Result<Vec<u32>> {
        use spv::Capability::*;
        // What the WGSL asks for by name, and so only on a device that has it.
        let mut capabilities = vec![
            Shader,
            Matrix,
            GroupNonUniform,
            GroupNonUniformVote,
            GroupNonUniformArithmetic,
            GroupNonUniformBallot,
            GroupNonUniformShuffle,
            GroupNonUniformShuffleRelative,
            Float16,
            Int16,
            StorageBuffer16BitAccess,
            CooperativeMatrixKHR,
            VulkanMemoryModel,
        ];
        if packed_dot {
            capabilities.extend([DotProduct, DotProductInput4x8BitPacked]);
        }
        let binding = |slot| spv::BindingInfo {
            descriptor_set: 0,
            binding: slot,
            binding_array_size: None,
            external_texture: false,
        };
        let slots = 0..self.written.len() as u32;
        let options = spv::Options {
            lang_version: (1, 3),
            flags: spv::WriterFlags::empty(),
            fake_missing_bindings: false,
            binding_map: slots
                .map(|slot| (ResourceBinding { group: 0, binding: slot }, binding(slot)))
                .collect(),
            capabilities: Some(capabilities.into_iter().collect()),
            bounds_check_policies: UNCHECKED,
            zero_initialize_workgroup_memory: spv::ZeroInitializeWorkgroupMemoryMode::None,
            force_loop_bounding: false,
            use_storage_input_output_16: false,
            emit_int_div_checks: false,
            ..Default::default()
        };
        let pipeline =
            spv::PipelineOptions { shader_stage: ShaderStage::Compute, entry_point: self.name.clone() };
        spv::write_vec(&self.module, &self.info, &options, Some(&pipeline))
            .map_err(|error| untranslatable(&self.name, error))
    }

    /// For a library, in MSL 2.4, which macOS 12 has.
    pub fn msl(&self) -> Result<String> {
        self_contained(&self.run_time_msl((2, 4), false)?, &self.name)
            .ok_or_else(|| untranslatable(&self.name, "naga's MSL has an unexpected form"))
    }

    /// What wgpu hands to Metal, but for the entry point's name. It takes the newest `version` that the system
    /// has, and gives slots to any parameters first, then to the bindings, and last to the buffers' sizes.
    pub fn run_time_msl(&self, version: (u8, u8), bounds_checks: bool) -> Result<String> {
        let policy = if bounds_checks { BoundsCheckPolicy::Restrict } else { BoundsCheckPolicy::Unchecked };
        let first = u8::from(self.has_params);
        let target = |(&mutable, slot): (&bool, u8)| {
            let target = msl::BindTarget { buffer: Some(first + slot), mutable, ..Default::default() };
            (ResourceBinding { group: 0, binding: slot.into() }, target)
        };
        let resources = msl::EntryPointResources {
            resources: self.written.iter().zip(0..).map(target).collect(),
            immediates_buffer: self.has_params.then_some(0),
            sizes_buffer: Some(first + self.written.len() as u8),
        };
        let options = msl::Options {
            lang_version: version,
            per_entry_point_map: [(self.name.clone(), resources)].into(),
            fake_missing_bindings: false,
            bounds_check_policies: BoundsCheckPolicies { index: policy, buffer: policy, ..UNCHECKED },
            zero_initialize_workgroup_memory: false,
            force_loop_bounding: false,
            emit_int_div_checks: false,
            ..Default::default()
        };
        let (source, info) = msl::write_string(&self.module, &self.info, &options, &Default::default())
            .map_err(|error| untranslatable(&self.name, error))?;
        if !matches!(&info.entry_point_names[..], [Ok(name)] if *name == self.name) {
            return Err(untranslatable(&self.name, info.entry_point_names));
        }
        Ok(source)
    }
}

/// Rewrites naga's MSL for a library. wgpu gives a function from one neither the buffers' sizes nor
/// room for threadgroup arguments, and the helpers of all kernels must be linked without a clash.
fn self_contained(source: &str, name: &str) -> Option<String> {
    const SIZES: &str = "constant _mslBufferSizes& _buffer_sizes";
    let source = source.replace(&format!(",\n    {SIZES}\n"), "\n").replace(", _buffer_sizes)", ")");
    let (includes, rest) = source.split_once("struct _mslBufferSizes {")?;
    let (_, rest) = rest.split_once("};\n")?;
    let (before, kernel) = rest.split_once(&format!("kernel void {name}(\n"))?;
    let (helpers, attributes) = before.rsplit_once('\n')?;
    let (arguments, body) = kernel.split_once(") {\n")?;

    let arguments = arguments
        .lines()
        .map(|line| line.trim_start_matches([',', ' ']))
        .filter(|line| !line.starts_with(SIZES));
    let (shared, arguments): (Vec<_>, Vec<_>) = arguments.partition(|line| line.starts_with("threadgroup "));
    let declare =
        |argument: &&str| argument.split_once('&').map(|(kind, name)| format!("    {kind}{name};\n"));
    let declarations: String = shared.iter().map(declare).collect::<Option<_>>()?;
    let source = format!(
        "{includes}namespace {name}_parts {{{helpers}\n}}\nusing namespace {name}_parts;\n\n\
         {attributes}kernel void {name}(\n    {}\n) {{\n{declarations}{body}",
        arguments.join(",\n    ")
    );
    (!source.contains("_buffer_sizes")).then_some(source)
}
