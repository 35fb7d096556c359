//! The commands that manage the models on disk.

use clap::Args;
use pewter_engine::LoadOptions;
use pewter_engine::image::Parts;
use pewter_engine::store::{self, Entry, Removal};
use pewter_runtime::{DeviceChoice, Options};
use serde_json::{Value, json};

use super::failure::Result;
use super::info::Facts;
use super::options::ModelArgument;
use super::{progress, terminal};

pub fn pull(model: ModelArgument) -> Result {
    let name = model.named_or_default()?;
    terminal::print_line(store::pull(&name, &mut progress::download(&name))?.display())
}

#[derive(Args)]
pub struct List {
    /// Print a JSON list, with the reason for each model that cannot run
    #[arg(long)]
    json: bool,
}

impl List {
    pub fn run(self) -> Result {
        let entries = store::list();
        if self.json {
            return terminal::print_line(Value::from_iter(entries.iter().map(|entry| {
                let problem = problem(entry);
                json!({
                    "name": entry.name,
                    "path": entry.path.to_string_lossy(),
                    "size_bytes": entry.size,
                    "source": entry.source.to_string(),
                    "runs": problem.is_none(),
                    "problem": problem,
                })
            })));
        }
        if entries.is_empty() {
            terminal::note("No models on disk. Try: pewter pull HuggingFaceTB/SmolLM2-135M-Instruct");
            return Ok(());
        }
        let rows = entries.iter().map(|entry| {
            let runs = match problem(entry) {
                None => "yes",
                Some(_) if !entry.complete => "no: incomplete",
                Some(_) => "no: see `pewter info`",
            };
            let (name, size) = (entry.name.clone(), terminal::size(entry.size));
            [("NAME", name), ("SIZE", size), ("SOURCE", entry.source.to_string()), ("RUNS", runs.into())]
        });
        terminal::print(terminal::table(rows))
    }
}

fn problem(entry: &Entry) -> Option<String> {
    if !entry.complete {
        return Some("some of its files are missing; pull it again".into());
    }
    let runtime = Options { device: DeviceChoice::Cpu, ..Options::default() };
    let facts = Facts::of(&entry.path, &LoadOptions { runtime, ..LoadOptions::default() }, &Parts::default());
    facts.map_or_else(|error| Some(error.to_string()), |facts| facts.fault)
}

pub fn remove(model: ModelArgument) -> Result {
    let name = model.named()?;
    let Removal { freed, left, .. } = store::remove(&name)?;
    left.iter().for_each(|left| terminal::note(left));
    let what = if left.is_some() { "Pewter's part of " } else { "" };
    terminal::print_line(format!("Removed {what}{} and freed {}", name.display(), terminal::size(freed)))
}
