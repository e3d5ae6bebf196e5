//! The prefill side: computes the prompt and offers its cache.

use anyhow::{Context, Result};
use kvferry::SendSession;

use crate::generate::Step;
use crate::model::Model;
use crate::options::Settings;
use crate::paged::{Order, PagedStore, Paging, Shard};
use crate::worker::{Request, Worker};

/// Returns one send for each shard, and the first token's logits.
///
/// The sends go on in the background and keep their caches alive. Dropping them, as any early
/// return does, aborts the transfer and tells decode.
pub fn run(
    model: &Model,
    prompt: &[u32],
    settings: &Settings,
    worker: &mut Worker,
) -> Result<(Vec<SendSession>, Vec<f32>)> {
    let paging = Paging {
        order: Order::Hnd,
        shards: settings.prefill_shards,
        block_tokens: settings.prefill_block_tokens,
        tokens: prompt.len(),
    };
    let (id, secret): (u64, [u8; 32]) = rand::random();
    let store = PagedStore::new(&model.config, &paging, || {
        settings.engine(secret).listen("127.0.0.1:0").build()
    })?;
    let address = |shard: &Shard| Some(shard.engine.local_addr()?.to_string());
    let prefill_addresses: Option<_> = store.shards.iter().map(address).collect();
    let request = Request {
        id,
        prefill_addresses: prefill_addresses.context("a prefill engine is not listening")?,
        secret,
        prompt_tokens: prompt.len(),
        settings: settings.clone(),
    };

    let chunk_tokens = settings.chunk_tokens.get();
    if settings.stream {
        let sends = store.each_cache(|cache| cache.send_later(id).start())?;
        worker.submit(&request)?;
        let logits = model.prefill(prompt, chunk_tokens, &store, |layer, tokens| {
            worker.check_alive()?;
            let (layer, blocks) = (layer as u32, store.blocks(tokens));
            let pushed = sends.iter().try_for_each(|send| send.push(&blocks, layer..=layer, None));
            pushed.context("cannot stream the cache")
        })?;
        let first = Step::greedy(logits);
        for send in &sends {
            send.finish(first.token.to_le_bytes()).context("cannot stream the cache")?;
        }
        Ok((sends, first.logits))
    } else {
        let logits = model.prefill(prompt, chunk_tokens, &store, |_, _| worker.check_alive())?;
        let first = Step::greedy(logits);
        let blocks = store.blocks(0..prompt.len());
        let side_data = first.token.to_le_bytes();
        let sends =
            store.each_cache(|cache| cache.send(id, &blocks).side_data(side_data).start())?;
        worker.submit(&request)?;
        Ok((sends, first.logits))
    }
}
