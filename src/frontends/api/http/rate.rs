//! A token bucket that holds one second's requests.

use std::time::Instant;

use crate::frontends::api::error::{ApiError, ErrorCode};

pub struct Rate {
    per_second: f64,
    left: f64,
    counted: Instant,
}

impl Rate {
    pub fn new(per_second: u32) -> Self {
        Self { per_second: per_second.into(), left: per_second.into(), counted: Instant::now() }
    }

    pub fn take(&mut self) -> Result<(), ApiError> {
        let before = std::mem::replace(&mut self.counted, Instant::now());
        let earned = (self.counted - before).as_secs_f64() * self.per_second;
        self.left = (self.left + earned).min(self.per_second);
        if self.left < 1.0 {
            return Err(ErrorCode::RateLimited.because(format_args!(
                "--rate allows {} requests a second; try again later",
                self.per_second
            )));
        }
        self.left -= 1.0;
        Ok(())
    }
}
