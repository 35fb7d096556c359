use std::collections::BTreeSet;
use std::ops::Range;

use crate::{DType, Graph, Node, Op, Origin, Result, Route, Shape, Tensor, TensorInfo, ensure};

impl Graph {
    pub fn layer_count(&self) -> usize {
        self.nodes.last().map_or(0, |node| node.layer + 1)
    }

    /// The range of nodes that these layers recorded.
    pub fn layer_nodes(&self, layers: Range<usize>) -> Range<usize> {
        let start_of = |layer: usize| self.nodes.partition_point(|node| node.layer < layer);
        start_of(layers.start)..start_of(layers.end)
    }

    /// Cuts out a range of nodes as a graph for one device. Its inputs are the activations that it
    /// reads but does not make, and its outputs are the results that other nodes or the caller read.
    pub fn stage(&self, nodes: Range<usize>) -> Result<Graph> {
        let stage = self.cut(nodes.clone())?;
        ensure!(
            self.unbroken(nodes.clone()) == nodes,
            "nodes {nodes:?} share a cache with another node, so they must stay on its device"
        );
        Ok(stage)
    }

    /// Several stages without state as one graph, for steps that each run one of them.
    pub fn parts(&self, ranges: &[Range<usize>]) -> Graph {
        let (tensors, states) = (self.tensors.clone(), self.states.clone());
        let mut parts = Graph { tensors, states, nodes: Vec::new(), inputs: Vec::new(), outputs: Vec::new() };
        for part in ranges.iter().filter_map(|nodes| self.cut(nodes.clone()).ok()) {
            parts.nodes.extend(part.nodes);
            parts.inputs.extend(part.inputs);
            parts.outputs.extend(part.outputs);
        }
        parts.inputs = BTreeSet::from_iter(parts.inputs).into_iter().collect();
        parts
    }

    /// The same graph with its table of embeddings left on the host, if that saves a device the table's memory.
    pub fn with_table_on_host(&self) -> Option<Graph> {
        let (index, table) = self.nodes.iter().enumerate().find_map(|(index, node)| match node.op {
            Op::Embed { table, ids: None } => Some((index, table)),
            _ => None,
        })?;
        let readers = self.nodes.iter().filter(|node| node.op.inputs().contains(&table)).count();
        let has_one = self.nodes.iter().any(|node| matches!(node.op, Op::HostRows { .. }));
        (readers == 1 && !has_one && self.weight(table)?.columns().is_multiple_of(32)).then(|| {
            let mut graph = self.clone();
            graph.nodes[index].op = Op::HostRows { table };
            graph
        })
    }

    /// The least range around `nodes` that [`Graph::stage`] can cut out.
    pub fn unbroken(&self, mut nodes: Range<usize>) -> Range<usize> {
        loop {
            let states =
                BTreeSet::from_iter(self.nodes[nodes.clone()].iter().filter_map(|node| node.op.state()));
            let shares = |node: &Node| node.op.state().is_some_and(|state| states.contains(&state));
            let start = self.nodes[..nodes.start].iter().position(shares).unwrap_or(nodes.start);
            let end = nodes.end + self.nodes[nodes.end..].iter().rposition(shares).map_or(0, |last| last + 1);
            if (start..end) == nodes {
                return nodes;
            }
            nodes = start..end;
        }
    }

    /// As a stage, but for trying the nodes by themselves: a cache that they only read is filled from two more
    /// inputs. Experts are chosen by logits that are inputs too, since rounding could tip a near-tie between real ones.
    pub fn piece(&self, nodes: Range<usize>) -> Result<Graph> {
        let mut piece = self.cut(nodes)?;
        for (state, _) in Vec::from_iter(piece.used_states()) {
            let mut users = piece.nodes.iter().filter(|node| node.op.state() == Some(state));
            if users.all(|node| matches!(node.op, Op::Attention(_))) {
                let cache = piece.cache(state);
                let mut add =
                    |size: usize| piece.add_input(Shape::new(cache.rows(), &[cache.kv_heads, size]));
                let (k, v) = (add(cache.key_dim), (!cache.latent).then(|| add(cache.value_dim)));
                let layer = piece.nodes[0].layer;
                piece.nodes.insert(0, Node { op: Op::CacheWrite { k, v, state }, output: None, layer });
            }
        }
        let is_missing = |node: &&Node| {
            matches!(node.op, Op::Route(_))
                && node.output.is_some_and(|routes| piece.inputs.contains(&routes))
        };
        for router in Vec::from_iter(self.nodes.iter().filter(is_missing)) {
            piece.inputs.retain(|&input| Some(input) != router.output);
            piece.nodes.insert(0, router.clone());
        }
        for index in 0..piece.nodes.len() {
            if let Op::Route(route) = piece.nodes[index].op
                && !piece.inputs.contains(&route.logits)
            {
                let logits = piece.add_input(self.info(route.logits).shape.clone());
                piece.nodes[index].op = Op::Route(Route { logits, ..route });
            }
        }
        Ok(piece)
    }

    fn add_input(&mut self, shape: Shape) -> Tensor {
        let (input, info) =
            (Tensor(self.tensors.len() as u32), TensorInfo::dense(DType::F32, shape, Origin::Input));
        self.tensors = self.tensors.iter().cloned().chain([info]).collect();
        self.inputs.push(input);
        input
    }

    /// A node and the maps that are fused after it, by themselves, for trying them at their real size. All their tensors
    /// are external, but for the results that they hand on and the matrices of a product or an embedding.
    pub fn isolated(&self, nodes: Range<usize>) -> Graph {
        let (nodes, mut tensors, mut roots) = (self.nodes[nodes].to_vec(), self.tensors.to_vec(), Vec::new());
        let stays = |tensor: Tensor| match nodes[0].op {
            _ if nodes[..nodes.len() - 1].iter().any(|node| node.output == Some(tensor)) => true,
            Op::Linear { weight, options, .. } => {
                weight == tensor || options.weights().contains(&Some(tensor))
            }
            Op::Embed { table, .. } => table == tensor && self.weight(tensor).is_some(),
            _ => false,
        };
        let used = nodes.iter().flat_map(|node| node.op.inputs().into_iter().chain(node.output));
        for tensor in used.filter(|&tensor| !stays(tensor)) {
            if !matches!(self.info(tensor).origin, Origin::External(_)) {
                let root = self.root(tensor);
                roots.extend((!roots.contains(&root)).then_some(root));
                let slot = roots.iter().take_while(|&&other| other != root).count();
                tensors[tensor.index()].origin = Origin::External(slot);
            }
        }
        let (tensors, states) = (tensors.into(), self.states.clone());
        Graph { tensors, states, nodes, inputs: Vec::new(), outputs: Vec::new() }
    }

    fn cut(&self, nodes: Range<usize>) -> Result<Graph> {
        ensure!(
            nodes.start <= nodes.end && nodes.end <= self.nodes.len(),
            "the graph has no nodes {nodes:?}"
        );
        let inside: Vec<&Node> = self.nodes[nodes.clone()].iter().collect();
        let outside: Vec<&Node> = self.nodes[..nodes.start].iter().chain(&self.nodes[nodes.end..]).collect();
        let activations_read = |nodes: &[&Node]| -> BTreeSet<Tensor> {
            let roots = nodes.iter().flat_map(|node| node.op.inputs()).map(|tensor| self.root(tensor));
            roots.filter(|&root| self.weight(root).is_none()).collect()
        };
        let written = |nodes: &[Node]| -> BTreeSet<Tensor> {
            nodes.iter().filter_map(|node| Some(self.root(node.output?))).collect()
        };
        let made = written(&self.nodes[nodes.clone()]);
        // A tensor that is written in parts passes through each stage that has one.
        let mut inputs = &activations_read(&inside) - &made;
        inputs.extend(&made & &written(&self.nodes[..nodes.start]));
        let mut wanted = &activations_read(&outside) | &written(&self.nodes[nodes.end..]);
        wanted.extend(&self.outputs);
        Ok(Graph {
            tensors: self.tensors.clone(),
            states: self.states.clone(),
            inputs: inputs.into_iter().collect(),
            outputs: made.intersection(&wanted).copied().collect(),
            nodes: inside.into_iter().cloned().collect(),
        })
    }
}
