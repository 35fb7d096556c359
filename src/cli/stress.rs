use std::time::Duration;

use clap::Args;
use pewter_engine::ModelKind;
use pewter_engine::stress::{self, Check, GROWTH_LIMIT, Memory};
use serde_json::{Value, json};

use super::failure::{Failure, Result};
use super::options::{ModelOption, RunOptions};
use super::{process, terminal};

#[derive(Args)]
pub struct Stress {
    #[command(flatten)]
    model: ModelOption,
    /// How long the continuous and the long run last together
    #[arg(long, value_name = "N", default_value_t = 60)]
    seconds: u32,
    /// Print one JSON object at the end
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    run: RunOptions,
}

impl Stress {
    pub fn run(self) -> Result {
        // glibc keeps freed pages in each thread's arena, by amounts that vary by more than a small model's limit. From one
        // arena it gives them all back when asked.
        process::use_one_arena();
        let model = stress::load(&self.model.fetch(ModelKind::Text)?, &self.run.load_options(None))?;
        let device = model.engine().device();
        terminal::running_on(device);
        let done = &mut |check: &Check| terminal::note(&format!("{}: {}", check.name, verdict(check)));
        let checks =
            stress::run(&model, Duration::from_secs(self.seconds.into()), &mut resident_bytes, done)?;
        let printed = if self.json { terminal::print_line(to_json(&checks, device)) } else { print(&checks) };
        let mut problems = String::new();
        for Check { name, problems: found, .. } in &checks {
            problems.extend(found.iter().map(|problem| format!("\n  {name}: {problem}")));
        }
        // A failure counts even if nobody reads the tables.
        if problems.is_empty() {
            return printed;
        }
        let advice = "`pewter doctor` tests the device, and --device chooses another";
        Err(Failure::Failed(format!("not every check held; {advice}{problems}")))
    }
}

fn resident_bytes() -> Option<u64> {
    // SAFETY: `malloc_trim` takes no pointers, and may be called from any thread at any time.
    #[cfg(all(target_os = "linux", target_env = "gnu"))]
    unsafe {
        libc::malloc_trim(0);
    }
    memory_stats::memory_stats().map(|memory| memory.physical_mem as u64)
}

fn verdict(check: &Check) -> &'static str {
    if check.passed() { "ok" } else { "FAILED" }
}

fn print(checks: &[Check]) -> Result {
    let row = |check: &Check| {
        [
            ("check", check.name.into()),
            ("result", verdict(check).into()),
            ("seconds", format!("{:.1}", check.elapsed.as_secs_f64())),
            ("read/s", format!("{:.1}", check.per_second(check.prompt_tokens))),
            ("written/s", format!("{:.1}", check.per_second(check.generated_tokens))),
            ("compared", check.compared.to_string()),
            ("near-ties", check.near_ties.to_string()),
            ("non-finite", check.non_finite.to_string()),
            ("preemptions", check.preemptions.to_string()),
            ("pages lost", check.pages_lost.to_string()),
        ]
    };
    terminal::print(terminal::table(checks.iter().map(row)))?;
    let row = |memory: &Memory| {
        [
            ("memory", memory.name.clone()),
            ("after warm-up", terminal::size(memory.after_warm_up)),
            ("at the end", terminal::size(memory.at_end)),
            ("growth", format!("{:+.2}%", 100.0 * memory.growth())),
            ("limit", format!("{}%", 100.0 * GROWTH_LIMIT)),
        ]
    };
    let table = terminal::table(checks.iter().flat_map(|check| &check.memory).map(row));
    if table.is_empty() { Ok(()) } else { terminal::print(format!("\n{table}")) }
}

fn to_json(checks: &[Check], device: &str) -> Value {
    let check = |check: &Check| {
        json!({
            "name": check.name,
            "passed": check.passed(),
            "seconds": check.elapsed.as_secs_f64(),
            "prompt_tokens": check.prompt_tokens,
            "generated_tokens": check.generated_tokens,
            "tokens_per_second": check.per_second(check.generated_tokens),
            "compared": check.compared,
            "near_ties": check.near_ties,
            "non_finite": check.non_finite,
            "preemptions": check.preemptions,
            "pages_lost": check.pages_lost,
            "problems": check.problems,
        })
    };
    let memory = |memory: &Memory| {
        json!({
            "name": memory.name,
            "after_warm_up_bytes": memory.after_warm_up,
            "at_end_bytes": memory.at_end,
            "growth": memory.growth(),
        })
    };
    json!({
        "passed": checks.iter().all(Check::passed),
        "device": device,
        "checks": Value::from_iter(checks.iter().map(check)),
        "memory": Value::from_iter(checks.iter().flat_map(|check| &check.memory).map(memory)),
    })
}
