//! Text from files and from standard input.

mod in_order;
mod lines;
mod stdin;

use std::fs::File;
use std::io::{self, BufRead, BufReader, IsTerminal, Read};
use std::path::Path;

use encoding_rs_io::DecodeReaderBytes;

pub use self::in_order::{in_order, in_order_with_gaps};
pub use self::lines::{Line, Lines};
pub use self::stdin::stdin;
use super::failure::{Failure, Result};

/// Of a prompt, a schema or a line: some four million tokens. A model or a log that is named by mistake is
/// then not read into memory.
pub const MAX_BYTES: u64 = 16 << 20;
/// Of a text to tokenize or to score.
const MAX_CORPUS_BYTES: u64 = 1 << 30;

const HAS_NUL: &str =
    "holds NUL bytes, so it is UTF-16 without a byte-order mark or not text at all; save it as UTF-8";

pub const STDIN: &str = "-";

type Source = Box<dyn BufRead + Send>;

/// [`STDIN`] is standard input.
fn open(path: &Path) -> io::Result<Source> {
    if path == STDIN {
        return Ok(Box::new(BufReader::new(stdin())));
    }
    let file = File::open(path)?;
    if file.metadata()?.is_dir() {
        return Err(io::ErrorKind::IsADirectory.into());
    }
    Ok(Box::new(BufReader::new(file)))
}

/// Turns UTF-16 with a byte-order mark, which Windows PowerShell's `>` writes, into UTF-8.
fn decoded(mut source: Source) -> io::Result<Source> {
    // The decoder waits for three bytes, and a program may send a shorter line and wait for the answer.
    let may_be_marked = matches!(source.fill_buf()?, [0xfe | 0xff, ..]);
    Ok(if may_be_marked { Box::new(BufReader::new(DecodeReaderBytes::new(source))) } else { source })
}

fn read_whole(path: &Path, source: io::Result<Source>, most: u64) -> Result<String> {
    let (name, mut bytes) = (name(path), Vec::new());
    if path != STDIN && path.metadata().is_ok_and(|metadata| metadata.len() > most) {
        return Err(too_large(&name, most));
    }
    let read = source.and_then(|source| source.take(most + 1).read_to_end(&mut bytes));
    if read.map_err(|error| unreadable(&name, &error))? as u64 > most {
        return Err(too_large(&name, most));
    }
    String::from_utf8(bytes).map_err(|error| {
        let fault = match error.as_bytes() {
            [0xff, 0xfe, ..] | [0xfe, 0xff, ..] => "UTF-16 or UTF-32 text".into(),
            _ => format!("not UTF-8 text (see byte {})", error.utf8_error().valid_up_to()),
        };
        Failure::Failed(format!("{name} is {fault}; save it as UTF-8"))
    })
}

/// A UTF-8 file, byte for byte.
pub fn exact_text(path: &Path) -> Result<String> {
    read_whole(path, open(path), MAX_CORPUS_BYTES)
}

/// A file as its writer saw it: no byte-order mark, and `\n` for each line ending.
pub fn text(path: &Path) -> Result<String> {
    text_up_to(path, MAX_BYTES)
}

/// [`text`] with another limit in bytes.
pub fn text_up_to(path: &Path, most: u64) -> Result<String> {
    let mut text = read_whole(path, open(path).and_then(decoded), most)?;
    if text.contains('\0') {
        return Err(Failure::Failed(format!("{} {HAS_NUL}", name(path))));
    }
    if text.starts_with('\u{feff}') {
        text.remove(0);
    }
    Ok(if text.contains('\r') { text.replace("\r\n", "\n").replace('\r', "\n") } else { text })
}

pub fn unreadable(name: &str, error: &io::Error) -> Failure {
    let remedy = match error.kind() {
        io::ErrorKind::IsADirectory => "name a file",
        io::ErrorKind::OutOfMemory => "use a smaller file",
        _ => "check the path and its permissions",
    };
    Failure::Failed(format!("cannot read {name}: {error}; {remedy}"))
}

pub fn too_large(name: &str, most: u64) -> Failure {
    Failure::Failed(format!("{name} is larger than {} MiB; shrink or shorten it", most >> 20))
}

pub fn name(path: &Path) -> String {
    if path == STDIN { "standard input".into() } else { path.display().to_string() }
}

/// The part of a prompt that comes from `file` or else a pipe, however long that takes to end.
pub fn document(file: Option<&Path>) -> Result<Option<String>> {
    match file {
        Some(file) => text(file).map(Some),
        None if io::stdin().is_terminal() => Ok(None),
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
