//! One served model: who may use it, and when it is loaded.

use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicUsize};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use axum::http::StatusCode;
use pewter_engine::image::ImageModel;
use pewter_engine::speech::Transcriber;
use pewter_engine::{ModelFiles, ModelKind, Stats, TextModel};
use tokio::sync::{Notify, OwnedSemaphorePermit, Semaphore, watch};
use tokio::task::spawn_blocking;
use tokio::time::{sleep, timeout};

use super::{Facts, Loaded, lock};
use crate::error::{ApiError, Result, is_device_failure};
use crate::metrics::Counters;
use crate::{Config, Error, Model};

const FIRST_RETRY: Duration = Duration::from_secs(1);
const LONGEST_RETRY: Duration = Duration::from_secs(30);
/// How often a model that is to be freed is asked whether requests still hold it.
const RELEASE_POLL: Duration = Duration::from_millis(10);

#[derive(Clone)]
pub(crate) enum State {
    Ready(Loaded),
    /// For want of use, or since its files have changed. The next request loads it.
    Unloaded,
    /// For this reason. It is being loaded again.
    Down(String),
}

pub(crate) struct Slot {
    source: Model,
    /// Only the supervisor changes it.
    state: watch::Sender<State>,
    /// Whether the loaded model's device has failed a step.
    has_failed: AtomicBool,
    /// The files of the last load. No other begins while a request holds that model.
    files: Mutex<ModelFiles>,
    /// Whether a request has found that they have changed.
    is_outdated: AtomicBool,
    /// Whether the last load failed for want of files, which a request may find to be back.
    lacks_files: AtomicBool,
    /// Ends the wait before the next attempt to load.
    wanted: Notify,
    facts: Mutex<Facts>,

    /// One permit for each reply that may run, handed out in the order of asking.
    turns: Arc<Semaphore>,
    parallel: usize,
    queue: usize,
    /// Tickets that are out.
    admitted: AtomicUsize,
    /// Wakes the supervisor whenever a ticket is taken or returned.
    activity: Notify,
    idle_unload: Option<Duration>,
    pub counters: Counters,
}

/// A place among a model's running and waiting replies.
pub(crate) struct Ticket(Arc<Slot>);

impl Drop for Ticket {
    fn drop(&mut self) {
        self.0.admitted.fetch_sub(1, SeqCst);
        self.0.activity.notify_one();
    }
}

/// The right to run one reply.
pub(crate) type Turn = OwnedSemaphorePermit;

impl Slot {
    pub(super) fn new(mut source: Model, config: &Config) -> Result<Self, Error> {
        source.load.parallel = Some(config.parallel);
        let (model, files) = Loaded::new(&source)
            .map_err(|cause| Error::Load { name: source.name.clone(), cause: cause.into() })?;
        let facts = Facts::of(&model);
        // One image fills the device, so a second would only wait inside the model, out of order.
        let parallel = if facts.kind == ModelKind::Generator { 1 } else { config.parallel.get() };
        Ok(Self {
            source,
            facts: Mutex::new(facts),
            state: watch::Sender::new(State::Ready(model)),
            has_failed: AtomicBool::new(false),
            files: Mutex::new(files),
            is_outdated: AtomicBool::new(false),
            lacks_files: AtomicBool::new(false),
            wanted: Notify::new(),

            turns: Arc::new(Semaphore::new(parallel)),
            parallel,
            queue: config.queue,
            admitted: AtomicUsize::new(0),
            activity: Notify::new(),
            idle_unload: config.idle_unload,
            counters: Counters::default(),
        })
    }

    pub fn name(&self) -> &str {
        &self.source.name
    }

    pub fn parallel(&self) -> usize {
        self.parallel
    }

    pub fn facts(&self) -> Facts {
        lock(&self.facts).clone()
    }

    pub fn state(&self) -> State {
        match &*self.state.borrow() {
            State::Ready(model) if model.is_lost() || self.has_failed.load(SeqCst) => {
                State::Down("its device failed".into())
            }
            State::Ready(_) if self.is_outdated.load(SeqCst) => State::Unloaded,
            state => state.clone(),
        }
    }

    pub fn is_loaded(&self) -> bool {
        matches!(self.state(), State::Ready(_))
    }

    /// Passes on what the model has computed, unless its weights were written over meanwhile. The caller still holds
    /// the model and its turn.
    pub fn vouch<T>(&self, result: pewter_engine::Result<T>) -> Result<T> {
        if let Err(error) = lock(&self.files).check() {
            return Err(ApiError::unavailable("model_unavailable", error.to_string()));
        }
        // A driver may refuse a step before it admits that the device is lost, so a refusal counts too.
        Ok(result.inspect_err(|error| _ = self.has_failed.fetch_or(is_device_failure(error), SeqCst))?)
    }

    /// The engine's figures, with counters that go on from one load to the next.
    pub fn stats(&self) -> Stats {
        let mut stats = match &*self.state.borrow() {
            State::Ready(Loaded::Text(model)) => model.engine().stats(),
            State::Ready(Loaded::Speech(model)) => model.stats(),
            _ => Stats::default(),
        };
        let retired = lock(&self.counters.retired);
        stats.steps += retired.steps;
        stats.prompt_tokens += retired.prompt_tokens;
        stats.cached_tokens += retired.cached_tokens;
        stats.generated_tokens += retired.generated_tokens;
        stats.preemptions += retired.preemptions;
        stats.drafts += retired.drafts;
        stats
    }

    /// How many replies are running, and how many are waiting for a turn.
    pub fn demand(&self) -> (usize, usize) {
        let admitted = self.admitted.load(SeqCst);
        let running = admitted.min(self.parallel - self.turns.available_permits());
        (running, admitted - running)
    }

    /// A ticket for each of a request's replies. An idle model takes any request, or one with more replies
    /// than there are places would be told to try again for ever.
    pub fn admit(self: &Arc<Self>, replies: usize) -> Result<Vec<Ticket>> {
        let admitted = self.admitted.load(SeqCst);
        if admitted > 0 && admitted + replies > self.parallel.saturating_add(self.queue) {
            let pace = match lock(&self.facts).kind {
                ModelKind::Generator => "makes one image at a time".into(),
                _ => format!("writes {} replies at once", self.parallel),
            };
            let message =
                format!("{} is busy: it {pace} and lets {} wait; try again shortly", self.name(), self.queue);
            return Err(ApiError::new(StatusCode::TOO_MANY_REQUESTS, "queue_full", message));
        }
        // Only the connections' thread admits, so the count cannot have risen since it was read.
        self.admitted.fetch_add(replies, SeqCst);
        self.activity.notify_one();
        Ok((0..replies).map(|_| Ticket(self.clone())).collect())
    }

    pub async fn model(&self) -> Result<Arc<TextModel>> {
        match self.loaded().await? {
            Loaded::Text(model) => Ok(model),
            _ => Err(self.misused(ModelKind::Text)),
        }
    }

    pub async fn transcriber(&self) -> Result<Arc<Transcriber>> {
        match self.loaded().await? {
            Loaded::Speech(model) => Ok(model),
            _ => Err(self.misused(ModelKind::Speech)),
        }
    }

    pub async fn image_model(&self) -> Result<Arc<ImageModel>> {
        match self.loaded().await? {
            Loaded::Image(model) => Ok(model),
            _ => Err(self.misused(ModelKind::Generator)),
        }
    }

    fn misused(&self, wanted: ModelKind) -> ApiError {
        let fault = match (lock(&self.facts).kind, wanted) {
            (ModelKind::Speech, _) => "only writes down speech; use /v1/audio/transcriptions",
            (ModelKind::Generator | ModelKind::Upscaler, _) => {
                "only makes images; use /v1/images/generations"
            }
            (ModelKind::Text, ModelKind::Speech) => {
                "is a language model; serve a Whisper model, such as openai/whisper-small"
            }
            (ModelKind::Text, _) => {
                "is a language model; serve an image model, such as black-forest-labs/FLUX.2-klein-4B"
            }
        };
        ApiError::invalid("model", format!("{} {fault}", self.name()))
    }

    /// The model, once it is loaded. The caller holds a ticket, which is what has it loaded.
    async fn loaded(&self) -> Result<Loaded> {
        let (mut changes, mut has_waited) = (self.state.subscribe(), false);
        loop {
            match self.state() {
                State::Ready(model) if lock(&self.files).are_current() => return Ok(model),
                State::Ready(_) => {
                    self.is_outdated.store(true, SeqCst);
                    self.activity.notify_one();
                }
                State::Unloaded => {}
                State::Down(_) if !has_waited && self.lacks_files.load(SeqCst) => {
                    self.wanted.notify_waiters()
                }
                State::Down(cause) => {
                    let message =
                        format!("{} is being loaded again ({cause}); try again shortly", self.name());
                    return Err(ApiError::unavailable("model_unavailable", message));
                }
            }
            has_waited = changes.changed().await.is_ok();
        }
    }

    pub fn try_turn(&self) -> Option<Turn> {
        self.turns.clone().try_acquire_owned().ok()
    }

    pub async fn turn(&self) -> Result<Turn> {
        self.turns.clone().acquire_owned().await.map_err(|_| ApiError::stopping())
    }

    /// Ends every reply, running or waiting, with an error.
    pub fn close(&self) {
        self.turns.close();
    }

    pub fn is_closed(&self) -> bool {
        self.turns.is_closed()
    }

    /// Unloads the model when it is idle, lost or outdated, and loads it again. It sleeps between those events.
    pub async fn supervise(self: Arc<Self>) {
        let mut retry = FIRST_RETRY;
        loop {
            let is_idle = self.admitted.load(SeqCst) == 0;
            let is_held = matches!(*self.state.borrow(), State::Ready(_));
            // A copy of the model must not be kept across a wait, or it could not be freed.
            let down = match self.state() {
                State::Down(cause) => Some(cause),
                _ => None,
            };
            match (is_held, down, self.idle_unload) {
                (true, Some(cause), _) => {
                    tracing::warn!("{} is being loaded again, as {cause}", self.name());
                    self.unload(State::Down(cause)).await;
                }
                (true, None, _) if self.is_outdated.load(SeqCst) => {
                    tracing::warn!("{} is being loaded again, as its files have changed", self.name());
                    self.unload(State::Unloaded).await;
                }
                (true, None, Some(patience)) if is_idle => {
                    if timeout(patience, self.activity.notified()).await.is_err() {
                        self.unload(State::Unloaded).await;
                    }
                }
                (false, down, _) if down.is_some() || !is_idle => {
                    if self.load().await {
                        retry = FIRST_RETRY;
                    } else {
                        let _ = timeout(retry, self.wanted.notified()).await;
                        retry = LONGEST_RETRY.min(retry * 2);
                    }
                }
                _ => self.activity.notified().await,
            }
        }
    }

    async fn unload(&self, next: State) {
        let totals = self.stats();
        *lock(&self.counters.retired) = totals;
        let old = self.state.send_replace(next);
        // The device may have no room for a second copy, so the requests that hold this one must end first.
        while matches!(&old, State::Ready(model) if model.is_shared()) {
            sleep(RELEASE_POLL).await;
        }
        let _ = spawn_blocking(move || drop(old)).await;
    }

    async fn load(&self) -> bool {
        let source = self.source.clone();
        let loaded = spawn_blocking(move || Loaded::new(&source)).await;
        let lacks_files =
            matches!(loaded, Ok(Err(pewter_engine::Error::Hub(_) | pewter_engine::Error::Files(_))));
        self.lacks_files.store(lacks_files, SeqCst);
        let cause = match loaded {
            Ok(Ok((model, files))) => {
                let facts = Facts::of(&model);
                if facts.device != self.facts().device {
                    tracing::warn!("{} now runs on {}", self.name(), facts.device);
                }
                *lock(&self.facts) = facts;
                *lock(&self.files) = files;
                self.is_outdated.store(false, SeqCst);
                self.has_failed.store(false, SeqCst);
                self.counters.reloads.fetch_add(1, SeqCst);
                self.state.send_replace(State::Ready(model));
                return true;
            }
            Ok(Err(error)) => error.to_string(),
            Err(panic) => panic.to_string(),
        };
        if !matches!(&*self.state.borrow(), State::Down(told) if *told == cause) {
            tracing::warn!("cannot load {}: {cause}", self.name());
        }
        self.state.send_replace(State::Down(cause));
        false
    }
}
