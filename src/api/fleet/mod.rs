//! Several models on one port. Each runs in a child process, which is a whole server for that model.
//!
//! This process checks keys, serves the pages and stores responses. It passes every other request on, by
//! its `model`. A name is only ever compared with those that the operator has offered.

mod forward;
mod pool;
mod process;
mod proxy;
pub mod routes;

pub use self::{
    forward::{Fleet, FleetOptions, forward},
    pool::Offer,
    process::Report,
};
