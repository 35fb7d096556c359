use serde_json::json;

use crate::support::{Home, Run, llama};

#[test]
fn it_gives_the_shape_the_types_and_the_memory() {
    let home = Home::new();
    let info = home.pewter("info --json -c 100").arg(llama()).json();
    // From the fixture's config: a width of 96, 4 and 2 heads of 64, a feed-forward of 160, 323 tokens.
    let layer = 2 * 96 * 256 + 2 * 96 * 128 + 3 * 96 * 160 + 2 * 96;
    let parameters = 2 * layer + 2 * 323 * 96 + 96;
    assert_eq!((&info["architecture"], &info["layers"]), (&json!("llama"), &json!(2)));
    assert_eq!((&info["parameters"], &info["types"]), (&json!(parameters), &json!({"BF16": 2 * parameters})));
    assert_eq!(info["size_bytes"], llama().join("model.safetensors").metadata().unwrap().len());
    // Two pages of 64 tokens, two layers, keys and values, in f16.
    assert_eq!(info["memory"]["kv_cache_bytes"], 128 * 2 * 2 * 128 * 2);
    // 32 values and their scale take 34 bytes.
    let smaller = home.pewter("info --json -c 100 --kv-cache q8_0").json();
    assert_eq!(smaller["memory"]["kv_cache_bytes"], 128 * 2 * 2 * 4 * 34);
    let text = home.pewter("info").ok().stdout;
    assert!(text.contains("architecture  llama") && text.contains("at 4096 tokens"), "{text}");
}

#[test]
fn the_active_parameters_leave_out_the_experts_that_are_not_chosen() {
    // Two layers, in which two of five experts of 32 are chosen, with a width of 96.
    let idle = 2 * 3 * (3 * 96 * 32);
    let counts = ["gpt_oss", "gpt_oss.gguf", "gpt_oss-mlx"].map(|name| {
        let info =
            Home::new().pewter("info --json").arg(pewter_testing::fixture("families").join(name)).json();
        ["parameters", "active_parameters"].map(|key| info[key].as_u64().unwrap())
    });
    assert_eq!(counts, [[counts[0][0], counts[0][0] - idle]; 3]);
}

#[test]
fn a_model_that_cannot_run_is_described_with_the_reason() {
    let home = Home::with_model();
    home.edit_json("model/config.json", |config| config["model_type"] = "mamba".into());
    let info = home.pewter("info model --json").json();
    assert_eq!((&info["architecture"], &info["runs"]), (&json!("mamba"), &json!(false)));
    assert!(info["problem"].as_str().unwrap().contains("qwen3"), "{info}");
    home.pewter("generate hi -m model").fails(1, "\"mamba\", which is not supported");
}

#[test]
fn it_says_what_loading_would_do_within_the_hosts_memory() {
    let home = Home::with_model();
    home.edit_json("model/config.json", |config| config["max_position_embeddings"] = 32768.into());
    let small = |command: &str| home.pewter(&format!("{command} -m model --memory 8MiB"));
    let info = small("info --json").json();
    let context = info["cpu"]["context"].as_u64().unwrap();
    assert!(
        info["runs"] == true && info["cpu"]["limit_bytes"] == 8 << 20 && (512..8192).contains(&context),
        "{info}"
    );
    small("generate hi -n 0 --device cpu").ok().says(&format!("the context is {context} tokens, not 32768"));
    small("generate hi --device cpu -c 9000").fails(1, &format!("(-c {context}), or raise --memory"));
    let refused = home.pewter("info model --json --memory 1MiB --gpu-memory 1MiB -c 9000").json();
    assert!(
        refused["runs"] == false && refused["problem"].as_str().unwrap().contains("may use 1.0 MiB"),
        "{refused}"
    );
}

#[test]
fn an_ollama_model_has_its_towers_and_its_modelfiles_context() {
    let info = |name: &str| {
        let store = pewter_testing::fixture("ollama");
        Home::new().pewter(&format!("info --json ollama:{name}")).env("OLLAMA_MODELS", store).json()
    };
    assert_eq!(info("gemma4")["takes"], json!(["text", "pictures", "sound"]));
    assert_eq!(info("tuned")["memory"]["context"], 512);
}

#[test]
fn a_setting_that_loading_would_refuse_is_the_reason() {
    let home = Home::with_model();
    home.write("model/generation_config.json", r#"{"num_beams": 4}"#);
    let info = home.pewter("info model --json").json();
    assert!(info["runs"] == false && info["problem"].as_str().unwrap().contains("num_beams"), "{info}");
}
