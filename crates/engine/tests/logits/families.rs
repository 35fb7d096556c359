//! The checkpoints in `fixtures/families`, beside other replies and with faults planted. `cases` has them alone.

use std::num::NonZeroUsize;

use pewter_engine::{Engine, LoadOptions, TextModel};
use pewter_runtime::Tier;
use pewter_testing::fixture;

use crate::Device;
use crate::cases::{DENSE, EXPERTS, ON_SOFTWARE};
use crate::draft::{Draft, Stored};
use crate::reference::{Errors, Reference};
use crate::slots::{prompt, request};

fn errors(model: &TextModel, family: &str) -> Errors {
    let (expected, engine) = (Reference::read(family), model.engine());
    expected.compare(&engine.logits(&expected.tokens, NonZeroUsize::new(9)).unwrap(), engine.vocabulary())
}

fn check_beside_others(device: &Device) {
    let runs =
        |family: &&str| device.runs_everything() || ON_SOFTWARE.contains(family) && device.runs(family);
    for family in EXPERTS.into_iter().chain(DENSE).filter(runs) {
        let model = device.load(&fixture("families").join(format!("{family}.gguf")));
        let _others = [7, 8, 9].map(|seed| model.generate(&request(&prompt(seed, 40))).unwrap());
        let errors = errors(&model, family);
        assert!(errors.are_within_limits(true), "{family}: {errors}");
    }
}

#[test]
fn beside_others_on_the_cpu() {
    check_beside_others(&Device::cpu());
}

#[test]
fn beside_others_on_a_gpu() {
    Tier::ALL.into_iter().filter_map(Device::gpu).for_each(|gpu| check_beside_others(&gpu));
}

/// Gives the matrix's row `r` what its row `source(r)` had.
fn reorder(matrix: &mut Stored, source: impl Fn(usize) -> usize) {
    let rows = Vec::from_iter(matrix.bytes.chunks(matrix.bytes.len() / matrix.shape[0]));
    matrix.bytes = (0..rows.len()).flat_map(|row| rows[source(row)]).copied().collect();
}

#[test]
fn a_wrong_router_or_a_wrong_order_of_rope_is_outside_the_limits() {
    const ROUTERS: [&str; 4] = [".gate.weight", "router.weight", "router.layer.weight", "router.proj.weight"];
    for family in EXPERTS.into_iter().chain(DENSE) {
        let fails = |plant: &dyn Fn(&str, &mut Stored)| {
            let mut draft = Draft::at(&fixture("families").join(family));
            draft.tensors.iter_mut().for_each(|(name, tensor)| plant(name, tensor));
            !errors(&Device::cpu().load(draft.write().path()), family).are_within_limits(false)
        };
        assert!(!fails(&|_, _| ()), "{family}");
        let names = Draft::at(&fixture("families").join(family)).tensors.into_keys();
        let is_router = |name: &String| ROUTERS.iter().any(|end| name.ends_with(end));
        let first_router = names.filter(is_router).min();
        let swap_two_experts = |name: &str, router: &mut Stored| {
            if first_router.as_deref() == Some(name) {
                reorder(router, |row| if row < 2 { 1 - row } else { row });
            }
        };
        assert_eq!(fails(&swap_two_experts), EXPERTS.contains(&family), "{family}");
        // Queries and keys change alike, so their products would stay the same but for RoPE.
        let pair_other_dimensions = |name: &str, tensor: &mut Stored| {
            let Some((_, part)) = name.split_once("self_attn.").or(name.split_once("mixer.")) else { return };
            let (is_latent, rows) =
                (family.starts_with("deepseek") || family.ends_with("lite"), tensor.shape[0]);
            let turns = |row: usize| match part.split('.').next().unwrap() {
                // Latent attention turns the second half of each query, and what follows the compressed row.
                "q_proj" | "q_b_proj" if is_latent => row % 64 >= 32,
                "kv_a_proj_with_mqa" => row >= 64,
                // Phi's values are the last fifth of the same matrix.
                "qkv_proj" => row < rows / 5 * 4,
                part => !is_latent && (part.starts_with("q_") || part.starts_with("k_")),
            };
            reorder(tensor, |row| if turns(row) { row / 16 * 16 + row % 16 / 2 + row % 2 * 8 } else { row });
        };
        let has_rope = !family.starts_with("granite4") && !family.starts_with("nemotron");
        assert_eq!(fails(&pair_other_dimensions), has_rope, "{family}");
    }
}

#[test]
fn longrope_takes_its_long_factors_only_for_a_context_past_the_original() {
    for file in ["phi3", "phi3.gguf"] {
        let matches = |context: usize, reference: &str| {
            let options = LoadOptions {
                runtime: Device::cpu().options,
                context: NonZeroUsize::new(context),
                ..Default::default()
            };
            let (engine, expected) = (
                Engine::load(&fixture("families").join(file), &options).unwrap(),
                Reference::read(reference),
            );
            expected
                .compare(&engine.logits(&expected.tokens, None).unwrap(), engine.vocabulary())
                .are_within_limits(file != "phi3")
        };
        let outcomes =
            [matches(0, "phi3"), matches(128, "phi3"), matches(129, "phi3"), matches(150, "phi3-long")];
        assert_eq!(outcomes, [true, true, false, true], "{file}");
    }
}
