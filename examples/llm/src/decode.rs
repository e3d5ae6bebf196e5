//! The decode process: receives a prompt's cache and first token, and generates the rest.

use std::path::Path;
use std::{io, process, thread};

use anyhow::{Context, Result};

use crate::files::Config;
use crate::generate::{Step, continue_from};
use crate::model::Model;
use crate::paged::{Order, PagedStore, Paging};
use crate::worker::Request;

/// Serves one request from standard input, and writes its steps to standard output.
pub fn run(model_folder: &Path) -> Result<()> {
    let model = Model::load(model_folder, Config::read(model_folder)?)?;
    let request = read_request()?;
    let Request { prompt_tokens, settings, .. } = &request;
    let paging = Paging {
        order: Order::Nhd,
        shards: settings.decode_shards,
        block_tokens: settings.decode_block_tokens,
        tokens: prompt_tokens + settings.max_tokens,
    };
    let store =
        PagedStore::new(&model.config, &paging, || settings.engine(request.secret).build())?;

    let token = receive(&store, &request).context("the cache did not arrive")?;
    if settings.damage_block {
        store.damage(model.config.layers / 2, prompt_tokens / 2)?;
    }

    let mut out = io::stdout().lock();
    let mut emit = |step: Step| step.write_to(&mut out).context("the prefill process is gone");
    emit(Step { token, logits: Vec::new() })?;
    continue_from(&model, &store, *prompt_tokens, token, settings.max_tokens, emit)
}

/// Fills every shard with the prompt's keys and values, and returns the first token.
fn receive(store: &PagedStore, request: &Request) -> Result<u32> {
    let Request { id, prefill_addresses, prompt_tokens, .. } = request;
    let blocks = store.blocks(0..*prompt_tokens);
    let receives = store.each_cache(|cache| cache.recv(*id, prefill_addresses, &blocks).start())?;
    let receipts: Vec<_> =
        receives.iter().map(|receive| receive.wait()).collect::<Result<_, _>>()?;

    let bytes: u64 = receipts.iter().map(|receipt| receipt.bytes()).sum();
    let link = receipts[0].link().map_or("no link", |link| link.name());
    eprintln!("decode: received {prompt_tokens} tokens, {bytes} bytes, over {link}");
    let token = receipts[0].side_data().try_into().context("the side data is not a token")?;
    Ok(u32::from_le_bytes(token))
}

/// Also arranges for this process to end when standard input does.
fn read_request() -> Result<Request> {
    let line = io::stdin().lines().next().context("the prefill process is gone")??;
    thread::spawn(|| {
        io::stdin().lines().next();
        eprintln!("decode: the prefill process is gone");
        process::exit(1);
    });
    serde_json::from_str(&line).context("the request is malformed")
}
