//! `/metrics`, in Prometheus's text format.

use std::collections::BTreeMap;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use axum::extract::{Request, State};
use axum::http::header;
use axum::middleware::Next;
use axum::response::{IntoResponse, Response};
use pewter_engine::Stats;

use crate::models::{Slot, lock};
use crate::{App, api};

/// Upper bounds, in seconds.
const BUCKETS: [f64; 12] = [0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1.0, 2.5, 5.0, 10.0, 30.0, 120.0];

/// A name, what it measures, and how. Names that end in `_total` are counters, and the rest gauges.
type Metric = (&'static str, &'static str, fn(&Slot, &Stats) -> u64);

const PER_MODEL: &[Metric] = &[
    ("model_loaded", "1 if the model is loaded", |slot, _| slot.is_loaded().into()),
    ("model_loads_total", "Times that the model was loaded", |slot, _| {
        1 + slot.counters.reloads.load(SeqCst)
    }),
    ("replies_running", "Replies that have a turn", |slot, _| slot.demand().0 as u64),
    ("replies_queued", "Replies that wait for a turn", |slot, _| slot.demand().1 as u64),
    ("replies_cancelled_total", "Replies whose client left", |slot, _| slot.counters.cancelled.load(SeqCst)),
    ("images_total", "Images made", |slot, _| slot.counters.images.load(SeqCst)),
    ("sequences_waiting", "Replies that have a turn and wait for KV pages", |_, stats| stats.waiting as u64),
    ("kv_pages_in_use", "KV pages that replies hold", |_, stats| stats.pages_in_use as u64),
    ("kv_pages_cached", "KV pages that only the prefix cache holds", |_, stats| stats.pages_cached as u64),
    ("kv_pages_reserved", "KV pages that have memory", |_, stats| stats.pages_reserved as u64),
    ("steps_total", "Steps of the model", |_, stats| stats.steps),
    ("prompt_tokens_total", "Prompt tokens computed", |_, stats| stats.prompt_tokens),
    ("cached_tokens_total", "Prompt tokens found in the prefix cache", |_, stats| stats.cached_tokens),
    ("generated_tokens_total", "Tokens generated", |_, stats| stats.generated_tokens),
    ("preemptions_total", "Times that a reply gave up its KV pages", |_, stats| stats.preemptions),
    ("drafted_tokens_total", "Tokens that speculation guessed", |_, stats| stats.drafts.drafted),
    ("accepted_tokens_total", "Guessed tokens that were right", |_, stats| stats.drafts.accepted),
];

/// What the server counts for a model, beside what its engine does.
#[derive(Default)]
pub(crate) struct Counters {
    pub reloads: AtomicU64,
    pub cancelled: AtomicU64,
    pub images: AtomicU64,
    pub first_token: Histogram,
    /// The engine's counters from earlier loads.
    pub retired: Mutex<Stats>,
}

#[derive(Default)]
pub(crate) struct Histogram(Mutex<Observations>);

#[derive(Default)]
struct Observations {
    at_most: [u64; BUCKETS.len()],
    count: u64,
    sum: f64,
}

impl Histogram {
    pub fn record(&self, time: Duration) {
        let (mut seen, seconds) = (lock(&self.0), time.as_secs_f64());
        seen.count += 1;
        seen.sum += seconds;
        for (count, bound) in seen.at_most.iter_mut().zip(BUCKETS) {
            *count += u64::from(seconds <= bound);
        }
    }

    fn series(&self, name: &str, label: &str) -> String {
        let Observations { at_most, count, sum } = *lock(&self.0);
        let bucket = |(bound, count)| format!("pewter_{name}_bucket{{{label},le=\"{bound}\"}} {count}\n");
        let buckets = BUCKETS.iter().map(f64::to_string).zip(at_most).chain([("+Inf".into(), count)]);
        let totals = format!("pewter_{name}_sum{{{label}}} {sum}\npewter_{name}_count{{{label}}} {count}\n");
        buckets.map(bucket).chain([totals]).collect()
    }
}

/// How many there have been, by route and status.
#[derive(Default)]
pub(crate) struct Responses(Mutex<BTreeMap<(&'static str, u16), u64>>);

pub(crate) async fn count(State(app): State<Arc<App>>, request: Request, next: Next) -> Response {
    // Not the path itself, of which a client could make any number.
    let route = api::paths().find(|&path| path == request.uri().path()).unwrap_or("other");
    let response = next.run(request).await;
    *lock(&app.responses.0).entry((route, response.status().as_u16())).or_default() += 1;
    response
}

pub(crate) async fn show(State(app): State<Arc<App>>) -> Response {
    let head = |name: &str, kind: &str, help: &str| {
        format!("# HELP pewter_{name} {help}\n# TYPE pewter_{name} {kind}\n")
    };
    let label = |slot: &Slot| {
        format!("model=\"{}\"", slot.name().replace('\\', r"\\").replace('"', "\\\"").replace('\n', r"\n"))
    };
    let models: Vec<_> = app.models.all().iter().map(|slot| (slot, label(slot), slot.stats())).collect();

    let mut text = head("http_responses_total", "counter", "Responses by route and status");
    for ((route, status), count) in lock(&app.responses.0).iter() {
        text += &format!("pewter_http_responses_total{{route=\"{route}\",status=\"{status}\"}} {count}\n");
    }
    for (name, help, measure) in PER_MODEL {
        text += &head(name, if name.ends_with("_total") { "counter" } else { "gauge" }, help);
        for (slot, label, stats) in &models {
            text += &format!("pewter_{name}{{{label}}} {}\n", measure(slot, stats));
        }
    }
    let name = "time_to_first_token_seconds";
    text += &head(name, "histogram", "From a request's arrival to each reply's first piece");
    text.extend(models.iter().map(|(slot, label, _)| slot.counters.first_token.series(name, label)));
    ([(header::CONTENT_TYPE, "text/plain; version=0.0.4; charset=utf-8")], text).into_response()
}
