//! The proxy variables. A proxy that is set is used or is an error, and never means a direct connection.

use std::net::IpAddr;

use ureq::{Proxy, ProxyProtocol};

use crate::{Error, Result};

/// A variable that is set.
#[derive(Clone)]
pub(crate) struct Setting {
    pub variable: &'static str,
    /// It may hold a password, so no message shows it.
    value: String,
}

#[derive(Clone, Default)]
pub(crate) struct Proxies {
    http: Option<Setting>,
    https: Option<Setting>,
    /// The entries of `NO_PROXY`.
    exceptions: Vec<String>,
}

impl Proxies {
    /// As in curl and Python, the scheme's own variable comes first, and lower case before upper. The other scheme's
    /// comes last, since whoever sets only that still expects no direct connection.
    pub fn from_variables(text: impl Fn(&'static str) -> Option<String>) -> Self {
        let setting = |names: [&'static str; 2]| {
            names.into_iter().find_map(|variable| Some(Setting { variable, value: text(variable)? }))
        };
        let [http, https, all, none] = [
            ["http_proxy", "HTTP_PROXY"],
            ["https_proxy", "HTTPS_PROXY"],
            ["all_proxy", "ALL_PROXY"],
            ["no_proxy", "NO_PROXY"],
        ]
        .map(setting);
        let none = none.map(|setting| setting.value.to_lowercase()).unwrap_or_default();
        Self {
            http: http.as_ref().or(all.as_ref()).or(https.as_ref()).cloned(),
            https: https.or(all).or(http),
            exceptions: none.split([',', ' ']).filter(|entry| !entry.is_empty()).map(String::from).collect(),
        }
    }

    /// `host` is in lower case.
    pub fn for_host(&self, secure: bool, host: &str, port: u16) -> Option<&Setting> {
        let is_exempt = self.exceptions.iter().any(|entry| covers(entry, host, port));
        if secure { self.https.as_ref() } else { self.http.as_ref() }.filter(|_| !is_exempt)
    }
}

impl Setting {
    pub fn proxy(&self) -> Result<Proxy> {
        let unusable =
            |cause: &str| Error::Name(format!("the proxy in {} {cause}; correct or unset it", self.variable));
        // The proxy looks up names, as it does for Python. Local look-ups would show them to the network.
        let address = match self.value.split_once("://") {
            Some((scheme, rest)) if ["socks", "socks5"].contains(&&*scheme.to_lowercase()) => {
                format!("socks5h://{rest}")
            }
            _ => self.value.clone(),
        };
        // A port that is no number would be taken for the default one, and a password's `#` for the address's end.
        let is_plain = |proxy: &Proxy| {
            let after_host = address.rsplit('@').next().and_then(|place| place.rsplit_once(proxy.host()));
            let port = after_host.and_then(|(_, rest)| rest.trim_end_matches('/').strip_prefix(':'));
            !proxy.host().is_empty()
                && address.contains('@') == proxy.username().is_some()
                && port.is_none_or(|port| proxy.uri().port().is_some() || port.is_empty())
        };
        let proxy = Proxy::new(&address).ok().filter(is_plain).ok_or_else(|| {
            unusable(
                "is not SCHEME://[USER:PASSWORD@]HOST[:PORT], with a percent-encoded password and one of http, \
                 https, socks4, socks4a, socks5 and socks5h",
            )
        })?;
        if proxy.protocol() == ProxyProtocol::Https && !cfg!(feature = "tls") {
            return Err(unusable("needs HTTPS, which this build lacks"));
        }
        Ok(proxy)
    }
}

/// An entry is a host or a domain with an optional port, a network such as `10.0.0.0/8`, or a start that ends in `*`.
fn covers(entry: &str, host: &str, port: u16) -> bool {
    let bare = |name: &str| name.trim_matches(['[', ']']).parse::<IpAddr>().ok();
    let entry =
        if bare(entry).is_some() { entry } else { entry.strip_suffix(&format!(":{port}")).unwrap_or(entry) };
    let (network, bits) =
        entry.split_once('/').map_or((entry, Some(128)), |(a, b)| (a, b.parse::<u32>().ok()));
    let shared_bits = match (bare(network), bare(host)) {
        (Some(IpAddr::V4(a)), Some(IpAddr::V4(b))) => {
            (u128::from(a.to_bits() ^ b.to_bits()) << 96).leading_zeros()
        }
        (Some(IpAddr::V6(a)), Some(IpAddr::V6(b))) => (a.to_bits() ^ b.to_bits()).leading_zeros(),
        _ => {
            let domain = entry.trim_start_matches(['*', '.']);
            let is_within =
                host.strip_suffix(domain).is_some_and(|rest| rest.is_empty() || rest.ends_with('.'));
            return is_within || entry.strip_suffix('*').is_some_and(|start| host.starts_with(start));
        }
    };
    bits.is_some_and(|bits| shared_bits >= bits)
}
