//! The single-process run that `--verify` compares with. It uses neither pages nor kvferry.

use std::cell::RefCell;
use std::ops::Range;

use anyhow::{Result, bail, ensure};

use crate::generate::{Step, continue_from};
use crate::model::{KvStore, Model, Part};
use crate::options::Settings;

/// One growing array for each layer's keys, and one for its values.
struct PlainStore {
    layers: Vec<[RefCell<Vec<f32>>; 2]>,
    width: usize,
}

impl KvStore for PlainStore {
    fn write(&self, layer: usize, part: Part, _: Range<usize>, data: &[f32]) -> Result<()> {
        self.layers[layer][part as usize].borrow_mut().extend_from_slice(data);
        Ok(())
    }

    fn read(&self, layer: usize, part: Part, tokens: usize) -> Result<Vec<f32>> {
        Ok(self.layers[layer][part as usize].borrow()[..tokens * self.width].to_vec())
    }
}

/// Fails unless `steps` are, bit for bit, what one process makes of `prompt`.
pub fn verify(model: &Model, prompt: &[u32], settings: &Settings, steps: &[Step]) -> Result<()> {
    let layers = vec![Default::default(); model.config.layers];
    let store = PlainStore { layers, width: model.config.kv_width() };
    // The same chunks, because a matrix product's rounding depends on its shape.
    let logits = model.prefill(prompt, settings.chunk_tokens.get(), &store, |_, _| Ok(()))?;

    let mut compared = 0;
    let mut compare_next = |expected: Step| {
        let Some(step) = steps.get(compared) else { bail!("decode stopped at token {compared}") };
        compare(compared, step, &expected)?;
        compared += 1;
        Ok(())
    };
    let first = Step::greedy(logits);
    let first_token = first.token;
    compare_next(first)?;
    continue_from(model, &store, prompt.len(), first_token, settings.max_tokens, compare_next)?;
    ensure!(compared == steps.len(), "decode made {} tokens, not {compared}", steps.len());
    Ok(())
}

fn compare(index: usize, step: &Step, expected: &Step) -> Result<()> {
    let pairs = step.logits.iter().zip(&expected.logits);
    let equal = pairs.filter(|(ours, theirs)| ours.to_bits() == theirs.to_bits()).count();
    let total = step.logits.len().max(expected.logits.len());
    ensure!(equal == total, "logits differ at token {index}: {} of {total}", total - equal);
    ensure!(
        step.token == expected.token,
        "token {index} is {}, not {}",
        step.token,
        expected.token
    );
    Ok(())
}
