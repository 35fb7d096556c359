//! Draws a request's pictures, writes them and reports on them.

use std::path::Path;
use std::time::{Duration, Instant};

use pewter_engine::Error;
use pewter_engine::image::{Image, ImageModel, ImageRequest, ImageTimings, Raster, Settings};
use serde_json::{Value, json};

use crate::cli::failure::{Failure, Result};
use crate::cli::picture_file::Output;
use crate::cli::preview::PreviewOption;
use crate::cli::{progress, terminal};

pub struct Painter {
    pub model: ImageModel,
    /// What the pictures' metadata calls the model.
    pub name: String,
    pub load: Duration,
    pub output: Output,
    /// Pictures for each request.
    pub count: u64,
    pub preview: PreviewOption,
    pub json: bool,
}

impl Painter {
    /// Checks the request, and returns the first picture's settings.
    pub fn settings(&self, request: &ImageRequest) -> Result<Settings> {
        let settings = self.model.settings(request).map_err(Failure::of_request)?;
        if settings.seed.checked_add(self.count - 1).is_none() {
            return Err(Failure::Usage(format!(
                "the last picture's seed would be over {}; give a smaller seed",
                u64::MAX
            )));
        }
        Ok(settings)
    }

    pub fn paint(&self, mut request: ImageRequest, cancelled: impl Fn() -> bool) -> Result {
        let first_seed = self.settings(&request)?.seed;
        for index in 0..self.count {
            request.seed = Some(first_seed + index);
            let label =
                if self.count > 1 { format!("{}/{}: ", index + 1, self.count) } else { String::new() };
            let started = Instant::now();
            let drawn = self.model.generate(&request, &mut progress::picture(label, &cancelled));
            if matches!(drawn, Err(Error::Cancelled)) {
                terminal::note("Stopped");
                break;
            }
            self.deliver(index, &request.prompt, drawn?, started.elapsed())?;
        }
        Ok(())
    }

    fn deliver(&self, index: u64, prompt: &str, image: Image, total: Duration) -> Result {
        let texts = image.metadata(prompt, &self.name);
        let raster = Raster::from(image.picture);
        let path = self.output.write(index, &raster, &texts)?;
        self.preview.show(&raster)?;
        terminal::note(&summary(&image.settings, &image.timings, total));
        if self.json {
            terminal::print_line(self.to_json(&path, &image.settings, &image.timings, total))
        } else {
            terminal::print_line(path.display())
        }
    }

    fn to_json(&self, path: &Path, settings: &Settings, timings: &ImageTimings, total: Duration) -> Value {
        // Widened as it is, 0.6 would become 0.6000000238418579.
        let decimal = |number: f32| number.to_string().parse::<f64>().ok();
        json!({
            "path": path.to_string_lossy(),
            "width": settings.size.width,
            "height": settings.size.height,
            "seed": settings.seed,
            "steps": settings.steps,
            "guidance": settings.guidance.and_then(decimal),
            "strength": settings.strength.and_then(decimal),
            "device": self.model.device(),
            "timings": {
                "load_seconds": self.load.as_secs_f64(),
                "text_seconds": timings.text.as_secs_f64(),
                "encode_seconds": timings.encode.as_secs_f64(),
                "step_seconds": Vec::from_iter(timings.steps.iter().map(Duration::as_secs_f64)),
                "decode_seconds": timings.decode.as_secs_f64(),
                "total_seconds": total.as_secs_f64(),
            },
        })
    }
}

fn summary(Settings { size, seed, .. }: &Settings, timings: &ImageTimings, total: Duration) -> String {
    let steps = match timings.steps.len() {
        1 => "1 step".into(),
        count => format!("{count} steps"),
    };
    let stages = [
        ("prompt", timings.text),
        ("inputs", timings.encode),
        (steps.as_str(), timings.steps.iter().sum()),
        ("decoding", timings.decode),
    ];
    let stages = stages.iter().map(|(stage, time)| (stage, time.as_secs_f64()));
    let stages = stages
        .filter(|&(_, seconds)| seconds >= 0.005)
        .map(|(stage, seconds)| format!("; {stage} {seconds:.2} s"));
    format!("Drew {size} with seed {seed} in {:.2} s{}", total.as_secs_f64(), String::from_iter(stages))
}
