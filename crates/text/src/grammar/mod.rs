//! Confines a reply to JSON or to tool calls, token by token, with llguidance.

pub(crate) mod keywords;
mod lark;
mod schema;
mod shape;

use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, Mutex, PoisonError};
use std::thread::JoinHandle;
use std::time::Duration;

use llguidance::api::TopLevelGrammar;
use llguidance::toktrie::{ApproximateTokEnv, SimpleVob, TokEnv, TokRxInfo, TokTrie};
use llguidance::{Matcher, ParserFactory};

use crate::{Error, Result, Tokenizer, dialects, watch};
use lark::Rules;
pub(crate) use lark::{Entry, Lark, Offer, literal};
pub use shape::{Calls, Shape, Thinking};

/// Each takes about 2 kB while a grammar is compiled.
const MAX_SYMBOLS: usize = 150_000;
/// At one place in a reply. Each optional property that may come next counts four times.
const MAX_READINGS: usize = 5 * schema::MAX_PROPERTIES;
/// llguidance bounds its own work, far below this. It is for whatever slips through.
const MAX_TIME: Duration = Duration::from_secs(10);
/// llguidance recurses once for each property and `$ref`. Only the part that it touches takes memory.
const STACK_BYTES: usize = 256 << 20;

/// Few grammars compile at once, since a limit on address space counts their whole stacks. Each holds a thread that was late.
static TURNS: [Mutex<Option<JoinHandle<()>>>; 2] = [const { Mutex::new(None) }; 2];
static WAITERS: AtomicUsize = AtomicUsize::new(0);

/// A model's vocabulary as a trie, which all of its grammars share.
pub struct Grammars {
    factory: Arc<ParserFactory>,
    end_tokens: Vec<u32>,
    tokenizer: Tokenizer,
}

impl Grammars {
    /// `vocabulary` is the length of the model's logits. Ids that the tokenizer lacks are never allowed.
    pub fn new(tokenizer: &Tokenizer, vocabulary: usize, end_tokens: &[u32]) -> Result<Self> {
        let end_tokens = Vec::from_iter(end_tokens.iter().copied().filter(|&id| (id as usize) < vocabulary));
        let Some(&end) = end_tokens.first() else {
            return Err(Error::Grammar(
                "the model has no end token, so a reply could not stop where its JSON does; \
                 name one as eos_token_id in its config"
                    .into(),
            ));
        };
        let special = |name: &str| [&[TokTrie::SPECIAL_TOKEN_MARKER][..], name.as_bytes()].concat();
        let word = |id: u32| match tokenizer.visible_bytes(id) {
            _ if end_tokens.contains(&id) => special(&format!("<end{id}>")),
            // The marker is never part of UTF-8 text.
            bytes if bytes.contains(&TokTrie::SPECIAL_TOKEN_MARKER) => Vec::new(),
            bytes => bytes.to_vec(),
        };
        let mut words = Vec::from_iter((0..vocabulary as u32).map(word));
        for id in dialects::token_tags().filter_map(|tag| tokenizer.added_token(tag)) {
            if let Some(word) = words.get_mut(id as usize) {
                *word = special(&lark::token_name(id));
            }
        }
        let trie =
            TokTrie::from(&TokRxInfo::new(vocabulary as u32, end), &words).with_eos_tokens(&end_tokens);
        // No tokens are forced: the model chooses among all that spell what must come next.
        let environment: TokEnv = Arc::new(ApproximateTokEnv::new(trie));
        let mut factory = ParserFactory::new_simple(&environment)
            .map_err(|error| Error::Grammar(format!("this tokenizer cannot follow a grammar: {error}")))?;
        let limits = factory.quiet().limits_mut();
        limits.verbose_errors = false;
        limits.max_grammar_size = MAX_SYMBOLS;
        limits.max_items_in_row = MAX_READINGS;
        limits.step_max_items = 25 * MAX_READINGS;
        Ok(Self { factory: Arc::new(factory), end_tokens, tokenizer: tokenizer.clone() })
    }

    pub fn compile(&self, shape: &Shape) -> Result<Grammar> {
        let ways = shape.rules(&self.tokenizer)?;
        let factory = Arc::clone(&self.factory);
        let ways = in_turn(move || ways.into_iter().map(|rules| matcher(&factory, rules)).collect())?;
        Ok(Grammar { ways, end_tokens: self.end_tokens.clone() })
    }
}

fn in_turn<T: Send + 'static>(compile: impl FnOnce() -> Result<T> + Send + 'static) -> Result<T> {
    let is_free = |late: &Option<JoinHandle<()>>| late.as_ref().is_none_or(JoinHandle::is_finished);
    let free = TURNS.iter().filter_map(|turn| turn.try_lock().ok()).find(|late| is_free(late));
    let mut turn = free.unwrap_or_else(|| {
        let next = WAITERS.fetch_add(1, Ordering::Relaxed) % TURNS.len();
        TURNS[next].lock().unwrap_or_else(PoisonError::into_inner)
    });
    drop(turn.take().map(JoinHandle::join));
    let (outcome, thread) = watch::run("grammar", STACK_BYTES, MAX_TIME, compile)?;
    let Ok(compiled) = outcome else {
        *turn = Some(thread);
        return Err(Error::Grammar(format!("the schema did not compile in {MAX_TIME:?}; simplify it")));
    };
    drop(thread.join());
    compiled
}

fn matcher(factory: &ParserFactory, rules: Rules) -> Result<Matcher> {
    let start = |grammar, written: &str| {
        let mut matcher = Matcher::new(factory.create_parser(grammar));
        let tokens = factory.tok_env().tokenize(written);
        let fits = matcher.try_consume_tokens(&tokens).map_err(cause)? == tokens.len();
        // Some schemas that nothing satisfies show only here.
        matcher.compute_mask_or_eos().map_err(cause)?;
        Ok::<_, String>(fits.then_some(matcher))
    };
    let message = match start(rules.whole, &rules.written) {
        Ok(Some(matcher)) => return Ok(matcher),
        Ok(None) => "the assistant's last message is not the start of JSON in the format asked for; \
                     correct it or leave it out"
            .into(),
        Err(cause) => {
            let fails =
                |(title, schema)| Some((title, start(TopLevelGrammar::from_json_schema(schema), "").err()?));
            let (title, cause) = match &rules.schemas[..] {
                [(title, _)] => (title.clone(), cause),
                _ => rules.schemas.into_iter().find_map(fails).unwrap_or(("the schema".into(), cause)),
            };
            format!("{title} cannot be enforced: {cause}; correct or simplify it")
        }
    };
    Err(Error::Grammar(message))
}

/// llguidance's message on one line, without its notes for debugging and on its own options.
fn cause(error: impl std::fmt::Display) -> String {
    let mut message = error.to_string();
    for note in ["<non-verbose/>", "<backtrace>", ". Enable 'coerce_one_of'"] {
        message.truncate(message.find(note).unwrap_or(message.len()));
    }
    if message.contains("NoExtension") {
        return "no JSON can satisfy it".into();
    }
    if message.contains("symbols.len() <") || message.contains("number of symbols") {
        return "its grammar is too large".into();
    }
    Vec::from_iter(message.split_whitespace()).join(" ").chars().take(300).collect()
}

/// How far one reply has come in its grammar.
pub struct Grammar {
    /// The readings that are still possible. A call and an answer in JSON can start alike, and one
    /// grammar's lexer would have to choose between them too soon.
    ways: Vec<Matcher>,
    end_tokens: Vec<u32>,
}

impl Grammar {
    /// The tokens that may come next: token `t` is bit `t % 32` of word `t / 32`.
    pub fn mask(&mut self) -> Result<Arc<[u32]>> {
        let mut allowed: Option<SimpleVob> = None;
        for way in &mut self.ways {
            let mask = way.compute_mask_or_eos().map_err(stuck)?;
            match &mut allowed {
                Some(allowed) => allowed.or(&mask),
                None => allowed = Some(mask),
            }
        }
        let allowed = allowed.ok_or_else(|| stuck("the model left it"))?;
        Ok(allowed.as_slice()[..allowed.len().div_ceil(32)].into())
    }

    /// Takes in a token that [`Self::mask`] allowed.
    pub fn accept(&mut self, token: u32) -> Result<()> {
        if self.end_tokens.contains(&token) {
            return Ok(());
        }
        for mut way in std::mem::take(&mut self.ways) {
            if !way.is_stopped() && way.try_consume_tokens(&[token]).map_err(stuck)? == 1 {
                self.ways.push(way);
            }
        }
        if self.ways.is_empty() { Err(stuck(format!("it does not allow token {token}"))) } else { Ok(()) }
    }
}

fn stuck(error: impl std::fmt::Display) -> Error {
    Error::Grammar(format!("the reply cannot follow its schema any further: {}; simplify it", cause(error)))
}

#[cfg(test)]
mod tests {
    use std::thread;

    use super::*;

    #[test]
    fn at_most_two_compile_at_once_and_none_is_lost() {
        static RUNNING: AtomicUsize = AtomicUsize::new(0);
        let compile = || {
            let running = RUNNING.fetch_add(1, Ordering::SeqCst) + 1;
            thread::sleep(Duration::from_millis(10));
            RUNNING.fetch_sub(1, Ordering::SeqCst);
            Ok(running)
        };
        let callers = Vec::from_iter((0..12).map(|_| thread::spawn(move || in_turn(compile))));
        assert!(callers.into_iter().all(|caller| caller.join().unwrap().unwrap() <= 2));
    }
}
