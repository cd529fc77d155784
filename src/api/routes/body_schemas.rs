//! The whole bodies of the generating routes, for the OpenAPI document only. At run time each group
//! of fields is read by itself.

use utoipa::ToSchema;

use crate::{
    api::request::{
        constraint::ConstraintFields, generation_fields::GenerationFields,
        reasoning::ReasoningFields,
    },
    sampler_fields::SamplerFields,
};

/// The groups of fields that a generating route reads from its body.
#[derive(ToSchema)]
#[expect(dead_code, reason = "it is only described; `Body` reads each group by itself")]
pub struct GenerationRequest<Own, Input> {
    #[serde(flatten)]
    input: Input,
    #[serde(flatten)]
    own: Own,
    #[serde(flatten)]
    generation: GenerationFields,
    #[serde(flatten)]
    sampler: SamplerFields,
    #[serde(flatten)]
    constraint: ConstraintFields,
}

/// The same with the fields on reasoning, for Responses and Messages.
pub type ChatInputRequest<Input> = GenerationRequest<ReasoningFields, Input>;

/// The same for chat completions, which has fields of its own as well.
#[derive(ToSchema)]
#[expect(dead_code, reason = "it is only described")]
pub struct ChatRequest<Own, Input> {
    #[serde(flatten)]
    #[schema(inline)]
    rest: GenerationRequest<Own, Input>,
    #[serde(flatten)]
    reasoning: ReasoningFields,
}
