//! Matrix products. Each is lowered in several forms, and a step's row count picks one.

mod experts;
mod matvec;
mod tiled;

use std::ops::{Range, RangeInclusive};

use pewter_graph::{
    Activation, Adapter, EXACT_TOKENS, Function, LinearOptions, Result, Rows, Scales, Shape, Tensor,
};
use serde::Serialize;

pub(super) use self::experts::Grouped;
use self::experts::{Clamp, Stack};
pub(super) use self::tiled::Halved;
use super::array::Array;
use super::{Bindings, Epilogue, Lowering, Operand};
use crate::Tier;
use crate::dispatch::{Word, Work};
use crate::fuse::{Finish, Norm, Part, Product};
use crate::layout::{Layout, ScalePlane, UNIT};
use crate::shader::float;
use crate::step_data::StepSizes;
use crate::tuning::{FEW_ROWS, Workload};

/// Which steps take the matrix-vector kernels, and which the tiled ones.
#[derive(Clone, Copy)]
struct Crossover {
    rows: Rows,
    /// The most rows for the former, in a step that need not be exact.
    few: usize,
}

impl Crossover {
    fn reaches(self, counts: &RangeInclusive<usize>) -> bool {
        self.rows.count().map_or(!counts.is_empty(), |count| counts.contains(&count))
    }

    /// The step's rows, if they are few.
    fn few_rows(self, step: &StepSizes) -> Option<usize> {
        let exact = step.exact && self.rows.count().is_none();
        let most = if exact { self.few.max(EXACT_TOKENS) } else { self.few };
        Some(step.rows(self.rows)).filter(|&rows| rows <= most)
    }

    /// Whether the step takes the tiles for these row counts.
    fn is_tiled(self, step: &StepSizes, counts: &RangeInclusive<usize>) -> bool {
        counts.contains(&step.rows(self.rows)) && self.few_rows(step).is_none()
    }
}

/// Some rows of a part's matrix.
type Piece = (Part, Range<usize>);

/// What a product multiplies. A fused product has its operands' places baked in, and any other takes arrays.
#[derive(Clone)]
enum Input {
    Baked(Tensor, Option<Norm>),
    Scratch(Operand),
    Array(Array),
}

/// A product of one weight over arrays.
struct Strided<'a> {
    x: Array,
    rows: Rows,
    weight: Tensor,
    bias: Option<Array>,
    options: LinearOptions,
    epilogue: &'a Epilogue,
    /// What the epilogue reads.
    operands: Vec<Array>,
    out: Array,
}

/// What all forms of a product have in common.
struct Shared<'a> {
    input: Input,
    rows: Rows,
    columns: usize,
    units: usize,
    layouts: Vec<Layout>,
    /// Matrices that a result column takes: two when gated.
    matrices: usize,
    /// All but the input.
    bindings: Bindings,
    results: Results<'a>,
    experts: Option<Stack>,
    detail: String,
}

#[derive(Serialize)]
#[serde(untagged)]
enum Place {
    Baked(Operand),
    Array(Array),
}

/// The parameters that say how a kernel reads its input.
#[derive(Serialize)]
struct Reading {
    x: Place,
    /// The epsilon of the norm that it applies, as a literal.
    norm: Option<String>,
}

/// The parameters that say what becomes of a finished sum.
#[derive(Serialize)]
#[serde(untagged)]
enum Results<'a> {
    Baked {
        /// The activation, under the name of the [`Finish`] that has it.
        gated: Option<&'static str>,
        gating: Option<&'static str>,
        activated: Option<&'static str>,
        clamp: Option<Clamp>,
        residual: Option<Operand>,
        out: Operand,
    },
    Arrays {
        bias: Option<Array>,
        #[serde(flatten)]
        epilogue: &'a Epilogue,
        operands: Vec<Array>,
        out: Array,
    },
}

/// The parameters of `kernels/linear/linear.wgsl`.
#[derive(Serialize)]
struct Linear<'a> {
    /// A WGSL expression for the rows of input.
    rows: String,
    columns: usize,
    units: usize,
    kinds: Vec<Kind<'a>>,
    /// The columns that a workgroup writes.
    group_columns: usize,
    short_loads: bool,
    experts: Option<Stack>,
    #[serde(flatten)]
    results: &'a Results<'a>,
}

/// Matrices of one type, which share their code.
#[derive(Serialize)]
struct Kind<'a> {
    weight: &'a Layout,
    matrices: Vec<(String, &'a Layout)>,
    parts: Vec<Share>,
}

/// A part's rows, its workgroups, and where its results start.
#[derive(Serialize)]
struct Share {
    rows: usize,
    first_group: usize,
    end_group: usize,
    first_column: usize,
}

impl Input {
    fn norm(&self) -> Option<Norm> {
        if let Self::Baked(_, norm) = self { *norm } else { None }
    }

    /// What the bindings of each of the product's kernels start from.
    fn first_bindings(&self) -> Bindings {
        if matches!(self, Self::Array(_)) { Bindings::sliced() } else { Bindings::new() }
    }
}

impl<'a> Shared<'a> {
    fn new(input: Input, rows: Rows, layouts: Vec<Layout>, bindings: Bindings, results: Results<'a>) -> Self {
        let mut types = Vec::from_iter(layouts.iter().map(|layout| layout.name));
        types.dedup();
        let (matrix_rows, columns) =
            (layouts.iter().map(|layout| layout.rows).sum::<usize>(), layouts[0].columns);
        let (detail, units) =
            (format!("{} {matrix_rows}x{columns}", types.join("+")), columns.div_ceil(UNIT));
        let matrices = if matches!(results, Results::Baked { gated: Some(_), .. }) { 2 } else { 1 };
        Self { input, rows, columns, units, layouts, matrices, bindings, results, experts: None, detail }
    }

    fn bindings(&self) -> Bindings {
        self.bindings.clone()
    }

    /// How many of its rows each of the step's is: one, or one for each choice of an expert.
    fn pairs(&self) -> usize {
        self.experts.map_or(1, Stack::pairs)
    }

    fn matrix_rows(&self) -> usize {
        self.layouts.iter().map(|layout| layout.rows).sum()
    }

    fn results(&self) -> usize {
        self.matrix_rows() / self.matrices
    }

    fn work(&self) -> Work {
        let each = self.matrix_rows() * self.columns;
        self.experts.map_or(Work::PerRow(self.rows, each), |stack| stack.work(self.rows, each))
    }

    fn quantized(&self) -> bool {
        self.layouts.iter().all(|layout| layout.quantized)
    }

    /// The kernel's parameters and the number of workgroups, when each writes
    /// `group_columns` columns. Parts of one type share their code, unless they are to stay `apart`.
    fn share_out(&self, group_columns: usize, apart: bool, short_loads: bool) -> (Linear<'_>, usize) {
        let (mut kinds, mut first_group, mut first_column) = (Vec::new(), 0, 0);
        let mut names = (0..).map(matrix_name);
        let may_share = !apart || self.matrices > 1;
        for kind in self.layouts.chunk_by(|a, b| may_share && a.same_type(b)) {
            let mut parts = Vec::new();
            for rows in kind.iter().step_by(self.matrices).map(|layout| layout.rows) {
                let end_group = first_group + rows.div_ceil(group_columns);
                parts.push(Share { rows, first_group, end_group, first_column });
                (first_group, first_column) = (end_group, first_column + rows);
            }
            let matrices = kind.iter().zip(&mut names).map(|(layout, name)| (name, layout)).collect();
            kinds.push(Kind { weight: &kind[0], matrices, parts });
        }
        let rows = match self.rows {
            Rows::Tokens => "step_data[TOKEN_COUNT]".into(),
            Rows::Outputs => "step_data[OUTPUT_COUNT]".into(),
            _ if matches!(self.input, Input::Array(_)) => "p.rows".into(),
            Rows::Fixed(count) | Rows::Source(count) => format!("{count}u"),
        };
        let Self { columns, units, ref results, experts, .. } = *self;
        (Linear { rows, columns, units, kinds, group_columns, short_loads, experts, results }, first_group)
    }
}

fn matrix_name(index: usize) -> String {
    format!("weight{index}")
}

impl Lowering<'_> {
    pub(super) fn product(&mut self, product: &Product) -> Result<()> {
        let out = self.result(product)?;
        let pieces: Vec<_> =
            product.parts.iter().map(|part| self.pieces(part.weight)).collect::<Result<_>>()?;
        let parts = product.parts.iter().copied();
        if matches!(product.finish, Finish::Gated { .. }) {
            // Both matrices have one shape and type, and so the same pieces.
            for rows in &pieces[0] {
                let both: Vec<_> = parts.clone().map(|part| (part, rows.clone())).collect();
                self.fused_pieces(product, &both, out, rows.start)?;
            }
            return Ok(());
        }
        // The parts share a dispatch, unless one is so large that it must be split.
        let together = if pieces.iter().all(|pieces| pieces.len() == 1) { parts.len() } else { 1 };
        let pieces: Vec<_> = parts
            .zip(pieces)
            .flat_map(|(part, pieces)| pieces.into_iter().map(move |rows| (part, rows)))
            .collect();
        let mut first_column = 0;
        for pieces in pieces.chunks(together) {
            self.fused_pieces(product, pieces, out, first_column)?;
            first_column += pieces.iter().map(|(_, rows)| rows.len()).sum::<usize>();
        }
        self.copy_out_shared_results(product);
        Ok(())
    }

    /// The caller reads dense tensors, which the columns of a shared value are not.
    fn copy_out_shared_results(&mut self, product: &Product) {
        for part in product.parts.iter().filter(|part| self.graph.outputs().contains(&part.out)) {
            if let Some(columns) = self.moved.remove(&part.out) {
                let (shape, out) = (&self.graph.info(part.out).shape, self.operand(part.out));
                let arrays = vec![
                    Array::of_operand("a", columns, shape),
                    Array::of_operand("out", out, shape).written(),
                ];
                self.map_arrays(Function::Copy, arrays, &Epilogue::default(), shape);
            }
        }
    }

    /// Where a product writes. Several parts write neighbouring columns of one value.
    fn result(&mut self, product: &Product) -> Result<Operand> {
        let parts = match (product.finish, &product.parts[..]) {
            (Finish::Residual { out, .. } | Finish::Activated { out, .. }, _)
            | (Finish::Gating { out, .. } | Finish::Gated { out, .. }, _)
            | (_, &[Part { out, .. }]) => {
                return Ok(self.operand(out));
            }
            (Finish::Plain, parts) => parts,
        };
        let widths: Vec<usize> =
            parts.iter().map(|part| Ok(self.weight(part.weight)?.rows())).collect::<Result<_>>()?;
        let whole = self.scratch(self.graph.info(product.x).shape.rows, widths.iter().sum());
        let mut offset = 0;
        for (part, width) in parts.iter().zip(widths) {
            self.moved.insert(part.out, Operand { offset, ..whole });
            offset += width;
        }
        Ok(whole)
    }

    fn fused_pieces(
        &mut self,
        product: &Product,
        pieces: &[Piece],
        out: Operand,
        first_column: usize,
    ) -> Result<()> {
        let input = Input::Baked(product.x, product.norm);
        let (mut bindings, mut layouts, mut biases) = (input.first_bindings(), Vec::new(), Vec::new());
        for (index, (part, rows)) in pieces.iter().enumerate() {
            let layout;
            (bindings, layout) =
                self.bind_matrix(bindings, &matrix_name(index), part.weight, rows.clone())?;
            biases.extend(match part.bias {
                Some(bias) => self.weight(bias)?.to_f32()?[rows.clone()].to_vec(),
                None => vec![0.0; layout.rows],
            });
            layouts.push(layout);
        }
        if product.parts.iter().any(|part| part.bias.is_some()) {
            bindings = bindings.read("bias", self.words(bytemuck::cast_vec(biases)));
        }
        let (activations, residual) = match product.finish {
            Finish::Plain => ([None; 3], None),
            Finish::Residual { residual, .. } => ([None; 3], Some(residual)),
            Finish::Gated { activation, .. } => ([Some(activation), None, None], None),
            Finish::Gating { activation, up, .. } => ([None, Some(activation), None], Some(up)),
            Finish::Activated { activation, .. } => ([None, None, Some(activation)], None),
        };
        let [gated, gating, activated] = activations.map(|activation| activation.map(Activation::name));
        let shift = |operand: Operand| Operand { offset: operand.offset + first_column, ..operand };
        let residual = residual.map(|residual| shift(self.operand(residual)));
        let bindings = bindings.read_if("residual", residual).write("out", out);
        let results = Results::Baked { gated, gating, activated, clamp: None, residual, out: shift(out) };
        self.every_form(input, self.graph.info(product.x).shape.rows, layouts, bindings, results)
    }

    /// A node that is not fusable.
    pub(super) fn linear(
        &mut self,
        [x, weight]: [Tensor; 2],
        bias: Option<Tensor>,
        options: LinearOptions,
        epilogue: &Epilogue,
        out: Tensor,
    ) -> Result<()> {
        let (rows, x, out) = (self.graph.info(x).shape.rows, self.rows("x", x)?, self.rows("out", out)?);
        let bias = bias
            .map(|bias| self.array("bias", bias, 2))
            .transpose()?
            .map(|bias| Array { strides: vec![1], ..bias });
        let (mut operands, mut epilogue) = (self.operands(epilogue, 2)?, epilogue.clone());
        if let Some(Adapter { down, up, .. }) = options.adapter {
            let mut update = x.clone();
            for weight in [down, up] {
                let shape = Shape::new(rows, &[self.weight(weight)?.rows()]);
                let out = Array::of_operand("out", self.scratch(rows, shape.last()), &shape);
                let x = Array { name: "x", ..std::mem::replace(&mut update, out.clone()) };
                let (options, epilogue) = (LinearOptions::default(), &Epilogue::default());
                self.strided(Strided {
                    x,
                    rows,
                    weight,
                    bias: None,
                    options,
                    epilogue,
                    operands: Vec::new(),
                    out,
                })?;
            }
            operands.push(Array { name: epilogue.add_first("p.adapter_scale"), ..update });
        }
        self.strided(Strided { x, rows, weight, bias, options, epilogue: &epilogue, operands, out })
    }

    fn strided(
        &mut self,
        Strided { x, rows, weight, bias, options, epilogue, operands, out }: Strided,
    ) -> Result<()> {
        let (n, k) = (self.weight(weight)?.rows(), self.weight(weight)?.columns());
        let input = Input::Array(x.vectorised(k));
        for piece in self.pieces(weight)? {
            let shift = |array: &Array, columns: usize| Array {
                offset: array.offset + columns * array.strides[array.strides.len() - 1],
                ..array.clone()
            };
            let (bias, out) =
                (bias.as_ref().map(|bias| shift(bias, piece.start)), shift(&out, piece.start).written());
            let operands = Vec::from_iter(operands.iter().map(|operand| shift(operand, piece.start)));
            let (bindings, mut layout) =
                self.bind_matrix(input.first_bindings(), &matrix_name(0), weight, piece.clone())?;
            let mut bindings = bindings
                .arrays(bias.as_slice())
                .arrays(&operands)
                .array(&out)
                .word("rows", Word::Rows(rows, 1));
            if let Some(Scales { plane, block: [down, across] }) = options.scales {
                let (block, across) = ([down.min(n), across.min(k).div_ceil(UNIT)], k.div_ceil(across));
                layout.scales = Some(ScalePlane { first_row: piece.start, block, across }.into());
                bindings = bindings.read(matrix_name(0) + "_scales", self.vector(plane)?);
            }
            if let Some(Adapter { scale, .. }) = options.adapter {
                bindings = bindings.float("adapter_scale", scale);
            }
            let results = Results::Arrays { bias, epilogue, operands, out };
            self.every_form(input.clone(), rows, vec![layout], bindings, results)?;
        }
        Ok(())
    }

    fn every_form(
        &mut self,
        input: Input,
        rows: Rows,
        layouts: Vec<Layout>,
        bindings: Bindings,
        results: Results,
    ) -> Result<()> {
        let is_baked = matches!(input, Input::Baked(..));
        let shared = Shared::new(input, rows, layouts, bindings, results);
        let (trial_rows, options) = match self.target.tier {
            // A router has too few rows for tiles to keep the device busy.
            _ if is_baked
                && !shared.quantized()
                && shared.matrix_rows() <= 256
                && !self.target.tuning.compact =>
            {
                (32, vec![32])
            }
            Tier::Matrix if self.target.tuning.int8_activations && shared.quantized() && is_baked => {
                (8, vec![8, FEW_ROWS])
            }
            Tier::Matrix => (8, vec![FEW_ROWS, 8]),
            _ => (16, vec![16, 8]),
        };
        let crossover =
            Crossover { rows, few: self.choose(&shared.detail, Workload::Crossover(trial_rows), options) };
        self.begin(format!("matvec {}", shared.detail));
        self.matvec(&shared, crossover)?;
        self.begin(format!("linear {}", shared.detail));
        self.tiled(&shared, crossover)
    }

    /// Binds the input and the norm's weight, for a kernel that applies the norm itself.
    fn bind_input(&mut self, bindings: Bindings, input: &Input) -> Result<(Bindings, Reading)> {
        let (x, norm) = match *input {
            Input::Array(ref x) => {
                return Ok((bindings.array(x), Reading { x: Place::Array(x.clone()), norm: None }));
            }
            Input::Baked(x, norm) => (self.operand(x), norm),
            Input::Scratch(x) => (x, None),
        };
        let weight = norm.map(|norm| self.vector(norm.weight)).transpose()?;
        let reading = Reading { x: Place::Baked(x), norm: norm.map(|norm| float(norm.eps)) };
        Ok((bindings.read("x", x).read_if("norm", weight), reading))
    }
}
