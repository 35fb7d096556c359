//! Injected faults. Each must end in a right answer or in an error of its own type.

use std::collections::BTreeMap;
use std::io::{Read, Seek};
use std::sync::atomic::{AtomicIsize, Ordering::SeqCst};
use std::sync::{Arc, mpsc};
use std::time::Duration;

use pewter_cpu::Cpu;
use pewter_graph::{
    Attention, Backend, Builder, Bytes, CacheKind, DType, Error, Graph, Keys, Program, Result, Rows, Shape,
};
use pewter_runtime::{Compiled, DeviceChoice, Event, Faults, Options, Requirements, Runtime, Tier};
use tempfile::TempDir;

use crate::harness::random::{Random, matrix, matrix_at, vector};
use crate::harness::{TABLE_ROWS, steps};

const MATVEC: &str = "matvec F32 64x64";
const LINEAR: &str = "linear F32 64x64";

/// A table, then three layers of a norm, a product and a residual.
fn network() -> Graph {
    let (mut g, random) = (Builder::new(), &mut Random(5));
    let table = g.weight(matrix(random, DType::F32, TABLE_ROWS, 64));
    let mut x = g.embed(table).unwrap();
    for _ in 0..3 {
        let norm = g.weight(vector(random, 64));
        // With one alignment, the layers share their kernels.
        let weight = g.weight(matrix_at(random, 2, DType::F32, [64, 64]));
        let normed = g.rms_norm(x, norm, 1e-5).unwrap();
        let update = g.linear(normed, weight, None).unwrap();
        x = g.add(x, update).unwrap();
        g.next_layer();
    }
    g.output(x).unwrap();
    g.finish()
}

fn answers(program: &mut dyn Program) -> Result<Vec<f32>> {
    let mut values = Vec::new();
    for step in steps(&[&[19], &[3], &[1]]) {
        program.reserve(step.needs())?;
        program.submit(&step, network().outputs())?;
        values.extend(bytemuck::pod_collect_to_vec::<u8, f32>(&program.wait()?[0]));
    }
    Ok(values)
}

#[track_caller]
pub fn assert_right(compiled: &mut Compiled) {
    let expected = answers(&mut *Cpu::reference().compile(&network()).unwrap()).unwrap();
    let found = answers(&mut *compiled.program).unwrap();
    assert!(found.iter().zip(&expected).all(|(a, b)| (a - b).abs() < 0.02), "{found:?} is not {expected:?}");
}

/// A user with a GPU and an empty cache.
pub struct User {
    pub options: Options,
    pub cache: TempDir,
}

impl User {
    pub fn with(faults: Faults) -> Option<Self> {
        if crate::subjects::adapter()?.caps().tier() < Tier::Matrix {
            pewter_testing::skip("a GPU with all three tiers");
            return None;
        }
        let cache = TempDir::new().unwrap();
        let options = Options {
            device: DeviceChoice::Gpu,
            cache_dir: Some(cache.path().into()),
            tuning_time: Some(Duration::ZERO),
            faults,
            ..Options::default()
        };
        Some(Self { options, cache })
    }

    /// Whose compiler replaces `right` with `wrong` in the kernels whose label starts with `label`.
    pub fn miscompiling(label: &'static str, right: &'static str, wrong: &'static str) -> Option<Self> {
        let edit = move |name: &str, source: String| {
            if name.starts_with(label) { source.replace(right, wrong) } else { source }
        };
        Self::with(Faults { edit_kernel: Some(Arc::new(edit)), ..Faults::default() })
    }

    /// For whom `event` fails once, when the counter that is returned has counted down to 0.
    pub fn struck_by(event: Event) -> Option<(Self, Arc<AtomicIsize>)> {
        let countdown = Arc::new(AtomicIsize::new(-1));
        let left = countdown.clone();
        let strikes = move |what| what == event && left.fetch_sub(1, SeqCst) == 0;
        Some((Self::with(Faults { strikes: Some(Arc::new(strikes)), ..Faults::default() })?, countdown))
    }

    /// The program and the warnings.
    pub fn load(&self) -> Result<(Compiled, Vec<String>)> {
        self.load_graph(&network())
    }

    pub fn load_graph(&self, graph: &Graph) -> Result<(Compiled, Vec<String>)> {
        let mut log = tempfile::tempfile().unwrap();
        let subscriber = tracing_subscriber::fmt().with_writer(Arc::new(log.try_clone().unwrap())).finish();
        let requirements = Requirements::new(8, 64);
        let compiled = tracing::subscriber::with_default(subscriber, || {
            Runtime::open(&self.options)?.compile(graph, &requirements)
        })?;
        let mut text = String::new();
        log.rewind().and_then(|()| log.read_to_string(&mut text)).unwrap();
        Ok((
            compiled,
            text.lines().filter(|line| line.contains("pewter_runtime")).map(String::from).collect(),
        ))
    }

    #[track_caller]
    fn expect_step_down(&self, kernel: &str, tier: Tier, warning: &str) {
        let (mut compiled, warnings) = self.load().unwrap();
        assert_eq!(compiled.gpus[0].target().demotions, [(kernel.to_string(), tier)].into());
        assert!(
            warnings.len() == 1 && warnings[0].contains(kernel) && warnings[0].contains(warning),
            "{warnings:?}"
        );
        assert!(!compiled.device.contains("cpu"));
        assert_right(&mut compiled);
    }

    fn verdict_files(&self) -> Vec<std::path::PathBuf> {
        let files = self.cache.path().join("verdicts-v2").read_dir().into_iter().flatten();
        files.map(|entry| entry.unwrap().path()).collect()
    }
}

#[test]
fn cross_attention_and_learned_positions_are_checked() {
    let mut g = Builder::new();
    let table = g.weight(matrix(&mut Random(6), DType::F32, 20, 8));
    let q = g.embed_positions(table).and_then(|x| g.reshape(x, &[1, 8])).unwrap();
    let source = g.input(Shape::new(Rows::Source(70), &[1, 8]));
    let state = g.cache_state(1, [8; 2], CacheKind::Source { len: 70 }).unwrap();
    g.cache_write(source, source, state).unwrap();
    let attended = g.attention_with(Attention::new(q, Keys::Cached(state), 1.0)).unwrap();
    g.output(attended).unwrap();
    let graph = g.finish();
    // The first sees only the source's first page, and the second gives every token the first position.
    for (kernel, right, wrong) in
        [("attention_decode", "return 69u;", "return 63u;"), ("embed", ", 19u);", ", 0u);")]
    {
        let Some(mut user) = User::miscompiling(kernel, right, wrong) else { return };
        user.options.max_tier = Some(Tier::Portable);
        let (compiled, warnings) = user.load_graph(&graph).unwrap();
        assert!(warnings.len() == 1 && warnings[0].contains(kernel), "{warnings:?}");
        assert!(compiled.device.contains("cpu"));
    }
}

#[test]
fn a_refused_pipeline_steps_down_alone() {
    let Some(user) = User::miscompiling("linear_matrix", "coopMultiplyAdd", "no_definition") else { return };
    user.expect_step_down(LINEAR, Tier::Subgroup, "did not compile");
    let message = user.load().unwrap().0.loads[0].verdict.findings[0].message.clone().unwrap();
    assert!(message.contains("no_definition") && !message.contains("--device"), "{message}");
}

#[test]
fn a_wrong_kernel_steps_down_alone_and_the_verdict_is_remembered() {
    let Some(mut user) = User::miscompiling("matvec", "subgroupShuffleXor(sums[0], distance)", "sums[0]")
    else {
        return;
    };
    user.expect_step_down(MATVEC, Tier::Portable, "gave a wrong answer");
    // A second check would find nothing.
    user.options.faults = Faults::default();
    user.expect_step_down(MATVEC, Tier::Portable, "gave a wrong answer");
}

#[test]
fn a_kernel_of_the_lowest_tier_steps_down_to_one_without_16_bit_types() {
    let Some(mut user) = User::miscompiling("matvec", "enable wgpu_int16;", "") else { return };
    user.options.profile = Some("intel-uhd630".parse().unwrap());
    user.expect_step_down(MATVEC, Tier::Portable, "so it uses no 16-bit types");
}

#[test]
fn a_kernel_that_hangs_the_compiler_steps_down() {
    let (hung, hangs) = mpsc::channel();
    let edit = move |label: &str, source: String| {
        if label == MATVEC && source.contains("subgroupShuffleXor") {
            hung.send(()).unwrap();
            std::thread::sleep(Duration::from_secs(3600));
        }
        source
    };
    let faults = Faults {
        edit_kernel: Some(Arc::new(edit)),
        compile_deadline: Some(Duration::from_secs(10)),
        strikes: None,
    };
    let Some(user) = User::with(faults) else { return };
    user.expect_step_down(MATVEC, Tier::Portable, "did not compile");
    assert_eq!(hangs.try_iter().count(), 1);
    assert!(pewter_runtime::is_compiling(), "the command would exit through the driver's destructors");
}

#[test]
fn an_op_with_no_working_kernel_runs_on_the_cpu() {
    let Some(user) = User::miscompiling("embed", "= values;", "= 1.0 + values;") else { return };
    let (mut compiled, warnings) = user.load().unwrap();
    assert!(
        warnings.len() == 1 && warnings[0].contains("embed F32") && warnings[0].contains("on the CPU"),
        "{warnings:?}"
    );
    assert!(compiled.device.contains(" + cpu"), "{}", compiled.device);
    let before = compiled.gpus[0].counters().submissions;
    assert_right(&mut compiled);
    assert!(compiled.gpus[0].counters().submissions > before, "the products must stay on the GPU");
}

#[test]
fn a_fault_that_only_whole_layers_show_is_found() {
    // Products are tried alone only at the start of a sequence.
    let (right, wrong) = (
        "subgroupShuffleXor(sums[0], distance)",
        "subgroupShuffleXor(sums[0], distance) * select(1.0, -9.0, step_data[step_data[TOKENS_AT] + 1u] > 0u)",
    );
    let Some(user) = User::miscompiling("matvec", right, wrong) else { return };
    let (mut compiled, warnings) = user.load().unwrap();
    assert!(warnings.len() == 1 && warnings[0].contains("whole layers"), "{warnings:?}");
    assert_right(&mut compiled);
}

#[test]
fn a_damaged_or_unwritable_verdict_costs_only_another_check() {
    let Some(mut user) = User::with(Faults::default()) else { return };
    assert_eq!(user.load().unwrap().1, [""; 0]);
    let [path] = &user.verdict_files()[..] else { panic!("one verdict was expected") };
    let whole = std::fs::read(path).unwrap();
    let out_of_range = r#"{"demotions": {}, "on_cpu": [{"start": 5, "end": 500}], "findings": [], "inexact": [], "drops_nan": []}"#;
    for damaged in [&b""[..], &whole[..whole.len() / 2], out_of_range.as_bytes()] {
        std::fs::write(path, damaged).unwrap();
        assert_right(&mut user.load().unwrap().0);
        assert_eq!(std::fs::read(path).unwrap(), whole);
    }
    user.options.cache_dir = Some(path.join("not a folder"));
    let (mut compiled, warnings) = user.load().unwrap();
    assert!(warnings.len() == 1 && warnings[0].contains("PEWTER_CACHE_DIR"), "{warnings:?}");
    assert_right(&mut compiled);
}

#[test]
fn any_failed_allocation_is_out_of_memory_and_leaves_no_verdict_against_the_gpu() {
    let Some((user, countdown)) = User::struck_by(Event::Allocation) else { return };
    let mut failures = 0;
    loop {
        countdown.store(7 * failures, SeqCst);
        match user
            .load()
            .and_then(|(mut compiled, warnings)| answers(&mut *compiled.program).map(|_| warnings))
        {
            Err(Error::OutOfMemory(_)) => failures += 1,
            other => break assert_eq!(other.unwrap(), [""; 0]),
        }
    }
    assert!(failures > 3 && countdown.swap(-1, SeqCst) >= 0);
    assert_right(&mut user.load().unwrap().0);
}

#[test]
fn lost_work_and_a_lost_device_are_errors_after_which_it_opens_again() {
    for event in [Event::Pass, Event::Copies, Event::DeviceLoss] {
        let Some((user, countdown)) = User::struck_by(event) else { return };
        countdown.store(1, SeqCst);
        assert!(matches!(user.load().err(), Some(Error::DeviceLost(_))), "{event:?} in the self-check");
        assert!(user.verdict_files().is_empty());
        let mut compiled = user.load().unwrap().0;
        countdown.store(1, SeqCst);
        let error = answers(&mut *compiled.program).unwrap_err();
        assert!(matches!(error, Error::DeviceLost(_)), "{event:?}: {error}");
        assert_right(&mut user.load().unwrap().0);
    }
}

/// More work than a GPU that has not been timed gets in two submissions.
fn long_step(gpu: &pewter_gpu::Gpu) -> Box<dyn Program> {
    let mut g = Builder::new();
    let weight = g.weight(matrix(&mut Random(6), DType::Q8_0, 2048, 2048));
    let x = g.input(pewter_graph::Shape::new(pewter_graph::Rows::Fixed(1), &[2048]));
    (0..70).try_fold(x, |x, _| g.linear(x, weight, None)).unwrap();
    gpu.compile(&g.finish()).unwrap()
}

#[test]
fn a_device_that_is_lost_with_a_step_in_flight_is_named_as_lost() {
    let Some((user, countdown)) = User::struck_by(Event::DeviceLoss) else { return };
    let mut program = long_step(&user.load().unwrap().0.gpus.remove(0));
    program.submit(&pewter_graph::Step::default(), &[]).unwrap();
    countdown.store(0, SeqCst);
    let second = program.submit(&pewter_graph::Step::default(), &[]);
    let error = second.and_then(|()| program.wait()).and_then(|_| program.wait()).unwrap_err();
    assert!(matches!(error, Error::DeviceLost(_)), "{error}");
}

#[test]
fn each_dropped_pass_or_copy_of_a_long_step_is_noticed() {
    // A step has an upload before its first pass and a read-back after its last.
    for (event, count) in [(Event::Pass, 3), (Event::Copies, 2)] {
        let Some((mut user, countdown)) = User::struck_by(event) else { return };
        user.options.skip_self_check = true;
        for dropped in 0..=count {
            let mut program = long_step(&user.load().unwrap().0.gpus.remove(0));
            countdown.store(dropped, SeqCst);
            program.submit(&pewter_graph::Step::default(), &[]).unwrap();
            let outcome = program.wait();
            assert_eq!(countdown.swap(-1, SeqCst), dropped - count, "{event:?}");
            assert_eq!(
                matches!(outcome, Err(Error::DeviceLost(_))),
                dropped < count,
                "{event:?} {dropped}: {outcome:?}"
            );
        }
    }
}

/// The copies are of weights, of steps and their results, and of a buffer that grows.
#[test]
fn no_pass_or_copy_from_loading_to_the_last_answer_can_be_dropped_unnoticed() {
    for (event, least) in [(Event::Pass, 3), (Event::Copies, 8)] {
        let Some((mut user, countdown)) = User::struck_by(event) else { return };
        user.options.skip_self_check = true;
        let gpu_answers = || answers(&mut *user.load()?.0.program);
        let mut dropped = 0;
        let sound = loop {
            countdown.store(dropped, SeqCst);
            match gpu_answers() {
                Err(Error::DeviceLost(cause)) => assert!(cause.contains("was dropped"), "{cause}"),
                other => break other,
            }
            dropped += 1;
        };
        assert!(countdown.swap(-1, SeqCst) == 0 && dropped >= least, "{event:?} {dropped} went unnoticed");
        assert_eq!(sound.unwrap(), gpu_answers().unwrap());
    }
}

#[test]
fn a_step_that_ran_ahead_of_a_dropped_one_fails_too() {
    let Some((mut user, countdown)) = User::struck_by(Event::Pass) else { return };
    user.options.skip_self_check = true;
    let mut program = user.load().unwrap().0.program;
    countdown.store(0, SeqCst);
    for step in steps(&[&[3], &[1]]) {
        program.reserve(step.needs()).unwrap();
        program.submit(&step, network().outputs()).unwrap();
    }
    for outcome in [program.wait(), program.wait()] {
        assert!(matches!(outcome, Err(Error::DeviceLost(_))), "{outcome:?}");
    }
}

#[test]
fn programs_keep_within_the_memory_limit_and_give_it_back() {
    let Some(mut user) = User::with(Faults::default()) else { return };
    user.options.gpu_memory = Some(Bytes(1 << 20));
    let Compiled { mut program, gpus, .. } = user.load().unwrap().0;
    let too_many = pewter_graph::Capacity { tokens: 4096, outputs: 1, pages: 1, slots: 0 };
    assert!(matches!(program.reserve(too_many), Err(Error::OutOfMemory(_))));
    answers(&mut *program).unwrap();
    assert!((50_000..1 << 20).contains(&gpus[0].counters().memory_bytes));
    drop(program);
    assert_eq!(gpus[0].counters().memory_bytes, 0);
}

#[test]
fn the_gpu_is_still_there_after_many_loads() {
    let Some(mut user) = User::with(Faults::default()) else { return };
    user.options.skip_self_check = true;
    for _ in 0..50 {
        assert_eq!(user.load().unwrap().0.gpus.len(), 1);
    }
}

#[test]
fn without_timestamps_each_kernel_is_timed_in_one_submission() {
    let Some((mut user, countdown)) = User::struck_by(Event::Timestamps) else { return };
    user.options.skip_self_check = true;
    let (mut compiled, step) = (user.load().unwrap().0, &steps(&[&[3]])[0]);
    compiled.program.reserve(step.needs()).unwrap();
    let mut calls = || {
        let before = compiled.gpus[0].counters().submissions;
        let kernels = compiled.program.profile(step).unwrap().into_iter();
        let calls = BTreeMap::from_iter(kernels.map(|kernel| (kernel.name, kernel.calls)));
        (calls, compiled.gpus[0].counters().submissions - before)
    };
    let (expected, _) = calls();
    assert!(expected.values().any(|&calls| calls == 3), "{expected:?}");
    countdown.store(0, SeqCst);
    // Three more are empty.
    assert_eq!(calls(), (expected.clone(), expected.len() as u64 + 3));
    assert_right(&mut compiled);
}
