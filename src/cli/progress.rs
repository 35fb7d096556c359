//! Progress bars. They are drawn only when standard error is a terminal.

use std::ffi::OsStr;
use std::ops::ControlFlow;

use indicatif::{HumanDuration, ProgressBar, ProgressFinish, ProgressStyle};
use pewter_engine::image;
use pewter_engine::store::Progress;

use super::terminal;

/// A bar that is cleared when it is dropped.
pub fn bar(template: &str) -> ProgressBar {
    let style =
        ProgressStyle::with_template(template).expect("templates are constants").progress_chars("=> ");
    ProgressBar::no_length().with_style(style).with_finish(ProgressFinish::AndClear)
}

/// Says nothing until a download starts.
pub fn download(model: &OsStr) -> impl FnMut(Progress) -> ControlFlow<()> {
    let mut shown: Option<ProgressBar> = None;
    move |progress| {
        let bar = shown.get_or_insert_with(|| {
            terminal::note(&format!("Downloading {} ({})", model.display(), terminal::size(progress.total)));
            bar("[{wide_bar}] {decimal_bytes} / {decimal_total_bytes}, {decimal_bytes_per_sec}, {eta} left")
        });
        bar.set_length(progress.total);
        bar.set_position(progress.done);
        ControlFlow::Continue(())
    }
}

/// Shows the making of one picture until it is dropped, and ends that once `stops` says so.
pub fn picture(label: String, stops: impl Fn() -> bool) -> impl FnMut(image::Progress) -> ControlFlow<()> {
    const WHOLE: u64 = 10_000;
    let bar = bar("{msg} [{wide_bar}] {percent:>3}%{prefix:12}");
    bar.set_length(WHOLE);
    move |image::Progress { stage, done }| {
        bar.set_message(format!("{label}{:20}", stage.to_string()));
        bar.set_position((done * WHOLE as f64) as u64);
        if bar.position() > 0 {
            bar.set_prefix(format!(", {:#} left", HumanDuration(bar.eta())));
        }
        if stops() { ControlFlow::Break(()) } else { ControlFlow::Continue(()) }
    }
}
