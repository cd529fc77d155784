//! `POST /v1/rerank`, in the form of Jina and Cohere, or with `texts` in that of Text Embeddings Inference.

use axum::Json;
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use super::embeddings::InputUsage;
use crate::{
    api::{
        embedding,
        generation::Caller,
        http::error::ApiError,
        lifecycle::Ready,
        request::{
            body::Body,
            embedding_inputs::{InputReader, check_count},
        },
    },
    text::Encoding,
};

/// A separator that a document spells out stays text.
const TEXT: Encoding = Encoding { parse_special: false, ..Encoding::VERBATIM };

#[derive(Deserialize, ToSchema)]
pub struct RerankFields {
    query: Document,
    documents: Option<Vec<Document>>,
    /// In place of `documents`, for a reply that is a bare list.
    texts: Option<Vec<Document>>,
    /// How many of the best to return; by default all.
    top_n: Option<usize>,
    /// Whether results repeat their `documents`; by default true.
    return_documents: Option<bool>,
    /// The same for `texts`; by default false.
    return_text: Option<bool>,
}

#[derive(Deserialize, Serialize, ToSchema)]
#[serde(untagged, expecting = "expected a string, or an object with a text")]
enum Document {
    Text(String),
    Object { text: String },
}

impl Document {
    fn text(&self) -> &str {
        let (Self::Text(text) | Self::Object { text }) = self;
        text
    }
}

/// The best result comes first.
#[derive(Serialize, ToSchema)]
#[serde(untagged)]
pub enum Ranking {
    Documents {
        model: String,
        object: &'static str,
        usage: InputUsage,
        results: Vec<RankedDocument>,
    },
    Texts(Vec<RankedText>),
}

#[derive(Serialize, ToSchema)]
pub struct RankedDocument {
    index: usize,
    relevance_score: f32,
    #[serde(skip_serializing_if = "Option::is_none")]
    document: Option<Document>,
}

#[derive(Serialize, ToSchema)]
pub struct RankedText {
    index: usize,
    score: f32,
    #[serde(skip_serializing_if = "Option::is_none")]
    text: Option<String>,
}

/// Rank documents by how well they answer a query
#[utoipa::path(post, path = "/v1/rerank", request_body = RerankFields, responses((status = OK, body = Ranking)))]
pub async fn rerank(ready: Ready, caller: Caller, body: Body) -> Result<Json<Ranking>, ApiError> {
    let rules = ready.0.reranking_rules()?;
    let prepared = ready.prepare(move |service| {
        let mut fields: RerankFields = body.read()?;
        let (field, documents) = match (fields.documents.take(), fields.texts.take()) {
            (Some(documents), _) => ("documents", documents),
            (None, Some(texts)) => ("texts", texts),
            (None, None) => return Err(ApiError::invalid("documents", "this field is required")),
        };
        check_count(field, documents.len())?;
        let mut reader = InputReader::new(service, rules);
        let query = reader.encode("query", fields.query.text(), TEXT)?;
        let mut pair = |field: &str, document: &str| {
            let tokens = service.tokenizer.pair(&query, &reader.encode(field, document, TEXT)?);
            reader.check(field, tokens.map_err(|error| ApiError::invalid(field, error))?)
        };
        pair("query", "")?;
        let pairs = documents
            .iter()
            .enumerate()
            .map(|(i, each)| pair(&format!("{field}[{i}]"), each.text()));
        Ok((pairs.collect::<Result<_, _>>()?, field, documents, fields))
    });
    let (pairs, field, documents, fields) = prepared.await?;
    let (scores, tally) = embedding::run(&ready.0, rules, &caller, pairs).await?;
    let mut ranked = Vec::from_iter(scores.concat().into_iter().enumerate());
    ranked.sort_by(|a, b| b.1.total_cmp(&a.1));
    ranked.truncate(fields.top_n.unwrap_or(usize::MAX));
    let text =
        |index: usize, is_wanted: bool| is_wanted.then(|| documents[index].text().to_owned());
    if field == "texts" {
        let result = |(index, score)| RankedText {
            index,
            score,
            text: text(index, fields.return_text == Some(true)),
        };
        return Ok(Json(Ranking::Texts(ranked.into_iter().map(result).collect())));
    }
    let result = |(index, relevance_score)| {
        let document = text(index, fields.return_documents != Some(false))
            .map(|text| Document::Object { text });
        RankedDocument { index, relevance_score, document }
    };
    let (model, results) = (ready.0.card.id.clone(), ranked.into_iter().map(result).collect());
    Ok(Json(Ranking::Documents { model, object: "list", usage: tally.into(), results }))
}
