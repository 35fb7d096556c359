use std::cmp::Reverse;
use std::collections::BTreeMap;

use crate::{Capacity, Graph, Origin, Rows, Tensor};

/// A value that needs memory from the command that writes it to the last one that reads it.
#[derive(Debug, Clone, Copy)]
pub struct Lifetime {
    pub first: usize,
    /// Inclusive, so a command never writes the buffer that it reads.
    pub last: usize,
    pub rows: Rows,
    pub row_bytes: usize,
}

/// Which values share a buffer.
///
/// Values get whole buffers rather than offsets in one arena, because a GPU dispatch cannot bind one
/// buffer for both reading and writing. The plan holds for any capacity.
#[derive(Debug, Clone, Default)]
pub struct MemoryPlan {
    buffer_of: Vec<Option<usize>>,
    /// The rows of each, and the bytes in a row.
    buffers: Vec<(Rows, usize)>,
}

impl MemoryPlan {
    /// Plans values by their index; `None` needs no memory.
    pub fn new(values: &[Option<Lifetime>]) -> Self {
        let mut order: Vec<(usize, Lifetime)> =
            values.iter().enumerate().filter_map(|(index, value)| Some((index, (*value)?))).collect();
        for (_, value) in &mut order {
            // Values of fixed shapes can share a buffer whatever their rows.
            if let Rows::Fixed(rows) = value.rows {
                (value.rows, value.row_bytes) = (Rows::Fixed(1), rows * value.row_bytes);
            }
        }
        // Those go largest first. In the order of time, each piece of a tensor that is made in pieces could settle in a
        // large buffer that was free for a moment.
        order.sort_by_key(|(_, value)| {
            (Reverse((value.rows == Rows::Fixed(1)).then_some(value.row_bytes)), value.first)
        });
        let mut plan = Self { buffer_of: vec![None; values.len()], buffers: Vec::new() };
        // For each buffer, the last command of each of its values by the first.
        let mut uses: Vec<BTreeMap<usize, usize>> = Vec::new();
        for (index, Lifetime { first, last, rows, row_bytes }) in order {
            let is_free =
                |number: usize| uses[number].range(..=last).next_back().is_none_or(|(_, &end)| end < first);
            let closest = (plan.buffers.iter().enumerate())
                .filter(|&(number, buffer)| buffer.0 == rows && is_free(number))
                .min_by_key(|&(_, &(_, bytes))| (bytes < row_bytes, bytes.abs_diff(row_bytes)));
            let number = closest.map_or(uses.len(), |(number, _)| number);
            if number == uses.len() {
                plan.buffers.push((rows, 0));
                uses.push(BTreeMap::new());
            }
            plan.buffers[number].1 = plan.buffers[number].1.max(row_bytes);
            uses[number].insert(first, last);
            plan.buffer_of[index] = Some(number);
        }
        plan
    }

    /// Plans the graph's root tensors, by [`Tensor::index`], for a back end that runs a command for
    /// each node.
    pub fn for_graph(graph: &Graph) -> Self {
        let mut values: Vec<Option<Lifetime>> = vec![None; graph.tensor_count()];
        let mut touch = |tensor: Tensor, first: usize, last: usize| {
            let root = graph.root(tensor);
            if !matches!(graph.info(root).origin, Origin::Weight(_) | Origin::External(_)) {
                let info = graph.info(root);
                let fresh = Lifetime { first, last, rows: info.shape.rows, row_bytes: info.row_bytes() };
                let value = values[root.index()].get_or_insert(fresh);
                value.last = value.last.max(last);
            }
        };
        graph.inputs().iter().for_each(|&input| touch(input, 0, usize::MAX));
        for (at, node) in graph.nodes().iter().enumerate() {
            node.op.inputs().into_iter().chain(node.output).for_each(|tensor| touch(tensor, at, at));
        }
        graph.outputs().iter().for_each(|&output| touch(output, 0, usize::MAX));
        Self::new(&values)
    }

    pub fn buffer_of(&self, value: usize) -> Option<usize> {
        self.buffer_of[value]
    }

    /// The size of each buffer.
    pub fn buffer_bytes(&self, capacity: Capacity) -> impl Iterator<Item = usize> {
        self.buffers.iter().map(move |&(rows, row_bytes)| capacity.rows(rows) * row_bytes)
    }
}
