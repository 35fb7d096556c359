use std::num::NonZeroUsize;
use std::path::PathBuf;

use clap::Args;
use pewter_engine::{ModelKind, TextModel};
use serde_json::json;

use super::failure::Result;
use super::options::{ModelOption, RunOptions, TokenizerOption};
use super::{input, progress, terminal};

#[derive(Args)]
pub struct Perplexity {
    #[command(flatten)]
    model: ModelOption,
    /// A UTF-8 text of at least two contexts; - is standard input
    file: PathBuf,
    /// Tokens in each chunk; its second half is scored
    #[arg(short, long, value_name = "N", default_value = "512")]
    context: NonZeroUsize,
    /// Print a JSON object
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    run: RunOptions,
    #[command(flatten)]
    tokenizer: TokenizerOption,
}

impl Perplexity {
    pub fn run(self) -> Result {
        let text = input::exact_text(&self.file)?;
        let (path, options) = (self.model.fetch(ModelKind::Text)?, self.run.load_options(Some(self.context)));
        let model = TextModel::load(&path, &options, &self.tokenizer.options())?;
        model.check_generates()?;
        terminal::running_on(model.engine().device());
        let bar = progress::bar("[{wide_bar}] chunk {pos} of {len}, perplexity {msg}, {eta} left");
        // llama-perplexity drops a last newline too, and it can decide whether a last chunk is whole.
        let score = model.perplexity(text.strip_suffix('\n').unwrap_or(&text), |score| {
            bar.set_length(score.total_chunks as u64);
            bar.set_position(score.chunks as u64);
            bar.set_message(format!("{:.4}", score.value()));
        })?;
        drop(bar);
        let (tokens, chunks) = (score.tokens, score.chunks);
        terminal::note(&format!("Scored {tokens} tokens in {chunks} chunks of {}", self.context));
        if self.json {
            terminal::print_line(json!({"perplexity": score.value()}))
        } else {
            terminal::print_line(format!("{:.4}", score.value()))
        }
    }
}
