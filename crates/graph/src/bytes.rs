use std::fmt;
use std::str::FromStr;

const UNITS: [&str; 5] = ["B", "KiB", "MiB", "GiB", "TiB"];

/// An amount of memory as people read and type it, such as `512MiB` or `1.5 GB`.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct Bytes(pub u64);

impl fmt::Display for Bytes {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let unit = (self.0.max(1).ilog2() as usize / 10).min(UNITS.len() - 1);
        let value = self.0 as f64 / 1024f64.powi(unit as i32);
        let decimals = [0, 1, 1, 2, 2][unit];
        f.pad(&format!("{value:.decimals$} {}", UNITS[unit]))
    }
}

impl FromStr for Bytes {
    type Err = String;

    /// `G` and `GiB` are powers of 1024, and `GB` is a power of 1000. A bare number could be meant
    /// as any of them, so it is refused.
    fn from_str(text: &str) -> Result<Self, String> {
        let lower = text.trim().to_ascii_lowercase();
        let (number, unit) = lower.split_at(lower.find(char::is_alphabetic).unwrap_or(lower.len()));
        let factor = (["k", "m", "g", "t"].into_iter().zip(1..)).find_map(|(prefix, power)| {
            match unit.strip_prefix(prefix)? {
                "" | "ib" => Some(1024f64.powi(power)),
                "b" => Some(1000f64.powi(power)),
                _ => None,
            }
        });
        let bytes = number.trim().parse::<f64>().ok().zip(factor.or((unit == "b").then_some(1.0)));
        let bytes = bytes.map(|(number, factor)| number * factor).filter(|bytes| *bytes >= 1.0);
        bytes
            .map(|bytes| Self(bytes as u64))
            .ok_or_else(|| format!("{text:?} is not a size; write it as 512MiB or 2.5GiB"))
    }
}
