use std::num::NonZeroUsize;
use std::path::PathBuf;
use std::time::Duration;

use pewter_gpu::{Adapter, Caps, Faults, Kind, Profile, Target, Tier};
use pewter_graph::{Bytes, Error, Result};

use crate::choice::Candidate;
use crate::device::{self, Account};
use crate::{DeviceChoice, Devices};

const TIER_VARIABLE: &str = "PEWTER_GPU_TIER";
const CACHE_VARIABLE: &str = "PEWTER_CACHE_DIR";
const TUNING_VARIABLE: &str = "PEWTER_TUNE_SECONDS";
const TUNING_TIME: Duration = Duration::from_secs(3);

#[derive(Debug, Clone, Default)]
pub struct Options {
    pub device: DeviceChoice,
    /// CPU threads; by default the CPU back end chooses.
    pub threads: Option<NonZeroUsize>,
    /// The highest tier of GPU kernels to use; by default `PEWTER_GPU_TIER`, or else the device's best.
    pub max_tier: Option<Tier>,
    /// Confines every GPU to what this one has.
    pub profile: Option<Profile>,
    /// The most memory to take on each GPU.
    pub gpu_memory: Option<Bytes>,
    /// The most host memory for weights, activations and caches, a GPU's unified memory included.
    pub memory: Option<Bytes>,
    /// Keeps a tensor device from rounding activations to 8 bits for a quantised weight.
    pub float_activations: bool,
    pub shader_library: Option<PathBuf>,
    /// Where verdicts and pipelines are kept; by default `PEWTER_CACHE_DIR`, or else the user's cache.
    pub cache_dir: Option<PathBuf>,
    /// How long a first load may time a GPU's kernels; by default `PEWTER_TUNE_SECONDS`, or else 3 s.
    pub tuning_time: Option<Duration>,
    /// For tests of the kernels themselves, whose faults the self-check would hide.
    pub skip_self_check: bool,
    /// Runs a model's self-check even if its verdict is known.
    pub repeat_self_check: bool,
    pub faults: Faults,
    pub devices: Devices,
}

impl Options {
    /// Every GPU as these options confine it, best first.
    pub fn adapters(&self) -> Vec<Adapter> {
        // Asking for the CPU is the way out when a driver is broken, so it must not load one.
        if self.device == DeviceChoice::Cpu {
            return Vec::new();
        }
        let adapters = pewter_gpu::adapters().into_iter();
        match self.profile {
            Some(profile) => adapters.map(|adapter| adapter.confined(profile)).collect(),
            None => adapters.collect(),
        }
    }

    /// The ranks of the GPUs that `device` names.
    pub fn chosen(&self, adapters: &[Adapter]) -> Result<Vec<usize>> {
        let caps = adapters.iter().map(Adapter::caps);
        self.device.pick(&Vec::from_iter(
            caps.map(|caps| Candidate { name: &caps.name, software: caps.kind == Kind::Software }),
        ))
    }

    /// What an adapter's kernels would be chosen for, without opening it.
    pub fn target(&self, adapter: &Adapter) -> Result<Target> {
        Ok(Target::new(adapter.caps(), self.tier_cap()?))
    }

    pub(crate) fn memory_limit(&self, adapter: &Adapter) -> u64 {
        device::ledger(Some(adapter), Account::Taken, self).limit()
    }

    pub fn host_limit(&self) -> u64 {
        self.memory.map_or_else(pewter_cpu::default_memory, |bytes| bytes.0)
    }

    pub(crate) fn for_gpu(&self) -> Result<pewter_gpu::Options> {
        Ok(pewter_gpu::Options {
            max_tier: self.tier_cap()?,
            memory_limit: self.gpu_memory.map(|bytes| bytes.0),
            cache_dir: self.cache_dir(),
            shader_library: self.shader_library.clone(),
            float_activations: self.float_activations,
            faults: self.faults.clone(),
            ..Default::default()
        })
    }

    /// `None` for a user without a home, who then repeats what would be kept there.
    pub fn cache_dir(&self) -> Option<PathBuf> {
        let users = || match () {
            () if cfg!(target_vendor = "apple") => Some(std::env::home_dir()?.join("Library/Caches")),
            () if cfg!(windows) => variable("LOCALAPPDATA"),
            () => variable("XDG_CACHE_HOME").or_else(|| Some(std::env::home_dir()?.join(".cache"))),
        };
        self.cache_dir.clone().or_else(|| variable(CACHE_VARIABLE)).or_else(|| Some(users()?.join("pewter")))
    }

    /// `None` if the rules of thumb are to stand. A software driver compiles too slowly to try much else.
    pub(crate) fn tuning_time(&self, caps: &Caps) -> Result<Option<Duration>> {
        let usual = (caps.kind != Kind::Software).then_some(TUNING_TIME);
        Ok(self.asked_tuning_time()?.or(usual).filter(|time| !time.is_zero()))
    }

    /// The time that the user has set, here or in the environment.
    pub fn asked_tuning_time(&self) -> Result<Option<Duration>> {
        let (None, Some(value)) = (self.tuning_time, variable(TUNING_VARIABLE)) else {
            return Ok(self.tuning_time);
        };
        let value = value.to_string_lossy();
        let time = value.parse().ok().and_then(|seconds| Duration::try_from_secs_f64(seconds).ok());
        time.map(Some).ok_or_else(|| {
            Error::Invalid(format!(
                "{TUNING_VARIABLE} is {value:?}; unset it or set it to a number of seconds, 0 for none"
            ))
        })
    }

    pub(crate) fn tier_cap(&self) -> Result<Option<Tier>> {
        let (None, Some(value)) = (self.max_tier, variable(TIER_VARIABLE)) else { return Ok(self.max_tier) };
        let value = value.to_string_lossy();
        value.parse().map(Some).map_err(|_| {
            let tiers = Tier::ALL.map(|tier| tier.to_string()).join(", ");
            Error::Invalid(format!("{TIER_VARIABLE} is {value:?}; unset it or set it to one of {tiers}"))
        })
    }
}

fn variable(name: &str) -> Option<PathBuf> {
    std::env::var_os(name).filter(|value| !value.is_empty()).map(PathBuf::from)
}
