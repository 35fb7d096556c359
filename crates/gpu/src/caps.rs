//! What a GPU can do, as plain data, so that every decision made from it can be tested anywhere.

use std::fmt;
use std::str::FromStr;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Api {
    Metal,
    Vulkan,
}

/// In order of preference.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Kind {
    Discrete,
    Integrated,
    Virtual,
    Software,
}

/// What kernels may use. Each tier adds to the one before.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Tier {
    /// f32 and workgroup memory.
    Portable,
    /// Subgroups of any width from 4 to 64.
    Subgroup,
    /// Cooperative matrices.
    Matrix,
}

/// Square cooperative matrices with f16 operands and f32 sums.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Matrices {
    pub side: usize,
    /// The subgroup width that they run at.
    pub width: usize,
}

#[derive(Debug, Clone)]
pub struct Caps {
    pub name: String,
    pub driver: String,
    pub api: Api,
    pub kind: Kind,
    pub unified_memory: bool,
    /// Metal's family Apple7 or later.
    pub apple7: bool,
    pub max_binding_bytes: u64,
    pub max_bindings: usize,
    pub workgroup_memory_bytes: usize,
    /// The least and greatest subgroup width, if subgroups are advertised.
    pub subgroup_widths: Option<(usize, usize)>,
    /// The sides of the advertised square matrices with f16 operands and f32 sums.
    pub matrix_sides: Vec<usize>,
    /// Four 8-bit products in one instruction.
    pub packed_dot: bool,
}

impl Caps {
    /// The highest tier that is safe to use.
    pub fn tier(&self) -> Tier {
        // On Metal, wgpu advertises subgroups and matrices for AMD and Intel GPUs too. They lack
        // matrices, and are known to get subgroup operations wrong.
        let trusted = self.api == Api::Vulkan || self.apple7;
        match self.subgroup_widths {
            Some((4.., ..=64)) if trusted && self.matrices().is_some() => Tier::Matrix,
            Some((4.., ..=64)) if trusted => Tier::Subgroup,
            _ => Tier::Portable,
        }
    }

    /// The matrices to use. Their kernel is laid out for one subgroup width, so it must be known.
    pub fn matrices(&self) -> Option<Matrices> {
        let width = match (self.api, self.subgroup_widths?) {
            (Api::Metal, _) => self.apple7.then_some(32)?,
            (Api::Vulkan, (least, greatest)) => (least == greatest).then_some(least)?,
        };
        let side = [16, 8].into_iter().find(|side| self.matrix_sides.contains(side) && *side <= width)?;
        Some(Matrices { side, width })
    }
}

impl Tier {
    pub const ALL: [Self; 3] = [Self::Portable, Self::Subgroup, Self::Matrix];
}

impl FromStr for Tier {
    type Err = String;

    fn from_str(name: &str) -> Result<Self, String> {
        let found = Self::ALL.into_iter().find(|tier| tier.to_string() == name);
        found.ok_or_else(|| format!("{name:?} is not a kernel tier; use portable, subgroup or matrix"))
    }
}

macro_rules! display_in_lower_case {
    ($($name:ty),+) => {$(
        impl fmt::Display for $name {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                f.pad(&format!("{self:?}").to_lowercase())
            }
        }
    )+};
}

display_in_lower_case!(Api, Kind, Tier);

#[cfg(test)]
impl Caps {
    /// A Mac as wgpu describes it: every one advertises subgroups and matrices.
    pub(crate) fn mac(apple7: bool) -> Self {
        Self {
            name: "Mac".into(),
            driver: String::new(),
            api: Api::Metal,
            kind: Kind::Integrated,
            unified_memory: true,
            apple7,
            max_binding_bytes: 1 << 28,
            max_bindings: 31,
            workgroup_memory_bytes: 32 << 10,
            subgroup_widths: Some((4, 64)),
            matrix_sides: vec![8],
            packed_dot: false,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_apple_gpus_get_subgroups_and_matrices_on_metal() {
        assert_eq!(Caps::mac(false).tier(), Tier::Portable);
        assert_eq!(Caps::mac(true).tier(), Tier::Matrix);
        assert_eq!(Caps::mac(true).matrices(), Some(Matrices { side: 8, width: 32 }));
    }

    #[test]
    fn vulkan_tiers_follow_the_subgroup_widths() {
        for (widths, sides, tier) in [
            (None, vec![16], Tier::Portable),
            (Some((1, 32)), vec![], Tier::Portable),
            (Some((64, 128)), vec![], Tier::Portable),
            (Some((8, 8)), vec![], Tier::Subgroup),
            (Some((32, 64)), vec![16], Tier::Subgroup),
            (Some((32, 32)), vec![16], Tier::Matrix),
        ] {
            let caps =
                Caps { api: Api::Vulkan, subgroup_widths: widths, matrix_sides: sides, ..Caps::mac(false) };
            assert_eq!(caps.tier(), tier, "{widths:?}");
        }
    }
}
