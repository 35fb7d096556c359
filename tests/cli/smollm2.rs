//! Real weights.

use pewter_testing::data;

use crate::support::{Home, Run, all_cores, has_gpu};

const QUESTION: &str = "What is the capital of France?";

fn assert_answers(model: &str, options: &str) {
    let Some(path) = data(model) else { return };
    let (home, _cores) = (Home::new(), all_cores());
    let reply = home.pewter(&format!("generate --temp 0 --json {options} -m")).arg(path).arg(QUESTION).json();
    let text = reply["text"].as_str().unwrap();
    assert!(text.starts_with("The capital of France is Paris"), "{model} {options}: {text}");
}

#[test]
fn it_answers_on_the_cpu() {
    assert_answers("smollm2", "--device cpu -n 8");
    assert_answers("smollm2", "--device cpu -n 8 --quantize q8_0");
    assert_answers("gguf/smollm2-q4_k_m.gguf", "--device cpu -n 8");
}

#[test]
fn it_answers_on_the_gpu() {
    if has_gpu() {
        assert_answers("gguf/smollm2-q8_0.gguf", "--device gpu -n 6");
    }
}

#[test]
fn it_ends_its_own_reply() {
    let Some(path) = data("smollm2") else { return };
    let (home, _cores) = (Home::new(), all_cores());
    let reply = home.pewter("generate --device cpu --temp 0 -n 100 --json -m").arg(path).arg(QUESTION).json();
    assert_eq!(reply["finish_reason"], "stop", "{reply}");
    assert!(!reply["text"].as_str().unwrap().contains("<|"), "{reply}");
}

#[test]
#[cfg(unix)]
fn peak_memory_is_the_file_and_the_cache_and_200_mb() {
    use std::io::Write;

    const CONTEXT: u64 = 1280;
    // 30 layers, keys and values, 3 heads of 64, f16.
    const CACHE: u64 = CONTEXT * 30 * 2 * 3 * 64 * 2;
    let (home, _cores) = (Home::new(), all_cores());
    home.write("text", crate::perplexity::TEXT);
    for (model, weights) in
        [("smollm2", "smollm2/model.safetensors"), ("gguf/smollm2-q4_0.gguf", "gguf/smollm2-q4_0.gguf")]
    {
        let (Some(path), Some(weights)) = (data(model), data(weights)) else { return };
        let mut command = home.pewter(&format!("generate --device cpu -f text -n 8 -c {CONTEXT} -m"));
        let peak = crate::process::peak_memory(command.arg(path));
        let file = weights.metadata().unwrap().len();
        let figures =
            format!("peak memory of {model}: {peak} bytes, for a file of {file} and a cache of {CACHE}");
        writeln!(std::io::stderr(), "{figures}").unwrap();
        assert!((file / 2..file + CACHE + 200_000_000).contains(&peak), "{figures}");
    }
}
