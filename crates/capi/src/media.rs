//! Pictures and recordings in a prompt.

use std::ffi::c_void;

use pewter::{Message, Request};

use crate::arguments::array;
use crate::sized::{self, Extensible};
use crate::status::{Result, require};

/// What a pewter_media holds: a PEWTER_MEDIA_*.
pub type pewter_media_kind = i32;

/// pewter_media_kind: a picture, as PNG, JPEG, WebP, GIF, HEIC, TIFF or BMP.
pub const PEWTER_MEDIA_IMAGE: pewter_media_kind = 1;
/// A recording, as WAV, MP3, FLAC, Ogg or M4A.
pub const PEWTER_MEDIA_AUDIO: pewter_media_kind = 2;

/// A picture or a recording. In an array, each has the same `size`.
#[repr(C)]
pub struct pewter_media {
    pub size: usize,
    /// Which of the two it is.
    pub kind: pewter_media_kind,
    /// Must be 0.
    pub reserved: u32,
    /// The index of the user's message whose text it comes before. For pewter_model_complete() it is 0, and
    /// the prompt spells the model's placeholder for each.
    pub message: usize,
    /// The bytes of its file.
    pub bytes: *const c_void,
    /// How many there are.
    pub length: usize,
}

// SAFETY: numbers and nullable pointers after a size, with no padding.
unsafe impl Extensible for pewter_media {}

/// A `pewter_media` that has been checked.
pub(crate) struct Media<'a> {
    pub message: usize,
    is_image: bool,
    bytes: &'a [u8],
}

impl Media<'_> {
    /// # Safety
    /// The header's rules hold for `count` of them, while the result lives.
    pub unsafe fn list(start: *const pewter_media, count: usize, messages: usize) -> Result<Vec<Self>> {
        let check = |name: &str, media: pewter_media| {
            let pewter_media { kind, reserved, message, .. } = media;
            require!(
                [PEWTER_MEDIA_IMAGE, PEWTER_MEDIA_AUDIO].contains(&kind),
                "`{name}.kind` is {kind}; use PEWTER_MEDIA_IMAGE or PEWTER_MEDIA_AUDIO"
            );
            require!(reserved == 0, "`{name}.reserved` is {reserved}; zero it, or use a later library");
            require!(message < messages, "`{name}.message` is {message}; make it less than {messages}");
            // SAFETY: the caller vouches for it.
            let bytes = unsafe { array(&format!("{name}.bytes"), media.bytes.cast(), media.length) }?;
            Ok(Self { message, is_image: kind == PEWTER_MEDIA_IMAGE, bytes })
        };
        // SAFETY: as above.
        unsafe { sized::read_each("media", start, count, check) }
    }

    pub fn add_to_message(&self, message: Message) -> Message {
        if self.is_image { message.image(self.bytes) } else { message.audio(self.bytes) }
    }

    pub fn add_to_request(&self, request: Request) -> Request {
        if self.is_image { request.image(self.bytes) } else { request.audio(self.bytes) }
    }
}
