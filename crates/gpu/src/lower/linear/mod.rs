//! Matrix products. Each is lowered in several forms, and a step's row count picks one.

mod matvec;
mod tiled;

use std::ops::{Range, RangeInclusive};

use minijinja::value::Serde;
use minijinja::{Value, context};
use pewter_graph::{EXACT_TOKENS, Function, Result, Rows};

use super::array::Array;
use super::{Bindings, Lowering, Operand};
use crate::Tier;
use crate::dispatch::{Word, Work};
use crate::fuse::{Finish, Part, Product};
use crate::layout::{Layout, UNIT};
use crate::shader::float;
use crate::step_data::StepSizes;
use crate::tuning::{FEW_ROWS, Workload};

/// Which steps take the matrix-vector kernels, and which the tiled ones.
#[derive(Clone, Copy)]
struct Route {
    rows: Rows,
    /// The most rows for the former, in a step that need not be exact.
    few: usize,
}

impl Route {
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

/// What all forms of a product have in common.
struct Shared {
    rows: Rows,
    columns: usize,
    units: usize,
    layouts: Vec<Layout>,
    /// Matrices that a result column takes: two when gated.
    matrices: usize,
    /// All but the input.
    bindings: Bindings,
    constants: Value,
    detail: String,
}

impl Shared {
    fn bindings(&self) -> Bindings {
        self.bindings.clone()
    }

    fn matrix_rows(&self) -> usize {
        self.layouts.iter().map(|layout| layout.rows).sum()
    }

    fn results(&self) -> usize {
        self.matrix_rows() / self.matrices
    }

    fn work(&self) -> Work {
        Work::PerRow(self.rows, self.matrix_rows() * self.columns)
    }

    fn quantized(&self) -> bool {
        self.layouts.iter().all(|layout| layout.quantized)
    }

    /// The constants of `kernels/linear/linear.wgsl` and the number of workgroups, when each writes
    /// `group_columns` columns. Parts of one type share their code, unless they are to stay `apart`.
    fn share_out(&self, group_columns: usize, apart: bool) -> (Value, usize) {
        let (mut kinds, mut first_group, mut first_column) = (Vec::new(), 0, 0);
        let mut names = (0..).map(matrix_name);
        let may_share = !apart || self.matrices > 1;
        for kind in self.layouts.chunk_by(|a, b| may_share && a.same_type(b)) {
            let mut parts = Vec::new();
            for &Layout { rows, .. } in kind.iter().step_by(self.matrices) {
                let end_group = first_group + rows.div_ceil(group_columns);
                parts.push(context! { rows, first_group, end_group, first_column });
                (first_group, first_column) = (end_group, first_column + rows);
            }
            let matrices: Vec<Value> = kind
                .iter()
                .zip(&mut names)
                .map(|(layout, name)| context! { name, layout => Serde(layout) })
                .collect();
            kinds.push(context! { weight => Serde(&kind[0]), matrices, parts });
        }
        (context! { kinds, group_columns, ..self.constants.clone() }, first_group)
    }
}

fn first_bindings(product: &Product) -> Bindings {
    if product.strided { Bindings::sliced() } else { Bindings::new() }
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
                self.lower_pieces(product, &both, out, rows.start)?;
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
            self.lower_pieces(product, pieces, out, first_column)?;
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
                self.map_arrays(Function::Copy, arrays, shape);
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

    fn lower_pieces(
        &mut self,
        product: &Product,
        pieces: &[Piece],
        out: Operand,
        first_column: usize,
    ) -> Result<()> {
        let shared = self.describe(product, pieces, out, first_column)?;
        let (trial_rows, options) = match self.target.tier {
            Tier::Matrix if self.target.tuning.int8_activations && shared.quantized() && !product.strided => {
                (8, vec![8, FEW_ROWS])
            }
            Tier::Matrix => (8, vec![FEW_ROWS, 8]),
            _ => (16, vec![16, 8]),
        };
        let few = self.choose(&shared.detail, Workload::Crossover(trial_rows), options);
        let route = Route { rows: shared.rows, few };
        self.begin(format!("matvec {}", shared.detail));
        self.matvec(product, &shared, route)?;
        self.begin(format!("linear {}", shared.detail));
        self.tiled(product, &shared, route)
    }

    fn describe(
        &mut self,
        product: &Product,
        pieces: &[Piece],
        out: Operand,
        first_column: usize,
    ) -> Result<Shared> {
        let shape = &self.graph.info(product.x).shape;
        let (rows, columns) = (shape.rows, shape.row_len());
        let (gated, gating) = match product.finish {
            Finish::Gated { activation, .. } => (Some(activation.name()), None),
            Finish::Gating { activation, .. } => (None, Some(activation.name())),
            _ => (None, None),
        };
        let activated = match product.finish {
            Finish::Activated { activation, .. } => Some(activation.name()),
            _ => None,
        };
        let (mut bindings, mut layouts, mut biases, mut types) =
            (first_bindings(product), Vec::new(), Vec::new(), Vec::new());
        for (index, (part, rows)) in pieces.iter().enumerate() {
            let layout;
            (bindings, layout) =
                self.bind_matrix(bindings, &matrix_name(index), part.weight, rows.clone())?;
            biases.extend(match part.bias.filter(|_| !product.strided) {
                Some(bias) => self.weight(bias)?.to_f32()?[rows.clone()].to_vec(),
                None => vec![0.0; layout.rows],
            });
            types.push(self.weight(part.weight)?.dtype().to_string());
            layouts.push(layout);
        }
        let matrix_rows = biases.len();
        if !product.strided && product.parts.iter().any(|part| part.bias.is_some()) {
            bindings = bindings.read("bias", self.words(bytemuck::cast_vec(biases)));
        }
        let shift = |operand: Operand| Operand { offset: operand.offset + first_column, ..operand };
        let residual = match product.finish {
            Finish::Residual { residual, .. } | Finish::Gating { up: residual, .. } => {
                Some(shift(self.operand(residual)))
            }
            _ => None,
        };
        let (out, bias) = match product.parts[0] {
            Part { bias, out, .. } if product.strided => {
                let shift = |array: Array| Array { offset: array.offset + first_column, ..array };
                let bias = bias.map(|bias| self.array("bias", bias, 1).map(shift)).transpose()?;
                let out = shift(self.rows("out", out)?.written());
                bindings = bindings.arrays(bias.as_slice()).array(&out).word("rows", Word::Rows(rows, 1));
                (out.describe(), bias.as_ref().map(Array::describe))
            }
            _ => {
                bindings = bindings.read_if("residual", residual).write("out", out);
                (shift(out).into(), None)
            }
        };
        let units = columns.div_ceil(UNIT);
        let row_count = match rows {
            Rows::Fixed(count) | Rows::Source(count) => Value::from(if product.strided { 0 } else { count }),
            Rows::Tokens => Value::from("tokens"),
            Rows::Outputs => Value::from("outputs"),
        };
        types.dedup();
        Ok(Shared {
            rows,
            columns,
            units,
            matrices: if gated.is_some() { 2 } else { 1 },
            layouts,
            bindings,
            constants: context! { rows => row_count, columns, units, gated, gating, activated, residual, bias, out },
            detail: format!("{} {matrix_rows}x{columns}", types.join("+")),
        })
    }

    /// Binds the input and the norm's weight, for a kernel that applies the norm itself.
    fn bind_input(&mut self, bindings: Bindings, product: &Product) -> Result<(Bindings, Value)> {
        if product.strided {
            let x = self.rows("x", product.x)?.vectorised(self.graph.info(product.x).shape.row_len());
            return Ok((bindings.array(&x), context! { x => x.describe() }));
        }
        let x = self.operand(product.x);
        let weight = product.norm.map(|norm| self.vector(norm.weight)).transpose()?;
        let norm = product.norm.map(|norm| context! { eps => float(norm.eps) });
        Ok((bindings.read("x", x).read_if("norm", weight), context! { x, norm }))
    }
}
