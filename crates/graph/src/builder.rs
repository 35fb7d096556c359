use crate::{
    Activation, BinaryOp, DType, Error, Graph, Node, Op, Origin, Result, Rope, Rows, Shape, State, StateId,
    Tensor, TensorInfo, Weight, ensure,
};

/// Records a graph. Each method checks shapes and types, so that back ends need not. See [`Op`] for
/// what the ops compute.
#[derive(Debug, Default)]
pub struct Builder {
    tensors: Vec<TensorInfo>,
    states: Vec<State>,
    nodes: Vec<Node>,
    inputs: Vec<Tensor>,
    outputs: Vec<Tensor>,
    layer: usize,
}

impl Builder {
    pub fn new() -> Self {
        Self::default()
    }

    pub fn finish(self) -> Graph {
        let Self { tensors, states, nodes, inputs, outputs, .. } = self;
        Graph { tensors: tensors.into(), states: states.into(), nodes, inputs, outputs }
    }

    pub fn shape(&self, tensor: Tensor) -> &Shape {
        &self.tensors[tensor.index()].shape
    }

    /// Starts the next layer: a place where the graph may be cut.
    pub fn next_layer(&mut self) {
        self.layer += 1;
    }

    pub fn weight(&mut self, weight: Weight) -> Tensor {
        let (&rows, inner) = weight.dims().split_first().unwrap_or((&1, &[]));
        let shape = Shape::new(Rows::Fixed(rows), inner);
        self.dense(weight.dtype(), shape, Origin::Weight(weight))
    }

    /// An f32 tensor that the caller writes.
    pub fn input(&mut self, shape: Shape) -> Tensor {
        let tensor = self.dense(DType::F32, shape, Origin::Input);
        self.inputs.push(tensor);
        tensor
    }

    /// Lets the caller read a value, through the handle that this returns.
    pub fn output(&mut self, x: Tensor) -> Result<Tensor> {
        let x = if matches!(self.tensors[x.index()].origin, Origin::Node) { x } else { self.copy(x)? };
        self.outputs.push(x);
        Ok(x)
    }

    pub fn kv_state(&mut self, kv_heads: usize, head_dim: usize) -> Result<StateId> {
        ensure!(
            kv_heads > 0 && head_dim > 0 && head_dim.is_multiple_of(8),
            "attention needs at least one KV head and a head size that is a multiple of 8, not {kv_heads} of {head_dim}"
        );
        self.states.push(State { kv_heads, head_dim });
        Ok(StateId(self.states.len() as u32 - 1))
    }

    /// The same elements with other inner dimensions.
    pub fn reshape(&mut self, x: Tensor, inner: &[usize]) -> Result<Tensor> {
        let x = self.activation(x)?;
        let mut view = self.tensors[x.index()].clone();
        let shape = Shape::new(view.shape.rows, inner);
        ensure!(shape.row_len() == view.shape.row_len(), "cannot reshape {:?} to {shape:?}", view.shape);
        view.strides.splice(1.., shape.dense_strides().split_off(1));
        view.shape = shape;
        Ok(self.view(x, view))
    }

    /// `len` indices from `start` along an inner axis; axis 0 is the rows.
    pub fn narrow(&mut self, x: Tensor, axis: usize, start: usize, len: usize) -> Result<Tensor> {
        let mut view = self.computed(x)?.clone();
        let size = axis.checked_sub(1).and_then(|inner| view.shape.inner.get(inner));
        ensure!(
            len > 0 && size.is_some_and(|&size| start.saturating_add(len) <= size),
            "cannot take {len} from index {start} along axis {axis} of {:?}",
            view.shape
        );
        view.shape.inner[axis - 1] = len;
        view.offset += start * view.strides[axis];
        Ok(self.view(x, view))
    }

    /// Swaps two inner axes.
    pub fn transpose(&mut self, x: Tensor, a: usize, b: usize) -> Result<Tensor> {
        let mut view = self.computed(x)?.clone();
        let inner = 1..=view.shape.inner.len();
        ensure!(inner.contains(&a) && inner.contains(&b), "cannot swap axes {a} and {b} of {:?}", view.shape);
        view.shape.inner.swap(a - 1, b - 1);
        view.strides.swap(a, b);
        Ok(self.view(x, view))
    }

    pub fn copy(&mut self, x: Tensor) -> Result<Tensor> {
        let shape = self.computed(x)?.shape.clone();
        Ok(self.node(Op::Copy { x }, shape))
    }

    pub fn embed(&mut self, table: Tensor) -> Result<Tensor> {
        let [_, columns] = self.matrix(table)?;
        Ok(self.node(Op::Embed { table }, Shape::new(Rows::Tokens, &[columns])))
    }

    pub fn select_outputs(&mut self, x: Tensor) -> Result<Tensor> {
        let x = self.activation(x)?;
        let shape = self.shape(x);
        ensure!(
            shape.rows == Rows::Tokens,
            "outputs are selected from a row for each token, not from {shape:?}"
        );
        Ok(self.node(Op::SelectOutputs { x }, Shape::new(Rows::Outputs, &shape.inner)))
    }

    pub fn rms_norm(&mut self, x: Tensor, weight: Tensor, eps: f32) -> Result<Tensor> {
        let x = self.activation(x)?;
        let weight = self.vector(weight, self.shape(x).last())?;
        Ok(self.node(Op::RmsNorm { x, weight, eps }, self.shape(x).clone()))
    }

    pub fn linear(&mut self, x: Tensor, weight: Tensor, bias: Option<Tensor>) -> Result<Tensor> {
        let x = self.activation(x)?;
        let [n, k] = self.matrix(weight)?;
        ensure!(
            self.shape(x).inner == [k],
            "cannot multiply {:?} by {:?}",
            self.shape(x),
            self.constant(weight)?
        );
        let bias = bias.map(|bias| self.vector(bias, n)).transpose()?;
        Ok(self.node(Op::Linear { x, weight, bias }, Shape::new(self.shape(x).rows, &[n])))
    }

    pub fn gated(&mut self, gate: Tensor, up: Tensor, activation: Activation) -> Result<Tensor> {
        let (gate, up) = self.alike(gate, up)?;
        Ok(self.node(Op::Gated { gate, up, activation }, self.shape(gate).clone()))
    }

    pub fn add(&mut self, a: Tensor, b: Tensor) -> Result<Tensor> {
        self.binary(BinaryOp::Add, a, b)
    }

    pub fn binary(&mut self, op: BinaryOp, a: Tensor, b: Tensor) -> Result<Tensor> {
        let (a, b) = self.alike(a, b)?;
        Ok(self.node(Op::Binary { op, a, b }, self.shape(a).clone()))
    }

    pub fn rope(&mut self, x: Tensor, rope: &Rope) -> Result<Tensor> {
        let x = self.activation(x)?;
        let [_, head_dim] = self.heads(x)?;
        let rotated = 2 * rope.frequencies.len();
        ensure!(
            (2..=head_dim).contains(&rotated),
            "cannot rotate {rotated} elements of a head of {head_dim}"
        );
        Ok(self.node(Op::Rope { x, rope: rope.clone() }, self.shape(x).clone()))
    }

    pub fn cache_write(&mut self, k: Tensor, v: Tensor, state: StateId) -> Result<()> {
        let (k, v) = self.alike(k, v)?;
        let State { kv_heads, head_dim } = self.states[state.index()];
        ensure!(
            self.heads(k)? == [kv_heads, head_dim],
            "cannot store {:?} in a cache of {kv_heads} heads of {head_dim}",
            self.shape(k)
        );
        self.nodes.push(Node { op: Op::CacheWrite { k, v, state }, output: None, layer: self.layer });
        Ok(())
    }

    pub fn attention(
        &mut self,
        q: Tensor,
        state: StateId,
        scale: f32,
        window: Option<usize>,
    ) -> Result<Tensor> {
        let q = self.activation(q)?;
        let State { kv_heads, head_dim } = self.states[state.index()];
        let [heads, query_dim] = self.heads(q)?;
        ensure!(
            query_dim == head_dim && heads.is_multiple_of(kv_heads),
            "{heads} query heads of {query_dim} cannot share {kv_heads} KV heads of {head_dim}"
        );
        ensure!(window != Some(0), "an attention window must hold at least one token");
        Ok(self.node(Op::Attention { q, state, scale, window }, self.shape(q).clone()))
    }

    pub fn sample(&mut self, logits: Tensor) -> Result<Tensor> {
        let logits = self.activation(logits)?;
        let shape = self.shape(logits);
        ensure!(
            shape.rows == Rows::Outputs && shape.inner.len() == 1,
            "sampling needs [outputs, vocabulary], not {shape:?}"
        );
        let sampled = self.dense(DType::U32, Shape::new(Rows::Outputs, &[2]), Origin::Node);
        self.nodes.push(Node { op: Op::Sample { logits }, output: Some(sampled), layer: self.layer });
        Ok(sampled)
    }

    fn push(&mut self, info: TensorInfo) -> Tensor {
        self.tensors.push(info);
        Tensor(self.tensors.len() as u32 - 1)
    }

    fn dense(&mut self, dtype: DType, shape: Shape, origin: Origin) -> Tensor {
        self.push(TensorInfo { dtype, strides: shape.dense_strides(), shape, offset: 0, origin })
    }

    fn view(&mut self, of: Tensor, mut view: TensorInfo) -> Tensor {
        if !matches!(view.origin, Origin::View(_)) {
            view.origin = Origin::View(of);
        }
        self.push(view)
    }

    fn node(&mut self, op: Op, shape: Shape) -> Tensor {
        let output = self.dense(DType::F32, shape, Origin::Node);
        self.nodes.push(Node { op, output: Some(output), layer: self.layer });
        output
    }

    fn computed(&self, x: Tensor) -> Result<&TensorInfo> {
        let info = &self.tensors[x.index()];
        ensure!(
            info.dtype == DType::F32 && !matches!(info.origin, Origin::Weight(_)) && info.shape.row_len() > 0,
            "expected an F32 activation that is not empty, found {:?} {} {:?}",
            info.origin,
            info.dtype,
            info.shape
        );
        Ok(info)
    }

    /// `x` in the form that ops take, copied if its rows are not dense.
    fn activation(&mut self, x: Tensor) -> Result<Tensor> {
        if self.computed(x)?.has_dense_rows() { Ok(x) } else { self.copy(x) }
    }

    fn alike(&mut self, a: Tensor, b: Tensor) -> Result<(Tensor, Tensor)> {
        ensure!(self.shape(a) == self.shape(b), "shapes {:?} and {:?} differ", self.shape(a), self.shape(b));
        Ok((self.activation(a)?, self.activation(b)?))
    }

    fn heads(&self, x: Tensor) -> Result<[usize; 2]> {
        match self.shape(x) {
            Shape { rows: Rows::Tokens, inner } if inner.len() == 2 => Ok([inner[0], inner[1]]),
            shape => Err(Error::Invalid(format!("expected [tokens, heads, head size], found {shape:?}"))),
        }
    }

    fn constant(&self, tensor: Tensor) -> Result<&Weight> {
        match &self.tensors[tensor.index()].origin {
            Origin::Weight(weight) if weight.dtype() != DType::U32 => Ok(weight),
            _ => Err(Error::Invalid(format!(
                "expected a weight of real numbers, found {:?}",
                self.shape(tensor)
            ))),
        }
    }

    fn matrix(&self, tensor: Tensor) -> Result<[usize; 2]> {
        let weight = self.constant(tensor)?;
        weight.dims().try_into().map_err(|_| Error::Invalid(format!("expected a matrix, found {weight:?}")))
    }

    /// A weight of `len` elements, widened to F32 so that kernels need one form of it.
    fn vector(&mut self, tensor: Tensor, len: usize) -> Result<Tensor> {
        let weight = self.constant(tensor)?;
        ensure!(weight.dims() == [len], "expected a vector of {len}, found {weight:?}");
        if weight.dtype() == DType::F32 {
            return Ok(tensor);
        }
        let widened = Weight::from_f32(weight.name(), &[len], &weight.to_f32()?)?;
        Ok(self.weight(widened))
    }
}
