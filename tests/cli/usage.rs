use crate::support::{Home, Run};

const COMMANDS: [&str; 21] = [
    "man",
    "completions",
    "serve",
    "chat",
    "embed",
    "stress",
    "doctor",
    "shaders",
    "generate",
    "pull",
    "list",
    "info",
    "rm",
    "devices",
    "bench",
    "perplexity",
    "tokenize",
    "transcribe",
    "logits",
    "image",
    "upscale",
];

#[test]
fn pewter_alone_suggests_a_first_command() {
    let ran = Home::new().pewter("").ok();
    assert!(ran.stdout.contains("pewter generate -m HuggingFaceTB/SmolLM2-135M-Instruct"), "{ran:?}");
    assert!(COMMANDS.iter().all(|command| ran.stdout.contains(&format!("\n  {command} "))), "{ran:?}");
}

#[test]
fn each_help_fits_a_screen() {
    for command in COMMANDS.into_iter().chain(["", "shaders export"]) {
        let help = Home::new().pewter(&format!("{command} --help")).ok().stdout;
        assert!(help.lines().count() <= 32, "{help}");
        assert!(help.lines().all(|line| line.chars().count() <= 100), "{help}");
    }
}

#[test]
fn wrong_usage_exits_with_2() {
    let home = Home::new();
    home.pewter("generate hi").env_remove("PEWTER_MODEL").fails(2, "--model");
    for (arguments, message) in [
        ("generat hi", "generate"),
        ("generate", "the prompt is empty"),
        ("generate why is the sky blue", "put it in quotes"),
        ("image org/name cup", "the model after -m"),
        ("logits --tokens 1 -o -", "name a file"),
        ("generate hi --temp -1", "the temperature is -1"),
        ("generate hi --top-p 95", "top-p is 95"),
        ("generate hi --stop=", "a stop string is empty"),
        ("generate hi --raw --system terse", "cannot be used with"),
        ("generate hi --quantize q3_k", "q8_0"),
        ("generate hi --kv-cache q4_0", "q8_0"),
        ("generate hi -c 0", "--context"),
        ("generate hi -t 0", "--threads"),
        ("generate hi --device cpu,gpu:0", "put it last"),
        ("logits --tokens 1,x -o out", "token ids such as 1,2,3"),
        ("bench -p 0 -n 0", "nothing to time"),
        ("bench --tests tg8@128", "as in tg128@d128x32"),
        ("bench --tests tg8 -d 4", "cannot be used with"),
        ("rm", "name a model"),
    ] {
        home.pewter(arguments).fails(2, message);
    }
}

#[test]
fn a_model_that_is_missing_or_damaged_is_named() {
    let home = Home::with_model();
    home.pewter("generate -m missing.gguf hi").fails(1, "no such file or folder: missing.gguf");
    home.pewter("generate -m some/model hi").fails(1, "HF_HUB_OFFLINE");
    let weights = std::fs::read(home.path("model/model.safetensors")).unwrap();
    home.write("model/model.safetensors", &weights[..weights.len() - 100]);
    for command in ["generate hi", "bench", "logits --tokens 1 -o out", "info"] {
        home.pewter(&format!("{command} -m model")).fails(1, "truncated").says(&weights.len().to_string());
    }
}
