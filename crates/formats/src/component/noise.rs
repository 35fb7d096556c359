//! The noise that an image starts from, saved by another program.

use std::path::Path;

use crate::{Error, Result, safetensors};

const LATENTS: &str = "latents";

/// The shape and values of the tensor `latents` in a safetensors file.
pub fn read_noise(path: &Path) -> Result<(Vec<usize>, Vec<f32>)> {
    let invalid = |fault: &str| {
        let file = path.display();
        Error::Invalid(format!("{file} {fault}; save the noise as one tensor named {LATENTS}, in F32"))
    };
    let tensors = safetensors::open_file(path)?;
    let latents = tensors.weight(LATENTS)?.ok_or_else(|| invalid("lacks the noise"))?;
    let values = latents.to_f32()?;
    if !values.iter().all(|value| value.is_finite()) {
        return Err(invalid("holds values that are not finite"));
    }
    Ok((latents.dims().to_vec(), values))
}
