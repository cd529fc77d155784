//! From the fields of a body to one validated request.
//!
//! A route translates its own fields to an `UncheckedRequest`, with the help of `content_parts`,
//! `role` and `tools`. `validate` checks that, along with the groups of fields that all routes share.
//! Each group has a file here, and only `validate` applies it.

pub mod body;
mod chat;
pub mod constraint;
pub mod content_parts;
pub mod embedding_inputs;
pub mod generation_fields;
pub mod infill;
mod logit_bias;
mod output_limits;
pub mod prompts;
mod raw_arguments;
pub mod reasoning;
mod reply_size;
pub mod role;
pub mod tools;
pub mod unchecked;
pub mod unsupported;
pub mod validate;
