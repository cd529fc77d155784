//! Chooses the proxy for an address from `https_proxy`, `no_proxy` and the like, by the rules of
//! curl and Python. ureq's own rules would prefer `all_proxy`, disregard the scheme, and connect
//! directly if the variable is malformed.

use std::net::IpAddr;

use anyhow::{Result, anyhow};
use ipnet::IpNet;
use ureq::Proxy;

use super::{address::Address, environment::variable};

pub fn proxy_for(address: &Address) -> Result<Option<Proxy>> {
    if setting("no").is_some_and(|(_, list)| is_exempt(address, &list)) {
        return Ok(None);
    }
    let Some((name, url)) = setting(address.scheme()).or_else(|| setting("all")) else {
        // With no variable at all, ureq reads the proxy from Windows's settings.
        let has_variables = setting("http").or_else(|| setting("https")).is_some();
        return Ok(Proxy::try_from_env().filter(|_| !has_variables));
    };
    // With `socks5h` the proxy resolves the host's name. The local DNS may be what it is meant to
    // avoid.
    let proxy = Proxy::new(&url.replacen("socks5://", "socks5h://", 1));
    proxy.map(Some).map_err(|_| anyhow!("{name} is not the address of an HTTP or SOCKS proxy"))
}

/// The name and value of the variable `<kind>_proxy`. The lower-case spelling wins.
fn setting(kind: &str) -> Option<(String, String)> {
    let name = format!("{kind}_proxy");
    [name.clone(), name.to_uppercase()]
        .into_iter()
        .find_map(|name| Some(name.clone()).zip(variable(&name)))
}

fn is_exempt(address: &Address, no_proxy: &str) -> bool {
    let host = address.host.trim_matches(['[', ']']);
    let covers = |entry: &str| {
        if let (Ok(network), Ok(ip)) = (entry.parse::<IpNet>(), host.parse::<IpAddr>()) {
            return network.contains(&ip);
        }
        let domain = entry.strip_suffix(&format!(":{}", address.port)).unwrap_or(entry);
        let domain = domain.trim_start_matches(['*', '.']).trim_matches(['[', ']']);
        entry == "*" || format!(".{host}").ends_with(&format!(".{domain}"))
    };
    no_proxy.to_lowercase().split([',', ' ']).filter(|entry| !entry.is_empty()).any(covers)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn no_proxy_names_domains_ports_and_networks() {
        for (url, no_proxy, expected) in [
            ("https://cdn.corp.example", "a, Corp.example", true),
            ("https://corp.example", ".corp.example", true),
            ("https://notcorp.example", "corp.example,", false),
            ("https://corp.example", "*", true),
            ("http://mirror:81", "mirror:81", true),
            ("http://mirror:81", "mirror:82", false),
            ("http://10.1.2.3", "10.0.0.0/8", true),
            ("http://11.1.2.3", "10.0.0.0/8", false),
            ("http://[::1]:81", "::1", true),
        ] {
            let address = Address::parse(url).unwrap();
            assert_eq!(is_exempt(&address, no_proxy), expected, "{url} {no_proxy}");
        }
    }
}
