//! The `logit_bias` field, in OpenAI's form and in llama-server's.

use std::collections::BTreeMap;

use serde::Deserialize;
use serde_json::Value;
use utoipa::ToSchema;

use crate::{
    api::{
        http::error::{ApiError, require},
        service::Service,
    },
    text::Encoding,
    token::TokenId,
};

const FIELD: &str = "logit_bias";
/// For all the tokens that are given as text, together.
const MAX_TEXT_BYTES: usize = 1 << 20;

/// A token is an id or text; a bias is a number, or `false` for a ban.
#[derive(Deserialize, ToSchema)]
#[serde(untagged, expecting = "expected an object of token: bias, or an array of [token, bias]")]
pub enum LogitBias {
    Object(BTreeMap<String, Value>),
    Pairs(Vec<[Value; 2]>),
}

impl LogitBias {
    /// The bias of each token. Text stands for all of its tokens, and an id outside the vocabulary is
    /// skipped.
    pub fn resolve(&self, service: &Service) -> Result<Vec<(TokenId, f32)>, ApiError> {
        let as_token =
            |key: &String| key.parse::<i64>().map_or_else(|_| Value::from(&**key), Value::from);
        let pairs: Vec<(Value, &Value)> = match self {
            Self::Object(map) => map.iter().map(|(key, bias)| (as_token(key), bias)).collect(),
            Self::Pairs(pairs) => pairs.iter().map(|[token, bias]| (token.clone(), bias)).collect(),
        };
        let text_bytes: usize =
            pairs.iter().filter_map(|(token, _)| token.as_str()).map(str::len).sum();
        let problem = format!("at most {MAX_TEXT_BYTES} bytes of text are allowed");
        require(text_bytes <= MAX_TEXT_BYTES, FIELD, problem)?;
        // Summed here, so that the sampler's work is bounded by the vocabulary.
        let mut sums = BTreeMap::new();
        for (token, bias) in pairs {
            let bias = if bias == false { Some(f64::NEG_INFINITY) } else { bias.as_f64() };
            let bias =
                bias.ok_or_else(|| ApiError::invalid(FIELD, "a bias must be a number or false"))?;
            let tokens = match (token.as_str(), token.as_i64()) {
                (Some(text), _) => service.encode(FIELD, text, Encoding::VERBATIM)?,
                (_, Some(id)) => Vec::from_iter(u32::try_from(id).map(TokenId)),
                _ => return Err(ApiError::invalid(FIELD, "a token must be an id or text")),
            };
            for token in
                tokens.into_iter().filter(|token| token.index() < service.limits.vocabulary)
            {
                *sums.entry(token).or_default() += bias as f32;
            }
        }
        Ok(sums.into_iter().collect())
    }
}
