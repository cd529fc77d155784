//! The routes, with a file or folder for each protocol. A route translates its wire form to the
//! common request, and the stream of deltas back to its wire form.

mod body_schemas;
pub mod chat;
pub mod completions;
pub mod embeddings;
mod envelope;
pub mod messages;
pub mod metrics;
pub mod native;
pub mod rerank;
pub mod responses;
pub mod status;
pub mod tokenize;
pub mod web_ui;
