pub mod expand;
pub mod pattern;
pub mod secrets;
pub mod seed;
