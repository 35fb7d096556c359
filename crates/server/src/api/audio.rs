//! `/v1/audio/transcriptions` and `/v1/audio/translations`

use std::ops::ControlFlow;
use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;

use axum::extract::Request;
use axum::http::header;
use axum::response::{IntoResponse, Response};
use pewter_engine::Error;
use pewter_engine::speech::{
    Progress, Segment, Sound, TranscribeOptions, Transcript, TranscriptFormat, language_name,
};
use serde_json::{Value, json};
use tokio::sync::oneshot;
use tokio::task::spawn_blocking;

use crate::body::{self, Files};
use crate::error::Result;
use crate::fields::Fields;
use crate::{App, respond};

const FILE: &str = "file";
/// Fields that would change the answer, each with the value that does not.
const ONLY: [(&str, &str); 4] =
    [("stream", "false"), ("timestamp_granularities", "segment"), ("chunking_strategy", "auto"), ("n", "1")];
const UNSUPPORTED: [&str; 3] = ["include", "known_speaker_names", "known_speaker_references"];

struct Ask {
    model: Option<String>,
    sound: Sound,
    options: TranscribeOptions,
    form: Form,
}

#[derive(Clone, Copy, PartialEq)]
enum Form {
    Json,
    Text,
    VerboseJson,
    Srt,
    Vtt,
}

const FORMS: [(&str, Form); 5] = [
    ("json", Form::Json),
    ("text", Form::Text),
    ("srt", Form::Srt),
    ("vtt", Form::Vtt),
    ("verbose_json", Form::VerboseJson),
];

fn translate(files: &Files, fields: &mut Fields) -> Result<Ask> {
    let file = files.one(FILE)?.ok_or_else(|| fields.missing(FILE))?;
    for (name, only) in ONLY {
        let values = match fields.value(name) {
            Some(Value::Array(values)) => values,
            value => Vec::from_iter(value),
        };
        let mut texts = values.iter().filter_map(Value::as_str);
        if let Some(other) = texts.find(|text| !text.eq_ignore_ascii_case(only)) {
            return Err(fields.unsupported(name, other, only));
        }
    }
    if let Some(name) = UNSUPPORTED.into_iter().find(|name| fields.has(name)) {
        return Err(fields.refuse(name));
    }
    let form = fields.one_of("response_format", &FORMS)?.unwrap_or(Form::Json);
    let temperature = fields.take::<String>("temperature")?.map_or(Ok(0.0), |text| text.trim().parse());
    let options = TranscribeOptions {
        language: fields.take("language")?,
        translate: false,
        prompt: fields.take("prompt")?,
        temperature: temperature.map_err(|_| fields.invalid("temperature", "must be a number"))?,
        allow_loss: false,
    };
    options.validate()?;
    Ok(Ask { model: fields.take("model")?, sound: Sound::from_bytes("the file", file), options, form })
}

pub(super) async fn transcribe(app: Arc<App>, request: Request, into_english: bool) -> Result<Response> {
    let mut ask = body::read_form(request, &[FILE], translate).await?;
    ask.options.translate = into_english;
    let (slot, ask) = (app.models.find(ask.model.as_deref())?.clone(), Arc::new(ask));
    let ticket = slot.admit(1)?;
    // Before the turn, so that a wrong request need not wait, and an unloading in progress can end.
    let (model, checked) = (slot.transcriber().await?, ask.clone());
    let ticket =
        spawn_blocking(move || model.check(&checked.sound, &checked.options).map(|()| ticket)).await??;
    let turn = slot.turn().await?;
    let model = slot.transcriber().await?;
    // The receiver is dropped with the connection.
    let (client, answer) = oneshot::channel();
    let work = spawn_blocking(move || {
        let mut watch = |_: Progress| match client.is_closed() || slot.is_closed() {
            true => ControlFlow::Break(()),
            false => ControlFlow::Continue(()),
        };
        let transcript = slot.vouch(model.transcribe(&ask.sound, &ask.options, &mut watch));
        // First, so that the client's next request finds the place free.
        drop((model, turn, ticket));
        if client.send(transcript.map(|transcript| write(&ask, &transcript))).is_err() {
            slot.counters.cancelled.fetch_add(1, SeqCst);
        }
    });
    work.await?;
    answer.await.map_err(|_| Error::Cancelled)?
}

fn write(ask: &Ask, transcript: &Transcript) -> Response {
    let plain = |kind: &'static str, text: String| ([(header::CONTENT_TYPE, kind)], text).into_response();
    let usage = json!({ "type": "duration", "seconds": transcript.seconds.ceil() as u64 });
    match ask.form {
        Form::Json => respond::json(json!({ "text": transcript.text(), "usage": usage })),
        Form::Text => plain("text/plain; charset=utf-8", transcript.text() + "\n"),
        Form::Srt => plain("text/plain; charset=utf-8", TranscriptFormat::Srt.whole(transcript)),
        Form::Vtt => plain("text/vtt; charset=utf-8", TranscriptFormat::Vtt.whole(transcript)),
        Form::VerboseJson => {
            let translate = ask.options.translate;
            // A translation's language is that of its text.
            let code = if translate { "en" } else { transcript.language.as_deref().unwrap_or_default() };
            respond::json(json!({
                "task": if translate { "translate" } else { "transcribe" },
                "language": language_name(code).unwrap_or(code),
                "duration": transcript.seconds,
                "text": transcript.text(),
                "segments": Vec::from_iter(transcript.segments.iter().enumerate().map(describe)),
                "usage": usage,
            }))
        }
    }
}

fn describe((id, segment): (usize, &Segment)) -> Value {
    json!({
        "id": id,
        "seek": segment.first_frame,
        "start": segment.start,
        "end": segment.end,
        "text": segment.text,
        "tokens": segment.tokens,
        "temperature": segment.scores.temperature,
        "avg_logprob": segment.scores.mean_logprob,
        "compression_ratio": segment.scores.compression_ratio,
        "no_speech_prob": segment.scores.no_speech_probability,
    })
}
