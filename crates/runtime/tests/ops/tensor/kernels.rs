//! A caller's own WGSL.

use pewter_runtime::ErrorKind;
use pewter_runtime::tensor::{DType, bf16};

use super::devices::{counter, counting, cpu, fails, gpu, refused, values};

const AXPY: &str = "
struct Parameters { factor: f32, count: u32 }
var<immediate> p: Parameters;
@group(0) @binding(0) var<storage> x: array<f32>;
@group(0) @binding(1) var<storage, read_write> y: array<f32>;

@compute @workgroup_size(4)
fn axpy(@builtin(global_invocation_id) id: vec3<u32>) {
    if id.x < p.count {
        y[id.x] += p.factor * x[id.x];
    }
}";

#[test]
fn a_kernel_runs_in_order_among_ops_with_its_parameters() {
    let Some(gpu) = gpu() else { return };
    let (axpy, x) = (gpu.kernel(AXPY, "axpy").unwrap(), counter(&gpu, &[6]));
    gpu.wait().unwrap();
    let (before, batch) = (gpu.stats(), gpu.batch());
    let y = gpu.add(&x, &x).unwrap();
    axpy.dispatch(&[&x, &y], &[0.5f32.to_bits(), 6], [2, 1, 1]).unwrap();
    axpy.dispatch(&[&x, &y], &[10f32.to_bits(), 3], [2, 1, 1]).unwrap();
    let sum = gpu.add(&y, &x).unwrap();
    batch.end().unwrap();
    let after = gpu.stats();
    assert_eq!((after.submissions - before.submissions, after.dispatches - before.dispatches), (1, 4));
    assert_eq!(values(&sum), [0.0, 13.5, 27.0, 10.5, 14.0, 17.5]);
}

#[test]
fn a_kernel_sees_its_grid_and_no_more_of_a_tensor_than_it_was_given() {
    let Some(gpu) = gpu() else { return };
    let wgsl = "
        @group(0) @binding(0) var<storage, read_write> out: array<f32>;
        @compute @workgroup_size(1)
        fn number(@builtin(workgroup_id) id: vec3<u32>) {
            out[id.x + 2u * id.y + 6u * id.z] = f32(1000u * arrayLength(&out) + 100u * id.z + 10u * id.y + id.x);
        }";
    let (kernel, out) = (gpu.kernel(wgsl, "number").unwrap(), counter(&gpu, &[16]));
    kernel.dispatch(&[&out.slice(0, ..12).unwrap()], &[], [2, 3, 2]).unwrap();
    let expected = [0, 1, 10, 11, 20, 21, 100, 101, 110, 111, 120, 121].map(|place| (12_000 + place) as f32);
    assert_eq!(values(&out), [&expected[..], &counting(16)[12..]].concat());

    let (x, y) = (counter(&gpu, &[4]), counter(&gpu, &[64]));
    let parameters = [1f32.to_bits(), 64];
    gpu.kernel(AXPY, "axpy")
        .unwrap()
        .dispatch(&[&x, &y.slice(0, ..16).unwrap()], &parameters, [16, 1, 1])
        .unwrap();
    assert_eq!(values(&y)[16..], counting(64)[16..]);
}

#[test]
fn halves_lie_two_to_a_word() {
    let Some(gpu) = gpu() else { return };
    let wgsl = "
        @group(0) @binding(0) var<storage> x: array<u32>;
        @group(0) @binding(1) var<storage, read_write> y: array<u32>;
        @compute @workgroup_size(2)
        fn main(@builtin(local_invocation_index) i: u32) {
            y[i] = pack2x16float(bitcast<vec2<f32>>(vec2(x[i] << 16u, x[i] & 0xffff0000u)) + 1.0);
        }";
    let (x, y) = (
        gpu.tensor(&[1.0, 2.0, 3.0].map(bf16::from_f32), &[3]).unwrap(),
        gpu.zeros(DType::F16, &[3]).unwrap(),
    );
    gpu.kernel(wgsl, "main").unwrap().dispatch(&[&x, &y], &[], [1; 3]).unwrap();
    assert_eq!(values(&y), [2.0, 3.0, 4.0]);
}

#[test]
fn a_compile_error_comes_back_as_text() {
    fails(cpu().kernel(AXPY, "axpy"), ErrorKind::Unsupported, &["CPU"]);
    let Some(gpu) = gpu() else { return };
    let large = "factor: f32, count: u32, more: mat4x4<f32>, yet_more: mat4x4<f32>";
    for (right, wrong, parts) in [
        ("p.factor *", "p.fector *", &["fector", ":10:"][..]),
        ("p.factor *", "p.count *", &[":10:"]),
        ("y[id.x] +=", "x[id.x] +=", &[":10:"]),
        ("fn axpy", "fn other", &["axpy"]),
        ("@group(0) @binding(1)", "@group(1) @binding(1)", &["group"]),
        ("var<storage> x: array<f32>", "var<uniform> x: vec4<f32>", &["storage"]),
        ("factor: f32, count: u32", large, &["128"]),
        ("workgroup_size(4)", "workgroup_size(4096)", &["4096"]),
    ] {
        println!("with {wrong}");
        fails(gpu.kernel(&AXPY.replace(right, wrong), "axpy"), ErrorKind::Compile, parts);
    }
    fails(gpu.kernel("", "main"), ErrorKind::Compile, &["main"]);
    gpu.kernel(AXPY, "axpy").unwrap();
    assert_eq!(values(&counter(&gpu, &[4])), counting(4));
}

#[test]
fn a_dispatch_that_does_not_suit_is_refused_and_harms_nothing() {
    let Some(gpu) = gpu() else { return };
    let (axpy, x, y) = (gpu.kernel(AXPY, "axpy").unwrap(), counter(&gpu, &[4, 2]), counter(&gpu, &[8]));
    let (parameters, grid) = ([1f32.to_bits(), 8], [2, 1, 1]);
    let _batch = gpu.batch();
    axpy.dispatch(&[&x, &y], &parameters, grid).unwrap();

    refused(axpy.dispatch(&[&x], &parameters, grid), &["2", "1"]);
    refused(axpy.dispatch(&[&x, &y, &x], &parameters, grid), &["2", "3"]);
    refused(axpy.dispatch(&[&x, &y], &[0; 1], grid), &["2", "1"]);
    refused(axpy.dispatch(&[&x, &y], &[0; 3], grid), &["2", "3"]);
    for grid in [[0, 1, 1], [1, 65_536, 1]] {
        refused(axpy.dispatch(&[&x, &y], &parameters, grid), &[&format!("{grid:?}")]);
    }
    let odd_halves = gpu.zeros(DType::F16, &[8]).unwrap().slice(0, ..3).unwrap();
    for (tensor, part) in [
        (y.clone(), "read"),
        (y.slice(0, ..4).unwrap(), "read"),
        (x.slice(0, 1..).unwrap(), "copy it"),
        (x.transpose(0, 1).unwrap(), "copy it"),
        (odd_halves, "copy it"),
        (counter(&cpu(), &[8]), "cpu"),
        (gpu.weight(&counting(8), &[8]).unwrap().reshape(&[8]).unwrap(), "weight"),
    ] {
        refused(axpy.dispatch(&[&tensor, &y], &parameters, grid), &[part]);
    }
    let fixed = gpu.kernel(&AXPY.replace("x: array<f32>", "x: array<f32, 100>"), "axpy").unwrap();
    refused(fixed.dispatch(&[&x, &y], &parameters, grid), &["400", "32"]);
    if let Ok(_mapped) = x.map::<f32>() {
        refused(axpy.dispatch(&[&x, &y], &parameters, grid), &["mapped"]);
    }
    assert_eq!(values(&y), [0.0, 2.0, 4.0, 6.0, 8.0, 10.0, 12.0, 14.0]);
}
