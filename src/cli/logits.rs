use std::num::NonZeroUsize;
use std::path::PathBuf;

use clap::Args;
use pewter_engine::{Engine, MediaEmbeddings, ModelKind, TextModel, TextOptions};
use serde_json::json;

use super::atomic_file::AtomicFile;
use super::failure::{Result, refuse_if};
use super::media::MediaFiles;
use super::options::{ContextOption, ModelOption, RunOptions};
use super::terminal;

#[derive(Args)]
pub struct Logits {
    #[command(flatten)]
    model: ModelOption,
    /// Token ids, separated by commas
    #[arg(long, value_name = "IDS", value_delimiter = ',', required = true, value_parser = token_id)]
    tokens: Vec<u32>,
    /// The safetensors file to write: f32 `logits`, [tokens, vocabulary]
    #[arg(short, long, value_name = "FILE")]
    output: PathBuf,
    /// Feed N tokens at a time; 1 is the decode path [default: up to 512]
    #[arg(long, value_name = "N")]
    step: Option<NonZeroUsize>,
    #[command(flatten)]
    media: MediaFiles,
    #[command(flatten)]
    context: ContextOption,
    #[command(flatten)]
    run: RunOptions,
}

/// Allows for a list pasted from `pewter tokenize`.
fn token_id(text: &str) -> std::result::Result<u32, &'static str> {
    text.trim().trim_matches(['[', ']']).parse().map_err(|_| "expected token ids such as 1,2,3")
}

impl Logits {
    pub fn run(self) -> Result {
        refuse_if(
            self.output.as_os_str() == "-",
            "logits are not printed; name a file, such as logits.safetensors",
        )?;
        let file = AtomicFile::create(&self.output)?;
        let attachments = self.media.read()?;
        let (path, options) =
            (self.model.fetch(ModelKind::Text)?, self.run.load_options(self.context.context));
        // Only attachments need a tokenizer, which names their placeholders.
        if attachments.is_empty() {
            return self.write(&Engine::load_with_head(&path, &options)?, Vec::new(), file);
        }
        let model = TextModel::load(&path, &options, &TextOptions::default())?;
        self.write(model.engine(), model.media_embeddings(&self.tokens, &attachments)?, file)
    }

    fn write(&self, engine: &Engine, media_embeddings: Vec<MediaEmbeddings>, mut file: AtomicFile) -> Result {
        terminal::running_on(engine.device());
        let count = self.tokens.len();
        let chunks = engine.logit_rows(&self.tokens, 0..count, self.step, media_embeddings)?;
        file.write(&header(count, engine.vocabulary()))?;
        for rows in chunks {
            file.write(&rows?.into_iter().flat_map(f32::to_le_bytes).collect::<Vec<u8>>())?;
        }
        file.finish()
    }
}

/// The start of a safetensors file. Writing it here lets the rows follow as they are computed.
fn header(rows: usize, columns: usize) -> Vec<u8> {
    let bytes = rows * columns * size_of::<f32>();
    let table = json!({"logits": {"dtype": "F32", "shape": [rows, columns], "data_offsets": [0, bytes]}});
    let mut table = table.to_string().into_bytes();
    table.resize(table.len().next_multiple_of(8), b' ');
    [(table.len() as u64).to_le_bytes().to_vec(), table].concat()
}
