//! Folds the pieces of a chunk into as few copies as possible.

/// `rows` pieces of `len` bytes: `pitch` apart on the device, back to back on the host.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Strip {
    pub(super) region: u32,
    pub(super) device: u64,
    pub(super) host: usize,
    pub(super) len: usize,
    pub(super) rows: usize,
    /// Unused for a single row.
    pub(super) pitch: u64,
}

impl Strip {
    /// Adds `self` to `strips`, as a part of the last one if it can be.
    pub(super) fn append_to(mut self, strips: &mut Vec<Self>) {
        if self.pitch == self.len as u64 {
            (self.len, self.rows) = (self.len * self.rows, 1);
        }
        if !strips.last_mut().is_some_and(|last| last.absorb(&self)) {
            strips.push(self);
        }
    }

    fn absorb(&mut self, next: &Self) -> bool {
        // Regions may be neighbours, but a copy cannot span two allocations.
        let follows = next.region == self.region && next.host == self.host + self.len * self.rows;
        let Some(distance) = next.device.checked_sub(self.device) else { return false };
        if !follows || next.rows != 1 {
            return false;
        }
        if self.rows == 1 && distance == self.len as u64 {
            self.len += next.len;
            return true;
        }
        let pitch = if self.rows == 1 { distance } else { self.pitch };
        let in_step =
            next.len == self.len && pitch > self.len as u64 && distance == pitch * self.rows as u64;
        if in_step {
            (self.pitch, self.rows) = (pitch, self.rows + 1);
        }
        in_step
    }

    /// The device and host address of each row.
    pub(super) fn row_addresses(self) -> impl Iterator<Item = (u64, usize)> {
        (0..self.rows)
            .map(move |row| (self.device + row as u64 * self.pitch, self.host + row * self.len))
    }
}

#[cfg(test)]
mod tests {
    use super::Strip;

    /// Region, device address, length, rows and pitch; packed back to back.
    fn unfolded(pieces: &[(u32, u64, usize, usize, u64)]) -> Vec<Strip> {
        let mut end = 0;
        let strip = |&(region, device, len, rows, pitch)| {
            end += len * rows;
            Strip { region, device, host: end - len * rows, len, rows, pitch }
        };
        pieces.iter().map(strip).collect()
    }

    fn fold(strips: &[Strip]) -> Vec<Strip> {
        let mut folded = Vec::new();
        strips.iter().for_each(|strip| strip.append_to(&mut folded));
        folded
    }

    fn bytes(strips: &[Strip]) -> Vec<(u32, u64, usize)> {
        let mut bytes = Vec::new();
        for strip in strips {
            for (device, host) in strip.row_addresses() {
                bytes
                    .extend((0..strip.len).map(|at| (strip.region, device + at as u64, host + at)));
            }
        }
        bytes
    }

    #[test]
    fn neighbours_and_even_steps_become_one_copy() {
        let flat = fold(&unfolded(&[(0, 0, 4, 3, 4), (0, 12, 5, 1, 0)]));
        assert_eq!(flat.iter().map(|s| (s.len, s.rows)).collect::<Vec<_>>(), [(17, 1)]);
        let stepped = fold(&unfolded(&[(0, 0, 4, 1, 0), (0, 10, 4, 1, 0), (0, 20, 4, 1, 0)]));
        assert_eq!(stepped, unfolded(&[(0, 0, 4, 3, 10)]));
    }

    #[test]
    fn folding_moves_the_same_bytes() {
        let mut pieces = Vec::new();
        for device in 0..7 {
            pieces.extend(
                [(1, 1, 0), (2, 1, 0), (2, 2, 2), (2, 2, 3)]
                    .map(|(len, rows, pitch)| (0, device, len, rows, pitch)),
            );
            pieces.push((1, device, 2, 1, 0));
        }
        for &a in &pieces {
            for &b in &pieces {
                for &c in &pieces {
                    let mut strips = unfolded(&[a, b, c]);
                    // A span of host memory leaves a gap in the buffer.
                    strips[2].host += (a.1 % 2) as usize;
                    let folded = fold(&strips);
                    assert_eq!(bytes(&folded), bytes(&strips));
                    assert!(folded.iter().all(|s| s.rows == 1 || s.pitch >= s.len as u64));
                }
            }
        }
    }
}
