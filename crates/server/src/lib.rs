//! Serves models over HTTP, in OpenAI's and Anthropic's dialects.
//!
//! One thread runs every connection. Each route translates its request onto the engine's, and each reply
//! is read on a blocking thread of its own, since the engine runs only while somebody reads.

mod api;
mod body;
mod error;
mod fields;
mod guard;
mod job;
mod log;
mod metrics;
mod models;
mod page;
mod respond;
mod spliced;

use std::io::ErrorKind;
use std::net::SocketAddr;
use std::num::NonZeroUsize;
use std::path::PathBuf;
use std::pin::pin;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::mpsc::SyncSender;
use std::time::Duration;

use axum::Router;
use axum::middleware::from_fn_with_state;
use axum::routing::get;
use hyper::server::conn::http1;
use hyper_util::rt::{TokioIo, TokioTimer};
use hyper_util::service::TowerToHyperService;
use pewter_engine::image::Parts;
use pewter_engine::{LoadOptions, TextOptions};
use tokio::net::{TcpListener, TcpStream};
use tokio::runtime::Runtime;
use tokio::sync::{mpsc, watch};
use tokio::time::{sleep, timeout};

use crate::guard::Guard;
use crate::metrics::Responses;
use crate::models::Models;

/// Templates and schemas are walked recursively, so threads get as much as a main thread has.
const STACK_BYTES: usize = 8 << 20;
/// How long a connection may go without a whole request head. Longer than clients and proxies keep an idle
/// one, so that it is not closed just as they use it.
const HEAD_TIMEOUT: Duration = Duration::from_secs(120);
/// How long cut replies have to tell their clients.
const FAREWELL: Duration = Duration::from_secs(2);

#[derive(Clone)]
pub struct Model {
    /// What requests call it.
    pub name: String,
    /// Its folder or file, or the name of a download. That is looked up on disk at each load, as are the names of
    /// its draft and its parts.
    pub path: PathBuf,
    pub load: LoadOptions,
    pub text: TextOptions,
    /// An image model's parts that lie elsewhere.
    pub parts: Parts,
}

#[derive(Clone)]
pub struct Config {
    pub models: Vec<Model>,
    pub host: String,
    /// 0 picks a free one.
    pub port: u16,
    pub api_key: Option<String>,
    /// Web origins, beside the server's own, whose pages may call it. `*` is any.
    pub allowed_origins: Vec<String>,
    /// Names, beside its own, that the server may be called by. `*` is any.
    pub allowed_hosts: Vec<String>,
    /// How many replies each model writes at once. Images are made one at a time.
    pub parallel: NonZeroUsize,
    /// How many more may wait for each model.
    pub queue: usize,
    pub idle_unload: Option<Duration>,
    /// The longest that a stream stays silent.
    pub keep_alive: Duration,
    /// How long a stop waits for the replies under way.
    pub drain: Duration,
    /// Gets a line for each request, unless it is full.
    pub log: Option<SyncSender<String>>,
}

impl Default for Config {
    fn default() -> Self {
        Self {
            models: Vec::new(),
            host: "127.0.0.1".into(),
            port: 8080,
            api_key: None,
            allowed_origins: Vec::new(),
            allowed_hosts: Vec::new(),
            parallel: const { NonZeroUsize::new(32).unwrap() },
            queue: 128,
            idle_unload: None,
            keep_alive: Duration::from_secs(5),
            drain: Duration::from_secs(25),
            log: None,
        }
    }
}

/// Why the server did not start.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    /// A setting that makes no sense.
    #[error("{0}")]
    Config(String),
    #[error("cannot listen on port {port} of {host}: {cause}; choose another --port or --host")]
    Listen { host: String, port: u16, cause: std::io::Error },
    #[error("cannot load {name}: {cause}")]
    Load { name: String, cause: Box<pewter_engine::Error> },
    #[error("cannot start the server: {0}")]
    System(#[from] std::io::Error),
}

/// What every route shares.
pub(crate) struct App {
    models: Models,
    guard: Guard,
    responses: Responses,
    store: Arc<api::Store>,
    log: Option<SyncSender<String>>,
    /// How many lines the log has had no room for since its last.
    dropped_lines: AtomicU64,
    keep_alive: Duration,
}

/// Stops a server from any thread.
#[derive(Clone)]
pub struct Stopper(watch::Sender<u8>);

impl Stopper {
    /// The first call lets the replies under way finish, and the second cuts them.
    pub fn stop(&self) {
        self.0.send_modify(|calls| *calls = calls.saturating_add(1));
    }

    async fn called(&self, times: u8) {
        let _ = self.0.subscribe().wait_for(|&calls| calls >= times).await;
    }
}

/// A server that has its port and its models. It answers once it is [run](Self::run).
pub struct Server {
    runtime: Runtime,
    listener: TcpListener,
    address: SocketAddr,
    app: Arc<App>,
    stopper: Stopper,
    drain: Duration,
}

impl Server {
    pub fn open(config: &Config) -> Result<Self, Error> {
        let runtime = tokio::runtime::Builder::new_current_thread()
            .enable_all()
            .thread_stack_size(STACK_BYTES)
            // A thread for each running reply, and some for reading requests and loading models.
            .max_blocking_threads(
                config.parallel.get().saturating_mul(config.models.len()).saturating_add(16),
            )
            // wgpu never frees what it keeps for a thread, so a new one after each lull would leak.
            .thread_keep_alive(Duration::from_secs(u32::MAX.into()))
            .build()?;
        // When no thread can start, tokio lets work wait for one that it has, but panics if it has none.
        drop(runtime.spawn_blocking(|| ()));
        let listener = runtime
            .block_on(TcpListener::bind((config.host.trim_matches(['[', ']']), config.port)))
            .map_err(|cause| Error::Listen { host: config.host.clone(), port: config.port, cause })?;
        let address = listener.local_addr()?;
        let app = Arc::new(App {
            guard: Guard::new(config, address.ip())?,
            models: Models::load(config)?,
            responses: Responses::default(),
            store: Arc::default(),
            log: config.log.clone(),
            dropped_lines: AtomicU64::new(0),
            keep_alive: config.keep_alive,
        });
        let stopper = Stopper(watch::Sender::new(0));
        Ok(Self { runtime, listener, address, app, stopper, drain: config.drain })
    }

    pub fn address(&self) -> SocketAddr {
        self.address
    }

    /// Each model's name and device.
    pub fn devices(&self) -> impl Iterator<Item = (&str, String)> {
        self.app.models.all().iter().map(|slot| (slot.name(), slot.facts().device))
    }

    pub fn stopper(&self) -> Stopper {
        self.stopper.clone()
    }

    /// Makes SIGTERM, where there is one, act as [`Stopper::stop`].
    pub fn stop_on_terminate(&self) -> Result<(), Error> {
        #[cfg(unix)]
        {
            use tokio::signal::unix::{SignalKind, signal};
            let _inside = self.runtime.enter();
            let (mut signals, stopper) = (signal(SignalKind::terminate())?, self.stopper());
            tokio::spawn(async move {
                while signals.recv().await.is_some() {
                    stopper.stop();
                }
            });
        }
        Ok(())
    }

    /// Answers requests until it is stopped.
    pub fn run(self) {
        let Self { runtime, listener, app, stopper, drain, .. } = self;
        for slot in app.models.all() {
            runtime.spawn(slot.clone().supervise());
        }
        runtime.block_on(serve(listener, &app, &stopper, drain));
        // Cancelled replies end with the step that they are in.
        runtime.shutdown_timeout(Duration::from_secs(3));
    }
}

fn router(app: &Arc<App>) -> Router {
    api::routes()
        .route("/metrics", get(metrics::show))
        .route_layer(from_fn_with_state(app.clone(), guard::check_key))
        .route("/health", get(api::health))
        .merge(page::routes())
        .fallback(api::no_such_route)
        .method_not_allowed_fallback(api::wrong_method)
        .layer(from_fn_with_state(app.clone(), guard::check_source))
        .layer(from_fn_with_state(app.clone(), metrics::count))
        .layer(from_fn_with_state(app.clone(), log::record))
        .with_state(app.clone())
}

/// Accepts connections until a stop, and cuts the replies that are still under way `drain` after it.
async fn serve(listener: TcpListener, app: &Arc<App>, stopper: &Stopper, drain: Duration) {
    let router = router(app);
    // Nothing is sent: the channel closes when the last connection does.
    let (open, mut all_closed) = mpsc::channel::<()>(1);
    loop {
        let accepted = tokio::select! {
            accepted = listener.accept() => accepted,
            () = stopper.called(1) => break,
        };
        match accepted {
            Ok((stream, _)) => {
                drop(tokio::spawn(converse(stream, router.clone(), stopper.clone(), open.clone())))
            }
            Err(error)
                if matches!(error.kind(), ErrorKind::ConnectionAborted | ErrorKind::ConnectionReset) => {}
            Err(error) => {
                tracing::warn!("cannot accept a connection: {error}; trying again in a second");
                sleep(Duration::from_secs(1)).await;
            }
        }
    }
    drop((listener, open));
    tokio::select! {
        _ = all_closed.recv() => {}
        () = stopper.called(2) => {}
        () = sleep(drain) => {}
    }
    app.models.all().iter().for_each(|slot| slot.close());
    let _ = timeout(FAREWELL, all_closed.recv()).await;
}

/// When the client leaves, the handler or the body in progress is dropped, and that cancels its replies.
async fn converse(stream: TcpStream, router: Router, stopper: Stopper, _open: mpsc::Sender<()>) {
    // It fails only if the client has already gone.
    let _ = stream.set_nodelay(true);
    let connection = http1::Builder::new()
        .timer(TokioTimer::new())
        .header_read_timeout(HEAD_TIMEOUT)
        .serve_connection(TokioIo::new(stream), TowerToHyperService::new(router));
    let mut connection = pin!(connection);
    tokio::select! {
        _ = &mut connection => return,
        () = stopper.called(1) => connection.as_mut().graceful_shutdown(),
    }
    let _ = connection.await;
}
