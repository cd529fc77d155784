//! The hub's HTTP API: list a repository, get a file's size and hash, and stream its bytes.

use std::{
    io::{self, Read},
    time::Duration,
};

use anyhow::{Result, bail, ensure};
use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};
use serde::{Deserialize, de::DeserializeOwned};
use sha2::{Digest, Sha256};
use ureq::{BodyReader, http::Method};

use super::{
    address::Address,
    retry::{Transient, retry},
    transport::{RequestOptions, Response, Transport},
};

/// A revision's listing of this many files may be truncated, so the paginated tree is read instead.
const LONG_LISTING: usize = 1000;
const MAX_PAGES: usize = 1000;
const MAX_PAGE_BYTES: u64 = 64 << 20;
const ESCAPED: &AsciiSet =
    &NON_ALPHANUMERIC.remove(b'/').remove(b'-').remove(b'_').remove(b'.').remove(b'~');

pub struct Listing {
    pub commit: String,
    pub files: Vec<String>,
}

pub struct RemoteFile {
    pub name: String,
    address: Address,
    /// The file's name in the cache's `blobs` folder.
    pub blob: String,
    pub sha256: Option<String>,
    pub bytes: u64,
}

pub struct Client<'a> {
    pub transport: Transport,
    pub repository: &'a str,
    /// How long errors are retried while no byte arrives.
    pub retry_limit: Duration,
}

impl Client<'_> {
    pub fn list(&self) -> Result<Listing> {
        #[derive(Deserialize)]
        struct Info {
            sha: String,
            siblings: Option<Vec<Sibling>>,
        }
        #[derive(Deserialize)]
        struct Sibling {
            rfilename: String,
        }
        let address = self.address(&format!("/api/models/{}/revision/main", self.repository));
        let (Info { sha: commit, siblings }, _) = self.page(&address)?;
        let mut files = Vec::from_iter(siblings.into_iter().flatten().map(|file| file.rfilename));
        if !(1..LONG_LISTING).contains(&files.len()) {
            files = self.tree(&commit)?;
        }
        Ok(Listing { commit, files })
    }

    fn tree(&self, commit: &str) -> Result<Vec<String>> {
        #[derive(Deserialize)]
        struct TreeEntry {
            r#type: String,
            path: String,
        }
        let mut address = self.address(&format!("/api/models/{}/tree/{commit}", self.repository));
        address.path += "?recursive=true";
        let mut files = Vec::new();
        for _ in 0..MAX_PAGES {
            let (entries, next): (Vec<TreeEntry>, _) = self.page(&address)?;
            files.extend(entries.into_iter().filter(|e| e.r#type == "file").map(|e| e.path));
            address = match next {
                Some(next) => next.through(&self.transport.endpoint),
                None => return Ok(files),
            };
        }
        bail!("the list of files has no end")
    }

    /// Fetches one page of JSON. Also returns the address of the next page, if there is one.
    fn page<T: DeserializeOwned>(&self, address: &Address) -> Result<(T, Option<Address>)> {
        retry(self.retry_limit, || {
            let mut response =
                self.transport.send(&RequestOptions::metadata(Method::GET), address, |_| false)?;
            let body = response.http.body_mut().with_config().limit(MAX_PAGE_BYTES).read_to_vec();
            let body = body.map_err(|error| broke_off(&response.from, &error))?;
            let page = match serde_json::from_slice(&body) {
                Ok(page) => page,
                Err(error) if error.is_eof() => bail!(broke_off(&response.from, &error)),
                Err(_) => {
                    bail!("{} sent no list of files; is it a Hugging Face hub?", response.from)
                }
            };
            let mut links = response.header("link").unwrap_or_default().split('<');
            let next = links.find_map(|link| {
                let (to, parameters) = link.split_once('>')?;
                parameters.replace('"', "").contains("rel=next").then_some(to)
            });
            Ok((page, next.map(|to| response.from.join(to)).transpose()?))
        })
    }

    /// Finds a file's size and hash with a HEAD request.
    pub fn describe(&self, commit: &str, name: &str) -> Result<RemoteFile> {
        let address = self.address(&format!("/{}/resolve/{commit}/{name}", self.repository));
        let (tag, is_hubs_tag, bytes) = retry(self.retry_limit, || {
            // The hub redirects a large file to a storage host, and gives its hash and size in the
            // redirect. The storage host's own ETag is another kind of hash.
            let mut linked_tag = None;
            let response =
                self.transport.send(&RequestOptions::metadata(Method::HEAD), &address, |hop| {
                    linked_tag = linked_tag.take().or_else(|| entity_tag(hop, "x-linked-etag"));
                    hop.header("x-linked-size").is_some()
                })?;
            let linked_tag = linked_tag.or_else(|| entity_tag(&response, "x-linked-etag"));
            let is_hubs_tag = linked_tag.is_some()
                || response.header("x-repo-commit").is_some()
                || response.from.stands_for(&self.transport.endpoint);
            let size = response.header("x-linked-size").or(response.header("content-length"));
            let bytes = match size.and_then(|size| size.parse().ok()).filter(|&size| size > 0) {
                Some(bytes) => bytes,
                None => self.measure(&address)?,
            };
            Ok((linked_tag.or_else(|| entity_tag(&response, "etag")), is_hubs_tag, bytes))
        })?;
        // The hub's ETag is the SHA-256 of a large file, or the Git id of a small one. Any other
        // ETag may be unfit for a file name or shared by several files, so it is hashed with the
        // name.
        let is_hash = |tag: &&String| {
            matches!(tag.len(), 40 | 64) && tag.bytes().all(|byte| byte.is_ascii_hexdigit())
        };
        let hash = tag.as_ref().filter(is_hash).map(|tag| tag.to_lowercase());
        let sha256 = hash.clone().filter(|hash| is_hubs_tag && hash.len() == 64);
        let blob = hash.unwrap_or_else(|| {
            hex(&Sha256::digest(format!("{name} {}", tag.as_deref().unwrap_or(commit)))[..20])
        });
        Ok(RemoteFile { name: name.to_owned(), address, blob, sha256, bytes })
    }

    /// Finds a file's size with GET, for a mirror that gives none in answer to HEAD.
    fn measure(&self, address: &Address) -> Result<u64> {
        let Response { from, http } =
            self.transport.send(&RequestOptions::content(0), address, |_| false)?;
        match http.body().content_length() {
            Some(bytes) => Ok(bytes),
            None => io::copy(&mut http.into_body().into_reader(), &mut io::sink())
                .map_err(|error| broke_off(&from, &error).into()),
        }
    }

    pub fn stream<'a>(&'a self, file: &'a RemoteFile, offset: u64) -> Stream<'a> {
        Stream { client: self, file, offset, body: None }
    }

    fn address(&self, path: &str) -> Address {
        self.transport.endpoint.below(&utf8_percent_encode(path, ESCAPED).to_string())
    }
}

fn entity_tag(response: &Response, header: &str) -> Option<String> {
    Some(response.header(header)?.trim_start_matches("W/").trim_matches('"').to_owned())
}

fn broke_off(from: &Address, error: &dyn std::error::Error) -> Transient {
    Transient::new(format!("the answer from {from} broke off: {error}"))
}

pub fn hex(bytes: &[u8]) -> String {
    bytes.iter().map(|byte| format!("{byte:02x}")).collect()
}

/// A file's bytes from some offset on. When a connection breaks, a new one asks for the rest with a
/// `Range` header, so the reader sees one unbroken stream.
pub struct Stream<'a> {
    client: &'a Client<'a>,
    file: &'a RemoteFile,
    offset: u64,
    body: Option<BodyReader<'static>>,
}

impl Stream<'_> {
    fn connect(&self) -> Result<(Address, BodyReader<'static>)> {
        let (offset, bytes) = (self.offset, self.file.bytes);
        let response = self.client.transport.send(
            &RequestOptions::content(offset),
            &self.file.address,
            |_| false,
        )?;
        let range = response.header("content-range").and_then(|range| {
            range.trim_start_matches("bytes").split_once('-')?.0.trim().parse().ok()
        });
        let is_partial = response.status() == 206;
        let start = if is_partial { range.unwrap_or(offset) } else { 0 };
        let Response { from, http } = response;
        let is_whole = http.body().content_length().is_none_or(|length| length == bytes);
        ensure!(
            start <= offset && (is_partial || is_whole),
            Transient::new(format!("{from} sent something other than the file's {bytes} bytes"))
        );
        let mut body = http.into_body().into_reader();
        if start < offset {
            tracing::warn!("{from} cannot resume, and sends the file from its start");
            io::copy(&mut (&mut body).take(offset - start), &mut io::sink())
                .map_err(|error| broke_off(&from, &error))?;
        }
        Ok((from, body))
    }

    fn receive(&mut self, buffer: &mut [u8]) -> Result<usize> {
        // A connection that has delivered bytes is replaced without a pause when it fails, and the
        // retry limit starts anew.
        if let Some(body) = &mut self.body
            && let Ok(count @ 1..) = body.read(buffer)
        {
            return Ok(count);
        }
        self.body = None;
        retry(self.client.retry_limit, || {
            let (from, mut body) = self.connect()?;
            body.read_exact(&mut buffer[..1]).map_err(|error| broke_off(&from, &error))?;
            self.body = Some(body);
            Ok(1)
        })
    }
}

impl Read for Stream<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let wanted = self.file.bytes.saturating_sub(self.offset).min(buffer.len() as u64) as usize;
        if wanted == 0 {
            return Ok(0);
        }
        let count = self.receive(&mut buffer[..wanted]).map_err(io::Error::other)?;
        self.offset += count as u64;
        Ok(count)
    }
}
