//! Lowers graphs for each Mac, and has clang check the MSL of every kernel that comes of it.

use std::collections::{BTreeMap, BTreeSet};

use pewter_gpu::internals::{Dispatch, Fence, KERNELS, Shader, lower};
use pewter_gpu::{Profile, Target, Tier, Tuning};
use pewter_graph::{DType, Graph};
use pewter_msl::{Clang, Source};
use rayon::prelude::*;

use crate::graphs;

/// Of macOS 12, and of macOS 26.
const VERSIONS: [(u8, u8); 2] = [(2, 4), (4, 0)];
/// The bytes of a file at which a weight is aligned for each width of load below 16.
const MISALIGNED: [usize; 4] = [1, 2, 4, 8];
const BATCH: usize = 64;

/// A kernel, and the least that any Mac which gets it has.
struct Variant {
    dispatch: Dispatch,
    tier: Tier,
    /// A library holds only the rules of thumb.
    is_exported: bool,
}

/// By their keys.
#[derive(Default)]
struct Variants(BTreeMap<String, Variant>);

/// Each Mac in each tier that the self-check may leave it in.
fn macs() -> Vec<Target> {
    let tiers = |profile: Profile| {
        let caps = profile.caps();
        let usable = Tier::ALL.into_iter().filter(|&tier| tier <= caps.tier());
        Vec::from_iter(usable.map(|tier| Target::new(&caps, Some(tier))))
    };
    Profile::ALL.into_iter().flat_map(tiers).collect()
}

fn with_tunings(targets: &[Target], tunings: impl Fn(&Tuning) -> Vec<Tuning>) -> Vec<Target> {
    let each = |target: &Target| {
        Vec::from_iter(tunings(&target.tuning).into_iter().map(|tuning| Target { tuning, ..target.clone() }))
    };
    targets.iter().flat_map(each).collect()
}

/// Even with unified memory, weights that are quantised at load are repacked.
fn with_each_layout(targets: &[Target]) -> Vec<Target> {
    with_tunings(targets, |own| vec![own.clone(), Tuning { repack: true, ..own.clone() }])
}

fn with_each_option(targets: &[Target]) -> Vec<Target> {
    let options = |own: &Tuning| {
        Vec::from_iter((0..Tuning::MAX_OPTIONS).map(|unmeasured| Tuning { unmeasured, ..own.clone() }))
    };
    with_tunings(targets, options)
}

impl Variants {
    fn add(&mut self, graphs: &[Graph], targets: &[Target]) {
        let pairs =
            Vec::from_iter(targets.iter().flat_map(|target| graphs.iter().map(move |graph| (graph, target))));
        for pairs in pairs.chunks(64) {
            let lowered = pairs.par_iter().flat_map_iter(|&(graph, target)| {
                let (tier, is_exported) = (target.tier, target.tuning.unmeasured == 0);
                let dispatches =
                    lower(graph, target).unwrap().dispatches.into_iter().chain([Fence::dispatch()]);
                dispatches
                    .map(move |dispatch| (dispatch.kernel.key(), Variant { dispatch, tier, is_exported }))
            });
            for (key, new) in lowered.collect::<Vec<_>>() {
                let (tier, is_exported) = (new.tier, new.is_exported);
                let known = self.0.entry(key).or_insert(new);
                (known.tier, known.is_exported) = (known.tier.min(tier), known.is_exported || is_exported);
            }
        }
    }

    /// Adds what is left when the self-check holds each kernel by itself to the lowest tier.
    fn add_demoted(&mut self, graphs: &[Graph], targets: &[Target]) {
        for (graph, target) in
            graphs.iter().flat_map(|graph| targets.iter().map(move |target| (graph, target)))
        {
            let dispatches = lower(graph, target).unwrap().dispatches;
            let demotions = dispatches.into_iter().map(|dispatch| (dispatch.name, Tier::Portable)).collect();
            self.add(std::slice::from_ref(graph), &[Target { demotions, ..target.clone() }]);
        }
    }

    /// Checks the `forms` of each.
    fn check_forms(self, forms: impl Fn(&Variant, &Shader) -> Vec<String> + Sync) {
        let Some(clang) = Clang::find() else { return };
        let variants = Vec::from_iter(self.0.into_values());
        let check = |batch: &[Variant]| {
            let mut sources = Vec::new();
            for variant in batch {
                let shader = Shader::new(&variant.dispatch).unwrap();
                let label = format!("{} for the {} tier", variant.dispatch.label, variant.tier);
                for msl in forms(variant, &shader) {
                    assert_within_limits(&label, variant, &shader, &msl);
                    sources.push(Source::new(&label, &msl).unwrap());
                }
            }
            clang.type_check(&sources).map(|()| sources.len())
        };
        let checked: Result<usize, String> = variants.par_chunks(BATCH).map(check).sum();
        let sources = checked.unwrap_or_else(|errors| panic!("{errors}"));
        println!("{} kernels passed, as {sources} sources", variants.len());
        assert!(sources >= variants.len() && !variants.is_empty());
    }

    fn check(self) {
        self.check_forms(|variant, shader| {
            let exported = variant.is_exported.then(|| exported(&variant.dispatch, shader));
            [shader.run_time_msl(VERSIONS[0], false).unwrap()].into_iter().chain(exported).collect()
        });
    }
}

/// What a compiler would take, but some Mac would refuse or get wrong.
fn assert_within_limits(label: &str, Variant { dispatch, tier, .. }: &Variant, shader: &Shader, msl: &str) {
    let (shared, has_matrices) = (
        shader.workgroup_bytes(),
        msl.contains("metal::simdgroup_half") || msl.contains("metal::simdgroup_float"),
    );
    // NVIDIA's driver packs these, and a matrix load from one that is then off 16 bytes gives garbage.
    assert!(!has_matrices || shared.iter().all(|bytes| bytes % 16 == 0), "{label} has {shared:?} bytes");
    let total: usize = shared.iter().map(|bytes| bytes.next_multiple_of(16)).sum();
    assert!(total <= 32 << 10, "{label} takes {shared:?} bytes of threadgroup memory");
    assert!(shader.workgroup_size().iter().product::<u32>() <= 256, "{label}");
    assert!(!msl.contains("bfloat"), "{label}");
    assert_eq!(has_matrices, dispatch.kernel.template.ends_with("_matrix"), "{label}");
    assert!(!has_matrices || *tier == Tier::Matrix, "{label}");
    let has_simdgroups = ["simd_", "simdgroup", "quad_shuffle"].iter().any(|word| msl.contains(word));
    assert!(!has_simdgroups || *tier > Tier::Portable, "{label}");
}

/// The form for a library, which wgpu gives nothing but the parameters and the bindings, in their order.
fn exported(dispatch: &Dispatch, shader: &Shader) -> String {
    let msl = shader.msl().unwrap();
    let kernel = msl.split_once(&format!("kernel void {}(", shader.name)).unwrap().1;
    let (arguments, body) = kernel.split_once(") {\n").unwrap();
    assert!(msl.starts_with("// language: metal2.4\n") && !msl.contains("_mslBufferSizes"), "{msl}");
    assert!(arguments.trim().lines().all(|line| line.contains("[[")), "{arguments}");
    let declared = body.lines().filter(|line| line.starts_with("    threadgroup ")).count();
    assert_eq!(declared, shader.workgroup_bytes().len(), "{body}");
    let params = (!dispatch.params.is_empty()).then_some("p");
    let names =
        Vec::from_iter(params.into_iter().chain(dispatch.bindings.iter().map(|binding| &*binding.name)));
    for line in arguments.lines().filter(|line| line.contains("[[buffer(")) {
        let is_bound = |(slot, name): (usize, &&str)| {
            line.contains(&format!("& {name}")) && line.contains(&format!("[[buffer({slot})]]"))
        };
        assert!(names.iter().enumerate().any(is_bound), "{}: {line}", dispatch.label);
    }
    msl
}

#[test]
fn language_models() {
    let mut variants = Variants::default();
    variants.add(&graphs::models(), &macs());
    variants.add(&graphs::layers(), &with_each_option(&macs()));
    variants.check();
}

#[test]
fn tensor_ops() {
    let mut variants = Variants::default();
    variants.add(&graphs::tensor_ops(), &macs());
    variants.check();
}

#[test]
fn every_weight_type_and_each_kind_in_every_shape() {
    let mut variants = Variants::default();
    variants.add(&graphs::a_product_of_every_type(0), &with_each_layout(&macs()));
    // Dense, plain nibbles, with a minimum, in two planes, on a grid, and of an odd size.
    let kinds = [DType::F16, DType::Q4_0, DType::Q4_K, DType::Q6_K, DType::IQ2_XS, DType::MXFP4];
    variants.add(&kinds.map(graphs::a_product_of), &with_each_option(&with_each_layout(&macs())));
    variants.check();
}

#[test]
fn every_weight_type_at_every_alignment() {
    let (mut variants, macs) = (Variants::default(), macs());
    let best = &macs[macs.len() - 1..];
    for start in MISALIGNED {
        variants.add(&graphs::a_product_of_every_type(start), best);
    }
    variants.add_demoted(&graphs::a_product_of_every_type(0), best);
    variants.check();
}

#[test]
fn every_form_of_product_in_every_shape() {
    let mut variants = Variants::default();
    variants.add(&[DType::Q4_K, DType::BF16].map(graphs::every_form_of), &with_each_option(&macs()));
    variants.check();
}

/// The tests above cross the weight types, shapes, forms and alignments in pairs.
#[test]
#[ignore = "takes minutes"]
fn every_combination() {
    let (mut variants, all) = (Variants::default(), with_each_option(&with_each_layout(&macs())));
    let misaligned = MISALIGNED.into_iter().chain([0]).flat_map(graphs::a_product_of_every_type);
    let products = Vec::from_iter(misaligned.chain(graphs::every_form_of_every_type()));
    variants.add(&products, &all);
    variants.add_demoted(&products, &macs());
    variants.add(&graphs::models(), &all);
    variants.check();
}

#[test]
fn the_newest_language_version_and_bounds_checks() {
    let (mut variants, macs) = (Variants::default(), macs());
    let graphs =
        [graphs::layers(), vec![graphs::every_form_of(DType::Q4_K)], graphs::tensor_ops()[..2].into()];
    variants.add(&graphs.concat(), &macs[macs.len() - 1..]);
    variants.check_forms(|_, shader| vec![shader.run_time_msl(VERSIONS[1], true).unwrap()]);
}

#[test]
fn the_graphs_reach_every_template_that_a_mac_can_run() {
    let graphs =
        [graphs::models(), graphs::layers(), graphs::tensor_ops(), vec![graphs::every_form_of(DType::Q4_K)]]
            .concat();
    for profile in Profile::ALL {
        let targets = macs().into_iter().filter(|target| target.caps.name == profile.to_string());
        let lowered =
            targets.flat_map(|target| Vec::from_iter(graphs.iter().map(|graph| lower(graph, &target))));
        let dispatches = lowered.flat_map(|lowered| lowered.unwrap().dispatches).chain([Fence::dispatch()]);
        let reached = BTreeSet::from_iter(dispatches.map(|dispatch| dispatch.kernel.template));
        for (template, _) in KERNELS {
            let Target { tier, tuning, .. } = Target::new(&profile.caps(), None);
            let can_run = match template {
                "to_halves" => tier == Tier::Matrix || tuning.half_sums,
                _ => tier == Tier::Matrix || !template.ends_with("_matrix"),
            };
            assert_eq!(reached.contains(template), can_run, "{template} on {profile}");
        }
    }
}

/// naga makes two structs of an array and its alias, which only a C++ compiler tells apart.
#[test]
fn an_array_in_the_place_of_its_alias_fails() {
    let Some(clang) = Clang::find() else { return };
    let lowered = lower(&graphs::every_form_of(DType::BF16), &macs().pop().unwrap()).unwrap();
    let dispatch = lowered.dispatches.iter().find(|dispatch| dispatch.kernel.template == "embed").unwrap();
    let sound = dispatch.kernel.source().unwrap();
    let (before, constructor) = sound.split_once("return Unit_").unwrap();
    let planted = format!("{before}return array({}", constructor.split_once('(').unwrap().1);
    let check = |wgsl: &str| {
        let shader = Shader::from_source(dispatch, wgsl).unwrap();
        [shader.run_time_msl(VERSIONS[0], false), shader.msl()]
            .map(|msl| clang.type_check(&[Source::new("embed", &msl.unwrap()).unwrap()]))
    };
    assert_eq!(check(&sound), [Ok(()), Ok(())]);
    for errors in check(&planted).map(Result::unwrap_err) {
        assert!(errors.contains("no viable conversion") && errors.contains("Unit_"), "{errors}");
    }
}

#[test]
fn what_metal_forbids_fails() {
    let Some(clang) = Clang::find() else { return };
    let check = |statement: &str| {
        let msl = format!(
            "kernel void test(\n  device float& d [[buffer(0)]]\n, constant float& c [[buffer(1)]]\n\
             , threadgroup float& t\n) {{\nfloat f; half h; uint u; ushort s; float4 f4; half4 h4; int4 i4; uint4 u4;\n\
             metal::simdgroup_half8x8 halves; metal::simdgroup_float8x8 floats;\n{statement};\n}}\n"
        );
        clang.type_check(&[Source::new(statement, &msl).unwrap()])
    };
    for (right, wrong) in [
        ("f4 = static_cast<float4>(i4)", "f4 = i4"),
        ("u4 = as_type<uint4>(i4)", "u4 = i4"),
        ("f4 = f4 * float4(h4)", "f4 = f4 * h4"),
        ("f4 = f", "f = f4"),
        ("f4 = float4(f4.xy, f, f)", "f4 = float4(f4.xy, f)"),
        ("h = as_type<half>(s)", "h = as_type<half>(s & s)"),
        ("metal::max(s, s)", "metal::max(s + s, s)"),
        ("metal::fma(h, h, h)", "metal::fma(h, h, f)"),
        ("metal::dot(f4, f4)", "metal::dot(i4, i4)"),
        ("metal::select(h4, h4, f4 < f4)", "metal::select(h4, f4, f4 < f4)"),
        ("metal::simd_sum(h4)", "metal::simd_sum(ulong(u))"),
        ("threadgroup float& other = t", "threadgroup float& other = d"),
        ("d = c", "c = d"),
        ("simdgroup_load(floats, &t)", "simdgroup_load(floats, &f)"),
        ("simdgroup_load(floats, &d)", "simdgroup_load(halves, &d)"),
        ("simdgroup_store(floats, &d)", "simdgroup_store(floats, &c)"),
        ("f = 1.0", "double wide = 1.0"),
    ] {
        assert_eq!(check(right), Ok(()));
        assert!(check(wrong).is_err(), "{wrong}");
    }
    for argument in
        ["float& f [[buffer(0)]]", "device float& f [[buffer(31)]]", "float i [[thread_index_in_simdgroup]]"]
    {
        assert!(
            Source::new("test", &format!("kernel void test(\n{argument}\n) {{\n}}\n")).is_err(),
            "{argument}"
        );
    }
}
