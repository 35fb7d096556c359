//! Text from files and from standard input.

use std::io::{self, BufRead, IsTerminal, Read};
use std::path::Path;
use std::sync::mpsc::{self, RecvTimeoutError};
use std::time::Duration;

use super::failure::{Failure, Result};
use super::terminal;

/// How long a pipe may stay silent when the command has a prompt without it.
const PATIENCE: Duration = Duration::from_secs(1);

pub const STDIN: &str = "-";

/// A UTF-8 file, byte for byte. [`STDIN`] is standard input.
pub fn exact_text(path: &Path) -> Result<String> {
    let bytes = if path == STDIN {
        let mut bytes = Vec::new();
        io::stdin().read_to_end(&mut bytes).map(|_| bytes)
    } else {
        std::fs::read(path)
    };
    let name = name(path);
    let bytes = bytes.map_err(|error| {
        Failure::Failed(format!("cannot read {name}: {error}; check the path and its permissions"))
    })?;
    if bytes.starts_with(b"\xff\xfe") || bytes.starts_with(b"\xfe\xff") {
        return Err(Failure::Failed(format!("{name} is UTF-16 or UTF-32 text; save it as UTF-8")));
    }
    String::from_utf8(bytes).map_err(|error| {
        let at = error.utf8_error().valid_up_to();
        Failure::Failed(format!("{name} is not UTF-8 text (see byte {at}); save it as UTF-8"))
    })
}

/// A file as its writer saw it: no byte-order mark, and `\n` for each line ending.
pub fn text(path: &Path) -> Result<String> {
    let text = exact_text(path)?;
    if text.contains('\0') {
        return Err(Failure::Failed(format!(
            "{} holds NUL bytes, so it is UTF-16 or not text at all; save it as UTF-8",
            name(path)
        )));
    }
    Ok(text.strip_prefix('\u{feff}').unwrap_or(&text).replace("\r\n", "\n").replace('\r', "\n"))
}

pub fn name(path: &Path) -> String {
    if path == STDIN { "standard input".into() } else { path.display().to_string() }
}

/// What is piped in, if it starts promptly. A parent that leaves its pipe open must not hang a script.
pub fn piped_text() -> Result<Option<String>> {
    if io::stdin().is_terminal() {
        return Ok(None);
    }
    let (sender, started) = mpsc::channel();
    std::thread::spawn(move || sender.send(io::stdin().lock().fill_buf().is_ok()));
    match started.recv_timeout(PATIENCE) {
        Ok(true) => text(Path::new(STDIN)).map(Some),
        // Not readable at all, as under nohup.
        Ok(false) | Err(RecvTimeoutError::Disconnected) => Ok(None),
        Err(RecvTimeoutError::Timeout) => {
            terminal::note(
                "Standard input was silent for a second and is skipped; use `-f -` to wait for it",
            );
            Ok(None)
        }
    }
}
