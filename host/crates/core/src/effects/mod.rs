//! The one seam between a guest and the world.

mod error;

pub use error::ApiError;
