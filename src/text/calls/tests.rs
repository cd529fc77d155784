use serde_json::{Value as Json, json};

use super::{
    formats::{BareJson, QwenCoder, XING4_0},
    *,
};
use crate::text::{Output, Segment};

fn toolbox(format: &'static dyn CallFormat) -> Toolbox {
    let parameters = json!({"$defs": {"count": {"type": "integer"}}, "properties": {
           "zip": {"type": "string"},
           "kg": {"$ref": "#/$defs/count"},
           "tags": {"type": "array"},
           "note": {"anyOf": [{"type": "string"}, {"type": "null"}]},
           "size": {"enum": ["1", "2"]},
           "level": {"enum": ["None", "1", 2, null]},
    "point": {"properties": {}},
    "either": {"type": ["string", "boolean"]},
       }});
    let tool =
        |name: &str| Tool { name: name.into(), parameters: parameters.clone(), ..Tool::default() };
    Toolbox {
        tools: [tool("ship"), tool("post__track")].into(),
        allows_parallel: true,
        format,
        tag_tokens: None,
    }
}

fn read<'a>(tools: Toolbox, pieces: impl IntoIterator<Item = &'a str>, was_cut: bool) -> Output {
    let (mut reader, mut output) = (CallReader::new(tools), Output::default());
    pieces.into_iter().for_each(|piece| output.append(reader.read(piece)));
    output.append(reader.finish(was_cut));
    output
}

/// A call is shown as `«name arguments»`.
fn show(output: &Output) -> String {
    let show = |segment: &Segment| match segment {
        Segment::Call { name, .. } => format!("«{name} "),
        Segment::CallEnd => "»".to_owned(),
        Segment::Reasoning(text)
        | Segment::Content(text)
        | Segment::Arguments { json: text, .. } => text.clone(),
    };
    output.segments().iter().map(show).collect()
}

#[track_caller]
fn check(format: &'static dyn CallFormat, text: &str, expected: &str) {
    assert_eq!(show(&read(toolbox(format), [text], false)), expected);
}

fn pair(key: &str, value: &str) -> String {
    format!("<param_key>{key}</param_key><param_value>{value}</param_value>")
}

#[test]
fn a_bare_value_gets_the_type_of_its_schema() {
    for (key, value, json) in [
        ("zip", "01067", r#""01067""#),
        ("zip", "10115", r#""10115""#),
        ("zip", "", r#""""#),
        ("zip", "null", r#""null""#),
        ("zip", "  \"a\\\n</param_key></tool_call>\n", r#""  \"a\\\n</param_key></tool_call>\n""#),
        ("kg", " 3\n", "3"),
        ("kg", "heavy", r#""heavy""#),
        ("kg", "123456789012345678901234567890", "123456789012345678901234567890"),
        ("tags", r#"["a"]"#, r#"["a"]"#),
        ("tags", "('it\\'s', True, {'a': None},)", r#"["it's", true, {"a": null}]"#),
        ("note", "true", r#""true""#),
        ("note", "null", "null"),
        ("note", "nullable", r#""nullable""#),
        ("size", "2", r#""2""#),
        ("level", "None", r#""None""#),
        ("level", "1", r#""1""#),
        ("level", "2", "2"),
        ("point", "{}", "{}"),
        ("either", "true", "true"),
        ("either", "5", r#""5""#),
        ("unlisted", "5", "5"),
        ("unlisted", "five", r#""five""#),
    ] {
        let text = format!("<tool_call>ship{}</tool_call>", pair(key, value));
        check(&XING4_0, &text, &format!(r#"«ship {{"{key}":{json}}}»"#));
    }
}

#[test]
fn xings_markup_is_read_as_loosely_as_its_makers_read_it() {
    let (zip, call) = (pair("zip", "1"), r#"«ship {"zip":"1"}»"#);
    check(
        &XING4_0,
        "<tool_call> ship\n<param_key> zip </param_key>\n<param_value>1</param_value>\n</tool_call>",
        call,
    );
    check(&XING4_0, r#"<tool_call>ship{"zip": 1}</tool_call>"#, call);
    check(&XING4_0, r#"<tool_call>{"name": "ship", "arguments": {"zip": "1"}}</tool_call>"#, call);
    check(&XING4_0, &format!("<tool_call>ship{zip}"), call);
    check(
        &XING4_0,
        &format!("<tool_call>ship{zip}<tool_call>track</tool_call>"),
        &format!("{call}«post__track {{}}»"),
    );
    check(&XING4_0, "<tool_call>unheard_of</tool_call>", "«unheard_of {}»");
}

#[test]
fn json_calls_are_read_in_each_form_that_models_write() {
    for body in [
        "\n{\"name\": \"ship\", \"arguments\": {\"zip\": \"1\", \"kg\": 3}}\n",
        r#"[{"name":"ship","parameters":{"zip":1,"kg":"3"}}]"#,
        r#"{"arguments": {"zip": "1", "kg": 3}, "name": "ship"}"#,
        r#"{"name": "ship", "arguments": "{\"zip\": \"1\", \"kg\": 3}"}"#,
        "{'name': 'ship', 'arguments': {'zip': '1', 'kg': 3}}",
        r#"{"name": "ship", "arguments": {"zip": "1" "kg": 3"#,
    ] {
        check(
            &JsonCalls,
            &format!("<tool_call>{body}</tool_call>"),
            r#"«ship {"zip":"1","kg":3}»"#,
        );
    }
    check(
        &JsonCalls,
        "<tool_call>[{\"name\": \"track\"}, {\"name\": \"ship\", \"arguments\": {\"zip\": \"}\n</tool_call>\"}}]",
        r#"«post__track {}»«ship {"zip":"}\n</tool_call>"}»"#,
    );
}

#[test]
fn text_around_calls_is_content_and_so_is_what_only_looks_like_a_call() {
    check(&XING4_0, "Sure.\n<tool_call>ship</tool_call>\n\nDone. ", "Sure.«ship {}»\nDone. ");
    check(
        &XING4_0,
        "\n<tool_call>ship</tool_call>\nA<tool_call>ship</tool_call> B",
        "«ship {}»A«ship {}» B",
    );
    for format in FORMATS {
        for text in [
            "a <tool",
            "a </tool_call> b",
            "Write <tool_call> and then a name </tool_call>.",
            "Between <tool_call> and </tool_call>",
            "End with `<tool_call>`.",
            "Write `<tool_call>name</tool_call>` to call.",
            " \n",
        ] {
            check(format, text, text);
        }
    }
}

#[test]
fn a_call_that_is_cut_off_is_not_closed_up() {
    let pairs = "<tool_call>ship<param_key>zip</param_key><param_value>10</param_v";
    let json = r#"<tool_call>{"name": "ship", "arguments": {"zip": "10"#;
    for text in [pairs, json] {
        assert_eq!(show(&read(toolbox(&XING4_0), [text], true)), r#"«ship {"zip":"10"#);
    }
    for (rest, arguments) in [
        ("ta", r#"{"ta"#),
        ("tags</param_key><param_value>[1, 2", r#"{"tags":[1, 2"#),
        ("either</param_key><param_value>ma", r#"{"either":"ma"#),
        ("kg</param_key><param_value>3</param_value>", r#"{"kg":3"#),
    ] {
        let text = format!("<tool_call>ship<param_key>{rest}");
        assert_eq!(show(&read(toolbox(&XING4_0), [&*text], true)), format!("«ship {arguments}"));
    }
}

#[test]
fn without_parallel_calls_the_first_is_the_last() {
    let tools = Toolbox { allows_parallel: false, ..toolbox(&XING4_0) };
    let text = "<tool_call>ship</tool_call> and <tool_call>track</tool_call>";
    assert_eq!(show(&read(tools, [text], false)), "«ship {}»");
}

const FRAGMENTS: &[&str] = &[
    "<tool_call>",
    "</tool_call>",
    "<tool_call>ship<param_key>zip</param_key><param_value>",
    r#"<tool_call>{"name": "ship", "arguments": {"#,
    r#"{"name": "ship", "parameters": {"#,
    "<|tool_call_start|>[",
    "[TOOL_CALLS]",
    "[TOOL_CALLS]ship[ARGS]{",
    "<｜tool▁calls▁begin｜><｜tool▁call▁begin｜>ship<｜tool▁sep｜>",
    "<｜tool▁call▁end｜>",
    "<tool_call>\n<function=ship>\n<parameter=zip>\n",
    "<parameter=kg>",
    "\n</parameter>",
    "</function>",
    "<param_key>",
    "</param_key>",
    "<param_value>",
    "</param_value>",
    "</param_",
    "<",
    "ship",
    "kg",
    r#""zip": "#,
    r#""kg": "#,
    "{",
    "}",
    "[",
    "]",
    "\"",
    "\\",
    ",",
    " ",
    "\n",
    "3",
    "null",
    r"\ud83d",
    r"\ude00",
    "'",
    "重",
];

fn jumble(rng: &mut fastrand::Rng) -> String {
    (0..rng.usize(..14)).map(|_| FRAGMENTS[rng.usize(..FRAGMENTS.len())]).collect()
}

#[test]
fn any_cutting_of_any_text_reads_the_same_loses_nothing_and_a_whole_call_is_json() {
    let (mut rng, mut whole_calls) = (fastrand::Rng::with_seed(7), 0);
    for _ in 0..30_000 {
        let (text, was_cut) = (jumble(&mut rng) + ["", "}}", "\"}}"][rng.usize(..3)], rng.bool());
        let tools = toolbox(FORMATS[rng.usize(..FORMATS.len())]);
        let whole = read(tools.clone(), [&*text], was_cut);
        assert_eq!(
            read(tools, text.split_inclusive(|_| rng.u8(..4) == 0), was_cut),
            whole,
            "{text}"
        );
        for neighbours in whole.segments().windows(2) {
            if let [Segment::Arguments { json, .. }, Segment::CallEnd] = neighbours {
                assert!(serde_json::from_str::<Json>(json).is_ok(), "{text} gave {json}");
                whole_calls += 1;
            }
        }
        assert_eq!(show(&whole).matches('重').count(), text.matches('重').count(), "{text}");
        if !whole.segments().iter().any(|segment| matches!(segment, Segment::Call { .. })) {
            assert_eq!(whole.content(), text);
        }
    }
    assert!(whole_calls > 1000);
}

#[test]
fn a_backslash_that_escapes_nothing_stands_for_itself() {
    for (written, meant) in [
        (
            r#"{"zip": "\d+\u00e9\u12 \'\ud83d\ude00\ud83d"}"#,
            r#"{"zip":"\\d+\u00e9\\u12 '\ud83d\ude00\\ud83d"}"#,
        ),
        (r#"{"tags": ['\d"\'']}"#, r#"{"tags":["\\d\"'"]}"#),
    ] {
        let call = format!(r#"<tool_call>{{"name": "ship", "arguments": {written}}}</tool_call>"#);
        check(&JsonCalls, &call, &format!("«ship {meant}»"));
    }
}

#[test]
fn each_familys_markup_is_recognised_and_read() {
    let deepseek = |calls: [&str; 2], between| {
        let calls = calls.map(|call| format!("<｜tool▁call▁begin｜>{call}<｜tool▁call▁end｜>"));
        format!("<｜tool▁calls▁begin｜>{}<｜tool▁calls▁end｜>", calls.join(between))
    };
    for text in [
        "<tool_call>ship<arg_key>kg</arg_key><arg_value>3</arg_value></tool_call><tool_call>wait</tool_call>".to_owned(),
        "<|tool_call_start|>\n[{\"name\": \"ship\", \"arguments\": {\"kg\": 3}}, {\"name\": \"wait\", \"arguments\": {}}]\n<|tool_call_end|>".to_owned(),
        "<tool_call>\n<function=ship>\n<parameter=kg>\n3\n</parameter>\n</function>\n</tool_call>\n<tool_call>\n<function=wait>\n</function>\n</tool_call>".to_owned(),
        r#"[TOOL_CALLS] [{"name": "ship", "arguments": {"kg": 3}, "id": "a1b2c3d4e"}, {"name": "wait", "arguments": {}}]"#.to_owned(),
        r#"[TOOL_CALLS]ship[CALL_ID]a1b2c3d4e[ARGS]{"kg": 3}[TOOL_CALLS]wait[ARGS]{}"#.to_owned(),
        deepseek(["ship<｜tool▁sep｜>{\"kg\": 3}", "wait<｜tool▁sep｜>"], ""),
        deepseek(["function<｜tool▁sep｜>ship\n```json\n{\"kg\": 3}\n```", "function<｜tool▁sep｜>wait\n```json\n{}\n```"], "\n"),
    ] {
        let rendering = format!("Call like this: {}\nNow: {text}", text.replace("ship", "example"));
        let format = format_of(&rendering, "ship", &json!({"kg": 3})).expect(&text);
        check(format, &format!("Sure.{text}"), r#"Sure.«ship {"kg":3}»«wait {}»"#);
    }
}

/// Whether `text` has a value's closing tag right before other markup. The format is ambiguous
/// there.
fn looks_like_the_end_of_a_value(text: &str) -> bool {
    let next_markup = ["<param_key>", "<tool_call>", "</tool_call>"];
    let mut after_tags = text.split("</param_value>").skip(1);
    after_tags.any(|rest| next_markup.iter().any(|tag| rest.trim_start().starts_with(tag)))
}

#[test]
fn a_value_can_hold_its_own_closing_tag_and_even_whole_calls() {
    let quoted = example(&XING4_0, "track", &json!({"a": "1", "b": "2"}));
    for value in [
        "a</param_value>b",
        "</param_value> </param_value>",
        &format!("Write {quoted}{quoted} to call it."),
        &quoted,
        "<param_key>k</param_key><param_value>",
    ] {
        let arguments = json!({"zip": value, "kg": 3});
        let call = example(&XING4_0, "ship", &arguments);
        check(&XING4_0, &call, &format!("«ship {arguments}»"));
        check(
            &XING4_0,
            &format!("{call}{call}Ok"),
            &(format!("«ship {arguments}»").repeat(2) + "Ok"),
        );
    }
}

#[test]
fn a_missing_or_doubled_tag_is_made_up_for() {
    for (pairs, read) in [
        ("<param_key>zip</param_key>1</param_value>", r#"{"zip":"1"}»"#),
        ("<param_key>zip</param_key>1", r#"{"zip":"1"}»"#),
        ("<param_key>zip<param_value>1</param_value>", r#"{"zip":"1"}»"#),
        ("<param_key><param_key>zip</param_key></param_key><param_value>1", r#"{"zip":"1"}»"#),
        ("<param_key>zip</param_key>1<param_key>kg</param_key>3", r#"{"zip":"1","kg":3}»"#),
        (
            &format!("<param_key>zip</param_key><param_value>1{}", pair("kg", "3")),
            r#"{"zip":"1","kg":3}»"#,
        ),
        ("<param_key>zip 1", r#"{"zip 1":""}»"#),
        ("<param_key>zip</param_key>is<param_value>1</param_value>", r#"{"zip":"1"}»is"#),
    ] {
        check(&XING4_0, &format!("<tool_call>ship{pairs}</tool_call>"), &format!("«ship {read}"));
    }
    let text = "<tool_call>ship zip</param_key><param_value>1</param_value></tool_call>";
    check(&XING4_0, text, text);
}

#[test]
fn a_mistake_in_json_loses_no_data() {
    for (body, read) in [
        (r#"{"name": "ship", "zip": "1", "id": 2}"#, r#"«ship {"zip":"1","id":2}»"#),
        (r#"{"kg": 3, "name": "ship", "arguments": {"zip": "1"}}"#, r#"«ship {"kg":3,"zip":"1"}»"#),
        (
            r#"{"name": "ship", "arguments": {"zip": "1"}, "kg": 3}"#,
            r#"«ship {"zip":"1"}», "kg": 3}"#,
        ),
        (r#"{"name": "ship", "arguments": {}, "id": "7"}"#, "«ship {}»"),
        (r#"{"name": "ship", "arguments": {"zip": "a "b" c"}}"#, r#"«ship {"zip":"a \"b\" c"}»"#),
        (r#"{"name": "ship", "arguments": {"zip"}}"#, r#"«ship {}»"zip""#),
        (r#"{"name": "track"} {"nome": 1}"#, r#"«post__track {}»{"nome": 1}</tool_call>"#),
        (
            r#"{"arguments": {"kg": 100000000000000000001}, "name": "ship"}"#,
            r#"«ship {"kg":100000000000000000001}»"#,
        ),
    ] {
        check(&JsonCalls, &format!("<tool_call>{body}</tool_call>"), read);
    }
}

#[test]
fn llamas_answer_is_a_call_only_if_it_starts_with_one_of_an_offered_tool() {
    let call = r#"{"name": "ship", "parameters": {"kg": "3"}}"#;
    check(&BareJson, &format!("\n{call}; {call}"), &r#"«ship {"kg":3}»"#.repeat(2));
    check(&BareJson, r#"{"type": "function", "name": "ship", "parameters": "{}"}"#, "«ship {}»");
    for text in [
        &format!("Like so: {call}"),
        r#"{"name": "ship", "kg": 3}"#,
        r#"{"name": "Ada", "parameters": {}}"#,
    ] {
        check(&BareJson, text, text);
    }
}

fn is_qwen_coder(format: &dyn CallFormat) -> bool {
    format.write("f", &json!({})).contains("<function=")
}

#[test]
fn qwen_coders_values_lose_only_the_newlines_around_them() {
    let quoted = example(&QwenCoder, "track", &json!({"a": "1", "b": "2"}));
    for value in [
        "",
        "\n",
        "\n  if a > b:\n    <div>\n\n",
        "a\n</parameter>\nb",
        "</parameter> is a tag, and so is\n</function> here",
        &format!("Write\n{quoted}\n{quoted}\nto call it."),
        &quoted,
    ] {
        let arguments = json!({"zip": value, "kg": 3});
        let (call, read) = (example(&QwenCoder, "ship", &arguments), format!("«ship {arguments}»"));
        check(&QwenCoder, &format!("{call}\n{call}"), &read.repeat(2));
    }
}

#[test]
fn qwen_coders_usual_slips_are_made_up_for() {
    for body in [
        "<function=ship><parameter=zip>1</parameter><parameter=either>True</parameter></function>",
        "\n<function=ship>\n<parameter=zip>\n1\n</parameter>\n<parameter=either>\ntrue\n</function>\n",
        "\n<function=ship>\n<parameter=zip>\n1\n</parameter>\n<parameter=either>\ntrue\n</parameter>\n",
        r#"{"name": "ship", "arguments": {"zip": "1", "either": true}}"#,
    ] {
        let text = format!("<tool_call>{body}</tool_call>");
        check(&QwenCoder, &text, r#"«ship {"zip":"1","either":true}»"#);
    }
}

#[test]
fn qwen_coders_call_may_lack_its_opening_tag_at_the_start_of_a_line() {
    let (call, read) =
        ("<function=ship>\n<parameter=kg>\n3\n</parameter>\n</function>", r#"«ship {"kg":3}»"#);
    check(&QwenCoder, &format!("On it.\n\n{call}\n</tool_call>"), &format!("On it.{read}"));
    check(&QwenCoder, &format!("{call}\n</tool_call>\n{call}"), &read.repeat(2));
    for text in [&format!("Write {call}"), "<div>\n<fun\n<function=sum>\n<", "a\n  <function=ship>"]
    {
        check(&QwenCoder, text, text);
    }
}

#[test]
fn any_string_comes_back_as_it_was_written() {
    let mut rng = fastrand::Rng::with_seed(8);
    for _ in 0..2000 {
        let value = jumble(&mut rng);
        if looks_like_the_end_of_a_value(&value) {
            continue;
        }
        let expected = format!("«ship {}»", json!({"zip": value}));

        // Qwen3-Coder's values with its own markup in them have a test of their own.
        let is_plain = !value.contains("<parameter=") && !value.contains("</function>");
        let is_plain = is_plain && !value.contains("</parameter>");
        for format in FORMATS.into_iter().filter(|format| is_plain || !is_qwen_coder(*format)) {
            check(format, &example(format, "ship", &json!({"zip": value})), &expected);
        }
    }
}
