//! Binds the arguments of a filter or a method as Python does: by position or by keyword.

use std::array;

use minijinja::{
    Error, ErrorKind, Value,
    value::{Kwargs, from_args},
};

/// The greatest width to pad to. It is far above any in a real template, and keeps a request from
/// claiming much memory.
const MOST_WIDTH: i64 = 4096;

pub fn invalid(problem: impl ToString) -> Error {
    Error::new(ErrorKind::InvalidOperation, problem.to_string())
}

/// `None` if the argument was left out, or is Jinja's `none`.
pub struct Argument(pub Option<Value>);

pub fn bind<const N: usize>(given: &[Value], names: [&str; N]) -> Result<[Argument; N], Error> {
    let (placed, named): (&[Value], Kwargs) = from_args(given)?;
    if placed.len() > N {
        return Err(ErrorKind::TooManyArguments.into());
    }
    let bound = array::from_fn(|index| {
        let value = placed.get(index).cloned().or_else(|| named.get(names[index]).ok());
        Argument(value.filter(|value: &Value| !value.is_none() && !value.is_undefined()))
    });
    named.assert_all_used()?;
    Ok(bound)
}

impl Argument {
    pub fn is_true(&self) -> bool {
        self.0.as_ref().is_some_and(Value::is_true)
    }

    pub fn integer(&self) -> Result<Option<i64>, Error> {
        self.0.clone().map(i64::try_from).transpose()
    }

    pub fn width(&self, default: i64) -> Result<usize, Error> {
        match self.integer()?.unwrap_or(default) {
            width @ ..=MOST_WIDTH => Ok(width.max(0) as usize),
            width => Err(invalid(format!("a width of {width} is over {MOST_WIDTH}"))),
        }
    }

    pub fn optional_text(&self) -> Result<Option<&str>, Error> {
        self.0
            .as_ref()
            .map(|value| value.as_str().ok_or_else(|| invalid("expected a string")))
            .transpose()
    }

    pub fn text(&self) -> Result<&str, Error> {
        self.optional_text()?.ok_or_else(|| ErrorKind::MissingArgument.into())
    }
}
