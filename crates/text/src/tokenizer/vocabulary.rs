//! Each token's spelling in its file, and the bytes that it stands for.

use foldhash::HashMap;

/// How SentencePiece spells a space.
pub(super) const SPACE_MARK: char = '\u{2581}';

/// How a file spells tokens.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum Spelling {
    /// GPT-2's way: one printable character for each byte.
    ByteLevel,
    /// SentencePiece's way: [`SPACE_MARK`] for a space, and `<0x0A>` for a lone byte.
    Pieces,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum Kind {
    /// Reached by merging.
    Normal,
    /// Spelled as it reads, and matched before merging.
    Added,
    Control,
    /// A gap, or padding.
    Unused,
}

pub(super) struct Vocabulary {
    ids: HashMap<Box<str>, u32>,
    bytes: Vec<u8>,
    ends: Vec<usize>,
    kinds: Vec<Kind>,
}

impl Vocabulary {
    pub fn new<'a>(spelling: Spelling, tokens: impl ExactSizeIterator<Item = (&'a str, Kind)>) -> Self {
        let count = tokens.len();
        let mut ids = HashMap::with_capacity_and_hasher(count, Default::default());
        let (mut bytes, mut ends, mut kinds) =
            (Vec::new(), Vec::with_capacity(count), Vec::with_capacity(count));
        for ((text, kind), id) in tokens.zip(0..) {
            match (kind, spelling) {
                (Kind::Unused, _) => {}
                (Kind::Normal, Spelling::ByteLevel) if text.chars().all(|c| byte_of(c).is_some()) => {
                    bytes.extend(text.chars().filter_map(byte_of));
                }
                (Kind::Normal | Kind::Added, Spelling::Pieces) => match lone_byte(text) {
                    Some(byte) => bytes.push(byte),
                    None => bytes.extend(text.replace(SPACE_MARK, " ").as_bytes()),
                },
                _ => bytes.extend(text.as_bytes()),
            }
            // Merging must never arrive at a control token, or text could become one.
            if kind != Kind::Control {
                ids.insert(text.into(), id);
            }
            ends.push(bytes.len());
            kinds.push(kind);
        }
        Self { ids, bytes, ends, kinds }
    }

    pub fn len(&self) -> usize {
        self.kinds.len()
    }

    /// The token with this spelling, unless it is a control token.
    pub fn id(&self, text: &str) -> Option<u32> {
        self.ids.get(text).copied()
    }

    /// Whether no token runs from the end of a word into the space after it.
    pub fn ends_tokens_at_spaces(&self) -> bool {
        let runs_on = |text: &str| text.trim_start_matches(SPACE_MARK).contains(SPACE_MARK);
        self.id(&SPACE_MARK.to_string()).is_some() && !self.ids.keys().any(|text| runs_on(text))
    }

    pub fn bytes(&self, id: u32) -> &[u8] {
        let id = id as usize;
        let Some(&end) = self.ends.get(id) else { return &[] };
        &self.bytes[id.checked_sub(1).map_or(0, |before| self.ends[before])..end]
    }

    pub fn is_control(&self, id: u32) -> bool {
        self.kinds.get(id as usize) == Some(&Kind::Control)
    }
}

fn lone_byte(text: &str) -> Option<u8> {
    let digits = text.strip_prefix("<0x")?.strip_suffix('>').filter(|digits| digits.len() == 2)?;
    u8::from_str_radix(digits, 16).ok()
}

/// The character for a byte: itself if it is printable Latin-1, else the next free one from U+0100.
pub(super) fn char_of(byte: u8) -> char {
    let code = match u32::from(byte) {
        code @ 0..=0x20 => code + 0x100,
        code @ 0x7f..=0xa0 => code - 0x7f + 0x121,
        0xad => 0x143,
        code => code,
    };
    char::from_u32(code).unwrap_or_default()
}

fn byte_of(c: char) -> Option<u8> {
    match u32::from(c) {
        code @ (0x21..=0x7e | 0xa1..=0xac | 0xae..=0xff) => Some(code as u8),
        code @ 0x100..=0x120 => Some((code - 0x100) as u8),
        code @ 0x121..=0x142 => Some((code - 0x121 + 0x7f) as u8),
        0x143 => Some(0xad),
        _ => None,
    }
}
