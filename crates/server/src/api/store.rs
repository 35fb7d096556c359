//! Recent responses, for the clients that name them in place of sending them again. Nothing goes to disk.

use std::sync::{Arc, Mutex};

use axum::body::Bytes;
use lru::LruCache;
use serde_json::{Value, json};

use crate::body::MAX_BYTES;
use crate::error::{ApiError, Result};
use crate::fields::Fields;
use crate::models::lock;

const PREVIOUS: &str = "previous_response_id";
/// For each of the two caches. Any conversation that a request can carry fits.
const BUDGET_BYTES: usize = MAX_BYTES + (8 << 20);
/// About what an entry, and each text in it, takes beside its bytes.
const OVERHEAD_BYTES: usize = 128;

/// Items have a cache of their own, so that conversations full of pictures do not push them out.
#[derive(Default)]
pub(crate) struct Store {
    /// By a response's id, each input and output of its conversation as a JSON list.
    conversations: Mutex<Recent>,
    /// By its id, an item of output.
    items: Mutex<Recent>,
}

/// A conversation that is kept once it has its response.
pub(super) struct Draft {
    store: Arc<Store>,
    lists: Vec<Bytes>,
}

impl Store {
    /// The request's items, after those of the response that it goes on from, and with its references looked up.
    pub(super) fn input(self: &Arc<Self>, fields: &mut Fields) -> Result<(Vec<Fields>, Option<Draft>)> {
        let mut lists = Vec::new();
        if let Some(id) = fields.take::<String>(PREVIOUS)?.filter(|id| !id.is_empty()) {
            let found = lock(&self.conversations).entries.get(&id).cloned();
            lists = found.ok_or_else(|| gone(PREVIOUS.into(), "previous_response_not_found"))?;
        }
        // A short request can name far more than any could hold.
        let mut room = MAX_BYTES;
        let mut input = match fields.value("input") {
            None => Vec::new(),
            Some(Value::Array(items)) => items,
            Some(text @ Value::String(_)) => {
                vec![Value::from_iter([("role", json!("user")), ("content", text)])]
            }
            Some(_) => return Err(fields.invalid("input", "must be a string or a list")),
        };
        let mut parse = |name: &str, text: &[u8]| -> Result<Value> {
            room = room.checked_sub(text.len()).ok_or_else(|| {
                let message = format!("`{name}` stands for more than {} MiB; send less", MAX_BYTES >> 20);
                ApiError::too_large(message).about(name)
            })?;
            fields.count(name, text)?;
            Ok(serde_json::from_slice(text).expect("only JSON is stored"))
        };
        let mut earlier = Vec::new();
        for list in &lists {
            earlier.append(parse(PREVIOUS, list)?.as_array_mut().expect("only lists are stored"));
        }
        for (index, item) in input.iter_mut().enumerate().filter(|(_, item)| is_reference(item)) {
            let found = lock(&self.items).entries.get(item["id"].as_str().unwrap_or_default()).cloned();
            let found = found.ok_or_else(|| gone(format!("input[{index}].id"), "item_not_found"))?;
            *item = parse("input", &found[0])?;
        }
        let draft = fields.take("store")?.unwrap_or(true).then(|| {
            lists.push(text(&input));
            Draft { store: self.clone(), lists }
        });
        let items = fields.objects_of(PREVIOUS, earlier).chain(fields.objects_of("input", input));
        Ok((items.collect::<Result<_>>()?, draft))
    }
}

impl Draft {
    pub fn keep(mut self, id: &str, output: &[Value]) {
        for item in output {
            lock(&self.store.items).put(item["id"].as_str().unwrap_or_default(), vec![text(item)]);
        }
        self.lists.push(text(output));
        lock(&self.store.conversations).put(id, self.lists);
    }
}

fn is_reference(item: &Value) -> bool {
    item["type"] == "item_reference"
        || (item["type"].is_null() && item["role"].is_null() && item["id"].is_string())
}

fn text(value: &(impl serde::Serialize + ?Sized)) -> Bytes {
    serde_json::to_vec(value).expect("JSON can always be written to memory").into_boxed_slice().into()
}

fn gone(param: String, code: &'static str) -> ApiError {
    let message = format!(
        "`{param}` was not found: only recent responses are kept, until the server stops, and none with `store` false; \
         send the whole conversation in `input`"
    );
    ApiError::bad_request(code, message).about(param)
}

/// Forgets what was used longest ago. Texts that entries share count for each of them.
struct Recent {
    entries: LruCache<String, Vec<Bytes>>,
    bytes: usize,
}

impl Default for Recent {
    fn default() -> Self {
        Self { entries: LruCache::unbounded(), bytes: 0 }
    }
}

impl Recent {
    fn put(&mut self, id: &str, texts: Vec<Bytes>) {
        let size = |texts: &[Bytes]| {
            texts.iter().fold(OVERHEAD_BYTES, |sum, text| sum + OVERHEAD_BYTES + text.len())
        };
        if size(&texts) > BUDGET_BYTES {
            return;
        }
        self.bytes += size(&texts);
        self.entries.put(id.into(), texts);
        while self.bytes > BUDGET_BYTES
            && let Some((_, oldest)) = self.entries.pop_lru()
        {
            self.bytes -= size(&oldest);
        }
    }
}
