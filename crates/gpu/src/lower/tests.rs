//! Translates every kind of kernel that each Mac can be given to MSL. No GPU is needed.

use std::collections::{BTreeSet, HashMap};
use std::sync::{Arc, LazyLock};

use pewter_graph::{
    Activation, Builder, DType, Delta, Function, Graph, Norm, Result, Rope, RopePairs, Rows, Shape, Storage,
    Tensor, Weight, Window,
};
use rayon::prelude::*;

use super::{Target, lower};
use crate::dispatch::Dispatch;
use crate::precompiled::translate::Shader;
use crate::shader::KERNELS;
use crate::{Profile, Tier, Tuning};

fn weight(g: &mut Builder, dtype: DType, dims: &[usize]) -> Result<Tensor> {
    static ZEROS: LazyLock<Arc<dyn Storage>> = LazyLock::new(|| Arc::new(vec![0u8; 32 << 20]));
    Ok(g.weight(Weight::new("weight", dtype, dims, ZEROS.clone(), 0)?))
}

fn linear(g: &mut Builder, x: Tensor, dtype: DType, width: usize, biased: bool) -> Result<Tensor> {
    let matrix = weight(g, dtype, &[width, g.shape(x).last()])?;
    let bias = biased.then(|| weight(g, DType::F32, &[width])).transpose()?;
    g.linear(x, matrix, bias)
}

fn norm(g: &mut Builder, x: Tensor) -> Result<Tensor> {
    let scale = weight(g, DType::F32, &[g.shape(x).last()])?;
    g.rms_norm(x, scale, 1e-5)
}

/// An embedding and each form of product: of several types with a bias, gated, and with a residual.
/// The last has rows too long to be staged at once.
fn products(dtype: DType, width: usize) -> Result<Graph> {
    let mut g = Builder::new();
    let table = weight(&mut g, dtype, &[64, width])?;
    let x = g.embed(table)?;
    let normed = norm(&mut g, x)?;
    let parts = [linear(&mut g, normed, dtype, 64, true)?, linear(&mut g, normed, DType::F16, 64, true)?];
    let product = g.map(Function::Mul, &[parts[0], parts[1]])?;
    g.output(product)?;
    let normed = norm(&mut g, x)?;
    let (gate, up) =
        (linear(&mut g, normed, dtype, 8192, false)?, linear(&mut g, normed, dtype, 8192, false)?);
    let hidden = g.gated(gate, up, Activation::Silu)?;
    let down = linear(&mut g, hidden, dtype, width, false)?;
    let sum = g.add(x, down)?;
    g.output(sum)?;
    Ok(g.finish())
}

fn attention(head_dim: usize, pairs: RopePairs, window: Option<usize>, cache: DType) -> Result<Graph> {
    let mut g = Builder::new();
    let [q, k, v] = [8, 2, 2].map(|heads| g.input(Shape::new(Rows::Tokens, &[heads, head_dim])));
    let rope = Rope { frequencies: vec![0.5; head_dim / 2].into(), pairs, scale: 1.0, axes: None };
    let (q, k) = (norm(&mut g, q)?, norm(&mut g, k)?);
    let (q, k) = (g.rope(q, &rope)?, g.rope(k, &rope)?);
    let state = g.kv_state(2, head_dim)?;
    g.cache_write(k, v, state)?;
    let attended = g.attention(q, state, 0.125, window)?;
    g.output(attended)?;
    g.finish().with_cache_type(cache)
}

/// Gemma 4's and Qwen3.5's kinds of layer.
fn slotted() -> Result<Graph> {
    let mut g = Builder::new();
    let table = weight(&mut g, DType::Q4_0, &[64, 256])?;
    let x = g.host_rows(table)?;
    let [qkv, z, a] = [8192, 4096, 32].map(|width| g.input(Shape::new(Rows::Tokens, &[width])));
    let [convolution, rate, scale] =
        [&[8192, 4][..], &[32], &[128]].map(|dims| weight(&mut g, DType::F32, dims));
    let (convolution, rate, state) = (convolution?, rate?, g.recurrent_state(32, 128, [8192, 4])?);
    let delta = Delta {
        qkv,
        z,
        a,
        b: a,
        convolution,
        rate,
        a_bias: rate,
        norm: scale?,
        eps: 1e-6,
        key_heads: 16,
        tiled: true,
        state,
    };
    let read = g.gated_delta(delta)?;
    let gate = linear(&mut g, read, DType::Q4_0, 256, false)?;
    let gated = g.gated(gate, x, Activation::GeluTanh)?;

    let (head, ring) = (g.reshape(gated, &[1, 256])?, g.ring_state(1, 256, 512)?);
    g.cache_write(head, head, ring)?;
    let wanted = g.select_outputs(head)?;
    let axes = Some([1; 32].into());
    let q =
        g.rope(wanted, &Rope { frequencies: [0.5; 32].into(), pairs: RopePairs::Halves, scale: 1.0, axes })?;
    let attended = g.attention(q, ring, 1.0, Some(512))?;
    g.output(attended)?;
    Ok(g.finish())
}

fn rows_and_sampling() -> Result<Graph> {
    let mut g = Builder::new();
    let [a, b] = [0, 1].map(|_| g.input(Shape::new(Rows::Tokens, &[50_000])));
    let (gated, copy) = (g.gated(a, b, Activation::Silu)?, g.copy(b)?);
    let sum = g.add(gated, copy)?;
    let normed = norm(&mut g, sum)?;
    let (part, scale) = (g.narrow(a, 1, 0, 2560)?, weight(&mut g, DType::F32, &[2560])?);
    g.norm(part, Norm { shift: Some(part), ..Norm::rms(Some(scale), 1e-6) })?;
    let logits = g.select_outputs(normed)?;
    let sampled = g.sample(logits)?;
    g.output(sampled)?;
    Ok(g.finish())
}

/// Each op over arrays. With a `width` that is odd, they move single elements.
fn arrays(dtype: DType, width: usize) -> Result<Graph> {
    let mut g = Builder::new();
    let mut slots = 0..;
    let mut array = |g: &mut Builder, dtype: DType, dims: &[usize]| {
        g.outside(slots.next().unwrap_or(0), dtype, dims, &Shape::fixed(dims).dense_strides(), 0)
    };
    let [x, y] = [(); 2].map(|()| array(&mut g, dtype, &[2, 4, width, width]));
    let (matrix, vector) = (array(&mut g, dtype, &[width, width]), array(&mut g, dtype, &[width]));
    let (filter, channels) = (array(&mut g, dtype, &[4, 4, 3, 3]), array(&mut g, dtype, &[4]));
    let (half, turns) = (array(&mut g, DType::F16, &[width, width]), array(&mut g, DType::F32, &[width, 16]));
    let (planes, ids) = (array(&mut g, dtype, &[2, 4, width]), array(&mut g, DType::U32, &[5]));

    use Activation::*;
    for activation in [Silu, Gelu, GeluTanh, Sigmoid, Tanh, LeakyRelu(0.2)] {
        g.map(Function::Activate(activation), &[x])?;
    }
    g.copy(x)?;
    g.map(Function::AddProduct, &[x, vector, y])?;
    g.map(Function::Clamp, &[x, vector, y])?;
    g.softmax(x)?;
    let affine = |both: Tensor| Norm { centred: true, shift: Some(both), ..Norm::rms(Some(both), 1e-5) };
    g.norm(x, affine(vector))?;
    g.group_norm(planes, 2, affine(channels))?;
    g.matmul(x, y, 1.0, Some((vector, 1.0)))?;
    let across = g.outside(0, dtype, &[width, width], &[1, width], 0);
    g.matmul(across, half, 1.0, None)?;
    g.conv2d(x, filter, Some(channels), Window { stride: [2, 1], before: [1; 2], after: [1; 2] })?;
    g.attend([x, y, y], Some(vector), 1.0, true)?;
    g.rotate(x, turns, turns, RopePairs::Adjacent)?;
    g.rotate(x, turns, turns, RopePairs::Halves)?;
    g.gather(matrix, ids)?;
    let table = weight(&mut g, if width.is_multiple_of(32) { DType::Q8_0 } else { dtype }, &[width, width])?;
    let row = array(&mut g, dtype, &[1, width]);
    g.linear(matrix, table, Some(vector))?;
    g.linear(row, table, None)?;
    g.matmul(row, matrix, 1.0, None)?;
    g.matmul(row, across, 1.0, None)?;
    let query = array(&mut g, dtype, &[2, 4, 1, width]);
    g.attend([query, x, y], None, 1.0, false)?;
    g.gather(table, ids)?;
    Ok(g.finish())
}

fn graphs() -> Result<Vec<Graph>> {
    let whole_units = DType::WEIGHTS.map(|dtype| products(dtype, 512));
    let ragged = [DType::F32, DType::F16, DType::BF16].map(|dtype| products(dtype, 70));
    let adjacent = [64, 80, 256].map(|head_dim| attention(head_dim, RopePairs::Adjacent, None, DType::F16));
    let halves = [(128, DType::F16), (128, DType::Q8_0), (512, DType::Q8_0)]
        .map(|(head_dim, cache)| attention(head_dim, RopePairs::Halves, Some(1024), cache));
    let arrays = [(DType::F32, 256), (DType::F16, 67), (DType::BF16, 128), (DType::BF16, 67)]
        .map(|(dtype, width)| arrays(dtype, width));
    let steps = whole_units
        .into_iter()
        .chain(ragged)
        .chain(adjacent)
        .chain(halves)
        .chain([slotted(), rows_and_sampling()]);
    steps.chain(arrays).collect()
}

/// Checks what holds for every kernel, and gives its MSL.
fn translate(dispatch: &Dispatch) -> String {
    let shader = Shader::new(dispatch).unwrap();
    let (Shader { module, info, name, .. }, label) = (&shader, &dispatch.label);
    let shared: Vec<u32> = (module.global_variables.iter())
        .filter(|(handle, variable)| {
            variable.space == naga::AddressSpace::WorkGroup && !info.get_entry_point(0)[*handle].is_empty()
        })
        .map(|(_, variable)| module.types[variable.ty].inner.size(module.to_ctx()))
        .collect();
    // NVIDIA's driver packs these, and a matrix load from one that is then off 16 bytes gives garbage.
    let aligned = shared.iter().all(|bytes| bytes % 16 == 0);
    assert!(aligned || !dispatch.kernel.template.ends_with("_matrix"), "{label} has {shared:?} bytes");
    assert!(
        shared.iter().map(|bytes| bytes.next_multiple_of(16)).sum::<u32>() <= 32 << 10,
        "{label} takes {shared:?} bytes of workgroup memory"
    );
    assert!(shader.workgroup_size().iter().product::<u32>() <= 256, "{label}");

    let msl = shader.msl().unwrap();
    let (arguments, body) =
        msl.split_once(&format!("kernel void {name}(")).unwrap().1.split_once(") {\n").unwrap();
    assert!(msl.starts_with("// language: metal2.4\n") && !msl.contains("_mslBufferSizes"), "{msl}");
    assert!(
        arguments.trim().lines().all(|line| line.contains("[[") && !line.contains("threadgroup ")),
        "{arguments}"
    );
    assert_eq!(
        body.lines().filter(|line| line.starts_with("    threadgroup ")).count(),
        shared.len(),
        "{body}"
    );
    let first = usize::from(!dispatch.params.is_empty());
    let is_params =
        |line: &str| first == 1 && line.contains("constant Params& p") && line.contains("[[buffer(0)]]");
    assert_eq!(arguments.lines().filter(|line| is_params(line)).count(), first, "{arguments}");
    for line in arguments.lines().filter(|line| line.contains("[[buffer(") && !is_params(line)) {
        let bound = |(slot, binding): (usize, &crate::dispatch::Binding)| {
            line.contains(&format!("& {}", binding.name)) && line.contains(&format!("[[buffer({slot})]]"))
        };
        assert!((first..).zip(&dispatch.bindings).any(bound), "{label}: {line}");
    }
    msl
}

#[test]
fn each_mac_gets_only_the_metal_that_it_has() {
    let graphs = graphs().unwrap();
    let mut translated: HashMap<String, String> = HashMap::new();
    for profile in Profile::ALL {
        let (caps, apple) = (profile.caps(), profile.to_string() == "apple-m1");
        let mut templates = BTreeSet::new();
        let tiers = Tier::ALL.into_iter().filter(|&tier| tier <= caps.tier());
        for (tier, repack) in tiers.flat_map(|tier| [(tier, false), (tier, true)]) {
            let mut target = Target::new(&caps, Some(tier));
            target.tuning.repack = repack;
            let dispatches = graphs.iter().flat_map(|graph| lower(graph, &target).unwrap().dispatches);
            // A measurement may choose any option.
            let measured = products(DType::Q4_K, 4096).unwrap();
            let options =
                (1..Tuning::MOST_OPTIONS).filter(|_| repack && tier == caps.tier()).flat_map(|unmeasured| {
                    let tuning = Tuning { unmeasured, ..target.tuning.clone() };
                    lower(&measured, &Target { tuning, ..target.clone() }).unwrap().dispatches
                });
            let dispatches = dispatches.chain(options);
            let dispatches: HashMap<_, _> =
                dispatches.map(|dispatch| (dispatch.kernel.key(), dispatch)).collect();
            let new = dispatches.par_iter().filter(|(key, _)| !translated.contains_key(*key));
            let new: Vec<_> = new.map(|(key, dispatch)| (key.clone(), translate(dispatch))).collect();
            translated.extend(new);

            for (key, Dispatch { label, kernel, .. }) in &dispatches {
                let (msl, what) = (&translated[key], format!("{label} for {profile} at the {tier} tier"));
                let matrices = [
                    "simdgroup_half",
                    "simdgroup_float",
                    "simdgroup_matrix",
                    "simdgroup_load",
                    "simdgroup_multiply",
                ];
                assert!(!msl.contains("bfloat"), "{what}");
                if apple
                    && tier == Tier::Matrix
                    && [
                        "matmul_portable",
                        "matmul_matrix",
                        "gemm_matrix",
                        "attend_matrix",
                        "attention_matrix",
                    ]
                    .contains(&kernel.template)
                {
                    assert!(msl.contains("simdgroup_half8x8"), "{what}");
                } else {
                    assert!(!matrices.iter().any(|word| msl.contains(word)), "{what}");
                }
                if tier == Tier::Portable {
                    assert!(
                        !["simd_", "simdgroup", "quad_shuffle"].iter().any(|word| msl.contains(word)),
                        "{what}"
                    );
                }
                templates.insert(kernel.template);
            }
        }
        let unused: Vec<_> =
            KERNELS.iter().map(|kernel| kernel.0).filter(|name| !templates.contains(name)).collect();
        assert_eq!(
            unused,
            if apple {
                &[][..]
            } else {
                &["attend_matrix", "attention_matrix", "gemm_matrix", "matmul_matrix", "to_halves"]
            },
            "{profile}"
        );
    }
    println!("translated {} kernels", translated.len());
}

/// Neither a Mac nor a software driver has these, and they have the most tiles.
#[test]
fn matrices_of_16_have_no_more_options_than_tests_try() {
    let mut caps =
        Profile::ALL.map(Profile::caps).into_iter().find(|caps| caps.matrices().is_some()).unwrap();
    caps.workgroup_memory_bytes = 48 << 10;
    let (tuning, matrices) = (Tuning::for_device(&caps), crate::Matrices { side: 16, width: 32 });
    let tiles = |rows| tuning.tiles(&caps, matrices, rows, 4096).len();
    assert_eq!((1..=512).map(tiles).max(), Some(Tuning::MOST_OPTIONS));
}
