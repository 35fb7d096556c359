//! Checks on the settings that a model's files state.

use crate::{Error, Fields, Result, mlx, scaled};

/// Bounds that no real model comes near, so that a damaged config can size no allocation.
pub const MAX_LAYERS: usize = 4096;
pub const MAX_HEAD_DIM: usize = 4096;
pub const MAX_KERNEL_SIZE: usize = 16;
pub const MAX_SIZE: usize = 1 << 24;

/// The error for a setting that cannot run. `instead` completes "use a model".
pub fn unsupported(file: &str, what: impl std::fmt::Display, instead: &str) -> Error {
    Error::Unsupported(format!("{file} asks for {what}, which is not supported; use a model {instead}"))
}

pub fn check_size(file: &str, what: &str, size: usize, most: usize) -> Result<usize> {
    if (1..=most).contains(&size) {
        return Ok(size);
    }
    Err(Error::damaged(file, format!("its {what} is {size}, not from 1 to {most}")))
}

pub fn is_positive(number: f32) -> bool {
    number.is_normal() && number > 0.0
}

pub fn check_above(file: &str, what: &str, value: impl Into<f64>, bound: f64) -> Result<()> {
    let value = value.into();
    if value > bound && (value as f32).is_normal() {
        return Ok(());
    }
    Err(Error::damaged(file, format!("its {what} is {value}, not a number above {bound}")))
}

/// Refuses an activation that has none of these `names`.
pub fn expect_activation(file: &str, stated: Option<&str>, names: &[&str]) -> Result<()> {
    let Some(other) = stated.filter(|name| !names.contains(name)) else { return Ok(()) };
    Err(unsupported(file, format!("the activation {other:?}"), &format!("with {}", names[0])))
}

/// Refuses a `config.json` whose weights are quantised by anything but MLX, unless to FP8 or NVFP4.
pub fn refuse_quantization(config: Fields) -> Result<()> {
    if mlx::Quantization::of(config)?.is_some() {
        return Ok(());
    }
    let Some(settings) = config.object("quantization_config")?.or(config.object("quantization")?) else {
        return Ok(());
    };
    if scaled::is_scaled(settings)? {
        return Ok(());
    }
    let method = match settings.get::<&str>("quant_method")? {
        Some(method) => method.to_uppercase(),
        None if settings.value("load_in_4bit").or(settings.value("load_in_8bit")).is_some() => {
            "BITSANDBYTES".into()
        }
        None => "an unnamed".into(),
    };
    let instead = "in F32, F16, BF16, FP8 or NVFP4 safetensors, or a GGUF or MLX version of this one";
    Err(unsupported(config.file(), format!("{method} quantisation"), instead))
}
