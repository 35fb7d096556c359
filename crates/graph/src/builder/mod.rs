mod arrays;
mod attention;
mod experts;
mod steps;
mod views;

use crate::{
    DType, Error, Graph, Node, Op, Origin, Result, Rows, Shape, State, Tensor, TensorInfo, View, Weight,
    ensure,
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
    /// The results of [`Builder::empty`].
    assembled: Vec<Tensor>,
    layer: usize,
}

impl Builder {
    /// Kernels index with 32 bits, and may look a tile past the end.
    pub const MAX_ELEMENTS: usize = (1 << 31) - (1 << 16);

    pub fn new() -> Self {
        Self::default()
    }

    pub fn finish(self) -> Graph {
        let Self { tensors, states, nodes, inputs, outputs, .. } = self;
        Graph { tensors: tensors.into(), states: states.into(), nodes, inputs, outputs }.ordered()
    }

    pub fn shape(&self, tensor: Tensor) -> &Shape {
        &self.tensors[tensor.index()].shape
    }

    pub fn info(&self, tensor: Tensor) -> &TensorInfo {
        &self.tensors[tensor.index()]
    }

    /// Starts the next layer: a place where the graph may be cut.
    pub fn next_layer(&mut self) {
        self.layer += 1;
    }

    pub fn weight(&mut self, weight: Weight) -> Tensor {
        self.dense(weight.dtype(), Shape::fixed(weight.dims()), Origin::Weight(weight))
    }

    /// An f32 tensor that the caller writes.
    pub fn input(&mut self, shape: Shape) -> Tensor {
        self.input_of(DType::F32, shape)
    }

    /// The same of another type, such as U32 for ids.
    pub fn input_of(&mut self, dtype: DType, shape: Shape) -> Tensor {
        let tensor = self.dense(dtype, shape, Origin::Input);
        self.inputs.push(tensor);
        tensor
    }

    /// Elements of the memory that the caller binds to `slot` when the graph runs. The caller sees to it
    /// that they lie within that memory.
    pub fn external(
        &mut self,
        slot: usize,
        dtype: DType,
        dims: &[usize],
        strides: &[usize],
        offset: usize,
    ) -> Tensor {
        let (shape, strides) = (Shape::fixed(dims), strides.to_vec());
        self.push(TensorInfo { dtype, shape, strides, offset, origin: Origin::External(slot) })
    }

    /// Gives the latest result another type.
    pub fn retype(&mut self, result: Tensor, dtype: DType) -> Result<()> {
        self.latest(result)?;
        ensure!(DType::DENSE.contains(&dtype), "a result cannot be {dtype}; use F32, F16 or BF16");
        self.tensors[result.index()].dtype = dtype;
        Ok(())
    }

    /// Whether [`Builder::place`] can have the latest node write `target` directly.
    pub fn can_place(&self, target: Tensor) -> bool {
        let (Some(Node { op, .. }), to) = (self.nodes.last(), self.info(target)) else { return false };
        let spared = |input: Tensor| {
            let from = self.info(input);
            let Origin::External(slot) = to.origin else { return self.root(input) != self.root(target) };
            let same = (from.dtype, &from.shape, &from.strides, from.offset)
                == (to.dtype, &to.shape, &to.strides, to.offset);
            !matches!(from.origin, Origin::External(other) if other == slot)
                || same && op.may_overwrite(input)
        };
        let writable = match op {
            Op::Embed { .. } | Op::Linear { .. } => to.has_dense_rows(),
            Op::Conv2d { .. } => to.is_dense(),
            _ => true,
        };
        writable && self.is_target(target) && op.inputs().into_iter().all(spared)
    }

    /// Sends the latest result to `target`, which is external or part of a [`Builder::empty`], and whose elements must
    /// be distinct. `result` cannot be used afterwards.
    pub fn place(&mut self, result: Tensor, target: Tensor) -> Result<()> {
        let (node, to) = (self.latest(result)?, &self.real(target)?.shape);
        ensure!(self.shape(result) == to, "the result is {:?}, but the output is {to:?}", self.shape(result));
        ensure!(self.is_distinct(target), "a tensor that repeats elements cannot be written");
        ensure!(
            self.can_place(target),
            "{} cannot write straight to this output",
            self.nodes[node].op.name()
        );
        self.nodes[node].output = Some(target);
        Ok(())
    }

    /// Lets the caller read a value, through the handle that this returns.
    pub fn output(&mut self, x: Tensor) -> Result<Tensor> {
        let x = if matches!(self.tensors[x.index()].origin, Origin::Node) { x } else { self.copy(x)? };
        self.outputs.push(x);
        Ok(x)
    }

    fn is_distinct(&self, x: Tensor) -> bool {
        let info @ TensorInfo { shape, strides, .. } = self.info(x);
        let view = |dims| View { dims, strides: strides.clone(), offset: 0 };
        info.is_dense() || shape.fixed_dims().is_some_and(|dims| view(dims).is_distinct())
    }

    fn push(&mut self, info: TensorInfo) -> Tensor {
        self.tensors.push(info);
        Tensor(self.tensors.len() as u32 - 1)
    }

    fn dense(&mut self, dtype: DType, shape: Shape, origin: Origin) -> Tensor {
        self.push(TensorInfo::dense(dtype, shape, origin))
    }

    fn push_node(&mut self, op: Op, dtype: DType, shape: Shape) -> Result<Tensor> {
        let rows = if let Rows::Fixed(count) = shape.rows { count } else { 1 };
        let count = shape.inner.iter().fold(rows, |count, &dim| count.saturating_mul(dim));
        ensure!(
            count <= Self::MAX_ELEMENTS,
            "a result of {shape:?} would pass {} elements; work in pieces",
            Self::MAX_ELEMENTS
        );
        let output = self.dense(dtype, shape, Origin::Node);
        self.nodes.push(Node { op, output: Some(output), layer: self.layer });
        Ok(output)
    }

    /// The index of the last node, if it made `result` and its op can give any type.
    fn latest(&self, result: Tensor) -> Result<usize> {
        let own = matches!(self.info(result).origin, Origin::Node);
        let made = |node: &Node| own && node.output == Some(result) && !node.op.depends_on_step();
        ensure!(
            self.nodes.last().is_some_and(made),
            "{result:?} is not the latest result, or must stay as it is"
        );
        Ok(self.nodes.len() - 1)
    }

    /// A tensor of plain real numbers.
    fn real(&self, x: Tensor) -> Result<&TensorInfo> {
        let info = self.info(x);
        ensure!(
            DType::DENSE.contains(&info.dtype) && info.shape.row_len() > 0,
            "expected F32, F16 or BF16 elements, found {} {:?}",
            info.dtype,
            info.shape
        );
        Ok(info)
    }

    /// The same, and neither a weight nor outside.
    fn computed(&self, x: Tensor) -> Result<&TensorInfo> {
        let info = self.real(x)?;
        ensure!(
            !matches!(self.info(self.root(x)).origin, Origin::Weight(_) | Origin::External(_)),
            "expected an activation, found {:?} {} {:?}",
            info.origin,
            info.dtype,
            info.shape
        );
        Ok(info)
    }

    fn with_dense_rows(&mut self, x: Tensor) -> Result<Tensor> {
        let info = self.real(x)?;
        let is_weight = matches!(self.info(self.root(x)).origin, Origin::Weight(_));
        if info.has_dense_rows() && !is_weight { Ok(x) } else { self.copy(x) }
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
