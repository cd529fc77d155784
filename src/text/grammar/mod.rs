//! Compiles a request's constraint (a JSON schema, a regex, choices, GBNF or Lark) and its tools
//! into the one grammar that the sampler follows.
//!
//! The result is source text in llguidance's Lark dialect, which `lark` builds. An *expression* in
//! this folder is a fragment of that source. GBNF and custom tools' grammars are first parsed into
//! `rules`. `emit` writes those as one regex, or, if they recurse, hands them to the sampler's
//! Earley parser.

mod arguments;
mod calling;
mod compile;
mod custom_tool;
mod emit;
mod gbnf;
mod lark;
mod loosen;
mod own_lark;
mod rules;
mod scanner;
#[cfg(test)]
mod tests;

pub use self::{
    calling::Calling,
    compile::{Answer, Grammars},
};
