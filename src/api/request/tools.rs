//! A request's tools and tool choice. Whatever kind a tool is in its protocol, the model is offered
//! a function.

use std::collections::HashMap;

use serde_json::{Value, json};

use super::constraint;
use crate::{
    api::http::error::{ApiError, require},
    text::{ChatTool, Constraint, ToolChoice},
};

/// The one argument of the function that stands for a custom tool.
pub const RAW_INPUT: &str = "input";
const MAX_TOOLS: usize = 2048;
/// With its namespace, which is repeated for each of its tools.
const MAX_NAME_BYTES: usize = 1024;
/// Bounds the work, because each tool that a conversation adds or withdraws searches the list.
const MAX_CHANGES: usize = 8 * MAX_TOOLS;

/// What the client calls a tool.
#[derive(Clone)]
pub struct ToolName {
    pub namespace: Option<String>,
    pub name: String,
    pub kind: ToolKind,
}

#[derive(Clone, Copy, PartialEq)]
pub enum ToolKind {
    Function,
    /// A `custom` tool, which takes raw text. It is offered as a function of one string.
    Custom,
    /// Responses' `tool_search`, by which the client finds more tools.
    Search,
}

/// The client's name for each tool, by the name that the model knows.
pub type ToolNames = HashMap<String, ToolName>;

impl ToolName {
    pub fn function(name: &str) -> Self {
        Self { namespace: None, name: name.to_owned(), kind: ToolKind::Function }
    }

    /// A function has no namespace, so that becomes a prefix: `namespace__name`.
    pub fn for_model(&self) -> String {
        match &self.namespace {
            Some(namespace) => format!("{}__{}", namespace.trim_end_matches('_'), self.name),
            None => self.name.clone(),
        }
    }
}

pub struct OfferedTool {
    pub name: ToolName,
    /// In the form of chat completions, which templates expect.
    pub definition: Value,
    /// What the input of a custom tool must be.
    pub input_constraint: Option<Constraint>,
}

impl OfferedTool {
    /// From a Responses or Messages tool. Templates show only a description and the parameters, so
    /// whatever else the client says of the tool joins its description.
    pub fn new(name: ToolName, tool: &Value, parameters: Value) -> Self {
        let more = [("Examples of input", "input_examples"), ("Output schema", "output_schema")];
        let more = more.into_iter().filter(|(_, key)| !tool[key].is_null());
        let own = tool["description"].as_str().map(str::to_owned);
        let lines =
            own.into_iter().chain(more.map(|(label, key)| format!("{label}: {}", tool[key])));
        let members = [
            ("name", json!(name.for_model())),
            ("description", json!(lines.reduce(|text, line| text + "\n" + &line))),
            ("parameters", parameters),
            ("strict", json!((tool["strict"] == true).then_some(true))),
        ];
        let function = Value::from_iter(members.into_iter().filter(|(_, value)| !value.is_null()));
        Self {
            name,
            definition: json!({"type": "function", "function": function}),
            input_constraint: None,
        }
    }

    /// From a custom tool. Chat nests the `syntax` and `definition` of its format in `grammar`.
    pub fn custom(name: ToolName, tool: &Value, field: &str) -> Result<Self, ApiError> {
        let format = &tool["format"];
        let input_constraint = constraint::of_custom_tool(format, &format!("{field}.format"))?;
        let grammar = format.get("grammar").unwrap_or(format);
        let description = match (grammar["syntax"].as_str(), grammar["definition"].as_str()) {
            (Some(syntax), Some(definition)) => {
                format!("Raw text, which must match this {syntax} grammar:\n{definition}")
            }
            _ => "Raw text.".to_owned(),
        };
        let input = json!({"type": "string", "description": description});
        let parameters =
            json!({"type": "object", "properties": {RAW_INPUT: input}, "required": [RAW_INPUT]});
        Ok(Self { input_constraint, ..Self::new(name, tool, parameters) })
    }
}

/// The tools that a request declares, as its conversation changes them.
#[derive(Default)]
pub struct ToolList {
    /// Each tool, and whether it is on offer. One that is withdrawn can be offered again by its
    /// name.
    declared: Vec<(OfferedTool, bool)>,
    changes: usize,
}

impl ToolList {
    /// Takes the place of an earlier tool of the same name.
    pub fn offer(&mut self, tool: OfferedTool) -> Result<(), ApiError> {
        self.count_change()?;
        let problem = format_args!("a name may have at most {MAX_NAME_BYTES} bytes");
        require(tool.name.for_model().len() <= MAX_NAME_BYTES, "tools", problem)?;
        let is_same = |ToolName { namespace, name, .. }: &ToolName| {
            *name == tool.name.name && *namespace == tool.name.namespace
        };
        match self.declared.iter_mut().find(|(known, _)| is_same(&known.name)) {
            Some(known) => *known = (tool, true),
            None => self.declared.push((tool, true)),
        }
        require(
            self.declared.len() <= MAX_TOOLS,
            "tools",
            format!("at most {MAX_TOOLS} are allowed"),
        )
    }

    /// Offers again (if `on`) or withdraws each declared tool whose name passes the test
    /// `is_meant`.
    pub fn switch(
        &mut self,
        is_meant: impl Fn(&ToolName) -> bool,
        on: bool,
    ) -> Result<(), ApiError> {
        let meant = self.declared.iter_mut().filter(|(tool, _)| is_meant(&tool.name));
        meant.for_each(|(_, is_offered)| *is_offered = on);
        self.count_change()
    }

    fn count_change(&mut self) -> Result<(), ApiError> {
        self.changes += 1;
        let problem = format_args!("the conversation changes them more than {MAX_CHANGES} times");
        require(self.changes <= MAX_CHANGES, "tools", problem)
    }

    /// The client's names of the tools on offer.
    pub fn names(&self) -> ToolNames {
        let offered = self.declared.iter().filter(|(_, is_offered)| *is_offered);
        offered.map(|(tool, _)| (tool.name.for_model(), tool.name.clone())).collect()
    }

    pub fn into_offered(self) -> Vec<ChatTool> {
        let offered = self.declared.into_iter().filter(|(_, is_offered)| *is_offered);
        let for_model = |(OfferedTool { name, definition, input_constraint }, _)| ChatTool {
            name: name.for_model(),
            definition,
            input_constraint,
        };
        offered.map(for_model).collect()
    }
}

pub fn required_name<'a>(tool: &'a Value, field: &str) -> Result<&'a str, ApiError> {
    let name = tool["name"].as_str().filter(|name| !name.is_empty());
    name.ok_or_else(|| ApiError::invalid(&format!("{field}.name"), "this field is required"))
}

/// The error for a built-in tool such as Anthropic's `bash_20250124`. It comes with no schema,
/// because the provider's own models were trained on its arguments.
pub fn untaught(kind: &str, field: &str) -> ApiError {
    let problem = format!("this model was not taught {kind}; offer it as a function with a schema");
    ApiError::invalid(&format!("{field}.type"), problem)
}

/// Reads the `tool_choice` of any protocol. `name_of` gives the name in a reference to one tool, or
/// `None` for a hosted tool, which the provider would run.
pub fn read_tool_choice(
    choice: &Value,
    name_of: impl Fn(&Value) -> Option<String>,
) -> Result<ToolChoice, ApiError> {
    let allowed = choice.get("allowed_tools").unwrap_or(choice);
    let names: Option<Vec<_>> =
        allowed["tools"].as_array().map(|tools| tools.iter().filter_map(&name_of).collect());
    let is_required = allowed["mode"] == "required";
    Ok(match (choice.as_str().or(choice["type"].as_str()), names, name_of(choice)) {
        _ if choice.is_null() => ToolChoice::Auto,
        (Some("auto"), ..) => ToolChoice::Auto,
        (Some("none"), ..) => ToolChoice::None,
        (Some("required" | "any"), ..) => ToolChoice::Required(Vec::new()),
        (_, Some(names), _) if !names.is_empty() && is_required => ToolChoice::Required(names),
        (_, Some(names), _) if !names.is_empty() => ToolChoice::Among(names),
        (_, Some(_), _) if !is_required => ToolChoice::None,
        (.., Some(name)) => ToolChoice::Named(name),
        _ => {
            let problem = "expected auto, none, required, or a tool that the client runs";
            return Err(ApiError::invalid("tool_choice", problem));
        }
    })
}
