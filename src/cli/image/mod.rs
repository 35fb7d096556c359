//! Pictures from prompts.

mod interactive;
mod painter;
mod request;

use std::io::{self, IsTerminal};
use std::path::PathBuf;
use std::time::Instant;

use clap::{ArgAction, Args, value_parser};
use pewter_engine::image::ImageModel;
use pewter_engine::{LoadOptions, ModelKind};

use self::painter::Painter;
use self::request::RequestOptions;
use super::editor::{HistoryOption, Source};
use super::failure::{Failure, Result};
use super::options::{self, DeviceOptions, ImageFiles, ModelOption, QuantizeOption, StrayWords};
use super::picture_file::{Naming, Output};
use super::preview::PreviewOption;
use super::{input, terminal};

const HISTORY_FILE: &str = "image-history";
const DEFAULT_OUTPUT: &str = "image.png";
const MAX_COUNT: u64 = 10_000;

const RARE: &[&str] = &["shader-library", "gpu-profile", "no-history"];

#[derive(Args)]
#[command(allow_negative_numbers = true, disable_help_flag = true)]
#[command(help_template = options::short_help(RARE), mut_args = options::hide(RARE))]
pub struct Image {
    #[command(flatten)]
    model: ModelOption,
    /// What to draw; without it, a terminal asks for one prompt after another
    prompt: Option<String>,
    #[command(flatten)]
    stray: StrayWords,
    /// Read the prompt from a file; - is standard input
    #[arg(short, long, value_name = "FILE")]
    file: Option<PathBuf>,
    /// A .png or .jpg file to write [default: a free image-N.png]
    #[arg(short, long, value_name = "FILE")]
    output: Option<PathBuf>,
    /// Draw N pictures, OUT-1.png and so on, with seeds that count up
    #[arg(long, value_name = "N", value_parser = value_parser!(u64).range(1..=MAX_COUNT))]
    count: Option<u64>,
    #[command(flatten)]
    request: RequestOptions,
    /// Keep the model loaded, and draw each line of input
    #[arg(long, conflicts_with_all = ["prompt", "file"])]
    interactive: bool,
    #[command(flatten)]
    history: HistoryOption,
    #[command(flatten)]
    preview: PreviewOption,
    /// Print a JSON object for each picture in place of its path
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    files: ImageFiles,
    #[command(flatten)]
    devices: DeviceOptions,
    #[command(flatten)]
    quantize: QuantizeOption,
    #[arg(short, long, action = ArgAction::HelpShort, hide = true)]
    help: (),
}

impl Image {
    pub fn run(self) -> Result {
        let has_prompt = self.prompt.is_some() || self.file.is_some();
        let is_interactive = self.interactive || (!has_prompt && io::stdin().is_terminal());
        let (output, count) = (self.output(is_interactive)?, self.count.unwrap_or(1));
        let prompt = if is_interactive { interactive::ANY_PROMPT.into() } else { self.prompt()? };
        let request = self.request.read(prompt)?;
        if request.noise.is_some() && count > 1 {
            return Err(Failure::Usage(
                "with --latents every picture would be the same; leave out --count".into(),
            ));
        }
        output.check(count, &self.request.pictures())?;

        let (path, parts, name) =
            (self.model.fetch(ModelKind::Generator)?, self.files.fetch()?, self.model.public_name());
        let options = LoadOptions {
            runtime: self.devices.options(),
            quantize: self.quantize.dtype(),
            ..LoadOptions::default()
        };
        let started = Instant::now();
        let model = ImageModel::load(&path, &options, &parts)?;
        let load = started.elapsed();
        let painter = Painter { model, name, load, output, count, preview: self.preview, json: self.json };
        painter.settings(&request)?;
        terminal::note(&format!("Running on {}", painter.model.device()));
        if !is_interactive {
            return painter.paint(request, || false);
        }
        interactive::run(&painter, request, Source::open(self.history.file(&options.runtime, HISTORY_FILE))?)
    }

    fn prompt(&self) -> Result<String> {
        let document = input::document(self.file.as_deref())?;
        input::prompt(
            document.as_deref().map(|text| text.trim_end_matches('\n')),
            self.prompt.as_deref(),
            false,
        )
    }

    fn output(&self, is_interactive: bool) -> Result<Output> {
        let naming = match self.count {
            _ if is_interactive || self.output.is_none() => Naming::Free,
            Some(_) => Naming::Counted,
            None => Naming::Exact,
        };
        Output::new(self.output.clone().unwrap_or_else(|| DEFAULT_OUTPUT.into()), naming)
    }
}
