use pewter_testing::image_model;
use serde_json::{Value, json};

use crate::support::{Home, Run, has_gpu};

#[test]
fn lists_multiply_and_zero_skips() {
    let results =
        Home::new().pewter("bench --device cpu -p 0,8,600 -n 4 -d 0,70 --parallel 3 -r 2 --json").json();
    let results = results.as_array().unwrap();
    let tests = Vec::from_iter(results.iter().map(|row| json!([row["test"], row["depth"], row["parallel"]])));
    let expected = [0, 70].map(|depth| ["pp8", "pp600", "tg4"].map(|test| json!([test, depth, 3])));
    assert_eq!(tests, expected.concat());
    for row in results {
        assert!(row["tokens_per_second"].as_f64().unwrap() > 0.0 && row["stddev"].as_f64().unwrap() >= 0.0);
        assert!(row["device"].as_str().unwrap().starts_with("cpu"));
    }
}

#[test]
fn the_defaults_are_llama_benchs() {
    let table = Home::new().pewter("bench --device cpu").ok().stdout;
    assert_eq!(Vec::from_iter(table.lines().map(|line| &line[..5])), ["pp512", "tg128"]);
}

#[test]
fn a_profile_names_the_kernels() {
    for device in ["cpu", "gpu"].into_iter().filter(|&device| device == "cpu" || has_gpu()) {
        let command = format!("bench --device {device} -p 0 -n 2 -d 5 -r 1 --profile");
        let results = Home::new().pewter(&format!("{command} --json")).json();
        let mut kernels = results[0]["kernels"].as_array().unwrap().iter();
        let attention =
            kernels.find(|kernel| kernel["name"].as_str().unwrap().contains("attention")).unwrap();
        assert_eq!(attention["calls"], 2, "one for each layer");
        let table = Home::new().pewter(&command).ok().stdout;
        assert!(table.starts_with("tg2 @ d5") && table.contains("attention"), "{table}");
    }
}

#[test]
fn a_test_past_the_context_is_refused() {
    let home = Home::new();
    home.pewter("bench --device cpu -p 0 -n 8 -d 60 -c 64")
        .fails(1, "needs a context of 68 tokens, but it is 64");
    home.pewter("bench --device cpu --parallel 100000").fails(1, "at most 512");
}

#[test]
fn named_tests_run_as_given_and_decode_rows_say_what_a_step_reads() {
    let home = Home::new();
    let rows = home.pewter("bench --device cpu --tests pp8,tg3,tg5@d70x4 -r 1 --json").json();
    let field = |name: &str| json!(Vec::from_iter(rows.as_array().unwrap().iter().map(|row| &row[name])));
    let expected = [json!(["pp8", "tg3", "tg5"]), json!([0, 0, 70]), json!([1, 1, 4])];
    assert_eq!(["test", "depth", "parallel"].map(field), expected);

    // The fixture has two layers and a head of its own in BF16, five norms that become F32, and a table of
    // which each sequence reads a row. A token's keys and values are 128 each in a layer.
    let matrices = 2 * (2 * 96 * 256 + 2 * 96 * 128 + 3 * 96 * 160) + 323 * 96;
    let [lone, four] = [1, 4].map(|sequences| 2 * matrices + 4 * 5 * 96 + sequences * 2 * 96);
    let token = 2 * 2 * 128 * 2;
    assert_eq!(field("step_weight_bytes"), json!([null, lone, four]));
    assert_eq!(field("step_kv_bytes"), json!([null, 2 * token, 4 * 73 * token]));
    assert_eq!(rows[1]["step_bytes"], lone + 2 * token);
    let smaller = home.pewter("bench --device cpu --tests tg3 -r 1 --json --kv-cache q8_0").json();
    assert_eq!(smaller[0]["step_kv_bytes"], 2 * token * 34 / 64);
}

fn timed_tests(rows: &Value) -> Vec<&str> {
    let rows = rows.as_array().unwrap();
    for row in rows {
        assert!(
            row["milliseconds"].as_f64().unwrap() > 0.0 && row["stddev"].as_f64().unwrap() >= 0.0,
            "{row}"
        );
        assert!(row["device"].as_str().unwrap().starts_with("cpu"));
    }
    rows.iter().map(|row| row["test"].as_str().unwrap()).collect()
}

#[test]
fn an_image_model_is_timed_by_stage_and_size() {
    let bench = |model: &str, options: &str| {
        let home = Home::new();
        home.pewter(&format!("bench --device cpu -r 2 {options} -m")).arg(image_model(model)).ok()
    };
    let rows = bench("z-image", "--size 32x32 --size 64x48 --json").json();
    assert_eq!(timed_tests(&rows), ["step32x32", "decode32x32", "step64x48", "decode64x48", "text"]);
    assert_eq!(timed_tests(&bench("esrgan-x2", "--size 32x16 --json").json()), ["upscale32x16"]);
    let table = bench("z-image", "--size 32x32").stdout;
    assert!(table.starts_with("step32x32 ") && table.lines().all(|line| line.ends_with(" ms")), "{table}");
}

#[test]
fn options_for_another_kind_of_model_are_refused() {
    let home = Home::new();
    for option in ["--size 32x32", "--vae a", "--text-encoder a", "--tokenizer a"] {
        home.pewter(&format!("bench {option}")).fails(2, "does not apply to a language model");
    }
    let bench = |model: &str, option: &str| {
        let mut command = home.pewter(&format!("bench --device cpu {option} -m"));
        command.arg(image_model(model));
        command
    };
    for option in ["-p 512", "-n 1", "-d 0", "--parallel 1", "--tests pp8", "-c 8", "--kv-cache f16"] {
        bench("z-image", option)
            .fails(2, "does not apply to an image model")
            .says(option.split(' ').next().unwrap());
    }
    for option in ["-p 512", "--vae a", "--quantize q8_0"] {
        bench("esrgan-x2", option).fails(2, "does not apply to an upscaler");
    }
    bench("z-image", "--size 32x32,33x32").fails(2, "16");
}
