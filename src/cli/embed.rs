use std::path::PathBuf;

use clap::Args;
use pewter_engine::{EmbedInput, Embedding, LoadOptions, ModelKind, Pooling, TextModel};

use super::failure::{Failure, Result};
use super::in_order::in_order;
use super::input::{self, Line, Lines};
use super::options::{ContextOption, ModelOption, RunOptions, TokenizerOption, one_of};
use super::terminal;

#[derive(Args)]
pub struct Embed {
    #[command(flatten)]
    model: ModelOption,
    /// Read the lines from a file; - is standard input
    #[arg(short, long, value_name = "FILE", default_value = input::STDIN)]
    file: PathBuf,
    #[command(flatten)]
    context: ContextOption,
    #[command(flatten)]
    run: RunOptions,
    #[command(flatten)]
    tokenizer: TokenizerOption,
    #[command(flatten)]
    pooling: PoolingOption,
}

const POOLINGS: &[(&str, Pooling)] =
    &[("mean", Pooling::Mean), ("last", Pooling::LastToken), ("cls", Pooling::FirstToken)];

#[derive(Args)]
pub struct PoolingOption {
    /// Embed with a model that states none: mean, last or cls
    #[arg(long, value_name = "KIND", hide_possible_values = true, value_parser = one_of(POOLINGS))]
    pub pooling: Option<Pooling>,
}

impl Embed {
    pub fn run(self) -> Result {
        let lines = Lines::open(&self.file)?;
        let options =
            LoadOptions { pooling: self.pooling.pooling, ..self.run.load_options(self.context.context) };
        let model =
            TextModel::load(&self.model.fetch(ModelKind::Text)?, &options, &self.tokenizer.options())?;
        model.check_embeds()?;
        terminal::running_on(model.engine().device());
        let embed = |line: Line, is_stopped: &dyn Fn() -> bool| {
            let number = line.number;
            let embedding = model.embed(&EmbedInput::Text(line.text_in(&self.file)?), &mut || is_stopped());
            embedding.map_err(|error| {
                Failure::Failed(format!("line {number} of {}: {error}", input::name(&self.file)))
            })
        };
        let print = |embedding: Result<Embedding>| {
            terminal::print_line(serde_json::to_string(&embedding?.vector).expect("numbers are valid JSON"))
        };
        in_order(lines, embed, |_| None, print)
    }
}
