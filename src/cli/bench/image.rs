//! Milliseconds for each stage of an image model.

use std::num::NonZeroUsize;

use pewter_engine::bench_image::{self, GeneratorBench, Timing};
use pewter_engine::image::{ImageModel, Size, Upscaler};
use serde_json::{Value, json};

use crate::cli::failure::{Failure, Result};
use crate::cli::terminal;

pub fn generator(model: &ImageModel, sizes: &[Size], repetitions: NonZeroUsize, json: bool) -> Result {
    let mut bench = GeneratorBench::new(model);
    sizes.iter().try_for_each(|&size| bench.check(size)).map_err(Failure::of_request)?;
    let mut report = Report::start(model.device(), json);
    for &size in sizes {
        bench.measure(size, repetitions)?.into_iter().try_for_each(|timing| report.add(timing))?;
    }
    bench.text().map_or(Ok(()), |timing| report.add(timing))?;
    report.finish()
}

pub fn upscaler(model: &Upscaler, sizes: &[Size], repetitions: NonZeroUsize, json: bool) -> Result {
    let mut report = Report::start(model.device(), json);
    for &size in sizes {
        report.add(bench_image::upscale(model, size, repetitions).map_err(Failure::of_request)?)?;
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

    fn add(&mut self, Timing { test, milliseconds, stddev, .. }: Timing) -> Result {
        let Some(rows) = &mut self.json else {
            return terminal::print_line(format!("{test:16}  {milliseconds:10.2} ± {stddev:.2} ms"));
        };
        rows.push(
            json!({"test": test, "milliseconds": milliseconds, "stddev": stddev, "device": self.device}),
        );
        Ok(())
    }

    fn finish(self) -> Result {
        self.json.map_or(Ok(()), |rows| terminal::print_line(Value::from(rows)))
    }
}
