//! How a reply is drawn, where it ends, and how it is shown.

use std::time::Duration;

use clap::Args;
use pewter_engine::{
    Cancel, Drafts, Effort, Finish, Piece, Prompt, Reply, Request, SamplingOptions, TextModel,
};

use super::failure::Result;
use super::options::one_of;
use super::{progress, terminal};

/// Whether to reason, and how much.
type Think = (bool, Option<Effort>);

const THINK: &[(&str, Think)] = &[
    ("on", (true, None)),
    ("off", (false, None)),
    ("low", (true, Some(Effort::Low))),
    ("medium", (true, Some(Effort::Medium))),
    ("high", (true, Some(Effort::High))),
];

#[derive(Args)]
pub struct ReplyOptions {
    /// Reasoning: on, off, low, medium or high
    #[arg(long, value_name = "T", hide_possible_values = true, value_parser = one_of(THINK))]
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

impl ReplyOptions {
    pub fn request(&self, prompt: Prompt) -> Request {
        let &Self { temp: temperature, top_k, top_p, min_p, repeat_penalty, seed, .. } = self;
        let sampling =
            SamplingOptions { temperature, top_k, top_p, min_p, repeat_penalty, seed, ..Default::default() };
        Request {
            think: self.think.map(|(is_on, _)| is_on),
            effort: self.think.and_then(|(_, effort)| effort),
            think_budget: self.think_budget,
            max_tokens: self.max_tokens,
            sampling,
            stop: self.stop.clone(),
            ..Request::new(prompt)
        }
    }
}

/// Towers run before a reply starts, and can take a minute on a CPU.
pub fn start(model: &TextModel, request: &Request, stops: Cancel) -> pewter_engine::Result<Reply> {
    let spinner =
        (!request.attachments.is_empty()).then(|| progress::bar("{spinner} Encoding attachments, {elapsed}"));
    spinner.iter().for_each(|spinner| spinner.enable_steady_tick(Duration::from_millis(200)));
    model.generate_unless(request, stops)
}

/// Keeps reasoning, which goes to standard error, and the answer on lines of their own.
#[derive(Default)]
pub struct Screen {
    is_chat: bool,
    in_reasoning: bool,
    in_line: bool,
}

impl Screen {
    /// It labels the reasoning, which without colour nothing else would tell from the answer.
    pub fn for_chat() -> Self {
        Self { is_chat: true, ..Self::default() }
    }

    pub fn show(&mut self, piece: &Piece) -> Result {
        let was_reasoning = std::mem::replace(&mut self.in_reasoning, matches!(piece, Piece::Reasoning(_)));
        match piece {
            Piece::Reasoning(text) => {
                if self.is_chat && !was_reasoning {
                    terminal::note("Reasoning:");
                }
                terminal::aside(text);
                Ok(())
            }
            Piece::Text(text) => {
                if was_reasoning {
                    terminal::note(if self.is_chat { "\n\nAnswer:" } else { "\n" });
                }
                self.in_line = !text.ends_with('\n');
                // A chat's pipe often ends on a terminal too.
                if self.is_chat { terminal::print(terminal::printable(text)) } else { terminal::print(text) }
            }
            _ => unreachable!("no command offers tools"),
        }
    }

    pub fn close(self) -> Result {
        if self.in_reasoning {
            terminal::note("");
        }
        if self.in_line { terminal::print("\n") } else { Ok(()) }
    }
}

/// Warns if a reply was cut, and gives its statistics after those of its prompt, which are in `read`.
pub fn report(reply: &Reply, read: &str, written: usize, context: usize) {
    match reply.finish() {
        Some(Finish::Limit) => tracing::warn!("the reply was cut at {written} tokens; raise -n for more"),
        Some(Finish::ContextFull) => {
            tracing::warn!("the reply was cut, as the context of {context} tokens is full; raise -c for more")
        }
        _ => {}
    }
    let Drafts { drafted, accepted } = reply.drafts();
    let drafts =
        if drafted == 0 { String::new() } else { format!("; accepted {accepted} of {drafted} drafted") };
    terminal::note(&format!("{read}; wrote {written}{}{drafts}", rate(reply.timings().generation_rate())));
}

pub fn rate(tokens_per_second: Option<f64>) -> String {
    tokens_per_second.map_or(String::new(), |rate| format!(" at {rate:.1}/s"))
}
