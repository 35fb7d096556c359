//! Changes that leave JSON well-formed, which few changes of bytes do.

use serde_json::{Value, json};

/// `text` with one value made extreme, removed, or replaced by another of its own. `None` if it is no JSON.
pub fn mutated(text: &[u8], seed: u32) -> Option<Vec<u8>> {
    let (mut json, mut state): (Value, _) = (serde_json::from_slice(text).ok()?, u64::from(seed));
    let mut below = |bound: usize| {
        state = state.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1_442_695_040_888_963_407);
        (state >> 33) as usize % bound
    };
    let extremes = json!([null, true, false, "", "..", [], {}, -1, 0, 0.5, 1e-320, 1e300, u64::MAX]);
    let other = match below(4) {
        0 => pick(&mut json, &mut below).clone(),
        1 => ((1u64 << below(64)) - below(2) as u64).into(),
        _ => extremes[below(extremes.as_array()?.len())].clone(),
    };
    match pick(&mut json, &mut below) {
        Value::Object(map) if !map.is_empty() && below(2) == 0 => {
            let key = map.keys().nth(below(map.len()))?.clone();
            map.remove(&key);
        }
        Value::Array(items) if below(2) == 0 => items.push(other),
        value => *value = other,
    }
    Some(json.to_string().into_bytes())
}

fn pick<'a>(value: &'a mut Value, below: &mut impl FnMut(usize) -> usize) -> &'a mut Value {
    let len = value.as_array().map(Vec::len).or(value.as_object().map(|map| map.len())).unwrap_or(0);
    if len == 0 || below(8) == 0 {
        return value;
    }
    let child = match value {
        Value::Object(map) => map.values_mut().nth(below(len)).unwrap(),
        list => &mut list[below(len)],
    };
    pick(child, below)
}
