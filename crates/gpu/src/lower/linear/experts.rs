//! A mixture of experts, on the kernels of the other products. `kernels/linear/experts.wgsl` has the terms.
//!
//! With few rows it is two dispatches, which read only the chosen matrices. With more, the pairs are sorted by expert on
//! the device, so that a few of them, or a tile, share a matrix. The host never learns what was chosen.

use std::ops::{Range, RangeInclusive};

use pewter_graph::{Activation, EXACT_TOKENS, Function, Gating, Result, Route, Rows, Scoring, Tensor};
use serde::Serialize;

use super::{Crossover, Input, Results, Shared, matrix_name};
use crate::Tier;
use crate::dispatch::{Resource, Word, Work};
use crate::fuse::Mixture;
use crate::layout::Stacked;
use crate::lower::array::Array;
use crate::lower::rows::{ELEMENT_WORK, threads_for};
use crate::lower::{Bindings, Epilogue, Lowering, Operand};
use crate::shader::float;
use crate::step_data::StepSizes;
use crate::tuning::FEW_ROWS;

/// The self-check reaches no kernel that takes over from far more rows.
const MAX_FEW_ROWS: usize = 128;
const GROUPING_THREADS: usize = 256;

#[derive(Clone, Copy, PartialEq, Serialize)]
#[serde(rename_all = "lowercase")]
enum Form {
    Pairs,
    Joined,
    Grouped,
}

/// The parameters of `kernels/linear/experts.wgsl`.
#[derive(Clone, Copy, Serialize)]
pub struct Stack {
    form: Form,
    choices: usize,
    /// The experts in this piece of the stack, and in all of them.
    first: usize,
    count: usize,
    pub all: usize,
    /// Of one matrix.
    rows: usize,
    /// A row's pairs have one input, and otherwise each its own.
    share_input: bool,
    /// Whether there are no `routes`.
    pub fixed: bool,
    #[serde(skip)]
    routes: Option<Operand>,
}

/// The numbers of [`Gating::Clamped`], as literals.
#[derive(Serialize)]
pub struct Clamp {
    alpha: String,
    limit: String,
}

/// What `group_pairs` wrote for some row counts and a height of tiles. A layer's products share it.
pub struct Grouped {
    key: (Resource, (RangeInclusive<usize>, usize)),
    pairs: Operand,
    tiles: Operand,
}

#[derive(Serialize)]
struct Routing {
    logits: Operand,
    count: usize,
    choices: usize,
    softmax: bool,
    renormalize: bool,
    /// How many there are, and how many are kept.
    groups: Option<[usize; 2]>,
    least_sum: String,
    threads: usize,
}

#[derive(Serialize)]
struct GroupPairs {
    count: usize,
    height: usize,
    threads: usize,
}

#[derive(Serialize)]
struct AddPairs {
    choices: usize,
    columns: usize,
    residual: Option<Operand>,
    threads: usize,
}

impl Stack {
    pub fn pairs(self) -> usize {
        if self.form == Form::Joined { 1 } else { self.choices }
    }

    /// The vectors of input for each row.
    pub fn inputs(self) -> usize {
        if self.share_input { 1 } else { self.pairs() }
    }

    /// The rows that a tile is chosen for, in a step of so many.
    pub fn rows_of_each(self, rows: usize) -> usize {
        (rows * self.choices / self.all).max(16)
    }

    /// Each expert's last tile may be nearly empty.
    pub fn most_tiles(self, rows: usize, height: usize) -> usize {
        if self.fixed {
            return rows.div_ceil(height) * self.all;
        }
        (rows * self.choices).min(rows * self.choices / height + self.all)
    }

    /// For matrices of `elements`, which a pair outside a tile reads by itself.
    pub fn work(self, rows: Rows, elements: usize) -> Work {
        Work::Each(rows, self.pairs() * elements * if self.form == Form::Grouped { 2 } else { ELEMENT_WORK })
    }
}

impl Lowering<'_> {
    pub(in crate::lower) fn route(&mut self, op: &Route, out: Tensor) -> Result<()> {
        self.begin("route");
        let (shape, logits) = (&self.graph.info(op.logits).shape, self.operand(op.logits));
        let (rows, count) = (shape.rows, shape.last());
        let bias = op.bias.map(|bias| self.vector(bias)).transpose()?;
        let bindings = Bindings::new().read("logits", logits).read("scales", self.vector(op.scales)?);
        let bindings = bindings.read_if("bias", bias).write("out", self.operand(out));
        let parameters = Routing {
            logits,
            count,
            choices: op.choices,
            softmax: op.scoring == Scoring::Softmax,
            renormalize: op.renormalize,
            groups: op.groups.map(|groups| [groups.count, groups.kept]),
            least_sum: float(Route::LEAST_SUM),
            threads: threads_for(count),
        };
        self.emit("route", "", bindings, parameters, move |step| [step.rows(rows), 1, 1]);
        Ok(())
    }

    pub(in crate::lower) fn mixture(&mut self, mixture @ Mixture { op, .. }: &Mixture) -> Result<()> {
        let (shape, down) = (&self.graph.info(mixture.x).shape, self.weight(op.down.weight)?);
        let (rows, width, all, inner) = (shape.rows, shape.last(), down.dims()[0], down.columns());
        let (choices, routes) = (self.graph.info(op.routes).shape.inner[0], self.operand(op.routes));
        // All stacks are cut between the same experts.
        let mut pieces = Vec::new();
        for stack in op.stacks() {
            let own = self.target.cut(self.weight(stack.weight)?, all, "expert")?;
            pieces = std::cmp::max_by_key(pieces, own, Vec::len);
        }
        let piece = |form: Form, experts: &Range<usize>| {
            let (first, count) = (experts.start, experts.len());
            Stack {
                form,
                choices,
                first,
                count,
                all,
                rows: inner,
                share_input: true,
                fixed: false,
                routes: Some(routes),
            }
        };
        // Tiles are worth it once an expert has so many halves of a pair.
        let halves = if self.target.tier == Tier::Matrix { 5 } else { 8 };
        let crossover = Crossover { rows, few: (halves * all / (2 * choices)).min(MAX_FEW_ROWS) };
        // And to sort the pairs pays once it has three halves.
        let alone = Crossover { rows, few: crossover.few.min(EXACT_TOKENS.max(3 * all / (2 * choices))) };
        let crossovers = [alone, crossover];
        let (residual, out) = (mixture.residual.map(|x| self.operand(x)), self.operand(mixture.out));

        let mut sum = residual;
        for experts in &pieces {
            let hidden = self.scratch(rows, choices * inner);
            self.gate_and_up(mixture, piece(Form::Pairs, experts), crossovers, hidden)?;
            let to = if experts.end == all { out } else { self.scratch(rows, width) };
            let stack = Stack { rows: width, share_input: false, ..piece(Form::Joined, experts) };
            let results = results(None, None, sum.replace(to), to);
            self.stacked_product(Input::Scratch(hidden), &[op.down], stack, crossovers, results)?;
        }

        let hidden = self.scratch(rows, choices * inner);
        for experts in &pieces {
            self.gate_and_up(mixture, piece(Form::Grouped, experts), crossovers, hidden)?;
        }
        let parts = Operand { stride: width, ..self.scratch(rows, choices * width) };
        for experts in &pieces {
            let stack = Stack { rows: width, share_input: false, ..piece(Form::Grouped, experts) };
            let input = Input::Scratch(Operand { stride: inner, ..hidden });
            self.stacked_product(input, &[op.down], stack, crossovers, results(None, None, None, parts))?;
        }
        let bindings = Bindings::new().read("routes", routes).read("results", parts);
        let (bindings, threads) =
            (bindings.read_if("residual", residual).write("out", out), threads_for(width / 4));
        self.emit(
            "add_pairs",
            "",
            bindings,
            AddPairs { choices, columns: width, residual, threads },
            move |step| {
                [step.rows(rows), width.div_ceil(4 * threads), usize::from(alone.few_rows(step).is_none())]
            },
        );
        Ok(())
    }

    pub(in crate::lower) fn head_linear(&mut self, [x, weight]: [Tensor; 2], out: Tensor) -> Result<()> {
        let (info, matrices) = (self.graph.info(x), self.weight(weight)?);
        let (shape, all, rows) = (&info.shape, info.shape.inner[0], matrices.dims()[1]);
        if self.target.cut(matrices, all, "head")?.len() > 1 {
            return Err(self.unsupported(format!("{matrices:?}, which is larger than its largest buffer")));
        }
        // Products take all heads of all rows at one stride.
        let (mut input, mut stride) = (self.operand(x), info.strides[1]);
        if input.stride != all * stride {
            (input, stride) = (self.scratch(shape.rows, shape.row_len()), shape.last());
            let arrays = vec![self.array("a", x, 3)?, Array::of_operand("out", input, shape).written()];
            self.map_arrays(Function::Copy, arrays, &Epilogue::default(), shape);
        }
        let (crossovers, out) = (
            [Crossover { rows: shape.rows, few: FEW_ROWS }; 2],
            Operand { stride: rows, ..self.operand(out) },
        );
        for form in [Form::Pairs, Form::Grouped] {
            let stack = Stack {
                form,
                choices: all,
                first: 0,
                count: all,
                all,
                rows,
                share_input: false,
                fixed: true,
                routes: None,
            };
            let (input, matrix) = (
                Input::Scratch(Operand { stride, ..input }),
                pewter_graph::Stack { weight, first_row: 0, bias: None },
            );
            self.stacked_product(input, &[matrix], stack, crossovers, results(None, None, None, out))?;
        }
        Ok(())
    }

    /// Fills `hidden` with a vector for each pair.
    fn gate_and_up(
        &mut self,
        &Mixture { op, x, norm, .. }: &Mixture,
        stack: Stack,
        crossovers: [Crossover; 2],
        hidden: Operand,
    ) -> Result<()> {
        let (input, out) = (Input::Baked(x, norm), Operand { stride: stack.rows, ..hidden });
        let Some(second) = op.up else {
            let activated = Some(activation_name(op.gating));
            let results =
                Results::Baked { gated: None, gating: None, activated, clamp: None, residual: None, out };
            return self.stacked_product(input, &[op.gate], stack, crossovers, results);
        };
        if self.graph.info(op.gate.weight).dtype == self.graph.info(second.weight).dtype {
            let results = results(Some(op.gating), None, None, out);
            return self.stacked_product(input, &[op.gate, second], stack, crossovers, results);
        }
        let up = Operand { stride: stack.rows, ..self.scratch(crossovers[0].rows, hidden.stride) };
        self.stacked_product(input.clone(), &[second], stack, crossovers, results(None, None, None, up))?;
        self.stacked_product(
            input,
            &[op.gate],
            stack,
            crossovers,
            results(None, Some(op.gating), Some(up), out),
        )
    }

    /// The crossovers are from pairs that run alone to grouped ones, and from those to tiles.
    fn stacked_product(
        &mut self,
        input: Input,
        matrices: &[pewter_graph::Stack],
        stack @ Stack { form, first, count, rows, .. }: Stack,
        crossovers @ [alone, crossover]: [Crossover; 2],
        results: Results,
    ) -> Result<()> {
        let (mut bindings, mut layouts, mut biases) = (Bindings::new(), Vec::new(), Vec::new());
        for (index, &pewter_graph::Stack { weight, first_row, bias }) in matrices.iter().enumerate() {
            let pitch = self.weight(weight)?.dims()[1];
            let mut layout;
            (bindings, layout) = self.bind_matrix(
                bindings,
                &matrix_name(index),
                weight,
                first * pitch..(first + count) * pitch,
            )?;
            (layout.rows, layout.stacked) = (rows, Some(Stacked { pitch, first_row }));
            layouts.push(layout);
            biases.extend(match bias {
                Some(bias) => self.weight(bias)?.rows_to_f32(first, count)?,
                None => vec![0.0; count * rows],
            });
        }
        if matrices.iter().any(|matrix| matrix.bias.is_some()) {
            bindings = bindings.read("bias", self.words(bytemuck::cast_vec(biases)));
        }
        if let Results::Baked { residual, out, .. } = results {
            bindings = bindings.read_if("residual", residual).write("out", out);
        }
        let bindings = bindings.read_if("routes", stack.routes.filter(|_| form != Form::Grouped));
        let mut shared =
            Shared { experts: Some(stack), ..Shared::new(input, crossover.rows, layouts, bindings, results) };
        shared.detail = format!("{} of {} experts {}", stack.choices, stack.all, shared.detail);
        if form == Form::Joined {
            (shared.columns, shared.units) = (stack.choices * shared.columns, stack.choices * shared.units);
        }
        self.begin(format!("matvec {}", shared.detail));
        if form != Form::Grouped {
            return self.matvec(&shared, alone);
        }
        self.grouped_matvec(&shared, stack, crossovers)?;
        self.begin(format!("linear {}", shared.detail));
        self.tiled(&shared, crossover)
    }

    /// Binds the pairs in the order of their experts, for steps of some row counts and tiles of some height.
    pub(super) fn bind_groups(
        &mut self,
        bindings: Bindings,
        Stack { routes, choices, all, .. }: Stack,
        crossover: Crossover,
        tiling: (RangeInclusive<usize>, usize),
    ) -> Bindings {
        let Some(routes) = routes else { return bindings };
        let (key, (counts, height)) = ((routes.resource, tiling.clone()), tiling);
        let known = self.grouped.iter().find(|grouped| grouped.key == key);
        let (pairs, tiles) = known.map(|grouped| (grouped.pairs, grouped.tiles)).unwrap_or_else(|| {
            let (pairs, tiles) =
                (self.scratch(crossover.rows, choices), self.scratch(crossover.rows, 4 * choices));
            let own = Bindings::sliced().word("pairs", Word::Rows(crossover.rows, choices));
            let own = own.read("routes", routes).write("pairs", pairs).write("tiles", tiles);
            let grid = move |step: &StepSizes| [1, 1, usize::from(crossover.is_tiled(step, &counts))];
            self.emit(
                "group_pairs",
                "",
                own,
                GroupPairs { count: all, height, threads: GROUPING_THREADS },
                grid,
            );
            self.grouped.push(Grouped { key, pairs, tiles });
            (pairs, tiles)
        });
        bindings.read("pairs", pairs).read("tiles", tiles)
    }
}

/// The gate is `gated` with a second matrix, or is `gating` what lies in the place of a residual.
fn results(
    gated: Option<Gating>,
    gating: Option<Gating>,
    residual: Option<Operand>,
    out: Operand,
) -> Results<'static> {
    let clamp = match gated.or(gating) {
        Some(Gating::Clamped { alpha, limit }) => Some(Clamp { alpha: float(alpha), limit: float(limit) }),
        _ => None,
    };
    let [gated, gating] = [gated, gating].map(|gating| gating.map(activation_name));
    Results::Baked { gated, gating, activated: None, clamp, residual, out }
}

fn activation_name(gating: Gating) -> &'static str {
    if let Gating::Plain(activation) = gating { activation } else { Activation::Silu }.name()
}
