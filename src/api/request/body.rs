//! Request bodies: JSON whatever the content type says, with errors that name the field.

use axum::{
    extract::{FromRequest, Request},
    http::StatusCode,
};
use serde::de::DeserializeOwned;
use serde_json::{Map, Value};

use super::raw_arguments::keep_arguments_as_text;
use crate::{
    api::http::{
        blocking::off_thread,
        body_limits::{self, BodyPermit},
        error::ApiError,
    },
    text::parse_bounded_json,
};

/// A JSON object, parsed once. Each group of fields is deserialised from it by itself, because
/// `#[serde(flatten)]` would lose the name of a wrong field.
pub struct Body {
    fields: Value,
    _permit: BodyPermit,
}

impl<S: Send + Sync> FromRequest<S> for Body {
    type Rejection = ApiError;

    async fn from_request(request: Request, _: &S) -> Result<Self, ApiError> {
        let (head, body) = request.into_parts();
        let (bytes, permit) = body_limits::receive(&head, body).await?;
        off_thread(move || Self::parse(&bytes, permit)).await?
    }
}

impl Body {
    pub fn parse(bytes: &[u8], permit: BodyPermit) -> Result<Self, ApiError> {
        let text = bytes.strip_prefix("\u{feff}".as_bytes()).unwrap_or(bytes);
        let fields = parse_bounded_json(text).map_err(|error| {
            let problem = format!("the body is not a JSON object that can be read: {error}");
            ApiError::new(StatusCode::BAD_REQUEST, problem)
        })?;
        let mut body = Self { _permit: permit, ..Self::new(fields) };
        keep_arguments_as_text(&mut body.fields, text);
        Ok(body)
    }

    pub fn to_bytes(&self) -> Vec<u8> {
        self.fields.to_string().into()
    }

    /// Returns what the field was before.
    pub fn set(&mut self, field: &str, value: Value) -> Value {
        std::mem::replace(&mut self.fields[field], value)
    }

    /// A field that is null counts as absent.
    pub fn new(mut fields: Map<String, Value>) -> Self {
        fields.retain(|_, value| !value.is_null());
        // Some clients have one type for all numbers, and send `40.0` for a count.
        for value in fields.values_mut().filter(|value| value.is_f64()) {
            if let Some(whole) = value.as_f64().filter(|x| x.fract() == 0.0 && x.abs() < 9e15) {
                *value = Value::from(whole as i64);
            }
        }
        Self { fields: fields.into(), _permit: BodyPermit::default() }
    }

    /// The value at a path like `text.format`, or null if there is none.
    pub fn at(&self, path: &str) -> &Value {
        path.split('.').fold(&self.fields, |object, member| &object[member])
    }

    /// Like `at`, but `None` for null, `""` and `{}`, which clients send for a setting that is not
    /// in use.
    pub fn get(&self, path: &str) -> Option<&Value> {
        Some(self.at(path))
            .filter(|&value| !value.is_null() && value != "" && *value != Value::from(Map::new()))
    }

    /// Sets the field `group.member`, such as `output_config.effort`, when an item of the
    /// conversation overrides it. A null `value` changes nothing.
    pub fn update(&mut self, group: &str, member: &str, value: &Value) {
        let group = &mut self.fields[group];
        if !value.is_null() && (group.is_object() || group.is_null()) {
            group[member] = value.clone();
        }
    }

    /// Gives each field at these paths its default, unless the request has set it.
    pub fn fill(&mut self, defaults: &[(&str, Value)]) {
        for (path, default) in defaults {
            match path.split_once('.') {
                _ if !self.at(path).is_null() => {}
                Some((group, member)) => self.update(group, member, default),
                None => self.fields[*path] = default.clone(),
            }
        }
    }

    /// Deserialises one group of fields. An error has the path of the field at fault.
    pub fn read<T: DeserializeOwned>(&self) -> Result<T, ApiError> {
        serde_path_to_error::deserialize(&self.fields).map_err(|error| {
            let (path, problem) = (error.path().to_string(), error.inner().to_string());
            // serde blames a missing field on the object that lacks it.
            match problem.strip_prefix("missing field `").and_then(|rest| rest.strip_suffix('`')) {
                Some(field) => ApiError::invalid(
                    format!("{path}.{field}").trim_start_matches('.'),
                    "this field is required",
                ),
                None => ApiError::invalid(&path, problem),
            }
        })
    }
}
