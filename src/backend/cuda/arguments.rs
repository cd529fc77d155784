//! The kernels' constants and argument structs, which `build.rs` translates from
//! `kernels/arguments.cuh`.
#![allow(dead_code, reason = "some constants concern only the kernels")]

include!(concat!(env!("OUT_DIR"), "/arguments.rs"));
