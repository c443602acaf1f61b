//! Code execution for other programs, over HTTP and MCP. Each execution starts this binary again.
//!
//! A [`request::Request`] that fits the operator's [`server_limits::ServerLimits`] becomes a job, of which the
//! [`runner::Runner`] makes a [`execution_result::Outcome`].

mod capture;
mod execution_result;
pub mod execution_spec;
pub mod history;
pub mod http;
pub mod mcp;
#[cfg(feature = "postgres")]
pub mod postgres;
mod request;
pub mod runner;
pub mod server_limits;

/// Why a request gets no result.
#[derive(Debug, thiserror::Error)]
#[error("{message}")]
pub struct ApiError {
    kind: ErrorCode,
    message: String,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum ErrorCode {
    Invalid,
    Unauthorized,
    Forbidden,
    NotFound,
    WrongMethod,
    TooSlow,
    Ended,
    TooLarge,
    NotStarted,
    RateLimited,
    Busy,
    Internal,
    ShuttingDown,
}

impl ErrorCode {
    fn because(self, message: impl ToString) -> ApiError {
        ApiError { kind: self, message: message.to_string() }
    }

    /// The HTTP status, and the `code` of the error's body.
    fn names(self) -> (u16, &'static str) {
        match self {
            Self::Invalid => (400, "INVALID_REQUEST"),
            Self::Unauthorized => (401, "UNAUTHORIZED"),
            Self::Forbidden => (403, "FORBIDDEN"),
            Self::NotFound => (404, "NOT_FOUND"),
            Self::WrongMethod => (405, "METHOD_NOT_ALLOWED"),
            Self::TooSlow => (408, "REQUEST_TIMEOUT"),
            Self::Ended => (409, "ALREADY_ENDED"),
            Self::TooLarge => (413, "TOO_LARGE"),
            Self::NotStarted => (422, "NOT_STARTED"),
            Self::RateLimited => (429, "RATE_LIMITED"),
            Self::Busy => (429, "TOO_MANY_EXECUTIONS"),
            Self::Internal => (500, "INTERNAL"),
            Self::ShuttingDown => (503, "SHUTTING_DOWN"),
        }
    }
}

/// A JSON Schema that refers to nothing outside itself.
fn schema_of<T: schemars::JsonSchema>() -> serde_json::Value {
    let settings = schemars::generate::SchemaSettings::draft2020_12().with(|settings| {
        settings.inline_subschemas = true;
        settings.meta_schema = None;
    });
    settings.into_generator().into_root_schema_for::<T>().into()
}
