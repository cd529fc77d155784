//! Highlights code. The page's style sheet has the colours.

use std::{sync::LazyLock, time::Instant};

use syntect::{
    easy::ScopeRegionIterator,
    parsing::{ParseState, Scope, ScopeStack, SyntaxSet},
};

use super::parts::Parts;

/// A pattern may take quadratic time on a long line.
const MAX_LINE_BYTES: usize = 1000;
/// Languages that the built-in grammars lack or call otherwise, each with the nearest one.
const STAND_INS: [(&str, &str); 9] = [
    ("typescript", "js"),
    ("ts", "js"),
    ("tsx", "js"),
    ("jsx", "js"),
    ("shell", "sh"),
    ("console", "sh"),
    ("csharp", "cs"),
    ("golang", "go"),
    ("cuda", "cpp"),
];

static SYNTAXES: LazyLock<SyntaxSet> = LazyLock::new(SyntaxSet::load_defaults_newlines);
/// The first scope that matches decides the class.
static CLASSES: LazyLock<[(Scope, &str); 8]> = LazyLock::new(|| {
    let classes = [
        ("comment", "comment"),
        ("string", "string"),
        ("constant", "constant"),
        ("keyword.operator", ""),
        ("keyword", "keyword"),
        ("storage", "keyword"),
        ("entity", "name"),
        ("support", "name"),
    ];
    classes.map(|(scope, class)| (Scope::new(scope).expect("it is a scope"), class))
});

pub fn write(out: &mut Parts, code: &str, language: &str, deadline: Instant) {
    let language = language.to_lowercase();
    let language =
        STAND_INS.iter().find(|(name, _)| *name == language).map_or(&*language, |(_, other)| other);
    let syntax = (!language.is_empty()).then(|| SYNTAXES.find_syntax_by_token(language)).flatten();
    let (mut state, mut stack) = (syntax.map(ParseState::new), ScopeStack::new());
    let (mut run, mut run_class) = (String::new(), "");
    out.open("code", []);
    let mut add = |text: &str, class: &'static str| {
        if class != run_class {
            match run_class {
                "" => out.text(&run),
                _ => out.leaf("span", [("class", run_class)], &run),
            }
            (run_class, _) = (class, run.clear());
        }
        run += text;
    };
    for line in code.split_inclusive('\n') {
        let parser =
            state.as_mut().filter(|_| line.len() <= MAX_LINE_BYTES && Instant::now() < deadline);
        let Some(changes) = parser.and_then(|state| state.parse_line(line, &SYNTAXES).ok()) else {
            state = None;
            add(line, "");
            continue;
        };
        for (text, change) in ScopeRegionIterator::new(&changes, line) {
            let _ = stack.apply(change);
            let class_of = |&scope| CLASSES.iter().find(|(known, _)| known.is_prefix_of(scope));
            if !text.is_empty() {
                add(
                    text,
                    stack.as_slice().iter().rev().find_map(class_of).map_or("", |known| known.1),
                );
            }
        }
    }
    add("", "the end");
    out.close();
}
