//! The results of a subcommand, as a table or as one JSON object.

use std::io::Write;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use kvferry::Engine;
use serde_json::Value;

use crate::units::format_size;

#[derive(Debug, Default)]
pub struct Report {
    fields: Vec<(String, Value)>,
    rows: Vec<(String, String)>,
    failures: Vec<String>,
}

impl Report {
    /// For JSON alone.
    pub fn field(&mut self, key: &str, value: impl Into<Value>) {
        self.fields.push((key.into(), value.into()));
    }

    /// For the table alone.
    pub fn row(&mut self, label: &str, shown: impl Into<String>) {
        self.rows.push((label.into(), shown.into()));
    }

    pub fn text(&mut self, key: &str, label: &str, text: &str) {
        self.field(key, text);
        self.row(label, text);
    }

    pub fn flag(&mut self, key: &str, label: &str, flag: bool) {
        self.field(key, flag);
        self.row(label, if flag { "yes" } else { "no" });
    }

    pub fn count(&mut self, key: &str, label: &str, count: usize) {
        self.field(key, count);
        self.row(label, count.to_string());
    }

    pub fn size(&mut self, key: &str, label: &str, bytes: usize) {
        self.field(key, bytes);
        self.row(label, format_size(bytes));
    }

    pub fn number(&mut self, key: &str, label: &str, number: f64, unit: &str) {
        // Four significant digits, or all before the point: Soft-RoCE's 0.04 GB/s needs them too.
        let decimals = if number > 0.0 { (3.0 - number.log10().floor()).max(0.0) } else { 0.0 };
        let shown = format!("{number:.*}", decimals as usize);
        self.field(key, shown.parse().unwrap_or(number));
        self.row(label, format!("{shown} {unit}").trim_end());
    }

    pub fn rate(&mut self, key: &str, label: &str, bytes_per_second: f64) {
        self.number(key, label, bytes_per_second / 1e9, "GB/s");
    }

    pub fn micros(&mut self, key: &str, label: &str, time: Duration) {
        self.number(key, label, time.as_secs_f64() * 1e6, "µs");
    }

    pub fn link(&mut self, link: &ChosenLink) {
        self.text("link", "link", &link.name);
        self.text("link_reason", "  because", &link.reason);
    }

    /// Makes the command exit with an error unless `holds`, after it has printed its results.
    pub fn require(&mut self, holds: bool, otherwise: impl Into<String>) {
        if !holds {
            self.failures.push(otherwise.into());
        }
    }

    pub fn conclude(self, json: bool) -> Result<()> {
        print_line(&if json { self.json() } else { self.table() })?;
        ensure!(self.failures.is_empty(), "{}", self.failures.join("; "));
        Ok(())
    }

    /// In the table's order, which `serde_json`'s own map would not keep.
    fn json(&self) -> String {
        let field = |(key, value): &(String, Value)| format!("{}:{value}", Value::from(&**key));
        format!("{{{}}}", self.fields.iter().map(field).collect::<Vec<_>>().join(","))
    }

    fn table(&self) -> String {
        let width = self.rows.iter().map(|(label, _)| label.chars().count()).max().unwrap_or(0);
        let row = |(label, shown): &(String, String)| format!("{label:width$}  {shown}");
        self.rows.iter().map(row).collect::<Vec<_>>().join("\n")
    }
}

/// Unlike `println!`, it does not panic on a closed pipe.
pub fn print_line(line: &str) -> Result<()> {
    writeln!(std::io::stdout(), "{line}").context("cannot write to standard output")
}

/// The link over which a receiver reads, and why.
#[derive(Debug)]
pub struct ChosenLink {
    pub name: String,
    pub reason: String,
}

impl ChosenLink {
    pub fn of(receiver: &Engine) -> Result<Self> {
        let mut peers = receiver.snapshot().peers.into_iter();
        let (link, reason) = peers
            .find_map(|peer| peer.link.zip(peer.link_reason))
            .context("the receiver has lost its link to the sender")?;
        Ok(Self { name: link.to_string(), reason })
    }
}
