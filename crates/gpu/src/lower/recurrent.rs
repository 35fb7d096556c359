//! The ops whose state lies in a slot, and the copies of slots.

use pewter_graph::{CausalConv, Delta, Result, Rows, Scan, ScanSizes, Tensor};
use serde::Serialize;

use super::{Bindings, Lowering, Operand};
use crate::dispatch::{Resource, Work};
use crate::footprint::unit_bytes;
use crate::shader::float;
use crate::step_data::StepSizes;

const THREADS: usize = 256;
/// What a thread copies of a slot.
const THREAD_BYTES: usize = 16;
/// Heads in a workgroup, before and after the scan.
const BANDS: usize = 8;
const SCANNED_COLUMNS: usize = 32;
/// The rows of a matrix in a workgroup of the selective scan.
const SCANNED_ROWS: usize = 16;
/// An entry of a matrix takes four multiplications, far from the rate of a matrix product.
const ENTRY_WORK: usize = 32;

/// For `convolution.wgsl`.
#[derive(Serialize)]
struct Convolved {
    x: Operand,
    channels: usize,
    convolution: Option<Convolution>,
    /// The result of the kernel that includes it, and that kernel's threads.
    out: Operand,
    threads: usize,
}

#[derive(Serialize)]
struct Convolution {
    kernel_size: usize,
    bias: bool,
    silu: bool,
}

/// For `delta.wgsl`. The names are those of [`Delta`], and numbers are WGSL literals.
#[derive(Serialize)]
struct DeltaRule {
    #[serde(flatten)]
    qkv: Convolved,
    z: Operand,
    a: Operand,
    b: Operand,
    heads: usize,
    key_heads: usize,
    size: usize,
    tiled: bool,
    eps: String,
    length_eps: String,
}

/// For `selective_scan.wgsl`. The names are those of [`Scan`].
#[derive(Serialize)]
struct Scanned {
    xbc: Operand,
    z: Operand,
    dt: Operand,
    heads: usize,
    head_dim: usize,
    groups: usize,
    state_size: usize,
}

/// For `copy_slots.wgsl`.
#[derive(Serialize)]
struct CopySlots {
    /// The names of its bindings.
    pools: &'static [&'static str],
    threads: usize,
}

impl Lowering<'_> {
    /// Emits the copies for the states of the current nodes, unless earlier nodes have.
    pub(super) fn copy_slots(&mut self) {
        let mut pools = Vec::new();
        for id in self.graph.nodes()[self.nodes.clone()].iter().filter_map(|node| node.op.state()) {
            let state = self.graph.states()[id.index()];
            if state.slot_units() > 0 && self.copied.insert(id) {
                let lens = unit_bytes(state).map(|bytes| state.slot_units() * bytes / THREAD_BYTES);
                pools.extend(
                    [Resource::Keys(id), Resource::Values(id)]
                        .into_iter()
                        .zip(lens)
                        .filter(|&(_, len)| len > 0),
                );
            }
        }
        for pools in pools.chunks(2) {
            self.begin("copy_slots");
            let (names, mut bindings, mut longest) =
                (&["first", "second"][..pools.len()], Bindings::sliced(), 0);
            for (&name, &(pool, len)) in names.iter().zip(pools) {
                (bindings, longest) =
                    (bindings.write(name, pool).index(&format!("{name}_len"), len), len.max(longest));
            }
            let constants = CopySlots { pools: names, threads: THREADS };
            self.emit("copy_slots", "", bindings, constants, move |step| {
                [longest.div_ceil(THREADS), step.copies, 1]
            });
        }
    }

    pub(super) fn causal_conv(&mut self, op: &CausalConv, out: Tensor) -> Result<()> {
        self.begin("causal_conv");
        let (bindings, constants) = self.convolved(op.x, Some(op), out, THREADS)?;
        let bindings = bindings.write("history", Resource::Keys(op.state)).write("out", constants.out);
        let groups = (constants.channels / 4).div_ceil(THREADS);
        self.emit("causal_conv", "", bindings, constants, move |step| [step.tokens, groups, 1]);
        Ok(())
    }

    /// Binds all that `convolution.wgsl` reads but the history.
    fn convolved(
        &mut self,
        x: Tensor,
        op: Option<&CausalConv>,
        out: Tensor,
        threads: usize,
    ) -> Result<(Bindings, Convolved)> {
        let (channels, x, out) = (self.graph.info(x).shape.row_len(), self.operand(x), self.operand(out));
        let (mut bindings, mut convolution) = (Bindings::new().read("x", x), None);
        if let Some(op) = op {
            let (planes, bias) = op.planes(self.graph)?;
            convolution = Some(Convolution {
                kernel_size: planes.len() / channels,
                bias: op.bias.is_some(),
                silu: op.silu,
            });
            bindings = bindings.read("planes", self.words(bytemuck::cast_vec([planes, bias].concat())));
        }
        Ok((bindings, Convolved { x, channels, convolution, out, threads }))
    }

    /// One kernel when decoding, and three otherwise. They also do the `convolution` that makes its `qkv`.
    pub(super) fn gated_delta(
        &mut self,
        op: &Delta,
        convolution: Option<&CausalConv>,
        out: Tensor,
    ) -> Result<()> {
        let Delta { heads, key_heads, size, tiled, .. } = *op;
        let x = convolution.map_or(op.qkv, |convolution| convolution.x);
        let (inputs, qkv) = self.convolved(x, convolution, out, 4 * SCANNED_COLUMNS)?;
        let ([z, a, b], out) = ([op.z, op.a, op.b].map(|tensor| self.operand(tensor)), qkv.out);
        let (eps, length_eps) = (float(op.eps), float(Delta::LENGTH_EPS));
        let constants = &DeltaRule { qkv, z, a, b, heads, key_heads, size, tiled, eps, length_eps };
        let matrices = Resource::Keys(op.state);
        let with_history = |bindings: Bindings, written: bool| match convolution {
            Some(convolution) => bindings.with("history", Resource::Keys(convolution.state), written),
            None => bindings,
        };
        let inputs = inputs.read("weights", self.delta_weights(op)?);
        let gates = inputs.clone().read("a", a).read("b", b);
        let gated = |bindings: Bindings| with_history(bindings, true).read("z", z).write("out", out);
        let work = Work::Each(Rows::Tokens, ENTRY_WORK * heads * size * size);

        self.begin("delta_step");
        let bindings = gated(gates.clone()).write("matrices", matrices);
        self.emit("delta_step", "", bindings, constants, move |step| {
            [step.tokens, heads, usize::from(step.decoding)]
        })
        .work = work;

        self.begin("delta_scan");
        let in_bands = |count: usize| {
            move |step: &StepSizes| [step.tokens, count.div_ceil(BANDS), usize::from(!step.decoding)]
        };
        let prepared = self.scratch(Rows::Tokens, op.channels() + 4 * heads);
        let reads = self.scratch(Rows::Tokens, heads * size);
        let bindings = with_history(gates, false).write("prepared", prepared);
        self.emit("delta_prepare", "", bindings, constants, in_bands(key_heads));
        let bindings =
            Bindings::new().read("prepared", prepared).write("matrices", matrices).write("reads", reads);
        self.emit("delta_scan", "", bindings, constants, move |step| {
            [if step.decoding { 0 } else { step.segments }, heads, size / SCANNED_COLUMNS]
        })
        .work = work;
        self.emit("delta_finish", "", gated(inputs).read("reads", reads), constants, in_bands(heads));
        Ok(())
    }

    pub(super) fn selective_scan(&mut self, op: &Scan, out: Tensor) -> Result<()> {
        self.begin("selective_scan");
        let sizes @ ScanSizes { heads, head_dim, groups, state_size } = op.sizes;
        let [xbc, z, dt, out] = [op.xbc, op.z, op.dt, out].map(|tensor| self.operand(tensor));
        let values = |tensor| self.weight(tensor)?.to_f32();
        let (rate, bias, skip) = (values(op.rate)?, values(op.dt_bias)?, values(op.skip)?);
        let weights = (0..heads).flat_map(|head| [rate[head], bias[head], skip[head], 0.0]).map(f32::to_bits);
        let bindings = Bindings::new().read("xbc", xbc).read("z", z).read("dt", dt).write("out", out);
        let bindings = bindings
            .read("weights", self.words(weights.collect()))
            .write("matrices", Resource::Keys(op.state));
        let constants = Scanned { xbc, z, dt, heads, head_dim, groups, state_size };
        self.emit("selective_scan", "", bindings, constants, move |step| {
            [step.segments, sizes.width() / SCANNED_ROWS, 1]
        })
        .work = Work::Each(Rows::Tokens, ENTRY_WORK * sizes.width() * state_size);
        Ok(())
    }

    /// As `kernels/recurrent/delta.wgsl` describes them.
    fn delta_weights(&mut self, op: &Delta) -> Result<Resource> {
        let values = |tensor| self.weight(tensor)?.to_f32();
        let by_head = values(op.rate)?
            .into_iter()
            .zip(values(op.a_bias)?)
            .flat_map(|(rate, bias)| [rate, bias, 0.0, 0.0]);
        let words = values(op.norm)?.into_iter().chain(by_head).map(f32::to_bits).collect();
        Ok(self.words(words))
    }
}
