//! A Model Context Protocol server on the standard streams, with the one tool `execute`.

use std::{
    collections::HashMap,
    io::{self, BufRead, Read, Write},
    sync::{Arc, Mutex},
};

use serde_json::{Value, json};

use super::{
    error::ApiError,
    execution_result::ExecutionResult,
    request::MAX_MESSAGE,
    runner::{JobEvent, JobHandle, Runner},
    schema::schema_of,
};
use crate::sys::lock;

/// The newest first.
const REVISIONS: [&str; 4] = ["2025-11-25", "2025-06-18", "2025-03-26", "2024-11-05"];

const DESCRIPTION: &str = "Runs a program in a fresh Linux jail, and returns its output and exit \
    code. The jail has no credentials, and no network unless `allow_network` is set and the server \
    permits it. Nothing is kept between calls, except in a `work_dir` or its `draft`.";

// JSON-RPC's errors.
const PARSE_ERROR: i32 = -32700;
const INVALID_REQUEST: i32 = -32600;
const NO_SUCH_METHOD: i32 = -32601;
const INVALID_PARAMS: i32 = -32602;

struct Server {
    runner: Arc<Runner>,
    /// The calls that have not been answered yet, by their id as JSON.
    calls: Arc<Mutex<HashMap<String, JobHandle>>>,
}

/// Serves until the input ends.
pub fn serve(runner: Arc<Runner>) -> io::Result<()> {
    let (server, mut input) = (Server { runner, calls: Arc::default() }, io::stdin().lock());
    loop {
        let mut line = Vec::new();
        if input.by_ref().take(MAX_MESSAGE as u64).read_until(b'\n', &mut line)? == 0 {
            return Ok(());
        } else if line.len() == MAX_MESSAGE && !line.ends_with(b"\n") {
            input.skip_until(b'\n')?;
            fail(&Value::Null, INVALID_REQUEST, "the message is too large; code is at most 1 MiB");
        } else if !line.trim_ascii().is_empty() {
            match serde_json::from_slice(&line) {
                Ok(message) => server.handle(&message),
                Err(error) => fail(&Value::Null, PARSE_ERROR, &error.to_string()),
            }
        }
    }
}

impl Server {
    fn handle(&self, message: &Value) {
        let parameters = &message["params"];
        match (message["method"].as_str(), message.get("id")) {
            (None, _) => fail(&message["id"], INVALID_REQUEST, "send one object, with a `method`"),
            (Some("notifications/cancelled"), None) => {
                lock(&self.calls).remove(&parameters["requestId"].to_string());
            }
            (Some(_), None) => {}
            (Some("initialize"), Some(id)) => {
                let asked =
                    REVISIONS.into_iter().find(|known| parameters["protocolVersion"] == *known);
                let result = json!({
                    "protocolVersion": asked.unwrap_or(REVISIONS[0]),
                    "capabilities": { "tools": {} },
                    "serverInfo": { "name": "agent-sandbox", "version": env!("CARGO_PKG_VERSION") },
                });
                answer(id, result);
            }
            (Some("ping"), Some(id)) => answer(id, json!({})),
            (Some("tools/list"), Some(id)) => {
                let tool = json!({
                    "name": "execute",
                    "description": DESCRIPTION,
                    "inputSchema": self.runner.limits.schema(),
                    "outputSchema": schema_of::<ExecutionResult>(),
                });
                answer(id, json!({ "tools": [tool] }));
            }
            (Some("tools/call"), Some(id)) if parameters["name"] == "execute" => {
                self.call(id, &parameters["arguments"]);
            }
            (Some("tools/call"), Some(id)) => {
                fail(id, INVALID_PARAMS, "the only tool is `execute`")
            }
            (Some(_), Some(id)) => fail(id, NO_SUCH_METHOD, "no such method"),
        }
    }

    fn call(&self, id: &Value, arguments: &Value) {
        // The lock is held until the handle is stored, so that even a job that ends at once finds it.
        let mut running = lock(&self.calls);
        if running.contains_key(&id.to_string()) {
            return fail(id, INVALID_REQUEST, "a call with this id is still running");
        }
        let (calls, own_id) = (self.calls.clone(), id.clone());
        let notify = move |event: JobEvent| {
            if let JobEvent::Ended(outcome) = event
                && lock(&calls).remove(&own_id.to_string()).is_some()
            {
                answer(&own_id, tool_result(outcome.map(|result| *result)));
            }
        };
        let job = self.runner.limits.accept(arguments.to_string().as_bytes());
        match job.and_then(|job| self.runner.start(job, notify)) {
            Ok(handle) => {
                running.insert(id.to_string(), handle);
            }
            Err(refusal) => answer(id, tool_result(Err(refusal))),
        }
    }
}

/// A refusal is a result too, so that the model reads it and can ask for something else.
fn tool_result(outcome: Result<ExecutionResult, ApiError>) -> Value {
    let text = |text: String| json!([{ "type": "text", "text": text }]);
    match outcome {
        Ok(outcome) => json!({
            "content": text(json!(outcome).to_string()),
            "structuredContent": outcome,
            "isError": !outcome.execution.success,
        }),
        Err(refusal) => json!({ "content": text(refusal.message), "isError": true }),
    }
}

fn answer(id: &Value, result: Value) {
    send(&json!({ "jsonrpc": "2.0", "id": id, "result": result }));
}

fn fail(id: &Value, code: i32, message: &str) {
    send(&json!({ "jsonrpc": "2.0", "id": id, "error": { "code": code, "message": message } }));
}

fn send(message: &Value) {
    // If this fails the client has gone, and the end of our input will stop the server.
    io::stdout().lock().write_all(format!("{message}\n").as_bytes()).ok();
}
