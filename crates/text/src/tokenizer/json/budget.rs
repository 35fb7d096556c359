//! What the patterns in one file may cost together, since it comes from a stranger.

use fancy_regex::Expr;
use regex_automata::nfa::thompson::NFA;

use super::components::unsupported;
use super::oniguruma::translated;
use crate::Result;
use crate::tokenizer::pattern::Pattern;

const MAX_SOURCE_BYTES: usize = 64 << 10;
/// Of automata. The largest real patterns count up to 510 digits, three times over.
const MAX_BYTES: usize = 32 << 20;
const CHARACTER_BYTES: usize = 64;
/// Reading a class such as `\p{L}` takes about as long as making this much.
const READING_BYTES: usize = 16 << 10;
/// Finding the other cases of all its letters takes this many times as long.
const WITHOUT_CASE: usize = 25;

#[derive(Default)]
pub(super) struct Budget {
    source_bytes: usize,
    bytes: usize,
}

impl Budget {
    pub fn compile(&mut self, file: &str, source: &str) -> Result<Pattern> {
        self.source_bytes += source.len();
        if self.source_bytes > MAX_SOURCE_BYTES {
            return Err(unsupported(file, &format!("over {} KiB of patterns", MAX_SOURCE_BYTES >> 10)));
        }
        let source = &translated(source);
        let tree = Expr::parse_tree(source).map_err(|cause| Pattern::refusal(source, &cause))?;
        if !self.affords(&tree.expr, 1) {
            return Err(unsupported(file, &format!("patterns that compile to over {} MiB", MAX_BYTES >> 20)));
        }
        Pattern::new(source)
    }

    /// A part is compiled once for each time that it may be repeated.
    fn affords(&mut self, part: &Expr, times: usize) -> bool {
        match part {
            Expr::Literal { val, .. } => self.spend(times, val.len() * CHARACTER_BYTES),
            Expr::Any { .. } => self.spend(times, 16 * CHARACTER_BYTES),
            Expr::Delegate { inner, casei, .. } => {
                let classes = inner.matches(r"\p").chain(inner.matches(r"\P")).count().max(1);
                self.spend(classes, READING_BYTES * if *casei { WITHOUT_CASE } else { 1 })
                    && self.spend(times, NFA::new(inner).map_or(READING_BYTES, |nfa| nfa.memory_usage()))
            }
            Expr::Concat(parts) | Expr::Alt(parts) => parts.iter().all(|part| self.affords(part, times)),
            Expr::Group(inner) | Expr::LookAround(inner, _) | Expr::AtomicGroup(inner) => {
                self.spend(times, CHARACTER_BYTES) && self.affords(inner, times)
            }
            Expr::Repeat { child, lo, hi, .. } => {
                self.affords(child, times.saturating_mul(if *hi == usize::MAX { *lo } else { *hi }.max(1)))
            }
            Expr::Conditional { condition, true_branch, false_branch } => {
                [condition, true_branch, false_branch].into_iter().all(|part| self.affords(part, times))
            }
            _ => self.spend(times, CHARACTER_BYTES),
        }
    }

    fn spend(&mut self, count: usize, bytes_each: usize) -> bool {
        self.bytes = self.bytes.saturating_add(count.saturating_mul(bytes_each));
        self.bytes <= MAX_BYTES
    }
}
