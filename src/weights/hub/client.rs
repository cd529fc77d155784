//! The hub's HTTP interface: list a repository, describe a file, download it with resumption.

use std::{
    fs::{self, OpenOptions},
    io,
    path::Path,
    thread,
    time::Duration,
};

use anyhow::{Context, Result, bail, ensure};
use serde::Deserialize;
use sha2::{Digest, Sha256};
use ureq::{
    Agent, Body, RequestBuilder,
    config::RedirectAuthHeaders,
    http::{Response, StatusCode},
    tls::{RootCerts, TlsConfig},
    typestate::WithoutBody,
};

use crate::weights::tensor::Bytes;

/// Short, because a cached model waits this long when the network swallows packets.
const LISTING_TIMEOUT: Duration = Duration::from_secs(15);
/// A download is a series of requests, each resuming the last. This bounds one, so that a
/// connection that has stalled is given up.
const TRANSFER_TIMEOUT: Duration = Duration::from_secs(300);
/// The pause doubles after each, to half a minute in all.
const FRUITLESS_ATTEMPTS: u32 = 6;
const MAX_REDIRECTS: usize = 5;

pub struct Listing {
    pub commit: String,
    pub files: Vec<String>,
}

pub struct RemoteFile {
    name: String,
    url: String,
    pub etag: String,
    bytes: u64,
}

pub struct Client<'a> {
    agent: Agent,
    endpoint: &'a str,
    repository: &'a str,
    token: Option<&'a str>,
}

impl<'a> Client<'a> {
    pub fn new(endpoint: &'a str, repository: &'a str, token: Option<&'a str>) -> Self {
        let tls = TlsConfig::builder().root_certs(RootCerts::PlatformVerifier);
        let config = Agent::config_builder()
            .tls_config(tls.build())
            .user_agent(concat!("xingserve/", env!("CARGO_PKG_VERSION")))
            .redirect_auth_headers(RedirectAuthHeaders::SameHost)
            .http_status_as_error(false)
            .timeout_global(Some(TRANSFER_TIMEOUT));
        let endpoint = endpoint.trim_end_matches('/');
        Self { agent: config.build().into(), endpoint, repository, token }
    }

    fn send(&self, mut request: RequestBuilder<WithoutBody>) -> Result<Response<Body>> {
        if let Some(token) = self.token {
            request = request.header("Authorization", format!("Bearer {token}"));
        }
        let response = request.call().with_context(|| format!("cannot reach {}", self.endpoint))?;
        match response.status().as_u16() {
            200..=399 => Ok(response),
            401 | 403 | 404 => bail!(
                "{} answered {}: check the name, and set HF_TOKEN if the model is private or gated",
                self.endpoint,
                response.status()
            ),
            _ => bail!("{} answered {}", self.endpoint, response.status()),
        }
    }

    pub fn list(&self) -> Result<Listing> {
        #[derive(Deserialize)]
        struct Info {
            sha: String,
            siblings: Vec<Sibling>,
        }
        #[derive(Deserialize)]
        struct Sibling {
            rfilename: String,
        }
        let url = format!("{}/api/models/{}/revision/main", self.endpoint, self.repository);
        let request = self.agent.get(url).config().timeout_global(Some(LISTING_TIMEOUT)).build();
        let info: Info = self.send(request)?.body_mut().read_json().context("the file list")?;
        let files = info.siblings.into_iter().map(|sibling| sibling.rfilename).collect();
        Ok(Listing { commit: info.sha, files })
    }

    pub fn describe(&self, commit: &str, name: &str) -> Result<RemoteFile> {
        let path = name.replace(' ', "%20");
        let url = format!("{}/{}/resolve/{commit}/{path}", self.endpoint, self.repository);
        let mut asked = url.clone();
        for _ in 0..MAX_REDIRECTS {
            // The hub describes a large file in its redirect; the store's own tag is another one.
            let response = self.send(self.agent.head(&asked).config().max_redirects(0).build())?;
            let header = |name: &str| response.headers().get(name)?.to_str().ok();
            if let Some(location) = header("location").filter(|to| to.starts_with('/')) {
                asked = format!("{}{location}", self.endpoint);
                continue;
            }
            let etag =
                header("x-linked-etag").or(header("etag")).context("the hub sent no ETag")?;
            let bytes = header("x-linked-size").or(header("content-length"));
            let bytes = bytes.and_then(|size| size.parse().ok()).context("the hub sent no size")?;
            let etag = etag.trim_start_matches("W/").trim_matches('"').to_owned();
            return Ok(RemoteFile { name: name.to_owned(), url, etag, bytes });
        }
        bail!("too many redirects")
    }

    /// Completes the file at `path`, keeping what an earlier attempt left there.
    pub fn download(&self, remote: &RemoteFile, path: &Path) -> Result<()> {
        let file = OpenOptions::new().create(true).append(true).open(path)?;
        tracing::info!("downloading {} ({:.1} MB)", remote.name, remote.bytes as f64 / 1e6);
        let counts = "{decimal_bytes}/{decimal_total_bytes} {decimal_bytes_per_sec} {eta}";
        let bar = crate::progress::begin("downloading", remote.bytes, counts);
        let transfer = |have: u64| -> Result<()> {
            let mut request = self.agent.get(&remote.url);
            if have > 0 {
                request = request.header("Range", format!("bytes={have}-"));
            }
            let response = self.send(request)?;
            if response.status() != StatusCode::PARTIAL_CONTENT {
                file.set_len(0)?;
            }
            bar.set_position(file.metadata()?.len());
            bar.reset_eta();
            io::copy(&mut response.into_body().into_reader(), &mut bar.wrap_write(&file))?;
            ensure!(file.metadata()?.len() == remote.bytes, "the download has the wrong length");
            Ok(())
        };
        if file.metadata()?.len() > remote.bytes {
            file.set_len(0)?;
        }
        let (mut furthest, mut fruitless) = (0, 0);
        while let have = file.metadata()?.len()
            && have != remote.bytes
            && let Err(error) = transfer(have)
        {
            let reached = file.metadata()?.len();
            fruitless = if reached > furthest { 0 } else { fruitless + 1 };
            furthest = furthest.max(reached);
            if fruitless == FRUITLESS_ATTEMPTS {
                return Err(error.context("the download stopped; start again to resume it"));
            }
            thread::sleep(Duration::from_secs((1 << fruitless) / 2));
        }
        bar.finish();
        file.sync_all()?;
        // A large file's tag is its SHA-256.
        if remote.etag.len() == 64 && sha256(path)? != remote.etag {
            fs::remove_file(path)?;
            bail!("the download is damaged, and has been removed; start again");
        }
        Ok(())
    }
}

fn sha256(path: &Path) -> Result<String> {
    Ok(Sha256::digest(&*Bytes::map(path)?).iter().map(|byte| format!("{byte:02x}")).collect())
}
