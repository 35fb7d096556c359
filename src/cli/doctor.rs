//! A report on each device, and on a model.

use std::ffi::OsString;
use std::path::Path;

use clap::Args;
use pewter_engine::bench::Work;
use pewter_engine::doctor::{Agreement, Checkup, GpuCheckup, PAUSE, StepTimes};
use pewter_engine::{Bytes, ModelKind};
use pewter_runtime::{Diagnosis, Finding, Loaded, Options, Outcome};
use serde_json::{Value, json};

use super::failure::{Failure, Result};
use super::options::{self, DeviceOptions};
use super::{bench, devices, info, terminal};

const NAME_WIDTH: usize = 18;

#[derive(Args)]
pub struct Doctor {
    /// Also check and time this language model
    #[arg(short, long, value_name = "M")]
    model: Option<OsString>,
    #[command(flatten)]
    devices: DeviceOptions,
    /// Print a JSON object
    #[arg(long)]
    json: bool,
}

impl Doctor {
    pub fn run(self) -> Result {
        let options = self.devices.load_options();
        let path = self.model.as_deref().map(|name| options::fetch_for(name, ModelKind::Text)).transpose()?;
        let private = Private::new(path.as_deref(), &options.runtime);
        let (found, warnings) = terminal::collect_warnings(|| -> pewter_engine::Result<_> {
            let checkup = path.as_deref().map(|path| {
                terminal::note("Checking and timing the model, which can take a few minutes");
                Checkup::run(path, &options)
            });
            Ok((checkup.transpose()?, pewter_runtime::diagnose(&options.runtime)?))
        });
        // Without a report, they are shown as usual.
        let (checkup, all) =
            found.inspect_err(|_| warnings.iter().for_each(|line| tracing::warn!("{line}")))?;
        let model = self.model.as_deref().map(options::public_name).zip(checkup);

        let version = env!("CARGO_PKG_VERSION");
        let system = format!("{} {}", std::env::consts::OS, std::env::consts::ARCH);
        if self.json {
            let mut report = json!({
                "version": version,
                "system": system,
                "devices": Value::from_iter(all.iter().map(device_json)),
                "model": model.as_ref().map(|(name, checkup)| model_json(name, checkup)),
                "warnings": warnings,
            });
            private.hide_in_json(&mut report);
            terminal::print_line(report)?;
        } else {
            let mut report = format!("pewter {version} on {system}\n");
            report.extend(all.iter().map(device_report));
            report.extend(model.iter().map(|(name, checkup)| model_report(name, checkup)));
            report.extend(warnings.iter().map(|warning| format!("\nwarning: {warning}\n")));
            terminal::print(private.hide(&report))?;
        }

        if let Some(wrong) = all.iter().find(|diagnosis| diagnosis.chosen && !diagnosis.is_right) {
            return Err(Failure::Failed(format!(
                "{} does not compute correctly; update its driver or choose another --device, and please report this output",
                wrong.device.name
            )));
        }
        match model {
            Some((_, checkup)) if !checkup.is_sound() => Err(Failure::Failed(
                "the model failed a check; try another --device, and please report this output".into(),
            )),
            _ => Ok(()),
        }
    }
}

/// A part of the report: a heading over names and their values. A value may have several lines.
fn section<N: AsRef<str>>(heading: &str, lines: impl IntoIterator<Item = (N, String)>) -> String {
    let line = |(name, value): (N, String)| {
        let value = value.replace('\n', &format!("\n  {:NAME_WIDTH$}", ""));
        format!("  {:NAME_WIDTH$}{value}\n", name.as_ref())
    };
    format!("\n{heading}\n{}", String::from_iter(lines.into_iter().map(line)))
}

/// `ok`, unless there is a problem.
fn verdict(problem: Option<impl std::fmt::Display>) -> String {
    problem.map_or_else(|| "ok".into(), |problem| format!("FAILED: {problem}"))
}

fn device_report(diagnosis: &Diagnosis) -> String {
    let Diagnosis { device, facts, transfer, kernels, chosen, .. } = diagnosis;
    let verdict = |outcome: &Outcome| verdict(outcome.as_ref().err());
    let rate = |outcome: &Outcome<f64>, unit: &str| {
        outcome.as_ref().map_or_else(Clone::clone, |rate| format!("{:.1} {unit}", rate / 1e9))
    };
    let kind = device.tier.map(|_| ("kind".to_string(), format!("{}, {}", device.kind, device.backend)));
    let mut lines = Vec::from_iter(kind);
    lines.extend(facts.iter().map(|(name, value)| (name.to_string(), value.clone())));
    lines.extend(transfer.iter().map(|outcome| ("transfer".into(), verdict(outcome))));
    lines.push(("vector add".into(), verdict(&diagnosis.vector_add)));
    lines.extend(kernels.iter().map(|(tier, outcome)| (format!("{tier} kernels"), verdict(outcome))));
    lines.push(("bandwidth".into(), rate(&diagnosis.bandwidth, "GB/s")));
    lines.push(("matmul".into(), rate(&diagnosis.matmul_rate, "GFLOP/s")));
    section(&format!("{} {}{}", device.id, device.name, if *chosen { " (chosen)" } else { "" }), lines)
}

fn device_json(diagnosis: &Diagnosis) -> Value {
    let verdict = |outcome: &Outcome| json!({ "ok": outcome.is_ok(), "problem": outcome.as_ref().err() });
    let mut value = devices::to_json(&diagnosis.device);
    value["chosen"] = diagnosis.chosen.into();
    value["ok"] = diagnosis.is_right.into();
    value["facts"] = Value::from_iter(diagnosis.facts.iter().cloned());
    value["transfer"] = diagnosis.transfer.as_ref().map(verdict).into();
    value["vector_add"] = verdict(&diagnosis.vector_add);
    value["kernels"] =
        Value::from_iter(diagnosis.kernels.iter().map(|(tier, outcome)| (tier.clone(), verdict(outcome))));
    value["bytes_per_second"] = diagnosis.bandwidth.clone().ok().into();
    value["flops"] = diagnosis.matmul_rate.clone().ok().into();
    value
}

fn model_report(name: &str, checkup: &Checkup) -> String {
    let mut lines = info::summary_lines(&checkup.architecture, &checkup.summary);
    if let Some((device, context)) = &checkup.placement {
        lines.extend([("runs on", device.clone()), ("context", context.to_string())]);
    }
    for agreement @ Agreement { work, tokens, same_draws, error } in &checkup.agreements {
        let outcome = if agreement.is_close() { "ok" } else { "FAILED" };
        let found =
            format!("error {error:.1e} against the CPU, and {same_draws} of {tokens} greedy tokens agree");
        let name = if *work == Work::Prompt { "prompt logits" } else { "decode logits" };
        lines.push((name, format!("{outcome}: {found}")));
    }
    let rates =
        checkup.timings.iter().map(|timing| format!("{}: {}", timing.test, bench::rate(timing.rate, 0)));
    lines.extend(rates.map(|rate| ("speed", rate)));
    lines.extend(checkup.step.iter().map(|StepTimes { busy, after_pause }| {
        ("one step", format!("{:.2} ms, and {:.2} ms after {PAUSE:?} idle", 1e3 * busy, 1e3 * after_pause))
    }));
    lines.extend(checkup.problems.iter().map(|problem| ("problem", verdict(Some(problem)))));

    let mut report = section(&format!("model {name}"), lines);
    report.extend(checkup.gpus.iter().map(gpu_section));
    let is_by_host = checkup.gpus.iter().any(|gpu| !gpu.has_timestamps);
    let clock = if is_by_host { ", by the host's clock" } else { "" };
    for timing in &checkup.timings {
        let table = timing.kernels.as_deref().map(bench::kernel_table).unwrap_or_default();
        report += &format!("\nkernels in the first step of {}{clock}\n{table}", timing.test);
    }
    report
}

fn gpu_section(gpu: &GpuCheckup) -> String {
    let Loaded { verdict: found, wrapped_bytes, copied_bytes } = &gpu.load;
    let joined = |lines: Vec<String>| Some(lines.join("\n")).filter(|text| !text.is_empty());
    let findings = |findings: &[Finding]| joined(findings.iter().map(Finding::to_string).collect());
    let choices = joined(gpu.choices.iter().map(|(kernel, shape)| format!("{kernel}: {shape}")).collect());
    let wired = gpu.wired_bytes.map(|bytes| format!("{} in a residency set", Bytes(bytes)));
    let mut lines = vec![
        ("tier", gpu.tier.to_string()),
        ("weights", format!("{} in place, {} copied", Bytes(*wrapped_bytes), Bytes(*copied_bytes))),
        ("wired", wired.unwrap_or("no; that takes unified memory and macOS 15".into())),
        ("self-check", verdict(findings(&found.findings))),
    ];
    lines.extend(findings(&found.replaced).map(|findings| ("replaced kernels", verdict(Some(findings)))));
    lines.extend([
        ("exact steps", verdict(found.why_inexact())),
        ("NaN is reported", verdict(found.why_nan_is_lost())),
        ("tuned", choices.unwrap_or("no; the rules of thumb".into())),
    ]);
    section(&format!("the model on {}", gpu.name), lines)
}

fn model_json(name: &str, checkup: &Checkup) -> Value {
    let (device, context) = checkup.placement.clone().unzip();
    let agreement = |agreement: &Agreement| {
        json!({
            "steps": if agreement.work == Work::Prompt { "prompt" } else { "decode" },
            "ok": agreement.is_close(),
            "error": agreement.error,
            "tokens": agreement.tokens,
            "same_greedy_tokens": agreement.same_draws,
        })
    };
    let timing = |timing| bench::to_json(timing, device.as_deref().unwrap_or_default());
    json!({
        "name": name,
        "ok": checkup.is_sound(),
        "problems": checkup.problems,
        "architecture": checkup.architecture,
        "parameters": checkup.summary.parameters,
        "types": Value::from_iter(checkup.summary.bytes_by_type.iter().cloned()),
        "device": device,
        "context": context,
        "gpus": Value::from_iter(checkup.gpus.iter().map(gpu_json)),
        "agreement": Value::from_iter(checkup.agreements.iter().map(agreement)),
        "tests": Value::from_iter(checkup.timings.iter().map(timing)),
        "step_milliseconds": checkup.step.as_ref().map(|step| 1e3 * step.busy),
        "step_after_idle_milliseconds": checkup.step.as_ref().map(|step| 1e3 * step.after_pause),
    })
}

fn gpu_json(gpu: &GpuCheckup) -> Value {
    let Loaded { verdict, wrapped_bytes, copied_bytes } = &gpu.load;
    let finding = |Finding { line, message }: &Finding| json!({ "problem": line, "message": message });
    json!({
        "name": gpu.name,
        "tier": gpu.tier.to_string(),
        "in_place_bytes": wrapped_bytes,
        "copied_bytes": copied_bytes,
        "wired_bytes": gpu.wired_bytes,
        "findings": Value::from_iter(verdict.findings.iter().map(finding)),
        "replaced": Value::from_iter(verdict.replaced.iter().map(finding)),
        "inexact_kernels": verdict.inexact,
        "nan_dropping_kernels": verdict.drops_nan,
        "tuned": gpu.choices,
        "timestamps": gpu.has_timestamps,
    })
}

/// Keeps the user's folders, and with them the user's name, out of a report that is meant to be pasted. It holds
/// those that a message may name, each with what stands for it, the longest first.
struct Private(Vec<(String, &'static str)>);

impl Private {
    fn new(model: Option<&Path>, options: &Options) -> Self {
        let folder_of = |path: &Path| path.parent().map(Path::to_path_buf);
        let folders = [
            (model.and_then(folder_of), "…"),
            (options.shader_library.as_deref().and_then(folder_of), "…"),
            (options.cache_dir(), "$PEWTER_CACHE_DIR"),
            (std::env::home_dir(), "~"),
        ];
        let mut hidden = Vec::new();
        for (folder, stand_in) in folders {
            let spellings = [folder.as_ref().and_then(|folder| folder.canonicalize().ok()), folder];
            // A relative path is as the user wrote it, and the root is nobody's.
            let private =
                spellings.into_iter().flatten().filter(|path| path.is_absolute() && path.parent().is_some());
            hidden.extend(private.map(|path| (path.components().as_path().display().to_string(), stand_in)));
        }
        hidden.sort_by_key(|(folder, _)| std::cmp::Reverse(folder.len()));
        Self(hidden)
    }

    fn hide(&self, text: &str) -> String {
        self.0.iter().fold(text.into(), |text, (folder, stand_in)| text.replace(folder, stand_in))
    }

    fn hide_in_json(&self, value: &mut Value) {
        match value {
            Value::String(text) => *text = self.hide(text),
            Value::Array(items) => items.iter_mut().for_each(|item| self.hide_in_json(item)),
            Value::Object(fields) => fields.values_mut().for_each(|field| self.hide_in_json(field)),
            _ => {}
        }
    }
}
