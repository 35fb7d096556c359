//! The choices made for each kind of Mac, on whatever GPU is here, with the self-check on.

use std::num::NonZeroUsize;
use std::path::Path;
use std::sync::Arc;

use pewter_engine::bench::{Bench, Test, Work};
use pewter_engine::{Bytes, Engine, LoadOptions};
use pewter_runtime::{Event, Faults, Options, Tier};

use crate::cases::{self, Case};

fn confined(profile: &str) -> Option<Options> {
    let options = Options {
        device: "gpu".parse().unwrap(),
        profile: Some(profile.parse().unwrap()),
        cache_dir: Some(Path::new(env!("CARGO_TARGET_TMPDIR")).join("cache")),
        devices: pewter_runtime::Devices::private(),
        ..Options::default()
    };
    if options.adapters().is_empty() {
        pewter_testing::skip("a GPU adapter");
        return None;
    }
    Some(options)
}

fn load(path: &Path, runtime: Options) -> Engine {
    Engine::load(path, &LoadOptions { runtime, quantize: None, context: None, ..Default::default() }).unwrap()
}

fn fixture(name: &str) -> Case {
    cases::safetensors().into_iter().chain(cases::gguf()).find(|case| case.name == name).unwrap()
}

/// Feeds all but the last token at once, and then that one.
#[track_caller]
fn assert_matches(engine: &Engine, case: &Case) {
    let tokens = &case.reference.tokens;
    let logits = engine.logits(tokens, NonZeroUsize::new(tokens.len() - 1)).unwrap();
    let errors = case.reference.compare(&logits, engine.vocabulary());
    println!("{} on {}: {errors}", case.name, engine.device());
    assert!(errors.are_within_limits(case.is_quantized), "{}: {errors}", case.name);
}

/// The share of the loaded weights that are used in place. It needs an engine that skipped its self-check.
fn wrapped_share(engine: &Engine) -> f64 {
    let counters = engine.gpus()[0].counters();
    counters.wrapped_bytes as f64 / (counters.wrapped_bytes + counters.uploaded_bytes) as f64
}

/// Lavapipe wraps a read-only mapping; a real Vulkan driver need not.
fn unchecked_where_files_wrap() -> Option<Options> {
    let options = Options { skip_self_check: true, ..confined("apple-m1")? };
    let caps = options.adapters()[0].caps().clone();
    (caps.name.contains("llvmpipe") || cfg!(all(target_vendor = "apple", target_arch = "aarch64")))
        .then_some(options)
}

fn check_profile(profile: &str, tier: Tier, in_place: bool) {
    let (Some(options), Some(mut case)) = (confined(profile), cases::smollm2()) else { return };
    case.reference.truncate(8);
    let engine = load(&case.path, options);
    let target = engine.gpus()[0].target();
    let has_apples_tile = target.caps.matrix_sides.contains(&8);
    let tier = if has_apples_tile { tier } else { tier.min(Tier::Subgroup) };
    assert_eq!((target.tier, target.demotions.len(), engine.device()), (tier, 0, &*target.caps.name));
    let in_place = in_place && target.caps.wrap_alignment.is_some();
    assert_eq!(target.tuning.repack, !in_place);
    assert!(target.caps.subgroup_widths.is_some(), "every profile advertises subgroups");
    if !in_place || target.caps.name.contains("llvmpipe") {
        assert_eq!(engine.gpus()[0].counters().wrapped_bytes > 0, in_place);
    }
    assert_matches(&engine, &case);
}

#[test]
fn firepro_d500() {
    check_profile("firepro-d500", Tier::Portable, false);
}

#[test]
fn intel_uhd630() {
    check_profile("intel-uhd630", Tier::Portable, true);
}

#[test]
fn radeon_5500m() {
    check_profile("radeon-5500m", Tier::Subgroup, false);
}

#[test]
fn apple_m1() {
    check_profile("apple-m1", Tier::Matrix, true);
}

#[test]
fn unified_memory_uses_the_files_in_place() {
    let (Some(options), Some(q4_k_m)) =
        (unchecked_where_files_wrap(), pewter_testing::data("gguf/smollm2-q4_k_m.gguf"))
    else {
        return;
    };
    assert!(wrapped_share(&load(&q4_k_m, options.clone())) >= 0.95);
    for case in [cases::unaligned_shards(), fixture("llama-mixed.gguf")] {
        let engine = load(&case.path, options.clone());
        assert!(wrapped_share(&engine) >= 0.95, "{}: {}", case.name, wrapped_share(&engine));
        assert_matches(&engine, &case);
    }
}

#[test]
fn weights_are_copied_when_the_driver_refuses_to_wrap_them() {
    let Some(options) = unchecked_where_files_wrap() else { return };
    let faults = Faults { strikes: Some(Arc::new(|event| event == Event::Wrap)), ..Faults::default() };
    let case = cases::unaligned_shards();
    let engine = load(&case.path, Options { faults, ..options });
    assert_eq!(wrapped_share(&engine), 0.0);
    assert_matches(&engine, &case);
}

#[test]
fn a_model_split_over_two_gpus_and_the_cpu_matches() {
    let Some(options) = confined("firepro-d500") else { return };
    // Of its four layers, some are left for the CPU.
    let case = fixture("smollm3-narrow.gguf");
    let load_with = |device: &str, gpu_memory| {
        let runtime =
            Options { device: device.parse().unwrap(), gpu_memory, skip_self_check: true, ..options.clone() };
        Engine::load(
            &case.path,
            &LoadOptions {
                runtime,
                quantize: None,
                context: NonZeroUsize::new(case.reference.tokens.len()),
                ..Default::default()
            },
        )
    };
    let whole = load_with("gpu", None).unwrap();
    let needed = whole.gpus()[0].counters().memory_bytes;
    // The least limit that leaves a layer to both GPUs.
    let mut splits =
        (20..100).map(|percent| load_with("gpu:0,gpu:0,cpu", Some(Bytes(needed * percent / 100))).unwrap());
    let split = splits.find(|engine| engine.gpus().len() == 2).unwrap();
    assert!(split.device().contains(" + cpu"), "{}", split.device());
    let (tokens, step) = (&case.reference.tokens, NonZeroUsize::new(1));
    let [split, whole] = [&split, &whole].map(|engine| engine.logits(tokens, step).unwrap());
    assert!(split.iter().zip(&whole).all(|(a, b)| (a - b).abs() < 1e-2));
    let refusal = load_with("gpu", Some(Bytes(needed / 2))).err().unwrap().to_string();
    assert!(refusal.contains("the model needs") && refusal.contains("--device gpu,cpu"), "{refusal}");
}

#[test]
fn models_with_slots_pass_the_self_check_and_split_where_no_cache_is_parted() {
    let Some(options) = confined("firepro-d500") else { return };
    for case in ["qwen3_5/qwen3_5-q8_0.gguf", "gemma4/gemma4-q8_0.gguf"].map(fixture) {
        let load_with = |runtime| {
            let context = NonZeroUsize::new(case.reference.tokens.len());
            Engine::load(&case.path, &LoadOptions { runtime, context, ..Default::default() }).unwrap()
        };
        let whole = load_with(options.clone());
        let target = whole.gpus()[0].target();
        assert_eq!((target.demotions.len(), whole.device()), (0, &*target.caps.name));
        assert_matches(&whole, &case);

        let gpu_memory = Some(Bytes(whole.gpus()[0].counters().memory_bytes * 3 / 4));
        let device = "gpu,cpu".parse().unwrap();
        let split = load_with(Options { device, gpu_memory, skip_self_check: true, ..options.clone() });
        // Gemma's last layer reads the third's cache, and its fourth the second's.
        assert!(split.device().contains(" + cpu"), "{}", split.device());
        assert_matches(&split, &case);
    }
}

#[test]
fn a_decode_step_moves_a_few_bytes_and_creates_no_buffer() {
    let Some(options) = confined("firepro-d500") else { return };
    let engine = load(&fixture("qwen2").path, Options { skip_self_check: true, ..options });
    let (steps, once) = (NonZeroUsize::new(20).unwrap(), NonZeroUsize::MIN);
    let bench =
        Bench::warm_up(&engine, Test { work: Work::Generation, tokens: steps, depth: 0, parallel: once })
            .unwrap();
    let before = engine.gpus()[0].counters();
    bench.measure(once).unwrap();
    let after = engine.gpus()[0].counters();
    assert_eq!(after.buffers, before.buffers);
    for moved in
        [after.uploaded_bytes - before.uploaded_bytes, after.downloaded_bytes - before.downloaded_bytes]
    {
        // Far below 4 KB, and below even this small model's logits.
        assert!((1..256).contains(&(moved / 20)), "{moved} bytes in 20 steps");
    }
}
