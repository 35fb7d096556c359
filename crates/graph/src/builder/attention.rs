//! Attention, and the caches that it reads.

use super::Builder;
use crate::{
    Attention, Cache, CacheKind, DType, Error, Keys, Node, Op, Result, Rows, Shape, State, StateId, Tensor,
    ensure,
};

/// No sequence is longer, and kernels can add it to a position.
const MAX_WINDOW: usize = 1 << 30;

impl Builder {
    pub fn kv_state(&mut self, kv_heads: usize, head_dim: usize) -> Result<StateId> {
        self.cache_state(kv_heads, [head_dim; 2], CacheKind::Pages)
    }

    /// For attention that never looks past `window`, in memory that does not grow with a sequence.
    pub fn ring_state(&mut self, kv_heads: usize, head_dim: usize, window: usize) -> Result<StateId> {
        self.cache_state(kv_heads, [head_dim; 2], CacheKind::Ring { window })
    }

    /// Any cache, with the sizes of a key and of a value.
    pub fn cache_state(
        &mut self,
        kv_heads: usize,
        [key_dim, value_dim]: [usize; 2],
        kind: CacheKind,
    ) -> Result<StateId> {
        for size in [key_dim, value_dim] {
            ensure!(
                kv_heads > 0 && size > 0 && size.is_multiple_of(8),
                "attention needs at least one KV head and a head size that is a multiple of 8, not {kv_heads} of {size}"
            );
        }
        ensure!(
            !matches!(kind, CacheKind::Ring { window: 0 } | CacheKind::Source { len: 0 }),
            "an attention window or a source must hold at least one token"
        );
        Ok(self.state(State::Cache(Cache {
            kv_heads,
            key_dim,
            value_dim,
            dtype: DType::F16,
            kind,
            latent: false,
        })))
    }

    /// Stores `k`, `[tokens, 1, size]`, in a new latent cache whose values are `value_dim` long.
    pub fn latent_cache(&mut self, k: Tensor, value_dim: usize) -> Result<StateId> {
        let (k, key_dim) = (self.activation(k)?, self.shape(k).last());
        ensure!(
            *self.shape(k) == Shape::new(Rows::Tokens, &[1, key_dim]) && value_dim <= key_dim,
            "cannot store {:?} in a latent cache with values of {value_dim}",
            self.shape(k)
        );
        let state = self.cache_state(1, [key_dim, value_dim], CacheKind::Pages)?;
        self.states[state.index()] = State::Cache(Cache { latent: true, ..self.cache(state)? });
        self.nodes.push(Node { op: Op::CacheWrite { k, v: None, state }, output: None, layer: self.layer });
        Ok(state)
    }

    pub fn cache_write(&mut self, k: Tensor, v: Tensor, state: StateId) -> Result<()> {
        let (k, v, cache @ Cache { kv_heads, .. }) =
            (self.activation(k)?, self.activation(v)?, self.cache(state)?);
        for (x, size) in [k, v].into_iter().zip(cache.stored_dims()) {
            ensure!(
                *self.shape(x) == Shape::new(cache.rows(), &[kv_heads, size]),
                "cannot store {:?} in a cache of {kv_heads} heads of {size}",
                self.shape(x)
            );
        }
        self.nodes.push(Node {
            op: Op::CacheWrite { k, v: Some(v), state },
            output: None,
            layer: self.layer,
        });
        Ok(())
    }

    /// Causal attention over a cache.
    pub fn attention(
        &mut self,
        q: Tensor,
        state: StateId,
        scale: f32,
        window: Option<usize>,
    ) -> Result<Tensor> {
        let op = Attention::new(q, Keys::Cached(state), scale);
        self.attention_with(Attention { causal: true, window, ..op })
    }

    /// Attention over tensors.
    pub fn attend(
        &mut self,
        [q, k, v]: [Tensor; 3],
        mask: Option<Tensor>,
        scale: f32,
        causal: bool,
    ) -> Result<Tensor> {
        self.attention_with(Attention { causal, ..Attention::new(q, Keys::Tensors { k, v, mask }, scale) })
    }

    /// Attention within one sequence of a fixed length, whose operands and result are `[tokens, heads, size]`.
    pub fn attend_rows(
        &mut self,
        [q, k, v]: [Tensor; 3],
        mask: Option<Tensor>,
        scale: f32,
        causal: bool,
    ) -> Result<Tensor> {
        let ([tokens, heads, _], [_, _, size]) = (self.dims(q)?, self.dims(v)?);
        let result = self.empty(DType::F32, &[tokens, heads, size])?;
        self.attend_rows_into(result, [q, k, v], mask, scale, causal).map(|()| result)
    }

    /// The same, with the result in `target` as by [`Builder::store`].
    pub fn attend_rows_into(
        &mut self,
        target: Tensor,
        [q, k, v]: [Tensor; 3],
        mask: Option<Tensor>,
        scale: f32,
        causal: bool,
    ) -> Result<()> {
        let [q, k, v, target] = [q, k, v, target].map(|x| self.heads_first(x));
        let attended = self.attend([q?, k?, v?], mask, scale, causal)?;
        self.store(attended, target?)
    }

    /// A view of `[tokens, heads, size]` in the form that [`Keys::Tensors`] has.
    pub fn heads_first(&mut self, x: Tensor) -> Result<Tensor> {
        let [tokens, heads, size] = self.dims(x)?;
        let swapped = self.transpose(x, 0, 1)?;
        self.reshape_all(swapped, &[1, heads, tokens, size])
    }

    /// Attention with any settings.
    pub fn attention_with(&mut self, mut op: Attention) -> Result<Tensor> {
        ensure!(op.window != Some(0), "an attention window must hold at least one token");
        ensure!(
            op.logit_cap.is_none_or(|cap| cap.is_normal() && cap > 0.0),
            "a cap on attention's scores must be a positive number, such as 50"
        );
        ensure!(
            !op.two_way || op.causal && matches!(op.keys, Keys::Cached(_)),
            "only causal attention over a cache can have runs of tokens that see each other"
        );
        let (heads, shape) = match op.keys {
            Keys::Cached(state) => {
                op.q = self.activation(op.q)?;
                self.check_cached(&op, self.cache(state)?)?
            }
            Keys::Tensors { k, v, mask } => self.check_tensors([op.q, k, v], mask)?,
        };
        op.window = op.window.map(|window| window.min(MAX_WINDOW));
        op.sinks = op.sinks.map(|sinks| self.vector(sinks, heads)).transpose()?;
        self.typed_node(Op::Attention(op), op.q, shape)
    }

    fn cache(&self, state: StateId) -> Result<Cache> {
        self.states[state.index()].cache().ok_or_else(|| Error::Invalid(format!("{state:?} is not a cache")))
    }

    /// Gives the number of heads and the result's shape, as does the next.
    fn check_cached(&self, op: &Attention, cache: Cache) -> Result<(usize, Shape)> {
        let (Attention { q, causal, window, .. }, Cache { kv_heads, key_dim, kind, .. }) = (*op, cache);
        let ([heads, query_dim], rows) = (self.heads(q)?, self.shape(q).rows);
        ensure!(
            query_dim == key_dim && heads.is_multiple_of(kv_heads),
            "{heads} query heads of {query_dim} cannot share {kv_heads} KV heads of {key_dim}"
        );
        if let CacheKind::Source { .. } = kind {
            ensure!(!causal && window.is_none(), "attention over a source cannot be causal or have a window");
        } else {
            ensure!(
                kind == CacheKind::Pages || window.is_some_and(|window| kind == CacheKind::Ring { window }),
                "attention with a window of {window:?} cannot read a state of {kind:?}"
            );
            // The rows of outputs do not tell where their segments end.
            ensure!(
                causal || rows == Rows::Tokens,
                "attention that is not causal needs a query for each token"
            );
        }
        Ok((heads, Shape::new(rows, &[heads, cache.value_dim])))
    }

    fn check_tensors(&self, [q, k, v]: [Tensor; 3], mask: Option<Tensor>) -> Result<(usize, Shape)> {
        const FORM: &str = "[batch, heads, tokens, size]";
        let [batch, heads, queries, size] = self.ranked(q, "q", FORM)?;
        let [key_batch, kv_heads, keys, key_size] = self.ranked(k, "k", FORM)?;
        let [value_batch, value_heads, values, value_size] = self.ranked(v, "v", FORM)?;
        for (what, [first, second], [one, other]) in [
            ("a batch of", ["q", "k"], [batch, key_batch]),
            ("a head size of", ["q", "k"], [size, key_size]),
            ("a batch of", ["k", "v"], [key_batch, value_batch]),
            ("a head count of", ["k", "v"], [kv_heads, value_heads]),
            ("a length of", ["k", "v"], [keys, values]),
        ] {
            ensure!(one == other, "{first} has {what} {one}, but {second} has {what} {other}");
        }
        ensure!(
            heads.is_multiple_of(kv_heads),
            "{heads} query heads cannot share {kv_heads} KV heads evenly"
        );
        if let Some(mask) = mask {
            let scores = Shape::fixed(&[batch, heads, queries, keys]);
            self.check_broadcast(mask, "the mask", &scores, "the scores")?;
        }
        Ok((heads, Shape::fixed(&[batch, heads, queries, value_size])))
    }
}
