//! The settings of diffusers' `FlowMatchEulerDiscreteScheduler`.

use pewter_formats::Fields;
use pewter_formats::settings::{MAX_SIZE, check_above, check_size};
use serde_json::Value;

use crate::Result;

/// Far above any real shift, and low enough for its exponential.
const MAX_DYNAMIC_SHIFT: f64 = 20.0;

/// How the noise levels of the steps are moved towards pure noise.
#[derive(Debug, Clone, Copy, PartialEq)]
pub struct Schedule {
    /// Holds unless there is a `dynamic` one.
    pub shift: f64,
    pub dynamic: Option<DynamicShift>,
}

/// The logarithm of the shift, at two counts of image tokens.
#[derive(Debug, Clone, Copy, PartialEq)]
pub struct DynamicShift {
    pub base_tokens: usize,
    pub most_tokens: usize,
    pub base_shift: f64,
    pub most_shift: f64,
}

impl DynamicShift {
    pub const USUAL: Self = Self { base_tokens: 256, most_tokens: 4096, base_shift: 0.5, most_shift: 1.15 };

    fn from_json(config: Fields) -> Result<Self> {
        let shift = |key: &str, usual: f64| match config.get_or(key, usual)? {
            shift if (-MAX_DYNAMIC_SHIFT..=MAX_DYNAMIC_SHIFT).contains(&shift) => Ok(shift),
            _ => Err(config.wrong(key, format!("it is not within {MAX_DYNAMIC_SHIFT} of 0"))),
        };
        let tokens =
            |key: &str, usual: usize| check_size(config.file(), key, config.get_or(key, usual)?, MAX_SIZE);
        let dynamic = Self {
            base_tokens: tokens("base_image_seq_len", Self::USUAL.base_tokens)?,
            most_tokens: tokens("max_image_seq_len", Self::USUAL.most_tokens)?,
            base_shift: shift("base_shift", Self::USUAL.base_shift)?,
            most_shift: shift("max_shift", Self::USUAL.most_shift)?,
        };
        if dynamic.most_tokens <= dynamic.base_tokens {
            return Err(config.wrong("max_image_seq_len", "it is not above base_image_seq_len"));
        }
        Ok(dynamic)
    }
}

impl Schedule {
    pub(super) fn from_json(config: Fields) -> Result<Self> {
        config.expect("_class_name", "FlowMatchEulerDiscreteScheduler")?;
        config.expect("num_train_timesteps", 1000)?;
        config.expect("time_shift_type", "exponential")?;
        config.expect("shift_terminal", Value::Null)?;
        config.expect("stochastic_sampling", false)?;
        for sigmas in ["invert", "use_beta", "use_exponential", "use_karras"] {
            config.expect(&format!("{sigmas}_sigmas"), false)?;
        }
        let shift = config.get_or("shift", 1.0)?;
        check_above(config.file(), "shift", shift, 0.0)?;
        let is_dynamic = config.flag("use_dynamic_shifting")?;
        Ok(Self { shift, dynamic: is_dynamic.then(|| DynamicShift::from_json(config)).transpose()? })
    }
}
