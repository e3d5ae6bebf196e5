//! A progress line on stderr, drawn only on a terminal.

use std::borrow::Cow;

use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};

const STEPS: u64 = 1000;

/// It has no thread of its own, and is erased when dropped.
pub struct Progress(ProgressBar);

impl Progress {
    pub fn new(stage: impl Into<Cow<'static, str>>) -> Self {
        let style = ProgressStyle::with_template("[{bar:30}] {msg}")
            .unwrap_or_else(|_| ProgressStyle::default_bar())
            .progress_chars("=> ");
        let bar = ProgressBar::new(STEPS).with_style(style).with_finish(ProgressFinish::AndClear);
        bar.set_message(stage);
        Self(bar)
    }

    pub fn show(&self, fraction: f64, stage: impl Into<Cow<'static, str>>) {
        self.0.set_position((fraction.min(1.0) * STEPS as f64) as u64);
        self.0.set_message(stage);
    }
}
