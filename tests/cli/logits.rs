use crate::support::{Home, Run, has_gpu, joined, read_logits};

/// The fixture's tokens, and the logits that transformers computed for them.
fn reference(name: &str) -> (Vec<u32>, Vec<f32>) {
    let bytes = std::fs::read(pewter_testing::fixture(&format!("logits/{name}.safetensors"))).unwrap();
    let tensors = safetensors::SafeTensors::deserialize(&bytes).unwrap();
    let data = |name| tensors.tensor(name).unwrap().data();
    (
        data("tokens").as_chunks().0.iter().copied().map(u32::from_le_bytes).collect(),
        data("logits").as_chunks().0.iter().map(|&bytes| half::f16::from_le_bytes(bytes).to_f32()).collect(),
    )
}

fn relative_error(options: &str) -> f32 {
    error_from("llama", &Home::new(), options)
}

fn error_from(name: &str, home: &Home, options: &str) -> f32 {
    let (tokens, expected) = reference(name);
    let ran = home.pewter(&format!("logits --tokens {} -o out.safetensors {options}", joined(&tokens))).ok();
    assert_eq!(ran.stdout, "");
    let rows = read_logits(&home.path("out.safetensors"));
    assert_eq!((rows.len(), rows.concat().len()), (tokens.len(), expected.len()));
    let error: f32 = rows.concat().iter().zip(&expected).map(|(a, b)| (a - b).powi(2)).sum();
    (error / expected.iter().map(|logit| logit * logit).sum::<f32>()).sqrt()
}

#[test]
fn the_file_matches_transformers_at_any_step() {
    for options in
        ["--device cpu", "--device cpu --step 1 -t 1", "--device cpu --step 7", "--step 99999999999"]
    {
        assert!(relative_error(options) < 0.02, "{options}");
    }
    if has_gpu() {
        assert!(relative_error("--device gpu") < 0.02);
    }
}

#[test]
fn attachments_fill_the_placeholders_in_the_tokens() {
    let (home, fixture) = (Home::new(), pewter_testing::fixture);
    for (name, source) in [("a.flac", "sound/hello.flac"), ("b.wav", "sound/formats/s16.wav")] {
        home.write(name, std::fs::read(fixture(source)).unwrap());
    }
    std::fs::create_dir(home.path("gemma")).unwrap();
    for file in fixture("gemma4").read_dir().unwrap().map(Result::unwrap) {
        std::fs::copy(file.path(), home.path("gemma").join(file.file_name())).unwrap();
    }
    assert!(error_from("gemma4-sound", &home, "--device cpu -m gemma --audio a.flac --audio b.wav") < 0.02);
    home.pewter("logits --device cpu -m gemma --audio a.flac --tokens 2,8,8 -o out")
        .fails(1, "the tokens hold 2");
}

#[test]
fn quantising_at_load_costs_more_with_fewer_bits() {
    let [dense, eight, four] = ["", "--quantize q8_0", "--quantize Q4_0"]
        .map(|option| relative_error(&format!("--device cpu {option}")));
    assert!(dense < eight && eight < 0.06 && 3.0 * eight < four, "{dense} {eight} {four}");
}

#[test]
fn a_failure_leaves_the_old_file_and_no_other() {
    let home = Home::new();
    home.write("out", "old");
    home.pewter("logits --device cpu --tokens 1,323 -o out")
        .fails(1, "323 is outside the model's vocabulary of 323");
    home.pewter("logits --device cpu --tokens 1,2,3 -c 2 -o out")
        .fails(1, "has 3 tokens, but the context of 2");
    home.pewter("logits --device cpu --tokens 1 -o nowhere/out").fails(1, "cannot write nowhere/out");
    assert_eq!(home.names(), ["out"]);
    assert_eq!(std::fs::read(home.path("out")).unwrap(), b"old");
}
