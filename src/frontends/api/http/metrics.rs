//! Counters in Prometheus's text format. Anybody may read them, so no label comes from a request.

use std::collections::BTreeMap;

use crate::frontends::api::history::Execution;

pub const TYPE: &str = "text/plain; version=0.0.4; charset=utf-8";

/// In seconds.
const BUCKETS: [f64; 10] = [0.01, 0.05, 0.1, 0.5, 1.0, 5.0, 30.0, 120.0, 600.0, f64::INFINITY];

/// Each map is keyed by its labels, as they are printed.
#[derive(Default)]
pub struct Metrics {
    replies: BTreeMap<String, u64>,
    executions: BTreeMap<String, u64>,
    events: BTreeMap<String, u64>,
    durations: BTreeMap<String, Histogram>,
}

#[derive(Default)]
struct Histogram {
    at_most: [u64; BUCKETS.len()],
    sum: f64,
}

impl Metrics {
    pub fn count_reply(&mut self, status: u16) {
        *self.replies.entry(format!("code=\"{status}\"")).or_default() += 1;
    }

    pub fn count_execution(&mut self, execution: &Execution) {
        let language = format!("language=\"{}\"", execution.language);
        let labels = format!("{language},status=\"{}\"", execution.status.word());
        *self.executions.entry(labels).or_default() += 1;
        for event in &execution.security_events {
            *self.events.entry(format!("type=\"{}\"", event.kind)).or_default() += 1;
        }
        let seconds = execution.duration_ms as f64 / 1000.0;
        let histogram = self.durations.entry(language).or_default();
        histogram.sum += seconds;
        for (count, bound) in histogram.at_most.iter_mut().zip(BUCKETS) {
            *count += u64::from(seconds <= bound);
        }
    }

    pub fn text(&self, active: usize) -> String {
        let counts = |counts: &BTreeMap<String, u64>| {
            counts.iter().map(|(labels, count)| format!("{{{labels}}} {count}")).collect()
        };
        let durations = self.durations.iter().flat_map(|(labels, Histogram { at_most, sum })| {
            let buckets = BUCKETS.iter().zip(at_most).map(move |(bound, count)| {
                format!(
                    "_bucket{{{labels},le=\"{}\"}} {count}",
                    bound.to_string().replace("inf", "+Inf")
                )
            });
            let count = at_most[BUCKETS.len() - 1];
            buckets
                .chain([format!("_sum{{{labels}}} {sum}"), format!("_count{{{labels}}} {count}")])
        });
        [
            family("http_requests_total", "counter", "Replies sent.", counts(&self.replies)),
            family(
                "executions_total",
                "counter",
                "Executions that ended.",
                counts(&self.executions),
            ),
            family(
                "security_events_total",
                "counter",
                "Refusals and limits hit.",
                counts(&self.events),
            ),
            family(
                "active_executions",
                "gauge",
                "Executions that are running.",
                vec![format!(" {active}")],
            ),
            family(
                "execution_duration_seconds",
                "histogram",
                "Time in the jail.",
                durations.collect(),
            ),
        ]
        .concat()
    }
}

/// Each of `samples` is what follows the name on its line.
fn family(name: &str, kind: &str, help: &str, samples: Vec<String>) -> String {
    let name = format!("agent_sandbox_{name}");
    let lines: String = samples.iter().map(|sample| format!("{name}{sample}\n")).collect();
    format!("# HELP {name} {help}\n# TYPE {name} {kind}\n{lines}")
}
