//! A mixture of experts in the place of an MLP.

use pewter_formats::Weights;
use pewter_formats::settings::{MAX_SIZE, check_size, unsupported};
use pewter_graph::{Activation, Experts, Gating, Route, Scoring, Stack, Tensor, Weight};

use super::{Block, FeedForward, GgufConfig, JsonConfig, Recorder};
use crate::Result;

/// The names that files have for the stacks of `gate`, `up` and `down`. The same name twice is one tensor for both,
/// and `{}` stands for an expert's number where each has tensors of its own.
const SPELLINGS: [[&str; 3]; 8] = [
    ["experts.gate_proj.weight", "experts.up_proj.weight", "experts.down_proj.weight"],
    ["experts.gate_up_proj.weight", "experts.gate_up_proj.weight", "experts.down_proj.weight"],
    ["experts.gate_up_proj", "experts.gate_up_proj", "experts.down_proj"],
    ["experts.{}.gate_proj.weight", "experts.{}.up_proj.weight", "experts.{}.down_proj.weight"],
    // Mixtral's, Granite's, and two of MLX's.
    ["experts.{}.w1.weight", "experts.{}.w3.weight", "experts.{}.w2.weight"],
    ["input_linear.weight", "input_linear.weight", "output_linear.weight"],
    ["switch_mlp.gate_proj.weight", "switch_mlp.up_proj.weight", "switch_mlp.down_proj.weight"],
    [
        "experts.switch_glu.gate_proj.weight",
        "experts.switch_glu.up_proj.weight",
        "experts.switch_glu.down_proj.weight",
    ],
];

/// Each token goes through the `chosen` of `count` gated MLPs that a router scores highest.
#[derive(Debug, Clone, Copy, PartialEq)]
pub struct Mixture {
    pub count: usize,
    pub chosen: usize,
    /// Of each expert.
    pub width: usize,
    /// Whether the chosen experts' weights add up to 1.
    pub renormalize: bool,
    pub gating: Gating,
    /// Whether the router and the experts add biases.
    pub bias: bool,
    /// The width of one more expert, which every token goes through as far as a sigmoid lets it.
    pub shared_width: Option<usize>,
}

impl Mixture {
    pub fn new(count: usize, chosen: usize, width: usize) -> Self {
        let gating = Gating::Plain(Activation::Silu);
        Self { count, chosen, width, renormalize: true, gating, bias: false, shared_width: None }
    }

    /// Given the defaults for its count and its choices. transformers takes either name for the count.
    pub fn from_json(json: &JsonConfig, [count, chosen]: [usize; 2], width: usize) -> Result<Self> {
        let count = json.get("num_experts")?.or(json.get("num_local_experts")?).unwrap_or(count);
        Ok(Self::new(count, json.get_or("num_experts_per_tok", chosen)?, width))
    }

    pub fn from_gguf(gguf: &GgufConfig) -> Result<Self> {
        let width = gguf
            .get("expert_feed_forward_length")?
            .map_or_else(|| gguf.require("feed_forward_length"), Ok)?;
        Ok(Self::new(gguf.require("expert_count")?, gguf.require("expert_used_count")?, width))
    }

    pub(crate) fn check(&self, file: &str, model_width: usize) -> Result<()> {
        check_size(file, "number of experts", self.count, Route::MAX_EXPERTS)?;
        check_size(
            file,
            "number of experts for each token",
            self.chosen,
            self.count.min(Route::MAX_CHOICES),
        )?;
        check_size(file, "experts' width", self.width, MAX_SIZE)?;
        self.shared_width
            .map(|width| check_size(file, "shared expert's width", width, MAX_SIZE))
            .transpose()?;
        if (self.width | model_width).is_multiple_of(Experts::GRAIN) {
            return Ok(());
        }
        let what = format!("experts of {} in a width of {model_width}", self.width);
        Err(unsupported(file, what, &format!("in which both are multiples of {}", Experts::GRAIN)))
    }

    /// The router's logits. Quantising so small a matrix would save nothing, and change the choices.
    pub fn logits(&self, g: &mut Recorder, x: Tensor) -> Result<Tensor> {
        let router = g.weight(g.weights.get_as_stored("mlp.gate.weight", &[self.count, g.shape(x).last()])?);
        let bias = self.bias.then(|| g.bias_of("mlp.gate", self.count)).transpose()?;
        Ok(g.linear(x, router, bias)?)
    }

    /// `scales` multiplies each expert's weight.
    pub fn route(&self, g: &mut Recorder, logits: Tensor, scales: Weight) -> Result<Tensor> {
        let (Self { chosen: choices, renormalize, .. }, scales) = (*self, g.weight(scales));
        Ok(g.route(Route { logits, choices, scoring: Scoring::Softmax, bias: None, renormalize, scales })?)
    }

    /// The weighted sum of the chosen experts' results.
    pub fn experts(&self, g: &mut Recorder, x: Tensor, routes: Tensor) -> Result<Tensor> {
        let (outer, inner, g) = (g.shape(x).last(), self.width, &mut g.scope("mlp"));
        let is_there = |[gate, ..]: &[&str; 3]| g.weights.contains(&gate.replace("{}", "0"));
        let [gate, up, down] = SPELLINGS.into_iter().find(is_there).unwrap_or(SPELLINGS[0]);
        let up_row = if gate == up { inner } else { 0 };
        let mut stack = |name: &str, first_row: usize, rows: usize, dims: [usize; 2]| -> Result<Stack> {
            let bias = self
                .bias
                .then(|| g.weights.get_as_stored(&name.replace(".weight", ".bias"), &[self.count, rows]));
            let bias = bias.transpose()?.map(|bias| g.weight(bias));
            Ok(Stack { weight: g.weight(self.stack(&g.weights, name, dims)?), first_row, bias })
        };
        let gate = stack(gate, 0, inner, [up_row + inner, outer])?;
        let (up, down) =
            (stack(up, up_row, inner, [up_row + inner, outer])?, stack(down, 0, outer, [outer, inner])?);
        Ok(g.experts(Experts { x, routes, gate, up, down, gating: self.gating })?)
    }

    fn stack(&self, weights: &Weights, name: &str, [rows, columns]: [usize; 2]) -> Result<Weight> {
        if !name.contains("{}") {
            return weights.get_stack(name, [self.count, rows, columns]);
        }
        let matrices = (0..self.count)
            .map(|expert| weights.get(&name.replace("{}", &expert.to_string()), &[rows, columns]));
        let matrices = matrices.collect::<Result<Vec<_>>>()?;
        let name = matrices[0].name().replacen(".experts.0.", ".experts.", 1);
        Ok(Weight::join(&name, matrices)?.reshaped(&[self.count, rows, columns])?)
    }
}

impl FeedForward for Mixture {
    /// Each part normalises `x` for itself, which costs a GPU nothing, where sharing the result would take a dispatch.
    fn add_to(&self, g: &mut Recorder, block: &Block, x: Tensor) -> Result<Tensor> {
        let (normed, outer) = (block.normed(g, x)?, g.shape(x).last());
        let logits = self.logits(g, normed)?;
        let mut sum = x;
        if let Some(width) = self.shared_width {
            let gate = g.weight(g.weights.get_as_stored("mlp.shared_expert_gate.weight", &[1, outer])?);
            let (share, normed) = (g.linear(normed, gate, None)?, block.normed(g, x)?);
            let g = &mut g.scope("mlp.shared_expert");
            let (gate, up) =
                (g.project("gate_proj", normed, width, false)?, g.project("up_proj", normed, width, false)?);
            let hidden = g.gated(gate, up, Activation::Silu)?;
            let hidden = g.gated(share, hidden, Activation::Sigmoid)?;
            let update = g.project("down_proj", hidden, outer, false)?;
            sum = block.add(g, x, update)?;
        }
        let scales =
            Weight::from_f32("experts' scales", &[self.count], &vec![block.residual_scale; self.count])?;
        let (routes, normed) = (self.route(g, logits, scales)?, block.normed(g, x)?);
        let update = self.experts(g, normed, routes)?;
        Ok(g.add(sum, update)?)
    }
}
