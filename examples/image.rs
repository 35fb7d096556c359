//! Makes a picture and saves it as `image.png`: `cargo run --release --example image`.

use std::ops::ControlFlow;

use pewter::{ImageModel, ImageRequest};

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let model = ImageModel::load("black-forest-labs/FLUX.2-klein-4B")?;
    let request = ImageRequest::new("A lighthouse at dawn").size(768, 512).seed(7);
    let picture = model.generate_with(&request, |progress| {
        eprint!("\r{:3.0}% {:30}", 100.0 * progress.done, progress.stage);
        ControlFlow::Continue(())
    })?;
    eprintln!();
    std::fs::write("image.png", picture.to_png()?)?;
    Ok(())
}
