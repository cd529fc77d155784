//! API keys. Each key is a tenant, and learns nothing of the requests of another.

use std::{
    hash::{BuildHasher, RandomState},
    sync::{Arc, LazyLock, PoisonError, RwLock},
};

use axum::{
    Extension,
    extract::{Request, State},
    http::{Extensions, HeaderValue, StatusCode, header},
    middleware::Next,
    response::{IntoResponse, Response},
};
use base64::{Engine, engine::general_purpose::STANDARD};
use serde_json::json;
use sha2::{Digest, Sha256};
use subtle::ConstantTimeEq;

use super::error::ApiError;
use crate::engine::Tenant;

/// With it, the parent of several models tells a child who the caller is.
pub const PARENT_HEADER: &str = "x-xingserve-caller";
const MAX_NAME_CHARS: usize = 64;
/// A key with fewer bytes may be a word, or something else that a search would find.
const STRONG_KEY_BYTES: usize = 24;

/// What the log and the metrics call a key. Several keys may have the same name.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
pub struct KeyName(pub Arc<str>);

impl KeyName {
    /// For a key that was given no name. Whoever reads the digest could test guesses against it, so
    /// that of a short key also depends on a secret of this process.
    fn digest_of(key: &[u8]) -> Self {
        static SECRET: LazyLock<RandomState> = LazyLock::new(RandomState::new);
        let salt = if key.len() < STRONG_KEY_BYTES { SECRET.hash_one(key) } else { 0 };
        let digest = Sha256::new_with_prefix("key name").chain_update(salt.to_le_bytes());
        let digest = digest.chain_update(key).finalize();
        let digits = String::from_iter(digest[..4].iter().map(|byte| format!("{byte:02x}")));
        Self(format!("key-{digits}").into())
    }
}

pub struct ApiKey {
    /// SHA-256, so that a comparison takes the same time whatever a key's length.
    digest: [u8; 32],
    name: KeyName,
}

impl ApiKey {
    /// `name` may be empty.
    pub fn new(key: &str, name: &str) -> Self {
        let name = match name {
            "" => KeyName::digest_of(key.as_bytes()),
            name => KeyName(String::from_iter(name.chars().take(MAX_NAME_CHARS)).into()),
        };
        Self { digest: Sha256::digest(key).into(), name }
    }
}

/// The keys in force. Whether a key is needed at all is settled at the start, so no later change of
/// the keys can open the server.
#[derive(Clone)]
pub struct ApiKeys {
    are_required: bool,
    keys: Arc<RwLock<Arc<[ApiKey]>>>,
    /// Whether the only key is the parent's secret.
    is_child: bool,
}

impl ApiKeys {
    /// If there are no keys, any request is let in.
    pub fn new(keys: Vec<ApiKey>) -> Self {
        Self {
            are_required: !keys.is_empty(),
            keys: Arc::new(RwLock::new(keys.into())),
            is_child: false,
        }
    }

    /// Lets in only the parent, and believes what it says of each caller.
    pub fn of_child(secret: &str) -> Self {
        Self { is_child: true, ..Self::new(vec![ApiKey::new(secret, "parent")]) }
    }

    pub fn are_required(&self) -> bool {
        self.are_required
    }

    /// Requests that were already let in go on.
    pub fn replace(&self, keys: Vec<ApiKey>) {
        *self.keys.write().unwrap_or_else(PoisonError::into_inner) = keys.into();
    }

    pub fn names(&self) -> Vec<KeyName> {
        self.current().iter().filter(|_| !self.is_child).map(|key| key.name.clone()).collect()
    }

    fn current(&self) -> Arc<[ApiKey]> {
        Arc::clone(&self.keys.read().unwrap_or_else(PoisonError::into_inner))
    }

    /// Compares with every key, so that the time does not tell which one matched.
    fn identify(&self, given: &[u8]) -> Option<(Tenant, KeyName)> {
        let (given, keys) = (Sha256::digest(given), self.current());
        let matching = Vec::from_iter(keys.iter().filter(|key| key.digest.ct_eq(&given).into()));
        matching.first().map(|key| (Tenant(key.digest), key.name.clone()))
    }
}

/// Refuses a request that has no valid key, and gives any other its `Tenant` and its `KeyName` as
/// extensions. A refusal carries the digest of the wrong key as its `KeyName`, for the log.
pub async fn check_key(State(keys): State<ApiKeys>, mut request: Request, next: Next) -> Response {
    let mut tenant = Tenant::default();
    if keys.is_child {
        let Some((known, name)) = vouched_for(&keys, &request) else {
            return ApiError::new(StatusCode::UNAUTHORIZED, "use the server's main port")
                .into_response();
        };
        tenant = known;
        name.map(|name| request.extensions_mut().insert(KeyName(name.into())));
    } else if keys.are_required {
        let header = |name: &str| request.headers().get(name).map(HeaderValue::as_bytes);
        let bearer = header(header::AUTHORIZATION.as_str())
            .and_then(|value| value.split_at_checked("bearer ".len()))
            .filter(|(scheme, _)| scheme.eq_ignore_ascii_case(b"bearer "));
        let given = [bearer.map(|(_, key)| key), header("x-api-key")];
        let given = || given.into_iter().flatten().map(<[u8]>::trim_ascii);
        let Some((known, name)) = given().find_map(|key| keys.identify(key)) else {
            let name = given().find(|key| !key.is_empty()).map(KeyName::digest_of);
            let error = ApiError::new(StatusCode::UNAUTHORIZED, "the API key is missing or wrong");
            return (name.map(Extension), error).into_response();
        };
        tenant = known;
        request.extensions_mut().insert(name);
    }
    request.extensions_mut().insert(tenant);
    next.run(request).await
}

/// The value of `PARENT_HEADER` for a request that has passed `check_key`.
pub fn vouch(secret: &str, extensions: &Extensions) -> String {
    let (tenant, name) =
        (extensions.get::<Tenant>().copied().unwrap_or_default(), extensions.get::<KeyName>());
    STANDARD.encode(json!([secret, tenant.0, name.map(|name| &*name.0)]).to_string())
}

fn vouched_for(keys: &ApiKeys, request: &Request) -> Option<(Tenant, Option<String>)> {
    let json = STANDARD.decode(request.headers().get(PARENT_HEADER)?).ok()?;
    let (secret, tenant, name): (String, _, _) = serde_json::from_slice(&json).ok()?;
    keys.identify(secret.as_bytes()).map(|_| (Tenant(tenant), name))
}
