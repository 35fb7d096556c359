use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::mpsc;
use std::thread;

use clap::Args;
use pewter_engine::{EmbedInput, TextModel, TextOptions};

use super::failure::{Failure, Result};
use super::options::{ContextOption, ModelOption, RunOptions};
use super::{input, terminal};

/// Lines that have been read and not yet printed. They share the model's steps.
const IN_FLIGHT: usize = 32;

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
    /// A tokenizer.json to use in place of the model's
    #[arg(long, value_name = "FILE")]
    tokenizer: Option<PathBuf>,
}

enum Event {
    Read(String),
    /// A line's number, from 1, and its vector.
    Embedded(usize, Result<Vec<f32>>),
    Ended(Result),
}

impl Embed {
    pub fn run(self) -> Result {
        let lines = input::lines(&self.file)?;
        let text = TextOptions { tokenizer: self.tokenizer, ..TextOptions::default() };
        let model =
            TextModel::load(&self.model.fetch()?, &self.run.load_options(self.context.context), &text)?;
        terminal::note(&format!("Running on {}", model.engine().device()));
        let stop = AtomicBool::new(false);
        thread::scope(|scope| {
            let result = print_vectors(scope, &model, &self.file, lines, &stop);
            stop.store(true, Ordering::Relaxed);
            result
        })
    }
}

/// Prints each vector as soon as those before it are out, so a program can send a line and wait for it.
fn print_vectors<'scope>(
    scope: &'scope thread::Scope<'scope, '_>,
    model: &'scope TextModel,
    file: &'scope Path,
    mut lines: impl Iterator<Item = Result<String>> + Send + 'static,
    stop: &'scope AtomicBool,
) -> Result {
    let (sender, events) = mpsc::channel();
    let (take_seat, seats) = mpsc::sync_channel(IN_FLIGHT);
    // Outside the scope, so that a failure does not wait for input that may never come.
    let reader = sender.clone();
    thread::spawn(move || {
        let ended = lines.try_for_each(|line| {
            let sent = take_seat.send(()).is_ok() && reader.send(Event::Read(line?)).is_ok();
            sent.then_some(()).ok_or(Failure::ClosedPipe)
        });
        let _ = reader.send(Event::Ended(ended));
    });

    let (mut read, mut printed, mut ended, mut ready) = (0, 0, None, BTreeMap::new());
    for event in events {
        match event {
            Event::Read(line) => {
                read += 1;
                let sender = sender.clone();
                scope.spawn(move || {
                    let embedding =
                        model.embed(&EmbedInput::Text(line), &mut || stop.load(Ordering::Relaxed));
                    let vector = embedding.map(|embedding| embedding.vector).map_err(|error| {
                        Failure::Failed(format!("line {read} of {}: {error}", input::name(file)))
                    });
                    let _ = sender.send(Event::Embedded(read, vector));
                });
            }
            Event::Embedded(number, vector) => drop(ready.insert(number, vector)),
            Event::Ended(result) => ended = Some(result),
        }
        while let Some(vector) = ready.remove(&(printed + 1)) {
            terminal::print_line(serde_json::to_string(&vector?).expect("numbers are valid JSON"))?;
            printed += 1;
            let _ = seats.recv();
        }
        if printed == read && ended.is_some() {
            break;
        }
    }
    ended.unwrap_or(Ok(()))
}
