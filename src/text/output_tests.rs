//! Tests of the whole way from a model's tokens to its reasoning, content and calls.

use std::sync::Arc;

use serde_json::json;

use super::{
    calls::{Tool, Toolbox},
    output::Reading,
    reasoning::Reasoning,
    tests::open,
    *,
};
use crate::fixtures::XING;

const CALL: &str =
    "<tool_call>ship<param_key>zip</param_key><param_value>1</param_value></tool_call>";

struct ToolUser {
    tokenizer: Arc<Tokenizer>,
    tools: Toolbox,
}

impl ToolUser {
    fn new() -> Self {
        let (tokenizer, template) = open(XING);
        let parameters = json!({"properties": {"zip": {"type": "string"}}});
        let ship = Tool { name: "ship".to_owned(), parameters, ..Tool::default() };
        let tools = template.toolbox(&tokenizer, vec![ship], true);
        Self { tokenizer: Arc::new(tokenizer), tools }
    }

    /// The reasoning, the content, and the calls' names and arguments.
    fn read(&self, said: &str, reading: Reading, stops: &[&str], was_cut: bool) -> [String; 3] {
        let stops =
            StopStrings::new(stops.iter().map(|&stop| stop.to_owned()), StopOptions::default());
        let reading = Reading { tools: Some(self.tools.clone()), ..reading };
        let mut reader = OutputReader::new(Arc::clone(&self.tokenizer), &[], stops, reading);
        let (mut output, mut parts) = (Output::default(), <[String; 3]>::default());
        for token in self.tokenizer.encode(said, Encoding::VERBATIM).unwrap() {
            reader.push(token, &mut output);
        }
        reader.finish(was_cut, &mut output);
        for segment in output {
            match segment {
                Segment::Reasoning(text) => parts[0] += &text,
                Segment::Content(text) => parts[1] += &text,
                Segment::Call { name: text, .. } | Segment::Arguments { json: text, .. } => {
                    parts[2] += &text;
                }
                Segment::CallEnd => {}
            }
        }
        parts
    }

    fn says(&self, said: &str, reasoning: Reasoning, stops: &[&str]) -> [String; 3] {
        self.read(said, Reading { reasoning, ..Reading::default() }, stops, false)
    }
}

#[test]
fn a_tag_is_markup_only_where_the_format_puts_one() {
    use Reasoning::{Ignored, Open, Over, Possible};
    let (model, ship) = (ToolUser::new(), r#"ship{"zip":"1"}"#);
    let mention = "Split on `</think>` and drop `<think>` too.";
    let example = format!("I could say {CALL}");
    for (start, said, expected) in [
        (
            Open,
            "\nHm.\n\nYes.\n</think>\n\nThe 龘 answer \n",
            ["Hm.\n\nYes.", "The 龘 answer \n", ""],
        ),
        (Possible, "\n<think>\nhm</think>ok", ["hm", "ok", ""]),
        (Open, "never closed\n", ["never closed\n", "", ""]),
        (Possible, " plain<_pad>text", ["", " plaintext", ""]),
        (Ignored, "</think>ok<tool_call>", ["", "</think>ok<tool_call>", ""]),
        (Over, "</think>ok", ["", "ok", ""]),
        (Open, &format!("hm</think>{mention}"), ["hm", mention, ""]),
        (Possible, mention, ["", mention, ""]),
        (Open, "<think>a <think> b</think></think>", ["a <think> b", "</think>", ""]),
        (Open, "The <tool_call> format.</think>ok", ["The <tool_call> format.", "ok", ""]),
        (Open, &format!("{example}\n</think>No."), [&example, "No.", ""]),
        (Open, &format!("{example} but no"), [&format!("{example} but no"), "", ""]),
        (Open, &format!("{example}\n"), ["I could say", "", ship]),
        (Open, &format!("Use <tool_call>x{CALL}"), ["Use", "", &format!("x{{}}{ship}")]),
        (Open, &format!("Use <tool_call>!{CALL}"), ["Use <tool_call>!", "", ship]),
        (Over, &CALL.replace('1', "<_user>"), ["", "", r#"ship{"zip":"<_user>"}"#]),
    ] {
        assert_eq!(model.says(said, start, &[]), expected, "{said}");
    }
}

#[test]
fn stop_strings_reach_across_tokens_and_apply_only_to_the_answers_text() {
    let model = ToolUser::new();
    for (said, stop, expected) in [
        ("</think>red green blue", "en bl", ["", "red gre", ""]),
        ("</think>red green", "en bl", ["", "red green", ""]),
        ("a\n\nb\n</think>\n\nc\n\nd", "\n\n", ["a\n\nb", "c", ""]),
        (&format!("</think>a{CALL}b1c{CALL}"), "1", ["", "ab", r#"ship{"zip":"1"}"#]),
    ] {
        assert_eq!(model.says(said, Reasoning::Open, &[stop]), expected, "{said}");
    }
}

/// The tags, parts of calls, and characters that occur in no markup.
const FRAGMENTS: [&str; 19] = [
    "<think>",
    "</think>",
    "<tool_call>",
    "</tool_call>",
    "<tool_response>",
    "<tool_call>ship<param_key>zip</param_key><param_value>",
    r#"<tool_call>{"name": "ship", "arguments": {"zip": ""#,
    "<param_key>",
    "</param_key>",
    "<param_value>",
    "</param_value>",
    CALL,
    "\"}}",
    " ",
    "\n",
    "`",
    "7",
    "8",
    "龘",
];

fn jumble(rng: &mut fastrand::Rng, fragments: &[&str]) -> String {
    (0..rng.usize(..9)).filter_map(|_| rng.choice(fragments).copied()).collect()
}

#[test]
fn whatever_the_model_says_each_character_arrives_once() {
    let (model, mut rng) = (ToolUser::new(), fastrand::Rng::with_seed(1));
    for _ in 0..5000 {
        let (said, was_cut) = (jumble(&mut rng, &FRAGMENTS), rng.bool());
        let starts = [Reasoning::Open, Reasoning::Possible, Reasoning::Over];
        let reading = Reading { reasoning: rng.choice(starts).unwrap(), ..Reading::default() };
        let read = model.read(&said, reading.clone(), &[], was_cut).concat();
        for c in ['`', '7', '8', '龘'] {
            assert_eq!(read.matches(c).count(), said.matches(c).count(), "{said:?} gave {read:?}");
        }
        let inlined = Reading { inlines_reasoning: true, ..reading };
        let [_, content, calls] = model.read(&said, inlined, &[], was_cut);
        assert!(content == said || !calls.is_empty(), "{said:?} gave {content:?}");
    }
}

#[test]
fn reasoning_an_answer_and_a_call_come_back_whatever_tags_they_mention() {
    let (model, mut rng) = (ToolUser::new(), fastrand::Rng::with_seed(2));
    let mut text = |without: &[&str]| {
        let mut allowed = FRAGMENTS.to_vec();
        allowed.retain(|fragment| !without.iter().any(|part| fragment.contains(part)));
        format!("7{}8", jumble(&mut rng, &allowed).replace("<tool_call>", "<tool_call>`"))
    };
    for _ in 0..2000 {
        let (reasoning, answer) = (text(&["</think>"]), text(&[]));
        let value = text(&[]).replace("</param_value>", "</param_value>`");
        let said = format!("{reasoning}\n</think>{answer}{}", CALL.replace('1', &value));
        let call = format!("ship{}", json!({"zip": value}));
        assert_eq!(model.says(&said, Reasoning::Open, &[]), [reasoning, answer, call], "{said}");
    }
}
