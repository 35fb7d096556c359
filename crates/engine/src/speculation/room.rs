//! Shares a GPU's memory between a model and its draft model.

use pewter_graph::{Bytes, Capacity, EXACT_TOKENS, PAGE_TOKENS};
use pewter_models::TextGraph;

use crate::{DeviceError, LoadOptions, Result, engine};

/// A default context shrinks to this for both to fit. Past that, the model is placed as on a smaller GPU.
const USEFUL_CONTEXT: usize = 4096;

/// The options that leave room for `draft` on the first GPU, and the context that `draft` then has.
pub(super) fn share(
    model: &TextGraph,
    draft: &TextGraph,
    options: &LoadOptions,
) -> Result<(LoadOptions, usize)> {
    let (runtime, requirements) = (&options.runtime, engine::requirements(model, options.context)?);
    let own = |context: usize| context.min(draft.config.context);
    let adapters = runtime.adapters();
    let gpus = Vec::from_iter(runtime.chosen(&adapters)?.into_iter().map(|rank| &adapters[rank]));
    // The cap is one number for all GPUs.
    let limits = gpus.iter().map(|gpu| gpu.caps().memory_limit(runtime.gpu_memory.map(|bytes| bytes.0)));
    let (Some(first), Some(limit)) = (gpus.first(), limits.min()) else {
        return Ok((options.clone(), own(requirements.context)));
    };
    let target = runtime.target(first)?;
    let (large, small) = (target.footprint(&model.graph)?, target.footprint(&draft.graph)?);
    let draft_bytes = |context| small.bytes(requirements.capacity(own(context)));
    let model_bytes = |context| {
        large.bytes(Capacity { outputs: EXACT_TOKENS, ..requirements.capacity(context) }) + runtime.set_aside
    };

    let least =
        if requirements.may_shrink { requirements.context.min(USEFUL_CONTEXT) } else { requirements.context };
    let mut longer = (least..=requirements.context).rev().step_by(PAGE_TOKENS);
    let context =
        longer.find(|&context| model_bytes(context) + draft_bytes(context) <= limit).unwrap_or(least);
    let Some(left) = limit.checked_sub(draft_bytes(context)).filter(|&left| left > 0) else {
        return Err(DeviceError::OutOfMemory(format!(
            "the draft model needs {} with a context of {}, but {} may use {} for both models; use a smaller \
             draft model or context, or prompt lookup",
            Bytes(draft_bytes(context)),
            own(context),
            first.caps().name,
            Bytes(limit)
        ))
        .into());
    };
    let mut options = options.clone();
    options.runtime.gpu_memory = Some(Bytes(left));
    Ok((options, own(context)))
}
