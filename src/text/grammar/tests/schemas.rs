//! Whatever a strict schema's grammar lets a model say fits that schema, once it has been parsed.

use fastrand::Rng;

use super::{judge::fits, *};

const KEYS: [&str; 3] = ["a", "b", "c"];

fn pick(rng: &mut Rng, options: Json) -> Json {
    rng.choice(options.as_array().unwrap()).unwrap().clone()
}

fn random_value(rng: &mut Rng, depth: usize) -> Json {
    match rng.usize(..if depth == 0 { 4 } else { 6 }) {
        0 => pick(rng, json!([null, true, false])),
        1 => pick(rng, json!([0, 1, 2, -1, 7, 12, 0.5, 1.5, -0.25])),
        2 => {
            pick(rng, json!(["", "a", "b", "ab", "abc", "2024-02-29", "2023-02-29", "2023-02-31"]))
        }
        3 => pick(
            rng,
            json!([
                "1",
                " 1.5",
                "true",
                "null",
                "None",
                "[1]",
                "['a']",
                "{}",
                "\"a\"",
                "a</param_value><param_key>b",
                "</param_key><param_value>"
            ]),
        ),
        4 => (0..rng.usize(..3)).map(|_| random_value(rng, depth - 1)).collect(),
        _ => random_object(rng, depth - 1),
    }
}

fn random_object(rng: &mut Rng, depth: usize) -> Json {
    let mut object = json!({});
    for key in KEYS {
        if rng.bool() {
            object[key] = random_value(rng, depth);
        }
    }
    object
}

/// A random schema. With `is_object`, it has only the keywords that apply to an object.
fn random_schema(rng: &mut Rng, depth: usize, is_object: bool) -> Json {
    let mut schema = json!({});
    for _ in 0..rng.usize(1..4) {
        let inner = |rng: &mut Rng| random_schema(rng, depth - 1, false);
        let alike = |rng: &mut Rng| random_schema(rng, depth - 1, is_object);
        let key = KEYS[rng.usize(..3)];
        let more = match rng.usize(if is_object { 10 } else { 0 }..if depth == 0 { 12 } else { 24 })
        {
            0..=2 => json!({"type": pick(rng, json!([
                "string", "integer", "number", "array", "object", ["string", "null"], ["string", "array"],
                ["string", "integer"], ["string", "boolean", "object"], ["string", "number"]
            ]))}),
            3 => json!({"enum": Json::from_iter((0..4).map(|_| random_value(rng, 1)))}),
            4 | 5 => {
                let names = ["minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum"];
                json!({names[rng.usize(..4)]: pick(rng, json!([0, 1, -1, 0.5, -0.25, 7]))})
            }
            6 => json!({"multipleOf": pick(rng, json!([2, 0.25, 0.07]))}),
            7 => pick(rng, json!([{"minLength": 2}, {"maxLength": 2}, {"format": "date"}])),
            8 => {
                json!({"pattern": pick(rng, json!(["^a", "b$|^1", "^[0-9]+$", "^(?:a+)?$", "^[^\"]*$"]))})
            }
            9 => pick(rng, json!([{"minItems": 1}, {"maxItems": 1}, {"$ref": "#/$defs/tree"}])),
            10 => json!({"required": [key]}),
            11 => pick(
                rng,
                json!([
                    {"minProperties": 1}, {"minProperties": 2}, {"maxProperties": 1}, {"additionalProperties": false},
                    {"dependentRequired": {"a": ["b"]}}, {"propertyNames": {"enum": ["a", "b"]}},
                    {"$ref": "#/$defs/pair"}, {"enum": [{"a": "1"}, {"a": 1, "b": [1]}]}
                ]),
            ),
            12..=15 => json!({"properties": {key: inner(rng), "b": inner(rng)}}),
            16 => json!({"additionalProperties": inner(rng)}),
            17 if is_object => json!({"patternProperties": {"^[bc]": inner(rng)}}),
            17 => {
                json!({"items": inner(rng), "prefixItems": Vec::from_iter(rng.bool().then(|| inner(rng)))})
            }
            18 => json!({"allOf": [alike(rng), alike(rng)]}),
            19 => json!({"anyOf": [alike(rng), alike(rng)]}),
            20 | 21 => json!({"oneOf": [alike(rng), alike(rng)]}),
            22 => json!({"not": alike(rng)}),
            _ => json!({"if": alike(rng), "then": alike(rng), "else": alike(rng)}),
        };
        schema.as_object_mut().unwrap().extend(more.as_object().unwrap().clone());
    }
    schema
}

fn random_root(rng: &mut Rng, is_object: bool) -> Json {
    let mut root = random_schema(rng, 2, is_object);
    root["$defs"] = json!({
        "tree": {"type": ["array", "string"], "maxLength": 1, "items": {"$ref": "#/$defs/tree"}},
        "pair": {"properties": {"a": {"type": "string"}, "c": {"$ref": "#/$defs/pair", "maxProperties": 1}}},
    });
    root
}

fn tool(name: &str, parameters: Json, is_strict: bool) -> Tool {
    Tool { name: name.into(), parameters, is_strict, input_constraint: None }
}

impl GrammarRig {
    /// The JSON that results when the model tries to say `text`. `None` if it never ends.
    fn answer(&self, grammar: &Grammar, text: &str, rng: &mut Rng) -> Option<Json> {
        parse(&self.tokenizer.decode(&self.say(grammar, text, rng)?))
    }
}

#[test]
fn an_answer_fits_whatever_schema_compiles() {
    let (rig, mut rng, mut answers) = (GrammarRig::new(XING), Rng::with_seed(3), 0);
    for _ in 0..rounds(120) {
        let schema = random_root(&mut rng, false);
        let Ok(grammar) = rig.grammars.compile(constrained(&Constraint::Schema(schema.clone())))
        else {
            continue;
        };
        for _ in 0..8 {
            let wish = random_value(&mut rng, 2).to_string();
            let Some(value) = rig.answer(&grammar, &wish, &mut rng) else { continue };
            assert!(fits(&schema, &schema, &value), "{value} for {schema}");
            answers += 1;
        }
    }
    assert!(answers > rounds(120) * 5, "only {answers} answers");
}

#[test]
fn a_strict_call_fits_whatever_schema_compiles() {
    let (rig, mut rng, mut calls) = (GrammarRig::new(XING), Rng::with_seed(4), 0);
    for round in 0..rounds(120) {
        let schema = random_root(&mut rng, true);
        // Every other round is Xing4.0's, since bare strings have the most ways to go wrong.
        let format =
            calls::FORMATS[if round % 2 == 0 { 1 } else { round / 2 % calls::FORMATS.len() }];
        let toolbox = rig.toolbox(format, vec![tool("t", schema.clone(), true)]);
        let Ok(grammar) = rig.forced(&toolbox) else {
            rig.forced(&rig.toolbox(format, vec![tool("t", schema, false)])).unwrap();
            continue;
        };
        for _ in 0..8 {
            let wish = random_object(&mut rng, 2);
            let Some(value) = rig.call(&toolbox, &grammar, &wish, &mut rng) else { continue };
            assert!(fits(&schema, &schema, &value), "{value} for {schema}");
            calls += 1;
        }
    }
    assert!(calls > rounds(120) * 4, "only {calls} calls");
}

/// In every format, the `allowed` arguments arrive as they are, and the `refused` ones do not.
#[track_caller]
fn check_calls(rig: &GrammarRig, tools: &[Tool], allowed: &Json, refused: &Json) {
    for format in calls::FORMATS {
        let toolbox = rig.toolbox(format, tools.to_vec());
        let (grammar, schema) = (rig.forced(&toolbox).unwrap(), &tools[0].parameters);
        for (wishes, is_allowed) in [(allowed, true), (refused, false)] {
            for wish in wishes.as_array().unwrap() {
                let said = rig.call(&toolbox, &grammar, wish, &mut Rng::with_seed(0));
                assert_eq!(
                    said.as_ref() == Some(wish),
                    is_allowed,
                    "{wish} gave {said:?} for {schema}"
                );
            }
        }
    }
}

fn as_members(values: &Json) -> Json {
    values.as_array().unwrap().iter().map(|value| json!({"k": value})).collect()
}

#[test]
fn a_strict_argument_can_be_what_its_schema_says_and_nothing_else() {
    let rig = GrammarRig::new(XING);
    let cases = json!([
        [{"type": ["string", "array"], "items": {"type": "string"}},
            ["a", "[x]", "12", ["a"], [], ["</param_value><param_key>"]], [[1]]],
        [{"anyOf": [{"type": "string"}, {"type": "integer", "maximum": 9}]}, [9, "1.5", "10 kg"], [10]],
        [{"anyOf": [{"type": "string", "minLength": 5}, {"type": ["null", "boolean"]}]}, [null, true, "nullable"], ["a"]],
        [{"allOf": [{"enum": ["a", "b"]}, {"enum": ["a", "c"]}]}, ["a"], ["b", "c"]],
        [{"allOf": [{"type": "string", "pattern": "^a"}, {"pattern": "b$"}]}, ["ab", "a b"], ["a", "b"]],
        [{"type": "string", "not": {"enum": ["b", "bcd"]}}, ["", "a", "bc", "bcde"], ["b", "bcd"]],
        [{"type": "integer", "not": {"const": 0}}, [-1, 1], [0]],
        [{"anyOf": [{"not": {}}, {"type": "boolean"}]}, [true], [1]],
        [{"oneOf": [{"type": "integer", "maximum": 5}, {"type": "integer", "minimum": 3}]}, [2, 6], [3, 5]],
        [{"$ref": "#/$defs/short", "maxLength": 9, "minLength": 2}, ["ab"], ["a", "abcd"]],
        [{"type": ["string", "null"], "enum": ["F", "C"]}, ["F"], [null, "K"]],
        [{"enum": ["1", 2, "true", [1]]}, ["1", 2, "true", [1]], [1, true]],
        [{"type": "string", "format": "date"},
            ["2024-02-29", "2000-02-29", "2023-12-31"], ["2023-02-31", "2023-02-29", "1900-02-29", "0000-01-01"]],
        [{"type": "string", "format": "date-time"}, ["2024-04-30T23:59:59.5+02:00"], ["2024-04-31T10:00:00Z", "2024-04-30T10:00:60Z"]],
        [{"type": "string", "format": "uri"}, ["https://u@example.org:80/a/%20?b=c#d", "urn:a:b"], ["a b", "/a"]],
        [{"type": "string", "format": "ipv6"}, ["::", "1::", "fe80::1:2"], ["1::2::3", "1:2"]],
        [{"type": "string", "format": "regex"}, ["^(a|(?:b[0-9]+)){2}\\.x*?$"], ["(a", "a**", "[b-a]"]],
        [{"type": "string", "format": "path"}, ["any thing"], []],
        [{"type": "string", "pattern": r#"^[^"\\]+$"#}, ["a\n\u{1b}"], ["a\"", "a\\"]],
        [{"type": "string", "pattern": "^a|b$"}, ["ax", "xb"], ["xa"]],
        [{"type": "number", "exclusiveMinimum": 0, "maximum": 0.5}, [0.001, 0.5], [0, 0.6]],
        [{"type": "object", "propertyNames": {"enum": ["x"]}}, [{"x": 1}, {}], [{"y": 1}]],
    ]);
    for case in cases.as_array().unwrap() {
        let schema = json!({"properties": {"k": case[0]}, "required": ["k"], "$defs": {"short": {"type": "string", "maxLength": 3}}});
        check_calls(&rig, &[tool("t", schema, true)], &as_members(&case[1]), &as_members(&case[2]));
    }
}

#[test]
fn keywords_at_the_top_of_a_strict_tool_hold_too() {
    let rig = GrammarRig::new(XING);
    let cases = json!([
        [{"oneOf": [{"required": ["a"]}, {"required": ["b"]}]}, [{"a": 1}, {"b": "1"}], [{}, {"a": 1, "b": "x"}]],
        [{"minProperties": 1, "maxProperties": 1}, [{"a": 1}, {"b": ""}], [{}, {"a": 1, "b": "x"}]],
        [{"dependentRequired": {"a": ["b"]}}, [{}, {"a": 1, "b": "x"}], [{"a": 1}]],
        [{"not": {"required": ["a", "b"]}}, [{"a": 1}], [{"a": 1, "b": "x"}]],
        [{"if": {"properties": {"a": {"const": 1}}}, "then": {"required": ["b"]}}, [{"a": 2}, {"a": 1, "b": "x"}], [{"a": 1}]],
        [{"allOf": [{"properties": {"a": {"minimum": 3}}}]}, [{"a": 3}], [{"a": 2}, {"a": "x"}]],
        [{"additionalProperties": {"type": "boolean"}}, [{"a": 1, "c": true}], [{"c": 1}, {"a": true}]],
    ]);
    for case in cases.as_array().unwrap() {
        let mut schema = case[0].clone();
        schema["properties"] = json!({"a": {"type": "integer"}, "b": {"type": "string"}});
        check_calls(&rig, &[tool("t", schema, true)], &case[1], &case[2]);
    }
}

#[test]
fn a_named_key_cannot_come_again_in_another_spelling() {
    let rig = GrammarRig::new(XING);
    for others in [json!(true), json!({"type": "string"})] {
        let schema = json!({"properties": {"a": {"const": 1}}, "additionalProperties": others});
        rig.check(
            constrained(&Constraint::Schema(schema)),
            &[r#"{"a":1,"b":"x"}"#],
            &[r#"{"a":1,"\u0061":"x"}"#],
        );
    }
}

#[test]
fn references_are_found_by_pointer_anchor_and_id() {
    let schema = json!({"$id": "https://example.org/root", "type": "array", "items": false, "prefixItems": [
        {"$ref": "#/$defs/a%20b~1c"}, {"$ref": "#two"}, {"$ref": "inner"}
    ], "$defs": {
        "a b/c": {"const": 1},
        "n": {"$anchor": "two", "const": 2},
        "i": {"$id": "https://example.org/inner", "$ref": "#/$defs/n", "$defs": {"n": {"const": 3}}},
    }});
    GrammarRig::new(XING).check(
        constrained(&Constraint::Schema(schema)),
        &["[1,2,3]"],
        &["[1,2,2]"],
    );
}

#[test]
fn numbers_of_extreme_size_fit_or_are_refused() {
    let rig = GrammarRig::new(XING);
    let cases = json!([
        [{"multipleOf": 3e-10}, ["3", "0.00000003", "-1.5"], ["89", "0.1"]],
        [{"multipleOf": 0.07}, ["0.21", "7"], ["0.22"]],
        [{"multipleOf": 1e-5}, ["0.00012"], ["0.000012"]],
        [{"allOf": [{"multipleOf": 65537}, {"multipleOf": 65539}], "minimum": 1, "maximum": 5e9}, ["4295229443"], ["262147"]],
        [{"multipleOf": 500_000_000, "minimum": 1, "maximum": 45e9}, ["44500000000"], ["0", "44500000001"]],
        [{"type": "integer", "multipleOf": 86_400_000}, ["-86400000", "0", "31536000000"], ["86400001"]],
        [{"type": "integer", "multipleOf": 1_073_741_824, "minimum": 1e12}, ["1099511627776"], ["1073741824"]],
        [{"exclusiveMinimum": 0, "maximum": 1e-20}, ["0.00000000000000000001"], ["0", "0.0"]],
        [{"minimum": -0.5, "exclusiveMaximum": 0}, ["-0.1"], ["-0", "0"]],
        [{"minimum": 1e-300, "maximum": 1e300}, ["0.1", "123456789"], ["0"]],
        [{"type": "integer", "exclusiveMinimum": 9_007_199_254_740_992_u64}, ["9007199254741000"], ["9007199254740992"]],
        [{"type": "integer", "maximum": 9_007_199_254_740_995_u64}, ["9007199254740990"], ["9007199254740996"]],
        [{"type": "integer", "maximum": 9_007_199_254_740_991_u64}, ["9007199254740991"], ["9007199254740992"]],
    ]);
    let texts = |list: &'_ Json| {
        Vec::from_iter(
            list.as_array().unwrap().iter().map(|text| text.as_str().unwrap().to_owned()),
        )
    };
    for case in cases.as_array().unwrap() {
        let grammar =
            rig.grammars.compile(constrained(&Constraint::Schema(case[0].clone()))).unwrap();
        for (texts, is_allowed) in [(texts(&case[1]), true), (texts(&case[2]), false)] {
            texts.iter().for_each(|text| {
                assert_eq!(rig.allows(&grammar, text), is_allowed, "{text} for {}", case[0])
            });
        }
    }
    // Each schema, why it is refused if strict, and whether it is refused otherwise too.
    for (schema, cause, is_always) in [
        (json!({"const": 9_007_199_254_740_993_u64}), "more digits", true),
        (json!({"type": "integer", "minimum": 1e19}), "above 1e18", false),
        (
            json!({"type": "number", "multipleOf": 3e-10, "minimum": 1e-10, "maximum": 1e-9}),
            "multipleOf",
            false,
        ),
        (json!({"type": "integer", "multipleOf": 1e40}), "multipleOf", true),
    ] {
        let compile = |constraint| rig.grammars.compile(constrained(&constraint)).err();
        let error = compile(Constraint::Schema(schema.clone())).expect(cause).to_string();
        assert!(error.contains(cause), "{error}");
        assert_eq!(compile(Constraint::LooseSchema(schema)).is_some(), is_always, "{cause}");
    }
}

#[test]
fn a_forced_call_loses_only_the_keyword_that_cannot_be_followed() {
    let rig = GrammarRig::new(XING);
    let cases = json!([
        [{"type": "string", "pattern": "^(.)\\1$", "maxLength": 2}, ["x1"], ["abc"]],
        [{"type": "array", "uniqueItems": true, "items": {"const": 1}}, [[1, 1]], [[2]]],
        [{"type": "colour", "enum": ["red"]}, ["red"], ["blue"]],
        [{"$ref": "#/$defs/lost", "type": "boolean"}, [true], [1]],
        [{"type": "integer", "minimum": 2, "maximum": 1}, [2], [1]],
        [{"type": "integer", "multipleOf": 1e12, "minimum": 5}, [3_000_000_000_000_u64], [0, 5]],
        [{"type": "STRING", "minLength": "two", "pattern": "^a+$"}, ["a"], ["b"]],
    ]);
    let level = json!({"properties": {"level": {"const": 7}}, "required": ["level"]});
    for case in cases.as_array().unwrap() {
        let odd = json!({"properties": {"k": case[0], "level": {"const": 7}}, "required": ["k"]});
        let (odd, level) = (tool("odd", odd, false), tool("level", level.clone(), false));
        let mut refused = as_members(&case[2]);
        refused.as_array_mut().unwrap().push(json!({"k": case[1][0], "level": 8}));
        check_calls(&rig, &[odd.clone(), level.clone()], &as_members(&case[1]), &refused);
        check_calls(&rig, &[level, odd], &json!([{"level": 7}]), &json!([{"level": 8}, {}]));
    }
}

#[test]
fn the_keyword_that_runs_into_a_limit_is_found_by_trial() {
    let schema = |limit: Json| json!({"properties": {"pattern": {"enum": ["a"], "maxLength": 1}, "b": limit, "c": {"minItems": 1}}});
    let given = tool("t", schema(json!({"pattern": "huge", "minLength": 2})), false);
    let found = loosen::loosened_tool(&given, |tool| !tool.parameters.to_string().contains("huge"));
    assert_eq!(found.parameters, schema(json!({"minLength": 2})));
}

#[test]
fn a_union_may_have_hundreds_of_options() {
    let kind = |number| json!({"properties": {"kind": {"const": number}, "n": {"type": "string"}}, "required": ["kind"]});
    let titled = |number| json!({"const": format!("c{number}"), "title": "A colour"});
    let schema = json!({"required": ["a", "b"], "properties": {
        "a": {"type": "object", "oneOf": Vec::from_iter((0..100).map(kind))},
        "b": {"anyOf": [{"oneOf": Vec::from_iter((0..2000).map(titled))}, {"type": "null"}]},
    }});
    let (rig, wish) = (GrammarRig::new(XING), json!({"a": {"kind": 99, "n": "x"}, "b": "c1999"}));
    let toolbox = rig.toolbox(calls::FORMATS[1], vec![tool("t", schema, true)]);
    let grammar = rig.forced(&toolbox).unwrap();
    assert_eq!(rig.call(&toolbox, &grammar, &wish, &mut Rng::with_seed(0)), Some(wish));
}

#[test]
fn a_schema_that_has_no_end_is_refused() {
    let rig = GrammarRig::new(XING);
    let choice = |n: i32| json!({"anyOf": [{"properties": {"a": {"minimum": -n}}}, {"properties": {"a": {"maximum": n}}}]});
    for schema in [
        json!({"$ref": "#"}),
        json!({"anyOf": [{"$ref": "#"}, {"not": {"$ref": "#"}}]}),
        json!({"allOf": Vec::from_iter((1..40).map(choice))}),
    ] {
        let toolbox =
            |is_strict| rig.toolbox(calls::FORMATS[1], vec![tool("t", schema.clone(), is_strict)]);
        assert!(rig.forced(&toolbox(true)).is_err(), "{schema}");
        let (toolbox, wish) = (toolbox(false), json!({"a": 1}));
        let grammar = rig.forced(&toolbox).unwrap();
        assert_eq!(rig.call(&toolbox, &grammar, &wish, &mut Rng::with_seed(0)), Some(wish));
    }
}
