mod devices;
mod model;
mod private;

use std::ffi::OsString;

use clap::Args;
use pewter_engine::doctor::Checkup;
use pewter_engine::{LoadOptions, ModelKind};
use serde_json::{Value, json};

use self::private::Private;
use super::failure::{Failure, Result};
use super::options::{self, DeviceOptions};
use super::terminal;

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
        let options = LoadOptions { runtime: self.devices.options(), ..LoadOptions::default() };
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
                "devices": Value::from_iter(all.iter().map(devices::to_json)),
                "model": model.as_ref().map(|(name, checkup)| model::to_json(name, checkup)),
                "warnings": warnings,
            });
            private.hide_in_json(&mut report);
            terminal::print_line(report)?;
        } else {
            let mut report = format!("pewter {version} on {system}\n");
            report.extend(all.iter().map(devices::report));
            report.extend(model.iter().map(|(name, checkup)| model::report(name, checkup)));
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
