use std::{fs, sync::Arc};

use serde_json::{Value, json};

use super::{template::Conversation, *};
use crate::{
    fixtures::{DEEPSEEKS, OPENPANGU, XING, XING_GGUF, both_forms, fixture},
    model::open_checkpoint,
    token::TokenId,
    weights::vocabulary::{Piece, PieceKind, TextAssets, Vocabulary},
};

pub fn open(file: &str) -> (Tokenizer, ChatTemplate) {
    let checkpoint = open_checkpoint(&fixture(file), &[]).unwrap();
    let assets = checkpoint.text().unwrap();
    (Tokenizer::new(assets, 768).unwrap(), ChatTemplate::new(assets, None).unwrap())
}

fn cases(file: &str, key: &str) -> Vec<Value> {
    let json: Value = serde_json::from_slice(&fs::read(fixture(XING).join(file)).unwrap()).unwrap();
    json[key].as_array().unwrap().clone()
}

fn ids(list: &Value) -> Vec<TokenId> {
    list.as_array().unwrap().iter().map(|id| TokenId(id.as_u64().unwrap() as u32)).collect()
}

#[test]
fn the_tokenizer_agrees_with_the_publishers() {
    for file in [XING, XING_GGUF] {
        let (tokenizer, _) = open(file);
        for case in cases("tokenizer_cases.json", "encode") {
            for (key, parse_special) in [("ids", true), ("ids_specials_as_text", false)] {
                let tokens = tokenizer.encode(
                    case["text"].as_str().unwrap(),
                    Encoding { parse_special, ..Encoding::RAW_PROMPT },
                );
                assert_eq!(tokens.unwrap(), ids(&case[key]), "{file}: {key} of {}", case["text"]);
            }
        }
        for case in
            ["encode", "decode"].into_iter().flat_map(|key| cases("tokenizer_cases.json", key))
        {
            assert_eq!(tokenizer.decode(&ids(&case["ids"])), case["decoded"], "{file}");
        }
        assert!(
            tokenizer.end_tokens().contains(&TokenId(2))
                && tokenizer.end_tokens().iter().all(|token| token.0 == 2)
        );
    }
}

#[test]
fn each_familys_tokenizer_gives_the_recorded_ids_after_one_bos() {
    for (name, bos) in DEEPSEEKS.into_iter().zip([382, 382, 0]).chain([(OPENPANGU, 312)]) {
        let cases: Vec<Value> =
            serde_json::from_slice(&fs::read(fixture(name).join("tokenizer_cases.json")).unwrap())
                .unwrap();
        for file in both_forms(name) {
            let (tokenizer, _) = open(&file);
            for case in &cases {
                let tokens =
                    tokenizer.encode(case["text"].as_str().unwrap(), Encoding::RAW_PROMPT).unwrap();
                assert_eq!(
                    tokens,
                    [vec![TokenId(bos)], ids(&case["ids"])].concat(),
                    "{file}: {}",
                    case["text"]
                );
                assert_eq!(tokenizer.decode(&tokens[1..]), case["text"]);
            }
        }
    }
}

#[test]
fn openpangu_stops_at_both_its_ends_and_takes_our_switch_for_thinking() {
    for file in both_forms(OPENPANGU) {
        let (tokenizer, template) = open(&file);
        assert!(
            [313, 315].iter().all(|&id| tokenizer.end_tokens().contains(&TokenId(id))),
            "{file}"
        );
        let mut conversation =
            conversation(json!([{"role": "user", "content": "Hi"}]), Ending::Answer);
        conversation.variables.insert("enable_thinking".into(), json!(false));
        assert!(template.render(conversation).unwrap().ends_with("assistant\n</think>"));
    }
}

#[test]
fn a_template_that_writes_calls_but_lists_no_tools_is_taught_in_its_own_format() {
    let source = "{% for m in messages %}{% if m.content is none %}{% for c in m.tool_calls %}\
        {{ '<｜tool▁calls▁begin｜><｜tool▁call▁begin｜>function<｜tool▁sep｜>' + c.function.name + '\n```json\n' \
        + c.function.arguments + '\n```<｜tool▁call▁end｜><｜tool▁calls▁end｜>' }}{% endfor %}\
        {% else %}[{{ m.content }}]{% endif %}{% endfor %}";
    let call = json!({"function": {"name": "f", "arguments": {"a": 1}}});
    let messages = json!([{"role": "assistant", "content": "", "tool_calls": [call]}, {"role": "tool", "content": "2"}]);
    let tools = Some(vec![json!({"function": {"name": "f"}})]);
    let text = render(source, Conversation { tools, ..conversation(messages, Ending::Answer) });
    assert!(text.contains("function<｜tool▁sep｜>the tool's name\n```json\n"), "{text}");
    assert!(
        text.ends_with("f\n```json\n{\"a\": 1}\n```<｜tool▁call▁end｜><｜tool▁calls▁end｜>[2]"),
        "{text}"
    );
}

#[test]
fn a_special_token_that_stands_alone_on_a_line_can_still_be_text() {
    let tokens = open(XING)
        .0
        .encode("\n<think>\n", Encoding { parse_special: false, ..Encoding::VERBATIM })
        .unwrap();
    assert!(!tokens.contains(&TokenId(9)));
}

#[test]
fn llama_prompts_start_with_bos() {
    let (tokenizer, _) = open("llama-tiny/model-f16.gguf");
    let plain = tokenizer.encode("Hello", Encoding::VERBATIM).unwrap();
    assert_eq!(
        tokenizer.encode("Hello", Encoding::RAW_PROMPT).unwrap(),
        [vec![TokenId(1)], plain].concat()
    );
}

fn byte_level_assets(pre_tokenizer: &str) -> TextAssets {
    let piece = |text: &str| Piece {
        text: text.into(),
        score: 0.0,
        kind: if text.starts_with('<') { PieceKind::Special } else { PieceKind::Normal },
    };
    let pieces = ["<e>", "a", "Ġ", "1", "Ċ", "Ã", "©", "Ġa", "11", "Ã©"].map(piece).into();
    let merges = ["Ġ a", "1 1", "Ã ©"].map(String::from).into();
    let (is_nfc, pre_tokenizer) = (pre_tokenizer == "qwen2", pre_tokenizer.into());
    let vocabulary = Vocabulary::ByteLevel { pieces, merges, pre_tokenizer, is_nfc };
    let special_tokens = [("eos_token".into(), "<e>".into())].into();
    TextAssets { special_tokens, ..TextAssets::new(vocabulary) }
}

#[test]
fn byte_level_vocabularies_split_digits_by_their_own_rule() {
    for (rule, digits) in [
        ("gpt-2", &[8, 8][..]),
        ("smollm", &[3, 3, 3, 3]),
        ("llama-bpe", &[8, 3, 3]),
        ("smaug-bpe", &[8, 3, 3]),
        ("qwen2", &[3; 4]),
        ("tekken", &[3; 4]),
    ] {
        let tokenizer = Tokenizer::new(&byte_level_assets(rule), 10).unwrap();
        let tokens = tokenizer.encode("1111 a\né<e>", Encoding::VERBATIM).unwrap();
        assert_eq!(
            Vec::from_iter(tokens.iter().map(|token| token.0)),
            [digits, &[7, 4, 9, 0]].concat(),
            "{rule}"
        );
        assert_eq!(tokenizer.decode(&tokens), "1111 a\né<e>");
    }
    assert!(Tokenizer::new(&byte_level_assets("other"), 10).is_err());
}

#[test]
fn qwen_reads_a_decomposed_accent_as_the_composed_one() {
    let tokenizer = Tokenizer::new(&byte_level_assets("qwen2"), 10).unwrap();
    assert_eq!(tokenizer.encode("e\u{301}", Encoding::VERBATIM).unwrap(), [TokenId(9)]);
}

fn conversation(messages: Value, ending: Ending) -> Conversation {
    Conversation {
        messages: messages.as_array().unwrap().clone(),
        tools: None,
        variables: Default::default(),
        ending,
    }
}

#[test]
fn the_template_agrees_with_the_recorded_renderings() {
    for file in [XING, XING_GGUF] {
        let (tokenizer, template) = open(file);
        for case in cases("chat_cases.json", "cases") {
            let mut conversation = conversation(case["messages"].clone(), Ending::Answer);
            conversation.tools = case["tools"].as_array().cloned();
            conversation.variables.extend(
                case.get("enable_thinking").map(|on| ("enable_thinking".into(), on.clone())),
            );
            let text = template.render(conversation).unwrap();
            assert_eq!(text, case["text"]);
            assert_eq!(tokenizer.encode(&text, Encoding::VERBATIM).unwrap(), ids(&case["ids"]));
        }
    }
}

fn render(source: &str, conversation: Conversation) -> String {
    ChatTemplate::new(&byte_level_assets(""), Some(source))
        .unwrap()
        .render(conversation)
        .unwrap_or_else(|error| error.to_string())
}

#[test]
fn a_late_system_message_becomes_user_text_where_the_template_would_lose_it() {
    let turns =
        [("system", "A"), ("user", "B"), ("assistant", "C"), ("system", "D"), ("user", "E")];
    let messages =
        Value::from_iter(turns.map(|(role, content)| json!({"role": role, "content": content})));
    let template = |late| {
        format!(
            "{{% for m in messages %}}{{% if m.role == 'system' and not loop.first %}}{late}{{% else %}}[{{{{ m.role }}}} {{{{ m.content }}}}]{{% endif %}}{{% endfor %}}"
        )
    };
    for late in ["", "{{ raise_exception('only first') }}"] {
        let text = render(&template(late), conversation(messages.clone(), Ending::Answer));
        assert_eq!(text, "[system A][user B][assistant C][user D\n\nE]");
    }
}

#[test]
fn a_template_as_strict_as_mistrals_takes_any_history_of_calls() {
    let template = "{% for m in messages if m.role != 'tool' and not m.tool_calls %}\
        {% if (m.role == 'user') != (loop.index0 % 2 == 0) %}{{ raise_exception('order') }}{% endif %}\
        {% endfor %}{% for m in messages %}{% for c in m.tool_calls or [] %}\
        {% if c.id | length != 9 %}{{ raise_exception('id') }}{% endif %}\
        [TOOL_CALLS]{{ c.function.name }}[ARGS]{{ c.function.arguments | tojson }}{% endfor %}\
        {% if not m.tool_calls %}({{ m.content }}){% endif %}{% endfor %}";
    let call = json!({"id": "call_1", "function": {"name": "f", "arguments": {}}});
    let round = [
        json!({"role": "assistant", "content": "Wait.", "tool_calls": [call]}),
        json!({"role": "tool", "tool_call_id": "call_1", "content": "R"}),
    ];
    let user = [json!({"role": "user", "content": "U"})];
    let messages = [&user[..], &round, &round, &user].concat();
    let text = render(template, conversation(messages.into(), Ending::Answer));
    assert_eq!(text, format!("(U){}( )(U)", "[TOOL_CALLS]f[ARGS]{}(R)".repeat(2)));
}

#[test]
fn a_final_message_can_be_continued() {
    let messages =
        json!([{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Well, "}]);
    let text = open(XING).1.render(conversation(messages, Ending::Continue)).unwrap();
    assert_eq!(text, "<_system><_user>Hi<_bot><think>\n\n</think>Well, ");
}

#[test]
fn quoted_text_gets_the_tokens_that_it_would_if_there_were_no_control_tokens() {
    let fragments = [
        "<_end>",
        "<_user>",
        "<think>",
        "</tool_call>",
        "<_",
        "end>",
        "<",
        " ",
        "\n",
        "a",
        "重",
        "\u{fdd0}",
    ];
    let ((tokenizer, _), mut rng) = (open(XING), fastrand::Rng::with_seed(4));
    for _ in 0..2000 {
        let text: String = (0..rng.usize(..8)).filter_map(|_| rng.choice(fragments)).collect();
        let mut conversation =
            conversation(json!([{"role": "user", "content": text}]), Ending::Answer);
        conversation.quote(&tokenizer);
        let quoted = conversation.messages[0]["content"].as_str().unwrap();
        assert_eq!(unquote(quoted), text);
        assert_eq!(
            tokenizer.encode(quoted, Encoding { is_quoted: true, ..Encoding::VERBATIM }).unwrap(),
            tokenizer
                .encode(&text, Encoding { parse_special: false, ..Encoding::VERBATIM })
                .unwrap(),
            "{text:?}"
        );
    }
}

#[test]
fn breakers_are_found_inside_and_across_tokens() {
    use crate::sampling::{Candidates, Sampler, SamplerSettings};
    let (tokenizer, _) = open(XING);
    let repeats = |breakers: &[&str]| {
        let history = tokenizer.encode("1234\n1234", Encoding::VERBATIM).unwrap();
        let dry_breakers =
            dry_breakers(&tokenizer, &Vec::from_iter(breakers.iter().map(|&b| b.to_owned())))
                .unwrap();
        let settings = SamplerSettings {
            dry_multiplier: 5.0,
            temperature: 0.0,
            dry_breakers,
            ..SamplerSettings::default()
        };
        let (newline, mut logits) = (tokenizer.find("\n").unwrap(), vec![0.0; 768]);
        logits[newline.index()] = 1.0;
        Sampler::new(Arc::new(settings), 0, &history)
            .sample(&logits, &mut Candidates::default())
            .token
            == newline
    };
    assert_eq!(
        [&[][..], &["\n"], &["3"], &["x"], &["23"], &["24"]].map(repeats),
        [false, true, true, false, true, false]
    );
}
