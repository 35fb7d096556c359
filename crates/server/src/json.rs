//! Measures JSON before it is parsed, since values take many times as much memory as their text.

use crate::error::{ApiError, Result};

/// Without its media.
const MAX_TEXT_BYTES: usize = 16 << 20;
const MEDIA_KEYS: [&[u8]; 7] = [b"data", b"url", b"image_url", b"audio_url", b"file_data", b"image", b"mask"];
const MAX_DEPTH: usize = 64;
/// Room for the token ids of any context, or of a large batch to embed.
const MAX_VALUES: usize = 2_000_000;
/// Objects, lists and fields, each of which costs an allocation.
const MAX_PARTS: usize = 500_000;

/// What a request's JSON has held so far: its body, and then any JSON within its strings.
#[derive(Clone, Copy, Default)]
pub(crate) struct Tally {
    values: usize,
    parts: usize,
}

impl Tally {
    /// `what` names `json` in errors.
    pub fn add(mut self, what: &str, json: &[u8]) -> Result<Self> {
        let (mut depth, mut media_bytes, mut follows_media_key) = (0_usize, 0, false);
        let mut rest = json;
        while let Some(&byte) = rest.split_off_first() {
            match byte {
                b'"' => {
                    let text = take_string(&mut rest);
                    media_bytes += if follows_media_key { text.len() } else { 0 };
                    follows_media_key = MEDIA_KEYS.contains(&text);
                }
                b'[' | b'{' => {
                    (depth, follows_media_key) = (depth + 1, false);
                    (self.values, self.parts) = (self.values + 1, self.parts + 1);
                    if depth > MAX_DEPTH {
                        let message = format!("{what} is nested more than {MAX_DEPTH} deep; flatten it");
                        return Err(ApiError::bad_request("invalid_json", message));
                    }
                }
                b']' | b'}' => depth = depth.saturating_sub(1),
                b',' => (self.values, follows_media_key) = (self.values + 1, false),
                b':' => self.parts += 1,
                _ => {}
            }
        }
        let fault = if json.len() - media_bytes > MAX_TEXT_BYTES {
            format!("is larger than {} MiB without its media", MAX_TEXT_BYTES >> 20)
        } else if self.values > MAX_VALUES {
            format!("has more than {MAX_VALUES} JSON values")
        } else if self.parts > MAX_PARTS {
            format!("has more than {MAX_PARTS} objects, lists and fields")
        } else {
            return Ok(self);
        };
        Err(ApiError::too_large(format!("the body {fault}; send less")))
    }
}

/// Takes what follows an opening quote, and returns it without the closing one.
fn take_string<'a>(rest: &mut &'a [u8]) -> &'a [u8] {
    let mut escaped = false;
    let is_end = |&byte: &u8| {
        let is_end = !escaped && byte == b'"';
        escaped = !escaped && byte == b'\\';
        is_end
    };
    let (text, after) = rest.split_at(rest.iter().position(is_end).unwrap_or(rest.len()));
    *rest = after.get(1..).unwrap_or_default();
    text
}
