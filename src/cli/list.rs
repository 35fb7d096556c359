use clap::Args;
use pewter_engine::LoadOptions;
use pewter_engine::image::Parts;
use pewter_engine::store::{self, Entry};
use pewter_runtime::{DeviceChoice, Options};
use serde_json::{Value, json};

use super::failure::Result;
use super::terminal;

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
            [entry.name.clone(), terminal::size(entry.size), entry.source.to_string(), runs.into()]
        });
        terminal::print_table(["NAME", "SIZE", "SOURCE", "RUNS"], rows)
    }
}

fn problem(entry: &Entry) -> Option<String> {
    if !entry.complete {
        return Some("some of its files are missing; pull it again".into());
    }
    match pewter_engine::describe_image(&entry.path, &Parts::default()) {
        Ok(Some(description)) => return description.details.err(),
        Ok(None) => {}
        Err(error) => return Some(error.to_string()),
    }
    let without_gpus = Options { device: DeviceChoice::Cpu, ..Options::default() };
    match pewter_engine::describe(
        &entry.path,
        &LoadOptions { runtime: without_gpus, ..LoadOptions::default() },
    ) {
        Ok(description) => description.needs.err(),
        Err(error) => Some(error.to_string()),
    }
}
