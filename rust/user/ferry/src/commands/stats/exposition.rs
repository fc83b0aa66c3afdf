// SPDX-License-Identifier: GPL-2.0

//! Prometheus's text format.

use std::collections::BTreeMap;

use ferry_netlink::{text::printable, Histogram};

/// Names and values. A label with an empty value is left out, which means the same to Prometheus.
pub type Labels<'a> = [(&'static str, &'a str)];

/// The lines of one scrape. Metrics keep the order in which they were added.
#[derive(Default)]
pub struct Exposition(Vec<String>);

impl Exposition {
    pub fn lines(self) -> Vec<String> {
        self.0
    }

    pub fn gauge(&mut self, name: &str, help: &str, samples: impl IntoIterator<Item = Sample>) {
        self.family(&metric_name(name), "gauge", help, samples);
    }

    /// Adds a counter, with `_total` after its name.
    pub fn counter(&mut self, name: &str, help: &str, samples: impl IntoIterator<Item = Sample>) {
        self.family(&(metric_name(name) + "_total"), "counter", help, samples);
    }

    /// Adds a histogram, with `_seconds` after its name.
    pub fn histogram(&mut self, prefix: &str, histogram: &Histogram) {
        let stem = metric_name(&format!("{prefix}_{}", histogram.name));
        let name = format!("{}_seconds", stem.trim_end_matches("_ns"));
        self.describe(&name, "histogram", &histogram.help);
        let mut so_far = 0u64;
        for (&bound, &times) in histogram.bounds_ns.iter().zip(&histogram.buckets) {
            so_far = so_far.saturating_add(times);
            let bound = seconds(bound);
            self.0
                .push(format!("{name}_bucket{{le=\"{bound}\"}} {so_far}"));
        }
        let buckets = histogram.buckets.iter().copied();
        let count = buckets.fold(0, u64::saturating_add);
        self.0.extend([
            format!("{name}_bucket{{le=\"+Inf\"}} {count}"),
            format!("{name}_sum {}", seconds(histogram.sum_ns)),
            format!("{name}_count {count}"),
        ]);
    }

    /// Adds a metric's samples. Samples with equal labels are summed, since Prometheus rejects a
    /// whole scrape that repeats a series.
    fn family(
        &mut self,
        name: &str,
        kind: &str,
        help: &str,
        samples: impl IntoIterator<Item = Sample>,
    ) {
        let mut series = BTreeMap::<String, u64>::new();
        for Sample { labels, value } in samples {
            let sum = series.entry(labels).or_default();
            *sum = sum.saturating_add(value);
        }
        if !series.is_empty() {
            self.describe(name, kind, help);
        }
        let line = |(labels, value)| format!("{name}{labels} {value}");
        self.0.extend(series.into_iter().map(line));
    }

    fn describe(&mut self, name: &str, kind: &str, help: &str) {
        let help = printable(help).replace('\\', r"\\");
        self.0.push(format!("# HELP {name} {help}"));
        self.0.push(format!("# TYPE {name} {kind}"));
    }
}

/// One value of a metric, with its labels.
pub struct Sample {
    /// The labels as they are printed.
    labels: String,
    value: u64,
}

pub fn sample(labels: &Labels<'_>, value: impl Into<u64>) -> Sample {
    Sample {
        labels: label_text(labels),
        value: value.into(),
    }
}

/// Formats the labels. Prometheus has no escape for most control characters, so [`printable`] first
/// turns them into text.
fn label_text(labels: &Labels<'_>) -> String {
    let pair = |(name, value): &(&str, &str)| {
        let value = printable(value).replace('\\', r"\\").replace('"', "\\\"");
        format!("{name}=\"{value}\"")
    };
    let set = labels.iter().filter(|(_, value)| !value.is_empty());
    match set.map(pair).collect::<Vec<_>>().join(",") {
        none if none.is_empty() => none,
        pairs => format!("{{{pairs}}}"),
    }
}

fn metric_name(name: &str) -> String {
    name.replace(|character: char| !character.is_ascii_alphanumeric(), "_")
}

fn seconds(nanoseconds: u64) -> f64 {
    nanoseconds as f64 / 1e9
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn labels_are_escaped_and_no_series_is_repeated() {
        let mut exposition = Exposition::default();
        // Two names that differ, and print alike.
        let samples = ["a\"\n", "a\"\\n"].map(|name| sample(&[("node", ""), ("peer", name)], 2u32));
        exposition.gauge("x", "Help", samples);
        exposition.gauge("y", "No samples", []);
        let expected = ["# HELP x Help", "# TYPE x gauge", r#"x{peer="a\"\\n"} 4"#];
        assert_eq!(exposition.lines(), expected);
    }

    #[test]
    fn buckets_are_cumulative_and_in_seconds() {
        let mut exposition = Exposition::default();
        let histogram = Histogram {
            name: "wait".into(),
            help: "Help".into(),
            sum_ns: 2_500_000_000,
            bounds_ns: vec![1000, 4_000_000],
            buckets: vec![1, 2, 4],
        };
        exposition.histogram("x", &histogram);
        let expected = [
            "# TYPE x_wait_seconds histogram",
            r#"x_wait_seconds_bucket{le="0.000001"} 1"#,
            r#"x_wait_seconds_bucket{le="0.004"} 3"#,
            r#"x_wait_seconds_bucket{le="+Inf"} 7"#,
            "x_wait_seconds_sum 2.5",
            "x_wait_seconds_count 7",
        ];
        assert_eq!(exposition.lines()[1..], expected);
    }
}
