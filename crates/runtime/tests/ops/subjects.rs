//! The back ends under test, and how coarse each one's arithmetic may be.

use std::num::NonZeroUsize;

use pewter_cpu::Cpu;
use pewter_gpu::{Adapter, Caps, Gpu, Options, Target, Tier, Tuning};
use pewter_graph::Backend;

use crate::harness::draw::{Form, Share};
use crate::harness::{Runner, Subject};
use crate::library;
use crate::tensor::devices;

pub fn reference() -> Subject {
    Subject::new("the reference", Runner::Backend(Box::new(Cpu::reference())), Form::Cpu, Share::Few)
}

/// Each instruction set that the processor has, and the tensor library on the best.
pub fn cpus() -> Vec<Subject> {
    let subject = |cpu: Cpu| Subject {
        int8: true,
        ..Subject::new(cpu.name().to_owned(), Runner::Backend(Box::new(cpu)), Form::Cpu, Share::Whole)
    };
    let backends = Cpu::on_each_instruction_set(NonZeroUsize::new(3)).unwrap().into_iter().map(subject);
    backends.chain([library::subject(devices::cpu(), Form::Cpu)]).collect()
}

pub fn adapter() -> Option<Adapter> {
    let best = pewter_gpu::adapters().into_iter().next();
    if best.is_none() {
        pewter_testing::skip("a GPU or a software Vulkan driver");
    }
    best
}

pub fn form(Target { tier, tuning, .. }: &Target) -> Form {
    match tier {
        Tier::Portable => Form::Portable,
        Tier::Subgroup => Form::Subgroup,
        Tier::Matrix if tuning.packed_halves => Form::Matrix,
        Tier::Matrix => Form::MatrixAsOnMetal,
    }
}

/// It takes little of each grid, since the tensor library takes the rest to the same kernels.
fn subject(gpu: Gpu, choices: &str) -> Subject {
    let target @ Target { caps, tier, tuning, .. } = &gpu.target().clone();
    let name = format!("{}, {tier}, {choices}", caps.name);
    Subject {
        int8: tuning.int8_activations && *tier > Tier::Portable,
        half_sums: caps.short_types && (tuning.half_sums || tuning.unmeasured > 0),
        ..Subject::new(name, Runner::Backend(Box::new(gpu)), form(target), Share::First)
    }
}

fn open(adapter: &Adapter, tier: Tier, choices: &str, tuning: Tuning) -> Subject {
    let options = Options { max_tier: Some(tier), tuning: Some(tuning), ..Options::default() };
    subject(adapter.open(&options).unwrap(), choices)
}

pub fn subgroup_tier(adapter: &Adapter) -> Vec<Subject> {
    vec![open(adapter, Tier::Subgroup, "its own choices", Tuning::for_device(adapter.caps()))]
}

/// The choices that Apple Silicon gets.
fn as_on_metal(caps: &Caps) -> Tuning {
    Tuning {
        repack: false,
        int8_activations: false,
        packed_halves: false,
        input_in_registers: true,
        small_groups: true,
        ..Tuning::for_device(caps)
    }
}

/// Between them they take every option but the first of every question: with the device's own choices, and with a
/// Mac's where it has no matrices.
pub fn with_each_option() -> Vec<Subject> {
    let Some(adapter) = adapter() else { return Vec::new() };
    // They share it, since NVIDIA's driver opens only a few dozen at once.
    let (caps, gpu) = (adapter.caps(), adapter.open(&Options::default()).unwrap());
    let subjects = |unmeasured: usize| {
        [(caps.tier(), Tuning::for_device(caps)), (Tier::Subgroup, as_on_metal(caps))].map(
            |(tier, tuning)| {
                let gpu = gpu.with_tier(tier).with_tuning(Tuning { unmeasured, ..tuning });
                subject(gpu, &format!("option {unmeasured}"))
            },
        )
    };
    (1..Tuning::MAX_OPTIONS).flat_map(subjects).collect()
}

pub fn with_small_buffers() -> Vec<Subject> {
    let small = |adapter: Adapter| {
        let tuning = Tuning { largest_piece: 4000, ..Tuning::for_device(adapter.caps()) };
        open(&adapter, adapter.caps().tier(), "buffers of 4000 bytes", tuning)
    };
    Vec::from_iter(adapter().map(small))
}

/// The best adapter in each tier, with the choices that other devices would make.
pub fn gpus() -> Vec<Subject> {
    let Some(adapter) = adapter() else { return Vec::new() };
    let caps = adapter.caps();
    if caps.tier() < Tier::Matrix {
        pewter_testing::skip(&format!("cooperative matrices for its last tier, which {} lacks", caps.name));
    }
    let own = Tuning { repack: true, ..Tuning::for_device(caps) };
    let (metal, in_f32) =
        (as_on_metal(caps), Tuning { half_sums: false, int8_activations: false, ..own.clone() });
    let variants = [
        (Tier::Portable, "repacked, f32", in_f32),
        (Tier::Subgroup, "file layout, int8", Tuning { int8_activations: true, ..metal.clone() }),
        (Tier::Matrix, "file layout, as on Metal", metal),
        (Tier::Matrix, "repacked, int8", Tuning { int8_activations: true, ..own }),
    ];
    let usable = variants.into_iter().filter(|variant| variant.0 <= caps.tier());
    // They share it, and so the kernels that they have in common.
    let gpu = adapter.open(&Options::default()).unwrap();
    usable.map(|(tier, choices, tuning)| subject(gpu.with_tier(tier).with_tuning(tuning), choices)).collect()
}

/// On a software rasteriser each graph runs on two of them: once in each layout, and once on matrices.
pub fn gpus_for_graphs() -> Vec<Subject> {
    let is_software = adapter().is_some_and(|adapter| adapter.caps().kind == pewter_gpu::Kind::Software);
    if is_software { crate::harness::in_turns(gpus(), 0) } else { gpus() }
}
