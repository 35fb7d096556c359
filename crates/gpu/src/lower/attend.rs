//! Attention over arrays.

use minijinja::{Value, context};
use pewter_graph::{DType, Result, Rows, Tensor};

use super::array::{Array, describe};
use super::rows::ELEMENT_WORK;
use super::{Bindings, Lowering};
use crate::dispatch::Work;
use crate::tuning::FEW_ROWS;
use crate::{Matrices, Tier};

/// Result elements in each span of the portable kernel.
const SPAN: usize = 64;
/// Result elements in a workgroup of the kernel for decode queries.
const DECODE_COLUMNS: usize = 128;
/// The matrix kernel keeps whole heads in registers.
pub const LARGEST_MATRIX_HEAD: usize = 128;

impl Lowering<'_> {
    pub(super) fn attend(
        &mut self,
        [q, k, v]: [Tensor; 3],
        mask: Option<Tensor>,
        (scale, causal): (f32, bool),
        out: Tensor,
    ) -> Result<()> {
        self.begin("attend");
        let ([batch, heads, queries, size], [_, kv_heads, keys, value_size]) = (self.dims(q)?, self.dims(v)?);
        let mut arrays =
            self.arrays(&[("q", Some(q)), ("k", Some(k)), ("v", Some(v)), ("mask", mask)], out)?;
        let columns = |array: &Array| if matches!(array.name, "q" | "k") { size } else { value_size };
        let quads = arrays.iter().all(|array| array.name == "mask" || array.is_aligned(columns(array), 4));
        arrays.iter_mut().for_each(|array| array.quads = quads && array.name != "mask");
        let bindings = Bindings::sliced().arrays(&arrays).float("scale", scale);
        let bindings = bindings.index("queries", queries).index("keys", keys).index("heads", heads);
        // These pairs share a word each, since a kernel has only 32.
        if size.max(value_size) > usize::from(u16::MAX) {
            return Err(self.unsupported(format!("attention with heads of {}", size.max(value_size))));
        }
        let bindings = bindings.index("head_sizes", size << 16 | value_size);
        let bindings = bindings.index("sharing_and_causal", 2 * (heads / kv_heads) + usize::from(causal));

        let (caps, largest) = (&self.target.caps, size.max(value_size));
        let exact = arrays[..3].iter().all(|array| array.dtype == DType::F32);
        let suited = self.tier == Tier::Matrix && quads && !exact && largest <= LARGEST_MATRIX_HEAD;
        let small_groups = self.target.tuning.small_groups;
        let (template, tile, parts, constants) = match caps.matrices().filter(|_| suited) {
            _ if queries <= FEW_ROWS => {
                ("attend_decode", 1, value_size.div_ceil(DECODE_COLUMNS), context! { threads => 256 })
            }
            Some(matrices) => {
                let rows = if small_groups { matrices.side } else { matrices.width.min(16) };
                // More queries share each staged key, where there is room for their scores.
                let roomy =
                    matrices.width == 32 && caps.workgroup_memory_bytes >= 48 << 10 && queries > 4 * rows;
                let tile = rows * if roomy { 8 } else { 4 };
                let scaled = arrays[..3].iter().filter(|array| array.dtype != DType::F16);
                let scaled = Vec::from_iter(scaled.map(|array| array.name));
                ("attend_matrix", tile, 1, context! { scaled, ..self.flash(matrices, rows, tile, largest) })
            }
            None => {
                let (tile, spans) = (if small_groups { 32 } else { 64 }, value_size.div_ceil(SPAN).min(2));
                ("attend_portable", tile, value_size.div_ceil(SPAN * spans), context! { spans })
            }
        };
        let groups = batch * heads * queries.div_ceil(tile) * parts;
        let constants = context! { arrays => describe(&arrays), tile, ..constants };
        self.emit(template, "", bindings, constants, move |_| [groups, 1, 1]).work =
            Work::Each(Rows::Fixed(groups), tile.max(ELEMENT_WORK) * keys * (size + value_size / parts));
        Ok(())
    }

    /// For `kernels/attention/flash.wgsl`, with `rows` of a workgroup's `tile` queries in each subgroup.
    pub(super) fn flash(
        &self,
        Matrices { side, width }: Matrices,
        rows: usize,
        tile: usize,
        head: usize,
    ) -> Value {
        let (size, vector_tiles) = (head.next_multiple_of(32), self.target.tuning.packed_halves);
        context! { needs_matrices => true, side, width, rows, tile, size, vector_tiles }
    }
}
