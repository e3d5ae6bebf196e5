//! A small inference engine whose KV cache moves from a prefill process to a decode process.
#![forbid(unsafe_code)]

mod decode;
mod files;
mod generate;
mod model;
mod options;
mod paged;
mod prefill;
mod verify;
mod worker;

use std::io::{self, Write};
use std::path::Path;
use std::process::ExitCode;

use anyhow::{Context, Error, Result, ensure};
use clap::Parser;
use tokenizers::Tokenizer;

use crate::files::Config;
use crate::generate::Step;
use crate::model::Model;
use crate::options::Options;
use crate::worker::Worker;

fn main() -> ExitCode {
    let options = Options::parse();
    let (name, result) = match &options.model {
        Some(folder) if options.decode_worker => ("decode", decode::run(folder)),
        _ => ("kvferry-llm", answer(&options)),
    };
    let Err(error) = result else { return ExitCode::SUCCESS };
    eprintln!("{name}: {error:#}");
    ExitCode::FAILURE
}

fn answer(options: &Options) -> Result<()> {
    let settings = &options.settings;
    let folder = options.model.clone().map_or_else(files::download, Ok)?;
    let config = Config::read(&folder)?;
    // Started first, so that both processes load the model at the same time.
    let mut worker = Worker::start(&folder)?;
    let tokenizer = read_tokenizer(&folder)?;
    let prompt = encode(&tokenizer, &options.prompt)?;
    ensure!(
        prompt.len() + settings.max_tokens <= config.max_tokens,
        "the prompt's {} tokens and --max-tokens {} exceed the model's context of {}",
        prompt.len(),
        settings.max_tokens,
        config.max_tokens
    );
    let model = Model::load(&folder, config)?;

    let (sends, logits) = prefill::run(&model, &prompt, settings, &mut worker)?;
    let mut steps = print_answer(&tokenizer, &mut worker)?;
    for send in sends {
        send.wait().context("the cache was not sent")?;
    }

    if options.verify {
        // The first token came back through decode, but its logits never left this process.
        steps.first_mut().context("decode made no token")?.logits = logits;
        verify::verify(&model, &prompt, settings, &steps).context("verification failed")?;
        eprintln!("verified: {} tokens and their logits equal a single-process run's", steps.len());
    }
    Ok(())
}

fn read_tokenizer(folder: &Path) -> Result<Tokenizer> {
    let path = folder.join(files::TOKENIZER);
    let tokenizer = Tokenizer::from_file(&path).map_err(Error::from_boxed);
    tokenizer.with_context(|| format!("cannot read {}", path.display()))
}

/// Puts `text` in a ChatML conversation, if the model knows that format.
fn encode(tokenizer: &Tokenizer, text: &str) -> Result<Vec<u32>> {
    ensure!(!text.trim().is_empty(), "the prompt is empty");
    let text = match tokenizer.token_to_id("<|im_start|>") {
        Some(_) => format!(
            "<|im_start|>system\nYou are a helpful AI assistant.<|im_end|>\n\
             <|im_start|>user\n{text}<|im_end|>\n<|im_start|>assistant\n"
        ),
        None => text.to_owned(),
    };
    Ok(tokenizer.encode(text, true).map_err(Error::from_boxed)?.get_ids().to_vec())
}

/// Prints decode's tokens as they come.
fn print_answer(tokenizer: &Tokenizer, worker: &mut Worker) -> Result<Vec<Step>> {
    let mut out = io::stdout();
    let mut text = tokenizer.decode_stream(true);
    let mut steps = Vec::new();
    while let Some(step) = worker.next_step()? {
        let piece = text.step(step.token).map_err(Error::from_boxed)?;
        write!(out, "{}", piece.unwrap_or_default())?;
        out.flush()?;
        steps.push(step);
    }
    writeln!(out)?;
    Ok(steps)
}
