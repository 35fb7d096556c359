//! A file as its demuxer is shown it: a stretch of it, with some bytes of its headers replaced.

use std::io::{self, BufReader, Read, Seek, SeekFrom};
use std::ops::Range;

use symphonia::core::io::MediaSource;

pub(super) struct View {
    file: BufReader<Box<dyn MediaSource>>,
    /// Where in the file it starts.
    pub start: u64,
    position: u64,
    /// It may be set past the file's end, for a demuxer that refuses a file shorter than its headers state.
    pub len: u64,
    pub is_seekable: bool,
    patches: Vec<(u64, Vec<u8>)>,
}

impl View {
    pub fn new(mut file: Box<dyn MediaSource>, start: u64) -> io::Result<Self> {
        let len = file.seek(SeekFrom::End(0))?.saturating_sub(start);
        file.seek(SeekFrom::Start(start))?;
        let file = BufReader::new(file);
        Ok(Self { file, start, position: 0, len, is_seekable: true, patches: Vec::new() })
    }

    /// Makes it start `bytes` later.
    pub fn skip(&mut self, bytes: u64) {
        let bytes = bytes.min(self.len);
        self.bytes(bytes..bytes);
        (self.start, self.position, self.len) = (self.start + bytes, 0, self.len - bytes);
    }

    pub fn patch(&mut self, at: u64, bytes: &[u8]) {
        self.patches.push((at, bytes.into()));
    }

    /// As many of them as there are. A fault in reading is left for the demuxer to meet.
    pub fn bytes(&mut self, range: Range<u64>) -> Vec<u8> {
        let mut bytes = Vec::new();
        if self.seek(SeekFrom::Start(range.start.min(self.len))).is_ok() {
            self.take(range.end.saturating_sub(range.start)).read_to_end(&mut bytes).ok();
        }
        bytes
    }

    pub fn array<const N: usize>(&mut self, at: u64) -> Option<[u8; N]> {
        let mut bytes = [0; N];
        self.seek(SeekFrom::Start(at)).and_then(|_| self.read_exact(&mut bytes)).ok().map(|()| bytes)
    }

    pub fn tail(&mut self, bytes: u64) -> Vec<u8> {
        self.bytes(self.len.saturating_sub(bytes)..self.len)
    }
}

impl Read for View {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let room = self.len.saturating_sub(self.position).min(buffer.len() as u64) as usize;
        let count = self.file.read(&mut buffer[..room])?;
        let read = self.position..self.position + count as u64;
        for (at, bytes) in &self.patches {
            for place in read.start.max(*at)..read.end.min(at + bytes.len() as u64) {
                buffer[(place - read.start) as usize] = bytes[(place - at) as usize];
            }
        }
        self.position = read.end;
        Ok(count)
    }
}

impl Seek for View {
    fn seek(&mut self, to: SeekFrom) -> io::Result<u64> {
        let position = match to {
            SeekFrom::Start(position) => Some(position),
            SeekFrom::Current(offset) => self.position.checked_add_signed(offset),
            SeekFrom::End(offset) => self.len.checked_add_signed(offset),
        };
        let position = position.and_then(|position| i64::try_from(position).ok());
        let position = position.ok_or(io::ErrorKind::UnexpectedEof)?;
        // This keeps the buffer, so a walk over many small headers takes few system calls.
        self.file.seek_relative(position - self.position as i64)?;
        self.position = position as u64;
        Ok(self.position)
    }
}

impl MediaSource for View {
    fn is_seekable(&self) -> bool {
        self.is_seekable
    }

    fn byte_len(&self) -> Option<u64> {
        self.is_seekable.then_some(self.len)
    }
}

pub(super) fn big_endian(bytes: &[u8]) -> u64 {
    bytes.iter().fold(0, |number, &byte| number << 8 | u64::from(byte))
}
