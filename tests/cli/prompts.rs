//! The ways in which a prompt reaches `generate`.

use std::io::{BufRead, BufReader, PipeReader, PipeWriter, Write, pipe};
use std::process::{Command, Stdio};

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

/// Sends `early`, and `late` only once the command has said that it is waiting.
fn with_slow_pipe(
    mut command: Command,
    (reader, mut writer): (PipeReader, PipeWriter),
    [early, late]: [&str; 2],
) -> Ran {
    writer.write_all(early.as_bytes()).unwrap();
    let mut child = command.stdin(reader).stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap();
    let mut notes = BufReader::new(child.stderr.take().unwrap()).lines();
    assert!(notes.any(|line| line.unwrap().starts_with("Waiting for standard input")));
    writer.write_all(late.as_bytes()).unwrap();
    drop(writer);
    Ran::from(child.wait_with_output().unwrap()).ok()
}

#[test]
fn a_slow_pipe_is_read_to_its_end_with_a_notice() {
    let home = Home::new();
    let expected = of_argument(&home, "late\n\nhi");
    for (arguments, parts) in [("hi", ["", "late"]), ("-f - hi", ["la", "te"])] {
        assert_eq!(outcome(&with_slow_pipe(generate(&home, arguments), pipe().unwrap(), parts)), expected);
    }
    let line =
        with_slow_pipe(generate(&home, "--batch -"), pipe().unwrap(), ["", r#"{"prompt": "late\n\nhi"}"#]);
    assert_eq!(outcome(&line), expected);
}

#[cfg(unix)]
#[test]
fn a_pipe_that_does_not_block_is_waited_for_too() {
    use std::os::fd::AsRawFd;
    let (home, ends) = (Home::new(), pipe().unwrap());
    // SAFETY: the descriptor is open, and the call takes no pointers.
    assert_eq!(unsafe { libc::fcntl(ends.0.as_raw_fd(), libc::F_SETFL, libc::O_NONBLOCK) }, 0);
    let ran = with_slow_pipe(generate(&home, "hi"), ends, ["", "late"]);
    assert_eq!(outcome(&ran), of_argument(&home, "late\n\nhi"));
}
