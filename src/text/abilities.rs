//! Finds out what a chat template can render, and in which format it writes tool calls. It renders
//! small conversations with telltale words in them, and looks for those words in the result.

use serde_json::{Value as Json, json};

use super::{
    adapt::CallStyle,
    calls::{self, CallFormat},
    jinja::Jinja,
    segments::CALL_TAGS,
};

const TOOL: &str = "probe_tool";
const CITIES: [&str; 2] = ["Probeville", "Probeton"];
const REMARK: &str = "probe-remark";

/// The parts of a conversation that the template renders by itself. `adapt` rewords the others.
#[derive(Clone, Copy, Default)]
pub struct Abilities {
    pub(super) first_system_message: bool,
    pub(super) late_system_messages: bool,
    pub(super) user_names: bool,
    pub tools: bool,
    pub calls: bool,
    /// The template does not teach a call format that can be read here, so the system message has
    /// to.
    pub(super) lacks_call_format: bool,
    pub(super) call_style: CallStyle,
}

/// Also returns the format of the calls that the template writes, if it is a known one.
pub fn probe(jinja: &Jinja, source: &str) -> (Abilities, Option<&'static dyn CallFormat>) {
    let shows = |messages: Json, text| render(jinja, messages, Json::Null).contains(text);
    let (question, note) = (turn("user", "first"), turn("system", "probe-note"));
    let late = json!([question, turn("assistant", "reply"), note, turn("user", "next")]);
    let late = render(jinja, late, Json::Null);
    let abilities = Abilities {
        first_system_message: shows(json!([note, question]), "probe-note")
            || !shows(json!([question]), "first"),
        late_system_messages: late
            .split_once("reply")
            .is_some_and(|(_, rest)| rest.contains("probe-note")),
        user_names: shows(
            json!([{"role": "user", "name": "probe-name", "content": "a"}]),
            "probe-name",
        ),
        tools: render(jinja, json!([question]), offered()).contains(TOOL),
        ..Abilities::default()
    };

    let try_style = |(arguments_as_text, has_no_content, has_short_ids)| {
        let style =
            CallStyle { arguments_as_text, has_no_content, has_short_ids, ..CallStyle::default() };
        Some((style, tool_round(jinja, style, "", &CITIES[..1])?))
    };
    let styles =
        [(false, false, false), (false, false, true), (true, false, false), (true, true, false)];
    let found = styles.into_iter().find_map(try_style);
    let format_of = |round: &str| calls::format_of(round, TOOL, &json!({"city": CITIES[0]}));
    let Some((style, format)) = found.and_then(|(style, round)| Some((style, format_of(&round)?)))
    else {
        // No known format was found, so the model will be taught JSON calls. A template with an
        // unknown format of its own is given no tools, or it would teach that format as well.
        let chat = json!([question, turn("assistant", "reply"), turn("user", "next")]);
        let chat = render(jinja, chat, offered());
        let lacks_call_format = chat.contains("reply") && !chat.contains(CALL_TAGS[0]);
        let tools = abilities.tools && !source.contains("tool_calls");
        return (Abilities { tools, lacks_call_format, ..abilities }, None);
    };
    // Mistral's templates skip calls and their results when they check that the roles alternate.
    let fails = |style: CallStyle, remark, later: &[Json]| {
        let messages = [round_messages(remark, &CITIES[..1]), later.into()].concat();
        render(jinja, style.apply(messages).into(), offered()).is_empty()
    };
    let later = [turn("assistant", "reply"), turn("user", "next")];
    let call_style = CallStyle {
        one_at_a_time: tool_round(jinja, style, "", &CITIES).is_none(),
        text_apart: tool_round(jinja, style, REMARK, &CITIES[..1]).is_none()
            && !fails(CallStyle { text_apart: true, ..style }, REMARK, &later),
        needs_reply_to_results: fails(style, "", &later[1..]),
        ..style
    };
    (Abilities { calls: true, call_style, ..abilities }, Some(format))
}

/// Renders an assistant turn that calls the tool for each city, and the results. `None` if the
/// template drops the remark, a call or the results.
fn tool_round(jinja: &Jinja, style: CallStyle, remark: &str, cities: &[&str]) -> Option<String> {
    let round = render(jinja, style.apply(round_messages(remark, cities)).into(), offered());
    let is_whole = cities.iter().chain(&[remark, "probe-result"]).all(|part| round.contains(part));
    is_whole.then_some(round)
}

fn round_messages(remark: &str, cities: &[&str]) -> Vec<Json> {
    let ids = ["call_probe_1", "call_probe_2"];
    let call = |(city, id)| {
        let function = json!({"name": TOOL, "arguments": {"city": city}});
        json!({"id": id, "type": "function", "function": function})
    };
    let result =
        |id| json!({"role": "tool", "name": TOOL, "tool_call_id": id, "content": "probe-result"});
    let mut messages = vec![turn("user", "first"), turn("assistant", remark)];
    messages[1]["tool_calls"] = cities.iter().zip(ids).map(call).collect();
    messages.extend(ids[..cities.len()].iter().map(result));
    messages
}

fn offered() -> Json {
    let properties = json!({"city": {"type": "string", "description": "Where"}});
    let parameters = json!({"type": "object", "properties": properties, "required": ["city"]});
    let function = json!({"name": TOOL, "description": "Looks", "parameters": parameters});
    json!([{"type": "function", "function": function}])
}

fn turn(role: &str, content: &str) -> Json {
    json!({"role": role, "content": content})
}

/// Empty if the template fails.
fn render(jinja: &Jinja, messages: Json, tools: Json) -> String {
    let variables = json!({"messages": messages, "tools": tools, "add_generation_prompt": true});
    variables.as_object().and_then(|variables| jinja.render(variables).ok()).unwrap_or_default()
}
