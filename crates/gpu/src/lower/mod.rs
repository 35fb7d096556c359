//! Turns a graph into dispatches. It needs no device, so it runs for any [`Target`] on any machine.

mod array;
mod attention;
mod bindings;
mod epilogue;
mod heads;
mod linear;
mod matmul;
mod norms;
mod recurrent;
mod rows;
mod sample;
#[cfg(test)]
mod tests;

use std::collections::{BTreeMap, HashMap, HashSet};
use std::ops::Range;

use pewter_graph::{
    Error, Graph, Lifetime, MemoryPlan, Node, Op, Origin, Result, Rows, StateId, Tensor, Weight,
};
use serde::Serialize;

use self::bindings::Bindings;
pub use self::bindings::Interface;
use self::epilogue::Epilogue;
use self::rows::Lookup;
use crate::dispatch::{Constant, Dispatch, Lowered, MAX_WORDS, MIN_GROUPS, Resource, Work};
use crate::fuse::{Group, fuse};
use crate::layout::{GRID_CODES, Layout};
use crate::shader::Kernel;
use crate::step_data::StepSizes;
use crate::tuning::{Tunable, Workload};
use crate::{Api, Caps, Footprint, Matrices, Tier, Tuning};

/// Everything that the choice of kernels depends on.
#[derive(Debug, Clone)]
pub struct Target {
    pub caps: Caps,
    pub tier: Tier,
    pub tuning: Tuning,
    /// Kernels that are held below `tier`.
    pub demotions: BTreeMap<String, Tier>,
}

impl Target {
    pub fn new(caps: &Caps, max_tier: Option<Tier>) -> Self {
        let tier = caps.tier().min(max_tier.unwrap_or(Tier::Matrix));
        Self { caps: caps.clone(), tier, tuning: Tuning::for_device(caps), demotions: BTreeMap::new() }
    }

    /// The ranges of a matrix's rows that each fit in a buffer.
    pub(crate) fn pieces(&self, weight: &Weight) -> Result<Vec<Range<usize>>> {
        self.cut(weight, weight.rows(), "row")
    }

    /// The same for any `count` of equal parts of a weight, each of which is a `part`.
    fn cut(&self, weight: &Weight, count: usize, part: &str) -> Result<Vec<Range<usize>>> {
        let most = self.tuning.largest_piece / (weight.byte_len() / count);
        if most == 0 {
            return Err(self.unsupported(format!("{weight:?}: one {part} is larger than its largest buffer")));
        }
        let each = count.div_ceil(count.div_ceil(most));
        Ok((0..count).step_by(each).map(|start| start..count.min(start + each)).collect())
    }

    fn unsupported(&self, what: String) -> Error {
        Error::Unsupported(format!("{} cannot run {what}; use --device cpu", self.caps.name))
    }

    pub fn footprint(&self, graph: &Graph) -> Result<Footprint> {
        Ok(Footprint::new(graph, &lower(graph, self)?))
    }
}

pub fn lower(graph: &Graph, target: &Target) -> Result<Lowered> {
    let mut lowering = Lowering {
        graph,
        target,
        dispatches: Vec::new(),
        constants: Vec::new(),
        tunables: Vec::new(),
        matrices: HashMap::new(),
        values: vec![None; graph.tensor_count()],
        moved: HashMap::new(),
        halved: Vec::new(),
        grouped: Vec::new(),
        copied: HashSet::new(),
        nodes: 0..0,
        name: String::new(),
        tier: target.tier,
    };
    for (group, nodes) in fuse(graph) {
        if graph.nodes()[nodes.start].layer != graph.nodes()[lowering.nodes.start].layer {
            lowering.halved.clear();
            lowering.grouped.clear();
        }
        lowering.nodes = nodes;
        lowering.copy_slots();
        match group {
            Group::Product(product) => lowering.product(&product)?,
            Group::Mixture(mixture) => lowering.mixture(&mixture)?,
            Group::NormedSum(sum) => lowering.normed_sum(&sum)?,
            Group::Heads(jobs) => lowering.heads(&jobs, false)?,
            Group::Attention { op, jobs, out } => lowering.attention(op, &jobs, out)?,
            Group::Delta { op, convolution, out } => lowering.gated_delta(op, Some(convolution), out)?,
            Group::Single(node, maps) => lowering.single(node, maps)?,
        }
    }
    Ok(lowering.finish())
}

/// Where the rows of an activation lie, in elements.
#[derive(Debug, Clone, Copy, Serialize)]
struct Operand {
    #[serde(skip)]
    resource: Resource,
    offset: usize,
    stride: usize,
}

impl From<Operand> for Resource {
    fn from(operand: Operand) -> Self {
        operand.resource
    }
}

/// The parameters that every kernel gets from its target.
#[derive(Serialize)]
struct Style {
    /// Loops stay rolled, for a driver that compiles slowly.
    compact: bool,
    fast_math: bool,
    small_groups: bool,
    subgroups: bool,
}

/// The parameters of a product on cooperative matrices.
#[derive(Serialize)]
struct MatrixUnits {
    needs_matrices: bool,
    /// The side of a matrix, and the width of a subgroup.
    side: usize,
    width: usize,
    /// Workgroup memory holds f16 in vectors of four.
    vector_tiles: bool,
    on_metal: bool,
}

struct Lowering<'a> {
    graph: &'a Graph,
    target: &'a Target,
    dispatches: Vec<Dispatch>,
    constants: Vec<Constant>,
    tunables: Vec<Tunable>,
    /// The constant that holds a weight from some row on, or as an array for a row of `usize::MAX`.
    matrices: HashMap<(Tensor, usize), usize>,
    /// Rows and bytes in a row: first for the graph's tensors that need memory, then for scratch.
    values: Vec<Option<(Rows, usize)>>,
    /// Results that lie in some columns of a scratch value.
    moved: HashMap<Tensor, Operand>,
    /// The inputs of this layer's products that lie rounded to f16.
    halved: Vec<linear::Halved>,
    /// The orders of this layer's pairs of a row and an expert.
    grouped: Vec<linear::Grouped>,
    /// The states whose slots have a dispatch to copy them.
    copied: HashSet<StateId>,
    /// What the dispatches emitted next belong to: their nodes, and their kernel's name and tier.
    nodes: Range<usize>,
    name: String,
    tier: Tier,
}

impl<'a> Lowering<'a> {
    fn single(&mut self, node: &Node, maps: &[Node]) -> Result<()> {
        let epilogue = &Epilogue::new(self.graph, node, maps);
        match (&node.op, maps.last().unwrap_or(node).output) {
            (&Op::Linear { x, weight, bias, options }, Some(out)) => {
                self.linear([x, weight], bias, options, epilogue, out)?
            }
            (&Op::Embed { table, ids }, Some(out)) => self.embed(table, ids, out)?,
            (&Op::HostRows { table }, Some(out)) => self.host_rows(table, out)?,
            (&Op::EmbedPositions { table }, Some(out)) => self.embed_rows(table, Lookup::Positions, out)?,
            (Op::CausalConv(op), Some(out)) => self.causal_conv(op, out)?,
            (Op::GatedDelta(op), Some(out)) => self.gated_delta(op, None, out)?,
            (Op::SelectiveScan(op), Some(out)) => self.selective_scan(op, out)?,
            (&Op::HeadLinear { x, weight }, Some(out)) => self.head_linear([x, weight], out)?,
            (&Op::JoinHeads { a, b }, Some(out)) => self.join_heads([a, b], out),
            (&Op::SelectOutputs { x }, Some(out)) => self.select_outputs(x, out)?,
            (Op::Map { function, operands }, Some(out)) => self.map(*function, operands, epilogue, out)?,
            (&Op::Norm { x, norm }, Some(out)) => self.norm(x, norm, epilogue, out)?,
            (&Op::GroupNorm { x, groups, norm }, Some(out)) => {
                self.group_norm(x, groups, norm, epilogue, out)?
            }
            (&Op::Softmax { x }, Some(out)) => self.softmax(x, out)?,
            (&Op::Matmul { a, b, alpha, addend, beta }, Some(out)) => {
                self.matmul([a, b], alpha, (addend, beta), epilogue, out)?
            }
            (&Op::Conv2d { x, weight, bias, window }, Some(out)) => {
                self.conv2d([x, weight], bias, window, epilogue, out)?
            }
            (Op::Attention(op), Some(out)) => self.attention(op, &[], out)?,
            (&Op::Rotate { x, cos, sin, pairs }, Some(out)) => self.rotate([x, cos, sin], pairs, out)?,
            (Op::Route(op), Some(out)) => self.route(op, out)?,
            (&Op::Sample { logits }, Some(out)) => self.sample(logits, out)?,
            (op, _) => return Err(self.unsupported(format!("the {} op", op.name()))),
        }
        Ok(())
    }

    fn begin(&mut self, name: impl Into<String>) {
        self.name = name.into();
        self.tier = self
            .target
            .demotions
            .get(&self.name)
            .map_or(self.target.tier, |&tier| tier.min(self.target.tier));
    }

    /// A kernel that the self-check holds to the lowest tier does without them.
    fn has_short_types(&self) -> bool {
        self.target.caps.short_types && self.target.demotions.get(&self.name) != Some(&Tier::Portable)
    }

    /// Whether a kernel loads any of these matrices 16 bits at a time.
    fn has_short_loads(&self, layouts: &[Layout]) -> bool {
        self.has_short_types() && layouts.iter().any(Layout::is_short_aligned)
    }

    fn matrix_units(&self, Matrices { side, width }: Matrices) -> MatrixUnits {
        let (vector_tiles, on_metal) = (self.target.tuning.packed_halves, self.target.caps.api == Api::Metal);
        MatrixUnits { needs_matrices: true, side, width, vector_tiles, on_metal }
    }

    /// One of `options`, of which there is at least one, for the kernel of `subject`.
    fn choose<T: ToString>(&mut self, subject: &str, workload: Workload, mut options: Vec<T>) -> T {
        let names = options.iter().map(T::to_string).collect();
        let tunable = Tunable::new(subject, workload, names, self.nodes.clone());
        let answer = self.target.tuning.answer(&tunable);
        self.tunables.extend((options.len() > 1).then_some(tunable));
        options.swap_remove(answer)
    }

    fn unsupported(&self, what: String) -> Error {
        self.target.unsupported(what)
    }

    fn operand(&mut self, tensor: Tensor) -> Operand {
        let (root, info) = (self.graph.root(tensor), self.graph.info(tensor));
        if let Some(&place) = self.moved.get(&root) {
            return Operand { offset: place.offset + info.offset, ..place };
        }
        let whole = self.graph.info(root);
        let resource = match whole.origin {
            Origin::External(slot) => Resource::External(slot),
            _ => {
                self.values[root.index()] = Some((whole.shape.rows, whole.row_bytes()));
                Resource::Value(root.index())
            }
        };
        Operand { resource, offset: info.offset, stride: info.row_stride() }
    }

    fn scratch(&mut self, rows: Rows, row_words: usize) -> Operand {
        self.values.push(Some((rows, 4 * row_words)));
        Operand { resource: Resource::Value(self.values.len() - 1), offset: 0, stride: row_words }
    }

    fn dims<const RANK: usize>(&self, tensor: Tensor) -> Result<[usize; RANK]> {
        let shape = &self.graph.info(tensor).shape;
        let dims = shape.fixed_dims().and_then(|dims| dims.try_into().ok());
        dims.ok_or_else(|| Error::Invalid(format!("expected {RANK} fixed dimensions, found {shape:?}")))
    }

    fn weight(&self, tensor: Tensor) -> Result<&'a Weight> {
        self.graph.weight(tensor).ok_or_else(|| Error::Invalid(format!("{tensor:?} is not a weight")))
    }

    fn words(&mut self, words: Vec<u32>) -> Resource {
        let known = self
            .constants
            .iter()
            .position(|constant| matches!(constant, Constant::Words(same) if *same == words));
        Resource::Constant(known.unwrap_or_else(|| {
            self.constants.push(Constant::Words(words));
            self.constants.len() - 1
        }))
    }

    fn vector(&mut self, tensor: Tensor) -> Result<Resource> {
        let words = self.weight(tensor)?.to_f32()?.into_iter().map(f32::to_bits).collect();
        Ok(self.words(words))
    }

    fn pieces(&self, tensor: Tensor) -> Result<Vec<Range<usize>>> {
        self.target.pieces(self.weight(tensor)?)
    }

    /// Binds one of a matrix's pieces as `matrix` in `kernels/linear/weights.wgsl` expects.
    fn bind_matrix(
        &mut self,
        bindings: Bindings,
        name: &str,
        tensor: Tensor,
        rows: Range<usize>,
    ) -> Result<(Bindings, Layout)> {
        let weight = self.weight(tensor)?.slice_rows(rows.clone())?;
        let layout = Layout::new(&weight, self.target.tuning.repack);
        let matrix = *self
            .matrices
            .entry((tensor, rows.start))
            .or_insert_with(|| Constant::push_matrix(&mut self.constants, weight, layout.clone()));
        let origin = (!layout.repacked).then_some(Resource::Constant(matrix + 1));
        let bindings =
            bindings.read(name, Resource::Constant(matrix)).read_if(format!("{name}_origin"), origin);
        Ok((self.bind_grids(bindings, &layout), layout))
    }

    /// One buffer serves all of a kernel's matrices that have a grid.
    fn bind_grids(&mut self, bindings: Bindings, layout: &Layout) -> Bindings {
        let is_missing =
            layout.grid.is_some() && bindings.buffers.iter().all(|buffer| buffer.name != "grids");
        bindings.read_if("grids", is_missing.then(|| self.words(GRID_CODES.clone())))
    }

    fn emit(
        &mut self,
        template: &'static str,
        detail: &str,
        Bindings { buffers: bindings, params, fields }: Bindings,
        parameters: impl Serialize,
        grid: impl Fn(&StepSizes) -> [usize; 3] + Send + Sync + 'static,
    ) -> &mut Dispatch {
        debug_assert!(params.len() <= MAX_WORDS, "{template} has {} parameters", params.len());
        let Target { caps, tuning, .. } = self.target;
        let style = Style {
            compact: tuning.compact,
            fast_math: caps.family.is_some(),
            small_groups: tuning.small_groups,
            subgroups: self.tier >= Tier::Subgroup,
        };
        let kernel = Kernel::new(template, &(parameters, style, Interface::new(&bindings, &fields)));
        for binding in bindings.iter().filter(|binding| binding.written) {
            self.halved.retain(|halved| halved.source() != binding.resource);
        }
        let label = format!("{template} {detail}").trim_end().to_owned();
        let index = self.dispatches.len();
        self.dispatches.push(Dispatch {
            name: self.name.clone(),
            label,
            nodes: self.nodes.clone(),
            kernel,
            bindings,
            params,
            grid: Box::new(grid),
            work: Work::Slight,
            least_groups: MIN_GROUPS,
        });
        &mut self.dispatches[index]
    }

    fn finish(mut self) -> Lowered {
        let graph = self.graph;
        graph.inputs().iter().for_each(|&input| _ = self.operand(input));
        let mut lifetimes: Vec<Option<Lifetime>> = vec![None; self.values.len()];
        let mut touch = |value: usize, first: usize, last: usize| {
            if let Some((rows, row_bytes)) = self.values[value] {
                let lifetime = lifetimes[value].get_or_insert(Lifetime { first, last, rows, row_bytes });
                lifetime.last = lifetime.last.max(last);
            }
        };
        graph.inputs().iter().for_each(|input| touch(input.index(), 0, usize::MAX));
        for (at, dispatch) in self.dispatches.iter().enumerate() {
            for binding in &dispatch.bindings {
                if let Resource::Value(value) = binding.resource {
                    touch(value, at, at);
                }
            }
        }
        graph.outputs().iter().for_each(|output| touch(output.index(), 0, usize::MAX));
        let Self { dispatches, constants, tunables, .. } = self;
        Lowered { dispatches, constants, plan: MemoryPlan::new(&lifetimes), tunables }
    }
}
