//! A Mamba-2 mixer: a short convolution, a selective scan and a gated norm.

use pewter_formats::settings::{MAX_KERNEL_SIZE, MAX_SIZE, check_size, unsupported};
use pewter_graph::{Norm, Scan, ScanSizes, Tensor};

use super::names::NameTable;
use super::{GgufConfig, JsonConfig, Mixer, Recorder};
use crate::Result;

#[derive(Debug, Clone, Copy, PartialEq)]
pub struct Mamba {
    pub sizes: ScanSizes,
    pub kernel_size: usize,
    pub conv_bias: bool,
    pub projection_bias: bool,
    pub norm_eps: f32,
}

impl Mamba {
    /// Its tensors within a layer of a GGUF. Only that has `rate`, which is `-exp(A_log)`.
    pub(crate) const IN_GGUF: NameTable = &[
        ("mamba.in_proj", "ssm_in"),
        ("mamba.conv1d", "ssm_conv1d"),
        ("mamba.dt_bias", "ssm_dt.bias"),
        ("mamba.rate", "ssm_a"),
        ("mamba.D", "ssm_d"),
        ("mamba.norm", "ssm_norm"),
        ("mamba.out_proj", "ssm_out"),
    ];

    /// `layer` is one that has it.
    pub fn from_gguf(gguf: &GgufConfig, layer: usize, norm_eps: f32) -> Result<Self> {
        let (heads, width): (usize, usize) =
            (gguf.require("ssm.time_step_rank")?, gguf.require("ssm.inner_size")?);
        let (groups, state_size) = (gguf.require("ssm.group_count")?, gguf.require("ssm.state_size")?);
        let has_bias = |module: &str| gguf.has_tensor(&format!("blk.{layer}.{module}.bias"));
        Ok(Self {
            sizes: ScanSizes { heads, head_dim: width / heads.max(1), groups, state_size },
            kernel_size: gguf.require("ssm.conv_kernel")?,
            conv_bias: has_bias("ssm_conv1d"),
            projection_bias: has_bias("ssm_in"),
            norm_eps,
        })
    }

    /// No published model bounds its steps.
    pub fn expect_free_steps(json: &JsonConfig) -> Result<()> {
        let limits = ["time_step_limit", "mamba_dt_limit"].into_iter().filter_map(|key| json.value(key));
        if limits
            .flat_map(|limits| [&limits[0], &limits[1]])
            .any(|limit| limit.as_f64().is_some_and(|limit| limit != 0.0))
        {
            return Err(unsupported(json.file(), "a time_step_limit", "without one"));
        }
        Ok(())
    }

    pub fn check(&self, file: &str) -> Result<()> {
        let ScanSizes { heads, head_dim, groups, state_size } = self.sizes;
        check_size(file, "Mamba's width", heads.saturating_mul(head_dim), MAX_SIZE)?;
        check_size(file, "convolution's length", self.kernel_size, MAX_KERNEL_SIZE)?;
        if self.sizes.are_supported() {
            return Ok(());
        }
        let what =
            format!("Mamba with {heads} heads of {head_dim} in {groups} groups, and a state of {state_size}");
        Err(unsupported(file, what, &format!("with {}", ScanSizes::RULE)))
    }
}

impl Mixer for Mamba {
    fn mix(&self, g: &mut Recorder, x: Tensor) -> Result<Tensor> {
        let (sizes @ ScanSizes { heads, groups, .. }, g) = (self.sizes, &mut g.scope("mamba"));
        let (width, channels) = (sizes.width(), sizes.channels());
        let all = g.project("in_proj", x, width + channels + heads, self.projection_bias)?;
        let xbc = g.slice(all, 1, width..width + channels)?;
        let scan = Scan {
            xbc: g.short_convolution("conv1d", xbc, self.kernel_size, self.conv_bias, true)?,
            z: g.slice(all, 1, 0..width)?,
            dt: g.slice(all, 1, width + channels..width + channels + heads)?,
            rate: g.decay_rates(heads)?,
            dt_bias: g.tensor("dt_bias", &[heads])?,
            skip: g.tensor("D", &[heads])?,
            sizes,
            state: g.slot_state(sizes.state_bytes())?,
        };
        let scanned = g.selective_scan(scan)?;
        if groups == 1 {
            return g.decoder_norm("norm", scanned, self.norm_eps);
        }
        // A GGUF has a row for each group.
        let dims = [groups, width / groups];
        let scale = g
            .weights
            .get_as_stored("norm.weight", &dims)
            .or_else(|_| g.weights.get("norm.weight", &[width]))?;
        let (scale, by_group) = (g.weight(scale.reshaped(&dims)?), g.reshape(scanned, &dims)?);
        let normed = g.norm(by_group, Norm::rms(Some(scale), self.norm_eps))?;
        Ok(g.reshape(normed, &[width])?)
    }

    fn projection(&self) -> (&'static str, bool) {
        ("mamba.out_proj", self.projection_bias)
    }
}
