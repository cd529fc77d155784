//! What the readers of a model's output share: the tags of its markup, their input (the text of
//! each token), and their result (segments of reasoning, content and tool calls).

pub const OPEN_REASONING: &str = "<think>";
pub const CLOSE_REASONING: &str = "</think>";
/// Magistral's vocabulary has these in place of the two above.
pub const MISTRAL_THINK_TAGS: [&str; 2] = ["[THINK]", "[/THINK]"];
pub const CALL_TAGS: [&str; 2] = ["<tool_call>", "</tool_call>"];

/// The special tokens that a model writes within its turn. All others are control tokens, such as
/// role markers, which give a conversation its structure.
pub const MARKUP: [&str; 8] = [
    OPEN_REASONING,
    CLOSE_REASONING,
    MISTRAL_THINK_TAGS[0],
    MISTRAL_THINK_TAGS[1],
    CALL_TAGS[0],
    CALL_TAGS[1],
    "<tool_response>",
    "</tool_response>",
];

/// The text of one token.
#[derive(Clone)]
pub struct TokenText {
    /// Set if the token is a tag. A reader still takes it as text where the format has no such tag.
    pub tag: Option<Tag>,
    pub text: String,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Tag {
    OpenReasoning,
    CloseReasoning,
    OpenCall,
    CloseCall,
    /// A control token: a role marker, padding or the like.
    Control,
}

impl TokenText {
    /// The text to show in the reasoning or the content, where control tokens are hidden.
    pub fn visible_text(&self) -> &str {
        if self.tag == Some(Tag::Control) { "" } else { &self.text }
    }
}

#[derive(Clone, Debug, PartialEq)]
pub enum Segment {
    Reasoning(String),
    Content(String),
    /// The start of a tool call. `index` counts an output's calls from 0.
    Call {
        index: usize,
        name: String,
    },
    /// More of the JSON object that holds a call's arguments.
    Arguments {
        index: usize,
        json: String,
    },
    /// The end of a complete call. A call that was cut off has none.
    CallEnd,
}

/// A list of segments in canonical form: empty texts are dropped and adjacent texts of one kind are
/// merged. So two outputs that say the same are equal, however they were cut into tokens.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Output(Vec<Segment>);

impl Output {
    pub fn push(&mut self, segment: Segment) {
        use Segment::{Arguments, Content, Reasoning};
        match (self.0.last_mut(), segment) {
            (_, Reasoning(text) | Content(text) | Arguments { json: text, .. })
                if text.is_empty() => {}
            (Some(Reasoning(text)), Reasoning(more))
            | (Some(Content(text)), Content(more))
            | (Some(Arguments { json: text, .. }), Arguments { json: more, .. }) => *text += &more,
            (_, segment) => self.0.push(segment),
        }
    }

    pub fn append(&mut self, later: Self) {
        later.0.into_iter().for_each(|segment| self.push(segment));
    }

    pub fn segments(&self) -> &[Segment] {
        &self.0
    }

    pub fn content(&self) -> String {
        let texts =
            self.0.iter().map(|s| if let Segment::Content(text) = s { &**text } else { "" });
        texts.collect()
    }
}

impl IntoIterator for Output {
    type Item = Segment;
    type IntoIter = std::vec::IntoIter<Segment>;

    fn into_iter(self) -> Self::IntoIter {
        self.0.into_iter()
    }
}
