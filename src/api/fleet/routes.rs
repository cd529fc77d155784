//! The routes that are about all models: their list, loading and unloading, and the metrics.

use std::{collections::BTreeMap, sync::Arc};

use axum::{
    Extension, Json,
    extract::{
        Path, Query, Request, State,
        rejection::{PathRejection, QueryRejection},
    },
    http::header,
    response::IntoResponse,
};
use futures_util::future::join_all;
use prometheus_client::{
    encoding::prometheus_text::{CONTENT_TYPE, encode},
    metrics::{family::Family, gauge::Gauge},
    registry::Registry,
};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use utoipa::ToSchema;

use super::{
    forward::{Choice, Fleet},
    pool::{Offer, Status},
    proxy,
};
use crate::{
    api::{
        http::error::ApiError,
        request::body::Body,
        telemetry::{
            process,
            traffic::{Traffic, label_value},
        },
    },
    engine::Tenant,
};

/// A loaded model has all the fields that its own server lists.
fn listing(fleet: &Fleet, model: usize) -> Value {
    let Offer { name, aliases, task, .. } = &fleet.pool.offers[model];
    let mut listing = json!({
        "id": name, "object": "model", "created": 0, "owned_by": "xingserve", "task": task,
        "type": "model", "display_name": name, "created_at": "1970-01-01T00:00:00Z",
    });
    listing["status"] = match fleet.pool.status(model) {
        Status::Unloaded(None) => json!({"value": "unloaded"}),
        Status::Unloaded(Some(reason)) => {
            json!({"value": "unloaded", "failed": true, "error": reason})
        }
        Status::Loading => json!({"value": "loading"}),
        Status::Loaded(address) => {
            listing = address.listing.clone();
            json!({"value": "loaded"})
        }
    };
    listing["aliases"] = json!(aliases);
    listing
}

pub async fn models(State(fleet): State<Arc<Fleet>>) -> Json<Value> {
    let data = Vec::from_iter((0..fleet.pool.offers.len()).map(|model| listing(&fleet, model)));
    let [first_id, last_id] = [data.first(), data.last()].map(|model| Some(&model?["id"]));
    Json(
        json!({"object": "list", "data": data, "has_more": false, "first_id": first_id, "last_id": last_id}),
    )
}

pub async fn model(
    State(fleet): State<Arc<Fleet>>,
    name: Result<Path<String>, PathRejection>,
) -> Result<Json<Value>, ApiError> {
    let model = fleet.find(name.ok().as_deref().map(String::as_str))?;
    Ok(Json(listing(&fleet, model)))
}

#[derive(Deserialize, ToSchema)]
pub struct ModelField {
    model: String,
}

#[derive(Serialize, ToSchema)]
pub struct Success {
    success: bool,
}

/// Load one of several models, and wait until it is ready
#[utoipa::path(post, path = "/models/load", request_body = ModelField, responses((status = OK, body = Success)))]
pub async fn load(
    State(fleet): State<Arc<Fleet>>,
    Extension(tenant): Extension<Tenant>,
    body: Body,
) -> Result<Json<Success>, ApiError> {
    let (model, _place) = (named(&fleet, body)?, fleet.queue.enter(tenant, 1)?);
    fleet.load(model).await.map(|_| Json(Success { success: true }))
}

/// Unload one of several models, once it has answered its requests
#[utoipa::path(post, path = "/models/unload", request_body = ModelField, responses((status = OK, body = Success)))]
pub async fn unload(
    State(fleet): State<Arc<Fleet>>,
    body: Body,
) -> Result<Json<Success>, ApiError> {
    let model = named(&fleet, body)?;
    fleet.require_running(model)?;
    fleet.pool.unload(model).await;
    Ok(Json(Success { success: true }))
}

/// Takes the body, so that its turn at being parsed ends before the wait.
fn named(fleet: &Fleet, body: Body) -> Result<usize, ApiError> {
    fleet.find(Some(&body.read::<ModelField>()?.model))
}

/// This process's series and those of each loaded model, or of the one in `?model=`. It neither loads a
/// model nor counts as using one.
pub async fn metrics(
    State(fleet): State<Arc<Fleet>>,
    Extension(traffic): Extension<Arc<Traffic>>,
    query: Result<Query<Choice>, QueryRejection>,
    request: Request,
) -> Result<impl IntoResponse, ApiError> {
    let only = query?.0.model.map(|name| fleet.find(Some(&name))).transpose()?;
    let (head, loaded) = (request.into_parts().0, Family::<[(&str, String); 1], Gauge>::default());
    let mut addresses = Vec::new();
    for (model, offer) in
        fleet.pool.offers.iter().enumerate().filter(|(i, _)| only.is_none_or(|only| only == *i))
    {
        let gauge = loaded.get_or_create(&[("model_name", label_value(&offer.name))]);
        if let Status::Loaded(address) = fleet.pool.status(model) {
            gauge.set(1);
            addresses.push(address);
        }
    }
    let mut own = String::new();
    {
        let mut registry = Registry::default();
        registry.register("xingserve_model_loaded", "Whether the model is loaded", loaded);
        traffic.register(&mut registry, None);
        process::register(&mut registry);
        encode(&mut own, &registry).map_err(ApiError::internal)?;
    }
    let head = &head;
    let scrapes = addresses.iter().map(|address| async move {
        let reply = proxy::send(address, head, Vec::new())
            .await
            .ok()
            .filter(|reply| reply.status().is_success())?;
        String::from_utf8(axum::body::to_bytes(reply.into_body(), usize::MAX).await.ok()?.into())
            .ok()
    });
    let texts = Vec::from_iter(join_all(scrapes).await.into_iter().flatten().chain([own]));
    Ok(([(header::CONTENT_TYPE, CONTENT_TYPE)], merge(&texts)))
}

/// In Prometheus's format, all series of a family must follow its one description.
fn merge(texts: &[String]) -> String {
    let (mut families, mut family) = (BTreeMap::<&str, Vec<&str>>::new(), "");
    for line in texts.iter().flat_map(|text| text.split_inclusive('\n')) {
        family =
            line.strip_prefix("# HELP ").and_then(|rest| rest.split(' ').next()).unwrap_or(family);
        let lines = families.entry(family).or_default();
        if !line.starts_with('#') || !lines.contains(&line) {
            lines.push(line);
        }
    }
    families.into_values().flatten().collect()
}
