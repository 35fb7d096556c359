//! Shows a picture in a terminal that has Kitty's or iTerm2's protocol for it.

use std::io::{self, IsTerminal, Write};

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use clap::Args;
use pewter_media::picture::{Filter, Raster};

use super::failure::Result;

/// In pixels. As a JPEG, that stays under the mebibyte that iTerm2 takes in one sequence.
const MAX_SIDE: usize = 640;
const JPEG_QUALITY: u8 = 85;
/// The bytes that make the 4,096 characters which Kitty takes at once.
const KITTY_CHUNK: usize = 3072;

#[derive(Args)]
pub struct PreviewOption {
    /// Do not show the picture in the terminal
    #[arg(long)]
    no_preview: bool,
}

enum Protocol {
    Kitty,
    Iterm,
}

impl PreviewOption {
    /// On standard error, as it is no part of the result.
    pub fn show(&self, raster: &Raster) -> Result {
        let is_wanted = !self.no_preview && io::stderr().is_terminal();
        let Some(protocol) = Protocol::detect().filter(|_| is_wanted) else { return Ok(()) };
        let size = fitted(raster.colours.size(), room());
        let small = Raster::from(raster.over_white().resized(size, Filter::Bilinear));
        let sequence = match protocol {
            Protocol::Kitty => kitty(&small.to_png(&[])?),
            Protocol::Iterm => {
                let file = small.to_jpeg(JPEG_QUALITY)?;
                format!("\x1b]1337;File=inline=1;size={}:{}\x07", file.len(), STANDARD.encode(&file))
            }
        };
        // Ctrl-C waits for this lock, so it cannot leave the terminal within a sequence.
        let _ = writeln!(io::stderr().lock(), "{sequence}");
        Ok(())
    }
}

impl Protocol {
    /// From the environment, since a terminal's answer to a question would mix with what is typed ahead.
    fn detect() -> Option<Self> {
        let variable = |name: &str| std::env::var(name).unwrap_or_default();
        let term = variable("TERM");
        // A multiplexer inherits the terminal's variables, but does not pass its pictures on.
        let is_multiplexed = ["TMUX", "STY", "ZELLIJ"].iter().any(|name| !variable(name).is_empty());
        if is_multiplexed || ["tmux", "screen", "dumb"].iter().any(|name| term.starts_with(name)) {
            return None;
        }
        match (term.as_str(), variable("TERM_PROGRAM").as_str()) {
            ("xterm-kitty" | "xterm-ghostty", _) | (_, "ghostty") => Some(Self::Kitty),
            (_, "iTerm.app" | "WezTerm") => Some(Self::Iterm),
            // Another terminal that was started from one of these inherits the next two.
            (_, "") if !variable("KITTY_WINDOW_ID").is_empty() => Some(Self::Kitty),
            (_, "") if variable("LC_TERMINAL") == "iTerm2" => Some(Self::Iterm),
            _ => None,
        }
    }
}

fn kitty(png: &[u8]) -> String {
    let count = png.len().div_ceil(KITTY_CHUNK);
    let chunks = png.chunks(KITTY_CHUNK).enumerate().map(|(index, chunk)| {
        // Transmit and display a PNG. With q=2 the terminal sends no answer.
        let keys = if index == 0 { "a=T,f=100,q=2," } else { "" };
        format!("\x1b_G{keys}m={};{}\x1b\\", u8::from(index + 1 < count), STANDARD.encode(chunk))
    });
    chunks.collect()
}

/// A height and width, scaled down to lie within `room`.
fn fitted(size: [usize; 2], room: [usize; 2]) -> [usize; 2] {
    let scale = size.iter().zip(room).map(|(&side, room)| room as f64 / side as f64).fold(1.0, f64::min);
    size.map(|side| ((side as f64 * scale).round() as usize).max(1))
}

/// The most height and width in pixels. A quarter of the window is left for the lines around the picture.
fn room() -> [usize; 2] {
    let [height, width] = window_pixels();
    [height * 3 / 4, width].map(|side| if side == 0 { MAX_SIDE } else { side.min(MAX_SIDE) })
}

/// Zeros if the terminal does not say.
#[cfg(unix)]
fn window_pixels() -> [usize; 2] {
    let mut size = libc::winsize { ws_row: 0, ws_col: 0, ws_xpixel: 0, ws_ypixel: 0 };
    // SAFETY: this request writes one `winsize`, or nothing if it fails.
    unsafe { libc::ioctl(libc::STDERR_FILENO, libc::TIOCGWINSZ, &raw mut size) };
    [size.ws_ypixel, size.ws_xpixel].map(usize::from)
}

#[cfg(not(unix))]
fn window_pixels() -> [usize; 2] {
    [0, 0]
}
