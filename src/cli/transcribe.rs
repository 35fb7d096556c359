use std::ops::ControlFlow;
use std::path::{Path, PathBuf};
use std::time::Instant;

use clap::Args;
use pewter_engine::ModelKind;
use pewter_engine::speech::TranscriptFormat::{self, Srt, Text, Vtt};
use pewter_engine::speech::{
    Progress, Segment, Sound, TranscribeOptions, Transcriber, Transcript, language_name,
};
use serde_json::{Value, json};

use super::atomic_file::AtomicFile;
use super::failure::{Failure, Result, refuse_if};
use super::options::{DeviceOptions, ModelOption, chosen, one_of};
use super::{input, progress, terminal};

/// `None` is JSON.
type Format = Option<TranscriptFormat>;

const FORMATS: &[(&str, Format)] =
    &[("text", Some(Text)), ("srt", Some(Srt)), ("vtt", Some(Vtt)), ("json", None)];

#[derive(Args)]
pub struct Transcribe {
    /// A sound or video file, such as WAV, MP3, FLAC, Ogg or MP4, or - for standard input
    audio: PathBuf,
    #[command(flatten)]
    model: ModelOption,
    /// What is spoken, such as de or German [default: auto]
    #[arg(short, long, value_name = "L")]
    language: Option<String>,
    /// Write English, whatever is spoken
    #[arg(long)]
    translate: bool,
    /// Text to take spellings and style from
    #[arg(long, value_name = "TEXT")]
    prompt: Option<String>,
    /// Which sound track to hear, from 1 [default: the file's default]
    #[arg(long, value_name = "N")]
    track: Option<usize>,
    /// Temperature of the first attempt, from 0 (greedy) to 2
    #[arg(long, value_name = "T", default_value_t = 0.0, allow_negative_numbers = true)]
    temp: f32,
    /// text, srt, vtt or json [default: by the output's extension, or text]
    #[arg(long, value_name = "F", ignore_case = true, hide_possible_values = true, value_parser = one_of(FORMATS))]
    format: Option<Format>,
    /// The same as --format json
    #[arg(long, conflicts_with = "format")]
    json: bool,
    /// Write to this file [default: standard output]
    #[arg(short, long, value_name = "FILE")]
    output: Option<PathBuf>,
    #[command(flatten)]
    devices: DeviceOptions,
}

impl Transcribe {
    pub fn run(self) -> Result {
        let by_extension = || chosen(FORMATS, self.output.as_ref()?.extension()?.to_str()?);
        let format = self.format.or(self.json.then_some(None)).or_else(by_extension).unwrap_or(Some(Text));
        let options = TranscribeOptions {
            language: self.language,
            translate: self.translate,
            prompt: self.prompt,
            temperature: self.temp,
            allow_loss: true,
        };
        options.validate().map_err(Failure::of_request)?;
        let output = self.output.as_deref().filter(|path| path.as_os_str() != "-");
        let place = |path: &Path| path.canonicalize().ok();
        refuse_if(
            place(&self.audio).is_some_and(|audio| output.and_then(place) == Some(audio)),
            "the output is the recording itself; name another file",
        )?;
        // Both are tried before a download or a load.
        let sound = open(&self.audio, self.track)?;
        let mut file = output.map(AtomicFile::create).transpose()?;

        let model =
            Transcriber::load(&self.model.fetch(ModelKind::Speech)?, &self.devices.load_options(), None)?;
        model.check(&sound, &options)?;
        terminal::running_on(model.device());

        let mut write = |text: &str| match &mut file {
            Some(file) => file.write(text.as_bytes()),
            None => terminal::print(text),
        };
        let started = Instant::now();
        let transcript = stream(&model, &sound, &options, format, &mut write)?;
        if format.is_none() {
            write(&format!("{}\n", to_json(&transcript, model.device())))?;
        }
        file.map(AtomicFile::finish).transpose()?;
        let heard = match transcript.language.as_deref().filter(|_| !transcript.segments.is_empty()) {
            Some(code) => format!("language: {}", language_name(code).unwrap_or(code)),
            None => "no speech was found".into(),
        };
        let (seconds, took) = (transcript.seconds, started.elapsed().as_secs_f64());
        terminal::note(&format!("{seconds:.1} s of sound in {took:.1} s; {heard}"));
        transcript.loss.map_or(Ok(()), |loss| Err(loss.into()))
    }
}

fn open(path: &Path, track: Option<usize>) -> pewter_engine::Result<Sound> {
    let sound = match path == input::STDIN {
        true => Sound::from_pipe(&input::name(path), input::stdin())?,
        false => Sound::from_file(path)?,
    };
    let sound = sound.with_track(track);
    sound.check(f64::INFINITY)?;
    Ok(sound)
}

/// Writes each segment as it comes, if there is a `format`.
fn stream(
    model: &Transcriber,
    sound: &Sound,
    options: &TranscribeOptions,
    format: Format,
    write: &mut dyn FnMut(&str) -> Result,
) -> Result<Transcript> {
    let bar = progress::bar("{msg} [{wide_bar}] {pos} / {len} s, {eta} left").with_message("Reading");
    bar.tick();
    let (mut head, mut written, mut failure) = (format.map(TranscriptFormat::head), 0, None);
    let transcript = model.transcribe(sound, options, &mut |Progress { seconds_done, seconds, segments }| {
        let Some(seconds) = seconds else { return ControlFlow::Continue(()) };
        if bar.length().is_none() {
            bar.set_length(seconds.ceil() as u64);
            bar.set_message("Transcribing");
            bar.reset_eta();
        }
        bar.set_position(seconds_done as u64);
        let mut text = head.take().unwrap_or_default().to_owned();
        text.extend(
            (written..segments.len()).filter_map(|index| Some(format?.entry(index, &segments[index]))),
        );
        written = segments.len();
        if !text.is_empty() {
            failure = bar.suspend(|| write(&text)).err();
        }
        if failure.is_some() { ControlFlow::Break(()) } else { ControlFlow::Continue(()) }
    });
    failure.map_or_else(|| Ok(transcript?), Err)
}

fn to_json(transcript: &Transcript, device: &str) -> Value {
    let segment = |Segment { start, end, text, tokens, .. }: &Segment| json!({ "start": start, "end": end, "text": text.trim(), "tokens": tokens });
    json!({
        "text": transcript.text(),
        "language": transcript.language,
        "duration": transcript.seconds,
        "segments": Value::from_iter(transcript.segments.iter().map(segment)),
        "device": device,
    })
}
