//! A file's lines, as they arrive.

use std::collections::VecDeque;
use std::io::{self, BufRead, BufReader, Read};
use std::path::Path;

use super::stdin::stdin_lines;
use super::{HAS_NUL, MAX_BYTES, STDIN, Source, decoded, name, open, too_large, unreadable};
use crate::cli::failure::{Failure, Result};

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

pub struct Lines {
    name: String,
    source: Source,
    count: usize,
    /// Read, and not yet handed out.
    waiting: VecDeque<Vec<u8>>,
}

impl Lines {
    /// Reads nothing yet.
    pub fn open(path: &Path) -> Result<Self> {
        let name = name(path);
        let source = match path == STDIN {
            true => Box::new(BufReader::new(stdin_lines())),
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
