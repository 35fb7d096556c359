//! Turns a graph into dispatches. It needs no device, so it runs for any [`Target`] on any machine.

mod attention;
mod heads;
mod linear;
mod rows;
mod sample;
#[cfg(test)]
mod tests;

use std::collections::{BTreeMap, HashMap};
use std::ops::Range;

use minijinja::value::Serde;
use minijinja::{Value, context};
use pewter_graph::{Error, Graph, Lifetime, MemoryPlan, Node, Op, PAGE_TOKENS, Result, Rows, Tensor, Weight};
use serde::Serialize;

use crate::dispatch::{Binding, Constant, Dispatch, Lowered, Resource, Work};
use crate::fuse::{Group, fuse};
use crate::layout::Layout;
use crate::shader::Kernel;
use crate::step_data::StepSizes;
use crate::{Caps, Footprint, Tier, Tuning};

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
        matrices: HashMap::new(),
        values: vec![None; graph.tensor_count()],
        moved: HashMap::new(),
        nodes: 0..0,
        name: String::new(),
        tier: target.tier,
    };
    for (group, nodes) in fuse(graph) {
        lowering.nodes = nodes;
        match group {
            Group::Product(product) => lowering.product(&product)?,
            Group::Heads(jobs) => lowering.heads(&jobs)?,
            Group::Single(node) => lowering.single(node)?,
        }
    }
    Ok(lowering.finish())
}

/// Where the rows of an activation lie, in elements.
#[derive(Debug, Clone, Copy, Serialize)]
struct Operand {
    #[serde(skip)]
    value: usize,
    offset: usize,
    stride: usize,
}

/// The buffers of a dispatch, by the names that its kernel has for them.
struct Bindings(Vec<Binding>);

impl Bindings {
    fn new() -> Self {
        Self(Vec::new()).read("step_data", Resource::StepData)
    }

    fn read(self, name: impl Into<String>, resource: impl Into<Resource>) -> Self {
        self.with(name, resource, false)
    }

    fn write(self, name: impl Into<String>, resource: impl Into<Resource>) -> Self {
        self.with(name, resource, true)
    }

    fn read_if(self, name: impl Into<String>, resource: Option<impl Into<Resource>>) -> Self {
        match resource {
            Some(resource) => self.read(name, resource),
            None => self,
        }
    }

    fn with(mut self, name: impl Into<String>, resource: impl Into<Resource>, written: bool) -> Self {
        self.0.push(Binding { name: name.into(), resource: resource.into(), written });
        self
    }
}

impl From<Operand> for Resource {
    fn from(operand: Operand) -> Self {
        Self::Value(operand.value)
    }
}

impl From<Operand> for Value {
    fn from(operand: Operand) -> Self {
        Serde(operand).into()
    }
}

struct Lowering<'a> {
    graph: &'a Graph,
    target: &'a Target,
    dispatches: Vec<Dispatch>,
    constants: Vec<Constant>,
    /// The constant that holds a weight from some row on.
    matrices: HashMap<(Tensor, usize), usize>,
    /// Rows and bytes in a row: first for the graph's tensors that need memory, then for scratch.
    values: Vec<Option<(Rows, usize)>>,
    /// Results that lie in some columns of a scratch value.
    moved: HashMap<Tensor, Operand>,
    /// What the dispatches emitted next belong to: their nodes, and their kernel's name and tier.
    nodes: Range<usize>,
    name: String,
    tier: Tier,
}

impl<'a> Lowering<'a> {
    fn single(&mut self, node: &Node) -> Result<()> {
        match (&node.op, node.output) {
            (&Op::Embed { table }, Some(out)) => self.embed(table, out)?,
            (&Op::SelectOutputs { x }, Some(out)) => self.elementwise("select_outputs", x, None, out),
            (&Op::Copy { x }, Some(out)) => self.elementwise("copy", x, None, out),
            (&Op::Gated { gate, up, activation }, Some(out)) => {
                self.elementwise(rows::activation_name(activation), gate, Some(up), out);
            }
            (&Op::Binary { op, a, b }, Some(out)) => self.elementwise(rows::binary_name(op), a, Some(b), out),
            (&Op::RmsNorm { x, weight, eps }, Some(out)) => {
                self.begin("rms_norm");
                let out = self.operand(out);
                self.rms_norm(x, crate::fuse::Norm { weight, eps }, out, 1)?;
            }
            (&Op::Attention { q, state, scale, window }, Some(out)) => {
                self.attention(q, state, scale, window, out)?
            }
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

    fn unsupported(&self, what: String) -> Error {
        Error::Unsupported(format!("{} cannot run {what}; use --device cpu", self.target.caps.name))
    }

    fn operand(&mut self, tensor: Tensor) -> Operand {
        let (root, info) = (self.graph.root(tensor), self.graph.info(tensor));
        if let Some(&place) = self.moved.get(&root) {
            return Operand { offset: place.offset + info.offset, ..place };
        }
        let whole = self.graph.info(root);
        self.values[root.index()] = Some((whole.shape.rows, whole.row_bytes()));
        Operand { value: root.index(), offset: info.offset, stride: info.row_stride() }
    }

    fn scratch(&mut self, rows: Rows, row_words: usize) -> Operand {
        self.values.push(Some((rows, 4 * row_words)));
        Operand { value: self.values.len() - 1, offset: 0, stride: row_words }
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

    /// The ranges of a matrix's rows that each fit in a buffer.
    fn pieces(&self, tensor: Tensor) -> Result<Vec<Range<usize>>> {
        let weight = self.weight(tensor)?;
        let most = self.target.tuning.largest_piece / weight.row_bytes();
        if most == 0 {
            return Err(self.unsupported(format!("{weight:?}: one row is larger than its largest buffer")));
        }
        let each = weight.rows().div_ceil(weight.rows().div_ceil(most));
        Ok((0..weight.rows()).step_by(each).map(|start| start..weight.rows().min(start + each)).collect())
    }

    /// Binds one of a matrix's pieces as `matrix` in `kernels/weights.wgsl` expects.
    fn bind_matrix(
        &mut self,
        bindings: Bindings,
        name: &str,
        tensor: Tensor,
        rows: Range<usize>,
    ) -> Result<(Bindings, Layout)> {
        let weight = self.weight(tensor)?.slice_rows(rows.clone())?;
        let layout = Layout::new(&weight, self.target.tuning.repack);
        let matrix = *self.matrices.entry((tensor, rows.start)).or_insert_with(|| {
            let matrix = self.constants.len();
            self.constants.push(Constant::Matrix { weight, layout: layout.clone() });
            self.constants.extend((!layout.repacked).then_some(Constant::Origin { matrix }));
            matrix
        });
        let origin = (!layout.repacked).then_some(Resource::Constant(matrix + 1));
        Ok((
            bindings.read(name, Resource::Constant(matrix)).read_if(format!("{name}_origin"), origin),
            layout,
        ))
    }

    fn emit(
        &mut self,
        template: &'static str,
        detail: &str,
        Bindings(bindings): Bindings,
        constants: Value,
        grid: impl Fn(&StepSizes) -> [usize; 3] + Send + Sync + 'static,
    ) -> &mut Dispatch {
        let slots: BTreeMap<&str, Value> = (bindings.iter().enumerate())
            .map(|(slot, binding)| (binding.name.as_str(), context! { slot, written => binding.written }))
            .collect();
        let constants = context! {
            bindings => Value::from(slots),
            page_tokens => PAGE_TOKENS,
            compact => self.target.tuning.compact,
            subgroups => self.tier >= Tier::Subgroup,
            ..constants
        };
        let label = format!("{template} {detail}").trim_end().to_owned();
        let index = self.dispatches.len();
        self.dispatches.push(Dispatch {
            name: self.name.clone(),
            label,
            nodes: self.nodes.clone(),
            kernel: Kernel { template, constants },
            bindings,
            grid: Box::new(grid),
            work: Work::Slight,
        });
        &mut self.dispatches[index]
    }

    fn finish(mut self) -> Lowered {
        let graph = self.graph;
        let inputs: Vec<usize> = graph.inputs().iter().map(|&input| self.operand(input).value).collect();
        let mut lifetimes: Vec<Option<Lifetime>> = vec![None; self.values.len()];
        let mut touch = |value: usize, first: usize, last: usize| {
            if let Some((rows, row_bytes)) = self.values[value] {
                let lifetime = lifetimes[value].get_or_insert(Lifetime { first, last, rows, row_bytes });
                lifetime.last = lifetime.last.max(last);
            }
        };
        inputs.into_iter().for_each(|input| touch(input, 0, usize::MAX));
        for (at, dispatch) in self.dispatches.iter().enumerate() {
            for binding in &dispatch.bindings {
                if let Resource::Value(value) = binding.resource {
                    touch(value, at, at);
                }
            }
        }
        graph.outputs().iter().for_each(|output| touch(output.index(), 0, usize::MAX));
        Lowered { dispatches: self.dispatches, constants: self.constants, plan: MemoryPlan::new(&lifetimes) }
    }
}
