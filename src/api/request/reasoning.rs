//! Whether the model reasons, and for how long. Clients say so in many ways, and each of those is
//! understood on every route that takes a conversation.

use serde::{Deserialize, Serialize};
use serde_json::{Map, Value, json};
use utoipa::ToSchema;

use super::body::Body;
use crate::{
    api::{
        http::error::{ApiError, require},
        service::Service,
    },
    text::ReasoningBudget,
};

const SWITCH: &str = "enable_thinking";

#[derive(Deserialize, ToSchema)]
pub struct ReasoningFields {
    /// Variables for the template, such as `enable_thinking`.
    #[serde(default)]
    chat_template_kwargs: Map<String, Value>,
    enable_thinking: Option<bool>,
    #[expect(dead_code, reason = "it is only described, and read by its path")]
    #[schema(value_type = Option<Effort>)]
    reasoning_effort: Option<Value>,
    /// Most tokens of reasoning; -1 for no limit. `thinking_budget_tokens` and
    /// `thinking_token_budget` mean the same.
    reasoning_budget_tokens: Option<i64>,
    thinking_budget_tokens: Option<i64>,
    thinking_token_budget: Option<i64>,
    /// An object with `effort`, `enabled` or `max_tokens`.
    #[serde(default)]
    reasoning: Value,
    /// Anthropic's form: a `type` of `enabled`, `adaptive` or `disabled`, and `budget_tokens`.
    #[serde(default)]
    thinking: Value,
    /// Anthropic's form: an object with `effort`.
    #[serde(default)]
    #[expect(dead_code, reason = "it is only described, and read by its path")]
    output_config: Value,
}

#[derive(Clone, Copy, PartialEq, Deserialize, Serialize, ToSchema)]
#[serde(rename_all = "lowercase")]
enum Effort {
    /// The same as giving no effort.
    #[serde(alias = "default")]
    Auto,
    None,
    Minimal,
    Low,
    Medium,
    High,
    Xhigh,
    Max,
}

impl Effort {
    fn tokens(self) -> usize {
        match self {
            Self::None => 0,
            Self::Minimal => 256,
            Self::Low => 1024,
            Self::Medium => 4096,
            Self::High => 16_384,
            Self::Auto | Self::Xhigh | Self::Max => usize::MAX,
        }
    }
}

pub(super) struct ReasoningSettings {
    /// For the chat template.
    pub variables: Map<String, Value>,
    pub budget: Option<ReasoningBudget>,
}

impl ReasoningSettings {
    /// If neither the request nor the server's flags say whether to reason, the template decides,
    /// unless reasoning `is_opt_in` on this protocol.
    pub fn read(service: &Service, body: &Body, is_opt_in: bool) -> Result<Self, ApiError> {
        let fields: ReasoningFields = body.read()?;
        let ReasoningFields { reasoning, thinking, .. } = &fields;
        let effort_at = |field: &str| {
            let effort = body.get(field).map(Effort::deserialize).transpose();
            let effort = effort.map_err(|error| ApiError::invalid(field, error))?;
            Ok::<_, ApiError>(effort.filter(|&effort| effort != Effort::Auto))
        };
        let effort = effort_at("reasoning_effort")?.or(effort_at("reasoning.effort")?);
        let is_on =
            (fields.enable_thinking.or(reasoning["enabled"].as_bool()).or(thinking.as_bool()))
                .or(thinking["type"].as_str().map(|kind| kind != "disabled"))
                .or(effort.map(|effort| effort != Effort::None));
        // Anthropic's effort sets a budget, but does not turn reasoning on or off.
        let effort = effort.or(effort_at("output_config.effort")?);

        let mut variables = service.defaults.template_variables.clone();
        if is_opt_in {
            variables.entry(SWITCH).or_insert(json!(false));
        }
        variables.extend(is_on.map(|is_on| (SWITCH.to_owned(), json!(is_on))));
        variables.extend(effort.map(|effort| ("reasoning_effort".to_owned(), json!(effort))));
        let verbosity = body.get("verbosity").or(body.get("text.verbosity"));
        variables.extend(verbosity.map(|level| ("verbosity".to_owned(), level.clone())));
        variables.extend(
            fields.chat_template_kwargs.clone().into_iter().filter(|(_, value)| !value.is_null()),
        );
        // In Jinja any string but an empty one is true, "false" included.
        require(
            variables.get(SWITCH).is_none_or(Value::is_boolean),
            "chat_template_kwargs.enable_thinking",
            "must be true or false, without quotes",
        )?;

        let budgets = [
            ("reasoning_budget_tokens", fields.reasoning_budget_tokens),
            ("thinking_budget_tokens", fields.thinking_budget_tokens),
            ("thinking_token_budget", fields.thinking_token_budget),
            ("thinking.budget_tokens", thinking["budget_tokens"].as_i64()),
            ("reasoning.max_tokens", reasoning["max_tokens"].as_i64()),
        ];
        let efforts = effort.filter(|&effort| effort != Effort::None).map(Effort::tokens);
        let rough = efforts.into_iter().chain(service.defaults.reasoning_budget).min();
        let mut budget = rough.map(ReasoningBudget::Rough);
        if let Some((field, Some(tokens))) = budgets.into_iter().find(|(_, given)| given.is_some())
        {
            require(tokens >= -1, field, "must be at least 0, or -1 for no limit")?;
            budget = tokens.try_into().ok().map(ReasoningBudget::Exact);
        }
        // Some templates open the reasoning whatever they are told, so the sampler must close it.
        if variables.get(SWITCH) == Some(&json!(false)) {
            budget = Some(ReasoningBudget::Exact(0));
        }
        Ok(Self { variables, budget })
    }
}
