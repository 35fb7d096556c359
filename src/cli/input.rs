//! Text from files and from standard input.

use std::fs::File;
use std::io::{self, BufRead, BufReader, IsTerminal, Read};
use std::path::Path;
use std::sync::mpsc::{self, RecvTimeoutError};
use std::time::Duration;

use super::failure::{Failure, Result};
use super::terminal;

/// How long a pipe may stay silent when the command has a prompt without it.
const PATIENCE: Duration = Duration::from_secs(1);

pub const STDIN: &str = "-";

/// A file that is meant to be UTF-8. [`STDIN`] is standard input.
pub fn bytes(path: &Path) -> Result<Vec<u8>> {
    let bytes = if path == STDIN {
        let mut bytes = Vec::new();
        io::stdin().read_to_end(&mut bytes).map(|_| bytes)
    } else {
        std::fs::read(path)
    };
    let name = name(path);
    let bytes = bytes.map_err(|error| unreadable(&name, &error))?;
    if bytes.starts_with(b"\xff\xfe") || bytes.starts_with(b"\xfe\xff") {
        return Err(Failure::Failed(format!("{name} is UTF-16 or UTF-32 text; save it as UTF-8")));
    }
    Ok(bytes)
}

/// A UTF-8 file, byte for byte.
pub fn exact_text(path: &Path) -> Result<String> {
    String::from_utf8(bytes(path)?).map_err(|error| {
        let (name, at) = (name(path), error.utf8_error().valid_up_to());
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

/// A file's lines as they arrive, without their endings or a byte-order mark.
pub fn lines(path: &Path) -> Result<impl Iterator<Item = Result<String>> + Send + use<>> {
    let name = name(path);
    let source: Box<dyn Read + Send> = if path == STDIN {
        Box::new(io::stdin())
    } else {
        Box::new(File::open(path).map_err(|error| unreadable(&name, &error))?)
    };
    Ok(BufReader::new(source).split(b'\n').zip(1u64..).map(move |(bytes, number)| {
        let bytes = bytes.map_err(|error| unreadable(&name, &error))?;
        let line = str::from_utf8(&bytes).ok().filter(|line| !line.contains('\0')).ok_or_else(|| {
            Failure::Failed(format!("line {number} of {name} is not UTF-8 text; save it as UTF-8"))
        })?;
        let line = line.strip_prefix('\u{feff}').filter(|_| number == 1).unwrap_or(line);
        Ok(line.strip_suffix('\r').unwrap_or(line).to_owned())
    }))
}

pub fn unreadable(name: &str, error: &io::Error) -> Failure {
    Failure::Failed(format!("cannot read {name}: {error}; check the path and its permissions"))
}

pub fn name(path: &Path) -> String {
    if path == STDIN { "standard input".into() } else { path.display().to_string() }
}

/// The part of a prompt that comes from `file` or else a pipe, which is not waited for if it `is_optional`.
pub fn document(file: Option<&Path>, is_optional: bool) -> Result<Option<String>> {
    match file {
        Some(file) => text(file).map(Some),
        None if io::stdin().is_terminal() => Ok(None),
        None if is_optional => piped_text(),
        None => text(Path::new(STDIN)).map(Some),
    }
}

/// The document, a blank line and the argument.
pub fn prompt(document: Option<&str>, argument: Option<&str>, may_be_empty: bool) -> Result<String> {
    let parts: Vec<&str> = document.into_iter().chain(argument).filter(|part| !part.is_empty()).collect();
    if parts.is_empty() && !may_be_empty {
        return Err(Failure::Usage(
            "the prompt is empty; give it as an argument, with -f FILE or through a pipe".into(),
        ));
    }
    Ok(parts.join("\n\n"))
}

/// What is piped in, if it starts promptly. A parent that leaves its pipe open must not hang a script.
fn piped_text() -> Result<Option<String>> {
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
