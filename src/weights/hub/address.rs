//! A URL that is safe to print. It displays only its origin (scheme, host and port), since a
//! password, a path or a signed query may be a secret.

use std::fmt;

use anyhow::{Context, Result, ensure};
use base64::{Engine, prelude::BASE64_STANDARD};
use percent_encoding::{AsciiSet, CONTROLS, percent_decode_str, utf8_percent_encode};
use ureq::http::Uri;

pub const HUB: &str = "https://huggingface.co";

/// Some mirrors leave these unescaped in a `Location` header.
const NOT_IN_URLS: &AsciiSet = &CONTROLS.add(b' ').add(b'"').add(b'<').add(b'>').add(b'`');

#[derive(Clone)]
pub struct Address {
    pub is_secure: bool,
    /// In lower case.
    pub host: String,
    pub port: u16,
    /// Includes the query.
    pub path: String,
    /// The `Authorization` header for the user and password that were written before the host.
    pub login: Option<String>,
}

impl Address {
    pub fn parse(text: &str) -> Result<Self> {
        let expected = "expected an address that starts with https:// or http://";
        let uri: Uri =
            utf8_percent_encode(text, NOT_IN_URLS).to_string().parse().context(expected)?;
        ensure!(matches!(uri.scheme_str(), Some("http" | "https")), expected);
        let (authority, is_secure) =
            (uri.authority().context(expected)?, uri.scheme_str() == Some("https"));
        let login = authority.as_str().rsplit_once('@').map(|(login, _)| {
            let colon = if login.contains(':') { "" } else { ":" };
            let login = Vec::from_iter(percent_decode_str(login).chain(colon.bytes()));
            format!("Basic {}", BASE64_STANDARD.encode(login))
        });
        let has_port = !authority.as_str().ends_with(authority.host());
        ensure!(!has_port || authority.port().is_some(), "the port is not a number");
        Ok(Self {
            is_secure,
            host: authority.host().to_lowercase(),
            port: authority.port_u16().unwrap_or(usual_port(is_secure)),
            path: uri.query().map_or(uri.path().to_owned(), |q| format!("{}?{q}", uri.path())),
            login,
        })
    }

    /// The URL with its path and query. Unlike the `Display` form, it must not be logged.
    pub fn url(&self) -> String {
        format!("{self}{}", self.path)
    }

    pub fn below(&self, path: &str) -> Self {
        Self { path: format!("{}{path}", self.path.trim_end_matches('/')), ..self.clone() }
    }

    /// Where a `Location` or `Link` header of this address's response leads.
    pub fn join(&self, to: &str) -> Result<Self> {
        let (origin, path) = (self.to_string(), self.path.split('?').next().unwrap_or_default());
        let first_segment = to.split(['/', '?']).next().unwrap_or_default();
        let base = if first_segment.ends_with(':') {
            String::new()
        } else if to.starts_with("//") {
            format!("{}:", self.scheme())
        } else if to.starts_with('/') {
            origin
        } else if to.starts_with('?') {
            origin + path
        } else {
            origin + path.trim_end_matches(|c| c != '/')
        };
        Self::parse(&(base + to)).with_context(|| format!("{self} sent a bad link"))
    }

    /// Rewrites a link to the hub so that it leads to `mirror`. Mirrors pass the hub's pagination
    /// links on unchanged, though the hub may be out of reach.
    pub fn through(self, mirror: &Self) -> Self {
        if self.is_hub() { mirror.below(&self.path) } else { self }
    }

    pub fn is_hub(&self) -> bool {
        [HUB, "https://hf.co"].contains(&self.to_string().as_str())
    }

    /// Whether credentials for `other` may be sent here: this is the same origin, or its upgrade to
    /// HTTPS.
    pub fn stands_for(&self, other: &Self) -> bool {
        let (own, other_way) = ((self.is_secure, self.port), (other.is_secure, other.port));
        self.host == other.host
            && (own == other_way || (own, other_way) == ((true, 443), (false, 80)))
    }

    pub fn scheme(&self) -> &'static str {
        if self.is_secure { "https" } else { "http" }
    }
}

fn usual_port(is_secure: bool) -> u16 {
    if is_secure { 443 } else { 80 }
}

impl fmt::Display for Address {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "{}://{}", self.scheme(), self.host)?;
        if self.port == usual_port(self.is_secure) { Ok(()) } else { write!(f, ":{}", self.port) }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn links_resolve_as_in_a_browser() {
        let base = Address::parse("https://user:secret@Mirror.example:443/hf/a/b?x=1").unwrap();
        assert_eq!(base.to_string(), "https://mirror.example");
        for (to, expected) in [
            ("http://[::1]:81/c d?u=https://e", "http://[::1]:81/c%20d?u=https://e"),
            ("//store.example", "https://store.example/"),
            ("/c", "https://mirror.example/c"),
            ("c", "https://mirror.example/hf/a/c"),
            ("?cursor=2", "https://mirror.example/hf/a/b?cursor=2"),
        ] {
            assert_eq!(base.join(to).unwrap().url(), expected);
        }
        assert!(base.join("file:///c").is_err());
    }

    #[test]
    fn a_link_to_the_hub_is_followed_through_the_mirror() {
        let mirror = Address::parse("https://mirror.example/hf/").unwrap();
        let link = Address::parse("https://huggingface.co/api?cursor=2").unwrap();
        assert_eq!(link.through(&mirror).url(), "https://mirror.example/hf/api?cursor=2");
    }

    #[test]
    fn a_malformed_address_is_not_quoted() {
        for text in ["secret", "ftp://u:secret@host", "https://secret:pass/word@host"] {
            assert!(!format!("{:#}", Address::parse(text).err().unwrap()).contains("secret"));
        }
    }
}
