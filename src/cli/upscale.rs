use std::path::PathBuf;
use std::time::Instant;

use clap::Args;
use clap::builder::RangedU64ValueParser;
use pewter_engine::ModelKind;
use pewter_engine::image::Upscaler;
use serde_json::json;

use super::failure::Result;
use super::options::{self, DeviceOptions, ModelOption};
use super::picture_file::{Naming, Output};
use super::preview::PreviewOption;
use super::{media, progress, terminal};

const MIN_TILE: u64 = 16;

#[derive(Args)]
pub struct Upscale {
    /// A PNG, JPEG, WebP, GIF, HEIC, TIFF or BMP file
    #[arg(value_name = "IN")]
    input: PathBuf,
    #[command(flatten)]
    model: ModelOption,
    /// A .png or .jpg file to write [default: IN-upscaled-N.png]
    #[arg(short, long, value_name = "FILE")]
    output: Option<PathBuf>,
    /// Work on squares of N input pixels a side [default: by memory]
    #[arg(long, value_name = "N", value_parser = RangedU64ValueParser::<usize>::new().range(MIN_TILE..))]
    tile: Option<usize>,
    #[command(flatten)]
    preview: PreviewOption,
    /// Print a JSON object in place of the path
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    devices: DeviceOptions,
}

impl Upscale {
    pub fn run(self) -> Result {
        let mut name = self.input.file_stem().unwrap_or_default().to_owned();
        name.push("-upscaled.png");
        let naming = if self.output.is_some() { Naming::Exact } else { Naming::Free };
        let output = Output::new(self.output.unwrap_or(name.into()), naming)?;
        let input = media::read_raster(&self.input)?;
        output.check(1, &[&self.input])?;
        let (path, name) = (self.model.fetch(ModelKind::Upscaler)?, options::public_name(&self.model.model));
        let started = Instant::now();
        let model = Upscaler::load(&path, &self.devices.load_options())?;
        let load = started.elapsed().as_secs_f64();
        terminal::running_on(model.device());

        let started = Instant::now();
        let large = model.upscale(&input, self.tile, &mut progress::picture(String::new(), || false))?;
        let seconds = started.elapsed().as_secs_f64();
        let path = output.write(0, &large, &[("model", name)])?;
        self.preview.show(&large)?;
        let ([height, width], scale) = (large.colours.size(), model.scale());
        terminal::note(&format!(
            "Loaded in {load:.2} s; enlarged {scale} times to {width}x{height} in {seconds:.2} s"
        ));
        if !self.json {
            return terminal::print_line(path.display());
        }
        terminal::print_line(json!({
            "path": path.to_string_lossy(),
            "width": width,
            "height": height,
            "scale": scale,
            "device": model.device(),
            "timings": {"load_seconds": load, "total_seconds": seconds},
        }))
    }
}
