//! The names by which a message gives its role.

use serde::Deserialize;
use utoipa::ToSchema;

use crate::text::Role;

#[derive(Deserialize, ToSchema)]
#[serde(remote = "Role", rename_all = "lowercase")]
#[schema(as = Role)]
pub enum RoleName {
    #[serde(alias = "developer")]
    System,
    User,
    Assistant,
    #[serde(alias = "function")]
    Tool,
}
