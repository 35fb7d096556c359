//! Translates the fields of a request for images.

use pewter_engine::image::{ImageRequest, MAX_REFERENCES, MAX_STEPS};
use pewter_engine::{Attachment, MediaKind};

use super::pictures::Pictures;
use crate::api::{EDITS, media};
use crate::error::Result;
use crate::fields::Fields;
use crate::form::Files;

pub(super) const FILES: [&str; 3] = ["image", "mask", "markup"];
/// OpenAI's limits.
const MAX_IMAGES: usize = 10;
const MAX_PROMPT_CHARACTERS: usize = 32_000;
const MAX_PARTIAL_IMAGES: u8 = 3;

const NOT_TEXT: &[&str] = &[
    "n",
    "seed",
    "steps",
    "guidance",
    "strength",
    "output_compression",
    "partial_images",
    "stream",
    "progress",
];
/// Fields that would change the image, each with the values that ask for nothing special.
const ONLY: [(&str, &[&str]); 5] = [
    ("quality", &["auto", "standard"]),
    ("background", &["auto", "opaque"]),
    ("moderation", &["auto", "low"]),
    ("style", &["vivid"]),
    ("input_fidelity", &["low"]),
];
/// Of OpenAI, as JSON and as its client's forms name them, and of other servers.
const UNSUPPORTED: &[&str] = &[
    "clip_skip",
    "complexity",
    "encrypted_edit_state",
    "frame_count",
    "frame_duration_ms",
    "images[][file_id]",
    "images[][image_url]",
    "markup",
    "previous_request_id",
    "ref_images",
    "sampler",
    "sampler_name",
    "scheduler",
    "svg",
    "svg[model]",
];
/// What other servers call the fields that this one has.
const RENAMED: [(&str, &str); 8] = [
    ("cfg_scale", "guidance"),
    ("denoising_strength", "strength"),
    ("guidance_scale", "guidance"),
    ("height", "size"),
    ("num_inference_steps", "steps"),
    ("step", "steps"),
    ("true_cfg_scale", "guidance"),
    ("width", "size"),
];

pub(super) struct Ask {
    pub model: Option<String>,
    /// Without the pictures.
    pub request: ImageRequest,
    pub pictures: Pictures,
    pub n: usize,
    pub format: Format,
    pub as_url: bool,
    pub stream: bool,
    pub progress: bool,
}

impl Ask {
    pub fn is_edit(&self) -> bool {
        !self.pictures.images.is_empty()
    }
}

#[derive(Clone, Copy)]
pub(super) enum Format {
    Png,
    Jpeg { quality: u8 },
}

impl Format {
    pub fn name(self) -> &'static str {
        match self {
            Self::Png => "png",
            Self::Jpeg { .. } => "jpeg",
        }
    }
}

pub(super) fn generation(fields: &mut Fields) -> Result<Ask> {
    if let Some(name) =
        ["image", "images", "mask", "strength"].into_iter().find(|name| !fields.peek(name).is_null())
    {
        return Err(fields.invalid(name, format!("belongs to an edit; send the request to {EDITS}")));
    }
    translate(fields, Pictures::default())
}

pub(super) fn edit_from_form(files: &Files, fields: &mut Fields) -> Result<Ask> {
    if !files.all("markup").is_empty() {
        return Err(fields.refuse("markup"));
    }
    fields.unquote(NOT_TEXT);
    let file = |name: String, bytes| Attachment { kind: MediaKind::Picture, name, bytes };
    let images = files.all("image").into_iter().enumerate();
    let images = images.map(|(index, bytes)| file(format!("`image[{index}]`"), bytes)).collect();
    let mask = files.one("mask")?.map(|bytes| file("`mask`".into(), bytes));
    edit(fields, Pictures { images, mask })
}

pub(super) fn edit_from_json(fields: &mut Fields) -> Result<Ask> {
    let mut images = Vec::from_iter(picture(fields, "image")?);
    for item in fields.objects("images")? {
        images.push(media::picture(&mut item?)?);
    }
    let mask = picture(fields, "mask")?;
    edit(fields, Pictures { images, mask })
}

/// A data URL, or an object that has one.
fn picture(fields: &mut Fields, name: &str) -> Result<Option<Attachment>> {
    if fields.peek(name).is_string() {
        return media::data_url(fields, name).map(Some);
    }
    if fields.peek(name).is_array() {
        return Err(fields
            .invalid(name, r#"is a list; send one data URL, or several as `images`: [{"image_url": ...}]"#));
    }
    fields.object(name)?.map(|mut object| media::picture(&mut object)).transpose()
}

fn edit(fields: &mut Fields, pictures: Pictures) -> Result<Ask> {
    match pictures.images.len() {
        0 => Err(fields.missing("image")),
        // One more may be the picture to start from. The model checks the rest.
        count if count > MAX_REFERENCES + 1 => Err(fields
            .invalid("image", format!("has {count} pictures; send at most {MAX_REFERENCES} references"))),
        _ => translate(fields, pictures),
    }
}

fn translate(fields: &mut Fields, pictures: Pictures) -> Result<Ask> {
    refuse_the_unsupported(fields)?;
    let (stream, progress) = (fields.flag("stream")?, fields.flag("progress")?);
    if progress && !stream {
        return Err(fields.invalid("progress", "is sent only in a stream; set `stream` too"));
    }
    // OpenAI too may send fewer than were asked for.
    fields.within("partial_images", 0..=MAX_PARTIAL_IMAGES)?;
    let as_url = match fields.take::<String>("response_format")?.as_deref() {
        None | Some("b64_json") => false,
        Some("url") if stream => {
            return Err(fields.unsupported("response_format", "url", "b64_json in a stream"));
        }
        Some("url") => true,
        Some(other) => return Err(fields.unsupported("response_format", other, "b64_json or url")),
    };
    let quality = fields.within("output_compression", 0..=100_u8)?.unwrap_or(100).max(1);
    let format = match fields.take::<String>("output_format")?.as_deref() {
        None | Some("png") => Format::Png,
        Some("jpeg") => Format::Jpeg { quality },
        Some(other) => return Err(fields.unsupported("output_format", other, "png or jpeg")),
    };
    let n = fields.within("n", 1..=MAX_IMAGES)?.unwrap_or(1);
    Ok(Ask {
        model: fields.take("model")?,
        request: request(fields)?,
        pictures,
        n,
        format,
        as_url,
        stream,
        progress,
    })
}

fn request(fields: &mut Fields) -> Result<ImageRequest> {
    let size = fields.take::<String>("size")?.filter(|size| size != "auto");
    let size = size.map(|size| {
        size.parse().map_err(|_| fields.unsupported("size", &size, "auto or WIDTHxHEIGHT, such as 1024x768"))
    });
    if *fields.peek("seed") == -1 {
        fields.value("seed");
    }
    Ok(ImageRequest {
        prompt: prompt(fields, "prompt")?.ok_or_else(|| fields.missing("prompt"))?,
        negative_prompt: prompt(fields, "negative_prompt")?.filter(|text| !text.is_empty()),
        size: size.transpose()?,
        steps: fields.within("steps", 1..=MAX_STEPS)?,
        guidance: fields.take("guidance")?,
        seed: fields.take("seed")?,
        strength: fields.take("strength")?,
        ..ImageRequest::default()
    })
}

fn prompt(fields: &mut Fields, name: &str) -> Result<Option<String>> {
    match fields.take::<String>(name)? {
        Some(text) if text.chars().count() > MAX_PROMPT_CHARACTERS => {
            Err(fields.invalid(name, format!("has more than {MAX_PROMPT_CHARACTERS} characters; shorten it")))
        }
        text => Ok(text),
    }
}

fn refuse_the_unsupported(fields: &mut Fields) -> Result<()> {
    for (name, values) in ONLY {
        if let Some(other) = fields.take::<String>(name)?.filter(|value| !values.contains(&value.as_str())) {
            return Err(fields.unsupported(
                name,
                &other,
                &format!("{}, or leave it out", values.join(" or ")),
            ));
        }
    }
    if let Some((theirs, ours)) = RENAMED.into_iter().find(|(theirs, _)| !fields.peek(theirs).is_null()) {
        return Err(fields.refuse_for(theirs, ours));
    }
    match UNSUPPORTED.iter().find(|name| !fields.peek(name).is_null()) {
        Some(name) => Err(fields.refuse(name)),
        None => Ok(()),
    }
}
