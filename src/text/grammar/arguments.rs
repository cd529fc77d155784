//! The grammar of a call's arguments, in the two ways in which models write them: as a JSON object,
//! or as tagged keys and values with bare strings.
//!
//! llguidance compiles JSON from a schema by itself. Tagged pairs are spelled out here, with care
//! that the readers in `calls` parse each value as the grammar meant it.

use anyhow::{Context, Result, ensure};
use serde_json::Value as Json;

use super::{
    custom_tool,
    emit::emit,
    lark::{ANY_BYTES, JSON_SPACE_PATTERN, Lark, regex_term},
};
use crate::text::{
    calls::{
        ArgumentTypes, Constraint, PairTags, Tool,
        lark_terms::{SPACE, literal},
    },
    schema::{
        JsonType, MAX_WORK, Object, Schema, SchemaWriter, SizeBounds, ValuePlace, Variant,
        of_length,
    },
};

/// Any key. It has no whitespace at either end, because the readers would trim that, and no
/// angle bracket, which could be part of a tag.
const KEY: &str = r"/[^<>\s]([^<>]*[^<>\s])?/";

/// A Lark expression for the tool's arguments: between `pair_tags`, or else as a JSON object. If
/// the schema cannot be compiled, `lark` keeps the error.
pub fn expression(tool: &Tool, pair_tags: Option<PairTags>, lark: &mut Lark) -> String {
    let schema = tool.schema();
    let written = lark.check_size().and_then(|()| match pair_tags {
        Some(tags) => tagged_arguments(tool, &schema, tags, lark),
        None => json_arguments(tool, &schema, lark),
    });
    lark.work += schema.work().min(MAX_WORK);
    written.with_context(|| format!("tool {}", tool.name)).unwrap_or_else(|error| lark.fail(error))
}

fn json_arguments(tool: &Tool, schema: &Schema, lark: &mut Lark) -> Result<String> {
    let Some(constraint) = &tool.input_constraint else {
        return Ok(lark.json(&SchemaWriter::new(schema).arguments()?));
    };
    let (mut rules, root) = custom_tool::read(constraint)?;
    rules.escape();
    let key = regex_syntax::escape(&Json::from(input_key(tool)?).to_string());
    let space = format!("({JSON_SPACE_PATTERN})?");
    let [before, after] = [format!(r#"\{{{space}{key}: ?""#), format!(r#""{space}\}}"#)];
    let object = rules.between(&before, root, &after)?;
    emit(rules, object, "", lark)
}

fn tagged_arguments<'a>(
    tool: &'a Tool,
    schema: &Schema<'a>,
    PairTags { key, value }: PairTags,
    lark: &mut Lark,
) -> Result<String> {
    let objects = schema.arguments()?;
    let mut pairs = PairsGrammar { tool, schema, objects: &objects, key, value, lark };
    match &tool.input_constraint {
        Some(constraint) => pairs.custom(constraint),
        None => pairs.any_object(),
    }
}

fn input_key(tool: &Tool) -> Result<&str> {
    tool.parameters["required"][0].as_str().context("a custom tool needs an argument for its input")
}

struct PairsGrammar<'s, 'a> {
    tool: &'a Tool,
    schema: &'s Schema<'a>,
    objects: &'s [Object<'a>],
    key: [&'static str; 2],
    value: [&'static str; 2],
    lark: &'s mut Lark,
}

impl<'a> PairsGrammar<'_, 'a> {
    fn custom(&mut self, constraint: &Constraint) -> Result<String> {
        let (rules, root) = custom_tool::read(constraint)?;
        let input = emit(rules, root, self.value[1], self.lark)?;
        Ok(self.pair(&literal(&self.key.join(input_key(self.tool)?)), &input))
    }

    fn pair(&self, key: &str, value: &str) -> String {
        format!("({SPACE}? {key} {} {value})", literal(self.value[0]))
    }

    fn any_object(&mut self) -> Result<String> {
        let mut options = Vec::new();
        let mut contradiction = self.schema.root();
        for object in self.objects {
            match self.object(object)? {
                Ok(pairs) => options.push(pairs),
                Err(place) => contradiction = place,
            }
        }
        ensure!(!options.is_empty(), contradiction.explain_contradiction());
        Ok(self.lark.rule(&options.join(" | ")))
    }

    /// An expression for the object's pairs, or else the place that makes it impossible to write.
    fn object(&mut self, object: &Object<'a>) -> Result<Result<String, ValuePlace<'a>>> {
        let mut pairs = literal("");
        for member in &object.named {
            let (key, is_required) = (member.key, member.is_required);
            let is_readable = key == key.trim() && !self.key.iter().any(|tag| key.contains(tag));
            ensure!(is_readable || !is_required, "the key {key:?} cannot be written between tags");
            match self.value(&member.place, Some(key))?.filter(|_| is_readable) {
                Some(value) => {
                    let pair = self.pair(&literal(&self.key.join(key)), &value);
                    pairs += &format!(" {pair}{}", if is_required { "" } else { "?" });
                }
                None if is_required => return Ok(Err(member.place.clone())),
                None => {}
            }
        }
        let (others, SizeBounds { least, most }) = (self.others(object)?, object.others);
        if others.is_empty() {
            return Ok(if least == 0 { Ok(pairs) } else { Err(self.schema.root()) });
        }
        let most = most.filter(|&most| most < i32::MAX as u64).map(|most| most.to_string());
        Ok(Ok(format!("{pairs} ({}){{{least},{}}}", others.join(" | "), most.unwrap_or_default())))
    }

    /// Expressions for the key-value pairs whose keys the schema does not name: one for each of the
    /// `patternProperties`, and one for `additionalProperties`. They exclude each key that any
    /// alternative of the schema names, since the reader parses its value by that key's own types.
    fn others(&mut self, object: &Object<'a>) -> Result<Vec<String>> {
        let patterned =
            object.patterned.iter().map(|(pattern, place)| (regex_term(pattern), place));
        let mut kinds = Vec::from_iter(patterned);
        if let Some(rest) = &object.rest {
            let unmatched = kinds.iter().map(|(pattern, _)| format!("~{pattern}"));
            kinds.push((Vec::from_iter(unmatched.chain([KEY.to_owned()])).join(" & "), rest));
        }
        let mut pairs = Vec::new();
        for (matches, place) in kinds {
            let Some(value) = self.value(place, None)? else { continue };
            let names =
                self.objects.iter().flat_map(|object| &object.named).map(|member| member.key);
            let (names, [open, close]) =
                (self.lark.choice(names.chain([""])), self.key.map(literal));
            let key = self.lark.terminal(&format!("{open} ({KEY} & {matches} & ~{names}) {close}"));
            pairs.push(self.pair(&key, &value));
        }
        Ok(pairs)
    }

    /// An expression for a value and its closing tag. `None` if no value would be read back as it
    /// was meant.
    fn value(&mut self, place: &ValuePlace<'a>, key: Option<&str>) -> Result<Option<String>> {
        self.lark.check_size()?;
        let (choices, close) = (self.schema.choices(place)?, literal(self.value[1]));
        let has_all = |kind| choices.iter().any(|own| own.kind == kind && own.is_whole_kind());
        if !self.tool.is_bound() && JsonType::ALL.into_iter().all(has_all) {
            let start = self.lark.text_through(self.value[1]);
            return Ok(Some(going_on(&start, self.value[1], self.lark)));
        }
        let types = ArgumentTypes::among(self.schema, self.objects, key, self.tool.is_bound())?;
        // If null is allowed too, it does no harm when the string "null" is read as null.
        let lookalikes = types.lookalikes(!has_all(JsonType::Null), self.value[1]);
        let (mut options, mut texts, mut others) = (Vec::new(), Vec::new(), Vec::new());
        let is_read = |text: &&str| types.is_read_as_string(text) && !text.contains(self.value[1]);
        for variant in &choices {
            match (variant.kind, &variant.listed) {
                (JsonType::Null, _) => texts.push("null"),
                (JsonType::String, Some(listed)) => {
                    texts.extend(listed.iter().filter_map(|value| value.as_str()).filter(is_read));
                }
                (JsonType::String, None) => {
                    let string = bare_string(variant, lookalikes.as_deref(), self.value[1]);
                    let start = self.lark.shortest(&string);
                    let is_free = variant.patterns.is_empty() && variant.size.most.is_none();
                    options.push(if is_free {
                        going_on(&start, self.value[1], self.lark)
                    } else {
                        start
                    });
                }
                _ => others.push(variant.clone()),
            }
        }
        if !texts.is_empty() {
            let texts = self.lark.choice(texts.into_iter());
            options.push(self.lark.shortest(&format!("{texts} {close}")));
        }
        if let Some(json) = SchemaWriter::new(self.schema).some(&others)? {
            options.push(format!("{} {close}", self.lark.json(&json)));
        }
        Ok((!options.is_empty()).then(|| self.lark.rule(&options.join(" | "))))
    }
}

/// Lets a bare string contain its own closing `tag`. `start` matches the string through the first
/// such tag. As in the reader, the string continues if plain text follows the tag. It cannot
/// continue with `<`, so a model that tries to end the call too early must write the next key.
fn going_on(start: &str, tag: &str, lark: &mut Lark) -> String {
    let more = lark.shortest(&format!(r"/[^<\p{{White_Space}}](?s:.*)/ {}", literal(tag)));
    lark.rule(&format!("{start} ({SPACE}? {more})*"))
}

/// An expression for a bare string and the `tag` that ends it. Together they start with none of the
/// `lookalikes`.
fn bare_string(string: &Variant, lookalikes: Option<&str>, tag: &str) -> String {
    let chars = |least, most| regex_term(&of_length(SizeBounds { least, most }));
    let SizeBounds { least, most } = string.size;
    // The lexeme ends at its shortest match, which is the first tag after a string that fits. A tag
    // that comes before the string fits must be forbidden (`no_tag`). That is costly together with
    // a maximum length, so where possible it covers only the first `head` characters, in which the
    // string may still be too short.
    let head = least.saturating_add(tag.len() as u64);
    let no_tag = format!("~({ANY_BYTES} {} {ANY_BYTES})", literal(tag));
    let mut conditions = Vec::from_iter(string.patterns.iter().map(|pattern| regex_term(pattern)));
    if !conditions.is_empty() || most.is_some_and(|most| most <= head) {
        conditions.extend([chars(least, most), no_tag]);
    } else if least == 0 {
        conditions.push(chars(0, most));
    } else {
        let [short, long] = [least, head].map(|least| chars(least, Some(head)));
        let rest = chars(0, most.map(|most| most - head));
        conditions.push(format!("(({short} & {no_tag}) | ({long} & {no_tag}) {rest})"));
    }
    let string = format!("({}) {}", conditions.join(" & "), literal(tag));
    match lookalikes {
        Some(starts) => format!("({string}) & ~({} {ANY_BYTES})", regex_term(starts)),
        None => string,
    }
}
