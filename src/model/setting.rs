//! Types for reading sizes from a model's settings.
//!
//! A file can hold any number. These types refuse zero, and are narrow enough that the products
//! which give tensor sizes cannot overflow.

use std::num::{NonZeroU16, NonZeroU32};

pub type Count = NonZeroU16;
pub type Width = NonZeroU32;

pub fn size(setting: impl Into<NonZeroU32>) -> usize {
    setting.into().get() as usize
}
