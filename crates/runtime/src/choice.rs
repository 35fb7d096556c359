use std::str::FromStr;

use pewter_graph::{Error, Result, ensure};

/// The device that the user asked for.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub enum DeviceChoice {
    /// The best real GPU, else the CPU.
    #[default]
    Auto,
    Cpu,
    /// The best adapter, even a software rasteriser.
    Gpu,
    /// The adapter with this rank.
    GpuIndex(usize),
    /// The best adapter whose name holds this text, in any case.
    Named(String),
    /// Devices that are filled with layers in this order. None is `Auto`, and only the last can be the CPU.
    List(Vec<DeviceChoice>),
}

/// What a choice needs to know of an adapter.
#[derive(Debug, Clone, Copy)]
pub(crate) struct Candidate<'a> {
    pub name: &'a str,
    pub software: bool,
}

impl FromStr for DeviceChoice {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let text = text.trim().to_lowercase();
        ensure!(!text.is_empty(), "the device is empty; use auto, cpu, gpu, gpu:N or part of a GPU's name");
        // An adapter's name may hold a comma too, as in "llvmpipe (LLVM 21, 256 bits)".
        let is_id = |part: &str| matches!(part, "auto" | "cpu" | "gpu") || part.starts_with("gpu:");
        if text.contains(',') && text.split(',').any(|part| is_id(part.trim())) {
            let list: Vec<Self> = text.split(',').map(str::parse).collect::<Result<_>>()?;
            ensure!(
                !list.contains(&Self::Auto),
                "auto cannot be part of a list of devices; name them, as in gpu:0,cpu"
            );
            ensure!(
                !list[..list.len() - 1].contains(&Self::Cpu),
                "the CPU takes all the layers that are left, so put it last, as in gpu:0,cpu"
            );
            return Ok(Self::List(list));
        }
        Ok(match (text.as_str(), text.strip_prefix("gpu:")) {
            ("auto", _) => Self::Auto,
            ("cpu", _) => Self::Cpu,
            ("gpu", _) => Self::Gpu,
            (_, Some(index)) => Self::GpuIndex(index.parse().map_err(|_| {
                Error::Invalid(format!("{text:?} needs a number after the colon, as in gpu:0"))
            })?),
            _ => Self::Named(text),
        })
    }
}

impl DeviceChoice {
    /// Whether layers may go to the CPU.
    pub fn allows_cpu(&self) -> bool {
        matches!(self, Self::Auto | Self::Cpu)
            || matches!(self, Self::List(list) if list.contains(&Self::Cpu))
    }

    /// The indices of the chosen adapters among `ranked`.
    pub(crate) fn pick(&self, ranked: &[Candidate]) -> Result<Vec<usize>> {
        let (found, missing) = match self {
            Self::Cpu => return Ok(Vec::new()),
            Self::Auto => return Ok(Vec::from_iter(ranked.iter().position(|gpu| !gpu.software))),
            Self::List(list) => {
                return Ok(list.iter().map(|one| one.pick(ranked)).collect::<Result<Vec<_>>>()?.concat());
            }
            Self::Gpu => (ranked.first().map(|_| 0), "no GPU was found".to_string()),
            Self::GpuIndex(index) => (ranked.get(*index).map(|_| *index), format!("there is no gpu:{index}")),
            Self::Named(part) => (
                ranked.iter().position(|gpu| gpu.name.to_lowercase().contains(&part.to_lowercase())),
                format!("no GPU has {part:?} in its name"),
            ),
        };
        if let Some(found) = found {
            return Ok(vec![found]);
        }
        let gpus: String =
            ranked.iter().enumerate().map(|(index, gpu)| format!("gpu:{index} ({}), ", gpu.name)).collect();
        Err(Error::Unsupported(if gpus.is_empty() {
            format!("{missing}; the only device is cpu (outside macOS, a GPU needs its Vulkan driver)")
        } else {
            format!("{missing}; the devices are {gpus}cpu")
        }))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const RADEON: Candidate = Candidate { name: "AMD Radeon Pro 5500M", software: false };
    const INTEL: Candidate = Candidate { name: "Intel UHD Graphics 630", software: false };
    const SOFTWARE: Candidate = Candidate { name: "llvmpipe (LLVM 21, 256 bits)", software: true };

    fn pick(text: &str, ranked: &[Candidate]) -> Result<Vec<usize>> {
        text.parse::<DeviceChoice>()?.pick(ranked)
    }

    #[test]
    fn each_form_picks_its_device() {
        let all = [RADEON, INTEL, SOFTWARE];
        for (text, expected) in [
            ("auto", vec![0]),
            ("CPU", Vec::<usize>::new()),
            ("gpu", vec![0]),
            (" gpu:1 ", vec![1]),
            ("gpu:1, radeon,cpu", vec![1, 0]),
            ("uhd", vec![1]),
            (SOFTWARE.name, vec![2]),
        ] {
            assert_eq!(pick(text, &all).unwrap(), expected, "{text}");
        }
    }

    #[test]
    fn only_an_explicit_choice_takes_a_software_rasteriser() {
        assert_eq!(pick("auto", &[SOFTWARE]).unwrap(), Vec::<usize>::new());
        assert_eq!(pick("auto", &[]).unwrap(), Vec::<usize>::new());
        assert_eq!(pick("gpu", &[SOFTWARE]).unwrap(), vec![0]);
    }

    #[test]
    fn errors_name_the_cause_and_what_there_is() {
        for (text, ranked, expected) in [
            ("gpu", &[][..], "no GPU was found; the only device is cpu"),
            ("gpu:1", &[RADEON], "there is no gpu:1; the devices are gpu:0 (AMD Radeon Pro 5500M), cpu"),
            ("nvidia", &[INTEL], "no GPU has \"nvidia\" in its name; the devices are gpu:0 (Intel"),
            ("gpu:first", &[RADEON], "needs a number"),
            ("cpu,gpu:0", &[RADEON], "put it last"),
            ("auto,cpu", &[RADEON], "auto cannot be part"),
            ("gpu:0,", &[RADEON], "the device is empty"),
            ("", &[RADEON], "the device is empty"),
        ] {
            let message = pick(text, ranked).unwrap_err().to_string();
            assert!(message.contains(expected), "{text}: {message}");
        }
    }
}
