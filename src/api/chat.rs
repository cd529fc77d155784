//! `POST /v1/chat/completions`

use std::sync::Arc;

use axum::response::Response;
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use super::{
    body::Body,
    conversation::ConversationFields,
    deltas::{Delta, Stop},
    error::{ApiError, require},
    generation::{Generation, Job},
    logprobs::{RankedLogprob, ranked},
    openai::{self, Reply, Wording},
    openapi::GenerationRequest,
    service::Ready,
};
use crate::{
    sampling::Report,
    text::{Encoding, Reasoning, Tokenizer},
};

const MAX_TOP_LOGPROBS: usize = 20;

#[derive(Deserialize, ToSchema)]
pub struct ChatFields {
    #[serde(default)]
    logprobs: bool,
    top_logprobs: Option<usize>,
    reasoning_format: Option<ReasoningFormat>,
}

#[derive(Clone, Copy, PartialEq, Deserialize, ToSchema, clap::ValueEnum)]
#[serde(rename_all = "lowercase")]
pub enum ReasoningFormat {
    /// Thoughts go to `reasoning_content`
    Auto,
    /// The same
    Deepseek,
    /// Thoughts stay in `content`, tags and all
    None,
}

#[derive(Serialize, ToSchema)]
pub struct ChatChoice {
    index: usize,
    message: ChatMessage,
    logprobs: Option<ChatLogprobs>,
    finish_reason: Option<&'static str>,
}

#[derive(Serialize, ToSchema)]
pub struct ChatChunkChoice {
    index: usize,
    delta: ChatMessage,
    logprobs: Option<ChatLogprobs>,
    finish_reason: Option<&'static str>,
}

/// A whole message, or what a chunk adds to it.
#[derive(Default, Serialize, ToSchema)]
struct ChatMessage {
    #[serde(skip_serializing_if = "Option::is_none")]
    role: Option<&'static str>,
    #[serde(skip_serializing_if = "Option::is_none")]
    content: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    reasoning_content: Option<String>,
}

#[derive(Serialize, ToSchema)]
struct ChatLogprobs {
    content: Vec<RankedLogprob>,
}

#[utoipa::path(
    post,
    path = "/v1/chat/completions",
    request_body = inline(GenerationRequest<ChatFields, ConversationFields>),
    responses(
        (status = OK, content((Reply<ChatChoice> = "application/json"), (Reply<ChatChunkChoice> = "text/event-stream"))),
        (status = BAD_REQUEST, body = ApiError),
    )
)]
pub async fn chat(ready: Ready, body: Body) -> Result<Response, ApiError> {
    let prepared = ready.prepare(move |service| {
        let (fields, conversation): (ChatFields, ConversationFields) = (body.read()?, body.read()?);
        let generation = Generation::read(service, &body)?;
        let alternatives = fields.top_logprobs.unwrap_or(0);
        require(
            alternatives <= MAX_TOP_LOGPROBS,
            "top_logprobs",
            format!("must be at most {MAX_TOP_LOGPROBS}"),
        )?;
        require(fields.logprobs || alternatives == 0, "top_logprobs", "needs logprobs to be true")?;
        let is_free = conversation
            .tool_choice
            .as_ref()
            .is_none_or(|choice| choice == "auto" || choice == "none");
        require(is_free, "tool_choice", "only auto and none are supported")?;

        let (ending, text) = (conversation.ending()?, conversation.render(service)?);
        let splits = fields
            .reasoning_format
            .map_or(service.defaults.split_reasoning, |f| f != ReasoningFormat::None);
        let job = Job {
            prompts: vec![service.prompt_from_text("messages", &text, Encoding::VERBATIM)?],
            report: fields.logprobs.then_some(Report { alternatives, after_chain: false }),
            score_prompt: false,
            reasoning: if splits {
                Reasoning::after_chat_prompt(&text, ending)
            } else {
                Reasoning::Ignored
            },
        };
        let wording =
            Chat { tokenizer: Arc::clone(&service.tokenizer), has_logprobs: fields.logprobs };
        Ok((generation.start(service, &job)?, generation, wording))
    });
    let (deltas, generation, wording) = prepared.await?;
    openai::respond(&ready.0, generation, deltas, wording).await
}

struct Chat {
    tokenizer: Arc<Tokenizer>,
    has_logprobs: bool,
}

impl Wording for Chat {
    const ID_PREFIX: &str = "chatcmpl";
    const OBJECT: &str = "chat.completion";
    const CHUNK_OBJECT: &str = "chat.completion.chunk";
    type Choice = ChatChoice;
    type ChunkChoice = ChatChunkChoice;

    fn whole(&self, Delta { index, tokens, text, stop, .. }: Delta) -> ChatChoice {
        let reasoning_content = Some(text.reasoning).filter(|text| !text.is_empty());
        ChatChoice {
            index,
            message: ChatMessage {
                role: Some("assistant"),
                content: Some(text.content),
                reasoning_content,
            },
            logprobs: self
                .has_logprobs
                .then(|| ChatLogprobs { content: ranked(&self.tokenizer, &tokens) }),
            finish_reason: stop.as_ref().map(Stop::finish_reason),
        }
    }

    /// The role, the text and the finish each get their own chunk, as from OpenAI.
    fn chunks(&self, delta: Delta) -> Vec<ChatChunkChoice> {
        let is_first = delta.is_first;
        let ChatChoice { index, message, logprobs, finish_reason } = self.whole(delta);
        let chunk = |delta, logprobs, finish_reason| ChatChunkChoice {
            index,
            delta,
            logprobs,
            finish_reason,
        };
        let mut chunks = Vec::new();
        if is_first {
            let opening = ChatMessage {
                role: message.role,
                content: Some(String::new()),
                reasoning_content: None,
            };
            chunks.push(chunk(opening, None, None));
        }
        let added = ChatMessage {
            role: None,
            content: message.content.filter(|text| !text.is_empty()),
            ..message
        };
        if added.content.is_some() || added.reasoning_content.is_some() || logprobs.is_some() {
            chunks.push(chunk(added, logprobs, None));
        }
        if finish_reason.is_some() {
            chunks.push(chunk(ChatMessage::default(), None, finish_reason));
        }
        chunks
    }
}
