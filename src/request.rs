use pewter_engine::{Attachment, Chat, Format, MediaKind, Prompt};

use crate::Result;
use crate::error::invalid;

/// One turn of a conversation.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Message {
    role: &'static str,
    text: String,
    attachments: Vec<Attachment>,
}

impl Message {
    /// Instructions that set how the model behaves.
    pub fn system(text: impl Into<String>) -> Self {
        Self::of("system", text.into())
    }

    /// What the user says.
    pub fn user(text: impl Into<String>) -> Self {
        Self::of("user", text.into())
    }

    /// What the model said earlier.
    pub fn assistant(text: impl Into<String>) -> Self {
        Self::of("assistant", text.into())
    }

    fn of(role: &'static str, text: String) -> Self {
        Self { role, text, attachments: Vec::new() }
    }

    /// Adds a picture, as the bytes of a PNG, JPEG, WebP, GIF, HEIC, TIFF or BMP file, to a message of the
    /// user. Pictures and recordings come before the text, in the order of the calls.
    #[must_use]
    pub fn image(mut self, file: impl AsRef<[u8]>) -> Self {
        self.attachments.push(attachment(MediaKind::Picture, file.as_ref()));
        self
    }

    /// As [`Message::image`], for a recording in a WAV, MP3, FLAC, Ogg or M4A file.
    #[must_use]
    pub fn audio(mut self, file: impl AsRef<[u8]>) -> Self {
        self.attachments.push(attachment(MediaKind::Sound, file.as_ref()));
        self
    }
}

/// It is named once its place in the request is known.
fn attachment(kind: MediaKind, file: &[u8]) -> Attachment {
    Attachment { kind, name: String::new(), bytes: file.into() }
}

/// A prompt, and how to write the reply to it.
///
/// Sampling settings that are not given come from the model's files. Values out of range are refused by
/// [`Model::generate`](crate::Model::generate).
///
/// ```
/// use pewter::{Message, Request};
///
/// let request = Request::chat([Message::system("Be brief."), Message::user("Name three colours.")])
///     .temperature(0.0)
///     .max_tokens(50);
/// ```
#[derive(Debug, Clone)]
#[must_use]
pub struct Request {
    /// Without the messages of a chat.
    inner: pewter_engine::Request,
    messages: Vec<Message>,
    /// Why the schema could not be read.
    schema_fault: Option<String>,
}

impl Request {
    /// A conversation of one message from the user.
    pub fn new(prompt: impl Into<String>) -> Self {
        Self::chat([Message::user(prompt)])
    }

    /// A conversation, put into the model's chat template. Text in a message stays text, even where it
    /// spells one of the model's control tokens.
    pub fn chat(messages: impl IntoIterator<Item = Message>) -> Self {
        Self { messages: messages.into_iter().collect(), ..Self::of(Prompt::Chat(Chat::default())) }
    }

    /// Text to continue, with no chat template. The spelling of a control token is read as that token.
    pub fn raw(text: impl Into<String>) -> Self {
        Self::of(Prompt::Raw(text.into()))
    }

    fn of(prompt: Prompt) -> Self {
        let inner =
            pewter_engine::Request { continue_assistant: false, ..pewter_engine::Request::new(prompt) };
        Self { inner, messages: Vec::new(), schema_fault: None }
    }

    pub(crate) fn checked(&self) -> Result<pewter_engine::Request> {
        if let Some(fault) = &self.schema_fault {
            return Err(invalid(fault));
        }
        let mut request = self.inner.clone();
        if let Prompt::Chat(chat) = &mut request.prompt {
            for (index, message) in self.messages.iter().enumerate() {
                chat.push(message.role, &message.text);
                Attachment::lead(&message.attachments, &mut chat.messages[index]);
                request.attachments.extend_from_slice(&message.attachments);
            }
        }
        for (attachment, number) in request.attachments.iter_mut().zip(1..) {
            attachment.name = format!("attachment {number}");
        }
        Ok(request)
    }

    /// Adds a picture to the last message, as [`Message::image`] does. A raw prompt must spell the model's
    /// placeholder for each. A file that the model cannot take is refused by
    /// [`Model::generate`](crate::Model::generate).
    ///
    /// ```no_run
    /// let request = pewter::Request::new("What is this?").image(std::fs::read("photo.jpg")?);
    /// # Ok::<(), std::io::Error>(())
    /// ```
    pub fn image(self, file: impl AsRef<[u8]>) -> Self {
        self.attach(attachment(MediaKind::Picture, file.as_ref()))
    }

    /// As [`Request::image`], for a recording.
    pub fn audio(self, file: impl AsRef<[u8]>) -> Self {
        self.attach(attachment(MediaKind::Sound, file.as_ref()))
    }

    fn attach(mut self, attachment: Attachment) -> Self {
        self.messages
            .last_mut()
            .map_or(&mut self.inner.attachments, |last| &mut last.attachments)
            .push(attachment);
        self
    }

    /// The most tokens to write. By default only the context limits the reply.
    pub fn max_tokens(mut self, tokens: usize) -> Self {
        self.inner.max_tokens = Some(tokens);
        self
    }

    /// Ends the answer before this text. Each call adds one.
    pub fn stop(mut self, text: impl Into<String>) -> Self {
        self.inner.stop.push(text.into());
        self
    }

    /// Makes the answer JSON that this JSON Schema accepts, unless it is cut short. The model does not see
    /// the schema, so say in the prompt what you want. One that is wrong or cannot be enforced is refused by
    /// [`Model::generate`](crate::Model::generate).
    ///
    /// ```
    /// let request = pewter::Request::new("Is the sky blue?").json_schema(r#"{"type": "boolean"}"#);
    /// ```
    pub fn json_schema(mut self, text: impl AsRef<str>) -> Self {
        let format = Format::parse_schema(text.as_ref());
        self.schema_fault =
            format.map(|format| self.inner.format = format).err().map(|error| error.to_string());
        self
    }

    /// Switches reasoning on or off, for a model that can reason.
    pub fn think(mut self, think: bool) -> Self {
        self.inner.think = Some(think);
        self
    }

    /// The most tokens of reasoning. Then it is closed, and the answer follows.
    pub fn think_budget(mut self, tokens: usize) -> Self {
        self.inner.think_budget = Some(tokens);
        self
    }

    /// From 0, which always takes the likeliest token, to 100.
    pub fn temperature(mut self, temperature: f32) -> Self {
        self.inner.sampling.temperature = Some(temperature);
        self
    }

    /// Draws among this many of the likeliest tokens; 0 keeps all.
    pub fn top_k(mut self, tokens: u32) -> Self {
        self.inner.sampling.top_k = Some(tokens);
        self
    }

    /// Draws among the likeliest tokens that hold this share of the probability, from 0 to 1.
    pub fn top_p(mut self, share: f32) -> Self {
        self.inner.sampling.top_p = Some(share);
        self
    }

    /// Draws among the tokens at least this likely relative to the likeliest, from 0 to 1.
    pub fn min_p(mut self, ratio: f32) -> Self {
        self.inner.sampling.min_p = Some(ratio);
        self
    }

    /// Makes recent tokens less likely when above 1, which is off. From 0.01 to 100.
    pub fn repeat_penalty(mut self, penalty: f32) -> Self {
        self.inner.sampling.repeat_penalty = Some(penalty);
        self
    }

    /// Makes the reply repeatable on one device, except where two tokens nearly tie: a GPU rounds otherwise
    /// when a prompt is cached or other replies share its steps. By default each reply draws afresh.
    pub fn seed(mut self, seed: u64) -> Self {
        self.inner.sampling.seed = Some(seed);
        self
    }
}
