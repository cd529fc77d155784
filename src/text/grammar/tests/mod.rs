mod driver;
mod judge;
mod languages;
mod schemas;

use std::sync::Arc;

use anyhow::Result;
use serde_json::{Value as Json, json};

use self::driver::{parse, rounds};
use super::*;
use crate::{
    fixtures::XING,
    sampling::{Candidates, Grammar, Guide, Sampler, SamplerSettings},
    text::{
        ChatTemplate, Constraint, Encoding, OutputReader, Segment, StopStrings, Tokenizer,
        calls::{self, Tool, Toolbox},
        output::Reading,
        tests::open,
    },
    token::TokenId,
};

struct GrammarRig {
    tokenizer: Arc<Tokenizer>,
    template: ChatTemplate,
    grammars: Grammars,
}

impl GrammarRig {
    fn new(model: &str) -> Self {
        let (tokenizer, template) = open(model);
        let tokenizer = Arc::new(tokenizer);
        Self { grammars: Grammars::new(Arc::clone(&tokenizer)), tokenizer, template }
    }

    /// Samples greedily from `logit` under `grammar`. Returns the tokens before the end token, or
    /// `None` if that does not come in time.
    fn generate(
        &self,
        grammar: &Grammar,
        mut logit: impl FnMut(usize, TokenId) -> f32,
    ) -> Option<Vec<TokenId>> {
        let ends = self.tokenizer.end_tokens();
        let settings = Arc::new(SamplerSettings { temperature: 0.0, ..SamplerSettings::default() });
        let mut sampler =
            Sampler::new(settings, 0, &[]).guided(Guide::new(None, Some(grammar.clone()), ends));
        let mut tokens = Vec::new();
        for at in 0..600 {
            let logits = Vec::from_iter((0..768).map(|id| logit(at, TokenId(id))));
            let token = sampler.sample(&logits, &mut Candidates::default()).token;
            assert!(!sampler.is_stuck(), "after {:?}", self.tokenizer.decode(&tokens));
            if ends.contains(&token) {
                return Some(tokens);
            }
            tokens.push(token);
        }
        None
    }

    fn allows(&self, grammar: &Grammar, text: &str) -> bool {
        // The newline takes the space that SentencePiece puts first.
        let tokens = self.tokenizer.encode(&format!("\n{text}"), Encoding::VERBATIM).unwrap();
        let newline = tokens.iter().position(|&token| Some(token) == self.tokenizer.newline());
        let (wanted, end) = (&tokens[newline.unwrap() + 1..], self.tokenizer.end_tokens()[0]);
        let mut is_refused = false;
        let said = self.generate(grammar, |at, token| {
            is_refused |= at > wanted.len();
            f32::from(token == wanted.get(at).copied().unwrap_or(end))
        });
        !is_refused && said.as_deref() == Some(wanted)
    }

    #[track_caller]
    fn check(&self, answer: Answer, allowed: &[&str], refused: &[&str]) {
        let grammar = self.grammars.compile(answer).unwrap();
        allowed.iter().for_each(|text| assert!(self.allows(&grammar, text), "refuses {text:?}"));
        refused.iter().for_each(|text| assert!(!self.allows(&grammar, text), "allows {text:?}"));
    }
}

fn constrained(constraint: &Constraint) -> Answer<'_> {
    Answer { constraint: Some(constraint), ..Answer::default() }
}

#[test]
fn each_kind_of_constraint_binds_the_whole_text() {
    let rig = GrammarRig::new(XING);
    let tree = json!({"type": "array", "items": {"anyOf": [{"type": "integer"}, {"$ref": "#"}]}});
    let check =
        |constraint, allowed, refused| rig.check(constrained(&constraint), allowed, refused);
    check(
        Constraint::Schema(tree),
        &["[]", "[1, [2,[]]]", "[\n  1\n]"],
        &["[1.5]", "[1", "[] ", "[   1]"],
    );
    check(
        Constraint::Schema(json!({"type": "integer", "minimum": i64::MIN, "maximum": u64::MAX})),
        &["-12", "0"],
        &["1.5"],
    );
    check(
        Constraint::Regex(r"^\d{2}/(é|b+)$".into()),
        &["12/é", "12/bbb"],
        &["12/", "12/éb", "１2/b"],
    );
    check(
        Constraint::Choice(vec!["yes".into(), "yes, \"sir\"".into()]),
        &["yes", "yes, \"sir\""],
        &["yes,", ""],
    );
    check(Constraint::Grammar("start: \"(\" start? \")\"".into()), &["()", "(())"], &["(()"]);
}

#[test]
fn gbnf_means_what_it_means_to_llama_cpp() {
    let rig = GrammarRig::new(XING);
    let check = |source: &str, allowed: &[&str], refused: &[&str]| {
        for source in [
            source.to_owned(),
            format!("\u{feff}# saved on Windows\n{source}\n").replace('\n', "\r\n"),
        ] {
            rig.check(constrained(&Constraint::Grammar(source)), allowed, refused);
        }
    };
    check(
        r#"root ::= "a"? "ab" [^\]b-]{1,2} . # end"#,
        &["abc\n", "aabcde", "abé重"],
        &["ab]x", "ab-x", "abcdef"],
    );
    check("root ::= [a-c]+ \"c\" | \"\\u91cd\\x41\" |", &["abcc", "重A", ""], &["c"]);
    check(
        "root ::= sum\nsum ::= term (ws \"+\" ws term)*\nterm ::= [0-9]+ |\n  \"(\" ws sum ws \")\"\nws ::= \" \"*",
        &["1", "12 + (3+( 4 ))"],
        &["1 +", "(1", "1 "],
    );
    check("root ::= \"\\n\" <tool_call> <[12]>", &["\n<tool_call></tool_call>"], &["\n"]);
}

#[test]
fn a_long_gbnf_list_stays_within_the_budget() {
    let rig = GrammarRig::new(XING);
    let names = Vec::from_iter((0..5000).map(|number| format!("\"n{}\"", number * 7)));
    let choice = Constraint::Grammar(format!("root ::= {}", names.join(" | ")));
    rig.check(constrained(&choice), &["n0", "n34993"], &["n8"]);
    let sequence = Constraint::Grammar(format!("root ::= \"a\" | {}", names.join(" [0-9]+ ")));
    rig.check(constrained(&sequence), &["a"], &["n0"]);
}

#[test]
fn what_cannot_be_compiled_says_why() {
    let rig = GrammarRig::new(XING);
    let gbnf = |source: &str| Constraint::Grammar(source.to_owned());
    for (constraint, cause) in [
        (Constraint::Schema(json!({"type": "colour"})), "colour"),
        (Constraint::Schema(json!({"$ref": "#/$defs/lost"})), "/$defs/lost"),
        (Constraint::Schema(json!({"$ref": "file:///other.json"})), "other.json"),
        (Constraint::Schema(json!({"type": "array", "uniqueItems": true})), "uniqueItems"),
        (Constraint::Schema(json!({"type": "integer", "minimum": 2, "maximum": 1})), "minimum"),
        (Constraint::Regex("a(b".into()), "unclosed group"),
        (gbnf("root ::= other"), "no rule other"),
        (gbnf("root ::= \"a\" root"), "no text fits"),
        (gbnf("root ::= a\na ::= (\"b\""), "line 2: a parenthesis is not closed"),
        (gbnf(&format!("root ::= {}", "(".repeat(10_000))), "nested too deeply"),
        (gbnf(&format!("root ::= \"a\"{}", "?".repeat(500_000))), "nested too deeply"),
    ] {
        let error = rig.grammars.compile(constrained(&constraint)).err().expect(cause).to_string();
        assert!(error.contains(cause), "{error}");
    }
}

fn tools(is_strict: bool) -> Vec<Tool> {
    let ship = json!({"type": "object", "required": ["zip", "kg"], "additionalProperties": false,
    "$defs": {"tag": {"enum": ["a", "b"]}}, "properties": {
        "zip": {"type": "string", "pattern": "^\\d{5}$"},
        "kg": {"type": "integer", "minimum": 1, "maximum": 9},
        "tags": {"type": "array", "items": {"$ref": "#/$defs/tag"}, "maxItems": 2},
        "note": {"type": ["string", "null"], "maxLength": 4},
    }});
    let tool = |name: &str, parameters| Tool {
        name: name.into(),
        parameters,
        is_strict,
        input_constraint: None,
    };
    vec![tool("ship", ship), tool("wait", Json::Null)]
}

#[test]
fn whatever_a_model_says_under_a_forced_call_reads_as_a_call_that_fits() {
    let mut rng = fastrand::Rng::with_seed(3);
    let rigs =
        [XING, "llama-tiny/model-f16.gguf", "deepseek3-tiny/model-f16.gguf", "openpangu-tiny"]
            .map(GrammarRig::new);
    for (rig, format) in rigs.iter().flat_map(|rig| calls::FORMATS.map(|format| (rig, format))) {
        let toolbox = rig.toolbox(format, tools(false));
        let calling =
            Some(Calling { toolbox: &toolbox, among: &["ship".into()], is_required: true });
        let grammar = rig.grammars.compile(Answer { calling, ..Answer::default() }).unwrap();
        for _ in 0..8 {
            let tokens = rig.generate(&grammar, |_, _| rng.f32()).unwrap();
            let reading = Reading { tools: Some(toolbox.clone()), ..Reading::default() };
            let mut reader =
                OutputReader::new(Arc::clone(&rig.tokenizer), &[], StopStrings::default(), reading);
            let mut output = Default::default();
            tokens.iter().for_each(|&token| reader.push(token, &mut output));
            let [Segment::Call { name, .. }, Segment::Arguments { json, .. }, Segment::CallEnd] =
                output.segments()
            else {
                panic!("{output:?}")
            };
            let call: Json = serde_json::from_str(json).unwrap();
            let (zip, tags) = (
                call["zip"].as_str().unwrap(),
                call.get("tags").map(|tags| tags.as_array().unwrap()),
            );
            assert!(name == "ship" && zip.len() == 5 && zip.parse::<u32>().is_ok(), "{json}");
            assert!((1..=9).contains(&call["kg"].as_i64().unwrap()), "{json}");
            assert!(tags.into_iter().flatten().all(|tag| tag == "a" || tag == "b"), "{json}");
            assert!(
                call["note"].is_null() || call["note"].as_str().unwrap().chars().count() <= 4,
                "{json}"
            );
        }
    }
}

#[test]
fn a_format_that_lists_its_calls_does_so_in_one_pair_of_tags() {
    let rig = GrammarRig::new(XING);
    let toolbox = Toolbox { allows_parallel: true, ..rig.toolbox(calls::FORMATS[3], tools(true)) };
    let calling = Some(Calling { toolbox: &toolbox, among: &[], is_required: true });
    let (call, list) = (r#"{"name": "wait", "arguments": {}}"#, |calls: &str| {
        format!("<|tool_call_start|>\n[{calls}]\n<|tool_call_end|>")
    });
    rig.check(
        Answer { calling, ..Answer::default() },
        &[&list(&format!("{call}, {call}"))],
        &[&list(call).repeat(2), &list("")],
    );
}

#[test]
fn a_strict_tool_binds_its_calls_and_leaves_the_text_free() {
    let rig = GrammarRig::new(XING);
    let toolbox = rig.template.toolbox(&rig.tokenizer, tools(true), true);
    let calling = Some(Calling { toolbox: &toolbox, among: &[], is_required: false });
    let ship = |zip, kg| {
        let pair =
            |key, value| format!("<param_key>{key}</param_key><param_value>{value}</param_value>");
        format!("Now.<tool_call>ship{}{}</tool_call>", pair("zip", zip), pair("kg", kg))
    };
    rig.check(
        Answer { calling, ..Answer::default() },
        &[
            "No call.",
            &ship("10115", "3"),
            "<tool_call>wait</tool_call><tool_call>wait</tool_call>",
        ],
        &[
            &ship("1011", "3"),
            &ship("10115", "heavy"),
            "<tool_call>ship</tool_call>",
            "<tool_call>other</tool_call>",
        ],
    );
}

#[test]
fn a_bare_string_ends_at_its_first_closing_tag_whatever_its_bounds() {
    let rig = GrammarRig::new(XING);
    for (mut schema, allowed, refused) in [
        (json!({"maxLength": 500_000}), "</div>", "a</param_value>b"),
        (json!({"minLength": 3, "maxLength": 2000}), "</d", "a</param_value>b"),
        (json!({"minLength": 1, "maxLength": 3}), "重重重", "abcd"),
        (json!({"pattern": "^[a-z]+$", "maxLength": 2000}), "abc", "aBc"),
        (json!({"format": "ipv4"}), "10.0.255.1", "10.0.256.1"),
        (json!({"pattern": "x"}), "<x>", "a</param_value>x"),
    ] {
        schema["type"] = json!("string");
        let tool = Tool {
            name: "t".into(),
            parameters: json!({"properties": {"k": schema}}),
            is_strict: true,
            input_constraint: None,
        };
        let toolbox = rig.template.toolbox(&rig.tokenizer, vec![tool], true);
        let calling = Some(Calling { toolbox: &toolbox, among: &[], is_required: true });
        let call = |text| {
            format!(
                "<tool_call>t<param_key>k</param_key><param_value>{text}</param_value></tool_call>"
            )
        };
        rig.check(Answer { calling, ..Answer::default() }, &[&call(allowed)], &[&call(refused)]);
    }
}
