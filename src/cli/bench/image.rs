//! Milliseconds for each stage of an image model.

use pewter_engine::bench_image::{self, GeneratorBench, Timing};
use pewter_engine::image::{ImageModel, Size, Upscaler};
use serde_json::{Value, json};

use super::{Manner, kernels};
use crate::cli::failure::{Failure, Result};
use crate::cli::terminal;

pub(super) fn generator(
    model: &ImageModel,
    sizes: &[Size],
    Manner { repetitions, profile, json }: Manner,
) -> Result {
    let mut bench = GeneratorBench::new(model, profile);
    sizes.iter().try_for_each(|&size| bench.check(size)).map_err(Failure::of_request)?;
    let mut report = Report::start(model.device(), json);
    for &size in sizes {
        bench
            .measure(size, repetitions)
            .map_err(Failure::of_request)?
            .into_iter()
            .try_for_each(|timing| report.add(timing))?;
    }
    bench.text().map_or(Ok(()), |timing| report.add(timing))?;
    report.finish()
}

pub(super) fn upscaler(
    model: &Upscaler,
    sizes: &[Size],
    Manner { repetitions, profile, json }: Manner,
) -> Result {
    let mut report = Report::start(model.device(), json);
    for &size in sizes {
        report.add(bench_image::upscale(model, size, repetitions, profile).map_err(Failure::of_request)?)?;
    }
    report.finish()
}

/// Prints each line as it comes, or JSON at the end.
struct Report<'a> {
    device: &'a str,
    json: Option<Vec<Value>>,
}

impl<'a> Report<'a> {
    fn start(device: &'a str, json: bool) -> Self {
        terminal::note(&format!("Running on {device}"));
        Self { device, json: json.then(Vec::new) }
    }

    fn add(&mut self, Timing { test, milliseconds, stddev, kernels, .. }: Timing) -> Result {
        let Some(rows) = &mut self.json else {
            terminal::print_line(format!("{test:16}  {milliseconds:10.2} ± {stddev:.2} ms"))?;
            return kernels.as_deref().map_or(Ok(()), kernels::print);
        };
        let mut row =
            json!({"test": test, "milliseconds": milliseconds, "stddev": stddev, "device": self.device});
        if let Some(kernels) = &kernels {
            row["kernels"] = kernels::to_json(kernels);
        }
        rows.push(row);
        Ok(())
    }

    fn finish(self) -> Result {
        self.json.map_or(Ok(()), |rows| terminal::print_line(Value::from(rows)))
    }
}
