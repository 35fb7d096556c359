//! Products of arrays: batched matrix products and convolution.

use pewter_graph::{DType, Result, Rows, Tensor, Window};
use serde::Serialize;

use super::array::{Array, Walk};
use super::rows::ELEMENT_WORK;
use super::{Bindings, Epilogue, Lowering};
use crate::dispatch::Work;
use crate::tuning::FEW_ROWS;
use crate::{GemmTile, Tier};

/// The tile of `kernels/matmul/matmul_row.wgsl`.
const ROW_TILE: GemmTile = GemmTile::new([1, 32, 128], [1, 1]);

/// `[m, k]` by `[k, n]`, `matrices` times. Each array has two batch axes and then those of its matrix.
struct Gemm {
    sizes: [usize; 3],
    matrices: usize,
    /// The size of the second batch axis.
    inner_batch: usize,
    /// `a`, `b`, any addend, the epilogue's operands, and the result.
    arrays: Vec<Array>,
    /// Present for a convolution.
    window: Option<Filter>,
}

#[derive(Clone, Copy, Serialize)]
struct Filter {
    rows: usize,
    columns: usize,
    stride: [usize; 2],
}

/// The parameters of `kernels/matmul/matmul.wgsl`, which all three kernels use.
#[derive(Serialize)]
struct Matmul<'a> {
    a: Side,
    b: Side,
    /// Those that meet the finished sums.
    arrays: &'a [Array],
    window: Option<Filter>,
    tile: GemmTile,
    /// Without a ragged last round, loads need no check along k, which is worth a tenth.
    whole_rounds: bool,
}

#[derive(Serialize)]
struct Side {
    #[serde(flatten)]
    array: Array,
    /// Its vectors run along k.
    along_k: bool,
    /// Its 16-bit elements are loaded eight at a time.
    packed: bool,
}

impl Lowering<'_> {
    pub(super) fn matmul(
        &mut self,
        [a, b]: [Tensor; 2],
        alpha: f32,
        (addend, beta): (Option<Tensor>, f32),
        epilogue: &Epilogue,
        out: Tensor,
    ) -> Result<()> {
        self.begin("matmul");
        let axes = self.graph.info(out).shape.axes();
        let size = |tensor: Tensor, from_end: usize| {
            let dims = self.graph.info(tensor).shape.fixed_dims().unwrap_or_default();
            dims[dims.len() - from_end]
        };
        let sizes = [size(a, 2), size(b, 1), size(a, 1)];
        let arrays =
            self.arrays(&epilogue.after(&[("a", Some(a)), ("b", Some(b)), ("addend", addend)]), out)?;
        for walk in Walk::over(&axes[..axes.len() - 2], &arrays, 2) {
            let (matrices, inner_batch) = (walk.size(0) * walk.size(1), walk.size(1));
            let gemm = Gemm { sizes, matrices, inner_batch, arrays: walk.arrays, window: None };
            self.gemm(gemm, epilogue, Bindings::sliced().float("alpha", alpha).float("beta", beta));
        }
        Ok(())
    }

    pub(super) fn conv2d(
        &mut self,
        [x, weight]: [Tensor; 2],
        bias: Option<Tensor>,
        window: Window,
        epilogue: &Epilogue,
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
        let operands = self.operands(epilogue, 4)?.into_iter().map(|array| Array { like_out: true, ..array });
        let results = operands.chain([self.array("out", out, 4)?.written()]);
        arrays.extend(results.map(|array| with(array, [0, filters * pixels, pixels, 1])));
        let bindings =
            Bindings::sliced().index("height", height).index("width", width).index("out_width", out_width);
        let bindings = bindings.index("top", window.before[0]).index("left", window.before[1]);
        let window = Some(Filter { rows, columns, stride: window.stride });
        self.gemm(
            Gemm { sizes: [filters, pixels, depth], matrices: batch, inner_batch: batch, arrays, window },
            epilogue,
            bindings,
        );
        Ok(())
    }

    fn gemm(
        &mut self,
        Gemm { sizes: [m, n, k], matrices, inner_batch, mut arrays, window }: Gemm,
        epilogue: &Epilogue,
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
            Side { array: operand.clone(), along_k, packed }
        };
        let (a, b) = (side(0, m, 3), side(1, n, 2));
        arrays[2..].iter_mut().for_each(|array| array.quads = array.is_aligned(n, 4));
        let detail = format!(
            "{}{} by {}",
            if window.is_some() { "conv " } else { "" },
            arrays[0].dtype,
            arrays[1].dtype
        );
        let whole_rounds =
            units.is_some() && k.is_multiple_of(tile.depth) && (a.array.quads || b.array.quads);
        let parameters = Matmul { a, b, arrays: &arrays[2..], window, tile, whole_rounds };
        let parameters = (parameters, units.map(|units| self.matrix_units(units)), epilogue);
        let template = match units {
            Some(_) => "matmul_matrix",
            None if by_row => "matmul_row",
            None => "matmul_portable",
        };
        let bindings =
            bindings.arrays(&arrays).index("m", m).index("n", n).index("k", k).index("size_1", inner_batch);
        let groups = matrices * m.div_ceil(tile.rows) * n.div_ceil(tile.columns);
        self.emit(template, &detail, bindings, parameters, move |_| [groups, 1, 1]).work =
            Work::Each(Rows::Fixed(groups), tile.rows.max(ELEMENT_WORK) * tile.columns * k);
    }
}
