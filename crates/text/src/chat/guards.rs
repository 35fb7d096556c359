//! Puts checks between a compiled template's instructions, so that every value in it is within [`bounds`].
//!
//! Each value that may be larger than its parts is measured as it is made. It then stays as measured, since
//! nothing that changes (a namespace or a loop) may be put inside another value.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use minijinja::machinery::{Instruction, Instructions};
use minijinja::value::ValueKind;
use minijinja::{Environment, State, Value};

use super::bounds::{self, measure};
use super::costs;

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
    let in_time = move || if is_late.load(Ordering::Relaxed) { Err(bounds::too_slow()) } else { Ok(()) };
    let also_in_time = in_time.clone();
    environment.add_test(MADE, move |state: &State, value: &Value| {
        in_time()?;
        measure(state, value).map(|_| value.kind() == ValueKind::Iterable)
    });
    environment.add_test(SEEN, move |state: &State, value: &Value| {
        also_in_time()?;
        if bounds::can_change(value) { measure(state, value).map(|_| true) } else { Ok(true) }
    });
    environment.add_test(STORED, |value: &Value| bounds::refuse_changing(value).map(|()| true));
    environment.add_test(CALLED, |state: &State, arguments: &Value, name: &str| {
        costs::pay_ahead(state, name, &Vec::from_iter(arguments.try_iter()?)).map(|()| true)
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
        ApplyFilter(name, count, _) | CallMethod(name, count) if costs::has_cost(name) => {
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
        // Of these, the first may give a namespace that has grown, and the others may have taken long.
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
