//! The patterns behind the names in a GGUF's `tokenizer.ggml.pre`, as the models' own tokenizers have them.

use pewter_formats::gguf::Strings;

pub(super) const GPT2: &str = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+";
const LLAMA3: &str = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+";
const QWEN2: &str = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+";
const QWEN35: &str = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?[\p{L}\p{M}]+|\p{N}| ?[^\s\p{L}\p{M}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+";
const TEKKEN: &str = concat!(
    r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]*[\p{Ll}\p{Lm}\p{Lo}\p{M}]+",
    r"|[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]+[\p{Ll}\p{Lm}\p{Lo}\p{M}]*",
    r"|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+"
);
const O200K: &str = concat!(
    r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]*[\p{Ll}\p{Lm}\p{Lo}\p{M}]+(?i:'s|'t|'re|'ve|'m|'ll|'d)?",
    r"|[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]+[\p{Ll}\p{Lm}\p{Lo}\p{M}]*(?i:'s|'t|'re|'ve|'m|'ll|'d)?",
    r"|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+"
);
const THREE_DIGITS: &str = "[0-9]{3}";
const DEEPSEEK_CJK: &str = r"[\x{4E00}-\x{9FA5}\x{800}-\x{4E00}\x{AC00}-\x{D7FF}]+";
/// Letters with a case, less the ranges that DeepSeek's first tokenizer does not list.
const DEEPSEEK_WORD: &str = concat!(
    r"\s?[\p{Lu}\p{Ll}\p{Lt}&&\p{Age:14.0}--\x{560}-\x{588}\x{10C7}-\x{10FF}\x{1C80}-\x{1C88}\x{2D00}-\x{2D2D}",
    r"\x{A790}-\x{A7FA}\x{AB30}-\x{AB68}\x{10570}-\x{105BC}\x{16E40}-\x{1DF1E}]+"
);
const DEEPSEEK_MARKS: &str =
    r"\s?[!-/:-~\x{FF01}-\x{FF0F}\x{FF1A}-\x{FF5E}\x{2018}-\x{201F}\x{3000}-\x{3002}]+";
const DEEPSEEK3_CJK: &str = r"[\x{4E00}-\x{9FA5}\x{3040}-\x{30FF}]+";
const DEEPSEEK3: &str = r"[[:punct:]][A-Za-z]+|[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+| ?[\p{P}\p{S}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+";

/// One way of cutting text into words.
pub(super) struct PreTokenizer {
    pub names: &'static [&'static str],
    /// Each cuts the pieces that the one before it made.
    pub patterns: &'static [&'static str],
    /// A word that is a token is not merged.
    pub is_tiktoken: bool,
    /// Unless the file says otherwise.
    pub adds_bos: bool,
}

const fn merged(names: &'static [&'static str], patterns: &'static [&'static str]) -> PreTokenizer {
    PreTokenizer { names, patterns, is_tiktoken: false, adds_bos: false }
}

const fn tiktoken(names: &'static [&'static str], patterns: &'static [&'static str]) -> PreTokenizer {
    PreTokenizer { names, patterns, is_tiktoken: true, adds_bos: true }
}

/// The published vocabularies, each by two of its words with their ids, and the pre-tokenizer that it has.
const VOCABULARIES: [([(usize, &str); 2], &str); 11] = [
    ([(51_180, "Ġoxide"), (127_988, "Ġparamet")], "llama-bpe"),
    ([(48_240, "Ġparadigm"), (143_934, "Ġnoktas")], "qwen2"),
    ([(23_467, "Ġauthorship"), (49_149, "Ġexfol")], "smollm"),
    ([(999, "<SPECIAL_999>"), (1000, "Ā")], "tekken"),
    ([(23_944, "Ġadvertised"), (50_255, "Ġgazed")], "gpt-2"),
    ([(24_451, "Ġseller"), (50_251, "Ġfortified")], "mpt"),
    ([(24_665, "Ġsymfony"), (49_144, "Ġvirtuella")], "starcoder"),
    ([(24_633, "Ġrebuild"), (49_139, "Ġgroupe")], "refact"),
    ([(127_104, "Ġexchanging"), (254_993, "Ġikiye")], "command-r"),
    ([(17_291, "Ġfinance"), (31_998, "Ġcertainty")], "deepseek-coder"),
    ([(31_959, "Ġchromos"), (65_023, "Ġvictoria")], "falcon"),
];

/// The name of the pre-tokenizer that goes with `tokens`, for a file that gives none.
pub(super) fn recognize(tokens: &Strings) -> Option<&'static str> {
    let has = |&(id, text): &(usize, &str)| tokens.get(id) == Some(text);
    VOCABULARIES.iter().find(|(words, _)| words.iter().all(has)).map(|&(_, name)| name)
}

pub(super) const PRE_TOKENIZERS: [PreTokenizer; 13] = [
    merged(&["gpt-2", "phi-2", "mpt", "olmo"], &[GPT2]),
    tiktoken(&["llama-bpe", "llama3", "llama-v3", "falcon3", "lfm2"], &[LLAMA3]),
    PreTokenizer { adds_bos: false, ..tiktoken(&["glm4", "glm5"], &[LLAMA3]) },
    merged(&["dbrx", "smaug-bpe"], &[LLAMA3]),
    merged(&["qwen2", "deepseek-r1-qwen", "megrez", "stablelm2"], &[QWEN2]),
    merged(&["qwen35"], &[QWEN35]),
    merged(&["smollm", "starcoder", "refact", "command-r", "exaone", "minerva-7b"], &[r"\p{N}", GPT2]),
    tiktoken(&["tekken", "pixtral"], &[TEKKEN]),
    merged(&["gpt-4o"], &[O200K]),
    merged(&["deepseek-coder"], &[r"[\r\n]", r"\s?\p{L}+", r"\s?\p{P}+", DEEPSEEK_CJK, r"\p{N}"]),
    merged(&["deepseek-llm"], &[r"[\r\n]", DEEPSEEK_WORD, DEEPSEEK_MARKS, r"\s+$", DEEPSEEK_CJK, r"\p{N}+"]),
    merged(&["deepseek-v3"], &[r"\p{N}{1,3}", DEEPSEEK3_CJK, DEEPSEEK3]),
    merged(&["falcon"], &[r"[\p{P}$+<=>^~|`]+", GPT2, THREE_DIGITS]),
];
