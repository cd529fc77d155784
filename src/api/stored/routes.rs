//! Getting and deleting a stored response, and listing its input.

use std::sync::Arc;

use axum::{
    Json,
    extract::{FromRequestParts, Path, Query, rejection::QueryRejection},
    http::{StatusCode, request::Parts},
};
use serde::{Deserialize, Serialize};
use serde_json::{Value, value::RawValue};
use utoipa::{IntoParams, ToSchema};

use super::{link::WHY_MISSING, record::Record, store::ResponseStore};
use crate::{
    api::http::{
        blocking::off_thread,
        error::{ApiError, require},
    },
    engine::Tenant,
};

const DEFAULT_LIMIT: usize = 20;
const MAX_LIMIT: usize = 100;

/// An extractor of the caller's response with the path's id.
pub struct Stored(Arc<Record>, Arc<ResponseStore>);

impl FromRequestParts<Arc<ResponseStore>> for Stored {
    type Rejection = ApiError;

    async fn from_request_parts(
        parts: &mut Parts,
        store: &Arc<ResponseStore>,
    ) -> Result<Self, ApiError> {
        let tenant = parts.extensions.get::<Tenant>().copied();
        let owner = tenant
            .ok_or_else(|| ApiError::internal("the request has not passed the key check"))?
            .into();
        let id =
            Path::<String>::from_request_parts(parts, &()).await.map(|id| id.0).unwrap_or_default();
        let store = Arc::clone(store);
        off_thread(move || match store.get(&owner, &id) {
            Some(record) => Ok(Self(record, store)),
            None => Err(ApiError::new(
                StatusCode::NOT_FOUND,
                format!("there is no response {id:.80}; {WHY_MISSING}"),
            )),
        })
        .await?
    }
}

#[derive(Deserialize)]
pub struct Retrieval {
    #[serde(default)]
    stream: bool,
}

/// Get a stored response
#[utoipa::path(get, path = "/v1/responses/{id}", params(("id" = String, Path)), responses((status = OK, body = Object)))]
pub async fn get_response(
    Stored(record, _): Stored,
    query: Result<Query<Retrieval>, QueryRejection>,
) -> Result<Json<Box<RawValue>>, ApiError> {
    require(!query?.stream, "stream", "a stored response cannot be streamed again")?;
    Ok(Json(record.response.clone()))
}

#[derive(Serialize, ToSchema)]
pub struct Deletion {
    id: String,
    object: &'static str,
    deleted: bool,
}

/// Delete a stored response
#[utoipa::path(delete, path = "/v1/responses/{id}", params(("id" = String, Path)), responses((status = OK, body = Deletion)))]
pub async fn delete_response(Stored(record, store): Stored) -> Result<Json<Deletion>, ApiError> {
    let id = record.id.clone();
    let removed = off_thread(move || store.remove(&record)).await?;
    removed.map_err(|error| {
        ApiError::internal(format!("cannot remove the response's file: {error}"))
    })?;
    Ok(Json(Deletion { id, object: "response", deleted: true }))
}

#[derive(Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
pub struct Paging {
    /// The id of the item after which the page starts.
    after: Option<String>,
    /// From 1 to 100; by default 20.
    limit: Option<usize>,
    /// `asc`, or by default `desc`.
    order: Option<String>,
}

#[derive(Serialize, ToSchema)]
pub struct ItemList {
    object: &'static str,
    data: Vec<Value>,
    first_id: Option<Value>,
    last_id: Option<Value>,
    has_more: bool,
}

/// List a stored response's input, earlier turns included
#[utoipa::path(get, path = "/v1/responses/{id}/input_items", params(("id" = String, Path), Paging), responses((status = OK, body = ItemList)))]
pub async fn list_input(
    Stored(record, _): Stored,
    query: Result<Query<Paging>, QueryRejection>,
) -> Result<Json<ItemList>, ApiError> {
    let Query(Paging { after, limit, order }) = query?;
    let (limit, order) = (limit.unwrap_or(DEFAULT_LIMIT), order.as_deref().unwrap_or("desc"));
    require(
        (1..=MAX_LIMIT).contains(&limit),
        "limit",
        format!("must be between 1 and {MAX_LIMIT}"),
    )?;
    require(["asc", "desc"].contains(&order), "order", "must be asc or desc")?;
    let mut data = off_thread(move || record.listed_input()).await?;
    if order == "desc" {
        data.reverse();
    }
    if let Some(after) = after {
        // An item may have been sent twice. Going on from its last place always ends.
        let place = data.iter().rposition(|item| item["id"] == after);
        data.drain(
            ..=place.ok_or_else(|| ApiError::invalid("after", "the input has no such item"))?,
        );
    }
    let has_more = data.len() > limit;
    data.truncate(limit);
    let [first_id, last_id] = [data.first(), data.last()].map(|item| Some(item?["id"].clone()));
    Ok(Json(ItemList { object: "list", data, first_id, last_id, has_more }))
}
