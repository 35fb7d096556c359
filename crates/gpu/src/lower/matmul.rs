//! Products of arrays: batched matrix products and convolution.

use minijinja::value::Serde;
use minijinja::{Value, context};
use pewter_graph::{DType, Result, Rows, Tensor, Window};

use super::array::{Array, Walk};
use super::rows::ELEMENT_WORK;
use super::{Bindings, Lowering};
use crate::dispatch::Work;
use crate::tuning::FEW_ROWS;
use crate::{GemmTile, Tier};

/// That of `kernels/matmul/matmul_row.wgsl`.
const ROW_TILE: GemmTile = GemmTile::new([1, 32, 128], [1, 1]);

/// `[m, k]` by `[k, n]`, `matrices` times. Each array has two batch axes and then those of its matrix.
struct Gemm {
    sizes: [usize; 3],
    matrices: usize,
    /// Of the second batch axis.
    inner_batch: usize,
    /// `a`, `b`, the addend if there is one, and the result.
    arrays: Vec<Array>,
    /// Present for a convolution.
    window: Option<Value>,
}

impl Lowering<'_> {
    pub(super) fn matmul(
        &mut self,
        [a, b]: [Tensor; 2],
        alpha: f32,
        (addend, beta): (Option<Tensor>, f32),
        out: Tensor,
    ) -> Result<()> {
        self.begin("matmul");
        let axes = self.graph.info(out).shape.axes();
        let size = |tensor: Tensor, from_end: usize| {
            let dims = self.graph.info(tensor).shape.fixed_dims().unwrap_or_default();
            dims[dims.len() - from_end]
        };
        let sizes = [size(a, 2), size(b, 1), size(a, 1)];
        let arrays = self.arrays(&[("a", Some(a)), ("b", Some(b)), ("addend", addend)], out)?;
        for walk in Walk::over(&axes[..axes.len() - 2], &arrays, 2) {
            let (matrices, inner_batch) = (walk.size(0) * walk.size(1), walk.size(1));
            let gemm = Gemm { sizes, matrices, inner_batch, arrays: walk.arrays, window: None };
            self.gemm(gemm, Bindings::sliced().float("alpha", alpha).float("beta", beta));
        }
        Ok(())
    }

    pub(super) fn conv2d(
        &mut self,
        [x, weight]: [Tensor; 2],
        bias: Option<Tensor>,
        window: Window,
        out: Tensor,
    ) -> Result<()> {
        self.begin("conv2d");
        let ([batch, channels, height, width], [filters, _, rows, columns]) =
            (self.dims(x)?, self.dims(weight)?);
        let [_, _, out_height, out_width] = self.dims(out)?;
        let (pixels, depth, plane) = (out_height * out_width, channels * rows * columns, height * width);
        let with = |array: Array, strides: [usize; 4]| Array { strides: strides.into(), ..array };
        let mut arrays = vec![
            with(self.array("a", weight, 4)?, [0, 0, depth, 1]),
            with(self.array("b", x, 4)?, [0, channels * plane, plane, 1]),
        ];
        if let Some(bias) = bias {
            let bias = self.array("addend", bias, 1)?;
            arrays.push(with(bias.clone(), [0, 0, bias.strides[0], 0]));
        }
        arrays.push(with(self.array("out", out, 4)?.written(), [0, filters * pixels, pixels, 1]));
        let bindings =
            Bindings::sliced().index("height", height).index("width", width).index("out_width", out_width);
        let bindings = bindings.index("top", window.before[0]).index("left", window.before[1]);
        let window = Some(context! { rows, columns, stride => window.stride.to_vec() });
        self.gemm(
            Gemm { sizes: [filters, pixels, depth], matrices: batch, inner_batch: batch, arrays, window },
            bindings,
        );
        Ok(())
    }

    fn gemm(
        &mut self,
        Gemm { sizes: [m, n, k], matrices, inner_batch, mut arrays, window }: Gemm,
        bindings: Bindings,
    ) {
        let (caps, tuning) = (&self.target.caps, &self.target.tuning);
        let exact = arrays[..2].iter().all(|operand| operand.dtype == DType::F32);
        let by_row = m <= FEW_ROWS && window.is_none();
        let units = caps.matrices().filter(|_| self.tier == Tier::Matrix && !exact && !by_row);
        let tile =
            if by_row { ROW_TILE } else { tuning.gemm_tile(caps, units, window.is_some(), [m, n, matrices]) };

        let mut side = |index: usize, len: usize, k_axis: usize| {
            let (operand, other_axis) = (&mut arrays[index], 5 - k_axis);
            let gathered = index == 1 && window.is_some();
            let lies_along_k = len == 1 || k > 1 && operand.strides[k_axis] <= operand.strides[other_axis];
            let along_k = !gathered && lies_along_k || index == 0 && (by_row || window.is_some());
            let (order, columns) =
                if along_k { ([0, 1, other_axis, k_axis], k) } else { ([0, 1, k_axis, other_axis], len) };
            *operand = operand.clone().along(&order);
            operand.quads = !gathered && operand.is_aligned(columns, 4);
            let packed = units.is_some()
                && operand.quads
                && operand.dtype != DType::F32
                && operand.is_aligned(columns, 8);
            context! { along_k, packed, ..operand.describe() }
        };
        let (a, b) = (side(0, m, 3), side(1, n, 2));
        arrays[2..].iter_mut().for_each(|array| array.quads = array.is_aligned(n, 4));
        let (addend, out) =
            ((arrays.len() == 4).then(|| arrays[2].describe()), arrays[arrays.len() - 1].describe());
        let detail = format!(
            "{}{} by {}",
            if window.is_some() { "conv " } else { "" },
            arrays[0].dtype,
            arrays[1].dtype
        );
        let constants = context! { a, b, addend, out, window, tile => Serde(tile) };
        let (template, constants) = match units {
            Some(units) => {
                let (side, width, vector_tiles) = (units.side, units.width, tuning.packed_halves);
                // Without a ragged last round, loads need no check along k, which is worth a tenth.
                let whole_rounds =
                    k.is_multiple_of(tile.depth) && arrays[..2].iter().any(|operand| operand.quads);
                (
                    "matmul_matrix",
                    context! { needs_matrices => true, whole_rounds, side, width, vector_tiles, ..constants },
                )
            }
            None if by_row => ("matmul_row", constants),
            None => ("matmul_portable", constants),
        };
        let bindings =
            bindings.arrays(&arrays).index("m", m).index("n", n).index("k", k).index("size_1", inner_batch);
        let groups = matrices * m.div_ceil(tile.rows) * n.div_ceil(tile.columns);
        self.emit(template, &detail, bindings, constants, move |_| [groups, 1, 1]).work =
            Work::Each(Rows::Fixed(groups), tile.rows.max(ELEMENT_WORK) * tile.columns * k);
    }
}
