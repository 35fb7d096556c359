//! Graphs of fixed shapes: their weights stay or stream, and they run in stages when they must.

use pewter_cpu::Cpu;
use pewter_graph::{Backend, Builder, Bytes, DType, Error, Function, Graph, Result, Shape, Step, Weight};
use pewter_runtime::{Devices, Faults, Network, Options};

use crate::harness::random::{Random, matrix_at};
use crate::trust::User;

const WIDTH: usize = 256;
const WEIGHT_BYTES: u64 = 4 * (WIDTH * WIDTH) as u64;
const LAYERS: u64 = 6;

fn weights() -> Vec<Weight> {
    let random = &mut Random(7);
    (0..LAYERS).map(|_| matrix_at(random, 0, DType::F32, [WIDTH; 2])).collect()
}

/// Every layer's result is alive until the sums at the end.
fn graph(weights: &[Weight], rows: usize) -> Graph {
    let mut g = Builder::new();
    let mut results = vec![g.input(Shape::fixed(&[rows, WIDTH]))];
    for weight in weights {
        let (x, weight) = (results[results.len() - 1], g.weight(weight.clone()));
        results.push(g.linear(x, weight, None).unwrap());
        g.next_layer();
    }
    let sum = results.into_iter().reduce(|sum, x| {
        g.next_layer();
        g.map(Function::AddScaled(0.5), &[sum, x]).unwrap()
    });
    g.output(sum.unwrap()).unwrap();
    g.finish()
}

fn open(user: &User, memory: Option<u64>) -> Network {
    let options =
        Options { gpu_memory: memory.map(Bytes), devices: Devices::private(), ..user.options.clone() };
    Network::open(&options).unwrap()
}

/// Runs `graph` against the reference, and gives the bytes of weights that went to the GPU for it.
#[track_caller]
fn check(network: &Network, graph: &Graph) -> u64 {
    let (input, gpu) = (graph.inputs()[0], network.gpu().unwrap());
    let values = Random(8).numbers(graph.info(input).shape.fixed_dims().unwrap().iter().product(), 1.0);
    let mut reference = Cpu::reference().compile(graph).unwrap();
    reference.write(input, bytemuck::cast_slice(&values)).unwrap();
    reference.submit(&Step::default(), graph.outputs()).unwrap();
    let expected: Vec<f32> = bytemuck::pod_collect_to_vec(&reference.wait().unwrap()[0]);

    let brought = || gpu.counters().copied_bytes + gpu.counters().wrapped_bytes;
    let (before, mut run) = (brought(), network.compile(graph).unwrap());
    run.write(input, &values).unwrap();
    let found = run.run(&mut |_| Result::Ok(())).unwrap().remove(0);
    let peak = expected.iter().fold(0f32, |peak, value| peak.max(value.abs()));
    assert!(
        found.len() == expected.len()
            && found.iter().zip(&expected).all(|(a, b)| (a - b).abs() < 0.005 * peak)
    );
    brought() - before
}

#[test]
fn weights_stay_for_a_graph_of_another_size_and_give_way_to_other_claims() {
    let (Some(user), weights) = (User::with(Faults::default()), weights()) else { return };
    let network = open(&user, Some(4 << 20));
    let ledger = network.gpu().unwrap().ledger().clone();
    assert_eq!(check(&network, &graph(&weights, 20)) / WEIGHT_BYTES, LAYERS);
    assert_eq!(check(&network, &graph(&weights, 24)), 0);
    drop(ledger.claim(4 << 20).unwrap());
    assert_eq!(check(&network, &graph(&weights, 20)) / WEIGHT_BYTES, LAYERS);
    drop(network);
    assert_eq!(ledger.used(), 0);
}

#[test]
fn only_the_weights_that_do_not_fit_come_again() {
    let (Some(user), graph) = (User::with(Faults::default()), graph(&weights(), 20)) else { return };
    let working = Network::working_bytes(open(&user, None).gpu().unwrap().target(), &graph).unwrap();
    for kept in [0, 2] {
        let network = open(&user, Some(working + kept * WEIGHT_BYTES + 1000));
        check(&network, &graph);
        assert_eq!(check(&network, &graph) / WEIGHT_BYTES, LAYERS - kept);
    }
}

#[test]
fn activations_that_do_not_fit_wait_on_the_host() {
    let (Some(user), graph) = (User::with(Faults::default()), graph(&weights(), WIDTH)) else { return };
    let network = open(&user, Some(5 * WEIGHT_BYTES));
    assert!(Network::working_bytes(network.gpu().unwrap().target(), &graph).unwrap() > 8 * WEIGHT_BYTES);
    check(&network, &graph);
    let mut run = open(&user, Some(2 * WEIGHT_BYTES)).compile(&graph).unwrap();
    assert!(
        matches!(run.run(&mut |_| Ok(())), Err(Error::OutOfMemory(cause)) if cause.contains("--gpu-memory"))
    );
}

#[test]
fn an_op_with_no_working_kernel_runs_on_the_cpu_between_the_others() {
    let wrong = "fn write_out(start: u32, column: u32, columns: u32, values: vec4<f32>) {}\nfn unused(";
    let Some(user) = User::miscompiling("map", "fn write_out(", wrong) else { return };
    assert_eq!(check(&open(&user, None), &graph(&weights(), 20)) / WEIGHT_BYTES, LAYERS);
}

#[test]
fn the_self_check_sees_a_wrong_map_inside_a_product() {
    let Some(user) = User::miscompiling("linear", "var value = result;", "var value = -result;") else {
        return;
    };
    let mut g = Builder::new();
    let (x, weight) = (g.input(Shape::fixed(&[20, WIDTH])), g.weight(weights().remove(0)));
    let product = g.linear(x, weight, None).unwrap();
    let bounds = [-0.5, 0.5].map(|bound| g.weight(Weight::from_f32("bound", &[1], &[bound]).unwrap()));
    let clamped = g.map(Function::Clamp, &[product, bounds[0], bounds[1]]).unwrap();
    g.map(Function::Scale(3.0), &[clamped]).and_then(|scaled| g.output(scaled)).unwrap();
    let graph = g.finish();
    check(&open(&user, None), &graph);
    let options = Options { skip_self_check: true, devices: Devices::private(), ..user.options.clone() };
    let unchecked = std::panic::AssertUnwindSafe(|| check(&Network::open(&options).unwrap(), &graph));
    assert!(std::panic::catch_unwind(unchecked).is_err(), "the fault must change the result");
}

#[test]
fn a_weight_past_the_range_of_f16_is_kept_off_matrix_units() {
    let (Some(user), mut weights) = (User::with(Faults::default()), weights()) else { return };
    weights[1] = weights[1].map(|value| value * 1e8).unwrap();
    check(&open(&user, None), &graph(&weights, 20));
}

#[test]
fn a_cancelled_run_starts_no_more_layers_and_spoils_no_later_one() {
    let (Some(user), graph) = (User::with(Faults::default()), graph(&weights(), 20)) else { return };
    let network = open(&user, None);
    let mut run = network.compile(&graph).unwrap();
    assert!(run.run(&mut |_| Err(Error::Invalid("cancelled".into()))).is_err());
    drop(run);
    assert_eq!(check(&network, &graph) / WEIGHT_BYTES, LAYERS - 1);
}
