//! Captures of real directories.
