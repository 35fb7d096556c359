use std::process::Command;
use std::time::Duration;

use pewter_testing::hub::{Fault, MockHub};
use pewter_testing::{fixture, image_model};
use serde_json::json;

use crate::support::{Home, Run, llama};

const GREEDY: &str = "generate hi --device cpu --temp 0 -n 8";

pub fn online(home: &Home, hub: &MockHub, arguments: &str) -> Command {
    let mut command = home.pewter(arguments);
    command.env_remove("HF_HUB_OFFLINE").env("HF_ENDPOINT", hub.endpoint());
    command
}

#[test]
fn generate_downloads_a_model_once() {
    let (home, hub) = (Home::new(), MockHub::start());
    hub.publish_folder("org/tiny", &llama());
    let first = online(&home, &hub, &format!("{GREEDY} -m org/tiny")).ok().says("Downloading org/tiny");
    assert_eq!(first.stdout, home.pewter(GREEDY).ok().stdout);
    assert!(!first.stderr.contains(['\r', '\x1b']), "a bar was drawn into a pipe: {first:?}");
    hub.take_requests();
    let again = online(&home, &hub, &format!("{GREEDY} -m org/tiny")).ok();
    assert!(again.stdout == first.stdout && !again.stderr.contains("Downloading"), "{again:?}");
    assert!(hub.take_requests().is_empty());
}

#[test]
fn pull_list_info_and_rm() {
    let (home, hub) = (Home::new(), MockHub::start());
    let gguf = std::fs::read(fixture("gguf/llama-biases-q8_0.gguf")).unwrap();
    hub.publish("org/tiny-GGUF", &[("tiny-Q8_0.gguf", &gguf)]);
    assert_eq!(home.pewter("list").ok().says("No models").stdout, "");

    let path = online(&home, &hub, "pull org/tiny-GGUF:Q8_0").ok().stdout;
    assert_eq!(std::fs::read(path.trim_end()).unwrap(), gguf);
    let listed = json!([{
        "name": "org/tiny-GGUF:Q8_0", "path": path.trim_end(), "size_bytes": gguf.len(),
        "source": "huggingface", "runs": true, "problem": null,
    }]);
    assert_eq!(home.pewter("list --json").json(), listed);
    assert!(home.pewter("list").ok().stdout.contains("org/tiny-GGUF:Q8_0"));
    assert!(home.pewter("info org/tiny-GGUF:Q8_0 --json").json()["types"]["Q8_0"].is_u64());

    home.pewter("rm org/tiny-GGUF:Q8_0").ok();
    assert_eq!(home.pewter("list --json").json(), json!([]));
    home.pewter("rm org/tiny-GGUF:Q8_0").fails(1, "org/tiny-GGUF");
}

#[test]
fn weights_that_cannot_run_are_not_downloaded_but_their_tokenizer_is() {
    let (home, hub) = (Home::with_model(), MockHub::start());
    home.edit_json("model/config.json", |config| config["model_type"] = "mamba".into());
    hub.publish_folder("org/mamba", &home.path("model"));
    online(&home, &hub, "pull org/mamba").fails(1, "\"mamba\", which is not supported");
    home.write("text", "hello");
    assert_eq!(
        online(&home, &hub, "tokenize -m org/mamba -f text").json(),
        home.pewter("tokenize -f text").json()
    );
    assert!(hub.take_requests().iter().all(|request| !request.path.contains(".safetensors")));
    assert_eq!(home.pewter("list --json").json()[0]["runs"], false);
}

#[test]
fn an_mlx_model_is_pulled_described_and_run_unless_its_mode_is_unknown() {
    let (home, hub) = (Home::with_model(), MockHub::start());
    hub.publish_folder("org/tiny-4bit", &fixture("mlx/qwen2"));
    online(&home, &hub, "pull org/tiny-4bit").ok();
    assert_eq!(home.pewter("list --json").json()[0]["runs"], true);
    let [info, dense] = [
        home.pewter("info org/tiny-4bit --json").json(),
        home.pewter("info --json").arg(fixture("qwen2")).json(),
    ];
    assert!(info["types"]["MLX 4-bit g64"].is_u64() && info["parameters"] == dense["parameters"], "{info}");
    assert!(!home.pewter(&format!("{GREEDY} -m org/tiny-4bit")).ok().stdout.trim().is_empty());

    home.edit_json("model/config.json", |config| {
        config["quantization"] = json!({ "bits": 4, "mode": "nf4" })
    });
    hub.publish_folder("org/tiny-nf4", &home.path("model"));
    hub.take_requests();
    online(&home, &hub, "pull org/tiny-nf4").fails(1, "MLX's \"nf4\" quantisation");
    assert!(hub.take_requests().iter().all(|request| !request.path.contains(".safetensors")));
}

#[test]
fn a_gated_model_needs_its_token() {
    let (home, hub) = (Home::new(), MockHub::start());
    hub.publish_folder("org/gated", &llama());
    hub.gate("org/gated", "hf_mock");
    online(&home, &hub, "pull org/gated").fails(1, "HF_TOKEN");
    online(&home, &hub, "pull org/gated").env("HF_TOKEN", "hf_mock").ok();
    online(&home, &hub, "pull org/absent").fails(1, "org/absent");
}

#[test]
fn rm_leaves_a_users_own_files_alone() {
    let home = Home::with_model();
    home.pewter("rm model").fails(1, "model");
    assert!(home.path("model/model.safetensors").exists());
}

#[test]
fn rm_names_what_it_leaves() {
    let (home, hub) = (Home::new(), MockHub::start());
    hub.publish_folder("org/tiny", &llama());
    let theirs =
        std::path::Path::new(online(&home, &hub, "pull org/tiny").ok().stdout.trim_end()).join("model.onnx");
    std::fs::write(&theirs, "theirs").unwrap();
    home.pewter("rm org/tiny").ok().says("model.onnx");
    home.pewter("rm org/tiny").fails(1, "nothing was removed");
    assert_eq!(theirs.parent().unwrap().read_dir().unwrap().count(), 1);
}

#[test]
fn a_repository_with_an_adapter_is_not_taken_for_its_base_model() {
    let (home, hub) = (Home::with_model(), MockHub::start());
    home.write("model/adapter_model.safetensors", "LoRA");
    hub.publish_folder("org/tuned", &home.path("model"));
    online(&home, &hub, "pull org/tuned").fails(1, "adapter_model.safetensors");
    assert!(!home.path("hf").exists());
}

#[test]
fn a_model_for_another_command_is_not_downloaded() {
    let (home, hub) = (Home::new(), MockHub::start());
    hub.publish_folder("org/text", &llama());
    hub.publish_folder("org/speech", &fixture("whisper"));
    hub.publish("org/x2", &[("x2.safetensors", &std::fs::read(image_model("esrgan-x2")).unwrap())]);
    home.write("hello.flac", std::fs::read(fixture("sound/hello.flac")).unwrap());
    for (command, message) in [
        ("generate hi -m org/speech", "`pewter transcribe`"),
        ("generate hi --draft org/speech", "`pewter transcribe`"),
        ("chat -m org/x2", "`pewter upscale`"),
        ("image cup -m org/text", "`pewter generate`"),
        ("transcribe hello.flac -m org/text", "`pewter generate`"),
    ] {
        online(&home, &hub, command).fails(1, "so it was not downloaded").says(message);
    }
    assert!(!home.path("hf").exists());
}

#[test]
fn a_header_without_an_end_is_not_fetched() {
    let (home, hub) = (Home::new(), MockHub::start());
    // Version 3, no tensors, and one key of 129 MiB.
    let fields = [0, 1, 129 << 20].map(u64::to_le_bytes).concat();
    let gguf = [b"GGUF\x03\0\0\0".as_slice(), &fields, &[0; 1 << 20]].concat();
    let listing = format!(r#"[{{"type": "file", "path": "m.gguf", "size": {}}}]"#, 1u64 << 40);
    let commit = hub.publish("org/endless", &[("m.gguf", &gguf)]);
    hub.fail(&commit, 1, Fault::Page(listing.leak()));
    online(&home, &hub, "pull org/endless").fails(1, "its header has over");
}

#[test]
fn two_pulls_at_once_fetch_the_weights_once() {
    let (home, hub) = (Home::new(), MockHub::start());
    hub.publish_folder("org/tiny", &llama());
    hub.fail(".safetensors", 1, Fault::Delay(Duration::from_millis(200)));
    let pull = || online(&home, &hub, "pull org/tiny").ok().stdout;
    std::thread::scope(|scope| {
        let other = scope.spawn(pull);
        assert_eq!(pull(), other.join().unwrap());
    });
    assert_eq!(hub.take_requests().iter().filter(|request| request.is_storage).count(), 1);
    assert_eq!(home.pewter("list --json").json()[0]["runs"], true);
}
