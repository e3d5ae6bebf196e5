//! Greedy generation, and the form in which its steps cross a pipe.

use std::io::{self, BufRead, Write};

use anyhow::Result;

use crate::model::{KvStore, Model};

/// A generated token and the logits that it was chosen from.
pub struct Step {
    pub token: u32,
    pub logits: Vec<f32>,
}

impl Step {
    pub fn greedy(logits: Vec<f32>) -> Self {
        let best = (0..).zip(&logits).max_by(|a, b| a.1.total_cmp(b.1));
        Self { token: best.map_or(0, |(token, _)| token), logits }
    }

    pub fn write_to(&self, pipe: &mut impl Write) -> io::Result<()> {
        pipe.write_all(bytemuck::bytes_of(&[self.token, self.logits.len() as u32]))?;
        pipe.write_all(bytemuck::cast_slice(&self.logits))?;
        pipe.flush()
    }

    /// Returns `None` at the end of the pipe.
    pub fn read_from(pipe: &mut impl BufRead) -> io::Result<Option<Self>> {
        if pipe.fill_buf()?.is_empty() {
            return Ok(None);
        }
        let mut header = [0u32; 2];
        pipe.read_exact(bytemuck::bytes_of_mut(&mut header))?;
        let mut logits = vec![0.0; header[1] as usize];
        pipe.read_exact(bytemuck::cast_slice_mut(&mut logits))?;
        Ok(Some(Self { token: header[0], logits }))
    }
}

/// Emits the steps that follow `first_token`, given a `store` that holds the prompt.
///
/// There is always at least one, so a comparison of two runs always depends on the store.
pub fn continue_from(
    model: &Model,
    store: &dyn KvStore,
    prompt_tokens: usize,
    first_token: u32,
    max_tokens: usize,
    mut emit: impl FnMut(Step) -> Result<()>,
) -> Result<()> {
    let mut token = first_token;
    for position in prompt_tokens..prompt_tokens + max_tokens - 1 {
        let step = Step::greedy(model.step(token, position, store)?);
        let ended = [token, step.token].contains(&model.config.end_token);
        token = step.token;
        emit(step)?;
        if ended {
            break;
        }
    }
    Ok(())
}
