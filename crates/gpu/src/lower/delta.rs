//! The gated delta rule: one kernel when decoding, and three otherwise.

use minijinja::context;
use pewter_graph::{Delta, Result, Rows, State, Tensor};

use super::{Bindings, Lowering};
use crate::dispatch::{Resource, Work};
use crate::shader::float;
use crate::step_data::StepSizes;

/// Heads in a workgroup, before and after the scan.
const BANDS: usize = 8;
const SCANNED_COLUMNS: usize = 32;
/// An entry of a matrix takes four multiplications, far from the rate of a matrix product.
const ENTRY_WORK: usize = 32;

impl Lowering<'_> {
    pub(super) fn gated_delta(&mut self, op: &Delta, out: Tensor) -> Result<()> {
        let state @ State { kv_heads: heads, head_dim: size, .. } = self.graph.states()[op.state.index()];
        let (key_heads, convolution) = (op.key_heads, self.weight(op.convolution)?);
        let [qkv, z, a, b, out] = [op.qkv, op.z, op.a, op.b, out].map(|tensor| self.operand(tensor));
        let constants = context! {
            qkv, z, a, b, out, heads, key_heads, size,
            kernel_size => convolution.columns(),
            tiled => op.tiled,
            eps => float(op.eps),
            length_eps => float(Delta::LENGTH_EPS),
            threads => 4 * SCANNED_COLUMNS,
        };
        let (matrices, history) = (Resource::Keys(op.state), Resource::Values(op.state));
        let inputs = Bindings::new().read("weights", self.delta_weights(op)?).read("qkv", qkv);
        let gates = inputs.clone().read("a", a).read("b", b);
        let gated = |bindings: Bindings| bindings.write("history", history).read("z", z).write("out", out);
        let work = Work::Each(Rows::Tokens, ENTRY_WORK * state.matrices_len());

        self.begin("delta_step");
        let bindings = gated(gates.clone()).write("matrices", matrices);
        self.emit("delta_step", "", bindings, constants.clone(), move |step| {
            [step.tokens, heads, usize::from(step.decoding)]
        })
        .work = work;

        self.begin("delta_scan");
        let in_bands = |count: usize| {
            move |step: &StepSizes| [step.tokens, count.div_ceil(BANDS), usize::from(!step.decoding)]
        };
        let prepared = self.scratch(Rows::Tokens, convolution.rows() + 4 * heads);
        let reads = self.scratch(Rows::Tokens, heads * size);
        let bindings = gates.read("history", history).write("prepared", prepared);
        self.emit("delta_prepare", "", bindings, constants.clone(), in_bands(key_heads));
        let bindings =
            Bindings::new().read("prepared", prepared).write("matrices", matrices).write("reads", reads);
        self.emit("delta_scan", "", bindings, constants.clone(), move |step| {
            [if step.decoding { 0 } else { step.segments }, heads, size / SCANNED_COLUMNS]
        })
        .work = work;
        self.emit("delta_finish", "", gated(inputs).read("reads", reads), constants, in_bands(heads));
        Ok(())
    }

    /// As `kernels/recurrent/delta.wgsl` describes them.
    fn delta_weights(&mut self, op: &Delta) -> Result<Resource> {
        let values = |tensor| self.weight(tensor)?.to_f32();
        let (by_channel, kernel_size) = (values(op.convolution)?, self.weight(op.convolution)?.columns());
        let by_tap = (0..kernel_size).flat_map(|tap| by_channel[tap..].iter().step_by(kernel_size).copied());
        let by_head = values(op.rate)?
            .into_iter()
            .zip(values(op.a_bias)?)
            .flat_map(|(rate, bias)| [rate, bias, 0.0, 0.0]);
        let words = by_tap.chain(values(op.norm)?).chain(by_head).map(f32::to_bits).collect();
        Ok(self.words(words))
    }
}
