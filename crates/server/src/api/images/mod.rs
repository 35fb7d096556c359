//! `/v1/images/generations` and `/v1/images/edits`

mod answer;
mod ask;
mod pictures;

use std::ops::ControlFlow;
use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use std::task::{Context, Poll, ready};

use axum::extract::Request;
use axum::http::header;
use axum::response::{IntoResponse, Response};
use pewter_engine::Error;
use pewter_engine::image::{ImageModel, ImageRequest, Progress, Size};
use tokio::sync::Semaphore;
use tokio::sync::mpsc::{UnboundedReceiver, UnboundedSender, unbounded_channel};
use tokio::task::spawn_blocking;
use tokio::time::timeout;

use self::ask::Ask;
use crate::error::{Dialect, Result};
use crate::models::{Slot, Ticket};
use crate::respond::{self, Events, Feed};
use crate::{App, body, form};

/// A small file can hold a huge picture, so only a few requests may have theirs decoded for a check.
static DECODING: Semaphore = Semaphore::const_new(2);
/// Stands in for the size of a picture that has not been decoded.
const SMALLEST: Size = Size { width: 16, height: 16 };

pub(super) async fn generate(app: Arc<App>, request: Request) -> Result<Response> {
    answer(&app, body::read(request, ask::generation).await?).await
}

pub(super) async fn edit(app: Arc<App>, request: Request) -> Result<Response> {
    let ask = match form::boundary(&request) {
        Some(_) => form::read(request, &ask::FILES, ask::edit_from_form).await?,
        None => body::read(request, ask::edit_from_json).await?,
    };
    answer(&app, ask).await
}

async fn answer(app: &App, ask: Ask) -> Result<Response> {
    let (slot, is_streamed) = (app.models.find(ask.model.as_deref())?.clone(), ask.stream);
    let tickets = slot.admit(ask.n)?;
    let (client, mut texts) = unbounded_channel();
    let (work, tickets) = Work { slot, ask, client }.check(tickets).await?;
    tokio::spawn(work.run(tickets));
    if !is_streamed {
        let whole = texts.recv().await.ok_or(Error::Cancelled)??;
        return Ok(([(header::CONTENT_TYPE, "application/json")], whole).into_response());
    }
    let mut out = Events::wanted();
    if let Ok(Some(first)) = timeout(respond::head_patience(app), texts.recv()).await {
        out.raw(&first?);
    }
    Ok(respond::stream(app, Written(texts), out))
}

struct Work {
    slot: Arc<Slot>,
    ask: Ask,
    /// Gets a stream's events, or else the whole answer, as text: images are too large for the connections'
    /// thread to write. It is closed when the client leaves.
    client: UnboundedSender<Result<String>>,
}

impl Work {
    fn request(&self) -> Result<ImageRequest> {
        self.ask.pictures.add_to(self.ask.request.clone(), self.slot.facts().takes_references)
    }

    /// Finds whatever is wrong before any wait for a turn. The pictures wait as files, and are decoded again.
    async fn check(self, tickets: Vec<Ticket>) -> Result<(Self, Vec<Ticket>)> {
        let permit = if self.ask.is_edit() { DECODING.acquire().await.ok() } else { None };
        let model = self.slot.image_model().await?;
        // The tickets go along, so that work that cannot be cancelled still counts against the queue.
        spawn_blocking(move || {
            let _permit = permit;
            if self.ask.is_edit() {
                // Large pictures take seconds to decode, so first comes all that needs no pixels.
                self.ask.pictures.check()?;
                let size = self.ask.request.size.or(Some(SMALLEST));
                model.settings(&ImageRequest { size, strength: None, ..self.ask.request.clone() })?;
            }
            model.settings(&self.request()?)?;
            Ok((self, tickets))
        })
        .await?
    }

    async fn run(self, tickets: Vec<Ticket>) {
        let (slot, client) = (self.slot.clone(), self.client.clone());
        if client.send(self.wait_and_make(tickets).await).is_err() {
            slot.cancelled.fetch_add(1, SeqCst);
        }
    }

    async fn wait_and_make(self, tickets: Vec<Ticket>) -> Result<String> {
        let _turn = tokio::select! {
            biased;
            () = self.client.closed() => return Err(Error::Cancelled.into()),
            turn = self.slot.turn() => turn?,
        };
        let model = self.slot.image_model().await?;
        spawn_blocking(move || self.make(&model, tickets)).await?
    }

    /// Makes an image for each ticket. Returns the last text, which is sent once the turn is given up.
    fn make(&self, model: &ImageModel, tickets: Vec<Ticket>) -> Result<String> {
        let Self { slot, ask, client } = self;
        let mut request = self.request()?;
        let settings = model.settings(&request)?;
        let mut made = Vec::new();
        for (index, _ticket) in tickets.into_iter().enumerate() {
            if let Some(event) = made.pop_if(|_| ask.stream) {
                client.send(Ok(event)).map_err(|_| Error::Cancelled)?;
            }
            let mut watch = |progress: Progress| {
                if client.is_closed() || slot.is_closed() {
                    return ControlFlow::Break(());
                }
                if ask.progress {
                    let _ = client.send(Ok(answer::progress(ask, index, progress)));
                }
                ControlFlow::Continue(())
            };
            request.seed = Some(settings.seed.wrapping_add(index as u64));
            let image = slot.vouch(model.generate(&request, &mut watch))?;
            slot.images.fetch_add(1, SeqCst);
            made.push(answer::image(ask, slot.name(), image)?);
        }
        Ok(if ask.stream { made.concat() } else { answer::whole(ask, slot.name(), settings.size, &made) })
    }
}

/// Events that are text already.
struct Written(UnboundedReceiver<Result<String>>);

impl Feed for Written {
    fn poll_events(&mut self, context: &mut Context<'_>, out: &mut Events) -> Poll<()> {
        while let Some(text) = ready!(self.0.poll_recv(context)) {
            match text {
                Ok(text) => out.raw(&text),
                Err(error) => out.data(error.body(Dialect::OpenAi)),
            }
        }
        Poll::Ready(())
    }
}
