//! The self-check and injected faults. Each must end in a right answer or in an error of its own kind.

use std::sync::Arc;
use std::sync::atomic::{AtomicIsize, Ordering::SeqCst};

use pewter_graph::DType::{self, BF16, F16, F32, Q8_0};
use pewter_graph::{Activation, Bytes, Function, RopePairs, Window};
use pewter_runtime::tensor::{Device, open_with};
use pewter_runtime::{ErrorKind, Event, Faults, Options, Result, Tier};

use super::devices::{
    adapter_with, checked, counter, counting, fails, gpu_with, has_real_gpu, unchecked, values, with_warnings,
};
use crate::harness::call::{Call, Operand, Output, Values};
use crate::harness::check_in_order;
use crate::harness::draw::{Calls, Form, Reach, Share};
use crate::harness::op::{Layout, MATMUL, Op, layer_norm};
use crate::library;

/// Its result has the shape of its first operand.
fn case(op: Op, dtype: DType, shapes: &[&[usize]]) -> Call {
    Call::dense(op, dtype, shapes, shapes[0])
}

fn product(dtype: DType) -> Call {
    Call::dense(MATMUL, dtype, &[&[24, 40], &[40, 16]], &[24, 16])
}

/// A case for each kernel, with the start of its label.
fn cases() -> Vec<(&'static str, Call)> {
    let (eps, layout) = (1e-5, Layout::TokensFirst);
    let rope =
        Op::Rope { theta: 1e4, axes: vec![8], positions: vec![3.0, 4.0], pairs: RopePairs::Halves, layout };
    let attention = Op::Attention { layout, scale: None, causal: true, padding: true };
    let mut attention = case(attention, BF16, &[&[5, 4, 8], &[9, 2, 8], &[9, 2, 8]]);
    attention.operands.push(Some(Operand::dense(F32, &[9]).with(Values::Mask)));
    let gapped = Operand { strides: vec![9, 1], offset: 1, ..Operand::dense(F16, &[3, 7]) };
    let table = Operand::dense(BF16, &[4, 24]).weight();
    vec![
        (
            "map",
            Call {
                output: Output::Given(gapped),
                ..case(Op::Map(Function::Gate(Activation::Gelu)), F16, &[&[3, 7], &[7]])
            },
        ),
        (
            "norm",
            Call {
                output: Output::InPlace(0),
                ..case(Op::Norm(layer_norm(eps)), BF16, &[&[3, 40], &[40], &[40]])
            },
        ),
        ("softmax", case(Op::Softmax, F32, &[&[3, 33]])),
        ("group_norm", case(Op::GroupNorm(2, layer_norm(eps)), F32, &[&[1, 4, 4, 4], &[4], &[4]])),
        ("rotate", case(rope, F16, &[&[2, 3, 8]])),
        ("gather", Call::new(Op::Embedding { ids: vec![3, 1] }, [table], &[2, 24])),
        ("matmul_portable", product(F32)),
        ("attend", attention),
    ]
}

/// Checks the cases on a new device, and returns the warnings and the kernels that were dispatched.
fn run(options: &Options, cases: &[Call]) -> (Vec<String>, u64) {
    let (dispatches, warnings) = with_warnings(|| {
        let device = open_with(options, None).unwrap();
        check_in_order(library::subject(device.clone(), Form::Matrix), cases);
        device.stats().dispatches
    });
    (warnings, dispatches)
}

/// A compiler that changes each kernel whose label starts with `label` and whose source has `feature`.
fn miscompiling(label: &'static str, feature: &'static str, change: fn(String) -> String) -> Faults {
    let edit = move |name: &str, source: String| {
        if name.starts_with(label) && source.contains(feature) { change(source) } else { source }
    };
    Faults { edit_kernel: Some(Arc::new(edit)), ..Faults::default() }
}

fn with_wrong_answers(source: String) -> String {
    let signature = "(start: u32, column: u32, columns: u32, values: vec4<f32>)";
    let wrong =
        format!("fn write_out{signature} {{ write_as_given(start, column, columns, values.yxzw * 1.25); }}");
    source.replace("fn write_out(", "fn write_as_given(") + &wrong
}

fn with_a_syntax_error(source: String) -> String {
    source + "no_definition"
}

#[track_caller]
fn assert_one(warnings: &[String], parts: &[&str]) {
    assert!(
        warnings.len() == 1 && parts.iter().all(|part| warnings[0].contains(part)),
        "{parts:?}: {warnings:?}"
    );
}

#[test]
fn sound_kernels_pass_the_self_check() {
    let Some(_) = adapter_with(Tier::Portable) else { return };
    let linear = |rows, dtype| {
        Call::new(
            Op::Linear,
            [Operand::dense(BF16, &[rows, 64]), Operand::dense(dtype, &[24, 64]).weight()],
            &[rows, 24],
        )
    };
    let conv2d = Op::Conv2d(Window { stride: [2; 2], before: [0; 2], after: [1; 2] });
    let mut all = Vec::from_iter(cases().into_iter().map(|(_, case)| case));
    all.extend([
        linear(1, Q8_0),
        Call::dense(conv2d, BF16, &[&[1, 3, 8, 8], &[4, 3, 3, 3], &[4]], &[1, 4, 4, 4]),
        Call::dense(Op::Upsample, F16, &[&[2, 3]], &[4, 6]),
    ]);
    // A vector of one element, whose norm is all rounding, and a result that overflows.
    all.push(case(Op::Norm(layer_norm(1e-5)), F32, &[&[3, 1]]));
    all.push(Call { output: Output::Typed(F16), ..case(Op::Map(Function::Scale(1e6)), F32, &[&[8]]) });
    let (options, _cache) = checked();
    let (warnings, dispatches) = run(&options, &all);
    assert!(warnings.is_empty() && dispatches >= all.len() as u64, "{warnings:?}");

    if has_real_gpu() {
        use crate::cases::grid::*;
        let reach = Reach { form: Form::Portable, share: Share::Roomy };
        let tables = [
            arithmetic,
            rotations,
            embedding,
            softmax,
            group_norm,
            linear_of_few_rows,
            attention_over_tensors,
        ];
        assert_eq!(run(&options, &tables.map(|table| Calls::of(table, reach)).concat()).0, [""; 0]);
    }
}

#[test]
fn an_op_whose_kernels_are_all_wrong_runs_on_the_cpu() {
    let Some(_) = adapter_with(Tier::Portable) else { return };
    for (label, case) in cases() {
        let (options, _cache) = checked();
        let options = Options { faults: miscompiling(label, "fn write_out(", with_wrong_answers), ..options };
        let (warnings, dispatches) = run(&options, &[case.clone(), case]);
        assert_one(&warnings, &["wrong answer", "CPU"]);
        assert_eq!(dispatches, 0, "{label}");
    }
}

#[test]
fn a_kernel_that_does_not_compile_steps_down() {
    let Some(_) = adapter_with(Tier::Matrix) else { return };
    for (label, case, dispatches, outcome) in
        [("matmul_matrix", product(F16), 1, "subgroup"), ("map", cases().remove(0).1, 0, "CPU")]
    {
        let (options, _cache) = checked();
        let found =
            run(&Options { faults: miscompiling(label, "", with_a_syntax_error), ..options }, &[case]);
        assert_one(&found.0, &["did not compile", outcome]);
        assert_eq!(found.1, dispatches, "{label}");
    }
}

#[test]
fn a_wrong_kernel_steps_down_for_every_shape_and_the_verdict_is_remembered() {
    let Some(_) = adapter_with(Tier::Subgroup) else { return };
    let (options, cache) = checked();
    let cases = [case(Op::Softmax, F32, &[&[3, 33]]), case(Op::Softmax, F32, &[&[5, 35]])];
    let faulty =
        Options { faults: miscompiling("softmax", "subgroupAdd", with_wrong_answers), ..options.clone() };
    // A second check would find nothing, since the fault is gone.
    for options in [&faulty, &options] {
        let (warnings, dispatches) = run(options, &cases);
        assert_one(&warnings, &["softmax", "wrong answer", "portable"]);
        assert_eq!(dispatches, 2);
    }
    for file in cache.path().join("verdicts-v2").read_dir().unwrap() {
        std::fs::write(file.unwrap().path(), "{").unwrap();
    }
    assert_eq!(run(&options, &cases), (Vec::new(), 2));
}

#[test]
fn a_first_use_on_a_trivial_shape_does_not_clear_a_wrong_kernel() {
    let Some(_) = adapter_with(Tier::Subgroup) else { return };
    // Its sums are right only while one thread has all of the vector.
    let faults =
        miscompiling("softmax", "subgroupAdd", |source| source.replace("subgroupAdd(", "subgroupMax("));
    let (options, _cache) = checked();
    let cases = [case(Op::Softmax, F32, &[&[1, 3]]), case(Op::Softmax, F32, &[&[2, 63]])];
    assert_one(&run(&Options { faults, ..options }, &cases).0, &["softmax", "wrong answer"]);
}

#[test]
fn an_op_with_no_memory_for_its_check_runs_on_the_cpu() {
    // Two tensors of 3 MiB leave no room for a copy of either.
    const LEN: usize = 3 << 18;
    let ((options, _cache), faults) = (checked(), miscompiling("map", "fn write_out(", with_wrong_answers));
    let Some(gpu) = gpu_with(&Options { gpu_memory: Some(Bytes(8 << 20)), faults, ..options }) else {
        return;
    };
    let x = counter(&gpu, &[LEN]);
    let (sum, warnings) = with_warnings(|| values(&gpu.add(&x, &x).unwrap()));
    assert!(
        sum.into_iter().eq(counting(LEN).into_iter().map(|value| 2.0 * value)) && values(&x) == counting(LEN)
    );
    assert_eq!(gpu.stats().dispatches, 0);
    assert_one(&warnings, &["no memory to check", "CPU"]);
}

/// A device on which `event` fails once, when the counter that is returned has counted down to 0.
fn struck_by(event: Event) -> Option<(Device, Arc<AtomicIsize>)> {
    let countdown = Arc::new(AtomicIsize::new(-1));
    let left = countdown.clone();
    let strikes = move |what| what == event && left.fetch_sub(1, SeqCst) == 0;
    let faults = Faults { strikes: Some(Arc::new(strikes)), ..Faults::default() };
    Some((gpu_with(&Options { faults, ..unchecked() })?, countdown))
}

#[test]
fn dropped_work_is_an_error_and_never_a_result() {
    let passes = [0, 1, 2].map(|dropped| (Event::Pass, dropped));
    for (event, dropped) in [(Event::Copies, 0), (Event::DeviceLoss, 1)].into_iter().chain(passes) {
        let Some((gpu, countdown)) = struck_by(event) else { return };
        let x = counter(&gpu, &[4]);
        let double = || gpu.output(&x).add(&x, &x);
        assert_eq!(values(&double().unwrap()), [0.0, 2.0, 4.0, 6.0]);

        // Two ops and the read are a submission each.
        countdown.store(dropped, SeqCst);
        let read = double().and_then(|_| double()).and_then(|x| x.to_vec::<f32>());
        println!("{event:?} at submission {dropped}");
        fails(read, ErrorKind::DeviceLost, &["open the device again"]);
        fails(x.to_vec::<f32>(), ErrorKind::DeviceLost, &[]);
        fails(gpu.wait(), ErrorKind::DeviceLost, &[]);
        fails(double(), ErrorKind::DeviceLost, &[]);
    }
}

/// Sums `count` uploads of ones in one batch, so that passes and copies alternate in its submission.
fn sum_of_uploads(gpu: &Device, count: usize) -> Result<Vec<f32>> {
    let (_batch, ones) = (gpu.batch(), || gpu.tensor(&[1f32; 4], &[4]));
    (1..count).try_fold(ones()?, |sum, _| gpu.add(&sum, &ones()?))?.to_vec()
}

#[test]
fn each_dropped_pass_or_copy_within_a_submission_is_noticed() {
    for (event, count) in [(Event::Pass, 3), (Event::Copies, 4)] {
        for dropped in 0..=count {
            let Some((gpu, countdown)) = struck_by(event) else { return };
            countdown.store(dropped, SeqCst);
            let sum = sum_of_uploads(&gpu, 4);
            assert_eq!((gpu.stats().submissions, countdown.load(SeqCst)), (1, dropped - count), "{event:?}");
            match dropped < count {
                true => fails(sum, ErrorKind::DeviceLost, &["was dropped"]),
                false => assert_eq!(sum.unwrap(), [4.0; 4]),
            }
        }
    }
}

#[test]
fn a_batch_with_more_passes_than_a_submission_takes_is_checked_throughout() {
    let Some((gpu, countdown)) = struck_by(Event::Pass) else { return };
    assert_eq!(sum_of_uploads(&gpu, 1200).unwrap(), [1200.0; 4]);
    countdown.store(5, SeqCst);
    fails(sum_of_uploads(&gpu, 1200), ErrorKind::DeviceLost, &["was dropped"]);
}
