use pewter_cpu::Cpu;
use pewter_graph::{Builder, Sampling, Segment, Weight};

use super::*;

const WIDTH: usize = 64;
const VOCABULARY: usize = 96;

struct Network {
    graph: Graph,
    shift: Tensor,
    reads: [Tensor; 2],
}

/// Three attention layers and a head. The first and the third add the same caller's input.
fn network() -> Result<Network> {
    let mut state = 1u32;
    let mut matrix = |builder: &mut Builder, rows: usize| {
        let mut next = || {
            state = state.wrapping_mul(1_664_525).wrapping_add(1_013_904_223);
            ((state >> 8) as f32 / (1 << 24) as f32 - 0.5) * 0.5
        };
        let values: Vec<f32> = (0..rows * WIDTH).map(|_| next()).collect();
        Weight::from_f32("matrix", &[rows, WIDTH], &values).map(|weight| builder.weight(weight))
    };
    let mut builder = Builder::new();
    let shift = builder.input(pewter_graph::Shape::new(pewter_graph::Rows::Tokens, &[WIDTH]));
    let table = matrix(&mut builder, VOCABULARY)?;
    let mut x = builder.embed(table)?;
    for layer in 0..3 {
        if layer != 1 {
            x = builder.add(x, shift)?;
        }
        let weight = matrix(&mut builder, WIDTH)?;
        let projected = builder.linear(x, weight, None)?;
        let heads = builder.reshape(projected, &[1, WIDTH])?;
        let cache = builder.kv_state(1, WIDTH)?;
        builder.cache_write(heads, heads, cache)?;
        let attended = builder.attention(heads, cache, 0.125, None)?;
        let attended = builder.reshape(attended, &[WIDTH])?;
        x = builder.add(x, attended)?;
        if layer == 2 {
            x = builder.select_outputs(x)?;
        }
        builder.next_layer();
    }
    let head = matrix(&mut builder, VOCABULARY)?;
    let logits = builder.linear(x, head, None)?;
    let sampled = builder.sample(logits)?;
    let reads = [builder.output(logits)?, builder.output(sampled)?];
    Ok(Network { graph: builder.finish(), shift, reads })
}

/// A prompt in two steps, the first without outputs, then steps that feed and penalise their own draws.
fn run(network: &Network, placements: &[Layers]) -> (Vec<f32>, Vec<u32>) {
    let mut program = compile_layers(network, placements).unwrap();
    program.reserve(Capacity { tokens: 4, outputs: 1, pages: 1, slots: 0 }).unwrap();
    program.poison().unwrap();
    let shift: Vec<f32> = (0..4 * WIDTH).map(|at| (at % 7) as f32 * 0.01).collect();
    program.write(network.shift, bytemuck::cast_slice(&shift)).unwrap();
    let step = |tokens: Vec<Token>, position, sampling: Vec<Sampling>| Step {
        source: None,
        nodes: None,
        segments: vec![Segment { len: tokens.len(), position, pages: vec![0], ..Segment::default() }],
        outputs: sampling.iter().map(|_| tokens.len() as u32 - 1).collect(),
        tokens,
        sampling,
        copies: Vec::new(),
    };
    program.submit(&step([5, 9, 2, 70].map(Token::Id).into(), 0, Vec::new()), &[]).unwrap();
    program
        .submit(&step([33, 8].map(Token::Id).into(), 4, vec![Sampling::greedy()]), &network.reads)
        .unwrap();
    assert!(program.wait().unwrap().is_empty());
    let (mut logits, mut tokens) = (Vec::new(), Vec::new());
    for position in 6..12 {
        let sampling =
            Sampling { recent: vec![Token::Sampled(0)], presence_penalty: 50.0, ..Sampling::greedy() };
        program.submit(&step(vec![Token::Sampled(0)], position, vec![sampling]), &network.reads).unwrap();
        let reads = program.wait().unwrap();
        logits.extend(bytemuck::pod_collect_to_vec::<u8, f32>(&reads[0]));
        tokens.push(bytemuck::pod_read_unaligned::<Sampled>(&reads[1]).token);
    }
    program.wait().unwrap();
    assert!(tokens.windows(2).all(|pair| pair[0] != pair[1]), "the penalty missed a draw: {tokens:?}");
    (logits, tokens)
}

type Layers<'a> = (&'a dyn Backend, Range<usize>);

fn place(backend: &dyn Backend, layers: Range<usize>) -> Layers<'_> {
    (backend, layers)
}

fn compile_layers(Network { graph, .. }: &Network, layers: &[Layers]) -> Result<Box<dyn Program>> {
    let placements = layers
        .iter()
        .map(|(backend, layers)| Placement { backend: *backend, nodes: graph.layer_nodes(layers.clone()) });
    compile(graph, &Vec::from_iter(placements))
}

#[test]
fn a_split_over_cpus_equals_the_whole() {
    let (network, cpu) = (network().unwrap(), Cpu::reference());
    let split = run(&network, &[place(&cpu, 0..1), place(&cpu, 1..2), place(&cpu, 2..3), place(&cpu, 3..4)]);
    assert_eq!(split, run(&network, &[place(&cpu, 0..4)]));
}

#[test]
fn a_split_over_cpus_and_a_gpu_equals_the_whole() {
    let Some(adapter) = pewter_gpu::adapters().into_iter().next() else {
        return pewter_testing::skip("a GPU adapter");
    };
    let (gpu, cpu) = (&adapter.open(&pewter_gpu::Options::default()).unwrap(), Cpu::new(None).unwrap());
    let (network, reference) = (network().unwrap(), Cpu::reference());
    let (expected, expected_tokens) = run(&network, &[place(&reference, 0..4)]);
    for placements in [
        [place(&cpu, 0..1), place(&reference, 1..2), place(gpu, 2..4)],
        [place(gpu, 0..2), place(&cpu, 2..3), place(&reference, 3..4)],
    ] {
        let (logits, tokens) = run(&network, &placements);
        let error: f32 = logits.iter().zip(&expected).map(|(a, b)| (a - b).powi(2)).sum();
        let relative = (error / expected.iter().map(|value| value * value).sum::<f32>()).sqrt();
        assert!(relative < 0.005, "relative L2 error {relative}");
        assert_eq!(tokens, expected_tokens);
    }
}

#[test]
fn a_placement_must_cover_every_layer_once() {
    let (network, cpu) = (network().unwrap(), Cpu::reference());
    for (first, second) in [(0..1, 2..4), (0..2, 1..4), (0..2, 2..3), (2..4, 0..2), (0..4, 4..4)] {
        let error = compile_layers(&network, &[place(&cpu, first), place(&cpu, second)]).err().unwrap();
        assert!(error.to_string().contains("nodes one device"), "{error}");
    }
}
