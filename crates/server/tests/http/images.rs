//! Images by small models with random weights. Each must be the one that the engine makes when it is called
//! directly, which the engine's own tests compare with diffusers.

use std::ops::ControlFlow;
use std::time::Duration;

use base64::Engine as _;
use base64::engine::general_purpose::STANDARD;
use pewter_engine::LoadOptions;
use pewter_engine::image::{ImageModel, ImageRequest, MAX_STEPS, Picture, Raster, Size};
use pewter_server::{Config, Model, Server};
use pewter_testing::{fixture, image_model};
use serde_json::{Value, json};

use crate::client::{Answer, CHAT, Running, chat, config, events, model, wait_until};

const GENERATIONS: &str = "/v1/images/generations";
const EDITS: &str = "/v1/images/edits";
const FLUX: &str = "flux2-klein";
const Z_IMAGE: &str = "z-image";

fn painter(name: &str) -> Model {
    Model { name: name.into(), path: image_model(name), ..model("llama") }
}

fn serving(names: &[&str]) -> Config {
    Config { models: names.iter().map(|name| painter(name)).collect(), ..config() }
}

/// The request that [`asking`] stands for.
fn request() -> ImageRequest {
    let size = Some(Size { width: 112, height: 80 });
    ImageRequest { prompt: "rocks".into(), size, steps: Some(2), seed: Some(7), ..ImageRequest::default() }
}

fn asking(fields: Value) -> Value {
    let mut request = json!({ "prompt": "rocks", "size": "112x80", "steps": 2, "seed": 7 });
    request.as_object_mut().unwrap().extend(fields.as_object().unwrap().clone());
    request
}

/// Far longer than any test waits.
fn endless(stream: bool) -> Value {
    asking(json!({ "size": "1024x1024", "steps": MAX_STEPS, "stream": stream }))
}

/// `fields` are `name=value`, parted by spaces, and replace those of [`asking`].
fn edit(server: &Running, files: &[(&str, &[u8])], fields: &str) -> Answer {
    let fields = format!("prompt=rocks size=112x80 steps=2 seed=7 {fields}");
    server.start_form(EDITS, files, &fields).answer()
}

fn direct(model: &Model, request: &ImageRequest) -> Picture {
    let load = LoadOptions { runtime: model.load.runtime.clone(), ..LoadOptions::default() };
    let model = ImageModel::load(&model.path, &load, &model.parts).unwrap();
    model.generate(request, &mut |_| ControlFlow::Continue(())).unwrap().picture
}

fn file(name: &str) -> Vec<u8> {
    std::fs::read(fixture("images").join(name)).unwrap()
}

fn data_url(bytes: &[u8]) -> String {
    format!("data:image/png;base64,{}", STANDARD.encode(bytes))
}

fn picture(bytes: &[u8]) -> Picture {
    Picture::decode("a test's picture", bytes).unwrap()
}

fn bytes(entry: &Value) -> Vec<u8> {
    STANDARD.decode(entry["b64_json"].as_str().unwrap()).unwrap()
}

#[track_caller]
fn only(answer: Answer) -> Picture {
    picture(&bytes(&answer.ok()["data"][0]))
}

#[test]
fn each_image_is_what_the_engine_makes_of_its_seed() {
    let server = Running::new(&serving(&[FLUX]));
    let harmless =
        json!({ "n": 2, "model": "any", "quality": "standard", "background": "auto", "user": "u" });
    let answer = server.post(GENERATIONS, &asking(harmless)).ok();
    assert_eq!([&answer["size"], &answer["output_format"], &answer["model"]], ["112x80", "png", FLUX]);
    for (index, seed) in [(0, 7), (1, 8)] {
        let (entry, expected) = (&answer["data"][index], ImageRequest { seed: Some(seed), ..request() });
        assert_eq!(entry["seed"], seed);
        assert!(picture(&bytes(entry)) == direct(&painter(FLUX), &expected));
        let text = String::from_utf8_lossy(&bytes(entry)).into_owned();
        assert!(text.contains("rocks") && text.contains(FLUX));
    }
    assert_eq!(server.metric("images_total"), 2);

    let drawn = server.post(GENERATIONS, &asking(json!({ "seed": -1 }))).ok()["data"][0].take();
    let again = server.post(GENERATIONS, &asking(json!({ "seed": drawn["seed"], "response_format": "url" })));
    let url = again.ok()["data"][0]["url"].take();
    let encoded = url.as_str().unwrap().strip_prefix("data:image/png;base64,").unwrap();
    assert!(picture(&STANDARD.decode(encoded).unwrap()) == picture(&bytes(&drawn)));

    let [coarse, fine] = [0, 100].map(|level| {
        let request = asking(json!({ "output_format": "jpeg", "output_compression": level }));
        bytes(&server.post(GENERATIONS, &request).ok()["data"][0])
    });
    assert!(coarse.starts_with(b"\xff\xd8") && coarse.len() < fine.len());
}

#[test]
fn guidance_and_a_negative_prompt_reach_the_model() {
    let name = "flux2-klein-base";
    let server = Running::new(&serving(&[name]));
    let answer = server.post(GENERATIONS, &asking(json!({ "guidance": 2.5, "negative_prompt": "moss" })));
    let expected = ImageRequest { guidance: Some(2.5), negative_prompt: Some("moss".into()), ..request() };
    assert!(only(answer) == direct(&painter(name), &expected));
}

#[test]
fn each_picture_of_an_edit_gets_its_part() {
    let server = Running::new(&serving(&[FLUX, Z_IMAGE]));
    let [first, second, mask] = ["init.png", "input-0.png", "mask.png"].map(file);
    let (one, two) = ([("image", &first[..])], [("image[]", &first[..]), ("image[]", &second[..])]);
    let masked = [two[0], two[1], ("mask", &mask[..])];
    let from_first = ImageRequest { init: Some(picture(&first)), ..request() };
    let as_references = ImageRequest { references: vec![picture(&first), picture(&second)], ..request() };
    let inpainted =
        ImageRequest { mask: Some(picture(&mask)), references: vec![picture(&second)], ..from_first.clone() };
    for (name, files, fields, expected) in [
        (FLUX, &two[..], "", &as_references),
        (FLUX, &one, "strength=0.5", &ImageRequest { strength: Some(0.5), ..from_first.clone() }),
        (FLUX, &masked, "", &inpainted),
        (Z_IMAGE, &one, "", &from_first),
    ] {
        let answer = edit(&server, files, &format!("model={name} {fields}"));
        assert!(only(answer) == direct(&painter(name), expected), "{name}, {} files {fields}", files.len());
    }

    // OpenAI's mask is transparent where that one is white, whatever its colours.
    let alpha = Some(picture(&mask).grey().iter().map(|level| 255 - level).collect());
    let size = picture(&mask).size();
    let black = Picture::from_grey(size, &vec![0; size[0] * size[1]]).unwrap();
    let cut_out = Raster { colours: black, alpha }.to_png(&[]).unwrap();
    let opaque =
        Raster { colours: picture(&mask), alpha: Some(vec![255; size[0] * size[1]]) }.to_png(&[]).unwrap();
    let images = [&first, &second].map(|file| json!({ "image_url": data_url(file) }));
    let expected = direct(&painter(FLUX), &inpainted);
    for mask in [json!({ "image_url": data_url(&cut_out) }), data_url(&opaque).into()] {
        let request = asking(json!({ "model": FLUX, "images": images, "mask": mask }));
        assert!(only(server.post(EDITS, &request)) == expected);
    }
    edit(&server, &two, "model=z-image").error(400);
}

#[test]
fn a_stream_has_each_image_and_progress_only_if_asked() {
    let server = Running::new(&serving(&[FLUX]));
    let whole = server.post(GENERATIONS, &asking(json!({ "n": 2 }))).ok();
    let plain = server.post(GENERATIONS, &asking(json!({ "n": 2, "stream": true, "partial_images": 2 })));
    assert_eq!(plain.header("content-type"), Some("text/event-stream"));
    let plain = events(&plain.body);
    assert_eq!(Vec::from_iter(plain.iter().map(|event| &event["type"])), ["image_generation.completed"; 2]);
    for (index, event) in plain.iter().enumerate() {
        assert!(picture(&bytes(event)) == picture(&bytes(&whole["data"][index])));
    }

    let mut told =
        events(&edit(&server, &[("image", &file("init.png"))], "n=2 stream=true progress=true").body);
    assert_eq!(told.last().unwrap()["type"], "image_edit.completed");
    told.retain(|event| event["type"] == "pewter.progress");
    assert!(told.iter().map(|event| event["done"].as_f64().unwrap()).is_sorted());
    for event in &told {
        let start = event["index"].as_f64().unwrap() / 2.0;
        assert!((start..=start + 0.5).contains(&event["done"].as_f64().unwrap()), "{event}");
    }
    assert_eq!(told.last().unwrap()["index"], 1);
}

#[test]
fn a_wrong_request_is_refused_without_waiting_for_a_turn() {
    let server = Running::new(&serving(&[FLUX]));
    let _busy = server.start(GENERATIONS, &endless(false));
    server.wait_for("replies_running", 1);
    for (name, value, code) in [
        ("prompt", json!(null), "missing_required_parameter"),
        ("prompt", json!("a".repeat(32_001)), "invalid_value"),
        ("n", json!(11), "invalid_value"),
        ("steps", json!(0), "invalid_value"),
        ("seed", json!(-2), "invalid_value"),
        ("size", json!("large"), "unsupported_value"),
        ("quality", json!("hd"), "unsupported_value"),
        ("background", json!("transparent"), "unsupported_value"),
        ("output_format", json!("webp"), "unsupported_value"),
        ("output_compression", json!(101), "invalid_value"),
        ("complexity", json!("high"), "unsupported_parameter"),
        ("num_inference_steps", json!(4), "unsupported_parameter"),
        ("strength", json!(0.5), "invalid_value"),
        ("progress", json!(true), "invalid_value"),
    ] {
        let error = server.post(GENERATIONS, &asking(json!({ name: value }))).error(400);
        assert_eq!([&error["code"], &error["param"]], [code, name], "{error}");
    }
    // These are the model's to refuse.
    for fields in [
        json!({ "size": "100x80" }),
        json!({ "size": "8192x8192", "stream": true }),
        json!({ "prompt": "rocks ".repeat(2000) }),
        json!({ "negative_prompt": "moss" }),
    ] {
        server.post(GENERATIONS, &asking(fields)).error(400);
    }

    let init = file("init.png");
    let image = ("image", &init[..]);
    let mut huge = Raster::from(Picture::from_grey([8, 8], &[0; 64]).unwrap()).to_jpeg(50).unwrap();
    let frame = huge.windows(2).position(|marker| marker == [0xff, 0xc0]).unwrap();
    huge[frame + 5..][..4].copy_from_slice(&[10_000_u16.to_be_bytes(); 2].concat());
    // Decoding would find it damaged, so the limits must be met before that.
    let cut = ("image", &init[..init.len() / 2]);
    for (answer, message) in [
        (edit(&server, &[cut, ("image", &huge), ("mask", &huge)], ""), "more than 150 million pixels"),
        (edit(&server, &[cut], "size=8192x8192"), "up to 4096"),
        (edit(&server, &[], ""), "`image` is missing"),
        (edit(&server, &[image, ("image", b"text")], ""), "`image[1]` is not a picture"),
        (edit(&server, &[image, ("mask", &init[..init.len() / 2])], ""), "`mask` is a damaged picture"),
        (edit(&server, &[image, ("mask", &init), ("mask", &init)], ""), "`mask` is there twice"),
        (edit(&server, &[image, ("markup", &init)], ""), "`markup` is not supported"),
        (edit(&server, &[image; 12], ""), "has 12 pictures"),
        (edit(&server, &[image], "n=two"), "`n` is wrong"),
        (edit(&server, &[image], "strength=2"), "strength"),
        (server.post(EDITS, &asking(json!({ "image": "init.png" }))), "opens no file"),
        (server.post(EDITS, &asking(json!({ "images": [{ "file_id": "f" }] }))), "`images[0].file_id`"),
    ] {
        let error = answer.error(400);
        assert!(error["message"].as_str().unwrap().contains(message), "{error}");
    }
    assert_eq!(server.metric("replies_queued"), 0);
}

#[test]
fn each_model_serves_only_its_own_routes() {
    let models = vec![model("llama"), painter(FLUX), painter(Z_IMAGE)];
    let server = Running::new(&Config { models, ..config() });
    assert_eq!(server.post(GENERATIONS, &asking(json!({ "model": "llama" }))).error(400)["param"], "model");
    for (path, request) in
        [(CHAT, chat(json!({ "model": FLUX }))), ("/v1/embeddings", json!({ "model": FLUX, "input": "a" }))]
    {
        let error = server.post(path, &request).error(400);
        assert!(error["message"].as_str().unwrap().contains(GENERATIONS), "{error}");
    }
    let models = server.get("/v1/models", &[]).ok();
    let can = |name: &str| [0, 1, 2].map(|index| models["data"][index]["capabilities"][name] == true);
    assert_eq!(
        [can("image_generation"), can("image_references")],
        [[false, true, true], [false, true, false]]
    );
    assert_eq!([can("chat"), can("completion"), can("embeddings")], [[true, false, false]; 3]);

    let refusal = Server::open(&serving(&["esrgan-x4"])).err().unwrap().to_string();
    assert!(refusal.contains("esrgan-x4: it is an upscaler"), "{refusal}");
}

#[test]
fn images_queue_and_end_with_their_clients() {
    let server = Running::new(&Config { queue: 2, ..serving(&[FLUX]) });
    for (stream, cancelled) in [(false, 0), (true, 2)] {
        let running = server.start(GENERATIONS, &endless(stream));
        server.wait_for("replies_running", 1);
        let mut leaving = server.start(GENERATIONS, &endless(true));
        assert_eq!(leaving.head().status, 200);
        let waiting = server.start(GENERATIONS, &asking(json!({})));
        server.wait_for("replies_queued", 2);
        assert_eq!(server.post(GENERATIONS, &asking(json!({}))).error(429)["code"], "queue_full");
        drop(leaving);
        server.wait_for("replies_cancelled_total", cancelled + 1);
        drop(running);
        waiting.answer().ok();
        server.wait_for("replies_cancelled_total", cancelled + 2);
    }
    assert_eq!(server.metric("images_total"), 2);

    let mut cut = server.start(GENERATIONS, &endless(true));
    assert_eq!(cut.head().status, 200);
    (0..2).for_each(|_| server.stopper.stop());
    assert_eq!(events(&cut.rest()).pop().unwrap()["error"]["code"], "server_stopping");
}

#[test]
fn a_model_in_separate_files_is_guarded_unloaded_and_loaded_again() {
    let folder = image_model("flux2-klein-files");
    let part = |name: &str| Some(folder.join(name));
    let mut model = Model { path: folder.join("flux-2-klein-Q8_0.gguf"), ..painter(FLUX) };
    model.parts.text_encoder = part("Qwen3-Q8_0.gguf");
    model.parts.vae = part("vae.safetensors");
    model.parts.tokenizer = part("tokenizer.json");
    let (api_key, idle_unload) = (Some("key".into()), Some(Duration::from_millis(50)));
    let server = Running::new(&Config { models: vec![model.clone()], api_key, idle_unload, ..config() });
    for path in [GENERATIONS, EDITS] {
        assert_eq!(server.post(path, &asking(json!({}))).error(401)["code"], "invalid_api_key");
    }
    let key = ["x-api-key: key"];
    wait_until("it is unloaded", || server.get("/v1/models", &key).ok()["data"][0]["loaded"] == false);
    let call = server.send(&format!("POST {GENERATIONS}"), &key, &asking(json!({})).to_string());
    assert!(only(call.answer()) == direct(&model, &request()));
}
