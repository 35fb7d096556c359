//! What the image networks share as they record their graphs.

use std::collections::HashMap;
use std::ops::{Deref, DerefMut, Range};
use std::sync::Arc;

use pewter_formats::Weights;
use pewter_graph::{
    Activation, Builder, DType, Function, Graph, Norm, Origin, RopePairs, Shape, Tensor, Weight, Window,
};

use crate::Result;

/// A graph of fixed shapes, with what has to be written to it.
#[derive(Debug)]
pub struct Recording {
    pub graph: Graph,
    /// The inputs that the caller has the values of, in the order in which they were declared.
    pub inputs: Vec<Tensor>,
    /// The inputs whose values follow from the shapes, such as RoPE's angles.
    pub tables: Vec<(Tensor, Vec<f32>)>,
}

/// A [`Builder`] that cuts work into pieces which a device has room for.
pub struct Recorder {
    builder: Builder,
    /// The most F32 values in one piece.
    piece_len: usize,
    inputs: Vec<Tensor>,
    tables: Vec<(Tensor, Vec<f32>)>,
    /// By storage and place, so that a weight is one tensor however many pieces read it.
    weights: HashMap<(*const (), Range<usize>), Tensor>,
}

impl Deref for Recorder {
    type Target = Builder;

    fn deref(&self) -> &Builder {
        &self.builder
    }
}

impl DerefMut for Recorder {
    fn deref_mut(&mut self) -> &mut Builder {
        &mut self.builder
    }
}

/// The weights that make queries, keys and values, and the norms of the first two.
pub struct Heads {
    pub projections: [Tensor; 3],
    pub norms: [Tensor; 2],
    pub eps: f32,
}

/// The cosines and the sines by which RoPE turns each token, both `[tokens, 1, pairs]`.
#[derive(Clone, Copy)]
pub struct RopeTable(pub [Tensor; 2]);

/// `rows` in the fewest even runs of at most `most` rows, or of one.
pub fn runs(rows: Range<usize>, most: usize) -> impl Iterator<Item = Range<usize>> {
    let (each, end) = (rows.len().div_ceil(rows.len().div_ceil(most.max(1)).max(1)).max(1), rows.end);
    rows.step_by(each).map(move |start| start..end.min(start + each))
}

/// The cosines and then the sines that stand for a time, `width` in all.
pub fn sinusoids(time: f32, width: usize) -> Vec<f32> {
    const LONGEST_PERIOD: f32 = 10_000.0;
    let half = width / 2;
    let angles = (0..half).map(|index| time * (-LONGEST_PERIOD.ln() * index as f32 / half as f32).exp());
    angles.clone().map(f32::cos).chain(angles.map(f32::sin)).collect()
}

impl Recorder {
    /// The graph whose outputs `record` gives.
    pub fn record(
        piece_len: usize,
        record: impl FnOnce(&mut Self) -> Result<Vec<Tensor>>,
    ) -> Result<Recording> {
        let (builder, weights) = (Builder::new(), HashMap::new());
        let mut g = Self { builder, piece_len, inputs: Vec::new(), tables: Vec::new(), weights };
        for result in record(&mut g)? {
            g.output(result)?;
        }
        Ok(Recording { graph: g.builder.finish(), inputs: g.inputs, tables: g.tables })
    }

    /// Declares the next of [`Recording::inputs`].
    pub fn argument(&mut self, dims: &[usize]) -> Tensor {
        let input = self.input(Shape::fixed(dims));
        self.inputs.push(input);
        input
    }

    pub fn table(&mut self, dims: &[usize], values: Vec<f32>) -> Tensor {
        let input = self.input(Shape::fixed(dims));
        self.tables.push((input, values));
        input
    }

    fn shared(&mut self, weight: Weight) -> Tensor {
        let (storage, range) = weight.location();
        *self
            .weights
            .entry((Arc::as_ptr(storage).cast(), range))
            .or_insert_with(|| self.builder.weight(weight))
    }

    pub fn tensor(&mut self, weights: &Weights, name: &str, dims: &[usize]) -> Result<Tensor> {
        Ok(self.shared(weights.get(name, dims)?))
    }

    /// The matrices that lie one after another in a module's weight. Apart, none has a huge result.
    pub fn matrices<const N: usize>(
        &mut self,
        module: &Weights,
        inputs: usize,
        outputs: [usize; N],
    ) -> Result<[Tensor; N]> {
        let (whole, mut parts, mut start) =
            (module.get("weight", &[outputs.iter().sum(), inputs])?, Vec::new(), 0);
        for rows in outputs {
            parts.push(self.shared(whole.slice_rows(start..start + rows)?));
            start += rows;
        }
        Ok(std::array::from_fn(|index| parts[index]))
    }

    /// A linear module, from the rows of `x` to rows of `outputs`.
    pub fn project(&mut self, module: &Weights, x: Tensor, outputs: usize, bias: bool) -> Result<Tensor> {
        let weight = self.tensor(module, "weight", &[outputs, self.shape(x).last()])?;
        let bias = bias.then(|| self.tensor(module, "bias", &[outputs])).transpose()?;
        Ok(self.linear(x, weight, bias)?)
    }

    /// A convolution module with a bias, whose kernel is a square of `side`.
    pub fn convolve(
        &mut self,
        module: &Weights,
        x: Tensor,
        [outputs, side]: [usize; 2],
        window: Window,
    ) -> Result<Tensor> {
        let [_, inputs, _, _] = self.dims(x)?;
        let weight = self.tensor(module, "weight", &[outputs, inputs, side, side])?;
        let bias = self.tensor(module, "bias", &[outputs])?;
        Ok(self.conv2d(x, weight, Some(bias), window)?)
    }

    pub fn activate(&mut self, x: Tensor, activation: Activation) -> Result<Tensor> {
        Ok(self.map(Function::Activate(activation), &[x])?)
    }

    pub fn swiglu(&mut self, x: Tensor, [gate, up]: [Tensor; 2]) -> Result<Tensor> {
        let (gate, up) = (self.linear(x, gate, None)?, self.linear(x, up, None)?);
        Ok(self.gated(gate, up, Activation::Silu)?)
    }

    /// A layer norm without weights, times `1 + scale`, plus `shift`.
    pub fn ada_layer_norm(
        &mut self,
        x: Tensor,
        scale: Tensor,
        shift: Option<Tensor>,
        eps: f32,
    ) -> Result<Tensor> {
        Ok(self.norm(x, Norm { centred: true, eps, scale: Some(scale), scale_offset: 1.0, shift })?)
    }

    /// A row in equal parts.
    pub fn split<const N: usize>(&mut self, row: Tensor) -> Result<[Tensor; N]> {
        let (len, mut parts) = (self.shape(row).last() / N, [row; N]);
        for (index, part) in parts.iter_mut().enumerate() {
            *part = self.slice(row, 1, index * len..(index + 1) * len)?;
        }
        Ok(parts)
    }

    /// Doubles the sides of `[1, channels, height, width]` by repeating each value.
    pub fn upsample(&mut self, x: Tensor) -> Result<Tensor> {
        let [_, channels, height, width] = self.dims(x)?;
        let x = if self.info(x).is_dense() { x } else { self.copy(x)? };
        let repeated = self.strided(x, 0, &[channels * height, 2, width, 2], &[width, 0, 1, 0])?;
        let doubled = self.copy(repeated)?;
        Ok(self.reshape_all(doubled, &[1, channels, 2 * height, 2 * width])?)
    }

    /// The first `channels` of a dense `[1, _, height, width]` in squares of `side`, as the view
    /// `[channels, row in a square, column in a square, squares down, squares across]`.
    pub fn squares(&mut self, x: Tensor, channels: usize, side: usize) -> Result<Tensor> {
        let [_, _, height, width] = self.dims(x)?;
        let (dims, strides) = (
            [channels, side, side, height / side, width / side],
            [height * width, width, 1, side * width, side],
        );
        Ok(self.strided(x, 0, &dims, &strides)?)
    }

    /// How many rows of `len` values a piece has.
    pub fn piece_rows(&self, len: usize) -> usize {
        self.piece_len / len
    }

    /// The matrix whose `rows` are made in runs of at most `most`.
    pub fn in_pieces(
        &mut self,
        rows: Range<usize>,
        most: usize,
        mut make: impl FnMut(&mut Self, Range<usize>) -> Result<Tensor>,
    ) -> Result<Tensor> {
        let mut pieces = runs(rows.clone(), most);
        let mut piece = pieces.next().unwrap_or_default();
        let mut part = make(self, piece.clone())?;
        if piece == rows {
            return Ok(part);
        }
        let width = self.shape(part).last();
        let whole = self.empty(DType::F32, &[rows.len(), width])?;
        loop {
            let place = self.slice(whole, 0, piece.start - rows.start..piece.end - rows.start)?;
            self.store(part, place)?;
            let Some(next) = pieces.next() else { return Ok(whole) };
            (part, piece) = (make(self, next.clone())?, next);
        }
    }

    /// `axes` has the elements of a head that each of a token's coordinates turns. Pair `i` of an axis of `n`
    /// turns by `coordinate * theta^(-2i / n)`.
    pub fn rope_table<const N: usize>(
        &mut self,
        theta: f32,
        axes: &[usize],
        positions: &[[usize; N]],
    ) -> RopeTable {
        let dims = [positions.len(), 1, axes.iter().sum::<usize>() / 2];
        RopeTable([f64::cos, f64::sin].map(|wave| {
            // Tokens are many, and the values of a coordinate few.
            let by_coordinate = |(axis, &size): (usize, &usize)| {
                let rates = Vec::from_iter(
                    (0..size / 2).map(|pair| f64::from(theta).powf(-2.0 * pair as f64 / size as f64)),
                );
                let last = positions.iter().map(|position| position[axis]).max().unwrap_or(0);
                let waves =
                    |at: usize| Vec::from_iter(rates.iter().map(|rate| wave(at as f64 * rate) as f32));
                Vec::from_iter((0..=last).map(waves))
            };
            let (waves, mut values) =
                (Vec::from_iter(axes.iter().enumerate().map(by_coordinate)), Vec::new());
            for (waves, &at) in positions.iter().flat_map(|position| waves.iter().zip(position)) {
                values.extend_from_slice(&waves[at]);
            }
            self.table(&dims, values)
        }))
    }

    /// The queries, keys and values of the rows of all `streams`, one after another, each `[tokens, heads, size]`.
    pub fn project_heads(
        &mut self,
        streams: &[(Heads, Tensor)],
        RopeTable(table): RopeTable,
    ) -> Result<[Tensor; 3]> {
        let (mut tokens, mut bounded) = (0, true);
        for (heads, x) in streams {
            tokens += self.dims::<2>(*x)?[0];
            bounded &= self.bounds(heads.norms[0])? && self.bounds(heads.norms[1])?;
        }
        let (width, size) = (self.shape(streams[0].1).last(), 2 * self.shape(table[0]).last());
        // Values have no norm to bound them.
        let (narrow, dims) = (if bounded { DType::F16 } else { DType::F32 }, [tokens, width / size, size]);
        let all = [self.empty(narrow, &dims)?, self.empty(narrow, &dims)?, self.empty(DType::F32, &dims)?];
        let mut start = 0;
        for &(Heads { projections, norms, eps }, x) in streams {
            let [count, _] = self.dims(x)?;
            for rows in runs(0..count, self.piece_rows(width)) {
                let (x, among_all) = (self.slice(x, 0, rows.clone())?, start + rows.start..start + rows.end);
                let (cos, sin) = (
                    self.slice(table[0], 0, among_all.clone())?,
                    self.slice(table[1], 0, among_all.clone())?,
                );
                for (index, whole) in all.into_iter().enumerate() {
                    let mut place = self.slice(whole, 0, among_all.clone())?;
                    let mut result = self.linear(x, projections[index], None)?;
                    if let Some(&norm) = norms.get(index) {
                        let heads = self.reshape_all(result, &[rows.len(), dims[1], size])?;
                        let normed = self.norm(heads, Norm::rms(Some(norm), eps))?;
                        result = self.rotate(normed, cos, sin, RopePairs::Adjacent)?;
                    } else {
                        place = self.reshape_all(place, &[rows.len(), width])?;
                    }
                    self.store(result, place)?;
                }
            }
            start += count;
        }
        Ok(all)
    }

    /// Whether a norm with this weight keeps a head well within the range of F16.
    fn bounds(&self, norm: Tensor) -> Result<bool> {
        let Origin::Weight(weight) = &self.info(norm).origin else { return Ok(false) };
        let peak = weight.to_f32()?.into_iter().map(f32::abs).fold(0.0, f32::max);
        Ok((0.01..30_000.0 / (weight.columns() as f32).sqrt()).contains(&peak))
    }

    /// What the queries of `rows` find among all tokens, as the first columns of a matrix that has `spare` more.
    pub fn attend_all(&mut self, [q, k, v]: [Tensor; 3], rows: Range<usize>, spare: usize) -> Result<Tensor> {
        let q = self.slice(q, 0, rows)?;
        let dims @ [count, heads, size] = self.dims(q)?;
        let result = self.empty(DType::F32, &[count, heads * size + spare])?;
        let place = self.slice(result, 1, 0..heads * size)?;
        let place = self.reshape_all(place, &dims)?;
        self.attend_rows_into(place, [q, k, v], None, (size as f32).sqrt().recip(), false)?;
        Ok(result)
    }
}
