//! How a reply is drawn and where it ends.

use clap::{Args, ValueEnum};
use pewter_engine::{Effort, Finish, Prompt, Request, SamplingOptions};

#[derive(Args)]
pub struct ReplyOptions {
    /// Reasoning: on, off, low, medium or high
    #[arg(long, value_name = "T", hide_possible_values = true)]
    think: Option<Think>,
    /// The most tokens of reasoning; then the answer follows
    #[arg(long, value_name = "N")]
    think_budget: Option<usize>,
    /// The most tokens to write [default: until it stops]
    #[arg(short = 'n', long, value_name = "N")]
    max_tokens: Option<usize>,
    /// End the reply before this text; may be repeated
    #[arg(long, value_name = "TEXT", allow_hyphen_values = true)]
    stop: Vec<String>,
    /// Temperature; 0 is greedy [default: the model's]
    #[arg(long, value_name = "X")]
    temp: Option<f32>,
    /// Keep the N likeliest tokens; 0 keeps all
    #[arg(long, value_name = "N")]
    top_k: Option<u32>,
    /// Keep the likeliest tokens up to this share
    #[arg(long, value_name = "X")]
    top_p: Option<f32>,
    /// Keep tokens at least X times as likely as the best
    #[arg(long, value_name = "X")]
    min_p: Option<f32>,
    /// Penalise the last 64 tokens; 1 is off
    #[arg(long, value_name = "X")]
    repeat_penalty: Option<f32>,
    /// Make the draws repeatable
    #[arg(long, value_name = "N")]
    seed: Option<u64>,
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
enum Think {
    On,
    Off,
    Low,
    Medium,
    High,
}

impl ReplyOptions {
    pub fn request(&self, prompt: Prompt) -> Request {
        let sampling = SamplingOptions {
            temperature: self.temp,
            top_k: self.top_k,
            top_p: self.top_p,
            min_p: self.min_p,
            repeat_penalty: self.repeat_penalty,
            seed: self.seed,
            ..Default::default()
        };
        let effort = self.think.and_then(|think| match think {
            Think::On | Think::Off => None,
            Think::Low => Some(Effort::Low),
            Think::Medium => Some(Effort::Medium),
            Think::High => Some(Effort::High),
        });
        Request {
            think: self.think.map(|think| think != Think::Off),
            effort,
            think_budget: self.think_budget,
            max_tokens: self.max_tokens,
            sampling,
            stop: self.stop.clone(),
            ..Request::new(prompt)
        }
    }
}

pub fn warn_if_cut(finish: Option<Finish>, written: usize, context: usize) {
    match finish {
        Some(Finish::Limit) => tracing::warn!("the reply was cut at {written} tokens; raise -n for more"),
        Some(Finish::ContextFull) => {
            tracing::warn!(
                "the reply was cut, as the context of {context} tokens is full; raise -c for more"
            );
        }
        _ => {}
    }
}
