//! GBNF and the grammars of custom tools allow exactly their languages.

use std::collections::BTreeSet;

use fastrand::Rng;

use super::*;
use crate::text::calls::lark_terms::literal;

const LETTERS: [&str; 3] = ["a", "b", "\""];
const LONGEST: usize = 5;
const NAMES: [&str; 3] = ["root", "one", "two"];

type Texts = BTreeSet<String>;

enum Expression {
    Text(String),
    Class(Vec<&'static str>),
    Rule(usize),
    Sequence(Vec<Expression>),
    Choice(Vec<Expression>),
    Repeat(Box<Expression>, usize, Option<usize>),
}

impl Expression {
    fn random(rng: &mut Rng, depth: usize) -> Self {
        let mut parts = || {
            Vec::from_iter((0..rng.usize(2..4)).map(|_| Self::random(rng, depth.saturating_sub(1))))
        };
        match depth {
            0 => {}
            _ if depth.is_multiple_of(2) => return Self::Choice(parts()),
            _ => {
                let repeats = [(0, None), (1, None), (0, Some(1)), (2, Some(3))];
                let parts = parts().into_iter().map(|part| match repeats.get(rng.usize(..10)) {
                    Some(&(least, most)) => Self::Repeat(Box::new(part), least, most),
                    None => part,
                });
                return Self::Sequence(parts.collect());
            }
        }
        match rng.usize(..8) {
            0 | 1 => Self::Rule(rng.usize(..NAMES.len())),
            2 => Self::Class(rng.choose_multiple(LETTERS, 2)),
            _ => Self::Text((0..rng.usize(..3)).map(|_| LETTERS[rng.usize(..3)]).collect()),
        }
    }

    /// The expression in GBNF. Apart from its classes, that is valid Lark too.
    fn write(&self, around_class: &str) -> String {
        let all =
            |parts: &[Self]| Vec::from_iter(parts.iter().map(|part| part.write(around_class)));
        match self {
            Self::Text(text) => literal(text),
            Self::Class(letters) => format!("{around_class}[{}]{around_class}", letters.concat()),
            Self::Rule(rule) => NAMES[*rule].to_owned(),
            Self::Sequence(parts) => format!("({})", all(parts).join(" ")),
            Self::Choice(parts) => format!("({})", all(parts).join(" | ")),
            Self::Repeat(inner, least, most) => {
                let most = most.map_or(String::new(), |most| most.to_string());
                format!("{}{{{least},{most}}}", inner.write(around_class))
            }
        }
    }

    /// The short texts that the expression matches, given those that are known so far for each
    /// rule.
    fn texts(&self, known: &[Texts]) -> Texts {
        let join = |heads: &Texts, tails: &Texts| {
            let joined = heads.iter().flat_map(|head| {
                tails
                    .iter()
                    .filter(|tail| head.len() + tail.len() <= LONGEST)
                    .map(move |tail| head.clone() + tail)
            });
            Texts::from_iter(joined)
        };
        let empty = Texts::from([String::new()]);
        match self {
            Self::Text(text) => Texts::from([text.clone()]),
            Self::Class(letters) => letters.iter().map(|&letter| letter.to_owned()).collect(),
            Self::Rule(rule) => known[*rule].clone(),
            Self::Sequence(parts) => {
                parts.iter().fold(empty, |all, part| join(&all, &part.texts(known)))
            }
            Self::Choice(parts) => parts.iter().flat_map(|part| part.texts(known)).collect(),
            Self::Repeat(inner, least, most) => {
                let once = inner.texts(known);
                let powers = std::iter::successors(Some(empty), |so_far| Some(join(so_far, &once)));
                powers.take(most.unwrap_or(LONGEST) + 1).skip(*least).flatten().collect()
            }
        }
    }
}

/// The rules, and the short texts of the first. Each rule has some, so that there is no dead end.
fn random_grammar(rng: &mut Rng) -> ([Expression; 3], Texts) {
    loop {
        let rules = [1, 2, 2].map(|depth| {
            let depth = depth + usize::from(rng.u8(..4) == 0);
            Expression::random(rng, depth)
        });
        let (mut known, mut before) = (vec![Texts::new(); 3], Vec::new());
        while known != before {
            before = known;
            known = rules.iter().map(|rule| rule.texts(&before)).collect();
        }
        if known.iter().all(|texts| !texts.is_empty()) {
            return (rules, known.swap_remove(0));
        }
    }
}

impl GrammarRig {
    /// The short texts that `grammar` allows before `end`, with each letter spelled by `spell`.
    fn short_texts(&self, grammar: Grammar, spell: impl Fn(&str) -> String, end: &str) -> Texts {
        let (mut found, mut pending) = (Texts::new(), vec![(String::new(), grammar)]);
        while let Some((text, grammar)) = pending.pop() {
            for letter in LETTERS.into_iter().filter(|_| text.len() < LONGEST) {
                pending.extend(
                    self.after(&grammar, &spell(letter)).map(|next| (text.clone() + letter, next)),
                );
            }
            let can_end =
                |last: Grammar| !end.is_empty() || last.next_tokens().any(|token| self.ends(token));
            found.extend(self.after(&grammar, end).is_some_and(can_end).then_some(text));
        }
        found
    }
}

#[test]
fn gbnf_allows_the_texts_that_brute_force_finds() {
    let (rig, mut rng) = (GrammarRig::new(XING), Rng::with_seed(1));
    for _ in 0..rounds(150) {
        let (rules, expected) = random_grammar(&mut rng);
        let lines =
            NAMES.iter().zip(&rules).map(|(name, rule)| format!("{name} ::= {}\n", rule.write("")));
        let source = String::from_iter(lines);
        let grammar =
            rig.grammars.compile(constrained(&Constraint::Grammar(source.clone()))).expect(&source);
        assert_eq!(rig.short_texts(grammar, str::to_owned, ""), expected, "{source}");
    }
}

#[test]
fn a_custom_tool_allows_the_texts_that_brute_force_finds() {
    let (rig, mut rng) = (GrammarRig::new(XING), Rng::with_seed(2));
    for _ in 0..rounds(30) {
        let (rules, expected) = random_grammar(&mut rng);
        let lines =
            NAMES.iter().zip(&rules).map(|(name, rule)| format!("{name}: {}\n", rule.write("/")));
        let source = String::from_iter(lines) + "start: root";
        for format in [calls::FORMATS[0], calls::FORMATS[1]] {
            let toolbox =
                rig.toolbox(format, vec![custom_tool(Constraint::Grammar(source.clone()))]);
            let call = |input: &str| calls::example(format, "t", &json!({"input": input}));
            let frame = call("@");
            let (start, end) = frame.split_once('@').unwrap();
            let spell =
                |letter: &str| call(letter)[start.len()..].strip_suffix(end).unwrap().to_owned();
            let grammar = rig.after(&rig.forced(&toolbox).expect(&source), start).unwrap();
            assert_eq!(rig.short_texts(grammar, spell, end), expected, "{source}");
        }
    }
}

#[test]
fn text_gives_back_what_a_recursive_rule_needs() {
    let rig = GrammarRig::new(XING);
    let check = |source: &str, allowed: &[&str], refused: &[&str]| {
        rig.check(constrained(&Constraint::Grammar(source.to_owned())), allowed, refused);
    };
    let item = "\nitem ::= \"a\" | \"重\" | \"(\" item \")\"";
    check(
        &format!(r#"root ::= "a"+ {item}"#).replacen(" \n", " item\n", 1),
        &["aa", "aaa((a))"],
        &["a", "a(a"],
    );
    check(&format!("root ::= [^(]* item{item}"), &["重", "重要重", "ba"], &["重要"]);
    let names = Vec::from_iter((0..3000).map(|number| format!("\"n{}\"", number * 7)));
    let listed = format!(
        "root ::= name digits\nname ::= {}\ndigits ::= [0-9] | [0-9] digits \"!\"",
        names.join("|")
    );
    check(&listed, &["n70", "n700", "n701!"], &["n7", "n81"]);
    let long = format!("\"{}\"", "some text, ".repeat(25));
    check(
        "root ::= \"\\\"\" chars \"\\\"\"\nchars ::= [^\"] chars | \"\"",
        &[&long, "\"\""],
        &["\"a"],
    );
    check(
        "root ::= <tool_call> !</tool_call> </tool_call>",
        &["<tool_call>a</tool_call>"],
        &["<tool_call></tool_call></tool_call>"],
    );
}

fn custom_tool(constraint: Constraint) -> Tool {
    let parameters = json!({"properties": {"input": {"type": "string"}}, "required": ["input"]});
    Tool { name: "t".into(), parameters, is_strict: false, input_constraint: Some(constraint) }
}

/// A grammar with the same features as that of Codex CLI's `apply_patch`.
const EDITS: &str = r#"start: opening edit+ "== done" LF?
opening: "== edits" LF

edit: "== new " path LF line+ | "== move " path LF ("==" | "== to " /(.+)/) LF
path: /(.+)/
line: ("+" | " ") /(.*)/ LF -> text

%import common.LF
"#;

const SUMS: &str = r#"
// Sums of numbers and tags.
?start: sum
!sum.2: sum "+" term   -> add
      | term
term: NUMBER | "(" sum ")" | "<" NAME ">" | "pi"i | STRING | "x".."z" ~ 2..3 ["!"]
NAME: LETTER+
%import common (NUMBER, LETTER, WS)
%import common.ESCAPED_STRING -> STRING
%ignore WS
"#;

#[test]
fn a_custom_tools_input_follows_its_grammar_in_every_format() {
    let rig = GrammarRig::new(XING);
    let lark = |source: &str| Constraint::Grammar(source.to_owned());
    let edits = "== edits\n== new a b.html\n+<p class=\"重\">\t\\n</p>\n \n== move x\n==\n== done";
    for (constraint, allowed, refused) in [
        (Constraint::Regex("^[0-9]{4}$".into()), &["0123"][..], &["012", "01234", "abcd"][..]),
        (lark("start: /./ | /./ start /./"), &["<", "a\"</param_value"], &["ab"]),
        (Constraint::Regex("^a$|^(?:b+)?$".into()), &["a", "", "bb"], &["ab"]),
        (
            lark(EDITS),
            &[edits, &format!("{edits}\n")],
            &["== edits\n== done", &edits.replace('+', "")],
        ),
        (lark(SUMS), &["1+ (2.5 +PI)\n", "<b> + \"<\\\"\"", "xyz!"], &["1 2", "(1", "x", "1+"]),
    ] {
        for format in calls::FORMATS {
            let toolbox = rig.toolbox(format, vec![custom_tool(constraint.clone())]);
            let grammar = rig.forced(&toolbox).unwrap();
            for (inputs, is_allowed) in [(allowed, true), (refused, false)] {
                for input in inputs {
                    let arguments = json!({"input": input});
                    let said = rig.call(&toolbox, &grammar, &arguments, &mut Rng::with_seed(0));
                    assert_eq!(said == Some(arguments), is_allowed, "{input:?}: {said:?}");
                }
            }
        }
    }
}

#[test]
fn a_bare_input_cannot_hold_what_would_be_read_as_its_end() {
    let rig = GrammarRig::new(XING);
    for source in ["start: /.+/", "start: /./ | /./ start /./"] {
        let toolbox =
            rig.toolbox(calls::FORMATS[1], vec![custom_tool(Constraint::Grammar(source.into()))]);
        let start = "<tool_call>t<param_key>input</param_key><param_value>a</param_value>";
        let grammar = rig.after(&rig.forced(&toolbox).unwrap(), start).unwrap();
        assert!(
            rig.after(&grammar, "</tool_call>").is_some()
                && rig.after(&grammar, "<param_key>").is_none()
        );
    }
}

#[test]
fn a_recursive_grammar_goes_with_a_lead_and_with_tools() {
    let rig = GrammarRig::new(XING);
    let constraint = Constraint::Grammar(r#"root ::= "<" root? ">""#.into());
    let toolbox = rig.template.toolbox(&rig.tokenizer, tools(true), true);
    let calling = Some(Calling { toolbox: &toolbox, among: &[], is_required: false });
    rig.check(
        Answer { constraint: Some(&constraint), calling, allows_lead: true },
        &["<<>>", "\n <>", "\n<tool_call>wait</tool_call>"],
        &["<<>", "\n\n\n\n<>", "<><tool_call>wait</tool_call>"],
    );
}

#[test]
fn a_long_text_outlasts_the_cache_of_states() {
    let rig = GrammarRig::new(XING);
    let constraint = Constraint::Grammar(r#"root ::= [a-z ]{0,9000} "!" | "(" root ")""#.into());
    let grammar = rig.grammars.compile(constrained(&constraint)).unwrap();
    let grammar = rig.after(&grammar, &format!("((({}", "z".repeat(9000))).unwrap();
    assert!(rig.after(&grammar, "!)))").is_some());
    assert!(rig.after(&grammar, "z").is_none() && rig.after(&grammar, "!))))").is_none());
}

#[test]
fn an_ambiguous_grammar_follows_a_long_text() {
    let rig = GrammarRig::new(XING);
    let text = "some more text, ".repeat(250);
    for rules in [
        "s ::= [a-z ,] | s s",
        r#"s ::= [a-z,] | s s | s " " s | s " " | "(" s ")""#,
        "s ::= [a-z ,] t\nt ::= [a-z ,] s | \"\"",
    ] {
        let constraint = Constraint::Grammar(format!("root ::= s \"#\"\n{rules}"));
        let grammar = rig.grammars.compile(constrained(&constraint)).unwrap();
        let grammar = rig.after(&grammar, &format!("{text}a")).expect(rules);
        assert!(rig.after(&grammar, "#").is_some() && rig.after(&grammar, "!").is_none());
    }
}

#[test]
fn a_custom_tools_grammar_that_cannot_be_followed_says_why() {
    let rig = GrammarRig::new(XING);
    let lark = |source: &str| Constraint::Grammar(source.to_owned());
    for (constraint, cause) in [
        (Constraint::Regex("(?=a)".into()), "tool t: look-around"),
        (lark("start: a\n%declare B"), "line 2"),
        (lark("start: other"), "no rule other"),
    ] {
        let toolbox = rig.toolbox(calls::FORMATS[1], vec![custom_tool(constraint)]);
        let error = format!("{:#}", rig.forced(&toolbox).err().expect(cause));
        assert!(error.contains(cause), "{error}");
    }
}
