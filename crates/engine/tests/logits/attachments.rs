//! What surrounds a tower: the prefix cache, refusals, mmproj files and memory.

use std::fs;
use std::num::NonZeroUsize;
use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};

use pewter_engine::{
    Attachment, Bytes, DeviceError, Error, Length, LoadOptions, MediaKind, Prompt, Request, TextModel,
    TextOptions,
};
use pewter_runtime::{Devices, Event, Faults, Network, Options, Tier};
use pewter_testing::fixture;

use crate::pictures::{FAMILIES, ask, attach, blank, copy_of, edit_json, gguf, picture};
use crate::{Device, software_tier};

const MIB: u64 = 1 << 20;

fn on_cpu(path: &Path) -> TextModel {
    Device::cpu().load(path)
}

fn load(path: &Path, options: LoadOptions) -> Result<TextModel, Error> {
    TextModel::load(path, &options, &TextOptions::default())
}

fn with_mmproj(model: &Path, mmproj: &Path) -> Result<TextModel, Error> {
    load(
        model,
        LoadOptions { runtime: Device::cpu().options, mmproj: Some(mmproj.into()), ..Default::default() },
    )
}

#[track_caller]
fn assert_refused<T>(result: Result<T, Error>, part: &str) {
    let message = result.err().expect("it should be refused").to_string();
    assert!(message.contains(part), "{message:?} should mention {part:?}");
}

/// How many of the prompt's tokens were cached, and the log probability of the reply.
fn outcome(model: &TextModel, request: &Request) -> (usize, f32) {
    let mut reply = model.generate(&Request { logprobs: Some(0), ..request.clone() }).unwrap();
    reply.by_ref().for_each(|piece| drop(piece.unwrap()));
    (reply.cached_tokens(), reply.take_logprobs().iter().map(|token| token.chosen.logprob).sum())
}

#[test]
fn the_prefix_cache_tells_pictures_behind_the_same_tokens_apart() {
    for family in FAMILIES {
        let (model, question) = (on_cpu(&fixture(family)), "And what is this? ".repeat(12));
        let [first, second] = ["tall.webp", "flipped.png"].map(|name| ask(&[picture(name)], &question));
        assert_eq!(model.prompt_tokens(&first).unwrap(), model.prompt_tokens(&second).unwrap());
        let (fresh, other, again) =
            (outcome(&model, &first), outcome(&model, &second), outcome(&model, &first));
        assert_eq!(other, outcome(&on_cpu(&fixture(family)), &second), "{family}");
        assert!(other.0 == 0 && (other.1 - fresh.1).abs() > 1e-2, "{family}: {fresh:?} {other:?}");
        assert!(again.0 >= 64 && (again.1 - fresh.1).abs() < 1e-2, "{family}: {fresh:?} {again:?}");
    }
}

#[test]
fn a_placeholders_spelling_in_a_message_is_text() {
    for (family, spelling) in FAMILIES.into_iter().zip(["<|image_pad|>", "<|image|>", "<image>"]) {
        let model = on_cpu(&fixture(family));
        let count = |pictures: &[Attachment], text: &str| model.count_tokens(&ask(pictures, text)).unwrap();
        let spelled = count(&[], spelling) - count(&[], "");
        assert!(spelled > 3, "{family}");
        assert_eq!(count(&[blank(9, 9)], spelling), count(&[blank(9, 9)], "") + spelled, "{family}");
    }
}

#[test]
fn a_template_that_knows_only_text_gets_the_models_own_markers() {
    let file = tempfile::NamedTempFile::new().unwrap();
    for (family, marker) in
        [("qwen3_5", "<|vision_start|><|image_pad|><|vision_end|>"), ("gemma4", "<|image|>")]
    {
        let with = |template: &str| {
            fs::write(&file, template).unwrap();
            let text = TextOptions { chat_template: Some(file.path().into()), ..Default::default() };
            let options = LoadOptions { runtime: Device::cpu().options, ..Default::default() };
            TextModel::load(&fixture(family), &options, &text).unwrap()
        };
        // The question spells a marker too, which must stay text.
        let request = ask(&[blank(9, 9)], marker);
        let knowing = format!("Q:{marker}{{{{ messages[0].content[1].text }}}}");
        let expected = with(&knowing).prompt_tokens(&request).unwrap();
        // The first fails on a list, and the second would print it.
        for template in ["{{ 'Q:' + messages[0].content }}", "Q:{{ messages[0].content }}"] {
            assert_eq!(with(template).prompt_tokens(&request).unwrap(), expected, "{family}: {template}");
        }
        let refusing =
            with("{% if messages[0].content is not string %}{{ raise_exception('Words only') }}{% endif %}");
        assert_refused(refusing.prompt_tokens(&request), "Words only");
    }
}

#[test]
fn places_and_attachments_must_agree() {
    let model = on_cpu(&fixture("idefics3"));
    let one = ask(&[picture("tall.webp")], "Hi");
    for count in [0, 2] {
        let request = Request { attachments: vec![picture("tall.webp"); count], ..one.clone() };
        let message = format!("attached number {count}, but the prompt's places for them (<image>) number 1");
        assert_refused(model.generate(&request), &message);
    }
    let raw = Request { prompt: Prompt::Raw("<image>Hi".into()), ..one.clone() };
    assert!(model.generate(&raw).unwrap().prompt_tokens() > 7 * 16);
    assert_refused(model.generate(&ask(&vec![blank(1, 1); 1001], "Hi")), "a prompt may have 1000");

    let mut tokens = model.prompt_tokens(&one).unwrap();
    assert_eq!(model.media_embeddings(&tokens, &one.attachments).unwrap().len(), 7);
    assert_refused(model.media_embeddings(&tokens, &[picture("wide.png")]), "but the tokens hold 112");
    assert_refused(model.media_embeddings(&tokens, &[picture("sign.png")]), "but the tokens hold 112");
    tokens.insert(tokens.iter().position(|&token| token == 4).unwrap() + 1, 99);
    assert_refused(model.media_embeddings(&tokens, &one.attachments), "need runs of [16, 16");
}

#[test]
fn a_model_says_what_it_does_not_take() {
    let request = ask(&[picture("tall.webp")], "Hi");
    let text_only = on_cpu(&fixture("llama"));
    assert!(!text_only.capabilities().pictures);
    assert_refused(text_only.generate(&request), "this model takes no pictures");

    let model = on_cpu(&fixture("qwen3_5"));
    assert!(model.capabilities().pictures && !model.capabilities().sound);
    let recording = Attachment { kind: MediaKind::Sound, ..picture("tall.webp") };
    assert_refused(model.generate(&ask(&[recording], "Hi")), "this model takes no recordings");
    assert_refused(model.generate(&ask(&[blank(2, 401)], "Hi")), "over 200 times as long");
}

#[test]
fn the_context_is_checked_before_a_picture_is_decoded() {
    let mut cut = picture("wide.png");
    cut.bytes = cut.bytes[..1000].into();
    let request = ask(&[cut], "Hi");
    let options =
        LoadOptions { runtime: Device::cpu().options, context: NonZeroUsize::new(128), ..Default::default() };
    let refusal = load(&fixture("idefics3"), options).unwrap().generate(&request).err();
    assert!(
        matches!(refusal, Some(Error::ContextExceeded { length: Length::Tokens(161..), .. })),
        "{refusal:?}"
    );
    assert_refused(on_cpu(&fixture("idefics3")).generate(&request), "wide.png is a damaged picture");
}

#[test]
fn a_fault_in_a_towers_settings_leaves_text_working() {
    let set = |file: &str, path: &str, value: serde_json::Value| {
        let folder = copy_of(&fixture("idefics3"));
        edit_json(&folder.path().join(file), |json| *json.pointer_mut(path).unwrap() = value);
        folder
    };
    let without = copy_of(&fixture("idefics3"));
    fs::remove_file(without.path().join("preprocessor_config.json")).unwrap();
    for (folder, message) in [
        (without, "has no preprocessor_config.json"),
        (set("preprocessor_config.json", "/resample", 0.into()), "the filter 0"),
        (set("config.json", "/vision_config/patch_size", 0.into()), "make no sense"),
        (set("config.json", "/vision_config/hidden_act", "relu".into()), "the activation \"relu\""),
        (set("config.json", "/vision_config/num_hidden_layers", 3.into()), "lacks the tensor"),
    ] {
        let model = on_cpu(folder.path());
        assert_refused(model.generate(&ask(&[picture("tall.webp")], "Hi")), message);
        assert!(outcome(&model, &ask(&[], "Hi")).1 < 0.0);
    }
}

#[test]
fn an_mmproj_file_is_named_or_found_beside_the_model() {
    let (folder, own) = (tempfile::tempdir().unwrap(), fixture("gguf/idefics3/mmproj-idefics3-f16.gguf"));
    let (model, bytes) = (folder.path().join("model.gguf"), fs::read(&own).unwrap());
    fs::copy(gguf("idefics3"), &model).unwrap();
    let finds = || on_cpu(&model).count_tokens(&ask(&[picture("tall.webp")], "Hi"));
    let put = |name: &str, title: &[u8; 8]| {
        let (mut bytes, at) = (bytes.clone(), bytes.windows(8).position(|text| text == b"Idefics3").unwrap());
        bytes[at..at + 8].copy_from_slice(title);
        fs::write(folder.path().join(name), bytes).unwrap();
    };
    fs::copy(fixture("gguf/qwen3_5/mmproj-qwen3_5-q8_0.gguf"), folder.path().join("mmproj-qwen.gguf"))
        .unwrap();
    assert_refused(finds(), "name it with --mmproj");
    assert!(with_mmproj(&model, &own).unwrap().capabilities().pictures);
    put("mmproj-a.gguf", b"Tuned 01");
    assert_refused(finds(), "may be for another model");
    put("mmproj-c.gguf", b"Idefics3");
    put("C.MMPROJ-F32.GGUF", b"Idefics3");
    finds().unwrap();

    assert_refused(with_mmproj(&model, &model), "is not an mmproj file");
    assert_refused(with_mmproj(&fixture("qwen2"), &own), "for a model of width 96, and this one has 128");
}

#[test]
fn a_processors_settings_beside_an_mmproj_file_count_if_they_are_its_own() {
    let (folder, request) = (copy_of(&fixture("gguf/gemma4")), ask(&[blank(100, 100)], "Hi"));
    let count = |path: &Path| on_cpu(path).count_tokens(&request).unwrap();
    let beside = |family: &str, name: &str| {
        fs::copy(fixture(family).join(name), folder.path().join(name)).unwrap();
        count(folder.path())
    };
    assert_eq!(beside("idefics3", "preprocessor_config.json"), count(&gguf("gemma4")));
    assert_eq!(beside("gemma4", "processor_config.json"), count(&fixture("gemma4")));
    assert_eq!(count(&gguf("gemma4")) - count(&fixture("gemma4")), 16 * 16 - 8 * 8);
}

#[test]
fn towers_are_cancelled_between_layers_and_keep_only_what_they_have_finished() {
    // How often a request is asked whether it is still wanted, if it says no after `patience` times.
    let ask_until = |model: &TextModel, names: &[&str], patience: usize| {
        let (request, mut asked) = (ask(&Vec::from_iter(names.iter().map(|name| picture(name))), "Hi"), 0);
        let started = model.generate_unless(&request, &mut || {
            asked += 1;
            asked > patience
        });
        assert_eq!(matches!(started, Err(Error::Cancelled)), asked > patience);
        asked
    };
    let (path, both) = (fixture("idefics3"), ["tall.webp", "flipped.png"]);
    let one = ask_until(&on_cpu(&path), &both[..1], usize::MAX);
    let shallow = copy_of(&path);
    edit_json(&shallow.path().join("config.json"), |json| {
        json["vision_config"]["num_hidden_layers"] = 1.into()
    });
    assert_eq!(ask_until(&on_cpu(shallow.path()), &both[..1], usize::MAX), one - 1);

    let model = on_cpu(&path);
    // This stops within the second picture.
    assert_eq!(ask_until(&model, &both, one + 3), one + 4);
    assert_eq!([&both[..1], &both[1..]].map(|names| ask_until(&model, names, usize::MAX)), [0, one]);
    let request = ask(&both.map(picture), "Hi");
    assert_eq!(outcome(&model, &request), outcome(&on_cpu(&path), &request));
}

#[test]
fn an_attachment_that_does_not_fit_the_gpu_goes_to_the_cpu_or_is_refused() {
    let Some(gpu) = Device::gpu(Tier::Subgroup) else { return };
    let within = |device: &str| {
        let (device, gpu_memory) = (device.parse().unwrap(), Some(Bytes(20 * MIB)));
        let runtime = Options { device, gpu_memory, devices: Devices::private(), ..gpu.options.clone() };
        load(
            &gguf("qwen3_5"),
            LoadOptions { runtime, context: NonZeroUsize::new(2048), ..Default::default() },
        )
        .unwrap()
    };
    // The pixels of the large one alone take 22 MiB.
    let [small, large] = [picture("tall.webp"), blank(1408, 1408)].map(|picture| ask(&[picture], "Hi"));
    let (only_gpu, on_cpu) = (within("gpu"), on_cpu(&gguf("qwen3_5")));
    assert_refused(only_gpu.generate(&large), "raise --gpu-memory, or let the CPU take it");
    // One token, since two devices' replies part at the first near-tie.
    let small = Request { max_tokens: Some(1), ..small };
    let [found, expected] = [&only_gpu, &on_cpu].map(|model| outcome(model, &small).1);
    assert!((found - expected).abs() < 0.05, "{found} on the GPU, and {expected} on the CPU");
    let tokens = on_cpu.prompt_tokens(&large).unwrap();
    let rows =
        |model: &TextModel| format!("{:?}", model.media_embeddings(&tokens, &large.attachments).unwrap());
    assert!(rows(&within("gpu,cpu")) == rows(&on_cpu));
}

#[test]
fn a_second_attachment_uploads_no_weights() {
    let Some(gpu) = Device::gpu(Tier::Portable) else { return };
    // The second of each has another size, and so another graph.
    let pictures = [picture("tall.webp"), picture("wide.png")];
    let recordings = ["hello.flac", "formats/s16.wav"]
        .map(|name| Attachment { kind: MediaKind::Sound, ..attach(&fixture("sound").join(name)) });
    // The self-check brings weights of its own for each new kernel.
    let runtime = Options { devices: Devices::private(), skip_self_check: true, ..gpu.options.clone() };
    // This keeps the device open, and so its compiled kernels.
    let _device = Network::open(&runtime).unwrap();
    for (name, kinds) in [
        ("gemma4", &[&pictures, &recordings][..]),
        ("mlx/gemma4", &[&recordings]),
        ("mlx/qwen3_5", &[&pictures]),
        ("gguf/qwen3_5/qwen3_5-q8_0.gguf", &[&pictures]),
        ("ollama/manifests/registry.ollama.ai/library/qwen3_5/latest", &[&pictures]),
    ] {
        let runtime = Options { max_tier: Some(software_tier(name)), ..runtime.clone() };
        let model = load(&fixture(name), LoadOptions { runtime, ..Default::default() }).unwrap();
        let weight_bytes = || {
            let counters = model.engine().gpus()[0].counters();
            counters.copied_bytes + counters.wrapped_bytes
        };
        for attachments in kinds {
            let [first, second] = attachments.each_ref().map(|attachment| {
                let (mut request, before) = (ask(std::slice::from_ref(attachment), "Hi"), weight_bytes());
                if let Prompt::Chat(chat) = &mut request.prompt {
                    chat.messages[0]["content"][0] = attachment.part();
                }
                drop(model.generate(&request).unwrap());
                weight_bytes() - before
            });
            assert!(first > 0 && second == 0, "{name}: {first} and then {second} bytes");
        }
    }
}

#[test]
fn a_device_that_is_lost_in_a_tower_is_opened_again_for_the_next_attachment() {
    let Some(gpu) = Device::gpu(Tier::Portable) else { return };
    let is_armed = Arc::new(AtomicBool::new(false));
    let armed = is_armed.clone();
    let strikes = move |event| event == Event::DeviceLoss && armed.swap(false, SeqCst);
    let faults = Faults { strikes: Some(Arc::new(strikes)), ..Faults::default() };
    let runtime = Options { faults, skip_self_check: true, ..gpu.options.clone() };
    let model = load(&fixture("idefics3"), LoadOptions { runtime, ..Default::default() }).unwrap();
    let request = ask(&[blank(9, 9)], "Hi");
    is_armed.store(true, SeqCst);
    let lost = model.generate(&request).err();
    assert!(matches!(lost, Some(Error::Device(DeviceError::DeviceLost(_)))), "{lost:?}");
    model.generate(&request).unwrap();
}
