//! Renders the templates in `kernels/` to WGSL.

use std::sync::LazyLock;

use minijinja::syntax::SyntaxConfig;
use minijinja::value::Serde;
use minijinja::{Environment, Value};
use pewter_graph::{Error, Result};
use serde::Serialize;
use serde_json::{Map, Value as Json};

/// Each kernel's text is the prelude, `arrays`, the shared files that it needs, and its own.
macro_rules! kernels {
    ($($folder:literal $name:literal: [$($shared:literal),*],)+) => {
        [$(($name, concat!(
            include_str!("../kernels/include/prelude.wgsl"),
            include_str!("../kernels/include/arrays.wgsl"),
            $(include_str!(concat!("../kernels/", $shared, ".wgsl")),)*
            include_str!(concat!("../kernels/", $folder, $name, ".wgsl")),
        )),)+]
    };
}

pub const KERNELS: [(&str, &str); 37] = kernels! {
    "attention/" "attend_decode": ["include/reduce", "attention/scores", "attention/tensors"],
    "attention/" "attend_matrix": ["attention/scores", "attention/tensors", "attention/flash"],
    "attention/" "attend_tiled": ["attention/scores", "attention/tensors", "attention/tiled"],
    "attention/" "attention_decode": ["include/reduce", "attention/scores", "attention/cache", "attention/pages", "attention/decode", "attention/head_jobs"],
    "attention/" "attention_matrix": ["attention/scores", "attention/cache", "attention/pages", "attention/flash"],
    "attention/" "attention_merge": ["include/reduce", "attention/scores", "attention/cache", "attention/pages", "attention/decode"],
    "attention/" "attention_tiled": ["attention/scores", "attention/cache", "attention/pages", "attention/tiled"],
    "attention/" "heads": ["attention/cache", "attention/head_jobs"],
    "attention/" "join_heads": [],
    "elementwise/" "add_normed": ["include/reduce"],
    "elementwise/" "gather": [],
    "elementwise/" "group_norm": ["include/reduce", "elementwise/moments"],
    "elementwise/" "map": [],
    "elementwise/" "norm": ["include/reduce", "elementwise/moments"],
    "elementwise/" "rotate": [],
    "elementwise/" "softmax": ["include/reduce"],
    "experts/" "add_pairs": [],
    "experts/" "group_pairs": [],
    "experts/" "route": ["include/reduce"],
    "" "fence": [],
    "linear/" "embed": ["linear/weights"],
    "linear/" "linear_matrix": ["linear/weights", "linear/experts", "linear/linear"],
    "linear/" "linear_portable": ["linear/weights", "linear/experts", "linear/linear"],
    "linear/" "matvec": ["include/reduce", "linear/weights", "linear/experts", "linear/linear", "linear/staging"],
    "linear/" "stage_rows": ["include/reduce", "linear/staging"],
    "linear/" "to_halves": ["include/reduce"],
    "matmul/" "matmul_matrix": ["matmul/matmul"],
    "matmul/" "matmul_portable": ["matmul/matmul"],
    "matmul/" "matmul_row": ["matmul/matmul"],
    "recurrent/" "causal_conv": ["recurrent/convolution"],
    "recurrent/" "copy_slots": [],
    "recurrent/" "delta_finish": ["recurrent/softplus", "recurrent/convolution", "recurrent/delta"],
    "recurrent/" "delta_prepare": ["recurrent/softplus", "recurrent/convolution", "recurrent/delta"],
    "recurrent/" "delta_scan": ["include/reduce", "recurrent/softplus", "recurrent/convolution", "recurrent/delta"],
    "recurrent/" "delta_step": ["recurrent/softplus", "recurrent/convolution", "recurrent/delta"],
    "recurrent/" "selective_scan": ["recurrent/softplus"],
    "" "sample": ["include/reduce"],
};

static TEMPLATES: LazyLock<std::result::Result<Environment, minijinja::Error>> = LazyLock::new(|| {
    let mut templates = Environment::new();
    templates.set_syntax(SyntaxConfig::builder().trim_blocks(true).lstrip_blocks(true).build()?);
    templates.set_undefined_behavior(minijinja::UndefinedBehavior::SemiStrict);
    templates.set_loader(|name| {
        Ok(KERNELS.iter().find(|kernel| kernel.0 == name).map(|kernel| kernel.1.to_owned()))
    });
    Ok(templates)
});

/// A template and the parameters that specialise it.
#[derive(Debug, Clone)]
pub struct Kernel {
    pub template: &'static str,
    /// JSON, which is quick to write and to compare. Few of a graph's kernels are new, and only those are rendered.
    parameters: String,
}

impl Kernel {
    /// `parameters` is a struct, whose fields the template sees, or a tuple of such.
    pub fn new(template: &'static str, parameters: &impl Serialize) -> Self {
        Self { template, parameters: serde_json::to_string(parameters).unwrap_or_default() }
    }

    /// Equal for kernels with the same source, and much cheaper than rendering it.
    pub fn key(&self) -> String {
        [self.template, &self.parameters].concat()
    }

    pub fn source(&self) -> Result<String> {
        let broken = |error: &dyn std::fmt::Display| {
            Error::Device(format!(
                "the {} kernel is broken, which is a bug in Pewter: {error:#}",
                self.template
            ))
        };
        let parameters = fields(serde_json::from_str(&self.parameters).map_err(|error| broken(&error))?);
        let template = TEMPLATES.as_ref().map_err(|error| broken(error))?.get_template(self.template);
        template
            .and_then(|template| template.render(Value::from(Serde(parameters))))
            .map_err(|error| broken(&error))
    }
}

fn fields(parameters: Json) -> Map<String, Json> {
    match parameters {
        Json::Object(fields) => fields,
        Json::Array(parts) => parts.into_iter().flat_map(fields).collect(),
        _ => Map::new(),
    }
}

/// A WGSL literal with exactly this value.
pub fn float(value: f32) -> String {
    format!("{value:e}f")
}
