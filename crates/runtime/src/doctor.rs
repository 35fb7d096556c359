//! Tries each device on known answers and measures it, for `pewter doctor`.

use std::sync::Arc;
use std::time::{Duration, Instant};

use pewter_cpu::Cpu;
use pewter_gpu::{Adapter, Buffer, Caps, Gpu, Kind, Queue, Tier};
use pewter_graph::blocks::Random;
use pewter_graph::{
    Backend, Builder, Bytes, DType, Graph, PAGE_TOKENS, Result, Rows, Segment, Shape, Step, Token, Weight,
};

use crate::check::{self, Decoder, Finding, Trial};
use crate::{DeviceInfo, Options};

/// `Err` says what went wrong.
pub type Outcome<T = ()> = std::result::Result<T, String>;

const MEASURING: Duration = Duration::from_millis(200);
const MATMUL_ROWS: usize = 512;

#[derive(Debug, Clone)]
pub struct Diagnosis {
    pub device: DeviceInfo,
    /// Whether the options would run a model on it.
    pub chosen: bool,
    pub facts: Vec<(&'static str, String)>,
    /// For a GPU: whether bytes written at an odd offset come back unchanged.
    pub transfer: Option<Outcome>,
    pub vector_add: Outcome,
    /// For each tier of a GPU, or for the CPU's one path: whether all of its kernels answer correctly.
    pub kernels: Vec<(String, Outcome)>,
    /// Whether it computes everything correctly, if need be with some kernels in a lower tier.
    pub is_right: bool,
    /// Bytes of Q8_0 weights that a matrix-vector product reads in a second.
    pub bandwidth: Outcome<f64>,
    /// Operations in a second in a product of Q8_0 weights and many rows.
    pub matmul_rate: Outcome<f64>,
}

/// Every GPU, best first, and then the CPU.
pub fn diagnose(options: &Options) -> Result<Vec<Diagnosis>> {
    let (adapters, mut devices) = (options.adapters(), crate::devices(options)?.into_iter());
    let chosen = options.chosen(&adapters)?;
    let model = model()?;
    let mut all = Vec::new();
    for (rank, (adapter, device)) in adapters.iter().zip(&mut devices).enumerate() {
        all.push(Diagnosis {
            chosen: chosen.contains(&rank),
            ..diagnose_gpu(adapter, device, options, &model)?
        });
    }
    for device in devices {
        let cpu = crate::device::cpu(options)?;
        let kernels = passes(Trial::of_layers(model.clone(), &Cpu::reference()), &cpu);
        let measured = Diagnosis::measured(device, &cpu, 16);
        all.push(Diagnosis {
            chosen: chosen.is_empty(),
            facts: vec![("threads", cpu.threads().to_string())],
            is_right: measured.is_right && kernels.is_ok(),
            kernels: vec![("cpu".into(), kernels)],
            ..measured
        });
    }
    Ok(all)
}

fn diagnose_gpu(
    adapter: &Adapter,
    device: DeviceInfo,
    options: &Options,
    model: &Graph,
) -> Result<Diagnosis> {
    let facts = facts(adapter.caps(), options.memory_limit(adapter));
    let gpu = match crate::device::gpu(adapter, options) {
        Ok(gpu) => gpu,
        Err(error) => return Ok(Diagnosis { facts, ..Diagnosis::unopened(device, &error.to_string()) }),
    };
    let tiers = Tier::ALL.into_iter().filter(|&tier| tier <= gpu.target().tier);
    let verdicts = Vec::from_iter(
        tiers.map(|tier| (tier, check::examine(&gpu.with_tier(tier), model, &Cpu::reference()))),
    );
    let is_right = verdicts
        .last()
        .is_some_and(|(_, verdict)| verdict.as_ref().is_ok_and(|verdict| verdict.on_cpu.is_empty()));
    let outcome = |verdict: &Result<check::Verdict>| match verdict {
        Ok(verdict) if verdict.findings.is_empty() => Ok(()),
        Ok(verdict) => Err(Vec::from_iter(verdict.findings.iter().map(Finding::to_string)).join("\n")),
        Err(error) => Err(error.to_string()),
    };
    let kernels = verdicts.iter().map(|(tier, verdict)| (tier.to_string(), outcome(verdict))).collect();
    // Far more than any cache holds, unless the driver is too slow for that.
    let matrices =
        if gpu.caps().kind == Kind::Software { 1 } else { (gpu.memory_limit() >> 26).clamp(1, 32) as usize };
    let best = verdicts
        .iter()
        .rev()
        .find(|(_, verdict)| outcome(verdict).is_ok())
        .map_or(Tier::Portable, |(tier, _)| *tier);
    let measured = Diagnosis::measured(device, &gpu.with_tier(best), matrices);
    let transfer = round_trip(&gpu);
    let is_right = is_right && measured.is_right && transfer.is_ok();
    Ok(Diagnosis { facts, kernels, is_right, transfer: Some(transfer), ..measured })
}

impl Diagnosis {
    fn unopened(device: DeviceInfo, cause: &str) -> Self {
        let skipped = || Err("not measured".into());
        let (facts, kernels) = (Vec::new(), Vec::new());
        Self {
            device,
            chosen: false,
            facts,
            transfer: None,
            vector_add: Err(cause.into()),
            kernels,
            is_right: false,
            bandwidth: skipped(),
            matmul_rate: skipped(),
        }
    }

    fn measured(device: DeviceInfo, backend: &dyn Backend, matrices: usize) -> Self {
        let vector_add = passes(vector_add(), backend);
        // One matrix stands for a slow device, which gets a small one.
        let side = if matrices > 1 { 4096 } else { 512 };
        let weights = (side * side) as f64;
        let bytes = DType::Q8_0.bytes(side * side) as f64;
        Self {
            is_right: vector_add.is_ok(),
            vector_add,
            bandwidth: products_per_second(backend, 1, side, matrices).map(|rate| rate * bytes),
            matmul_rate: products_per_second(backend, MATMUL_ROWS, side, matrices.div_ceil(16))
                .map(|rate| rate * 2.0 * MATMUL_ROWS as f64 * weights),
            ..Self::unopened(device, "")
        }
    }
}

fn facts(caps: &Caps, memory_limit: u64) -> Vec<(&'static str, String)> {
    let flags = [
        (caps.removable, "removable"),
        (caps.low_power, "low power"),
        (caps.packed_dot, "8-bit dot product"),
    ];
    let flags = Vec::from_iter(flags.into_iter().filter_map(|(set, name)| set.then_some(name))).join(", ");
    let topology = if caps.unified_memory { "unified" } else { "its own" };
    let facts = [
        ("driver", Some(caps.driver.clone())),
        ("family", caps.family.map(|family| format!("{family:?}"))),
        (
            "memory",
            Some(format!("{} {topology}, {} to be used", Bytes(caps.memory_bytes), Bytes(memory_limit))),
        ),
        ("weights", Some(if caps.wraps().is_some() { "used in place" } else { "copied" }.into())),
        ("largest buffer", Some(Bytes(caps.max_binding_bytes).to_string())),
        ("workgroup memory", Some(Bytes(caps.workgroup_memory_bytes as u64).to_string())),
        ("subgroups", caps.subgroup_widths.map(|(least, greatest)| format!("{least} to {greatest} wide"))),
        ("matrices", caps.matrices().map(|matrices| format!("{0}x{0}", matrices.side))),
        ("flags", Some(flags)),
    ];
    facts
        .into_iter()
        .filter_map(|(name, value)| Some((name, value.filter(|value| !value.is_empty())?)))
        .collect()
}

/// Two small layers in the commonest weight types.
fn model() -> Result<Graph> {
    let mut random = Random(1);
    Decoder { layers: 2, width: 256, ffn: 512, heads: [2, 1, 64], vocabulary: 1100 }.record(
        |rows, columns| {
            let dtype = match (rows, columns) {
                (_, 128) => DType::F16,
                (_, 512) => DType::Q6_K,
                (512, _) => DType::Q4_K,
                (1100, _) => DType::Q8_0,
                _ => DType::Q4_0,
            };
            Weight::new(
                "made up",
                dtype,
                &[rows, columns],
                Arc::new(random.matrix_bytes(dtype, rows, columns)),
                0,
            )
        },
    )
}

fn round_trip(gpu: &Gpu) -> Outcome {
    let sent = Random(3).matrix_bytes(DType::Q8_0, 1001, 1056);
    let mut received = vec![0; sent.len()];
    let moved = Queue::new(gpu).and_then(|mut queue| {
        let buffer = Buffer::new(gpu, sent.len().next_multiple_of(4) + 4)?;
        queue.write(&buffer, 4, &sent)?;
        queue.read(&buffer, 4, &mut received)
    });
    moved.map_err(|error| error.to_string())?;
    (received == sent).then_some(()).ok_or_else(|| "the bytes came back changed".into())
}

fn vector_add() -> Result<Trial> {
    let mut g = Builder::new();
    let [a, b] = [(); 2].map(|()| g.input(Shape::new(Rows::Tokens, &[1001])));
    let sum = g.add(a, b)?;
    g.output(sum)?;
    Trial::of_piece(g.finish(), &[3], &Cpu::reference())
}

fn passes(trial: Result<Trial>, backend: &dyn Backend) -> Outcome {
    let outcome = trial.and_then(|trial| trial.outcome_on(backend)).map_err(|error| error.to_string())?;
    outcome
        .map(drop)
        .map_err(|fault| Finding { line: format!("it {}", fault.what), message: fault.message }.to_string())
}

/// Times a chain of square products by the host's clock, with the next step always queued.
fn products_per_second(backend: &dyn Backend, rows: usize, side: usize, matrices: usize) -> Outcome<f64> {
    let measure = || -> Result<f64> {
        let mut random = Random(2);
        let (bytes, mut g) = (random.matrix_bytes(DType::Q8_0, side, side), Builder::new());
        let input = g.input(Shape::new(Rows::Tokens, &[side]));
        (0..matrices).try_fold(input, |x, _| {
            // Each has a storage of its own, or the device would hold only one, in its cache.
            let weight =
                g.weight(Weight::new("made up", DType::Q8_0, &[side, side], Arc::new(bytes.clone()), 0)?);
            g.linear(x, weight, None)
        })?;
        let pages = (0..rows.div_ceil(PAGE_TOKENS) as u32).collect();
        let segments = vec![Segment { len: rows, pages, ..Segment::default() }];
        let step = Step { tokens: vec![Token::Id(0); rows], segments, ..Step::default() };
        let mut program = backend.compile(&g.finish())?;
        program.reserve(step.needs())?;
        program.write(input, bytemuck::cast_slice(&random.numbers(rows * side, 1.0)))?;
        program.submit(&step, &[])?;
        program.wait()?;
        let (start, mut steps) = (Instant::now(), 1);
        program.submit(&step, &[])?;
        while start.elapsed() < MEASURING {
            program.submit(&step, &[])?;
            program.wait()?;
            steps += 1;
        }
        program.wait()?;
        Ok((steps * matrices) as f64 / start.elapsed().as_secs_f64())
    };
    measure().map_err(|error| error.to_string())
}
