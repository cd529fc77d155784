//! The fields of `/infill`, and the `suffix` of a completion.

use serde::Deserialize;
use utoipa::ToSchema;

use super::{body::Body, prompts::for_prompt};
use crate::{
    api::{
        http::error::{ApiError, require},
        service::Service,
    },
    engine::Prompt,
    text::{Encoding, Gap, Infill, InfillBudget},
};

pub const NO_INFILL: &str = "this model's vocabulary has no tokens for infill (FIM)";
const MAX_FILES: usize = 1024;

#[derive(Deserialize, ToSchema)]
pub struct InfillFields {
    /// The code before the cursor's line.
    input_prefix: String,
    /// The cursor's line, up to the cursor.
    #[serde(default)]
    prompt: String,
    input_suffix: String,
    /// Snippets from other files.
    #[serde(default)]
    input_extra: Vec<Snippet>,
}

#[derive(Deserialize, ToSchema)]
struct Snippet {
    filename: Option<String>,
    text: String,
}

pub(super) fn around_cursor(
    service: &Service,
    infill: &Infill,
    body: &Body,
) -> Result<Prompt, ApiError> {
    let InfillFields { input_prefix, prompt, input_suffix, input_extra } = &body.read()?;
    require(
        input_extra.len() <= MAX_FILES,
        "input_extra",
        format!("at most {MAX_FILES} are allowed"),
    )?;
    let files = Vec::from_iter(
        input_extra.iter().map(|file| (file.filename.as_deref().unwrap_or("tmp"), &*file.text)),
    );
    let bytes: usize = files.iter().map(|(name, text)| name.len() + text.len()).sum();
    service.check_prompt_size(
        "input_prefix",
        bytes + input_prefix.len() + prompt.len() + input_suffix.len(),
    )?;
    let (context, batch) = (service.limits.context, service.defaults.infill_tokens);
    // In llama-server's arithmetic, no limit on the output is a limit of -1.
    let other_files = match service.defaults.max_tokens {
        usize::MAX => (context + 2).saturating_sub(batch),
        most => context.saturating_sub(batch).saturating_sub(most.saturating_mul(2)),
    };
    let gap = Gap { prefix: input_prefix, line: prompt, suffix: input_suffix };
    let tokens =
        infill.within(InfillBudget { batch: batch.min(context), other_files }, gap, &files);
    service.prompt_from_tokens(
        "input_prefix",
        tokens.map_err(|error| ApiError::invalid("input_prefix", error))?,
    )
}

pub(super) fn before_suffix(
    service: &Service,
    infill: &Infill,
    body: &Body,
    suffix: &str,
) -> Result<Prompt, ApiError> {
    let prefix = match body.at("prompt").as_array().map(Vec::as_slice) {
        Some([only]) => only.as_str(),
        _ => body.at("prompt").as_str(),
    };
    let prefix = prefix
        .ok_or_else(|| ApiError::invalid("prompt", "with a suffix, it must be one string"))?;
    let how = for_prompt(service, Encoding { parse_special: false, ..Encoding::VERBATIM });
    let (prefix, suffix) =
        (service.encode("prompt", prefix, how)?, service.encode("suffix", suffix, how)?);
    service.prompt_from_tokens("prompt", infill.whole(&prefix, &suffix))
}
