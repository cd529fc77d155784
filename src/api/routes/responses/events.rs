//! A response, and the events by which a stream builds it.

use axum::response::sse::Event;
use serde::Serialize;
use serde_json::{Map, Value, json};
use utoipa::ToSchema;

use super::items::{Item, ItemKind, summary_part};
use crate::api::{
    http::{error::ApiError, sse::typed_event},
    request::{body::Body, tools::ToolNames},
    service::Service,
    stream::{
        deltas::{Delta, StopReason},
        output_blocks::{Block, BlockChange, BlockKind, OutputBlocks},
        raw_input::{raw_input, raw_input_so_far},
        translator::Translator,
        usage::{PromptProgress, Timings},
    },
    telemetry::tally::Tally,
};

#[derive(Serialize, ToSchema)]
pub struct ResponseObject {
    id: String,
    object: &'static str,
    created_at: i64,
    completed_at: Option<i64>,
    /// `in_progress`, `completed`, `incomplete` or `failed`.
    status: &'static str,
    model: String,
    output: Vec<Item>,
    error: Option<Value>,
    incomplete_details: Option<Value>,
    usage: Option<Value>,
    /// The request's settings, echoed.
    #[serde(flatten)]
    settings: Map<String, Value>,
}

/// Builds the response from deltas, and gives the events of a stream as it goes.
pub struct ResponseWriter {
    id: String,
    created_at: i64,
    model: String,
    settings: Map<String, Value>,
    blocks: OutputBlocks,
    outcome: Option<(StopReason, Tally)>,
    error: Option<Value>,
    shows_progress: bool,
    has_timings_per_event: bool,
    events: ItemEvents,
}

impl ResponseWriter {
    pub fn new(service: &Service, body: &Body, names: ToolNames) -> Self {
        let defaults = &service.defaults.sampler.settings;
        let echoed = [
            ("instructions", Value::Null),
            ("tools", json!([])),
            ("tool_choice", json!("auto")),
            ("parallel_tool_calls", json!(true)),
            ("text", json!({"format": {"type": "text"}})),
            ("reasoning", Value::Null),
            ("temperature", json!(defaults.temperature)),
            ("top_p", json!(defaults.top_p)),
            ("presence_penalty", json!(defaults.presence_penalty)),
            ("frequency_penalty", json!(defaults.frequency_penalty)),
            ("max_output_tokens", Value::Null),
            ("metadata", json!({})),
            ("prompt_cache_key", Value::Null),
            ("safety_identifier", Value::Null),
            ("store", json!(true)),
            ("previous_response_id", Value::Null),
        ];
        let fixed = [
            ("background", json!(false)),
            ("truncation", json!("disabled")),
            ("service_tier", json!("default")),
            ("top_logprobs", json!(0)),
            ("max_tool_calls", Value::Null),
        ];
        let echoed =
            echoed.map(|(field, usual)| (field, body.get(field).cloned().unwrap_or(usual)));
        let summary = body.get("reasoning.summary").or(body.get("reasoning.generate_summary"));
        let has_summaries = summary.is_some_and(|kind| kind != "none");
        Self {
            id: format!("resp_{:032x}", fastrand::u128(..)),
            created_at: jiff::Timestamp::now().as_second(),
            model: service.card.id.clone(),
            settings: echoed
                .into_iter()
                .chain(fixed)
                .map(|(field, value)| (field.to_owned(), value))
                .collect(),
            blocks: OutputBlocks::default(),
            outcome: None,
            error: None,
            shows_progress: body.at("return_progress") == true,
            has_timings_per_event: body.at("timings_per_token") == true,
            events: ItemEvents {
                timings: None,
                names,
                has_summaries,
                count: 0,
                input_sent: String::new(),
                ready: Vec::new(),
            },
        }
    }

    pub fn object(&self) -> ResponseObject {
        let status = match &self.outcome {
            _ if self.error.is_some() => "failed",
            None => "in_progress",
            Some((StopReason::Length, _)) => "incomplete",
            Some(_) => "completed",
        };
        let usage = |(_, tally): &(StopReason, Tally)| {
            json!({
                "input_tokens": tally.prompt_tokens,
                "input_tokens_details": {"cached_tokens": tally.cached_tokens, "cache_write_tokens": 0},
                "output_tokens": tally.completion_tokens,
                "output_tokens_details": {"reasoning_tokens": tally.reasoning_tokens},
                "total_tokens": tally.prompt_tokens + tally.completion_tokens,
            })
        };
        let shown = self.blocks.all.iter().filter(|_| status != "in_progress");
        ResponseObject {
            id: self.id.clone(),
            object: "response",
            created_at: self.created_at,
            completed_at: (status == "completed").then(|| jiff::Timestamp::now().as_second()),
            status,
            model: self.model.clone(),
            output: shown
                .map(|block| Item::new(block, &self.events.names, self.events.has_summaries, true))
                .collect(),
            error: self.error.clone(),
            incomplete_details: (status == "incomplete")
                .then(|| json!({"reason": "max_output_tokens"})),
            usage: self.outcome.as_ref().map(usage),
            settings: self.settings.clone(),
        }
    }

    /// An event with the whole response so far. Without a `name`, it is named after the status.
    fn snapshot(&mut self, name: Option<&str>) -> Event {
        let response = self.object();
        self.events.numbered(name.unwrap_or(response.status), json!({"response": response}))
    }
}

impl Translator for ResponseWriter {
    fn start(&mut self) -> Vec<Event> {
        vec![self.snapshot(Some("created")), self.snapshot(None)]
    }

    fn delta(&mut self, delta: Delta) -> Vec<Event> {
        self.events.timings = delta.timings(true).filter(|_| self.has_timings_per_event);
        if self.shows_progress && delta.is_progress() {
            let progress = PromptProgress::from(delta.tally);
            let fields = json!({"response": self.object(), "prompt_progress": progress});
            let event = self.events.numbered("in_progress", fields);
            self.events.ready.push(event);
        }
        let Delta { output, tally, stop, .. } = delta;
        let report = &mut |change: BlockChange, index, block: &Block| {
            self.events.report(change, index, block)
        };
        self.blocks.extend(&output, report);
        if let Some(stop) = stop {
            // Clients look for a message in a finished response, even one that says nothing.
            if stop != StopReason::Length
                && self.blocks.all.iter().all(|block| block.kind == BlockKind::Reasoning)
            {
                self.blocks.open(BlockKind::Content, report);
            }
            self.blocks.finish(stop == StopReason::Length, report);
            self.outcome = Some((stop, tally));
        }
        std::mem::take(&mut self.events.ready)
    }

    fn end(&mut self) -> Vec<Event> {
        vec![self.snapshot(None)]
    }

    fn failure(&mut self, error: ApiError) -> Event {
        let code = error.error.code.unwrap_or(if error.status.is_client_error() {
            "invalid_prompt"
        } else {
            "server_error"
        });
        self.error = Some(json!({"code": code, "message": error.error.message}));
        self.snapshot(None)
    }

    /// Codex's idle timer is reset only by events, and not by SSE comments.
    fn ping(&mut self) -> Option<Event> {
        Some(self.snapshot(None))
    }
}

/// Turns changes of output blocks into numbered events about items.
struct ItemEvents {
    names: ToolNames,
    /// Whether the request asks for summaries of the reasoning.
    has_summaries: bool,
    /// The latest, if the request asks for `timings_per_token`.
    timings: Option<Timings>,
    count: usize,
    /// What has been sent of the input of a custom tool's open call.
    input_sent: String,
    ready: Vec<Event>,
}

impl ItemEvents {
    fn numbered(&mut self, name: &str, fields: Value) -> Event {
        let mut data = json!({"type": format!("response.{name}"), "sequence_number": self.count});
        self.count += 1;
        fields.as_object().into_iter().flatten().for_each(|(key, value)| data[key] = value.clone());
        if let Some(timings) = self.timings {
            data["timings"] = json!(timings);
        }
        typed_event(data)
    }

    fn report(&mut self, change: BlockChange, index: usize, block: &Block) {
        let kind = ItemKind::of(block, &self.names);
        let (stream, text_field) = match kind {
            ItemKind::Reasoning => ("reasoning_text", "text"),
            ItemKind::Message => ("output_text", "text"),
            ItemKind::Function | ItemKind::Search => ("function_call_arguments", "arguments"),
            ItemKind::Custom => ("custom_tool_call_input", "input"),
        };
        let about_item = |is_closed| json!({"output_index": index, "item": Item::new(block, &self.names, self.has_summaries, is_closed)});
        let within_item = |field: &str, value: Value| {
            let mut fields =
                json!({"item_id": kind.id(block), "output_index": index, field: value});
            match (kind, &block.kind) {
                (ItemKind::Function, BlockKind::Call(name)) if field == text_field => {
                    fields["name"] = json!(self.names.get(name).map_or(name, |tool| &tool.name));
                }
                (_, BlockKind::Call(_)) => {}
                _ => fields["content_index"] = json!(0),
            }
            if kind == ItemKind::Message && field != "part" {
                fields["logprobs"] = json!([]);
            }
            fields
        };
        let part =
            |name: &str| Some((name.to_owned(), within_item("part", kind.part(&block.text)?)));
        let mut events = Vec::new();
        match change {
            BlockChange::Opened => {
                self.input_sent.clear();
                events.push(("output_item.added".to_owned(), about_item(false)));
                events.extend(part("content_part.added"));
            }
            // The protocol has no events for the arguments of a search.
            BlockChange::Grew(_) if kind == ItemKind::Search => {}
            BlockChange::Closed if kind == ItemKind::Search => {
                events.push(("output_item.done".to_owned(), about_item(true)));
            }
            BlockChange::Grew(_) if kind == ItemKind::Custom => {
                let input = raw_input_so_far(&block.text).unwrap_or_default();
                if let Some(more) =
                    input.strip_prefix(&self.input_sent).filter(|more| !more.is_empty())
                {
                    events.push((format!("{stream}.delta"), within_item("delta", json!(more))));
                    self.input_sent = input;
                }
            }
            BlockChange::Grew(more) => {
                events.push((format!("{stream}.delta"), within_item("delta", json!(more))))
            }
            BlockChange::Closed => {
                let text = if kind == ItemKind::Custom {
                    raw_input(&block.text)
                } else {
                    block.text.clone()
                };
                events.push((format!("{stream}.done"), within_item(text_field, json!(text))));
                events.extend(part("content_part.done"));
                events.push(("output_item.done".to_owned(), about_item(true)));
            }
        }
        if kind == ItemKind::Reasoning && self.has_summaries {
            // The item's own events come first and last.
            let at = events.len() - usize::from(matches!(change, BlockChange::Closed));
            events.splice(at..at, summary_events(change, index, block));
        }
        for (name, fields) in events {
            let event = self.numbered(&name, fields);
            self.ready.push(event);
        }
    }
}

fn summary_events(change: BlockChange, index: usize, block: &Block) -> Vec<(String, Value)> {
    let event = |name: &str, field: &str, value: Value| {
        let id = ItemKind::Reasoning.id(block);
        let fields =
            json!({"item_id": id, "output_index": index, "summary_index": 0, field: value});
        (format!("reasoning_summary_{name}"), fields)
    };
    match change {
        BlockChange::Opened => vec![event("part.added", "part", summary_part(""))],
        BlockChange::Grew(more) => vec![event("text.delta", "delta", json!(more))],
        BlockChange::Closed => vec![
            event("text.done", "text", json!(block.text)),
            event("part.done", "part", summary_part(&block.text)),
        ],
    }
}
