use std::hash::{DefaultHasher, Hash, Hasher};
use std::io::Write;
use std::path::Path;
use std::process::Command;

use pewter_testing::{data, llama_program};

use crate::support::{Home, Run, ids, joined, read_logits};

pub const TEXT: &str = include_str!("ferry.txt");

#[test]
fn it_scores_the_second_half_of_each_whole_chunk() {
    let home = Home::new();
    home.write("text", &TEXT[..200]);
    let tokens = ids(&home.pewter("tokenize -f text").json());
    let mut losses = Vec::new();
    for chunk in tokens.chunks_exact(33) {
        home.pewter(&format!("logits --device cpu -o out --tokens {}", joined(chunk))).ok();
        for (row, &next) in read_logits(&home.path("out"))[16..].iter().zip(&chunk[17..]) {
            losses.push(
                row.iter().map(|&logit| f64::from(logit).exp()).sum::<f64>().ln()
                    - f64::from(row[next as usize]),
            );
        }
    }
    let expected = (losses.iter().sum::<f64>() / losses.len() as f64).exp();
    let ran = home
        .pewter("perplexity --device cpu -c 33 text")
        .ok()
        .says(&format!("Scored {} tokens", losses.len()));
    assert!(
        (ran.stdout.trim().parse::<f64>().unwrap() / expected - 1.0).abs() < 1e-4,
        "{ran:?}, not {expected}"
    );
}

#[test]
fn a_short_text_is_refused_with_both_counts() {
    let home = Home::new();
    home.write("text", "short");
    let count = ids(&home.pewter("tokenize -f text").json()).len();
    home.pewter("perplexity --device cpu text")
        .fails(1, &format!("at least 1024 tokens, but the text has {count}"));
    home.pewter("perplexity --device cpu -c 2 text").fails(1, "nothing to score");
}

/// What llama.cpp reports. It is kept for as long as the program, the model and the text stay the same.
fn llama_perplexity(program: &Path, model: &Path, cache: &str, home: &Home) -> f64 {
    let mut command = Command::new(program);
    command.args(["-c", "512", "-b", "512", "-ngl", "0", "--device", "none", "--no-warmup", "-m"]).arg(model);
    // Beside other tests, threads would spend most of their time waiting for each other.
    command.args(["-t", "1", "-ctk", cache, "-ctv", cache, "-f"]);
    let (mut key, changed) =
        (DefaultHasher::new(), |file: &Path| file.metadata().unwrap().modified().unwrap());
    (format!("{command:?}"), changed(program), changed(model), TEXT).hash(&mut key);
    let kept = Path::new(env!("CARGO_TARGET_TMPDIR")).join(format!("perplexity-{:x}", key.finish()));
    if let Some(figure) = std::fs::read_to_string(&kept).ok().and_then(|text| text.parse().ok()) {
        return figure;
    }
    let ran = command.arg(home.path("text")).ok();
    let log = ran.stdout + &ran.stderr;
    let estimate = log.split("Final estimate: PPL = ").nth(1).unwrap_or_else(|| panic!("{log}"));
    let figure = estimate.split(' ').next().unwrap();
    std::fs::write(kept, figure).unwrap();
    figure.parse().unwrap()
}

#[test]
fn smollm2_agrees_with_llama_perplexity() {
    let Some(program) = llama_program("llama-perplexity") else { return };
    let home = Home::new();
    home.write("text", TEXT);
    let mut seen = Vec::new();
    for (kind, cache, tolerance) in [
        ("f16", "f16", 0.005),
        ("f16", "q8_0", 0.005),
        ("q8_0", "f16", 0.02),
        ("q4_0", "f16", 0.02),
        ("q4_k_m", "f16", 0.02),
    ] {
        let Some(model) = data(&format!("gguf/smollm2-{kind}.gguf")) else { return };
        let theirs = llama_perplexity(&program, &model, cache, &home);
        let ours = home
            .pewter(&format!("perplexity --device cpu -t 1 --kv-cache {cache} --json text -m"))
            .arg(&model)
            .json();
        let ours = ours["perplexity"].as_f64().unwrap();
        let difference = ours / theirs - 1.0;
        // Written to the handle, which the test harness does not capture.
        let figures = format!(
            "perplexity of {kind}, cache {cache}: {ours:.4}, llama.cpp {theirs:.4} ({:+.2}%)",
            100.0 * difference
        );
        writeln!(std::io::stderr(), "{figures}").unwrap();
        assert!(difference.abs() <= tolerance, "{figures}");
        assert!(!seen.contains(&ours), "the cache's type changed nothing: {figures}");
        seen.push(ours);
    }
}
