//! Results go to standard output, and everything else to standard error.

use std::fmt::Display;
use std::io::{self, IsTerminal, Write};
use std::sync::{Mutex, MutexGuard, PoisonError};

use pewter_engine::ModelFiles;
use tracing::Level;

use super::failure::{Failure, Result};

/// Text that cannot command a terminal: but for line breaks and tabs, control characters become pictures.
pub fn printable(text: &str) -> String {
    const PICTURES: u32 = 0x2400;
    let shown = |character: char| match character {
        '\n' | '\t' => Some(character),
        // Half of a line break, or else a way to write over the line.
        '\r' => None,
        ..' ' => char::from_u32(PICTURES + u32::from(character)),
        _ if character.is_control() => Some(char::REPLACEMENT_CHARACTER),
        _ => Some(character),
    };
    text.chars().filter_map(shown).collect()
}

/// Writes part of the result at once. A terminal gets it [`printable`], and a file or a pipe as it is.
pub fn print(text: impl Display) -> Result {
    ModelFiles::check_all()?;
    let mut stdout = io::stdout().lock();
    let text = if stdout.is_terminal() { printable(&text.to_string()) } else { text.to_string() };
    write!(stdout, "{text}").and_then(|()| stdout.flush()).map_err(|error| match error.kind() {
        io::ErrorKind::BrokenPipe => Failure::ClosedPipe,
        _ => Failure::Failed(format!("cannot write to standard output: {error}")),
    })
}

pub fn print_line(text: impl Display) -> Result {
    print(format!("{text}\n"))
}

/// Rows in aligned columns. Each cell comes with its column's heading.
pub fn table<const N: usize>(rows: impl IntoIterator<Item = [(&'static str, String); N]>) -> String {
    let mut rows = rows.into_iter().peekable();
    let header = rows.peek().map(|row| row.each_ref().map(|(heading, _)| heading.to_string()));
    let rows = Vec::from_iter(header.into_iter().chain(rows.map(|row| row.map(|(_, cell)| cell))));
    let widths: [usize; N] =
        std::array::from_fn(|column| rows.iter().map(|row| row[column].chars().count()).max().unwrap_or(0));
    let line = |row: &[String; N]| {
        let cells: String = row.iter().zip(widths).map(|(cell, width)| format!("{cell:width$}  ")).collect();
        format!("{}\n", cells.trim_end())
    };
    rows.iter().map(line).collect()
}

/// A size in the decimal units that download pages use.
pub fn size(bytes: u64) -> String {
    indicatif::DecimalBytes(bytes).to_string()
}

pub fn counted(count: usize, noun: &str) -> String {
    format!("{count} {noun}{}", if count == 1 { "" } else { "s" })
}

/// Writes text that is not part of the result. With standard error closed there is nobody to tell.
pub fn aside(text: &str) {
    let _ = write!(io::stderr(), "{}", styled(DIM, &printable(text)));
}

pub fn note(text: &str) {
    aside(&format!("{text}\n"));
}

pub fn error(message: &str) {
    let _ = writeln!(io::stderr(), "{} {}", styled(RED, "error:"), printable(message));
}

pub fn running_on(device: &str) {
    note(&format!("Running on {device}"));
}

/// Prints the warnings of every layer below, one line each.
pub fn show_warnings() {
    let messages = tracing_subscriber::fmt().without_time().with_level(false).with_target(false);
    messages.with_max_level(Level::WARN).log_internal_errors(false).with_writer(|| Warning).init();
}

/// Runs `work`, and returns the warnings of all threads meanwhile instead of printing them.
pub fn collect_warnings<T>(work: impl FnOnce() -> T) -> (T, Vec<String>) {
    *collected_warnings() = Some(Vec::new());
    (work(), collected_warnings().take().unwrap_or_default())
}

fn collected_warnings() -> MutexGuard<'static, Option<Vec<String>>> {
    static COLLECTED: Mutex<Option<Vec<String>>> = Mutex::new(None);
    COLLECTED.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Gets each warning as one line, in one write.
struct Warning;

impl Write for Warning {
    fn write(&mut self, line: &[u8]) -> io::Result<usize> {
        let text = String::from_utf8_lossy(line);
        match &mut *collected_warnings() {
            Some(warnings) => warnings.push(text.trim_end_matches('\n').into()),
            None => io::stderr().write_all(format!("{} {text}", styled(YELLOW, "warning:")).as_bytes())?,
        }
        Ok(line.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

const DIM: &str = "2";
const RED: &str = "1;31";
const YELLOW: &str = "1;33";

fn styled(style: &str, text: &str) -> String {
    let is_set = |variable| std::env::var_os(variable).is_some_and(|value| !value.is_empty());
    // Windows consoles take these codes only on request; terminals that always do set one of these.
    let has_colour =
        (is_set("TERM") || is_set("WT_SESSION")) && std::env::var("TERM").as_deref() != Ok("dumb");
    if has_colour && io::stderr().is_terminal() && !is_set("NO_COLOR") {
        format!("\x1b[{style}m{text}\x1b[0m")
    } else {
        text.to_string()
    }
}
