//! What a template may cost, since it comes from a stranger.
//!
//! minijinja's fuel pays for steps and for new strings. It does not see that a list which holds another twice is
//! twice as large to print or compare, nor that deep nesting takes stack. So [`guarded`] puts checks between the
//! instructions. Each value that may be larger than its parts is measured as it is made. It then stays as measured,
//! since nothing that changes (a namespace or a loop) may be put inside another value.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, PoisonError, mpsc};
use std::thread::JoinHandle;
use std::time::Duration;

use minijinja::machinery::{Instruction, Instructions, Token, tokenize};
use minijinja::syntax::SyntaxConfig;
use minijinja::value::ValueKind;
use minijinja::{Environment, Error, ErrorKind, State, Value};

use crate::watch;

/// Most have a few KB, and one that holds a dictionary has 156.
pub(super) const MAX_SOURCE_BYTES: usize = 1 << 20;
pub(super) const MAX_OUTPUT_BYTES: usize = 64 << 20;
const MAX_DEPTH: usize = 200;
const MAX_ITEMS: usize = 1 << 21;
/// A unit of fuel is one step, or pays for this many bytes.
const BYTES_PER_FUEL: usize = 64;
const MIN_FUEL: usize = 4_000_000;
const MAX_FUEL: usize = 30_000_000;
/// Some templates go through the messages once for each message.
const FUEL_PER_ITEM: usize = 5_000;
const FUEL_PER_BYTE: usize = 100;
/// Fuel ends most templates far sooner, but it does not pay for comparing large values.
const MAX_TIME: Duration = Duration::from_secs(10);
/// In one tag. The compiler's time grows with their square, and it recurses for each.
const MAX_OPERATORS: usize = 1_000;
/// It recurses for each of these too.
const MAX_ELIFS: usize = 10_000;

/// It counts a value with all that it holds, each part as often as it occurs.
#[derive(Default)]
struct Size {
    items: usize,
    depth: usize,
    bytes: usize,
}

impl Size {
    /// About how many bytes it takes as text.
    fn written(&self) -> usize {
        self.bytes + 8 * self.items
    }

    fn add(&mut self, value: &Value, depth: usize) -> Result<(), Error> {
        self.items += 1;
        self.depth = self.depth.max(depth);
        self.bytes += value.as_bytes().map_or(0, <[u8]>::len);
        if depth > MAX_DEPTH || self.items > MAX_ITEMS || self.bytes > MAX_OUTPUT_BYTES {
            return Err(invalid(format!(
                "it made a value of over {MAX_DEPTH} levels, {MAX_ITEMS} items or {} MiB",
                MAX_OUTPUT_BYTES >> 20
            )));
        }
        let Some(object) = value.as_object() else { return Ok(()) };
        if value.kind() != ValueKind::Map {
            return object.try_iter().into_iter().flatten().try_for_each(|item| self.add(&item, depth + 1));
        }
        if depth > 0 {
            refuse_changing(value)?;
        }
        let mut pairs = object.try_iter_pairs().into_iter().flatten();
        pairs.try_for_each(|(key, item)| self.add(&key, depth + 1).and_then(|()| self.add(&item, depth + 1)))
    }
}

/// Whether it is a namespace or a loop. Their types are private.
fn can_change(value: &Value) -> bool {
    let name = value.as_object().map_or("", |object| object.type_name());
    name.ends_with("::Namespace") || name.ends_with("::Loop")
}

fn refuse_changing(value: &Value) -> Result<(), Error> {
    if can_change(value) { Err(invalid("it put a namespace or a loop inside another value")) } else { Ok(()) }
}

/// The fuel for a conversation.
pub(super) fn fuel(context: &Value) -> u64 {
    let mut size = Size::default();
    // One that is too large to measure has earned the most by then.
    let _ = size.add(context, 0);
    MAX_FUEL.min(MIN_FUEL + FUEL_PER_ITEM * size.items + FUEL_PER_BYTE * size.bytes) as u64
}

/// Refuses a value that is too large.
fn measure(state: &State, value: &Value) -> Result<Size, Error> {
    let mut size = Size::default();
    size.add(value, 0)?;
    state.consume_fuel(size.items as u64 / 4).map(|()| size)
}

/// Pays for memory before it is taken.
pub(super) fn pay(state: &State, count: usize, bytes_each: usize) -> Result<(), Error> {
    state.consume_fuel((count.saturating_mul(bytes_each) / BYTES_PER_FUEL) as u64)
}

pub(super) fn invalid(message: impl Into<String>) -> Error {
    Error::new(ErrorKind::InvalidOperation, message.into())
}

fn too_slow() -> Error {
    invalid(format!("it did not finish in {MAX_TIME:?}"))
}

/// Does a template's work on a thread of its own, whose stack is large enough and whose panic is an error.
#[derive(Debug, Default)]
pub(super) struct Watch {
    /// A late thread stops only at its next check. Until then no other starts, so that they do not pile up.
    late: Mutex<Option<JoinHandle<()>>>,
}

impl Watch {
    /// `work` gets a flag that is set when its time is up. The outer error is the system's, the inner the template's.
    pub fn run<T: Send + 'static>(
        &self,
        stack_bytes: usize,
        work: impl FnOnce(&Arc<AtomicBool>) -> Result<T, Error> + Send + 'static,
    ) -> crate::Result<Result<T, Error>> {
        let late = || self.late.lock().unwrap_or_else(PoisonError::into_inner);
        if late().as_ref().is_some_and(|thread| !thread.is_finished()) {
            return Ok(Err(too_slow()));
        }
        let is_late = Arc::<AtomicBool>::default();
        let flag = Arc::clone(&is_late);
        let (outcome, thread) = watch::run("chat template", stack_bytes, MAX_TIME, move || work(&flag))?;
        Ok(outcome.unwrap_or_else(|cause| match cause {
            mpsc::RecvTimeoutError::Disconnected => Err(invalid("it broke the template engine")),
            mpsc::RecvTimeoutError::Timeout => {
                is_late.store(true, Ordering::Relaxed);
                *late() = Some(thread);
                Err(too_slow())
            }
        }))
    }
}

/// Changes a source before it is compiled, and counts its `elif` tags. One that the compiler could not cope with
/// is refused. Lines keep their numbers, and the compiler reports a mistake in the syntax.
pub(super) fn rewritten(source: &str, syntax: SyntaxConfig) -> Result<(String, usize), Error> {
    let (mut output, mut copied) = (String::new(), 0);
    let (mut previous, mut operators, mut elifs) = (Token::BlockEnd, 0, 0);
    for (token, span) in tokenize(source, false, syntax).map_while(Result::ok) {
        let starts_item = matches!(
            previous,
            Token::Comma | Token::Colon | Token::ParenOpen | Token::BracketOpen | Token::BraceOpen
        );
        let replacement = match (&previous, &token) {
            // It marks the assistant's text for training, and is otherwise a plain scope.
            (Token::BlockStart, Token::Ident("generation")) => Some("with"),
            (Token::BlockStart, Token::Ident("endgeneration")) => Some("endwith"),
            // The compiler would work out a product of constants, however large, where nothing guards it.
            (_, Token::Mul) if !starts_item => Some("* 1|int *"),
            _ => None,
        };
        if let Some(replacement) = replacement {
            output.extend([&source[copied..span.start_offset as usize], replacement]);
            copied = span.end_offset as usize;
        }
        match (&previous, &token) {
            (_, Token::BlockStart | Token::VariableStart) => operators = 0,
            (Token::BlockStart, Token::Ident("elif")) => elifs += 1,
            _ => operators += usize::from(!starts_item && is_operator(&token)),
        }
        if operators > MAX_OPERATORS {
            let line = span.start_line;
            return Err(invalid(format!("a tag on line {line} has over {MAX_OPERATORS} operators")));
        }
        if elifs > MAX_ELIFS {
            return Err(invalid(format!("it has over {MAX_ELIFS} elif tags")));
        }
        previous = token;
    }
    Ok((output + &source[copied..], elifs))
}

fn is_operator(token: &Token) -> bool {
    use Token::*;
    matches!(token, Plus | Minus | Mul | Div | FloorDiv | Pow | Mod | Tilde | Pipe)
        || matches!(token, Dot | ParenOpen | BracketOpen | Eq | Ne | Gt | Gte | Lt | Lte)
        || matches!(token, Ident("and" | "or" | "not" | "if" | "in" | "is"))
}

// Tests that no template can spell.
const MADE: &str = "pewter:made";
const SEEN: &str = "pewter:seen";
const STORED: &str = "pewter:stored";
const CALLED: &str = "pewter:called";
/// minijinja looks such a test or filter up by its name.
const UNCACHED: u8 = u8::MAX;

/// Adds what [`guarded`] code needs. It stops at its next check once `is_late` is set.
pub(super) fn add_checks(environment: &mut Environment, is_late: &Arc<AtomicBool>) {
    let is_late = Arc::clone(is_late);
    let in_time = move || if is_late.load(Ordering::Relaxed) { Err(too_slow()) } else { Ok(()) };
    let also_in_time = in_time.clone();
    environment.add_test(MADE, move |state: &State, value: &Value| {
        in_time()?;
        measure(state, value).map(|_| value.kind() == ValueKind::Iterable)
    });
    environment.add_test(SEEN, move |state: &State, value: &Value| {
        also_in_time()?;
        if can_change(value) { measure(state, value).map(|_| true) } else { Ok(true) }
    });
    environment.add_test(STORED, |value: &Value| refuse_changing(value).map(|()| true));
    environment.add_test(CALLED, |state: &State, arguments: &Value, name: &str| {
        match (cost(name), &Vec::from_iter(arguments.try_iter()?)[..]) {
            (Some(cost), [value, rest @ ..]) => cost(state, value, rest).map(|()| true),
            _ => Ok(true),
        }
    });
}

pub(super) fn guarded<'s>(original: &Instructions<'s>) -> Instructions<'s> {
    let mut code = Instructions::new(original.name(), original.source());
    // Where each original instruction's checks start, and where it is itself.
    let (mut starts, mut places, mut end) = (Vec::new(), Vec::new(), 0);
    for (index, instruction) in (0..).map_while(|index| Some((index, original.get(index)?))) {
        let line = original.get_line(index).unwrap_or(0) as u16;
        starts.push(end);
        for check in before(instruction) {
            code.add_with_line(check, line);
        }
        let place = code.add_with_line(instruction.clone(), line);
        places.push(place);
        end = place + 1;
        for check in after(instruction, original.get(index + 1), end) {
            end = code.add_with_line(check, line) + 1;
        }
    }
    starts.push(end);
    for place in places {
        use Instruction::*;
        if let Some(
            Jump(target)
            | JumpIfFalse(target)
            | JumpIfFalseOrPop(target)
            | JumpIfTrueOrPop(target)
            | Iterate(target)
            | BuildMacro(_, target, _),
        ) = code.get_mut(place)
        {
            *target = starts.get(*target as usize).copied().unwrap_or(end);
        }
    }
    code
}

fn before<'s>(instruction: &Instruction<'s>) -> Vec<Instruction<'s>> {
    use Instruction::*;
    match *instruction {
        SetAttr(_) => vec![Swap, DupTop, test(STORED, 1), DiscardTop, Swap],
        ApplyFilter(name, count, _) | CallMethod(name, count) if cost(name).is_some() => {
            let packed = BuildTuple(count.map(usize::from));
            let mut checks =
                vec![packed, DupTop, LoadConst(name.into()), test(CALLED, 2), DiscardTop, UnpackLists(1)];
            // Unpacking adds the count, which a call takes from the stack only if it lacks its own.
            checks.extend(count.map(|_| DiscardTop));
            checks
        }
        _ => Vec::new(),
    }
}

/// `start` is where the first of them will be.
fn after<'s>(instruction: &Instruction, next: Option<&Instruction>, start: u32) -> Vec<Instruction<'s>> {
    use Instruction::*;
    match instruction {
        // A lazy sequence becomes a list, as in Python. Else it could hide a chain of others.
        Add | Mul | Slice | ApplyFilter(..) | CallFunction(..) | CallMethod(..) | CallObject(_) => {
            vec![DupTop, test(MADE, 1), JumpIfFalse(start + 4), ApplyFilter("list", Some(1), UNCACHED)]
        }
        BuildList(_) | BuildTuple(_) | BuildMap(_) => vec![DupTop, test(MADE, 1), DiscardTop],
        Lookup(_) if matches!(next, Some(GetAttr(_) | SetAttr(_))) => Vec::new(),
        // The first of these may give a namespace that has grown, and the others may have taken long.
        Lookup(_)
        | GetItem
        | StringConcat
        | PerformTest(..)
        | In
        | CompareAndPreserve(_)
        | Eq
        | Ne
        | Gt
        | Gte
        | Lt
        | Lte => vec![DupTop, test(SEEN, 1), DiscardTop],
        _ => Vec::new(),
    }
}

fn test(name: &'static str, arguments: u16) -> Instruction<'static> {
    Instruction::PerformTest(name, Some(arguments), UNCACHED)
}

/// It takes the value that is filtered, or whose method is called, and then the arguments.
type Cost = fn(&State, &Value, &[Value]) -> Result<(), Error>;

/// What a short string or a list takes, with its place in another list.
const ITEM_BYTES: usize = 64;

/// The filters and methods that can cost far more than their arguments' size. They pay before they run.
fn cost(name: &str) -> Option<Cost> {
    Some(match name {
        "split" | "rsplit" => split,
        "splitlines" | "lines" => |state, text, _| split(state, text, &["\n".into()]),
        "trim" | "strip" | "lstrip" | "rstrip" => strip,
        "batch" | "slice" => batch,
        "format" => format,
        "join" => join,
        "map" => map,
        "pprint" => pretty,
        "select" | "reject" | "selectattr" | "rejectattr" | "sort" | "unique" | "groupby" | "min" | "max" => {
            for_each_item
        }
        "sum" => sum,
        _ => return None,
    })
}

fn split(state: &State, text: &Value, arguments: &[Value]) -> Result<(), Error> {
    let text = text.as_str().unwrap_or_default();
    // Counting stops where the fuel would.
    let most = state.fuel_levels().map_or(usize::MAX, |(_, left)| left as usize + 1);
    let parts = match arguments.first().and_then(Value::as_str) {
        Some(separator) => text.matches(separator).take(most).count(),
        None => text.split_whitespace().take(most).count(),
    };
    pay(state, parts, ITEM_BYTES)
}

/// Each character is looked for among those to strip, 16 at a time.
fn strip(state: &State, text: &Value, arguments: &[Value]) -> Result<(), Error> {
    let Some(characters) = arguments.first() else { return Ok(()) };
    pay(state, measure(state, text)?.written(), measure(state, characters)?.written() / 16)
}

fn batch(state: &State, items: &Value, arguments: &[Value]) -> Result<(), Error> {
    pay(state, items.len().unwrap_or(0), ITEM_BYTES)?;
    pay(state, arguments.first().and_then(Value::as_usize).unwrap_or(0), 2 * ITEM_BYTES)
}

/// Any field may name the largest argument. minijinja pays for widths after `%`, but not for those in braces.
fn format(state: &State, text: &Value, arguments: &[Value]) -> Result<(), Error> {
    let text = text.as_str().unwrap_or_default().replace("{{", "");
    let fields = text.matches(['{', '%']).count();
    let mut largest = 0;
    for argument in arguments {
        largest = largest.max(measure(state, argument)?.written());
    }
    pay(state, fields, ITEM_BYTES + largest)?;
    let forms = text.split('{').skip(1).filter_map(|field| Some(field.split_once('}')?.0.split_once(':')?.1));
    let mut numbers =
        forms.flat_map(|form| form.split(|c: char| !c.is_ascii_digit())).filter(|run| !run.is_empty());
    numbers.try_for_each(|width| pay(state, 1, width.parse().unwrap_or(usize::MAX)))
}

/// As a method, it has the separator first.
fn join(state: &State, value: &Value, arguments: &[Value]) -> Result<(), Error> {
    match (value.as_str(), arguments) {
        (Some(separator), [items]) => pay(state, items.len().unwrap_or(0), separator.len()),
        _ => for_each_item(state, value, arguments),
    }
}

/// It calls another filter, past the checks between instructions.
fn map(state: &State, items: &Value, arguments: &[Value]) -> Result<(), Error> {
    for_each_item(state, items, arguments)?;
    let [name, rest @ ..] = arguments else { return Ok(()) };
    let Some(cost) = name.as_str().and_then(cost) else { return Ok(()) };
    items.try_iter().into_iter().flatten().try_for_each(|item| {
        state.consume_fuel(1)?;
        cost(state, &item, rest)
    })
}

/// Each item gets a line, with a margin as wide as it is deep.
fn pretty(state: &State, value: &Value, _: &[Value]) -> Result<(), Error> {
    let size = measure(state, value)?;
    pay(state, size.items, ITEM_BYTES * size.depth)
}

/// A sum of lists is copied for each one that is added.
fn sum(state: &State, items: &Value, arguments: &[Value]) -> Result<(), Error> {
    for_each_item(state, items, arguments)?;
    let items = items.try_iter().into_iter().flatten();
    let lists = Vec::from_iter(items.filter_map(|item| item.as_object()?.enumerator_len()));
    pay(state, lists.len(), lists.iter().sum::<usize>() * size_of::<Value>())
}

/// The arguments may be read, hashed or printed again for each item.
fn for_each_item(state: &State, items: &Value, arguments: &[Value]) -> Result<(), Error> {
    let count = items.len().unwrap_or(0);
    arguments.iter().try_for_each(|argument| pay(state, count, measure(state, argument)?.written()))
}
