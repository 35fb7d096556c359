//! Results go to standard output, and everything else to standard error.

use std::fmt::{self, Display};
use std::io::{self, IsTerminal, Write};
use std::sync::{Mutex, MutexGuard, PoisonError};

use pewter_engine::Drafts;
use tracing::{Event, Level, Subscriber};
use tracing_subscriber::fmt::format::Writer;
use tracing_subscriber::fmt::{FmtContext, FormatEvent, FormatFields};
use tracing_subscriber::registry::LookupSpan;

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
    super::failure::check_model_files()?;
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

/// Prints rows in aligned columns.
pub fn print_table<const N: usize>(header: [&str; N], rows: impl IntoIterator<Item = [String; N]>) -> Result {
    print(table(header, rows))
}

pub fn table<const N: usize>(header: [&str; N], rows: impl IntoIterator<Item = [String; N]>) -> String {
    let rows: Vec<[String; N]> = [header.map(String::from)].into_iter().chain(rows).collect();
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

/// Prints the warnings of every layer below, one line each.
pub fn show_warnings() {
    let subscriber = tracing_subscriber::fmt().with_max_level(Level::WARN).with_writer(io::stderr);
    subscriber.log_internal_errors(false).event_format(Warning).init();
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

struct Warning;

impl<S, N> FormatEvent<S, N> for Warning
where
    S: Subscriber + for<'a> LookupSpan<'a>,
    N: for<'a> FormatFields<'a> + 'static,
{
    fn format_event(
        &self,
        context: &FmtContext<'_, S, N>,
        mut out: Writer<'_>,
        event: &Event,
    ) -> fmt::Result {
        if let Some(warnings) = &mut *collected_warnings() {
            let mut line = String::new();
            return context.format_fields(Writer::new(&mut line), event).map(|()| warnings.push(line));
        }
        write!(out, "{} ", styled(YELLOW, "warning:"))?;
        context.format_fields(out.by_ref(), event)?;
        writeln!(out)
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

/// The end of a reply's statistics.
pub fn drafts(Drafts { drafted, accepted }: Drafts) -> String {
    if drafted == 0 { String::new() } else { format!("; accepted {accepted} of {drafted} drafted") }
}
