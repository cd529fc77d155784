use super::*;

/// An element is shown as `name{…}`, after its `href`, `start` or `class`.
fn show(text: &str) -> String {
    let show = |part: Part| match part {
        Part::Text(text) => text,
        Part::Open(name, attributes) => {
            let shown = ["href", "start", "class"].iter().find_map(|key| attributes.get(*key));
            format!("{name}{}{{", shown.map_or(String::new(), |value| format!("={value}")))
        }
        Part::Close => "}".to_owned(),
    };
    render(text, false).into_iter().flat_map(|block| block.parts).map(show).collect()
}

#[test]
fn an_answer_reads_as_it_was_meant() {
    for (text, expected) in [
        ("def f(*args, **kwargs) and g(**opts)", "p{def f(*args, **kwargs) and g(**opts)}"),
        ("a\n\n    if x:\n        y", "p{a}pre{code{if x:\n    y}}"),
        ("3. a\n\t- b", "ol=3{li{aul{li{b}}}}"),
        (
            "|a|b|\n|-|-:|\n|`x \\| y`|1<br>2|",
            "table{tr{th{a}th=right{b}}tr{td{code{x | y}}td=right{1br{}2}}}",
        ),
        ("|a|b|\n|-|-|\n|`x | y`|2|", "table{tr{th{a}th{b}}tr{td{code{x | y}}td{2}}}"),
        (
            "见https://a.example/wiki/北京。",
            "p{见a=https://a.example/wiki/北京{https://a.example/wiki/北京}。}",
        ),
        (
            "(http://a.example/R_(b_c)).",
            "p{(a=http://a.example/R_(b_c){http://a.example/R_(b_c)}).}",
        ),
        (
            "[a](javascript:x) ![b](http://c.example) <b>d</b>",
            "p{span{a} a=http://c.example{b} <b>d</b>}",
        ),
        (
            "```py\nif 1: # a\n```",
            "pre{code{span=keyword{if} span=constant{1}: span=comment{# a}}}",
        ),
        (
            "$5-$10, $HOME/$USER, \\[1\\], `\\(a\\)` and \\(\\nope\\)",
            "p{$5-$10, $HOME/$USER, [1], code{\\(a\\)} and \\(\\nope\\)}",
        ),
        ("$x$ \\(x_1\\)", "p{math{mi{x}} math{msub{mi{x}mn{1}}}}"),
        ("\\[\nx\n=\n2\n\\]\n$$\nx\n=\n2\n$$", "p{math{mi{x}mo{=}mn{2}}\nmath{mi{x}mo{=}mn{2}}}"),
    ] {
        assert_eq!(show(text), expected);
    }
    assert!(show(r"\[ \boxed{\frac{1}{2}} \]").contains("mfrac"));
}

#[test]
fn a_block_knows_where_its_line_starts() {
    let starts = render("🦀\n\n    a\n\n---\n - b", false).into_iter().map(|block| block.start);
    assert_eq!(Vec::from_iter(starts), [0, 4, 11, 15]);
}

#[test]
fn any_text_is_rendered_and_keeps_its_words() {
    let pieces = [
        "\n", "\n", " ", "    ", "- ", "1. ", "> ", "# ", "---", "|", "|-|\n", "W", "W", "é", "*",
        "**", "_", "`", "$", "$$", r"\(", r"\)", r"\[", r"\]", "<div>", "http://",
    ];
    let mut rng = fastrand::Rng::with_seed(1);
    let jumbles =
        (0..20_000).map(|_| (0..20).map(|_| pieces[rng.usize(..pieces.len())]).collect::<String>());
    for text in jumbles
        .chain(pieces.map(|piece| piece.repeat(5000) + "W"))
        .filter(|text| !text.contains("```"))
    {
        let shown = render(&text, false).into_iter().flat_map(|block| block.parts);
        let shown = String::from_iter(
            shown.filter_map(|part| if let Part::Text(text) = part { Some(text) } else { None }),
        );
        // As on GitHub, a table drops the cells that its head has no column for.
        let is_whole = shown.matches('W').count() == text.matches('W').count()
            || text.contains("|-")
            || text.contains("-|");
        assert!(is_whole && !shown.contains('x'), "{text:?} gives {shown:?}");
    }
}
