//! What would give vectors of no use, or of another text.

use pewter_server::Config;
use serde_json::json;

use crate::client::{EMBEDDINGS, Running, config, model};

#[test]
fn token_ids_are_taken_only_as_the_models_own() {
    let server = Running::new(&config());
    for input in [json!([5, 6]), json!([[5, 6]]), json!(["a", [5, 6]])] {
        let error = server.post(EMBEDDINGS, &json!({ "input": input })).error(400);
        assert!(error["message"].as_str().unwrap().contains("check_embedding_ctx_length=False"), "{error}");
    }
    let answer = server.post(EMBEDDINGS, &json!({ "input": [[5, 6]], "model_token_ids": true })).ok();
    assert_eq!(answer["usage"]["prompt_tokens"], 2);
}

#[test]
fn only_a_model_with_a_pooling_embeds() {
    let mut models = vec![model("llama"), model("embedding"), model("qwen2")];
    models[..2].iter_mut().for_each(|model| model.load.pooling = None);
    let server = Running::new(&Config { models, ..config() });
    let embed = |name: &str| server.post(EMBEDDINGS, &json!({ "model": name, "input": "tin" }));
    let message = embed("llama").error(400)["message"].to_string();
    assert!(message.contains("Qwen3-Embedding") && message.contains("--pooling"), "{message}");
    assert_eq!([embed("embedding").status, embed("qwen2").status], [200; 2]);
    let listed = server.get("/v1/models", &[]).ok();
    assert_eq!(
        [0, 1, 2].map(|index| listed["data"][index]["capabilities"]["embeddings"] == true),
        [false, true, true]
    );
}
