//! Puts nodes that a back end can fuse side by side, in whatever order they were recorded. So a fused piece is always a
//! range of nodes, which can be cut out to be checked, timed or moved to another device.

use crate::{Graph, Node, Op, Origin, Rows, Tensor};

impl Graph {
    /// How often each tensor, by [`Tensor::index`], is read by nodes or by the caller, itself or through a view.
    pub fn readers(&self) -> Vec<usize> {
        let mut readers = vec![0; self.tensor_count()];
        for tensor in self.nodes.iter().flat_map(|node| node.op.inputs()).chain(self.outputs.iter().copied())
        {
            readers[self.root(tensor).index()] += 1;
        }
        readers
    }

    /// The result of `node`, if it need not be stored: only `map` reads it, in the same layer and element by element.
    pub fn handed_on(&self, node: &Node, map: &Node, readers: &[usize]) -> Option<Tensor> {
        let (Op::Map { operands, .. }, value) = (&map.op, node.output?) else { return None };
        let (info, uses) = (self.info(value), operands.iter().filter(|&&operand| operand == value).count());
        let is_private = matches!(info.origin, Origin::Node) && uses > 0 && uses == readers[value.index()];
        (is_private && node.layer == map.layer && info.shape == self.info(map.output?).shape).then_some(value)
    }

    /// Whether two tensors lie in the same memory.
    pub fn may_overlap(&self, a: Tensor, b: Tensor) -> bool {
        match (&self.info(a).origin, &self.info(b).origin) {
            (Origin::External(a), Origin::External(b)) => a == b,
            _ => self.root(a) == self.root(b),
        }
    }

    pub(crate) fn ordered(mut self) -> Self {
        let readers = if self.nodes.len() > 2 { self.readers() } else { return self };
        for at in 2..self.nodes.len() {
            let (node, earlier) = (&self.nodes[at], &self.nodes[..at]);
            let is_partner = |other: &Node| {
                self.share_input(other, node)
                    || self.norms_input(other, node)
                    || self.handed_on(other, node, &readers).is_some()
            };
            let mut layer = earlier.iter().rev().take_while(|other| other.layer == node.layer);
            let Some(gap @ 1..) = layer.position(is_partner) else { continue };
            let (partner, between) = (at - gap - 1, &earlier[at - gap..]);
            if self.share_input(&earlier[partner], &between[0]) {
                continue;
            }
            if between.iter().all(|other| self.commute(node, other)) {
                self.nodes[partner + 1..=at].rotate_right(1);
                continue;
            }
            // The node needs something that comes later, so its partner waits, with the maps' own partners.
            let chain = earlier[..=partner].windows(2).rev();
            let first = partner
                - chain.take_while(|pair| self.handed_on(&pair[0], &pair[1], &readers).is_some()).count();
            let can_wait = |one: &Node| {
                one.output.is_some_and(|out| matches!(self.info(out).shape.rows, Rows::Fixed(_)))
                    && between.iter().all(|other| self.commute(one, other))
            };
            if earlier[first..=partner].iter().all(can_wait) {
                self.nodes[first..at].rotate_right(gap);
            }
        }
        self
    }

    /// Whether they are products that one kernel can do. Those of fixed shapes share their staged input from any place.
    fn share_input(&self, a: &Node, b: &Node) -> bool {
        matches!((&a.op, &b.op), (Op::Linear { x, .. }, Op::Linear { x: other, .. }) if x == other)
            && self.is_fusable(a)
            && self.is_fusable(b)
    }

    fn norms_input(&self, norm: &Node, product: &Node) -> bool {
        matches!((&norm.op, &product.op), (Op::Norm { .. }, &Op::Linear { x, .. }) if norm.output == Some(x))
            && self.is_fusable(norm)
            && self.is_fusable(product)
    }

    /// Whether they can run in either order.
    fn commute(&self, a: &Node, b: &Node) -> bool {
        let disturbs = |writer: &Node, other: &Node| {
            let mut touched = other.op.inputs().into_iter().chain(other.output);
            writer.output.is_some_and(|out| touched.any(|tensor| self.may_overlap(tensor, out)))
        };
        !(disturbs(a, b) || disturbs(b, a) || a.op.state().is_some() && b.op.state().is_some())
    }
}
