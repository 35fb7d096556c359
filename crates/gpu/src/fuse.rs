//! Finds runs of nodes that one kernel can do. The builder has put such nodes side by side.

use std::ops::Range;

use pewter_graph::{
    Activation, Attention, CausalConv, DType, Delta, Experts, Function, Graph, Keys, Node, Op, Rope, Rows,
    StateId, Tensor, Weight,
};

/// More would pass the number of bindings that every device has.
const MAX_PARTS: usize = 3;
/// More arrays, with the result's, would pass the parameters that a kernel has. A weight takes none of those, and a
/// convolution's operands few.
const MAX_READS: usize = 4;
/// A longer row would not stay in registers.
const MAX_NORMED_COLUMNS: usize = 8192;

pub enum Group<'a> {
    Product(Product),
    NormedSum(NormedSum),
    Heads(Vec<HeadJob<'a>>),
    /// Attention over a cache, after the jobs that store its keys and values, if any, and the one that makes its
    /// queries, if any.
    Attention {
        op: &'a Attention,
        jobs: Vec<HeadJob<'a>>,
        out: Tensor,
    },
    /// The delta rule, with the convolution of its input.
    Delta {
        op: &'a Delta,
        convolution: &'a CausalConv,
        out: Tensor,
    },
    Mixture(Mixture<'a>),
    /// Any other node, and the maps that its kernel applies to its result.
    Single(&'a Node, &'a [Node]),
}

#[derive(Clone, Copy)]
pub struct Norm {
    pub weight: Tensor,
    pub eps: f32,
}

/// `(residual + norm(x)) * factor`.
pub struct NormedSum {
    pub x: Tensor,
    pub norm: Norm,
    pub residual: Tensor,
    pub factor: f32,
    pub out: Tensor,
}

/// Experts, with the norm before them and the sum after them.
pub struct Mixture<'a> {
    pub op: &'a Experts,
    pub x: Tensor,
    pub norm: Option<Norm>,
    pub residual: Option<Tensor>,
    pub out: Tensor,
}

/// Linear nodes on one input, with the norm before them and the node that finishes them.
pub struct Product {
    pub x: Tensor,
    pub norm: Option<Norm>,
    pub parts: Vec<Part>,
    pub finish: Finish,
}

#[derive(Clone, Copy)]
pub struct Part {
    pub weight: Tensor,
    pub bias: Option<Tensor>,
    pub out: Tensor,
}

#[derive(Clone, Copy)]
pub enum Finish {
    /// Each part writes its own result.
    Plain,
    Residual {
        residual: Tensor,
        out: Tensor,
    },
    Activated {
        activation: Activation,
        out: Tensor,
    },
    /// The one part is the gate of `up`.
    Gating {
        activation: Activation,
        up: Tensor,
        out: Tensor,
    },
    /// The two parts are the gate and `up`, of one type.
    Gated {
        activation: Activation,
        out: Tensor,
    },
}

/// An optional norm and rotation of each head, then a store.
pub struct HeadJob<'a> {
    pub x: Tensor,
    pub norm: Option<Norm>,
    pub rope: Option<&'a Rope>,
    pub to: Destination,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Destination {
    Tensor(Tensor),
    Keys(StateId),
    Values(StateId),
}

/// Each group with the range of nodes that it stands for.
pub fn fuse(graph: &Graph) -> Vec<(Group<'_>, Range<usize>)> {
    let finder = Finder { graph, readers: graph.readers() };
    let mut groups = Vec::new();
    let mut rest = graph.nodes();
    while !rest.is_empty() {
        let (group, taken) = finder
            .product(rest)
            .or_else(|| finder.mixture(rest))
            .or_else(|| finder.normed_sum(rest))
            .or_else(|| finder.heads(rest))
            .or_else(|| finder.delta(rest))
            .unwrap_or_else(|| finder.single(rest));
        let start = graph.nodes().len() - rest.len();
        groups.push((group, start..start + taken));
        rest = &rest[taken..];
    }
    groups
}

/// Its methods match at the start of `nodes` and return how many of them they took.
struct Finder<'a> {
    graph: &'a Graph,
    readers: Vec<usize>,
}

impl<'a> Finder<'a> {
    fn read_once(&self, tensor: Tensor) -> bool {
        self.readers[tensor.index()] == 1
    }

    fn single(&self, nodes: &'a [Node]) -> (Group<'a>, usize) {
        let mut reads = nodes[0].op.inputs();
        let taken = 1 + nodes.windows(2).take_while(|pair| self.extends(&nodes[0], pair, &mut reads)).count();
        (Group::Single(&nodes[0], &nodes[1..taken]), taken)
    }

    /// Whether the kernel of `first`, which has got to the first of a `pair`, can go on to the second. It `reads` these
    /// tensors so far.
    fn extends(&self, first: &Node, pair: &[Node], reads: &mut Vec<Tensor>) -> bool {
        let (graph, map) = (self.graph, &pair[1]);
        let (Op::Map { function, operands }, Some(out)) = (&map.op, map.output) else { return false };
        let Some(value) = graph.handed_on(&pair[0], map, &self.readers) else { return false };
        let others = operands.iter().copied().filter(|&operand| operand != value);
        reads.extend(others.clone());
        let (info, rank) = (graph.info(out), graph.info(out).strides.len());
        // The kernel goes along the last axis, and would be slow on a tensor that lies otherwise.
        let is_along = |tensor: Tensor| graph.strides_as(tensor, rank)[rank - 1] <= 1;
        let is_like_out =
            |tensor: Tensor| graph.info(tensor).is_dense() && graph.info(tensor).shape == info.shape;
        let mut tensors = others.chain([out]);
        let suits = match first.op {
            Op::Linear { .. } => reads.len() <= MAX_READS + 1 && tensors.all(is_along),
            Op::Conv2d { .. } => reads.len() <= MAX_READS + 1 && tensors.all(is_like_out),
            Op::Map { function: Function::Copy, .. } => false,
            Op::Map { .. } | Op::Norm { .. } | Op::GroupNorm { .. } | Op::Matmul { .. } => {
                reads.len() <= MAX_READS && tensors.all(is_along)
            }
            _ => false,
        };
        // F32 rows that vary are a language model's, whose kernels have their own ways to finish.
        suits
            && (matches!(info.shape.rows, Rows::Fixed(_)) || graph.info(value).dtype != DType::F32)
            && function.amount().is_none_or(f32::is_finite)
            && !reads.iter().any(|&read| graph.may_overlap(read, out))
    }

    /// The input and the settings of a fusable norm.
    fn norm(&self, node: &Node) -> Option<(Tensor, Norm)> {
        let Op::Norm { x, norm } = node.op else { return None };
        self.graph.is_fusable(node).then_some((x, Norm { weight: norm.scale?, eps: norm.eps }))
    }

    fn normed_sum(&self, nodes: &[Node]) -> Option<(Group<'a>, usize)> {
        let Op::Norm { x, norm } = nodes[0].op else { return None };
        let (residual, sum, shape) = (norm.shift?, nodes[0].output?, &self.graph.info(x).shape);
        let fusable = |op: Op, out: Tensor| Node { op, output: Some(out), ..nodes[0] };
        let adds_to = |out: Tensor| {
            self.graph
                .is_fusable(&fusable(Op::Map { function: Function::Add, operands: vec![x, residual] }, out))
        };
        let (_, norm) =
            self.norm(&fusable(Op::Norm { x, norm: pewter_graph::Norm { shift: None, ..norm } }, sum))?;
        let columns = shape.row_len();
        if !(adds_to(sum)
            && shape.inner.len() == 1
            && columns.is_multiple_of(4)
            && columns <= MAX_NORMED_COLUMNS)
        {
            return None;
        }
        let (factor, out, taken) = match nodes.get(1) {
            Some(&Node {
                op: Op::Map { function: Function::Scale(factor), ref operands },
                output: Some(out),
                ..
            }) if operands[..] == [sum] && self.read_once(sum) && adds_to(out) => (factor, out, 2),
            _ => (1.0, sum, 1),
        };
        Some((Group::NormedSum(NormedSum { x, norm, residual, factor, out }), taken))
    }

    fn product(&self, nodes: &[Node]) -> Option<(Group<'a>, usize)> {
        let (x, norm, parts) = match nodes[0].op {
            Op::Linear { x, .. } if self.graph.is_fusable(&nodes[0]) => (x, None, self.parts(nodes, x)),
            Op::Norm { .. } => {
                let ((x, norm), normed) = (self.norm(&nodes[0])?, nodes[0].output?);
                let parts = self.parts(&nodes[1..], normed);
                (!parts.is_empty() && parts.len() == self.readers[normed.index()]).then_some(())?;
                (x, Some(norm), parts)
            }
            _ => return None,
        };
        let taken = usize::from(norm.is_some()) + parts.len();
        let finish = nodes.get(taken).and_then(|node| self.finish(node, &parts));
        let product = Product { x, norm, parts, finish: finish.unwrap_or(Finish::Plain) };
        Some((Group::Product(product), taken + usize::from(finish.is_some())))
    }

    /// Parts share a staged input, whose form differs between dense and quantised weights.
    fn parts(&self, nodes: &[Node], input: Tensor) -> Vec<Part> {
        let quantized = |part: &Part| self.graph.info(part.weight).dtype.is_quantized();
        let linears = nodes.iter().take(MAX_PARTS).map_while(|node| match node.op {
            Op::Linear { x, weight, bias, .. } if x == input && self.graph.is_fusable(node) => {
                Some(Part { weight, bias, out: node.output? })
            }
            _ => None,
        });
        let mut parts: Vec<Part> = Vec::new();
        for part in linears {
            if parts.first().is_some_and(|first| quantized(first) != quantized(&part)) {
                break;
            }
            parts.push(part);
        }
        parts
    }

    fn finish(&self, node: &Node, parts: &[Part]) -> Option<Finish> {
        let out = node.output.filter(|_| parts.iter().all(|part| self.read_once(part.out)))?;
        let dtype = |part: &Part| self.graph.weight(part.weight).map(Weight::dtype);
        let Op::Map { function, operands } = &node.op else { return None };
        match (*function, &operands[..], parts) {
            _ if function.amount().is_some() => None,
            (Function::Activate(activation), &[x], [part])
                if part.out == x && self.graph.info(out).dtype == DType::F32 =>
            {
                Some(Finish::Activated { activation, out })
            }
            _ if !self.graph.is_fusable(node) => None,
            (Function::Add, &[a, b], [part]) if part.out == a || part.out == b => {
                Some(Finish::Residual { residual: if part.out == a { b } else { a }, out })
            }
            (Function::Gate(activation), &[gate, up], [part]) if part.out == gate => {
                Some(Finish::Gating { activation, up, out })
            }
            (Function::Gate(activation), &[gate, up], [first, second])
                if (first.out, second.out) == (gate, up) && dtype(first) == dtype(second) =>
            {
                Some(Finish::Gated { activation, out })
            }
            _ => None,
        }
    }

    fn mixture(&self, nodes: &'a [Node]) -> Option<(Group<'a>, usize)> {
        let norm = self.norm(&nodes[0]);
        let at = usize::from(norm.is_some());
        let &Node { op: Op::Experts(ref op), output: Some(sum), .. } = nodes.get(at)? else { return None };
        (norm.is_none() || nodes[0].output == Some(op.x) && self.read_once(op.x)).then_some(())?;
        let part = Part { weight: op.down.weight, bias: None, out: sum };
        let (residual, out) = match nodes.get(at + 1).and_then(|node| self.finish(node, &[part])) {
            Some(Finish::Residual { residual, out }) => (Some(residual), out),
            _ => (None, sum),
        };
        let (x, norm) = norm.map_or((op.x, None), |(x, norm)| (x, Some(norm)));
        Some((
            Group::Mixture(Mixture { op, x, norm, residual, out }),
            at + 1 + usize::from(residual.is_some()),
        ))
    }

    fn delta(&self, nodes: &'a [Node]) -> Option<(Group<'a>, usize)> {
        let (Op::CausalConv(convolution), Op::GatedDelta(op)) = (&nodes[0].op, &nodes.get(1)?.op) else {
            return None;
        };
        let is_its_own = nodes[0].output == Some(op.qkv) && self.read_once(op.qkv);
        is_its_own.then_some((Group::Delta { op, convolution, out: nodes[1].output? }, 2))
    }

    fn heads(&self, nodes: &'a [Node]) -> Option<(Group<'a>, usize)> {
        let run = nodes
            .iter()
            .take_while(|node| matches!(node.op, Op::Rope { .. }) || self.norm(node).is_some())
            .count();
        let attention_at = |index: usize| match nodes.get(index)? {
            Node { op: Op::Attention(op @ Attention { keys: Keys::Cached(state), .. }), output, .. } => {
                Some((op, *state, (*output)?))
            }
            _ => None,
        };
        if let Some(jobs) = nodes.get(run).and_then(|node| self.stores(&nodes[..run], node)) {
            let takes_all = |&(&Attention { q, .. }, state, _): &(&Attention, StateId, Tensor)| {
                let own = [Destination::Keys(state), Destination::Values(state), Destination::Tensor(q)];
                let is_of_tokens = |x: Tensor| self.graph.info(x).shape.rows == Rows::Tokens;
                jobs.iter().zip(own).all(|(job, own)| job.to == own && is_of_tokens(job.x))
                    && is_of_tokens(q)
                    && !self.graph.cache(state).latent
                    && (jobs.len() == 2 || self.read_once(q))
            };
            return Some(match attention_at(run + 1).filter(takes_all) {
                Some((op, _, out)) => (Group::Attention { op, jobs, out }, run + 2),
                None => (Group::Heads(jobs), run + 1),
            });
        }
        if let Some((op, _, out)) = attention_at(run).filter(|(op, ..)| run > 0 && self.read_once(op.q)) {
            let mut left: Vec<&Node> = nodes[..run].iter().collect();
            let jobs = vec![self.peel(&mut left, op.q, Destination::Tensor(op.q))];
            if left.is_empty() {
                return Some((Group::Attention { op, jobs, out }, run + 1));
            }
        }
        let Op::Rope { x, rope } = &nodes[0].op else { return None };
        let job = HeadJob { x: *x, norm: None, rope: Some(rope), to: Destination::Tensor(nodes[0].output?) };
        Some((Group::Heads(vec![job]), 1))
    }

    /// A cache write with `before` it nothing but the norms and rotations of its keys, its values and
    /// one query tensor.
    fn stores(&self, before: &'a [Node], write: &Node) -> Option<Vec<HeadJob<'a>>> {
        let Op::CacheWrite { k, v, state } = write.op else { return None };
        let mut left: Vec<&Node> = before.iter().collect();
        let mut jobs = vec![self.peel(&mut left, k, Destination::Keys(state))];
        jobs.extend(v.map(|v| self.peel(&mut left, v, Destination::Values(state))));
        if let Some(Node { op: Op::Rope { .. }, output: Some(q), .. }) = left.last()
            && [*q, k].iter().all(|&x| self.graph.info(x).shape.rows == Rows::Tokens)
        {
            jobs.push(self.peel(&mut left, *q, Destination::Tensor(*q)));
        }
        let made_here =
            |tensor: Tensor| before.iter().any(|node| node.output == Some(self.graph.root(tensor)));
        (left.is_empty() && !jobs.iter().any(|job| made_here(job.x))).then_some(jobs)
    }

    /// Takes from `left` the rotation and the norm that lead to `result`.
    fn peel(&self, left: &mut Vec<&'a Node>, result: Tensor, to: Destination) -> HeadJob<'a> {
        let mut job = HeadJob { x: result, norm: None, rope: None, to };
        while let Some(at) = left.iter().position(|node| node.output == Some(job.x)) {
            let kept = matches!(to, Destination::Tensor(stored) if stored == job.x);
            match (&left[at].op, self.norm(left[at])) {
                _ if job.norm.is_some() || !(kept || self.read_once(job.x)) => break,
                (Op::Rope { x, rope }, _) if job.rope.is_none() => (job.x, job.rope) = (*x, Some(rope)),
                (_, Some((x, norm))) => (job.x, job.norm) = (x, Some(norm)),
                _ => break,
            }
            left.remove(at);
        }
        job
    }
}
