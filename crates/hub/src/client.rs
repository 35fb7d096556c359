//! HTTP to the hub: the token, redirects, retries, and what each failure means.

use std::time::Duration;

use serde::de::DeserializeOwned;
use ureq::http::{HeaderValue, Response, Uri};
use ureq::{Agent, Body};

use crate::{Config, Error, RepoId, Result};

const MAX_REDIRECTS: usize = 10;
const MAX_JSON_BYTES: u64 = 64 << 20;
/// A hub that asks for a longer pause gets an error instead of a program that seems to hang.
const MAX_WAIT: Duration = Duration::from_secs(30);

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
    config: &'a Config,
    repo: &'a RepoId,
    agent: Agent,
    origin: Origin,
    authorization: Option<HeaderValue>,
}

impl<'a> Client<'a> {
    pub fn new(config: &'a Config, repo: &'a RepoId) -> Result<Self> {
        let origin = Origin::of(&config.endpoint).ok_or_else(|| {
            Error::Name(format!(
                "HF_ENDPOINT is {:?}; it must start with https:// or http://",
                config.endpoint
            ))
        })?;
        let authorization =
            config.token.as_ref().map(|token| HeaderValue::from_str(&format!("Bearer {token}")));
        let authorization = authorization.transpose().map_err(|_| {
            Error::Denied("the Hugging Face token holds characters that no token has; check HF_TOKEN".into())
        })?;
        let timeout = Some(config.timeout);
        let builder = Agent::config_builder()
            .http_status_as_error(false)
            .max_redirects(0)
            .user_agent(concat!("pewter/", env!("CARGO_PKG_VERSION")))
            .accept_encoding("identity")
            .proxy(config.system_proxy.then(ureq::Proxy::try_from_env).flatten())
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
        Ok(Self { config, repo, agent: builder.build().new_agent(), origin, authorization })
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
            let wait = asked.unwrap_or(backoff.min(MAX_WAIT));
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
            let value = serde_json::from_slice(&body.map_err(|cause| self.broken(url, &cause))?).map_err(
                |cause| {
                    Error::Corrupt(format!(
                        "{} did not answer as a model hub does ({cause}); check HF_ENDPOINT, and whether the \
                     network wants you to sign in",
                        self.origin.host
                    ))
                },
            )?;
            Ok((value, next))
        })
    }

    /// A successful response. Redirects are followed here so that the token goes to the hub's origin alone.
    pub fn get(&self, url: &str, range: Option<&str>) -> Attempt<Response<Body>> {
        let mut url = url.to_owned();
        for _ in 0..=MAX_REDIRECTS {
            let origin = self.allowed_origin(&url)?;
            let mut request = self.agent.get(&url);
            if let Some(authorization) = self.authorization.as_ref().filter(|_| origin == self.origin) {
                request = request.header("authorization", authorization);
            }
            if let Some(range) = range {
                request = request.header("range", range);
            }
            let response = request.call().map_err(|cause| self.broken(&url, &cause))?;
            if response.status().is_success() {
                return Ok(response);
            }
            let location = header(&response, "location").filter(|_| response.status().is_redirection());
            match location.and_then(|location| join(&url, location)) {
                Some(next) => url = next,
                None => return Err(self.refusal(&origin, &response)),
            }
        }
        Err(Error::Network(format!("{} redirects in a loop; check HF_ENDPOINT", self.origin.host)).into())
    }

    fn allowed_origin(&self, url: &str) -> Result<Origin> {
        let origin =
            Origin::of(url).filter(|origin| origin.secure || !self.origin.secure).ok_or_else(|| {
                Error::Network(format!(
                    "{} redirected to an address that is not HTTPS; check HF_ENDPOINT",
                    self.origin.host
                ))
            })?;
        if origin.secure && !cfg!(feature = "tls") {
            return Err(Error::Offline(format!(
                "cannot download {}: this build has no HTTPS; build with the `tls` feature, or download the \
                 model with another tool",
                self.repo
            )));
        }
        Ok(origin)
    }

    /// A connection that could not be made or did not last. Names only the host: a signed URL is a secret.
    pub fn broken(&self, url: &str, cause: &dyn std::fmt::Display) -> Failure {
        let host = Origin::of(url).map(|origin| origin.host).unwrap_or_default();
        let message = format!(
            "cannot download {} from {host}: {cause}; check the connection (or HTTPS_PROXY and HF_ENDPOINT) and \
             run this again to resume",
            self.repo
        );
        Failure::Passing(Error::Network(message), None)
    }

    fn refusal(&self, origin: &Origin, response: &Response<Body>) -> Failure {
        let (repo, host, status) = (self.repo, &origin.host, response.status().as_u16());
        let page = self.url(&repo.to_string());
        let asked =
            header(response, "retry-after").and_then(|seconds| seconds.parse().ok()).map(Duration::from_secs);
        let passing = |message| Failure::Passing(Error::Network(message), asked);
        match status {
            429 => passing(format!(
                "{host} is limiting requests (HTTP 429); try again {}, or set HF_TOKEN for a higher limit",
                asked.map_or("later".into(), |wait| format!("in {} s", wait.as_secs()))
            )),
            // Storage refuses a link that has expired; asking the hub again gives a new one.
            _ if *origin != self.origin || status == 408 || status >= 500 => {
                passing(format!("{host} failed to serve {repo} (HTTP {status}); try again later"))
            }
            401 if self.authorization.is_some() => Error::Denied(format!(
                "{host} has no {repo} for your token (HTTP 401); check the name, and that HF_TOKEN or the saved \
                 token is still valid"
            ))
            .into(),
            401 => Error::Denied(format!(
                "{repo} does not exist, or is private or gated (HTTP 401); check the name, or accept its terms at \
                 {page} and set HF_TOKEN"
            ))
            .into(),
            403 => Error::Denied(format!(
                "{host} denies access to {repo} (HTTP 403); if it is gated, accept its terms at {page} and set \
                 HF_TOKEN to a token that may read it"
            ))
            .into(),
            404 => Error::NotFound(format!(
                "{repo} was not found on {host} (HTTP 404); check the name, and set HF_TOKEN if it is private"
            ))
            .into(),
            _ => Error::Network(format!("{host} answered HTTP {status} for {repo}; check HF_ENDPOINT")).into(),
        }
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
