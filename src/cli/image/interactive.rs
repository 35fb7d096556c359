//! One prompt after another, on one load of the model.

use std::ops::ControlFlow;
use std::str::FromStr;

use pewter_engine::image::{ImageRequest, Settings};

use super::painter::Painter;
use super::request::{read_mask, read_picture};
use crate::cli::editor::syntax::{command, unquoted};
use crate::cli::editor::{Source, paths};
use crate::cli::failure::{Failure, Result};
use crate::cli::interrupt::Caught;
use crate::cli::terminal;

/// Lets settings be checked before there is a prompt.
pub const ANY_PROMPT: &str = "A picture";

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

struct Session<'a> {
    painter: &'a Painter,
    /// Always passes the painter's check. Its prompt is [`ANY_PROMPT`].
    request: ImageRequest,
    last_prompt: Option<String>,
}

pub fn run(painter: &Painter, request: ImageRequest, source: Source) -> Result {
    let mut session = Session { painter, request, last_prompt: None };
    source.each_entry(|entry| session.act(entry))
}

impl Session<'_> {
    fn act(&mut self, entry: &str) -> Result<ControlFlow<()>> {
        match command(entry) {
            None if unquoted(entry).trim().is_empty() => {}
            None => self.draw(unquoted(entry).trim().into())?,
            Some(("again", "")) => {
                let nothing =
                    || Failure::Failed("there is nothing to draw again; type a prompt first".into());
                self.draw(self.last_prompt.clone().ok_or_else(nothing)?)?;
            }
            Some(("help", "")) => terminal::note(HELP),
            Some(("exit", "")) => return Ok(ControlFlow::Break(())),
            Some((name @ ("again" | "help" | "exit"), _)) => {
                return Err(Failure::Failed(format!("/{name} takes nothing after it")));
            }
            Some((name, argument)) => {
                let changed = changed(self.request.clone(), name, argument)?;
                let request = if argument.is_empty() { self.request.clone() } else { changed };
                terminal::note(&describe(&request, self.painter.settings(&request)?));
                self.request = request;
            }
        }
        Ok(ControlFlow::Continue(()))
    }

    fn draw(&mut self, prompt: String) -> Result {
        let caught = Caught::new();
        self.last_prompt = Some(prompt.clone());
        // The folder may have gone since the last picture.
        self.painter.output.check(self.painter.count, &[])?;
        self.painter.paint(ImageRequest { prompt, ..self.request.clone() }, || caught.happened())
    }
}

/// With the setting `name` taken from `argument`, or at its default if there is none.
fn changed(mut request: ImageRequest, name: &str, argument: &str) -> Result<ImageRequest> {
    let text = Some(argument).filter(|text| !matches!(*text, "" | "-"));
    let file = || text.map(paths::one);
    match name {
        "size" => request.size = text.map(str::parse).transpose().map_err(Failure::Failed)?,
        "steps" => request.steps = number(text, "/steps 8")?,
        "seed" => request.seed = number(text, "/seed 42")?,
        "guidance" => request.guidance = number(text, "/guidance 3.5")?,
        "strength" => request.strength = number(text, "/strength 0.6")?,
        "negative" => request.negative_prompt = text.map(|text| unquoted(text).into()),
        "image" => {
            let files = text.into_iter().flat_map(paths::several);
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
