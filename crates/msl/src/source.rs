//! Reads a kernel's signature out of its MSL, since clang passes over Metal's attributes.

/// Metal has 31 slots for buffers.
const LAST_BUFFER_SLOT: usize = 30;

/// The MSL of one kernel, in either form.
pub struct Source {
    /// Names it in errors.
    pub label: String,
    pub(crate) text: String,
    pub(crate) name: String,
    pub(crate) arguments: Vec<Argument>,
}

pub(crate) struct Argument {
    /// With its address space, and without the `&` of a reference.
    pub type_name: String,
    pub input: Input,
}

/// What Metal passes for an argument.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Input {
    Buffer(usize),
    /// They are numbered in their order.
    Threadgroup(usize),
    ThreadgroupPositionInGrid,
    ThreadgroupsPerGrid,
    ThreadPositionInGrid,
    ThreadPositionInThreadgroup,
    ThreadIndexInThreadgroup,
    SimdgroupIndexInThreadgroup,
    SimdgroupsPerThreadgroup,
    ThreadIndexInSimdgroup,
    ThreadsPerSimdgroup,
}

impl Source {
    pub fn new(label: &str, msl: &str) -> Result<Self, String> {
        let unexpected = || format!("{label} has no kernel function");
        let (name, rest) = msl
            .split_once("kernel void ")
            .and_then(|(_, rest)| rest.split_once('('))
            .ok_or_else(unexpected)?;
        let mut arguments: Vec<Argument> = Vec::new();
        for line in rest.split_once(") {\n").ok_or_else(unexpected)?.0.trim().lines() {
            let earlier = || arguments.iter().map(|argument| argument.input);
            let shared = earlier().filter(|input| matches!(input, Input::Threadgroup(_))).count();
            let argument = Argument::new(line.trim_matches([',', ' ']), shared)
                .filter(|new| earlier().all(|input| input != new.input));
            arguments.push(argument.ok_or_else(|| format!("{label}: Metal takes no argument `{line}`"))?);
        }
        Ok(Self { label: label.into(), text: msl.into(), name: name.into(), arguments })
    }
}

impl Argument {
    /// `shared` arguments in threadgroup memory came before it.
    fn new(text: &str, shared: usize) -> Option<Self> {
        let (declaration, attribute) = text.split_once(" [[").unwrap_or((text, ""));
        let type_name = declaration.rsplit_once(' ')?.0;
        let (type_name, space) = match type_name.strip_suffix('&') {
            Some(referred) => (referred, referred.split_once(' ')?.0),
            None => (type_name, ""),
        };
        let input = match (space, type_name, attribute.trim_end_matches(']')) {
            ("threadgroup", _, "") => Input::Threadgroup(shared),
            ("device" | "constant", _, attribute) => {
                let slot = attribute.strip_prefix("buffer(")?.strip_suffix(')')?.parse().ok()?;
                (slot <= LAST_BUFFER_SLOT).then_some(Input::Buffer(slot))?
            }
            (_, "metal::uint3", "threadgroup_position_in_grid") => Input::ThreadgroupPositionInGrid,
            (_, "metal::uint3", "threadgroups_per_grid") => Input::ThreadgroupsPerGrid,
            (_, "metal::uint3", "thread_position_in_grid") => Input::ThreadPositionInGrid,
            (_, "metal::uint3", "thread_position_in_threadgroup") => Input::ThreadPositionInThreadgroup,
            (_, "uint", "thread_index_in_threadgroup") => Input::ThreadIndexInThreadgroup,
            (_, "uint", "simdgroup_index_in_threadgroup") => Input::SimdgroupIndexInThreadgroup,
            (_, "uint", "simdgroups_per_threadgroup") => Input::SimdgroupsPerThreadgroup,
            (_, "uint", "thread_index_in_simdgroup") => Input::ThreadIndexInSimdgroup,
            (_, "uint", "threads_per_simdgroup") => Input::ThreadsPerSimdgroup,
            _ => return None,
        };
        Some(Self { type_name: type_name.into(), input })
    }
}

/// A comparison of vectors gives 1 for true in Metal and -1 in clang, where no type tells its result from
/// other integers. So one that is cast to numbers is first made a vector of bool.
pub(crate) fn with_bool_casts(msl: &str) -> String {
    const CAST: &str = "static_cast<metal::";
    let (mut text, mut rest) = (String::with_capacity(msl.len()), msl);
    while let Some((before, cast)) = rest.split_once(CAST) {
        let (target, operand) = cast.split_at(cast.find('(').unwrap_or(0));
        text.extend([before, CAST, target]);
        rest = operand;
        let whole = &operand[..outermost(operand).nth(1).map_or(0, |(at, _)| at + 1)];
        if is_comparison(whole) {
            text +=
                &format!("(detail::Bools<{}>{})", &target[target.len() - 2..][..1], with_bool_casts(whole));
            rest = &operand[whole.len()..];
        }
    }
    text + rest
}

/// naga puts spaces around binary operators, and brackets around their compound operands.
fn is_comparison(expression: &str) -> bool {
    let outline = String::from_iter(outermost(expression).map(|(_, character)| character));
    let first_operand = outermost(expression).find(|(_, character)| *character == ' ');
    match (&outline[..], outline.split(' ').nth(1), first_operand) {
        ("()", ..) => is_comparison(&expression[1..expression.len() - 1]),
        (_, Some("&" | "|"), Some((end, _))) => is_comparison(&expression[..end]),
        (_, Some(operator), _) => ["<", ">", "<=", ">=", "==", "!="].contains(&operator),
        (_, None, _) => outline.starts_with('!'),
    }
}

/// The characters that are within no brackets, and their places.
fn outermost(expression: &str) -> impl Iterator<Item = (usize, char)> {
    let mut depth = 0;
    expression.bytes().map(char::from).enumerate().filter(move |(_, character)| {
        depth -= i32::from(matches!(character, ')' | ']' | '}'));
        let is_outside = depth == 0;
        depth += i32::from(matches!(character, '(' | '[' | '{'));
        is_outside
    })
}
