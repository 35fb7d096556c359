use clap::Args;
use pewter_runtime::DeviceInfo;
use serde_json::{Value, json};

use super::failure::Result;
use super::options::DeviceLimits;
use super::terminal;

#[derive(Args)]
pub struct Devices {
    #[command(flatten)]
    limits: DeviceLimits,
    /// Print a JSON list
    #[arg(long)]
    json: bool,
}

impl Devices {
    pub fn run(self) -> Result {
        let devices =
            pewter_runtime::devices(&self.limits.options()).map_err(pewter_engine::Error::from)?.into_iter();
        if self.json {
            return terminal::print_line(Value::from_iter(devices.as_slice().iter().map(to_json)));
        }
        terminal::print_table(
            ["ID", "NAME", "BACKEND", "KIND", "TIER", "MEMORY", "DRIVER"],
            devices.map(|device| {
                [
                    device.id,
                    device.name,
                    device.backend,
                    device.kind,
                    device.tier.map_or("-".into(), |tier| tier.to_string()),
                    if device.unified_memory { "unified" } else { "own" }.into(),
                    device.driver.unwrap_or("-".into()),
                ]
            }),
        )
    }
}

pub fn to_json(device: &DeviceInfo) -> Value {
    json!({
        "id": device.id,
        "name": device.name,
        "backend": device.backend,
        "kind": device.kind,
        "tier": device.tier.map(|tier| tier.to_string()),
        "unified_memory": device.unified_memory,
    })
}
