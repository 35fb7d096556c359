use pewter_graph::{Activation, Builder, Graph, Result, Rope, RopePairs, Tensor, Weight};

/// The shape of a made-up language model, for checking a device when no real one is at hand.
pub(crate) struct Decoder {
    pub layers: usize,
    pub width: usize,
    pub ffn: usize,
    /// Query heads, KV heads and their size.
    pub heads: [usize; 3],
    pub vocabulary: usize,
}

impl Decoder {
    /// `matrix` makes a weight of some rows and columns.
    pub fn record(&self, mut matrix: impl FnMut(usize, usize) -> Result<Weight>) -> Result<Graph> {
        let Self { width, ffn, heads: [heads, kv_heads, head_dim], .. } = *self;
        let mut builder = Builder::new();
        let g = &mut builder;
        let table = g.weight(matrix(self.vocabulary, width)?);
        let ones = g.weight(Weight::from_f32("norm", &[width], &vec![1.0; width])?);
        let mut linear = |g: &mut Builder, x: Tensor, rows: usize| {
            let weight = g.weight(matrix(rows, g.shape(x).last())?);
            g.linear(x, weight, None)
        };
        let frequencies = (0..head_dim / 2).map(|pair| 0.8f32.powi(pair as i32)).collect();
        let rope = Rope::new(frequencies, RopePairs::Halves, 1.0);

        let mut x = g.embed(table)?;
        for _ in 0..self.layers {
            let normed = g.rms_norm(x, ones, 1e-5)?;
            let [q, k, v] = [heads, kv_heads, kv_heads].map(|heads| {
                let flat = linear(g, normed, heads * head_dim)?;
                g.reshape(flat, &[heads, head_dim])
            });
            let (q, k, state) = (g.rope(q?, &rope)?, g.rope(k?, &rope)?, g.kv_state(kv_heads, head_dim)?);
            g.cache_write(k, v?, state)?;
            let attended = g.attention(q, state, (head_dim as f32).powf(-0.5), None)?;
            let attended = g.reshape(attended, &[heads * head_dim])?;
            let update = linear(g, attended, width)?;
            x = g.add(x, update)?;
            let normed = g.rms_norm(x, ones, 1e-5)?;
            let (gate, up) = (linear(g, normed, ffn)?, linear(g, normed, ffn)?);
            let hidden = g.gated(gate, up, Activation::Silu)?;
            let update = linear(g, hidden, width)?;
            x = g.add(x, update)?;
            g.next_layer();
        }
        let wanted = g.select_outputs(x)?;
        let logits = g.linear(wanted, table, None)?;
        let sampled = g.sample(logits)?;
        g.output(logits)?;
        g.output(sampled)?;
        Ok(builder.finish())
    }
}
