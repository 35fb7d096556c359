//! Text from files and from standard input.

use std::collections::VecDeque;
use std::fs::File;
use std::io::{self, BufRead, BufReader, IsTerminal, Read};
use std::path::Path;
use std::sync::mpsc::{self, RecvTimeoutError};
use std::thread;
use std::time::Duration;

use encoding_rs_io::DecodeReaderBytes;

use super::failure::{Failure, Result, refuse_if};
use super::terminal;

/// The limit for a prompt, a schema or a line: some four million tokens. A model or a log that is named by mistake is
/// then not read into memory.
pub const MAX_BYTES: u64 = 16 << 20;
/// The limit for a text to tokenize or to score.
const MAX_CORPUS_BYTES: u64 = 1 << 30;

const PATIENCE: Duration = Duration::from_secs(1);
const POLL_INTERVAL: Duration = Duration::from_millis(10);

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

pub fn bytes_up_to(name: &str, source: io::Result<impl Read>, most: u64) -> Result<Vec<u8>> {
    let mut bytes = Vec::new();
    let read = source.and_then(|source| source.take(most + 1).read_to_end(&mut bytes));
    if read.map_err(|error| unreadable(name, &error))? as u64 > most {
        Err(too_large(name, most))
    } else {
        Ok(bytes)
    }
}

fn read_whole(path: &Path, source: io::Result<Source>, most: u64) -> Result<String> {
    let name = name(path);
    if path != STDIN && path.metadata().is_ok_and(|metadata| metadata.len() > most) {
        return Err(too_large(&name, most));
    }
    String::from_utf8(bytes_up_to(&name, source, most)?).map_err(|error| {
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

fn unreadable(name: &str, error: &io::Error) -> Failure {
    let remedy = match error.kind() {
        io::ErrorKind::IsADirectory => "name a file",
        io::ErrorKind::OutOfMemory => "use a smaller file",
        _ => "check the path and its permissions",
    };
    Failure::Failed(format!("cannot read {name}: {error}; {remedy}"))
}

fn too_large(name: &str, most: u64) -> Failure {
    Failure::Failed(format!("{name} is larger than {} MiB; shrink or shorten it", most >> 20))
}

pub fn name(path: &Path) -> String {
    if path == STDIN { "standard input".into() } else { path.display().to_string() }
}

/// The text of `file` or else of a pipe, however long that takes to end; then a blank line and the argument.
pub fn prompt(
    file: Option<&Path>,
    argument: Option<&str>,
    is_raw: bool,
    may_be_empty: bool,
) -> Result<String> {
    let file = file.or_else(|| (!io::stdin().is_terminal()).then_some(Path::new(STDIN)));
    let text = file.map(text).transpose()?.unwrap_or_default();
    // Editors and `echo` end a text with a newline that its writer does not think of as part of it.
    let text = if is_raw { text.strip_suffix('\n').unwrap_or(&text) } else { text.trim_end_matches('\n') };
    let parts = Vec::from_iter([text].into_iter().chain(argument).filter(|part| !part.is_empty()));
    refuse_if(
        parts.is_empty() && !may_be_empty,
        "the prompt is empty; give it as an argument, with -f FILE or through a pipe",
    )?;
    Ok(parts.join("\n\n"))
}

#[derive(Clone)]
pub struct Line {
    /// From 1.
    pub number: usize,
    /// Without its ending or a byte-order mark, or else what is wrong with it, as the rest of a sentence.
    pub text: std::result::Result<String, &'static str>,
}

impl Line {
    pub fn text_in(self, file: &Path) -> Result<String> {
        self.text.map_err(|fault| Failure::Failed(format!("line {} of {} {fault}", self.number, name(file))))
    }
}

/// A file's lines, as they arrive.
pub struct Lines {
    pub name: String,
    source: Source,
    count: usize,
    /// Read, and not yet handed out.
    waiting: VecDeque<Vec<u8>>,
}

impl Lines {
    /// Reads nothing yet.
    pub fn open(path: &Path) -> Result<Self> {
        // Each line is answered as it comes, so only the first can seem to hang.
        let (name, notice) = (name(path), Some("Waiting for standard input to send a line"));
        let source = match path == STDIN {
            true => Box::new(BufReader::new(Stdin { notice, awaited: None, is_read_whole: false })),
            false => open(path).map_err(|error| unreadable(&name, &error))?,
        };
        Ok(Self { name, source, count: 0, waiting: VecDeque::new() })
    }

    fn read_through_newline(&mut self) -> io::Result<Vec<u8>> {
        if self.count == 0 {
            self.source = decoded(std::mem::replace(&mut self.source, Box::new(io::empty())))?;
        }
        let mut bytes = Vec::new();
        (&mut self.source).take(MAX_BYTES + 1).read_until(b'\n', &mut bytes)?;
        Ok(bytes)
    }

    fn fill(&mut self) -> Result {
        let bytes = self.read_through_newline().map_err(|error| unreadable(&self.name, &error))?;
        if bytes.len() as u64 > MAX_BYTES {
            return Err(too_large(&format!("line {} of {}", self.count + 1, self.name), MAX_BYTES));
        }
        // Excel for Mac ends lines with a lone CR. In a file that has newlines, one is part of its line.
        let ending = if self.count == 0 && !bytes.ends_with(b"\n") { b'\r' } else { b'\n' };
        self.waiting.extend(bytes.split_inclusive(|&byte| byte == ending).map(Vec::from));
        Ok(())
    }
}

impl Iterator for Lines {
    type Item = Result<Line>;

    fn next(&mut self) -> Option<Self::Item> {
        if self.waiting.is_empty()
            && let Err(failure) = self.fill()
        {
            return Some(Err(failure));
        }
        let bytes = self.waiting.pop_front()?;
        self.count += 1;
        let text = match str::from_utf8(&bytes) {
            Ok(line) if line.contains('\0') => Err(HAS_NUL),
            Ok(line) => {
                let line = line.strip_suffix('\n').unwrap_or(line);
                // On any line, as files that were joined with `cat` keep their marks.
                Ok(line.strip_suffix('\r').unwrap_or(line).trim_start_matches('\u{feff}').to_owned())
            }
            Err(_) => Err("is not UTF-8 text; save it as UTF-8"),
        };
        Some(Ok(Line { number: self.count, text }))
    }
}

/// Standard input, which is always waited for, with a notice when that takes long.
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
