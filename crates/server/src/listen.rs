//! Connections, and the graceful stop.

use std::io::ErrorKind;
use std::pin::pin;
use std::time::Duration;

use axum::Router;
use hyper::server::conn::http1;
use hyper_util::rt::{TokioIo, TokioTimer};
use hyper_util::service::TowerToHyperService;
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::mpsc;
use tokio::time::{sleep, timeout};

use crate::Stopper;

/// How long a connection may go without a whole request head. Longer than clients and proxies keep an idle
/// one, so that it is not closed just as they use it.
const HEAD_TIMEOUT: Duration = Duration::from_secs(120);
/// How long cut replies have to tell their clients.
const FAREWELL: Duration = Duration::from_secs(2);

/// Calls `cut` if replies are still under way `drain` after a stop.
pub(crate) async fn serve(
    listener: TcpListener,
    router: Router,
    stopper: &Stopper,
    drain: Duration,
    cut: impl FnOnce(),
) {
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
    cut();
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
