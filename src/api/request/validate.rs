//! The one place where a request is checked. Only this file can build a [`ValidRequest`], and
//! generation takes nothing else.
//!
//! The first fault that is found is the one reported, so the order of the checks is visible to
//! clients. Cheap checks of the settings come before rendering, tokenising and compiling a grammar.

use std::{collections::BTreeSet, sync::Arc};

use axum::http::StatusCode;
use serde_json::{Value, json};

use super::{
    body::Body,
    chat, constraint,
    generation_fields::{GenerationFields, ReplyOptions},
    infill,
    output_limits::OutputLimits,
    prompts::{self, PromptField},
    reasoning::ReasoningSettings,
    reply_size::{self, ReplySize},
    unchecked::{RequestInput, UncheckedChat, UncheckedLogprobs, UncheckedRequest},
    unsupported::{self, Refusal},
};
use crate::{
    api::{
        http::error::{ApiError, require},
        service::Service,
    },
    engine::Prompt,
    sampler_fields::LayeredSettings,
    sampling::{Report, Sampler, SamplerSettings},
    text::{
        Encoding, Infill, LineLimits, OutputReader, OutputRules, StopStrings, Tokenizer,
        dry_breakers,
    },
    token::TokenId,
};

/// A request that is within every limit, with its prompts tokenised and its grammar compiled.
pub struct ValidRequest {
    prompts: Vec<Prompt>,
    /// Kept only for an echo. `None` for a prompt that came as tokens.
    prompt_texts: Vec<Option<String>>,
    max_tokens: usize,
    stop_tokens: Vec<TokenId>,
    stop_strings: StopStrings,
    line_limits: LineLimits,
    /// As the request and the defaults give them, for a reply that reports them.
    sampler: LayeredSettings,
    /// The same with the biases, bans and the like resolved to tokens.
    settings: Arc<SamplerSettings>,
    seed: u64,
    rules: OutputRules,
    shows_control_tokens: bool,
    scores_prompt: bool,
    reports_progress: bool,
    reuses_prefix: bool,
    cache_salt: String,
    reply: ReplyOptions,
}

pub struct Description {
    /// The sampler's settings and the length limit, under the names that a request uses.
    pub settings: Value,
    /// The text of each prompt's tokens, if that was asked for.
    pub prompts: Vec<String>,
}

/// Checks a request to a generating route.
///
/// `refused` has the fields that only this route refuses. `translate` turns the route's own fields
/// into the neutral form, and whatever else it returns is passed back.
pub fn validate<T>(
    service: &Service,
    body: &mut Body,
    refused: &[Refusal],
    translate: impl FnOnce(&mut Body) -> Result<(UncheckedRequest, T), ApiError>,
) -> Result<(ValidRequest, T), ApiError> {
    service.generator()?;
    unsupported::refuse(body, refused)?;
    body.fill(&service.defaults.fields);
    let (request, passed_back) = translate(body)?;
    Ok((check(service, body, request)?, passed_back))
}

/// For a route that only counts the tokens of a conversation. The fields on generation are not read.
pub fn count_chat_tokens(
    service: &Service,
    body: &mut Body,
    refused: &[Refusal],
    translate: impl FnOnce(&mut Body) -> Result<UncheckedChat, ApiError>,
) -> Result<usize, ApiError> {
    unsupported::refuse(body, refused)?;
    let chat = translate(body)?;
    let (text, encoding) = render_chat(service, body, &chat)?;
    Ok(service.encode(chat.field, &text, encoding)?.len())
}

/// For a route that only shows the prompt of a conversation: its text, and how to tokenise it.
pub fn render_chat(
    service: &Service,
    body: &Body,
    chat: &UncheckedChat,
) -> Result<(String, Encoding), ApiError> {
    let reasoning = ReasoningSettings::read(service, body, chat.is_reasoning_opt_in)?;
    chat::render(service, chat, reasoning.variables)
}

fn check(
    service: &Service,
    body: &Body,
    request: UncheckedRequest,
) -> Result<ValidRequest, ApiError> {
    let is_infill = matches!(request.input, RequestInput::Infill);
    let chat = match request.input {
        RequestInput::Chat(chat) => {
            Some((ReasoningSettings::read(service, body, chat.is_reasoning_opt_in)?, chat))
        }
        RequestInput::RawPrompts | RequestInput::Infill => None,
    };
    let mut fields: GenerationFields = body.read()?;
    let n = fields.choices_per_prompt()?;
    let n = if request.has_choices { n } else { 1 };
    let requested_tokens = fields.max_tokens()?;
    let max_tokens = requested_tokens.unwrap_or(service.defaults.max_tokens);
    let max_tokens = max_tokens.min(service.defaults.max_output_tokens);
    let sampler = choose_sampler(service, body, request.shares_penalty_window)?;
    let constraint = constraint::read(body)?;
    let suffix = request.suffix.filter(|text| !text.is_empty());
    let infill = (is_infill || suffix.is_some())
        .then(|| Infill::of(&service.tokenizer))
        .map(|infill| {
            infill.ok_or_else(|| match is_infill {
                true => ApiError::new(StatusCode::NOT_IMPLEMENTED, infill::NO_INFILL),
                false => ApiError::invalid("suffix", infill::NO_INFILL),
            })
        })
        .transpose()?;
    require(infill.is_none() || !request.echoes_prompts, "echo", "cannot go with a suffix")?;
    require(request.best_of <= Some(n), "best_of", "is not supported above n")?;
    let logprobs_field = request.logprobs.field;
    let report = check_logprobs(request.logprobs)?;

    let limits = OutputLimits { constraint, max_tokens, ignores_eos: fields.ignore_eos };
    let (prompts, prompt_texts, mut rules) = match (chat, &infill) {
        (Some((reasoning, chat)), _) => {
            let (prompt, rules) = chat::prepare(service, &chat, reasoning, &limits)?;
            prompts::check_total(prompt.tokens().len(), n)?;
            (vec![prompt], Vec::new(), rules)
        }
        (None, Some(infill)) => {
            let prompt = match &suffix {
                Some(suffix) => infill::before_suffix(service, infill, body, suffix),
                None => infill::around_cursor(service, infill, body),
            }?;
            prompts::check_total(prompt.tokens().len(), n)?;
            (vec![prompt], Vec::new(), prompts::output_rules(service, &limits)?)
        }
        (None, None) => {
            let (prompts, texts) =
                body.read::<PromptField>()?.encode(service, n)?.into_iter().unzip();
            (prompts, texts, prompts::output_rules(service, &limits)?)
        }
    };
    rules.reading.inlines_reasoning = request.inlines_reasoning;

    let (stop_strings, mut stop_tokens) = fields.take_stops(&service.tokenizer, &rules)?;
    stop_tokens.extend(infill.iter().filter(|_| !fields.ignore_eos).flat_map(Infill::end_tokens));
    let settings = resolve_tokens(service, &sampler, &fields, &stop_tokens, rules.banned_token)?;
    let (reply, scores_prompt) =
        (fields.reply_options(n), request.echoes_prompts && report.is_some());
    let size = ReplySize {
        prompts: &prompts,
        options: reply,
        echoes_prompts: request.echoes_prompts,
        alternatives: report.map(|report| report.alternatives),
        logprobs_field,
        context: service.limits.context,
    };
    let max_tokens = size.fit(max_tokens, requested_tokens.is_some())?;
    Ok(ValidRequest {
        prompts,
        prompt_texts: if request.echoes_prompts { prompt_texts } else { Vec::new() },
        max_tokens,
        stop_tokens,
        stop_strings,
        line_limits: fields.line_limits(),
        seed: sampler.seed_to_use(),
        sampler,
        settings: Arc::new(SamplerSettings { report, ..settings }),
        rules,
        shows_control_tokens: fields.skip_special_tokens == Some(false),
        scores_prompt,
        // The prompt's log-probabilities must all come in the first delta, so a request for them
        // gets no progress deltas during the prefill.
        reports_progress: (request.reports_progress || reply.shows_progress) && !scores_prompt,
        reuses_prefix: fields.cache_prompt.unwrap_or(service.defaults.reuse_prefix),
        cache_salt: fields.cache_salt,
        reply,
    })
}

/// The request's sampler fields, laid over the server's defaults.
fn choose_sampler(
    service: &Service,
    body: &Body,
    shares_penalty_window: bool,
) -> Result<LayeredSettings, ApiError> {
    let sampler = service.defaults.sampler.clone().overlay(body.read()?);
    let mut sampler = sampler.map_err(|error| ApiError::invalid(error.field, error.problem))?;
    let shares_default = shares_penalty_window && sampler.settings.repeat_last_n != usize::MAX;
    sampler.settings.counts_output_only = !sampler.is_window_chosen && !shares_default;
    Ok(sampler)
}

fn check_logprobs(logprobs: UncheckedLogprobs) -> Result<Option<Report>, ApiError> {
    let UncheckedLogprobs { is_on, alternatives, max_alternatives, field, after_chain } = logprobs;
    let problem = format!("must be at most {max_alternatives}");
    require(alternatives <= max_alternatives, field, problem)?;
    require(is_on || alternatives == 0, field, "needs logprobs to be true")?;
    Ok(is_on.then_some(Report { alternatives, after_chain }))
}

/// Completes the sampler's settings with all that needs the vocabulary.
fn resolve_tokens(
    service: &Service,
    sampler: &LayeredSettings,
    fields: &GenerationFields,
    stop_tokens: &[TokenId],
    banned_token: Option<TokenId>,
) -> Result<SamplerSettings, ApiError> {
    let (mut settings, tokenizer) = (sampler.settings.clone(), &service.tokenizer);
    if let Some(bias) = &fields.logit_bias {
        settings.logit_bias = bias.resolve(service)?;
    }
    let banned = banned_token.iter().chain(tokenizer.banned_tokens());
    settings.logit_bias.extend(banned.map(|&token| (token, f32::NEG_INFINITY)));
    (settings.min_tokens, settings.end_tokens) = if fields.ignore_eos {
        (usize::MAX, tokenizer.end_tokens().to_vec())
    } else {
        (fields.min_tokens.unwrap_or(0), stop_tokens.to_vec())
    };
    settings.spelling = Some(Arc::clone(tokenizer) as _);
    if settings.dry_multiplier != 0.0 {
        settings.dry_breakers = dry_breakers(tokenizer, &sampler.dry_breakers)
            .map_err(|error| ApiError::invalid("dry_sequence_breakers", error))?;
    }
    Ok(settings)
}

impl ValidRequest {
    /// In the order of the reply, where choice `i` of prompt `p` has the index `p * n + i`.
    pub fn choices(&self) -> impl Iterator<Item = ValidChoice<'_>> {
        let n = self.reply.choices_per_prompt;
        self.prompts.iter().flat_map(move |prompt| {
            (0..n).map(move |nth| ValidChoice { request: self, prompt, nth })
        })
    }

    pub fn max_tokens(&self) -> usize {
        self.max_tokens
    }

    pub fn stop_tokens(&self) -> &[TokenId] {
        &self.stop_tokens
    }

    /// Whether the log-probabilities of the prompt's own tokens are wanted.
    pub fn scores_prompt(&self) -> bool {
        self.scores_prompt
    }

    /// Whether each step of the prefill gives a delta, though it has no token.
    pub fn reports_progress(&self) -> bool {
        self.reports_progress
    }

    pub fn reuses_prefix(&self) -> bool {
        self.reuses_prefix
    }

    pub fn cache_salt(&self) -> &str {
        &self.cache_salt
    }

    pub fn reply_options(&self) -> ReplyOptions {
        self.reply
    }

    /// For a reply that repeats the settings with each choice, and perhaps the prompt too.
    pub fn describe(
        &self,
        tokenizer: &Tokenizer,
        with_prompts: bool,
    ) -> Result<Description, ApiError> {
        let SamplerSettings { logit_bias, end_tokens, min_tokens, .. } = &*self.settings;
        // As in llama-server, `ignore_eos` shows as a ban of each end token, and a ban as null.
        let ignored = BTreeSet::from_iter(end_tokens.iter().filter(|_| *min_tokens == usize::MAX));
        let biases = logit_bias
            .iter()
            .copied()
            .chain(ignored.into_iter().map(|&token| (token, f32::NEG_INFINITY)));
        let mut settings = self.sampler.describe(self.max_tokens);
        settings["logit_bias"] =
            biases.map(|(token, bias)| json!({"token": token.0, "bias": bias})).collect();
        let settings_bytes = settings.to_string().len();
        let (mut prompts, mut bytes) = (Vec::new(), 0);
        for prompt in &self.prompts {
            let text = with_prompts.then(|| tokenizer.decode(prompt.tokens()));
            bytes += settings_bytes + text.as_ref().map_or(0, String::len);
            reply_size::check_repeated(bytes * self.reply.choices_per_prompt)?;
            prompts.extend(text);
        }
        Ok(Description { settings, prompts })
    }

    /// Each prompt, with its text if it came as text. Empty unless the request asks for an echo.
    pub fn take_echoes(&mut self) -> impl Iterator<Item = (&Prompt, Option<String>)> {
        self.prompts.iter().zip(self.prompt_texts.drain(..))
    }
}

/// One of the outputs that a request asks for. The engine runs it as one sequence.
pub struct ValidChoice<'a> {
    request: &'a ValidRequest,
    prompt: &'a Prompt,
    /// Among the choices of its prompt.
    nth: usize,
}

impl ValidChoice<'_> {
    pub fn prompt(&self) -> &Prompt {
        self.prompt
    }

    pub fn is_first_of_prompt(&self) -> bool {
        self.nth == 0
    }

    pub fn sampler(&self) -> Sampler {
        let ValidRequest { settings, seed, rules, .. } = self.request;
        let seed = seed.wrapping_add(self.nth as u64);
        Sampler::new(Arc::clone(settings), seed, self.prompt.tokens()).guided(rules.guide.clone())
    }

    pub fn reader(&self, tokenizer: &Arc<Tokenizer>) -> OutputReader {
        let ValidRequest { stop_strings, rules, shows_control_tokens, .. } = self.request;
        let (stops, reading) = (stop_strings.clone(), rules.reading.clone());
        OutputReader::new(Arc::clone(tokenizer), self.prompt.tokens(), stops, reading)
            .with_line_limits(self.request.line_limits.clone())
            .showing_control_tokens(*shows_control_tokens)
    }
}
