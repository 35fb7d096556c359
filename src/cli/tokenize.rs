use std::path::PathBuf;

use clap::Args;
use pewter_engine::store::Parts;
use pewter_engine::{Chat, Text};
use serde_json::Value;

use super::failure::{Failure, Result};
use super::options::{self, ModelOption, TextFiles};
use super::{input, terminal};

#[derive(Args)]
pub struct Tokenize {
    #[command(flatten)]
    model: ModelOption,
    /// A UTF-8 text, taken exactly as it is; - is standard input
    #[arg(short, long, value_name = "FILE")]
    file: PathBuf,
    /// FILE is {"messages", "tools"}; print the prompt that the model gets
    #[arg(long)]
    chat: bool,
    #[command(flatten)]
    text: TextFiles,
}

impl Tokenize {
    pub fn run(self) -> Result {
        let load = || -> Result<Text> {
            Ok(Text::load(&options::fetch(&self.model.model, Parts::NoWeights)?, &self.text.options())?)
        };
        let tokens = if self.chat {
            let chat = self.read_chat()?;
            load()?.encode_chat(&chat)?.tokens
        } else {
            let text = input::exact_text(&self.file)?;
            load()?.encode_plain(&text)?
        };
        terminal::print_line(Value::from(tokens))
    }

    fn read_chat(&self) -> Result<Chat> {
        let name = input::name(&self.file);
        let json = serde_json::from_str(&input::text(&self.file)?)
            .map_err(|error| Failure::Failed(format!("{name} is not valid JSON: {error}; correct it")))?;
        Chat::from_json(json).map_err(|error| Failure::Failed(format!("{name} is {error}")))
    }
}
