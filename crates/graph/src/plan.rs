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
    buffers: Vec<Lifetime>,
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
        order.sort_by_key(|(_, value)| value.first);
        let mut plan = Self { buffer_of: vec![None; values.len()], buffers: Vec::new() };
        for (index, value) in order {
            let closest = (plan.buffers.iter_mut().enumerate())
                .filter(|(_, buffer)| buffer.last < value.first && buffer.rows == value.rows)
                .min_by_key(|(_, buffer)| {
                    (buffer.row_bytes < value.row_bytes, buffer.row_bytes.abs_diff(value.row_bytes))
                });
            plan.buffer_of[index] = Some(match closest {
                Some((number, buffer)) => {
                    buffer.last = value.last;
                    buffer.row_bytes = buffer.row_bytes.max(value.row_bytes);
                    number
                }
                None => {
                    plan.buffers.push(value);
                    plan.buffers.len() - 1
                }
            });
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
        self.buffers.iter().map(move |buffer| capacity.rows(buffer.rows) * buffer.row_bytes)
    }
}
