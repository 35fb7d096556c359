//! Who may call: the Host and Origin headers, and the API key.

use std::net::IpAddr;
use std::sync::Arc;

use axum::extract::{Request, State};
use axum::http::uri::Authority;
use axum::http::{HeaderMap, HeaderValue, Method, StatusCode, header};
use axum::middleware::Next;
use axum::response::{IntoResponse, Response};
use subtle::ConstantTimeEq;

use crate::error::{ApiError, Result};
use crate::{App, Config, Error, body};

const ANY: &str = "*";
/// This machine, and what containers, virtual machines and Android's emulator call it. No public DNS answers for
/// `.internal` or `.localhost`, so no web page can have these names.
const OWN_HOSTS: [&str; 10] = [
    "localhost",
    "host.docker.internal",
    "gateway.docker.internal",
    "host.containers.internal",
    "host.lima.internal",
    "host.orb.internal",
    "host.minikube.internal",
    "host.k3d.internal",
    "host.rancher-desktop.internal",
    "10.0.2.2",
];

pub(crate) struct Guard {
    api_key: Option<String>,
    origins: Vec<String>,
    hosts: Vec<String>,
    is_loopback: bool,
}

impl Guard {
    pub fn new(config: &Config, address: IpAddr) -> Result<Self, Error> {
        let is_sendable = |key: &String| !key.is_empty() && key.bytes().all(|byte| byte.is_ascii_graphic());
        if !config.api_key.iter().all(is_sendable) {
            return Err(Error::Config(
                "the API key is empty or cannot go in a header; use ASCII letters, digits and punctuation"
                    .into(),
            ));
        }
        let origin = |given: &String| {
            let origin = given.strip_suffix('/').unwrap_or(given).to_ascii_lowercase();
            let is_origin = origin.split_once("://").is_some_and(|(_, rest)| host_name(rest).is_some());
            if is_origin || origin == ANY || origin == "null" {
                return Ok(origin);
            }
            Err(Error::Config(format!(
                "{given} is not an origin; write it as https://example.com:3000, or *"
            )))
        };
        let host = |given: &String| match host_name(given) {
            _ if given == ANY => Ok(ANY.into()),
            Some(name) => Ok(name),
            None => Err(Error::Config(format!("{given} is not a host name; write it as example.com, or *"))),
        };
        let mut hosts = config.allowed_hosts.iter().map(host).collect::<Result<Vec<_>, _>>()?;
        hosts.extend(OWN_HOSTS.map(String::from).into_iter().chain([config.host.to_ascii_lowercase()]));
        if !address.is_loopback() && config.api_key.is_none() {
            tracing::warn!(
                "anyone who can reach {address} can use this server; set --api-key to prevent that"
            );
        }
        Ok(Self {
            api_key: config.api_key.clone(),
            origins: config.allowed_origins.iter().map(origin).collect::<Result<_, _>>()?,
            hosts,
            is_loopback: address.is_loopback(),
        })
    }

    /// A web page can point its own name at this machine, and so pass for the server's own page. It cannot
    /// do that with a bare address.
    fn allows_host(&self, host: &str) -> bool {
        host_name(host).is_some_and(|name| {
            name.parse().is_ok_and(|address: IpAddr| address.is_loopback() || !self.is_loopback)
                || name.ends_with(".localhost")
                || self.hosts.iter().any(|allowed| allowed == ANY || *allowed == name)
        })
    }

    /// The request's origin, if that is an allowed one other than the server's own.
    fn foreign_origin(&self, headers: &HeaderMap) -> Result<Option<HeaderValue>> {
        let text = |value: &HeaderValue| String::from_utf8_lossy(value.as_bytes()).to_ascii_lowercase();
        let forbidden = |code, message| Err(ApiError::new(StatusCode::FORBIDDEN, code, message));
        // Browsers always send one; a proxy's health check may not.
        let host = headers.get(header::HOST).map(text);
        if let Some(host) = host.as_ref().filter(|host| !self.allows_host(host)) {
            return forbidden(
                "host_not_allowed",
                format!(
                    "this server does not answer to the host {host}; start it with --allow-host to allow that"
                ),
            );
        }
        let Some(value) = headers.get(header::ORIGIN) else { return Ok(None) };
        let origin = text(value);
        let authority = origin.strip_prefix("http://").or(origin.strip_prefix("https://"));
        if authority.is_some() && authority == host.as_deref() {
            return Ok(None);
        }
        if self.origins.iter().any(|allowed| allowed == ANY || *allowed == origin) {
            return Ok(Some(value.clone()));
        }
        forbidden(
            "origin_not_allowed",
            format!(
                "pages from {origin} may not call this server; start it with --allow-origin to allow that"
            ),
        )
    }

    fn accepts_key(&self, headers: &HeaderMap) -> bool {
        let Some(key) = &self.api_key else { return true };
        let bearer = headers.get(header::AUTHORIZATION).and_then(|value| {
            let (scheme, token) = value.as_bytes().split_at_checked("bearer ".len())?;
            scheme.eq_ignore_ascii_case(b"bearer ").then_some(token.trim_ascii())
        });
        let mut given = bearer.into_iter().chain(headers.get("x-api-key").map(HeaderValue::as_bytes));
        given.any(|given| given.ct_eq(key.as_bytes()).into())
    }
}

/// Without the port, or an IPv6 address's brackets.
fn host_name(authority: &str) -> Option<String> {
    let parsed: Authority = authority.parse().ok().filter(|_| !authority.contains('@'))?;
    Some(parsed.host().trim_matches(['[', ']']).to_ascii_lowercase())
}

pub(crate) async fn check_source(State(app): State<Arc<App>>, request: Request, next: Next) -> Response {
    let origin = match app.guard.foreign_origin(request.headers()) {
        Ok(Some(origin)) => origin,
        Ok(None) => return next.run(request).await,
        Err(error) => return body::refuse(request, &error),
    };
    let mut response = if request.method() == Method::OPTIONS {
        preflight(request.headers())
    } else {
        next.run(request).await
    };
    let headers = response.headers_mut();
    headers.insert(header::ACCESS_CONTROL_ALLOW_ORIGIN, origin);
    headers.insert(header::ACCESS_CONTROL_EXPOSE_HEADERS, HeaderValue::from_static("retry-after"));
    headers.append(header::VARY, HeaderValue::from_static("origin"));
    response
}

fn preflight(asked: &HeaderMap) -> Response {
    let headers =
        [(header::ACCESS_CONTROL_ALLOW_METHODS, "GET, POST"), (header::ACCESS_CONTROL_MAX_AGE, "600")];
    let mut response = (StatusCode::NO_CONTENT, headers).into_response();
    // The official clients add headers of their own.
    if let Some(names) = asked.get(header::ACCESS_CONTROL_REQUEST_HEADERS) {
        response.headers_mut().insert(header::ACCESS_CONTROL_ALLOW_HEADERS, names.clone());
    }
    response
}

pub(crate) async fn check_key(State(app): State<Arc<App>>, request: Request, next: Next) -> Response {
    if app.guard.accepts_key(request.headers()) {
        return next.run(request).await;
    }
    let message =
        "the API key is missing or wrong; send it as `Authorization: Bearer KEY` or `x-api-key: KEY`";
    body::refuse(request, &ApiError::new(StatusCode::UNAUTHORIZED, "invalid_api_key", message))
}
