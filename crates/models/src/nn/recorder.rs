//! What every network records its graph with: the builder's ops, and modules that find their own weights.

use std::collections::HashMap;
use std::fmt::Display;
use std::ops::{Deref, DerefMut, Range};
use std::sync::Arc;

use pewter_formats::Weights;
use pewter_graph::{Activation, Builder, DType, Function, Graph, Norm, Shape, Tensor, Weight, Window};

use crate::Result;

/// A graph, with what has to be written to it.
#[derive(Debug)]
pub struct Recording {
    pub graph: Graph,
    /// The inputs that the caller has the values of, in the order in which they were declared.
    pub inputs: Vec<Tensor>,
    /// The inputs that follow from the shapes, such as RoPE's angles, with the bits of their values.
    pub tables: Vec<(Tensor, Vec<u32>)>,
}

/// A [`Builder`] at one place in a model, such as a layer. It records the modules there by their names.
pub struct Recorder<'a> {
    graph: &'a mut Unfinished,
    /// The tensors of that place.
    pub weights: Weights<'a>,
    /// How much work a device has room for at a time: the F32 values in a tensor, or for a tower its patches.
    pub(crate) piece_len: usize,
    /// Whether the graph only serves to plan memory. It then has two layers of a stack, and no angles in its tables.
    pub(crate) is_abridged: bool,
    /// The context that a language model is to have, if one was asked for.
    pub context: Option<usize>,
    /// Its [`crate::MediaInputs::rows`], if it takes any.
    pub media_rows: Option<Tensor>,
}

#[derive(Default)]
struct Unfinished {
    builder: Builder,
    inputs: Vec<Tensor>,
    tables: Vec<(Tensor, Vec<u32>)>,
    /// By storage, place and dimensions.
    weights: HashMap<(*const (), Range<usize>, Vec<usize>), Tensor>,
}

impl Deref for Recorder<'_> {
    type Target = Builder;

    fn deref(&self) -> &Builder {
        &self.graph.builder
    }
}

impl DerefMut for Recorder<'_> {
    fn deref_mut(&mut self) -> &mut Builder {
        &mut self.graph.builder
    }
}

impl Recorder<'_> {
    /// The graph whose outputs `record` gives.
    pub fn record(
        weights: &Weights,
        piece_len: usize,
        record: impl FnOnce(&mut Recorder) -> Result<Vec<Tensor>>,
    ) -> Result<Recording> {
        let mut graph = Unfinished::default();
        let mut g = Recorder {
            graph: &mut graph,
            weights: weights.clone(),
            piece_len,
            is_abridged: false,
            context: None,
            media_rows: None,
        };
        for result in record(&mut g)? {
            g.output(result)?;
        }
        drop(g);
        Ok(Recording { graph: graph.builder.finish(), inputs: graph.inputs, tables: graph.tables })
    }

    /// The recorder of the same graph within the module `name`.
    pub fn scope(&mut self, name: impl Display) -> Recorder<'_> {
        Recorder { graph: self.graph, weights: self.weights.scope(name), ..*self }
    }

    /// Declares the next of [`Recording::inputs`].
    pub fn argument(&mut self, dims: &[usize]) -> Tensor {
        let input = self.input(Shape::fixed(dims));
        self.graph.inputs.push(input);
        input
    }

    pub fn table(&mut self, dims: &[usize], values: impl IntoIterator<Item = f32>) -> Tensor {
        let input = self.input(Shape::fixed(dims));
        self.graph.tables.push((input, values.into_iter().map(f32::to_bits).collect()));
        input
    }

    /// The rows of `table` that `ids` names.
    pub fn look_up(&mut self, table: Tensor, ids: impl IntoIterator<Item = usize>) -> Result<Tensor> {
        let ids = Vec::from_iter(ids.into_iter().map(|id| id as u32));
        let input = self.input_of(DType::U32, Shape::fixed(&[ids.len()]));
        self.graph.tables.push((input, ids));
        Ok(self.gather(table, input)?)
    }

    /// The cosines and the sines by which RoPE turns each token, both `[tokens, 1, pairs]`. `axes` has the elements of
    /// a head that each of a token's coordinates turns. Pair `i` of an axis of `n` turns by `coordinate * theta^(-2i / n)`.
    pub fn rope_table<const N: usize>(
        &mut self,
        theta: f32,
        axes: &[usize],
        positions: &[[usize; N]],
    ) -> [Tensor; 2] {
        let rates = |&size: &usize| {
            Vec::from_iter((0..size / 2).map(|pair| f64::from(theta).powf(-2.0 * pair as f64 / size as f64)))
        };
        self.rope_table_at(&Vec::from_iter(axes.iter().map(rates)), positions)
    }

    /// The same, given the rate at which each axis turns each of its pairs.
    pub fn rope_table_at<const N: usize>(
        &mut self,
        axes: &[Vec<f64>],
        positions: &[[usize; N]],
    ) -> [Tensor; 2] {
        let dims = [positions.len(), 1, axes.iter().map(Vec::len).sum()];
        let positions = if self.is_abridged { &[] } else { positions };
        [f64::cos, f64::sin].map(|wave| {
            // Tokens are many, and the values of a coordinate few.
            let by_coordinate = |(axis, rates): (usize, &Vec<f64>)| {
                let last = positions.iter().map(|position| position[axis]).max().unwrap_or(0);
                let waves =
                    |at: usize| Vec::from_iter(rates.iter().map(|rate| wave(at as f64 * rate) as f32));
                Vec::from_iter((0..=last).map(waves))
            };
            let waves = Vec::from_iter(axes.iter().enumerate().map(by_coordinate));
            let mut values = Vec::new();
            for (waves, &at) in positions.iter().flat_map(|position| waves.iter().zip(position)) {
                values.extend_from_slice(&waves[at]);
            }
            self.table(&dims, values)
        })
    }

    /// Passes `x` through the first `count` layers of a list. `layer` records one within its scope, given its index.
    pub fn stack<X>(
        &mut self,
        list: &str,
        count: usize,
        mut x: X,
        mut layer: impl FnMut(&mut Recorder, usize, X) -> Result<X>,
    ) -> Result<X> {
        for index in 0..if self.is_abridged { count.min(2) } else { count } {
            x = layer(&mut self.scope(list).scope(index), index, x)?;
            self.next_layer();
        }
        Ok(x)
    }

    /// As [`Builder::weight`], but a weight is one tensor however many pieces of the work read it.
    pub fn weight(&mut self, weight: Weight) -> Tensor {
        let (storage, range) = weight.location();
        let key = (Arc::as_ptr(storage).cast(), range, weight.dims().to_vec());
        *self.graph.weights.entry(key).or_insert_with(|| self.graph.builder.weight(weight))
    }

    pub fn tensor(&mut self, name: &str, dims: &[usize]) -> Result<Tensor> {
        Ok(self.weight(self.weights.get(name, dims)?))
    }

    /// A module's `weight`.
    pub fn weight_of(&mut self, name: &str, dims: &[usize]) -> Result<Tensor> {
        self.tensor(&format!("{name}.weight"), dims)
    }

    pub fn bias_of(&mut self, name: &str, len: usize) -> Result<Tensor> {
        self.tensor(&format!("{name}.bias"), &[len])
    }

    /// The matrices that lie one after another in a module's weight. Apart, none has a huge result.
    pub fn matrices<const N: usize>(
        &mut self,
        name: &str,
        rows: [usize; N],
        width: usize,
    ) -> Result<[Tensor; N]> {
        let whole = self.weights.scope(name).get("weight", &[rows.iter().sum(), width])?;
        try_array(|index| {
            let start = rows[..index].iter().sum();
            Ok(self.weight(whole.slice_rows(start..start + rows[index])?))
        })
    }

    /// A linear module, from the rows of `x` to rows of `outputs`.
    pub fn project(&mut self, name: &str, x: Tensor, outputs: usize, bias: bool) -> Result<Tensor> {
        let weight = self.weight_of(name, &[outputs, self.shape(x).last()])?;
        let bias = bias.then(|| self.bias_of(name, outputs)).transpose()?;
        Ok(self.linear(x, weight, bias)?)
    }

    /// The same to `[tokens, heads, head_dim]`, given those two.
    pub fn heads(&mut self, name: &str, x: Tensor, dims: [usize; 2], bias: bool) -> Result<Tensor> {
        let flat = self.project(name, x, dims[0] * dims[1], bias)?;
        Ok(self.reshape(flat, &dims)?)
    }

    /// A convolution module with a bias. `kernel` has its outputs, its height and its width.
    pub fn convolve(&mut self, name: &str, x: Tensor, kernel: [usize; 3], window: Window) -> Result<Tensor> {
        let ([_, inputs, _, _], [outputs, height, width]) = (self.dims(x)?, kernel);
        let weight = self.weight_of(name, &[outputs, inputs, height, width])?;
        let bias = self.bias_of(name, outputs)?;
        Ok(self.conv2d(x, weight, Some(bias), window)?)
    }

    /// A causal convolution module over each channel of a step's tokens, with SiLU if asked.
    pub fn short_convolution(
        &mut self,
        name: &str,
        x: Tensor,
        kernel_size: usize,
        bias: bool,
        silu: bool,
    ) -> Result<Tensor> {
        let channels = self.shape(x).last();
        let weight = self.weights.scope(name).get_as_stored("weight", &[channels, kernel_size])?;
        let (weight, bias) = (self.weight(weight), bias.then(|| self.bias_of(name, channels)).transpose()?);
        Ok(self.causal_conv(x, weight, bias, silu)?)
    }

    /// How fast the state of each of a recurrence's heads decays. A GGUF has that, and a folder its logarithm.
    pub fn decay_rates(&mut self, heads: usize) -> Result<Tensor> {
        Ok(self.weight(match self.weights.get_optional("rate", &[heads])? {
            Some(rate) => rate,
            None => self.weights.get("A_log", &[heads])?.map(|log| -log.exp())?,
        }))
    }

    /// An RMS norm module. Its weight stays as the file has it, so that a device knows it again in the next graph.
    pub fn normalize(&mut self, name: &str, x: Tensor, eps: f32) -> Result<Tensor> {
        let scale = self.weight_of(name, &[self.shape(x).last()])?;
        Ok(self.norm(x, Norm::rms(Some(scale), eps))?)
    }

    /// The same in a language model, whose fused kernels take the weight widened to F32.
    pub fn decoder_norm(&mut self, name: &str, x: Tensor, eps: f32) -> Result<Tensor> {
        let scale = self.weight_of(name, &[self.shape(x).last()])?;
        Ok(self.rms_norm(x, scale, eps)?)
    }

    /// `x` plus that norm of `update`.
    pub fn add_normed(&mut self, name: &str, x: Tensor, update: Tensor, eps: f32) -> Result<Tensor> {
        let scale = self.weights.scope(name).get("weight", &[self.shape(x).last()])?;
        let scale = self.weight(scale.map(|scale| scale)?);
        Ok(self.norm(update, Norm { shift: Some(x), ..Norm::rms(Some(scale), eps) })?)
    }

    /// A layer norm module, with a bias.
    pub fn layer_norm(&mut self, name: &str, x: Tensor, eps: f32) -> Result<Tensor> {
        let width = self.shape(x).last();
        let (scale, shift) = (self.weight_of(name, &[width])?, self.bias_of(name, width)?);
        Ok(self.norm(x, Norm { centred: true, shift: Some(shift), ..Norm::rms(Some(scale), eps) })?)
    }

    pub fn activate(&mut self, x: Tensor, activation: Activation) -> Result<Tensor> {
        Ok(self.map(Function::Activate(activation), &[x])?)
    }

    /// Two linear modules with biases, each with its name and its outputs, and an activation between them.
    pub fn mlp(&mut self, [up, down]: [(&str, usize); 2], x: Tensor, between: Activation) -> Result<Tensor> {
        let hidden = self.project(up.0, x, up.1, true)?;
        let hidden = self.activate(hidden, between)?;
        self.project(down.0, hidden, down.1, true)
    }
}

/// As [`std::array::from_fn`], up to the first error.
pub(crate) fn try_array<T: Copy, const N: usize>(make: impl FnMut(usize) -> Result<T>) -> Result<[T; N]> {
    let all = (0..N).map(make).collect::<Result<Vec<T>>>()?;
    Ok(std::array::from_fn(|index| all[index]))
}
