//! The filters and methods that can cost far more than their arguments' size. They pay before they run.

use minijinja::{Error, State, Value};

use super::bounds::{measure, pay};

type Cost = fn(&State, &Value, &[Value]) -> Result<(), Error>;

/// What a short string or a list takes, with its place in another list.
const ITEM_BYTES: usize = 64;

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

pub(super) fn has_cost(name: &str) -> bool {
    cost(name).is_some()
}

/// The first argument is the value that is filtered, or whose method is called.
pub(super) fn pay_ahead(state: &State, name: &str, arguments: &[Value]) -> Result<(), Error> {
    match (cost(name), arguments) {
        (Some(cost), [value, rest @ ..]) => cost(state, value, rest),
        _ => Ok(()),
    }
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
    let Some((cost, rest)) =
        arguments.split_first().and_then(|(name, rest)| Some((cost(name.as_str()?)?, rest)))
    else {
        return Ok(());
    };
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
    let lists = Vec::from_iter(
        items.try_iter().into_iter().flatten().filter_map(|item| item.as_object()?.enumerator_len()),
    );
    pay(state, lists.len(), lists.iter().sum::<usize>() * size_of::<Value>())
}

/// The arguments may be read, hashed or printed again for each item.
fn for_each_item(state: &State, items: &Value, arguments: &[Value]) -> Result<(), Error> {
    let count = items.len().unwrap_or(0);
    arguments.iter().try_for_each(|argument| pay(state, count, measure(state, argument)?.written()))
}
