//! `pewter chat` with its input piped.

use pewter_testing::fixture;
use serde_json::{Value, json};

use crate::support::{Home, Ran, Run};

pub const CHAT: &str = "chat --device cpu -t 1 --temp 0";

fn chat(home: &Home, options: &str, input: &str) -> Ran {
    home.pewter(&format!("{CHAT} {options}")).run_with_input(input.as_bytes())
}

fn read_json(home: &Home, name: &str) -> Value {
    serde_json::from_slice(&std::fs::read(home.path(name)).unwrap()).unwrap()
}

/// What `role` said in a saved chat.
pub fn said(home: &Home, name: &str, role: &str) -> Vec<String> {
    let saved = read_json(home, name);
    let messages = saved["messages"].as_array().unwrap().iter().filter(|message| message["role"] == role);
    messages.map(|message| message["content"].as_str().unwrap().to_owned()).collect()
}

/// For each reply, the tokens of its prompt, those of them that were cached, and those that it wrote.
fn counts(ran: &Ran) -> Vec<[usize; 3]> {
    let numbers = |line: &str| {
        let mut numbers = line.split(' ').filter_map(|word| word.parse().ok());
        [(); 3].map(|()| numbers.next().unwrap())
    };
    ran.stderr.lines().filter(|line| line.starts_with("Read ")).map(numbers).collect()
}

fn prompt_tokens(home: &Home, messages: &[Value]) -> usize {
    home.write("prompt.json", json!({ "messages": messages }).to_string());
    home.pewter("tokenize --chat -f prompt.json").json().as_array().unwrap().len()
}

fn sample() -> String {
    std::fs::read_to_string(fixture("chat-v1.json")).unwrap().replace("\r\n", "\n")
}

#[test]
fn the_first_reply_is_that_of_generate() {
    let (home, options) = (Home::new(), "--device cpu -t 1 -n 12 --temp 2 --top-k 9 --seed 3 --system terse");
    let generated = home.pewter(&format!("generate hi --json {options}")).json();
    home.pewter(&format!("chat {options}")).run_with_input(b"hi\n/save a\n").ok();
    assert_eq!(said(&home, "a", "assistant"), [generated["text"].as_str().unwrap()]);
    home.pewter("chat --top-p 95").fails(2, "top-p is 95");
}

#[test]
fn earlier_turns_are_not_recomputed() {
    let (home, message) = (Home::new(), "Why is the sky blue? ".repeat(12) + "\n");
    let counts = counts(&chat(&home, "-n 4", &message.repeat(4)).ok());
    assert!(counts.len() == 4 && counts[0][0] > 128 && counts[0][1] == 0, "{counts:?}");
    for pair in counts.windows(2) {
        assert!(pair[1][1] >= pair[0][0] / 64 * 64 && pair[1][0] > pair[0][0], "{counts:?}");
    }
}

#[test]
fn a_full_context_drops_old_turns_in_large_steps_and_keeps_the_system_prompt() {
    let (home, system) = (Home::new(), "The system listens to the user. ".repeat(8));
    let turns = String::from_iter((0..40).map(|turn| format!("Question {turn}?\n")));
    let ran = chat(&home, "-c 512 -n 4", &format!("/system {system}\n{turns}/save a\n")).ok();
    let (counts, drops) = (counts(&ran), ran.stderr.matches("dropped the oldest").count());
    assert!(counts.len() == 40 && (2..=6).contains(&drops), "{ran:?}");
    assert!(counts.iter().all(|&[read, _, wrote]| read + wrote <= 512 && wrote == 4), "{counts:?}");
    assert!(counts[1..].iter().all(|&[_, cached, _]| cached >= 64), "the system prompt's page: {counts:?}");
    assert_eq!(counts.windows(2).filter(|pair| pair[1][1] < pair[0][0] / 64 * 64).count(), drops);

    // The last prompt is the system message and the latest turns, and the file has them all.
    let saved = read_json(&home, "a");
    let messages = saved["messages"].as_array().unwrap();
    assert_eq!(messages.len(), 81);
    let dropped = ran.stderr.split("dropped the oldest ").skip(1);
    let dropped: usize = dropped.map(|rest| rest.split(' ').next().unwrap().parse().unwrap_or(1)).sum();
    assert_eq!(
        prompt_tokens(&home, &[&messages[..1], &messages[1 + 2 * dropped..80]].concat()),
        counts[39][0]
    );
}

#[test]
fn a_reply_that_fills_the_context_goes_on_without_the_old_turns() {
    let home = Home::new();
    let turn = [
        json!({ "role": "user", "content": "7".repeat(700) }),
        json!({ "role": "assistant", "content": "" }),
    ];
    home.write("long", json!({ "format": "pewter-chat", "version": 1, "messages": turn }).to_string());
    // Room for a quarter of the context, so nothing is dropped before the reply.
    let ran = chat(&home, "-c 1024 -n 320", "/load long\nhi\n").ok().says("dropped the oldest turn");
    assert_eq!(counts(&ran)[0][2], 320, "{ran:?}");
    let kept = chat(&home, "-c 1024 -n 256", "/load long\nhi\n").ok();
    assert!(
        !kept.stderr.contains("dropped")
            && ran.stdout.starts_with(kept.stdout.trim_end_matches(['\n', '\u{fffd}']))
    );
}

#[test]
fn a_message_that_is_too_long_loses_nothing() {
    let (home, long) = (Home::new(), "7".repeat(300));
    let ran = chat(&home, "-c 256 -n 4", &format!("one\n{long}\ntwo\n/save a\n")).says("it was not sent");
    assert!(ran.status == Some(1) && !ran.stderr.contains("dropped"), "{ran:?}");
    let without = chat(&home, "-c 256 -n 4", "one\ntwo\n/save b\n").ok();
    assert_eq!((counts(&ran), read_json(&home, "a")), (counts(&without), read_json(&home, "b")));
}

#[test]
fn commands_and_quoted_lines() {
    let home = Home::new();
    let input = "\u{feff}/system \"\"\"Be\r\nbrief\"\"\"\r\nold\n/clear\n\n\"\"\"\nfirst\n\n/exit\n\"\"\"\n/usr/bin is?\n /help\n\
                 /save \"a b\"\n/system\n/system -\n/system\n/help\n/save ~/c\n/exit\nunread\n";
    let ran = chat(&home, "-n 2", input).ok().says("Be\nbrief\n").says("no system prompt").says("/load FILE");
    assert_eq!(counts(&ran).len(), 4);
    assert_eq!(said(&home, "a b", "user"), ["first\n\n/exit", "/usr/bin is?", " /help"]);
    assert_eq!(
        (said(&home, "a b", "system"), said(&home, "c", "system")),
        (vec!["Be\nbrief".into()], vec![])
    );
    for (input, message) in [
        ("/sav a\n", "no command /sav"),
        ("/save\n", "name a file"),
        ("/clear all\n", "takes nothing"),
        ("/save absent/a\n", "cannot write"),
        ("\"\"\"open\n", "ended within"),
    ] {
        let ran = chat(&home, "", input).says(message);
        assert_eq!((ran.status, ran.stdout.as_str()), (Some(1), ""));
    }
}

#[test]
fn a_chat_of_version_1_loads_and_is_saved_as_it_was() {
    let home = Home::new();
    home.write("v1", sample());
    home.write("notepad", format!("\u{feff}{}", sample().replace('\n', "\r\n")));
    let ran = chat(&home, "-n 2", "/load notepad\n/save a\nold\n/load v1\n/save b\nhi\n")
        .ok()
        .says("Loaded 2 turns");
    for name in ["a", "b"] {
        assert_eq!(std::fs::read_to_string(home.path(name)).unwrap(), sample());
    }
    let mut messages = read_json(&home, "v1")["messages"].as_array().unwrap().clone();
    messages.push(json!({ "role": "user", "content": "hi" }));
    assert_eq!(counts(&ran)[1][0], prompt_tokens(&home, &messages));
}

#[test]
fn a_file_that_is_no_sound_chat_is_neither_loaded_nor_replaced() {
    let home = Home::new();
    home.write("v1", sample());
    for (text, message) in [
        (sample().replace("\"version\": 1", "\"version\": 3"), "version 3"),
        (sample().replace("\"version\": 1", "\"version\": \"1\""), "no valid version"),
        (sample()[..200].into(), "damaged"),
        (sample().replacen("assistant", "tool", 1), "message 3 should have the role \"assistant\""),
        (sample().replace("\"Is it hard?\"", "7"), "message 4 has no text"),
        (r#"{"messages": []}"#.into(), "not a saved chat"),
        ("my notes".into(), "not a saved chat"),
    ] {
        home.write("other", &text);
        let ran = chat(&home, "", "/load v1\n/load other\n/save other\n/save after\n").says(message);
        assert_eq!(ran.says("left as it is").status, Some(1));
        assert_eq!(std::fs::read_to_string(home.path("other")).unwrap(), text);
        assert_eq!(std::fs::read_to_string(home.path("after")).unwrap(), sample());
    }
    chat(&home, "", "/load absent\n/load .\n/save .\n").says("cannot read absent").says("3 of the entries");
    chat(&home, "", "/save after\n").ok().says("over the chat in after");
    assert_eq!(home.names().len(), 3, "a partial file is left: {:?}", home.names());
}

#[test]
fn reasoning_is_shown_apart() {
    let home = Home::new();
    home.write("template", "{% for message in messages %}{{ message.content }}{% endfor %}<think>");
    let ran = chat(&home, "-n 8 --chat-template template", "hi\n").ok().says("Reasoning:\n");
    assert_eq!(ran.says("left out of the conversation").stdout, "");
}

#[test]
fn control_characters_are_shown_and_saved_but_not_obeyed() {
    let home = Home::new();
    let is_command = |character: char| character.is_control() && !['\n', '\t'].contains(&character);
    let input = "hi\n".repeat(6) + "/save a\n/system \x1b[2J\u{9b}\n/system\n";
    let mut command = home.pewter("chat --device cpu -t 1 -n 200 --temp 50 --top-k 0 --seed 1");
    let ran = command.run_with_input(input.as_bytes()).ok().says("␛[2J\u{fffd}");
    assert!(said(&home, "a", "assistant").concat().contains('\x1b') && ran.stdout.contains('␛'), "{ran:?}");
    assert!(!ran.stdout.contains(is_command) && !ran.stderr.contains(is_command), "{ran:?}");
}

#[test]
fn a_model_without_a_template_is_refused_at_the_start() {
    let home = Home::with_model();
    home.edit_json("model/tokenizer_config.json", |config| config["chat_template"] = Value::Null);
    home.pewter(&format!("{CHAT} -m model")).fails(1, "--chat-template");
}
