//! Matrix products. Each is lowered in several forms, and a step's row count picks one.

use std::ops::{Range, RangeInclusive};

use minijinja::value::{Serde, merge_maps};
use minijinja::{Value, context};
use pewter_graph::{Function, Result, Rows};

use super::array::Array;
use super::rows::threads_for;
use super::{Bindings, Lowering, Operand};
use crate::dispatch::{Word, Work};
use crate::fuse::{Finish, Part, Product};
use crate::layout::{Layout, UNIT};
use crate::shader::float;
use crate::{Matrices, MatvecShape, Tier};

/// The row counts that get a tile of their own, each with the count that it is chosen for.
const ROW_CLASSES: [(usize, usize); 3] = [(48, 32), (192, 128), (usize::MAX, 512)];
/// Units of input that a matrix-vector workgroup holds at once, within about 24 KiB.
const STAGED_INT8_UNITS: usize = 512;
const STAGED_FLOAT_UNITS: usize = 128;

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

    fn results(&self) -> usize {
        self.layouts.iter().map(|layout| layout.rows).sum::<usize>() / self.matrices
    }

    fn work(&self) -> Work {
        Work::PerRow(self.rows, self.results() * self.matrices * self.columns)
    }

    fn quantized(&self) -> bool {
        self.layouts.iter().all(|layout| layout.quantized)
    }

    /// The constants of `kernels/linear.wgsl` and the number of workgroups, when each writes
    /// `group_columns` columns.
    fn share_out(&self, group_columns: usize) -> (Value, usize) {
        let (mut kinds, mut first_group, mut first_column) = (Vec::new(), 0, 0);
        let mut names = (0..).map(matrix_name);
        for kind in self.layouts.chunk_by(Layout::same_type) {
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
    if product.typed { Bindings::sliced() } else { Bindings::new() }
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

    /// Where a product writes. Several plain parts write neighbouring columns of one value.
    fn result(&mut self, product: &Product) -> Result<Operand> {
        let parts = match (product.finish, &product.parts[..]) {
            (Finish::Residual { out, .. } | Finish::Gated { out, .. }, _) | (_, &[Part { out, .. }]) => {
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
        let few = self.target.tuning.matvec_rows;
        let reachable = |counts: &RangeInclusive<usize>| match shared.rows {
            Rows::Fixed(count) => counts.contains(&count),
            _ => !counts.is_empty(),
        };
        if reachable(&(1..=few)) {
            self.begin(format!("matvec {}", shared.detail));
            self.matvec(product, &shared, few)?;
        }
        let starts = [0].into_iter().chain(ROW_CLASSES.iter().map(|class| class.0));
        let classes =
            starts.zip(ROW_CLASSES).map(|(start, (end, typical))| (start.max(few) + 1..=end, typical));
        let classes: Vec<_> = classes.filter(|(counts, _)| reachable(counts)).collect();
        self.begin(format!("matmul {}", shared.detail));
        match self.target.caps.matrices() {
            _ if classes.is_empty() => Ok(()),
            Some(matrices) if self.tier == Tier::Matrix => {
                self.matmul_matrix(product, &shared, matrices, &classes)
            }
            _ => self.matmul_portable(product, &shared, &classes),
        }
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
        let gated = match product.finish {
            Finish::Gated { activation, .. } => Some(activation.name()),
            _ => None,
        };
        let (mut bindings, mut layouts, mut biases, mut types) =
            (first_bindings(product), Vec::new(), Vec::new(), Vec::new());
        for (index, (part, rows)) in pieces.iter().enumerate() {
            let layout;
            (bindings, layout) =
                self.bind_matrix(bindings, &matrix_name(index), part.weight, rows.clone())?;
            biases.extend(match part.bias.filter(|_| !product.typed) {
                Some(bias) => self.weight(bias)?.to_f32()?[rows.clone()].to_vec(),
                None => vec![0.0; layout.rows],
            });
            types.push(self.weight(part.weight)?.dtype().to_string());
            layouts.push(layout);
        }
        let matrix_rows = biases.len();
        if !product.typed && product.parts.iter().any(|part| part.bias.is_some()) {
            bindings = bindings.read("bias", self.words(bytemuck::cast_vec(biases)));
        }
        let shift = |operand: Operand| Operand { offset: operand.offset + first_column, ..operand };
        let residual = match product.finish {
            Finish::Residual { residual, .. } => Some(shift(self.operand(residual))),
            _ => None,
        };
        let (out, bias) = match product.parts[0] {
            Part { bias, out, .. } if product.typed => {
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
            Rows::Fixed(count) => Value::from(if product.typed { 0 } else { count }),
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
            constants: context! { rows => row_count, columns, units, gated, residual, bias, out },
            detail: format!("{} {matrix_rows}x{columns}", types.join("+")),
        })
    }

    /// Binds the input and the norm's weight, for a kernel that applies the norm itself.
    fn bind_input(&mut self, bindings: Bindings, product: &Product) -> Result<(Bindings, Value)> {
        if product.typed {
            let x = self.rows("x", product.x)?.vectorised(self.graph.info(product.x).shape.row_len());
            return Ok((bindings.array(&x), context! { x => x.describe() }));
        }
        let x = self.operand(product.x);
        let weight = product.norm.map(|norm| self.vector(norm.weight)).transpose()?;
        let norm = product.norm.map(|norm| context! { eps => float(norm.eps) });
        Ok((bindings.read("x", x).read_if("norm", weight), context! { x, norm }))
    }

    fn matvec(&mut self, product: &Product, shared: &Shared, most_rows: usize) -> Result<()> {
        let tuning = &self.target.tuning;
        let int8 = tuning.int8_activations && shared.quantized() && self.tier > Tier::Portable;
        let MatvecShape { threads, lanes, team_rows, depth } =
            tuning.matvec_shape(shared.results(), shared.units, shared.matrices, !shared.quantized());
        let most_units = if int8 { STAGED_INT8_UNITS } else { STAGED_FLOAT_UNITS };
        let staged_units = match shared.units.div_ceil(most_units) {
            1 => shared.units.next_multiple_of(8),
            rounds => shared.units.div_ceil(rounds).next_multiple_of((lanes * depth).max(8)),
        };
        let (constants, groups) = shared.share_out(threads / lanes * team_rows);
        let (bindings, input) = self.bind_input(shared.bindings(), product)?;
        let constants = context! { threads, lanes, team_rows, depth, int8, staged_runs => 2 * staged_units, ..merge_maps([input, constants]) };
        let rows = shared.rows;
        self.emit("matvec", &shared.detail, bindings, constants, move |step| {
            [step.rows(rows), groups, usize::from(step.rows(rows) <= most_rows)]
        })
        .work = shared.work();
        Ok(())
    }

    fn matmul_portable(
        &mut self,
        product: &Product,
        shared: &Shared,
        classes: &[(RangeInclusive<usize>, usize)],
    ) -> Result<()> {
        let (bindings, input) = match product.norm {
            Some(norm) => {
                let x = self.scratch(shared.rows, shared.columns);
                self.norm_before_product(product.x, norm, x, *classes[0].0.start())?;
                (shared.bindings().read("x", x), context! { x })
            }
            None => self.bind_input(shared.bindings(), product)?,
        };
        let (constants, groups) = shared.share_out(128 / shared.matrices);
        for (counts, typical) in classes {
            let thread_rows = if *typical > 32 { 4 } else { 2 };
            let constants = context! { thread_rows, ..merge_maps([input.clone(), constants.clone()]) };
            let grid = tiles(shared.rows, counts.clone(), 16 * thread_rows, groups);
            self.emit("matmul_portable", &shared.detail, bindings.clone(), constants, grid).work =
                shared.work();
        }
        Ok(())
    }

    fn matmul_matrix(
        &mut self,
        product: &Product,
        shared: &Shared,
        matrices: Matrices,
        classes: &[(RangeInclusive<usize>, usize)],
    ) -> Result<()> {
        let (caps, tuning) = (&self.target.caps, &self.target.tuning);
        let (rows, units) = (shared.rows, shared.units);
        let interleaved = tuning.packed_halves && shared.quantized();
        let (halves, scales) = (self.scratch(rows, units * UNIT / 2), self.scratch(rows, 1));
        let (bindings, input) = self
            .bind_input(first_bindings(product).write("halves", halves).write("scales", scales), product)?;
        let constants = context! { columns => shared.columns, units, interleaved, threads => threads_for(8 * units), ..input };
        self.emit(
            "to_halves",
            "",
            bindings,
            constants,
            tiles(rows, *classes[0].0.start()..=usize::MAX, 1, 1),
        );

        for (counts, typical) in classes {
            let tile = tuning.tile(caps, matrices, *typical, shared.results() * shared.matrices);
            let (constants, groups) = shared.share_out(tile.columns / shared.matrices);
            let constants = context! {
                needs_matrices => true,
                tile => Serde(tile),
                side => matrices.side,
                width => matrices.width,
                vector_tiles => tuning.packed_halves,
                interleaved,
                ..constants
            };
            let bindings = shared.bindings().read("halves", halves).read("scales", scales);
            self.emit(
                "matmul_matrix",
                &shared.detail,
                bindings,
                constants,
                tiles(rows, counts.clone(), tile.rows, groups),
            )
            .work = shared.work();
        }
        Ok(())
    }
}

/// A workgroup for each `tile_rows` rows and each of `groups`, in steps whose row count is in `counts`.
fn tiles(
    rows: Rows,
    counts: RangeInclusive<usize>,
    tile_rows: usize,
    groups: usize,
) -> impl Fn(&crate::step_data::StepSizes) -> [usize; 3] + Send + Sync + use<> {
    move |step| [step.rows(rows).div_ceil(tile_rows), groups, usize::from(counts.contains(&step.rows(rows)))]
}
