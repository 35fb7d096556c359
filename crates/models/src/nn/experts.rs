//! A mixture of experts in the place of an MLP.

use pewter_formats::Weights;
use pewter_formats::settings::{MAX_SIZE, check_above, check_size, unsupported};
use pewter_graph::{Activation, Experts, Gating, Groups, Route, Scoring, Stack, Tensor, Weight};

use super::{Block, FeedForward, GgufConfig, JsonConfig, Recorder};
use crate::{Error, Result};

/// The names that files have for the stacks of `gate`, `up` and `down`. The same name twice is one tensor for both,
/// and `{}` stands for an expert's number where each has tensors of its own.
const SPELLINGS: [[&str; 3]; 10] = [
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
    // Without gates.
    ["", "experts.up_proj", "experts.down_proj"],
    ["", "switch_mlp.fc1.weight", "switch_mlp.fc2.weight"],
];

/// Each token goes through the `chosen` of `count` gated MLPs that a router scores highest.
#[derive(Debug, Clone, Copy, PartialEq)]
pub struct Mixture {
    pub count: usize,
    pub chosen: usize,
    /// Of each expert.
    pub width: usize,
    pub scoring: Scoring,
    /// Whether sigmoid scores get a bias for the choice alone.
    pub choice_bias: bool,
    pub groups: Option<Groups>,
    /// Whether the chosen experts' weights add up to 1, before they are multiplied by `scale`.
    pub renormalize: bool,
    pub scale: f32,
    pub gating: Gating,
    /// If not, an expert activates what `up` gives.
    pub has_gate: bool,
    /// Whether the router and the experts add biases.
    pub bias: bool,
    /// The width of one more expert, which every token goes through.
    pub shared_width: Option<usize>,
    /// Whether a sigmoid says how far.
    pub weighs_shared: bool,
    /// The leading layers that have an MLP instead.
    pub dense_layers: usize,
}

impl Mixture {
    pub fn new(count: usize, chosen: usize, width: usize) -> Self {
        Self {
            count,
            chosen,
            width,
            scoring: Scoring::Softmax,
            choice_bias: false,
            groups: None,
            renormalize: true,
            scale: 1.0,
            gating: Gating::Plain(Activation::Silu),
            has_gate: true,
            bias: false,
            shared_width: None,
            weighs_shared: false,
            dense_layers: 0,
        }
    }

    /// With the router of DeepSeek V3, which many have taken up.
    pub fn by_sigmoid(self) -> Self {
        Self { scoring: Scoring::Sigmoid, choice_bias: true, ..self }
    }

    /// By the keys that DeepSeek brought in, which are otherwise as in `usual`.
    pub fn from_deepseeks_json(json: &JsonConfig, usual: Self) -> Result<Self> {
        let width: usize = json.get_or("moe_intermediate_size", usual.width)?;
        let shared =
            json.get_or("n_shared_experts", usual.shared_width.map_or(0, |shared| shared / usual.width))?;
        let Groups { count, kept } = usual.groups.unwrap_or(Groups { count: 1, kept: 1 });
        Ok(Self {
            count: json.get_or("n_routed_experts", usual.count)?,
            chosen: json.get_or("num_experts_per_tok", usual.chosen)?,
            width,
            groups: groups(json.get_or("n_group", count)?, json.get_or("topk_group", kept)?),
            renormalize: json.get_or("norm_topk_prob", usual.renormalize)?,
            scale: json.get_or("routed_scaling_factor", usual.scale)?,
            shared_width: (shared > 0).then_some(width.saturating_mul(shared)),
            dense_layers: json.get_or("first_k_dense_replace", usual.dense_layers)?,
            ..usual
        })
    }

    /// The same in a GGUF, given how it scores unless it says.
    pub fn from_deepseeks_gguf(gguf: &GgufConfig, usual: Scoring) -> Result<Self> {
        let plain = Self::from_gguf(gguf)?;
        let plain = match (gguf.get_or("expert_gating_func", 0usize)?, usual) {
            (1, _) | (0, Scoring::Softmax) => plain,
            (0 | 2, _) => plain.by_sigmoid(),
            (other, _) => {
                return Err(unsupported(
                    gguf.file(),
                    format!("the expert_gating_func {other}"),
                    "with a softmax or a sigmoid",
                ));
            }
        };
        let count = gguf.get_or("expert_group_count", 1)?;
        Ok(Self {
            groups: groups(count, gguf.get_or("expert_group_used_count", 1)?),
            renormalize: gguf.get_or("expert_weights_norm", false)?,
            scale: gguf.nonzero("expert_weights_scale")?.unwrap_or(1.0),
            shared_width: gguf.nonzero("expert_shared_count")?.map(|count| plain.width.saturating_mul(count)),
            dense_layers: gguf.get_or("leading_dense_block_count", 0)?,
            ..plain
        })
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
        check_above(file, "experts' scale", self.scale, 0.0)?;
        if let Some(Groups { count, kept }) =
            self.groups.filter(|groups| !groups.suit(self.count, self.chosen))
        {
            let cause = format!(
                "{} of {} experts cannot be chosen in {kept} of {count} groups",
                self.chosen, self.count
            );
            return Err(Error::damaged(file, cause));
        }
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

    /// Each expert's weight is multiplied by its entry of `scales`, or else by [`Mixture::scale`] and `factor`.
    pub fn route(
        &self,
        g: &mut Recorder,
        logits: Tensor,
        scales: Option<Weight>,
        factor: f32,
    ) -> Result<Tensor> {
        let Self { count, chosen: choices, scoring, groups, renormalize, .. } = *self;
        let scales = scales.map_or_else(
            || Weight::from_f32("experts' scales", &[count], &vec![self.scale * factor; count]),
            Ok,
        )?;
        let bias =
            self.choice_bias.then(|| g.tensor("mlp.gate.e_score_correction_bias", &[count])).transpose()?;
        let scales = g.weight(scales);
        Ok(g.route(Route { logits, choices, scoring, bias, renormalize, scales, groups })?)
    }

    /// The weighted sum of the chosen experts' results.
    pub fn experts(&self, g: &mut Recorder, x: Tensor, routes: Tensor) -> Result<Tensor> {
        let (outer, inner, g) = (g.shape(x).last(), self.width, &mut g.scope("mlp"));
        let is_there = |[_, up, _]: &[&str; 3]| g.weights.contains(&up.replace("{}", "0"));
        let [gate, up, down] = SPELLINGS.into_iter().find(is_there).unwrap_or(SPELLINGS[0]);
        let up_row = if gate == up { inner } else { 0 };
        let mut stack = |name: &str, first_row: usize, rows: usize, dims: [usize; 2]| -> Result<Stack> {
            let bias = self
                .bias
                .then(|| g.weights.get_as_stored(&name.replace(".weight", ".bias"), &[self.count, rows]));
            let bias = bias.transpose()?.map(|bias| g.weight(bias));
            Ok(Stack { weight: g.weight(self.stack(&g.weights, name, dims)?), first_row, bias })
        };
        let gate = self.has_gate.then(|| stack(gate, 0, inner, [up_row + inner, outer])).transpose()?;
        let (up, down) =
            (stack(up, up_row, inner, [up_row + inner, outer])?, stack(down, 0, outer, [outer, inner])?);
        Ok(g.experts(Experts {
            x,
            routes,
            gate: gate.unwrap_or(up),
            up: gate.map(|_| up),
            down,
            gating: self.gating,
        })?)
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

/// To keep all groups is to have none.
fn groups(count: usize, kept: usize) -> Option<Groups> {
    (count > 1 && kept != count).then_some(Groups { count, kept })
}

impl FeedForward for Mixture {
    /// Each part normalises `x` for itself, which costs a GPU nothing, where sharing the result would take a dispatch.
    fn add_to(&self, g: &mut Recorder, block: &Block, x: Tensor) -> Result<Tensor> {
        let (normed, outer) = (block.normed(g, x)?, g.shape(x).last());
        let logits = self.logits(g, normed)?;
        let mut sum = x;
        if let Some(width) = self.shared_width {
            let weigh = |g: &mut Recorder| -> Result<Tensor> {
                let gate = g.weight(g.weights.get_as_stored("mlp.shared_expert_gate.weight", &[1, outer])?);
                Ok(g.linear(normed, gate, None)?)
            };
            let (share, normed) = (self.weighs_shared.then(|| weigh(g)).transpose()?, block.normed(g, x)?);
            let g = &mut g.scope("mlp.shared_expert");
            let (gate, up) =
                (g.project("gate_proj", normed, width, false)?, g.project("up_proj", normed, width, false)?);
            let hidden = g.gated(gate, up, Activation::Silu)?;
            let hidden = share.map_or(Ok(hidden), |share| g.gated(share, hidden, Activation::Sigmoid))?;
            let update = g.project("down_proj", hidden, outer, false)?;
            sum = block.add(g, x, update)?;
        }
        let (routes, normed) = (self.route(g, logits, None, block.residual_scale)?, block.normed(g, x)?);
        let update = self.experts(g, normed, routes)?;
        Ok(g.add(sum, update)?)
    }
}
