//! Sends one HTTP request: picks its proxy and credentials, follows its redirects, and tells
//! transient failures from final ones.
//!
//! Credentials go to `HF_ENDPOINT` and to the hub, and to no other host. No message shows more of
//! an address than its origin.

use std::{
    cell::{Cell, RefCell},
    collections::HashMap,
    io,
    time::Duration,
};

use anyhow::{Error, Result, anyhow, bail};
use jiff::{Timestamp, fmt::rfc2822};
use tracing::{Dispatch, dispatcher};
use ureq::{
    Agent, Body,
    http::{self, Method, Request},
    tls::{RootCerts, TlsConfig},
};

use super::{
    address::Address,
    environment::{self, AccessToken},
    proxy::proxy_for,
    retry::Transient,
};

const MAX_REDIRECTS: usize = 20;
/// After one timeout, later requests wait at least this long. A mirror may first have to fetch the
/// file itself.
const SLOW_SERVER_TIMEOUT: Duration = Duration::from_secs(60);

pub struct Response {
    pub from: Address,
    pub http: http::Response<Body>,
}

impl Response {
    pub fn header(&self, name: &str) -> Option<&str> {
        str::from_utf8(self.http.headers().get(name)?.as_bytes()).ok()
    }

    pub fn status(&self) -> u16 {
        self.http.status().as_u16()
    }

    pub fn redirect(&self) -> Option<&str> {
        self.header("location").filter(|_| self.http.status().is_redirection())
    }

    /// How long the server asks us to wait: by `Retry-After`, in seconds or as a date, or else by
    /// the hub's `RateLimit: "api";r=0;t=55`.
    fn retry_after(&self) -> Option<Duration> {
        let seconds = |text: &str| Duration::try_from_secs_f64(text.trim().parse().ok()?).ok();
        let until = |date: &str| {
            let left = rfc2822::parse(date).ok()?.timestamp().duration_since(Timestamp::now());
            left.try_into().ok()
        };
        let reset = || {
            let limit = self.header("ratelimit")?.replace(' ', "");
            Some(seconds(limit.split_once(";r=0;t=")?.1)? + Duration::from_secs(1))
        };
        let asked =
            self.header("retry-after").and_then(|text| seconds(text).or_else(|| until(text)));
        asked.or_else(reset)
    }
}

pub struct Transport {
    agent: Agent,
    pub endpoint: Address,
    token: Option<AccessToken>,
    /// For each origin that has refused a request, whether to send it the token from now on.
    wants_token: RefCell<HashMap<String, bool>>,
    least_timeout: Cell<Duration>,
}

impl Transport {
    pub fn new(endpoint: Address, token: Option<AccessToken>) -> Self {
        let config = Agent::config_builder()
            .tls_config(TlsConfig::builder().root_certs(RootCerts::PlatformVerifier).build())
            .user_agent(concat!("xingserve/", env!("CARGO_PKG_VERSION")))
            .accept_encoding("identity")
            .max_redirects(0)
            .http_status_as_error(false);
        let agent = config.build().into();
        Self {
            agent,
            endpoint,
            token,
            wants_token: RefCell::default(),
            least_timeout: Cell::default(),
        }
    }

    /// Follows redirects, but returns a redirect itself if it `is_enough`.
    pub fn send(
        &self,
        options: &RequestOptions,
        address: &Address,
        mut is_enough: impl FnMut(&Response) -> bool,
    ) -> Result<Response> {
        let mut address = address.clone();
        for _ in 0..MAX_REDIRECTS {
            let response = self.send_authorized(options, &address)?;
            match response.redirect() {
                Some(to) if !is_enough(&response) => address = address.join(to)?,
                None if !response.http.status().is_success() => return Err(self.refusal(&response)),
                _ => return Ok(response),
            }
        }
        bail!("{address} redirects without end")
    }

    /// A login in the URL wins over the token. If the endpoint is a mirror, the first attempt goes
    /// without the token.
    fn send_authorized(&self, options: &RequestOptions, address: &Address) -> Result<Response> {
        let own_login = self.endpoint.login.as_ref().filter(|_| address.stands_for(&self.endpoint));
        let login = address.login.as_ref().or(own_login);
        let Some(token) = self.token.as_ref().filter(|_| login.is_none() && self.trusts(address))
        else {
            return self.send_once(options, address, login);
        };
        let bearer = format!("Bearer {}", token.secret);
        let send =
            |with_token: bool| self.send_once(options, address, with_token.then_some(&bearer));
        let known = self.wants_token.borrow().get(&address.to_string()).copied();
        let with_token = known.unwrap_or(self.endpoint.is_hub());
        let first = send(with_token)?;
        if !tries_other_way(first.status(), with_token, token.is_saved_login && !address.is_hub()) {
            return Ok(first);
        }
        let second = send(!with_token)?;
        if with_token && second.status() >= 400 {
            return Ok(first);
        }
        self.wants_token.borrow_mut().insert(address.to_string(), !with_token);
        Ok(second)
    }

    fn trusts(&self, address: &Address) -> bool {
        address.stands_for(&self.endpoint) || address.is_hub()
    }

    fn send_once(
        &self,
        options: &RequestOptions,
        address: &Address,
        login: Option<&String>,
    ) -> Result<Response> {
        let mut request = Request::builder().method(&options.method).uri(address.url());
        if options.offset > 0 {
            request = request.header("Range", format!("bytes={}-", options.offset));
        }
        if let Some(login) = login {
            request = request.header("Authorization", login);
        }
        let request = request
            .body(())
            .map_err(|_| anyhow!("the token holds a line break or a control character"))?;
        let proxy = proxy_for(address)?;
        let route = if proxy.is_some() { " through the proxy" } else { "" };
        let timeout = Some(options.timeout.max(self.least_timeout.get()));
        let request = (self.agent.configure_request(request).proxy(proxy))
            .timeout_resolve(timeout)
            .timeout_connect(timeout)
            .timeout_per_write(timeout)
            .timeout_per_read(timeout);
        // ureq's logging is muted, because at trace level it would show signed URLs in full.
        let error =
            match dispatcher::with_default(&Dispatch::none(), || self.agent.run(request.build())) {
                Ok(http) => return Ok(Response { from: address.clone(), http }),
                Err(error) => error,
            };
        let message = format!("cannot reach {address}{route}: {error}");
        match error {
            ureq::Error::Timeout(_) => self.least_timeout.set(SLOW_SERVER_TIMEOUT),
            ureq::Error::BadUri(_) => {
                bail!("cannot reach {address}{route}: the address is malformed")
            }
            ureq::Error::ConnectProxyFailed(reason) if reason.contains("407") => {
                bail!("{message}; check the proxy's user and password")
            }
            // ureq reports an untrusted certificate in this way, and retrying cannot help.
            ureq::Error::Io(error) if error.kind() == io::ErrorKind::InvalidData => bail!(message),
            ureq::Error::Rustls(_) | ureq::Error::Tls(_) => bail!(message),
            _ => {}
        }
        Err(Transient::new(message).into())
    }

    fn refusal(&self, response: &Response) -> Error {
        let (status, is_trusted) = (response.status(), self.trusts(&response.from));
        let message = format!("{} answered {}", response.from, response.http.status());
        let retry_after = response.retry_after();
        // A storage host answers 403 once a signed URL has expired, and the next attempt gets a new
        // one.
        if matches!(status, 408 | 425 | 429 | 500 | 502..) || status == 403 && !is_trusted {
            return Transient { message, retry_after }.into();
        }
        match (status, response.header("x-error-code")) {
            (_, Some("GatedRepo")) => anyhow!(
                "{message}: the model is gated; accept its terms on its page, and set HF_TOKEN to a token of that account"
            ),
            (401 | 403 | 404, _) if is_trusted => {
                anyhow!(
                    "{message}: check the name, and set HF_TOKEN if the model is private or gated"
                )
            }
            (401, _) => anyhow!("{message}; the token is sent only to the hub and to HF_ENDPOINT"),
            _ => anyhow!(message),
        }
    }
}

/// The parts of a request that stay the same across its redirects.
pub struct RequestOptions {
    method: Method,
    /// Asks for the file from this byte on.
    offset: u64,
    /// Applies to connecting, and to each read and write.
    timeout: Duration,
}

impl RequestOptions {
    pub fn metadata(method: Method) -> Self {
        Self { method, offset: 0, timeout: environment::timeout("HF_HUB_ETAG_TIMEOUT") }
    }

    pub fn content(offset: u64) -> Self {
        Self {
            method: Method::GET,
            offset,
            timeout: environment::timeout("HF_HUB_DOWNLOAD_TIMEOUT"),
        }
    }
}

/// Whether to repeat a refused request with the token if it had none, or without it if it had one,
/// since an expired token must not block a public model.
///
/// Some servers hide private models behind 403 or 404. But any mirror answers a mistyped name in
/// the same way, and that is no reason to send it the saved login for the hub
/// (`is_meant_for_another`).
fn tries_other_way(status: u16, had_token: bool, is_meant_for_another: bool) -> bool {
    status == 401 || matches!(status, 403 | 404) && !had_token && !is_meant_for_another
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_endpoint_and_the_hub_are_trusted_with_the_token() {
        for (endpoint, url, expected) in [
            ("https://mirror.example/hf", "https://mirror.example/other", true),
            ("https://mirror.example", "https://huggingface.co/a/b", true),
            ("http://mirror.example", "https://mirror.example", true),
            ("https://mirror.example", "http://mirror.example", false),
            ("https://mirror.example", "https://mirror.example:8443", false),
            ("https://huggingface.co", "http://huggingface.co", false),
            ("https://huggingface.co", "https://cdn-lfs.huggingface.co", false),
            ("https://huggingface.co", "https://huggingface.co@store.example", false),
        ] {
            let transport = Transport::new(Address::parse(endpoint).unwrap(), None);
            assert_eq!(transport.trusts(&Address::parse(url).unwrap()), expected, "{url}");
        }
    }
}
