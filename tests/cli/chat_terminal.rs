//! `pewter chat` on a pseudo-terminal.

use std::os::unix::fs::PermissionsExt;
use std::time::Duration;

use serde_json::json;

use crate::chat::{CHAT, said};
use crate::support::Home;
use crate::terminal::{CTRL_C, EDITING, ENTERED, Terminal};

const HISTORY: &str = "own/chat-history";

fn start(home: &Home, options: &str) -> Terminal {
    let mut command = home.pewter(&format!("{CHAT} {options}"));
    command.env("PEWTER_CACHE_DIR", home.path("own"));
    Terminal::start(command)
}

#[test]
fn lines_are_edited_pasted_and_broken() {
    let home = Home::new();
    let mut terminal = start(&home, "-n 2");
    terminal.enter("wrld\x1b[D\x1b[D\x1b[Do\x01hello \r");
    terminal.enter("\x1b[200~fn a() {\r\t/exit\r}\x1b[201~\r");
    terminal.enter("one\x1b\rtwo\r");
    assert!(terminal.enter(&format!("never mind{CTRL_C}")).contains("Ctrl-D or /exit leaves"));
    assert!(terminal.enter("/nothing\r").contains("no command"));
    // Typed ahead, as by a terminal that does not mark its pastes.
    terminal.press("\"\"\"three\rfour\"\"\"\r/save a\r");
    terminal.expect("Saved 4 turns");
    terminal.expect(EDITING);
    terminal.leave();
    assert_eq!(said(&home, "a", "user"), ["hello world", "fn a() {\n\t/exit\n}", "one\ntwo", "three\nfour"]);
}

#[test]
fn history_outlives_a_chat_unless_it_is_turned_off() {
    let home = Home::new();
    let mut terminal = start(&home, "-n 2");
    terminal.enter("kept\x1b\rtoo\r");
    terminal.enter(" secret\r");
    terminal.leave();
    let history = std::fs::read(home.path(HISTORY)).unwrap();
    assert_eq!(home.path(HISTORY).metadata().unwrap().permissions().mode() & 0o077, 0);

    let mut terminal = start(&home, "-n 2 --no-history");
    terminal.enter("\x1b[Aprivate\r");
    terminal.enter("/save a\r");
    terminal.leave();
    assert_eq!(said(&home, "a", "user"), ["private"]);
    assert_eq!(std::fs::read(home.path(HISTORY)).unwrap(), history);

    let mut terminal = start(&home, "-n 2");
    terminal.enter("\x1b[A\r");
    terminal.enter("/save a\r");
    terminal.leave();
    assert_eq!(said(&home, "a", "user"), ["kept\ntoo"]);
}

#[test]
fn ctrl_c_stops_a_reply_or_a_prefill_and_not_the_program() {
    let home = Home::new();
    let turn = [
        json!({ "role": "user", "content": "7".repeat(90_000) }),
        json!({ "role": "assistant", "content": "" }),
    ];
    home.write("long", json!({ "format": "pewter-chat", "version": 1, "messages": turn }).to_string());
    let mut terminal = start(&home, "-c 131072");

    terminal.press("hi\r");
    terminal.expect(ENTERED);
    // The random model's first bytes that are no character.
    terminal.expect("\u{fffd}");
    assert!(terminal.enter(CTRL_C).contains("Stopped"));
    terminal.enter("/save a\r");
    assert!(said(&home, "a", "assistant")[0].contains('\u{fffd}'));

    terminal.enter("/load long\r");
    terminal.press("hi\r");
    terminal.expect(ENTERED);
    // Nothing shows when the prefill starts, so the key may come too soon.
    let stopped = (0..60).any(|_| {
        terminal.press(CTRL_C);
        terminal.wait_for("left out of the conversation", Duration::from_secs(1)).is_some()
    });
    assert!(stopped, "{:?}", terminal.unread);
    terminal.expect(EDITING);
    terminal.press("/save b\r");
    terminal.expect("Saved 1 turn");
    terminal.expect(EDITING);
    terminal.leave();
}
