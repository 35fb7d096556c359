use std::path::PathBuf;

use clap::{Args, ValueEnum};
use pewter_engine::{EmbedInput, ModelKind, Pooling, TextModel};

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
    #[command(flatten)]
    pooling: PoolingOption,
}

#[derive(Args)]
pub struct PoolingOption {
    /// Embed with a model that states none: mean, last or cls
    #[arg(long, value_name = "KIND", hide_possible_values = true)]
    pooling: Option<PoolingName>,
}

#[derive(Clone, Copy, ValueEnum)]
enum PoolingName {
    Mean,
    Last,
    Cls,
}

impl PoolingOption {
    pub fn get(&self) -> Option<Pooling> {
        self.pooling.map(|name| match name {
            PoolingName::Mean => Pooling::Mean,
            PoolingName::Last => Pooling::LastToken,
            PoolingName::Cls => Pooling::FirstToken,
        })
    }
}

impl Embed {
    pub fn run(self) -> Result {
        let lines = Lines::open(&self.file)?;
        let (path, mut options) =
            (self.model.fetch(ModelKind::Text)?, self.run.load_options(self.context.context));
        options.pooling = self.pooling.get();
        let model = TextModel::load(&path, &options, &self.tokenizer.options())?;
        model.check_embeds()?;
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
