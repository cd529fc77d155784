//! Why a conversation cannot be answered. The request is at fault, unless the server is short of
//! threads or memory.

use std::{
    fmt::{self, Display, Formatter},
    io,
};

#[derive(Debug)]
pub enum ChatError {
    /// The chat template has refused the conversation, or failed on it.
    Template(anyhow::Error),
    /// The tool choice names a tool that is not on offer.
    UnknownTool(String),
    NoToolToCall,
    ContinuedUnderConstraint,
    BadConstraint(anyhow::Error),
    /// The schemas of the tools give no grammar.
    BadTools(anyhow::Error),
}

impl ChatError {
    /// What the server was short of, if that is why a grammar was not compiled.
    pub fn shortage(&self) -> Option<&anyhow::Error> {
        let (Self::BadConstraint(error) | Self::BadTools(error)) = self else { return None };
        error.is::<io::Error>().then_some(error)
    }
}

impl Display for ChatError {
    fn fmt(&self, f: &mut Formatter) -> fmt::Result {
        match self {
            Self::Template(error) => write!(f, "{error}"),
            Self::UnknownTool(name) => {
                write!(f, "{name:?} is not among the tools that the client runs")
            }
            Self::NoToolToCall => {
                f.write_str("a call is required, but there is no tool that the client runs")
            }
            Self::ContinuedUnderConstraint => f.write_str(
                "a final assistant message cannot be continued under a schema, grammar or forced call",
            ),
            Self::BadConstraint(error) | Self::BadTools(error) => {
                write!(f, "cannot be compiled: {error:#}")
            }
        }
    }
}
