//! The page for chat and images, whose files are compiled into the binary.

use axum::Router;
use axum::http::header::{
    CACHE_CONTROL, CONTENT_SECURITY_POLICY, CONTENT_TYPE, REFERRER_POLICY, X_CONTENT_TYPE_OPTIONS,
};
use axum::routing::get;

/// The page may load its own files, show the user's, and call its own server. Trusted types, with no policy
/// to make one, turn any attempt to parse a string as HTML into an error.
const POLICY: &str = "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self' blob:; \
    media-src blob:; connect-src 'self'; base-uri 'none'; form-action 'none'; frame-ancestors 'none'; \
    require-trusted-types-for 'script'; trusted-types 'none'";

const HTML: &str = "text/html; charset=utf-8";
const CSS: &str = "text/css; charset=utf-8";
const SCRIPT: &str = "text/javascript; charset=utf-8";
const SVG: &str = "image/svg+xml";

const FILES: [(&str, &str, &str); 13] = [
    ("/", HTML, include_str!("../page/index.html")),
    ("/page/style.css", CSS, include_str!("../page/style.css")),
    ("/page/icon.svg", SVG, include_str!("../page/icon.svg")),
    ("/page/api.js", SCRIPT, include_str!("../page/api.js")),
    ("/page/attachments.js", SCRIPT, include_str!("../page/attachments.js")),
    ("/page/chat.js", SCRIPT, include_str!("../page/chat.js")),
    ("/page/dom.js", SCRIPT, include_str!("../page/dom.js")),
    ("/page/images.js", SCRIPT, include_str!("../page/images.js")),
    ("/page/inline.js", SCRIPT, include_str!("../page/inline.js")),
    ("/page/main.js", SCRIPT, include_str!("../page/main.js")),
    ("/page/markdown.js", SCRIPT, include_str!("../page/markdown.js")),
    ("/page/server.js", SCRIPT, include_str!("../page/server.js")),
    ("/page/turn.js", SCRIPT, include_str!("../page/turn.js")),
];

pub(crate) fn routes<S: Clone + Send + Sync + 'static>() -> Router<S> {
    FILES.into_iter().fold(Router::new(), |router, (path, content_type, body)| {
        let headers = [
            (CONTENT_TYPE, content_type),
            (CONTENT_SECURITY_POLICY, POLICY),
            (X_CONTENT_TYPE_OPTIONS, "nosniff"),
            (REFERRER_POLICY, "same-origin"),
            // A browser must not mix the files of two releases.
            (CACHE_CONTROL, "no-cache"),
        ];
        router.route(path, get(move || async move { (headers, body) }))
    })
}
