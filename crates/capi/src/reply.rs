//! Streams a model's reply.

use std::ffi::{c_char, c_int, c_void};

use pewter::{FinishReason, Message, Piece, Reply, Request};

use crate::arguments::{Builder, array, given, setting, text, unless_zero};
use crate::model::pewter_model;
use crate::progress::{is_cancelled, pewter_cancel_fn};
use crate::sized::{self, Blank, Extensible};
use crate::status::{Result, call, invalid, pewter_status, require};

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

impl pewter_media {
    /// Its file, once it has been found to belong to one of so many `messages`.
    ///
    /// # Safety
    /// Its bytes keep the header's rules for `'a`.
    unsafe fn checked<'a>(&self, name: &str, messages: usize) -> Result<&'a [u8]> {
        let Self { kind, reserved, message, .. } = *self;
        require!(
            [PEWTER_MEDIA_IMAGE, PEWTER_MEDIA_AUDIO].contains(&kind),
            "`{name}.kind` is {kind}; use PEWTER_MEDIA_IMAGE or PEWTER_MEDIA_AUDIO"
        );
        require!(reserved == 0, "`{name}.reserved` is {reserved}; zero it, or use a later library");
        require!(message < messages, "`{name}.message` is {message}; make it less than {messages}");
        // SAFETY: the caller vouches for it.
        unsafe { array(&format!("{name}.bytes"), self.bytes.cast(), self.length) }
    }
}

/// What a piece of a reply is: a PEWTER_PIECE_*. Later versions may add kinds, so skip unknown ones.
pub type pewter_piece_kind = i32;

/// pewter_piece_kind: part of the answer.
pub const PEWTER_PIECE_TEXT: pewter_piece_kind = 0;
/// Part of what a reasoning model thinks before it answers.
pub const PEWTER_PIECE_REASONING: pewter_piece_kind = 1;

/// Why a reply ended: a PEWTER_FINISH_*. Later versions may add reasons.
pub type pewter_finish_reason = i32;

/// pewter_finish_reason: it failed or was cancelled.
pub const PEWTER_FINISH_NONE: pewter_finish_reason = 0;
/// The model ended it, or wrote a stop string.
pub const PEWTER_FINISH_STOP: pewter_finish_reason = 1;
/// It was cut at `max_tokens` or at the end of the context.
pub const PEWTER_FINISH_LENGTH: pewter_finish_reason = 2;

/// Gets the next piece of a reply: `length` bytes of whole UTF-8 characters, never none. A NUL follows
/// them, but a model can write one too. They last until the callback returns.
pub type pewter_piece_fn = Option<
    unsafe extern "C" fn(user: *mut c_void, kind: pewter_piece_kind, text: *const c_char, length: usize),
>;

/// One turn of a conversation. In an array, each has the same `size`.
#[repr(C)]
pub struct pewter_message {
    pub size: usize,
    /// "system", "user" or "assistant".
    pub role: *const c_char,
    /// What is said. It stays text, even where it spells one of the model's control tokens.
    pub text: *const c_char,
}

/// How to write a reply. A setting for which 0 is a value is a pointer, and NULL leaves it to the model's
/// files: `.temperature = &(float){0}`.
#[repr(C)]
pub struct pewter_reply_options {
    pub size: usize,
    /// The most tokens to write. By default only the context limits the reply.
    pub max_tokens: usize,
    /// The answer ends before the first of these texts.
    pub stop: *const *const c_char,
    /// How many there are.
    pub stop_count: usize,
    /// Switches reasoning on or off, for a model whose chat template has that switch.
    pub think: *const c_int,
    /// From 0, which always takes the likeliest token, to 100.
    pub temperature: *const f32,
    /// Draws among this many of the likeliest tokens; 0 keeps all.
    pub top_k: *const u32,
    /// Draws among the likeliest tokens that hold this share of the probability, from 0 to 1.
    pub top_p: *const f32,
    /// Draws among the tokens at least this likely relative to the likeliest, from 0 to 1.
    pub min_p: *const f32,
    /// Makes recent tokens less likely when above 1, which is off. From 0.01 to 100.
    pub repeat_penalty: *const f32,
    /// Makes the reply repeatable on one device. By default each reply draws afresh.
    pub seed: *const u64,
    /// Asked between the model's steps, those that read the prompt included.
    pub cancel: pewter_cancel_fn,
    /// Passed to `cancel`.
    pub cancel_user: *mut c_void,
    /// Pictures and recordings. Those of one message keep their order.
    pub media: *const pewter_media,
    /// How many there are.
    pub media_count: usize,
}

/// How a reply went.
#[repr(C)]
pub struct pewter_reply_info {
    pub size: usize,
    /// The tokens in the prompt, with those that the chat template added.
    pub prompt_tokens: usize,
    /// The tokens written, without the end token.
    pub tokens: usize,
    /// Why it ended.
    pub finish_reason: pewter_finish_reason,
    /// Always 0.
    pub reserved: u32,
}

// SAFETY: numbers and nullable pointers after a size, with no padding.
unsafe impl Extensible for pewter_message {}
// SAFETY: as above.
unsafe impl Extensible for pewter_reply_options {}
// SAFETY: as above.
unsafe impl Extensible for pewter_reply_info {}

/// # Safety
/// The header's rules hold for `count` messages.
unsafe fn conversation(messages: *const pewter_message, count: usize) -> Result<Vec<Message>> {
    require!(count > 0, "`count` is 0; give at least one message");
    // SAFETY: the caller vouches for them.
    unsafe {
        sized::read_each("messages", messages, count, |name, message| {
            let said = text(&format!("{name}.text"), message.text)?;
            match text(&format!("{name}.role"), message.role)? {
                "system" => Ok(Message::system(said)),
                "user" => Ok(Message::user(said)),
                "assistant" => Ok(Message::assistant(said)),
                role => {
                    Err(invalid(format_args!("`{name}.role` is {role:?}; use system, user or assistant")))
                }
            }
        })
    }
}

enum Prompt<'a> {
    Chat(Vec<Message>),
    Raw(&'a str),
}

impl pewter_reply_options {
    /// # Safety
    /// Its pointers keep the header's rules.
    unsafe fn request(&self, prompt: Prompt) -> Result<Request> {
        // SAFETY: the caller vouches for them.
        unsafe {
            let count = if let Prompt::Chat(messages) = &prompt { messages.len() } else { 1 };
            let check = |name: &str, media: pewter_media| Ok((media.checked(name, count)?, media));
            let media = sized::read_each("media", self.media, self.media_count, check)?;
            let mut request = match prompt {
                Prompt::Raw(text) => media.iter().fold(Request::raw(text), |to, &(file, ref media)| {
                    if media.kind == PEWTER_MEDIA_IMAGE { to.image(file) } else { to.audio(file) }
                }),
                Prompt::Chat(messages) => Request::chat((0..).zip(messages).map(|(index, to)| {
                    let own = media.iter().filter(|(_, media)| media.message == index);
                    own.fold(to, |to, &(file, ref media)| {
                        if media.kind == PEWTER_MEDIA_IMAGE { to.image(file) } else { to.audio(file) }
                    })
                })),
            };
            for (index, &stop) in array("stop", self.stop, self.stop_count)?.iter().enumerate() {
                request = request.stop(text(&format!("stop[{index}]"), stop)?);
            }
            Ok(request
                .with(unless_zero(self.max_tokens), Request::max_tokens)
                .with(setting(self.think).map(|think| think != 0), Request::think)
                .with(setting(self.temperature), Request::temperature)
                .with(setting(self.top_k), Request::top_k)
                .with(setting(self.top_p), Request::top_p)
                .with(setting(self.min_p), Request::min_p)
                .with(setting(self.repeat_penalty), Request::repeat_penalty)
                .with(setting(self.seed), Request::seed))
        }
    }
}

impl From<&Reply> for pewter_reply_info {
    fn from(reply: &Reply) -> Self {
        Self {
            size: size_of::<Self>(),
            prompt_tokens: reply.prompt_tokens(),
            tokens: reply.tokens().len(),
            finish_reason: match reply.finish_reason() {
                None => PEWTER_FINISH_NONE,
                Some(FinishReason::Length) => PEWTER_FINISH_LENGTH,
                Some(_) => PEWTER_FINISH_STOP,
            },
            reserved: 0,
        }
    }
}

/// # Safety
/// The arguments keep the header's rules.
unsafe fn stream(
    model: Option<&pewter_model>,
    prompt: Prompt,
    options: *const pewter_reply_options,
    (on_piece, user): (pewter_piece_fn, *mut c_void),
    out: *mut pewter_reply_info,
) -> Result {
    let (model, on_piece) = (&given("model", model)?.model, given("on_piece", on_piece)?);
    // SAFETY: the caller vouches for them.
    unsafe {
        let (options, out) =
            (sized::read("options", options)?, (!out.is_null()).then(|| Blank::new("out", out)));
        let cancelled = || is_cancelled(options.cancel, options.cancel_user);
        let (out, mut reply) =
            (out.transpose()?, model.generate_unless(&options.request(prompt)?, cancelled)?);
        let mut pieces = std::iter::from_fn(|| reply.next_unless(cancelled));
        let outcome = pieces.try_for_each(|piece| {
            let (kind, mut text) = match piece? {
                Piece::Text(text) => (PEWTER_PIECE_TEXT, text),
                Piece::Reasoning(text) => (PEWTER_PIECE_REASONING, text),
                _ => return Ok(()),
            };
            text.push('\0');
            on_piece(user, kind, text.as_ptr().cast(), text.len() - 1);
            Ok(())
        });
        out.map_or(Ok(()), |out| out.fill((&reply).into())).and(outcome)
    }
}

/// Puts a conversation into the model's chat template, and hands the reply to `on_piece` as it is written.
/// It returns when the reply has ended.
///
/// `options` and `out` may be NULL. `out` is also filled if the reply fails or is cancelled once begun.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pewter_model_chat(
    model: Option<&pewter_model>,
    messages: *const pewter_message,
    count: usize,
    options: *const pewter_reply_options,
    on_piece: pewter_piece_fn,
    user: *mut c_void,
    out: *mut pewter_reply_info,
) -> pewter_status {
    // SAFETY: the header's rules.
    call(|| unsafe {
        stream(model, Prompt::Chat(conversation(messages, count)?), options, (on_piece, user), out)
    })
}

/// As pewter_model_chat(), but continues `prompt`, with no chat template. The spelling of a control token
/// is read as that token.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pewter_model_complete(
    model: Option<&pewter_model>,
    prompt: *const c_char,
    options: *const pewter_reply_options,
    on_piece: pewter_piece_fn,
    user: *mut c_void,
    out: *mut pewter_reply_info,
) -> pewter_status {
    // SAFETY: the header's rules.
    call(|| unsafe { stream(model, Prompt::Raw(text("prompt", prompt)?), options, (on_piece, user), out) })
}
