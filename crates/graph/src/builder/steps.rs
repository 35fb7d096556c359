//! The ops that depend on a step: its tokens, their positions, its pages or its sampling.

use super::Builder;
use crate::{
    CacheKind, DType, Delta, Error, Node, Op, Origin, Result, Rope, Rows, Shape, State, StateId, Tensor,
    ensure,
};

impl Builder {
    pub fn kv_state(&mut self, kv_heads: usize, head_dim: usize) -> Result<StateId> {
        self.cache(kv_heads, head_dim, CacheKind::Pages)
    }

    /// For attention that never looks past `window`, in memory that does not grow with a sequence.
    pub fn ring_state(&mut self, kv_heads: usize, head_dim: usize, window: usize) -> Result<StateId> {
        ensure!(window > 0, "an attention window must hold at least one token");
        self.cache(kv_heads, head_dim, CacheKind::Ring { window })
    }

    /// For cross-attention over the `len` rows of a sequence's source.
    pub fn source_state(&mut self, kv_heads: usize, head_dim: usize, len: usize) -> Result<StateId> {
        ensure!(len > 0, "a source must have at least one row");
        self.cache(kv_heads, head_dim, CacheKind::Source { len })
    }

    /// For one [`Op::GatedDelta`], whose convolution has these dimensions.
    pub fn recurrent_state(
        &mut self,
        heads: usize,
        size: usize,
        [channels, kernel_size]: [usize; 2],
    ) -> Result<StateId> {
        ensure!(
            heads > 0 && (32..=128).contains(&size) && size.is_multiple_of(32),
            "linear attention needs at least one head and a size of 32, 64, 96 or 128, not {heads} of {size}"
        );
        let kind = CacheKind::Recurrent { history: channels * kernel_size };
        Ok(self.state(State { kv_heads: heads, head_dim: size, dtype: DType::F32, kind }))
    }

    fn cache(&mut self, kv_heads: usize, head_dim: usize, kind: CacheKind) -> Result<StateId> {
        ensure!(
            kv_heads > 0 && head_dim > 0 && head_dim.is_multiple_of(8),
            "attention needs at least one KV head and a head size that is a multiple of 8, not {kv_heads} of {head_dim}"
        );
        Ok(self.state(State { kv_heads, head_dim, dtype: DType::F16, kind }))
    }

    fn state(&mut self, state: State) -> StateId {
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
            (2..=head_dim).contains(&rotated),
            "cannot rotate {rotated} elements of a head of {head_dim}"
        );
        ensure!(
            rope.axes.iter().all(|axes| 2 * axes.len() == rotated && axes.iter().all(|&axis| axis < 3)),
            "each rotated pair needs one of three axes"
        );
        self.node(Op::Rope { x, rope: rope.clone() }, self.shape(x).clone())
    }

    pub fn cache_write(&mut self, k: Tensor, v: Tensor, state: StateId) -> Result<()> {
        let (k, v) = self.alike(k, v)?;
        let cache @ State { kv_heads, head_dim, kind, .. } = self.states[state.index()];
        let is_cache = !matches!(kind, CacheKind::Recurrent { .. });
        ensure!(
            *self.shape(k) == Shape::new(cache.rows(), &[kv_heads, head_dim]) && is_cache,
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
        let State { kv_heads, head_dim, kind, .. } = self.states[state.index()];
        let [heads, query_dim] = self.heads(q)?;
        ensure!(
            query_dim == head_dim && heads.is_multiple_of(kv_heads),
            "{heads} query heads of {query_dim} cannot share {kv_heads} KV heads of {head_dim}"
        );
        ensure!(window != Some(0), "an attention window must hold at least one token");
        let suits = match kind {
            CacheKind::Pages => true,
            CacheKind::Ring { window: kept } => window == Some(kept),
            CacheKind::Source { .. } => window.is_none(),
            CacheKind::Recurrent { .. } => false,
        };
        ensure!(suits, "attention with a window of {window:?} cannot read a state of {kind:?}");
        self.node(Op::Attention { q, state, scale, window }, self.shape(q).clone())
    }

    pub fn gated_delta(&mut self, mut delta: Delta) -> Result<Tensor> {
        let State { kv_heads: heads, head_dim: size, kind, .. } = self.states[delta.state.index()];
        let (key_heads, [channels, kernel_size]) = (delta.key_heads, self.matrix(delta.convolution)?);
        ensure!(
            heads.is_multiple_of(key_heads)
                && channels == (2 * key_heads + heads) * size
                && kind == CacheKind::Recurrent { history: channels * kernel_size }
                && self.nodes.iter().all(|node| node.op.state() != Some(delta.state)),
            "{heads} heads of {size} cannot have {key_heads} key heads, {channels} channels and a state of {kind:?}"
        );
        let Delta { qkv, z, a, b, rate, a_bias, norm, .. } = &mut delta;
        for (x, width) in [(qkv, channels), (z, heads * size), (a, heads), (b, heads)] {
            *x = self.activation(*x)?;
            let expected = Shape::new(Rows::Tokens, &[width]);
            ensure!(*self.shape(*x) == expected, "expected {expected:?}, found {:?}", self.shape(*x));
        }
        for (vector, len) in [(rate, heads), (a_bias, heads), (norm, size)] {
            *vector = self.vector(*vector, len)?;
        }
        self.node(Op::GatedDelta(delta), Shape::new(Rows::Tokens, &[heads * size]))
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

    fn node(&mut self, op: Op, shape: Shape) -> Result<Tensor> {
        self.push_node(op, DType::F32, shape)
    }

    /// `x` in the form that these ops take.
    fn activation(&mut self, x: Tensor) -> Result<Tensor> {
        let info = self.computed(x)?;
        ensure!(
            info.dtype == DType::F32,
            "expected an F32 activation, found {} {:?}",
            info.dtype,
            info.shape
        );
        self.with_dense_rows(x)
    }

    fn alike(&mut self, a: Tensor, b: Tensor) -> Result<(Tensor, Tensor)> {
        ensure!(self.shape(a) == self.shape(b), "shapes {:?} and {:?} differ", self.shape(a), self.shape(b));
        Ok((self.activation(a)?, self.activation(b)?))
    }

    fn heads(&self, x: Tensor) -> Result<[usize; 2]> {
        match self.shape(x) {
            Shape { rows: Rows::Tokens | Rows::Outputs, inner } if inner.len() == 2 => {
                Ok([inner[0], inner[1]])
            }
            shape => Err(Error::Invalid(format!("expected [tokens, heads, head size], found {shape:?}"))),
        }
    }
}
