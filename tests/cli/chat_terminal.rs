//! `pewter chat` on a pseudo-terminal.

use std::fs::File;
use std::io::{Read, Write};
use std::os::fd::{FromRawFd, OwnedFd};
use std::os::unix::fs::PermissionsExt;
use std::os::unix::process::CommandExt;
use std::process::Child;
use std::ptr::null_mut;
use std::sync::mpsc::{self, Receiver};
use std::time::{Duration, Instant};

use serde_json::json;

use crate::chat::{CHAT, said};
use crate::support::Home;

const PATIENCE: Duration = Duration::from_secs(60);
/// The editor asks for pastes to be marked as it starts to read, and takes that back when it has a line.
const EDITING: &str = "\x1b[?2004h";
const ENTERED: &str = "\x1b[?2004l";
const CTRL_C: &str = "\x03";
const HISTORY: &str = "own/chat-history";

struct Terminal {
    child: Child,
    keys: File,
    screen: Receiver<Vec<u8>>,
    unread: String,
}

impl Terminal {
    /// Returns at the first prompt.
    fn start(home: &Home, options: &str) -> Self {
        let (mut keys, mut device) = (0, 0);
        let mut size = libc::winsize { ws_row: 24, ws_col: 80, ws_xpixel: 0, ws_ypixel: 0 };
        // SAFETY: `openpty` accepts null for the name and the settings, and on success gives two new
        // descriptors that nothing else owns.
        let (keys, device) = unsafe {
            assert_eq!(libc::openpty(&mut keys, &mut device, null_mut(), null_mut(), &raw mut size), 0);
            (File::from_raw_fd(keys), OwnedFd::from_raw_fd(device))
        };
        let mut command = home.pewter(&format!("{CHAT} {options}"));
        command.env("TERM", "xterm").env("NO_COLOR", "1").env("PEWTER_CACHE_DIR", home.path("own"));
        command.stdin(device.try_clone().unwrap()).stdout(device.try_clone().unwrap()).stderr(device);
        // SAFETY: both are plain system calls, which may be made between fork and exec. They make the terminal
        // the child's own, so that Ctrl-C signals it and nothing else.
        unsafe {
            command.pre_exec(|| match libc::setsid() >= 0 && libc::ioctl(0, libc::TIOCSCTTY as _, 0) == 0 {
                true => Ok(()),
                false => Err(std::io::Error::last_os_error()),
            });
        }
        let ((sender, screen), mut output) = (mpsc::channel(), keys.try_clone().unwrap());
        std::thread::spawn(move || {
            let mut bytes = [0; 4096];
            while let Ok(len @ 1..) = output.read(&mut bytes)
                && sender.send(bytes[..len].to_vec()).is_ok()
            {}
        });
        let mut terminal = Self { child: command.spawn().unwrap(), keys, screen, unread: String::new() };
        terminal.expect(EDITING);
        terminal
    }

    fn press(&mut self, keys: &str) {
        self.keys.write_all(keys.as_bytes()).unwrap();
    }

    /// What is shown up to the next `text`, if that comes in time.
    fn wait_for(&mut self, text: &str, time: Duration) -> Option<String> {
        let deadline = Instant::now() + time;
        loop {
            if let Some(start) = self.unread.find(text) {
                return Some(self.unread.drain(..start + text.len()).collect());
            }
            let bytes = self.screen.recv_timeout(deadline.checked_duration_since(Instant::now())?).ok()?;
            self.unread += &String::from_utf8_lossy(&bytes);
        }
    }

    #[track_caller]
    fn expect(&mut self, text: &str) -> String {
        let shown = self.wait_for(text, PATIENCE);
        assert!(shown.is_some(), "{text:?} is not in {:?}", self.unread);
        shown.unwrap()
    }

    /// Presses keys that end an entry, and returns what is shown up to the next prompt.
    #[track_caller]
    fn enter(&mut self, keys: &str) -> String {
        self.press(keys);
        self.expect(EDITING)
    }

    fn leave(mut self) {
        self.press("\x04");
        self.expect(ENTERED);
        assert_eq!(self.child.wait().unwrap().code(), Some(0));
    }
}

impl Drop for Terminal {
    fn drop(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}

#[test]
fn lines_are_edited_pasted_and_broken() {
    let home = Home::new();
    let mut terminal = Terminal::start(&home, "-n 2");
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
    let mut terminal = Terminal::start(&home, "-n 2");
    terminal.enter("kept\x1b\rtoo\r");
    terminal.enter(" secret\r");
    terminal.leave();
    let history = std::fs::read(home.path(HISTORY)).unwrap();
    assert_eq!(home.path(HISTORY).metadata().unwrap().permissions().mode() & 0o077, 0);

    let mut terminal = Terminal::start(&home, "-n 2 --no-history");
    terminal.enter("\x1b[Aprivate\r");
    terminal.enter("/save a\r");
    terminal.leave();
    assert_eq!(said(&home, "a", "user"), ["private"]);
    assert_eq!(std::fs::read(home.path(HISTORY)).unwrap(), history);

    let mut terminal = Terminal::start(&home, "-n 2");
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
    let mut terminal = Terminal::start(&home, "-c 131072");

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
