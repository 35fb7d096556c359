//! Chooses the device of a network that runs on the tensor library.

use pewter_graph::Bytes;
use pewter_runtime::tensor::{self, Device, DeviceInfo};
use pewter_runtime::{DeviceChoice, Options};

use crate::{DeviceError, Error, Result};

/// As a language model names it.
pub fn label(device: &Device) -> String {
    let DeviceInfo { id, name, .. } = device.info();
    if id == "cpu" { format!("cpu ({name})") } else { name.clone() }
}

/// The first of the chosen devices that has room for `bytes`.
pub fn open(options: &Options, bytes: u64) -> Result<Device> {
    let open = |choice: &DeviceChoice| {
        let device = tensor::open_with(&Options { device: choice.clone(), ..options.clone() }, None)?;
        match device.info().memory_limit.filter(|&limit| limit < bytes) {
            None => Ok(device),
            Some(limit) => Err(Error::Device(DeviceError::OutOfMemory(format!(
                "the model needs {}, but {} has {}; use a smaller model or another device",
                Bytes(bytes),
                device.info().name,
                Bytes(limit)
            )))),
        }
    };
    let choices = match &options.device {
        DeviceChoice::List(list) => list.clone(),
        DeviceChoice::Auto => vec![DeviceChoice::Auto, DeviceChoice::Cpu],
        choice => vec![choice.clone()],
    };
    choices[1..].iter().fold(open(&choices[0]), |opened, next| {
        opened.or_else(|error| {
            tracing::warn!("using the next device, because {error}");
            open(next)
        })
    })
}
