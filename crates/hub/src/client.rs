//! HTTP to the hub: the token, redirects, retries, and what each failure means.

use std::cell::{Cell, RefCell};
use std::collections::HashMap;
use std::time::Duration;

use serde::de::DeserializeOwned;
use ureq::http::{HeaderValue, Response, Uri};
use ureq::{Agent, Body};

use crate::proxy::Setting;
use crate::{Config, Error, RepoId, Result};

const MAX_REDIRECTS: usize = 10;
const MAX_JSON_BYTES: u64 = 64 << 20;
const MAX_BACKOFF: Duration = Duration::from_secs(30);
/// The hub counts requests in windows of five minutes. One that asks for a longer pause gets an error.
const MAX_WAIT: Duration = Duration::from_secs(310);

/// How one try ended.
pub(crate) enum Failure {
    /// Another try may work, after the wait that the server asked for, if any.
    Passing(Error, Option<Duration>),
    Final(Error),
}

impl From<Error> for Failure {
    fn from(error: Error) -> Self {
        Self::Final(error)
    }
}

pub(crate) type Attempt<T> = std::result::Result<T, Failure>;

/// Requests about one repository.
pub(crate) struct Client<'a> {
    pub config: &'a Config,
    pub repo: &'a RepoId,
    /// By the variable that names their proxy.
    agents: RefCell<HashMap<Option<&'static str>, Agent>>,
    origin: Origin,
    authorization: Option<HeaderValue>,
    /// Whether the hub has refused the token, which is then no longer sent.
    is_token_refused: Cell<bool>,
}

impl<'a> Client<'a> {
    pub fn new(config: &'a Config, repo: &'a RepoId) -> Result<Self> {
        let Config { endpoint, token, .. } = config;
        let origin = Origin::of(endpoint).ok_or_else(|| {
            Error::Name(format!("HF_ENDPOINT is {endpoint:?}; it must start with https:// or http://"))
        })?;
        let authorization = token.as_ref().map(|token| HeaderValue::from_str(&format!("Bearer {token}")));
        let authorization = authorization.transpose().map_err(|_| {
            Error::Denied("the Hugging Face token holds characters that no token has; check HF_TOKEN".into())
        })?;
        let (agents, is_token_refused) = Default::default();
        Ok(Self { config, repo, agents, origin, authorization, is_token_refused })
    }

    fn proxy_for(&self, origin: &Origin) -> Option<&Setting> {
        self.config.proxies.for_host(origin.secure, &origin.host, origin.port)
    }

    fn agent(&self, origin: &Origin) -> Result<Agent> {
        let setting = self.proxy_for(origin);
        let variable = setting.map(|setting| setting.variable);
        if let Some(agent) = self.agents.borrow().get(&variable) {
            return Ok(agent.clone());
        }
        let timeout = Some(self.config.timeout);
        let builder = Agent::config_builder()
            .http_status_as_error(false)
            .max_redirects(0)
            .user_agent(concat!("pewter/", env!("CARGO_PKG_VERSION")))
            .accept_encoding("identity")
            .proxy(setting.map(Setting::proxy).transpose()?)
            .timeout_resolve(timeout)
            .timeout_connect(timeout)
            .timeout_per_read(timeout)
            .timeout_per_write(timeout);
        // Deprecated for lack of post-quantum key exchange; the other provider is a far larger C build.
        #[cfg(feature = "tls")]
        #[allow(deprecated)]
        let builder = builder.tls_config(
            ureq::tls::TlsConfig::builder()
                .root_certs(ureq::tls::RootCerts::PlatformVerifier)
                .unversioned_rustls_crypto_provider(rustls::crypto::ring::default_provider().into())
                .build(),
        );
        Ok(self.agents.borrow_mut().entry(variable).or_insert(builder.build().new_agent()).clone())
    }

    pub fn url(&self, path: &str) -> String {
        format!("{}/{path}", self.config.endpoint.trim_end_matches('/'))
    }

    /// Repeats `attempt` while it fails in passing. It sets its flag to say that it got further than
    /// before, which starts the count again.
    pub fn retry<T>(&self, mut attempt: impl FnMut(&mut bool) -> Attempt<T>) -> Result<T> {
        let mut failures = 0u32;
        loop {
            let mut advanced = false;
            let (error, asked) = match attempt(&mut advanced) {
                Ok(value) => return Ok(value),
                Err(Failure::Final(error)) => return Err(error),
                Err(Failure::Passing(error, asked)) => (error, asked),
            };
            failures = if advanced { 0 } else { failures + 1 };
            let backoff = self.config.retry_delay.saturating_mul(1 << failures.saturating_sub(1).min(8));
            let wait = asked.unwrap_or(backoff.min(MAX_BACKOFF));
            if failures >= self.config.attempts || wait > MAX_WAIT {
                return Err(error);
            }
            if asked.is_some() {
                tracing::warn!("the hub is busy; trying again in {} s", wait.as_secs());
            }
            std::thread::sleep(wait);
        }
    }

    /// An API answer, and the address of its next page.
    pub fn json<T: DeserializeOwned>(&self, url: &str) -> Result<(T, Option<String>)> {
        self.retry(|_| {
            let mut response = self.get(url, None)?;
            let next = header(&response, "link").and_then(next_page).and_then(|link| join(url, link));
            let body = response.body_mut().with_config().limit(MAX_JSON_BYTES).read_to_vec();
            let body = body.map_err(|cause| self.broken(url, &cause))?;
            let value = serde_json::from_slice(&body).map_err(|cause| {
                Error::Corrupt(format!(
                    "{} did not answer as a model hub does ({cause}); check HF_ENDPOINT, and whether the \
                     network wants you to sign in",
                    self.origin.host
                ))
            })?;
            Ok((value, next))
        })
    }

    /// A successful response. Redirects are followed here so that the token goes to the hub's origin alone.
    pub fn get(&self, url: &str, range: Option<&str>) -> Attempt<Response<Body>> {
        let (mut url, repo, hub) = (url.to_owned(), self.repo, &self.origin.host);
        for _ in 0..=MAX_REDIRECTS {
            let origin = self.allowed_origin(&url)?;
            let mut request = self.agent(&origin)?.get(&url);
            let authorization =
                self.authorization.as_ref().filter(|_| origin == self.origin && !self.is_token_refused.get());
            if let Some(authorization) = authorization {
                request = request.header("authorization", authorization);
            }
            if let Some(range) = range {
                request = request.header("range", range);
            }
            let response = request.call().map_err(|cause| self.broken(&url, &cause))?;
            if response.status().is_success() {
                return Ok(response);
            }
            // The hub answers an expired token so even for a public model.
            if response.status() == 401 && authorization.is_some() {
                tracing::warn!("{hub} refuses your Hugging Face token, so {repo} is tried without it");
                self.is_token_refused.set(true);
                continue;
            }
            let location = header(&response, "location").filter(|_| response.status().is_redirection());
            match location.and_then(|location| join(&url, location)) {
                Some(next) => url = next,
                None => return Err(self.refusal(&origin, &response)),
            }
        }
        Err(Error::Network(format!("{hub} redirects in a loop; check HF_ENDPOINT")).into())
    }

    fn allowed_origin(&self, url: &str) -> Result<Origin> {
        let (repo, hub) = (self.repo, &self.origin.host);
        match Origin::of(url).filter(|origin| origin.secure || !self.origin.secure) {
            Some(origin) if origin.secure && !cfg!(feature = "tls") => Err(Error::Offline(format!(
                "cannot download {repo}: this build has no HTTPS; build with the `tls` feature, or download the \
                 model with another tool"
            ))),
            Some(origin) => Ok(origin),
            None => Err(Error::Network(format!(
                "{hub} redirected to an address that is not HTTPS; check HF_ENDPOINT"
            ))),
        }
    }

    /// A connection that could not be made or did not last. Names only the host: a signed URL is a secret.
    pub fn broken(&self, url: &str, cause: &dyn std::fmt::Display) -> Failure {
        let origin = Origin::of(url);
        let (route, suspects) = match origin.as_ref().and_then(|origin| self.proxy_for(origin)) {
            Some(Setting { variable, .. }) => (format!(" through the proxy in {variable}"), "that proxy"),
            None => (String::new(), "the connection (or HTTPS_PROXY and HF_ENDPOINT)"),
        };
        let message = format!(
            "cannot download {} from {}{route}: {cause}; check {suspects} and run this again to resume",
            self.repo,
            origin.map(|origin| origin.host).unwrap_or_default()
        );
        Failure::Passing(Error::Network(message), None)
    }

    fn refusal(&self, origin: &Origin, response: &Response<Body>) -> Failure {
        let (repo, host, status) = (self.repo, &origin.host, response.status().as_u16());
        let page = self.url(&repo.to_string());
        let reset = header(response, "ratelimit").filter(|_| status == 429).and_then(seconds_to_reset);
        let asked = reset.or_else(|| header(response, "retry-after")?.parse().ok()).map(Duration::from_secs);
        let give_token = match self.config.token_withheld_by {
            Some(variable) => format!("unset {variable} and set HF_TOKEN"),
            None => "set HF_TOKEN".into(),
        };
        let passing = |message| Failure::Passing(Error::Network(message), asked);
        let error = match status {
            429 => {
                return passing(format!(
                    "{host} is limiting requests (HTTP 429); try again {}, or {give_token} for a higher limit",
                    asked.map_or("later".into(), |wait| format!("in {} s", wait.as_secs()))
                ));
            }
            // Storage refuses a link that has expired; asking the hub again gives a new one.
            _ if *origin != self.origin || status == 408 || status >= 500 => {
                return passing(format!("{host} failed to serve {repo} (HTTP {status}); try again later"));
            }
            401 if self.authorization.is_some() => Error::Denied(format!(
                "{host} refuses your token (HTTP 401), and has no {repo} that is open to all; check the name, or \
                 renew HF_TOKEN or the token of `hf auth login`"
            )),
            401 => Error::Denied(format!(
                "{repo} does not exist, or is private or gated (HTTP 401); check the name, or accept its terms at \
                 {page} and {give_token}"
            )),
            403 => Error::Denied(format!(
                "{host} denies access to {repo} (HTTP 403); if it is gated, accept its terms at {page} and \
                 {give_token} to a token that may read it"
            )),
            404 => Error::NotFound(format!(
                "{repo} was not found on {host} (HTTP 404); check the name and any revision, and {give_token} if it is private"
            )),
            _ => Error::Network(format!("{host} answered HTTP {status} for {repo}; check HF_ENDPOINT")),
        };
        error.into()
    }
}

#[derive(PartialEq)]
struct Origin {
    secure: bool,
    host: String,
    port: u16,
}

impl Origin {
    fn of(url: &str) -> Option<Self> {
        let uri: Uri = url.parse().ok()?;
        let (secure, port) = match uri.scheme_str()? {
            "https" => (true, 443),
            "http" => (false, 80),
            _ => return None,
        };
        Some(Self { secure, host: uri.host()?.to_lowercase(), port: uri.port_u16().unwrap_or(port) })
    }
}

pub(crate) fn header<'r>(response: &'r Response<Body>, name: &str) -> Option<&'r str> {
    response.headers().get(name)?.to_str().ok()
}

/// From `"api";r=0;t=55`, or a list of such limits: the longest wait among those with no request left. The time is
/// rounded down, so a second is added.
fn seconds_to_reset(limits: &str) -> Option<u64> {
    let wait = |limit: &str| {
        let number =
            |key| limit.split(';').find_map(|field| field.trim().strip_prefix(key)?.parse::<u64>().ok());
        number("t=").filter(|_| number("r=") == Some(0))
    };
    limits.split(',').filter_map(wait).max().map(|seconds| seconds.saturating_add(1))
}

fn next_page(links: &str) -> Option<&str> {
    let link = links.split('<').find(|link| link.contains("rel=\"next\""))?;
    Some(link.split_once('>')?.0)
}

/// Where a `Location` or `Link` of the answer to `base` leads.
fn join(base: &str, reference: &str) -> Option<String> {
    let base: Uri = base.parse().ok()?;
    let (scheme, authority) = (base.scheme_str()?, base.authority()?);
    Some(if reference.starts_with("//") {
        format!("{scheme}:{reference}")
    } else if reference.starts_with('/') {
        format!("{scheme}://{authority}{reference}")
    } else if reference.split(['/', '?']).next()?.ends_with(':') {
        reference.to_owned()
    } else {
        format!("{scheme}://{authority}{}/{reference}", base.path().rsplit_once('/')?.0)
    })
}
