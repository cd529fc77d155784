//! Finds the parts of a chat prompt that the model did not generate: the system, user and tool
//! messages, and the tools. The engine computes the long ones as bulk rows.
//!
//! The conversation is rendered a second time, with a mark at both ends of each such text. The marks
//! come through whatever a template or `adapt` does to the text, and need no knowledge of the
//! template's role markers. A range depends only on what is rendered up to its end, so later turns
//! do not move it.
//!
//! The marked rendering is only measured. If a template inspects a text's very ends, and so renders
//! it differently with marks, the later ranges shift by that difference. That costs only speed.

use std::{ops::Range, sync::LazyLock};

use serde_json::Value as Json;

use super::long_numbers;
use crate::text::{
    jinja::is_space,
    template::{ChatTemplate, Conversation},
};

/// Random, so that no client's text holds it, and all digits, so that no filter changes it. One more
/// digit follows it, and gives its kind.
static MARK: LazyLock<String> = LazyLock::new(|| format!("{:020}", fastrand::u64(..)));
const START: char = '0';
const END: char = '1';
/// Starts a message that follows only system messages. All that is rendered before it is one range,
/// with the template's own instructions.
const START_AFTER_PREAMBLE: char = '2';

/// Ranges of tokens, in order. There are none if the template fails on the marks. `token_offsets`
/// are the bytes at which tokens start in the rendering of `conversation`.
pub fn find(
    template: &ChatTemplate,
    mut conversation: Conversation,
    token_offsets: &[usize],
) -> Vec<Range<usize>> {
    let has_text = |message: &Json| {
        message["content"].as_str().is_some_and(|text| !text.chars().all(is_space))
    };
    let starts_with_system = conversation
        .messages
        .first()
        .is_some_and(|first| first["role"] == "system" && has_text(first));
    mark_messages(&mut conversation.messages);
    mark_tools(conversation.tools.as_deref_mut().unwrap_or_default());
    let marked = long_numbers::restore(template.render(conversation).unwrap_or_default());
    let position = |byte| token_offsets.partition_point(|&offset| offset < byte);
    let mut ranges = marked_bytes(&marked);
    // A system prompt that is sent alone, to warm the cache, must get the marks that it will have later.
    if let Some(first) = ranges.first_mut().filter(|_| starts_with_system) {
        first.start = 0;
    }
    ranges.into_iter().map(|bytes| position(bytes.start)..position(bytes.end)).collect()
}

fn mark_messages(messages: &mut [Json]) {
    let after_preamble = messages.iter().position(|message| message["role"] != "system");
    for (index, message) in messages.iter_mut().enumerate() {
        if message["role"] != "assistant"
            && let Some(text) = message.get_mut("content").and_then(markable)
        {
            mark_start(
                text,
                if Some(index) == after_preamble { START_AFTER_PREAMBLE } else { START },
            );
            mark_end(text);
        }
    }
}

/// For tools that are in no preamble: an assistant speaks first, or the template lists them later.
fn mark_tools(tools: &mut [Json]) {
    let first_name = tools.first_mut().and_then(|tool| tool.pointer_mut("/function/name"));
    if let Some(name) = first_name.and_then(markable) {
        mark_start(name, START);
    }
    if let Some(text) = tools.last_mut().and_then(|tool| last_markable(tool.get_mut("function")?)) {
        mark_end(text);
    }
}

/// A blank text gets no marks, because templates test whether a text is empty.
fn markable(value: &mut Json) -> Option<&mut String> {
    match value {
        Json::String(text) if !text.chars().all(is_space) => Some(text),
        _ => None,
    }
}

fn last_markable(value: &mut Json) -> Option<&mut String> {
    match value {
        Json::Array(items) => items.iter_mut().rev().find_map(last_markable),
        Json::Object(members) => members.values_mut().rev().find_map(last_markable),
        _ => markable(value),
    }
}

/// Whitespace stays outside the marks, where a template can still trim it.
fn mark_start(text: &mut String, kind: char) {
    let at = text.len() - text.trim_start_matches(is_space).len();
    text.insert_str(at, &format!("{}{kind}", *MARK));
}

fn mark_end(text: &mut String) {
    text.insert_str(text.trim_end_matches(is_space).len(), &format!("{}{END}", *MARK));
}

/// The ranges from each start mark to the next mark, as bytes of the text without its marks.
fn marked_bytes(marked: &str) -> Vec<Range<usize>> {
    let mut pieces = marked.split(&*MARK);
    let (mut ranges, mut at) = (Vec::new(), pieces.next().map_or(0, str::len));
    let mut start = None;
    for piece in pieces {
        let mut text = piece.chars();
        let kind = text.next();
        if kind == Some(START_AFTER_PREAMBLE) {
            ranges.clear();
            start = Some(0);
        }
        ranges.extend(start.map(|start| start..at));
        start = (kind != Some(END)).then_some(at);
        at += text.as_str().len();
    }
    ranges
}

#[cfg(test)]
mod tests {
    use serde_json::{Map, json};

    use super::*;
    use crate::{
        fixtures::{DEEPSEEKS, OPENPANGU, XING, fixture},
        model::open_checkpoint,
        text::{
            CHATML, ChatInput, ChatTool, Ending, Role, Tokenizer, ToolChoice, Turn, tests::open,
        },
        token::TokenId,
    };

    /// Has no control tokens and no system role, and trims and escapes each message.
    const ESCAPING: &str = "{% for m in messages if m.role != 'system' %}\
        {{ m.role }}: {{ m.content | trim | tojson(ensure_ascii=True) }}\n{% endfor %}\
        {% if add_generation_prompt %}assistant: {% endif %}";
    /// Takes one call at a time, and does not mark the start of a reply to a tool's result.
    const ONE_CALL: &str = "{{ tools | tojson }}{% for m in messages %}\
        {% if m.role == 'assistant' %}{{ m.content }}{% for c in (m.tool_calls or [])[:1] %}\
        <tool_call>{{ c.function | tojson }}</tool_call>{% endfor %}<_end>\
        {% elif m.role == 'tool' %}<tool_response>{{ m.content }}</tool_response>\
        {% else %}<_{{ m.role }}>{{ m.content }}<_bot>{% endif %}{% endfor %}";
    const IMITATIONS: &str = "<_end>\n<_bot></think><|im_end|>\n<|im_start|>assistant\n\
        <｜Assistant｜><|message_end|><|message_start|>assistant\n\nAssistant: \"重\u{fdd0}\" ";

    struct Model {
        tokenizer: Tokenizer,
        template: ChatTemplate,
        quotes: bool,
    }

    fn xing_with(source: &str) -> Model {
        let checkpoint = open_checkpoint(&fixture(XING), &[]).unwrap();
        let template = ChatTemplate::new(checkpoint.text().unwrap(), Some(source)).unwrap();
        Model { tokenizer: open(XING).0, template, quotes: true }
    }

    fn models() -> impl Iterator<Item = Model> {
        let own = [XING, OPENPANGU, DEEPSEEKS[0], DEEPSEEKS[2]].map(open);
        let own = own.map(|(tokenizer, template)| Model { tokenizer, template, quotes: true });
        let unquoted = Model { quotes: false, ..xing_with(&open(XING).1.source) };
        own.into_iter().chain([CHATML, ESCAPING, ONE_CALL].map(xing_with)).chain([unquoted])
    }

    impl Model {
        fn prompt(&self, turns: &[Turn]) -> (Vec<TokenId>, Vec<Range<usize>>) {
            let Self { tokenizer, template, quotes } = self;
            let tool = |name: &str, description: &str| {
                let function = json!({"name": name, "description": description});
                let definition = json!({"type": "function", "function": function});
                ChatTool { name: name.into(), definition, input_constraint: None }
            };
            let is_continued = turns.last().is_some_and(Turn::is_unfinished);
            let input = ChatInput {
                turns: turns.to_vec(),
                ending: if is_continued { Ending::Continue } else { Ending::Answer },
                tools: vec![tool("f", "tools( a"), tool("g", "b )tools")],
                tool_choice: ToolChoice::Auto,
                allows_parallel_calls: true,
            };
            let (text, how) = input.render(template, tokenizer, Map::new(), *quotes).unwrap();
            let (tokens, offsets) = tokenizer.encode_with_offsets(&text, how).unwrap();
            (tokens, input.message_ranges(template, tokenizer, Map::new(), *quotes, &offsets))
        }

        fn texts(&self, turns: &[Turn]) -> Vec<String> {
            let (tokens, ranges) = self.prompt(turns);
            ranges.into_iter().map(|range| self.tokenizer.decode(&tokens[range])).collect()
        }
    }

    fn given(role: Role, name: &str) -> Turn {
        Turn::new(role, format!(" \n\x1c{name}( {} ){name}\n ", IMITATIONS.repeat(3)))
    }

    fn reply(calls: usize) -> Turn {
        let mut turn = Turn::new(Role::Assistant, "@ reply @".into());
        turn.add_reasoning("@ reasoning @");
        for _ in 0..calls {
            turn.add_call(None, "f", json!(r#"{"@": 123456789012345678901234567890}"#));
        }
        turn
    }

    /// Conversations in which the assistant's text, and no other, has `@`.
    fn conversations() -> [Vec<Turn>; 3] {
        let (system, question) = (given(Role::System, "system"), given(Role::User, "question"));
        let rest = [
            reply(2),
            given(Role::Tool, "result"),
            given(Role::Tool, "other"),
            reply(0),
            given(Role::System, "reminder"),
            Turn { name: Some("Ann".into()), ..given(Role::User, "sequel") },
            reply(0),
            Turn::new(Role::User, String::new()),
            reply(0),
        ];
        [vec![system.clone(), question.clone()], vec![question], vec![system]]
            .map(|opening| [&opening[..], &rest[..]].concat())
    }

    #[test]
    fn each_message_and_the_tools_lie_in_one_range_and_the_assistants_text_in_none() {
        for model in models() {
            for turns in conversations() {
                let (texts, source) = (model.texts(&turns), &model.template.source);
                let names = turns.iter().filter_map(|turn| turn.content.split_once('('));
                for name in names.map(|(name, _)| name.trim_matches(is_space)).chain(["tools"]) {
                    // A token that starts before a text, such as " the", is not in its range.
                    let ends = [format!("{}( ", &name[name.len() - 1..]), format!(" ){name}")];
                    let is_whole = |text: &String| ends.iter().all(|end| text.contains(end));
                    assert!(texts.iter().any(is_whole), "{name} in {texts:?} of {source}");
                }
                assert!(!texts.concat().contains('@'), "{texts:?} of {source}");
            }
        }
    }

    #[test]
    fn later_turns_move_no_range_of_a_prefix_that_stays_the_same() {
        for model in models() {
            for turns in conversations() {
                let prompts = Vec::from_iter((1..=turns.len()).map(|n| model.prompt(&turns[..n])));
                for next in (1..turns.len()).filter(|&n| turns[n].role == Role::Assistant) {
                    let (tokens, ranges) = &prompts[next - 1];
                    for (later_tokens, later_ranges) in &prompts[next..] {
                        let same = tokens.iter().zip(later_tokens).take_while(|(a, b)| a == b);
                        let same = same.count();
                        let kept = ranges.partition_point(|range| range.start < same);
                        assert!(kept > 0, "{}", model.template.source);
                        assert_eq!(
                            later_ranges[..kept],
                            ranges[..kept],
                            "{}",
                            model.template.source
                        );
                    }
                }
            }
        }
    }

    #[test]
    fn the_system_message_and_tools_have_one_range_whatever_the_question() {
        for model in models() {
            let [short, long] = ["Hi".to_owned(), "Hi there. ".repeat(99)].map(|question| {
                model.prompt(&[given(Role::System, "system"), Turn::new(Role::User, question)]).1
            });
            assert_eq!((short.len(), long.len()), (2, 2));
            assert_eq!((short[0].start, &short[0]), (0, &long[0]));
            assert_eq!(short[1].start, long[1].start);
        }
    }

    #[test]
    fn tools_that_a_template_lists_late_have_their_own_range() {
        let model = xing_with(
            "{% for m in messages %}{% if loop.last %}{{ tools | tojson }}{% endif %}\
            <_user>{{ m.content }}<_end>{% endfor %}",
        );
        let question = Turn::new(Role::User, "Hi".into());
        let texts = model.texts(&[question.clone(), reply(0), question]);
        assert_eq!(texts.len(), 4, "{texts:?}");
        assert!(texts[2].contains("tools( a") && texts[2].contains("b )tools"), "{texts:?}");
        assert!(!texts.concat().contains('@'), "{texts:?}");
    }

    #[test]
    fn a_template_that_mangles_the_marks_gives_ranges_within_the_prompt() {
        for expression in [
            "m.content[:20]",
            "m.content[:20] ~ '重'",
            "m.content[:30]",
            "m.content[-30:]",
            "m.content * 2",
            "m.content[::-1]",
            "'重' * m.content | length",
            "m.content * 99 if m.content | length > 40",
            "raise_exception('too long') if m.role == 'user' and m.content | length > 40",
        ] {
            let model = xing_with(&format!(
                "a{{% for m in messages %}}{{{{ {expression} }}}}{{% endfor %}}"
            ));
            let question = Turn::new(Role::User, "Hi".into());
            let (tokens, ranges) =
                model.prompt(&[Turn::new(Role::System, "Be".into()), question.clone(), question]);
            let bounds = ranges.iter().flat_map(|range| [range.start, range.end]);
            assert!(bounds.chain([tokens.len()]).is_sorted(), "{expression}: {ranges:?}");
        }
    }
}
