//! Progress bars. They are drawn only when standard error is a terminal.

use std::ffi::OsStr;
use std::time::Duration;

use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};
use pewter_engine::store::Progress;
use pewter_engine::{Reply, Request, TextModel};

use super::terminal;

/// A bar that is cleared when it is dropped.
pub fn bar(template: &str) -> ProgressBar {
    let style =
        ProgressStyle::with_template(template).expect("templates are constants").progress_chars("=> ");
    ProgressBar::no_length().with_style(style).with_finish(ProgressFinish::AndClear)
}

/// Says nothing until a download starts.
pub fn download(model: &OsStr) -> impl FnMut(Progress) {
    let mut shown: Option<ProgressBar> = None;
    move |progress| {
        let bar = shown.get_or_insert_with(|| {
            terminal::note(&format!("Downloading {} ({})", model.display(), terminal::size(progress.total)));
            bar("[{wide_bar}] {decimal_bytes} / {decimal_total_bytes}, {decimal_bytes_per_sec}, {eta} left")
        });
        bar.set_length(progress.total);
        bar.set_position(progress.done);
    }
}

/// Towers run before a reply starts, and can take a minute on a CPU.
pub fn start_reply(model: &TextModel, request: &Request) -> pewter_engine::Result<Reply> {
    let spinner = (!request.attachments.is_empty()).then(|| bar("{spinner} Encoding attachments, {elapsed}"));
    spinner.iter().for_each(|spinner| spinner.enable_steady_tick(Duration::from_millis(200)));
    model.generate(request)
}
