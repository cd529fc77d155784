//! The OpenAPI document, generated from the routes and their wire types. The error responses that
//! all routes share are added here.

use serde_json::{Value, json};
use utoipa::{
    OpenApi,
    openapi::{
        self, Content, ObjectBuilder, Ref, RefOr, ResponseBuilder, Schema, Server, Tag, Type,
        example::ExampleBuilder,
        path::Operation,
        schema::AnyOfBuilder,
        security::{Http, HttpAuthScheme, SecurityRequirement, SecurityScheme},
    },
};

use super::{
    fleet,
    http::error::ApiError,
    routes::{
        chat, completions, embeddings,
        messages::{self, error::MessagesError},
        metrics, native, rerank, responses, status, tokenize,
    },
    stored,
};

#[derive(OpenApi)]
#[openapi(
    components(schemas(ApiError, MessagesError)),
    paths(
        chat::chat,
        chat::chat_input_tokens,
        responses::respond,
        responses::input_tokens,
        messages::create_message,
        messages::count_tokens,
        completions::complete,
        native::complete_natively,
        native::infill,
        embeddings::embed,
        embeddings::embed_natively,
        rerank::rerank,
        stored::routes::get_response,
        stored::routes::delete_response,
        stored::routes::list_input,
        fleet::routes::load,
        fleet::routes::unload,
        tokenize::tokenize,
        tokenize::detokenize,
        tokenize::tokenizer_info,
        tokenize::apply_template,
        status::health,
        status::models,
        status::model,
        status::props,
        status::model_info,
        status::slots,
        metrics::metrics,
    )
)]
struct Document;

/// The groups of `/docs`, in order, each with the starts of its paths.
const GROUPS: [(&str, &[&str]); 7] = [
    ("Chat", &["/v1/chat"]),
    ("Responses", &["/v1/responses"]),
    ("Messages", &["/v1/messages"]),
    ("Completions", &["/v1/completions", "/completion", "/infill"]),
    ("Embeddings and reranking", &["/v1/embeddings", "/embeddings", "/v1/rerank"]),
    ("Tokens", &["/tokenize", "/detokenize", "/apply-template"]),
    ("Models and status", &["/"]),
];

const MODEL_REFUSALS: [(&str, &str); 3] = [
    ("400", "The request is invalid, or past a limit"),
    ("404", "There is no such model or response"),
    ("501", "The model cannot do this"),
];
const KEY_REFUSAL: (&str, &str) = ("401", "The API key is missing or wrong");
const UNAVAILABLE: (&str, &str) = ("503", "Loading, full or shutting down; see Retry-After");
const POST_REFUSALS: [(&str, &str); 4] = [
    ("403", "A web page of another origin has sent it"),
    ("408", "The body did not arrive in time"),
    ("413", "The body is too large"),
    ("500", "The model or the server has failed"),
];

pub fn document(prefix: &str) -> openapi::OpenApi {
    let mut document = Document::openapi();
    document.servers = (!prefix.is_empty()).then(|| vec![Server::new(prefix)]);
    document.tags = Some(GROUPS.map(|(name, _)| Tag::new(name)).into());
    let components = document.components.get_or_insert_default();
    components.add_security_scheme("key", SecurityScheme::Http(Http::new(HttpAuthScheme::Bearer)));
    for (path, item) in &mut document.paths.paths {
        let error = if path.starts_with("/v1/messages") { "MessagesError" } else { "ApiError" };
        let mut refusals = vec![UNAVAILABLE];
        refusals.extend(item.post.iter().flat_map(|_| POST_REFUSALS));
        let group =
            GROUPS.iter().find(|(_, starts)| starts.iter().any(|start| path.starts_with(start)));
        for operation in [&mut item.get, &mut item.post, &mut item.delete].into_iter().flatten() {
            operation.tags = group.map(|&(name, _)| vec![name.to_owned()]);
            let mut refusals = refusals.clone();
            add_examples(path, operation);
            describe_events(operation);
            if path != "/health" {
                refusals.extend(MODEL_REFUSALS.into_iter().chain([KEY_REFUSAL]));
                // In OpenAPI, an empty security requirement makes the key optional, as it is on a
                // server that has no keys.
                let key = SecurityRequirement::new("key", [""; 0]);
                operation.security = Some(vec![key, SecurityRequirement::default()]);
            }
            for (status, description) in refusals {
                let content = Content::new(Some(Ref::from_schema_name(error)));
                let response = ResponseBuilder::new().description(description);
                let response = response.content("application/json", content).build();
                operation.responses.responses.insert(status.to_owned(), response.into());
            }
        }
    }
    document
}

/// Adds bodies that work as they are, for Swagger UI's "Try it out".
fn add_examples(path: &str, operation: &mut Operation) {
    let question = "Why is the sky blue?";
    let mut body = match path {
        "/tokenize" => json!({"content": question}),
        "/detokenize" => json!({"tokens": [300, 301]}),
        "/infill" => json!({"input_prefix": "def add(a, b):\n", "input_suffix": "\n"}),
        "/v1/embeddings" | "/embeddings" => json!({"input": question}),
        "/v1/rerank" => {
            json!({"query": question, "documents": ["Air scatters light.", "Cats purr."]})
        }
        "/models/load" | "/models/unload" => json!({"model": "my-model"}),
        "/completion" | "/v1/completions" => json!({"prompt": question}),
        "/v1/responses" | "/v1/responses/input_tokens" => json!({"input": question}),
        _ => json!({"messages": [{"role": "user", "content": question}]}),
    };
    let mut examples: Vec<(&str, Value)> = Vec::new();
    if events(operation).is_some() {
        body["max_tokens"] = json!(64);
        let mut streamed = body.clone();
        streamed["stream"] = json!(true);
        examples.push(("streamed", streamed));
    }
    examples.push(("plain", body));
    let Some(RefOr::T(request)) = &mut operation.request_body else { return };
    let Some(RefOr::T(content)) = request.content.get_mut("application/json") else { return };
    for (name, body) in examples {
        content.examples.insert(name.into(), ExampleBuilder::new().value(Some(body)).into());
    }
}

fn events(operation: &mut Operation) -> Option<&mut Content> {
    let RefOr::T(reply) = operation.responses.responses.get_mut("200")? else { return None };
    let RefOr::T(content) = reply.content.get_mut("text/event-stream")? else { return None };
    Some(content)
}

/// A route declares only the JSON of its events. This wraps that in the schema of an SSE event,
/// whose `data` is the JSON's text, an error or `[DONE]`.
fn describe_events(operation: &mut Operation) {
    let Some(events) = events(operation) else { return };
    let text = || ObjectBuilder::new().schema_type(Type::String);
    let holding = |schema: Option<RefOr<Schema>>| {
        text().content_media_type("application/json").content_schema(schema)
    };
    let data = AnyOfBuilder::new()
        .item(holding(events.schema.take()))
        .item(holding(Some(Ref::from_schema_name("ApiError").into())))
        .item(text().enum_values(Some(["[DONE]"])));
    let event = ObjectBuilder::new().property("event", text()).property("data", data);
    events.schema = Some(event.required("data").into());
}

#[cfg(test)]
mod tests {
    use std::{env, fs};

    #[test]
    fn openapi_yaml_is_up_to_date() {
        let path = concat!(env!("CARGO_MANIFEST_DIR"), "/openapi.yaml");
        let generated = super::document("").to_yaml().unwrap();
        if env::var_os("UPDATE_OPENAPI").is_some() {
            fs::write(path, &generated).unwrap();
        }
        let is_current = fs::read_to_string(path).unwrap().lines().eq(generated.lines());
        assert!(is_current, "it is stale; run UPDATE_OPENAPI=1 cargo test openapi");
    }
}
