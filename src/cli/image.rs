//! Pictures from prompts.

use std::io::{self, IsTerminal};
use std::path::{Path, PathBuf};
use std::str::FromStr;
use std::time::{Duration, Instant};

use clap::{ArgAction, Args, value_parser};
use pewter_engine::image::{
    self, ImageModel, ImageRequest, ImageTimings, Picture, Raster, Settings, Size, read_noise,
};
use pewter_engine::{Error, LoadOptions, ModelKind};
use serde_json::json;

use super::editor::{self, Entry, HistoryOption, Source, unquoted};
use super::failure::{Failure, Result, refuse_if};
use super::interrupt::Caught;
use super::options::{self, DeviceOptions, ImageFiles, ModelOption, QuantizeOption, StrayWords};
use super::picture_file::{Naming, Output};
use super::preview::PreviewOption;
use super::{input, media, progress, terminal};

const HISTORY_FILE: &str = "image-history";
const DEFAULT_OUTPUT: &str = "image.png";
const MAX_COUNT: u64 = 10_000;

const RARE: &[&str] = &["shader-library", "gpu-profile", "no-history"];

/// Lets settings be checked before there is a prompt.
const ANY_PROMPT: &str = "A picture";

const HELP: &str = "\
/size WxH        Set the size, such as 768x512
/steps N         Set the number of steps
/seed N          Use this seed, and not a new one for each picture
/guidance G      Set the guidance
/negative TEXT   Set what guidance steers away from
/image FILE...   Set the reference pictures
/init FILE       Start from this picture
/strength S      Set how much of that picture changes, up to 1
/mask FILE       Repaint it only where this is white, or transparent
/again           Draw the last prompt again
/help            Show this
/exit            Leave, as Ctrl-D does

Any other line is a prompt. A setting stays until - takes it back, as in /seed -; alone it shows them all.
Ctrl-C stops a picture. Up and Ctrl-R find earlier prompts.";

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
        let prompt = match is_interactive {
            true => ANY_PROMPT.into(),
            false => input::prompt(self.file.as_deref(), self.prompt.as_deref(), false, false)?,
        };
        let request = self.request.read(prompt)?;
        refuse_if(
            request.noise.is_some() && count > 1,
            "with --latents every picture would be the same; leave out --count",
        )?;
        output.check(count, &self.request.pictures())?;

        let (path, parts) = (self.model.fetch(ModelKind::Generator)?, self.files.fetch()?);
        let name = options::public_name(&self.model.model);
        let options = LoadOptions { quantize: self.quantize.quantize, ..self.devices.load_options() };
        let started = Instant::now();
        let model = ImageModel::load(&path, &options, &parts)?;
        let load = started.elapsed();
        let painter = Painter { model, name, load, output, count, preview: self.preview, json: self.json };
        painter.settings(&request)?;
        terminal::running_on(painter.model.device());
        if !is_interactive {
            return painter.paint(request, || false);
        }
        painter.converse(request, Source::open(self.history.file(&options.runtime, HISTORY_FILE))?)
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

#[derive(Args)]
struct RequestOptions {
    /// In multiples of 16 [default: an input's, or 1024x1024]
    #[arg(long, value_name = "WxH")]
    size: Option<Size>,
    /// Denoising steps [default: the model's]
    #[arg(long, value_name = "N")]
    steps: Option<usize>,
    /// Repeat a picture [default: drawn at random]
    #[arg(long, value_name = "N")]
    seed: Option<u64>,
    /// How strongly to follow the prompt [default: the model's]
    #[arg(long, value_name = "G")]
    guidance: Option<f32>,
    /// What guidance steers away from
    #[arg(long, value_name = "TEXT")]
    negative_prompt: Option<String>,
    /// A reference picture to edit or draw from; may be repeated
    #[arg(long = "image", value_name = "FILE")]
    references: Vec<PathBuf>,
    /// A picture to start from
    #[arg(long, value_name = "FILE")]
    init: Option<PathBuf>,
    /// How much of --init to change, up to 1
    #[arg(long, value_name = "S", requires = "init")]
    strength: Option<f32>,
    /// Repaint --init only where this is white, or transparent
    #[arg(long, value_name = "FILE", requires = "init")]
    mask: Option<PathBuf>,
    /// The initial noise, as the tensor `latents` of a safetensors file
    #[arg(long, value_name = "FILE")]
    latents: Option<PathBuf>,
}

impl RequestOptions {
    fn read(&self, prompt: String) -> Result<ImageRequest> {
        Ok(ImageRequest {
            prompt,
            negative_prompt: self.negative_prompt.clone(),
            size: self.size,
            steps: self.steps,
            guidance: self.guidance,
            seed: self.seed,
            references: self.references.iter().map(|path| read_picture(path)).collect::<Result<_>>()?,
            init: self.init.as_deref().map(read_picture).transpose()?,
            strength: self.strength,
            mask: self.mask.as_deref().map(read_mask).transpose()?,
            noise: self.latents.as_deref().map(read_noise).transpose()?,
        })
    }

    fn pictures(&self) -> Vec<&PathBuf> {
        self.references.iter().chain(&self.init).chain(&self.mask).collect()
    }
}

fn read_picture(path: &Path) -> Result<Picture> {
    Ok(media::read_raster(path)?.over_white())
}

fn read_mask(path: &Path) -> Result<Picture> {
    Ok(media::read_raster(path)?.into_mask())
}

/// Draws a request's pictures, writes them and reports on them.
struct Painter {
    model: ImageModel,
    /// What the pictures' metadata calls the model.
    name: String,
    load: Duration,
    output: Output,
    /// Pictures for each request.
    count: u64,
    preview: PreviewOption,
    json: bool,
}

impl Painter {
    /// Checks the request, and returns the first picture's settings.
    fn settings(&self, request: &ImageRequest) -> Result<Settings> {
        let settings = self.model.settings(request).map_err(Failure::of_request)?;
        if settings.seed.checked_add(self.count - 1).is_none() {
            let message = format!("the last picture's seed would be over {}; give a smaller seed", u64::MAX);
            return Err(Failure::Usage(message));
        }
        Ok(settings)
    }

    fn paint(&self, mut request: ImageRequest, cancelled: impl Fn() -> bool) -> Result {
        let first_seed = self.settings(&request)?.seed;
        for index in 0..self.count {
            request.seed = Some(first_seed + index);
            let label =
                if self.count > 1 { format!("{}/{}: ", index + 1, self.count) } else { String::new() };
            let started = Instant::now();
            let drawn = self.model.generate(&request, &mut progress::picture(label, &cancelled));
            if matches!(drawn, Err(Error::Cancelled)) {
                terminal::note("Stopped");
                break;
            }
            self.deliver(index, &request.prompt, drawn?, started.elapsed())?;
        }
        Ok(())
    }

    fn deliver(&self, index: u64, prompt: &str, image: image::Image, total: Duration) -> Result {
        let texts = image.metadata(prompt, &self.name);
        let (raster, settings, timings) = (Raster::from(image.picture), image.settings, image.timings);
        let path = self.output.write(index, &raster, &texts)?;
        self.preview.show(&raster)?;
        terminal::note(&summary(&settings, &timings, total));
        if !self.json {
            return terminal::print_line(path.display());
        }
        // Widened as it is, 0.6 would become 0.6000000238418579.
        let decimal = |number: f32| number.to_string().parse::<f64>().ok();
        terminal::print_line(json!({
            "path": path.to_string_lossy(),
            "width": settings.size.width,
            "height": settings.size.height,
            "seed": settings.seed,
            "steps": settings.steps,
            "guidance": settings.guidance.and_then(decimal),
            "strength": settings.strength.and_then(decimal),
            "device": self.model.device(),
            "timings": {
                "load_seconds": self.load.as_secs_f64(),
                "text_seconds": timings.text.as_secs_f64(),
                "encode_seconds": timings.encode.as_secs_f64(),
                "step_seconds": Vec::from_iter(timings.steps.iter().map(Duration::as_secs_f64)),
                "decode_seconds": timings.decode.as_secs_f64(),
                "total_seconds": total.as_secs_f64(),
            },
        }))
    }

    /// One prompt after another, on one load of the model. `request` always passes the check of its settings.
    fn converse(&self, mut request: ImageRequest, source: Source) -> Result {
        let mut last_prompt = None;
        source.each_entry(HELP, "again", |entry| match entry {
            Entry::Text(prompt) => self.draw(&request, last_prompt.insert(prompt.trim().to_owned())),
            Entry::Command("again", _) => match &last_prompt {
                Some(prompt) => self.draw(&request, prompt),
                None => Err(Failure::Failed("there is nothing to draw again; type a prompt first".into())),
            },
            Entry::Command(name, argument) => {
                let changed = changed(request.clone(), name, argument)?;
                let changed = if argument.is_empty() { request.clone() } else { changed };
                terminal::note(&describe(&changed, self.settings(&changed)?));
                request = changed;
                Ok(())
            }
        })
    }

    fn draw(&self, request: &ImageRequest, prompt: &str) -> Result {
        let caught = Caught::new();
        // The folder may have gone since the last picture.
        self.output.check(self.count, &[])?;
        self.paint(ImageRequest { prompt: prompt.into(), ..request.clone() }, || caught.happened())
    }
}

fn summary(Settings { size, seed, .. }: &Settings, timings: &ImageTimings, total: Duration) -> String {
    let steps = terminal::counted(timings.steps.len(), "step");
    let stages = [
        ("prompt", timings.text),
        ("inputs", timings.encode),
        (steps.as_str(), timings.steps.iter().sum()),
        ("decoding", timings.decode),
    ];
    let stages = stages.iter().map(|(stage, time)| (stage, time.as_secs_f64()));
    let stages = stages
        .filter(|&(_, seconds)| seconds >= 0.005)
        .map(|(stage, seconds)| format!("; {stage} {seconds:.2} s"));
    format!("Drew {size} with seed {seed} in {:.2} s{}", total.as_secs_f64(), String::from_iter(stages))
}

/// With the setting `name` taken from `argument`, or at its default if there is none.
fn changed(mut request: ImageRequest, name: &str, argument: &str) -> Result<ImageRequest> {
    let text = Some(argument).filter(|text| !matches!(*text, "" | "-"));
    let file = || text.map(editor::path);
    match name {
        "size" => request.size = text.map(str::parse).transpose().map_err(Failure::Failed)?,
        "steps" => request.steps = number(text, "/steps 8")?,
        "seed" => request.seed = number(text, "/seed 42")?,
        "guidance" => request.guidance = number(text, "/guidance 3.5")?,
        "strength" => request.strength = number(text, "/strength 0.6")?,
        "negative" => request.negative_prompt = text.map(|text| unquoted(text).into()),
        "image" => {
            let files = text.into_iter().flat_map(editor::paths);
            request.references = files.map(|path| read_picture(&path)).collect::<Result<_>>()?;
        }
        "init" if text.is_none() => (request.init, request.strength, request.mask) = (None, None, None),
        "init" => request.init = file().as_deref().map(read_picture).transpose()?,
        "mask" => request.mask = file().as_deref().map(read_mask).transpose()?,
        _ => {
            return Err(Failure::Failed(format!(
                "there is no command /{name}; /help lists them, and a space before it makes it a prompt"
            )));
        }
    }
    Ok(request)
}

fn number<T: FromStr>(text: Option<&str>, example: &str) -> Result<Option<T>> {
    let parse = |text: &str| {
        text.parse()
            .map_err(|_| Failure::Failed(format!("cannot use {text} here; give a number, as in {example}")))
    };
    text.map(parse).transpose()
}

fn describe(request: &ImageRequest, Settings { size, steps, guidance, strength, .. }: Settings) -> String {
    let parts = [
        Some(format!("Size {size}, steps {steps}")),
        Some(request.seed.map_or("a new seed each time".into(), |seed| format!("seed {seed}"))),
        guidance.map(|guidance| format!("guidance {guidance}")),
        request.negative_prompt.as_ref().map(|text| format!("away from {text:?}")),
        (!request.references.is_empty()).then(|| format!("references {}", request.references.len())),
        strength.map(|strength| format!("from a picture with strength {strength}")),
        request.mask.is_some().then(|| "within a mask".into()),
    ];
    Vec::from_iter(parts.into_iter().flatten()).join(", ")
}
