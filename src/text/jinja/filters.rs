//! Jinja2's filters, tests and functions, where minijinja lacks one or gives another result.

use std::{iter::once, sync::LazyLock};

use minijinja::{
    Environment, Error, State, Value,
    value::{Kwargs, Rest, ValueKind, ValueOrKwargs},
};

use super::{
    arguments::{bind, invalid},
    formats, json, markup, methods, operators, python,
};

type Filter = fn(&mut State, &Value, &[Value]) -> Result<Value, Error>;

/// An environment with minijinja's original filters, for those of ours that wrap them.
static PLAIN: LazyLock<Environment> = LazyLock::new(|| {
    let mut environment = Environment::new();
    minijinja_contrib::add_to_environment(&mut environment);
    environment
});

/// Jinja2 applies these filters to `str(value)`. Each is paired with the string method that does
/// the same.
const ON_TEXT: [(&str, &str); 6] = [
    ("upper", "upper"),
    ("lower", "lower"),
    ("capitalize", "capitalize"),
    ("replace", "replace"),
    ("center", "center"),
    ("trim", "strip"),
];

/// Filters whose parameters minijinja takes only by keyword, with the parameters in Jinja2's order.
const BY_NAME: [(&str, &[&str]); 6] = [
    ("sort", &["reverse", "case_sensitive", "attribute"]),
    ("dictsort", &["case_sensitive", "by", "reverse"]),
    ("unique", &["case_sensitive", "attribute"]),
    ("min", &["case_sensitive", "attribute"]),
    ("max", &["case_sensitive", "attribute"]),
    ("truncate", &["length", "killwords", "end", "leeway"]),
];

const OWN: [(&str, Filter); 14] = [
    ("string", |_, value, _| Ok(text(value))),
    ("safe", |_, value, _| Ok(text(value))),
    ("e", escape),
    ("escape", escape),
    ("forceescape", escape),
    ("tojson", |_, value, given| json::tojson(value, given).map(Value::from)),
    ("format", |_, value, given| formats::printf(&python::string(value), given).map(Value::from)),
    ("wordcount", |_, value, _| {
        let text = python::string(value);
        Ok(text.split(|c| !methods::is_in_word(c)).filter(|word| !word.is_empty()).count().into())
    }),
    ("int", |_, value, given| number("int", 0.into(), value, given)),
    ("float", |_, value, given| number("float", 0.0.into(), value, given)),
    ("d", default),
    ("default", default),
    ("indent", indent),
    ("join", join),
];

pub fn add_to(environment: &mut Environment) {
    minijinja_contrib::add_to_environment(environment);
    // minijinja's `pprint` differs from Python's, and an error is better than a wrong prompt.
    environment.remove_filter("pprint");
    environment
        .add_function("cycler", |items: Rest<Value>| minijinja_contrib::globals::cycler(items.0));
    environment.add_function("dict", dict);
    environment.add_filter("percent", operators::percent);
    for (name, filter) in OWN {
        add(environment, name, filter);
    }
    for (name, method) in ON_TEXT {
        add(environment, name, move |state, value, given| {
            methods::call(state, &text(value), method, given)
        });
    }
    for (name, parameters) in BY_NAME {
        add(environment, name, move |_, value, given| {
            PLAIN.empty_state().apply_filter(name, &[value.clone(), by_name(parameters, given)?])
        });
    }

    use ValueKind::{Bool, Iterable, Map, Number, Plain, Seq, String, Undefined};
    environment.add_test("number", |value: &Value| matches!(value.kind(), Number | Bool));
    environment.add_test("iterable", |value: &Value| {
        matches!(value.kind(), Seq | Iterable | Map | String | Undefined)
    });
    environment.add_test("sequence", |value: &Value| {
        matches!(value.kind(), Seq | Iterable | Map | String | Undefined)
    });
    environment.add_test("callable", |value: &Value| {
        value.kind() == Plain || value.kind() == Map && value.to_string().starts_with("<macro")
    });
}

fn add(
    environment: &mut Environment,
    name: &'static str,
    filter: impl Fn(&mut State, &Value, &[Value]) -> Result<Value, Error> + Send + Sync + 'static,
) {
    environment.add_filter(
        name,
        move |state: &mut State, value: Value, given: Rest<ValueOrKwargs>| {
            filter(state, &value, &given.into_values())
        },
    );
}

fn by_name(parameters: &[&str], given: &[Value]) -> Result<Value, Error> {
    let mut named = Vec::new();
    for (place, value) in given.iter().enumerate() {
        if value.is_kwargs() {
            for name in value.try_iter()? {
                named.push((name.to_string(), value.get_item(&name)?));
            }
        } else {
            let name = parameters.get(place).ok_or_else(|| invalid("too many arguments"))?;
            named.push((name.to_string(), value.clone()));
        }
    }
    Ok(Kwargs::from_iter(named).into())
}

/// `str(value)`, with no copy of a string.
fn text(value: &Value) -> Value {
    if value.kind() == ValueKind::String { value.clone() } else { python::string(value).into() }
}

fn escape(_: &mut State, value: &Value, _: &[Value]) -> Result<Value, Error> {
    Ok(markup::escape(&python::string(value)).into())
}

/// The `int` and `float` filters. A value that is no number gives `zero`, or the template's
/// default.
fn number(filter: &str, zero: Value, value: &Value, given: &[Value]) -> Result<Value, Error> {
    let [default, base] = bind(given, ["default", "base"])?;
    let value = value.as_str().map_or_else(|| value.clone(), |text| text.trim().into());
    let arguments = Vec::from_iter([value, default.0.unwrap_or(zero)].into_iter().chain(base.0));
    PLAIN.empty_state().apply_filter(filter, &arguments)
}

fn default(_: &mut State, value: &Value, given: &[Value]) -> Result<Value, Error> {
    let [_, if_false] = bind(given, ["default_value", "boolean"])?;
    if !value.is_undefined() && (value.is_true() || !if_false.is_true()) {
        return Ok(value.clone());
    }
    // The default is read without `bind`, which would treat `none` as a missing argument. Here
    // `none` is a valid default.
    let stand_in = given.first().map(|first| {
        if first.is_kwargs() { first.get_attr("default_value") } else { Ok(first.clone()) }
    });
    stand_in.unwrap_or(Ok("".into()))
}

/// Python's `dict()`, from mappings, lists of pairs and keyword arguments.
fn dict(sources: Rest<ValueOrKwargs>) -> Result<Value, Error> {
    let mut pairs = Vec::new();
    for source in sources.into_values() {
        for item in source.try_iter()? {
            pairs.push(match source.kind() {
                ValueKind::Map => (item.clone(), source.get_item(&item)?),
                _ => (item.get_item_by_index(0)?, item.get_item_by_index(1)?),
            });
        }
    }
    Ok(Value::from_pairs(pairs))
}

fn indent(_: &mut State, value: &Value, given: &[Value]) -> Result<Value, Error> {
    let [width, first, blank] = bind(given, ["width", "first", "blank"])?;
    let margin = python::margin(&width.0.unwrap_or(4.into()));
    let text = python::string(value) + "\n";
    let lines = methods::lines(&text, false).into_iter().enumerate().map(|(index, line)| {
        let is_indented =
            if index == 0 { first.is_true() } else { blank.is_true() || !line.is_empty() };
        format!("{}{line}", if is_indented { &margin } else { "" })
    });
    Ok(Vec::from_iter(lines).join("\n").into())
}

fn join(state: &mut State, value: &Value, given: &[Value]) -> Result<Value, Error> {
    let [separator, attribute] = bind(given, ["d", "attribute"])?;
    let items = match attribute.0 {
        Some(path) => {
            let named = Kwargs::from_iter(once(("attribute", path)));
            state.apply_filter("map", &[value.clone(), named.into()])?
        }
        None => value.clone(),
    };
    let texts = Value::from_iter(items.try_iter()?.map(|item| text(&item)));
    methods::call(state, &text(&separator.0.unwrap_or_default()), "join", &[texts])
}
