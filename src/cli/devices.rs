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
        let devices = pewter_runtime::devices(&self.limits.options())?;
        if self.json {
            return terminal::print_line(Value::from_iter(devices.iter().map(to_json)));
        }
        terminal::print(terminal::table(devices.into_iter().map(|device| {
            [
                ("ID", device.id),
                ("NAME", device.name),
                ("BACKEND", device.backend),
                ("KIND", device.kind),
                ("TIER", device.tier.map_or("-".into(), |tier| tier.to_string())),
                ("MEMORY", if device.unified_memory { "unified" } else { "own" }.into()),
                ("DRIVER", device.driver.unwrap_or("-".into())),
            ]
        })))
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
