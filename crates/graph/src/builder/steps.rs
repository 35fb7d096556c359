//! The ops that depend on a step: its tokens, their positions, its pages or its sampling.

use super::Builder;
use crate::{
    CausalConv, DType, Delta, Error, Op, Result, Rope, Rows, Scan, Shape, State, StateId, Tensor, ensure,
};

impl Builder {
    /// So much of each sequence's slot, for one op to keep what it likes in.
    pub fn slot_state(&mut self, bytes: usize) -> Result<StateId> {
        ensure!(bytes > 0 && bytes.is_multiple_of(16), "a state must be a multiple of 16 bytes, not {bytes}");
        Ok(self.state(State::Slot { bytes }))
    }

    pub(super) fn state(&mut self, state: State) -> StateId {
        self.states.push(state);
        StateId(self.states.len() as u32 - 1)
    }

    pub fn embed(&mut self, table: Tensor) -> Result<Tensor> {
        let [_, columns] = self.matrix(table)?;
        self.node(Op::Embed { table, ids: None }, Shape::new(Rows::Tokens, &[columns]))
    }

    pub fn embed_positions(&mut self, table: Tensor) -> Result<Tensor> {
        let [_, columns] = self.matrix(table)?;
        self.node(Op::EmbedPositions { table }, Shape::new(Rows::Tokens, &[columns]))
    }

    pub fn host_rows(&mut self, table: Tensor) -> Result<Tensor> {
        let [_, columns] = self.matrix(table)?;
        ensure!(
            columns.is_multiple_of(32),
            "a table on the host needs rows of a multiple of 32, not {columns}"
        );
        ensure!(
            !self.nodes.iter().any(|node| matches!(node.op, Op::HostRows { .. })),
            "a graph can have only one table on the host"
        );
        self.node(Op::HostRows { table }, Shape::new(Rows::Tokens, &[columns]))
    }

    pub fn select_outputs(&mut self, x: Tensor) -> Result<Tensor> {
        let x = self.activation(x)?;
        let shape = self.shape(x);
        ensure!(
            shape.rows == Rows::Tokens,
            "outputs are selected from a row for each token, not from {shape:?}"
        );
        self.node(Op::SelectOutputs { x }, Shape::new(Rows::Outputs, &shape.inner))
    }

    pub fn rope(&mut self, x: Tensor, rope: &Rope) -> Result<Tensor> {
        let x = self.activation(x)?;
        let [_, head_dim] = self.heads(x)?;
        let rotated = 2 * rope.frequencies.len();
        ensure!(
            rope.first.is_multiple_of(8) && (2..=head_dim.saturating_sub(rope.first)).contains(&rotated),
            "cannot rotate {rotated} elements of a head of {head_dim}, from element {} on",
            rope.first
        );
        ensure!(
            rope.axes.iter().all(|axes| 2 * axes.len() == rotated && axes.iter().all(|&axis| axis < 3)),
            "each rotated pair needs one of three axes"
        );
        self.node(Op::Rope { x, rope: rope.clone() }, self.shape(x).clone())
    }

    /// It has a state of its own.
    pub fn causal_conv(
        &mut self,
        x: Tensor,
        weight: Tensor,
        bias: Option<Tensor>,
        silu: bool,
    ) -> Result<Tensor> {
        let (x, [channels, kernel_size]) = (self.activation(x)?, self.matrix(weight)?);
        let shape = Shape::new(Rows::Tokens, &[channels]);
        ensure!(
            *self.shape(x) == shape,
            "cannot convolve {:?} with a weight of {channels} channels",
            self.shape(x)
        );
        ensure!(
            channels.is_multiple_of(4),
            "a causal convolution needs a multiple of 4 channels, not {channels}"
        );
        let bias = bias.map(|bias| self.vector(bias, channels)).transpose()?;
        let state = self.slot_state(DType::F32.bytes(kernel_size * channels))?;
        self.node(Op::CausalConv(CausalConv { x, weight, bias, silu, state }), shape)
    }

    pub fn gated_delta(&mut self, mut delta: Delta) -> Result<Tensor> {
        let (Delta { heads, size, key_heads, state, .. }, channels) = (delta, delta.channels());
        ensure!(
            heads > 0 && (32..=128).contains(&size) && size.is_multiple_of(32),
            "linear attention needs at least one head and a size of 32, 64, 96 or 128, not {heads} of {size}"
        );
        ensure!(heads.is_multiple_of(key_heads), "{heads} heads cannot share {key_heads} key heads");
        self.check_slot(state, Delta::state_bytes(heads, size))?;
        let Delta { qkv, z, a, b, rate, a_bias, norm, .. } = &mut delta;
        for (x, width) in [(qkv, channels), (z, heads * size), (a, heads), (b, heads)] {
            *x = self.of_tokens(*x, width)?;
        }
        for (vector, len) in [(rate, heads), (a_bias, heads), (norm, size)] {
            *vector = self.vector(*vector, len)?;
        }
        self.node(Op::GatedDelta(delta), Shape::new(Rows::Tokens, &[heads * size]))
    }

    pub fn selective_scan(&mut self, mut scan: Scan) -> Result<Tensor> {
        let Scan { xbc, z, dt, rate, dt_bias, skip, sizes, state } = &mut scan;
        ensure!(sizes.are_supported(), "a selective scan needs {}, not {sizes:?}", crate::ScanSizes::RULE);
        self.check_slot(*state, sizes.state_bytes())?;
        for (x, width) in [(xbc, sizes.channels()), (z, sizes.width()), (dt, sizes.heads)] {
            *x = self.of_tokens(*x, width)?;
        }
        for vector in [rate, dt_bias, skip] {
            *vector = self.vector(*vector, sizes.heads)?;
        }
        self.node(Op::SelectiveScan(scan), Shape::new(Rows::Tokens, &[scan.sizes.width()]))
    }

    fn check_slot(&self, state: StateId, bytes: usize) -> Result<()> {
        ensure!(
            self.states[state.index()] == State::Slot { bytes }
                && self.nodes.iter().all(|node| node.op.state() != Some(state)),
            "a recurrence needs a state of its own for its matrices, of {bytes} bytes"
        );
        Ok(())
    }

    /// `x` as an activation, which must have a vector of `width` for each token.
    fn of_tokens(&mut self, x: Tensor, width: usize) -> Result<Tensor> {
        let (x, expected) = (self.activation(x)?, Shape::new(Rows::Tokens, &[width]));
        ensure!(*self.shape(x) == expected, "expected {expected:?}, found {:?}", self.shape(x));
        Ok(x)
    }

    pub fn join_heads(&mut self, a: Tensor, b: Tensor) -> Result<Tensor> {
        let ([heads, first], [others, second], rows) =
            (self.dense_heads(a)?, self.dense_heads(b)?, self.shape(a).rows);
        ensure!(
            (rows, heads) == (self.shape(b).rows, others),
            "cannot join the heads of {:?} and {:?}",
            self.shape(a),
            self.shape(b)
        );
        self.node(Op::JoinHeads { a, b }, Shape::new(rows, &[heads, first + second]))
    }

    /// As [`Builder::heads`], for F32 heads whose own elements are neighbours.
    pub(super) fn dense_heads(&self, x: Tensor) -> Result<[usize; 2]> {
        let (dims, info) = (self.heads(x)?, self.computed(x)?);
        ensure!(
            info.dtype == DType::F32 && info.strides[2] == 1,
            "expected dense heads of F32, found {info:?}"
        );
        Ok(dims)
    }

    pub fn sample(&mut self, logits: Tensor) -> Result<Tensor> {
        let logits = self.activation(logits)?;
        let shape = self.shape(logits);
        ensure!(
            shape.rows == Rows::Outputs && shape.inner.len() == 1,
            "sampling needs [outputs, vocabulary], not {shape:?}"
        );
        self.push_node(Op::Sample { logits }, DType::U32, Shape::new(Rows::Outputs, &[2]))
    }

    fn node(&mut self, op: Op, shape: Shape) -> Result<Tensor> {
        self.push_node(op, DType::F32, shape)
    }

    /// `x` in the form that these ops take.
    pub(super) fn activation(&mut self, x: Tensor) -> Result<Tensor> {
        let info = self.computed(x)?;
        ensure!(
            info.dtype == DType::F32,
            "expected an F32 activation, found {} {:?}",
            info.dtype,
            info.shape
        );
        self.with_dense_rows(x)
    }

    pub(super) fn heads(&self, x: Tensor) -> Result<[usize; 2]> {
        match self.shape(x) {
            Shape { rows: Rows::Tokens | Rows::Outputs, inner } if inner.len() == 2 => {
                Ok([inner[0], inner[1]])
            }
            shape => Err(Error::Invalid(format!("expected [tokens, heads, head size], found {shape:?}"))),
        }
    }
}
