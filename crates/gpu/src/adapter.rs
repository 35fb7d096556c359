//! Finds GPUs and opens them.

use std::path::PathBuf;
use std::sync::{Arc, LazyLock};

use pewter_graph::{Error, Ledger, Result};
use wgpu::{CooperativeScalarType, Features};

use crate::device::{Device, driver_turn};
use crate::{Caps, Faults, Gpu, Kind, Profile, Target, Tier, Tuning, native};

/// What every kernel may assume. All Macs and all desktop Vulkan drivers have more.
pub(crate) const MIN_WORKGROUP_MEMORY: usize = 32 << 10;
const MIN_BINDINGS: usize = 16;
const MIN_THREADS: u32 = 256;
const SHORT_TYPES: Features = Features::SHADER_F16.union(Features::SHADER_I16);

/// A GPU that has not been opened.
#[derive(Debug, Clone)]
pub struct Adapter {
    raw: wgpu::Adapter,
    caps: Caps,
}

#[derive(Debug, Clone)]
pub struct Options {
    /// Uses no kernel of a higher tier.
    pub max_tier: Option<Tier>,
    /// Checks bounds in kernels. Shapes and steps are validated anyway, so this is for tests.
    pub checked: bool,
    /// Replaces [`Tuning::for_device`].
    pub tuning: Option<Tuning>,
    /// Never rounds activations to 8 bits, nor sums their products in f16.
    pub float_activations: bool,
    /// The most memory to take, in place of [`Caps::memory_limit`]'s default.
    pub memory_limit: Option<u64>,
    /// Where compiled pipelines are kept between runs.
    pub cache_dir: Option<PathBuf>,
    /// Precompiled kernels to try before their source.
    pub shader_library: Option<PathBuf>,
    pub faults: Faults,
}

impl Default for Options {
    fn default() -> Self {
        Self {
            max_tier: None,
            checked: cfg!(debug_assertions),
            tuning: None,
            float_activations: false,
            memory_limit: None,
            cache_dir: None,
            shader_library: None,
            faults: Faults::default(),
        }
    }
}

/// Every GPU, the best first. It is empty on a machine without a driver.
pub fn adapters() -> Vec<Adapter> {
    // Found once and kept. NVIDIA's driver stops loading after it has been unloaded a few dozen times,
    // and listing devices again while another thread opens one can crash.
    static FOUND: LazyLock<Vec<wgpu::Adapter>> = LazyLock::new(|| {
        let instance = wgpu::Instance::new(wgpu::InstanceDescriptor {
            backends: native::BACKEND,
            flags: wgpu::InstanceFlags::empty(),
            ..wgpu::InstanceDescriptor::new_without_display_handle()
        });
        pollster::block_on(instance.enumerate_adapters(native::BACKEND))
    });
    let _turn = driver_turn();
    let mut adapters: Vec<Adapter> = FOUND.iter().cloned().filter_map(Adapter::describe).collect();
    adapters.sort_by_key(|adapter| rank(&adapter.caps));
    adapters
}

/// The best is the least.
fn rank(caps: &Caps) -> impl Ord + use<> {
    (caps.kind, caps.low_power, std::cmp::Reverse((caps.tier(), caps.memory_bytes >> 30)))
}

impl Adapter {
    fn describe(raw: wgpu::Adapter) -> Option<Self> {
        let facts = native::facts(&raw)?;
        let (info, limits, features) = (raw.get_info(), raw.limits(), raw.features());
        let matrix_sides = (raw.cooperative_matrix_properties().iter())
            .filter(|_| features.contains(Features::SHADER_F16 | Features::EXPERIMENTAL_COOPERATIVE_MATRIX))
            .filter(|shape| {
                shape.ab_type == CooperativeScalarType::F16 && shape.cr_type == CooperativeScalarType::F32
            })
            .filter(|shape| shape.m_size == shape.n_size && shape.n_size == shape.k_size)
            .map(|shape| shape.m_size as usize)
            .collect();
        let caps = Caps {
            driver: facts
                .driver
                .unwrap_or_else(|| format!("{} {}", info.driver, info.driver_info).trim().to_owned()),
            api: facts.api,
            kind: match info.device_type {
                wgpu::DeviceType::DiscreteGpu => Kind::Discrete,
                wgpu::DeviceType::IntegratedGpu => Kind::Integrated,
                wgpu::DeviceType::VirtualGpu | wgpu::DeviceType::Other => Kind::Virtual,
                wgpu::DeviceType::Cpu => Kind::Software,
            },
            unified_memory: facts.unified_memory,
            family: facts.family,
            amd: facts.amd,
            removable: facts.removable,
            low_power: facts.low_power,
            memory_bytes: facts.memory_bytes,
            wrap_alignment: facts.wrap_alignment,
            // Kernels address bytes with 32 bits.
            max_binding_bytes: limits
                .max_storage_buffer_binding_size
                .min(limits.max_buffer_size)
                .min(u32::MAX.into()),
            max_bindings: limits.max_storage_buffers_per_shader_stage as usize,
            workgroup_memory_bytes: limits.max_compute_workgroup_storage_size as usize,
            subgroup_widths: (features.contains(Features::SUBGROUP))
                .then_some((info.subgroup_min_size as usize, info.subgroup_max_size as usize)),
            matrix_sides,
            packed_dot: facts.packed_dot,
            short_types: features.contains(SHORT_TYPES),
            name: info.name,
        };
        Some(Self { raw, caps })
    }

    pub fn caps(&self) -> &Caps {
        &self.caps
    }

    /// Tells it from other GPUs, also of the same name.
    pub fn raw(&self) -> &wgpu::Adapter {
        &self.raw
    }

    pub fn confined(self, profile: Profile) -> Self {
        Self { caps: profile.confine(&self.caps), raw: self.raw }
    }

    /// A device of the caller's own, with a ledger of its own.
    pub fn open(&self, options: &Options) -> Result<Gpu> {
        let ledger = Ledger::of_gpu(&self.caps.name, self.caps.memory_limit(options.memory_limit), None);
        Ok(Gpu::new(self.open_device(options, ledger)?, options))
    }

    pub fn open_device(&self, options: &Options, ledger: Arc<Ledger>) -> Result<Arc<Device>> {
        let (caps, limits) = (&self.caps, self.raw.limits());
        let threads = limits.max_compute_invocations_per_workgroup.min(limits.max_compute_workgroup_size_x);
        if caps.workgroup_memory_bytes < MIN_WORKGROUP_MEMORY
            || caps.max_bindings < MIN_BINDINGS
            || threads < MIN_THREADS
        {
            return Err(Error::Unsupported(format!(
                "{} offers {} bytes of workgroup memory, {} buffer bindings and {threads} threads in a workgroup, but \
                 Pewter needs {MIN_WORKGROUP_MEMORY}, {MIN_BINDINGS} and {MIN_THREADS}; use --device cpu",
                caps.name, caps.workgroup_memory_bytes, caps.max_bindings
            )));
        }
        let tier = Target::new(caps, options.max_tier).tier;
        let mut features =
            self.raw.features() & (Features::TIMESTAMP_QUERY | Features::TIMESTAMP_QUERY_INSIDE_PASSES);
        features.insert(Features::IMMEDIATES);
        features.set(Features::SUBGROUP, tier >= Tier::Subgroup);
        features.set(Features::SHADER_F16 | Features::EXPERIMENTAL_COOPERATIVE_MATRIX, tier >= Tier::Matrix);
        features |= self.raw.features() & (SHORT_TYPES | Features::SUBGROUP_BARRIER);
        features |= self.raw.features() & (Features::PIPELINE_CACHE | Features::PASSTHROUGH_SHADERS);
        // Half of each of the allocator's blocks can lie unused, and a larger buffer gets memory of its own. So blocks
        // are as small as a driver's limit of 4,096 allocations allows.
        let block = (ledger.limit() / 1024).next_power_of_two().clamp(4 << 20, 64 << 20);
        let descriptor = wgpu::DeviceDescriptor {
            required_features: features,
            required_limits: limits,
            // SAFETY: the one experimental feature is cooperative matrices, used by tested kernels.
            experimental_features: unsafe { wgpu::ExperimentalFeatures::enabled() },
            memory_hints: wgpu::MemoryHints::Manual {
                suballocated_device_memory_block_size: block.min(8 << 20)..block,
            },
            ..Default::default()
        };
        let _turn = driver_turn();
        let (device, queue) =
            native::open(&self.raw, &descriptor, caps.wraps().is_some()).map_err(|error| {
                Error::Device(format!(
                    "cannot open {}: {error}; update its driver or use --device cpu",
                    caps.name
                ))
            })?;
        Ok(Arc::new(Device::new(device, queue, caps.clone(), ledger, options)))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_weak_gpu_is_not_chosen_for_being_listed_first() {
        let [firepro, intel, radeon, _] = Profile::ALL.map(Profile::caps);
        let best_first = [
            Caps { memory_bytes: 8 << 30, ..radeon.clone() },
            radeon.clone(),
            Caps { memory_bytes: 16 << 30, ..firepro },
            Caps { low_power: true, ..radeon.clone() },
            intel,
            Caps { kind: Kind::Software, ..radeon },
        ];
        assert!(best_first.is_sorted_by(|better, worse| rank(better) < rank(worse)));
    }
}
