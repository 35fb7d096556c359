//! Writes images, and the progress towards them, as JSON or as events.

use base64::Engine as _;
use base64::engine::general_purpose::STANDARD;
use pewter_engine::Error;
use pewter_engine::image::{Image, Progress, Raster, Size};
use serde_json::{Value, json};

use super::ask::{Ask, Format};
use crate::error::Result;
use crate::respond::unix_time;

/// A stream's event, or else an entry for [`whole`].
pub(super) fn image(ask: &Ask, model: &str, image: Image) -> Result<String> {
    let (metadata, settings) = (image.metadata(&ask.request.prompt, model), image.settings);
    let raster = Raster::from(image.picture);
    let file = match ask.format {
        Format::Png => raster.to_png(&metadata),
        Format::Jpeg { quality } => raster.to_jpeg(quality),
    };
    let (encoded, format) = (STANDARD.encode(file.map_err(Error::from)?), ask.format.name());
    if !ask.stream {
        let entry = match ask.as_url {
            true => json!({ "url": format!("data:image/{format};base64,{encoded}"), "seed": settings.seed }),
            false => json!({ "b64_json": encoded, "seed": settings.seed }),
        };
        return Ok(entry.to_string());
    }
    Ok(event(&json!({
        "type": if ask.is_edit() { "image_edit.completed" } else { "image_generation.completed" },
        "created_at": unix_time(),
        "model": model,
        "size": settings.size.to_string(),
        "seed": settings.seed,
        "output_format": format,
        "background": "opaque",
        "quality": "auto",
        // Clients require it, though images are not counted in tokens here.
        "usage": {
            "input_tokens": 0,
            "input_tokens_details": { "image_tokens": 0, "text_tokens": 0 },
            "output_tokens": 0,
            "total_tokens": 0,
        },
        "b64_json": encoded,
    })))
}

pub(super) fn whole(ask: &Ask, model: &str, size: Size, entries: &[String]) -> String {
    let (created, model, format, data) =
        (unix_time(), Value::from(model), ask.format.name(), entries.join(","));
    format!(
        r#"{{"created":{created},"model":{model},"size":"{size}","output_format":"{format}","data":[{data}]}}"#
    )
}

pub(super) fn progress(ask: &Ask, index: usize, Progress { stage, done, .. }: Progress) -> String {
    let done = (index as f64 + done) / ask.n as f64;
    event(&json!({ "type": "pewter.progress", "index": index, "stage": stage.to_string(), "done": done }))
}

fn event(data: &Value) -> String {
    format!("event: {}\ndata: {data}\n\n", data["type"].as_str().unwrap_or_default())
}
