use std::path::PathBuf;

use clap::Args;
use pewter_engine::store::Job;
use pewter_engine::{EmbedInput, TextModel};

use super::failure::{Failure, Result};
use super::input::{self, Line, Lines};
use super::options::{ContextOption, ModelOption, RunOptions, TokenizerOption};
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
}

impl Embed {
    pub fn run(self) -> Result {
        let lines = Lines::open(&self.file)?;
        let (path, options) = (self.model.fetch(Job::Text)?, self.run.load_options(self.context.context));
        let model = TextModel::load(&path, &options, &self.tokenizer.options())?;
        terminal::note(&format!("Running on {}", model.engine().device()));
        let embed = |line: Line, is_stopped: &dyn Fn() -> bool| {
            let number = line.number;
            let embedding = model.embed(&EmbedInput::Text(line.text_in(&self.file)?), &mut || is_stopped());
            embedding.map_err(|error| {
                Failure::Failed(format!("line {number} of {}: {error}", input::name(&self.file)))
            })
        };
        input::in_order(lines, embed, |embedding| {
            terminal::print_line(serde_json::to_string(&embedding?.vector).expect("numbers are valid JSON"))
        })
    }
}
