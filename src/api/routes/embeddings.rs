//! `POST /v1/embeddings`, and llama-server's own `/embeddings`.

use axum::{
    Json,
    response::{IntoResponse, Response},
};
use base64::{Engine, engine::general_purpose::STANDARD};
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use crate::{
    api::{
        embedding,
        generation::Caller,
        http::{
            blocking::off_thread,
            error::{ApiError, require},
        },
        lifecycle::Ready,
        request::{
            body::Body,
            embedding_inputs::{EmbeddingInputs, InputReader},
        },
        service::EmbeddingRules,
        telemetry::tally::Tally,
    },
    pooling::{Pooling, normalize},
};

/// The numbers in a reply that has a vector for each token.
const MAX_TOKEN_VALUES: usize = 1 << 24;

#[derive(Deserialize, ToSchema)]
pub struct EmbeddingFields {
    input: Option<EmbeddingInputs>,
    /// llama-server's name for `input`.
    content: Option<EmbeddingInputs>,
    /// Keeps only the first so many values, before normalising. That suits only a model that was trained for it.
    dimensions: Option<usize>,
    #[expect(dead_code, reason = "it is read here only to be checked")]
    encoding_format: Option<EncodingFormat>,
    /// The p-norm to divide by; 2 gives unit length, and -1 leaves the vector as it is.
    embd_normalize: Option<i32>,
}

#[derive(Clone, Copy, PartialEq, Deserialize, ToSchema)]
#[serde(rename_all = "lowercase")]
enum EncodingFormat {
    Float,
    /// Of little-endian f32.
    Base64,
}

#[derive(Serialize, ToSchema)]
pub struct EmbeddingList {
    object: &'static str,
    data: Vec<EmbeddingObject>,
    model: String,
    usage: InputUsage,
}

#[derive(Serialize, ToSchema)]
struct EmbeddingObject {
    object: &'static str,
    index: usize,
    embedding: Vector,
}

#[derive(Serialize, ToSchema)]
#[serde(untagged)]
enum Vector {
    Floats(Vec<f32>),
    Base64(String),
}

#[derive(Serialize, ToSchema)]
pub struct InputUsage {
    prompt_tokens: usize,
    total_tokens: usize,
}

impl From<Tally> for InputUsage {
    fn from(Tally { prompt_tokens, .. }: Tally) -> Self {
        Self { prompt_tokens, total_tokens: prompt_tokens }
    }
}

#[derive(Serialize, ToSchema)]
pub struct NativeEmbedding {
    index: usize,
    /// One vector, or with `--pooling none` one for each token.
    embedding: Vec<Vec<f32>>,
}

/// Embed texts
#[utoipa::path(post, path = "/v1/embeddings", request_body = EmbeddingFields, responses((status = OK, body = EmbeddingList)))]
pub async fn embed(ready: Ready, caller: Caller, body: Body) -> Result<Response, ApiError> {
    let rules = ready.0.embedding_rules()?;
    require(rules.pooling != Pooling::None, "model", "with --pooling none, use /embeddings")?;
    let (is_base64, model) = (body.at("encoding_format") == "base64", ready.0.card.id.clone());
    let (vectors, tally) = vectors(&ready, rules, &caller, body).await?;
    off_thread(move || {
        let object = |(index, vector): (usize, Vec<f32>)| {
            let embedding = match is_base64 {
                true => Vector::Base64(STANDARD.encode(bytemuck::cast_slice::<_, u8>(&vector))),
                false => Vector::Floats(vector),
            };
            EmbeddingObject { object: "embedding", index, embedding }
        };
        let data = vectors.into_iter().flatten().enumerate().map(object).collect();
        Json(EmbeddingList { object: "list", data, model, usage: tally.into() }).into_response()
    })
    .await
}

/// Embed texts, in llama-server's form
#[utoipa::path(post, path = "/embeddings", request_body = EmbeddingFields, responses((status = OK, body = [NativeEmbedding])))]
pub async fn embed_natively(
    ready: Ready,
    caller: Caller,
    body: Body,
) -> Result<Response, ApiError> {
    let (vectors, _) = vectors(&ready, ready.0.embedding_rules()?, &caller, body).await?;
    let objects = vectors
        .into_iter()
        .enumerate()
        .map(|(index, embedding)| NativeEmbedding { index, embedding });
    off_thread(move || Json(Vec::from_iter(objects)).into_response()).await
}

/// For each input, its one vector or those of its tokens.
async fn vectors(
    ready: &Ready,
    rules: EmbeddingRules,
    caller: &Caller,
    body: Body,
) -> Result<(Vec<Vec<Vec<f32>>>, Tally), ApiError> {
    let (width, is_pooled) = (rules.width, rules.pooling != Pooling::None);
    let prepared = ready.prepare(move |service| {
        let fields: EmbeddingFields = body.read()?;
        let dimensions = fields.dimensions.unwrap_or(width);
        require(
            (1..=width).contains(&dimensions),
            "dimensions",
            format!("must be between 1 and {width}"),
        )?;
        require(
            body.get("truncate_prompt_tokens").is_none(),
            "truncate_prompt_tokens",
            "an input is never cut; split it",
        )?;
        let (field, inputs) = match (fields.input, fields.content) {
            (Some(inputs), _) => ("input", inputs),
            (None, Some(inputs)) => ("content", inputs),
            (None, None) => return Err(ApiError::invalid("input", "this field is required")),
        };
        let inputs = InputReader::new(service, rules).read_all(field, inputs)?;
        let values = width * inputs.iter().map(|input| input.tokens.len()).sum::<usize>();
        require(
            is_pooled || values <= MAX_TOKEN_VALUES,
            field,
            "the reply would be too large; split the request",
        )?;
        Ok((inputs, dimensions, fields.embd_normalize.unwrap_or(rules.norm)))
    });
    let (inputs, dimensions, norm) = prepared.await?;
    let (results, tally) = embedding::run(&ready.0, rules, caller, inputs).await?;
    let finish = move |vector: &[f32]| {
        let mut vector = vector[..dimensions].to_vec();
        if is_pooled {
            normalize(&mut vector, norm);
        }
        vector
    };
    let finished =
        results.into_iter().map(move |values| values.chunks(width).map(finish).collect());
    Ok((off_thread(|| finished.collect()).await?, tally))
}
