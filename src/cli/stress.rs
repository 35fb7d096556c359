use std::time::Duration;

use clap::Args;
use pewter_engine::stress::{self, Check, GROWTH_LIMIT, Memory, Report};
use pewter_engine::{ModelKind, TextOptions};
use serde_json::{Value, json};

use super::failure::{Failure, Result};
use super::options::{ModelOption, RunOptions};
use super::terminal;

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
        use_one_arena();
        let model = stress::load(
            &self.model.fetch(ModelKind::Text)?,
            &self.run.load_options(None),
            &TextOptions::default(),
        )?;
        let device = model.engine().device();
        terminal::note(&format!("Running on {device}"));
        let report = stress::run(
            &model,
            Duration::from_secs(self.seconds.into()),
            &mut resident_bytes,
            &mut |check| terminal::note(&format!("{}: {}", check.name, verdict(check))),
        )?;
        let printed = if self.json { terminal::print_line(to_json(&report, device)) } else { print(&report) };
        // A failure counts even if nobody reads the tables.
        if report.passed() {
            return printed;
        }
        let problems = report
            .checks
            .iter()
            .flat_map(|check| check.problems.iter().map(|problem| format!("\n  {}: {problem}", check.name)));
        Err(Failure::Failed(format!(
            "not every check held; `pewter doctor` tests the device, and --device chooses another{}",
            String::from_iter(problems)
        )))
    }
}

/// glibc gives each thread an arena, and keeps freed pages there by amounts that vary by more than a small
/// model's limit. Of one arena it gives them all back when asked.
fn use_one_arena() {
    // SAFETY: `mallopt` takes no pointers, and the only other thread is waiting for Ctrl-C.
    #[cfg(all(target_os = "linux", target_env = "gnu"))]
    unsafe {
        libc::mallopt(libc::M_ARENA_MAX, 1);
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

fn print(report: &Report) -> Result {
    let header = [
        "check",
        "result",
        "seconds",
        "read/s",
        "written/s",
        "compared",
        "near-ties",
        "non-finite",
        "preemptions",
        "pages lost",
    ];
    let row = |check: &Check| {
        [
            check.name.into(),
            verdict(check).into(),
            format!("{:.1}", check.elapsed.as_secs_f64()),
            format!("{:.1}", check.prompt_tokens_per_second()),
            format!("{:.1}", check.tokens_per_second()),
            check.compared.to_string(),
            check.near_ties.to_string(),
            check.non_finite.to_string(),
            check.preemptions.to_string(),
            check.pages_lost.to_string(),
        ]
    };
    terminal::print_table(header, report.checks.iter().map(row))?;
    if report.memory.is_empty() {
        return Ok(());
    }
    let row = |memory: &Memory| {
        let growth = format!("{:+.2}%", 100.0 * memory.growth());
        let limit = format!("{}%", 100.0 * GROWTH_LIMIT);
        [
            memory.name.clone(),
            terminal::size(memory.after_warm_up),
            terminal::size(memory.at_end),
            growth,
            limit,
        ]
    };
    terminal::print("\n")?;
    terminal::print_table(
        ["memory", "after warm-up", "at the end", "growth", "limit"],
        report.memory.iter().map(row),
    )
}

fn to_json(report: &Report, device: &str) -> Value {
    let check = |check: &Check| {
        json!({
            "name": check.name,
            "passed": check.passed(),
            "seconds": check.elapsed.as_secs_f64(),
            "prompt_tokens": check.prompt_tokens,
            "generated_tokens": check.generated_tokens,
            "tokens_per_second": check.tokens_per_second(),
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
        "passed": report.passed(),
        "device": device,
        "checks": Value::from_iter(report.checks.iter().map(check)),
        "memory": Value::from_iter(report.memory.iter().map(memory)),
    })
}
