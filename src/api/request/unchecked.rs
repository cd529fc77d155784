//! The protocol-neutral form to which a route translates its own fields. No limit has been applied
//! to it yet.
//!
//! Fields that read the same on every route, such as `max_tokens` or `temperature`, need no
//! translation and are not here. Validation takes them from the body.

use crate::text::ChatInput;

pub struct UncheckedRequest {
    pub input: RequestInput,
    pub logprobs: UncheckedLogprobs,
    /// False for a protocol whose reply has no list of choices. `n` then has no effect.
    pub has_choices: bool,
    /// Gives a delta for each step of the prefill too, whatever the request says.
    pub reports_progress: bool,
    /// Leaves the reasoning in the content, with its tags.
    pub inlines_reasoning: bool,
    /// If true, the frequency and presence penalties look back over `repeat_last_n` tokens even
    /// when that is only a default, as in llama-server. If false, they count the whole output, as
    /// at OpenAI, unless the user has set `repeat_last_n`.
    pub shares_penalty_window: bool,
    /// The reply repeats each prompt, with its log-probabilities if those are on.
    pub echoes_prompts: bool,
    /// Text that is to follow the completion.
    pub suffix: Option<String>,
    /// Completions to generate for a prompt, of which only the best `n` would be returned.
    pub best_of: Option<usize>,
}

impl UncheckedRequest {
    pub fn new(input: RequestInput) -> Self {
        Self {
            input,
            logprobs: UncheckedLogprobs::default(),
            has_choices: true,
            reports_progress: false,
            inlines_reasoning: false,
            shares_penalty_window: false,
            echoes_prompts: false,
            suffix: None,
            best_of: None,
        }
    }
}

pub enum RequestInput {
    Chat(UncheckedChat),
    /// Those in the body's `prompt`, which get no chat template.
    RawPrompts,
    /// The code around a cursor, in the fields of `/infill`.
    Infill,
}

pub struct UncheckedChat {
    /// What the protocol calls the conversation, for errors: `messages` or `input`.
    pub field: &'static str,
    pub input: ChatInput,
    /// Applies when neither the request nor the server's flags say whether to reason. If true, the
    /// model then does not reason; if false, the chat template decides.
    pub is_reasoning_opt_in: bool,
}

#[derive(Default)]
pub struct UncheckedLogprobs {
    pub is_on: bool,
    /// How many of the likeliest tokens to report at each position.
    pub alternatives: usize,
    /// The protocol's limit on `alternatives`, and its name for them.
    pub max_alternatives: usize,
    pub field: &'static str,
    /// Reports the distribution that the sampler chain leaves, and not the model's own.
    pub after_chain: bool,
}
