use serde_json::{Value, json};

use crate::support::{Home, Run, has_gpu, ids, joined, read_logits};

const GREEDY: &str = "generate hi --device cpu --temp 0";

fn greedy(home: &Home, options: &str) -> Value {
    home.pewter(&format!("{GREEDY} --json {options}")).json()
}

#[test]
fn a_greedy_reply_follows_the_largest_logits_of_the_templated_prompt() {
    let home = Home::new();
    let reply = greedy(&home, "-n 12 --system terse");
    let keys = Vec::from_iter(reply.as_object().unwrap().keys());
    assert_eq!(keys, ["text", "reasoning", "tokens", "prompt_tokens", "finish_reason", "device", "timings"]);

    let messages = json!([{"role": "system", "content": "terse"}, {"role": "user", "content": "hi"}]);
    home.write("chat.json", json!({"messages": messages}).to_string());
    let (prompt, drawn) = (ids(&home.pewter("tokenize --chat -f chat.json").json()), ids(&reply["tokens"]));
    assert_eq!((&reply["prompt_tokens"], drawn.len()), (&json!(prompt.len()), 12));

    home.pewter(&format!("logits --device cpu -o out --tokens {},{}", joined(&prompt), joined(&drawn))).ok();
    for (row, &token) in read_logits(&home.path("out"))[prompt.len() - 1..].iter().zip(&drawn) {
        assert!(row.iter().all(|&logit| logit <= row[token as usize] + 1e-3));
    }
}

#[test]
fn the_stream_is_the_text_and_the_rest_goes_to_stderr() {
    let home = Home::new();
    let reply = greedy(&home, "-n 30");
    let ran = home.pewter(&format!("{GREEDY} -n 30")).ok();
    assert_eq!(ran.stdout, format!("{}\n", reply["text"].as_str().unwrap()));
    assert!(!ran.stderr.contains('\x1b'));
    ran.says(reply["device"].as_str().unwrap()).says("cut at 30 tokens").says("wrote 30");
    assert_eq!(reply["finish_reason"], "length");
}

#[test]
fn the_gpu_writes_what_the_cpu_does() {
    if !has_gpu() {
        return;
    }
    let home = Home::new();
    for options in ["--temp 0 --repeat-penalty 1.5", "--temp 1 --top-k 5 --seed 3"] {
        let on = |device| home.pewter(&format!("generate hi -n 8 --json --device {device} {options}")).json();
        assert_eq!(on("gpu")["tokens"], on("cpu")["tokens"], "{options}");
    }
}

#[test]
fn any_end_token_ends_the_reply_and_is_left_out() {
    let home = Home::with_model();
    let whole = ids(&greedy(&home, "-n 12")["tokens"]);
    let end = whole.iter().position(|&token| token == whole[6]).unwrap();
    home.write("model/generation_config.json", json!({"eos_token_id": [2, whole[6]]}).to_string());
    let ran = home.pewter(&format!("{GREEDY} -m model --json")).ok();
    assert_eq!(ids(&ran.json()["tokens"]), whole[..end]);
    assert_eq!(ran.json()["finish_reason"], "stop");
    assert!(!ran.stderr.contains("cut"), "{ran:?}");
}

#[test]
fn a_stop_string_ends_the_text_before_it() {
    let home = Home::new();
    let whole = greedy(&home, "-n 30")["text"].as_str().unwrap().to_owned();
    let stop: String = whole.chars().skip(5).take(4).collect();
    let reply = home.pewter(&format!("{GREEDY} -n 30 --json --stop never --stop")).arg(&stop).json();
    assert_eq!(reply["text"], whole[..whole.find(&stop).unwrap()]);
    assert_eq!(reply["finish_reason"], "stop");
    // What was held back as the possible start of one comes out in the end.
    let unfinished = format!("{whole}!");
    assert_eq!(home.pewter(&format!("{GREEDY} -n 30 --json --stop")).arg(unfinished).json()["text"], whole);
}

#[test]
fn the_context_cuts_a_reply_and_refuses_a_prompt() {
    let home = Home::new();
    let prompt = greedy(&home, "-n 0")["prompt_tokens"].as_u64().unwrap();
    let ran = home.pewter(&format!("{GREEDY} --json -n 99999999999 -c {}", prompt + 3)).ok().says("is full");
    assert_eq!((ids(&ran.json()["tokens"]).len(), &ran.json()["finish_reason"]), (3, &json!("length")));
    for context in [prompt, 4] {
        let message = format!("the prompt has {prompt} tokens, but the context of {context}");
        home.pewter(&format!("{GREEDY} -c {context}")).fails(1, &message);
    }
    home.pewter(&format!("{GREEDY} -n 1 -c 5000")).ok().says("made for a context of 4096");
    home.pewter(&format!("{GREEDY} -c 99999999999")).fails(1, "too long");
}

#[test]
fn a_seed_repeats_a_reply_and_each_filter_can_make_it_greedy() {
    let home = Home::new();
    let draw = |options: &str| {
        home.pewter(&format!("generate hi --device cpu -n 24 --json {options}")).json()["tokens"].clone()
    };
    assert_eq!(draw("--seed 1"), draw("--seed 1"));
    assert_ne!(draw("--seed 1"), draw("--seed 2"));
    assert_ne!(draw("--temp 2"), draw("--temp 2"));
    for filter in ["--top-k 1", "--top-p 0", "--top-p 0.0001", "--min-p 1", "--temp 1e-30"] {
        assert_eq!(draw(filter), draw("--temp 0"), "{filter}");
    }
    assert_ne!(draw("--temp 0 --repeat-penalty 3"), draw("--temp 0"));
}

#[test]
fn sampling_defaults_come_from_the_model() {
    let home = Home::with_model();
    let draw = |options: &str| {
        home.pewter(&format!("generate hi --device cpu -n 24 --json --seed 1 {options}")).json()["tokens"]
            .clone()
    };
    home.write("model/generation_config.json", r#"{"do_sample": true, "temperature": 1.5, "top_k": 3}"#);
    assert_eq!(draw("-m model"), draw("--temp 1.5 --top-k 3 --top-p 1 --min-p 0"));
    assert_ne!(draw("-m model"), draw(""));
    home.write("model/generation_config.json", r#"{"do_sample": false, "temperature": 1.5}"#);
    assert_eq!(draw("-m model"), draw("--temp 0"));
}

#[test]
fn reasoning_goes_to_stderr_and_can_be_switched() {
    let home = Home::new();
    home.write("think.jinja", "{{ messages[0].content }}{% if enable_thinking %}<think>{% endif %}");
    let options = "-n 8 --chat-template think.jinja --think";
    let (on, off) = (greedy(&home, &format!("{options} on")), greedy(&home, &format!("{options} off")));
    assert!(on["text"] == "" && on["reasoning"] != "", "{on}");
    assert!(off["text"] != "" && off["reasoning"] == "", "{off}");
    let ran = home.pewter(&format!("{GREEDY} {options} on")).ok().says(on["reasoning"].as_str().unwrap());
    assert_eq!(ran.stdout, "");
    home.pewter(&format!("{GREEDY} -n 1 --think on")).ok().says("no switch for reasoning");
}

#[test]
fn a_model_without_a_template_needs_a_raw_prompt() {
    let home = Home::with_model();
    home.edit_json("model/tokenizer_config.json", |config| config["chat_template"] = Value::Null);
    home.pewter(&format!("{GREEDY} -m model")).fails(1, "no chat template").says("--raw");
    let plain = home.pewter("tokenize -f -").run_with_input(b"hi").json();
    assert_eq!(greedy(&home, "-m model --raw -n 1")["prompt_tokens"], ids(&plain).len());
}

#[test]
fn a_tokenizer_can_be_kept_apart() {
    let home = Home::with_model();
    std::fs::rename(home.path("model/tokenizer.json"), home.path("model/other.json")).unwrap();
    home.pewter(&format!("{GREEDY} -m model")).fails(1, "no tokenizer.json");
    assert_eq!(
        greedy(&home, "-n 5 -m model --tokenizer model/other.json")["text"],
        greedy(&home, "-n 5")["text"]
    );
}

#[test]
fn weights_that_are_not_finite_are_an_error_and_not_a_reply() {
    let home = Home::with_model();
    let mut bytes = std::fs::read(home.path("model/model.safetensors")).unwrap();
    let (header, table) = safetensors::SafeTensors::read_metadata(&bytes).unwrap();
    let (start, end) = table.info("model.norm.weight").unwrap().data_offsets;
    bytes[8 + header..][start..end].fill(0xff);
    home.write("model/model.safetensors", bytes);
    for device in ["cpu", "gpu"].into_iter().filter(|&device| device == "cpu" || has_gpu()) {
        for command in ["generate hi", "logits --tokens 1,2 -o out"] {
            home.pewter(&format!("{command} -m model --device {device}"))
                .fails(1, "not finite")
                .says("prefill");
        }
    }
    assert!(!home.path("out").exists());
}

#[test]
fn the_first_token_is_timed_from_the_start_of_the_process() {
    let (home, started) = (Home::new(), std::time::Instant::now());
    let timings = home.pewter("generate hi --device cpu -n 2 --json").json()["timings"].take();
    let seconds = |name: &str| timings[format!("{name}_seconds")].as_f64().unwrap();
    let possible = seconds("load") + seconds("prompt")..started.elapsed().as_secs_f64();
    assert!(possible.contains(&seconds("first_token")), "{timings}");
    assert!(
        home.pewter("generate hi --device cpu -n 0 --json").json()["timings"]["first_token_seconds"]
            .is_null()
    );
}
