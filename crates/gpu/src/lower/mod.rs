//! Turns a graph into dispatches. It needs no device, so it runs for any [`Target`] on any machine.

mod attention;
mod heads;
mod linear;
mod rows;
mod sample;
#[cfg(test)]
mod tests;

use std::collections::{BTreeMap, HashMap};

use minijinja::value::Serde;
use minijinja::{Value, context};
use pewter_graph::{Error, Graph, Lifetime, MemoryPlan, Node, Op, PAGE_TOKENS, Result, Rows, Tensor, Weight};
use serde::Serialize;

use crate::dispatch::{Binding, Constant, Dispatch, Lowered, Resource};
use crate::fuse::{Group, fuse};
use crate::layout::Layout;
use crate::shader::Kernel;
use crate::step_data::StepSizes;
use crate::{Caps, Tier, Tuning};

/// The strictest alignment that a device asks of a binding's offset.
const BINDING_ALIGNMENT: usize = 256;

/// Everything that the choice of kernels depends on.
#[derive(Debug, Clone)]
pub struct Target {
    pub caps: Caps,
    pub tier: Tier,
    pub tuning: Tuning,
}

pub fn lower(graph: &Graph, target: &Target) -> Result<Lowered> {
    let tensors = (0..graph.tensor_count()).map(|_| None).collect();
    let mut lowering = Lowering {
        graph,
        target,
        dispatches: Vec::new(),
        constants: Vec::new(),
        values: tensors,
        moved: HashMap::new(),
    };
    for group in fuse(graph) {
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
    /// Rows and bytes in a row: first for the graph's tensors that need memory, then for scratch.
    values: Vec<Option<(Rows, usize)>>,
    /// Results that lie in some columns of a scratch value.
    moved: HashMap<Tensor, Operand>,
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

    /// Binds a matrix as `matrix` in `kernels/weights.wgsl` expects.
    fn bind_matrix(&mut self, bindings: Bindings, name: &str, tensor: Tensor) -> Result<(Bindings, Layout)> {
        let weight = self.weight(tensor)?;
        let layout = Layout::new(weight, self.target.tuning.repack);
        // The remainder that a binding of the mapped file itself would leave.
        let origin = if layout.repacked { 0 } else { weight.location().1.start % BINDING_ALIGNMENT };
        let (bytes, limit) = (origin + weight.bytes().len(), self.target.caps.max_binding_bytes);
        if bytes.next_multiple_of(16) as u64 > limit {
            return Err(self.unsupported(format!(
                "{weight:?}: it takes {bytes} bytes and the largest buffer holds {limit}"
            )));
        }
        let same = |constant: &Constant| matches!(constant, Constant::Matrix { tensor: held, .. } if *held == tensor);
        let index = self.constants.iter().position(same).unwrap_or_else(|| {
            self.constants.push(Constant::Matrix {
                tensor,
                weight: weight.clone(),
                layout: layout.clone(),
                origin,
            });
            self.constants.len() - 1
        });
        let origin = (!layout.repacked).then(|| self.words(vec![origin as u32]));
        Ok((bindings.read(name, Resource::Constant(index)).read_if(format!("{name}_origin"), origin), layout))
    }

    fn emit(
        &mut self,
        template: &'static str,
        detail: &str,
        Bindings(bindings): Bindings,
        constants: Value,
        grid: impl Fn(&StepSizes) -> [usize; 3] + Send + Sync + 'static,
    ) {
        let slots: BTreeMap<&str, Value> = (bindings.iter().enumerate())
            .map(|(slot, binding)| (binding.name.as_str(), context! { slot, written => binding.written }))
            .collect();
        let constants = context! {
            bindings => Value::from(slots),
            page_tokens => PAGE_TOKENS,
            compact => self.target.tuning.compact,
            subgroups => self.target.tier >= Tier::Subgroup,
            ..constants
        };
        let label = format!("{template} {detail}").trim_end().to_owned();
        self.dispatches.push(Dispatch {
            label,
            kernel: Kernel { template, constants },
            bindings,
            grid: Box::new(grid),
        });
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
