//! Percentiles of measured times.

use std::time::Duration;

/// Beyond this, a long run keeps a uniform sample, so that its memory stays bounded.
const KEPT: usize = 1 << 22;

#[derive(Debug, Default)]
pub struct Samples {
    kept: Vec<Duration>,
    count: usize,
    max: Duration,
}

impl Samples {
    pub fn push(&mut self, sample: Duration) {
        self.count += 1;
        self.max = self.max.max(sample);
        if self.kept.len() < KEPT {
            self.kept.push(sample);
        } else if let Some(kept) = self.kept.get_mut(fastrand::usize(..self.count)) {
            *kept = sample;
        }
    }

    pub fn count(&self) -> usize {
        self.count
    }

    pub fn max(&self) -> Duration {
        self.max
    }

    /// By nearest rank; zero if there are no samples.
    pub fn percentile(&mut self, percent: usize) -> Duration {
        self.kept.sort_unstable();
        let rank = (self.kept.len() * percent).div_ceil(100).max(1);
        self.kept.get(rank - 1).copied().unwrap_or_default()
    }
}

/// The upper one of two in the middle; zero if there are no values.
pub fn median(values: impl IntoIterator<Item = f64>) -> f64 {
    let mut values: Vec<_> = values.into_iter().collect();
    values.sort_by(f64::total_cmp);
    values.get(values.len() / 2).copied().unwrap_or_default()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn percentiles_go_by_nearest_rank() {
        let mut samples = Samples::default();
        (1..=200).rev().for_each(|micros| samples.push(Duration::from_micros(micros)));
        let found = [samples.percentile(50), samples.percentile(99), samples.max()];
        assert_eq!(found, [100, 198, 200].map(Duration::from_micros));
    }
}
