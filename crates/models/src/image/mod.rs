//! The networks that make and enlarge pictures. They run op by op, so that their weights can stream through a
//! small GPU and their activations can be cut to fit it.

pub mod files;
mod flux2;
mod layers;
mod room;
mod rrdb;
mod text;
mod vae;
mod z_image;

use crate::image::files::Transformer;
use pewter_runtime::tensor::{RopeTable, Tensor};

pub use self::rrdb::Rrdb;
pub use self::text::{Embeddings, MAX_TOKENS, TextEncoder};
pub use self::vae::Vae;
use crate::eager::{Loader, Result};

/// Told, after each piece of a network's work has been queued, what share of it that makes. An error ends the work.
pub type Tick<'a> = &'a mut dyn FnMut(f64) -> Result<()>;

/// A picture or its latents, on the host.
#[derive(Clone)]
pub struct Planes {
    /// Channels, height and width.
    pub dims: [usize; 3],
    pub values: Vec<f32>,
}

/// What stays the same through the steps of one picture.
pub struct Context {
    text: Tensor,
    /// The tokens of all reference pictures.
    references: Option<Tensor>,
    table: RopeTable,
}

/// A transformer that predicts the flow from a picture to noise.
pub trait Denoiser: Send + Sync {
    /// For latents of `dims`.
    fn context(&self, text: &Embeddings, dims: [usize; 3], references: &[Planes]) -> Result<Context>;

    /// How `latents` change with `sigma`, their share of noise.
    fn velocity(&self, context: &Context, latents: &Planes, sigma: f32, tick: Tick) -> Result<Vec<f32>>;
}

pub fn denoiser(config: &Transformer, root: &Loader) -> Result<Box<dyn Denoiser>> {
    Ok(match config {
        Transformer::Flux2(config) => Box::new(flux2::Flux2::load(config, root)?),
        Transformer::ZImage(config) => Box::new(z_image::ZImage::load(config, root)?),
    })
}
