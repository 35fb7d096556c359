//! Graphs that are cut into pieces, against the uncut ones, which the other tests hold against diffusers.

use pewter_graph::blocks::Random;
use pewter_graph::{Capacity, Graph, MemoryPlan};
use pewter_models::image::{Parts, Pipeline, Recording, Task, UpscalerFile};
use pewter_runtime::{Network, Tier};
use pewter_testing::image_model;

use super::cases::relative_l2;
use crate::Device;

fn open(name: &str) -> Pipeline {
    Pipeline::open(&image_model(name), &Parts::default()).unwrap()
}

/// The outputs for seeded inputs.
fn run(device: &Device, Recording { graph, inputs, tables }: &Recording) -> Vec<f32> {
    let (network, mut random) = (Network::open(&device.options).unwrap(), Random(1));
    let mut run = network.compile(graph).unwrap();
    for &input in inputs {
        let len = graph.info(input).shape.fixed_dims().unwrap().iter().product();
        run.write(input, &random.numbers(len, 1.0)).unwrap();
    }
    tables.iter().for_each(|(table, values)| run.write(*table, values).unwrap());
    run.run::<pewter_graph::Error>(&mut |_| Ok(())).unwrap().concat()
}

#[track_caller]
fn assert_cuts_change_nothing(device: &Device, piece_lens: &[usize], record: impl Fn(usize) -> Recording) {
    let whole = record(usize::MAX);
    let expected = run(&Device::cpu(), &whole);
    for &piece_len in piece_lens {
        let cut = record(piece_len);
        assert!(cut.graph.nodes().len() > whole.graph.nodes().len(), "{piece_len} cuts nothing");
        let error = relative_l2(&run(device, &cut), &expected);
        assert!(error < 1e-4, "with pieces of {piece_len}, off by {error}");
    }
}

#[test]
fn a_vae_in_bands_gives_the_uncut_result() {
    // Bands of one row, of odd heights, and only at the largest level.
    for (name, task) in [("flux2-klein", Task::Decode([48, 32])), ("z-image", Task::Encode([48, 32]))] {
        let pipeline = open(name);
        assert_cuts_change_nothing(&Device::cpu(), &[1, 11_000, 40_000], |len| {
            pipeline.record(&task, len).unwrap()
        });
    }
}

#[test]
fn a_vae_in_bands_gives_the_uncut_result_on_the_gpu() {
    let (Some(gpu), pipeline) = (Device::gpu(Tier::Portable), open("z-image")) else { return };
    assert_cuts_change_nothing(&gpu, &[20_000], |len| pipeline.record(&Task::Decode([32, 32]), len).unwrap());
}

#[test]
fn a_step_in_pieces_gives_the_uncut_result() {
    for (name, references) in [("flux2-klein", vec![[32, 48]]), ("z-image", vec![])] {
        let pipeline = open(name);
        let texts = [7, 40].map(|tokens| pipeline.denoiser.text_dims(tokens)).into();
        let task = Task::Step { size: [80, 112], references, texts };
        assert_cuts_change_nothing(&Device::cpu(), &[20_000], |len| pipeline.record(&task, len).unwrap());
    }
}

#[test]
fn an_upscaler_in_bands_gives_the_uncut_result() {
    let file = UpscalerFile::open(&image_model("esrgan-x2")).unwrap();
    assert_cuts_change_nothing(&Device::cpu(), &[1, 20_000], |len| file.record([22, 14], len).unwrap());
}

fn activation_bytes(graph: &Graph) -> usize {
    MemoryPlan::for_graph(graph).buffer_bytes(Capacity::default()).sum()
}

#[test]
fn decoding_holds_few_maps_at_a_time() {
    // The largest map has 32 channels.
    let (pipeline, map_bytes) = (open("z-image"), 4 * 32 * 1024 * 1024);
    let maps = |piece_len| {
        let recording = pipeline.record(&Task::Decode([1024; 2]), piece_len).unwrap();
        activation_bytes(&recording.graph) as f64 / map_bytes as f64
    };
    let [whole, in_bands] = [32 << 20, 2 << 20].map(maps);
    // A residual block needs three maps at once. In bands it needs two, since it normalises a band at a time.
    assert!(whole < 3.5 && in_bands < 2.5, "{whole} maps whole, {in_bands} in bands");
}
