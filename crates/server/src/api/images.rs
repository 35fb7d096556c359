//! `/v1/images/generations` and `/v1/images/edits`

use std::ops::ControlFlow;
use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;

use axum::extract::Request;
use axum::response::Response;
use base64::Engine as _;
use base64::engine::general_purpose::STANDARD;
use pewter_engine::image::{
    Image, ImageModel, ImageRequest, MAX_REFERENCES, MAX_STEPS, Progress, Raster, Size,
};
use pewter_engine::{Attachment, Error, MediaKind};
use serde_json::{Value, json};
use tokio::sync::Semaphore;
use tokio::sync::mpsc::{UnboundedSender, unbounded_channel};
use tokio::task::spawn_blocking;

use super::{EDITS, content};
use crate::App;
use crate::body::{self, Files};
use crate::error::{ApiError, Dialect, Result};
use crate::fields::Fields;
use crate::models::{Slot, Ticket};
use crate::respond::{self, Events, News, unix_time};
use crate::spliced::Json;

const FILES: [&str; 3] = ["image", "mask", "markup"];
/// OpenAI's limits.
const MAX_IMAGES: usize = 10;
const MAX_PROMPT_CHARACTERS: usize = 32_000;
const MAX_PARTIAL_IMAGES: u8 = 3;
/// In all the pictures of a request. Room for a dozen of a phone's photos.
const MAX_PIXELS: usize = 150_000_000;

/// A small file can hold a huge picture, so only a few requests may have theirs decoded for a check.
static DECODING: Semaphore = Semaphore::const_new(2);
/// Stands in for the size of a picture that has not been decoded.
const SMALLEST: Size = Size { width: 16, height: 16 };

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
/// Fields of OpenAI, as JSON and as its client's forms name them, and of other servers.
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

struct Ask {
    model: Option<String>,
    /// Without the pictures.
    request: ImageRequest,
    pictures: Pictures,
    n: usize,
    /// `png` or `jpeg`, and the quality of the latter.
    format: &'static str,
    quality: u8,
    as_url: bool,
    stream: bool,
    progress: bool,
}

impl Ask {
    fn is_edit(&self) -> bool {
        !self.pictures.images.is_empty()
    }
}

pub(super) async fn generate(app: Arc<App>, request: Request) -> Result<Response> {
    answer(&app, body::read(request, generation).await?).await
}

pub(super) async fn edit(app: Arc<App>, request: Request) -> Result<Response> {
    let ask = match body::form_boundary(&request) {
        Some(_) => body::read_form(request, &FILES, edit_from_form).await?,
        None => body::read(request, edit_from_json).await?,
    };
    answer(&app, ask).await
}

fn generation(fields: &mut Fields) -> Result<Ask> {
    if let Some(name) = ["image", "images", "mask", "strength"].into_iter().find(|name| fields.has(name)) {
        return Err(fields.invalid(name, format!("belongs to an edit; send the request to {EDITS}")));
    }
    translate(fields, Pictures::default())
}

fn edit_from_form(files: &Files, fields: &mut Fields) -> Result<Ask> {
    if !files.all("markup").is_empty() {
        return Err(fields.refuse("markup"));
    }
    fields.unquote(NOT_TEXT);
    let file = |name: String, bytes| Attachment { kind: MediaKind::Picture, name, bytes };
    let images = files.all("image").into_iter().enumerate();
    let images = images.map(|(index, bytes)| file(format!("`image[{index}]`"), bytes)).collect();
    let mask = files.one("mask")?.map(|bytes| file("`mask`".into(), bytes));
    translate_edit(fields, Pictures { images, mask })
}

fn edit_from_json(fields: &mut Fields) -> Result<Ask> {
    let mut images = Vec::from_iter(picture(fields, "image")?);
    for item in fields.objects("images")? {
        images.push(content::picture(&mut item?)?);
    }
    let mask = picture(fields, "mask")?;
    translate_edit(fields, Pictures { images, mask })
}

/// A data URL, or an object that has one.
fn picture(fields: &mut Fields, name: &str) -> Result<Option<Attachment>> {
    if fields.peek(name).is_string() {
        return content::data_url(MediaKind::Picture, fields, name).map(Some);
    }
    if fields.peek(name).is_array() {
        return Err(fields
            .invalid(name, r#"is a list; send one data URL, or several as `images`: [{"image_url": ...}]"#));
    }
    fields.object(name)?.map(|mut object| content::picture(&mut object)).transpose()
}

fn translate_edit(fields: &mut Fields, pictures: Pictures) -> Result<Ask> {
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
    let as_url = fields.one_of("response_format", &[("b64_json", false), ("url", true)])? == Some(true);
    if as_url && stream {
        return Err(fields.unsupported("response_format", "url", "b64_json in a stream"));
    }
    let quality = fields.within("output_compression", 0..=100_u8)?.unwrap_or(100).max(1);
    let format = fields.one_of("output_format", &[("png", "png"), ("jpeg", "jpeg")])?.unwrap_or("png");
    let n = fields.within("n", 1..=MAX_IMAGES)?.unwrap_or(1);
    let (model, request) = (fields.take("model")?, request(fields)?);
    Ok(Ask { model, request, pictures, n, format, quality, as_url, stream, progress })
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
            let supported = format!("{}, or leave it out", values.join(" or "));
            return Err(fields.unsupported(name, &other, &supported));
        }
    }
    if let Some((theirs, ours)) = RENAMED.into_iter().find(|(theirs, _)| fields.has(theirs)) {
        return Err(fields.refuse_for(theirs, ours));
    }
    UNSUPPORTED.iter().find(|name| fields.has(name)).map_or(Ok(()), |name| Err(fields.refuse(name)))
}

/// An edit's pictures, as the files that they came in.
#[derive(Default)]
struct Pictures {
    images: Vec<Attachment>,
    mask: Option<Attachment>,
}

impl Pictures {
    /// Reads only their headers.
    fn check(&self) -> Result<()> {
        let mut pixels = 0;
        let images = self.images.iter().map(|file| (file, "image"));
        for (file, param) in images.chain(self.mask.iter().map(|file| (file, "mask"))) {
            let [height, width] = file.picture_size().map_err(|error| ApiError::from(error).about(param))?;
            pixels += height * width;
            if pixels > MAX_PIXELS {
                let most = MAX_PIXELS / 1_000_000;
                let message =
                    format!("the pictures have more than {most} million pixels in all; scale them down");
                return Err(ApiError::invalid(param, message));
            }
        }
        Ok(())
    }

    /// The first is the one to start from if the request or the model implies that. The rest are references.
    fn add_to(&self, mut request: ImageRequest, takes_references: bool) -> Result<ImageRequest> {
        let decode = |file: &Attachment, param: &str| {
            Raster::decode(&file.name, &file.bytes)
                .map_err(|error| ApiError::from(Error::from(error)).about(param))
        };
        let starts_from_first = self.mask.is_some() || request.strength.is_some() || !takes_references;
        for (index, file) in self.images.iter().enumerate() {
            let picture = decode(file, "image")?.over_white();
            if index == 0 && starts_from_first {
                request.init = Some(picture);
            } else {
                request.references.push(picture);
            }
        }
        if let Some(file) = &self.mask {
            request.mask = Some(decode(file, "mask")?.into_mask());
        }
        Ok(request)
    }
}

async fn answer(app: &App, ask: Ask) -> Result<Response> {
    let (slot, is_streamed) = (app.models.find(ask.model.as_deref())?.clone(), ask.stream);
    let tickets = slot.admit(ask.n)?;
    let (client, mut texts) = unbounded_channel();
    let (work, tickets) = Work { slot, ask, client }.check(tickets).await?;
    tokio::spawn(work.run(tickets));
    if !is_streamed {
        return Ok(respond::json(Json::raw(texts.recv().await.ok_or(Error::Cancelled)??)));
    }
    let write = |news: News<String>, out: &mut Events| match news {
        News::Item(text) => out.raw(&text),
        News::Silence => out.comment(),
        News::Failure(error) => out.data(error.body(Dialect::OpenAi)),
        News::End => {}
    };
    respond::stream(app, texts, Events::wanted(), write).await
}

struct Work {
    slot: Arc<Slot>,
    ask: Ask,
    /// Gets a stream's events, or else the whole answer, as text: images are too large for the connections'
    /// thread to write. It is closed when the client leaves.
    client: UnboundedSender<Result<String>>,
}

impl Work {
    fn request(&self) -> Result<ImageRequest> {
        self.ask.pictures.add_to(self.ask.request.clone(), self.slot.facts().takes_references)
    }

    /// Finds whatever is wrong before any wait for a turn. The pictures wait as files, and are decoded again.
    async fn check(self, tickets: Vec<Ticket>) -> Result<(Self, Vec<Ticket>)> {
        let permit = if self.ask.is_edit() { DECODING.acquire().await.ok() } else { None };
        let model = self.slot.image_model().await?;
        // The tickets go along, so that work that cannot be cancelled still counts against the queue.
        spawn_blocking(move || {
            let _permit = permit;
            if self.ask.is_edit() {
                // Large pictures take seconds to decode, so first comes all that needs no pixels.
                self.ask.pictures.check()?;
                let size = self.ask.request.size.or(Some(SMALLEST));
                model.settings(&ImageRequest { size, strength: None, ..self.ask.request.clone() })?;
            }
            model.settings(&self.request()?)?;
            Ok((self, tickets))
        })
        .await?
    }

    async fn run(self, tickets: Vec<Ticket>) {
        let (slot, client) = (self.slot.clone(), self.client.clone());
        if client.send(self.wait_and_make(tickets).await).is_err() {
            slot.counters.cancelled.fetch_add(1, SeqCst);
        }
    }

    async fn wait_and_make(self, tickets: Vec<Ticket>) -> Result<String> {
        let _turn = tokio::select! {
            biased;
            () = self.client.closed() => return Err(Error::Cancelled.into()),
            turn = self.slot.turn() => turn?,
        };
        let model = self.slot.image_model().await?;
        spawn_blocking(move || self.make(&model, tickets)).await?
    }

    /// Makes an image for each ticket. Returns the last text, which is sent once the turn is given up.
    fn make(&self, model: &ImageModel, tickets: Vec<Ticket>) -> Result<String> {
        let Self { slot, ask, client } = self;
        let mut request = self.request()?;
        let settings = model.settings(&request)?;
        let mut made = Vec::new();
        for (index, _ticket) in tickets.into_iter().enumerate() {
            if let Some(last) = made.pop_if(|_| ask.stream) {
                client.send(Ok(event(&last))).map_err(|_| Error::Cancelled)?;
            }
            let mut watch = |Progress { stage, done, .. }| {
                if client.is_closed() || slot.is_closed() {
                    return ControlFlow::Break(());
                }
                if ask.progress {
                    let (stage, done) = (stage.to_string(), (index as f64 + done) / ask.n as f64);
                    let news =
                        json!({ "type": "pewter.progress", "index": index, "stage": stage, "done": done });
                    let _ = client.send(Ok(event(&news)));
                }
                ControlFlow::Continue(())
            };
            request.seed = Some(settings.seed.wrapping_add(index as u64));
            let image = slot.vouch(model.generate(&request, &mut watch))?;
            slot.counters.images.fetch_add(1, SeqCst);
            made.push(describe(ask, slot.name(), image)?);
        }
        if ask.stream {
            return Ok(made.iter().map(event).collect());
        }
        let (created, model, size) = (unix_time(), slot.name(), settings.size.to_string());
        let mut whole =
            json!({ "created": created, "model": model, "size": size, "output_format": ask.format });
        whole["data"] = made.into();
        Ok(whole.to_string())
    }
}

/// A stream's event, or else an entry of the answer's `data`.
fn describe(ask: &Ask, model: &str, image: Image) -> Result<Value> {
    let (metadata, settings) = (image.metadata(&ask.request.prompt, model), image.settings);
    let (raster, format) = (Raster::from(image.picture), ask.format);
    let file = if format == "png" { raster.to_png(&metadata) } else { raster.to_jpeg(ask.quality) };
    let encoded = STANDARD.encode(file.map_err(Error::from)?);
    if ask.as_url {
        return Ok(json!({ "url": format!("data:image/{format};base64,{encoded}"), "seed": settings.seed }));
    }
    if !ask.stream {
        return Ok(json!({ "b64_json": encoded, "seed": settings.seed }));
    }
    Ok(json!({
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
    }))
}

fn event(data: &Value) -> String {
    format!("event: {}\ndata: {data}\n\n", data["type"].as_str().unwrap_or_default())
}
