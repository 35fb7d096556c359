//! Prompts with pictures, against transformers through `tools/reference/oracle_pictures.py`.

use std::fs;
use std::num::NonZeroUsize;
use std::path::{Path, PathBuf};

use pewter_engine::{
    Attachment, Chat, LoadOptions, MediaKind, Piece, Prompt, Request, TextModel, TextOptions,
};
use pewter_runtime::Tier;
use pewter_testing::fixture;
use serde_json::{Value, json};
use tempfile::TempDir;

use crate::Device;
use crate::ollama::manifest;
use crate::reference::Reference;

pub const FAMILIES: [&str; 3] = ["qwen3_5", "gemma4", "idefics3"];
/// Those in `fixtures/families` that have a tower. A software rasteriser runs none: the op harness has their ops.
const OTHER_FAMILIES: [&str; 7] =
    ["gemma3", "ministral3", "qwen3_vl", "gemma4_unified", "gemma4_moe", "qwen3_vl_moe", "qwen3_5_moe"];
const QUESTION: &str = "What do the two pictures have in common, and where do they differ?";

pub fn attach(path: &Path) -> Attachment {
    let name = path.file_name().unwrap().to_string_lossy().into();
    Attachment { kind: MediaKind::Picture, name, bytes: fs::read(path).unwrap().into() }
}

pub fn picture(name: &str) -> Attachment {
    attach(&fixture("pictures").join(name))
}

/// A GIF that claims a size, and has one pixel of it.
pub fn blank(height: u16, width: u16) -> Attachment {
    let rest = b"\x80\0\0\0\0\0\xff\xff\xff,\0\0\0\0\x01\0\x01\0\0\x02\x02\x44\x01\0;";
    let bytes = [&b"GIF89a"[..], &width.to_le_bytes(), &height.to_le_bytes(), rest].concat();
    Attachment { kind: MediaKind::Picture, name: "blank.gif".into(), bytes: bytes.into() }
}

/// A greedy request of one message.
pub fn ask(attachments: &[Attachment], question: &str) -> Request {
    let mut parts = vec![json!({"type": "image"}); attachments.len()];
    parts.push(json!({"type": "text", "text": question}));
    let mut chat = Chat::default();
    chat.messages.push(json!({"role": "user", "content": parts}));
    let mut request = Request { attachments: attachments.to_vec(), ..Request::new(Prompt::Chat(chat)) };
    (request.max_tokens, request.sampling.temperature) = (Some(16), Some(0.0));
    request
}

pub fn gguf(family: &str) -> PathBuf {
    fixture(&format!("gguf/{family}/{family}-q8_0.gguf"))
}

/// A folder with the files of `folder`.
pub fn copy_of(folder: &Path) -> TempDir {
    let copy = TempDir::new().unwrap();
    for file in folder.read_dir().unwrap().map(|entry| entry.unwrap().path()).filter(|path| path.is_file()) {
        let (from, to) = (file.canonicalize().unwrap(), copy.path().join(file.file_name().unwrap()));
        // Weights are never changed, and may be large.
        if file.extension().is_none_or(|kind| kind != "safetensors") || fs::hard_link(&from, &to).is_err() {
            fs::write(to, fs::read(from).unwrap()).unwrap();
        }
    }
    copy
}

pub fn edit_json(path: &Path, edit: impl FnOnce(&mut Value)) {
    let mut json = pewter_formats::read_json(path).unwrap();
    edit(&mut json);
    fs::write(path, json.to_string()).unwrap();
}

/// An mmproj file implies the published processor, where the small checkpoints have settings of their own.
fn published(family: &str) -> String {
    if family == "idefics3" { family.into() } else { format!("{family}-published") }
}

impl Device {
    pub fn load(&self, path: &Path) -> TextModel {
        let mmproj = Some(path.with_extension("mmproj")).filter(|mmproj| path.is_file() && mmproj.exists());
        // The converter stores only the real vocabularies rightly.
        let tokenizer = mmproj.is_some().then(|| path.with_extension("").join("tokenizer.json"));
        let options = LoadOptions { runtime: self.options.clone(), mmproj, ..Default::default() };
        TextModel::load(path, &options, &TextOptions { tokenizer, chat_template: None }).unwrap()
    }

    /// Holds a request's logits against `reference`: alone, and in steps of `shared_step` tokens beside `others`.
    pub fn check_attached(
        &self,
        path: &Path,
        reference: &str,
        request: &Request,
        (others, shared_step): ([Request; 2], usize),
        failures: &mut Vec<String>,
    ) {
        let (model, expected) = (self.load(path), Reference::read(reference));
        let (engine, tokens) = (model.engine(), &expected.tokens);
        let prompt = model.prompt_tokens(request).unwrap();
        // Ollama's Qwen3.5 has the published chat format, which goes on to open the reasoning.
        let opened = if path == manifest("qwen3_5") { 2 } else { 0 };
        assert_eq!(&prompt[..prompt.len() - opened], tokens, "{reference}");
        let media_embeddings = model.media_embeddings(tokens, &request.attachments).unwrap();
        let logits = |step: usize| {
            let rows =
                engine.logit_rows(tokens, 0..tokens.len(), NonZeroUsize::new(step), media_embeddings.clone());
            Vec::from_iter(rows.unwrap().flat_map(Result::unwrap))
        };
        // A reply that nobody reads still takes its part in the next steps.
        let beside_others = || {
            let _others = others.map(|request| model.generate(&request).unwrap());
            logits(shared_step)
        };
        let is_quantized = path.is_file() || reference.starts_with("mlx");
        let mut runs = vec![("all at once", logits(tokens.len())), ("beside others", beside_others())];
        // An mmproj file gives a picture hundreds of tokens.
        if !(self.is_software && is_quantized && reference.ends_with("-pictures")) {
            runs.push(("token by token", logits(1)));
        }
        for (manner, logits) in runs {
            let errors = expected.compare(&logits, engine.vocabulary());
            let name = path.strip_prefix(fixture("")).unwrap().display().to_string();
            let line = format!("{:8} {name:34} {manner:14} {errors}", self.label);
            println!("{line}");
            failures.extend((!errors.are_within_limits(is_quantized)).then_some(line));
        }
    }

    fn check_pictures(&self, path: &Path, reference: &str, failures: &mut Vec<String>) {
        let request = ask(&[picture("wide.png"), picture("tall.webp")], QUESTION);
        let others = [ask(&[picture("flipped.png")], "Why?"), ask(&[], QUESTION)];
        self.check_attached(path, &format!("{reference}-pictures"), &request, (others, 100), failures);
    }

    fn check_all_pictures(&self) {
        let mut failures = Vec::new();
        for family in FAMILIES {
            if !self.runs(family) {
                continue;
            }
            self.check_pictures(&fixture(family), family, &mut failures);
            self.check_pictures(&gguf(family), &published(family), &mut failures);
            if family != "idefics3" && !self.is_software {
                self.check_pictures(&fixture("mlx").join(family), &format!("mlx-{family}"), &mut failures);
            }
        }
        for family in OTHER_FAMILIES.into_iter().filter(|_| self.runs_everything()) {
            let folder = fixture("families").join(family);
            self.check_pictures(&folder, family, &mut failures);
            self.check_pictures(
                &folder.with_extension("gguf"),
                &format!("{family}-published"),
                &mut failures,
            );
        }
        assert!(failures.is_empty(), "outside the limits:\n{}", failures.join("\n"));
    }
}

#[test]
fn cpu() {
    Device::cpu().check_all_pictures();
}

#[test]
fn a_recording_for_gemma_4_12b() {
    let mut request =
        ask(&[Attachment { kind: MediaKind::Sound, ..attach(&fixture("attachments/chirp.wav")) }], "Hi");
    if let Prompt::Chat(chat) = &mut request.prompt {
        chat.messages[0]["content"][0]["type"] = "audio".into();
    }
    let mut failures = Vec::new();
    for file in ["gemma4_unified", "gemma4_unified.gguf"] {
        let (path, others) = (fixture("families").join(file), [ask(&[], "Why?"), ask(&[], QUESTION)]);
        Device::cpu().check_attached(&path, "gemma4_unified-sound", &request, (others, 40), &mut failures);
    }
    assert!(failures.is_empty(), "outside the limits:\n{}", failures.join("\n"));
}

#[test]
fn ollamas_towers() {
    let mut failures = Vec::new();
    // Its file records the sizes of pictures for Qwen3.5 only.
    for (family, reference) in [("qwen3_5", "qwen3_5"), ("gemma4", "gemma4-published")] {
        Device::cpu().check_pictures(&manifest(family), reference, &mut failures);
    }
    let recordings = ["hello.flac", "formats/s16.wav"]
        .map(|name| Attachment { kind: MediaKind::Sound, ..attach(&fixture("sound").join(name)) });
    let mut request = ask(&recordings, "What is said in these two recordings?");
    if let Prompt::Chat(chat) = &mut request.prompt {
        (0..2).for_each(|index| chat.messages[0]["content"][index]["type"] = "audio".into());
    }
    let others = [ask(&[], "Why?"), ask(&[], QUESTION)];
    Device::cpu().check_attached(&manifest("gemma4"), "gemma4-sound", &request, (others, 40), &mut failures);
    assert!(failures.is_empty(), "outside the limits:\n{}", failures.join("\n"));
}

#[test]
fn gpu_portable() {
    Device::gpu(Tier::Portable).inspect(Device::check_all_pictures);
}

#[test]
fn gpu_subgroup() {
    Device::gpu(Tier::Subgroup).inspect(Device::check_all_pictures);
}

#[test]
fn gpu_matrix() {
    Device::gpu(Tier::Matrix).inspect(Device::check_all_pictures);
}

#[test]
fn a_picture_of_any_size_gets_its_processors_tokens() {
    let recorded = pewter_formats::read_json(&fixture("pictures/processors.json")).unwrap();
    let forms = FAMILIES
        .into_iter()
        .flat_map(|family| [(fixture(family), family.into()), (gguf(family), published(family))]);
    for (path, form) in forms {
        let options = LoadOptions {
            runtime: Device::cpu().options,
            context: NonZeroUsize::new(16_384),
            ..Default::default()
        };
        let model = TextModel::load(&path, &options, &TextOptions::default()).unwrap();
        let cases = recorded["tokens"][&form].as_array().unwrap();
        assert_eq!(cases.len(), 9);
        for case in cases {
            let [height, width] = serde_json::from_value(case["size"].clone()).unwrap();
            let runs: Vec<(u32, usize)> = serde_json::from_value(case["tokens"].clone()).unwrap();
            let expected = Vec::from_iter(runs.into_iter().flat_map(|(token, count)| vec![token; count]));
            let request = ask(&[blank(height, width)], "Hi");
            assert_eq!(model.count_tokens(&request).unwrap(), expected.len(), "{form} at {width}x{height}");
            assert_eq!(model.prompt_tokens(&request).unwrap(), expected, "{form} at {width}x{height}");
        }
    }
}

#[test]
fn real_smolvlm_answers_as_transformers_does() {
    check_real_smolvlm(false);
}

#[test]
#[ignore = "takes half a minute"]
fn real_smolvlm_reads_a_picture_of_several_tiles() {
    check_real_smolvlm(true);
}

fn check_real_smolvlm(has_tiles: bool) {
    let Some((published, photos)) = pewter_testing::data("smolvlm").zip(pewter_testing::data("photos"))
    else {
        return;
    };
    let (folder, recorded) = (copy_of(&published), fixture("pictures/smolvlm.json"));
    let recorded = pewter_formats::read_json(&recorded).unwrap();
    for case in
        recorded["answers"].as_array().unwrap().iter().filter(|case| (case["side"] != 512) == has_tiles)
    {
        let settings = folder.path().join("preprocessor_config.json");
        edit_json(&settings, |settings| settings["size"]["longest_edge"] = case["side"].clone());
        let name = case["file"].as_str().unwrap();
        let picture = if photos.join(name).exists() { attach(&photos.join(name)) } else { picture(name) };
        let request = ask(&[picture], case["question"].as_str().unwrap());
        let reply = Device::cpu().load(folder.path()).generate(&request).unwrap();
        assert_eq!(reply.prompt_tokens(), case["prompt"], "{name}");
        let answer = String::from_iter(reply.map(|piece| match piece.unwrap() {
            Piece::Text(text) => text,
            other => panic!("{other:?}"),
        }));
        println!("{name}:{answer}");
        assert_eq!(answer.trim(), case["answer"].as_str().unwrap().trim());
    }
}
