//! Standard input, which is always waited for, with a notice when that takes long.

use std::io::{self, IsTerminal, Read};
use std::sync::mpsc::{self, RecvTimeoutError};
use std::thread;
use std::time::Duration;

use crate::cli::terminal;

const PATIENCE: Duration = Duration::from_secs(1);
const POLL_INTERVAL: Duration = Duration::from_millis(10);

pub struct Stdin {
    /// Taken by the first read, which starts the clock.
    notice: Option<&'static str>,
    /// Dropping it calls the notice off.
    awaited: Option<mpsc::Sender<()>>,
    is_read_whole: bool,
}

/// For a command that needs all of it before it can begin.
pub fn stdin() -> Stdin {
    let notice = match io::stdin().is_terminal() {
        true => "Waiting for standard input to end; type the text, and then Ctrl-D",
        false => "Waiting for standard input to end; if it has nothing to add, run this with `< /dev/null`",
    };
    Stdin { notice: Some(notice), awaited: None, is_read_whole: true }
}

/// For a command that answers each line as it comes, where only the first can seem to hang.
pub(super) fn stdin_lines() -> Stdin {
    Stdin { notice: Some("Waiting for standard input to send a line"), awaited: None, is_read_whole: false }
}

impl Read for Stdin {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        if let Some(notice) = self.notice.take() {
            let (awaited, arrived) = mpsc::channel();
            self.awaited = Some(awaited);
            let _ = thread::Builder::new().spawn(move || {
                if arrived.recv_timeout(PATIENCE) == Err(RecvTimeoutError::Timeout) {
                    terminal::note(notice);
                }
            });
        }
        let count = loop {
            match io::stdin().read(buffer) {
                // Another program that shares the pipe, such as Node.js, may have made it non-blocking.
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => thread::sleep(POLL_INTERVAL),
                read => break read?,
            }
        };
        if count == 0 || !self.is_read_whole {
            self.awaited = None;
        }
        Ok(count)
    }
}
