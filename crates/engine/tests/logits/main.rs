//! Logits against those of transformers (see `tools/reference/oracle.py`), on each device, with the tokens fed
//! all at once and one by one. Run with `--nocapture` to see the measured errors.
//!
//! A real GPU runs every case in every tier. A software rasteriser takes seconds to compile the kernels of each
//! model. So it runs each case in one tier, unless `PEWTER_TEST_ALL_TIERS` is set.

mod attachments;
mod cases;
mod dispatches;
#[path = "../../../formats/tests/files/draft.rs"]
mod draft;
mod families;
mod images;
mod macs;
mod mixes;
mod ollama;
mod pictures;
mod reference;
mod slots;
mod sound;
mod spills;

use std::num::NonZeroUsize;
use std::sync::OnceLock;

use pewter_engine::{Engine, LoadOptions};
use pewter_runtime::{DeviceChoice, Network, Options, Tier};

use crate::cases::Case;

/// The tier in which a software rasteriser runs a case. It is the same in every test, so that the case's kernels are
/// compiled once.
fn software_tier(name: &str) -> Tier {
    match name {
        // The matrix tier rounds activations to f16, which large ones would overflow.
        name if name.ends_with("-large") || name.contains("gemma4") => Tier::Matrix,
        name if name.contains("qwen") => Tier::Subgroup,
        _ => Tier::Portable,
    }
}

struct Device {
    label: String,
    options: Options,
    is_software: bool,
}

impl Device {
    fn cpu() -> Self {
        let options = Options { device: DeviceChoice::Cpu, ..Options::default() };
        Self { label: "cpu".into(), options, is_software: false }
    }

    /// The best GPU, held to `tier`.
    fn gpu(tier: Tier) -> Option<Self> {
        let best = pewter_runtime::devices(&Options::default()).unwrap().swap_remove(0);
        if best.tier < Some(tier) {
            pewter_testing::skip(&format!("a GPU with the {tier} tier"));
            return None;
        }
        let options = Options {
            device: DeviceChoice::Gpu,
            max_tier: Some(tier),
            skip_self_check: true,
            ..Options::default()
        };
        // An open device keeps its compiled kernels, so each is compiled once for all tests that share it.
        static KEPT_OPEN: OnceLock<Network> = OnceLock::new();
        KEPT_OPEN.get_or_init(|| Network::open(&options).unwrap());
        Some(Self { label: tier.to_string(), options, is_software: best.kind == "software" })
    }

    fn runs_everything(&self) -> bool {
        !self.is_software || std::env::var_os("PEWTER_TEST_ALL_TIERS").is_some()
    }

    fn runs_in(&self, software_tier: Tier) -> bool {
        self.runs_everything() || self.options.max_tier == Some(software_tier)
    }

    fn runs(&self, name: &str) -> bool {
        self.runs_in(software_tier(name))
    }

    /// Runs every case before it fails, since the pattern of failures points to their cause.
    fn check(&self, cases: &[Case]) {
        let mut failures = Vec::new();
        for case in cases.iter().filter(|case| self.runs(&case.name)) {
            let options = LoadOptions {
                runtime: self.options.clone(),
                quantize: case.quantize,
                context: None,
                ..Default::default()
            };
            let engine =
                Engine::load(&case.path, &options).unwrap_or_else(|error| panic!("{}: {error}", case.name));
            let tokens = &case.reference.tokens;
            for (manner, step) in [("all at once", tokens.len()), ("token by token", 1)] {
                let logits = engine.logits(tokens, NonZeroUsize::new(step)).unwrap();
                let errors = case.reference.compare(&logits, engine.vocabulary());
                let line = format!("{:8} {:30} {manner:14} {errors}", self.label, case.name);
                println!("{line}");
                if !errors.are_within_limits(case.is_quantized) {
                    failures.push(line);
                }
            }
        }
        assert!(failures.is_empty(), "outside the limits:\n{}", failures.join("\n"));
    }

    fn check_all(&self) {
        // On a software rasteriser the profiles in `macs` run the real model, once in each tier.
        let smollm2 = if self.is_software { None } else { cases::smollm2() };
        let fixtures =
            [cases::safetensors(), cases::gguf(), cases::mlx(), cases::families(!self.runs_everything())];
        let scaled = self.runs_everything().then(cases::scaled);
        self.check(&Vec::from_iter(fixtures.into_iter().chain(scaled).flatten().chain(smollm2)));
    }
}

#[test]
fn cpu() {
    Device::cpu().check_all();
    // These differ from other GGUF files only in their names and keys.
    Device::cpu().check(&cases::ollama());
}

#[test]
fn gpu_portable() {
    Device::gpu(Tier::Portable).inspect(Device::check_all);
}

#[test]
fn gpu_subgroup() {
    Device::gpu(Tier::Subgroup).inspect(Device::check_all);
}

#[test]
fn gpu_matrix() {
    Device::gpu(Tier::Matrix).inspect(Device::check_all);
}
