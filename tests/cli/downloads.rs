use std::process::Command;

use pewter_testing::fixture;
use pewter_testing::hub::MockHub;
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
        config["quantization"] = json!({ "bits": 4, "mode": "mxfp4" })
    });
    hub.publish_folder("org/tiny-mxfp4", &home.path("model"));
    hub.take_requests();
    online(&home, &hub, "pull org/tiny-mxfp4").fails(1, "MLX's \"mxfp4\" quantisation");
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
