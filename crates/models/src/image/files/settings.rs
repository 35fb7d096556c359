//! What the readers of diffusers' configs share.

use serde_json::Value;

use pewter_formats::settings::unsupported;
use pewter_formats::{Fields, Result};

/// Refuses each of these settings unless it is absent or has the one value that is supported.
pub(super) fn expect(config: Fields, settings: &[(&str, Value)]) -> Result<()> {
    for (key, supported) in settings {
        if let Some(other) = config.value(key).filter(|&value| value != supported) {
            let instead = if supported.is_null() { "without it".into() } else { format!("with {supported}") };
            return Err(unsupported(config.file(), format!("\"{key}\": {other}"), &instead));
        }
    }
    Ok(())
}
