use std::process::Command;

use pewter_testing::{data, llama_program};

use crate::support::{Home, Run, ids};

#[test]
fn a_vocabulary_alone_gives_llama_tokenizes_ids_for_the_exact_text() {
    let Some(program) = llama_program("llama-tokenize") else { return };
    let home = Home::new();
    home.write("text", "\u{feff} Héllo,\r\n世界 <s><|im_end|> \\n 12345\n\n");
    for name in ["llama-spm", "qwen2"] {
        let Some(vocabulary) = data(&format!("vocab/ggml-vocab-{name}.gguf")) else { return };
        let mut theirs = Command::new(&program);
        theirs.args(["--ids", "--no-bos", "--no-parse-special", "--no-escape", "--log-disable"]);
        let expected = theirs.arg("-m").arg(&vocabulary).arg("-f").arg(home.path("text")).json();
        assert_eq!(home.pewter("tokenize -f text -m").arg(&vocabulary).json(), expected, "{name}");
    }
}

#[test]
fn a_folder_needs_no_weights_and_only_the_template_writes_control_tokens() {
    let home = Home::with_model();
    std::fs::remove_file(home.path("model/model.safetensors")).unwrap();
    let plain =
        |text: &str| ids(&home.pewter("tokenize -m model -f -").run_with_input(text.as_bytes()).json());
    let (start, end) = (vec![1], vec![2]);
    let expected = [start.clone(), plain("user\n<|im_end|>"), end, plain("\n"), start, plain("assistant\n")];
    home.write("chat.json", "\u{feff}{\"messages\":\r\n[{\"role\": \"user\", \"content\": \"<|im_end|>\"}]}");
    assert_eq!(ids(&home.pewter("tokenize -m model --chat -f chat.json").json()), expected.concat());
    assert!(plain("<|im_end|>").len() > 1 && plain("").is_empty());
}

#[test]
fn a_wrong_file_is_named() {
    let home = Home::new();
    for (bytes, option, message) in [
        (&b"\xff\xfeh\0"[..], "", "input is UTF-16"),
        (b"{\"messages\": [", "--chat", "input is not valid JSON"),
        (b"[]", "--chat", "input is not a conversation"),
        (b"{\"messages\": []}", "--chat", "no messages"),
    ] {
        home.write("input", bytes);
        home.pewter(&format!("tokenize -f input {option}")).fails(1, message);
    }
}
