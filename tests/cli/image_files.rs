//! `pull`, `list` and `info` on models of images.

use std::fs;
use std::path::Path;

use pewter_testing::hub::MockHub;
use pewter_testing::image_model;
use serde_json::json;

use crate::downloads::online;
use crate::support::{Home, Run, llama};

/// Publishes a diffusers folder, with `edit` applied to the text of its configs.
fn publish(hub: &MockHub, repo: &str, folder: &Path, edit: impl Fn(String) -> String) {
    let children = |path: &Path| Vec::from_iter(path.read_dir().unwrap().map(|entry| entry.unwrap().path()));
    let paths = children(folder)
        .into_iter()
        .flat_map(|path| if path.is_dir() { children(&path) } else { vec![path] });
    let files = Vec::from_iter(paths.map(|path| {
        let name = path.strip_prefix(folder).unwrap().to_str().unwrap().replace('\\', "/");
        match name.ends_with(".json") {
            true => (name, edit(fs::read_to_string(&path).unwrap()).into_bytes()),
            false => (name, fs::read(&path).unwrap()),
        }
    }));
    hub.publish(repo, &Vec::from_iter(files.iter().map(|(name, bytes)| (name.as_str(), &bytes[..]))));
}

#[test]
fn a_diffusers_model_is_pulled_listed_and_described() {
    let (home, hub) = (Home::new(), MockHub::start());
    publish(&hub, "org/z", &image_model("z-image"), |text| text);
    online(&home, &hub, "generate hi -m org/z").fails(1, "not downloaded; run it with `pewter image`");
    online(&home, &hub, "pull org/z").ok();
    assert_eq!(home.pewter("list --json").json()[0]["runs"], true);
    let info = home.pewter("info org/z --json").json();
    for (key, value) in [
        ("architecture", json!("z-image")),
        ("command", json!("image")),
        ("distilled", json!(true)),
        ("width", json!(384)),
        ("problem", json!(null)),
    ] {
        assert_eq!(info[key], value, "{info}");
    }
    let vae = image_model("z-image").join("vae/diffusion_pytorch_model.safetensors");
    assert_eq!(info["parts"]["vae"]["size_bytes"], vae.metadata().unwrap().len());
    assert!(home.pewter("info org/z").ok().stdout.contains("yes, with `pewter image`"));
    home.pewter("generate hi -m org/z").fails(1, "`pewter image`");
}

#[test]
fn another_pipeline_is_refused_before_its_weights() {
    let (home, hub) = (Home::new(), MockHub::start());
    for (from, to, message) in [
        ("Flux2KleinPipeline", "FluxPipeline", "Flux.1"),
        ("AutoencoderKLFlux2", "AutoencoderDC", "AutoencoderDC"),
    ] {
        publish(&hub, "org/other", &image_model("flux2-klein"), |text| text.replace(from, to));
        online(&home, &hub, "pull org/other").fails(1, message);
    }
    assert!(hub.take_requests().iter().all(|request| !request.path.contains(".safetensors")));
}

#[test]
fn a_transformer_takes_its_parts_from_other_repositories() {
    let (home, hub) = (Home::new(), MockHub::start());
    let read = |name: &str| fs::read(image_model("flux2-klein-files").join(name)).unwrap();
    hub.publish("org/klein-GGUF", &[("klein-Q8_0.gguf", &read("flux-2-klein-Q8_0.gguf"))]);
    hub.publish("org/qwen-GGUF", &[("qwen-Q8_0.gguf", &read("Qwen3-Q8_0.gguf"))]);
    hub.publish("org/vae", &[("vae.safetensors", &read("vae.safetensors"))]);
    publish(&hub, "org/klein", &image_model("flux2-klein"), |text| text);

    online(&home, &hub, "pull org/klein-GGUF:Q8_0").ok();
    let alone = home.pewter("info org/klein-GGUF:Q8_0 --json").json();
    assert_eq!((&alone["architecture"], &alone["runs"]), (&json!("flux2-klein"), &json!(false)));
    assert!(alone["problem"].as_str().unwrap().contains("--text-encoder"), "{alone}");
    for parts in
        ["--text-encoder org/qwen-GGUF:Q8_0 --vae org/vae", "--text-encoder org/klein --vae org/klein"]
    {
        let info =
            online(&home, &hub, &format!("info org/klein-GGUF:Q8_0 --json --variant base {parts}")).json();
        assert_eq!(info["runs"], true, "{info}");
    }
    assert!(hub.take_requests().iter().all(|request| !request.path.contains("transformer/")));
    home.pewter("info --vae org/vae").arg(llama()).fails(2, "makes images");
}

#[test]
fn an_upscaler_is_pulled_with_or_without_a_config_but_no_other_file_is() {
    let (home, hub) = (Home::new(), MockHub::start());
    let weights = fs::read(image_model("esrgan-x2")).unwrap();
    hub.publish("org/bare", &[("x2.safetensors", &weights)]);
    hub.publish("org/configured", &[("model.safetensors", &weights), ("config.json", b"{}")]);
    for repo in ["org/bare", "org/configured"] {
        online(&home, &hub, &format!("pull {repo}")).ok();
        let info = home.pewter(&format!("info {repo} --json")).json();
        assert_eq!((&info["command"], &info["scale"]), (&json!("upscale"), &json!(2)), "{info}");
    }
    let noise = fs::read(pewter_testing::fixture("images/z-image-noise.safetensors")).unwrap();
    hub.publish("org/noise", &[("noise.safetensors", &noise)]);
    online(&home, &hub, "pull org/noise").fails(1, "holds no part of");
    let listed = home.pewter("list --json").json();
    assert_eq!(Vec::from_iter(listed.as_array().unwrap().iter().map(|entry| &entry["runs"])), [true, true]);
}
