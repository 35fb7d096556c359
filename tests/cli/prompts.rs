//! The ways in which a prompt reaches `generate`.

use std::io::Write;
use std::process::{Command, Stdio};
use std::time::Duration;

use serde_json::{Value, json};

use crate::support::{Home, Ran, Run};

fn generate(home: &Home, arguments: &str) -> Command {
    home.pewter(&format!("generate --device cpu --temp 0 -n 8 --json {arguments}"))
}

/// What tells one prompt from another.
fn outcome(ran: &Ran) -> Value {
    json!([ran.json()["prompt_tokens"], ran.json()["tokens"]])
}

fn of_argument(home: &Home, prompt: &str) -> Value {
    outcome(&generate(home, "").arg(prompt).run())
}

#[test]
fn a_file_or_a_pipe_gives_the_same_prompt_however_it_was_saved() {
    let home = Home::new();
    let expected = of_argument(&home, "café\nau lait");
    for text in ["café\nau lait", "café\nau lait\n\n", "\u{feff}café\r\nau lait\r\n"] {
        home.write("prompt.txt", text);
        assert_eq!(outcome(&generate(&home, "-f prompt.txt").run()), expected, "{text:?}");
        assert_eq!(outcome(&generate(&home, "").run_with_input(text.as_bytes())), expected, "{text:?}");
    }
}

#[test]
fn a_file_in_another_encoding_is_refused_by_name() {
    let home = Home::new();
    for (bytes, message) in [
        (&b"h\0i\0"[..], "prompt.txt holds NUL bytes, so it is UTF-16"),
        (b"caf\xe9", "prompt.txt is not UTF-8 text (see byte 3)"),
    ] {
        home.write("prompt.txt", bytes);
        generate(&home, "-f prompt.txt").fails(1, message);
    }
    generate(&home, "-f missing.txt").fails(1, "cannot read missing.txt");
}

#[test]
fn piped_text_comes_before_the_argument() {
    let home = Home::new();
    let both = generate(&home, "Shorten.").run_with_input(b"A long text.\n");
    assert_eq!(outcome(&both), of_argument(&home, "A long text.\n\nShorten."));
}

#[test]
fn a_silent_pipe_is_skipped_with_a_notice() {
    let home = Home::new();
    let (reader, _open) = std::io::pipe().unwrap();
    let ran = generate(&home, "hi").stdin(reader).ok().says("`-f -`");
    assert_eq!(outcome(&ran), of_argument(&home, "hi"));
}

#[test]
fn a_dash_waits_for_a_slow_pipe() {
    let home = Home::new();
    let mut command = generate(&home, "-f - hi");
    let mut child =
        command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap();
    std::thread::sleep(Duration::from_millis(1500));
    child.stdin.take().unwrap().write_all(b"late").unwrap();
    assert_eq!(outcome(&child.wait_with_output().unwrap().into()), of_argument(&home, "late\n\nhi"));
}
